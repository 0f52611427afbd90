//! Makes one complete set of counts for a function out of everything measured.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::counters::{self, Solved};
use super::infer::{self, COUNT_PER_SAMPLE, Estimate, Link, Site};
use super::model::{Flow, add_counts};
use super::{Count, Evidence, FunctionCounts, Measurements, saturating_sum, scale};
use crate::base::ids::Addr;
use crate::recover::{Block, BlockIndex, Continuation, FunctionIndex, Graph, Program, Target};

/// For weighing samples against counts before any block has been looked at.
const INSTRUCTIONS_PER_BLOCK: u64 = 4 + BLOCK_OVERHEAD;
/// The time that a block takes whatever its length, in instructions.
const BLOCK_OVERHEAD: u64 = 3;

/// A function's counts, with none unknown.
pub(crate) struct RepairedCounts {
    pub(crate) blocks: Vec<u64>,
    /// Block by block, in the order of each block's successors.
    pub(crate) edges: Vec<u64>,
    pub(crate) paths: BTreeMap<[BlockIndex; 3], u64>,
    pub(crate) calls: BTreeMap<(Addr, FunctionIndex), u64>,
    /// One for each kind of evidence that saw the function.
    pub(crate) support: Vec<Support>,
}

/// How much was really observed, which says how far the counts can be trusted.
#[derive(Clone, Copy)]
pub(crate) struct Support {
    pub(crate) evidence: Evidence,
    /// The sum of the counts as they were measured.
    pub(crate) events: u64,
    /// How many blocks or edges had any.
    pub(crate) places: u64,
    /// As in [`FunctionCounts`].
    pub(crate) may_miss_blocks: bool,
    pub(crate) has_trained_order: bool,
}

impl Support {
    fn of(evidence: Evidence, counts: &FunctionCounts) -> Self {
        let all = counts.blocks.iter().chain(counts.edges.values());
        Self::by(evidence, all.filter_map(|count| count.known()))
    }

    fn by(evidence: Evidence, counts: impl Iterator<Item = u64>) -> Self {
        let seen = counts.filter(|&count| count > 0);
        let (places, events) = seen.fold((0, 0u64), |(places, events), count| {
            (places + 1, events.saturating_add(count))
        });
        Self {
            evidence,
            events,
            places,
            may_miss_blocks: false,
            has_trained_order: false,
        }
    }
}

/// Measurements of different kinds, whose counts have no common unit. Each kind gets about the
/// same total weight.
pub(crate) struct Blend<'a> {
    sources: Vec<(&'a Measurements, u64)>,
}

/// Why a function that was seen to run has no counts.
pub(crate) enum LeftOut {
    Unmovable,
    /// The counts file of this name has counters for another graph.
    Misfit(Arc<str>),
}

impl<'a> Blend<'a> {
    pub(crate) fn new(program: &Program, sources: &'a [Measurements]) -> Self {
        let with_total = |source: &'a Measurements| {
            if sources.len() == 1 {
                return (source, 1);
            }
            let events = |(&function, counts): (&FunctionIndex, &FunctionCounts)| {
                let graph = (!counts.unsolved.is_empty()).then(|| program.graph(function));
                let solved = graph.and_then(Result::ok).and_then(|graph| {
                    RepairedCounts::solved(program, &graph, counts, source.evidence).ok()
                });
                let unsolved = || Support::of(source.evidence, counts);
                solved.map_or_else(unsolved, |it| it.support[0]).events
            };
            let events = source.functions.par_iter().map(events);
            let events = events.reduce(|| 0, u64::saturating_add);
            let total = match source.evidence {
                Evidence::Samples => scale(events, COUNT_PER_SAMPLE, INSTRUCTIONS_PER_BLOCK),
                Evidence::Branches | Evidence::Exact => events,
            };
            (source, (total / source.factor).max(1))
        };
        Self {
            sources: sources.iter().map(with_total).collect(),
        }
    }

    /// The functions that any source saw, in order.
    pub(crate) fn functions(&self) -> Vec<FunctionIndex> {
        let all = self
            .sources
            .iter()
            .flat_map(|(source, _)| source.functions.keys());
        let mut functions: Vec<_> = all.copied().collect();
        functions.sort_unstable();
        functions.dedup();
        functions
    }

    /// A function's graph and counts, if any source saw it.
    pub(crate) fn counts<'data>(
        &self,
        program: &Program<'data>,
        function: FunctionIndex,
    ) -> Result<Option<(Graph<'data>, RepairedCounts)>, LeftOut> {
        let seen = (self.sources.iter())
            .filter_map(|&(source, total)| Some((source, total, source.functions.get(&function)?)));
        let graph = program.graph(function).or(Err(LeftOut::Unmovable))?;
        let greatest = self
            .sources
            .iter()
            .map(|&(_, total)| total)
            .max()
            .unwrap_or(1);
        let mut sum: Option<RepairedCounts> = None;
        for (source, total, counts) in seen {
            let mut own = RepairedCounts::solved(program, &graph, counts, source.evidence)?;
            // A weight adds nothing to what was observed.
            own.support[0].events /= source.factor;
            own.support[0].may_miss_blocks = counts.may_miss_blocks;
            own.support[0].has_trained_order = counts.has_trained_order;
            // A whole factor keeps flow conserved.
            if greatest / total > 1 {
                own.multiply(greatest / total);
            }
            match &mut sum {
                Some(sum) => sum.add(own),
                None => sum = Some(own),
            }
        }
        Ok(sum.map(|sum| (graph, sum)))
    }
}

