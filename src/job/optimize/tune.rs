//! Choosing among layouts by timing them.
//!
//! Whichever wins a race looks better than it is, by its luck. So the winner is timed afresh beside
//! the input and the default, and only those runs decide.

use std::collections::HashSet;
use std::time::Duration;

use super::blame::Passed;
use super::race::{Limits, Track, fastest};
use super::subject::{Layout, Subject};
use super::training::hash;
use super::trial::{INPUT, Trial};
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::elf::MappedFile;
use crate::job::rewrite::Checked;
use crate::profiling::layout::ProfileOptions;
use crate::report::{Comparison, Tuning, Verdict};

const DEFAULT: &str = "the default layout";
/// The shares of the budget after which no more candidates are built, and the race ends.
const BUILDING: f64 = 0.25;
const RACING: f64 = 0.5;
/// Halving runs a candidate in two heats on average, at least three times in each.
const RUNS_PER_CANDIDATE: u32 = 6;

type Change = (&'static str, fn(&mut ProfileOptions));

const NO_INLINE: Change = ("--no-inline", |it| it.no_inline = !it.inline);
const ALIGN: Change = ("--align-branches", |it| it.align_branches = true);
const CALLBACKS: Change = ("--keep-callbacks", |it| it.keep_callbacks = true);
const HUGE_PAGES: Change = ("--huge-pages", |it| it.huge_pages = true);
const MORE_CLONES: Change = ("more clones", |it| it.clone_price_doublings = -2);
const FEWER_CLONES: Change = ("fewer clones", |it| it.clone_price_doublings = 3);
const OLD_ORDER: Change = ("the input's order of functions", |it| it.keeps_order = true);

/// The likeliest first, since a short budget takes only the first few.
const CANDIDATES: [&[Change]; 11] = [
    &[ALIGN, CALLBACKS, HUGE_PAGES],
    &[CALLBACKS, HUGE_PAGES],
    &[ALIGN],
    &[NO_INLINE],
    &[FEWER_CLONES],
    &[MORE_CLONES],
    &[OLD_ORDER],
    &[HUGE_PAGES],
    &[CALLBACKS],
    &[ALIGN, CALLBACKS, HUGE_PAGES, MORE_CLONES],
    &[ALIGN, CALLBACKS, HUGE_PAGES, FEWER_CLONES],
];

/// A layout and a build for each subject.
pub(super) struct Candidate {
    pub(super) layouts: Vec<Layout>,
    pub(super) builds: Vec<Checked>,
    name: String,
    version: usize,
}

pub(super) fn tune(
    trial: &mut Trial<'_>,
    subjects: &[Subject<'_, '_>],
    (layouts, default): (Vec<Layout>, Passed),
    (options, limits): (&ProfileOptions, Limits),
    timings: &mut Timings,
) -> Result<(Candidate, Comparison, Tuning)> {
    let start = trial.clock();
    let left = |trial: &Trial<'_>, share| {
        (start + limits.budget.mul_f64(share)).saturating_sub(trial.clock())
    };
    let mut seen = HashSet::from([hashes(&default.builds)?]);
    let mut field = vec![Candidate {
        layouts,
        builds: default.builds,
        name: DEFAULT.into(),
        version: default.version,
    }];
    let mut dropped = Vec::new();
    for changes in CANDIDATES {
        let needed = trial.duration * RUNS_PER_CANDIDATE * (field.len() as u32 + 1);
        if left(trial, BUILDING) == Duration::ZERO || left(trial, RACING) < needed {
            break;
        }
        let name = Vec::from_iter(changes.iter().map(|it| it.0)).join(", ");
        let mut options = options.clone();
        changes.iter().for_each(|(_, change)| change(&mut options));
        match build(subjects, &options, timings) {
            Ok((_, builds)) if !seen.insert(hashes(&builds)?) => {}
            Ok((layouts, builds)) => {
                let version = trial.add(&builds)?;
                match timings.phase("check by running", || trial.check(version))? {
                    Ok(_) => field.push(Candidate {
                        layouts,
                        builds,
                        name,
                        version,
                    }),
                    Err(difference) => {
                        dropped.push(format!("with {name}, the command {difference}"))
                    }
                }
            }
            Err(
                Error::CheckFailed(why)
                | Error::GateFailed(why, _)
                | Error::Mismatch(why)
                | Error::Unsupported(why),
            ) => {
                dropped.push(format!("with {name}, {why}"));
            }
            Err(error) => return Err(error),
        }
    }

    let candidates = Vec::from_iter(field.iter().map(|it| it.name.clone()));
    let (versions, budget) = (
        field.iter().map(|it| it.version).collect(),
        left(trial, RACING),
    );
    let heats = || {
        fastest(
            trial,
            versions,
            Limits { budget, ..limits },
            &mut fastrand::Rng::new(),
        )
    };
    let winner = timings.phase("race the candidates", heats)?;
    field.retain(|it| it.version == winner || it.version == default.version);

    let finalists = Vec::from_iter([INPUT].into_iter().chain(field.iter().map(|it| it.version)));
    let budget = left(trial, 1.0);
    let timed = timings.phase("confirm the winner", || {
        trial.time(&finalists, Limits { budget, ..limits })
    })?;
    let beats = |place, other| timed.laps.wall_ratio(other, place).verdict() == Verdict::Faster;
    let last = finalists.len() - 1;
    let place = if beats(last, 1) || beats(last, 0) && !beats(1, 0) {
        last
    } else {
        1
    };
    let mut chosen = field.swap_remove(place - 1);
    let tuning = Tuning {
        kept: beats(place, 0).then(|| chosen.name.clone()),
        against_default: (place > 1).then(|| timed.laps.wall_ratio(1, place)),
        candidates,
        dropped,
    };
    if tuning.kept.is_none() {
        chosen.change_nothing(subjects, timings)?;
    }
    Ok((chosen, timed.comparison(place), tuning))
}

fn build(
    subjects: &[Subject<'_, '_>],
    options: &ProfileOptions,
    timings: &mut Timings,
) -> Result<(Vec<Layout>, Vec<Checked>)> {
    let counted = subjects
        .iter()
        .filter_map(|it| Some((it, it.measurements.clone()?)));
    let build = |(subject, measurements): (&Subject<'_, '_>, _)| {
        let layout = subject.lay_out(measurements, options, timings)?;
        let build = subject.build(&layout.profile, timings)?;
        Ok((layout, build))
    };
    counted.map(build).collect()
}

fn hashes(builds: &[Checked]) -> Result<Vec<blake3::Hash>> {
    let files = builds.iter().map(|it| MappedFile::open(it.file().path()));
    files.map(|file| Ok(hash(&file?))).collect()
}

impl Candidate {
    /// The profiles keep their counts and ask for nothing, so they too give the input unchanged.
    fn change_nothing(
        &mut self,
        subjects: &[Subject<'_, '_>],
        timings: &mut Timings,
    ) -> Result<()> {
        self.builds.clear();
        for (subject, Layout { profile, summary }) in subjects.iter().zip(&mut self.layouts) {
            profile.ask_for_nothing();
            (summary.after, summary.clones) = (summary.before, 0);
            (self.builds).push(subject.build_without_gates(
                profile,
                &subject.left_alone,
                timings,
            )?);
        }
        Ok(())
    }
}
