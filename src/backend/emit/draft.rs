//! A part's bytes as far as they depend on no address, and the fields that do.
//!
//! A draft is smaller than the pieces and references that it is made from, and is made while
//! those are still in the cache.

use rustc_hash::FxHashSet;

use super::{FunctionCode, PieceKind, Spot};
use crate::base::ids::{Addr, Span, partition_point_near};
use crate::plan::FunctionPlan;
use crate::recover::{Image, Reference, TableKind};
use crate::x86::{self, FieldKind, encode};

#[derive(Default)]
pub(super) struct Draft {
    /// Probes are left as zeros.
    pub(super) bytes: Vec<u8>,
    pub(super) links: Vec<Link>,
    /// The operands that name code or a jump table, each with its instruction's offset.
    pub(super) operands: Vec<(u32, Reference)>,
}

/// 32 bits that count from `end`, which is the end of their instruction.
#[derive(Clone, Copy)]
pub(super) enum Link {
    /// A branch to another part of the function.
    Branch { end: u32, part: u32, offset: u32 },
    /// A call or a branch to an old address.
    Transfer { end: u32, old: Addr },
    /// An operand that is followed by `rest` bytes of its instruction.
    Data { end: u32, rest: u8, address: Addr },
}

/// One for each part of `code`, which must have been sized.
pub(super) fn drafts(
    image: &Image<'_>,
    plan: &FunctionPlan<'_>,
    code: &FunctionCode,
) -> Vec<Draft> {
    let table_users = plan
        .graph
        .tables
        .iter()
        .flat_map(|table| match &table.kind {
            TableKind::Relative { users, .. } => &users[..],
            TableKind::Absolute => &[],
        });
    let mut drafter = Drafter {
        image,
        code,
        references: &plan.graph.references,
        next_reference: 0,
        table_users: table_users.copied().collect(),
        links: Vec::with_capacity(plan.graph.references.len() + plan.copies.len()),
        operands: Vec::new(),
    };
    (0..code.parts.len()).map(|it| drafter.part(it)).collect()
}

struct Drafter<'a, 'data> {
    image: &'a Image<'data>,
    code: &'a FunctionCode,
    references: &'a [Reference],
    /// The first that the last copied piece did not reach.
    next_reference: usize,
    table_users: FxHashSet<Addr>,
    links: Vec<Link>,
    operands: Vec<(u32, Reference)>,
}

impl Drafter<'_, '_> {
    fn part(&mut self, number: usize) -> Draft {
        let own = &self.code.parts[number];
        let mut bytes = vec![0; own.size as usize];
        self.links.clear();
        for piece in &own.pieces {
            let end = piece.offset + piece.size;
            let out = &mut bytes[piece.offset as usize..end as usize];
            match piece.kind {
                PieceKind::Copied => {
                    let old = Span::sized(piece.origin, piece.size.into());
                    out.copy_from_slice(self.image.bytes(old));
                    self.note_references(old, piece.offset);
                }
                PieceKind::SlotCall(address) => {
                    out[..2].copy_from_slice(&encode::CALL_THROUGH_SLOT);
                    self.links.push(Link::Data {
                        end,
                        rest: 0,
                        address,
                    });
                }
                PieceKind::Branch {
                    condition,
                    target,
                    near,
                } => {
                    let mut distance = 0;
                    match self.code.spot_of(target) {
                        Spot::Own { part, offset } if part as usize == number => {
                            distance = offset.wrapping_sub(end) as i32;
                        }
                        Spot::Own { part, offset } => {
                            self.links.push(Link::Branch { end, part, offset });
                        }
                        Spot::Old(old) => self.links.push(Link::Transfer { end, old }),
                    }
                    encode::write_branch(out, condition, near, distance);
                }
                PieceKind::Alignment { .. } | PieceKind::Padding | PieceKind::Nop => {
                    encode::write_nops(out)
                }
                PieceKind::Trap => out.fill(x86::INT3),
                PieceKind::Probe(_) => {}
            }
        }
        Draft {
            bytes,
            // A copy has no spare room.
            links: self.links.clone(),
            operands: std::mem::take(&mut self.operands),
        }
    }

    /// For the code from `old`, which now starts at `offset`.
    fn note_references(&mut self, old: Span, offset: u32) {
        // As a rule a piece takes up where the one before it ended.
        let is_before = |reference: &Reference| reference.instruction < old.start;
        self.next_reference = partition_point_near(self.references, self.next_reference, is_before);
        let rest = &self.references[self.next_reference..];
        for reference in rest.iter().take_while(|it| it.instruction < old.end) {
            self.next_reference += 1;
            let start = offset + (reference.instruction - old.start) as u32;
            let (end, address) = (start + u32::from(reference.length), reference.target);
            if reference.is_transfer() {
                self.links.push(Link::Transfer { end, old: address });
            } else if self.table_users.contains(&reference.instruction)
                || self.image.is_code(address)
            {
                self.operands.push((start, *reference));
            } else if let Some((field, FieldKind::Relative)) = reference.field {
                let rest = reference.length - field - 4;
                self.links.push(Link::Data { end, rest, address });
            }
        }
    }
}
