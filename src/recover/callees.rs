//! What lies behind a call: a linker stub, or a function that never returns.
//!
//! Believing wrongly that a call never returns costs accuracy: the emitter keeps the way on behind
//! it. Only the search for arithmetic on labels relies on it, and only if it would else find some.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Program;
use super::image::{Image, is_plt};
use crate::base::ids::Addr;
use crate::x86::Flow;

/// The GOT slot that each PLT stub jumps through.
pub(super) fn plt_slots(image: &Image<'_>) -> FxHashMap<Addr, Addr> {
    let mut slots = FxHashMap::default();
    for section in image.code_sections.iter().filter(|section| is_plt(section)) {
        let mut stub = None;
        for instruction in image
            .decode(section.span)
            .filter(|instruction| !instruction.is_padding())
        {
            let start = *stub.get_or_insert(instruction.address);
            if let (Flow::IndirectJump, Some(slot)) = (instruction.flow, instruction.memory) {
                slots.insert(start, slot.target);
            }
            if instruction.flow.is_barrier() {
                stub = None;
            }
        }
    }
    slots
}

/// The entries, PLT stubs and GOT slots of functions that never return.
pub(super) fn dead_ends(program: &Program<'_>) -> FxHashSet<Addr> {
    let image = &program.image;
    let mut dead_ends: FxHashSet<Addr> = (image.relocations.iter())
        .filter(|entry| {
            let symbol = image
                .dynamic_symbols
                .get(entry.symbol as usize)
                .filter(|_| entry.symbol != 0);
            symbol.is_some_and(|symbol| is_known_dead_end(&String::from_utf8_lossy(symbol.name)))
        })
        .map(|entry| entry.location)
        .collect();
    let stubs = program
        .plt_slots
        .iter()
        .filter(|(_, slot)| dead_ends.contains(slot));
    dead_ends.extend(stubs.map(|(stub, _)| *stub).collect::<Vec<_>>());

    let last_calls: FxHashSet<Addr> = (program.survey.ranges.iter())
        .filter_map(|scan| match scan.last {
            Some(Flow::Call(callee)) => Some(callee),
            _ => None,
        })
        .collect();
    let mut candidates = Vec::new();
    for function in &program.functions {
        let scans = || {
            function
                .ranges
                .iter()
                .map(|&range| &program.survey.ranges[range])
        };
        let entry = function.entry;
        if program.ranges[function.ranges[0]]
            .names
            .iter()
            .any(|name| is_known_dead_end(name))
        {
            dead_ends.insert(entry);
        } else if scans().all(|scan| {
            !scan.has_return && (!scan.has_indirect_jump || last_calls.contains(&entry))
        }) {
            let jumps = scans()
                .flat_map(|scan| &scan.references)
                .filter(|reference| reference.is_jump());
            let leaves =
                |target: &Addr| program.function_at(*target) != program.function_with_entry(entry);
            let tail_calls: Vec<Addr> = jumps.map(|jump| jump.target).filter(leaves).collect();
            candidates.push((entry, tail_calls));
        }
    }
    // Chains of tail calls into a dead end are short.
    for _ in 0..3 {
        for (entry, tail_calls) in &candidates {
            if tail_calls.iter().all(|callee| dead_ends.contains(callee)) {
                dead_ends.insert(*entry);
            }
        }
    }
    if let Some(got) = image.file.section(".got") {
        let slots = program
            .pointers
            .iter()
            .filter(|slot| got.span.contains(slot.location) && dead_ends.contains(&slot.target));
        dead_ends.extend(slots.map(|slot| slot.location).collect::<Vec<_>>());
    }
    dead_ends
}

/// The functions that the C and C++ libraries declare as not returning.
fn is_known_dead_end(name: &str) -> bool {
    matches!(
        name,
        "abort"
            | "exit"
            | "_exit"
            | "_Exit"
            | "quick_exit"
            | "pthread_exit"
            | "thrd_exit"
            | "err"
            | "errx"
            | "verr"
            | "verrx"
            | "longjmp"
            | "_longjmp"
            | "siglongjmp"
            | "__longjmp_chk"
            | "__assert_fail"
            | "__assert_perror_fail"
            | "__stack_chk_fail"
            | "__chk_fail"
            | "__fortify_fail"
            | "_Unwind_Resume"
            | "__cxa_throw"
            | "__cxa_rethrow"
            | "__cxa_call_unexpected"
            | "__cxa_bad_cast"
            | "__cxa_bad_typeid"
            | "__cxa_throw_bad_array_new_length"
            | "_ZSt9terminatev"
    ) || name.starts_with("_ZSt")
        && (name.contains("__throw_")
            || name.contains("rethrow_exception")
            || name.contains("__glibcxx_assert_fail"))
}
