//! Following table addresses and labels through registers and the stack to the jumps they feed.
//!
//! This finds what *may* reach a jump. A source that it misses keeps its old value, which leads
//! into the old body: slower, but still right.

use std::collections::{BTreeMap, BTreeSet};

use gimli::X86_64;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::body::Body;
use super::effects::BodyEffects;
use crate::elf::eh_frame::Cfa;
use crate::ids::Addr;
use crate::x86::Flow;
use crate::x86::effects::{Effect, Gpr, Gprs, Memory, Operand};

/// Bounds the work for each instruction. Real functions stay far below it.
const MAX_FACTS: usize = 512;

/// What an instruction's operand may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SourceKind {
    /// The address of a relative table, or of an entry in one.
    RelativeTable,
    LabelTable,
    Label,
}

pub(super) struct Source {
    pub(super) kind: SourceKind,
    /// Its place in the body's instructions.
    pub(super) instruction: usize,
    pub(super) target: Addr,
    /// The instructions that a jump fed by it may reach.
    pub(super) leads_to: Vec<usize>,
    /// The first source that means the same. An interpreter may name its table hundreds of times.
    pub(super) same_as: usize,
}

/// What a value may be, in terms of a source's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fact {
    /// A table's address, maybe plus an index.
    Table(usize),
    /// An entry of a relative table.
    Offset(usize),
    /// A code address.
    Code(usize),
}

type Facts = SmallVec<[Fact; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Register(Gpr),
    /// By its distance from the CFA.
    Frame(i64),
    /// By its distance from a register that the CFA does not depend on.
    Stack(Gpr, i64),
}

/// Sorted. Most places hold nothing of interest and are left out.
type State = SmallVec<[(Place, Fact); 2]>;

#[derive(Default)]
pub(super) struct Findings {
    /// For each indirect jump, the sources that feed it.
    pub(super) feeds: BTreeMap<usize, BTreeSet<usize>>,
    /// The labels and label tables whose values are added to, subtracted or read through.
    pub(super) computed_with: BTreeSet<usize>,
}

/// `sources` must be sorted by instruction. Calls to `dead_ends` are taken not to return, where a
/// branch accounts for the code behind them.
pub(super) fn follow(
    body: &Body<'_>,
    effects: &mut BodyEffects<'_>,
    sources: &[Source],
    dead_ends: &FxHashSet<Addr>,
) -> Findings {
    if sources.is_empty() {
        return Findings::default();
    }
    let mut is_leader = body.is_target.clone();
    for &target in sources.iter().flat_map(|source| &source.leads_to) {
        is_leader[target] = true;
    }
    for (index, instruction) in body.instructions.iter().enumerate().skip(1) {
        is_leader[index] |=
            body.instructions[index - 1].flow.is_barrier() && !instruction.flow.is_padding();
    }
    let run_start = |index| (0..=index).rev().find(|&at| is_leader[at]).unwrap_or(0);
    let mut hubs: BTreeMap<&[usize], usize> = BTreeMap::new();
    let hub_of = (sources.iter().enumerate())
        .map(|(number, source)| *hubs.entry(&source.leads_to).or_insert(number))
        .collect();
    let mut flow = Follower {
        body,
        effects,
        sources,
        dead_ends,
        // Facts arise only at sources, so no other code needs a first visit.
        pending: sources
            .iter()
            .map(|source| run_start(source.instruction))
            .collect(),
        is_leader,
        states: FxHashMap::default(),
        hub_of,
        at_hubs: BTreeMap::new(),
        unfed_jumps: BTreeMap::new(),
        findings: Findings::default(),
    };
    loop {
        while let Some(leader) = flow.pending.pop_first() {
            flow.run_from(leader);
        }
        for (hub, state) in std::mem::take(&mut flow.at_hubs) {
            for &target in &sources[hub].leads_to {
                flow.reach(target, &state);
            }
        }
        if !flow.pending.is_empty() {
            continue;
        }
        // Only now is it clear which jumps have no known source and may go to any label.
        let mut merged = State::new();
        for state in std::mem::take(&mut flow.unfed_jumps).into_values() {
            merge(&mut merged, &state);
        }
        let labels: BTreeSet<usize> = (sources.iter())
            .filter(|source| source.kind != SourceKind::RelativeTable)
            .flat_map(|source| source.leads_to.iter().copied())
            .collect();
        for label in labels {
            flow.reach(label, &merged);
        }
        if flow.pending.is_empty() {
            return flow.findings;
        }
    }
}

fn merge(into: &mut State, from: &State) -> bool {
    let before = into.len();
    let mut at = 0;
    for item in from {
        while at < before && into[at] < *item {
            at += 1;
        }
        if into.get(at) != Some(item) && into.len() < MAX_FACTS {
            into.push(*item);
        }
    }
    if into.len() != before {
        into.sort();
    }
    into.len() != before
}

struct Follower<'a, 'data, 'code> {
    body: &'a Body<'data>,
    effects: &'a mut BodyEffects<'code>,
    sources: &'a [Source],
    dead_ends: &'a FxHashSet<Addr>,
    is_leader: Vec<bool>,
    states: FxHashMap<usize, State>,
    pending: BTreeSet<usize>,
    /// For each source, the first that leads to the same places. An interpreter has as many jumps
    /// as handlers, so their states meet here instead of each going to every handler.
    hub_of: Vec<usize>,
    at_hubs: BTreeMap<usize, State>,
    unfed_jumps: BTreeMap<usize, State>,
    findings: Findings,
}

