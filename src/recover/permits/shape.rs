//! What a function's own form, and the ways into it, show to be in the way of moving it.

use rayon::prelude::*;

use super::evidence::Evidence;
use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::OLD_BODY_SUFFIX;
use crate::recover::ranges::RangeIndex;
use crate::recover::{Function, FunctionIndex, Program, Reference, Role, Skip};
use crate::x86::{self, Flow, Usage};

pub(super) fn examine(program: &Program<'_>) -> Evidence {
    // Nearly all references are calls to entries, which bear on neither.
    let is_unusual = |reference: &&Reference| {
        is_read(reference)
            || program.function_with_entry(reference.target).is_none()
                && !program.is_anchor(reference)
    };
    let scans = program.survey.ranges.par_iter().zip(&program.owners);
    let unusual: Vec<(FunctionIndex, &Reference)> = scans
        .flat_map_iter(|(scan, &from)| {
            let references = scan.references.iter().filter(is_unusual);
            references.map(move |reference| (from, reference))
        })
        .collect();
    let (obstacles, landings) = rayon::join(
        || obstacles(program, &unusual),
        || landings(program, &unusual),
    );
    let mut evidence = Evidence {
        obstacles,
        landings,
        stray_numbers: stray_numbers(program, &unusual),
        ..Evidence::default()
    };
    // The widest access is of 64 bytes, but what lies next to it in another function is not part of it.
    for (_, read) in unusual.iter().filter(|it| is_read(it.1)) {
        let next = program
            .ranges_over(Span::sized(read.target + 1, 64))
            .find(|&it| program.ranges[it].span.start > read.target);
        let end = next.map_or(read.target + 64, |it| program.ranges[it].span.start);
        evidence.frozen.add(Span::new(read.target, end));
    }
    evidence
}

fn stray_numbers(program: &Program<'_>, unusual: &[(FunctionIndex, &Reference)]) -> Vec<Addr> {
    let in_functions = unusual.iter().map(|&(from, it)| (Some(from), it));
    let in_gaps = (program.survey.gaps.iter()).flat_map(|(_, scan)| &scan.references);
    let mut numbers: Vec<Addr> = (in_functions.chain(in_gaps.map(|it| (None, it))))
        .filter(|(from, it)| it.is_absolute() && program.function_at(it.target) != *from)
        .map(|(_, it)| it.target)
        .collect();
    numbers.sort_unstable();
    numbers
}

fn is_read(reference: &Reference) -> bool {
    reference.role == Role::Operand(Usage::Access)
}

fn obstacles(
    program: &Program<'_>,
    unusual: &[(FunctionIndex, &Reference)],
) -> Vec<(FunctionIndex, Skip)> {
    let image = &program.image;
    let mut found = Vec::new();
    for section in &image.code_sections {
        let relocated = section
            .span
            .select(&image.relocations, |entry| entry.location);
        let owners = relocated
            .iter()
            .filter_map(|entry| program.function_at(entry.location));
        found.extend(owners.map(|function| (function, Skip::TextRelocation)));
    }
    for symbol in image
        .symbols
        .iter()
        .chain(&image.dynamic_symbols)
        .filter(|symbol| symbol.is_defined())
    {
        let is_entry = symbol.is_function() || symbol.binding != object::elf::STB_LOCAL;
        if is_entry
            && !symbol.is_prefetch_target()
            && program.function_with_entry(symbol.address).is_none()
            && let Some(range) = program.range_at(symbol.address)
            && program.ranges[range].span.start != symbol.address
        {
            found.push((program.owners[range], Skip::SeveralEntries));
        }
    }
    let intrusions = unusual.par_iter();
    found.par_extend(
        intrusions.filter_map(|&(from, reference)| intrusion(program, from, reference)),
    );
    found.par_extend(
        program
            .functions
            .par_iter()
            .enumerate()
            .filter_map(|(index, function)| {
                Some((FunctionIndex::new(index), own_obstacle(program, function)?))
            }),
    );
    found
}

