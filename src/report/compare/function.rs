//! Compares one function across the two binaries.

use serde::Serialize;

use super::alike::is_laid_out_alike;
use super::build::Build;
use super::placed::{BranchChange, Placed, PlacedBlock, Role};
use super::side::{Side, add_counts, pair_blocks, reconcile};
use super::{traced, traffic};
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
    /// For two builds that are one program or its verified rewrites, so that only the layout differs.
    /// Blocks are recovered only if the function has moved, has counts or `wants_blocks`.
    pub(super) fn by_origin(
        builds: &[Build<'_, '_>; 2],
        function: FunctionIndex,
        entry: Option<&FunctionProfile>,
        wants_blocks: bool,
    ) -> Self {
        let program = builds[0].program();
        let moves =
            (builds.each_ref()).map(|it| it.rewrite.as_ref().filter(|it| it.has_moved(function)));
        let has_moved = moves.iter().any(Option::is_some);
        let mut before = Placed::without_blocks(program, function);
        let (mut placed, mut counts, mut skipped) = ([None, None], None, None);
        match (wants_blocks || has_moved || entry.is_some()).then(|| program.graph(function)) {
            Some(Ok(graph)) => {
                let mut side = Side::new(program, graph, &mut before);
                counts = entry.and_then(|it| side.counts(it));
                placed = moves.map(|it| Some(traced::trace(it?, &side.graph, side.placed)));
            }
            Some(Err(reason)) => skipped = Some(reason),
            None => {}
        }
        let [mut a, mut b] = placed.map(|it| it.unwrap_or_else(|| before.clone()));
        if let Some((counts, _)) = &counts {
            traffic::apply(counts, &mut a);
            traffic::apply(counts, &mut b);
        }
        let counterparts = a.places_of(&b);
        a.pair_with(&mut b, counterparts);
        let status = match has_moved && (skipped.is_some() || a.arrangement() != b.arrangement()) {
            true => Status::Reordered,
            false => Status::Same,
        };
        Self {
            skipped,
            placed_weight: [counts.map_or(0, |it| it.1); 2],
            ..Self::new(
                program.name(function).into(),
                status,
                entry,
                [Some(a), Some(b)],
            )
        }
    }

    /// For any two builds. Blocks are recovered only if the function differs, has counts or `wants_blocks`.
    pub(super) fn by_content(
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

        let name = present.iter().flatten().map(|it| it.0.name(it.1)).next();
        Self {
            skipped,
            placed_weight,
            ..Self::new(name.unwrap_or_default().into(), status, entry, placed)
        }
    }

    fn new(
        name: String,
        status: Status,
        entry: Option<&FunctionProfile>,
        [a, mut b]: [Option<Placed>; 2],
    ) -> Self {
        if let (Status::Reordered | Status::Changed, Some(a), Some(b)) = (status, &a, &mut b) {
            mark_moves(&a.blocks, &mut b.blocks);
        }
        let blocks = b.as_ref().map_or(&[][..], |placed| &placed.blocks);
        let count = |change| {
            blocks
                .iter()
                .filter(|it| it.changes.contains(&change))
                .count()
        };
        Self {
            name,
            status,
            weight: entry.map_or(0, FunctionProfile::weight),
            moved_blocks: blocks.iter().filter(|it| it.has_moved).count(),
            branches: BranchChanges {
                inverted: count(BranchChange::Inverted),
                added: count(BranchChange::JumpAdded),
                dropped: count(BranchChange::JumpDropped),
            },
            inlining_blocks: count(BranchChange::Inlining),
            a,
            b,
            skipped: None,
            placed_weight: [0; 2],
        }
    }

    /// Whether both sides have the same counts, near enough. Counts that are missing from one would
    /// pass for a gain there.
    pub(super) fn is_comparable(&self) -> bool {
        let [a, b] = self.placed_weight;
        a.min(b) > 0 && a.abs_diff(b) <= a.max(b) / 100
    }

    /// B's taken branches less A's, if the two can be compared.
    pub(crate) fn taken_change(&self) -> Option<i128> {
        let [a, b] = self.taken_branches();
        Some(i128::from(b?) - i128::from(a?)).filter(|_| self.is_comparable())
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

fn mark_moves(olds: &[PlacedBlock], news: &mut [PlacedBlock]) {
    for at in 1..news.len() {
        let (before, block) = (&news[at - 1], &news[at]);
        let stays = before
            .counterpart
            .zip(block.counterpart)
            .is_some_and(|(first, second)| {
                let between = olds.get(first + 1..second);
                between.is_some_and(|it| it.iter().all(|it| it.role == Role::Jump))
                    && (olds[first].part == olds[second].part) == (before.part == block.part)
            });
        news[at].has_moved = !stays;
    }
}