impl RepairedCounts {
    /// `counts` must have nothing unsolved.
    pub(crate) fn new(
        program: &Program,
        graph: &Graph,
        counts: FunctionCounts,
        evidence: Evidence,
    ) -> Self {
        let flow = repair(program, graph, &counts, evidence, |_| true);
        Self::with_flow(flow, counts, evidence)
    }

    fn with_flow(Flow { blocks, edges }: Flow, counts: FunctionCounts, evidence: Evidence) -> Self {
        Self {
            blocks,
            edges,
            support: vec![Support::of(evidence, &counts)],
            paths: counts.paths,
            calls: counts.calls,
        }
    }

    /// The same for any `counts`. Fails if their counters are not for this graph.
    fn solved(
        program: &Program,
        graph: &Graph,
        counts: &FunctionCounts,
        evidence: Evidence,
    ) -> Result<Self, LeftOut> {
        let [first, others @ ..] = &counts.unsolved[..] else {
            return Ok(Self::new(program, graph, counts.clone(), evidence));
        };
        let Solved {
            flow,
            paths,
            mut calls,
        } = counters::solve(program, graph, first, others)
            .ok_or_else(|| LeftOut::Misfit(first.file.clone()))?;
        if counts.blocks.is_empty() && is_plausible(graph, &flow) {
            add_counts(&mut calls, counts.calls.clone());
            let all = flow.blocks.iter().chain(&flow.edges).copied();
            return Ok(Self {
                support: vec![Support::by(evidence, all)],
                blocks: flow.blocks,
                edges: flow.edges,
                paths,
                calls,
            });
        }
        let mut sum = FunctionCounts {
            blocks: flow.blocks.into_iter().map(Count::Counted).collect(),
            edges: (edges(graph).zip(flow.edges.into_iter().map(Count::Counted))).collect(),
            paths,
            calls,
            ..FunctionCounts::default()
        };
        sum.add(FunctionCounts {
            unsolved: Vec::new(),
            ..counts.clone()
        });
        // Lost increments make counts disagree, but are no sign that any other block ran.
        let has_run = |block: BlockIndex| sum.blocks[block] != Count::Counted(0);
        let flow = repair(program, graph, &sum, evidence, has_run);
        Ok(Self::with_flow(flow, sum, evidence))
    }

    fn multiply(&mut self, factor: u64) {
        let flows = self.blocks.iter_mut().chain(&mut self.edges);
        let all = flows
            .chain(self.paths.values_mut())
            .chain(self.calls.values_mut());
        all.for_each(|count| *count = count.saturating_mul(factor));
    }

    fn add(&mut self, other: Self) {
        let totals = self.blocks.iter_mut().chain(&mut self.edges);
        for (total, count) in totals.zip(other.blocks.into_iter().chain(other.edges)) {
            *total = total.saturating_add(count);
        }
        add_counts(&mut self.paths, other.paths);
        add_counts(&mut self.calls, other.calls);
        self.support.extend(other.support);
    }
}

fn edges(graph: &Graph) -> impl Iterator<Item = (BlockIndex, BlockIndex)> {
    let out_of = |from: BlockIndex| {
        graph.blocks[from]
            .successors
            .iter()
            .map(move |&to| (from, to))
    };
    graph.block_indices().flat_map(out_of)
}

