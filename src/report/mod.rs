//! Results as values, which serialise to JSON and display as text.

pub(crate) mod diff;
pub(crate) mod dump;
mod instrument_summary;
mod layout_summary;
mod names;
mod optimize_summary;
mod rewrite_summary;
mod staleness;
mod unaccounted;
mod wording;

pub use instrument_summary::{InstrumentSummary, Uncounted};
pub use layout_summary::LayoutSummary;
pub(crate) use names::any_spelling;
use names::demangle;
pub(crate) use optimize_summary::OptimizeSummary;
pub use rewrite_summary::{RewriteSummary, Skipped};
pub use staleness::Staleness;
pub(crate) use unaccounted::unaccounted_percent;
