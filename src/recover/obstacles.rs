//! What the rest of the program shows to be in the way of moving a function.

use rayon::prelude::*;

use super::survey::{Reference, Role};
use super::{Function, FunctionIndex, Program, Skip, runtimes};
use crate::elf::symbols::OLD_BODY_SUFFIX;
use crate::ids::{Addr, Span};
use crate::x86::{self, Flow, Usage};

pub(super) struct Found {
    pub(super) obstacles: Vec<(FunctionIndex, Skip)>,
    pub(super) landings: Vec<Addr>,
    pub(super) stray_numbers: Vec<Addr>,
}

pub(super) fn find(program: &Program<'_>) -> Found {
    // Nearly all references are calls to entries, which bear on neither.
    let is_unusual = |reference: &&Reference| {
        is_read(reference) || program.function_with_entry(reference.target).is_none()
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
    Found {
        obstacles,
        landings,
        stray_numbers: stray_numbers(program, &unusual),
    }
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
    for (address, reason) in runtimes::listed_addresses(image.file, |at| image.word_at(at)) {
        // A patch site may lie in front of its function.
        let next = program
            .ranges
            .partition_point(|range| range.span.end <= address);
        if image.is_code(address) && next < program.ranges.len() {
            found.push((program.owners[next], reason));
        }
    }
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
            && program.function_with_entry(symbol.address).is_none()
            && let Some(range) = program.range_at(symbol.address)
            && program.ranges[range].span.start != symbol.address
        {
            found.push((program.owners[range], Skip::SeveralEntries));
        }
        if let Some(name) = symbol.name.strip_prefix(b"__start_")
            && let Some(section) = image.code_section_at(symbol.address)
            && section.name == name
        {
            let inside = section
                .span
                .select(&program.ranges, |range| range.span.start);
            let owners = inside
                .iter()
                .filter_map(|range| program.function_at(range.span.start));
            found.extend(owners.map(|function| (function, Skip::BoundedSection)));
        }
    }
    let symbols = [&image.symbols[..], &image.dynamic_symbols];
    let builtins = runtimes::v8_builtins(symbols).filter_map(|at| program.function_at(at));
    found.extend(builtins.map(|function| (function, Skip::V8Builtin)));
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
        // Compilers jump to the end of a range for what cannot happen.
        _ if reference.is_jump() && ends_range_of(program, from, reference.target) => return None,
        _ => Skip::SeveralEntries,
    };
    Some((to, reason))
}

fn ends_range_of(program: &Program<'_>, function: FunctionIndex, address: Addr) -> bool {
    (program.range_at(address - 1))
        .is_some_and(|it| program.owners[it] == function && program.ranges[it].span.end == address)
}

fn own_obstacle(program: &Program<'_>, function: &Function) -> Option<Skip> {
    let entry = &program.ranges[function.ranges[0]];
    let mut code = program.image.decode(entry.span);
    let bytes = program.image.bytes(entry.span);
    let is_jump_and_traps = code
        .nth(bytes.starts_with(&x86::ENDBR64).into())
        .is_some_and(|first| {
            matches!(first.flow, Flow::Branch(None, _)) && first.end() < entry.span.end
        })
        && code.all(|rest| rest.flow == Flow::Breakpoint);
    if entry.is_outgrown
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
    } else if x86::checks_split_stack(bytes) {
        Some(Skip::SplitStack)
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

/// The padding behind a range, if nothing can run or use it.
pub(super) fn dead_padding(program: &Program<'_>, range: super::RangeIndex) -> Option<Span> {
    let start = program.ranges[range].span.end;
    let section_end = program.image.code_section_at(start - 1)?.span.end;
    let next = program.ranges.get(range.index() + 1);
    let padding = Span::new(
        start,
        next.map_or(section_end, |next| next.span.start.min(section_end)),
    );
    let next_is_patched = program
        .function_at(padding.end)
        .is_some_and(|next| matches!(program.functions[next].obstacle, Some(Skip::ListedIn(_))));
    let is_dead = program.survey.ranges[range]
        .last
        .is_some_and(Flow::is_barrier)
        && !next_is_patched
        && !program.has_landing_in(padding)
        && program
            .image
            .decode(padding)
            .all(|instruction| instruction.is_padding());
    is_dead.then_some(padding)
}
