//! Results as values, which serialise to JSON and display as text.

mod bench_summary;
pub mod compare;
pub(crate) mod diff;
pub(crate) mod dump;
mod instrument_summary;
mod layout_summary;
pub(crate) mod markdown;
mod names;
mod optimize_summary;
mod rewrite_summary;
mod set_summary;
mod staleness;
mod unaccounted;
mod wording;

pub(crate) use bench_summary::{BenchSummary, Comparison, Costs, Ratio, Verdict};
pub use instrument_summary::{InstrumentSummary, Uncounted};
pub use layout_summary::LayoutSummary;
use names::demangle;
pub(crate) use names::{any_spelling, one_line};
pub(crate) use optimize_summary::{OptimizeSummary, Optimized, Tuning};
pub use rewrite_summary::{RewriteSummary, Skipped};
pub(crate) use set_summary::{FileSummary, Files, Remarks, Row};
pub use staleness::Staleness;
pub(crate) use unaccounted::unaccounted_percent;
