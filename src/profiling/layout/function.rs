//! One measured function: from its recovered graph to its entry in the profile.

use std::collections::BTreeMap;

use super::cloning::{self, PathCounts};
use super::graph::{ENTRY, Exit, FlowGraph, Node, weight};
use super::metrics::Scorecard;
use super::trust::Trust;
use super::{blocks, predict::Placement};
use crate::base::ids::Addr;
use crate::format::profile::{BlockId, Counts, FunctionProfile};
use crate::profiling::measure::{RepairedCounts, saturating_sum};
use crate::recover::{Block, BlockIndex, Continuation, FunctionIndex, Graph, Program, Target};

#[derive(Clone, Copy)]
pub(super) struct CallSite {
    block: BlockIndex,
    pub(super) block_id: BlockId,
    /// Once the function is arranged, where that block lies in its hot part.
    pub(super) offset: u64,
    pub(super) callee: FunctionIndex,
    /// Once it is inlined, only of the calls that are still made.
    pub(super) count: u64,
    pub(super) kind: CallKind,
    pub(super) is_inlined: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallKind {
    Direct,
    Tail,
    Indirect,
}

/// All that layout needs of a function, so that its recovered graph can be dropped.
pub(super) struct Measured {
    pub(super) function: FunctionIndex,
    pub(super) graph: FlowGraph,
    pub(super) calls: Vec<CallSite>,
    trust: Trust,
    /// As it lies in the input.
    taken_branches: u64,
    path_counts: PathCounts,
}

/// What choices between functions need to know of one whose own layout is decided.
pub(super) struct Arranged {
    pub(super) function: FunctionIndex,
    pub(super) calls: Vec<CallSite>,
    pub(super) trust: Trust,
    /// Whether it has branches, but too little data to reorder them.
    pub(super) is_thin: bool,
    /// That of its hot part.
    pub(super) size: u64,

    /// The sum of each block's size times its count.
    pub(super) bytes_fetched: f64,
    pub(super) branches_saved: u64,
    /// For its hot part at address 0.
    pub(super) card: Scorecard,
}

impl Measured {
    /// Also scores the function as it lies in the input.
    pub(super) fn new(
        program: &Program,
        recovered: &Graph,
        counts: RepairedCounts,
    ) -> (Self, Scorecard) {
        let nodes = recovered.blocks.iter().zip(&counts.blocks);
        let mut graph = FlowGraph {
            nodes: nodes.map(|(block, &count)| node(block, count)).collect(),
            edges: Vec::with_capacity(counts.edges.len()),
        };
        // A jump here may really be to the empty block before, which clang's paths would name.
        for (pair, node) in recovered.blocks.windows(2).zip(&mut graph.nodes[1..]) {
            node.clonable &= !pair[0].span.is_empty();
        }
        let mut card = Scorecard::default();
        let mut edge_counts = counts.edges.iter();
        for (from, block) in recovered.blocks.iter().enumerate() {
            card.block(block.span.start.0, block.span.size(), counts.blocks[from]);
            for (&to, &count) in block.successors.iter().zip(&mut edge_counts) {
                graph.add_edge(from, to.index(), count);
                if block.continuation == Continuation::FallsTo(to) {
                    card.fall_through(count, graph.nodes[from].exit != Exit::Goto);
                } else {
                    card.jump(count, block.span.end.0, recovered.blocks[to].span.start.0);
                }
            }
        }
        let by_id = |(path, &count): (&[BlockIndex; 3], &u64)| {
            (path.map(|b| recovered.blocks[b].id), count)
        };
        let measured = Self {
            function: recovered.function,
            calls: call_sites(program, recovered, &graph, &counts.calls),
            taken_branches: card.taken(),
            trust: Trust::earned_by(&counts.support),
            path_counts: counts.paths.iter().map(by_id).collect(),
            graph,
        };
        (measured, card)
    }

