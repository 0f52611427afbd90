//! `restitch verify`.

use std::path::PathBuf;

use super::Console;
use crate::elf::MappedFile;
use crate::error::Result;
use crate::verify::verify;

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
    let input = MappedFile::open(&args.input)?;
    let output = MappedFile::open(&args.output)?;
    let report = console
        .timings
        .phase("verify", || verify(input.bytes(), output.bytes()))?;
    console.summary(&report)?;
    report.check()
}
