//! Uses of a function's address that no relocation or decoded instruction shows.

use object::elf;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::base::ids::{Addr, Span};
use crate::format::elf::{Elf, Section};
use crate::recover::Program;
use crate::x86::Flow;

/// The entries among `candidates` whose address may be used in a way that cannot be changed.
pub(super) fn uses(program: &Program<'_>, is_patchable: &[bool], candidates: &[Addr]) -> Vec<Addr> {
    if candidates.is_empty() {
        return Vec::new();
    }
    let image = &program.image;
    let wanted: FxHashSet<Addr> = candidates.iter().copied().collect();
    let mut found = vec![image.file.entry()];
    found.extend(
        candidates
            .iter()
            .filter(|&&entry| may_be_more_than_an_entry(program, entry)),
    );

    let symbols = image.symbols.iter().chain(&image.dynamic_symbols);
    let markers = symbols.filter(|symbol| {
        symbol.is_defined() && !symbol.is_function() && symbol.kind != elf::STT_SECTION
    });
    found.extend(markers.map(|symbol| symbol.address));
    let with_offset = image
        .relocations
        .iter()
        .filter(|entry| entry.symbol != 0 && entry.addend != 0);
    for entry in with_offset {
        if let Some(symbol) = image.dynamic_symbols.get(entry.symbol as usize) {
            found.extend([symbol.address, symbol.address.offset(entry.addend)]);
        }
    }

    let unsure_ranges = program
        .ranges
        .iter()
        .zip(is_patchable)
        .filter(|(_, is_patchable)| !**is_patchable);
    let unsure: Vec<Span> = (unsure_ranges.map(|(range, _)| range.span))
        .chain(program.survey.gaps.iter().map(|(gap, _)| *gap))
        .collect();
    found.par_extend(
        unsure
            .par_iter()
            .flat_map_iter(|&span| in_unknown_code(program, span))
            .filter(|target| wanted.contains(target)),
    );
    found.extend(
        program
            .evidence
            .far
            .possible_targets()
            .filter(|it| wanted.contains(it)),
    );
    for section in (image.file.sections.iter()).filter(|it| may_hold_anything(image.file, it)) {
        let chunks = section.bytes.par_chunks(1 << 16).enumerate();
        found.par_extend(chunks.flat_map_iter(|(index, chunk)| {
            let mut named = Vec::new();
            let targets = as_offsets(program, section.span.start + (index << 16) as u64, chunk);
            // Unlike `collect`, this makes one plain loop of the nested iterators.
            (targets.filter(|target| wanted.contains(target))).for_each(|it| named.push(it));
            let numbers = as_numbers(program, section.span.start + (index << 16) as u64, chunk);
            named.extend(
                numbers
                    .filter(|it| wanted.contains(&it.1) && is_unaccounted(program, section, it.0))
                    .map(|it| it.1),
            );
            named
        }));
    }
    found
}

/// Whether the section is loaded, and is none of the tables that the loader and the unwinder read.
fn may_hold_anything(file: &Elf<'_>, section: &Section<'_>) -> bool {
    let is_for_the_loader = match section.kind {
        elf::SHT_RELA | elf::SHT_RELR => {
            let tables = [
                (elf::DT_RELA, elf::DT_RELASZ),
                (elf::DT_JMPREL, elf::DT_PLTRELSZ),
                (elf::DT_RELR, elf::DT_RELRSZ),
            ];
            let holds = |(start, size)| {
                Some(
                    Span::sized(Addr(file.dynamic_value(start)?), file.dynamic_value(size)?)
                        .contains(section.span.start),
                )
            };
            file.dynamic.is_empty() || tables.into_iter().any(|it| holds(it) == Some(true))
        }
        elf::SHT_PROGBITS => !section.is_program_data(),
        kind => [
            elf::SHT_DYNAMIC,
            elf::SHT_DYNSYM,
            elf::SHT_STRTAB,
            elf::SHT_HASH,
            elf::SHT_GNU_HASH,
            elf::SHT_GNU_VERSYM,
            elf::SHT_GNU_VERDEF,
            elf::SHT_GNU_VERNEED,
            elf::SHT_X86_64_UNWIND,
        ]
        .contains(&kind),
    };
    section.is_loaded() && !is_for_the_loader
}

