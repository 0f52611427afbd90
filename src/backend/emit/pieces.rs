//! A part as a list of [`Piece`]s: runs of copied instructions, edits, and the branches and padding
//! between them. Each piece names the old address whose state it has, which is all that unwinding
//! and debug information need.

use crate::base::ids::{Addr, Span};
use crate::plan::{CopyIndex, FunctionPlan};
use crate::recover::Target;
use crate::x86::Condition;
use crate::x86::stack::Spills;

pub(crate) struct FunctionCode {
    pub(crate) parts: Vec<PartCode>,
    /// Where each copy's pieces are.
    pub(super) places: Vec<Place>,
}

#[derive(Default)]
pub(crate) struct PartCode {
    pub(crate) size: u32,
    pub(super) alignment: u32,
    /// Where in a cache line it must start, if its padding counts on that.
    pub(super) line_offset: Option<u32>,
    /// In address order, with no holes.
    pub(crate) pieces: Vec<Piece>,
    /// The landing pads in other parts, sorted, each with the piece at this one's end that leads there.
    pub(super) relays: Vec<(CopyIndex, usize)>,
    /// What is spilt from so many bytes into a piece on, in order.
    pub(super) spills: Vec<(usize, u32, Spills)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub(super) part: u32,
    pub(super) first_piece: u32,
    pub(super) end_piece: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    /// From the part's start.
    pub(crate) offset: u32,
    pub(crate) size: u32,
    /// The old code that it comes from: its bytes, what it replaces, or else the code that it
    /// follows or pads.
    pub(crate) origin: Addr,
    /// An old address at which registers and stack are as they are at its start.
    pub(crate) state: Addr,
    pub(crate) kind: PieceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PieceKind {
    /// The old bytes from `origin` on, so that addresses correspond one for one.
    Copied,
    Branch {
        condition: Option<Condition>,
        target: Label,
        near: bool,
    },
    /// The plan's edit with this number.
    Edit(u32),
    /// No-ops up to a multiple of `to`, if that is fewer than `room` bytes away.
    Alignment { to: u32, room: u32 },
    /// No-ops, as many as keep the branches behind them inside their windows.
    Padding,
    /// A byte that gives a landing pad or label an address of its own.
    Nop,
    /// A byte for a part that has no code.
    Trap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    Start(CopyIndex),
    /// The instruction of a copy that has this old address.
    Inside(CopyIndex, Addr),
    /// So many bytes into the first piece of a copy in another part.
    Past(CopyIndex, u32),
    Outside(Addr),
}

/// Where a label stands once its function is sized.
#[derive(Clone, Copy)]
pub(super) enum Spot {
    Own { part: u32, offset: u32 },
    Old(Addr),
}

impl Label {
    /// A copy's start, which is its block's old one if the copy stays in the old body.
    pub(crate) fn of(plan: &FunctionPlan<'_>, copy: CopyIndex) -> Self {
        match plan.old_body.holds(copy) {
            true => Self::Outside(plan.graph.blocks[plan.copies[copy].block].span.start),
            false => Self::Start(copy),
        }
    }

    /// What runs when something goes to an old address by value, as a table or label does.
    pub(crate) fn by_address(plan: &FunctionPlan<'_>, old: Addr) -> Self {
        Self::through_table(plan, None, old)
    }

    /// The same, for an entry of the relative table at `table` if there is one.
    pub(super) fn through_table(plan: &FunctionPlan<'_>, table: Option<Addr>, old: Addr) -> Self {
        match plan.graph.target_at(old) {
            Target::Block(block) => {
                let stub = plan.stubs.target_stub(table, block);
                match Self::of(plan, stub.unwrap_or(plan.primary(block))) {
                    // As a value it must not change at all.
                    Self::Outside(_) => Self::Outside(old),
                    start => start,
                }
            }
            Target::Inside(block, _)
                if (plan.graph.blocks[block].inner_targets.binary_search(&old)).is_ok() =>
            {
                Self::Inside(CopyIndex::original(block), old)
            }
            _ => Self::Outside(old),
        }
    }
}

impl FunctionCode {
    pub(crate) fn pieces_of(&self, copy: CopyIndex) -> &[Piece] {
        let place = self.places[copy];
        &self.parts[place.part as usize].pieces
            [place.first_piece as usize..place.end_piece as usize]
    }

