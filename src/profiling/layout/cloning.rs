//! Chooses the paths to clone.
//!
//! A join block can follow only one of its predecessors and precede only one of its successors. A
//! clone lets another predecessor fall into it, and can fall out towards the successor that this
//! predecessor really leads to. The gain of a path is the growth of the fall-through
//! [`Cover`], and it must beat a price per cloned byte.
//!
//! The graph is changed by LLVM's rules, so the clone numbers here are the ones that the profile's
//! reader will arrive at.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::cover::Cover;
use super::graph::{ENTRY, Edge, Exit, FlowGraph, Node, fall_through_gain, heap_key, weight};
use crate::format::profile::BlockId;
use crate::profiling::measure::scale;

const ROUNDS: usize = 3;
const MAX_PATH_BLOCKS: usize = 8;
const MAX_PATH_BYTES: u64 = 256;
/// Below this count, what an edge leads to is too much a matter of chance.
const MIN_COUNT: u64 = 32;
/// An indirect jump is predicted by its address too, so one copy per predecessor predicts better.
const INDIRECT_JUMP_GAIN: f64 = 0.25;
/// The jump that a predecessor no longer needs.
const SAVED_BYTES: u64 = 3;
const LONGEST_CYCLE: usize = 128;

/// How often control went from one block through a second to a third, by original block ids.
pub(super) type PathCounts = FxHashMap<[BlockId; 3], u64>;

/// Clones the paths that save more than `byte_price` taken branches per byte, and returns them.
pub(super) fn clone_paths(
    graph: &mut FlowGraph,
    path_counts: &PathCounts,
    byte_price: f64,
) -> Vec<Vec<BlockId>> {
    let mut paths = Vec::new();
    let mut last_copies = FxHashMap::default();
    // Every clone of an indirect jump has all its edges; this keeps their number linear.
    let max_edges = 8 * graph.edges.len() + 20_000;
    let least = weight(MIN_COUNT).max(byte_price);
    if graph.edges.iter().all(|edge| weight(edge.count) < least) {
        return paths;
    }
    for round in 1..=ROUNDS {
        let mut cloner = Cloner {
            cover: Cover::heaviest(graph),
            graph,
            path_counts,
            byte_price,
            last_copies: &mut last_copies,
        };
        let edges = 0..cloner.graph.edges.len();
        let mut offers: Vec<Path> = edges.filter_map(|edge| cloner.best_path(edge)).collect();
        if offers.is_empty() {
            break;
        }
        offers.sort_by_key(|path| Reverse(heap_key(path.profit)));
        // A path cannot pass through a clone, so one that starts on another's way goes after it.
        let mut on_the_way = vec![false; cloner.graph.nodes.len()];
        for step in offers
            .iter()
            .flat_map(|path| path.steps.iter().rev().skip(1))
        {
            on_the_way[step.node] = round < ROUNDS;
        }
        for offer in offers {
            let start = cloner.graph.edges[offer.steps[0].edge].from;
            if !on_the_way[start]
                && cloner.graph.edges.len() < max_edges
                && let Some(path) = cloner.best_path(offer.steps[0].edge)
            {
                paths.push(cloner.apply(&path));
            }
        }
    }
    paths
}

/// One block of a path.
#[derive(Clone)]
struct Step {
    /// The edge by which the path reaches `node`.
    edge: usize,
    node: usize,
    /// The flow that moves to the clone.
    count: u64,
    /// How that flow leaves, edge by edge. Not worked out for an indirect jump.
    onward: SmallVec<[u64; 2]>,
}

struct Path {
    steps: Vec<Step>,
    /// Whether the first clone follows the block that the path starts at.
    falls_in: bool,
    /// Which of the last clone's edges falls through.
    falls_out: Option<usize>,
    profit: f64,
}

struct Cloner<'a> {
    graph: &'a mut FlowGraph,
    cover: Cover,
    path_counts: &'a PathCounts,
    byte_price: f64,
    last_copies: &'a mut FxHashMap<BlockId, u32>,
}

