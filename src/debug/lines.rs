//! A unit's new line table: the old rows, in the order of the new code.

use gimli::{Range, Section as _};
use rayon::prelude::*;

use super::breakpoints::PlacedRow;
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

/// The table in pieces, or none if the unit has no table. `demoted` cease to be statements.
pub(super) fn write(
    unit: Unit<'_>,
    old: &OldTable,
    runs: &[Run],
    demoted: &[PlacedRow],
) -> Result<Vec<Vec<u8>>> {
    let Some(header) = unit.line_program.as_ref().map(|it| it.header()) else {
        return Ok(Vec::new());
    };
    let mut pieces: Vec<_> = runs
        .par_chunk_by(|one, next| one.new.end == next.new.begin)
        .map_init(
            || Writer::new(header),
            |writer, runs| write_stretch(writer, old, runs, demoted),
        )
        .collect();
    let section = unit.dwarf.debug_line.reader().slice();
    let size = pieces.iter().map(Vec::len).sum();
    pieces.insert(0, line_program::header(header, section, size)?);
    Ok(pieces)
}

/// Writes the rows for runs that have no gap between them.
fn write_stretch(
    writer: &mut Writer<'_>,
    old: &OldTable,
    runs: &[Run],
    demoted: &[PlacedRow],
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
    let mut in_force = None;
    for run in runs {
        let (fragment, covering) = (run.fragment(), covering_row(old, run));
        let mut may_repeat = in_force.is_some();
        for index in rows_to_resume(old, run, covering, in_force) {
            may_repeat = false;
            writer.row(Row {
                address: run.new.begin,
                is_statement: false,
                basic_block: false,
                prologue_end: false,
                epilogue_begin: false,
                ..old.rows[index]
            });
        }
        in_force = Some(covering);
        for (index, row) in old.rows_of(run) {
            let (address, last) = (fragment.start_of(row.address), writer.last_row());
            // gdb passes over a row that repeats the line before it, unless it starts a sequence.
            if std::mem::take(&mut may_repeat)
                && row.is_statement
                && (address, row.file, row.line) == (run.new.begin, last.file, last.line)
            {
                writer.end_sequence(address);
                writer.start_sequence(address);
            }
            writer.row(Row {
                address,
                is_statement: row.is_statement && !is_demoted(PlacedRow { address, index }),
                ..*row
            });
            in_force = Some(index as usize);
        }
    }
    writer.end_sequence(runs[runs.len() - 1].new.end);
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
