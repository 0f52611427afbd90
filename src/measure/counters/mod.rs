//! Exact counts: which counters a function gets, the file that they are kept in, and reading it.
//!
//! The file holds bare counters. What each one counts follows from the function's graph, so the
//! reader works it out again, in the same way as the instrumenter did.

mod dispatch;
mod estimate;
pub(crate) mod file;
mod network;
mod read;
mod spanning;

pub(crate) use dispatch::SharedJump;
pub(crate) use network::{Network, Passage};
pub(crate) use read::read;
pub(super) use read::{counted_on_other_blocks, solve};
