//! `restitch dump`.

use std::path::PathBuf;

use super::Console;
use crate::base::error::Result;
use crate::format::elf::{Elf, MappedFile};
use crate::recover::Program;
use crate::report::dump::Dump;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  restitch dump app --function parse_line")]
pub(super) struct Args {
    /// A linked program or shared library
    #[arg(value_name = "BIN")]
    binary: PathBuf,
    /// Show only this function (mangled or demangled), with its instructions
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    let mapped = MappedFile::open(&args.binary)?;
    let file = Elf::open(&mapped)?;
    let program = console.timings.phase("load", || Program::load(&file))?;
    let dump = console
        .timings
        .phase("recover", || Dump::new(&program, args.function.as_deref()))?;
    console.result(&dump)
}
