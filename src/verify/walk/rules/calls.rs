//! The rules for calls that the output makes in a faster way.

use rustc_hash::FxHashSet;

use super::Step;
use crate::base::ids::Addr;
use crate::verify::code::{Trail, silent_successor};
use crate::verify::decode::{goes_through_slot, ignores_the_stack, is_plain_return};
use crate::verify::edge::Edge;
use crate::verify::mismatch::{Check, Pair};
use crate::verify::origin::Origin;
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

/// The callee's own instructions, none of which can tell that no return address was pushed.
/// All of them unwind as the call does, and each `ret` stands for going on behind the call.
pub(super) fn inlined(
    walker: &mut Walker<'_>,
    call: &Instruction,
    first: &Instruction,
) -> Check<Step> {
    let (Flow::Call(callee), Flow::Next) = (call.flow, first.flow) else {
        return Ok(Step::Unknown);
    };
    let programs = walker.facts.programs;
    let site = Pair::new(call.address, first.address);
    let (mut pending, mut seen) = (vec![Pair::new(callee, first.address)], FxHashSet::default());
    while let Some(at) = pending.pop() {
        let refuse =
            |what: &str| at.mismatch(format!("the call at {} is gone, but {what}", call.address));
        let Some(old) = programs.old_code.settle(at.old)? else {
            // The callee's jumps go round for ever, so the copy's must.
            match settle(walker, call, at)? {
                None => continue,
                Some(_) => return Err(refuse("its callee never goes on from here")),
            }
        };
        let old = (programs.old_code.at(old)).ok_or_else(|| refuse("its callee cannot be read"))?;
        let raw = programs.old_code.raw(old.address);
        let returns = is_plain_return(&raw);
        if !walker.is_frameless(old.address)? || !returns && !ignores_the_stack(&raw) {
            return Err(refuse("its callee uses the stack"));
        } else if returns && at.new == first.address {
            return Err(refuse("nothing stands for it"));
        } else if returns {
            walker.require(Edge::direct(Pair::new(call.end(), at.new), site));
            continue;
        }
        let new = settle(walker, call, at)?
            .ok_or_else(|| at.mismatch("the output's jumps go round for ever"))?;
        if !seen.insert(Pair::new(old.address, new.address)) {
            continue;
        }
        reach(walker, call, &new)?;
        walker.findings.inlined.push(Origin {
            new: new.address,
            return_address: Some(call.end()),
            old: old.address,
        });
        if let Some(ways) = super::branch_ways(&old, &new) {
            pending.extend(ways);
        } else if let Step::Next(next) = super::copy(walker, &old, &new)? {
            pending.push(next);
        } else {
            return Err(refuse(&format!(
                "its callee has {} where the output has {}",
                programs.old_code.quote(old.address),
                programs.new_code.quote(new.address)
            )));
        }
    }
    Ok(Step::End)
}

/// `None` if the jumps go round for ever.
fn settle(walker: &mut Walker<'_>, call: &Instruction, at: Pair) -> Check<Option<Instruction>> {
    let programs = walker.facts.programs;
    let (mut address, mut trail): (Addr, _) = (at.new, Trail::default());
    loop {
        let new = programs
            .new_code
            .at(address)
            .filter(|_| programs.files.new_code.contains(address));
        let new = new.ok_or_else(|| at.mismatch("inlined code leaves the new code"))?;
        let Some(next) = silent_successor(&new) else {
            return Ok(Some(new));
        };
        if trail.comes_round(at, address)? {
            return Ok(None);
        }
        reach(walker, call, &new)?;
        address = next;
    }
}

fn reach(walker: &mut Walker<'_>, call: &Instruction, new: &Instruction) -> Check {
    walker.mark_reached(new.span());
    walker.compare_states(Pair::new(call.address, new.address))?;
    walker.compare_states(Pair::new(call.address, new.end() - 1))
}
