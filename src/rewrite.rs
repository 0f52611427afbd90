//! The main job: apply a sections profile to a binary.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::debug::{self, Coverage, DebugInfo};
use crate::elf::{Elf, MappedFile};
use crate::emit::{self, Code, FunctionCode};
use crate::error::{Error, Result};
use crate::output::{self, Contents, NewRecord, Output, SectionStyle, Staged, Staging};
use crate::plan::{FunctionPlan, Plan};
use crate::profile::Profile;
use crate::recover::Program;
use crate::redirect::Redirects;
use crate::report::RewriteSummary;
use crate::skip_list::SkipList;
use crate::stale;
use crate::timings::Timings;
use crate::unwind::{NewFrame, Unwinding};
use crate::verify;

/// How to rewrite. Start from `default()` and set what you need.
#[derive(Clone, Debug, Default)]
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
    /// Fail on any warning.
    pub strict: bool,
    /// Fail if less than this percentage of the profile's weight is applied.
    pub min_applied: Option<f64>,
    /// Fail if the file grows by more than this percentage.
    pub max_growth: Option<f64>,
    /// Fail unless the result can be shown to do what the input does.
    pub verify: bool,
}

impl RewriteOptions {
    pub(crate) fn open_debug_file(&self) -> Result<Option<MappedFile>> {
        self.debug_file.as_deref().map(MappedFile::open).transpose()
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
    let mapped = MappedFile::open(input)?;
    let companion = options.open_debug_file()?;
    let file = Elf::parse_with(&mapped, companion.as_ref())?;
    let (mut program, profile) = (Program::load(&file)?, Cow::Borrowed(profile));
    let timings = &mut Timings::default();
    let (summary, _) = rewrite_program(&mapped, &mut program, profile, output, options, timings)?;
    Ok(summary)
}

/// The pipeline, for a program that is already loaded and will not be used again. Also hands over the
/// bulk of its memory, which a process that is about to end need not free.
pub(crate) fn rewrite_program<'data>(
    mapped: &MappedFile,
    program: &mut Program<'data>,
    given: Cow<'_, Profile>,
    output: &Path,
    options: &RewriteOptions,
    timings: &mut Timings,
) -> Result<(RewriteSummary, (Plan<'data>, Code))> {
    let skips = SkipList::new(&options.skip);
    let is_skipped = |function| skips.has(program, function);
    let (profile, fit) = timings.phase("match", || stale::adapt(program, &given))?;
    let file = program.image.file;
    let coverage = match options.debug_info {
        DebugInfo::Update => Coverage::of(file),
        DebugInfo::Strip => Coverage::none(),
    };
    let (mut plan, drafts, outcome) = timings.phase("recover and plan", || {
        let draft = |plan: &mut FunctionPlan<'_>| draft(program, plan, &coverage);
        Plan::from_profile(program, &profile, &options.symbol_order, is_skipped, draft)
    })?;
    let (suits_huge_pages, warnings) = (profile.requests.huge_pages, profile.warnings.clone());
    drop(profile);
    let split_up = || drafts.into_iter().collect::<(_, _, Vec<_>)>();
    let ((), (sized, frames, records)) = rayon::join(|| drop(given), split_up);
    let text_start = match suits_huge_pages {
        true => output::first_address_for_huge_pages(file),
        false => output::first_free_address(file),
    };
    let mut code = timings.phase("arrange", || Code::place(&plan, sized, text_start));
    let redirects = timings.phase("redirect", || {
        Redirects::choose(program, &plan, &code, &is_skipped)
    })?;
    program.forget_references();
    let program = &*program;
    let fill = || -> Result<_> {
        let text = emit::fill_text(&plan, &code, &redirects.operands)?;
        Ok((text, emit::fill_tables(&plan, &code)?))
    };
    let tables_end = code.tables_start + code.tables_size;
    let unwind = || Unwinding::build(program, &plan, &code, frames, &redirects.hops, tables_end);
    let (unwinding, filled) = timings.beside("unwind", unwind, |it| it.phase("emit", fill));
    let ((text, tables), unwinding) = (filled?, unwinding?);
    let trace_points = output::moved_trace_points(program, &plan, &code, &redirects.unpatched);
    keep_outlines(&mut plan, &mut code, &coverage);
    let companion = file
        .companion
        .as_deref()
        .filter(|_| options.debug_info == DebugInfo::Update);
    let debug_path = output.with_added_extension("debug");
    let contents = Contents {
        program,
        plan: &plan,
        code: &code,
        redirects: &redirects,
        unwinding: &unwinding,
        text: &text,
        tables: &tables,
        records: &records,
        style: options.sections,
        dropped: &debug::dropped(file, options.debug_info),
        additions: None,
        suits_huge_pages,
    };
    let update_debug = || match options.debug_info {
        DebugInfo::Update => {
            let paths = debug::Paths {
                input: &mapped.path,
                output,
            };
            debug::Changes::update(
                paths,
                program,
                &plan,
                &code,
                &redirects.unpatched,
                &coverage,
            )
        }
        DebugInfo::Strip => Ok(debug::Changes::default()),
    };
    let staging = Staging::begin(output, Some(mapped.permissions.clone()))?;
    // Only one thread can write to a file, so the others make its remaining sections meanwhile.
    let write_loaded = |timings: &mut Timings| -> Result<_> {
        let loaded = timings.phase("assemble", || output::assemble_loaded(&contents))?;
        let write = || staging.write(|out| loaded.output.write_to(out));
        let generate = |it: &mut Timings| it.phase("symbols", || loaded.generate(&contents));
        let (written, generated) = timings.beside("write", write, generate);
        written.map(|()| (loaded, generated))
    };
    let (debug, loaded) = timings.beside("debug information", update_debug, write_loaded);
    let (mut debug, (loaded, generated)) = (debug?, loaded?);
    let written = loaded.output.end();
    let mut non_loaded = match companion {
        Some(_) => vec![output::debug_link(
            debug_path.file_name().unwrap_or_default(),
        )],
        None => std::mem::take(&mut debug.sections),
    };
    non_loaded.extend(trace_points);
    let mut assembled = loaded.finish(&contents, generated, &non_loaded);
    let debug_file = companion
        .map(|it| assembled.detach_debug_file(it, &debug.sections))
        .transpose()?;
    let split_files = debug
        .split_files
        .iter()
        .map(|it| (it.path.as_path(), output::relocatable(file, &it.sections)));
    let side_files: Vec<_> = debug_file
        .map(|it| (debug_path.as_path(), it))
        .into_iter()
        .chain(split_files)
        .collect();

    let mut summary = RewriteSummary::new(
        warnings,
        &plan,
        &outcome,
        mapped.bytes().len() as u64,
        assembled.end().0,
    );
    if let Some(fit) = &fit {
        summary.note_staleness(fit);
    }
    summary.warnings.extend(skips.idle_patterns(program));
    summary.warnings.extend(assembled.notes.iter().cloned());
    summary.warnings.extend(debug.warnings.iter().cloned());
    summary.notes.extend(debug.notes.iter().cloned());
    summary.notes.extend(describe_side_files(&side_files));
    if options.sections == SectionStyle::Auto && options.sections.merges(summary.parts) {
        summary.notes.push(format!(
            "{} parts are merged into three sections; --sections cluster keeps one for each",
            summary.parts
        ));
    }
    if file.section(".sframe").is_some() {
        let note = "moved code has no entries in .sframe; tracers that read only that stop there";
        summary.notes.push(note.into());
    }
    check_gates(&summary, options)?;
    timings.phase("write the rest", || {
        staging.write(|out| assembled.write_rest(written, out))
    })?;
    let staged = staging.finish()?;
    if options.verify {
        let result = MappedFile::open(staged.path())?;
        let (input, result) = (Elf::open(mapped)?, Elf::open(&result)?);
        let report = timings.phase("verify", || verify::examine(&input, &result))?;
        report.check().map_err(|difference| {
            Error::CheckFailed(format!(
                "{difference}\n  nothing was written; if a function is named above, leave it alone with --skip"
            ))
        })?;
        summary.verified = true;
    }
    let staged_beside = (side_files.iter())
        .map(|(path, file)| Staged::write_with_folder(path, |out| file.write_to(out)));
    Staged::commit_all(staged_beside.chain([Ok(staged)]).collect::<Result<_>>()?)?;
    // These borrow what is handed over.
    drop((side_files, assembled));
    Ok((summary, (plan, code)))
}

/// Does all for a function that needs its blocks and no address, so that the next can use their memory.
fn draft(
    program: &Program<'_>,
    plan: &mut FunctionPlan<'_>,
    coverage: &Coverage,
) -> (FunctionCode, Option<NewFrame>, NewRecord) {
    let mut code = FunctionCode::drafted(&program.image, plan);
    let (frame, record) = (NewFrame::of(plan, &code), NewRecord::of(plan, &code));
    if !coverage.has(plan) && !plan.needs_blocks_once_placed() {
        plan.shed_blocks();
        code.shed_pieces();
    }
    (code, frame, record)
}

/// Frees what only debug information could still need, for the remaining sections to use.
fn keep_outlines(plan: &mut Plan<'_>, code: &mut Code, coverage: &Coverage) {
    let functions = plan.functions.par_iter_mut().zip(&mut code.functions);
    functions
        .filter(|(plan, _)| !coverage.has(plan))
        .for_each(|(plan, code)| {
            plan.keep_outline();
            code.keep_outline();
        });
}

/// Names each file, or the folder of the `.dwo` files.
fn describe_side_files(files: &[(&Path, Output<'_>)]) -> Vec<String> {
    let places = files.iter().map(|&(path, _)| match path.parent() {
        Some(folder) if path.extension().is_some_and(|it| it == "dwo") => folder,
        _ => path,
    });
    let mut notes: Vec<_> = places
        .map(|it| format!("wrote debug information to {}", it.display()))
        .collect();
    notes.dedup();
    notes
}

fn check_gates(summary: &RewriteSummary, options: &RewriteOptions) -> Result<()> {
    let growth = summary.growth_percent();
    let failure = if options.strict && !summary.warnings.is_empty() {
        format!(
            "--strict allows no warnings:\n  {}",
            summary.warnings.join("\n  ")
        )
    } else if let Some(least) = options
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
