//! Giving each branch its shortest form: all start short, and grow until every one reaches.
//!
//! A branch that leaves its part is always long, so a part's size does not depend on its address.

use super::pieces::{FunctionCode, PartCode, Piece, PieceKind};
use super::windows::Windows;
use crate::plan::FunctionPlan;
use crate::recover::Image;
use crate::x86::{Condition, encode};

/// Each round may grow only one branch. Past this many, all that are left grow at once, which
/// keeps the time linear.
const MAX_ROUNDS: usize = 48;
/// Padding makes branches grow, which calls for other padding. Past this many turns it stays as it is.
const MAX_FITTINGS: usize = 12;

pub(super) fn relax(image: &Image<'_>, plan: &FunctionPlan<'_>, code: &mut FunctionCode) {
    for (number, part) in plan.parts.iter().enumerate() {
        let mut sizing = Sizing::new(code, number);
        sizing.settle();
        if let Some(price) = part.window_price {
            let windows = Windows::new(image, plan, code, number, price);
            code.parts[number].line_offset = Some(sizing.fit(&windows));
        }
        sizing.apply(&mut code.parts[number]);
    }
}

/// The sizes of one part's pieces, apart from the rest so that a round reads little memory.
struct Sizing {
    sizes: Vec<u32>,
    /// Each piece's, and then the part's size.
    offsets: Vec<u32>,
    /// The pieces that pad, each with its alignment and room.
    alignments: Vec<(usize, u32, u32)>,
    /// The branches that may stay short.
    short: Vec<ShortBranch>,
}

struct ShortBranch {
    piece: u32,
    target: u32,
    short_size: u32,
    near_size: u32,
}

impl Sizing {
    fn new(code: &FunctionCode, number: usize) -> Self {
        let pieces = &code.parts[number].pieces;
        let (mut short, mut alignments) = (Vec::with_capacity(pieces.len() / 2), Vec::new());
        let size = |(index, piece): (usize, &Piece)| match piece.kind {
            PieceKind::Branch {
                condition, target, ..
            } => match code.locate(target) {
                Some((part, target))
                    if part == number && condition != Some(Condition::Transaction) =>
                {
                    short.push(ShortBranch {
                        piece: index as u32,
                        target: target as u32,
                        short_size: encode::branch_size(condition, false),
                        near_size: encode::branch_size(condition, true),
                    });
                    encode::branch_size(condition, false)
                }
                _ => encode::branch_size(condition, true),
            },
            PieceKind::Alignment { to, room } => {
                alignments.push((index, to, room));
                0
            }
            _ => piece.size,
        };
        Self {
            sizes: pieces.iter().enumerate().map(size).collect(),
            offsets: vec![0; pieces.len() + 1],
            alignments,
            short,
        }
    }

    /// Grows branches until all reach. Returns whether any grew.
    fn settle(&mut self) -> bool {
        let mut round = 0;
        loop {
            self.assign_offsets();
            if !self.grow_branches(round >= MAX_ROUNDS) {
                return round > 0;
            }
            round += 1;
        }
    }

    /// Returns the offset in a cache line at which the part must start.
    fn fit(&mut self, windows: &Windows) -> u32 {
        let mut line_offset = 0;
        for _ in 0..MAX_FITTINGS {
            let mut long_sizes = vec![0; self.sizes.len()];
            for branch in &self.short {
                self.sizes[branch.piece as usize] = branch.short_size;
                long_sizes[branch.piece as usize] = branch.near_size;
            }
            line_offset = windows.fit(&mut self.sizes, &long_sizes);
            if !self.settle() {
                break;
            }
        }
        line_offset
    }

    fn assign_offsets(&mut self) {
        let (mut offset, mut from) = (0u32, 0);
        for &(to, alignment, room) in self.alignments.iter().chain([&(self.sizes.len(), 1, 1)]) {
            for (place, size) in self.offsets[from..to].iter_mut().zip(&self.sizes[from..to]) {
                *place = offset;
                offset += size;
            }
            self.offsets[to] = offset;
            let padding = offset.next_multiple_of(alignment) - offset;
            (offset, from) = (offset + if padding < room { padding } else { 0 }, to + 1);
        }
    }

    /// Grows those that do not reach, or `all`. Returns whether there were any.
    fn grow_branches(&mut self, all: bool) -> bool {
        let before = self.short.len();
        self.short.retain(|branch| {
            let [from, to] = [branch.piece + 1, branch.target]
                .map(|piece| u64::from(self.offsets[piece as usize]));
            let is_long_by_choice = self.sizes[branch.piece as usize] == branch.near_size;
            let stays = is_long_by_choice || !all && encode::is_within_short_reach(from, to);
            if !stays {
                self.sizes[branch.piece as usize] = branch.near_size;
            }
            stays
        });
        self.short.len() != before
    }

    fn apply(&self, part: &mut PartCode) {
        for (piece, bounds) in part.pieces.iter_mut().zip(self.offsets.windows(2)) {
            (piece.offset, piece.size) = (bounds[0], bounds[1] - bounds[0]);
            if let PieceKind::Branch {
                condition, near, ..
            } = &mut piece.kind
            {
                *near = piece.size == encode::branch_size(*condition, true);
            }
        }
        part.size = self.offsets[part.pieces.len()];
    }
}
