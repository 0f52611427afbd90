//! The rows of a unit's old line table, and the code that each stretch of them has become.
//!
//! A *row* gives the source position from its address to the next row's. Rows come in *sequences*
//! of rising addresses.

use gimli::{ColumnType, Range};

use super::fragments::{Fragment, Role, shared};
use super::moves::Moves;
use super::{Result, Unit};

#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    pub(super) address: u64,
    pub(super) file: u32,
    pub(super) line: u32,
    pub(super) column: u32,
    pub(super) discriminator: u32,
    /// The last row of its sequence, up to this one, that has a line; or else the first.
    pub(super) last_with_line: u32,
    /// Whether a breakpoint on the line may go here.
    pub(super) is_statement: bool,
    pub(super) basic_block: bool,
    pub(super) prologue_end: bool,
    pub(super) epilogue_begin: bool,
}

impl Row {
    /// The same source position, for code that is in the middle of it.
    pub(super) fn resumed_at(self, address: u64) -> Self {
        Self {
            address,
            is_statement: false,
            basic_block: false,
            prologue_end: false,
            epilogue_begin: false,
            ..self
        }
    }
}

struct Sequence {
    code: Range,
    /// The highest end up to it: folded functions overlap.
    reach: u64,
    /// The last of them only marks the end.
    rows: std::ops::Range<usize>,
}

#[derive(Default)]
pub(super) struct OldTable {
    pub(super) rows: Vec<Row>,
    /// By address.
    sequences: Vec<Sequence>,
}

/// A fragment within one sequence. It repeats the fragment's fields, to fill their padding.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) old: Range,
    pub(super) new: Range,
    role: Role,
    /// The first row that is not before it.
    pub(super) first_row: u32,
}

impl Run {
    pub(super) fn fragment(&self) -> Fragment {
        Fragment {
            old: self.old,
            new: self.new,
            role: self.role,
        }
    }
}

impl OldTable {
    pub(super) fn read(unit: Unit<'_>) -> Result<Self> {
        let Some(program) = unit.line_program.clone() else {
            return Ok(Self::default());
        };
        // A row takes four or five bytes on average.
        let mut rows = Vec::with_capacity(program.header().raw_program_buf().len() / 4);
        let (mut machine, mut sequences) = (program.rows(), Vec::new());
        let (mut first, mut last_with_line) = (0, 0);
        while let Some((_, row)) = machine.next_row()? {
            let line = row.line().map_or(0, |line| line.get() as u32);
            if line != 0 || rows.len() == first {
                last_with_line = rows.len() as u32;
            }
            rows.push(Row {
                address: row.address(),
                file: row.file_index() as u32,
                line,
                column: match row.column() {
                    ColumnType::LeftEdge => 0,
                    ColumnType::Column(column) => column.get() as u32,
                },
                discriminator: row.discriminator() as u32,
                last_with_line,
                is_statement: row.is_stmt(),
                basic_block: row.basic_block(),
                prologue_end: row.prologue_end(),
                epilogue_begin: row.epilogue_begin(),
            });
            if row.end_sequence() {
                match rows[first].address {
                    // Linkers point the sequences of discarded code at 0.
                    0 => rows.truncate(first),
                    begin => sequences.push(Sequence {
                        code: Range {
                            begin,
                            end: row.address(),
                        },
                        reach: 0,
                        rows: first..rows.len(),
                    }),
                }
                first = rows.len();
            }
        }
        sequences.sort_by_key(|it| it.code.begin);
        let mut reach = 0;
        for sequence in &mut sequences {
            reach = sequence.code.end.max(reach);
            sequence.reach = reach;
        }
        Ok(Self { rows, sequences })
    }

    /// Visits all the code that comes from `range` and has rows.
    pub(super) fn for_each_run(&self, range: Range, moves: &Moves, mut visit: impl FnMut(Run)) {
        let first = self.sequences.partition_point(|it| it.reach <= range.begin);
        let sequences = self.sequences[first..].iter();
        for sequence in sequences.take_while(|it| it.code.begin < range.end) {
            let range = shared(sequence.code, range);
            if range.begin >= range.end {
                continue;
            }
            let (rows, mut at) = (&self.rows[sequence.rows.clone()], 0);
            let unmoved = moves.unmoved(range);
            (unmoved.map(|range| Fragment::in_place(range, Role::Primary)))
                .chain(moves.moved(range))
                .chain(moves.old_entries(range))
                .for_each(|Fragment { old, new, role }| {
                    at = seek(rows, at, old.begin);
                    visit(Run {
                        old,
                        new,
                        role,
                        first_row: (sequence.rows.start + at) as u32,
                    });
                });
        }
    }

    /// The rows that describe some old code, which lies in one sequence or in none.
    pub(super) fn rows_over(&self, code: Range) -> &[Row] {
        let first = self.sequences.partition_point(|it| it.reach <= code.begin);
        let Some(sequence) = self
            .sequences
            .get(first)
            .filter(|it| it.code.begin <= code.begin)
        else {
            return &[];
        };
        let rows = &self.rows[sequence.rows.start..sequence.rows.end - 1];
        let place = |address| rows.partition_point(|row| row.address < address);
        let start = place(code.begin).min(place(code.begin + 1).saturating_sub(1));
        &rows[start..place(code.end).max(start)]
    }

    /// The rows that start in a run, with their indexes. Filler has none.
    pub(super) fn rows_of(&self, run: &Run) -> impl Iterator<Item = (u32, &Row)> {
        let end = match run.role {
            Role::Filler => 0,
            _ => run.old.end,
        };
        (run.first_row..)
            .zip(&self.rows[run.first_row as usize..])
            .take_while(move |(_, row)| row.address < end)
    }
}

/// The first row that is not before `address`. It is mostly a little behind `hint`.
fn seek(rows: &[Row], hint: usize, address: u64) -> usize {
    let is_before = |row: &Row| row.address < address;
    let near = rows[hint..].iter().take(16).position(|row| !is_before(row));
    match near {
        Some(distance) if rows[..hint].last().is_none_or(is_before) => hint + distance,
        _ => rows.partition_point(is_before),
    }
}
