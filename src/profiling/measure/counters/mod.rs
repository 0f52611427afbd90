//! Exact counts: which counters a function gets, the file that they are kept in, and reading it.
//!
//! The file holds bare counters, and says which arcs of a function's network they are on. The
//! network follows from the function's graph, so the reader builds it again.

mod dispatch;
mod estimate;
pub(crate) mod file;
mod network;
mod read;
mod spanning;

pub(crate) use dispatch::SharedJump;
pub(super) use network::Solved;
pub(crate) use network::{ArcRole, Network};
pub(super) use read::solve;
pub(crate) use read::{Tally, check_misfits, read};
