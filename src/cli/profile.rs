//! `restitch profile`.

use std::path::{Path, PathBuf};

use super::Console;
use crate::error::{Error, Result};
use crate::make_profile::make_profile_timed;
use crate::output::Staged;
use crate::profile::Profile;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  perf record -e cpu-clock:u -- ./app workload\n  restitch profile app perf.data -o app.profile"
)]
pub(super) struct Args {
    /// The program or shared library that was measured, without instrumentation
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Counts files, perf.data files or BOLT .fdata files; several are merged
    #[arg(value_name = "DATA", required = true)]
    data: Vec<PathBuf>,
    /// Where to write the sections profile
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Also inline hot calls to small leaf functions; debuggers then see no frame for them
    #[arg(long)]
    inline: bool,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    refuse_to_overwrite(&args.output, args.data.iter().chain([&args.input]))?;
    let (profile, summary) =
        make_profile_timed(&args.input, &args.data, args.inline, &mut console.timings)?;
    console
        .timings
        .phase("write", || save(&profile, &args.output))?;
    summary
        .warnings
        .iter()
        .for_each(|warning| console.warn(warning));
    console.summary(&summary)
}

pub(super) fn save(profile: &Profile, path: &Path) -> Result<()> {
    Staged::write(path, None, |out| write!(out, "{profile}"))?.commit()
}

/// A profile cannot stand in for the binary or the measurements that it was made from.
pub(super) fn refuse_to_overwrite<'a>(
    result: &Path,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let Ok(target) = result.canonicalize() else {
        return Ok(());
    };
    match inputs
        .into_iter()
        .find(|input| input.canonicalize().is_ok_and(|input| input == target))
    {
        Some(input) => Err(Error::Mismatch(format!(
            "the result would overwrite {}; give it another name",
            input.display()
        ))),
        None => Ok(()),
    }
}
