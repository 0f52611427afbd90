//! `restitch rewrite`.

use std::path::PathBuf;

use super::files::{read_profile_for, read_symbol_order, refuse_to_overwrite};
use super::{Console, values};
use crate::debug::DebugInfo;
use crate::elf::{Elf, MappedFile};
use crate::error::Result;
use crate::output::{self, SectionStyle};
use crate::recover::Program;
use crate::report::RewriteSummary;
use crate::rewrite::{Job, LeftAlone, RewriteOptions, commit};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  restitch rewrite app --profile app.profile -o app.fast")]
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
    /// Check the result as `restitch verify` does, before it is put in place [default]
    #[arg(long, overrides_with = "no_verify")]
    verify: bool,
    /// Do not check the result
    #[arg(long, overrides_with = "verify")]
    no_verify: bool,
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
    #[arg(long, value_name = "STYLE", value_parser = values::section_style(), default_value = "auto")]
    sections: SectionStyle,
    /// Fail on any warning, and when verification rejects a function
    #[arg(long)]
    strict: bool,
    /// Leave functions alone whose name (mangled or demangled) matches, with * and ?; may be repeated
    #[arg(long, value_name = "PATTERN")]
    skip: Vec<String>,
    /// What to do with debug information
    #[arg(long, value_name = "ACTION", value_parser = values::debug_info(), default_value = "update")]
    debug_info: DebugInfo,
    /// Take symbols and debug information from this file, and write an updated one as OUT.debug
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,
    /// Take an input with appended data, and store that both at its old offset and at the end
    #[arg(long)]
    keep_appended: bool,
    /// Fail if less of the profile's weight is applied
    #[arg(long, value_name = "PERCENT", value_parser = values::share)]
    min_applied: Option<f64>,
    /// Fail if the file grows by more
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    max_growth: Option<f64>,
}

impl OptionArgs {
    /// The files that these options name.
    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.symbol_order.iter().chain(&self.debug_file)
    }

    pub(super) fn read(&self) -> Result<RewriteOptions> {
        let symbol_order = self.symbol_order.as_deref().map(read_symbol_order);
        Ok(RewriteOptions {
            symbol_order: symbol_order.transpose()?.unwrap_or_default(),
            sections: self.sections,
            skip: self.skip.clone(),
            debug_info: self.debug_info,
            debug_file: self.debug_file.clone(),
            keep_appended: self.keep_appended,
            strict: self.strict,
            min_applied: self.min_applied,
            max_growth: self.max_growth,
            // Only `rewrite` lets the user choose.
            verify: true,
        })
    }
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    refuse_to_overwrite(&args.output, args.options.inputs().chain([&args.profile]))?;
    let options = RewriteOptions {
        verify: !args.no_verify,
        ..args.options.read()?
    };
    output::require_folder(&args.output)?;
    let mapped = MappedFile::open(&args.input)?;
    let companion = options.open_debug_file()?;
    let file = Elf::parse_with(&mapped, companion.as_ref())?;
    let read_profile = || read_profile_for(&args.profile, file.build_id_text().as_deref());
    let load = || rayon::join(read_profile, || Program::load(&file));
    let (profile, program) = console.timings.phase("load", load);
    let (profile, program) = (profile?, program?);
    let job = Job {
        input: &mapped,
        program: &program,
        output: &args.output,
        options: &options,
    };
    let checked = job.run(&profile, &LeftAlone::new(), &mut console.timings)?;
    let summary = checked.summary.clone();
    commit(vec![checked], Vec::new(), || ())?;
    // The process ends with this job, so freeing these would only cost time.
    std::mem::forget((profile, program));
    print_warnings(&summary, console);
    console.summary(&summary)
}

pub(super) fn print_warnings(summary: &RewriteSummary, console: &Console) {
    console.warn(&summary.warnings);
    for skipped in summary.skipped.iter().filter(|_| console.verbose) {
        console.note(format_args!(
            "skipped {} as {}",
            skipped.function, skipped.reason
        ));
    }
}
