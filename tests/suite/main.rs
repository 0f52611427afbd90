//! The black-box tests: compile, rewrite, run, compare. They form one binary so that they link once.
//!
//! Each area is a module whose `trials` function lists its tests. See `support` for the helpers.

#[macro_use]
mod support;

mod address_maps;
mod alignment;
mod architecture;
mod campaign;
mod command_line;
mod comparing;
mod csmith;
mod damage;
mod debug_info;
mod exception_tables;
mod growth;
mod headers;
mod inlining;
mod instrumentation;
mod jobs;
mod limits;
mod mutants;
mod names;
mod oracle;
mod output_shape;
mod packaging;
mod page;
mod prefetch;
mod programs;
mod rare_options;
mod real_programs;
mod refusals;
mod releases;
mod reporting;
mod samples;
mod shipped;
mod stale_profiles;
mod sweep;
mod writing;

fn main() -> std::process::ExitCode {
    let areas = [
        // The slowest come first, so that no core idles at the end.
        real_programs::trials(),
        campaign::trials(),
        shipped::trials(),
        releases::trials(),
        debug_info::trials(),
        instrumentation::trials(),
        inlining::trials(),
        jobs::trials(),
        programs::trials(),
        csmith::trials(),
        stale_profiles::trials(),
        comparing::trials(),
        page::trials(),
        samples::trials(),
        mutants::trials(),
        oracle::trials(),
        address_maps::trials(),
        output_shape::trials(),
        prefetch::trials(),
        rare_options::trials(),
        growth::trials(),
        exception_tables::trials(),
        packaging::trials(),
        names::trials(),
        headers::trials(),
        alignment::trials(),
        command_line::trials(),
        architecture::trials(),
        reporting::trials(),
        refusals::trials(),
        damage::trials(),
        limits::trials(),
        writing::trials(),
        sweep::trials(),
    ];
    support::run_trials(areas.into_iter().flatten().collect())
}
