//! Finding a signal handler that sends the interrupted code elsewhere.
//!
//! Such a handler may count on the interrupted function's return address, on the length of an
//! instruction, or on a free red zone. It is known by a store to the saved `rip` of its third argument.

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::{CodePointer, Program};
use crate::base::ids::Addr;
use crate::x86::effects::{Gpr, Gprs, Memory, Operand};
use crate::x86::operation::{Kind, Operation, Operations};

/// In a `ucontext_t`.
const SAVED_RIP: i64 = 0xa8;
/// In a `struct sigaction`, the flags lie so far behind the handler.
const FLAGS: u64 = 136;
const SA_SIGINFO: u64 = 4;
const MAX_STEPS: usize = 2000;
const MAX_CALLS: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Register(Gpr),
    Local(Gpr, i64),
}

/// At `address`, `place` points `offset` bytes into the context.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Fact {
    address: Addr,
    place: Place,
    offset: i64,
    calls: u8,
}

impl Program<'_> {
    pub(crate) fn redirects_interrupted_code(&self) -> bool {
        let is_action = |it: &&CodePointer| {
            let word = |offset| self.image.file.read_u64(it.location + offset);
            // The C library uses only the first word of the mask.
            word(FLAGS).is_some_and(|flags| flags & SA_SIGINFO != 0)
                && (16..FLAGS).step_by(8).all(|it| word(it) == Some(0))
        };
        let stored = self
            .pointers
            .par_iter()
            .filter(is_action)
            .map(|it| it.target);
        let candidates = self.survey.taken.par_iter().copied().chain(stored);
        candidates.any(|it| self.function_with_entry(it).is_some() && self.stores_to_saved_rip(it))
    }

    fn stores_to_saved_rip(&self, address: Addr) -> bool {
        let Some(section) = self.image.code_section_at(address) else {
            return false;
        };
        let mut code = Operations::new(section.bytes, section.span.start);
        let place = Place::Register(Gpr::ARGUMENTS[2]);
        let (mut pending, mut seen) = (
            vec![Fact {
                address,
                place,
                offset: 0,
                calls: 0,
            }],
            FxHashSet::default(),
        );
        while let Some(fact) = pending.pop().filter(|_| seen.len() < MAX_STEPS) {
            let Some(operation) = seen.insert(fact).then(|| code.at(fact.address)).flatten() else {
                continue;
            };
            if let Some(Operand::Memory(memory)) = operation.first
                && operation.overwrites_first()
                && let Some(offset) = fact.offset_of(memory)
                && (operation.width == 8 && offset == SAVED_RIP
                    || operation.width == 16 && offset == SAVED_RIP - 8)
            {
                return true;
            }
            let goes_on =
                operation.kind != Kind::Call || self.function_with_entry(operation.end).is_none();
            pending.extend(
                fact.after(&operation)
                    .into_iter()
                    .flatten()
                    .filter(|it| goes_on || it.address != operation.end),
            );
        }
        false
    }
}

impl Fact {
    fn offset_of(self, memory: Memory) -> Option<i64> {
        (memory.index.is_none() && memory.base.map(Place::Register) == Some(self.place))
            .then(|| self.offset.wrapping_add(memory.displacement))
    }

    /// What is still so, and what has become so.
    fn after(self, operation: &Operation) -> [Option<Self>; 2] {
        let [first, second] = [operation.first, operation.second].map(|it| place_of(it?));
        let next = Self {
            address: operation.end,
            ..self
        };
        let (target, own) = (operation.first.and_then(constant), Some(self.place));
        let there = target.map(|it| Self {
            address: Addr(it),
            ..self
        });
        let is_in = |set: Gprs| matches!(self.place, Place::Register(it) if set.contains(it));
        let made = match (operation.kind, operation.second) {
            (Kind::Return | Kind::Stop, _) => return [None; 2],
            (Kind::Jump, _) => return [there, None],
            (Kind::Branch, _) => return [there, Some(next)],
            (Kind::Call, _) => {
                let is_argument = Gpr::ARGUMENTS.map(Place::Register).contains(&self.place);
                let inside = there.filter(|_| is_argument && self.calls < MAX_CALLS);
                return [
                    inside.map(|it| Self {
                        calls: it.calls + 1,
                        ..it
                    }),
                    Some(next).filter(|_| !is_in(Gprs::CALLER_SAVED)),
                ];
            }
            (Kind::Copy | Kind::ConditionalCopy, _) if second == own && operation.width == 8 => {
                Some(self.offset)
            }
            (Kind::LoadAddress, Some(Operand::Memory(memory))) => self.offset_of(memory),
            (Kind::Add, Some(Operand::Constant(it))) if first == own => {
                Some(self.offset.wrapping_add(it as i64))
            }
            (Kind::Subtract, Some(Operand::Constant(it))) if first == own => {
                Some(self.offset.wrapping_sub(it as i64))
            }
            _ => None,
        };
        let made = first.zip(made.filter(|it| (0..=SAVED_RIP).contains(it)));
        let is_lost = first == own && operation.overwrites_first() || is_in(operation.clobbers);
        [
            Some(next).filter(|_| !is_lost),
            made.map(|(place, offset)| Self {
                place,
                offset,
                ..next
            }),
        ]
    }
}

fn constant(operand: Operand) -> Option<u64> {
    match operand {
        Operand::Constant(value) => Some(value),
        _ => None,
    }
}

fn place_of(operand: Operand) -> Option<Place> {
    match operand {
        Operand::Register(register) => Some(Place::Register(register)),
        Operand::Memory(Memory {
            base: Some(base),
            index: None,
            displacement,
            ..
        }) if base.is_for_the_stack() => Some(Place::Local(base, displacement)),
        _ => None,
    }
}
