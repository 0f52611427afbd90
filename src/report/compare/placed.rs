//! One function as it lies in one binary.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::name_by_address;
use crate::format::profile::{BlockId, CopyId};
use crate::profiling::layout::{LayoutMetrics, Scorecard};
use crate::profiling::stale::Shape;
use crate::recover::{Block, Continuation, FunctionIndex, Graph, Program, RangeIndex, Target};
use crate::x86::Condition;

#[derive(Clone, Serialize)]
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

#[derive(Clone, Serialize)]
pub(crate) struct Part {
    pub(crate) name: String,
    pub(crate) address: Addr,
    pub(crate) size: u64,
}

#[derive(Clone, Default, Serialize)]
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
    pub(crate) role: Role,
    /// On side B, whether it is new or follows another block than in A.
    #[serde(rename = "moved")]
    pub(crate) has_moved: bool,
    /// Whether it runs where it lay before its function moved.
    #[serde(rename = "in_old_body")]
    pub(crate) is_in_old_body: bool,
    #[serde(skip)]
    pub(super) has_inlined_call: bool,
    #[serde(skip)]
    pub(super) ending: Ending,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    #[default]
    Code,
    /// A block that is empty or only a jump, which a layout may bypass.
    Jump,
    /// A jump that a rewrite has put on the way to the block of this id.
    Relay,
    /// Code of a callee that the block of this id has inlined, and that lies out of line.
    Inlined,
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
#[derive(Clone, Copy, Default)]
pub(super) struct Ending {
    pub(super) condition: Option<Condition>,
    pub(super) jumps: bool,
}

impl Edge {
    pub(super) fn new(to: usize, taken: bool) -> Self {
        Self {
            to,
            taken,
            count: None,
        }
    }
}

