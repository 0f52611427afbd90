//! What a layout is expected to gain.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::wording::{counted, examples};
use crate::profiling::layout::{Layout, LayoutMetrics, Unmeasured};
use crate::profiling::measure::weight;

/// What went into a profile, and what it should gain. `Display` gives it in a few lines.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayoutSummary {
    /// The functions that were seen to run, each of which has an entry.
    pub functions: usize,
    /// Those with too little data to change the compiler's block order.
    pub thin_functions: usize,
    /// Those that are known to have run but have no entry, the most called first.
    pub unmeasured: Vec<Unmeasured>,
    /// Their share of the measured calls within the file.
    pub unmeasured_calls_percent: f64,
    /// The blocks to be cloned.
    pub clones: usize,
    /// The input's layout, on the measured counts.
    pub before: LayoutMetrics,
    /// The new layout on the same counts, as predicted.
    pub after: LayoutMetrics,
    /// What in the measurements may need attention.
    pub warnings: Vec<String>,
}

impl LayoutSummary {
    pub(super) fn describe_unmeasured(&self) -> Option<String> {
        (!self.unmeasured.is_empty()).then(|| {
            format!(
                "the profile's weight leaves out {} that ran, with {:.1}% of the measured calls: {}",
                counted(self.unmeasured.len(), "function"),
                self.unmeasured_calls_percent,
                examples(self.unmeasured.iter().map(|it| it.function.as_str()))
            )
        })
    }

    pub(crate) fn new(layout: &Layout, mut warnings: Vec<String>) -> Self {
        warnings.extend(layout.unseen.warnings.iter().cloned());
        let paths = layout
            .profile
            .functions
            .iter()
            .filter(|entry| !entry.stays)
            .flat_map(|entry| &entry.paths);
        Self {
            functions: layout.profile.functions.len(),
            thin_functions: layout.thin_functions,
            unmeasured: layout.unseen.functions.clone(),
            unmeasured_calls_percent: layout.unseen.calls_percent,
            clones: paths.map(|path| path.len() - 1).sum(),
            before: layout.before,
            after: layout.after,
            warnings,
        }
    }
}

impl fmt::Display for LayoutSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "laid out {}, with {}",
            counted(self.functions, "function"),
            counted(self.clones, "cloned block")
        )?;
        if self.thin_functions > 0 {
            writeln!(
                f,
                "{} of them have too little data, so they are grouped but keep the compiler's \
                 block order; measure for longer, or use `restitch instrument`",
                self.thin_functions
            )?;
        }
        (self.describe_unmeasured().iter()).try_for_each(|it| writeln!(f, "{it}"))?;
        writeln!(f, "{:<18}{:>15}{:>15}", "predicted", "before", "after")?;
        let (before, after) = (&self.before, &self.after);
        for (name, before, after) in [
            (
                "taken branches",
                before.taken_branches,
                after.taken_branches,
            ),
            ("hot bytes", before.hot_bytes, after.hot_bytes),
            (
                "hot cache lines",
                before.hot_cache_lines,
                after.hot_cache_lines,
            ),
            ("hot pages", before.hot_pages, after.hot_pages),
        ] {
            let change = 100.0 * (weight(after) - weight(before)) / weight(before.max(1));
            let [before, after] = [before, after].map(|count| HumanCount(count).to_string());
            writeln!(f, "  {name:<16}{before:>15}{after:>15}{change:>+8.1}%")?;
        }
        Ok(())
    }
}
