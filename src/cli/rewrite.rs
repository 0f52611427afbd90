//! `restitch rewrite`.

use std::path::{Path, PathBuf};

use super::Console;
use crate::debug::DebugInfo;
use crate::elf::{Elf, MappedFile};
use crate::error::{Error, Result};
use crate::output::SectionStyle;
use crate::profile::{self, Profile};
use crate::recover::Program;
use crate::report::Summary;
use crate::rewrite::{RewriteOptions, rewrite_program};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  restitch rewrite app --profile app.profile -o app.fast --verify"
)]
pub(super) struct Args {
    /// A linked program or shared library
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// A basic block sections profile, of version 0 or 1
    #[arg(long, value_name = "FILE")]
    profile: PathBuf,
    /// Where to write the result; may be IN
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Check the result as `restitch verify` does, before it is put in place
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    options: OptionArgs,
}

/// The options that `optimize` shares.
#[derive(clap::Args)]
pub(super) struct OptionArgs {
    /// Place the parts that this file names first, one symbol on each line
    #[arg(long, value_name = "FILE")]
    symbol_order: Option<PathBuf>,
    /// How to divide the new code into sections
    #[arg(long, value_enum, default_value_t)]
    sections: SectionStyle,
    /// Fail on any warning
    #[arg(long)]
    strict: bool,
    /// Leave functions alone whose name matches, with * and ?; may be repeated
    #[arg(long, value_name = "PATTERN")]
    skip: Vec<String>,
    /// What to do with debug information
    #[arg(long, value_enum, default_value_t)]
    debug_info: DebugInfo,
    /// Take symbols and debug information from this file, and write an updated one as OUT.debug
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,
    /// Fail if less of the profile's weight is applied
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    min_applied: Option<f64>,
    /// Fail if the file grows by more
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    max_growth: Option<f64>,
}

impl OptionArgs {
    pub(super) fn read(&self) -> Result<RewriteOptions> {
        let read_order = |path: &Path| {
            Ok::<_, Error>(profile::parse_symbol_order(
                &read(path)?,
                &path.to_string_lossy(),
            )?)
        };
        Ok(RewriteOptions {
            is_last_job: true,
            symbol_order: self
                .symbol_order
                .as_deref()
                .map(read_order)
                .transpose()?
                .unwrap_or_default(),
            sections: self.sections,
            skip: self.skip.clone(),
            debug_info: self.debug_info,
            debug_file: self.debug_file.clone(),
            strict: self.strict,
            min_applied: self.min_applied,
            max_growth: self.max_growth,
            // Only `rewrite` lets the user choose.
            verify: true,
        })
    }
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    let options = RewriteOptions {
        verify: args.verify,
        ..args.options.read()?
    };
    let mapped = MappedFile::open(&args.input)?;
    let companion = options.open_debug_file()?;
    let file = Elf::parse_with(&mapped, companion.as_ref())?;
    let load = || rayon::join(|| read_profile(&args.profile), || Program::load(&file));
    let (profile, program) = console.timings.phase("load", load);
    let (profile, program) = (profile?, program?);
    let summary = rewrite_program(
        &mapped,
        &program,
        &profile,
        &args.output,
        &options,
        &mut console.timings,
    )?;
    print_warnings(&summary, console);
    console.summary(&summary)
}

pub(super) fn print_warnings(summary: &Summary, console: &Console) {
    summary
        .warnings
        .iter()
        .for_each(|warning| console.warn(warning));
    for skipped in summary.skipped.iter().filter(|_| console.verbose) {
        console.note(format_args!(
            "skipped {} as {}",
            skipped.function, skipped.reason
        ));
    }
}

pub(super) fn read_profile(path: &Path) -> Result<Profile> {
    Ok(Profile::parse(&read(path)?, &path.to_string_lossy())?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(Error::io("read", path))
}

pub(super) fn percentage(text: &str) -> Result<f64, String> {
    let number = text
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or_else(|| "expected a percentage, such as 95 or 12.5".into())
}
