//! One function as it lies in one binary.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::name_by_address;
use crate::format::profile::{BlockId, CopyId};
use crate::profiling::layout::{LayoutMetrics, Scorecard};
use crate::profiling::stale::Shape;
use crate::recover::{Block, Continuation, FunctionIndex, Graph, Program, RangeIndex, Target};
use crate::x86::Condition;

#[derive(Serialize)]
pub(crate) struct Placed {
    pub(crate) address: Addr,
    pub(crate) size: u64,
    pub(crate) parts: Vec<Part>,
    pub(crate) clones: usize,
    /// `None` if the profile has no counts for it.
    pub(crate) metrics: Option<LayoutMetrics>,
    /// Part by part, in address order. Empty if they are not wanted or cannot be recovered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) blocks: Vec<PlacedBlock>,
}

#[derive(Serialize)]
pub(crate) struct Part {
    pub(crate) name: String,
    pub(crate) address: Addr,
    pub(crate) size: u64,
}

#[derive(Serialize)]
pub(crate) struct PlacedBlock {
    #[serde(serialize_with = "as_text")]
    pub(crate) id: CopyId,
    pub(crate) part: usize,
    pub(crate) address: Addr,
    pub(crate) size: u64,
    pub(crate) count: Option<u64>,
    /// To blocks that have bytes.
    pub(crate) edges: Vec<Edge>,
    /// The place of the same block on the other side.
    pub(crate) counterpart: Option<usize>,
    /// On side B, what became of its branches.
    pub(crate) changes: Vec<BranchChange>,
    pub(crate) instructions: Vec<String>,
    #[serde(skip)]
    pub(super) ending: Ending,
}

#[derive(Clone, Copy, Serialize)]
pub(crate) struct Edge {
    pub(crate) to: usize,
    pub(crate) taken: bool,
    pub(crate) count: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BranchChange {
    Inverted,
    JumpAdded,
    JumpDropped,
    /// One side has the callee's code where the other has the call.
    Inlining,
}

/// The branches that a layout decides.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    condition: Option<Condition>,
    jumps: bool,
}

fn as_text<S: serde::Serializer>(id: &CopyId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(id)
}

impl BranchChange {
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Inverted => "inverted",
            Self::JumpAdded => "jump added",
            Self::JumpDropped => "jump dropped",
            Self::Inlining => "call inlined on one side",
        }
    }
}

impl Ending {
    fn of(block: &Block) -> Self {
        let mut branches = block.branches.iter().rev();
        Self {
            jumps: (block.branches.last())
                .is_some_and(|it| it.condition.is_none() && matches!(it.target, Target::Block(_))),
            condition: branches.find_map(|branch| branch.condition),
        }
    }

    pub(super) fn changes_since(self, before: Self) -> Vec<BranchChange> {
        let inverse = before.condition.and_then(Condition::inverted);
        let changes = [
            (inverse.is_some() && self.condition == inverse).then_some(BranchChange::Inverted),
            (self.jumps && !before.jumps).then_some(BranchChange::JumpAdded),
            (!self.jumps && before.jumps).then_some(BranchChange::JumpDropped),
        ];
        changes.into_iter().flatten().collect()
    }
}

impl Placed {
    pub(super) fn without_blocks(program: &Program<'_>, function: FunctionIndex) -> Self {
        let function = &program.functions[function];
        let part = |&range: &RangeIndex| {
            let range = &program.ranges[range];
            let by_address = || name_by_address(range.span.start);
            Part {
                name: (range.names.first()).map_or_else(by_address, ToString::to_string),
                address: range.span.start,
                size: range.span.size(),
            }
        };
        let parts: Vec<Part> = function.ranges.iter().map(part).collect();
        let record = function.record.map(|at| program.records[at].decode());
        let blocks = record.iter().flat_map(|record| record.blocks());
        let mut ids: Vec<u32> = blocks.map(|block| block.id).collect();
        ids.sort_unstable();
        Self {
            address: function.entry,
            size: parts.iter().map(|part| part.size).sum(),
            parts,
            clones: ids.windows(2).filter(|pair| pair[0] == pair[1]).count(),
            metrics: None,
            blocks: Vec::new(),
        }
    }

