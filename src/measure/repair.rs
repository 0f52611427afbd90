//! Makes one complete set of counts for a function out of everything measured.

use std::collections::BTreeMap;

use super::infer::{self, COUNT_PER_SAMPLE, Estimate, Flow, Link, Site};
use super::model::add_counts;
use super::{Count, Evidence, FunctionCounts, Measurements, saturating_sum, scale};
use crate::ids::Addr;
use crate::recover::{BlockIndex, Continuation, FunctionIndex, Graph, Program};

/// For weighing samples against counts before any block has been looked at.
const INSTRUCTIONS_PER_BLOCK: u64 = 4;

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
}

impl Support {
    fn of(evidence: Evidence, counts: &FunctionCounts) -> Self {
        let all = counts.blocks.iter().chain(counts.edges.values());
        let seen = all
            .filter_map(|count| count.known())
            .filter(|&count| count > 0);
        Self {
            evidence,
            places: seen.clone().count() as u64,
            events: saturating_sum(seen),
        }
    }
}

/// Measurements of different kinds, whose counts have no common unit. Each kind gets about the
/// same total weight.
pub(crate) struct Blend<'a> {
    sources: Vec<(&'a Measurements, u64)>,
}

impl<'a> Blend<'a> {
    pub(crate) fn new(sources: &'a [Measurements]) -> Self {
        let with_total = |source: &'a Measurements| {
            let functions = source.functions.values();
            let events =
                saturating_sum(functions.map(|counts| Support::of(source.evidence, counts).events));
            let total = match source.evidence {
                Evidence::Samples => scale(events, COUNT_PER_SAMPLE, INSTRUCTIONS_PER_BLOCK),
                Evidence::Branches | Evidence::Exact => events,
            };
            (source, total.max(1))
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

    pub(crate) fn counts(&self, program: &Program, graph: &Graph) -> RepairedCounts {
        let mut sum = RepairedCounts {
            blocks: vec![0; graph.blocks.len()],
            edges: vec![0; edges(graph).count()],
            paths: BTreeMap::new(),
            calls: BTreeMap::new(),
            support: Vec::new(),
        };
        let greatest = self
            .sources
            .iter()
            .map(|&(_, total)| total)
            .max()
            .unwrap_or(1);
        for &(source, total) in &self.sources {
            let Some(counts) = source.functions.get(&graph.function) else {
                continue;
            };
            // A whole factor keeps flow conserved.
            let scaled = |count: u64| count.saturating_mul(greatest / total);
            let flow = repair(program, graph, counts, source.evidence);
            let totals = sum.blocks.iter_mut().chain(&mut sum.edges);
            for (total, count) in totals.zip(flow.blocks.into_iter().chain(flow.edges)) {
                *total = total.saturating_add(scaled(count));
            }
            add_counts(
                &mut sum.paths,
                counts.paths.iter().map(|(&path, &n)| (path, scaled(n))),
            );
            add_counts(
                &mut sum.calls,
                counts.calls.iter().map(|(&call, &n)| (call, scaled(n))),
            );
            sum.support.push(Support::of(source.evidence, counts));
        }
        sum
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

fn repair(program: &Program, graph: &Graph, counts: &FunctionCounts, evidence: Evidence) -> Flow {
    let edge_count = |edge| counts.edges.get(&edge).copied().unwrap_or_default();
    if evidence == Evidence::Exact
        && let Some(blocks) = counts.blocks.iter().map(|count| count.known()).collect()
        && let Some(edges) = edges(graph).map(|edge| edge_count(edge).known()).collect()
        && let flow = (Flow { blocks, edges })
        && is_plausible(graph, &flow)
    {
        return flow;
    }
    let estimate = |count: Count| count.known().map_or(Estimate::Unknown, Estimate::Count);
    let site = |(block, &count): (&crate::recover::Block, &Count)| Site {
        estimate: match (evidence, count) {
            (Evidence::Samples, Count::Counted(samples)) => {
                let instructions = program.image.decode(block.span).count().max(1) as u64;
                Estimate::Samples {
                    samples,
                    instructions,
                }
            }
            _ => estimate(count),
        },
        landing_pad: block.is_landing_pad,
        leaves: block.leaves || block.successors.is_empty(),
    };
    let link = |(from, to): (BlockIndex, BlockIndex)| Link {
        from: from.index(),
        to: to.index(),
        estimate: estimate(edge_count((from, to))),
        taken: graph.blocks[from].continuation != Continuation::FallsTo(to),
    };
    let sites: Vec<Site> = graph.blocks.iter().zip(&counts.blocks).map(site).collect();
    let mut flow = infer::infer(&sites, &edges(graph).map(link).collect::<Vec<_>>());
    if evidence != Evidence::Samples {
        keep_what_ran(counts, &mut flow);
    }
    flow
}

/// Whether flow is conserved, apart from calls, which may return twice or never.
fn is_plausible(graph: &Graph, flow: &Flow) -> bool {
    let mut counts = flow.edges.iter().copied();
    graph.block_indices().all(|index| {
        let block = &graph.blocks[index];
        let outflow = saturating_sum(counts.by_ref().take(block.successors.len()));
        let may_stop = block.leaves || block.successors.is_empty();
        outflow == flow.blocks[index]
            || may_stop && outflow < flow.blocks[index]
            || !graph.calls_in(index).is_empty()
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
