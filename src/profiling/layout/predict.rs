//! Predicts where an order will put each block, and scores that.

use super::graph::{Exit, FlowGraph};
use super::metrics::Scorecard;
use crate::x86::encode::{
    NEAR_CONDITIONAL_SIZE, NEAR_JUMP_SIZE, SHORT_JUMP_SIZE, is_within_short_reach,
};

/// Branches grow in rounds. A few come close enough for a prediction.
const SIZING_ROUNDS: usize = 3;

/// The offset and size of each block of a cluster, by block index.
pub(super) struct Placement {
    pub(super) extents: Vec<Option<(u64, u64)>>,
    pub(super) size: u64,
}

impl Placement {
    pub(super) fn of(graph: &FlowGraph, cluster: &[usize]) -> Self {
        let mut sizes: Vec<u64> = cluster.iter().map(|&b| graph.nodes[b].body_size).collect();
        for _ in 0..SIZING_ROUNDS {
            let placement = Self::sized(graph, cluster, &sizes);
            for (position, &block) in cluster.iter().enumerate() {
                let next = cluster.get(position + 1).copied();
                sizes[position] =
                    graph.nodes[block].body_size + placement.branch_bytes(graph, block, next);
            }
        }
        Self::sized(graph, cluster, &sizes)
    }

    fn sized(graph: &FlowGraph, cluster: &[usize], sizes: &[u64]) -> Self {
        let mut extents = vec![None; graph.nodes.len()];
        let mut offset = 0;
        for (&block, &size) in cluster.iter().zip(sizes) {
            extents[block] = Some((offset, size));
            offset += size;
        }
        Self {
            extents,
            size: offset,
        }
    }

    fn branch_bytes(&self, graph: &FlowGraph, block: usize, next: Option<usize>) -> u64 {
        let node = &graph.nodes[block];
        if !node.can_fall_through() {
            return 0;
        }
        let end = self.extents[block].map_or(0, |(offset, size)| offset + size);
        let first = if node.exit == Exit::Conditional {
            NEAR_CONDITIONAL_SIZE
        } else {
            NEAR_JUMP_SIZE
        };
        let taken = graph.edges_from(block).filter(|edge| Some(edge.to) != next);
        taken
            .zip([first, NEAR_JUMP_SIZE])
            .map(|(edge, long)| match self.extents[edge.to] {
                Some((target, _)) if is_within_short_reach(end, target) => SHORT_JUMP_SIZE,
                _ => long,
            })
            .sum()
    }

    /// Adds the cluster, placed at address 0, to a scorecard.
    pub(super) fn score(&self, graph: &FlowGraph, cluster: &[usize], card: &mut Scorecard) {
        for (position, &block) in cluster.iter().enumerate() {
            let node = &graph.nodes[block];
            let (offset, size) = self.extents[block].unwrap_or_default();
            card.block(offset, size, node.count);
            for edge in graph.edges_from(block) {
                if node.can_fall_through() && cluster.get(position + 1) == Some(&edge.to) {
                    card.fall_through(edge.count, node.exit == Exit::Conditional);
                } else {
                    let target = self.extents[edge.to].map_or(u64::MAX / 2, |(at, _)| at);
                    card.jump(edge.count, offset + size, target);
                }
            }
        }
    }
}
