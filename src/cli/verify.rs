//! `restitch verify`.

use std::path::PathBuf;

use super::Console;
use crate::base::error::Result;
use crate::verify::examine_files;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  restitch verify app app.fast")]
pub(super) struct Args {
    /// The file that was rewritten
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The result of the rewrite
    #[arg(value_name = "OUT")]
    output: PathBuf,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    let examine = || examine_files(&args.input, &args.output);
    let report = console.timings.phase("verify", examine)?;
    let failure = report.check().err().map(|difference| {
        format!(
            "{difference}\n  IN must come first, and be the very file that OUT was rewritten from"
        )
    });
    console.checked_summary(&report, failure)
}
