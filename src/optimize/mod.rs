//! The `optimize` job: instrument, train, lay out, rewrite and verify.

mod stand_in;
mod training;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus};

use self::stand_in::StandIn;
use self::training::Training;
use crate::elf::{Elf, MappedFile, Stamp};
use crate::error::Result;
use crate::instrument::Job;
use crate::layout::ProfileOptions;
use crate::make_profile::{profile_program, save_profile};
use crate::output::{self, Access, Staged};
use crate::recover::Program;
use crate::report::OptimizeSummary;
use crate::rewrite::{self, LeftAlone, RewriteOptions, changed_input};
use crate::skip_list::SkipList;
use crate::timings::Timings;

pub(crate) struct Request<'a> {
    pub(crate) input: &'a Path,
    pub(crate) output: &'a Path,
    pub(crate) save_profile: Option<&'a Path>,
    /// The training command and its arguments, with `{}` and `{dir}` still in them.
    pub(crate) command: &'a [OsString],
    pub(crate) atomic: bool,
    pub(crate) layout: ProfileOptions,
    pub(crate) options: RewriteOptions,
}

/// `run` runs the training command to its end.
pub(crate) fn optimize(
    request: &Request<'_>,
    run: impl FnOnce(&mut Command) -> io::Result<ExitStatus>,
    timings: &mut Timings,
) -> Result<OptimizeSummary> {
    let mapped = MappedFile::open(request.input)?;
    let companion = request.options.open_debug_file()?;
    let file = Elf::parse_with(&mapped, companion.as_ref())?;
    // Training may take hours, so whatever would waste it is found out first.
    output::refuse_appended_data(&file, request.options.keep_appended)?;
    for path in request.save_profile.into_iter().chain([request.output]) {
        Staged::write(path, &Access::for_program(request.input)?, |_| Ok(()))?;
    }
    let training = Training::new(request.command, &file)?;
    let program = timings.phase("load", || Program::load(&file))?;

    let stand_in = StandIn::prepare(request.input, file.soname())?;
    let job = Job {
        functions: SkipList::new(&request.options.skip).others(&program),
        output: &stand_in.file,
        access: Access::for_stand_in(request.input)?,
        counts: stand_in.counts(),
        atomic: request.atomic,
    };
    let instrumented = job.run(&program, timings)?;
    timings.phase("train", || training.run(&stand_in, run))?;
    if Stamp::of(request.input) != Some(mapped.stamp) {
        return Err(changed_input(request.input));
    }
    let measurements = timings.phase("read the counts", || {
        training::read_counts(&program, &stand_in)
    })?;
    drop(stand_in);

    let (profile, layout) =
        profile_program(&program, vec![measurements], &request.layout, timings)?;
    // Saved first, so that a failed check does not cost another training run.
    if let Some(path) = request.save_profile {
        save_profile(&profile, request.input, path)?;
    }
    let job = rewrite::Job {
        input: &mapped,
        program: &program,
        output: request.output,
        options: &request.options,
    };
    let checked = job.run(&profile, &LeftAlone::new(), timings)?;
    let rewrite = checked.summary.clone();
    rewrite::commit(vec![checked], Vec::new(), || ())?;
    Ok(OptimizeSummary::new(instrumented, layout, rewrite))
}
