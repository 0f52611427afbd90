//! `restitch rewrite`.

use std::path::PathBuf;

use super::files::{read_profile_for, read_symbol_order, refuse_to_overwrite_any};
use super::sets::{SetArgs, print_warnings};
use super::{Console, values};
use crate::backend::debug::DebugInfo;
use crate::backend::output::SectionStyle;
use crate::base::error::{Error, Result};
use crate::format::elf::find_debug_file;
use crate::job::rewrite::{RewriteOptions, Set, rewrite_set};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  restitch rewrite app --profile app.profile -o app.fast
  restitch rewrite prefix --profile profiles --in-place")]
pub(super) struct Args {
    #[command(flatten)]
    set: SetArgs,
    /// A basic block sections profile, of version 0 or 1; for several files, a folder of them
    #[arg(long, value_name = "FILE")]
    profile: PathBuf,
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
#[derive(Clone, clap::Args)]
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
    /// Take symbols and debug information from this file, and write an updated one as OUT.debug [default: the one that gdb would find]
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
    /// With the debug file that a debugger would find for a single input, if none is named.
    pub(super) fn completed(&self, set: &Set) -> Self {
        let mut options = self.clone();
        if self.debug_file.is_none() && self.debug_info == DebugInfo::Update && set.is_single() {
            options.debug_file = find_debug_file(&set.members[0].path);
        }
        options
    }

    /// The outputs, and the debug file if there will be one.
    pub(super) fn results(&self, set: &Set) -> Vec<PathBuf> {
        let outputs = set.members.iter().map(|it| it.output.clone());
        // The input's debug file may be replaced along with the input, which the job decides.
        let real = |path: &PathBuf| path.canonicalize().ok();
        let is_new = |it: &PathBuf| {
            self.debug_file
                .as_ref()
                .is_some_and(|old| real(old) != real(it))
        };
        let debug_files = outputs.clone().map(|it| it.with_added_extension("debug"));
        outputs.chain(debug_files.filter(is_new)).collect()
    }

    /// The files that these options name.
    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.symbol_order.iter().chain(&self.debug_file)
    }

    pub(super) fn read(&self, set: &Set) -> Result<RewriteOptions> {
        if !set.is_single() && self.inputs().next().is_some() {
            let message =
                "--debug-file and --symbol-order are for one file, not for several or a folder";
            return Err(Error::Mismatch(message.into()));
        }
        let symbol_order = self.symbol_order.as_deref().map(read_symbol_order);
        Ok(RewriteOptions {
            symbol_order: symbol_order.transpose()?.unwrap_or_default(),
            sections: self.sections,
            skip: self.skip.clone(),
            debug_info: self.debug_info,
            debug_file: self.debug_file.clone(),
            stays_stripped: false,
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
    let set = args.set.gather(console)?;
    let given = args.options.completed(&set);
    let options = RewriteOptions {
        verify: !args.no_verify,
        ..given.read(&set)?
    };
    let profiles = set
        .members
        .iter()
        .map(|it| set.profile_of(it, &args.profile));
    refuse_to_overwrite_any(given.results(&set), given.inputs().cloned().chain(profiles))?;
    let files = rewrite_set(
        &set,
        &args.profile,
        read_profile_for,
        &options,
        &mut console.timings,
    )?;
    print_warnings(&files, console);
    console.summary(&files)
}
