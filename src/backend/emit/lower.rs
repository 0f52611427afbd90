//! Turning copies into pieces, with the branches that their new order needs.
//!
//! A block ends in at most a conditional branch and a way on (a jump, or falling through):
//! - a way on to the next copy needs no instruction, and any other needs a jump;
//! - a condition is inverted if its target comes next, or to put the likelier of two jumps first.
//!
//! Other branches in a block keep their place and condition.

use super::pieces::{FunctionCode, Label, PartCode, Piece, PieceKind, Place};
use crate::base::ids::{Addr, Span};
use crate::plan::{CopyIndex, FunctionPlan, LINE};
use crate::recover::{Block, Branch, Continuation, Target};
use crate::x86::Condition;
use crate::x86::stack::Spills;

pub(super) fn lower(plan: &FunctionPlan<'_>) -> FunctionCode {
    let mut places = vec![Place::default(); plan.copies.len()];
    let mut parts = Vec::with_capacity(plan.parts.len());
    let mut lowering = Lowering {
        plan,
        pieces: Vec::with_capacity(plan.copies.len() * 3),
        edits: 0..0,
        spills: Vec::new(),
        fits_windows: false,
    };
    for (number, part) in plan.parts.iter().enumerate() {
        lowering.pieces.clear();
        lowering.fits_windows = part.window_price.is_some();
        let mut alignment = 1;
        let mut live = part
            .copies
            .iter()
            .copied()
            .filter(|&copy| plan.copies[copy].pruned_to.is_none())
            .skip(1);
        for &copy in &part.copies {
            alignment = alignment.max(plan.copies[copy].alignment);
            let before = lowering.pieces.len();
            let first_piece = match plan.copies[copy].pruned_to {
                Some(_) => lowering.pieces.len(),
                None => lowering.copy(copy, live.next()),
            };
            if let Some(call) = plan.graph.blocks[plan.copies[copy].block].inlined_at {
                lowering.pieces[before..]
                    .iter_mut()
                    .for_each(|piece| piece.state = call);
            }
            places[copy] = Place {
                part: number as u32,
                first_piece: first_piece as u32,
                end_piece: lowering.pieces.len() as u32,
            };
        }
        if lowering.pieces.is_empty() {
            let start = plan.graph.blocks[plan.copies[part.copies[0]].block]
                .span
                .start;
            lowering.push(PieceKind::Trap, 1, start, start);
            places[part.copies[part.copies.len() - 1]].end_piece = 1;
        }
        lowering.spill(0, Spills::default());
        parts.push(PartCode {
            alignment,
            spills: std::mem::take(&mut lowering.spills),
            pieces: lowering.pieces.clone(),
            ..PartCode::default()
        });
    }
    FunctionCode { parts, places }
}

struct Lowering<'a, 'data> {
    plan: &'a FunctionPlan<'data>,
    pieces: Vec<Piece>,
    /// The edits of the current copy that are still to be added.
    edits: std::ops::Range<u32>,
    spills: Vec<(usize, u32, Spills)>,
    /// Whether the current part's padding is chosen for its branches, in place of any other.
    fits_windows: bool,
}

/// One way out of a block.
#[derive(Clone, Copy)]
struct Way {
    target: Label,
    count: Option<u64>,
    origin: Addr,
    state: Addr,
}

impl Lowering<'_, '_> {
    fn push(&mut self, kind: PieceKind, size: u64, origin: Addr, state: Addr) {
        self.pieces.push(Piece {
            offset: 0,
            size: size as u32,
            origin,
            state,
            kind,
        });
    }

    /// From so many bytes into the next piece on.
    fn spill(&mut self, bytes: u32, spills: Spills) {
        if self.spills.last().map(|it| it.2).unwrap_or_default() != spills {
            self.spills.push((self.pieces.len(), bytes, spills));
        }
    }

    /// Adds a copy's pieces, and returns the place of its first.
    fn copy(&mut self, copy: CopyIndex, next: Option<CopyIndex>) -> usize {
        let placed = &self.plan.copies[copy];
        let block = &self.plan.graph.blocks[placed.block];
        let start = block.span.start;
        self.spill(0, placed.spills);
        let (to, room) = match placed.room_in_line {
            0 => (placed.alignment, placed.alignment),
            room => (LINE, room.into()),
        };
        if self.fits_windows && !self.pieces.is_empty() {
            self.push(PieceKind::Padding, 0, start, start);
        } else if to > 1 && !self.pieces.is_empty() {
            self.push(PieceKind::Alignment { to, room }, 0, start, start);
        }
        // An exception table reads a pad at offset 0 as no pad.
        if block.is_landing_pad && self.pieces.is_empty() {
            self.push(PieceKind::Nop, 1, start, start);
        }
        let first = self.pieces.len();
        self.edits = self.plan.edits.of(copy);
        if self.plan.stubs.has(copy) {
            self.bytes(block, Span::new(start, start));
            let way_on = Way {
                target: Label::of(self.plan, placed.edges[0].to),
                count: None,
                origin: start,
                state: start,
            };
            self.ending(None, Some(way_on), next.map(Label::Start));
            return first;
        }

        let (inner, last_branch, jump) = split_ending(block);
        let mut at = start;
        for branch in inner {
            self.bytes(block, Span::new(at, branch.span.start));
            self.branch(branch.condition, self.way(copy, branch));
            at = branch.span.end;
        }
        let ending = last_branch
            .or(jump)
            .map_or(block.span.end, |branch| branch.span.start);
        self.bytes(block, Span::new(at, ending));

        let way_on = jump
            .map(|jump| self.way(copy, jump))
            .or_else(|| self.continuation(copy, block, last_branch));
        let taken =
            last_branch.and_then(|branch| Some((branch.condition?, self.way(copy, branch))));
        self.ending(taken, way_on, next.map(Label::Start));
        // Two labels that differed must still differ.
        if block.is_label && self.pieces.len() == first {
            self.push(PieceKind::Nop, 1, start, start);
        }
        first
    }

