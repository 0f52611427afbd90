//! What `optimize` did.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::wording::counted;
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
                "not among the inputs, but loaded{from}{folder}: {}",
                names.join(", ")
            )?;
        }
        self.tuned.iter().try_for_each(|it| it.fmt(f))?;
        let is_kept = self.tuned.as_ref().is_none_or(|it| it.kept.is_some());
        let names = ["the input", if is_kept { "the output" } else { "the best" }];
        self.measured.iter().try_for_each(|it| it.write(f, names))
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
