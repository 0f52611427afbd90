//! A part's call-frame program: the old rows, in the new order.

use std::borrow::Cow;

use gimli::{DwCfa, Register, X86_64, constants};

use crate::backend::emit::{PartCode, PieceKind};
use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::{Cfa, Row, Rule};
use crate::format::elf::{write_sleb, write_uleb};
use crate::plan::Edits;
use crate::recover::Frame;
use crate::x86::stack::Spills;

/// Offsets are stored unscaled, so that any offset of the input can be written.
pub(crate) const DATA_ALIGNMENT: i64 = -1;
/// The program of our CIEs, which gives [`Row::at_entry`].
pub(crate) const CIE_PROGRAM: [u8; 5] = [
    constants::DW_CFA_def_cfa.0,
    7,
    8,
    constants::DW_CFA_offset.0 | 16,
    8,
];

pub(crate) fn program_for(frame: &Frame<'_>, part: &PartCode, edits: &Edits) -> Vec<u8> {
    let initial = Row::at_entry();
    let mut writer = Writer::new(&initial);
    // The old addresses at which the writer's row holds.
    let mut current = Span::default();
    let (mut changes, mut spills) = (part.spills().peekable(), Spills::default());
    for piece in part.pieces.iter().filter(|piece| piece.size > 0) {
        while let Some((_, now)) = changes.next_if(|it| it.0 <= piece.offset) {
            (spills, current) = (now, Span::default());
        }
        let states = piece.states();
        let mut at = states.start;
        while at < states.end {
            if !current.contains(at) {
                let index = frame.row_index(at);
                let (start, row) = &frame.rows[index];
                let end = frame
                    .rows
                    .get(index + 1)
                    .map_or(Addr(u64::MAX), |next| next.0);
                current = Span::new(*start, end);
                writer.change(
                    piece.offset + (at - states.start) as u32,
                    with_spills(row, spills),
                );
            }
            at = current.end;
        }
        if let PieceKind::Edit(edit) = piece.kind {
            let depths = edits.get(edit).code.depths.iter().copied();
            writer.follow_stack(piece.offset, depths);
            while let Some((offset, now)) = changes.next_if(|it| it.0 < piece.offset + piece.size) {
                spills = now;
                writer.change(offset, with_spills(frame.row_at(piece.state), spills));
            }
        }
    }
    writer.out
}

/// A register that the frame has saved for its own caller needs no other rule.
fn with_spills<'a, 'data>(row: &'a Row<'data>, spills: Spills) -> Cow<'a, Row<'data>> {
    let (Cfa::Offset(X86_64::RSP, cfa), false) = (row.cfa, spills.is_empty()) else {
        return Cow::Borrowed(row);
    };
    let added =
        (spills.iter()).map(|(register, below)| (register, Rule::Offset(-cfa - i64::from(below))));
    let mut rules = Vec::from_iter(row.rules.iter().copied().chain(added));
    rules.sort_by_key(|it| it.0);
    rules.dedup_by_key(|it| it.0);
    Cow::Owned(Row {
        rules: rules.into(),
        ..*row
    })
}

/// For code that saves no register for its caller. `depths` are as for [`Writer::follow_stack`].
pub(super) fn program_for_plain(depths: impl IntoIterator<Item = (u32, i32)>) -> Vec<u8> {
    let initial = Row::at_entry();
    let mut writer = Writer::new(&initial);
    writer.follow_stack(0, depths);
    writer.out
}

struct Writer<'a, 'data> {
    out: Vec<u8>,
    initial: &'a Row<'data>,
    row: Cow<'a, Row<'data>>,
    offset: u32,
}

impl<'a, 'data> Writer<'a, 'data> {
    fn new(initial: &'a Row<'data>) -> Self {
        Self {
            out: Vec::new(),
            initial,
            row: Cow::Borrowed(initial),
            offset: 0,
        }
    }

    /// From each offset past `start` on, the stack pointer is so many bytes below the row's.
    fn follow_stack(&mut self, start: u32, depths: impl IntoIterator<Item = (u32, i32)>) {
        if let Cfa::Offset(X86_64::RSP, cfa) = self.row.cfa {
            for (offset, depth) in depths {
                self.advance(start + offset);
                self.op(
                    constants::DW_CFA_def_cfa_offset,
                    &[cfa.wrapping_add(depth.into()) as u64],
                );
            }
        }
    }