fn repair(
    program: &Program,
    graph: &Graph,
    counts: &FunctionCounts,
    evidence: Evidence,
    may_have_run: impl Fn(BlockIndex) -> bool,
) -> Flow {
    if let Some(flow) = &counts.fitted {
        return flow.clone();
    }
    let edge_count = |edge| counts.edges.get(&edge).copied().unwrap_or_default();
    if evidence == Evidence::Exact
        && let Some(blocks) = counts.blocks.iter().map(|count| count.known()).collect()
        && edges(graph).eq(counts.edges.keys().copied())
        && let Some(edges) = counts.edges.values().map(|count| count.known()).collect()
        && let flow = (Flow { blocks, edges })
        && is_plausible(graph, &flow)
    {
        return flow;
    }
    let leaves = |block: &Block| {
        block.leaves
            && !(evidence == Evidence::Branches && has_idle_tail_call(program, block, counts))
    };
    // BOLT works most counts out from a few, and overlooks what leaves by a conditional tail call.
    let tail_calls = |block: &Block| {
        let sites = block.branches.iter().map(|branch| branch.span);
        let first = FunctionIndex::new(0);
        let calls = sites.flat_map(|it| counts.calls.range((it.start, first)..(it.end, first)));
        saturating_sum(calls.map(|(_, &count)| count))
    };
    let loses_flow = |block: &Block| !block.successors.is_empty() && tail_calls(block) > 0;
    let may_be_low = counts.entries.is_some() && graph.blocks.iter().any(loses_flow);
    let estimate = |count: Count| match count.known() {
        Some(count @ 1..) if may_be_low => Estimate::AtLeast(count),
        known => known.map_or(Estimate::Unknown, Estimate::Count),
    };
    let site = |(block, &count): (&Block, &Count)| Site {
        estimate: match (evidence, count) {
            (Evidence::Samples, Count::Counted(samples)) => {
                let instructions = program.image.decode(block.span).count() as u64 + BLOCK_OVERHEAD;
                Estimate::Samples {
                    samples,
                    instructions,
                }
            }
            _ => estimate(count),
        },
        landing_pad: block.is_landing_pad,
        leaves: leaves(block) || !block.successors.iter().any(|&next| may_have_run(next)),
        entries: 0,
        exits: counts.entries.map_or(0, |_| tail_calls(block)),
    };
    let link = |(from, to): (BlockIndex, BlockIndex)| Link {
        from: from.index(),
        to: to.index(),
        estimate: estimate(edge_count((from, to))),
        taken: graph.blocks[from].continuation != Continuation::FallsTo(to),
    };
    let mut sites: Vec<Site> = graph.blocks.iter().zip(&counts.blocks).map(site).collect();
    if evidence != Evidence::Samples {
        sites[Graph::ENTRY].entries = counts.entries.unwrap_or(0);
    }
    let is_possible = |&(from, to): &_| may_have_run(from) && may_have_run(to);
    let links: Vec<Link> = edges(graph).filter(is_possible).map(link).collect();
    let mut flow = infer::infer(&sites, &links, counts.has_trained_order);
    let mut inferred = flow.edges.into_iter();
    let count = |edge| is_possible(&edge).then(|| inferred.next()).flatten();
    flow.edges = edges(graph).map(count).map(|it| it.unwrap_or(0)).collect();
    if evidence != Evidence::Samples {
        keep_what_ran(counts, &mut flow);
    }
    flow
}

/// Whether its way out of the function is a conditional jump that no branch record shows.
fn has_idle_tail_call(program: &Program, block: &Block, counts: &FunctionCounts) -> bool {
    block.branches.last().is_some_and(|branch| {
        let Target::Outside(target) = branch.target else {
            return false;
        };
        let is_idle = |callee| !counts.calls.contains_key(&(branch.span.start, callee));
        branch.condition.is_some() && program.function_with_entry(target).is_some_and(is_idle)
    })
}

/// Whether flow is conserved, apart from calls, which may return twice or never.
fn is_plausible(graph: &Graph, flow: &Flow) -> bool {
    let mut counts = flow.edges.iter().copied();
    graph.block_indices().all(|index| {
        let block = &graph.blocks[index];
        let outflow = saturating_sum(counts.by_ref().take(block.successors.len()));
        let may_stop = block.leaves || block.successors.is_empty();
        outflow == flow.blocks[index] || may_stop && outflow < flow.blocks[index] || block.has_calls
    })
}

/// A run that ended inside a call has no way out in the graph, and inference may erase it.
fn keep_what_ran(counts: &FunctionCounts, flow: &mut Flow) {
    for (measured, inferred) in counts.blocks.iter().zip(&mut flow.blocks) {
        if *inferred == 0 {
            *inferred = measured.known().unwrap_or(0);
        }
    }
}
