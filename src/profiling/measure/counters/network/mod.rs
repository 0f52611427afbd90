//! A function as a flow network, with a counter on each arc that cannot be derived.
//!
//! A node is a copy of a block, and has two vertices with an arc between them: its start and its
//! end. Where flow may appear or vanish, the vertex is [`OUTSIDE`] itself. That holds for the end of
//! every block with a call, which may return never (`exit`, an exception) or twice (`fork`).
//!
//! A small block that joins paths and then branches has a node for each predecessor, so that the
//! counts tell which predecessor led to which successor.
//!
//! Threads lose increments. So a block whose count would be a difference of counters can get one
//! more, its *witness*, and then a block that never ran counts as zero whatever is lost.

mod witnesses;

use std::collections::BTreeMap;

use super::dispatch::{self, Dispatch};
use super::estimate::{Estimate, Predecessors};
use super::spanning::{self, Arc, OUTSIDE};
use crate::base::ids::Addr;
use crate::profiling::measure::model::Flow;
use crate::profiling::measure::model::add_counts;
use crate::recover::{Block, BlockIndex, Continuation, FunctionIndex, Graph, Image, Target};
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
    /// For each block, the flags that are live at its start. Only choosing counters needs them.
    pub(crate) live: Vec<Flags>,
    /// Node by node: each one's body, and then its ways out.
    pub(crate) arc_roles: Vec<(ArcRole, Option<u32>)>,
    pub(crate) counters: u64,
    /// The number of the first counter that is a witness, if there is one.
    first_witness: u64,
    /// One for each arc.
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
pub(crate) enum ArcRole {
    Body(usize),
    /// By a branch, or by falling through.
    Direct(usize, usize),
    /// By an indirect jump that has its target stubs to itself.
    TargetStub(usize, usize),
    /// By an indirect jump that counts for itself.
    Shared(usize, usize),
    /// By running on, where that is believed not to happen.
    Guard(usize, usize),
}

/// What a function's counters show.
pub(in crate::profiling::measure) struct Solved {
    pub(in crate::profiling::measure) flow: Flow,
    pub(in crate::profiling::measure) paths: BTreeMap<[BlockIndex; 3], u64>,
    pub(in crate::profiling::measure) calls: BTreeMap<(Addr, FunctionIndex), u64>,
}

impl Network {
    /// With counters where they should cost least.
    pub(crate) fn new(image: &Image<'_>, graph: &Graph<'_>, has_witnesses: bool) -> Self {
        let predecessors = Predecessors::new(&graph.blocks);
        let mut network = Self::of_graph(image, graph, &predecessors);
        let flags = |block: &Block| FlagUse::of(image.bytes(block.span));
        let flags: Vec<FlagUse> = graph.blocks.iter().map(flags).collect();
        network.choose_counters(&graph.blocks, &flags, &predecessors);
        if has_witnesses {
            network.add_witnesses();
        }
        network
    }

    /// With counters where the [`choice`](Self::choice) of an earlier one has them.
    pub(super) fn with_choice(image: &Image<'_>, graph: &Graph<'_>, choice: &[u8]) -> Self {
        let mut network = Self::of_graph(image, graph, &Predecessors::new(&graph.blocks));
        network.follow_choice(choice);
        network
    }

    fn follow_choice(&mut self, choice: &[u8]) {
        let is_set = |bit: usize| {
            choice
                .get(bit / 8)
                .is_some_and(|it| it >> (bit % 8) & 1 != 0)
        };
        self.add_counters((0..).map(is_set));
        self.first_witness = self.counters;
        self.add_counters((self.arc_roles.len().next_multiple_of(8)..).map(is_set));
    }

    /// A bit for each arc: whether it has a counter. Then the same for witnesses, if any.
    pub(crate) fn choice(&self) -> impl Iterator<Item = u8> {
        let bits = move |witnesses: bool| {
            let add_bit = move |byte, (_, counter): &(_, Option<u32>)| {
                byte << 1 | u8::from(counter.is_some_and(|it| self.is_witness(it) == witnesses))
            };
            (self.arc_roles.chunks(8)).map(move |eight| eight.iter().rfold(0, add_bit))
        };
        let witnesses = (self.first_witness < self.counters).then(|| bits(true));
        bits(false).chain(witnesses.into_iter().flatten())
    }

