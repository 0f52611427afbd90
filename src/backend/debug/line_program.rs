//! Encoding a line table.
//!
//! Behind a header that lists the files comes a program for a state machine, which yields the rows.
//! We keep the header and write the program anew.

use gimli::{LineProgramHeader, Section as _, constants};

use super::buffer::Buffer;
use super::rows::Row;
use super::{Problem, Result, Unit, file_table};
use crate::format::elf::{Reader, write_sleb};

/// The old header with the files `added`, for a program of `size` bytes.
pub(super) fn header<'a>(
    unit: Unit<'a>,
    old: &LineProgramHeader<Reader<'a>>,
    added: &[&file_table::Source],
    size: usize,
    strings: &mut Vec<u8>,
) -> Result<Buffer> {
    if old.minimum_instruction_length() != 1
        || old.opcode_base() <= constants::DW_LNS_fixed_advance_pc.0
    {
        return Err(Problem::Unsupported("a line table is not made for x86"));
    }
    let section = *unit.dwarf.debug_line.reader();
    let start = old.offset().0 + usize::from(old.format().initial_length_size());
    let rest = &section[start..old.raw_program_buf().offset_from(section)];
    let mut out = Buffer::default();
    let length = out.open(old.format());
    let first = out.bytes.len();
    if added.is_empty() {
        out.bytes.extend(rest);
    } else {
        // The version and maybe two sizes; the length of the rest; the opcodes' meaning; the files.
        let (word, length_at) = (
            old.format().word_size(),
            if old.version() < 5 { 2 } else { 4 },
        );
        let opcodes = old.standard_opcode_lengths();
        let mut tail = Buffer::default();
        tail.bytes.extend(
            &section[start + length_at + usize::from(word)
                ..opcodes.offset_from(section) + opcodes.len()],
        );
        file_table::write(unit, old, added, &mut tail, strings)?;
        out.bytes.extend(&rest[..length_at]);
        out.number(tail.bytes.len() as u64, word);
        out = Buffer::join(vec![out, tail]);
    }
    let total = out.bytes.len() - first + size;
    length.set(&mut out.bytes, total as u64)?;
    Ok(out)
}

/// Writes sequences, none of which depends on those before it.
pub(super) struct Writer<'a> {
    out: Buffer,
    header: &'a LineProgramHeader<Reader<'a>>,
    state: Row,
}

impl<'a> Writer<'a> {
    pub(super) fn new(header: &'a LineProgramHeader<Reader<'a>>) -> Self {
        Self {
            out: Buffer::default(),
            header,
            state: Row::default(),
        }
    }

    /// What has been written since the last call.
    pub(super) fn take(&mut self) -> Vec<u8> {
        let bytes = self.out.bytes.clone();
        self.out.bytes.clear();
        bytes
    }

    pub(super) fn last_row(&self) -> &Row {
        &self.state
    }

    pub(super) fn start_sequence(&mut self, address: u64) {
        let set_address = [0, 9, constants::DW_LNE_set_address.0];
        self.out.bytes.extend(set_address);
        self.out.number(address, 8);
        self.state = Row {
            address,
            // GNU addr2line takes the default file of DWARF 5 to be another, so it is always set.
            file: u32::MAX,
            line: 1,
            is_statement: self.header.default_is_stmt(),
            ..Row::default()
        };
    }

    fn op(&mut self, op: gimli::DwLns, operand: u64) {
        self.out.bytes.push(op.0);
        self.out.uleb(operand);
    }

    pub(super) fn end_sequence(&mut self, address: u64) {
        self.op(constants::DW_LNS_advance_pc, address - self.state.address);
        self.out
            .bytes
            .extend([0, 1, constants::DW_LNE_end_sequence.0]);
    }

    pub(super) fn row(&mut self, row: Row) {
        let last = std::mem::replace(&mut self.state, row);
        if row.file != last.file {
            self.op(constants::DW_LNS_set_file, row.file.into());
        }
        if row.column != last.column {
            self.op(constants::DW_LNS_set_column, row.column.into());
        }
        if row.discriminator != 0 {
            let operand = gimli::leb128::write::Leb128::unsigned(row.discriminator.into());
            self.out.bytes.extend([
                0,
                operand.bytes().len() as u8 + 1,
                constants::DW_LNE_set_discriminator.0,
            ]);
            self.out.bytes.extend(operand.bytes());
        }
        for (is_wanted, op) in [
            (
                row.is_statement != last.is_statement,
                constants::DW_LNS_negate_stmt,
            ),
            (row.basic_block, constants::DW_LNS_set_basic_block),
            (row.prologue_end, constants::DW_LNS_set_prologue_end),
            (row.epilogue_begin, constants::DW_LNS_set_epilogue_begin),
        ] {
            if is_wanted {
                self.out.bytes.push(op.0);
            }
        }

        let (mut bytes, mut lines) = (
            row.address - last.address,
            i64::from(row.line) - i64::from(last.line),
        );
        if self.special(0, lines).is_none() && lines != 0 {
            self.out.bytes.push(constants::DW_LNS_advance_line.0);
            write_sleb(&mut self.out.bytes, std::mem::take(&mut lines));
        }
        if self.special(bytes, lines).is_none() && bytes != 0 {
            self.op(constants::DW_LNS_advance_pc, std::mem::take(&mut bytes));
        }
        let op = self
            .special(bytes, lines)
            .unwrap_or(constants::DW_LNS_copy.0);
        self.out.bytes.push(op);
    }

    /// The one byte that advances both address and line and makes a row, if there is one.
    fn special(&self, bytes: u64, lines: i64) -> Option<u8> {
        let range = self.header.line_range();
        let line = u8::try_from(lines - i64::from(self.header.line_base()))
            .ok()
            .filter(|&it| it < range)?;
        let address = u8::try_from(bytes).ok()?.checked_mul(range)?;
        address
            .checked_add(line)?
            .checked_add(self.header.opcode_base())
    }
}
