//! Compares one function across the two binaries.

use serde::Serialize;

use super::alike::is_laid_out_alike;
use super::placed::{BranchChange, Placed, PlacedBlock};
use super::side::{Side, add_counts, pair_blocks, reconcile};
use crate::format::profile::FunctionProfile;
use crate::recover::{FunctionIndex, Program, Skip};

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
