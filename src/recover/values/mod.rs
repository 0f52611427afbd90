//! Following table addresses and labels through registers and the stack to the jumps they feed.
//!
//! This finds what *may* reach a jump. A source that it misses keeps its old value, which leads
//! into the old body: slower, but still right.
//!
//! With profile-guided optimisation a table's address may be loaded in hundreds of places. So all
//! that mean the same are followed as one until nothing changes. One more pass then notes where
//! each value comes from, and the notes are read backwards from the jumps.

mod needs;
mod state;
mod steps;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use self::needs::Needs;
use self::state::{Fact, State, merge};
use self::steps::other_way;
use super::body::Body;
use super::effects::BodyEffects;
use crate::base::ids::Addr;
use crate::x86::Flow;
use crate::x86::effects::Operand;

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

#[derive(Default)]
pub(super) struct Findings {
    /// For each indirect jump, the sources that feed it. The first of several alike stands for all.
    pub(super) feeds: BTreeMap<usize, BTreeSet<usize>>,
    /// The very sources that feed some jump. Another may take a table's address as the end of
    /// whatever lies before it.
    pub(super) feeding: Vec<usize>,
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
    let mut leaders = (0..is_leader.len()).filter(|&at| is_leader[at]).peekable();
    let mut leader = 0;
    // Facts arise only at sources, so no other code needs a first visit.
    let first_runs: BTreeSet<Junction> = (sources.iter())
        .map(|source| {
            while let Some(next) = leaders.next_if(|&at| at <= source.instruction) {
                leader = next;
            }
            Junction::Leader(leader)
        })
        .collect();
    let mut hubs: BTreeMap<&[usize], usize> = BTreeMap::new();
    let hub_of = (sources.iter().enumerate())
        .map(|(number, source)| *hubs.entry(&source.leads_to).or_insert(number))
        .collect();
    let mut flow = Follower {
        needs: Needs::find(body, effects, sources),
        body,
        effects,
        sources,
        dead_ends,
        pending: first_runs.clone(),
        is_leader,
        states: FxHashMap::default(),
        hub_of,
        unfed_jumps: BTreeMap::new(),
        meanings: sources.iter().map(|source| source.same_as).collect(),
        trace: None,
        findings: Findings::default(),
    };
    flow.settle();
    flow.findings.feeding = flow.trace_sources(first_runs);
    flow.findings
}

/// Where the states of several ways meet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Junction {
    /// An instruction that more than the one before it leads to.
    Leader(usize),
    /// The jumps to the targets of this source. An interpreter has as many jumps as handlers, so
    /// their states meet here instead of each going to every handler.
    Hub(usize),
    /// The jumps with no known source, which may go to any label.
    AnyLabel,
}

/// Where values come from.
#[derive(Default)]
struct Trace {
    /// The origin of each junction's first fact. Those of the others follow.
    first_origins: FxHashMap<Junction, usize>,
    /// Each origin at a junction with one that flows into it.
    inputs: Vec<(usize, usize)>,
    /// The origins of what jumps go through.
    used: Vec<usize>,
}

struct Follower<'a, 'data, 'code> {
    body: &'a Body<'data>,
    effects: &'a mut BodyEffects<'code>,
    sources: &'a [Source],
    dead_ends: &'a FxHashSet<Addr>,
    needs: Needs,
    is_leader: Vec<bool>,
    states: FxHashMap<Junction, State>,
    pending: BTreeSet<Junction>,
    /// For each source, the first that leads to the same places.
    hub_of: Vec<usize>,
    unfed_jumps: BTreeMap<usize, State>,
    /// For each origin, the first source that means the same.
    meanings: Vec<usize>,
    trace: Option<Trace>,
    findings: Findings,
}

