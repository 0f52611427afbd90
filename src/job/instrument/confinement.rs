//! Whether a program may put itself under a seccomp filter.
//!
//! Any system call might then kill a forked child, even one that asks about filters. So the children
//! of such a program make none, and share their parent's lane. A wrong "yes" costs only that.

use memchr::memmem;
use rayon::prelude::*;

use super::calls::ways_into;
use crate::base::ids::Span;
use crate::recover::{Program, Reference};

const MOV_TO_EAX: u8 = 0xb8;
const MOV_TO_EDI: u8 = 0xbf;
const PR_SET_SECCOMP: u32 = 22;
const SYS_PRCTL: u32 = 157;
const SYS_SECCOMP: u32 = 317;
/// How far before a call its first argument is looked for.
const WINDOW: u64 = 64;

pub(super) fn may_confine_itself(program: &Program<'_>) -> bool {
    let image = &program.image;
    let mut imports = image.dynamic_symbols.iter().filter(|it| !it.is_defined());
    imports.any(|symbol| memmem::find(symbol.name, b"seccomp").is_some())
        || may_pass(program, b"prctl", &[PR_SET_SECCOMP])
        || may_pass(program, b"syscall", &[SYS_PRCTL, SYS_SECCOMP])
        || (image.code_sections.iter()).any(|section| {
            let has = |opcode, value| memmem::find(section.bytes, &mov(opcode, value)).is_some();
            let is_static = image.dynamic_symbols.len() <= 1;
            has(MOV_TO_EAX, SYS_SECCOMP)
                || has(MOV_TO_EAX, SYS_PRCTL)
                || is_static && (has(MOV_TO_EDI, SYS_SECCOMP) || has(MOV_TO_EDI, SYS_PRCTL))
        })
}

fn mov(opcode: u8, value: u32) -> [u8; 5] {
    let [a, b, c, d] = value.to_le_bytes();
    [opcode, a, b, c, d]
}

/// Whether a call of `function` shows one of these first arguments, or shows no constant at all.
fn may_pass(program: &Program<'_>, function: &[u8], values: &[u32]) -> bool {
    let ways = ways_into(program, |name| name == function);
    let is_doubtful = |call: &Reference| {
        let range = program.range_at(call.instruction);
        let start = range.map_or(call.instruction, |it| program.ranges[it].span.start);
        let start = call.instruction - (call.instruction - start).min(WINDOW);
        let before = program.image.bytes(Span::new(start, call.instruction));
        let mut constants = (before.windows(5)).filter(|it| matches!(it, [MOV_TO_EDI, _, _, 0, 0]));
        constants.clone().next().is_none()
            || constants.any(|it| values.iter().any(|&value| it == mov(MOV_TO_EDI, value)))
    };
    // The survey lists direct calls, but not those that go through the GOT with no stub.
    let has_stub = program.plt_slots.keys().any(|stub| ways.contains(stub));
    let has_slot = ways.iter().any(|&way| program.image.is_in_got(way));
    (program.survey.ranges.par_iter())
        .flat_map_iter(|scan| &scan.references)
        .any(|call| ways.contains(&call.target) && is_doubtful(call))
        || has_slot && !has_stub
}
