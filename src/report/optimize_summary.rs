//! What `optimize` did.

use std::collections::BTreeMap;
use std::fmt;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

use super::markdown::{self, Markdown, Table};
use super::names::one_line;
use super::wording::{counted, percent};
use super::{
    Comparison, FileSummary, Files, InstrumentSummary, LayoutSummary, Ratio, RewriteSummary,
    Uncounted,
};

#[derive(Serialize)]
pub(crate) struct OptimizeSummary {
    #[serde(flatten)]
    pub(crate) files: Files<Optimized>,
    /// Those that the training loaded and that were not among the inputs.
    pub(crate) other_libraries: Vec<String>,
    pub(crate) measured: Option<Comparison>,
    pub(crate) tuned: Option<Tuning>,
}

/// A rewrite's summary, with what led up to it.
#[derive(Serialize)]
pub(crate) struct Optimized {
    #[serde(flatten)]
    pub(crate) rewrite: RewriteSummary,
    pub(crate) uncounted: Vec<Uncounted>,
    pub(crate) layout: LayoutSummary,
    #[serde(skip)]
    uncounted_by_reason: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Tuning {
    /// The layouts that were raced.
    pub(crate) candidates: Vec<String>,
    /// Why others were not.
    pub(crate) dropped: Vec<String>,
    /// `None` if none was measurably faster than the input.
    pub(crate) kept: Option<String>,
    /// Of the best, if that is not the default layout.
    pub(crate) against_default: Option<Ratio>,
}

impl Optimized {
    pub(crate) fn new(
        instrumented: &InstrumentSummary,
        layout: LayoutSummary,
        rewrite: RewriteSummary,
    ) -> Self {
        Self {
            rewrite,
            uncounted_by_reason: instrumented.skips_by_reason(),
            uncounted: instrumented.skipped.clone(),
            layout,
        }
    }
}

impl FileSummary for Optimized {
    fn rewrite(&self) -> &RewriteSummary {
        &self.rewrite
    }

    fn rewrite_mut(&mut self) -> &mut RewriteSummary {
        &mut self.rewrite
    }

    fn omissions(&self) -> Vec<String> {
        Vec::from_iter(self.layout.describe_unmeasured())
    }
}

impl fmt::Display for Optimized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in &self.uncounted_by_reason {
            writeln!(f, "{line}")?;
        }
        write!(f, "{}{}", self.layout, self.rewrite)
    }
}

impl fmt::Display for OptimizeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)?;
        let mut folders = BTreeMap::<_, Vec<_>>::new();
        for path in &self.other_libraries {
            let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
            folders.entry(folder).or_default().push(name);
        }
        for (folder, names) in folders {
            let from = if folder.is_empty() { "" } else { " from " };
            writeln!(
                f,
                "not among the inputs, but loaded{from}{}: {}",
                one_line(folder),
                one_line(&names.join(", "))
            )?;
        }
        self.tuned.iter().try_for_each(|it| it.fmt(f))?;
        (self.measured.iter()).try_for_each(|it| it.write(f, self.measured_names()))
    }
}

impl OptimizeSummary {
    fn measured_names(&self) -> [&'static str; 2] {
        let is_kept = self.tuned.as_ref().is_none_or(|it| it.kept.is_some());
        ["the input", if is_kept { "the output" } else { "the best" }]
    }
}

const HEADING: &str = "### restitch optimize\n";
const REWRITE_COLUMNS: [&str; 3] = ["functions moved", "weight applied", "size"];

fn rewrite_cells(it: &RewriteSummary) -> [String; 3] {
    let [rewritten, requested] = [it.rewritten, it.requested].map(|it| HumanCount(it as u64));
    [
        format!("{rewritten} of {requested}"),
        format!("{:.1}%", it.applied_percent),
        format!(
            "{} ({:+.1}%)",
            BinaryBytes(it.size_after),
            it.growth_percent()
        ),
    ]
}

/// What `optimize` has to show when a gate has refused the rewrite.
impl Markdown for RewriteSummary {
    fn markdown(&self) -> Vec<String> {
        let mut table = Table::new(REWRITE_COLUMNS, 0..3);
        table.add(rewrite_cells(self));
        vec![HEADING.into(), table.finish()]
    }
}

impl Markdown for OptimizeSummary {
    fn markdown(&self) -> Vec<String> {
        let named = usize::from(matches!(self.files, Files::Set { .. }));
        let titles = ["file"].into_iter().take(named).chain(REWRITE_COLUMNS);
        let mut table = Table::new(
            titles.chain(["taken branches, predicted"]),
            named..named + 4,
        );
        let mut warnings = self.files.shared_warnings().to_vec();
        for (prefix, file) in self.files.each() {
            let name = markdown::cell(prefix.strip_suffix(": ").unwrap_or_default());
            let [before, after] =
                [file.layout.before, file.layout.after].map(|it| it.taken_branches);
            let change = percent(after.max(1), before) - 100.0;
            let cells = [name]
                .into_iter()
                .take(named)
                .chain(rewrite_cells(&file.rewrite));
            table.add(cells.chain([format!("{} ({change:+.1}%)", HumanCount(after))]));
            let own = file.layout.warnings.iter().chain(&file.rewrite.warnings);
            warnings.extend(own.map(|it| format!("{prefix}{it}")));
        }
        let mut blocks = vec![HEADING.into(), table.finish()];
        blocks.extend((self.measured.iter()).flat_map(|it| it.markdown(self.measured_names())));
        if !warnings.is_empty() {
            blocks.extend([
                "Warnings:\n".into(),
                markdown::verbatim(&warnings.join("\n")),
            ]);
        }
        let all = markdown::verbatim(&self.to_string());
        blocks.push(format!(
            "<details><summary>The whole summary</summary>\n\n{all}\n</details>\n"
        ));
        blocks
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.dropped.iter()).try_for_each(|it| writeln!(f, "not raced: {it}"))?;
        write!(f, "raced {}", counted(self.candidates.len(), "layout"))?;
        match (&self.kept, self.against_default) {
            (None, _) => writeln!(
                f,
                "; none measurably beats the input, so that is written unchanged"
            ),
            (Some(name), None) => writeln!(f, " and kept {name}"),
            (Some(name), Some(ratio)) => {
                writeln!(
                    f,
                    " and kept the one with {name}; its time over the default's is {ratio}"
                )
            }
        }
    }
}
