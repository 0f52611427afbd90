//! Compares one function across the two binaries.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::alike::is_laid_out_alike;
use super::inlining::Inlining;
use super::placed::{BranchChange, Placed, PlacedBlock};
use super::traffic;
use crate::elf::symbols::OLD_BODY_SUFFIX;
use crate::layout::Scorecard;
use crate::profile::{BlockId, FunctionProfile};
use crate::recover::{Call, FunctionIndex, Graph, Program, Skip};
use crate::stale::{Shape, match_blocks};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    /// The same blocks, in other parts, order or number.
    Reordered,
    /// Other instructions.
    Changed,
    Added,
    Removed,
    /// The same parts and block order, wherever they lie.
    Same,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct BranchChanges {
    pub(crate) inverted: usize,
    pub(crate) added: usize,
    pub(crate) dropped: usize,
}

#[derive(Serialize)]
pub(crate) struct FunctionDiff {
    pub(crate) name: String,
    pub(crate) status: Status,
    /// The sum of its block counts in the profile.
    pub(crate) weight: u64,
    /// B's blocks that are new, or follow another block than in A.
    pub(crate) moved_blocks: usize,
    pub(crate) branches: BranchChanges,
    /// B's blocks in which only one side has a call inlined.
    pub(crate) inlining_blocks: usize,
    pub(crate) a: Option<Placed>,
    pub(crate) b: Option<Placed>,
    /// Why its blocks cannot be recovered on a side.
    #[serde(skip)]
    pub(crate) skipped: Option<Skip>,
    /// How much of its weight found a place on each side.
    #[serde(skip)]
    pub(super) placed_weight: [u64; 2],
}

struct Side<'a, 'data> {
    program: &'a Program<'data>,
    graph: Graph<'data>,
    shape: Shape,
    /// Whether a rewrite has moved it.
    is_moved: bool,
    placed: &'a mut Placed,
}

impl Status {
    pub(super) const ALL: [Self; 5] = [
        Self::Reordered,
        Self::Changed,
        Self::Added,
        Self::Removed,
        Self::Same,
    ];

    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Reordered => "reordered",
            Self::Changed => "changed",
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Same => "same",
        }
    }
}

impl FunctionDiff {
    /// Blocks are recovered only if the function differs, has counts or `wants_blocks`.
    pub(super) fn new(
        programs: [&Program<'_>; 2],
        functions: [Option<FunctionIndex>; 2],
        entry: Option<&FunctionProfile>,
        wants_blocks: bool,
    ) -> Self {
        let present = [0, 1].map(|side| Some((programs[side], functions[side]?)));
        let mut status = match present {
            [None, _] => Status::Added,
            [_, None] => Status::Removed,
            [Some(a), Some(b)] if is_laid_out_alike([a, b]) => Status::Same,
            _ => Status::Changed,
        };
        let mut placed = present.map(|it| it.map(|it| Placed::without_blocks(it.0, it.1)));
        let wants_blocks = wants_blocks || status != Status::Same || entry.is_some();

        let (mut sides, mut skipped) = ([None, None], None);
        for ((side, present), placed) in sides.iter_mut().zip(present).zip(&mut placed) {
            let (true, Some((program, function)), Some(placed)) = (wants_blocks, present, placed)
            else {
                continue;
            };
            match program.graph(function) {
                Ok(graph) => *side = Some(Side::new(program, graph, placed)),
                Err(reason) => skipped = skipped.or(Some(reason)),
            }
        }
        let inlining = match &mut sides {
            [Some(a), Some(b)] => reconcile(a, b),
            _ => None,
        };
        let has_same_ids = inlining.is_some();
        let inlining = inlining.unwrap_or_default();
        let placed_weight = entry.map_or([0; 2], |it| add_counts(it, &mut sides, has_same_ids));
        if let [Some(a), Some(b)] = &mut sides {
            let has_same_code = pair_blocks(a, b, has_same_ids);
            for block in &mut b.placed.blocks {
                if inlining.hosts.contains_key(&block.id.block) {
                    let is_caller = inlining.callers.contains(&block.id.block);
                    block.changes = Vec::from_iter(is_caller.then_some(BranchChange::Inlining));
                }
            }
            if status == Status::Changed && has_same_code {
                let is_same = has_same_ids && a.arrangement(&inlining) == b.arrangement(&inlining);
                status = if is_same {
                    Status::Same
                } else {
                    Status::Reordered
                };
            }
        }
        drop(sides);

        let [a, b] = placed;
        let blocks = b.as_ref().map_or(&[][..], |placed| &placed.blocks);
        let count = |change| {
            blocks
                .iter()
                .filter(|it| it.changes.contains(&change))
                .count()
        };
        let name = present.iter().flatten().map(|it| it.0.name(it.1)).next();
        Self {
            name: name.unwrap_or_default().into(),
            status,
            weight: entry.map_or(0, FunctionProfile::weight),
            moved_blocks: match (status, &a) {
                (Status::Reordered | Status::Changed, Some(a)) => moved_blocks(&a.blocks, blocks),
                _ => 0,
            },
            branches: BranchChanges {
                inverted: count(BranchChange::Inverted),
                added: count(BranchChange::JumpAdded),
                dropped: count(BranchChange::JumpDropped),
            },
            inlining_blocks: count(BranchChange::Inlining),
            a,
            b,
            skipped,
            placed_weight,
        }
    }

    pub(crate) fn sides(&self) -> [Option<&Placed>; 2] {
        [self.a.as_ref(), self.b.as_ref()]
    }

    pub(crate) fn taken_branches(&self) -> [Option<u64>; 2] {
        self.sides().map(|side| Some(side?.metrics?.taken_branches))
    }

    /// Greater for a greater change: in taken branches, then in blocks, then in size.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        let [a, b] = self.taken_branches().map(Option::unwrap_or_default);
        let [size_a, size_b] = self.sides().map(|side| side.map_or(0, |it| it.size));
        (
            self.status != Status::Same,
            a.abs_diff(b),
            self.weight,
            self.moved_blocks,
            size_a.abs_diff(size_b),
        )
    }
}

