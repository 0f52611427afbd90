//! A function as a flow network, with a counter on each arc that cannot be derived.
//!
//! A node is a copy of a block, and has two vertices with an arc between them: its start and its
//! end. Where flow may appear or vanish, the vertex is [`OUTSIDE`] itself. That holds for the end of
//! every block with a call, which may return never (`exit`, an exception) or twice (`fork`).
//!
//! A small block that joins paths and then branches has a node for each predecessor, so that the
//! counts tell which predecessor led to which successor.

use std::collections::BTreeMap;

use super::dispatch::{self, Dispatch};
use super::estimate::{Estimate, Predecessors};
use super::spanning::{self, Arc, OUTSIDE};
use crate::measure::model::add_counts;
use crate::measure::{Count, FunctionCounts, saturating_sum};
use crate::recover::{Block, BlockIndex, Continuation, Graph, Image, Target};
use crate::x86::flags::{FlagUse, Flags};
use crate::x86::may_call_system;

/// The limits of a join that is copied for each predecessor.
const MAX_JOIN_BYTES: u64 = 64;
const MAX_JOIN_PREDECESSORS: usize = 8;

/// What a counter costs, next to one at the start of a block.
const COST_IN_LINE: f32 = 1.1;
const COST_WITH_JUMP: f32 = 2.0;
const COST_OF_KEEPING_FLAGS: f32 = 4.0;

pub(crate) struct Network {
    /// One for each block, in order, and then the further copies of joins.
    pub(crate) nodes: Vec<Node>,
    pub(crate) dispatch: Dispatch,
    /// For each block, the flags that are live at its start.
    pub(crate) live: Vec<Flags>,
    /// Node by node: each one's body, and then its ways out.
    pub(crate) passages: Vec<(Passage, Option<u32>)>,
    pub(crate) counters: u64,
    /// One for each passage.
    arcs: Vec<Arc>,
}

#[derive(Clone, Copy)]
pub(crate) struct Node {
    pub(crate) block: BlockIndex,
    /// For a copy of a join, the only block that leads to it.
    after: Option<BlockIndex>,
}

/// What an arc stands for. The numbers are those of nodes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Passage {
    Body(usize),
    /// By a branch, or by falling through.
    Direct(usize, usize),
    /// By an indirect jump that has its doors to itself.
    Door(usize, usize),
    /// By an indirect jump that counts for itself.
    Shared(usize, usize),
    /// By running on, where that is believed not to happen.
    Guard(usize, usize),
}

/// What a block's instructions show, and the graph does not.
#[derive(Clone, Copy, Default)]
struct Traits {
    calls: bool,
    flags: FlagUse,
}

impl Network {
    pub(crate) fn new(image: &Image<'_>, graph: &Graph<'_>) -> Self {
        let traits = |index: BlockIndex| {
            let code = image.bytes(graph.blocks[index].span);
            Traits {
                calls: graph.blocks[index].has_calls || may_call_system(code),
                flags: FlagUse::of(code),
            }
        };
        let traits: Vec<Traits> = graph.block_indices().map(traits).collect();
        let dispatch = Dispatch::new(&graph.blocks, &graph.tables, |at| graph.block_at(at));
        Self::over(&graph.blocks, &traits, dispatch)
    }