/// Whether nothing says that the word at `location` is an address, so that it would not change with one.
fn is_unaccounted(program: &Program<'_>, section: &Section<'_>, location: Addr) -> bool {
    match program.image.file.is_fixed_address() {
        true => !section.is_program_data(),
        false => program.image.relocation_at(location).is_none(),
    }
}

/// The aligned words of `bytes` that lie among the code, each with its place. A program that relocates
/// itself adds its base to such numbers.
fn as_numbers<'a>(
    program: &Program<'_>,
    start: Addr,
    bytes: &'a [u8],
) -> impl Iterator<Item = (Addr, Addr)> + 'a {
    let (skipped, code) = (start.0.wrapping_neg() % 8, all_code(program));
    let (words, _) = bytes
        .get(skipped as usize..)
        .unwrap_or_default()
        .as_chunks();
    (words.iter().zip(0..))
        .map(move |(word, index)| {
            (
                start + (skipped + index * 8),
                Addr(u64::from_le_bytes(*word)),
            )
        })
        .filter(move |word| code.contains(word.1))
}

fn all_code(program: &Program<'_>) -> Span {
    let sections = &program.image.code_sections;
    (sections.first().zip(sections.last())).map_or(Span::default(), |(first, last)| {
        Span::new(first.span.start, last.span.end)
    })
}

/// Whether the address may also mark the start of a section or the end of what lies before it, or
/// lead to bytes that are read through a pointer, as with kCFI and `-fsanitize=function`.
fn may_be_more_than_an_entry(program: &Program<'_>, entry: Addr) -> bool {
    let is_first = program
        .image
        .code_section_at(entry)
        .is_none_or(|section| section.span.start == entry);
    let follows_gap = program
        .survey
        .gaps
        .binary_search_by_key(&entry, |(gap, _)| gap.end)
        .is_ok();
    let follows_oddity = program.range_at(entry - 1).is_some_and(|previous| {
        let runs_on = matches!(
            program.survey.ranges[previous].last,
            None | Some(Flow::Next | Flow::Invalid)
        );
        runs_on
            || program.functions[program.owners[previous]]
                .obstacle
                .is_some()
    });
    is_first || follows_gap || follows_oddity
}

/// Whatever a displacement at any byte of `span` could name, other than as a call or jump.
fn in_unknown_code<'a>(program: &'a Program<'_>, span: Span) -> impl Iterator<Item = Addr> + 'a {
    let bytes = program.image.bytes(span);
    (0..bytes.len())
        .filter(move |&at| at == 0 || !matches!(bytes[at - 1], 0xe8 | 0xe9))
        .flat_map(move |at| {
            let offset = bytes[at..]
                .first_chunk()
                .map(|field| i32::from_le_bytes(*field));
            let field = span.start + at as u64;
            offset
                .into_iter()
                .flat_map(move |offset| [field, field + 4].map(|base| base.offset(offset.into())))
        })
}

/// Whatever the 32-bit words of `bytes` could name as offsets: from themselves, as `.long f - .`
/// does, or from the object that they are in, as a relative vtable does.
fn as_offsets<'a>(
    program: &'a Program<'_>,
    start: Addr,
    bytes: &'a [u8],
) -> impl Iterator<Item = Addr> + 'a {
    const VTABLE_HEADER: u64 = 8;
    let starts = (program.evidence.far).data_starts(&program.survey.data_starts);
    let code = all_code(program);
    let reach = Span::new(code.start, code.end + (1 << 16));
    let skipped = (start.0.wrapping_neg() % 4) as usize;
    let (words, _) = bytes.get(skipped..).unwrap_or_default().as_chunks();
    (words.iter().zip(0..))
        .map(move |(word, index)| {
            (
                start + (skipped as u64 + index * 4),
                i64::from(i32::from_le_bytes(*word)),
            )
        })
        .filter(move |&(location, offset)| reach.contains(location.offset(offset)))
        .flat_map(move |(location, offset)| {
            let object = starts[..starts.partition_point(|&start| start <= location)]
                .last()
                .copied()
                .unwrap_or(location);
            [location, location + 4, object, object + VTABLE_HEADER].map(|base| base.offset(offset))
        })
}