impl<'a, 'data> Side<'a, 'data> {
    fn new(program: &'a Program<'data>, graph: Graph<'data>, placed: &'a mut Placed) -> Self {
        let shape = Shape::of(program, &graph).with_map_ids(&graph);
        placed.add_blocks(&graph, &shape);
        let old_body = format!("{}{OLD_BODY_SUFFIX}", program.name(graph.function));
        Self {
            program,
            graph,
            shape,
            is_moved: !program.named(&old_body).is_empty(),
            placed,
        }
    }

    /// Whether the entry's ids mean this side's blocks.
    fn is_described_by(&mut self, entry: &FunctionProfile) -> bool {
        if let Some(then) = Shape::stored_in(entry) {
            if let Some(inlining) = Inlining::between(&then, &self.shape)
                && self.is_moved
                && !entry.inlined_calls.is_empty()
            {
                inlining.undo(&mut self.shape);
                return true;
            }
            return then.has_same_code_as(&self.shape);
        }
        if let Some((then, now)) = Shape::then_and_now(self.program, &self.graph, entry) {
            return then
                .ids_if_unchanged(&now.with_map_ids(&self.graph))
                .is_some();
        }
        let ids: FxHashSet<BlockId> = self.shape.nodes.iter().map(|node| node.id).collect();
        (entry.block_counts.keys()).all(|copy| ids.contains(&copy.block))
    }

    fn blocks_that_call_a_leaf(&self, inlining: &Inlining) -> FxHashSet<BlockId> {
        let is_leaf = |call: &Call| {
            let callee = call
                .target
                .and_then(|it| self.program.function_with_entry(it));
            let graph = callee.and_then(|callee| self.program.graph(callee).ok());
            graph.is_some_and(|graph| graph.calls.is_empty())
        };
        (self.graph.block_indices().zip(&self.shape.nodes))
            .filter(|(_, node)| inlining.callers.contains(&node.id))
            .filter(|(block, _)| self.graph.calls_in(*block).iter().any(is_leaf))
            .map(|(_, node)| node.id)
            .collect()
    }

    /// Each part as its blocks' ids, each with the places of the cloned blocks that it leads to.
    fn arrangement(&self, inlining: &Inlining) -> Vec<Vec<(BlockId, Vec<usize>)>> {
        let blocks = &self.placed.blocks;
        let mut parts: Vec<Vec<usize>> = vec![Vec::new(); self.placed.parts.len()];
        (blocks.iter().enumerate()).for_each(|(at, block)| parts[block.part].push(at));
        // The order of parts in memory is the linker's affair.
        parts[1..]
            .sort_by_cached_key(|part| Vec::from_iter(part.iter().map(|&it| blocks[it].id.block)));
        let places: FxHashMap<usize, usize> = parts.iter().flatten().copied().zip(0..).collect();
        let clones = blocks.iter().filter(|block| block.id.copy > 0);
        let cloned: FxHashSet<BlockId> = clones.map(|block| block.id.block).collect();
        let (nodes, ends) = (&self.shape.nodes, self.shape.ends());
        let describe = |&at: &usize| {
            let node = &nodes[at];
            let targets = (node.successors.iter().map(|&to| ends[to]))
                .filter(|_| !inlining.hosts.contains_key(&node.id))
                .filter(|_| node.hash != 0 && !self.graph.blocks[at].has_indirect_jump)
                .filter(|&to| nodes[to].hash != 0 && cloned.contains(&nodes[to].id));
            let mut targets: Vec<usize> = targets.map(|to| places[&to]).collect();
            targets.sort_unstable();
            targets.dedup();
            (node.id, targets)
        };
        (parts.iter().map(|part| part.iter().map(describe).collect())).collect()
    }
}

