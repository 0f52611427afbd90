//! The sections that gave way to program headers: only headers and dynamic tags may lead to them.
//!
//! Operands and relocations are held against them where those are read.

use object::elf;
use rayon::prelude::*;

use super::mismatch::{Check, Pair};
use crate::base::ids::{Addr, Span};
use crate::format::elf::{Elf, Section, symbols};

/// Section headers only suggest these. The bytes, and all that points at them, are compared later.
pub(super) fn find(input: &Elf<'_>, output: &Elf<'_>) -> Vec<(Span, Addr)> {
    let is_found_through_headers = |section: &&Section| match section.kind {
        _ if !section.is_loaded() || section.bytes.is_empty() => false,
        elf::SHT_NOTE => true,
        elf::SHT_PROGBITS => section.name == b".interp",
        elf::SHT_DYNSYM
        | elf::SHT_STRTAB
        | elf::SHT_HASH
        | elf::SHT_GNU_HASH
        | elf::SHT_GNU_VERSYM
        | elf::SHT_GNU_VERDEF
        | elf::SHT_GNU_VERNEED
        | elf::SHT_RELA
        | elf::SHT_RELR => !input.dynamic.is_empty(),
        _ => false,
    };
    let [mut old, mut new] = [input, output]
        .map(|file| Vec::from_iter(file.sections.iter().filter(is_found_through_headers)));
    let mut take = |old: &Section, is_place: &dyn Fn(Addr) -> bool| {
        let is_copy = |new: &&Section| {
            (new.name, new.kind) == (old.name, old.kind)
                && (new.span.size() == old.span.size()
                    || is_per_symbol(old) && new.span.size() > old.span.size())
                && is_place(new.span.start)
        };
        Some(new.remove(new.iter().position(is_copy)?).span.start)
    };
    old.retain(|old| take(old, &|place| place == old.span.start).is_none());
    let copy_of = |old: &Section| {
        let is_aligned =
            |place: Addr| (place - old.span.start).is_multiple_of(old.alignment.max(1));
        Some((old.span, take(old, &is_aligned)?))
    };
    old.into_iter().filter_map(copy_of).collect()
}

/// Whether it grows when dynamic symbols are added.
pub(super) fn is_per_symbol(section: &Section<'_>) -> bool {
    matches!(
        section.kind,
        elf::SHT_DYNSYM | elf::SHT_GNU_VERSYM | elf::SHT_HASH | elf::SHT_GNU_HASH
    )
}

pub(super) fn check_unused(input: &Elf<'_>, displaced: &[(Span, Addr)]) -> Check {
    let holder = |address| displaced.iter().find(|(old, _)| old.contains(address));
    let reject = |at, what: &str| Err(Pair::same(at).mismatch(what));
    let mut notes = Vec::new();
    for note in input.notes() {
        let section = &input.sections[note.section];
        if !section.is_loaded() || holder(section.span.start).is_none() {
            continue;
        }
        let is_known = match note.owner {
            b"GNU" => [1, 3, 4, 5].contains(&note.kind),
            b"FDO" => [0xcafe_1a7e, 0x407c_0c0a].contains(&note.kind),
            _ => false,
        };
        if !is_known {
            let what = "a note has moved that may hold a distance to something that has not";
            return reject(section.span.start, what);
        }
        notes.push(section.span);
    }
    let exported = symbols::read(input, elf::SHT_DYNSYM).unwrap_or_default();
    let mut exported = (exported.iter()).filter(|it| it.is_defined() && it.kind != elf::STT_TLS);
    if let Some(symbol) = exported.find(|it| holder(it.address).is_some()) {
        return reject(
            symbol.address,
            "a dynamic symbol names a section that has moved",
        );
    }
    for (table, size) in [
        (elf::DT_RELA, elf::DT_RELASZ),
        (elf::DT_JMPREL, elf::DT_PLTRELSZ),
        (elf::DT_RELR, elf::DT_RELRSZ),
    ] {
        let distance = |at: Addr| holder(at).map_or(0, |(old, new)| *new - old.start);
        if let (Some(start), Some(size @ 1..)) =
            (input.dynamic_value(table), input.dynamic_value(size))
            && distance(Addr(start)) != distance(Addr(start) + (size - 1))
        {
            return reject(Addr(start), "only part of a table of relocations has moved");
        }
    }
    match word_naming(input, &notes) {
        Some(word) => reject(word, "a word of data leads to a note that has moved"),
        None => Ok(()),
    }
}

/// The first word that is an offset to one of `spans`, or in a fixed-address file its address.
fn word_naming(file: &Elf<'_>, spans: &[Span]) -> Option<Addr> {
    let start = spans.iter().map(|it| it.start).min()?;
    let all = Span::new(start, spans.iter().map(|it| it.end).max()?);
    let is_named = |at: Addr| all.contains(at) && spans.iter().any(|it| it.contains(at));
    let is_fixed = file.is_fixed_address();
    let mut data = file.sections.iter().filter(|it| it.is_program_data());
    data.find_map(|section| {
        let first = Addr(section.span.start.0.next_multiple_of(4));
        let bytes = section.bytes.get((first - section.span.start) as usize..)?;
        let words = bytes.as_chunks().0.par_iter().with_min_len(1 << 16);
        let (index, _) = words.enumerate().find_first(|&(index, &word)| {
            let value = i32::from_le_bytes(word);
            is_named((first + 4 * index as u64).offset(value.into()))
                || is_fixed && is_named(Addr(value as u64))
        })?;
        Some(first + 4 * index as u64)
    })
}
