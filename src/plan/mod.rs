//! Planning: from a profile and block graphs to parts made of block copies. No bytes are involved.

mod alignment;
mod cloning;
mod guids;
mod inlining;
mod limits;
mod lines;
mod matching;
mod order;
mod placement;
mod probes;
mod prune;
#[cfg(test)]
mod tests;
mod warnings;
mod windows;

use rayon::prelude::*;
use smallvec::SmallVec;

pub(crate) use lines::{LINE, falling_on};
pub(crate) use matching::match_functions;
pub(crate) use probes::{Probe, Probes};
pub(crate) use warnings::Warnings;

use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span, index_type};
use crate::format::profile::{BlockId, CopyId, FunctionProfile, Profile};
use crate::recover::{BlockIndex, FunctionIndex, Graph, Program, Skip};
use inlining::{Inliner, Leaves};
use warnings::Warning;

/// Functions differ much in size, so a longer run could leave one thread working alone.
const FUNCTIONS_PER_TASK: usize = 64;

index_type! {
    /// A copy's place in its function's plan. An original has the index of its block.
    CopyIndex
}

/// One block, or one clone of it.
#[derive(Clone, Debug)]
pub(crate) struct BlockCopy {
    pub(crate) id: CopyId,
    pub(crate) block: BlockIndex,
    /// One for each of the block's successors, in the same order.
    pub(crate) edges: SmallVec<[Edge; 2]>,
    /// `None` where the profile has none, which is not a count of zero.
    pub(crate) count: Option<u64>,
    /// The copy that stands in for it, if it did nothing but lead there.
    pub(crate) pruned_to: Option<CopyIndex>,
    pub(crate) alignment: u32,
    /// Unless 0: it starts the next cache line if fewer bytes than this are left in one.
    pub(crate) room_in_line: u8,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub(crate) to: CopyIndex,
    pub(crate) count: Option<u64>,
}

/// A run of copies that stays together, with a symbol and an unwind entry of its own.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) kind: PartKind,
    pub(crate) copies: Vec<CopyIndex>,
    /// If its branches are to be kept inside their windows, what a byte of padding must save.
    pub(crate) window_price: Option<u64>,
}

/// In the order that a function's parts have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PartKind {
    Entry,
    Cluster(usize),
    Exception,
    Cold,
}

#[derive(Debug)]
pub(crate) struct FunctionPlan<'data> {
    pub(crate) name: String,
    pub(crate) graph: Graph<'data>,
    pub(crate) copies: Vec<BlockCopy>,
    /// The entry's part is the first.
    pub(crate) parts: Vec<Part>,
    pub(crate) probes: Probes,
    /// The copies from this place on are inlined code, and the rest of the blocks that called it.
    pub(crate) first_inlined: usize,
    pub(crate) clones: usize,
    /// The calls that go through these GOT slots rather than through PLT stubs, by address.
    pub(crate) slot_calls: Vec<(Span, Addr)>,
    /// The copies with code that no edge or exception leads to, as when all that led to a block
    /// now leads to its clones.
    pub(crate) unreached: Vec<CopyIndex>,
}

/// A part, by its place in `Plan::functions` and in that function's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PartRef {
    pub(crate) function: usize,
    pub(crate) part: usize,
}

pub(crate) struct Plan<'data> {
    pub(crate) functions: Vec<FunctionPlan<'data>>,
    /// Every part, in address order.
    pub(crate) order: Vec<PartRef>,
}

/// What became of a profile's requests.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) declined: Vec<Declined>,
    /// The weight of the entries that were applied.
    pub(crate) applied_weight: u64,
    pub(crate) warnings: Warnings,
}

/// A function that the profile asked for and that stays where it is.
pub(crate) struct Declined {
    pub(crate) name: String,
    pub(crate) reason: Refusal,
    pub(crate) weight: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Unsafe(#[from] Skip),
    #[error("no function of that name is in the binary")]
    Absent,
    #[error("it matches a --skip pattern")]
    Excluded,
    #[error("the profile's block ids are for an address map that it lacks")]
    NeedsMap,
    #[error("it has changed too much since it was measured")]
    Changed,
}

impl CopyIndex {
    pub(crate) const fn original(block: BlockIndex) -> Self {
        Self::new(block.index())
    }
}

impl PartKind {
    /// What the part's symbol adds to the function's name.
    pub(crate) fn suffix(self) -> String {
        match self {
            Self::Entry => String::new(),
            Self::Cluster(number) => format!(".__part.{number}"),
            Self::Exception => ".eh".into(),
            Self::Cold => ".cold".into(),
        }
    }

