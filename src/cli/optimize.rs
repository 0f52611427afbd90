//! `restitch optimize`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::Console;
use super::files::refuse_to_overwrite;
use super::instrument::print_uncounted;
use super::profile::LayoutArgs;
use super::rewrite::{OptionArgs, print_warnings};
use crate::error::Result;
use crate::optimize::{Request, optimize};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  restitch optimize app -o app.fast -- {} workload
  restitch optimize app -o app.fast -- sh -c '{} first && {} second >/dev/null'
  restitch optimize libx.so -o libx.fast.so -- env LD_LIBRARY_PATH={dir} ./host workload")]
pub(super) struct Args {
    /// A linked program or shared library
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where to write the result; may be IN
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Keep the sections profile, for `restitch rewrite` or Clang
    #[arg(long, value_name = "FILE")]
    save_profile: Option<PathBuf>,
    /// Count exactly when threads run the same code at once; slower
    #[arg(long)]
    atomic: bool,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    options: OptionArgs,
    /// The training command, in which {} is an instrumented copy of IN and {dir} its folder
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    refuse_to_overwrite(&args.output, args.options.inputs())?;
    if let Some(profile) = &args.save_profile {
        refuse_to_overwrite(
            profile,
            args.options.inputs().chain([&args.input, &args.output]),
        )?;
    }
    let request = Request {
        input: &args.input,
        output: &args.output,
        save_profile: args.save_profile.as_deref(),
        command: &args.command,
        atomic: args.atomic,
        layout: args.layout.options(),
        options: args.options.read()?,
    };
    let summary = optimize(&request, console.runner(), &mut console.timings)?;
    console.warn(&summary.layout.warnings);
    print_uncounted(&summary.uncounted, console);
    print_warnings(&summary.rewrite, console);
    console.summary(&summary)
}
