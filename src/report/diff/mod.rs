//! A [`Comparison`] as text: a summary and a ranking, or one function block by block.

mod heat;
pub(crate) mod html;
mod side_by_side;

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::demangle;
use crate::profiling::measure::weight;
use crate::report::compare::{Comparison, FunctionDiff, Placed, Status, Totals};

const RANKED: usize = 20;
const SKIPPED: usize = 5;

#[derive(Serialize)]
pub(crate) struct DiffReport<'a> {
    #[serde(flatten)]
    pub(crate) comparison: &'a Comparison,
    #[serde(skip)]
    pub(crate) detail: Detail,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    TopFunctions,
    AllFunctions,
    Blocks,
}

/// One figure for both sides.
#[derive(Serialize)]
struct Figure {
    name: &'static str,
    texts: [String; 2],
    change: String,
    /// Whether B is better, where that has a meaning and they differ.
    is_better: Option<bool>,
}

fn figure(name: &'static str, [a, b]: [f64; 2], wants_more: Option<bool>) -> Figure {
    let change = 100.0 * (b - a) / a;
    Figure {
        name,
        texts: [a, b].map(|it| HumanCount(it.round() as u64).to_string()),
        change: match a == 0.0 || a == b {
            true => String::new(),
            false => format!("{change:+.1}%"),
        },
        is_better: wants_more
            .filter(|_| change.abs() >= 0.05)
            .map(|more| more == (b > a)),
    }
}

fn size_figures(comparison: &Comparison) -> Vec<Figure> {
    let of = |name, get: fn(&Totals) -> u64| {
        figure(
            name,
            [&comparison.a, &comparison.b].map(|it| weight(get(it))),
            None,
        )
    };
    vec![
        of("file bytes", |it| it.file_size),
        of("code bytes", |it| it.code_bytes),
        of("functions", |it| it.functions as u64),
        of("parts", |it| it.parts as u64),
        of("cloned blocks", |it| it.clones as u64),
    ]
}

/// Empty without a profile.
fn profile_figures(comparison: &Comparison) -> Vec<Figure> {
    let (Some(a), Some(b)) = (comparison.a.metrics, comparison.b.metrics) else {
        return Vec::new();
    };
    let fewer = |name, counts: [u64; 2]| figure(name, counts.map(weight), Some(false));
    let shares = [a, b].map(|it| 100.0 * it.fall_through_share);
    vec![
        fewer("taken branches", [a.taken_branches, b.taken_branches]),
        Figure {
            texts: shares.map(|share| format!("{share:.1}%")),
            change: match shares[0] == shares[1] {
                true => String::new(),
                false => format!("{:+.1} pt", shares[1] - shares[0]),
            },
            ..figure("fall-through share", shares, Some(true))
        },
        figure(
            "ext-TSP score",
            [a.ext_tsp_score, b.ext_tsp_score],
            Some(true),
        ),
        fewer("hot bytes", [a.hot_bytes, b.hot_bytes]),
        fewer("hot cache lines", [a.hot_cache_lines, b.hot_cache_lines]),
        fewer("hot pages", [a.hot_pages, b.hot_pages]),
    ]
}

/// What differs, in a few sentences.
fn findings(comparison: &Comparison) -> Vec<String> {
    let count = |number: usize| HumanCount(number as u64);
    let present = comparison
        .statuses
        .iter()
        .filter(|(_, number)| **number > 0);
    let statuses: Vec<String> = present
        .map(|(status, &number)| format!("{} {}", count(number), status.word()))
        .collect();
    let mut lines = vec![match comparison.same_layout {
        true => "same layout: every function has the same parts and block order".into(),
        false => format!("functions: {}", statuses.join(", ")),
    }];
    if comparison.displaced_functions > 0 {
        let displaced = count(comparison.displaced_functions);
        lines.push(format!("function order: {displaced} changed places"));
    }
    let branches = comparison.branches;
    if branches.inverted + branches.added + branches.dropped > 0 {
        lines.push(format!(
            "branches: {} inverted, {} jumps added, {} dropped",
            count(branches.inverted),
            count(branches.added),
            count(branches.dropped)
        ));
    }
    if comparison.inlining_blocks > 0 {
        let blocks = count(comparison.inlining_blocks);
        lines.push(format!("calls inlined on one side: in {blocks} blocks"));
    }
    if let (Some(a), Some(b)) = (comparison.a.profile_percent, comparison.b.profile_percent)
        && a.min(b) < 99.95
    {
        lines.push(format!(
            "profile: {a:.1}% of its weight was found in A, and {b:.1}% in B"
        ));
    }
    lines
}

