//! Inlining the hot paths of callees, as `@inline` lines ask.
//!
//! `excerpt` chooses a callee's blocks, and `debt` says how they run without a frame. `splice` puts
//! them into a caller. `side_entries` gives the callee the places where it takes over again.

mod callees;
mod debt;
mod excerpt;
mod side_entries;
mod splice;

pub(super) use callees::Callees;
pub(crate) use excerpt::{Excerpt, Leeway};
pub(super) use side_entries::add_side_entries;
pub(crate) use splice::InlinedCall;
pub(super) use splice::Inliner;
