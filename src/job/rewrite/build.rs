//! From a profile to complete temporary files. This calls the phases in order.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Job, LeftAlone};
use crate::backend::debug::{self, Coverage, DebugInfo};
use crate::backend::emit::{self, Code, FunctionCode};
use crate::backend::output::{
    self, Access, Contents, NewRecord, Output, SectionStyle, Staged, Staging,
};
use crate::backend::redirect::Redirects;
use crate::backend::unwind::{NewFrame, Unwinding};
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::profile::Profile;
use crate::job::skip_list::SkipList;
use crate::plan::{FunctionPlan, Plan};
use crate::profiling::stale;
use crate::recover::{FunctionIndex, Program};
use crate::report::{self, RewriteSummary};

/// An output that is complete, but neither checked nor in place. Dropping it removes its files.
pub(super) struct Built {
    pub(super) summary: RewriteSummary,
    pub(super) moved: Vec<FunctionIndex>,
    pub(super) file: Staged,
    /// Those that only debuggers read.
    pub(super) side_files: Vec<Staged>,
}

pub(super) fn build(
    job: &Job<'_, '_>,
    given: &Profile,
    left_alone: &LeftAlone,
    timings: &mut Timings,
) -> Result<Built> {
    let &Job {
        input: mapped,
        program,
        output,
        access,
        options,
    } = job;
    output::refuse_appended_data(program.image.file, options.keep_appended)?;
    let skips = SkipList::new(&options.skip);
    let is_skipped = |function| left_alone.contains_key(&function) || skips.has(program, function);
    let (profile, fit) = timings.phase("match", || stale::adapt(program, given))?;
    let file = program.image.file;
    let coverage = match options.debug_info {
        DebugInfo::Update => Coverage::of(file),
        DebugInfo::Strip => Coverage::none(),
    };
    let (mut plan, drafts, outcome) = timings.phase("recover and plan", || {
        let draft = |plan: &mut FunctionPlan<'_>| draft(program, plan, &coverage);
        Plan::from_profile(program, &profile, &options.symbol_order, is_skipped, draft)
    })?;
    let mut summary = RewriteSummary::new(
        profile.warnings.clone(),
        &plan,
        &outcome,
        mapped.bytes().len() as u64,
    );
    complete_summary(&mut summary, program, fit, left_alone);
    if plan.functions.is_empty() && can_be_copied(job) {
        let staging = Staging::begin(output, access)?;
        staging.write(|out| out.write_all(mapped.bytes()))?;
        return Ok(Built {
            summary,
            moved: Vec::new(),
            file: staging.finish()?,
            side_files: Vec::new(),
        });
    }
    let suits_huge_pages = profile.requests.huge_pages;
    drop(profile);
    let (sized, frames, records): (_, _, Vec<_>) = drafts.into_iter().collect();
    let text_start = match suits_huge_pages {
        true => output::first_address_for_huge_pages(program)?,
        false => output::first_free_address(file),
    };
    let mut code = timings.phase("arrange", || Code::place(&plan, sized, text_start));
    let redirects = timings.phase("redirect", || {
        Redirects::choose(program, &plan, &code, &is_skipped)
    })?;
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
        stays_stripped: options.stays_stripped,
        suits_huge_pages,
    };
    let update_debug = || match options.debug_info {
        DebugInfo::Update => {
            let paths = debug::Paths {
                input: &mapped.path,
                output,
            };
            debug::Changes::update(paths, program, &plan, &code, &redirects, &coverage)
        }
        DebugInfo::Strip => Ok(debug::Changes::default()),
    };
    let staging = Staging::begin(output, access)?;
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

    summary.size_after = assembled.end().0;
    summary.notes.extend(assembled.notes.iter().cloned());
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
    timings.phase("write the rest", || {
        staging.write(|out| assembled.write_rest(written, out))
    })?;
    Ok(Built {
        summary,
        moved: plan.functions.iter().map(|it| it.graph.function).collect(),
        file: staging.finish()?,
        side_files: stage_side_files(job, &side_files, &debug.split_sources)?,
    })
}

fn complete_summary(
    summary: &mut RewriteSummary,
    program: &Program<'_>,
    fit: Option<stale::Fit>,
    left_alone: &LeftAlone,
) {
    summary.explain_exclusions(left_alone.iter().map(|(&it, &why)| (program.name(it), why)));
    summary.unaccounted_percent = report::unaccounted_percent(program);
    if let Some(fit) = &fit {
        summary.note_staleness(fit);
    }
    if summary.rewritten == 0 {
        summary
            .warnings
            .push("nothing was applied: no function has moved".into());
    }
    if program.image.file.is_rewritten() {
        let warning = "the input is already an output of restitch, and each rewrite adds to its size; \
                       start from the file that the linker wrote";
        summary.warnings.push(warning.into());
    }
}

/// Whether the input itself is the right output if nothing moves.
fn can_be_copied(job: &Job<'_, '_>) -> bool {
    // These go by the program's name.
    let has_side_file =
        job.options.debug_file.is_some() || job.input.path.with_added_extension("dwp").exists();
    job.options.debug_info == DebugInfo::Update && !has_side_file
}

fn stage_side_files(
    job: &Job<'_, '_>,
    files: &[(&Path, Output<'_>)],
    split_sources: &[PathBuf],
) -> Result<Vec<Staged>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let (input, debug_file) = (&job.input.path, job.options.debug_file.iter());
    let sources = Vec::from_iter(debug_file.chain(split_sources).map(PathBuf::as_path));
    let access = Access::for_data(input, &sources)?;
    // An input that stays needs its debug information as it is.
    let mut needed = BTreeSet::from([output::destination(input)?]);
    if !needed.contains(&output::destination(job.output)?) {
        needed.extend(sources.iter().filter_map(|it| it.canonicalize().ok()));
    }
    let stage = |(path, file): &(&Path, Output<'_>)| {
        if needed.contains(&output::destination(path)?) {
            return Err(Error::Mismatch(format!(
                "the output's debug information would overwrite {}, which belongs to the input; \
                 give the output another name",
                path.display()
            )));
        }
        Staged::write_with_folder(path, &access, |out| file.write_to(out))
    };
    files.iter().map(stage).collect()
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