    pub(super) fn add_blocks(&mut self, graph: &Graph<'_>, shape: &Shape) {
        // Where running into each block leads, as an empty one has no place of its own.
        let mut landings: Vec<usize> = (0..graph.blocks.len()).collect();
        for (at, block) in graph.blocks.iter().enumerate().rev() {
            if let (true, Continuation::FallsTo(next)) = (block.span.is_empty(), block.continuation)
            {
                landings[at] = landings[next];
            }
        }
        let placed = graph.blocks.iter().zip(&shape.nodes).map(|(block, node)| {
            let edges = block.successors.iter().map(|&to| Edge {
                to: landings[to],
                taken: block.continuation != Continuation::FallsTo(to),
                count: None,
            });
            PlacedBlock {
                id: node.id.into(),
                part: block.range,
                address: block.span.start,
                size: block.span.size(),
                count: None,
                edges: edges.collect(),
                counterpart: None,
                changes: Vec::new(),
                instructions: Vec::new(),
                ending: Ending::of(block),
            }
        });
        self.blocks = placed.collect();
        self.number_clones(&[]);
    }

    /// A binary does not store clone numbers. Those that a profile suggests are taken; otherwise
    /// the original is the copy least like a clone, which is made with one way in, often from another.
    pub(super) fn number_clones(&mut self, suggested: &[Option<u32>]) {
        if self.clones == 0 {
            return;
        }
        let mut ways_in = vec![Vec::new(); self.blocks.len()];
        let mut copies: BTreeMap<BlockId, Vec<usize>> = BTreeMap::new();
        for (at, block) in self.blocks.iter().enumerate() {
            copies.entry(block.id.block).or_default().push(at);
            for edge in block.edges.iter().filter(|_| block.size > 0) {
                ways_in[edge.to].push(at);
            }
        }
        let may_be_clone = |at: usize| {
            at != 0 && ways_in[at].len() == 1 && copies[&self.blocks[at].id.block].len() > 1
        };
        let likeness: Vec<_> = (0..self.blocks.len())
            .map(|at| {
                (
                    at != 0,
                    may_be_clone(at),
                    ways_in[at].iter().any(|&it| may_be_clone(it)),
                )
            })
            .collect();
        for mut copies in copies.into_values() {
            copies.sort_by_key(|&at| likeness[at]);
            let wish = |at: usize| suggested.get(at).copied().flatten();
            let mut wishes = BTreeMap::<u32, usize>::new();
            for number in copies.iter().filter_map(|&at| wish(at)) {
                *wishes.entry(number).or_default() += 1;
            }
            wishes.retain(|_, wishers| *wishers == 1 && copies.len() > 1);
            let mut unused = (0..).filter(|number| !wishes.contains_key(number));
            for at in copies {
                let granted = wish(at).filter(|number| wishes.contains_key(number));
                self.blocks[at].id.copy = granted.or_else(|| unused.next()).unwrap_or(0);
            }
        }
    }

    pub(super) fn score(&self, card: &mut Scorecard) {
        for block in &self.blocks {
            card.block(block.address.0, block.size, block.count.unwrap_or(0));
            for edge in &block.edges {
                let (count, target) = (edge.count.unwrap_or(0), self.blocks[edge.to].address);
                match edge.taken {
                    true => card.jump(count, block.span().end.0, target.0),
                    false => card.fall_through(count, block.ending.condition.is_some()),
                }
            }
        }
    }

    pub(crate) fn blocks_by_part(&self) -> impl Iterator<Item = &[PlacedBlock]> {
        self.blocks.chunk_by(|a, b| a.part == b.part)
    }
}

impl PlacedBlock {
    pub(crate) fn span(&self) -> Span {
        Span::sized(self.address, self.size)
    }
}
