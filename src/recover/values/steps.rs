//! What one instruction does to the values that are followed.

use gimli::X86_64;

use super::state::{Fact, Facts, Place, State, held_in, merge, survives_call};
use super::{Follower, SourceKind};
use crate::format::elf::eh_frame::Cfa;
use crate::recover::body::Body;
use crate::x86::Flow;
use crate::x86::effects::{Effect, Gpr, Memory, Operand};

impl Follower<'_, '_, '_> {
    pub(super) fn step(&mut self, index: usize, state: &mut State) {
        match self.effects.of(index) {
            Effect::Move {
                to,
                from,
                width,
                conditional,
            } => {
                let mut facts = self.read(index, from, width, state);
                if conditional {
                    facts.extend(self.read(index, to, width, state));
                }
                self.write(index, to, &facts, state);
            }
            Effect::LoadAddress { to, from } => {
                let parts = self.address_parts(index, from, state);
                let is_copy = from.base.is_some() != from.index.is_some() && from.displacement == 0;
                let is_constant = from.base.is_none() && from.index.is_none();
                let facts = if is_copy || is_constant {
                    parts
                } else {
                    self.sum(&parts)
                };
                self.write(index, Operand::Register(to), &facts, state);
            }
            Effect::Add { to, from } => {
                let mut parts = self.read(index, to, 8, state);
                parts.extend(self.read(index, from, 8, state));
                let facts = self.sum(&parts);
                self.write(index, to, &facts, state);
            }
            Effect::Jump(operand) => self.jump(index, operand, state),
            Effect::Call => state.retain(|&mut (place, fact)| survives_call(place, fact)),
            Effect::Other { registers, memory } => {
                let slot = memory.and_then(|memory| slot(self.body, index, memory));
                state.retain(|&mut (place, _)| match place {
                    Place::Register(register) => !registers.contains(register),
                    _ => Some(place) != slot,
                });
            }
        }
    }

    pub(super) fn kind_of(&self, origin: usize) -> SourceKind {
        self.sources[self.meanings[origin]].kind
    }

    fn sum(&mut self, parts: &[Fact]) -> Facts {
        self.note_computation(parts);
        let is_base = |source: usize| self.kind_of(source) == SourceKind::RelativeTable;
        let is_dispatch = parts.iter().any(|fact| matches!(fact, Fact::Offset(_)))
            && parts
                .iter()
                .any(|fact| matches!(*fact, Fact::Table(source) if is_base(source)));
        let result = |&fact| match fact {
            Fact::Table(source) | Fact::Offset(source) if is_dispatch && is_base(source) => {
                Some(Fact::Code(source))
            }
            Fact::Table(_) => Some(fact),
            _ => None,
        };
        parts.iter().filter_map(result).collect()
    }

    fn note_computation(&mut self, facts: &[Fact]) {
        for &fact in facts {
            if let Fact::Code(source) = fact
                && self.kind_of(source) != SourceKind::RelativeTable
            {
                self.findings.computed_with.insert(self.meanings[source]);
            }
        }
    }

    pub(super) fn sources_in(&self, index: usize) -> impl Iterator<Item = usize> {
        let first = self
            .sources
            .partition_point(|source| source.instruction < index);
        (first..self.sources.len())
            .take_while(move |&number| self.sources[number].instruction == index)
    }

    /// What the constant `value` in an instruction may be.
    fn constant(&self, index: usize, value: u64) -> Facts {
        self.sources_in(index)
            .filter(|&number| self.sources[number].target.0 == value)
            .map(|number| match self.sources[number].kind {
                SourceKind::Label => Fact::Code(number),
                _ if self.trace.is_some() => Fact::Table(number),
                _ => Fact::Table(self.meanings[number]),
            })
            .collect()
    }

    fn address_parts(&self, index: usize, memory: Memory, state: &State) -> Facts {
        let mut parts = self.constant(index, memory.displacement as u64);
        for register in [memory.base, memory.index].into_iter().flatten() {
            parts.extend(held_in(Place::Register(register), state));
        }
        parts
    }

    pub(super) fn read(
        &mut self,
        index: usize,
        operand: Operand,
        width: usize,
        state: &State,
    ) -> Facts {
        match operand {
            Operand::Constant(value) => self.constant(index, value),
            Operand::Register(register) => held_in(Place::Register(register), state).collect(),
            Operand::Memory(memory) => {
                if let Some(slot) = slot(self.body, index, memory) {
                    return held_in(slot, state).collect();
                }
                let parts = self.address_parts(index, memory, state);
                self.note_computation(&parts);
                let loaded = |&fact| match fact {
                    Fact::Table(source) => match (self.kind_of(source), width) {
                        (SourceKind::RelativeTable, 4) => Some(Fact::Offset(source)),
                        (SourceKind::LabelTable, 8) => Some(Fact::Code(source)),
                        _ => None,
                    },
                    _ => None,
                };
                parts.iter().filter_map(loaded).collect()
            }
        }
    }

    pub(super) fn write(&self, index: usize, operand: Operand, facts: &[Fact], state: &mut State) {
        let place = match operand {
            Operand::Register(register) => Some(Place::Register(register)),
            Operand::Memory(memory) => slot(self.body, index, memory),
            Operand::Constant(_) => None,
        };
        if let Some(place) = place {
            state.retain(|(other, _)| *other != place);
            let mut written: State = facts.iter().map(|&fact| (place, fact)).collect();
            written.sort_unstable();
            written.dedup();
            merge(state, &written);
        }
    }
}

pub(super) fn slot(body: &Body<'_>, index: usize, memory: Memory) -> Option<Place> {
    let base = memory
        .base
        .filter(|&base| memory.index.is_none() && [Gpr::RSP, Gpr::RBP].contains(&base))?;
    let address = body.instructions[index].address;
    match (
        body.frame.as_ref().map(|frame| frame.row_at(address).cfa),
        base,
    ) {
        (Some(Cfa::Offset(X86_64::RSP, offset)), Gpr::RSP)
        | (Some(Cfa::Offset(X86_64::RBP, offset)), Gpr::RBP) => {
            Some(Place::Frame(memory.displacement.wrapping_sub(offset)))
        }
        // Without a frame pointer, %rbp is a register like any other.
        (Some(Cfa::Offset(X86_64::RSP, _)), _) => None,
        _ => Some(Place::Stack(base, memory.displacement)),
    }
}

/// Where a branch leads, or an exception from a call.
pub(super) fn other_way(body: &Body<'_>, index: usize) -> Option<usize> {
    let instruction = &body.instructions[index];
    body.index_of(match instruction.flow {
        Flow::Branch(_, target) => target,
        flow if flow.is_call() => {
            let sites = body.frame.as_ref()?.call_sites_over(instruction.span());
            sites.first()?.pad?
        }
        _ => return None,
    })
}
