//! The `optimize` job: instrument, train, lay out, rewrite and verify.

mod stand_in;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use self::stand_in::StandIn;
use crate::elf::{Elf, MappedFile};
use crate::error::{Error, Result};
use crate::instrument::Job;
use crate::make_profile::profile_program;
use crate::measure::{Measurements, counters};
use crate::output::Staged;
use crate::recover::{FunctionIndex, Program};
use crate::report::OptimizeSummary;
use crate::rewrite::{RewriteOptions, rewrite_program};
use crate::timings::Timings;

pub(crate) struct Request<'a> {
    pub(crate) input: &'a Path,
    pub(crate) output: &'a Path,
    pub(crate) save_profile: Option<&'a Path>,
    /// The training command and its arguments, with `{}` and `{dir}` still in them.
    pub(crate) command: &'a [OsString],
    pub(crate) atomic: bool,
    pub(crate) inlines: bool,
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
    // Training may take hours, so a path that cannot be written is found out first.
    for path in request.save_profile.into_iter().chain([request.output]) {
        Staged::write(path, None, |_| Ok(()))?;
    }
    let program = timings.phase("load", || Program::load(&file))?;

    let stand_in = StandIn::prepare(request.input, file.soname())?;
    let is_skipped = request.options.skip_filter();
    let is_wanted = |&function: &FunctionIndex| {
        !is_skipped(&program.name(function))
            && !program.names(function).iter().any(|name| is_skipped(name))
    };
    let job = Job {
        functions: program.function_indices().filter(is_wanted).collect(),
        output: &stand_in.file,
        permissions: stand_in::permissions(),
        counts: stand_in.counts(),
        atomic: request.atomic,
    };
    let instrumented = job.run(&program, timings)?;
    timings.phase("train", || train(request.command, &stand_in, run))?;
    let measurements = timings.phase("read the counts", || read_counts(&program, &stand_in))?;
    drop(stand_in);

    let (profile, layout) =
        profile_program(&program, vec![measurements], request.inlines, timings)?;
    // Saved first, so that a failed check does not cost another training run.
    if let Some(path) = request.save_profile {
        Staged::write(path, None, |out| write!(out, "{profile}"))?.commit()?;
    }
    let (output, options) = (request.output, &request.options);
    let rewrite = rewrite_program(&mapped, &program, &profile, output, options, timings)?;
    Ok(OptimizeSummary::new(instrumented, layout, rewrite))
}

fn train(
    words: &[OsString],
    stand_in: &StandIn,
    run: impl FnOnce(&mut Command) -> io::Result<ExitStatus>,
) -> Result<()> {
    let mut filled = words.iter().map(|word| fill_in(word, stand_in));
    let mut command = Command::new(filled.next().unwrap_or_default());
    command.args(filled).env_remove("RESTITCH_COUNTS");
    let status = run(&mut command).map_err(|cause| {
        let program = command.get_program().display();
        Error::CheckFailed(format!(
            "the training command {program} cannot be started: {cause}"
        ))
    })?;
    match status.success() {
        true => Ok(()),
        false => Err(Error::CheckFailed(format!(
            "the training command failed ({status}), so nothing was written; if it is meant to \
             fail, wrap it as in: sh -c '{{}} ARG... || true'"
        ))),
    }
}

/// Replaces each `{}` and `{dir}` in a word.
fn fill_in(word: &OsStr, stand_in: &StandIn) -> OsString {
    let values = [("{}", &stand_in.named), ("{dir}", &stand_in.folder)];
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some((&first, others)) = rest.split_first() {
        let found = (values.iter()).find(|(mark, _)| rest.starts_with(mark.as_bytes()));
        rest = match found {
            Some((mark, path)) => {
                filled.extend(path.as_os_str().as_bytes());
                &rest[mark.len()..]
            }
            None => {
                filled.push(first);
                others
            }
        };
    }
    OsString::from_vec(filled)
}

fn read_counts(program: &Program<'_>, stand_in: &StandIn) -> Result<Measurements> {
    let path = stand_in.counts();
    if !path.exists() {
        return Err(Error::CheckFailed(
            "the training command never ran the instrumented file; name that file as {}, or put \
             its folder {dir} on PATH or LD_LIBRARY_PATH"
                .into(),
        ));
    }
    let file = MappedFile::open(&path)?;
    let measurements = counters::read(program, file.bytes(), "the counts file")?;
    match measurements.functions.is_empty() {
        true => Err(Error::CheckFailed(
            "the training command loaded the instrumented file, but never ran a function of it"
                .into(),
        )),
        false => Ok(measurements),
    }
}