impl Cloner<'_> {
    fn best_path(&self, edge: usize) -> Option<Path> {
        let Edge { from, count, .. } = self.graph.edges[edge];
        let start = &self.graph.nodes[from];
        if start.id.copy != 0 || !start.can_fall_through() || self.cover.holds(self.graph, edge) {
            return None;
        }
        let gain = self.gain(edge) - self.cover.leaving[from].map_or(0.0, |e| self.gain(e));
        let mut search = PathSearch {
            cloner: self,
            start: from,
            falls_in: gain > 0.0,
            steps: Vec::new(),
            best: None,
        };
        search.extend(edge, count, gain.max(0.0), 0);
        search.best
    }

    fn gain(&self, edge: usize) -> f64 {
        self.graph.fall_through_gain(&self.graph.edges[edge])
    }

    /// How `count` arrivals by `edge` divide among the edges out of its target: as recorded where
    /// that is known, else like the rest of the target's flow. No edge gives more than it has.
    fn divide(&self, edge: usize, count: u64) -> SmallVec<[u64; 2]> {
        let Edge { from, to, .. } = self.graph.edges[edge];
        let id = |node: usize| self.graph.nodes[node].id.block;
        let out = || self.graph.edges_from(to);
        let recorded = |next: &Edge| self.path_counts.get(&[id(from), id(to), id(next.to)]);
        let sum = |counts: &[u64]| counts.iter().fold(0u64, |sum, &n| sum.saturating_add(n));
        let available: SmallVec<[u64; 2]> = out().map(|next| next.count).collect();
        let count = scale(count, sum(&available), self.graph.nodes[to].count).min(count);
        let seen: SmallVec<[u64; 2]> = out().map(|e| recorded(e).map_or(0, |&n| n)).collect();
        let total = sum(&seen);
        let mut shares: SmallVec<[u64; 2]> = (seen.iter().zip(&available))
            .map(|(&seen, &available)| scale(count, seen, total).min(available))
            .collect();
        let mut unplaced = count.saturating_sub(sum(&shares));
        let mut spare = sum(&available).saturating_sub(sum(&shares));
        for (share, available) in shares.iter_mut().zip(available) {
            let room = available - *share;
            let extra = scale(unplaced, room, spare).min(room).min(unplaced);
            *share += extra;
            (unplaced, spare) = (unplaced - extra, spare.saturating_sub(room));
        }
        shares
    }

    /// The gain of a step's `branch`th edge on the original block, once the step's flow has gone.
    fn gain_left(&self, step: &Step, branch: usize) -> f64 {
        let counts = self.graph.edges_from(step.node).zip(&step.onward);
        let left: SmallVec<[u64; 2]> = counts.map(|(edge, moved)| edge.count - moved).collect();
        fall_through_gain(left[branch], left.iter().copied().min().unwrap_or(0))
    }

    fn apply(&mut self, path: &Path) -> Vec<BlockId> {
        let mut entering = path.steps[0].edge;
        let start = self.graph.edges[entering].from;
        let mut ids = vec![self.graph.nodes[start].id.block];
        for (position, step) in path.steps.iter().enumerate() {
            let onward = match self.graph.nodes[step.node].exit {
                Exit::Indirect => self.divide(step.edge, step.count),
                _ => step.onward.clone(),
            };
            let clone = self.add_clone(step, &onward);
            ids.push(self.graph.nodes[clone].id.block);
            self.graph.edges[entering].to = clone;
            if position > 0 || path.falls_in {
                self.fall_through(entering);
            }
            let branch = match path.steps.get(position + 1) {
                Some(next) => self.graph.nodes[step.node]
                    .out
                    .iter()
                    .position(|&e| e == next.edge),
                None => path.falls_out,
            };
            match branch {
                Some(branch) => entering = self.graph.nodes[clone].out[branch],
                None => return ids,
            }
        }
        self.fall_through(entering);
        ids
    }

    fn add_clone(&mut self, step: &Step, onward: &[u64]) -> usize {
        let original = &mut self.graph.nodes[step.node];
        original.count = original.count.saturating_sub(step.count);
        let mut node = Node {
            count: step.count,
            ..original.clone()
        };
        let last_copy = self.last_copies.entry(node.id.block).or_default();
        *last_copy += 1;
        node.id.copy = *last_copy;
        let out = std::mem::take(&mut node.out);
        let clone = self.graph.nodes.len();
        self.graph.nodes.push(node);
        self.cover.add_block();
        for (edge, &moved) in out.into_iter().zip(onward) {
            self.graph.edges[edge].count -= moved;
            self.graph.add_edge(clone, self.graph.edges[edge].to, moved);
        }
        clone
    }

    fn fall_through(&mut self, edge: usize) {
        let Edge { from, to, .. } = self.graph.edges[edge];
        for rival in [self.cover.leaving[from], self.cover.entering[to]]
            .into_iter()
            .flatten()
        {
            self.cover.set(self.graph, rival, false);
        }
        self.cover.set(self.graph, edge, true);
    }
}

