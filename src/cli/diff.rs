//! `restitch diff`.

use std::path::PathBuf;

use super::Console;
use super::files::{read_profile, refuse_to_overwrite};
use super::values::percentage;
use crate::backend::output::{Access, Staged};
use crate::base::error::{Error, Result};
use crate::format::elf::{Elf, MappedFile};
use crate::recover::{FunctionIndex, Program};
use crate::report::compare::Comparison;
use crate::report::diff::{Detail, DiffReport, html};
use crate::report::dump::find_functions;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  restitch diff app app.fast --profile app.profile --html layout.html
  restitch diff app app.fast --function parse_line")]
pub(super) struct Args {
    /// The build to compare with, such as the input of a rewrite
    #[arg(value_name = "A")]
    a: PathBuf,
    /// Another build of the same program
    #[arg(value_name = "B")]
    b: PathBuf,
    /// Compare only this function (mangled or demangled), block by block
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Score both layouts by the counts of this sections profile
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Also write the comparison as a page that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Exit with 1 if B takes more branches than A or has a lower ext-TSP score, by over PERCENT
    #[arg(long, value_name = "PERCENT", requires = "profile", value_parser = percentage)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    fail_if_worse: Option<f64>,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    if let Some(page) = &args.html {
        refuse_to_overwrite(page, [&args.a, &args.b].into_iter().chain(&args.profile))?;
    }
    let profile = args.profile.as_deref().map(read_profile).transpose()?;
    if let Some(profile) = &profile {
        console.warn(profile.warnings());
    }
    let paths = [&args.a, &args.b].map(|path| path.display().to_string());
    let mapped = [MappedFile::open(&args.a)?, MappedFile::open(&args.b)?];
    let files = [Elf::open(&mapped[0])?, Elf::open(&mapped[1])?];
    let load =
        |side: usize| Program::load(&files[side]).map_err(|it| it.in_file(&mapped[side].path));
    let (a, b) = (console.timings).phase("load", || rayon::join(|| load(0), || load(1)));
    let programs = [&a?.with_mapped_blocks(), &b?.with_mapped_blocks()];

    let chosen = args.function.as_deref().map(|name| choose(programs, name));
    let chosen = chosen.transpose()?;
    let mut comparison = console.timings.phase("compare", || {
        Comparison::new(programs, paths.clone(), profile.as_ref(), chosen.as_ref())
    })?;
    if chosen.is_some() || args.html.is_some() {
        let budget = if chosen.is_some() {
            u64::MAX
        } else {
            html::LISTED_BYTES
        };
        (console.timings).phase("disassemble", || {
            comparison.add_instructions(programs, budget)
        });
    }
    if let Some(path) = &args.html {
        let access = Access::for_data(&args.a, &[&args.b])?;
        let write = || Staged::write(path, &access, |out| html::write(&comparison, out))?.commit();
        console.timings.phase("write the page", write)?;
    }

    let detail = match (chosen, console.verbose) {
        (Some(_), _) => Detail::Blocks,
        (None, true) => Detail::AllFunctions,
        (None, false) => Detail::TopFunctions,
    };
    if detail != Detail::Blocks {
        comparison.drop_blocks();
    }
    let report = DiffReport {
        comparison: &comparison,
        detail,
    };
    match args.html.is_some() || args.fail_if_worse.is_some() {
        true => console.summary(&report)?,
        false => console.result(&report)?,
    }
    let regression = args.fail_if_worse.and_then(|it| comparison.regression(it));
    regression.map_or(Ok(()), |how| Err(Error::CheckFailed(how)))
}

/// It is enough that one side has the function.
fn choose(programs: [&Program<'_>; 2], name: &str) -> Result<[Vec<FunctionIndex>; 2]> {
    match programs.map(|program| find_functions(program, name)) {
        [Err(error), Err(_)] => Err(error),
        found => Ok(found.map(Result::unwrap_or_default)),
    }
}