    fn change(&mut self, offset: u32, row: Cow<'a, Row<'data>>) {
        let old = std::mem::replace(&mut self.row, Cow::Borrowed(self.initial));
        if !std::ptr::eq(&*old, &*row) && old != row {
            self.advance(offset);
            self.write_difference(&old, &row);
        }
        self.row = row;
    }

    fn write_difference(&mut self, old: &Row<'data>, row: &Row<'data>) {
        if old.cfa != row.cfa {
            self.define_cfa(old.cfa, row.cfa);
        }
        if old.args_size != row.args_size {
            self.op(constants::DW_CFA_GNU_args_size, &[row.args_size]);
        }
        if old.rules == row.rules {
            return;
        }
        let rule_in = |row: &Row<'data>, register| {
            row.rules
                .iter()
                .find(|rule| rule.0 == register)
                .map(|rule| rule.1)
        };
        for &(register, _) in old
            .rules
            .iter()
            .filter(|rule| rule_in(row, rule.0).is_none())
        {
            match (rule_in(self.initial, register), register.0) {
                (Some(_), _) => self.define_rule(register, Rule::Undefined),
                (None, number @ 0..64) => self.out.push(constants::DW_CFA_restore.0 | number as u8),
                (None, number) => self.op(constants::DW_CFA_restore_extended, &[number.into()]),
            }
        }
        for &(register, rule) in row
            .rules
            .iter()
            .filter(|rule| rule_in(old, rule.0) != Some(rule.1))
        {
            self.define_rule(register, rule);
        }
    }

    fn op(&mut self, op: DwCfa, operands: &[u64]) {
        self.out.push(op.0);
        operands
            .iter()
            .for_each(|&operand| write_uleb(&mut self.out, operand));
    }

    fn advance(&mut self, offset: u32) {
        let delta = offset - std::mem::replace(&mut self.offset, offset);
        let (op, size) = match delta {
            0 => return,
            1..0x40 => (constants::DW_CFA_advance_loc.0 | delta as u8, 0),
            0x40..0x100 => (constants::DW_CFA_advance_loc1.0, 1),
            0x100..0x1_0000 => (constants::DW_CFA_advance_loc2.0, 2),
            _ => (constants::DW_CFA_advance_loc4.0, 4),
        };
        self.out.push(op);
        self.out.extend(&delta.to_le_bytes()[..size]);
    }

    fn define_cfa(&mut self, old: Cfa<'_>, new: Cfa<'_>) {
        match (old, new) {
            (_, Cfa::Expression(expression)) => {
                self.op(
                    constants::DW_CFA_def_cfa_expression,
                    &[expression.len() as u64],
                );
                self.out.extend(expression);
            }
            (_, Cfa::Offset(register, offset @ ..0)) => {
                self.signed(constants::DW_CFA_def_cfa_sf, register, offset)
            }
            (Cfa::Offset(same, _), Cfa::Offset(register, offset)) if same == register => {
                self.op(constants::DW_CFA_def_cfa_offset, &[offset as u64]);
            }
            (_, Cfa::Offset(register, offset)) => self.op(
                constants::DW_CFA_def_cfa,
                &[register.0.into(), offset as u64],
            ),
        }
    }

    fn define_rule(&mut self, register: Register, rule: Rule<'_>) {
        let number = u64::from(register.0);
        match rule {
            Rule::Undefined => self.op(constants::DW_CFA_undefined, &[number]),
            Rule::SameValue => self.op(constants::DW_CFA_same_value, &[number]),
            Rule::Offset(offset @ ..=0) if number < 64 => {
                self.op(
                    DwCfa(constants::DW_CFA_offset.0 | number as u8),
                    &[offset.unsigned_abs()],
                );
            }
            Rule::Offset(offset) => {
                self.signed(constants::DW_CFA_offset_extended_sf, register, offset)
            }
            Rule::ValOffset(offset) => {
                self.signed(constants::DW_CFA_val_offset_sf, register, offset)
            }
            Rule::Register(other) => self.op(constants::DW_CFA_register, &[number, other.0.into()]),
            Rule::Expression(expression) | Rule::ValExpression(expression) => {
                let op = match rule {
                    Rule::Expression(_) => constants::DW_CFA_expression,
                    _ => constants::DW_CFA_val_expression,
                };
                self.op(op, &[number, expression.len() as u64]);
                self.out.extend(expression);
            }
        }
    }

    fn signed(&mut self, op: DwCfa, register: Register, offset: i64) {
        self.op(op, &[register.0.into()]);
        write_sleb(&mut self.out, offset.wrapping_div(DATA_ALIGNMENT));
    }
}
