//! One function's blocks in B's order, each beside the same block of A.

use std::fmt::{Formatter, Result};

use indicatif::HumanCount;

use super::readable;
use crate::report::compare::{FunctionDiff, PlacedBlock};
use crate::report::one_line;

/// A longer line in the left column pushes the right one along.
const WIDEST_COLUMN: usize = 60;
const NARROWEST_COLUMN: usize = 32;

pub(super) fn write(f: &mut Formatter<'_>, function: &FunctionDiff) -> Result {
    let (name, status) = (readable(&function.name), function.status.word());
    writeln!(f, "function {name}: {status}")?;
    if let Some(reason) = function.skipped {
        writeln!(f, "  its blocks cannot be recovered, as {reason}")?;
    }
    for (label, placed) in ["A", "B"].iter().zip(function.sides()) {
        let Some(placed) = placed else { continue };
        for blocks in placed.blocks_by_part() {
            let part = &placed.parts[blocks[0].part];
            write!(
                f,
                "  {label}  {} ({} bytes):",
                one_line(&part.name),
                part.size
            )?;
            blocks.iter().try_for_each(|it| write!(f, " {}", it.id))?;
            writeln!(f)?;
        }
    }

    let [olds, news] = function
        .sides()
        .map(|it| it.map_or(&[][..], |it| &it.blocks));
    let lines = olds.iter().flat_map(|block| &block.instructions);
    let longest = lines.map(|line| line.len() + 2).max().unwrap_or(0);
    let width = longest.clamp(NARROWEST_COLUMN, WIDEST_COLUMN);
    let mut is_shown = vec![false; olds.len()];
    if let Some(b) = &function.b {
        for blocks in b.blocks_by_part() {
            let title = format!("B: {}", one_line(&b.parts[blocks[0].part].name));
            writeln!(f, "\n{:width$}   {title}", "A")?;
            for new in blocks {
                new.counterpart.iter().for_each(|&old| is_shown[old] = true);
                write_pair(f, new.counterpart.map(|old| &olds[old]), Some(new), width)?;
            }
        }
    }
    let mut rest = olds.iter().zip(is_shown).filter(|(_, it)| !it).peekable();
    if rest.peek().is_some() {
        writeln!(f, "\n{}", if news.is_empty() { "A" } else { "only in A" })?;
    }
    rest.try_for_each(|(old, _)| write_pair(f, Some(old), None, width))?;
    writeln!(f)
}

fn heading(block: &PlacedBlock) -> String {
    let notes = [
        block
            .count
            .map(|count| format!("count {}", HumanCount(count))),
        (block.id.copy > 0 && !block.is_in_old_body).then(|| "clone".into()),
        (block.size == 0).then(|| "empty".into()),
    ];
    let changes = block.changes.iter().map(|change| change.words().into());
    let notes: Vec<String> = notes.into_iter().flatten().chain(changes).collect();
    match notes.is_empty() {
        true => block.label(),
        false => format!("{} ({})", block.label(), notes.join(", ")),
    }
}

/// Lines are marked as `diff --side-by-side` marks them.
fn write_pair(
    f: &mut Formatter<'_>,
    old: Option<&PlacedBlock>,
    new: Option<&PlacedBlock>,
    width: usize,
) -> Result {
    let mut row = |left: &str, mark: char, right: &str| {
        writeln!(f, "{}", format!("{left:width$} {mark} {right}").trim_end())
    };
    let [left, right] = [old, new].map(|block| block.map(heading).unwrap_or_default());
    row(&left, ' ', &right)?;
    let [olds, news] = [old, new].map(|it| it.map_or(&[][..], |block| &block.instructions));
    let is_same = |(old, new): &(&String, &String)| old == new;
    let head = olds.iter().zip(news).take_while(is_same).count();
    let from_the_end = olds[head..].iter().rev().zip(news[head..].iter().rev());
    let tail = from_the_end.take_while(is_same).count();
    let middle = olds.len().max(news.len()) - tail;
    for at in 0..middle + tail {
        let [old, new] = [olds, news].map(|lines| match at.checked_sub(middle) {
            Some(in_tail) => lines.get(lines.len() - tail + in_tail),
            None => lines[..lines.len() - tail].get(at),
        });
        let mark = match (old, new) {
            (None, _) => '>',
            (_, None) => '<',
            _ if old != new => '|',
            _ => ' ',
        };
        let [old, new] = [old, new].map(|it| {
            it.map(|it| format!("  {}", one_line(it)))
                .unwrap_or_default()
        });
        row(&old, mark, &new)?;
    }
    Ok(())
}
