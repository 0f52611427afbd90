//! The `instrument` job: a copy of a binary that counts how often each of its edges is taken.
//!
//! Every function that can be moved is planned with probes, and then emitted like any other.

mod batches;
mod calls;
mod function;
mod relay;
mod runtime;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::elf;

use self::batches::Emitted;
use self::runtime::{Runtime, Settings};
use crate::debug::{self, DebugInfo};
use crate::elf::{COUNTERS_SECTION, Elf, MappedFile, PAGE, trace_points};
use crate::emit::Code;
use crate::error::{Error, Result};
use crate::ids::{Addr, Span};
use crate::measure::counters::file::{self, LaneShape};
use crate::output::{self, Access, Additions, Contents, SectionStyle, Staged};
use crate::recover::{FunctionIndex, Program};
use crate::redirect::Patch;
use crate::report::InstrumentSummary;
use crate::skip_list::SkipList;
use crate::timings::Timings;
use crate::unwind::{Placed, Unwinding};

/// Address space for counters: so much for each byte of code, and so much besides. Only what is
/// used takes memory.
const ROOM_PER_CODE_BYTE: u64 = 4;
const ROOM_BESIDES: u64 = 32 << 20;

/// How to instrument. Start from `default()` and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InstrumentOptions {
    /// Count exactly when threads run the same code at once, at several times the cost.
    pub atomic: bool,
    /// Patterns, with `*` and `?`, for the mangled or demangled names of functions to leave alone.
    pub skip: Vec<String>,
    /// Take an input with appended data, and store that both at its old offset and at the end.
    pub keep_appended: bool,
}

/// Writes to `output` a copy of the binary at `input`, each run of which adds to a counts file.
///
/// The two paths may be the same. On an error, an existing `output` is left as it was.
pub fn instrument(
    input: &Path,
    output: &Path,
    options: &InstrumentOptions,
) -> Result<InstrumentSummary, Error> {
    instrument_timed(input, output, options, &mut Timings::default())
}

pub(crate) fn instrument_timed(
    input: &Path,
    output: &Path,
    options: &InstrumentOptions,
    timings: &mut Timings,
) -> Result<InstrumentSummary> {
    let mapped = MappedFile::open(input)?;
    let file = Elf::open(&mapped)?;
    output::refuse_appended_data(&file, options.keep_appended)?;
    let program = timings.phase("load", || Program::load(&file))?;
    let mut counts = std::path::absolute(output).map_err(Error::io("write", output))?;
    counts.as_mut_os_string().push(".counts");
    let skips = SkipList::new(&options.skip);
    let job = Job {
        functions: skips.others(&program),
        output,
        access: Access::for_stand_in(input)?,
        counts,
        atomic: options.atomic,
    };
    let mut summary = job.run(&program, timings)?;
    summary.warnings.extend(skips.idle_patterns(&program));
    Ok(summary)
}

pub(crate) struct Job<'a> {
    pub(crate) functions: Vec<FunctionIndex>,
    pub(crate) output: &'a Path,
    pub(crate) access: Access,
    /// The absolute path of the counts file, unless `RESTITCH_COUNTS` names another.
    pub(crate) counts: PathBuf,
    pub(crate) atomic: bool,
}

