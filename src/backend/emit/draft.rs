//! A function's bytes as far as they depend on no address, and the fields that do.
//!
//! A draft is smaller than the pieces and references that it is made from, and is made while
//! those are still in the cache.

use rustc_hash::FxHashMap;

use super::pieces::{FunctionCode, Label, PieceKind, Spot};
use crate::base::ids::{Addr, OutAddr, Span, partition_point_near};
use crate::plan::{CopyIndex, FunctionPlan};
use crate::recover::{Image, JumpTable, Reference, TableKind};
use crate::x86::{self, Aim, Displacement, FieldKind, encode};

pub(super) const TABLE_ENTRY_SIZE: u64 = 4;

pub(crate) struct Draft {
    pub(super) parts: Vec<PartDraft>,
    /// Where the entries of the copied tables lead, table by table.
    pub(super) table_entries: Vec<Spot>,
}

pub(super) struct PartDraft {
    pub(super) bytes: Vec<u8>,
    pub(super) links: Vec<Link>,
    pub(super) operands: Vec<Operand>,
}

/// 32 bits that count from `end`, the end of their instruction, which is `rest` bytes behind them.
#[derive(Clone, Copy)]
pub(super) enum Link {
    /// To another part of the function.
    Own {
        end: u32,
        rest: u8,
        part: u32,
        offset: u32,
    },
    /// A call or a branch to an old address.
    Transfer {
        end: u32,
        old: Addr,
    },
    Fixed {
        end: u32,
        rest: u8,
        address: OutAddr,
    },
    Counters {
        end: u32,
        rest: u8,
        offset: u32,
    },
    PrefetchTarget {
        end: u32,
        number: u32,
    },
    SideEntry {
        end: u32,
        number: u32,
    },
}

/// One that names code or a jump table.
pub(super) struct Operand {
    /// That of its instruction.
    pub(super) offset: u32,
    pub(super) reference: Reference,
    /// If it points into a table, how far into the function's new ones.
    pub(super) in_tables: Option<u64>,
}

impl Draft {
    pub(crate) fn of(image: &Image<'_>, plan: &FunctionPlan<'_>, code: &FunctionCode) -> Self {
        let (mut table_entries, mut table_users) = (Vec::new(), FxHashMap::default());
        for table in &plan.graph.tables {
            if let TableKind::Relative { users, .. } = &table.kind {
                let offset = table_entries.len() as u64 * TABLE_ENTRY_SIZE;
                table_users.extend(users.iter().map(|&user| (user, (table.address, offset))));
            }
            let label = |old| Label::through_table(plan, Some(table.address), old);
            table_entries.extend(copied_entries(table).map(|old| code.spot_of(label(old))));
        }
        let mut drafter = Drafter {
            image,
            plan,
            code,
            next_reference: 0,
            table_users,
            links: Vec::with_capacity(plan.graph.references.len() + plan.copies.len()),
            operands: Vec::new(),
        };
        Self {
            parts: (0..code.parts.len()).map(|it| drafter.part(it)).collect(),
            table_entries,
        }
    }

    /// The offsets in a part at which its direct calls and jumps to other functions end.
    pub(crate) fn transfer_ends(&self, part: usize) -> impl Iterator<Item = u32> {
        (self.parts[part].links.iter()).filter_map(|link| match *link {
            Link::Transfer { end, .. } => Some(end),
            _ => None,
        })
    }
}

/// The old targets of the entries that a table's copy has.
pub(super) fn copied_entries(table: &JumpTable) -> impl Iterator<Item = Addr> {
    let (targets, overrun) = match &table.kind {
        TableKind::Relative { overrun, .. } => (&table.targets[..], &overrun[..]),
        TableKind::Absolute => Default::default(),
    };
    targets.iter().chain(overrun).copied()
}

struct Drafter<'a, 'data> {
    image: &'a Image<'data>,
    plan: &'a FunctionPlan<'data>,
    code: &'a FunctionCode,
    /// The first that the last copied piece did not reach.
    next_reference: usize,
    /// For each instruction that points into a table, the table's old address and new offset.
    table_users: FxHashMap<Addr, (Addr, u64)>,
    links: Vec<Link>,
    operands: Vec<Operand>,
}

impl Drafter<'_, '_> {
    fn part(&mut self, number: usize) -> PartDraft {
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
                PieceKind::Edit(edit) => {
                    let code = &self.plan.edits.get(edit).code;
                    out.copy_from_slice(&code.bytes);
                    (code.displacements.iter()).for_each(|it| self.note_aim(it, piece.offset));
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
                        spot => self.link_to(spot, end, 0),
                    }
                    encode::write_branch(out, condition, near, distance);
                }
                PieceKind::Alignment { .. } | PieceKind::Padding | PieceKind::Nop => {
                    encode::write_nops(out)
                }
                PieceKind::Trap => out.fill(x86::INT3),
            }
        }
        PartDraft {
            bytes,
            // A copy has no spare room.
            links: self.links.clone(),
            operands: std::mem::take(&mut self.operands),
        }
    }

    fn link_to(&mut self, spot: Spot, end: u32, rest: u8) {
        self.links.push(match spot {
            Spot::Own { part, offset } => Link::Own {
                end,
                rest,
                part,
                offset,
            },
            Spot::Old(old) => Link::Transfer { end, old },
        });
    }

    /// For an edit that starts at `offset`.
    fn note_aim(&mut self, displacement: &Displacement, offset: u32) {
        let (end, rest) = (offset + displacement.end, displacement.rest);
        match displacement.aim {
            Aim::Fixed(address) => self.links.push(Link::Fixed { end, rest, address }),
            Aim::Counters(offset) => self.links.push(Link::Counters { end, rest, offset }),
            Aim::PrefetchTarget(number) => self.links.push(Link::PrefetchTarget { end, number }),
            Aim::SideEntry(number) => self.links.push(Link::SideEntry { end, number }),
            Aim::Copy(index) => {
                let label = Label::Start(CopyIndex::new(index as usize));
                self.link_to(self.code.spot_of(label), end, rest);
            }
        }
    }

    /// For the code from `old`, which now starts at `offset`.
    fn note_references(&mut self, old: Span, offset: u32) {
        let references = &self.plan.graph.references;
        // As a rule a piece takes up where the one before it ended.
        let is_before = |reference: &Reference| reference.instruction < old.start;
        self.next_reference = partition_point_near(references, self.next_reference, is_before);
        let rest = &references[self.next_reference..];
        for &reference in rest.iter().take_while(|it| it.instruction < old.end) {
            self.next_reference += 1;
            let offset = offset + (reference.instruction - old.start) as u32;
            let (end, target) = (offset + u32::from(reference.length), reference.target);
            if reference.is_transfer() {
                self.links.push(Link::Transfer { end, old: target });
                continue;
            }
            let table = self.table_users.get(&reference.instruction);
            let in_tables = table.map(|&(old, new)| new.wrapping_add(target - old));
            if in_tables.is_some() || self.image.is_code(target) {
                self.operands.push(Operand {
                    offset,
                    reference,
                    in_tables,
                });
            } else if let Some((field, FieldKind::Relative)) = reference.field {
                let (rest, address) = (reference.length - field - 4, target.unmoved());
                self.links.push(Link::Fixed { end, rest, address });
            }
        }
    }
}