    fn ending(
        &mut self,
        taken: Option<(Condition, Way)>,
        mut way_on: Option<Way>,
        next: Option<Label>,
    ) {
        if let Some((mut condition, mut taken)) = taken {
            if let (Some(inverse), Some(other)) = (condition.inverted(), &mut way_on) {
                let is_likelier = Some(other.target) != next
                    && other.count > taken.count
                    && taken.count.is_some();
                if Some(taken.target) == next || is_likelier {
                    condition = inverse;
                    std::mem::swap(&mut taken.target, &mut other.target);
                    other.state = taken.state;
                }
            }
            self.branch(Some(condition), taken);
        }
        if let Some(way_on) = way_on.filter(|way| Some(way.target) != next) {
            self.branch(None, way_on);
        }
    }

    /// Copies `span`, with the edits up to its end.
    fn bytes(&mut self, block: &Block, mut span: Span) {
        for number in self.edits.clone() {
            let edit = self.plan.edits.get(number);
            if edit.replaces.end > span.end {
                break;
            }
            self.plain_bytes(block, Span::new(span.start, edit.replaces.start));
            let (kind, size) = (PieceKind::Edit(number), edit.code.bytes.len() as u64);
            for &(bytes, spills) in &edit.code.spills {
                self.spill(bytes, spills);
            }
            self.push(kind, size, edit.replaces.start, edit.state);
            (self.edits.start, span.start) = (number + 1, edit.replaces.end);
        }
        self.plain_bytes(block, span);
    }

    /// Copies `span`, in one piece for each place in it that is jumped to.
    fn plain_bytes(&mut self, block: &Block, span: Span) {
        let mut at = span.start;
        let targets = span.select(&block.inner_targets, |&target| target);
        for &end in targets.iter().chain([&span.end]) {
            if end > at {
                self.push(PieceKind::Copied, end - at, at, at);
            }
            at = end;
        }
    }

    fn branch(&mut self, condition: Option<Condition>, way: Way) {
        self.push(
            PieceKind::Branch {
                condition,
                target: way.target,
                near: false,
            },
            0,
            way.origin,
            way.state,
        );
    }

    fn way(&self, copy: CopyIndex, branch: &Branch) -> Way {
        self.way_to(copy, branch.target, branch.span.start, branch.span.start)
    }

    fn continuation(
        &self,
        copy: CopyIndex,
        block: &Block,
        last_branch: Option<&Branch>,
    ) -> Option<Way> {
        let last_byte = if block.span.is_empty() {
            block.span.start
        } else {
            block.span.end - 1
        };
        let (target, state) = match block.continuation {
            Continuation::None => return None,
            // The last instruction may have changed the frame; a branch cannot have.
            Continuation::FallsTo(next)
                if last_branch.is_none() && !self.plan.graph.ends_range(next) =>
            {
                (Target::Block(next), self.plan.graph.blocks[next].span.start)
            }
            Continuation::FallsTo(next) => (Target::Block(next), last_byte),
            Continuation::Guard(target)
                if self.plan.graph.ends_range(self.plan.copies[copy].block) =>
            {
                (target, last_byte - 1)
            }
            Continuation::Guard(target) => (target, last_byte),
        };
        Some(self.way_to(copy, target, last_byte, state))
    }

    fn way_to(&self, copy: CopyIndex, target: Target, origin: Addr, state: Addr) -> Way {
        let (target, count) = match target {
            Target::Block(block) => {
                let edge = self.plan.edge(copy, block);
                (Label::of(self.plan, edge.to), edge.count)
            }
            Target::Inside(block, old) if block == self.plan.copies[copy].block => {
                (Label::Inside(copy, old), None)
            }
            Target::Inside(block, old) => (Label::Inside(CopyIndex::original(block), old), None),
            Target::Outside(old) => (Label::Outside(old), None),
        };
        Way {
            target,
            count,
            origin,
            state,
        }
    }
}

/// Splits a block's branches into the inner ones, a final conditional one and a final jump.
fn split_ending(block: &Block) -> (&[Branch], Option<&Branch>, Option<&Branch>) {
    let mut inner = block.branches.as_slice();
    let mut end = block.span.end;
    let mut take = |conditional: bool| {
        let (last, rest) = inner.split_last()?;
        // A jump that is itself jumped to cannot be merged with the branch before it.
        let is_last = last.span.end == end && !block.inner_targets.contains(&end);
        (is_last && last.condition.is_some() == conditional).then(|| {
            (inner, end) = (rest, last.span.start);
            last
        })
    };
    let jump = take(false);
    let conditional = take(true);
    (inner, conditional, jump)
}
