//! `restitch profile`.

use std::path::PathBuf;

use super::Console;
use super::files::refuse_to_overwrite;
use crate::base::error::{Error, Result};
use crate::format::elf::{Elf, MappedFile};
use crate::job::make_profile::{load_for, profile_files, save_profile};
use crate::profiling::layout::ProfileOptions;
use crate::profiling::measure::{Origins, Recorded};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  restitch profile app app.counting.counts -o app.profile

  perf record -e cpu-clock:u -- ./app workload
  restitch profile app perf.data -o app.profile

  restitch profile app perf.data --recorded-on app.fast -o app.profile
  restitch profile app web.profile batch.profile.gz --weights 3,1 -o app.profile.gz")]
pub(super) struct Args {
    /// The program or shared library that was measured, without instrumentation
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Counts files, perf.data files, BOLT .fdata files or profiles of any build; several are merged
    #[arg(value_name = "DATA", required = true)]
    data: Vec<PathBuf>,
    /// The perf.data files are of this output of IN, which may be stripped
    #[arg(long, value_name = "OUT")]
    recorded_on: Option<PathBuf>,
    /// Multiply each file's counts by a whole number, in the order of DATA
    #[arg(long, value_name = "N,N...", value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    weights: Vec<u64>,
    /// Where to write the sections profile; with gzip if the name ends in .gz
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    layout: LayoutArgs,
}

/// The options that `optimize` shares.
#[derive(clap::Args)]
pub(super) struct LayoutArgs {
    /// Inline hot calls even where the file's debug information cannot show that
    #[arg(long)]
    inline: bool,
    /// Inline no calls, so that probes and breakpoints on a function's symbol see them all
    #[arg(long, conflicts_with = "inline")]
    no_inline: bool,
    /// Let the kernel map a large program with huge pages; its load address is then less random
    #[arg(long)]
    huge_pages: bool,
    /// In a fixed-address file, leave short functions in place if pointers call them
    #[arg(long)]
    keep_callbacks: bool,
    /// Keep hot branches off 32-byte boundaries, which slow Intel's Skylake to Comet Lake
    #[arg(long)]
    align_branches: bool,
}

impl LayoutArgs {
    pub(super) fn options(&self) -> ProfileOptions {
        ProfileOptions {
            inline: self.inline,
            no_inline: self.no_inline,
            huge_pages: self.huge_pages,
            keep_callbacks: self.keep_callbacks,
            align_branches: self.align_branches,
            ..ProfileOptions::default()
        }
    }
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    refuse_to_overwrite(
        &args.output,
        args.data
            .iter()
            .chain([&args.input])
            .chain(&args.recorded_on),
    )?;
    if ![0, args.data.len()].contains(&args.weights.len()) {
        return Err(Error::Mismatch(format!(
            "--weights needs one number for each of the {} files",
            args.data.len()
        )));
    }
    let mapped = MappedFile::open(&args.input)?;
    let file = Elf::open(&mapped)?;
    let program = console
        .timings
        .phase("load", || load_for(&file, &args.data))?;
    let output = args
        .recorded_on
        .as_deref()
        .map(MappedFile::open)
        .transpose()?;
    let output = output.as_ref().map(Elf::open).transpose()?;
    let find = |output| {
        Origins::find(&file, output).map_err(|error| match error {
            Error::CheckFailed(why) => Error::Mismatch(format!(
                "--recorded-on must name an output of {}: {why}",
                args.input.display()
            )),
            other => other,
        })
    };
    let origins = console.timings.phase("pair the instructions", || {
        output.as_ref().map(find).transpose()
    })?;
    let recorded = Recorded {
        path: args.recorded_on.as_ref().unwrap_or(&args.input),
        origins: origins.as_ref(),
    };
    let (profile, summary) = profile_files(
        &program,
        recorded,
        &args.data,
        &args.weights,
        &args.layout.options(),
        &mut console.timings,
    )?;
    console.timings.phase("write", || {
        save_profile(&profile, &args.input, &args.output)
    })?;
    // The process ends with this job, so freeing these would only cost time.
    std::mem::forget((profile, program));
    console.warn(&summary.warnings);
    console.summary(&summary)
}
