//! Counting few arcs of a flow network, and deriving the others.
//!
//! What flows into a vertex flows out again. So the arcs of any spanning tree follow from the rest,
//! and the tree should hold those that would cost most to count.

use crate::base::disjoint_sets::DisjointSets;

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

/// The arcs without counters, each with the end whose other arcs are all known by then.
fn derivations(vertices: usize, arcs: &[Arc], is_counted: impl Fn(usize) -> bool) -> Vec<Step> {
    // For each vertex, its unknown arcs: how many, and the exclusive or of their indices, which
    // names the last one left.
    let mut unknown = vec![(0u32, 0u32); vertices];
    for (index, arc) in arcs.iter().enumerate() {
        // Whether an arc is counted is as good as random.
        let is_unknown = u32::from(!is_counted(index));
        for end in [arc.from, arc.to] {
            unknown[end as usize].0 += is_unknown;
            unknown[end as usize].1 ^= index as u32 * is_unknown;
        }
    }
    let mut steps = Vec::with_capacity(vertices);
    for first in 0..vertices {
        let mut leaf = first;
        while leaf != OUTSIDE && unknown[leaf].0 == 1 {
            let arc = std::mem::take(&mut unknown[leaf]).1;
            let Arc { from, to } = arcs[arc as usize];
            let parent = (from ^ to) as usize ^ leaf;
            steps.push(Step {
                arc: arc as usize,
                leaf,
                parent,
            });
            unknown[parent] = (unknown[parent].0 - 1, unknown[parent].1 ^ arc);
            leaf = parent;
        }
    }
    steps
}

struct Step {
    arc: usize,
    leaf: usize,
    parent: usize,
}

/// The flow on every arc, given that on the counted ones. Where counts disagree, as when a run
/// stopped between two counters, an arc whose flow would be negative gets none.
pub(super) fn solve(vertices: usize, arcs: &[Arc], counts: &[Option<u64>]) -> Vec<u64> {
    let mut flows: Vec<u64> = counts.iter().map(|count| count.unwrap_or(0)).collect();
    let mut surplus = vec![0i128; vertices];
    for (arc, &flow) in arcs.iter().zip(&flows) {
        surplus[arc.from as usize] -= i128::from(flow);
        surplus[arc.to as usize] += i128::from(flow);
    }
    for Step { arc, leaf, parent } in derivations(vertices, arcs, |it| counts[it].is_some()) {
        let flow = match arcs[arc].from as usize == leaf {
            true => surplus[leaf],
            false => -surplus[leaf],
        };
        flows[arc] = flow.clamp(0, u64::MAX.into()) as u64;
        surplus[parent] += surplus[leaf];
    }
    flows
}

/// For each arc, whether [`solve`] subtracts a counter to find it. If threads lose increments, a sum
/// is still of the right size, but a difference can be anything.
pub(super) fn differences(vertices: usize, arcs: &[Arc], is_counted: &[bool]) -> Vec<bool> {
    // A tree arc carries the balance of the subtree below it. With vertices numbered so that each
    // subtree is an interval, the extremes of the far ends show whether an arc crosses its edge.
    let steps = derivations(vertices, arcs, |arc| is_counted[arc]);
    let (mut sizes, mut is_root) = (vec![1u32; vertices], vec![true; vertices]);
    for step in &steps {
        sizes[step.parent] += sizes[step.leaf];
        is_root[step.leaf] = false;
    }
    let (mut numbers, mut next_child, mut end) = (vec![0; vertices], vec![0; vertices], 0);
    for root in (0..vertices).filter(|&vertex| is_root[vertex]) {
        (numbers[root], next_child[root]) = (end, end + 1);
        end += sizes[root];
    }
    for &Step { leaf, parent, .. } in steps.iter().rev() {
        (numbers[leaf], next_child[leaf]) = (next_child[parent], next_child[parent] + 1);
        next_child[parent] += sizes[leaf];
    }

    let widened =
        |(low, high): (u32, u32), other: (u32, u32)| (low.min(other.0), high.max(other.1));
    let mut sources: Vec<(u32, u32)> = numbers.iter().map(|&own| (own, own)).collect();
    let mut targets = sources.clone();
    for (arc, _) in arcs.iter().zip(is_counted).filter(|(_, counted)| **counted) {
        let (from, to) = (arc.from as usize, arc.to as usize);
        sources[to] = widened(sources[to], (numbers[from], numbers[from]));
        targets[from] = widened(targets[from], (numbers[to], numbers[to]));
    }
    let mut is_difference = vec![false; arcs.len()];
    for Step { arc, leaf, parent } in steps {
        let (low, high) = match arcs[arc].from as usize == leaf {
            true => targets[leaf],
            false => sources[leaf],
        };
        is_difference[arc] = low < numbers[leaf] || high >= numbers[leaf] + sizes[leaf];
        sources[parent] = widened(sources[parent], sources[leaf]);
        targets[parent] = widened(targets[parent], targets[leaf]);
    }
    is_difference
}