fn readable(name: &str) -> String {
    demangle(name).unwrap_or_else(|| name.into())
}

impl fmt::Display for DiffReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comparison = self.comparison;
        writeln!(f, "A: {}\nB: {}\n", comparison.a.path, comparison.b.path)?;
        if self.detail == Detail::Blocks {
            for function in &comparison.functions {
                side_by_side::write(f, function)?;
            }
            return write_figures(f, profile_figures(comparison));
        }
        for line in findings(comparison) {
            writeln!(f, "{line}")?;
        }
        writeln!(f)?;
        let mut figures = size_figures(comparison);
        figures.extend(profile_figures(comparison));
        write_figures(f, figures)?;
        self.write_ranking(f)?;
        for (at, skipped) in comparison
            .skipped
            .iter()
            .take(self.limit(SKIPPED))
            .enumerate()
        {
            let (gap, name) = (if at == 0 { "\n" } else { "" }, readable(&skipped.function));
            let weight =
                (skipped.weight > 0).then(|| format!(" (weight {})", HumanCount(skipped.weight)));
            writeln!(
                f,
                "{gap}skipped {name}{} as {}",
                weight.unwrap_or_default(),
                skipped.reason
            )?;
        }
        write_rest(f, comparison.skipped.len(), self.limit(SKIPPED))
    }
}

impl DiffReport<'_> {
    fn limit(&self, usual: usize) -> usize {
        match self.detail {
            Detail::TopFunctions => usual,
            Detail::AllFunctions | Detail::Blocks => usize::MAX,
        }
    }

    fn write_ranking(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let functions = &self.comparison.functions;
        let differing = &functions[..functions.partition_point(|it| it.status != Status::Same)];
        if differing.is_empty() {
            return Ok(());
        }
        let header = [
            "taken in A",
            "taken in B",
            "moved",
            "parts",
            "clones",
            "status",
            "function",
        ];
        let mut rows = vec![header.map(String::from)];
        rows.extend(differing.iter().take(self.limit(RANKED)).map(row));
        let first = if self.comparison.a.metrics.is_some() {
            0
        } else {
            2
        };
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let widths: [usize; 6] = std::array::from_fn(width);
        writeln!(f)?;
        for row in &rows {
            for (cell, width) in row[..5].iter().zip(widths).skip(first) {
                write!(f, "{cell:>width$}  ")?;
            }
            writeln!(f, "{:<2$}  {}", row[5], row[6], widths[5])?;
        }
        write_rest(f, differing.len(), self.limit(RANKED))
    }
}

fn row(function: &FunctionDiff) -> [String; 7] {
    let [a, b] = (function.taken_branches())
        .map(|count| count.map_or("-".into(), |count| HumanCount(count).to_string()));
    let both = |get: fn(&Placed) -> usize| match function.sides().map(|side| side.map(get)) {
        [Some(a), Some(b)] if a != b => format!("{a}->{b}"),
        [a, b] => a.or(b).unwrap_or(0).to_string(),
    };
    [
        a,
        b,
        function.moved_blocks.to_string(),
        both(|it| it.parts.len()),
        both(|it| it.clones),
        function.status.word().into(),
        readable(&function.name),
    ]
}

fn write_figures(f: &mut fmt::Formatter<'_>, figures: Vec<Figure>) -> fmt::Result {
    if !figures.is_empty() {
        writeln!(f, "{:18}{:>17}{:>17}", "", "A", "B")?;
    }
    figures.iter().try_for_each(|figure| {
        let (name, [a, b], change) = (figure.name, &figure.texts, &figure.change);
        writeln!(
            f,
            "{}",
            format!("{name:18}{a:>17}{b:>17}{change:>11}").trim_end()
        )
    })
}

fn write_rest(f: &mut fmt::Formatter<'_>, all: usize, shown: usize) -> fmt::Result {
    match all.saturating_sub(shown) {
        0 => Ok(()),
        more => writeln!(f, "and {} more; -v lists them all", HumanCount(more as u64)),
    }
}
