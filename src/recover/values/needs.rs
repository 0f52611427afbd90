//! Which registers and stack slots a jump may yet depend on, found backwards from the jumps.
//!
//! Much data reads as a relative table by chance, and such addresses are passed around and spilled.
//! Following them all would take a large function minutes, and crowd out the real ones.

use rustc_hash::{FxHashMap, FxHashSet};

use super::state::{Fact, Place, survives_call};
use super::steps::{other_way, slot};
use super::{Source, SourceKind};
use crate::recover::body::Body;
use crate::recover::effects::BodyEffects;
use crate::x86::effects::{Effect, Memory, Operand};

/// Needs spread along ways that never run, such as on from a call that does not return. Where they
/// pass this, stack slots are left out: compilers that write such large functions load a table's
/// address again rather than spill it.
const MOST_WITH_SLOTS: usize = 1 << 17;

/// A need has no origin.
const TABLE: Fact = Fact::Table(0);
const OFFSET: Fact = Fact::Offset(0);
const CODE: Fact = Fact::Code(0);

/// An instruction, and what may be needed in a place just before it.
type Need = (usize, Place, Fact);

#[derive(Default)]
pub(super) struct Needs {
    /// A bit for each of 64 instructions in a row: a need lasts, so the table stays in the cache.
    all: FxHashMap<Need, u64>,
    count: usize,
    pending: Vec<Need>,
    skips_slots: bool,
}

impl Needs {
    pub(super) fn find(body: &Body<'_>, effects: &mut BodyEffects<'_>, sources: &[Source]) -> Self {
        let mut search = |skips_slots| Self::search(body, effects, sources, skips_slots);
        search(false).or_else(|| search(true)).unwrap_or_default()
    }

    fn search(
        body: &Body<'_>,
        effects: &mut BodyEffects<'_>,
        sources: &[Source],
        skips_slots: bool,
    ) -> Option<Self> {
        let mut needs = Self {
            skips_slots,
            ..Self::default()
        };
        if sources
            .iter()
            .all(|it| it.kind != SourceKind::RelativeTable)
        {
            return Some(needs);
        }
        let ways = (0..body.instructions.len()).filter_map(|it| Some((other_way(body, it)?, it)));
        let mut ways: Vec<(usize, usize)> = ways.collect();
        ways.sort_unstable();
        // Any jump is taken to lead to any of these.
        let targets = FxHashSet::from_iter(sources.iter().flat_map(|it| &it.leads_to));
        let mut behind_jumps = FxHashSet::default();

        for &jump in &body.jumps {
            if let Effect::Jump(operand) = effects.of(jump) {
                needs.read(body, jump, operand, 8, CODE);
            }
        }
        while let Some((index, place, fact)) = needs.pending.pop() {
            if needs.count > MOST_WITH_SLOTS && !needs.skips_slots {
                return None;
            }
            let before = index.checked_sub(1);
            let before = before.filter(|&it| !body.instructions[it].flow.is_barrier());
            let branches = match body.is_target[index] {
                true => &ways[ways.partition_point(|it| it.0 < index)..],
                false => &[],
            };
            let branches = branches.iter().take_while(|it| it.0 == index);
            let jumps = match targets.contains(&index) && behind_jumps.insert((place, fact)) {
                true => &body.jumps[..],
                false => &[],
            };
            for &earlier in (before.iter().chain(branches.map(|it| &it.1))).chain(jumps) {
                needs.step_back(body, effects.of(earlier), (earlier, place, fact));
            }
        }
        Some(needs)
    }

    pub(super) fn has(&self, index: usize, place: Place, fact: Fact) -> bool {
        let bits = self.all.get(&(index / 64, place, fact.with_origin(0)));
        bits.is_some_and(|bits| bits >> (index % 64) & 1 == 1)
    }

    fn add(&mut self, need @ (index, place, fact): Need) {
        let bits = self.all.entry((index / 64, place, fact)).or_default();
        if *bits >> (index % 64) & 1 == 0 {
            *bits |= 1 << (index % 64);
            self.count += 1;
            self.pending.push(need);
        }
    }

    /// `fact` is needed in `place` behind the instruction.
    fn step_back(&mut self, body: &Body<'_>, effect: Effect, need @ (index, place, fact): Need) {
        let is_place = |operand| match operand {
            Operand::Register(register) => place == Place::Register(register),
            Operand::Memory(memory) => slot(body, index, memory) == Some(place),
            Operand::Constant(_) => false,
        };
        let summands: &[Fact] = match fact {
            CODE => &[TABLE, OFFSET],
            TABLE => &[TABLE],
            _ => &[],
        };
        match effect {
            Effect::Move {
                to,
                from,
                width,
                conditional,
            } if is_place(to) => {
                self.read(body, index, from, width, fact);
                if conditional {
                    self.add(need);
                }
            }
            Effect::LoadAddress { to, from } if is_place(Operand::Register(to)) => {
                for &part in summands.iter().chain([&fact]) {
                    self.address(index, from, part);
                }
            }
            Effect::Add { to, from } if is_place(to) => {
                for &part in summands {
                    self.read(body, index, to, 8, part);
                    self.read(body, index, from, 8, part);
                }
            }
            Effect::Call if !survives_call(place, fact) => {}
            Effect::Other { registers, memory }
                if matches!(place, Place::Register(it) if registers.contains(it))
                    || memory.is_some_and(|it| is_place(Operand::Memory(it))) => {}
            _ => self.add(need),
        }
    }

    fn read(&mut self, body: &Body<'_>, index: usize, from: Operand, width: usize, fact: Fact) {
        match from {
            Operand::Constant(_) => {}
            Operand::Register(register) => self.add((index, Place::Register(register), fact)),
            Operand::Memory(memory) => match slot(body, index, memory) {
                Some(_) if self.skips_slots => {}
                Some(slot) => self.add((index, slot, fact)),
                None if (width, fact) == (4, OFFSET) => self.address(index, memory, TABLE),
                None => {}
            },
        }
    }

    fn address(&mut self, index: usize, memory: Memory, fact: Fact) {
        let summand = memory.index.filter(|_| !memory.is_scaled);
        for register in [memory.base, summand].into_iter().flatten() {
            self.add((index, Place::Register(register), fact));
        }
    }
}
