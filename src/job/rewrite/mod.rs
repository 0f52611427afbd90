//! The main job: apply a sections profile to a binary.
//!
//! It has three steps. [`build()`] makes complete temporary files, [`Job::check`] passes them or
//! names the functions at fault, and [`commit`] puts in place all that have passed, or none.

mod build;
mod check;
mod deliver;
mod held;
mod idle_skips;
mod many;
mod search;
mod set;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::build::{Built, build};
use self::check::commit;
pub(crate) use self::check::{Checked, changed_input};
pub(crate) use self::held::link_over;
pub(crate) use self::idle_skips::IdleSkips;
pub(crate) use self::many::rewrite_set;
pub(crate) use self::search::Found;
pub(crate) use self::set::{Destination, Set, common_folder, folder_of};
use crate::backend::debug::DebugInfo;
use crate::backend::output::{self, Access, SectionStyle};
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::elf::MappedFile;
use crate::format::profile::Profile;
use crate::job::input::Input;
use crate::recover::{FunctionIndex, Program, Surveyed};
use crate::report::{Remarks, RewriteSummary};

/// How to rewrite. Start from `default()` and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RewriteOptions {
    /// The symbols of the parts to place first, in this order.
    pub symbol_order: Vec<String>,
    /// How the new code is divided into sections.
    pub sections: SectionStyle,
    /// Patterns, with `*` and `?`, for the mangled or demangled names of functions to leave alone.
    pub skip: Vec<String>,
    /// What to do with debug information.
    pub debug_info: DebugInfo,
    /// The input's separate debug file. The updated one is named like the output, with `.debug` added.
    pub debug_file: Option<PathBuf>,
    /// Give an input that has no symbol table none, and no address map, as `optimize` does.
    pub stays_stripped: bool,
    /// Take an input with appended data, and store that both at its old offset and at the end.
    pub keep_appended: bool,
    /// Fail on any warning, and when verification rejects a function.
    pub strict: bool,
    /// Fail if less than this percentage of the profile's weight is applied.
    pub min_applied: Option<f64>,
    /// Fail if the file grows by more than this percentage.
    pub max_growth: Option<f64>,
    /// Check the result against the input, and leave alone the functions that do not pass. This is
    /// the default.
    pub verify: bool,
}

impl Default for RewriteOptions {
    fn default() -> Self {
        Self {
            symbol_order: Vec::new(),
            sections: SectionStyle::default(),
            skip: Vec::new(),
            debug_info: DebugInfo::default(),
            debug_file: None,
            stays_stripped: false,
            keep_appended: false,
            strict: false,
            min_applied: None,
            max_growth: None,
            verify: true,
        }
    }
}

/// Applies `profile` to the binary at `input`, and writes the result to `output`.
///
/// The two paths may be the same. On an error, an existing `output` is left as it was.
pub fn rewrite(
    input: &Path,
    profile: &Profile,
    output: &Path,
    options: &RewriteOptions,
) -> Result<RewriteSummary, Error> {
    output::require_folder(output)?;
    let opened = Input::open(input, options.debug_file.as_deref())?;
    let file = opened.parse(options.keep_appended)?;
    let job = Job {
        input: &opened.mapped,
        program: &Program::load(&file)?,
        output,
        access: &Access::for_program(input)?,
        options,
    };
    let checked = job
        .run(profile, &LeftAlone::new(), &mut Timings::default())
        .map_err(Error::without_figures)?;
    let (mut idle_skips, mut remarks) = (IdleSkips::default(), Remarks::default());
    idle_skips.note(&options.skip, job.program);
    idle_skips.report(options, &mut remarks)?;
    let mut summary = checked.summary.clone();
    summary.warnings.extend(remarks.warnings);
    commit(vec![checked], Vec::new(), || ())?;
    Ok(summary)
}

/// One input and its output. It can be built any number of times.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a, 'data> {
    pub(crate) input: &'a MappedFile,
    pub(crate) program: &'a Surveyed<'data>,
    pub(crate) output: &'a Path,
    pub(crate) access: &'a Access,
    pub(crate) options: &'a RewriteOptions,
}

/// Functions to treat as if `--skip` named them, each with the reason.
pub(crate) type LeftAlone = BTreeMap<FunctionIndex, &'static str>;

pub(crate) const REJECTED: &str = "verification rejected it";

impl Job<'_, '_> {
    /// Builds and checks, again if functions turn out to be at fault.
    pub(crate) fn run(
        &self,
        profile: &Profile,
        left_alone: &LeftAlone,
        timings: &mut Timings,
    ) -> Result<Checked> {
        let attempt = |left: &LeftAlone, timings: &mut Timings| build(self, profile, left, timings);
        self.until_it_passes(attempt, left_alone.clone(), timings)
    }

    fn until_it_passes(
        &self,
        build: impl Fn(&LeftAlone, &mut Timings) -> Result<Built>,
        mut left_alone: LeftAlone,
        timings: &mut Timings,
    ) -> Result<Checked> {
        /// A fault can hide another, but seldom a long chain of them.
        const MAX_BUILDS: usize = 8;
        let mut warnings = Vec::new();
        loop {
            let rejection = match self.check(build(&left_alone, timings)?, timings)? {
                Ok(mut checked) => {
                    checked.summary.warnings.append(&mut warnings);
                    return Ok(checked);
                }
                Err(rejection) => rejection,
            };
            let mut at_fault = rejection.functions;
            at_fault.retain(|function| !left_alone.contains_key(function));
            let names = Vec::from_iter(at_fault.iter().map(|&it| self.program.name(it))).join(", ");
            if self.options.strict || at_fault.is_empty() || warnings.len() + 1 == MAX_BUILDS {
                let advice = match at_fault.is_empty() {
                    true => String::new(),
                    false => format!("; --skip would leave alone what is at fault: {names}"),
                };
                return Err(Error::CheckFailed(format!(
                    "{}\n  nothing was written{advice}",
                    rejection.cause
                )));
            }
            warnings.push(format!(
                "left alone, as verification rejected their new code: {names}\n  {}",
                rejection.cause
            ));
            left_alone.extend(at_fault.iter().map(|&it| (it, REJECTED)));
        }
    }
}
