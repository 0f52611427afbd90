//! The steps between a build and a file in place: thresholds, verification and the commit.

use std::path::{Path, PathBuf};

use super::{Built, Job, RewriteOptions};
use crate::backend::output::Staged;
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::elf::{Elf, MappedFile, Stamp};
use crate::recover::FunctionIndex;
use crate::report::RewriteSummary;
use crate::verify;

/// A build that may be put in place. Dropping it removes its files.
pub(crate) struct Checked {
    pub(crate) summary: RewriteSummary,
    /// The functions that it moves, in the order of the profile.
    pub(crate) moved: Vec<FunctionIndex>,
    file: Staged,
    side_files: Vec<Staged>,
    input: (PathBuf, Stamp),
}

/// Why a build may not.
pub(super) struct Rejection {
    pub(super) cause: Error,
    /// Sorted. Empty if the fault lies in none.
    pub(super) functions: Vec<FunctionIndex>,
}

impl Checked {
    pub(crate) fn file(&self) -> &Staged {
        &self.file
    }
}

impl Job<'_, '_> {
    /// A threshold that is not met is an error, since leaving functions alone would not help.
    pub(super) fn check(
        &self,
        built: Built,
        timings: &mut Timings,
    ) -> Result<Result<Checked, Rejection>> {
        let mut summary = built.summary;
        check_gates(&summary, self.options).map_err(|it| it.with_figures(&summary))?;
        if self.options.verify {
            let result = MappedFile::open(built.files.file.path())?;
            let (input, result) = (Elf::open(self.input)?, Elf::open(&result)?);
            let report = timings.phase("verify", || verify::examine(&input, &result))?;
            if let Err(cause) = report.check() {
                let addresses = report.addresses_at_fault().into_iter();
                let mut functions =
                    Vec::from_iter(addresses.filter_map(|it| self.program.function_at(it)));
                functions.sort_unstable();
                functions.dedup();
                return Ok(Err(Rejection { cause, functions }));
            }
            summary.verified = true;
        }
        Ok(Ok(Checked {
            summary,
            moved: built.moved,
            file: built.files.file,
            side_files: built.files.side_files,
            input: (self.input.path.clone(), self.input.stamp),
        }))
    }
}

/// Puts the builds in place with the `others` that belong to them, or leaves all as it is. After
/// success, `then` is called before any interrupt.
pub(crate) fn commit(
    builds: Vec<Checked>,
    mut others: Vec<Staged>,
    then: impl FnOnce(),
) -> Result<()> {
    for Checked {
        file,
        side_files,
        input,
        ..
    } in builds
    {
        if Stamp::of(&input.0) != Some(input.1) {
            return Err(changed_input(&input.0, None));
        }
        others.extend(side_files.into_iter().chain([file]));
    }
    Staged::commit_all(others, then)
}

/// `kept` is where its earlier contents are.
pub(crate) fn changed_input(path: &Path, kept: Option<&Path>) -> Error {
    let kept = kept.map(|it| format!("\n  what it was before is now {}", it.display()));
    Error::CheckFailed(format!(
        "{} changed while restitch was working on it, so nothing was written; finish building it \
         first, and train with a command that only runs it{}",
        path.display(),
        kept.unwrap_or_default()
    ))
}

pub(super) fn refuse_warnings(warnings: &[String], options: &RewriteOptions) -> Result<()> {
    match options.strict && !warnings.is_empty() {
        true => Err(Error::CheckFailed(format!(
            "--strict allows no warnings:\n  {}",
            warnings.join("\n  ")
        ))),
        false => Ok(()),
    }
}

fn check_gates(summary: &RewriteSummary, options: &RewriteOptions) -> Result<()> {
    refuse_warnings(&summary.warnings, options)?;
    let growth = summary.growth_percent();
    let failure = if let Some(least) = options
        .min_applied
        .filter(|&least| summary.applied_percent < least)
    {
        let reasons: String = summary
            .skips_by_reason()
            .iter()
            .map(|line| format!("\n  {line}"))
            .collect();
        format!(
            "{:.1}% of the profile's weight was applied, but --min-applied asks for {least}%{reasons}",
            summary.applied_percent
        )
    } else if let Some(most) = options.max_growth.filter(|&most| growth > most) {
        format!("the file would grow by {growth:.1}%, but --max-growth allows {most}%")
    } else {
        return Ok(());
    };
    Err(Error::CheckFailed(failure))
}
