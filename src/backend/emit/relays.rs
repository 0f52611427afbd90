//! Jumps at the end of a part that lead to the landing pads in another, or in the old body.
//!
//! An exception table can name a base for its pads, but compilers write none unless asked, and
//! some personality routines cannot read one. So each table names only places in its own part.

use rustc_hash::FxHashSet;

use super::pieces::{FunctionCode, Label, Piece, PieceKind};
use crate::plan::{CopyIndex, FunctionPlan};
use crate::recover::Image;
use crate::x86::ENDBR64;

pub(super) fn add(image: &Image<'_>, plan: &FunctionPlan<'_>, code: &mut FunctionCode) {
    let frame = plan.graph.frame.as_ref();
    let Some(frame) = frame.filter(|it| it.lsda.is_some()) else {
        return;
    };
    for (number, part) in code.parts.iter_mut().enumerate() {
        let (mut has_relay, mut next) = (FxHashSet::default(), 0);
        // A relay unwinds as its pad does, and so may need one itself.
        while let Some(&piece) = part.pieces.get(next) {
            next += 1;
            for site in frame.call_sites_over(piece.states()) {
                let Some(block) = site.pad.and_then(|pad| plan.graph.pad_at(pad)) else {
                    continue;
                };
                let pad = CopyIndex::original(block);
                let stays = plan.old_body.holds(pad);
                if !stays && code.places[pad].part as usize == number || !has_relay.insert(pad) {
                    continue;
                }
                part.relays.push((pad, part.pieces.len()));
                let old = plan.graph.blocks[block].span;
                let piece = |kind, state, size| Piece {
                    offset: 0,
                    size,
                    origin: state,
                    state,
                    kind,
                };
                // The unwinder comes by an indirect jump, so the pad's `endbr64` moves to the relay.
                let endbr = match image.bytes(old).starts_with(&ENDBR64) {
                    true => ENDBR64.len() as u32,
                    false => 0,
                };
                (part.pieces)
                    .extend((endbr > 0).then(|| piece(PieceKind::Copied, old.start, endbr)));
                let jump = PieceKind::Branch {
                    condition: None,
                    target: match stays {
                        true => Label::Outside(old.start + endbr.into()),
                        false => Label::Past(pad, endbr),
                    },
                    near: true,
                };
                part.pieces.push(piece(jump, old.start + endbr.into(), 0));
            }
        }
        part.relays.sort_unstable();
    }
}
