//! A unit's line table.
//!
//! Behind a header that lists the files comes a program for a state machine. It yields *rows*,
//! each of which gives the source position from its address to the next row's, in *sequences* of
//! rising addresses. We keep the header and write the program anew.

use gimli::{ColumnType, LineProgramHeader, Range, Section as _, UnitOffset, constants};

use super::breakpoints::{self, Stop};
use super::buffer::Buffer;
use super::moves::{Fragment, Moves, Role};
use super::{Problem, Result, Unit};
use crate::elf::{Reader, write_sleb};

#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    pub(super) address: u64,
    pub(super) file: u32,
    pub(super) line: u32,
    column: u32,
    discriminator: u32,
    /// Whether a breakpoint on the line may go here.
    pub(super) is_statement: bool,
    basic_block: bool,
    prologue_end: bool,
    epilogue_begin: bool,
}

/// A row of the new table.
pub(super) struct PlacedRow {
    pub(super) row: Row,
    pub(super) old_address: u64,
    pub(super) role: Role,
    /// If a sequence starts here, where the one before it ends.
    previous_end: Option<u64>,
}

struct Sequence {
    rows: Vec<Row>,
    /// For each row, the last one up to it that has a line.
    last_with_line: Vec<usize>,
    range: Range,
}

/// The new table, and the places that need a scope of their own for breakpoints to work.
pub(super) fn update(
    unit: Unit<'_>,
    scopes: impl FnOnce() -> Result<Vec<(Range, UnitOffset)>> + Send,
    moves: &Moves,
) -> Result<Option<(Buffer, Vec<Stop>)>> {
    let Some(program) = &unit.line_program else {
        return Ok(None);
    };
    let (placed, scopes) = rayon::join(
        || read(program.clone()).map(|old| place_all(&old, moves)),
        scopes,
    );
    let (mut rows, end) = placed?;
    let stops = breakpoints::preserve(&mut rows, &scopes?);
    let section = unit.dwarf.debug_line.reader().slice();
    Ok(Some((write(program.header(), section, &rows, end)?, stops)))
}

/// The new rows in order, and where the last sequence ends.
fn place_all(sequences: &[Sequence], moves: &Moves) -> (Vec<PlacedRow>, u64) {
    let mut runs = Vec::new();
    for sequence in sequences {
        let unmoved = moves
            .unmoved(sequence.range)
            .map(|range| Fragment::in_place(range, Role::Primary));
        runs.extend(
            unmoved
                .chain(moves.moved(sequence.range))
                .chain(moves.old_entries(sequence.range))
                .map(|fragment| (fragment, sequence)),
        );
    }
    runs.sort_by_key(|(fragment, _)| fragment.new.begin);

    let (mut rows, mut end) = (
        Vec::with_capacity(sequences.iter().map(|it| it.rows.len()).sum::<usize>() + runs.len()),
        0,
    );
    let mut last_row = None;
    for (fragment, sequence) in runs {
        let first = rows.len();
        let continues = end == fragment.new.begin;
        last_row = place(
            sequence,
            fragment,
            last_row.filter(|_| continues),
            &mut rows,
        );
        // gdb passes over a row that repeats the line before it, unless it starts a sequence.
        let position = |it: &PlacedRow| (it.row.file, it.row.line);
        let repeats = |(before, new): (&[PlacedRow], &[PlacedRow])| {
            before.last().zip(new.first()).is_some_and(|(before, new)| {
                new.row.is_statement
                    && new.row.address == fragment.new.begin
                    && position(before) == position(new)
            })
        };
        if !continues || repeats(rows.split_at(first)) {
            rows[first].previous_end = Some(end);
        }
        end = fragment.new.end;
    }
    (rows, end)
}

fn read(program: gimli::IncompleteLineProgram<Reader<'_>>) -> Result<Vec<Sequence>> {
    let (mut sequences, mut rows) = (Vec::new(), Vec::<Row>::new());
    let mut machine = program.rows();
    while let Some((_, row)) = machine.next_row()? {
        if !row.end_sequence() {
            rows.push(Row {
                address: row.address(),
                file: row.file_index() as u32,
                line: row.line().map_or(0, |line| line.get() as u32),
                column: match row.column() {
                    ColumnType::LeftEdge => 0,
                    ColumnType::Column(column) => column.get() as u32,
                },
                discriminator: row.discriminator() as u32,
                is_statement: row.is_stmt(),
                basic_block: row.basic_block(),
                prologue_end: row.prologue_end(),
                epilogue_begin: row.epilogue_begin(),
            });
            continue;
        }
        let rows = std::mem::take(&mut rows);
        // Linkers point the sequences of discarded code at 0.
        if let Some(begin @ 1..) = rows.first().map(|first| first.address) {
            let last_with_line = rows.iter().enumerate().scan(0, |last, (index, row)| {
                *last = if row.line == 0 { *last } else { index };
                Some(*last)
            });
            sequences.push(Sequence {
                last_with_line: last_with_line.collect(),
                range: Range {
                    begin,
                    end: row.address(),
                },
                rows,
            });
        }
    }
    Ok(sequences)
}

