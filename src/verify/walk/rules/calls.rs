//! The rule for calls through the GOT.

use super::Step;
use crate::verify::decode::goes_through_slot;
use crate::verify::mismatch::Check;
use crate::verify::walk::Walker;
use crate::x86::{self, Flow, Instruction};

/// A call through the slot that the input's callee does nothing but jump through.
pub(super) fn through_slot(
    walker: &mut Walker<'_>,
    old: &Instruction,
    new: &Instruction,
) -> Check<Step> {
    let (Flow::Call(stub), Flow::IndirectCall, Some(slot)) = (old.flow, new.flow, new.memory)
    else {
        return Ok(Step::Unknown);
    };
    let programs = walker.facts.programs;
    let marker = if programs.old_code.has_endbr(stub) {
        x86::ENDBR64.len() as u64
    } else {
        0
    };
    let jumps_through_slot = programs.old_code.at(stub + marker).is_some_and(|jump| {
        let same_slot = jump
            .memory
            .is_some_and(|own| (own.target, own.kind) == (slot.target, slot.kind));
        same_slot
            && jump.flow == Flow::IndirectJump
            && goes_through_slot(&programs.old_code.raw(jump.address))
    });
    let is_plain = programs
        .new_code
        .bytes(new.span())
        .starts_with(&[0xff, 0x15]);
    if !jumps_through_slot || !is_plain || programs.is_relocated(old.span()) {
        return Ok(Step::Unknown);
    }
    Ok(super::run_on(walker, old, new))
}
