//! Running the user's command on builds, to see that they do what the input does and how fast.

use std::io::Seek;
use std::process::ExitStatus;
use std::time::Duration;

use super::bench::{Run, Runner, evict};
use super::processes;
use super::race::{LAPS_FOR_AN_INTERVAL, Laps, Limits, Track, race};
use super::stage::{Stage, StandIn};
use super::subject::Subject;
use crate::base::error::{Error, Result};
use crate::job::rewrite::Checked;
use crate::report::{Comparison, Costs};

/// The version that every trial starts with.
pub(super) const INPUT: usize = 0;

/// Every version runs from the same paths, so a program that prints its own sees no difference.
pub(super) struct Trial<'a> {
    stage: &'a Stage<'a>,
    runner: Runner<'a>,
    /// The member that each subject is.
    members: Vec<usize>,
    /// Each has a file for each subject.
    versions: Vec<Vec<StandIn>>,
    printed: Printed,
    /// The input's longest run.
    pub(super) duration: Duration,
}

/// What the input prints.
#[derive(Clone, Copy, PartialEq)]
enum Printed {
    Unknown,
    Always(blake3::Hash),
    Varies,
}

impl<'a> Trial<'a> {
    pub(super) fn new(
        stage: &'a Stage<'a>,
        runner: Runner<'a>,
        subjects: &[Subject<'_, '_>],
    ) -> Result<Self> {
        let members = Vec::from_iter(subjects.iter().map(|it| it.counting.member));
        // Copies, so that they come into memory just as the builds do.
        let inputs = members
            .iter()
            .map(|&it| stage.admit(it, &stage.set.members[it].path));
        let mut trial = Self {
            versions: vec![inputs.collect::<Result<_>>()?],
            printed: Printed::Unknown,
            duration: Duration::ZERO,
            members,
            stage,
            runner,
        };
        trial.observe_input()?;
        trial.observe_input()?;
        Ok(trial)
    }

    /// Takes a build of each subject, and returns the number of that version.
    pub(super) fn add(&mut self, builds: &[Checked]) -> Result<usize> {
        let files = self.members.iter().zip(builds);
        let files = files.map(|(&member, build)| self.stage.admit(member, build.file().path()));
        self.versions.push(files.collect::<Result<_>>()?);
        Ok(self.versions.len() - 1)
    }

    pub(super) fn remove(&mut self, version: usize) {
        self.versions[version].clear();
    }

    /// Whether the input has printed the same on each run so far.
    pub(super) fn compares_output(&self) -> bool {
        self.printed != Printed::Varies
    }

    /// Runs a version, and says how it differs from the input.
    pub(super) fn check(&mut self, version: usize) -> Result<Result<Costs, String>> {
        /// Output may vary only now and then, as when it has the time of day.
        const RUNS_BEFORE_BLAME: usize = 3;
        let limit = self.duration * 10 + Duration::from_secs(5);
        let (run, printed) = self.run_once(version, Some(limit))?;
        if run.ended.wall >= limit {
            return Ok(Err(format!("does not end within {limit:.0?}")));
        }
        if !run.ended.status.success() {
            // The command may no longer work with any version.
            self.observe_input()?;
            return Ok(Err(describe(run.ended.status, &run)));
        }
        for _ in 0..RUNS_BEFORE_BLAME {
            if matches!(self.printed, Printed::Always(it) if it != printed) {
                self.observe_input()?;
            }
        }
        Ok(match self.printed {
            Printed::Always(it) if it != printed => Err("prints something else".into()),
            _ => Ok(run.costs()),
        })
    }

    /// Times the versions, of which the input is the first.
    pub(super) fn time(&mut self, versions: &[usize], limits: Limits) -> Result<Timed> {
        processes::forget_own_peak_memory();
        let random = &mut fastrand::Rng::new();
        Ok(Timed {
            laps: race(self, versions, limits, LAPS_FOR_AN_INTERVAL, random)?,
            memory_floor: processes::own_peak_memory(),
        })
    }

    fn observe_input(&mut self) -> Result<Costs> {
        let (run, printed) = self.run_once(INPUT, None)?;
        if !run.ended.status.success() {
            return Err(Error::CheckFailed(format!(
                "nothing was written, as the command must succeed each time that it is run to be \
                 timed; with the input itself it {}",
                describe(run.ended.status, &run)
            )));
        }
        self.duration = self.duration.max(run.ended.wall);
        self.printed = match self.printed {
            Printed::Unknown => Printed::Always(printed),
            Printed::Always(it) if it == printed => self.printed,
            _ => Printed::Varies,
        };
        Ok(run.costs())
    }

    fn run_once(&self, version: usize, limit: Option<Duration>) -> Result<(Run, blake3::Hash)> {
        (self.versions[version].iter()).try_for_each(|it| self.stage.show(it))?;
        let folder = std::env::temp_dir();
        let open = || tempfile::tempfile().and_then(|it| Ok((it.try_clone()?, it)));
        let (output, mut printed) = open().map_err(Error::io("write in", &folder))?;
        let run = self.runner.run(&self.stage.marks, output.into(), limit)?;
        let hash = (printed.rewind())
            .and_then(|()| Ok(blake3::Hasher::new().update_reader(printed)?.finalize()));
        Ok((run, hash.map_err(Error::io("read in", &folder))?))
    }
}

fn describe(status: ExitStatus, run: &Run) -> String {
    format!("fails ({status}){}", run.last_complaints())
}

/// Every timed run is checked too.
impl Track for Trial<'_> {
    fn evict(&mut self, version: usize) {
        (self.versions[version].iter()).for_each(|it| evict(it.file.path()));
    }

    fn run(&mut self, version: usize) -> Result<Costs> {
        match version {
            INPUT => self.observe_input(),
            _ => self.check(version)?.map_err(|difference| {
                Error::CheckFailed(format!(
                    "nothing was written: with the output, though not on every run, the command {difference}"
                ))
            }),
        }
    }

    fn clock(&self) -> Duration {
        self.runner.clock()
    }
}

pub(super) struct Timed {
    pub(super) laps: Laps,
    memory_floor: u64,
}

impl Timed {
    /// Of the version at this place in the list with the input.
    pub(super) fn comparison(&self, place: usize) -> Comparison {
        self.laps.compare(INPUT, place, self.memory_floor)
    }
}