    /// How far into its part a copy starts.
    pub(crate) fn offset_of(&self, copy: CopyIndex) -> u32 {
        let place = self.places[copy];
        self.parts[place.part as usize].offset_of(place.first_piece as usize)
    }

    #[inline]
    pub(super) fn spot_of(&self, label: Label) -> Spot {
        let own = |(part, piece): (usize, usize), past| Spot::Own {
            part: part as u32,
            offset: self.parts[part].offset_of(piece) + past,
        };
        match (self.locate(label), label) {
            (Some(place), Label::Past(_, bytes)) => own(place, bytes),
            (Some(place), _) => own(place, 0),
            (None, Label::Outside(old)) => Spot::Old(old),
            (None, _) => unreachable!("only an outside label has no place"),
        }
    }

    /// Where a copy goes on as the old code does from `old`, which is not at one of its branches.
    pub(super) fn spot_in(&self, copy: CopyIndex, old: Addr) -> Spot {
        let pieces = self.pieces_of(copy);
        let holds = |it: &&Piece| match it.kind {
            PieceKind::Copied => Span::sized(it.origin, it.size.into()).contains(old),
            _ => it.origin == old,
        };
        let offset = pieces
            .iter()
            .find(holds)
            .map(|it| it.offset + (old - it.origin) as u32);
        let is_before = |it: &&Piece| {
            it.origin < old && matches!(it.kind, PieceKind::Copied | PieceKind::Edit(_))
        };
        let behind = || pieces.iter().rfind(is_before).map(|it| it.offset + it.size);
        Spot::Own {
            part: self.places[copy].part,
            offset: offset.or_else(behind).unwrap_or(self.offset_of(copy)),
        }
    }

    /// The part and piece at which a label stands. The piece may be one past the last.
    pub(super) fn locate(&self, label: Label) -> Option<(usize, usize)> {
        let (copy, skipped) = match label {
            Label::Start(copy) | Label::Past(copy, _) => (copy, 0),
            Label::Inside(copy, old) => {
                let pieces = self.pieces_of(copy);
                (copy, pieces.partition_point(|piece| piece.origin < old))
            }
            Label::Outside(_) => return None,
        };
        let place = self.places[copy];
        Some((place.part as usize, place.first_piece as usize + skipped))
    }
}

impl PartCode {
    /// The offset of the part's relay to `pad`, if it has one.
    pub(crate) fn relay_to(&self, pad: CopyIndex) -> Option<u32> {
        let place = self.relays.binary_search_by_key(&pad, |it| it.0).ok()?;
        Some(self.offset_of(self.relays[place].1))
    }

    /// The offsets at which the spilt registers change, in order.
    pub(crate) fn spills(&self) -> impl Iterator<Item = (u32, Spills)> {
        (self.spills.iter()).map(|&(piece, bytes, spills)| (self.offset_of(piece) + bytes, spills))
    }

    /// The pieces of its relays, which belong to no copy.
    pub(crate) fn relay_pieces(&self) -> &[Piece] {
        let first = self.relays.iter().map(|&(_, piece)| piece).min();
        &self.pieces[first.unwrap_or(self.pieces.len())..]
    }

    fn offset_of(&self, piece: usize) -> u32 {
        let piece = self.pieces.get(piece);
        piece.map_or(self.size, |piece| piece.offset)
    }
}

impl Piece {
    /// The old addresses whose states it passes through. Only the function's own copied code has
    /// more than one.
    pub(crate) fn states(&self) -> Span {
        let is_linear = self.kind == PieceKind::Copied && self.state == self.origin;
        Span::sized(self.state, if is_linear { self.size.into() } else { 1 })
    }
}