    pub(crate) fn is_hot(self) -> bool {
        self < Self::Exception
    }
}

impl<'data> FunctionPlan<'data> {
    /// Applies a profile's entry to a function.
    fn new(
        program: &Program<'data>,
        mut graph: Graph<'data>,
        entry: &FunctionProfile,
        leaves: &Leaves<'data>,
        warnings: &mut Warnings,
    ) -> Self {
        let name = program.name(graph.function).into_owned();
        let mut copies = cloning::clone_paths(&graph.blocks, entry, &name, warnings);
        let mut parts = placement::place(&graph.blocks, &copies, entry, &name, warnings);
        let (first_inlined, clones) = (copies.len(), copies.len() - graph.blocks.len());
        Inliner {
            program,
            leaves,
            graph: &mut graph,
            copies: &mut copies,
        }
        .apply(&mut parts, entry, &name, warnings);
        prune::prune(&graph.blocks, &mut copies, &parts);
        alignment::align(program, &graph, &mut copies, &parts);
        Self {
            unreached: prune::unreached(&graph.blocks, &copies),
            name,
            graph,
            copies,
            parts,
            first_inlined,
            clones,
            slot_calls: Vec::new(),
            probes: Probes::default(),
        }
    }

    fn bypass_plt(&mut self, program: &Program<'_>) {
        // A longer call is part of a TLS sequence, which tools recognise by its bytes.
        let plain = self.graph.calls.iter().filter(|call| call.span.size() == 5);
        self.slot_calls = plain
            .filter_map(|call| Some((call.span, program.slot_behind(call.target?)?)))
            .collect();
    }

    /// Whether labels, claims, trace points or an exception table will ask where its blocks went.
    pub(crate) fn needs_blocks_once_placed(&self) -> bool {
        let has_table = (self.graph.frame.as_ref()).is_some_and(|frame| frame.lsda.is_some());
        let has_marks = self.graph.has_trace_points || !self.graph.labels.is_empty();
        has_table || has_marks || !self.unreached.is_empty()
    }

    /// Frees the blocks and their copies, which are most of its memory.
    pub(crate) fn shed_blocks(&mut self) {
        self.graph.shed_blocks();
        (self.copies, self.slot_calls) = Default::default();
        for part in &mut self.parts {
            part.copies = Vec::new();
        }
    }

    /// Frees all but what entry patches, symbols and section headers need.
    pub(crate) fn keep_outline(&mut self) {
        self.shed_blocks();
        self.graph.shed_tables();
        self.probes = Probes::default();
    }

    /// The copy that runs when something goes to `block` by its address.
    pub(crate) fn primary(&self, block: BlockIndex) -> CopyIndex {
        let original = CopyIndex::original(block);
        self.copies[original].pruned_to.unwrap_or(original)
    }

