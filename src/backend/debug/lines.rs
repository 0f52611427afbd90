//! A unit's new line table: the old rows, in the order of the new code.

use gimli::Range;
use rayon::prelude::*;

use super::breakpoints::PlacedRow;
use super::buffer::Buffer;
use super::file_table::FileTable;
use super::inlined_frames::Frames;
use super::inlined_lines::{InlinedLines, Mark};
use super::line_program::{self, Writer};
use super::moves::Moves;
use super::rows::{OldTable, Row, Run};
use super::{Result, Unit};

/// All the code that has rows, by new address.
pub(super) fn runs(old: &OldTable, moves: &Moves) -> Vec<Run> {
    let everything = Range {
        begin: 0,
        end: u64::MAX,
    };
    let mut runs = Vec::with_capacity(old.rows.len());
    old.for_each_run(everything, moves, |run| runs.push(run));
    runs.par_sort_unstable_by_key(|it| u128::from(it.new.begin) << 32 | u128::from(it.first_row));
    runs
}

/// A unit's new line table.
#[derive(Default)]
pub(super) struct NewLines {
    pub(super) header: Buffer,
    /// In pieces.
    pub(super) program: Vec<Vec<u8>>,
    /// What the header adds to `.debug_line_str`.
    pub(super) strings: Vec<u8>,
}

/// Empty if the unit has no table. `demoted` cease to be statements. Numbers the files of `frames`.
pub(super) fn write(
    unit: Unit<'_>,
    old: &OldTable,
    runs: &[Run],
    demoted: &[PlacedRow],
    inlined: &InlinedLines,
    frames: &mut Frames<'_>,
) -> Result<NewLines> {
    let Some(header) = unit.line_program.as_ref().map(|it| it.header()) else {
        return Ok(NewLines::default());
    };
    let is_unbroken = |one: &Run, next: &Run| one.new.end == next.new.begin;
    let mut marks = Vec::new();
    // Writing the files anew would lose the source text that they hold.
    if !inlined.sources.is_empty() && !header.file_has_source() {
        for runs in runs.chunk_by(is_unbroken) {
            marks.extend(inlined.within(Range {
                begin: runs[0].new.begin,
                end: runs[runs.len() - 1].new.end,
            }));
        }
    }
    let mut added = Vec::new();
    if !marks.is_empty() || !frames.sources.is_empty() {
        let mut files = FileTable::read(unit, header)?;
        for row in marks.iter_mut().flat_map(|mark: &mut Mark| &mut mark.row) {
            row.file = files.number(&inlined.sources[row.file as usize]);
        }
        frames.file_numbers = (frames.sources.iter())
            .map(|&it| (it, files.number(it)))
            .collect();
        added = files.added;
    }
    let program: Vec<_> = runs
        .par_chunk_by(is_unbroken)
        .map_init(
            || Writer::new(header),
            |writer, runs| write_stretch(writer, old, runs, demoted, &marks),
        )
        .collect();
    let (size, mut strings) = (program.iter().map(Vec::len).sum(), Vec::new());
    Ok(NewLines {
        header: line_program::header(unit, header, &added, size, &mut strings)?,
        program,
        strings,
    })
}

/// Puts the rows of inlined code between a unit's own.
struct Merger<'a, 'header> {
    writer: &'a mut Writer<'header>,
    marks: &'a [Mark],
    last_own: Row,
}

impl Merger<'_, '_> {
    fn row(&mut self, row: Row) {
        self.catch_up(row.address);
        if let [Mark { address, row: None }, rest @ ..] = self.marks
            && *address == row.address
        {
            self.marks = rest;
        }
        self.last_own = row;
        self.writer.row(row);
    }

    fn end_sequence(&mut self, address: u64) {
        self.catch_up(address);
        self.writer.end_sequence(address);
    }

    fn catch_up(&mut self, address: u64) {
        while let [mark, rest @ ..] = self.marks
            && mark.address < address
        {
            self.writer
                .row(mark.row.unwrap_or(self.last_own.resumed_at(mark.address)));
            self.marks = rest;
        }
    }
}

/// Writes the rows for runs that have no gap between them.
fn write_stretch(
    writer: &mut Writer<'_>,
    old: &OldTable,
    runs: &[Run],
    demoted: &[PlacedRow],
    marks: &[Mark],
) -> Vec<u8> {
    let start = runs[0].new.begin;
    let mut demoted = &demoted[demoted.partition_point(|it| it.address < start)..];
    let mut is_demoted = |placed: PlacedRow| {
        while let [first, rest @ ..] = demoted
            && *first < placed
        {
            demoted = rest;
        }
        demoted.first() == Some(&placed)
    };
    writer.start_sequence(start);
    let mut out = Merger {
        writer,
        marks: &marks[marks.partition_point(|it| it.address < start)..],
        last_own: Row::default(),
    };
    let mut in_force = None;
    for run in runs {
        let (fragment, covering) = (run.fragment(), covering_row(old, run));
        let mut may_repeat = in_force.is_some();
        for index in rows_to_resume(old, run, covering, in_force) {
            may_repeat = false;
            out.row(old.rows[index].resumed_at(run.new.begin));
        }
        in_force = Some(covering);
        for (index, row) in old.rows_of(run) {
            let (address, last) = (fragment.start_of(row.address), out.writer.last_row());
            // gdb passes over a row that repeats the line before it, unless it starts a sequence.
            if std::mem::take(&mut may_repeat)
                && row.is_statement
                && (address, row.file, row.line) == (run.new.begin, last.file, last.line)
            {
                out.end_sequence(address);
                out.writer.start_sequence(address);
            }
            out.row(Row {
                address,
                is_statement: row.is_statement && !is_demoted(PlacedRow { address, index }),
                ..*row
            });
            in_force = Some(index as usize);
        }
    }
    out.end_sequence(runs[runs.len() - 1].new.end);
    writer.take()
}

/// The row that describes a run's first byte.
fn covering_row(old: &OldTable, run: &Run) -> usize {
    let first = run.first_row as usize;
    let later = old.rows[first..].iter();
    first + later.take_while(|row| row.address == run.old.begin).count() - 1
}

/// The earlier rows that must be given again where a run starts, if it follows the row `in_force`.
fn rows_to_resume(
    old: &OldTable,
    run: &Run,
    covering: usize,
    in_force: Option<usize>,
) -> impl Iterator<Item = usize> + use<> {
    // For a row with no line, gdb shows the line before it. So that one must come along.
    let named = old.rows[covering].last_with_line as usize;
    let needs_named = named != covering
        && old.rows[named].address < run.old.begin
        && in_force.is_none_or(|it| it != covering && it != covering - 1);
    let first = old.rows_of(run).next();
    let needs_covering =
        in_force != Some(covering) && first.is_none_or(|(_, row)| row.address != run.old.begin);
    (needs_named.then_some(named).into_iter()).chain(needs_covering.then_some(covering))
}
