//! What `optimize` did.

use std::fmt;

use serde::Serialize;

use super::{InstrumentSummary, LayoutSummary, RewriteSummary, Uncounted};

/// A rewrite's summary, with what led up to it.
#[derive(Serialize)]
pub(crate) struct OptimizeSummary {
    #[serde(flatten)]
    pub(crate) rewrite: RewriteSummary,
    pub(crate) uncounted: Vec<Uncounted>,
    pub(crate) layout: LayoutSummary,
    #[serde(skip)]
    uncounted_by_reason: Vec<String>,
}

impl OptimizeSummary {
    pub(crate) fn new(
        instrumented: InstrumentSummary,
        layout: LayoutSummary,
        rewrite: RewriteSummary,
    ) -> Self {
        Self {
            rewrite,
            uncounted_by_reason: instrumented.skips_by_reason(),
            uncounted: instrumented.skipped,
            layout,
        }
    }
}

impl fmt::Display for OptimizeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in &self.uncounted_by_reason {
            writeln!(f, "{line}")?;
        }
        write!(f, "{}{}", self.layout, self.rewrite)
    }
}
