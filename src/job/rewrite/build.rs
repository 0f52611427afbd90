//! The first step of a rewrite: fit the profile to the program, run the back end, and sum up.

use super::{Job, LeftAlone};
use crate::backend::{self, Files, Request};
use crate::base::error::Result;
use crate::base::timings::Timings;
use crate::format::profile::Profile;
use crate::job::skip_list::SkipList;
use crate::plan::Planner;
use crate::profiling::stale;
use crate::recover::{FunctionIndex, Program};
use crate::report::{self, RewriteSummary};

/// An output that is complete, but neither checked nor in place. Dropping it removes its files.
pub(super) struct Built {
    pub(super) summary: RewriteSummary,
    pub(super) moved: Vec<FunctionIndex>,
    pub(super) files: Files,
}

pub(super) fn build(
    job: &Job<'_, '_>,
    given: &Profile,
    left_alone: &LeftAlone,
    timings: &mut Timings,
) -> Result<Built> {
    let (program, options) = (job.program, job.options);

    let skips = SkipList::new(&options.skip);
    let is_skipped = |function| left_alone.contains_key(&function) || skips.has(program, function);
    let (profile, fit) = timings.phase("match", || stale::adapt(program, given))?;
    let profile_warnings = profile.warnings.clone();
    let request = Request {
        program,
        input: &job.input.path,
        output: job.output,
        access: job.access,
        is_left_alone: &is_skipped,
        sections: options.sections,
        debug_info: options.debug_info,
        debug_file: options.debug_file.as_deref(),
        stays_stripped: options.stays_stripped,
        suits_huge_pages: profile.requests.huge_pages,
        #[cfg(test)]
        faults: backend::Faults::NONE,
    };
    let planner = Planner {
        program,
        profile,
        symbol_order: &options.symbol_order,
        is_excluded: &is_skipped,
    };
    let (outcome, files) = backend::build(&request, planner, timings)?;

    let size_before = job.input.bytes().len() as u64;
    let mut summary = RewriteSummary::new(profile_warnings, &outcome, size_before);
    complete_summary(&mut summary, program, fit, left_alone);
    summary.size_after = files.size;
    summary.warnings.extend(files.warnings.iter().cloned());
    summary.notes.extend(files.notes.iter().cloned());
    Ok(Built {
        summary,
        moved: outcome.moved,
        files,
    })
}

fn complete_summary(
    summary: &mut RewriteSummary,
    program: &Program<'_>,
    fit: Option<stale::Fit>,
    left_alone: &LeftAlone,
) {
    summary.explain_exclusions(left_alone.iter().map(|(&it, &why)| (program.name(it), why)));
    summary.unaccounted_percent = report::unaccounted_percent(program);
    if let Some(fit) = &fit {
        summary.note_staleness(fit);
    }
    if summary.rewritten == 0 {
        summary
            .warnings
            .push("nothing was applied: no function has moved".into());
    }
    if program.image.file.is_rewritten() {
        let warning = "the input is already an output of restitch, and each rewrite adds to its size; \
                       start from the file that the linker wrote";
        summary.warnings.push(warning.into());
    }
}
