//! The lines of inlined code, for the line tables of their callers.
//!
//! A callee may come from another unit, so its rows name their files by path.

use std::collections::BTreeMap;

use gimli::Range;
use rayon::prelude::*;

use super::file_table::Source;
use super::fragments::{Fragment, merged};
use super::moves::Moves;
use super::rows::{OldTable, Row};
use super::{Result, Unit, file_table, in_order};

#[derive(Default)]
pub(super) struct InlinedLines {
    /// By address. A row's file is a place in `sources`.
    marks: Vec<Mark>,
    pub(super) sources: Vec<Source>,
}

#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub(super) address: u64,
    /// `None` where the caller's row holds again.
    pub(super) row: Option<Row>,
}

impl InlinedLines {
    pub(super) fn read(units: &[Unit<'_>], moves: &Moves) -> Result<Self> {
        let mut lines = Self::default();
        let mut inlined = Vec::from_iter(
            moves
                .sites
                .iter()
                .flat_map(|it| it.fragments.iter().copied()),
        );
        if inlined.is_empty() {
            return Ok(lines);
        }
        inlined.sort_by_key(|it| it.old.begin);
        let found = units.par_iter().map(|&unit| read_unit(unit, &inlined));
        for own in in_order(found)? {
            let first_file = lines.sources.len() as u32;
            lines.sources.extend(own.sources);
            lines.marks.extend(own.marks.into_iter().map(|mut mark| {
                mark.row.iter_mut().for_each(|row| row.file += first_file);
                mark
            }));
        }
        // An end gives way to the inlined code that follows it.
        (lines.marks).sort_by_key(|mark| (mark.address, mark.row.is_none()));
        (lines.marks).dedup_by(|next, kept| next.row.is_none() && next.address == kept.address);
        Ok(lines)
    }

    pub(super) fn within(&self, code: Range) -> &[Mark] {
        let place = |address| self.marks.partition_point(|mark| mark.address < address);
        &self.marks[place(code.begin)..place(code.end)]
    }
}

/// The marks for the code that was inlined from one unit. `inlined` is sorted by old address.
fn read_unit(unit: Unit<'_>, inlined: &[Fragment]) -> Result<InlinedLines> {
    let ranges = unit.unit_ranges()?.collect::<gimli::Result<Vec<_>>>()?;
    let place = |address| inlined.partition_point(|it| it.old.begin < address);
    let own: Vec<&Fragment> = (merged(ranges.into_iter().filter(|it| it.begin != 0)).iter())
        .flat_map(|range| &inlined[place(range.begin)..place(range.end)])
        .collect();
    let mut lines = InlinedLines::default();
    if own.is_empty() {
        return Ok(lines);
    }
    let (table, mut files) = (OldTable::read(unit)?, BTreeMap::new());
    for fragment in own {
        let rows = table.rows_over(fragment.old);
        for row in rows {
            let next_file = files.len() as u32;
            let address = fragment.start_of(row.address);
            let row = Row {
                address,
                file: *files.entry(row.file).or_insert(next_file),
                is_statement: row.is_statement && row.address >= fragment.old.begin,
                prologue_end: false,
                epilogue_begin: false,
                ..*row
            };
            lines.marks.push(Mark {
                address,
                row: Some(row),
            });
        }
        let end = Mark {
            address: fragment.new.end,
            row: None,
        };
        lines.marks.extend((!rows.is_empty()).then_some(end));
    }
    lines.sources.resize(files.len(), Source::default());
    for (old, new) in files {
        lines.sources[new as usize] = file_table::source(unit, old.into())?;
    }
    Ok(lines)
}