impl Follower<'_, '_, '_> {
    fn reach(&mut self, leader: usize, state: &State) {
        if !state.is_empty() && merge(self.states.entry(leader).or_default(), state) {
            self.pending.insert(leader);
        }
    }

    fn run_from(&mut self, leader: usize) {
        let mut state = self.states.get(&leader).cloned().unwrap_or_default();
        for (index, instruction) in self.body.instructions.iter().enumerate().skip(leader) {
            if index != leader && self.is_leader[index] {
                return self.reach(index, &state);
            }
            // With nothing known, only a source or a jump can add anything.
            if !state.is_empty()
                || instruction.flow == Flow::IndirectJump
                || self.sources_in(index).next().is_some()
            {
                self.step(index, &mut state);
            }
            let other_way = match instruction.flow {
                _ if state.is_empty() => None,
                Flow::Branch(_, target) => Some(target),
                _ if instruction.flow.is_call() => (self.body.frame.as_ref())
                    .and_then(|frame| frame.call_sites_over(instruction.span()).first()?.pad),
                _ => None,
            };
            if let Some(target) = other_way.and_then(|address| self.body.index_of(address)) {
                self.reach(target, &state);
            }
            let stops = matches!(instruction.flow, Flow::Call(callee) if self.dead_ends.contains(&callee))
                && self.is_leader.get(index + 1) == Some(&true);
            if stops || instruction.flow.is_barrier() || self.body.is_end(instruction.end()) {
                return;
            }
        }
    }

    fn step(&mut self, index: usize, state: &mut State) {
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
            // A callee that the compiler can see may be known to keep a table's address.
            Effect::Call => state.retain(|&mut (place, fact)| match (place, fact) {
                (Place::Register(register), Fact::Table(_)) => register != Gpr::RAX,
                (Place::Register(register), _) => !Gprs::CALLER_SAVED.contains(register),
                _ => true,
            }),
            Effect::Other { registers, memory } => {
                let slot = memory.and_then(|memory| self.slot(index, memory));
                state.retain(|&mut (place, _)| match place {
                    Place::Register(register) => !registers.contains(register),
                    _ => Some(place) != slot,
                });
            }
        }
    }

    fn jump(&mut self, index: usize, operand: Operand, state: &mut State) {
        for fact in self.read(index, operand, 8, state) {
            if let Fact::Code(source) = fact {
                self.findings.feeds.entry(index).or_default().insert(source);
            }
        }
        // What the jump has used would only be mistaken for something at its targets.
        if let Operand::Register(_) = operand {
            self.write(index, operand, &[], state);
        }
        state.retain(|(_, fact)| !matches!(fact, Fact::Offset(_)));
        let Some(feeds) = self.findings.feeds.get(&index) else {
            self.unfed_jumps.insert(index, state.clone());
            return;
        };
        self.unfed_jumps.remove(&index);
        let hubs: BTreeSet<usize> = feeds.iter().map(|&source| self.hub_of[source]).collect();
        for hub in hubs {
            merge(self.at_hubs.entry(hub).or_default(), state);
        }
    }

    fn sum(&mut self, parts: &[Fact]) -> Facts {
        self.note_computation(parts);
        let is_base = |source: usize| self.sources[source].kind == SourceKind::RelativeTable;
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
                && self.sources[source].kind != SourceKind::RelativeTable
            {
                self.findings.computed_with.insert(source);
            }
        }
    }

    fn sources_in(&self, index: usize) -> impl Iterator<Item = usize> {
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
                _ => Fact::Table(self.sources[number].same_as),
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

    fn read(&mut self, index: usize, operand: Operand, width: usize, state: &State) -> Facts {
        match operand {
            Operand::Constant(value) => self.constant(index, value),
            Operand::Register(register) => held_in(Place::Register(register), state).collect(),
            Operand::Memory(memory) => {
                if let Some(slot) = self.slot(index, memory) {
                    return held_in(slot, state).collect();
                }
                let parts = self.address_parts(index, memory, state);
                self.note_computation(&parts);
                let loaded = |&fact| match fact {
                    Fact::Table(source) => match (self.sources[source].kind, width) {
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

    fn write(&self, index: usize, operand: Operand, facts: &[Fact], state: &mut State) {
        let place = match operand {
            Operand::Register(register) => Some(Place::Register(register)),
            Operand::Memory(memory) => self.slot(index, memory),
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

    fn slot(&self, index: usize, memory: Memory) -> Option<Place> {
        let base = memory
            .base
            .filter(|&base| memory.index.is_none() && [Gpr::RSP, Gpr::RBP].contains(&base))?;
        let address = self.body.instructions[index].address;
        match (
            self.body
                .frame
                .as_ref()
                .map(|frame| frame.row_at(address).cfa),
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
}

fn held_in(place: Place, state: &State) -> impl Iterator<Item = Fact> {
    state
        .iter()
        .filter(move |(other, _)| *other == place)
        .map(|&(_, fact)| fact)
}