/// Adds the rows for one fragment. `current` is the old row that is in force where it starts, and
/// the one in force at its end is returned.
fn place<'a>(
    sequence: &'a Sequence,
    fragment: Fragment,
    current: Option<&Row>,
    out: &mut Vec<PlacedRow>,
) -> Option<&'a Row> {
    let (rows, old) = (&sequence.rows, fragment.old);
    let mut add = |row: Row, address| {
        out.push(PlacedRow {
            row: Row { address, ..row },
            old_address: row.address,
            role: fragment.role,
            previous_end: None,
        })
    };
    let covering = rows.partition_point(|row| row.address <= old.begin) - 1;
    let own = match fragment.role {
        Role::Filler => &[],
        _ => {
            let rest = &rows[rows.partition_point(|row| row.address < old.begin)..];
            &rest[..rest.partition_point(|row| row.address < old.end)]
        }
    };
    let starts_with_row = own.first().is_some_and(|row| row.address == old.begin);
    let is_in_force = |index: usize| current.is_some_and(|row| std::ptr::eq(row, &rows[index]));
    let resumed = |index: usize| Row {
        is_statement: false,
        basic_block: false,
        prologue_end: false,
        epilogue_begin: false,
        ..rows[index]
    };
    // For a row with no line, gdb shows the line before it. So that one must come along.
    let named = sequence.last_with_line[covering];
    let follows_named = (named..=covering).rev().take(2).any(is_in_force);
    if rows[named].address < old.begin && named != covering && !follows_named {
        add(resumed(named), fragment.new.begin);
    }
    if !starts_with_row && !is_in_force(covering) {
        add(resumed(covering), fragment.new.begin);
    }
    for row in own {
        add(*row, fragment.start_of(row.address));
    }
    own.last().or(Some(&rows[covering]))
}

fn write(
    header: &LineProgramHeader<Reader<'_>>,
    section: &[u8],
    rows: &[PlacedRow],
    end: u64,
) -> Result<Buffer> {
    if header.minimum_instruction_length() != 1
        || header.opcode_base() <= constants::DW_LNS_fixed_advance_pc.0
    {
        return Err(Problem::Unsupported("a line table is not made for x86"));
    }
    let initial = Row {
        file: 1,
        line: 1,
        is_statement: header.default_is_stmt(),
        ..Row::default()
    };
    let mut writer = Writer {
        out: Buffer::default(),
        header,
        state: initial,
    };
    let length = writer.out.open(header.format());
    let start = header.offset().0 + usize::from(header.format().initial_length_size());
    let program = header
        .raw_program_buf()
        .offset_from(crate::elf::reader(section));
    writer.out.bytes.extend(&section[start..program]);
    for (index, placed) in rows.iter().enumerate() {
        if let Some(previous_end) = placed.previous_end {
            if index > 0 {
                writer.end_sequence(previous_end);
            }
            writer
                .out
                .bytes
                .extend([0, 9, constants::DW_LNE_set_address.0]);
            writer.out.number(placed.row.address, 8);
            // GNU addr2line takes the default file of DWARF 5 to be another, so it is always set.
            writer.state = Row {
                address: placed.row.address,
                file: u32::MAX,
                ..initial
            };
        }
        writer.row(placed.row);
    }
    if !rows.is_empty() {
        writer.end_sequence(end);
    }
    writer.out.close(length)?;
    Ok(writer.out)
}

struct Writer<'a> {
    out: Buffer,
    header: &'a LineProgramHeader<Reader<'a>>,
    state: Row,
}

impl Writer<'_> {
    fn op(&mut self, op: gimli::DwLns, operand: u64) {
        self.out.bytes.push(op.0);
        self.out.uleb(operand);
    }

    fn end_sequence(&mut self, address: u64) {
        self.op(constants::DW_LNS_advance_pc, address - self.state.address);
        self.out
            .bytes
            .extend([0, 1, constants::DW_LNE_end_sequence.0]);
    }

    fn row(&mut self, row: Row) {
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
            self.out.bytes.extend(is_wanted.then_some(op.0));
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
