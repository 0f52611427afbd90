//! The inputs of `optimize` and `rewrite`, and where their results go.

use std::path::PathBuf;

use super::Console;
use crate::base::error::Result;
use crate::job::rewrite::{Destination, Set};
use crate::report::{FileSummary, Files, one_line};

#[derive(clap::Args)]
pub(super) struct SetArgs {
    /// Linked programs and shared libraries, or folders that hold them
    #[arg(value_name = "IN", required = true)]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    destination: DestinationArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct DestinationArgs {
    /// Where to write the result of a single file; may be IN
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Write the results below this folder, with their relative paths and links
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
    /// Replace the inputs; while a command trains, instrumented files stand at their paths
    #[arg(long)]
    in_place: bool,
}

impl SetArgs {
    pub(super) fn gather(&self, console: &Console) -> Result<Set> {
        let destination = match (&self.destination.output, &self.destination.out_dir) {
            (Some(file), _) => Destination::File(file.clone()),
            (_, Some(folder)) => Destination::Folder(folder.clone()),
            _ => Destination::InPlace,
        };
        Set::gather(&self.inputs, destination, &|it| console.warn(&[it]))
    }
}

pub(super) fn print_warnings(files: &Files<impl FileSummary>, console: &Console) {
    for (name, summary) in files.each() {
        let summary = summary.rewrite();
        console.warn_about(&name, &summary.warnings);
        for skipped in summary.skipped.iter().filter(|_| console.verbose) {
            console.note(format_args!(
                "{name}skipped {} as {}",
                one_line(&skipped.function),
                skipped.reason
            ));
        }
    }
    console.warn(files.shared_warnings());
}
