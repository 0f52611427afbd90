//! Inlining the hot paths of callees, as `@inline` lines ask.
//!
//! `choice` makes an `excerpt` from a callee's `usable` blocks, and `debt` says how they run without a
//! frame. `splice` puts them into a caller, and `side_entries` has the callee take over again.

mod callees;
mod choice;
mod debt;
mod excerpt;
mod side_entries;
mod splice;
mod usable;

pub(super) use callees::Callees;
pub(crate) use choice::Leeway;
pub(crate) use excerpt::Excerpt;
pub(super) use side_entries::add_side_entries;
pub(crate) use splice::InlinedCall;
pub(super) use splice::Inliner;
