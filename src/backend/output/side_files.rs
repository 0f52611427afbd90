//! The files beside the output that only debuggers read: a debug file and split DWARF.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use object::elf::{self, ProgramHeader64, SectionHeader64};
use object::pod::{Pod, bytes_of, bytes_of_slice, slice_from_all_bytes};
use object::{LittleEndian, U32, U64};

use super::symbols::SymbolTable;
use super::{NonLoaded, Output, header};
use crate::base::error::{Error, Result};
use crate::base::ids::FileOffset;
use crate::format::elf::{DEBUG_LINK, Elf, FileHeader, LE, Section, Segment};

type Header = SectionHeader64<LittleEndian>;

/// The section that names a debug file: the name, padded to four bytes, and the file's CRC-32,
/// which [`Output::detach_debug_file`] fills in.
pub(crate) fn debug_link(name: &OsStr) -> NonLoaded {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(4) + 4, 0);
    NonLoaded {
        alignment: 4,
        ..NonLoaded::new(DEBUG_LINK, bytes)
    }
}

/// A relocatable file that holds just these sections.
pub(crate) fn relocatable<'a>(input: &Elf<'_>, sections: &'a [NonLoaded]) -> Output<'a> {
    let mut header = *input.header;
    header.e_type.set(LE, elf::ET_REL);
    header.e_entry.set(LE, 0);
    header.e_phentsize.set(LE, 0);
    let mut file = SideFile::new(&[]);
    file.add(b"", blank(), &[][..]);
    sections
        .iter()
        .for_each(|section| file.add_new(section, section.bytes.as_slice()));
    file.finish(header, &[])
}

/// A file with the output's headers and these symbols, and no other contents.
pub(super) fn symbols_only(
    input: &Elf<'_>,
    segments: &[Segment],
    sections: &[header::Header<'_>],
    symbols: SymbolTable<'_>,
) -> Output<'static> {
    let mut segments = Vec::from_iter(segments.iter().map(|it| it.to_raw()));
    segments.iter_mut().for_each(empty_segment);
    let mut file = SideFile::new(&segments);
    file.add(b"", blank(), &[][..]);
    for section in (sections[1..].iter()).take_while(|it| it.flags.contains(elf::SHF_ALLOC)) {
        let emptied = header::Header {
            name: Cow::default(),
            kind: elf::SHT_NOBITS,
            flags: elf::SectionFlags(section.flags.0 & !elf::SHF_INFO_LINK.0),
            link: 0,
            info: 0,
            ..*section
        };
        file.add(&section.name, emptied.to_raw(0), &[][..]);
    }
    file.add_symbols(symbols);
    file.finish(*input.header, &segments)
}

fn empty_segment(segment: &mut ProgramHeader64<LittleEndian>) {
    let offset = segment.p_vaddr.get(LE) % segment.p_align.get(LE).max(1);
    segment.p_offset.set(LE, offset);
    segment.p_filesz.set(LE, 0);
}

impl<'a> Output<'a> {
    /// Makes what `objcopy --only-keep-debug` would of this file, had it `companion`'s debug
    /// sections with `updated` in their places, and points this file's debug link at the result.
    pub(crate) fn detach_debug_file(
        &mut self,
        companion: &'a Elf<'a>,
        updated: &'a [NonLoaded],
    ) -> Result<Output<'a>> {
        let header: FileHeader = self.records(0, 1)?[0];
        let mut segments: Vec<ProgramHeader64<LittleEndian>> =
            self.records(header.e_phoff.get(LE), header.e_phnum.get(LE).into())?;
        segments.iter_mut().for_each(empty_segment);
        let sections: Vec<Header> =
            self.records(header.e_shoff.get(LE), header.e_shnum.get(LE).into())?;
        let contents = |section: &Header| {
            self.records::<u8>(section.sh_offset.get(LE), section.sh_size.get(LE))
        };
        let (names, sections) = sections.split_last().ok_or_else(unreadable)?;
        let names = contents(names)?;

