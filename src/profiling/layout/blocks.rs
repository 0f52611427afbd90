//! Orders the blocks of one function and says which of them are cold.

use super::chains;
use super::cover::Cover;
use super::graph::{ENTRY, FlowGraph};
use crate::x86::encode::{NEAR_CONDITIONAL_SIZE, SHORT_JUMP_SIZE};

/// A fall-through this many times rarer than either of its blocks is open to question.
const WEAK_LINK_RATIO: u64 = 64;
/// A run is warm only if it is also this many times rarer than the function's hottest block.
const WARM_RATIO: u64 = 64;
/// Reaching the cold part makes a branch this much longer.
const FAR_BRANCH_BYTES: u64 = NEAR_CONDITIONAL_SIZE - SHORT_JUMP_SIZE;

/// The blocks that ran, in layout order, the entry first. Those that ran fewer than `hot_count`
/// times go behind the rest, so that they do not thin out the hottest cache lines.
pub(super) fn order_executed(graph: &FlowGraph, hot_count: u64) -> Vec<usize> {
    let hottest = graph.nodes.iter().map(|node| node.count).max().unwrap_or(0);
    let hot_count = hot_count.min(hottest / WARM_RATIO);
    let is_hot = |&block: &usize| block == ENTRY || graph.nodes[block].count >= hot_count;
    let (hot, warm) = runs(graph)
        .into_iter()
        .partition(|run| run.iter().any(is_hot));
    let mut order = chains::join(graph, hot);
    order.extend(chains::join(graph, warm));
    order
}

/// The paths of the heaviest cover, cut at their weak links.
fn runs(graph: &FlowGraph) -> Vec<Vec<usize>> {
    let cover = Cover::heaviest(graph);
    let mut runs = Vec::new();
    for (head, node) in graph.nodes.iter().enumerate() {
        let ran = node.count > 0 || head == ENTRY || cover.leaving[head].is_some();
        if !ran || cover.entering[head].is_some() {
            continue;
        }
        let mut run = vec![head];
        for edge in cover.onwards(graph, head).map(|edge| graph.edges[edge]) {
            let hotter = graph.nodes[edge.from].count.max(graph.nodes[edge.to].count);
            if edge.count < hotter / WEAK_LINK_RATIO {
                runs.push(std::mem::take(&mut run));
            }
            run.push(edge.to);
        }
        runs.push(run);
    }
    runs
}

/// Completes `order` into the function's one cluster. Whatever it leaves out is the cold part.
pub(super) fn cluster(graph: &FlowGraph, mut order: Vec<usize>, may_split: bool) -> Vec<usize> {
    let mut listed = vec![false; graph.nodes.len()];
    order.iter().for_each(|&block| listed[block] = true);
    let unlisted = || (0..listed.len()).filter(|&block| !listed[block]);
    let cold_bytes: u64 = unlisted().map(|block| graph.nodes[block].size()).sum();
    let far_branches = graph.edges.iter().filter(|edge| {
        listed[edge.from] && !listed[edge.to] && graph.nodes[edge.from].can_fall_through()
    });
    if !may_split || cold_bytes <= FAR_BRANCH_BYTES * far_branches.count() as u64 {
        order.extend(unlisted());
        return order;
    }
    // Landing pads share a part. Left in two, they would all be moved to a third, cold one.
    let is_pad = |&block: &usize| graph.nodes[block].landing_pad;
    if order.iter().any(is_pad) {
        order.extend(unlisted().filter(is_pad));
    }
    order
}
