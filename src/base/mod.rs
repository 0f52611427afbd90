//! What every other module may use: ids, errors, timings and temporary files.

pub mod disjoint_sets;
pub mod error;
pub mod ids;
pub mod profile_error;
pub mod scratch;
pub mod timings;

/// For property tests that meet the same cases on every run.
#[cfg(test)]
pub(crate) fn seeded_cases() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
