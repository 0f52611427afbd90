//! What plain samples say of a whole program: which other functions ran, whether its blocks are
//! already in a trained order, and whether there are samples enough.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::infer::COUNT_PER_SAMPLE;
use super::model::add_counts;
use super::repair::RepairedCounts;
use super::{Count, Evidence, FunctionCounts, Measurements, saturating_sum, scale};
use crate::recover::{Continuation, FunctionIndex, Graph, Program, Target};

/// A function that is expected to be called less often stays where it is.
const LEAST_ENTRIES: u64 = COUNT_PER_SAMPLE / 4096;
/// How many calls away from sampled code the search goes.
const MAX_DEPTH: usize = 8;
/// Compilers that guess get about 55% of the moves between blocks to fall through, and those with a
/// profile over 70%.
const TRAINED_FALL_THROUGH_PERCENT: u64 = 62;
/// A larger share of the time in blocks with no sample draws a warning.
const MAX_MISSED_PERCENT: u64 = 20;

/// Completes `sources` if they are all plain samples. Any other kind sees more than can be guessed.
pub(crate) fn add_unsampled(program: &Program, sources: &mut [Measurements]) {
    let [sampled] = sources else { return };
    if sampled.evidence != Evidence::Samples {
        return;
    }
    sampled.warnings.extend(warn_if_sparse(sampled));
    let functions = &mut sampled.functions;
    let activity = |(&function, counts)| Activity::of(program, function, counts);
    let mut callers: Vec<_> = functions.par_iter().map(activity).collect();
    let sum = |part: fn(&Activity) -> u64| saturating_sum(callers.iter().map(part));
    let is_trained =
        scale(sum(|it| it.falls), 100, sum(|it| it.moves)) >= TRAINED_FALL_THROUGH_PERCENT;
    (functions.values_mut()).for_each(|counts| counts.has_trained_order = is_trained);

    let mut entries = BTreeMap::<FunctionIndex, u64>::new();
    for _ in 0..MAX_DEPTH {
        let calls = callers.drain(..).flat_map(|it| it.calls);
        add_counts(
            &mut entries,
            calls.filter(|(callee, _)| !functions.contains_key(callee)),
        );
        let likely = Vec::from_iter(entries.extract_if(.., |_, count| *count >= LEAST_ENTRIES));
        let guess = |(callee, entries)| {
            let counts = FunctionCounts {
                blocks: vec![Count::Counted(0); program.graph(callee).ok()?.blocks.len()],
                entries: Some(entries),
                ..FunctionCounts::default()
            };
            Some((Activity::of(program, callee, &counts), (callee, counts)))
        };
        let found: Vec<_>;
        (callers, found) = likely.into_par_iter().filter_map(guess).unzip();
        functions.extend(found);
    }
}

/// By Good and Turing, the share of samples that are alone in their blocks is about that of the
/// time in blocks that have none.
fn warn_if_sparse(sampled: &Measurements) -> Option<String> {
    let blocks = sampled.functions.values().flat_map(|it| &it.blocks);
    let counts = blocks.filter_map(|count| count.known());
    let all = saturating_sum(counts.clone());
    let missed = scale(
        saturating_sum(counts.filter(|&it| it <= sampled.factor)),
        100,
        all,
    );
    (missed > MAX_MISSED_PERCENT).then(|| {
        format!(
            "too few samples: about {missed}% of the time is in blocks that have none; record for \
             longer or at a higher rate, until that is at most {MAX_MISSED_PERCENT}%"
        )
    })
}

/// What one function is inferred to do.
#[derive(Default)]
struct Activity {
    /// Its direct calls and tail calls.
    calls: Vec<(FunctionIndex, u64)>,
    /// From block to block, and those of them that take no branch.
    moves: u64,
    falls: u64,
}

impl Activity {
    fn of(program: &Program, function: FunctionIndex, counts: &FunctionCounts) -> Self {
        let mut activity = Self::default();
        if let Ok(graph) = program.graph(function) {
            let flow = RepairedCounts::new(program, &graph, counts.clone(), Evidence::Samples);
            activity.add(program, &graph, &flow);
        }
        activity
    }

    fn add(&mut self, program: &Program, graph: &Graph, flow: &RepairedCounts) {
        let mut edges = flow.edges.iter().copied();
        for (block, &count) in graph.blocks.iter().zip(&flow.blocks) {
            let mut leaving = count;
            for (&to, count) in block.successors.iter().zip(&mut edges) {
                leaving = leaving.saturating_sub(count);
                self.moves = self.moves.saturating_add(count);
                if block.continuation == Continuation::FallsTo(to) {
                    self.falls = self.falls.saturating_add(count);
                }
            }
            let direct = graph
                .calls_of(block)
                .iter()
                .filter_map(|call| Some((call.target?, count)));
            let tail = block
                .branches
                .iter()
                .filter_map(|branch| match branch.target {
                    Target::Outside(target) => Some((target, leaving)),
                    _ => None,
                });
            let made = direct.chain(tail).filter(|&(_, count)| count > 0);
            self.calls.extend(
                made.filter_map(|(target, count)| {
                    Some((program.function_with_entry(target)?, count))
                }),
            );
        }
    }
}
