//! Results go to standard output; progress, warnings and errors go to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;

use super::{SharedArgs, interrupt};
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::job::optimize::{Ended, run_to_end};

/// Goes up only when a field changes its meaning or is removed.
const JSON_SCHEMA: u32 = 1;

pub(super) struct Console {
    pub(super) timings: Timings,
    pub(super) verbose: bool,
    json: bool,
    quiet: bool,
    shows_timings: bool,
    /// Draws only on a terminal.
    progress: ProgressBar,
}

impl Console {
    pub(super) fn new(args: &SharedArgs) -> Self {
        let progress = if args.quiet {
            ProgressBar::hidden()
        } else {
            ProgressBar::new_spinner()
        };
        let mut timings = Timings::default();
        if !progress.is_hidden() {
            let progress = progress.clone();
            timings.on_start = Some(Box::new(move |phase| {
                progress.enable_steady_tick(Duration::from_millis(100));
                progress.set_message(phase);
            }));
        }
        Self {
            timings,
            verbose: args.verbose,
            json: args.json,
            quiet: args.quiet,
            shows_timings: args.time,
            progress,
        }
    }

    /// Prints what a command was run for, even under `--quiet`.
    pub(super) fn result(&self, result: &(impl Serialize + Display)) -> Result<()> {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            schema: u32,
            #[serde(flatten)]
            result: &'a T,
        }
        self.print(|out| match self.json {
            true => {
                serde_json::to_writer(
                    &mut *out,
                    &Versioned {
                        schema: JSON_SCHEMA,
                        result,
                    },
                )?;
                writeln!(out)
            }
            false => out.write_all(printable(result).as_bytes()),
        })
    }

    pub(super) fn print(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.progress.finish_and_clear();
        let mut out = BufWriter::new(io::stdout().lock());
        let written = write(&mut out);
        match written.and_then(|()| out.flush()) {
            // A reader such as `head` has all that it wants.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.map_err(Error::io("write", Path::new("standard output"))),
        }
    }

    /// Prints an account of work whose real result is a file.
    pub(super) fn summary(&self, summary: &(impl Serialize + Display)) -> Result<()> {
        if self.quiet && !self.json {
            Ok(())
        } else {
            self.result(summary)
        }
    }

    /// A way to run another program that prints, with no progress drawn over it. Under `--json`,
    /// all that it prints goes to standard error.
    pub(super) fn runner(&self) -> impl Fn(&mut Command) -> io::Result<Ended> + use<> {
        let (progress, json) = (self.progress.clone(), self.json);
        move |command| {
            if json {
                command.stdout(io::stderr());
            }
            interrupt::ignoring_ctrl_c(|| progress.suspend(|| run_to_end(command, None)))
        }
    }

    pub(super) fn warn(&self, warnings: &[String]) {
        self.warn_about("", warnings);
    }

    pub(super) fn warn_about(&self, prefix: &str, warnings: &[String]) {
        for warning in warnings {
            self.note(format_args!("warning: {prefix}{warning}"));
        }
    }

    pub(super) fn note(&self, message: impl Display) {
        if !self.quiet {
            self.progress.suspend(|| to_stderr(message));
        }
    }

    pub(super) fn finish(&self, error: Option<&Error>) {
        self.progress.finish_and_clear();
        if let Some(error) = error {
            to_stderr(format_args!("error: {error}"));
        }
        for (phase, time) in self.timings.phases.iter().filter(|_| self.shows_timings) {
            to_stderr(format_args!(
                "{:>9.1} ms  {phase}",
                time.as_secs_f64() * 1e3
            ));
        }
    }
}

fn to_stderr(message: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "{}", printable(&message));
}

/// Names come from files, and must not be able to steer the terminal.
fn printable(text: &impl Display) -> String {
    text.to_string().replace(
        |c: char| c.is_control() && c != '\n' && c != '\t',
        "\u{fffd}",
    )
}