pub(super) fn clones_in_map(program: &Program<'_>, function: FunctionIndex) -> usize {
    let record = (program.functions[function].record).map(|at| program.records[at].decode());
    let blocks = record.iter().flat_map(|record| record.blocks());
    let mut ids: Vec<u32> = blocks.map(|block| block.id).collect();
    ids.sort_unstable();
    ids.windows(2).filter(|pair| pair[0] == pair[1]).count()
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
        let clones = clones_in_map(program, function);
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
        Self {
            address: function.entry,
            size: parts.iter().map(|part| part.size).sum(),
            parts,
            clones,
            metrics: None,
            blocks: Vec::new(),
        }
    }

    pub(super) fn add_blocks(&mut self, graph: &Graph<'_>, shape: &Shape) {
        let is_jump = |block: &Block, hash| {
            hash == 0
                || matches!(block.branches[..], [it] if it.condition.is_none() && it.span == block.span)
        };
        // Where running into each block leads, as an empty one has no place of its own.
        let mut landings: Vec<usize> = (0..graph.blocks.len()).collect();
        for (at, block) in graph.blocks.iter().enumerate().rev() {
            if let (true, Continuation::FallsTo(next)) = (block.span.is_empty(), block.continuation)
            {
                landings[at] = landings[next];
            }
        }
        let placed = graph.blocks.iter().zip(&shape.nodes).map(|(block, node)| {
            let edge = |&to| {
                Edge::new(
                    landings[to],
                    block.continuation != Continuation::FallsTo(to),
                )
            };
            let role = if is_jump(block, node.hash) {
                Role::Jump
            } else {
                Role::Code
            };
            PlacedBlock {
                part: block.range,
                edges: block.successors.iter().map(edge).collect(),
                ending: Ending::of(block),
                ..PlacedBlock::new(node.id.into(), block.span, role)
            }
        });
        self.blocks = placed.collect();
        self.number_clones(&[]);
    }

    /// A binary does not store clone numbers. Those that a profile suggests are taken; otherwise
    /// the original is the copy least like a clone, which is made with one way in, often from another.
    pub(super) fn number_clones(&mut self, suggested: &[Option<u32>]) {
        if self.clones == 0 && self.blocks.iter().all(|it| !it.is_in_old_body) {
            return;
        }
        let mut ways_in = vec![Vec::new(); self.blocks.len()];
        let mut copies: BTreeMap<BlockId, Vec<usize>> = BTreeMap::new();
        for (at, block) in self.blocks.iter().enumerate() {
            if block.is_copy() {
                copies.entry(block.id.block).or_default().push(at);
            }
            for edge in block.edges.iter().filter(|_| block.size > 0) {
                ways_in[edge.to].push(at);
            }
        }
        let may_be_clone = |at: usize| {
            at != 0
                && ways_in[at].len() == 1
                && copies
                    .get(&self.blocks[at].id.block)
                    .is_some_and(|it| it.len() > 1)
        };
        let likeness: Vec<_> = (0..self.blocks.len())
            .map(|at| {
                (
                    at != 0,
                    self.blocks[at].is_in_old_body,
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

    /// Each part as its blocks' ids, each with the places of the cloned blocks that it leads to.
    pub(super) fn arrangement(&self) -> Vec<Vec<(BlockId, Vec<usize>)>> {
        let clones = self.blocks.iter().filter(|it| it.id.copy > 0);
        let cloned: FxHashSet<BlockId> = clones.map(|it| it.id.block).collect();
        let describe = |block: &PlacedBlock| {
            let targets = block.edges.iter().map(|it| it.to);
            let mut targets =
                Vec::from_iter(targets.filter(|&to| cloned.contains(&self.blocks[to].id.block)));
            targets.sort_unstable();
            (block.id.block, targets)
        };
        let part = |blocks: &[PlacedBlock]| {
            let with_bytes = blocks.iter().filter(|it| it.size > 0 && it.is_copy());
            Vec::from_iter(with_bytes.map(describe))
        };
        self.blocks_by_part().map(part).collect()
    }

    /// For each of `other`'s blocks, the place of the one here with its id, or else of its original.
    pub(super) fn places_of(&self, other: &Self) -> Vec<Option<usize>> {
        let copies = self.blocks.iter().zip(0..).filter(|it| it.0.is_copy());
        let places: FxHashMap<_, _> = copies.map(|(block, at)| (block.id, at)).collect();
        let find = |block: &PlacedBlock| {
            let place = (places.get(&block.id)).or_else(|| places.get(&block.id.block.into()));
            place.copied().filter(|_| block.is_copy())
        };
        other.blocks.iter().map(find).collect()
    }

    /// Gives blocks their counterparts, and those of `b` their branch changes.
    pub(super) fn pair_with(&mut self, b: &mut Self, counterparts: Vec<Option<usize>>) {
        for (at, (new, counterpart)) in b.blocks.iter_mut().zip(counterparts).enumerate() {
            let Some(old) = counterpart.map(|it| &mut self.blocks[it]) else {
                continue;
            };
            new.counterpart = counterpart;
            new.changes = new.ending.changes_since(old.ending);
            if new.has_inlined_call != old.has_inlined_call {
                new.changes.push(BranchChange::Inlining);
            }
            if old.counterpart.is_none() || old.id == new.id {
                old.counterpart = Some(at);
            }
        }
    }

    pub(crate) fn blocks_by_part(&self) -> impl Iterator<Item = &[PlacedBlock]> {
        self.blocks.chunk_by(|a, b| a.part == b.part)
    }
}

impl PlacedBlock {
    pub(super) fn new(id: CopyId, span: Span, role: Role) -> Self {
        Self {
            id,
            address: span.start,
            size: span.size(),
            role,
            ..Self::default()
        }
    }

    /// Whether it is the block of its id, rather than something that belongs to that.
    pub(crate) fn is_copy(&self) -> bool {
        matches!(self.role, Role::Code | Role::Jump)
    }

    /// How a listing calls it.
    pub(crate) fn label(&self) -> String {
        match self.role {
            Role::Code | Role::Jump => format!("block {}", self.id),
            Role::Relay => format!("jump to block {}", self.id),
            Role::Inlined => format!("callee of block {} at {}", self.id, self.address),
        }
    }

    pub(crate) fn span(&self) -> Span {
        Span::sized(self.address, self.size)
    }
}
