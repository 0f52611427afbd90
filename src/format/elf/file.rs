//! The file's headers, checked once so that later look-ups cannot leave the file.

use std::borrow::Cow;

use object::elf::{self, DynamicTag};
use object::read::elf::{FileHeader as _, SectionHeader as _};
use object::{CompressedFileRange, CompressionFormat, LittleEndian};

use super::headers::RawSection;
use super::{COUNTERS_SECTION, FileHeader, LE, MappedFile, Section, Segment};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, FileOffset, Span};

/// User space ends here, so sums of addresses and sizes below it cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 47;
/// Deflate spends at least two bits on a run of 258 bytes.
const MAX_ZLIB_RATIO: u64 = 1032;

pub(crate) struct Elf<'data> {
    pub(crate) data: &'data [u8],
    pub(crate) header: &'data FileHeader,
    pub(crate) sections: Vec<Section<'data>>,
    pub(crate) segments: Vec<Segment>,
    pub(crate) dynamic: Vec<DynamicEntry>,
    /// A separate debug file.
    pub(crate) companion: Option<Box<Self>>,
    pub(super) raw_sections: object::read::elf::SectionTable<'data, FileHeader>,
    loads: Vec<Segment>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DynamicEntry {
    pub(crate) tag: DynamicTag,
    pub(crate) value: u64,
    /// Where `value` is stored.
    pub(crate) location: Addr,
}

impl<'data> Elf<'data> {
    /// Parses a binary that the user named, and names it in any error.
    pub(crate) fn open(mapped: &'data MappedFile) -> Result<Self> {
        Self::parse(mapped.bytes())
            .and_then(|file| file.refuse_instrumented().map(|()| file))
            .map_err(|error| error.in_file(&mapped.path))
    }

    pub(crate) fn parse(data: &'data [u8]) -> Result<Self> {
        let mut file = Self::parse_sections(data)?;
        file.check_ranges()?;
        file.dynamic = file.read_dynamic();
        Ok(file)
    }

    /// For a file whose segments will not be looked into.
    pub(crate) fn parse_sections(data: &'data [u8]) -> Result<Self> {
        let header = read_header(data)?;
        let segments: Vec<Segment> = header
            .program_headers(LE, data)
            .map_err(Error::malformed("program headers"))?
            .iter()
            .map(Segment::read)
            .collect();
        let raw_sections = header
            .sections(LE, data)
            .map_err(Error::malformed("section headers"))?;
        if raw_sections.is_empty() {
            return Err(Error::Unsupported(
                "the file has no section headers; use it as it was before sstrip or a packer ran"
                    .into(),
            ));
        }
        let sections = raw_sections
            .enumerate()
            .map(|(index, raw)| {
                let name = raw_sections.section_name(LE, raw)?;
                read_section(index.0, name, raw, data)
            })
            .collect::<object::Result<_>>()
            .map_err(Error::malformed("section headers"))?;
        let loads = segments.iter().copied();
        Ok(Self {
            data,
            header,
            sections,
            loads: loads.filter(|load| load.kind == elf::PT_LOAD).collect(),
            segments,
            dynamic: Vec::new(),
            companion: None,
            raw_sections,
        })
    }

    fn check_ranges(&self) -> Result<()> {
        let mut previous_end = Addr(0);
        for load in self.loads() {
            let end = load.offset.0.saturating_add(load.file_size);
            if load.file_size > 0 && end > self.data.len() as u64 {
                return Err(Error::Malformed(
                    "a segment reaches past the end of the file; is it cut short?".into(),
                ));
            }
            if load.address.0.leading_ones() >= 16 {
                return Err(Error::Unsupported(
                    "the file is a kernel, which finds and patches its code through tables of \
                     its own; restitch takes user-space programs"
                        .into(),
                ));
            }
            if load.file_size > load.memory_size
                || load.in_memory().end.0 > ADDRESS_LIMIT
                || load.address < previous_end
            {
                return Err(Error::Malformed(format!(
                    "the segment at {} has an impossible size or place",
                    load.address
                )));
            }
            previous_end = load.in_memory().end;
        }
        for section in &self.sections {
            let stored = section.is_loaded() && !section.bytes.is_empty();
            let misplaced = stored && self.offset_of(section.span) != Some(section.offset);
            let alignment = section.alignment.max(1);
            if misplaced || !alignment.is_power_of_two() || alignment > 1 << 30 {
                return Err(Error::Malformed(format!(
                    "section {} does not agree with the program headers",
                    section.name.escape_ascii()
                )));
            }
        }
        Ok(())
    }

