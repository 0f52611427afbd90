//! Counting few arcs of a flow network, and deriving the others.
//!
//! What flows into a vertex flows out again. So the arcs of any spanning tree follow from the rest,
//! and the tree should hold those that would cost most to count.

use crate::disjoint_sets::DisjointSets;

/// Stands for everything outside the function. Flow may come from it and go to it in any amount.
pub(super) const OUTSIDE: usize = 0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Arc {
    pub(super) from: u32,
    pub(super) to: u32,
}

/// For each arc, whether it needs a counter. One whose cost is zero gets one in any case.
pub(super) fn choose_counted(vertices: usize, arcs: &[Arc], costs: &[f32]) -> Vec<bool> {
    // The bits of positive floats sort as their values do.
    let mut dearest_first: Vec<u64> = (costs.iter().zip(0..))
        .filter(|(cost, _)| **cost > 0.0)
        .map(|(cost, index)| u64::from(!cost.to_bits()) << 32 | index)
        .collect();
    dearest_first.sort_unstable();
    let mut tree = DisjointSets::new(vertices);
    let mut is_counted = vec![true; arcs.len()];
    for index in dearest_first.into_iter().map(|key| key as u32 as usize) {
        is_counted[index] = !tree.merge(arcs[index].from as usize, arcs[index].to as usize);
    }
    is_counted
}

/// The flow on every arc, given that on the counted ones. Where counts disagree, as when a run
/// stopped between two counters, an arc whose flow would be negative gets none.
pub(super) fn solve(vertices: usize, arcs: &[Arc], counts: &[Option<u64>]) -> Vec<u64> {
    #[derive(Clone, Default)]
    struct Vertex {
        surplus: i128,
        unknown_arcs: u32,
        /// The exclusive or of their indices, which names the last one left.
        unknown: u32,
    }
    let mut state = vec![Vertex::default(); vertices];
    let mut flows = vec![0; arcs.len()];
    for (index, (arc, count)) in arcs.iter().zip(counts).enumerate() {
        flows[index] = count.unwrap_or(0);
        for (end, sign) in [(arc.from, -1), (arc.to, 1)] {
            let vertex = &mut state[end as usize];
            vertex.surplus += sign * i128::from(flows[index]);
            // Whether an arc is counted is as good as random.
            vertex.unknown_arcs += u32::from(count.is_none());
            vertex.unknown ^= index as u32 * u32::from(count.is_none());
        }
    }
    for first in 0..vertices {
        let mut leaf = first;
        while leaf != OUTSIDE && state[leaf].unknown_arcs == 1 {
            let Vertex {
                surplus, unknown, ..
            } = std::mem::take(&mut state[leaf]);
            let Arc { from, to } = arcs[unknown as usize];
            let (flow, parent) = match from as usize == leaf {
                true => (surplus, to),
                false => (-surplus, from),
            };
            flows[unknown as usize] = flow.clamp(0, u64::MAX.into()) as u64;
            leaf = parent as usize;
            state[leaf].surplus += surplus;
            state[leaf].unknown_arcs -= 1;
            state[leaf].unknown ^= unknown;
        }
    }
    flows
}