    fn of_graph(image: &Image<'_>, graph: &Graph<'_>, predecessors: &Predecessors) -> Self {
        let has_system_calls = (graph.ranges.iter()).any(|&it| may_call_system(image.bytes(it)));
        let calls = |index: BlockIndex| {
            let block = &graph.blocks[index];
            block.has_calls || has_system_calls && may_call_system(image.bytes(block.span))
        };
        let dispatch = Dispatch::new(&graph.blocks, &graph.tables, |at| graph.block_at(at));
        Self::over(&graph.blocks, predecessors, calls, dispatch)
    }

    /// Only shared jumps have their counters yet.
    fn over(
        blocks: &[Block],
        predecessors: &Predecessors,
        calls: impl Fn(BlockIndex) -> bool,
        dispatch: Dispatch,
    ) -> Self {
        let is_open = open_starts(blocks, predecessors);
        let mut network = Self {
            nodes: Vec::with_capacity(blocks.len() * 2),
            counters: dispatch.counters,
            dispatch,
            first_witness: u64::MAX,
            live: Vec::new(),
            arc_roles: Vec::with_capacity(blocks.len() * 4),
            arcs: Vec::with_capacity(blocks.len() * 4),
        };
        let first_copies = network.add_nodes(blocks, predecessors, &is_open);
        let start = |node: usize| match is_open.get(node) {
            Some(true) => OUTSIDE,
            _ => 2 * node + 1,
        };
        for node in 0..network.nodes.len() {
            let block = network.nodes[node].block;
            let source = &blocks[block.index()];
            let end = match has_open_end(source) || calls(block) {
                true => OUTSIDE,
                false => 2 * node + 2,
            };
            network.add(ArcRole::Body(node), None, (start(node), end));
            for &next in &source.successors {
                let to = network.node_after(block, next, first_copies[next]);
                let ends = (end, start(to));
                if dispatch::goes_directly(source, next) {
                    network.add(ArcRole::Direct(node, to), None, ends);
                }
                if source.has_indirect_jump {
                    match network.dispatch.counter(block, next) {
                        None => network.add(ArcRole::TargetStub(node, to), None, ends),
                        counter => network.add(ArcRole::Shared(node, to), counter, ends),
                    }
                }
            }
            if let Some(next) = guarded(source).map(BlockIndex::index) {
                network.add(ArcRole::Guard(node, next), None, (end, start(next)));
            }
        }
        network
    }

    #[inline]
    fn add(&mut self, arc_role: ArcRole, counter: Option<u32>, (from, to): (usize, usize)) {
        let (from, to) = (from as u32, to as u32);
        self.arc_roles.push((arc_role, counter));
        self.arcs.push(Arc { from, to });
    }

    fn choose_counters(
        &mut self,
        blocks: &[Block],
        flags: &[FlagUse],
        predecessors: &Predecessors,
    ) {
        self.live = live_flags(blocks, flags, predecessors);
        let estimate = Estimate::new(blocks, predecessors);
        let runs = |node: usize| {
            let Node { block, after } = self.nodes[node];
            after.map_or(estimate.block(block), |from| estimate.edge(from, block))
        };
        let ends = |from: usize, to: usize| (self.nodes[from].block, self.nodes[to].block);
        let way = |from, to| {
            let (block, next) = ends(from, to);
            runs(from) * estimate.share(block, next) * self.flags_cost(next)
        };
        let cost = |&(arc_role, _): &(ArcRole, _)| match arc_role {
            // With two copies of a block in the tree, one stray frame could be counted in both.
            ArcRole::Body(node) if node >= blocks.len() => 0.0,
            ArcRole::Body(node) => runs(node) * self.flags_cost(self.nodes[node].block),
            ArcRole::Direct(from, to) => {
                let (block, next) = ends(from, to);
                way(from, to) * edge_cost(&blocks[block.index()], next)
            }
            ArcRole::TargetStub(from, to) => way(from, to) * COST_WITH_JUMP,
            ArcRole::Shared(..) | ArcRole::Guard(..) => 0.0,
        };
        let costs: Vec<f32> = self.arc_roles.iter().map(cost).collect();
        self.add_counters(spanning::choose_counted(
            self.vertices(),
            &self.arcs,
            &costs,
        ));
    }