    fn read_dynamic(&self) -> Vec<DynamicEntry> {
        let Some(segment) = self.segment(elf::PT_DYNAMIC) else {
            return Vec::new();
        };
        let bytes = self.bytes(segment.stored()).unwrap_or_default();
        let entries: &[elf::Dyn64<LittleEndian>] = whole_records(bytes);
        let locations = (0..).map(|index| segment.address + (index * 16 + 8));
        std::iter::zip(entries, locations)
            .map(|(entry, location)| DynamicEntry {
                tag: entry.d_tag.get(LE),
                value: entry.d_val.get(LE),
                location,
            })
            .take_while(|entry| entry.tag != elf::DT_NULL)
            .collect()
    }

    /// Whether the file runs at its link-time addresses, so that pointers need no relocations.
    pub(crate) fn is_fixed_address(&self) -> bool {
        self.header.e_type.get(LE) == elf::ET_EXEC
    }

    /// Whether an operand with this value, which lies in one of the linker's tables, is only a number.
    /// Linkers and start-up code put symbols at a table's start or close behind it, and nowhere else.
    pub(crate) fn is_number_in_table(&self, value: Addr) -> bool {
        const NEAR_START: u64 = 1024;
        let is_deep_inside = |it: &Section<'_>| {
            it.is_loaded()
                && it.kind != elf::SHT_NOTE
                && it.span.contains(value)
                && value - it.span.start >= NEAR_START
        };
        self.is_fixed_address() && self.sections.iter().any(is_deep_inside)
    }

    /// Whether it is only for loading into a program.
    pub(crate) fn is_library(&self) -> bool {
        self.can_be_linked_to() && self.segment(elf::PT_INTERP).is_none()
    }

    /// Whether a linker takes it as a library, even if it can be run too.
    pub(crate) fn can_be_linked_to(&self) -> bool {
        let flags = self.dynamic_value(elf::DT_FLAGS_1).unwrap_or(0);
        !self.is_fixed_address() && flags & elf::DF_1_PIE.0 == 0
    }

    fn refuse_instrumented(&self) -> Result<()> {
        match self.section(COUNTERS_SECTION) {
            None => Ok(()),
            Some(_) => Err(Error::Mismatch(
                "the file is an instrumented copy, which is only for running; name the binary \
                 that was given to `restitch instrument`"
                    .into(),
            )),
        }
    }

    pub(crate) fn entry(&self) -> Addr {
        Addr(self.header.e_entry.get(LE))
    }

    /// The `PT_LOAD` segments, in address order.
    pub(crate) fn loads(&self) -> &[Segment] {
        &self.loads
    }

    pub(crate) fn segment(&self, kind: elf::ProgramType) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub(crate) fn section(&self, name: &str) -> Option<&Section<'data>> {
        self.sections.iter().find(|section| section.is_named(name))
    }

    pub(crate) fn dynamic_value(&self, tag: DynamicTag) -> Option<u64> {
        let entry = self.dynamic.iter().find(|entry| entry.tag == tag)?;
        Some(entry.value)
    }

    /// The name by which programs ask for this library.
    pub(crate) fn soname(&self) -> Option<&'data [u8]> {
        self.dynamic_string(self.dynamic_value(elf::DT_SONAME)?)
    }

    /// The names of the libraries that are loaded with it.
    pub(crate) fn needed_libraries(&self) -> impl Iterator<Item = &'data [u8]> {
        let needed = self.dynamic.iter().filter(|it| it.tag == elf::DT_NEEDED);
        needed.filter_map(|it| self.dynamic_string(it.value))
    }

    fn dynamic_string(&self, offset: u64) -> Option<&'data [u8]> {
        let name = Addr(self.dynamic_value(elf::DT_STRTAB)?) + offset;
        self.bytes_from(name).split(|&byte| byte == 0).next()
    }

    /// The segment that stores all of `span`.
    pub(crate) fn load_holding(&self, span: Span) -> Option<&Segment> {
        let holds = |load: &&Segment| {
            load.stored().contains(span.start) && span.size() <= load.stored().end - span.start
        };
        self.loads.iter().find(holds)
    }

    pub(crate) fn offset_of(&self, span: Span) -> Option<FileOffset> {
        let load = self.load_holding(span)?;
        Some(load.offset + (span.start - load.address))
    }

    /// The bytes loaded at `span`, before relocation.
    pub(crate) fn bytes(&self, span: Span) -> Option<&'data [u8]> {
        let start = self.offset_of(span)?.0 as usize;
        self.data.get(start..start + span.size() as usize)
    }

    /// The bytes from `address` to the end of its segment; empty if nothing is stored there.
    pub(crate) fn bytes_from(&self, address: Addr) -> &'data [u8] {
        self.load_holding(Span::sized(address, 1))
            .and_then(|load| self.bytes(Span::new(address, load.stored().end)))
            .unwrap_or_default()
    }

    pub(crate) fn read_u64(&self, address: Addr) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes_from(address).first_chunk()?))
    }

    /// A section's contents, decompressed if need be.
    pub(crate) fn contents(&self, section: &Section<'data>) -> Result<Cow<'data, [u8]>> {
        let damaged = |cause| Error::Malformed(format!("{}: {cause}", section.name.escape_ascii()));
        let decompress = |compressed: object::CompressedData<'data>| {
            // zlib's output is filled with zeros before any of it is read.
            let most = (compressed.data.len() as u64).saturating_mul(MAX_ZLIB_RATIO);
            if compressed.format == CompressionFormat::Zlib && compressed.uncompressed_size > most {
                return Err(Error::Malformed(format!(
                    "{} states a size that its compressed bytes cannot have",
                    section.name.escape_ascii()
                )));
            }
            compressed.decompress().map_err(damaged)
        };
        if section.is_compressed_by_name()
            && let Some(([b'Z', b'L', b'I', b'B', size @ ..], data)) =
                section.bytes.split_first_chunk::<12>()
        {
            let compressed = object::CompressedData {
                format: CompressionFormat::Zlib,
                data,
                uncompressed_size: u64::from_be_bytes(*size),
            };
            return decompress(compressed);
        }
        let raw = &self.raw_sections.iter().as_slice()[section.index];
        let Some((header, offset, compressed_size)) =
            raw.compression(LE, self.data).map_err(damaged)?
        else {
            return Ok(Cow::Borrowed(section.bytes));
        };
        let format = match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
            elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
            _ => CompressionFormat::Unknown,
        };
        let range = CompressedFileRange {
            format,
            offset,
            compressed_size,
            uncompressed_size: header.ch_size.get(LE),
        };
        let compressed = range.data(self.data).map_err(damaged)?;
        decompress(compressed)
    }

    /// Every note in the file's sections.
    pub(crate) fn notes(&self) -> impl Iterator<Item = Note<'data>> {
        let data = self.data;
        self.raw_sections.enumerate().flat_map(move |(index, raw)| {
            let notes = raw.notes(LE, data).ok().flatten().into_iter().flatten();
            notes.map_while(Result::ok).map(move |note| Note {
                section: index.0,
                owner: note.name(),
                kind: note.n_type(LE).0,
                description: note.desc(),
            })
        })
    }

    /// The build id as a profile gives it, in lower-case hexadecimal.
    pub(crate) fn build_id_text(&self) -> Option<String> {
        let bytes = self.build_id()?.iter();
        Some(bytes.map(|byte| format!("{byte:02x}")).collect())
    }

    pub(crate) fn build_id(&self) -> Option<&'data [u8]> {
        Some(self.notes().find(Note::is_build_id)?.description)
    }

    /// Where the build id's value is loaded.
    pub(crate) fn build_id_address(&self) -> Option<Addr> {
        let note = self.notes().find(Note::is_build_id)?;
        let section = &self.sections[note.section];
        let offset = section.bytes.element_offset(note.description.first()?)?;
        (section.is_loaded()).then(|| section.span.start + offset as u64)
    }

    /// The bytes behind all that the headers mention, unless they are only zeros.
    pub(crate) fn appended(&self) -> Option<(FileOffset, &'data [u8])> {
        let table_size = self.sections.len() * usize::from(self.header.e_shentsize.get(LE));
        let sections = (self.sections.iter()).map(|it| (it.offset.0, it.bytes.len() as u64));
        let end = (self.segments.iter().map(|it| (it.offset.0, it.file_size)))
            .chain(sections)
            .chain([(self.header.e_shoff.get(LE), table_size as u64)])
            .filter(|&(_, size)| size > 0)
            .map(|(offset, size)| offset.saturating_add(size))
            .max()?;
        let rest = self.data.get(end as usize..)?;
        (rest.iter().any(|&byte| byte != 0)).then_some((FileOffset(end), rest))
    }
}

