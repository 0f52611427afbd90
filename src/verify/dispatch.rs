//! Whether an address goes into an indirect jump. A jump table's address may also be taken as the
//! end of whatever lies before the table.

use std::collections::BTreeSet;

use super::code::Code;
use crate::ids::Addr;
use crate::x86::Flow;
use crate::x86::effects::{Effect, Effects, Gpr, Gprs, Operand};

const MOST_STEPS: usize = 4096;

/// Follows the value that the instruction at `start` puts in a register, through copies and sums.
pub(super) fn feeds_jump(code: &Code<'_>, start: Addr) -> bool {
    let mut effects = Effects::new();
    let mut seen = BTreeSet::new();
    let mut pending = vec![(start, BTreeSet::<Gpr>::new())];
    while let Some((address, mut holders)) = pending.pop().filter(|_| seen.len() < MOST_STEPS) {
        let Some(instruction) = code.at(address).filter(|it| it.flow != Flow::Invalid) else {
            continue;
        };
        if !seen.insert((address, holders.clone())) {
            continue;
        }
        let holds = |operand| matches!(operand, Operand::Register(it) if holders.contains(&it));
        let written = match effects.of(code.bytes(instruction.span()), address) {
            Effect::Jump(operand) if holds(operand) => return true,
            Effect::Move {
                to,
                from,
                conditional,
                ..
            } => Some((to, holds(from) || conditional && holds(to))),
            Effect::Add { to, from } => Some((to, holds(to) || holds(from))),
            Effect::LoadAddress { to, from } => {
                let mut parts = from.base.into_iter().chain(from.index);
                Some((Operand::Register(to), parts.any(|it| holders.contains(&it))))
            }
            Effect::Other { registers, .. } => {
                holders.retain(|&it| !registers.contains(it));
                None
            }
            Effect::Call => {
                holders.retain(|&it| !Gprs::CALLER_SAVED.contains(it));
                None
            }
            Effect::Jump(_) => None,
        };
        if let Some((Operand::Register(register), is_derived)) = written {
            match is_derived || address == start {
                true => holders.insert(register),
                false => holders.remove(&register),
            };
        }
        if holders.is_empty() {
            continue;
        }
        if let Flow::Branch(_, target) = instruction.flow {
            pending.push((target, holders.clone()));
        }
        if !instruction.flow.is_barrier() && !instruction.is_trap() {
            pending.push((instruction.end(), holders));
        }
    }
    false
}
