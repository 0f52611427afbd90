//! The places in the input from which an address in code can come.

use object::elf;
use rayon::prelude::*;

use super::code::{field_range, field_target};
use super::layout::stored_sections;
use super::programs::Programs;
use crate::base::error::Result;
use crate::base::ids::{Addr, Span};
use crate::format::elf::relocations::{self, Relocation};
use crate::format::elf::{Elf, Section};
use crate::x86::{Field, FieldKind, Instruction};

const SYMBOL_SIZE: u64 = 24;

/// Bytes of the input that give an address in code.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) location: Span,
    pub(super) value: Addr,
    pub(super) kind: FieldKind,
    /// What a relative field counts from.
    base: Addr,
    pub(super) origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The loader or the instruction's form says that it is an address.
    Certain,
    /// A number in a fixed-address file, which may only look like one.
    Number,
    /// Behind an unknown instruction, so perhaps not an operand at all.
    Doubtful,
    /// An ifunc's resolver, which the loader calls and the program never sees.
    Called,
}

impl Source {
    pub(super) fn operand(instruction: &Instruction, field: Field, is_clean: bool) -> Self {
        let start = instruction.address + u64::from(field.offset);
        Self {
            location: Span::sized(start, field_range(field).len() as u64),
            value: field.target,
            kind: field.kind,
            base: instruction.end(),
            origin: match field.kind {
                _ if !is_clean => Origin::Doubtful,
                FieldKind::Relative => Origin::Certain,
                _ => Origin::Number,
            },
        }
    }

    fn word(location: Addr, value: u64, origin: Origin) -> Self {
        Self {
            location: Span::sized(location, 8),
            value: Addr(value),
            kind: FieldKind::Absolute64,
            base: Addr(0),
            origin,
        }
    }

    /// The address that the output gives in its place.
    pub(super) fn value_after(&self, programs: &Programs<'_>) -> Option<Addr> {
        field_target(self.kind, programs.files.after(self.location)?, self.base)
    }
}

/// In a fixed-address file linked with `--emit-relocs`, which numbers are addresses.
pub(super) struct LinkTimeRelocations(Option<Vec<(Addr, elf::RelocationType)>>);

impl LinkTimeRelocations {
    pub(super) fn read(file: &Elf<'_>) -> Result<Self> {
        let applies_to_loaded = |table: &&Section| {
            let target = file.sections.get(table.info as usize);
            relocations::is_link_time_table(table) && target.is_some_and(Section::is_loaded)
        };
        let tables: Vec<_> = file.sections.iter().filter(applies_to_loaded).collect();
        if tables.is_empty() || !file.is_fixed_address() {
            return Ok(Self(None));
        }
        let mut places = Vec::new();
        for table in tables {
            let entries = relocations::link_time(file, table)?.into_iter();
            places.extend(entries.map(|entry| (Addr(entry.r_offset), entry.r_type)));
        }
        places.par_sort_unstable_by_key(|(location, _)| *location);
        Ok(Self(Some(places)))
    }

    pub(super) fn show_pointers(&self, file: &Elf<'_>) -> bool {
        !file.is_fixed_address() || self.0.is_some()
    }

    /// `None` if there is no telling.
    pub(super) fn is_address(&self, location: Addr) -> Option<bool> {
        let places = self.0.as_ref()?;
        Some((places.binary_search_by_key(&location, |it| it.0)).is_ok())
    }
}

/// Every source of a code address outside code.
pub(super) fn data_sources(programs: &Programs<'_>, linked: &LinkTimeRelocations) -> Vec<Source> {
    let input = programs.files.input;
    let certain = |location, value| Source::word(location, value, Origin::Certain);
    let relocated = programs.relocations.iter().filter(|it| is_relative(it));
    let mut sources: Vec<_> = relocated
        .map(|it| match it.kind {
            elf::R_X86_64_IRELATIVE => {
                Source::word(it.addend_location, it.addend as u64, Origin::Called)
            }
            _ => certain(it.addend_location, it.addend as u64),
        })
        .collect();
    let tags = input.dynamic.iter();
    let tags = tags.filter(|entry| matches!(entry.tag, elf::DT_INIT | elf::DT_FINI));
    sources.extend(tags.map(|entry| certain(entry.location, entry.value)));
    let symbols = std::iter::zip(&programs.inventory.dynamic_symbols, symbol_locations(input));
    let defined = symbols.filter(|(symbol, _)| symbol.is_defined());
    sources.extend(defined.map(|(symbol, at)| certain(at + 8, symbol.address.0)));

    let in_code = |source: &Source| programs.old_code.contains(source.value);
    sources.retain(in_code);
    let data = stored_sections(input).filter(|it| it.is_program_data() && input.is_fixed_address());
    for section in data {
        // The linker makes the GOT itself, and records no relocations for it.
        let origin = match section.name.starts_with(b".got") {
            true => Origin::Certain,
            false => Origin::Number,
        };
        let skipped = section.span.start.0.wrapping_neg() % 8;
        let (words, _) = (section.bytes.get(skipped as usize..).unwrap_or_default()).as_chunks();
        let word = |(index, bytes): (usize, &[u8; 8])| {
            let location = section.span.start + (skipped + index as u64 * 8);
            Source::word(location, u64::from_le_bytes(*bytes), origin)
        };
        sources.par_extend(words.par_iter().enumerate().map(word).filter(in_code));

        let places = (section.span).select(linked.0.as_deref().unwrap_or_default(), |it| it.0);
        let fields = places.iter().filter_map(|&(location, kind)| {
            let (kind, size) = match kind {
                elf::R_X86_64_64 => (FieldKind::Absolute64, 8),
                elf::R_X86_64_32 | elf::R_X86_64_32S => (FieldKind::Absolute32, 4),
                _ => return None,
            };
            let value = field_target(kind, input.bytes_from(location), Addr(0))?;
            Some(Source {
                location: Span::sized(location, size),
                kind,
                ..certain(location, value.0)
            })
        });
        sources.extend(fields.filter(in_code));
    }
    // An aligned word that a narrower field starts is only that field.
    sources.par_sort_by_key(|source| (source.location.start, source.origin != Origin::Certain));
    sources.dedup_by_key(|source| source.location.start);
    sources
}

pub(super) fn is_relative(relocation: &Relocation) -> bool {
    matches!(
        relocation.kind,
        elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE
    )
}

/// The address of each dynamic symbol's record.
pub(super) fn symbol_locations(file: &Elf<'_>) -> impl Iterator<Item = Addr> {
    let table = file.sections.iter().find(|it| it.kind == elf::SHT_DYNSYM);
    let span = table.map_or(Span::default(), |table| table.span);
    (0..span.size() / SYMBOL_SIZE).map(move |index| span.start + index * SYMBOL_SIZE)
}