/// `Some` if the two have the same ids and code, but for the inlining that it describes.
fn reconcile(a: &mut Side<'_, '_>, b: &mut Side<'_, '_>) -> Option<Inlining> {
    if a.shape.has_same_code_as(&b.shape) {
        return Some(Inlining::default());
    }
    let inlining = match (a.is_moved, b.is_moved) {
        (_, true) => Inlining::between(&a.shape, &b.shape)?,
        (true, false) => Inlining::between(&b.shape, &a.shape)?,
        (false, false) => return None,
    };
    let mut explained = a.blocks_that_call_a_leaf(&inlining);
    explained.extend(b.blocks_that_call_a_leaf(&inlining));
    (explained == inlining.callers).then(|| {
        inlining.undo(&mut a.shape);
        inlining.undo(&mut b.shape);
        inlining
    })
}

/// Returns the weight that found a place on each side.
fn add_counts(
    entry: &FunctionProfile,
    sides: &mut [Option<Side<'_, '_>>; 2],
    has_same_ids: bool,
) -> [u64; 2] {
    let fits = (sides.each_mut()).map(|it| it.as_mut().is_some_and(|it| it.is_described_by(entry)));
    // The other side inherits from the one that fits or, if none does, has the fewer clones.
    let mut order = [0, 1];
    order.sort_by_key(|&at| {
        (
            !fits[at],
            sides[at].as_ref().map(|it| (it.is_moved, it.placed.clones)),
        )
    });
    let fitting = (sides[order[0]].as_ref()).filter(|_| fits[order[0]]);
    let measured = fitting.map(|side| side.shape.clone());

    let mut weights = [0; 2];
    let mut counts: Option<(Cow<'_, FunctionProfile>, u64)> = None;
    for at in order {
        let Some(side) = &mut sides[at] else { continue };
        let is_first = at == order[0];
        if is_first && fits[at] && !entry.edge_counts.is_empty() {
            counts = Some((Cow::Borrowed(entry), entry.weight()));
        } else if counts.is_none() || !has_same_ids {
            let shapes = Shape::then_and_now(side.program, &side.graph, entry)
                .map(|(then, now)| (then, now.with_map_ids(&side.graph)))
                .or_else(|| Some((measured.clone()?, side.shape.clone())));
            counts = shapes.map(|(then, now)| {
                let code = (side.program, &side.graph);
                let (estimate, weight) = traffic::estimate(entry, [&then, &now], code, side.placed);
                (Cow::Owned(estimate), weight)
            });
        }
        if let Some((counts, weight)) = &counts {
            traffic::apply(counts, &side.shape, side.placed);
            let mut card = Scorecard::default();
            side.placed.score(&mut card);
            (side.placed.metrics, weights[at]) = (Some(card.finish()), *weight);
        }
    }
    weights
}

/// Gives blocks their counterparts and branch changes. Returns whether the code is the same.
fn pair_blocks(a: &mut Side<'_, '_>, b: &mut Side<'_, '_>, has_same_ids: bool) -> bool {
    let (olds, news) = (&mut a.placed.blocks, &mut b.placed.blocks);
    let counterparts = if has_same_ids {
        let places: FxHashMap<_, _> = olds.iter().map(|block| block.id).zip(0..).collect();
        let original = |block: &PlacedBlock| places.get(&block.id.block.into());
        let find = |block: &PlacedBlock| places.get(&block.id).or(original(block)).copied();
        news.iter().map(find).collect()
    } else {
        match_blocks(&a.shape, &b.shape)
    };
    for (at, counterpart) in counterparts.into_iter().enumerate() {
        let Some(old) = counterpart else { continue };
        news[at].counterpart = counterpart;
        news[at].changes = news[at].ending.changes_since(olds[old].ending);
        if olds[old].counterpart.is_none() || olds[old].id == news[at].id {
            olds[old].counterpart = Some(at);
        }
    }
    let all_found = |own: &Side<'_, '_>, other: &Shape| {
        (own.placed.blocks.iter().zip(&own.shape.nodes)).all(|(block, node)| {
            node.hash == 0
                || (block.counterpart).is_some_and(|it| other.nodes[it].hash == node.hash)
        })
    };
    has_same_ids || all_found(a, &b.shape) && all_found(b, &a.shape)
}

fn moved_blocks(olds: &[PlacedBlock], news: &[PlacedBlock]) -> usize {
    let stays = |pair: &[PlacedBlock]| match (pair[0].counterpart, pair[1].counterpart) {
        (Some(first), Some(second)) => {
            second == first + 1
                && (olds[first].part == olds[second].part) == (pair[0].part == pair[1].part)
        }
        _ => false,
    };
    news.windows(2).filter(|pair| !stays(pair)).count()
}
