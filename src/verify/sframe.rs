//! `.sframe` must list all that it listed, and say of further code what that code's FDE says.

use gimli::X86_64;
use object::elf;

use super::frames::FrameIndex;
use super::layout::Files;
use super::mismatch::{Check, Mismatch};
use crate::format::elf::Elf;
use crate::format::elf::eh_frame::{Cfa, Row, Rule};
use crate::format::elf::sframe::{self, Function, IS_SORTED, Table};

pub(super) fn check(files: &Files<'_>, frames: &FrameIndex<'_>) -> Check {
    let place = |file: &Elf<'_>| Some(file.segment(elf::PT_GNU_SFRAME)?.stored());
    let (before, after) = (place(files.input), place(files.output));
    if before == after && before.is_none_or(|it| !files.left_out.contains(it.start)) {
        return Ok(());
    }
    let is_whole = |it: &Table<'_>| {
        after == (files.output.section(sframe::SECTION_NAME)).map(|it| it.span)
            && it.functions.is_sorted_by_key(|it| it.code.start)
    };
    let tables = Table::read(files.input).zip(Table::read(files.output).filter(is_whole));
    let (mut old, mut new) = tables
        .filter(|(old, new)| (old.version, old.flags | IS_SORTED) == (new.version, new.flags))
        .ok_or_else(|| {
            Mismatch::general("PT_GNU_SFRAME does not lead to a table like the input's")
        })?;
    old.functions.sort_unstable();
    new.functions.sort_unstable();
    let lacks = |table: &Table<'_>, it: &Function<'_>| table.functions.binary_search(it).is_err();
    let lost = old.functions.iter().find(|it| lacks(&new, it));
    let wrong = || (new.functions.iter()).find(|it| lacks(&old, it) && !agrees(it, frames));
    match lost.or_else(wrong) {
        None => Ok(()),
        Some(function) => Err(Mismatch::in_output(
            function.code.start,
            ".sframe has lost this code, or disagrees with its FDE",
        )),
    }
}

fn agrees(function: &Function<'_>, frames: &FrameIndex<'_>) -> bool {
    let code = function.code;
    let rows = (frames.covering(code.start).filter(|it| it.code == code))
        .and_then(|it| frames.parse(it.address))
        .and_then(|(frames, fde)| frames.rows(&fde).ok());
    let (Some(rows), [0..=2, 0, 0]) = (rows, function.kind) else {
        return false;
    };
    let mut expected = Vec::from_iter(
        rows.iter()
            .map(|(at, row)| (*at - code.start, meaning(row))),
    );
    expected.dedup_by_key(|it| it.1);
    let found = function.read_rows().map(|row| {
        let base = [X86_64::RBP, X86_64::RSP][usize::from(row.is_from_stack_pointer)];
        let meaning = match row.values[..] {
            [cfa] => Some((Cfa::Offset(base, cfa), Rule::SameValue, Rule::Offset(-8))),
            [cfa, saved] => Some((
                Cfa::Offset(base, cfa),
                Rule::Offset(saved),
                Rule::Offset(-8),
            )),
            _ => None,
        };
        (row.offset, meaning)
    });
    found.eq(expected.into_iter().map(|(at, it)| (at, Some(it))))
}

/// The CFA, and the rules for the frame pointer and the return address.
fn meaning<'data>(row: &Row<'data>) -> (Cfa<'data>, Rule<'data>, Rule<'data>) {
    let rule = |register| {
        let found = row.rules.iter().find(|it| it.0 == register);
        found.map_or(Rule::SameValue, |it| it.1)
    };
    (row.cfa, rule(X86_64::RBP), rule(X86_64::RA))
}
