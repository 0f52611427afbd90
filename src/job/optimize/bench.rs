//! The `bench` job: time a command on two files or folders.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};

use super::command::{Marks, Template};
use super::processes::{self, Ended};
use super::race::{LAPS_FOR_AN_INTERVAL, Limits, Track, race};
use crate::base::error::{Error, Result};
use crate::job::rewrite::{Found, folder_of};
use crate::report::{Comparison, Costs};

pub(crate) fn bench(
    paths: [&Path; 2],
    command: Template<'_>,
    limits: Limits,
) -> Result<Comparison> {
    if !command.has_marks() {
        return Err(Error::Mismatch(
            "the command has no {} or {dir}, so it would do the same for A and B".into(),
        ));
    }
    let mut track = Bench {
        sides: [Side::new(paths[0])?, Side::new(paths[1])?],
        runner: Runner::new(command),
    };
    processes::forget_own_peak_memory();
    let random = &mut fastrand::Rng::new();
    let laps = race(&mut track, &[0, 1], limits, LAPS_FOR_AN_INTERVAL, random)?;
    Ok(laps.compare(0, 1, processes::own_peak_memory()))
}

struct Bench<'a> {
    sides: [Side<'a>; 2],
    runner: Runner<'a>,
}

struct Side<'a> {
    name: &'a Path,
    marks: Marks,
    binaries: Vec<PathBuf>,
}

impl<'a> Side<'a> {
    fn new(name: &'a Path) -> Result<Self> {
        let file = name.metadata().and_then(|_| std::path::absolute(name));
        let file = file.map_err(Error::io("read", name))?;
        let (folder, binaries) = match file.is_dir() {
            true => (file.clone(), Found::below(&file, None)?.binaries),
            false => (folder_of(&file).to_owned(), vec![file.clone()]),
        };
        Ok(Self {
            name,
            marks: Marks { file, folder },
            binaries,
        })
    }
}

impl Track for Bench<'_> {
    fn evict(&mut self, version: usize) {
        self.sides[version].binaries.iter().for_each(|it| evict(it));
    }

    fn run(&mut self, version: usize) -> Result<Costs> {
        let side = &self.sides[version];
        let run = self.runner.run(&side.marks, Stdio::null(), None)?;
        match run.ended.status.success() {
            true => Ok(run.costs()),
            false => Err(Error::CheckFailed(format!(
                "the command failed with {} ({}){}",
                side.name.display(),
                run.ended.status,
                run.last_complaints()
            ))),
        }
    }

    fn clock(&self) -> Duration {
        self.runner.clock()
    }
}

/// Only pages that are clean can be dropped. If this fails, the timings are merely less fair.
pub(super) fn evict(path: &Path) {
    if let Some(Ok(file)) = path.is_file().then(|| File::open(path)) {
        let _ = file.sync_data();
        let _ = fadvise(&file, 0, None, Advice::DontNeed);
    }
}

/// Runs a command again and again, alike each time and without a sound.
pub(super) struct Runner<'a> {
    command: Template<'a>,
    /// Our standard input and where it began, if it can be read again.
    input: Option<(File, u64)>,
    start: Instant,
}

pub(super) struct Run {
    pub(super) ended: Ended,
    complaints: File,
}

impl<'a> Runner<'a> {
    /// Call it before anything reads standard input.
    pub(super) fn new(command: Template<'a>) -> Self {
        let input = io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map(File::from)
            .ok();
        let input = input.filter(|it| it.metadata().is_ok_and(|it| it.is_file()));
        Self {
            command,
            input: input.and_then(|mut it| it.stream_position().ok().map(|at| (it, at))),
            start: Instant::now(),
        }
    }

    pub(super) fn run(&self, marks: &Marks, output: Stdio, limit: Option<Duration>) -> Result<Run> {
        let mut command = self.command.fill(marks);
        let complaints = self.connect(command.stdout(output));
        let complaints = complaints.map_err(Error::io("write in", &std::env::temp_dir()))?;
        let ended = processes::run_to_end(&mut command, limit);
        Ok(Run {
            ended: ended.map_err(|cause| self.command.not_started(cause))?,
            complaints,
        })
    }

    /// Standard error goes to a file, since a daemon could hold a pipe open for ever.
    fn connect(&self, command: &mut Command) -> io::Result<File> {
        command.stdin(Stdio::null());
        if let Some((input, start)) = &self.input {
            let mut input = input.try_clone()?;
            input.seek(SeekFrom::Start(*start))?;
            command.stdin(input);
        }
        let complaints = tempfile::tempfile()?;
        command.stderr(complaints.try_clone()?);
        Ok(complaints)
    }

    pub(super) fn clock(&self) -> Duration {
        self.start.elapsed()
    }
}

impl Run {
    pub(super) fn costs(&self) -> Costs {
        Costs {
            wall_seconds: self.ended.wall.as_secs_f64(),
            cpu_seconds: self.ended.cpu.as_secs_f64(),
            peak_memory: self.ended.peak_memory,
        }
    }

    /// The end of its standard error, as indented lines to add to a message.
    pub(super) fn last_complaints(&self) -> String {
        const BYTES: u64 = 1000;
        let (mut file, mut bytes) = (&self.complaints, Vec::new());
        let size = file.metadata().map_or(0, |it| it.len());
        let _ = (file.seek(SeekFrom::Start(size.saturating_sub(BYTES))))
            .and_then(|_| file.take(BYTES).read_to_end(&mut bytes));
        let text = String::from_utf8_lossy(&bytes);
        text.lines().map(|line| format!("\n  {line}")).collect()
    }
}
