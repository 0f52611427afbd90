//! The words of data that hold code addresses, or lead to them, once the loader has done its work.

use object::elf;

use super::far::Far;
use super::place::{Subject, Value};
use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::Symbol;
use crate::recover::{Image, Program};

/// How far into an object its first code address is looked for.
const FIRST_FIELDS: u64 = 64;

pub(super) struct Loaded<'a> {
    image: &'a Image<'a>,
    near_starts: &'a [Addr],
    /// Each word's location and the code address in it, sorted.
    words: Vec<(Addr, Addr)>,
    /// The start of the image and the end of each code section: `__executable_start`, `etext`, `__stop_*`.
    bounds: Vec<Addr>,
    pub(super) far: Far,
}

impl<'a> Loaded<'a> {
    pub(super) fn read(program: &'a Program<'a>) -> Self {
        let image = &program.image;
        let ends = image.code_sections.iter().map(|section| section.span.end);
        let first = image.file.loads().first().map(|load| load.address);
        let mut loaded = Self {
            image,
            near_starts: &program.survey.data_starts,
            words: Vec::new(),
            far: Far::find(program),
            bounds: (first
                .into_iter()
                .chain(ends)
                .chain(code_segment_ends(image)))
            .collect(),
        };
        loaded.bounds.sort_unstable();
        let names_code = |word: &(Addr, Addr)| loaded.names_code(word.1);
        let relocated = (image.relocations.iter())
            .filter_map(|it| Some((it.location, loaded.word_at(it.location)?)));
        let mut words: Vec<_> = match image.file.is_fixed_address() {
            true => {
                let is_address =
                    |word: &(Addr, Addr)| !is_text(word.1) || !program.is_inside_a_range(word.1);
                image
                    .unrelocated_words()
                    .filter(names_code)
                    .filter(is_address)
                    .collect()
            }
            false => relocated.filter(names_code).collect(),
        };
        words.sort_unstable();
        Self { words, ..loaded }
    }

    pub(super) fn is_bound(&self, address: Addr) -> bool {
        self.bounds.binary_search(&address).is_ok()
    }

    fn names_code(&self, address: Addr) -> bool {
        self.image.is_code(address) || self.is_bound(address)
    }

    /// Whether a displacement is the address of a variable, as in code that is not position-independent.
    pub(super) fn is_absolute(&self, displacement: Addr) -> bool {
        self.image.may_be_absolute(displacement)
    }

    pub(super) fn is_in_memory(&self, address: Addr) -> bool {
        // Small numbers are addresses in a position-independent file, but only of its headers.
        (self.image.file.loads().iter()).any(|it| it.in_memory().contains(address))
            && !self.image.near_headers.contains(address)
    }

    pub(super) fn is_distance_to_code(&self, location: Addr) -> bool {
        (self.image.distance_at(location)).is_some_and(|it| self.image.is_code(it))
    }

    pub(super) fn words_in(&self, span: Span) -> &[(Addr, Addr)] {
        span.select(&self.words, |word| word.0)
    }

    /// The words of the table that holds `location`, which may be addressed from its middle.
    pub(super) fn table_around(&self, location: Addr) -> &[(Addr, Addr)] {
        let earlier = &self.words[..self.words.partition_point(|word| word.0 < location)];
        let adjoining = earlier
            .iter()
            .rev()
            .zip(1..)
            .take_while(|(word, count)| word.0 + 8 * count == location);
        let start = adjoining.last().map_or(location, |(word, _)| word.0);
        self.words_in(Span::new(start, self.object_from(location).end))
    }

    /// From the first word to the last.
    pub(super) fn extent(&self) -> Span {
        let ends = self.words.first().zip(self.words.last());
        ends.map_or(Span::default(), |(first, last)| {
            Span::new(Addr(first.0.0.saturating_sub(FIRST_FIELDS)), last.0 + 8)
        })
    }

    /// Whether the object at `start` holds a code address, or points at one that does.
    pub(super) fn leads_to_code(&self, start: Addr) -> bool {
        let holds_code = |start| !self.words_in(Span::sized(start, FIRST_FIELDS)).is_empty();
        holds_code(start) || self.word_at(start).is_some_and(holds_code)
    }

    pub(super) fn data_starts(&self) -> &[Addr] {
        self.far.data_starts(self.near_starts)
    }

