//! `restitch bench`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::console::MarkdownArgs;
use super::{Console, values};
use crate::base::error::Result;
use crate::job::optimize::{Limits, Template, bench};
use crate::report::{BenchSummary, Verdict};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  restitch bench app app.fast -- {} workload
  restitch bench prefix prefix.fast --fail-if-slower -- {}/bin/app workload")]
pub(super) struct Args {
    /// The file or folder to compare with
    #[arg(value_name = "A")]
    a: PathBuf,
    /// The one whose time is given as a ratio of A's
    #[arg(value_name = "B")]
    b: PathBuf,
    /// Fail if B is measurably slower
    #[arg(long)]
    fail_if_slower: bool,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    format: MarkdownArgs,
    /// The command to time, in which {} is A or B and {dir} its folder
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,
}

/// The options that `optimize` shares.
#[derive(clap::Args)]
pub(super) struct LimitArgs {
    /// Stop timing after so long, once the command has run nine times with each
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, default_value = "30")]
    budget: Duration,
    /// Stop timing once the 95% interval lies within so much of the ratio
    #[arg(long, value_name = "PERCENT", value_parser = values::share, default_value = "0.5")]
    precision: f64,
}

impl LimitArgs {
    pub(super) fn limits(&self) -> Limits {
        Limits {
            budget: self.budget,
            precision: self.precision / 100.0,
        }
    }
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    console.choose_format(&args.format)?;
    let paths = [args.a.as_path(), args.b.as_path()];
    let time = || bench(paths, Template(&args.command), args.limits.limits());
    let summary = BenchSummary {
        comparison: console.timings.phase("time the command", time)?,
        paths: paths.map(|path| path.display().to_string()),
    };
    let has_failed = args.fail_if_slower && summary.comparison.verdict == Verdict::Slower;
    let (b, ratio) = (&summary.paths[1], summary.comparison.wall);
    let failure = has_failed.then(|| format!("{b} is slower: the ratio is {ratio}"));
    console.verdict(&summary, failure)
}
