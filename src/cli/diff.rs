//! `restitch diff`.

use std::path::PathBuf;

use rayon::prelude::*;

use super::Console;
use super::console::MarkdownArgs;
use super::files::{read_profile, refuse_to_overwrite};
use super::values::percentage;
use crate::backend::output::{Access, Staged};
use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::format::elf::{Elf, MappedFile};
use crate::recover::{FunctionIndex, Program};
use crate::report::compare::{Build, Comparison, Status};
use crate::report::diff::{Detail, DiffReport, budget, html};
use crate::report::dump::find_functions;
use crate::verify::{self, Pairing};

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
    /// The file that both A and B were rewritten from, for an exact comparison of two rewrites
    #[arg(long, value_name = "IN")]
    input: Option<PathBuf>,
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
    #[command(flatten)]
    format: MarkdownArgs,
}

pub(super) fn run(args: &Args, console: &mut Console) -> Result<()> {
    console.choose_format(&args.format)?;
    if let Some(page) = &args.html {
        refuse_to_overwrite(
            page,
            [&args.a, &args.b]
                .into_iter()
                .chain(&args.profile)
                .chain(&args.input),
        )?;
    }
    let profile = args.profile.as_deref().map(read_profile).transpose()?;
    if let Some(profile) = &profile {
        console.warn(profile.warnings());
    }
    let paths = [&args.a, &args.b].into_iter().chain(&args.input);
    let mapped: Vec<_> = paths
        .map(|it| MappedFile::open(it))
        .collect::<Result<_>>()?;
    let files: Vec<_> = mapped.iter().map(Elf::open).collect::<Result<_>>()?;
    let mut sources =
        (console.timings).phase("pair the instructions", || find_sources(&files, &mapped))?;
    let load = |(file, mapped): (_, &MappedFile)| {
        let program = Program::load(file).map_err(|it| it.in_file(&mapped.path))?;
        Ok(match sources {
            [None, None] => program.with_mapped_blocks(),
            _ => program.into(),
        })
    };
    let load_all = || files.par_iter().zip(&mapped).map(load).collect();
    let programs: Vec<Result<_>> = console.timings.phase("load", load_all);
    let programs: Vec<_> = programs.into_iter().collect::<Result<_>>()?;
    let builds = [0, 1].map(|side| {
        let source = sources[side]
            .take()
            .map(|(at, pairing)| (&programs[at], pairing));
        Build::new(
            mapped[side].path.display().to_string(),
            &programs[side],
            source,
        )
    });

    let chosen =
        (args.function.as_deref()).map(|name| choose(builds.each_ref().map(Build::program), name));
    let chosen = chosen.transpose()?;
    let mut comparison = console.timings.phase("compare", || {
        Comparison::new(&builds, profile.as_ref(), chosen.as_ref())
    })?;
    if comparison.statuses[&Status::Changed] > 0 && files.iter().any(Elf::is_rewritten) {
        let message = "a function that still runs in its old body may count as changed; for two \
                       rewrites of one file, name that file with --input";
        console.warn(&[message.into()]);
    }
    let shares = match (&chosen, &args.html) {
        (Some(_), _) => vec![budget::Share::AllCode; comparison.functions.len()],
        (None, Some(_)) => budget::shares(&comparison),
        (None, None) => Vec::new(),
    };
    if !shares.is_empty() {
        (console.timings).phase("disassemble", || {
            comparison.add_instructions(&builds, |at, block| shares[at].lists(block))
        });
    }
    if let Some(path) = &args.html {
        let access = Access::for_data(&args.a, &[&args.b])?;
        let write =
            || Staged::write(path, &access, |out| html::write(&comparison, &shares, out))?.commit();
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
    let failure = args.fail_if_worse.and_then(|it| comparison.regression(it));
    match console.is_silent() && (args.html.is_some() || args.fail_if_worse.is_some()) {
        true => console.checked_summary(&report, failure),
        false => console.verdict(&report, failure),
    }
}

/// For A and for B, the place among `files` of the one that it is a verified rewrite of.
fn find_sources<'data>(
    files: &[Elf<'data>],
    mapped: &[MappedFile],
) -> Result<[Option<(usize, Pairing)>; 2]> {
    if let Some(input) = files.get(2) {
        let source = |side: usize| match verify::pairing(input, &files[side]) {
            Ok(pairing) => Ok(Some((2, pairing))),
            Err(why) => Err(Error::Mismatch(format!(
                "--input must name the file that {} was rewritten from: {why}",
                mapped[side].path.display()
            ))),
        };
        return Ok([source(0)?, source(1)?]);
    }
    let source = |side: usize| {
        let (input, output) = (&files[1 - side], &files[side]);
        let has_more_code = output.is_rewritten() && code_end(input) < code_end(output);
        let pairing = has_more_code.then(|| verify::pairing(input, output).ok())??;
        Some((1 - side, pairing))
    };
    Ok([source(0), source(1)])
}

fn code_end(file: &Elf<'_>) -> Option<Addr> {
    let code = file
        .loads()
        .iter()
        .filter(|it| it.flags.contains(object::elf::PF_X));
    code.map(|it| it.in_memory().end).max()
}

/// It is enough that one side has the function.
fn choose(programs: [&Program<'_>; 2], name: &str) -> Result<[Vec<FunctionIndex>; 2]> {
    match programs.map(|program| find_functions(program, name)) {
        [Err(error), Err(_)] => Err(error),
        found => Ok(found.map(Result::unwrap_or_default)),
    }
}
