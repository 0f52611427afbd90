//! The loaded program as code sees it: where code lies and what each pointer holds.

use object::elf;

use crate::base::error::Result;
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::eh_frame::Frames;
use crate::format::elf::relocations::{self, Relocation};
use crate::format::elf::symbols::{self, Symbol};
use crate::format::elf::{Elf, PAGE, Section};
use crate::x86::{Decoder, Listing};

pub(crate) struct Image<'data> {
    pub(crate) file: &'data Elf<'data>,
    pub(crate) frames: Frames<'data>,
    pub(crate) symbols: Vec<Symbol<'data>>,
    pub(crate) dynamic_symbols: Vec<Symbol<'data>>,
    /// The dynamic relocations, by location.
    pub(crate) relocations: Vec<Relocation>,
    /// By address.
    pub(crate) code_sections: Vec<&'data Section<'data>>,
    /// The values that can be addresses without a relocation.
    absolute: Span,
    got: [Span; 2],
    /// The first page, and the rest of the loader's tables that start in it.
    pub(super) near_headers: Span,
}

/// A word of data that holds a code address; in a fixed-address file, maybe only by chance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CodePointer {
    pub(crate) target: Addr,
    pub(crate) location: Addr,
    /// Where the file stores the value: at `location`, or in a relocation's addend.
    pub(crate) stored_at: Addr,
}

impl<'data> Image<'data> {
    pub(super) fn read(file: &'data Elf<'data>) -> Result<Self> {
        let ((frames, relocations), symbols) = rayon::join(
            || (Frames::read(file), relocations::dynamic(file)),
            || symbols::read(file, elf::SHT_SYMTAB),
        );
        let mut code_sections: Vec<_> = file
            .sections
            .iter()
            .filter(|section| section.is_code())
            .collect();
        code_sections.sort_by_key(|section| section.span);
        let absolute = match (file.loads().first(), file.loads().last()) {
            (Some(first), Some(last)) if file.is_fixed_address() => {
                Span::new(first.address, last.in_memory().end)
            }
            _ => Span::default(),
        };
        let page = Span::sized(file.loads().first().map_or(Addr(0), |it| it.address), PAGE);
        let tables = (file.sections.iter()).filter(|it| {
            it.is_loaded()
                && !matches!(it.kind, elf::SHT_PROGBITS | elf::SHT_NOBITS)
                && page.contains(it.span.start)
        });
        let tables_end = tables.map(|it| it.span.end).fold(page.end, Addr::max);
        Ok(Self {
            near_headers: Span::new(page.start, tables_end),
            file,
            frames: frames?,
            symbols: symbols?,
            dynamic_symbols: symbols::read(file, elf::SHT_DYNSYM)?,
            relocations: relocations?,
            code_sections,
            absolute,
            got: [".got", ".got.plt"]
                .map(|name| file.section(name).map_or(Span::default(), |got| got.span)),
        })
    }

    pub(crate) fn code_section_at(&self, address: Addr) -> Option<&'data Section<'data>> {
        find_containing(&self.code_sections, address, |section| section.span)
            .map(|index| self.code_sections[index])
    }

    pub(crate) fn is_code(&self, address: Addr) -> bool {
        self.code_section_at(address).is_some()
    }

    /// The alignment that a code address may have been promised: no more than its section has.
    pub(crate) fn alignment_of(&self, address: Addr) -> u64 {
        let limit = self
            .code_section_at(address)
            .map_or(1, |it| it.alignment.max(1));
        limit.min(1 << address.0.trailing_zeros().min(31))
    }

    pub(crate) fn is_in_got(&self, address: Addr) -> bool {
        self.got.iter().any(|span| span.contains(address))
    }

    pub(crate) fn bytes(&self, span: Span) -> &'data [u8] {
        self.file.bytes(span).unwrap_or_default()
    }

    pub(crate) fn decode(&self, span: Span) -> Decoder<'data> {
        Decoder::new(self.bytes(span), span.start, self.absolute)
    }

    pub(super) fn list(&self, span: Span, listing: &mut Listing<'data>) {
        let bytes = self.file.bytes_from(span.start);
        listing.read(bytes, span.size() as usize, span.start, self.absolute);
    }

    pub(crate) fn relocation_at(&self, location: Addr) -> Option<&Relocation> {
        Span::sized(location, 1)
            .select(&self.relocations, |entry| entry.location)
            .first()
    }

    /// The word at `location` as a link-time address, or `None` if only the loader knows it.
    pub(crate) fn word_at(&self, location: Addr) -> Option<Addr> {
        match self.relocation_at(location) {
            Some(entry) => {
                (entry.kind == elf::R_X86_64_RELATIVE).then_some(Addr(entry.addend as u64))
            }
            None => self.file.read_u64(location).map(Addr),
        }
    }

    /// Where the entry of a relative jump table at `location` leads, for a table at `base`.
    pub(crate) fn relative_entry(&self, base: Addr, location: Addr) -> Option<Addr> {
        let load = self.file.load_holding(Span::sized(location, 4))?;
        let offset = i32::from_le_bytes(*self.file.bytes_from(location).first_chunk()?);
        (!load.flags.contains(elf::PF_W)).then(|| base.offset(offset.into()))
    }

    /// Where the 32 bits at `location` lead if they count from there.
    pub(super) fn distance_at(&self, location: Addr) -> Option<Addr> {
        let offset = i32::from_le_bytes(*self.file.bytes_from(location).first_chunk()?);
        Some(location.offset(offset.into()))
    }

    pub(super) fn may_be_absolute(&self, value: Addr) -> bool {
        self.absolute.contains(value)
    }

    /// In a fixed-address file, the place and value of each aligned word of data that may be an address.
    pub(super) fn unrelocated_words(&self) -> impl Iterator<Item = (Addr, Addr)> {
        let data = (self.file.sections.iter())
            .filter(|it| self.file.is_fixed_address() && it.is_program_data());
        let words = data.flat_map(|section| {
            let skipped = section.span.start.0.wrapping_neg() % 8;
            let (words, _) =
                (section.bytes.get(skipped as usize..).unwrap_or_default()).as_chunks();
            (words.iter().zip(0..)).map(move |(word, index)| {
                (
                    section.span.start + (skipped + index * 8),
                    Addr(u64::from_le_bytes(*word)),
                )
            })
        });
        words.filter(|word| self.may_be_absolute(word.1))
    }

    /// Every data word that points at code, by target.
    pub(super) fn code_pointers(&self) -> Vec<CodePointer> {
        let relocated = self
            .relocations
            .iter()
            .filter(|entry| entry.kind == elf::R_X86_64_RELATIVE);
        let mut pointers: Vec<CodePointer> = relocated
            .map(|entry| CodePointer {
                target: Addr(entry.addend as u64),
                location: entry.location,
                stored_at: entry.addend_location,
            })
            .filter(|pointer| self.is_code(pointer.target))
            .collect();
        let numbers = self.unrelocated_words().filter(|word| self.is_code(word.1));
        pointers.extend(numbers.map(|(location, target)| CodePointer {
            target,
            location,
            stored_at: location,
        }));
        pointers.sort_unstable();
        pointers
    }
}

/// Whether the section holds the linker's stubs for calls into other files.
pub(super) fn is_plt(section: &Section<'_>) -> bool {
    section.name.starts_with(b".plt") || section.name == b".iplt"
}
