//! What every other module may use: ids, errors, timings and temporary files.

pub mod disjoint_sets;
pub mod error;
pub mod ids;
pub mod profile_error;
pub mod scratch;
pub mod timings;
