//! Whether an address goes into an indirect jump. A jump table's address may also be taken as the
//! end of whatever lies before the table.

use std::collections::BTreeSet;

use iced_x86::{ConditionCode, InstructionInfoFactory, Mnemonic, Register};

use super::code::Code;
use super::decode::{CALLEE_SAVED, overwrites};
use crate::base::ids::Addr;
use crate::x86::Flow;

const MOST_STEPS: usize = 4096;

/// Follows the value that the instruction at `start` puts in a register, through copies and sums.
pub(super) fn feeds_jump(code: &Code<'_>, start: Addr) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let mut seen = BTreeSet::new();
    let mut pending = vec![(start, BTreeSet::<Register>::new())];
    while let Some((address, mut holders)) = pending.pop().filter(|_| seen.len() < MOST_STEPS) {
        let Some(instruction) = code.at(address).filter(|it| it.flow != Flow::Invalid) else {
            continue;
        };
        if !seen.insert((address, holders.clone())) {
            continue;
        }
        let raw = code.raw(address);
        let holds = |register: Register| holders.contains(&register.full_register());
        let (first, second) = (raw.op0_register(), raw.op1_register());
        let is_conditional = raw.condition_code() != ConditionCode::None;
        let is_derived = match raw.mnemonic() {
            Mnemonic::Jmp if holds(first) => return true,
            _ if !first.is_gpr() || first.size() < 4 => None,
            Mnemonic::Mov | Mnemonic::Movsxd => Some(holds(second)),
            Mnemonic::Add | Mnemonic::Sub if first.is_gpr64() => {
                Some(holds(first) || holds(second))
            }
            Mnemonic::Lea => Some(holds(raw.memory_base()) || holds(raw.memory_index())),
            _ => is_conditional.then(|| holds(first) || holds(second)),
        };
        if instruction.is_call() {
            holders.retain(|it| CALLEE_SAVED.contains(it));
        } else if is_derived.is_some_and(|it| it || address == start) {
            holders.insert(first.full_register());
        } else {
            holders.retain(|&it| !overwrites(&mut factory, &raw, it));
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