impl Follower<'_, '_, '_> {
    fn settle(&mut self) {
        while !self.pending.is_empty() {
            // In sweeps, so that a loop's head takes the news of all its ways back at once.
            let mut from = Junction::Leader(0);
            while let Some(&next) = self.pending.range(from..).next() {
                self.pending.remove(&next);
                self.run(next, self.states.get(&next).cloned().unwrap_or_default());
                from = match next {
                    Junction::Leader(leader) => Junction::Leader(leader + 1),
                    other => other,
                };
            }
            // Only now is it clear which jumps have no known source.
            if self.pending.is_empty() {
                self.follow_unfed_jumps();
            }
        }
    }

    fn follow_unfed_jumps(&mut self) {
        for state in std::mem::take(&mut self.unfed_jumps).into_values() {
            self.reach(Junction::AnyLabel, &state);
        }
    }

    /// The sources whose own values reach a jump, sorted.
    fn trace_sources(&mut self, mut junctions: BTreeSet<Junction>) -> Vec<usize> {
        let fed = BTreeSet::from_iter(self.findings.feeds.values().flatten().copied());
        let has_twin = |(number, source): (usize, &Source)| {
            source.kind == SourceKind::RelativeTable
                && source.same_as != number
                && fed.contains(&source.same_as)
        };
        if !self.sources.iter().enumerate().any(has_twin) {
            return fed.into_iter().collect();
        }
        let mut trace = Trace::default();
        for (&junction, state) in &self.states {
            junctions.insert(junction);
            trace.first_origins.insert(junction, self.meanings.len());
            self.meanings.extend(state.iter().map(|it| it.1.origin()));
        }
        let first_origins = trace.first_origins.clone();
        self.trace = Some(trace);
        for junction in junctions {
            let mut state = self.states.get(&junction).cloned().unwrap_or_default();
            for (place, (_, fact)) in state.iter_mut().enumerate() {
                *fact = fact.with_origin(first_origins[&junction] + place);
            }
            self.run(junction, state);
        }
        self.follow_unfed_jumps();

        let mut trace = self.trace.take().unwrap_or_default();
        trace.inputs.sort_unstable();
        let mut is_used = vec![false; self.meanings.len()];
        while let Some(origin) = trace.used.pop() {
            if !std::mem::replace(&mut is_used[origin], true) {
                let inputs = &trace.inputs[trace.inputs.partition_point(|it| it.0 < origin)..];
                let own = inputs.iter().take_while(|it| it.0 == origin);
                trace.used.extend(own.map(|it| it.1));
            }
        }
        (0..self.sources.len()).filter(|&it| is_used[it]).collect()
    }

    fn reach(&mut self, junction: Junction, state: &State) {
        let is_wanted = |&&(place, fact): &&_| match junction {
            // Labels are also followed to see whether anything computes with them.
            Junction::Leader(index) => {
                self.needs.has(index, place, fact)
                    || self.kind_of(Fact::origin(fact)) != SourceKind::RelativeTable
            }
            _ => true,
        };
        let state: &State = &state.iter().filter(is_wanted).copied().collect();
        if state.is_empty() {
            return;
        }
        let known = self.states.entry(junction).or_default();
        let Some(trace) = &mut self.trace else {
            if merge(known, state) {
                self.pending.insert(junction);
            }
            return;
        };
        for &(place, fact) in state {
            let meant = (place, fact.with_origin(self.meanings[fact.origin()]));
            if let Ok(at) = known.binary_search(&meant) {
                (trace.inputs).push((trace.first_origins[&junction] + at, fact.origin()));
            }
        }
    }

    fn run(&mut self, junction: Junction, state: State) {
        let sources = match junction {
            Junction::Leader(leader) => return self.run_from(leader, state),
            Junction::Hub(source) => std::slice::from_ref(&self.sources[source]),
            Junction::AnyLabel => self.sources,
        };
        let is_open = |it: &&Source| it.kind != SourceKind::RelativeTable;
        for source in (sources.iter()).filter(|it| junction != Junction::AnyLabel || is_open(it)) {
            for &target in &source.leads_to {
                self.reach(Junction::Leader(target), &state);
            }
        }
    }

    fn run_from(&mut self, leader: usize, mut state: State) {
        for (index, instruction) in self.body.instructions.iter().enumerate().skip(leader) {
            if index != leader && self.is_leader[index] {
                return self.reach(Junction::Leader(index), &state);
            }
            // With nothing known, only a source or a jump can add anything.
            if !state.is_empty()
                || instruction.flow == Flow::IndirectJump
                || self.sources_in(index).next().is_some()
            {
                self.step(index, &mut state);
            }
            if let Some(target) = other_way(self.body, index).filter(|_| !state.is_empty()) {
                self.reach(Junction::Leader(target), &state);
            }
            let stops = matches!(instruction.flow, Flow::Call(callee) if self.dead_ends.contains(&callee))
                && self.is_leader.get(index + 1) == Some(&true);
            if stops || instruction.flow.is_barrier() || self.body.is_end(instruction.end()) {
                return;
            }
        }
    }

    fn jump(&mut self, index: usize, operand: Operand, state: &mut State) {
        for fact in self.read(index, operand, 8, state) {
            if let Fact::Code(origin) = fact {
                let feeds = self.findings.feeds.entry(index).or_default();
                feeds.insert(self.meanings[origin]);
                self.trace.iter_mut().for_each(|it| it.used.push(origin));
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
            self.reach(Junction::Hub(hub), state);
        }
    }
}