    fn over(blocks: &[Block], traits: &[Traits], dispatch: Dispatch) -> Self {
        let predecessors = Predecessors::new(blocks);
        let is_open = open_starts(blocks, &predecessors);
        let mut network = Self {
            nodes: Vec::with_capacity(blocks.len() * 2),
            counters: dispatch.counters,
            dispatch,
            live: live_flags(blocks, traits, &predecessors),
            passages: Vec::with_capacity(blocks.len() * 4),
            arcs: Vec::with_capacity(blocks.len() * 4),
        };
        let first_copies = network.add_nodes(blocks, &predecessors, &is_open);
        let estimate = Estimate::new(blocks, &predecessors);
        let mut costs = Vec::with_capacity(blocks.len() * 4);
        for node in 0..network.nodes.len() {
            let Node { block, after } = network.nodes[node];
            let runs = after.map_or(estimate.block(block), |from| estimate.edge(from, block));
            let start = |node: usize| match is_open.get(node) {
                Some(true) => OUTSIDE,
                _ => 2 * node + 1,
            };
            let source = &blocks[block.index()];
            let end = match traits[block.index()].calls || has_open_end(source) {
                true => OUTSIDE,
                false => 2 * node + 2,
            };
            let mut add = |network: &mut Self, passage, counter, (from, to), cost: f32| {
                let (from, to) = (from as u32, to as u32);
                network.passages.push((passage, counter));
                network.arcs.push(Arc { from, to });
                costs.push(cost);
            };
            // With two copies of a block in the tree, one stray frame could be counted in both.
            let cost = match node < blocks.len() {
                true => runs * network.flags_cost(block),
                false => 0.0,
            };
            add(
                &mut network,
                Passage::Body(node),
                None,
                (start(node), end),
                cost,
            );
            for &next in &source.successors {
                let cost = runs * estimate.share(block, next) * network.flags_cost(next);
                let to = network.node_after(block, next, first_copies[next]);
                let ends = (end, start(to));
                if dispatch::goes_directly(source, next) {
                    let cost = cost * edge_cost(source, next);
                    add(&mut network, Passage::Direct(node, to), None, ends, cost);
                }
                if !source.has_indirect_jump {
                    continue;
                }
                let (passage, counter, cost) = match network.dispatch.counter(block, next) {
                    Some(counter) => (Passage::Shared(node, to), Some(counter), 0.0),
                    None => (Passage::Door(node, to), None, cost * COST_WITH_JUMP),
                };
                add(&mut network, passage, counter, ends, cost);
            }
            if let Some(next) = guarded(source).map(BlockIndex::index) {
                add(
                    &mut network,
                    Passage::Guard(node, next),
                    None,
                    (end, start(next)),
                    0.0,
                );
            }
        }
        let is_counted = spanning::choose_counted(network.vertices(), &network.arcs, &costs);
        for ((_, counter), is_counted) in network.passages.iter_mut().zip(is_counted) {
            if is_counted && counter.is_none() {
                *counter = Some(network.counters as u32);
                network.counters += 1;
            }
        }
        network
    }

    /// Returns, for each block, where its further copies would start.
    fn add_nodes(
        &mut self,
        blocks: &[Block],
        predecessors: &Predecessors,
        is_open: &[bool],
    ) -> Vec<usize> {
        let indices = || (0..blocks.len()).map(BlockIndex::new);
        self.nodes
            .extend(indices().map(|block| Node { block, after: None }));
        let mut first_copies = Vec::with_capacity(blocks.len());
        for block in indices() {
            first_copies.push(self.nodes.len());
            let sources = predecessors.of(block);
            let previous = block.index().checked_sub(1).map(|index| &blocks[index]);
            if is_open[block.index()]
                || !is_small_join(blocks, block, sources)
                || previous.is_some_and(|it| matches!(it.continuation, Continuation::Guard(_)))
            {
                continue;
            }
            let falls_in = |from: &&BlockIndex| {
                blocks[from.index()].continuation == Continuation::FallsTo(block)
            };
            let own = *sources.iter().find(falls_in).unwrap_or(&sources[0]);
            self.nodes[block].after = Some(own);
            let others = sources.iter().filter(|&&from| from != own);
            self.nodes.extend(others.map(|&from| Node {
                block,
                after: Some(from),
            }));
        }
        first_copies
    }

    /// The node of block `to` that block `from` leads to.
    fn node_after(&self, from: BlockIndex, to: BlockIndex, first_copy: usize) -> usize {
        let mut copies = (self.nodes[first_copy..].iter()).take_while(|node| node.block == to);
        copies
            .position(|node| node.after == Some(from))
            .map_or(to.index(), |place| first_copy + place)
    }

    fn flags_cost(&self, block: BlockIndex) -> f32 {
        match self.live[block].are_changed_by_increment() {
            true => COST_OF_KEEPING_FLAGS,
            false => 1.0,
        }
    }

    fn vertices(&self) -> usize {
        2 * self.nodes.len() + 1
    }

