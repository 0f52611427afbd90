//! Relocations: the dynamic ones, and those that `--emit-relocs` leaves behind.

use object::LittleEndian;
use object::elf::{self, DynamicTag, RelocationType};
use object::read::elf::{Crel, RelrIterator, SectionHeader as _};

use super::file::whole_records;
use super::{Elf, FileHeader, LE, Section};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Relocation {
    /// The place that is relocated.
    pub(crate) location: Addr,
    pub(crate) kind: RelocationType,
    pub(crate) symbol: u32,
    pub(crate) addend: i64,
    /// Where the loader reads the addend: in the RELA entry, or at `location` for RELR.
    pub(crate) addend_location: Addr,
}

/// The dynamic relocations, sorted by location. RELR entries read as `R_X86_64_RELATIVE`.
pub(crate) fn dynamic(file: &Elf<'_>) -> Result<Vec<Relocation>> {
    const ANDROID_PACKED: [i64; 2] = [0x6000_000f, 0x6000_0011];
    let unread = |tag: DynamicTag| tag == elf::DT_REL || ANDROID_PACKED.contains(&tag.0);
    if file.dynamic.iter().any(|entry| unread(entry.tag)) {
        return Err(Error::Unsupported(
            "the file's dynamic relocations are neither RELA nor RELR; \
             link it without -z rel or --pack-dyn-relocs=android"
                .into(),
        ));
    }
    let table = |address, size| {
        let start = Addr(file.dynamic_value(address)?);
        Some(Span::sized(start, file.dynamic_value(size)?)).filter(|span| !span.is_empty())
    };
    let bytes = |span| {
        file.bytes(span)
            .ok_or_else(|| Error::Malformed("a relocation table lies outside the file".into()))
    };
    let mut rela_tables: Vec<Span> = [
        table(elf::DT_RELA, elf::DT_RELASZ),
        table(elf::DT_JMPREL, elf::DT_PLTRELSZ),
    ]
    .into_iter()
    .flatten()
    .collect();
    if file.dynamic.is_empty() {
        // A static program's start-up code applies these itself.
        let applied = |section: &&Section| {
            section.is_loaded() && section.kind == elf::SHT_RELA && !section.bytes.is_empty()
        };
        rela_tables.extend(file.sections.iter().filter(applied).map(|table| table.span));
    }

    let read = |span| {
        Ok((
            span,
            whole_records::<elf::Rela64<LittleEndian>>(bytes(span)?),
        ))
    };
    let tables: Vec<_> = rela_tables.into_iter().map(read).collect::<Result<_>>()?;
    let mut relocations = Vec::with_capacity(tables.iter().map(|(_, entries)| entries.len()).sum());
    for (span, entries) in tables {
        relocations.extend(entries.iter().zip(0..).map(|(entry, index)| Relocation {
            location: Addr(entry.r_offset.get(LE)),
            kind: entry.r_type(LE, false),
            symbol: entry.r_sym(LE, false),
            addend: entry.r_addend.get(LE),
            addend_location: span.start + (index * 24 + 16),
        }));
    }
    if let Some(span) = table(elf::DT_RELR, elf::DT_RELRSZ) {
        for location in RelrIterator::<FileHeader>::new(LE, whole_records(bytes(span)?)) {
            let location = Addr(location);
            let addend = file.read_u64(location).ok_or_else(|| {
                Error::Malformed(format!(
                    "a RELR entry points at {location}, outside the file"
                ))
            })?;
            relocations.push(Relocation {
                location,
                kind: elf::R_X86_64_RELATIVE,
                symbol: 0,
                addend: addend as i64,
                addend_location: location,
            });
        }
    }
    relocations.sort_by_key(|relocation| relocation.location);
    // DT_RELA may take in DT_JMPREL's entries.
    relocations.dedup();
    Ok(relocations)
}

/// Whether the section was left by `--emit-relocs`.
pub(crate) fn is_link_time_table(section: &Section<'_>) -> bool {
    !section.is_loaded() && matches!(section.kind, elf::SHT_RELA | elf::SHT_REL | elf::SHT_CREL)
}

/// The entries of a table left by `--emit-relocs`. Their symbols are in `.symtab`.
pub(crate) fn link_time(file: &Elf<'_>, table: &Section<'_>) -> Result<Vec<Crel>> {
    let raw = &file.raw_sections.iter().as_slice()[table.index];
    let read = || -> object::Result<_> {
        if let Some((entries, _)) = raw.crel(LE, file.data)? {
            return entries.collect();
        }
        let entries = raw.rela(LE, file.data)?.map_or(&[][..], |table| table.0);
        let convert = |entry| Crel::from_rela(entry, LE, false);
        Ok(entries.iter().map(convert).collect())
    };
    read().map_err(Error::malformed("link-time relocations"))
}
