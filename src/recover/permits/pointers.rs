//! The functions whose address may change: those whose every source can be seen, and whose value
//! nothing is seen to depend on.

use object::elf;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::hidden;
use crate::base::error::Result;
use crate::base::ids::{Addr, Span};
use crate::format::elf::relocations;
use crate::recover::{CodePointer, Program, Reference};

/// Entries whose addresses change, and everything that gives one of them.
#[derive(Default)]
pub(crate) struct Pointers {
    /// Sorted.
    pub(crate) entries: Vec<Addr>,
    pub(crate) words: Vec<CodePointer>,
    pub(crate) operands: Vec<Reference>,
}

pub(super) fn that_may_change(
    program: &Program<'_>,
    is_patchable: &[bool],
    new_entry: impl Fn(Addr) -> Option<u64> + Sync,
) -> Result<Pointers> {
    let (image, evidence) = (&program.image, &program.evidence);
    if evidence.has_unknown_tables {
        return Ok(Pointers::default());
    }
    let is_moved = |address: &Addr| new_entry(*address).is_some();
    let mut kept = FxHashSet::default();
    // Without relocations, a pointer cannot be told from a number.
    let relocated = match image.file.is_fixed_address() {
        true => match link_time_fields(program, &is_moved)? {
            None => return Ok(Pointers::default()),
            fields => fields,
        },
        false => None,
    };

    let operands: Vec<(bool, Reference)> = (program.survey.ranges.par_iter().zip(is_patchable))
        .flat_map_iter(|(scan, &is_patchable)| {
            scan.references
                .iter()
                .map(move |&reference| (is_patchable, reference))
        })
        .filter(|(_, reference)| !reference.is_transfer() && is_moved(&reference.target))
        .collect();
    kept.extend(
        operands
            .iter()
            .filter(|(is_patchable, operand)| {
                !is_patchable || !operand.takes_address() || program.is_anchor(operand)
            })
            .map(|(_, operand)| operand.target),
    );
    let mut words: Vec<CodePointer> = program
        .pointers
        .iter()
        .filter(|word| is_moved(&word.target))
        .copied()
        .collect();
    if let Some(mut fields) = relocated {
        for word in &words {
            if !fields.remove(&(word.location, word.target)) && !image.is_in_got(word.location) {
                kept.insert(word.target);
            }
        }
        for (_, operand) in operands.iter().filter(|(_, operand)| operand.is_absolute()) {
            let field = operand.instruction + operand.field.map_or(0, |(offset, _)| offset.into());
            if !fields.remove(&(field, operand.target)) {
                kept.insert(operand.target);
            }
        }
        // These the survey has not seen: unaligned, narrow or in code that it cannot decode.
        kept.extend(fields.into_iter().map(|(_, target)| target));
    }
    let dynamic = image
        .file
        .dynamic
        .iter()
        .filter(|entry| matches!(entry.tag, elf::DT_INIT | elf::DT_FINI));
    let dynamic = dynamic.map(|entry| CodePointer {
        target: Addr(entry.value),
        location: entry.location,
        stored_at: entry.location,
    });
    words.extend(dynamic.filter(|word| is_moved(&word.target)));

    let exported = image
        .dynamic_symbols
        .iter()
        .filter(|symbol| symbol.is_defined())
        .map(|symbol| symbol.address);
    let mut moved: Vec<Addr> = (words.iter().map(|word| word.target))
        .chain(operands.iter().map(|(_, operand)| operand.target))
        .chain(exported.filter(is_moved))
        .collect();
    moved.sort_unstable();
    moved.dedup();
    kept.extend(hidden::uses(program, is_patchable, &moved));
    kept.extend(
        words
            .iter()
            .filter(|it| evidence.frozen.contain(it.location))
            .map(|it| it.target),
    );
    kept.extend(moved.iter().filter(|&&entry| {
        let keeps_alignment =
            new_entry(entry).is_some_and(|new| new.is_multiple_of(image.alignment_of(entry)));
        // Code that nothing leads to may be found by its distance from the entry.
        let is_whole = program
            .range_at(entry)
            .is_some_and(|it| program.survey.ranges[it].is_pure_code);
        evidence.pinned.contain(entry) || !keeps_alignment || !is_whole
    }));
    moved.retain(|entry| !kept.contains(entry));
    words.retain(|word| !kept.contains(&word.target));
    let operands = operands.into_iter().map(|(_, operand)| operand);
    Ok(Pointers {
        entries: moved,
        words,
        operands: operands.filter(|it| !kept.contains(&it.target)).collect(),
    })
}

/// The places that the linker filled with a moved function's address, each with that address.
/// `None` unless the file was linked with `--emit-relocs`.
fn link_time_fields(
    program: &Program<'_>,
    is_moved: &impl Fn(&Addr) -> bool,
) -> Result<Option<FxHashSet<(Addr, Addr)>>> {
    let file = program.image.file;
    let mut fields = None;
    for table in file
        .sections
        .iter()
        .filter(|section| relocations::is_link_time_table(section))
    {
        let Some(section) = file
            .sections
            .get(table.info as usize)
            .filter(|section| section.is_code() || section.is_program_data())
        else {
            continue;
        };
        let fields: &mut FxHashSet<_> = fields.get_or_insert_default();
        for entry in relocations::link_time(file, table)? {
            let size = match entry.r_type {
                elf::R_X86_64_64 => 8,
                // A linker may turn a load from the GOT into an immediate, and keep the type.
                elf::R_X86_64_32
                | elf::R_X86_64_32S
                | elf::R_X86_64_GOTPCRELX
                | elf::R_X86_64_REX_GOTPCRELX => 4,
                _ => continue,
            };
            let field = Span::sized(Addr(entry.r_offset), size);
            let value = program
                .image
                .bytes(field)
                .iter()
                .rev()
                .fold(0, |value, &byte| value << 8 | u64::from(byte));
            if section.span.contains(field.start) && is_moved(&Addr(value)) {
                fields.insert((field.start, Addr(value)));
            }
        }
    }
    Ok(fields)
}