/// A depth-first walk over the paths that start with one edge.
struct PathSearch<'a> {
    cloner: &'a Cloner<'a>,
    start: usize,
    falls_in: bool,
    steps: Vec<Step>,
    best: Option<Path>,
}

impl PathSearch<'_> {
    /// Adds the target of `edge` to a path that so far gains `gain` for `bytes`.
    fn extend(&mut self, edge: usize, count: u64, mut gain: f64, bytes: u64) {
        let Cloner {
            graph,
            cover,
            byte_price,
            ..
        } = self.cloner;
        let node = graph.edges[edge].to;
        let block = &graph.nodes[node];
        let bytes = bytes + block.size();
        let price = byte_price * weight(bytes.saturating_sub(SAVED_BYTES).max(1));
        let first_count = self.steps.first().map_or(count, |step| step.count);
        let repeats = node == self.start || self.steps.iter().any(|step| step.node == node);
        if !block.clonable || block.id.copy != 0 || node == ENTRY || repeats {
            return;
        }
        let too_long = self.steps.len() == MAX_PATH_BLOCKS || bytes > MAX_PATH_BYTES;
        if too_long || count < MIN_COUNT.max(first_count / 8) || price > 3.0 * weight(first_count) {
            return;
        }
        let mut step = Step {
            edge,
            node,
            count,
            onward: SmallVec::new(),
        };
        if block.can_fall_through() {
            step.onward = self.cloner.divide(edge, count);
        } else if block.exit == Exit::Indirect {
            gain += INDIRECT_JUMP_GAIN * weight(count);
        }
        if let Some(kept) = block
            .out
            .iter()
            .position(|&e| cover.leaving[node] == Some(e))
        {
            gain -= self.cloner.gain(block.out[kept]) - self.cloner.gain_left(&step, kept);
        }
        let onward = step.onward.clone();
        self.steps.push(step);
        self.consider(gain - price, None);
        let rarest = onward.iter().copied().min().unwrap_or(0);
        for (branch, &count) in onward.iter().enumerate() {
            let falling = fall_through_gain(count, rarest);
            if let Some(loss) = self.loss_from_falling_into(block.out[branch]) {
                self.consider(gain + falling - loss - price, Some(branch));
            }
            self.extend(block.out[branch], count, gain + falling, bytes);
        }
        self.steps.pop();
    }

    /// What the cover gives up if the last clone goes straight before the target of `edge`.
    fn loss_from_falling_into(&self, edge: usize) -> Option<f64> {
        let Cloner { graph, cover, .. } = self.cloner;
        let gain_now = |edge: usize| {
            let source = graph.edges[edge].from;
            let step = self.steps.iter().find(|step| step.node == source);
            match step.zip(graph.nodes[source].out.iter().position(|&e| e == edge)) {
                Some((step, branch)) => self.cloner.gain_left(step, branch),
                None => self.cloner.gain(edge),
            }
        };
        let target = graph.edges[edge].to;
        if target == ENTRY || target == self.start {
            return None;
        }
        let displaced = cover.entering[target].map_or(0.0, gain_now);
        let mut lightest = f64::INFINITY;
        for link in cover.onwards(graph, target).take(LONGEST_CYCLE) {
            lightest = lightest.min(gain_now(link));
            if graph.edges[link].to == self.start && self.falls_in {
                return Some(displaced + lightest);
            }
        }
        Some(displaced)
    }

    fn consider(&mut self, profit: f64, falls_out: Option<usize>) {
        // The margin keeps rounding from passing for a gain.
        let least = 0.02 * weight(self.steps[0].count);
        if profit > self.best.as_ref().map_or(least, |best| best.profit) {
            self.best = Some(Path {
                steps: self.steps.clone(),
                falls_in: self.falls_in,
                falls_out,
                profit,
            });
        }
    }
}
