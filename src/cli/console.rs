//! Results go to standard output; progress, warnings and errors go to standard error.

use std::cell::Cell;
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
use crate::report::RewriteSummary;
use crate::report::markdown::{self, Markdown};

/// Goes up only when a field changes its meaning or is removed.
const JSON_SCHEMA: u32 = 1;

/// The option of the commands whose results suit a job's summary.
#[derive(clap::Args)]
pub(super) struct MarkdownArgs {
    /// Print the result as Markdown, for a job's summary or a pull request
    #[arg(long)]
    markdown: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Text,
    Json,
    Markdown,
}

pub(super) struct Console {
    pub(super) timings: Timings,
    pub(super) verbose: bool,
    format: Format,
    has_printed: Cell<bool>,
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
            format: if args.json {
                Format::Json
            } else {
                Format::Text
            },
            has_printed: Cell::new(false),
            quiet: args.quiet,
            shows_timings: args.time,
            progress,
        }
    }

    pub(super) fn choose_format(&mut self, args: &MarkdownArgs) -> Result<()> {
        match (args.markdown, self.format) {
            (false, _) => {}
            (true, Format::Json) => {
                self.format = Format::Text;
                return Err(Error::Mismatch(
                    "give --json or --markdown, not both".into(),
                ));
            }
            (true, _) => self.format = Format::Markdown,
        }
        Ok(())
    }

    /// Prints what a command was run for, even under `--quiet`.
    pub(super) fn result(&self, result: &(impl Serialize + Display)) -> Result<()> {
        self.write(result, None)
    }

    /// Prints an account of work whose real result is a file.
    pub(super) fn summary(&self, summary: &(impl Serialize + Display)) -> Result<()> {
        self.checked_summary(summary, None)
    }

    /// The same, and then fails if there is a `failure`.
    pub(super) fn checked_summary(
        &self,
        summary: &(impl Serialize + Display),
        failure: Option<String>,
    ) -> Result<()> {
        if !self.is_silent() {
            self.write(summary, failure.as_deref())?;
        }
        failure.map_or(Ok(()), |why| Err(Error::CheckFailed(why)))
    }

    /// Whether a summary would not be printed.
    pub(super) fn is_silent(&self) -> bool {
        self.quiet && self.format == Format::Text
    }

    /// Prints a result, even under `--quiet`, and then fails if there is a `failure`.
    pub(super) fn verdict(
        &self,
        result: &(impl Serialize + Display + Markdown),
        failure: Option<String>,
    ) -> Result<()> {
        match self.format {
            Format::Markdown => self.write_markdown(result.markdown(), failure.as_deref())?,
            Format::Text | Format::Json => self.write(result, failure.as_deref())?,
        }
        failure.map_or(Ok(()), |why| Err(Error::CheckFailed(why)))
    }

    fn write(&self, result: &(impl Serialize + Display), failure: Option<&str>) -> Result<()> {
        match self.format {
            Format::Json => self.write_json(Some(result), failure),
            _ => self.print(|out| out.write_all(printable(result).as_bytes())),
        }
    }

    fn write_json<T: Serialize>(&self, result: Option<&T>, failure: Option<&str>) -> Result<()> {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            schema: u32,
            failure: Option<&'a str>,
            #[serde(flatten)]
            result: Option<&'a T>,
        }
        let object = Versioned {
            schema: JSON_SCHEMA,
            failure,
            result,
        };
        self.print(|out| {
            serde_json::to_writer(&mut *out, &object)?;
            writeln!(out)
        })
    }

    fn write_markdown(&self, blocks: Vec<String>, failure: Option<&str>) -> Result<()> {
        let text = printable(&markdown::document(blocks, failure));
        self.print(|out| out.write_all(text.as_bytes()))
    }

    /// A check that has stopped a job still reports to the script that waits for it.
    fn write_failure(&self, error: &Error) -> Result<()> {
        let figures = match error {
            Error::GateFailed(_, figures) => figures.downcast_ref::<RewriteSummary>(),
            _ => None,
        };
        let why = error.to_string();
        match self.format {
            Format::Text => Ok(()),
            Format::Json => self.write_json(figures, Some(&why)),
            Format::Markdown => self.write_markdown(
                figures.map(Markdown::markdown).unwrap_or_default(),
                Some(&why),
            ),
        }
    }

    pub(super) fn print(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.progress.finish_and_clear();
        self.has_printed.set(true);
        let mut out = BufWriter::new(io::stdout().lock());
        let written = write(&mut out);
        match written.and_then(|()| out.flush()) {
            // A reader such as `head` has all that it wants.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.map_err(Error::io("write", Path::new("standard output"))),
        }
    }

    /// A way to run another program that prints, with no progress drawn over it. Under `--json`
    /// and `--markdown`, all that it prints goes to standard error.
    pub(super) fn runner(&self) -> impl Fn(&mut Command) -> io::Result<Ended> + use<> {
        let (progress, is_text) = (self.progress.clone(), self.format == Format::Text);
        move |command| {
            if !is_text {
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
            self.note(indented(&format!("warning: {prefix}{warning}")));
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
            if error.is_failed_check() && !self.has_printed.get() {
                // The check's own failure is the one to tell of.
                let _ = self.write_failure(error);
            }
            match error {
                Error::Profile(_) => to_stderr(format_args!("error: {error}")),
                _ => to_stderr(indented(&format!("error: {error}"))),
            }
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

/// So that no name in a message can start a line, and pass for another message.
fn indented(message: &str) -> String {
    message.replace("\n  ", "\n").replace('\n', "\n  ")
}

/// Names come from files, and must not be able to steer the terminal.
fn printable(text: &impl Display) -> String {
    text.to_string().replace(
        |c: char| c.is_control() && c != '\n' && c != '\t',
        "\u{fffd}",
    )
}
