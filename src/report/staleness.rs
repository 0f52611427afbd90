//! How well a profile from another build fitted.

use std::fmt;

use serde::Serialize;

use super::wording::percent;
use crate::profiling::measure::saturating_sum;
use crate::profiling::stale::Fit;

/// How well a profile from another build fitted. The three percentages add up to 100.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Staleness {
    /// The share of the profile's weight in functions that keep the layout it states.
    pub exact_percent: f64,
    /// The share in blocks that were found again in changed functions.
    pub loose_percent: f64,
    /// The share in blocks and functions that were not found.
    pub lost_percent: f64,
    /// The changed functions, which were laid out afresh.
    pub changed_functions: usize,
    /// The functions that were found under another name.
    pub renamed_functions: usize,
}

impl Staleness {
    pub(super) fn new(fit: &Fit) -> Self {
        let dropped = fit.dropped.iter().map(|it| it.weight);
        let lost = saturating_sum(dropped.chain([fit.lost_weight]));
        let total = saturating_sum([fit.exact_weight, fit.loose_weight, lost]);
        Self {
            exact_percent: percent(fit.exact_weight, total),
            loose_percent: percent(fit.loose_weight, total),
            lost_percent: percent(lost, total),
            changed_functions: fit.changed.len(),
            renamed_functions: fit.renamed,
        }
    }
}

impl fmt::Display for Staleness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "stale profile: {:.1}% of the weight matched exactly, {:.1}% loosely, {:.1}% lost \
             (functions: {} changed, {} renamed)",
            self.exact_percent,
            self.loose_percent,
            self.lost_percent,
            self.changed_functions,
            self.renamed_functions
        )
    }
}
