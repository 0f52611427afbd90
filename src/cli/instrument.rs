//! `restitch instrument`.

use std::path::PathBuf;

use super::Console;
use crate::error::Result;
use crate::instrument::{InstrumentOptions, instrument_timed};
use crate::report::Uncounted;

#[derive(clap::Args)]
#[command(after_help = "\
Each run of OUT adds to the file that $RESTITCH_COUNTS names, or else to OUT.counts.

Example:
  restitch instrument app -o app.counting
  ./app.counting workload
  restitch profile app app.counting.counts -o app.profile")]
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
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    let options = InstrumentOptions {
        atomic: args.atomic,
    };
    let summary = instrument_timed(&args.input, &args.output, &options, &mut console.timings)?;
    for warning in &summary.warnings {
        console.warn(warning);
    }
    print_uncounted(&summary.skipped, console);
    console.summary(&summary)
}

pub(super) fn print_uncounted(uncounted: &[Uncounted], console: &Console) {
    for Uncounted { function, reason } in uncounted.iter().filter(|_| console.verbose) {
        console.note(format_args!("cannot count {function} as {reason}"));
    }
}
