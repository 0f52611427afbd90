//! A [`Comparison`] as text: a summary and a ranking, or one function block by block.

pub(crate) mod budget;
mod heat;
pub(crate) mod html;
mod side_by_side;

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::markdown::{self, Markdown, Table};
use super::{demangle, one_line};
use crate::profiling::measure::weight;
use crate::report::compare::{Comparison, FunctionDiff, Placed, Status, Totals};

const RANKED: usize = 20;
const SKIPPED: usize = 5;
const COLUMNS: [&str; 7] = [
    "taken in A",
    "taken in B",
    "moved",
    "parts",
    "clones",
    "status",
    "function",
];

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
    let (Some(a), Some(b)) = (comparison.a.compared_metrics, comparison.b.compared_metrics) else {
        return Vec::new();
    };
    let fewer = |name, counts: [u64; 2]| figure(name, counts.map(weight), Some(false));
    let shares = [a, b].map(|it| 100.0 * it.fall_through_share);
    let mut figures = vec![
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
    ];
    if !comparison.can_be_judged() {
        for figure in &mut figures {
            (figure.change, figure.is_better) = (String::new(), None);
        }
    }
    figures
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
    let (a, b) = (&comparison.a, &comparison.b);
    if let (Some(a), Some(b), Some(both)) = (
        a.profile_percent,
        b.profile_percent,
        comparison.compared_percent,
    ) && both < 99.95
    {
        lines.push(format!(
            "profile: {a:.1}% of its weight was found in A, and {b:.1}% in B; the figures cover \
             the {both:.1}% that is on both sides"
        ));
    }
    lines
}

fn readable(name: &str) -> String {
    one_line(&demangle(name).unwrap_or_else(|| name.into()))
}

impl fmt::Display for DiffReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comparison = self.comparison;
        let [a, b] = [&comparison.a, &comparison.b].map(|it| one_line(&it.path));
        writeln!(f, "A: {a}\nB: {b}\n")?;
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
        f.write_str(&rest(comparison.skipped.len(), self.limit(SKIPPED)))
    }
}

impl DiffReport<'_> {
    fn limit(&self, usual: usize) -> usize {
        match self.detail {
            Detail::TopFunctions => usual,
            Detail::AllFunctions | Detail::Blocks => usize::MAX,
        }
    }

    fn differing(&self) -> &[FunctionDiff] {
        let functions = &self.comparison.functions;
        &functions[..functions.partition_point(|it| it.status != Status::Same)]
    }

    /// The first of the `COLUMNS` that has anything to show.
    fn first_column(&self) -> usize {
        if self.comparison.a.metrics.is_some() {
            0
        } else {
            2
        }
    }

    fn write_ranking(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let differing = self.differing();
        if differing.is_empty() {
            return Ok(());
        }
        let mut rows = vec![COLUMNS.map(String::from)];
        rows.extend(differing.iter().take(self.limit(RANKED)).map(row));
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let widths: [usize; 6] = std::array::from_fn(width);
        writeln!(f)?;
        for row in &rows {
            for (cell, width) in row[..5].iter().zip(widths).skip(self.first_column()) {
                write!(f, "{cell:>width$}  ")?;
            }
            writeln!(f, "{:<2$}  {}", row[5], row[6], widths[5])?;
        }
        f.write_str(&rest(differing.len(), self.limit(RANKED)))
    }
}

impl Markdown for DiffReport<'_> {
    fn markdown(&self) -> Vec<String> {
        let comparison = self.comparison;
        let mut blocks = vec![markdown::heading(
            "diff",
            [&comparison.a.path, &comparison.b.path],
        )];
        if self.detail == Detail::Blocks {
            blocks.push(markdown::verbatim(&self.to_string()));
            return blocks;
        }
        let findings = findings(comparison).into_iter();
        blocks.push(findings.map(|line| format!("- {line}\n")).collect());
        let mut figures = Table::new(["figure", "A", "B", "change"], 1..4);
        for it in profile_figures(comparison)
            .into_iter()
            .chain(size_figures(comparison))
        {
            let verdict = match it.is_better {
                Some(true) => " (better)",
                Some(false) => " (**worse**)",
                None => "",
            };
            let [a, b] = it.texts;
            figures.add([it.name.into(), a, b, it.change + verdict]);
        }
        blocks.push(figures.finish());

        let (differing, first) = (self.differing(), self.first_column());
        let mut ranking = Table::new(COLUMNS[first..].iter().copied(), 0..5 - first);
        for mut cells in differing.iter().take(self.limit(RANKED)).map(row) {
            cells[6] = markdown::cell(&cells[6]);
            ranking.add(cells.into_iter().skip(first));
        }
        blocks.extend([ranking.finish(), rest(differing.len(), self.limit(RANKED))]);

        let mut skipped = Table::new(["skipped", "reason", "weight"], 2..3);
        for it in comparison.skipped.iter().take(self.limit(SKIPPED)) {
            let name = markdown::cell(&readable(&it.function));
            skipped.add([name, it.reason.clone(), HumanCount(it.weight).to_string()]);
        }
        blocks.extend([
            skipped.finish(),
            rest(comparison.skipped.len(), self.limit(SKIPPED)),
        ]);
        blocks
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

fn rest(all: usize, shown: usize) -> String {
    match all.saturating_sub(shown) {
        0 => String::new(),
        more => format!("and {} more; -v lists them all\n", HumanCount(more as u64)),
    }
}
