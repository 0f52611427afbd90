//! Giving each branch its shortest form: all start short, and grow until every one reaches.
//!
//! A branch that leaves its part is always long, so a part's size does not depend on its address.

use super::{FunctionCode, PartCode, PieceKind};
use crate::x86::{Condition, encode};

/// Each round may grow only one branch. Past this many, all that are left grow at once, which
/// keeps the time linear.
const MAX_ROUNDS: usize = 48;

pub(super) fn relax(code: &mut FunctionCode) {
    for number in 0..code.parts.len() {
        // The branches that may stay short, each with the piece that it goes to.
        let mut short = Vec::new();
        for index in 0..code.parts[number].pieces.len() {
            if let PieceKind::Branch {
                condition, target, ..
            } = code.parts[number].pieces[index].kind
            {
                match code.locate(target) {
                    Some((part, piece))
                        if part == number && condition != Some(Condition::Transaction) =>
                    {
                        short.push((index, piece))
                    }
                    _ => grow(&mut code.parts[number], index),
                }
            }
        }
        let part = &mut code.parts[number];
        for round in 0.. {
            assign_offsets(part);
            let before = short.len();
            short.retain(|&(index, target)| {
                let distance =
                    i64::from(part.offset_of(target)) - i64::from(part.offset_of(index + 1));
                let stays = round < MAX_ROUNDS && i8::try_from(distance).is_ok();
                if !stays {
                    grow(part, index);
                }
                stays
            });
            if short.len() == before {
                break;
            }
        }
    }
}

fn grow(part: &mut PartCode, index: usize) {
    if let PieceKind::Branch { near, .. } = &mut part.pieces[index].kind {
        *near = true;
    }
}

fn assign_offsets(part: &mut PartCode) {
    let mut offset = 0;
    for piece in &mut part.pieces {
        piece.offset = offset;
        match piece.kind {
            PieceKind::Branch {
                condition, near, ..
            } => piece.size = encode::branch_size(condition, near),
            PieceKind::Alignment(alignment) => {
                piece.size = offset.next_multiple_of(alignment) - offset
            }
            PieceKind::Copied
            | PieceKind::SlotCall(_)
            | PieceKind::Nop
            | PieceKind::Trap
            | PieceKind::Probe(_) => {}
        }
        offset += piece.size;
    }
    part.size = offset;
}