    /// Differs between networks whose counters mean different things, but for one chance in 2^32.
    pub(crate) fn checksum(&self) -> u32 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let words = (self.arcs.iter().zip(&self.passages)).flat_map(|(arc, (_, counter))| {
            [arc.from, arc.to, counter.map_or(0, |number| !number)]
        });
        let mixed = words.fold(self.counters, |sum, word| {
            (sum.rotate_left(23) ^ u64::from(word)).wrapping_mul(ODD)
        });
        (mixed >> 32) as u32
    }

    /// Derives the count of every block, edge and recorded path from the function's counters.
    pub(super) fn solve(&self, counters: &[u64]) -> FunctionCounts {
        let counted = |(_, counter): &(Passage, Option<u32>)| Some(counters[(*counter)? as usize]);
        let counted: Vec<Option<u64>> = self.passages.iter().map(counted).collect();
        let flows = spanning::solve(self.vertices(), &self.arcs, &counted);
        let mut blocks = vec![Count::Missing; self.live.len()];
        let (mut edges, mut paths) = (Vec::with_capacity(self.passages.len()), BTreeMap::new());
        for (&(passage, _), flow) in self.passages.iter().zip(flows) {
            match passage {
                Passage::Body(node) => {
                    let total = &mut blocks[self.nodes[node].block];
                    *total = total.plus(Count::Counted(flow));
                }
                Passage::Direct(from, to) | Passage::Door(from, to) | Passage::Shared(from, to) => {
                    let (Node { block, after }, next) = (self.nodes[from], self.nodes[to].block);
                    edges.push(((block, next), flow));
                    let path = after.map(|after| ([after, block, next], flow));
                    add_counts(&mut paths, path.filter(|_| flow > 0));
                }
                Passage::Guard(..) => {}
            }
        }
        // Only the further copies of joins are out of order.
        edges.sort_by_key(|&(edge, _)| edge);
        let total = |same: &[(_, u64)]| {
            (
                same[0].0,
                Count::Counted(saturating_sum(same.iter().map(|it| it.1))),
            )
        };
        FunctionCounts {
            blocks,
            edges: edges.chunk_by(|a, b| a.0 == b.0).map(total).collect(),
            paths,
            ..FunctionCounts::default()
        }
    }
}

/// For each block, whether it can start other than by an edge.
fn open_starts(blocks: &[Block], predecessors: &Predecessors) -> Vec<bool> {
    let is_open = |(index, block): (BlockIndex, &Block)| {
        let mut sources = predecessors.of(index).iter();
        // Such a label can only be for a jump from another function, as by `__builtin_longjmp`.
        let is_for_others =
            block.is_label && !sources.any(|from| blocks[from.index()].has_indirect_jump);
        index == Graph::ENTRY || block.is_landing_pad || is_for_others
    };
    (0..)
        .map(BlockIndex::new)
        .zip(blocks)
        .map(is_open)
        .collect()
}

/// Whether, calls aside, what leaves a block by its edges may differ from what entered it.
fn has_open_end(block: &Block) -> bool {
    block.leaves
        || block.successors.is_empty()
        || block.has_indirect_jump
        || is_irregular(block)
        || matches!(block.continuation, Continuation::Guard(_))
}

/// Whether inline assembly jumps into the middle of this block, or from it into another's.
fn is_irregular(block: &Block) -> bool {
    !block.inner_targets.is_empty()
        || (block.branches.iter()).any(|branch| matches!(branch.target, Target::Inside(..)))
}

/// The block that this one would run on into, if that is not a successor anyway.
fn guarded(block: &Block) -> Option<BlockIndex> {
    match block.continuation {
        Continuation::Guard(Target::Block(next)) if !block.successors.contains(&next) => Some(next),
        _ => None,
    }
}

fn is_small_join(blocks: &[Block], index: BlockIndex, sources: &[BlockIndex]) -> bool {
    let block = &blocks[index.index()];
    (2..=MAX_JOIN_PREDECESSORS).contains(&sources.len())
        && block.span.size() <= MAX_JOIN_BYTES
        && block.successors.len() == 2
        && block.pads.is_empty()
        && !has_open_end(block)
        && !(sources.iter()).any(|from| blocks[from.index()].has_indirect_jump)
}

fn edge_cost(from: &Block, to: BlockIndex) -> f32 {
    match from.way_on() == Some(to) {
        true => COST_IN_LINE,
        false => COST_WITH_JUMP,
    }
}

fn live_flags(blocks: &[Block], traits: &[Traits], predecessors: &Predecessors) -> Vec<Flags> {
    let mut live = vec![Flags::NONE; blocks.len()];
    let mut pending: Vec<BlockIndex> = (0..blocks.len()).map(BlockIndex::new).collect();
    while let Some(index) = pending.pop() {
        let block = &blocks[index.index()];
        let after = match is_irregular(block) {
            true => Flags::ALL,
            false => (block.successors.iter().copied().chain(guarded(block)))
                .fold(Flags::NONE, |all, next| all.with(live[next])),
        };
        let before = traits[index.index()].flags.live_before(after);
        if std::mem::replace(&mut live[index], before) != before {
            pending.extend(predecessors.of(index));
            pending.extend(index.index().checked_sub(1).map(BlockIndex::new));
        }
    }
    live
}

#[cfg(test)]
mod tests;