impl Job<'_> {
    pub(crate) fn run(
        self,
        program: &Program<'_>,
        timings: &mut Timings,
    ) -> Result<InstrumentSummary> {
        let runtime = place_runtime(program, self.atomic);
        let (mut emitted, mut text) = timings.phase("add counters", || {
            batches::emit_all(program, &self.functions, &runtime)
        })?;
        let mut summary =
            InstrumentSummary::new(program, emitted.plans.len(), &emitted.skipped, &self.counts);
        if emitted.plans.is_empty() {
            return Err(Error::Unsupported(format!(
                "the file has no function that can be instrumented{}",
                summary
                    .skips_by_reason()
                    .iter()
                    .map(|line| format!("\n  {line}"))
                    .collect::<String>()
            )));
        }
        summary.counters = emitted.counters;
        let preamble = self.finish_runtime(program, &runtime, &mut emitted, &mut text)?;
        if MappedFile::open(&self.counts).is_ok_and(|old| !file::can_add_to(&preamble, old.bytes()))
        {
            summary.warnings.push(format!(
                "{} is not this build's counts file; remove it, or no run will be counted",
                self.counts.display()
            ));
        }

        let mut redirects = emitted.redirects;
        let plan = batches::with_one_part_each(emitted.plans);
        let gates = (plan.functions.iter().zip(&emitted.codes))
            .map(|(plan, code)| (plan.graph.ranges[0].start, code.entry()));
        let code = Code {
            entries: gates.collect(),
            functions: emitted.codes,
            text_start: text.address,
            text_size: text.bytes.len() as u64,
            tables_start: text.end().align_up(PAGE),
            tables_size: 0,
        };
        timings.phase("redirect", || {
            let left_alone = |function| self.functions.binary_search(&function).is_err();
            redirects.lead_to_entries(program, &plan, &code, &left_alone)
        })?;
        // Nothing is claimed, since an instrumented file is not for verifying.
        redirects.claims.clear();
        let no_tables = Placed {
            address: code.tables_start,
            bytes: Vec::new(),
        };
        let unwinding = timings.phase("unwind", || {
            Unwinding::index(program, emitted.fdes, &redirects.hops, no_tables)
        })?;
        let contents = Contents {
            program,
            plan: &plan,
            code: &code,
            redirects: &redirects,
            unwinding: &unwinding,
            text: &text.bytes,
            tables: &[],
            records: &[],
            style: SectionStyle::Merged,
            suits_huge_pages: false,
            dropped: &about_old_bodies(program.image.file),
            additions: Some(Additions {
                zeroed: (COUNTERS_SECTION, runtime.counters),
                before_parts: ".restitch.runtime",
                behind_parts: ".restitch.data",
            }),
        };
        let assembled = timings.phase("assemble", || output::assemble(&contents))?;
        summary.size_after = assembled.end().0;
        timings.phase("write", || {
            Staged::write(self.output, &self.access, |out| assembled.write_to(out))?.commit()
        })?;
        Ok(summary)
    }

    /// Tells the runtime about the counts file, and returns that file's preamble.
    fn finish_runtime(
        &self,
        program: &Program<'_>,
        runtime: &Runtime,
        emitted: &mut Emitted<'_>,
        text: &mut Placed,
    ) -> Result<Vec<u8>> {
        let shape = LaneShape {
            counters: emitted.counters as u32,
            call_slots: Runtime::call_slots(emitted.call_sites + emitted.plans.len()),
        };
        let preamble = file::preamble(program, &emitted.directory, shape);
        let start = program
            .image
            .file
            .dynamic
            .iter()
            .find(|entry| entry.tag == elf::DT_INIT);
        emitted.redirects.patches.extend(start.map(|entry| Patch {
            address: entry.location,
            bytes: runtime.library_start().0.to_le_bytes().as_slice().into(),
        }));
        let settings = Settings {
            shape,
            preamble: &preamble,
            default_path: self.counts.as_os_str().as_bytes(),
            file_name: self.counts.file_name().unwrap_or_default().as_bytes(),
            old_start: start.map(|entry| Addr(entry.value)),
        };
        runtime.finish(&mut text.bytes, &settings)?;
        Ok(preamble)
    }
}

/// The sections for debuggers and tracers, which would describe code that no longer runs.
fn about_old_bodies(file: &Elf<'_>) -> Vec<usize> {
    let mut sections = debug::dropped(file, DebugInfo::Strip);
    sections.extend(trace_points::replaceable_section(file).map(|section| section.index));
    sections
}

fn place_runtime(program: &Program<'_>, is_atomic: bool) -> Runtime {
    let binary = program.image.file;
    let free = output::first_free_address(binary);
    let sections = program.image.code_sections.iter();
    let code_size: u64 = sections.map(|section| section.span.size()).sum();
    let room = code_size * ROOM_PER_CODE_BYTE + ROOM_BESIDES;
    Runtime::place(
        Span::new(file::origin(binary), Addr(free.0)),
        free,
        room,
        is_atomic,
    )
}
