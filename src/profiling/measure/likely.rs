//! Spreads flow into the blocks that samples missed.
//!
//! The likeliest flow gives most of them nothing, though many have run. Each way into unsampled
//! code gets a share by static odds, which shrinks with every instruction that drew no sample.

use super::infer::{COUNT_PER_SAMPLE, Flow};
use super::weight;
use crate::recover::{BlockIndex, Continuation, Graph};

/// How many samples a stretch of code with none is taken to have missed, at most.
const MISSED_SAMPLES: f64 = 0.3;
/// A way that samples did not show is this much less likely than its odds say.
const UNSEEN_SHARE: f64 = 0.3;
const FALL_THROUGH_ODDS: f64 = 1.5;

/// `instructions` has each block's length. `entries` is for a function that has no samples.
pub(super) fn spread(graph: &Graph, instructions: &[u64], entries: u64, flow: &mut Flow) {
    let order = postorder(graph);
    let mut ranks = vec![0; graph.blocks.len()];
    // The compiler split it off as cold, or it leads only to calls that never return.
    let mut is_doomed = vec![false; graph.blocks.len()];
    for (rank, &index) in order.iter().enumerate() {
        let block = &graph.blocks[index];
        ranks[index] = rank;
        is_doomed[index] =
            block.range != 0 || !block.leaves && block.successors.iter().all(|&to| is_doomed[to]);
    }
    let mut first_edges = Vec::with_capacity(graph.blocks.len());
    graph.blocks.iter().fold(0, |first, block| {
        first_edges.push(first);
        first + block.successors.len()
    });
    let is_unseen = Vec::from_iter(flow.blocks.iter().map(|&count| count == 0));
    let shrink = |count: f64, block: BlockIndex| {
        count
            / (1.0
                + count * weight(instructions[block.index()])
                    / weight(COUNT_PER_SAMPLE)
                    / MISSED_SAMPLES)
    };
    let mut arriving = vec![0.0; graph.blocks.len()];
    arriving[Graph::ENTRY] = shrink(weight(entries), Graph::ENTRY);
    for &index in order.iter().rev() {
        let block = &graph.blocks[index];
        let count = match is_unseen[index] {
            true => arriving[index],
            false => weight(flow.blocks[index]) * UNSEEN_SHARE,
        };
        if is_unseen[index] {
            if count < 1.0 {
                continue;
            }
            flow.blocks[index] = count as u64;
        }
        let odds = |to: BlockIndex| match () {
            _ if is_doomed[to] && !is_doomed[index] => 0.0,
            // An unsampled loop goes round once.
            _ if is_unseen[to] && ranks[to] >= ranks[index] => 0.0,
            _ if block.continuation == Continuation::FallsTo(to) => FALL_THROUGH_ODDS,
            _ => 1.0,
        };
        let all =
            block.successors.iter().map(|&to| odds(to)).sum::<f64>() + f64::from(block.leaves);
        for (&to, edge) in block.successors.iter().zip(first_edges[index]..) {
            if (is_unseen[index] || is_unseen[to]) && odds(to) > 0.0 {
                let mut share = count * odds(to) / all;
                if is_unseen[to] {
                    share = shrink(share, to);
                    arriving[to] += share;
                }
                flow.edges[edge] = share as u64;
            }
        }
    }
}

/// The blocks that the entry leads to, each after all that it leads to, except around loops.
fn postorder(graph: &Graph) -> Vec<BlockIndex> {
    let (mut order, mut is_reached) = (Vec::new(), vec![false; graph.blocks.len()]);
    let mut stack = vec![(Graph::ENTRY, graph.blocks[Graph::ENTRY].successors.iter())];
    is_reached[Graph::ENTRY] = true;
    while let Some((block, successors)) = stack.last_mut() {
        match successors.find(|&&to| !std::mem::replace(&mut is_reached[to], true)) {
            Some(&to) => stack.push((to, graph.blocks[to].successors.iter())),
            None => {
                order.push(*block);
                stack.pop();
            }
        }
    }
    order
}