        let (mut file, mut link_end) = (SideFile::new(&segments), None);
        for &(mut section) in sections {
            let mut name = names[section.sh_name.get(LE) as usize..]
                .split(|&byte| byte == 0)
                .next()
                .unwrap_or_default();
            if name == DEBUG_LINK.as_bytes() {
                link_end = Some(section.sh_offset.get(LE) + section.sh_size.get(LE));
                // Symbols count sections, so its place must stay.
                (name, section) = (b"", blank());
            }
            let is_kept = matches!(
                section.sh_type.get(LE),
                elf::SHT_NULL | elf::SHT_NOTE | elf::SHT_SYMTAB
            ) || matches!(name, b".strtab" | b".comment");
            let bytes = if is_kept {
                contents(&section)?
            } else {
                Vec::new()
            };
            if !is_kept {
                section.sh_type.set(LE, elf::SHT_NOBITS);
            }
            file.add(name, section, bytes);
        }
        if let Some(symbols) = self.detached_symbols.take() {
            file.add_symbols(symbols);
        }
        let stays = |old: &&Section<'_>| {
            old.is_debug_information() && !updated.iter().any(|new| new.name.as_bytes() == old.name)
        };
        for old in companion.sections.iter().filter(stays) {
            file.add(
                old.name,
                described(
                    old.kind,
                    old.flags,
                    old.alignment,
                    old.entry_size,
                    old.bytes.len(),
                ),
                old.bytes,
            );
        }
        updated
            .iter()
            .for_each(|section| file.add_new(section, section.bytes.as_slice()));
        let file = file.finish(header, &segments);

        let mut checksum = flate2::CrcWriter::new(std::io::sink());
        file.write_to(&mut checksum).map_err(|_| unreadable())?;
        let field = FileOffset(link_end.ok_or_else(unreadable)? - 4);
        self.overlay
            .write(field, &checksum.crc().sum().to_le_bytes());
        Ok(file)
    }

    /// The bytes may lie in several chunks, if those have no holes between them.
    fn read(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        let mut found = Vec::new();
        for (start, bytes) in &self.chunks {
            let from = (offset + found.len() as u64).checked_sub(start.0);
            if let Some(rest) = from.and_then(|from| bytes.get(from as usize..)) {
                found.extend(&rest[..rest.len().min(size as usize - found.len())]);
            }
        }
        (found.len() as u64 == size)
            .then_some(found)
            .ok_or_else(unreadable)
    }

    fn records<T: Pod>(&self, offset: u64, count: u64) -> Result<Vec<T>> {
        let mut bytes = self.read(offset, count * size_of::<T>() as u64)?;
        self.overlay.apply(FileOffset(offset), &mut bytes);
        let records = slice_from_all_bytes(&bytes);
        Ok(records.map_err(|()| unreadable())?.to_vec())
    }
}

fn unreadable() -> Error {
    Error::Unsupported("the output's sections cannot be divided between it and a debug file".into())
}

struct SideFile<'a> {
    output: Output<'a>,
    headers: Vec<Header>,
    names: Vec<u8>,
}

impl<'a> SideFile<'a> {
    fn new(segments: &[ProgramHeader64<LittleEndian>]) -> Self {
        let mut output = Output::default();
        output.push(vec![0; size_of::<FileHeader>() + size_of_val(segments)], 1);
        Self {
            output,
            headers: Vec::new(),
            names: vec![0],
        }
    }

    fn add(&mut self, name: &[u8], mut header: Header, bytes: impl Into<Cow<'a, [u8]>>) {
        if header.sh_type.get(LE) != elf::SHT_NULL {
            header.sh_name.set(LE, self.names.len() as u32);
            self.names.extend(name.iter().chain(&[0]));
            header.sh_offset.set(
                LE,
                self.output
                    .push(bytes, header.sh_addralign.get(LE).min(8))
                    .0,
            );
        }
        self.headers.push(header);
    }

    fn add_new(&mut self, section: &NonLoaded, bytes: impl Into<Cow<'a, [u8]>>) {
        let bytes = bytes.into();
        let header = described(
            section.kind,
            section.flags,
            section.alignment,
            section.entry_size,
            bytes.len(),
        );
        self.add(section.name.as_bytes(), header, bytes);
    }

    fn add_symbols(&mut self, symbols: SymbolTable<'_>) {
        let first = self.headers.len();
        for (old, section) in symbols.sections {
            self.add_new(&section, [old, &section.bytes].concat());
        }
        let table = &mut self.headers[first];
        table.sh_link.set(LE, first as u32 + 1);
        table.sh_info.set(LE, symbols.first_global as u32);
    }

    fn finish(
        mut self,
        mut header: FileHeader,
        segments: &[ProgramHeader64<LittleEndian>],
    ) -> Output<'a> {
        let names = [&self.names, b".shstrtab\0".as_slice()].concat();
        self.add(
            b".shstrtab",
            described(elf::SHT_STRTAB, elf::SectionFlags(0), 1, 0, names.len()),
            names,
        );
        header.e_phoff.set(
            LE,
            if segments.is_empty() {
                0
            } else {
                size_of::<FileHeader>() as u64
            },
        );
        header.e_phnum.set(LE, segments.len() as u16);
        header.e_shoff.set(
            LE,
            self.output
                .push(bytes_of_slice(&self.headers).to_vec(), 8)
                .0,
        );
        header.e_shnum.set(LE, self.headers.len() as u16);
        header
            .e_shstrndx
            .set(LE, elf::SymbolSection(self.headers.len() as u16 - 1));
        self.output.chunks[0].1 = [bytes_of(&header), bytes_of_slice(segments)]
            .concat()
            .into();
        self.output
    }
}

fn blank() -> Header {
    described(elf::SHT_NULL, elf::SectionFlags(0), 0, 0, 0)
}

fn described(
    kind: elf::SectionType,
    flags: elf::SectionFlags,
    alignment: u64,
    entry_size: u64,
    size: usize,
) -> Header {
    Header {
        sh_name: U32::default(),
        sh_type: U32::new(LE, kind),
        sh_flags: U64::new(LE, flags),
        sh_addr: U64::default(),
        sh_offset: U64::default(),
        sh_size: U64::new(LE, size as u64),
        sh_link: U32::default(),
        sh_info: U32::default(),
        sh_addralign: U64::new(LE, alignment),
        sh_entsize: U64::new(LE, entry_size),
    }
}
