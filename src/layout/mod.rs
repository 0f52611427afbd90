//! Makes a sections profile from counts.
mod blocks;
mod chains;
mod cloning;
mod cover;
mod functions;
mod graph;
pub(crate) mod metrics;
mod predict;
#[cfg(test)]
mod tests;