    /// Puts its layout and counts into `entry`. See [`cloning::clone_paths`] for `byte_price`, and
    /// [`blocks::order_executed`] for `hot_count`.
    pub(super) fn arrange(
        mut self,
        byte_price: f64,
        hot_count: u64,
        entry: &mut FunctionProfile,
    ) -> Arranged {
        let paths = match self.trust {
            Trust::Complete => cloning::clone_paths(&mut self.graph, &self.path_counts, byte_price),
            Trust::Order | Trust::Presence => Vec::new(),
        };
        let order = match self.trust {
            Trust::Complete | Trust::Order => blocks::order_executed(&self.graph, hot_count),
            Trust::Presence => vec![ENTRY],
        };
        let cluster = blocks::cluster(&self.graph, order, self.trust == Trust::Complete);
        let (placement, mut card) = (Placement::of(&self.graph, &cluster), Scorecard::default());
        placement.score(&self.graph, &cluster, &mut card);
        for call in &mut self.calls {
            let extent = placement.extents[call.block];
            call.offset = extent.map_or(placement.size / 2, |(offset, _)| offset);
        }
        describe(&self.graph, paths, &cluster, entry);
        let nodes = &self.graph.nodes;
        let ran = || nodes.iter().filter(|node| node.count > 0);
        Arranged {
            function: self.function,
            calls: self.calls,
            trust: self.trust,
            is_thin: self.trust == Trust::Presence && nodes.iter().any(|node| node.out.len() > 1),
            size: placement.size,

            bytes_fetched: ran().map(|it| weight(it.count) * weight(it.size())).sum(),
            branches_saved: self.taken_branches.saturating_sub(card.taken()),
            card,
        }
    }
}

/// `cluster` has blocks in layout order. The rest are cold.
fn describe(
    graph: &FlowGraph,
    paths: Vec<Vec<BlockId>>,
    cluster: &[usize],
    entry: &mut FunctionProfile,
) {
    let id = |node: usize| graph.nodes[node].id;
    // An original that lost all its flow to clones gets its 0; other unlisted blocks are cold.
    let was_cloned = paths.iter().flat_map(|path| &path[1..]);
    let ran = graph.nodes.iter().filter(|node| node.count > 0);
    let counts = ran.map(|node| (node.id, node.count));
    entry.block_counts = Counts::summed(counts.chain(was_cloned.map(|&id| (id.into(), 0))));
    let taken = graph.edges.iter().filter(|edge| edge.count > 0);
    entry.edge_counts = taken
        .map(|edge| ((id(edge.from), id(edge.to)), edge.count))
        .collect();
    entry.clusters = vec![cluster.iter().map(|&node| id(node)).collect()];
    entry.paths = paths;
}

fn node(block: &Block, count: u64) -> Node {
    let local_branches = block
        .branches
        .iter()
        .filter(|branch| matches!(branch.target, Target::Block(_)));
    let is_conditional = block
        .branches
        .iter()
        .any(|branch| branch.condition.is_some());
    Node {
        id: block.id.into(),
        body_size: block.span.size() - local_branches.map(|branch| branch.span.size()).sum::<u64>(),
        count,
        exit: match block.successors.len() {
            0 => Exit::Leave,
            _ if block.has_indirect_jump => Exit::Indirect,
            1 if !is_conditional => Exit::Goto,
            _ => Exit::Conditional,
        },
        // Branches inside a block come from inline assembly, which a compiler cannot always copy.
        clonable: block.is_clonable() && block.pads.is_empty() && block.inner_targets.is_empty(),
        landing_pad: block.is_landing_pad,
        out: Default::default(),
    }
}

/// Direct calls and tail calls by their blocks' counts, and indirect ones as they were measured.
fn call_sites(
    program: &Program,
    recovered: &Graph,
    graph: &FlowGraph,
    measured: &BTreeMap<(Addr, FunctionIndex), u64>,
) -> Vec<CallSite> {
    let mut direct = Vec::new();
    for index in recovered.block_indices() {
        let (block, count) = (index.index(), graph.nodes[index.index()].count);
        if count == 0 {
            continue;
        }
        for call in recovered.calls_in(index) {
            direct.extend(
                call.target
                    .map(|target| (call.span.start, index, target, count, CallKind::Direct)),
            );
        }
        for branch in &recovered.blocks[index].branches {
            if let Target::Outside(target) = branch.target {
                let stays = saturating_sum(graph.edges_from(block).map(|edge| edge.count));
                direct.push((
                    branch.span.start,
                    index,
                    target,
                    count.saturating_sub(stays),
                    CallKind::Tail,
                ));
            }
        }
    }
    direct.sort_by_key(|&(site, ..)| site);
    let indirect = (measured.iter())
        .filter(|((site, _), _)| direct.binary_search_by_key(site, |it| it.0).is_err());
    let call = |block: BlockIndex, callee, count, kind| CallSite {
        block,
        block_id: recovered.blocks[block].id,
        offset: 0,
        callee,
        count,
        kind,
        is_inlined: false,
    };
    let indirect = indirect.filter_map(|(&(site, callee), &count)| {
        Some(call(
            recovered.block_at(site)?,
            callee,
            count,
            CallKind::Indirect,
        ))
    });
    let direct_sites = direct
        .iter()
        .filter_map(|&(_, block, target, count, kind)| {
            Some(call(
                block,
                program.function_with_entry(target)?,
                count,
                kind,
            ))
        });
    direct_sites
        .chain(indirect)
        .filter(|call| call.count > 0)
        .collect()
}