    /// The edge by which `copy` goes on where its block goes to `successor`.
    pub(crate) fn edge(&self, copy: CopyIndex, successor: BlockIndex) -> Edge {
        let copy = &self.copies[copy];
        match self.graph.blocks[copy.block]
            .successors
            .binary_search(&successor)
        {
            Ok(slot) => copy.edges[slot],
            Err(_) => Edge {
                to: self.primary(successor),
                count: None,
            },
        }
    }
}

impl<'data> Plan<'data> {
    /// Plans every function that `profile` asks for, other than those that `is_excluded` names.
    /// Each is handed to `follow_up` at once, while it is in the cache, and the results come in the
    /// order of the plan's functions.
    pub(crate) fn from_profile<T: Send>(
        program: &Program<'data>,
        profile: &Profile,
        symbol_order: &[String],
        is_excluded: impl Fn(FunctionIndex) -> bool + Sync + Copy,
        follow_up: impl Fn(&mut FunctionPlan<'data>) -> T + Sync,
    ) -> Result<(Self, Vec<T>, Outcome)> {
        (profile.functions.iter()).try_for_each(limits::refuse_too_many_clones)?;
        let mut outcome = Outcome::default();
        let mut matches = match_functions(program, profile, &mut outcome.warnings)?;
        matches.retain(|(entry, _)| !entry.clusters.is_empty() || !entry.paths.is_empty());
        let has_counts = matches
            .iter()
            .any(|(entry, _)| !entry.block_counts.is_empty());
        let weight = |entry: &FunctionProfile| match has_counts {
            true => entry.weight(),
            false => 1,
        };

        let leaves = inlining::find_leaves(program, &matches, is_excluded);
        let weights = matches.iter().map(|(entry, _)| weight(entry));
        let price = lines::byte_price(weights.fold(0, u64::saturating_add));
        let growth = limits::Growth::default();
        let plan_one = |&(entry, function): &(&FunctionProfile, _)| {
            let mut warnings = Warnings::default();
            let graph = graph_for(program, entry, function, is_excluded);
            let admitted = graph.and_then(|graph| {
                // Once one is left out, the check below fails.
                let fits = growth.admits(&graph, entry, &leaves);
                fits.then_some(graph).ok_or(Refusal::Excluded)
            });
            let plan = admitted.map(|graph| {
                let mut plan = FunctionPlan::new(program, graph, entry, &leaves, &mut warnings);
                if profile.requests.branches {
                    windows::choose_parts(&plan.copies, &mut plan.parts, price);
                }
                if profile.requests.cache_lines {
                    lines::fit(&plan.graph, &mut plan.copies, &plan.parts, price);
                }
                if profile.requests.bypasses_plt {
                    plan.bypass_plt(program);
                }
                (follow_up(&mut plan), plan)
            });
            (plan, warnings)
        };
        // In the order of addresses, each function finds in the cache what the last one looked up.
        let mut plans: Vec<_> = matches.par_iter().map(|_| None).collect();
        let mut results: Vec<_> = matches.iter().map(|_| None).collect();
        let mut jobs: Vec<_> = matches
            .iter()
            .zip(plans.iter_mut().zip(&mut results))
            .collect();
        jobs.sort_by_key(|((_, function), _)| *function);
        let jobs = jobs.into_par_iter().with_max_len(FUNCTIONS_PER_TASK);
        jobs.for_each(|(job, (place, result))| {
            let (planned, warnings) = plan_one(job);
            let planned = planned.map(|(followed, plan)| {
                *place = Some(plan);
                followed
            });
            *result = Some((planned, warnings));
        });
        growth.check()?;
        // Unlike `flatten`, this leaves the plans where they are.
        #[allow(clippy::filter_map_identity)]
        let functions: Vec<_> = plans.into_iter().filter_map(|plan| plan).collect();
        let mut follow_ups = Vec::with_capacity(functions.len());
        for ((entry, function), (planned, warnings)) in
            matches.into_iter().zip(results.into_iter().flatten())
        {
            outcome.warnings.absorb(warnings);
            match planned {
                Ok(followed) => {
                    outcome.applied_weight = outcome.applied_weight.saturating_add(weight(entry));
                    follow_ups.push(followed);
                }
                Err(reason) => {
                    let name = function.map_or_else(
                        || entry.names[0].clone(),
                        |function| program.name(function).into(),
                    );
                    if reason == Refusal::NeedsMap {
                        outcome.warnings.add(Warning::NeedsMap, || name.clone());
                    }
                    outcome.declined.push(Declined {
                        name,
                        reason,
                        weight: weight(entry),
                    });
                }
            }
        }
        refuse_profile_for_lost_map(&functions, &outcome.declined)?;
        let order = order::arrange(program, &functions, symbol_order, &mut outcome.warnings);
        Ok((Self { functions, order }, follow_ups, outcome))
    }
}

fn graph_for<'data>(
    program: &Program<'data>,
    entry: &FunctionProfile,
    function: Option<FunctionIndex>,
    is_excluded: impl Fn(FunctionIndex) -> bool,
) -> Result<Graph<'data>, Refusal> {
    let function = function.ok_or(Refusal::Absent)?;
    if is_excluded(function) {
        return Err(Refusal::Excluded);
    }
    let graph = program.graph(function)?;
    if !graph.has_compiler_ids {
        let mut starts: Vec<BlockId> = graph.blocks.iter().map(|block| block.id).collect();
        starts.sort_unstable();
        let mut ids = (entry.clusters.iter().flatten().map(|copy| &copy.block))
            .chain(entry.paths.iter().flatten());
        if !ids.all(|id| starts.binary_search(id).is_ok()) {
            return Err(Refusal::NeedsMap);
        }
    }
    Ok(graph)
}

/// Functions of one block take any profile, so they say nothing about whose ids it uses.
fn refuse_profile_for_lost_map(
    functions: &[FunctionPlan<'_>],
    declined: &[Declined],
) -> Result<()> {
    let fitting = functions
        .iter()
        .filter(|plan| plan.graph.has_compiler_ids || plan.parts[0].copies.len() > 1);
    let misfits = declined
        .iter()
        .filter(|declined| declined.reason == Refusal::NeedsMap);
    if misfits.count() > fitting.count() {
        return Err(Error::Mismatch(format!(
            "the profile's block ids are not those of this binary. {}",
            warnings::MAP_ADVICE
        )));
    }
    Ok(())
}