fn intrusion(
    program: &Program<'_>,
    from: FunctionIndex,
    reference: &Reference,
) -> Option<(FunctionIndex, Skip)> {
    let to = program.function_at(reference.target)?;
    let reason = match reference.role {
        _ if is_read(reference) => Skip::ReadAsData,
        Role::Operand(Usage::Indexed) if to == from => Skip::ReadAsData,
        Role::Call if to == from => Skip::CallsItsOwnMiddle,
        _ if to == from || reference.is_absolute() => return None,
        _ if reference.is_jump() && may_be_unreachable(program, from, reference.target) => {
            return None;
        }
        _ => Skip::SeveralEntries,
    };
    Some((to, reason))
}

/// For what cannot happen, compilers jump to the end of a range, or to an empty fragment. Another
/// function's fragment may start there. Should the jump be taken, the old code still runs.
fn may_be_unreachable(program: &Program<'_>, from: FunctionIndex, target: Addr) -> bool {
    let span = |range: RangeIndex| program.ranges[range].span;
    let is_own_end = |range| program.owners[range] == from && span(range).end == target;
    program.range_at(target - 1).is_some_and(is_own_end)
        // In an output of ours, such jumps lead to cold blocks and are taken.
        || !program.image.file.is_rewritten()
            && (program.range_at(target)).is_some_and(|it| span(it).start == target)
}

fn own_obstacle(program: &Program<'_>, function: &Function) -> Option<Skip> {
    let entry = &program.ranges[function.ranges[0]];
    let mut code = program.image.decode(entry.span);
    let bytes = program.image.bytes(entry.span);
    let first = code.nth(bytes.starts_with(&x86::ENDBR64).into());
    // A stripped output of ours has no name for an old body, but its jump leaves the segment.
    let file = program.image.file;
    let leads_to_new_code = first.is_some_and(|it| match it.flow {
        Flow::Branch(None, to) => {
            to > entry.span.end
                && file.load_holding(Span::new(entry.span.start, to)).is_none()
                && file.is_rewritten()
        }
        _ => false,
    });
    let is_jump_and_traps = first.is_some_and(|first| {
        matches!(first.flow, Flow::Branch(None, _)) && first.end() < entry.span.end
    }) && code.all(|rest| rest.flow == Flow::Breakpoint);
    if entry.is_outgrown
        || leads_to_new_code
        || entry
            .names
            .iter()
            .any(|name| name.ends_with(OLD_BODY_SUFFIX))
    {
        Some(Skip::OldBody)
    } else if function
        .ranges
        .iter()
        .any(|&range| program.ranges[range].overlaps)
    {
        Some(Skip::Overlapping)
    } else if is_jump_and_traps {
        Some(Skip::JumpTableEntry)
    } else {
        None
    }
}

/// The code addresses, other than entries, that something outside their own range may lead to.
fn landings(program: &Program<'_>, unusual: &[(FunctionIndex, &Reference)]) -> Vec<Addr> {
    let image = &program.image;
    let in_gaps = (program.survey.gaps.iter()).flat_map(|(_, scan)| &scan.references);
    let references = unusual.iter().map(|it| it.1).chain(in_gaps);
    let symbols = image.symbols.iter().chain(&image.dynamic_symbols);
    let named =
        symbols.filter(|symbol| symbol.is_defined() && symbol.binding != object::elf::STB_LOCAL);
    let is_landing =
        |&address: &Addr| program.function_with_entry(address).is_none() && image.is_code(address);
    let mut landings: Vec<Addr> = references
        .map(|reference| reference.target)
        .filter(is_landing)
        .collect();
    let pointed_at = program.pointers.iter().map(|pointer| pointer.target);
    landings.extend(
        pointed_at
            .chain(named.map(|symbol| symbol.address))
            .filter(is_landing),
    );
    landings.par_sort_unstable();
    landings.dedup();
    landings
}