pub(crate) struct Note<'data> {
    /// The index of the section that holds it.
    pub(crate) section: usize,
    pub(crate) owner: &'data [u8],
    pub(crate) kind: u32,
    pub(crate) description: &'data [u8],
}

impl Note<'_> {
    pub(crate) fn is_build_id(&self) -> bool {
        self.owner == b"GNU" && self.kind == elf::NT_GNU_BUILD_ID.0
    }
}

/// Views `bytes` as an array of records, leaving out an incomplete last one.
pub(super) fn whole_records<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>())
        .map_or(&[], |(records, _)| records)
}

fn read_header(data: &[u8]) -> Result<&FileHeader> {
    let refuse = |what: &str| {
        Err(Error::Unsupported(format!(
            "the file is {what}; restitch takes linked x86-64 ELF programs and shared libraries"
        )))
    };
    match data {
        [] => return refuse("empty"),
        [b'#', b'!', ..] => return refuse("a script"),
        [b'!', b'<', ..] => return refuse("an archive"),
        [0x7f, b'E', b'L', b'F', 1, ..] => return refuse("32-bit"),
        [0x7f, b'E', b'L', b'F', _, 2, ..] => return refuse("for another architecture"),
        [0x7f, b'E', b'L', b'F', ..] => {}
        _ => return refuse("not ELF"),
    }
    let header = FileHeader::parse(data).map_err(Error::malformed("ELF header"))?;
    if header.e_machine.get(LE) != elf::EM_X86_64 {
        return refuse("for another architecture");
    }
    match header.e_type.get(LE) {
        elf::ET_EXEC | elf::ET_DYN => Ok(header),
        elf::ET_REL => refuse("an object file or kernel module"),
        elf::ET_CORE => refuse("a core dump"),
        _ => refuse("of an unknown ELF type"),
    }
}

fn read_section<'data>(
    index: usize,
    name: &'data [u8],
    raw: &RawSection,
    data: &'data [u8],
) -> object::Result<Section<'data>> {
    let kind = raw.sh_type.get(LE);
    Ok(Section {
        index,
        name,
        kind,
        flags: raw.sh_flags.get(LE),
        span: Span::sized(Addr(raw.sh_addr.get(LE)), raw.sh_size.get(LE)),
        offset: FileOffset(raw.sh_offset.get(LE)),
        link: raw.sh_link.get(LE),
        info: raw.sh_info.get(LE),
        alignment: raw.sh_addralign.get(LE),
        entry_size: raw.sh_entsize.get(LE),
        // The null section's size field may hold the number of sections.
        bytes: match kind {
            elf::SHT_NULL => &[],
            _ => raw.data(LE, data)?,
        },
    })
}
