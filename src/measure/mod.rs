//! Finds out how often code runs.

mod flow;
mod infer;
mod model;
mod perf;
mod recording;

pub(crate) use model::{scale, weight};