    /// From `start` up to whatever is referred to next.
    pub(super) fn object_from(&self, start: Addr) -> Span {
        let starts = self.data_starts();
        let next = starts.get(starts.partition_point(|&it| it <= start));
        let mut sections = self.image.file.sections.iter();
        let section =
            sections.find(|it| it.is_loaded() && !it.bytes.is_empty() && it.span.contains(start));
        let end = section.map_or(start, |it| it.span.end);
        Span::new(start, next.map_or(end, |&next| next.min(end)))
    }

    /// What a load of eight bytes gives, if that is of interest.
    pub(super) fn value_at(&self, address: Addr, has_index: bool) -> Option<Value> {
        let mut locations = (0..if has_index { 4 } else { 1 }).map(|index| address + index * 8);
        // A table may begin with entries that are not used.
        let location = locations.find(|&at| {
            self.word_at(at) != Some(Addr(0)) || self.image.relocation_at(at).is_some()
        })?;
        let word = self.word_at(location)?;
        match self.words_in(Span::sized(location, 1)).is_empty() {
            false if has_index => Some(Value::Code(Subject::AnyFrom(location), Some(0))),
            false => Some(Value::Code(Subject::Address(word), Some(0))),
            true => self.leads_to_code(word).then_some(Value::Table {
                address: word,
                has_index: false,
            }),
        }
    }

    fn word_at(&self, location: Addr) -> Option<Addr> {
        let Some(relocation) = self.image.relocation_at(location) else {
            let word = Addr(self.image.file.read_u64(location)?);
            return (word.0 == 0 || self.image.may_be_absolute(word)).then_some(word);
        };
        match relocation.kind {
            elf::R_X86_64_RELATIVE => Some(Addr(relocation.addend as u64)),
            _ => (self
                .symbol_behind(location)
                .filter(|it| it.is_defined() && it.kind != elf::STT_GNU_IFUNC))
            .map(|symbol| symbol.address.offset(relocation.addend)),
        }
    }

    fn symbol_behind(&self, slot: Addr) -> Option<&Symbol<'a>> {
        let relocation = self.image.relocation_at(slot).filter(|it| it.symbol != 0)?;
        self.image.dynamic_symbols.get(relocation.symbol as usize)
    }

    /// The function of this file that a call through `slot` reaches.
    pub(super) fn function_behind(&self, slot: Addr) -> Option<Addr> {
        self.word_at(slot).filter(|&it| self.image.is_code(it))
    }

    /// Whether the function of the C library behind `slot` takes this argument as bytes.
    pub(super) fn reads_argument(&self, slot: Addr, argument: usize) -> bool {
        let Some(symbol) = self.symbol_behind(slot) else {
            // A static program calls its string functions so.
            let relocation = self.image.relocation_at(slot);
            return relocation.is_some_and(|it| it.kind == elf::R_X86_64_IRELATIVE) && argument < 2;
        };
        let name = symbol.name.strip_prefix(b"__").unwrap_or(symbol.name);
        let name = name.strip_suffix(b"_chk").unwrap_or(name);
        match name {
            b"memcpy" | b"memmove" | b"mempcpy" | b"memccpy" | b"memcmp" | b"memcmpeq"
            | b"bcmp" | b"bcopy" | b"strncmp" | b"strncpy" => argument < 2,
            b"memchr" | b"memrchr" | b"rawmemchr" | b"memmem" | b"memset" | b"fwrite"
            | b"fwrite_unlocked" | b"mprotect" | b"mremap" => argument == 0,
            b"write" | b"pwrite" | b"pwrite64" | b"send" | b"crc32" | b"adler32" => argument == 1,
            _ => false,
        }
    }
}

/// Whether the word may be a short string, or the end of a longer one.
pub(super) fn is_text(word: Addr) -> bool {
    (word.0.to_le_bytes().iter()).all(|byte| matches!(byte, 0 | b'\t' | b'\n' | b' '..=b'~'))
}

/// gold puts `etext` there, behind any read-only data that shares the segment.
pub(super) fn code_segment_ends(image: &Image<'_>) -> impl Iterator<Item = Addr> {
    let code = (image.file.loads().iter()).filter(|it| it.flags.contains(elf::PF_X));
    code.map(|it| it.in_memory().end)
}
