//! The jobs that run a user's command. `optimize` instruments, trains, lays out, rewrites and
//! verifies, and on request checks and times the result by running it. `bench` only times.

mod bench;
mod blame;
mod choice;
mod command;
mod mirror;
mod processes;
mod race;
mod saving;
mod stage;
mod statistics;
mod subject;
mod training;
mod trial;
mod tune;
mod witness;

use std::io;
use std::path::Path;
use std::process::Command;

use self::bench::Runner;
pub(crate) use self::bench::bench;
use self::choice::Chosen;
pub(crate) use self::choice::Timing;
pub(crate) use self::command::Template;
pub(crate) use self::processes::{Ended, run_to_end, stop_all};
pub(crate) use self::race::Limits;
use self::stage::Stage;
use self::subject::{Layout, Subject, reopen};
use self::training::Training;
use self::trial::Trial;
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::elf::MappedFile;
use crate::job::rewrite::{Job, LeftAlone, RewriteOptions, Set};
use crate::profiling::layout::ProfileOptions;
use crate::profiling::measure::{counters, saturating_sum};
use crate::recover::Program;
use crate::report::{OptimizeSummary, Optimized, Remarks};

pub(crate) struct Request<'a> {
    pub(crate) save_profile: Option<&'a Path>,
    pub(crate) command: Template<'a>,
    pub(crate) atomic: bool,
    pub(crate) layout: ProfileOptions,
    pub(crate) options: RewriteOptions,
    /// Without this, the command runs exactly once.
    pub(crate) timing: Option<Timing>,
}

/// `run` runs the training command to its end.
pub(crate) fn optimize(
    set: &Set,
    request: &Request<'_>,
    run: impl FnOnce(&mut Command) -> io::Result<Ended>,
    timings: &mut Timings,
) -> Result<OptimizeSummary> {
    // Training may take hours, so whatever would waste it is found out first.
    set.check_writable()?;
    saving::check_writable(set, request)?;
    let (runner, stage) = (Runner::new(request.command), Stage::new(set)?);
    let training = Training::run(request, &stage, run, timings)?;

    let loaded = Vec::from_iter(training.counting.iter().filter(|it| it.was_loaded()));
    let inputs = (loaded.iter()).map(|it| reopen(request, &set.members[it.member].path, it));
    let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
    let files = (inputs.iter()).map(|it| it.parse(request.options.keep_appended));
    let files: Vec<_> = files.collect::<Result<_>>()?;
    let programs: Vec<_> = timings.phase("load", || {
        files.iter().map(Program::load).collect::<Result<_>>()
    })?;

    let mut left_as_is = vec![String::from("it did not run"); set.members.len()];
    (training.refused.iter()).for_each(|(member, why)| left_as_is[*member].clone_from(why));
    let (mut subjects, mut layouts) = (Vec::new(), Vec::new());
    for ((counting, input), program) in loaded.into_iter().zip(&inputs).zip(&programs) {
        let member = &set.members[counting.member];
        let read = || {
            counters::read(
                program,
                MappedFile::open(&counting.counts)?.bytes(),
                "the counts file",
            )
        };
        let measurements = timings
            .phase("read the counts", read)
            .map_err(set.blame(member))?;
        if measurements.functions.is_empty() {
            left_as_is[counting.member] = "it was loaded, but none of its functions ran".into();
            continue;
        }
        let subject = Subject {
            set,
            counting,
            job: Job {
                input: &input.mapped,
                program,
                output: &member.output,
                access: &member.access,
                options: &request.options,
            },
            measurements: matches!(request.timing, Some(Timing::Tune(_)))
                .then(|| measurements.clone()),
            left_alone: LeftAlone::new(),
        };
        match subject.lay_out(measurements, &request.layout, timings) {
            Ok(layout) => {
                layouts.push(layout);
                subjects.push(subject);
            }
            Err(Error::Mismatch(why)) if !set.is_single() => left_as_is[counting.member] = why,
            Err(error) => return Err(error),
        }
    }
    if subjects.is_empty() {
        return Err(training.counted_nothing(&stage));
    }
    let mut remarks = Remarks::default();
    training.idle_skips.report(&request.options, &mut remarks)?;
    remarks.warnings.extend(training.warnings.iter().cloned());
    remarks.warnings.extend(warn_if_short(&layouts));
    // Saved first, so that a failed check does not cost another training run.
    saving::save(request, &subjects, &layouts)?;
    saving::describe(set, request, &subjects, &mut remarks);

    let chosen = match request.timing {
        None => Chosen::built(&subjects, layouts, timings)?,
        Some(timing) => {
            let start = || Trial::new(&stage, runner, &subjects);
            let mut trial = timings.phase("run the input", start)?;
            let passed = blame::until_alike(&mut trial, &mut subjects, &layouts, timings)?;
            let default = (layouts, passed);
            let chosen = Chosen::timed(
                &mut trial,
                &subjects,
                default,
                (&request.layout, timing),
                &mut remarks,
                timings,
            )?;
            stage.clear()?;
            chosen
        }
    };
    let Chosen {
        layouts,
        builds,
        measured,
        tuned,
    } = chosen;
    let new_profiles = match tuned {
        Some(_) => saving::stage(request, &subjects, &layouts)?,
        None => Vec::new(),
    };

    let mut results = Vec::from_iter(left_as_is.into_iter().map(Err));
    let mut by_member = Vec::from_iter(set.members.iter().map(|_| None));
    for ((subject, layout), build) in subjects.iter().zip(layouts).zip(builds) {
        let (member, counted) = (subject.counting.member, &subject.counting.summary);
        results[member] = Ok(Optimized::new(
            counted,
            layout.summary,
            build.summary.clone(),
        ));
        by_member[member] = Some(build);
    }
    set.deliver(by_member, new_profiles)?;
    Ok(OptimizeSummary {
        files: set.summarise(results, remarks),
        other_libraries: training.other_libraries.clone(),
        measured,
        tuned,
    })
}

/// Start-up alone runs much code, but each part of it only a few times.
fn warn_if_short(layouts: &[Layout]) -> Option<String> {
    const LEAST_BLOCKS: u64 = 1_000_000;
    const LEAST_BLOCKS_PER_HOT_BYTE: u64 = 10;
    let entries = layouts.iter().flat_map(|it| &it.profile.functions);
    let blocks = saturating_sum(entries.map(|it| it.weight()));
    let hot_bytes = saturating_sum(layouts.iter().map(|it| it.summary.before.hot_bytes));
    (blocks < LEAST_BLOCKS.max(hot_bytes.saturating_mul(LEAST_BLOCKS_PER_HOT_BYTE))).then(|| {
        format!(
            "the training is too short to trust: it ran only {} blocks of code, so the layout and \
             its predicted gain may be those of start-up; train on a real workload",
            indicatif::HumanCount(blocks)
        )
    })
}
