//! The black-box tests: compile, rewrite, run, compare. They form one binary so that they link once.
//!
//! Each area is a module whose `trials` function lists its tests. See `support` for the helpers.

#[macro_use]
mod support;

mod real_programs;

fn main() -> std::process::ExitCode {
    let areas = [
        // The slowest come first, so that no core idles at the end.
        real_programs::trials(),
    ];
    support::run_trials(areas.into_iter().flatten().collect())
}
