//! One function as the layout algorithms see it: sizes, counts and nothing of x86.

use smallvec::SmallVec;

use crate::format::profile::CopyId;

/// The entry block's index in [`FlowGraph::nodes`].
pub(super) const ENTRY: usize = 0;

/// How control leaves a block, which decides what its edges cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    /// By a return, a tail call or a trap.
    Leave,
    /// To one successor, by a jump unless that successor comes next.
    Goto,
    Conditional,
    /// By an indirect jump, which is taken wherever its target lies.
    Indirect,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) id: CopyId,
    /// Bytes without the direct branches at its end, which depend on the layout.
    pub(super) body_size: u64,
    pub(super) count: u64,
    pub(super) exit: Exit,
    pub(super) clonable: bool,
    pub(super) landing_pad: bool,
    /// Indices into [`FlowGraph::edges`].
    pub(super) out: SmallVec<[usize; 2]>,
}

impl Node {
    /// The likely size, for use while the layout is still open.
    pub(super) fn size(&self) -> u64 {
        self.body_size
            + match self.exit {
                Exit::Conditional => 4,
                Exit::Goto => 1,
                Exit::Leave | Exit::Indirect => 0,
            }
    }

    pub(super) fn can_fall_through(&self) -> bool {
        matches!(self.exit, Exit::Goto | Exit::Conditional)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) count: u64,
}

/// Blocks in the input's order, then clones. Edges to landing pads are not branches and are absent.
#[derive(Clone, Debug, Default)]
pub(super) struct FlowGraph {
    pub(super) nodes: Vec<Node>,
    pub(super) edges: Vec<Edge>,
}

/// What executing one more jump instruction costs, beside the cost 1 of any taken branch.
const EXTRA_JUMP: f64 = 0.25;

impl FlowGraph {
    pub(super) fn add_edge(&mut self, from: usize, to: usize, count: u64) -> usize {
        let index = self.edges.len();
        self.edges.push(Edge { from, to, count });
        self.nodes[from].out.push(index);
        index
    }

    pub(super) fn edges_from(&self, node: usize) -> impl Iterator<Item = &Edge> {
        self.nodes[node].out.iter().map(|&edge| &self.edges[edge])
    }

    /// What is saved by placing the edge's target straight after its source.
    pub(super) fn fall_through_gain(&self, edge: &Edge) -> f64 {
        let source = &self.nodes[edge.from];
        if !source.can_fall_through() || edge.to == ENTRY || edge.to == edge.from {
            return 0.0;
        }
        let rarest = self.edges_from(edge.from).map(|edge| edge.count).min();
        fall_through_gain(edge.count, rarest.unwrap_or(0))
    }
}

/// A block that falls through to no successor needs one more jump, on its rarest edge.
pub(super) fn fall_through_gain(count: u64, rarest_sibling: u64) -> f64 {
    weight(count) + EXTRA_JUMP * weight(rarest_sibling)
}

pub(super) use crate::profiling::measure::weight;

/// A score as a heap key. The bits of non-negative floats sort as the floats do.
pub(super) fn heap_key(score: f64) -> u64 {
    score.max(0.0).to_bits()
}