    fn add_counters(&mut self, is_counted: impl IntoIterator<Item = bool>) {
        for ((_, counter), is_counted) in self.arc_roles.iter_mut().zip(is_counted) {
            let is_new = is_counted & counter.is_none();
            *counter = counter.or(is_new.then_some(self.counters as u32));
            self.counters += u64::from(is_new);
        }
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
        let words = (self.arcs.iter().zip(&self.arc_roles)).flat_map(|(arc, (_, counter))| {
            [arc.from, arc.to, counter.map_or(0, |number| !number)]
        });
        let mixed = words.fold(self.counters, |sum, word| {
            (sum.rotate_left(23) ^ u64::from(word)).wrapping_mul(ODD)
        });
        (mixed >> 32) as u32
    }

    /// Derives the count of every block, edge and recorded path from the function's counters.
    pub(super) fn solve(&self, blocks: &[Block], counters: &[u64]) -> Solved {
        let counted = |&(_, counter): &(ArcRole, Option<u32>)| {
            Some(counters[counter.filter(|&it| !self.is_witness(it))? as usize])
        };
        let counted: Vec<Option<u64>> = self.arc_roles.iter().map(counted).collect();
        let mut flows = spanning::solve(self.vertices(), &self.arcs, &counted);
        self.hear_witnesses(counters, &mut flows);
        let mut edges = 0;
        let first_edge = |block: &Block| {
            edges += block.successors.len();
            edges - block.successors.len()
        };
        let first_edges: Vec<usize> = blocks.iter().map(first_edge).collect();
        let mut flow = Flow {
            blocks: vec![0; blocks.len()],
            edges: vec![0; edges],
        };
        let mut paths = BTreeMap::new();
        for (&(arc_role, _), count) in self.arc_roles.iter().zip(flows).filter(|it| it.1 > 0) {
            let total = match arc_role {
                ArcRole::Body(node) => &mut flow.blocks[self.nodes[node].block],
                ArcRole::Direct(from, to)
                | ArcRole::TargetStub(from, to)
                | ArcRole::Shared(from, to) => {
                    let (Node { block, after }, next) = (self.nodes[from], self.nodes[to].block);
                    add_counts(&mut paths, after.map(|after| ([after, block, next], count)));
                    let successors = &blocks[block.index()].successors;
                    &mut flow.edges
                        [first_edges[block] + successors.partition_point(|&it| it < next)]
                }
                ArcRole::Guard(..) => continue,
            };
            *total = total.saturating_add(count);
        }
        Solved {
            flow,
            paths,
            calls: BTreeMap::new(),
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

fn live_flags(blocks: &[Block], flags: &[FlagUse], predecessors: &Predecessors) -> Vec<Flags> {
    let mut live = vec![Flags::NONE; blocks.len()];
    let mut pending: Vec<BlockIndex> = (0..blocks.len()).map(BlockIndex::new).collect();
    while let Some(index) = pending.pop() {
        let block = &blocks[index.index()];
        let after = match is_irregular(block) {
            true => Flags::ALL,
            false => (block.successors.iter().copied().chain(guarded(block)))
                .fold(Flags::NONE, |all, next| all.with(live[next])),
        };
        let before = flags[index.index()].live_before(after);
        if std::mem::replace(&mut live[index], before) != before {
            pending.extend(predecessors.of(index));
            pending.extend(index.index().checked_sub(1).map(BlockIndex::new));
        }
    }
    live
}

#[cfg(test)]
mod tests;
