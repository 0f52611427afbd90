//! `restitch optimize`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::Console;
use super::instrument::print_uncounted;
use super::profile::refuse_to_overwrite;
use super::rewrite::{OptionArgs, print_warnings};
use crate::error::{Error, Result};
use crate::optimize::{Request, optimize};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  restitch optimize app -o app.fast -- {} workload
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
    /// Also inline hot calls to small leaf functions; debuggers then see no frame for them
    #[arg(long)]
    inline: bool,
    #[command(flatten)]
    options: OptionArgs,
    /// The training command, in which {} is an instrumented copy of IN and {dir} its folder
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    if let Some(profile) = &args.save_profile {
        refuse_to_overwrite(profile, [&args.input, &args.output])?;
        if std::path::absolute(profile).ok() == std::path::absolute(&args.output).ok() {
            return Err(Error::Mismatch(
                "--save-profile and --output name the same file".into(),
            ));
        }
    }
    let request = Request {
        input: &args.input,
        output: &args.output,
        save_profile: args.save_profile.as_deref(),
        command: &args.command,
        atomic: args.atomic,
        inlines: args.inline,
        options: args.options.read()?,
    };
    let summary = optimize(&request, console.runner(), &mut console.timings)?;
    for warning in &summary.layout.warnings {
        console.warn(warning);
    }
    print_uncounted(&summary.uncounted, console);
    print_warnings(&summary.rewrite, console);
    console.summary(&summary)
}
