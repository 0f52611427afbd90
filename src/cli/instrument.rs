//! `restitch instrument`.

use std::path::PathBuf;

use super::Console;
use super::files::refuse_to_overwrite;
use crate::base::error::Result;
use crate::job::instrument::{InstrumentOptions, instrument_timed};
use crate::report::Uncounted;
use crate::report::one_line;

#[derive(clap::Args)]
#[command(after_help = "\
Each run of OUT adds to the file that $RESTITCH_COUNTS names, or else to OUT.counts.

Example:
  restitch instrument app -o app.counting
  ./app.counting workload
  restitch profile app app.counting.counts -o app.profile
  restitch rewrite app --profile app.profile -o app.fast")]
pub(super) struct Args {
    /// A linked program or shared library
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where to write the instrumented copy
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Count exactly when threads run the same code at once; slower
    #[arg(long)]
    atomic: bool,
    /// Leave functions alone whose name (mangled or demangled) matches, with * and ?; may be repeated
    #[arg(long, value_name = "PATTERN")]
    skip: Vec<String>,
    /// Take an input with appended data, and store that both at its old offset and at the end
    #[arg(long)]
    keep_appended: bool,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    // The counts are of use only with the input.
    refuse_to_overwrite(&args.output, [&args.input])?;
    let options = InstrumentOptions {
        atomic: args.atomic,
        skip: args.skip.clone(),
        keep_appended: args.keep_appended,
    };
    let summary = instrument_timed(&args.input, &args.output, &options, &mut console.timings)?;
    console.warn(&summary.warnings);
    print_uncounted("", &summary.skipped, console);
    console.summary(&summary)
}

pub(super) fn print_uncounted(prefix: &str, uncounted: &[Uncounted], console: &Console) {
    for Uncounted { function, reason } in uncounted.iter().filter(|_| console.verbose) {
        let function = one_line(function);
        console.note(format_args!("{prefix}cannot count {function} as {reason}"));
    }
}
