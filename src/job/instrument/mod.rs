//! The `instrument` job: a copy of a binary that counts how often each of its edges is taken.
//!
//! Every function that can be moved is planned with probes, and then emitted like any other.

mod batches;
mod calls;
mod confinement;
mod function;
mod keeper;
mod relay;
mod room;
mod runtime;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::elf;

use self::batches::Emitted;
pub(crate) use self::keeper::Keeper;
use self::runtime::{Runtime, Settings};
use crate::backend::debug::{self, DebugInfo};
use crate::backend::emit::{BytesAt, Filled, Placed};
use crate::backend::output::{self, Access, Additions, Contents, SectionStyle, Staged};
use crate::backend::redirect::Patch;
use crate::backend::unwind::Unwinding;
use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::base::ids::Span;
use crate::base::timings::Timings;
use crate::format::elf::{COUNTERS_SECTION, Elf, MappedFile, trace_points};
use crate::job::input::Input;
use crate::job::skip_list::SkipList;
use crate::profiling::measure::counters::file;
use crate::recover::{FunctionIndex, Program, Surveyed};
use crate::report::InstrumentSummary;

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
    let opened = Input::open(input, None)?;
    let file = opened.parse(options.keep_appended)?;
    let program = timings.phase("load", || Program::load(&file))?;
    let mut counts = std::path::absolute(output).map_err(Error::io("write", output))?;
    counts.as_mut_os_string().push(".counts");
    let skips = SkipList::new(&options.skip);
    let job = Job {
        functions: skips.others(&program),
        output,
        access: Access::for_stand_in(input)?,
        counts,
        keeper: None,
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
    /// Opens that file for processes that cannot.
    pub(crate) keeper: Option<&'a Keeper>,
    pub(crate) atomic: bool,
}

impl Job<'_> {
    pub(crate) fn run(
        self,
        program: &Surveyed<'_>,
        timings: &mut Timings,
    ) -> Result<InstrumentSummary> {
        let (runtime, mut emitted, mut text) = timings.phase("add counters", || {
            room::emit_with_room(program, &self.functions, self.atomic)
        })?;
        let mut summary = InstrumentSummary::new(
            program,
            emitted.functions.len(),
            &emitted.skipped,
            &self.counts,
        );
        if emitted.functions.is_empty() {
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

        let is_writable =
            has_text_relocations(program.image.file) || !can_start_read_only(program, &emitted);
        let mut redirects = emitted.redirects;
        let order = batches::one_part_each(emitted.functions.len());
        let placed = &Placed::without_tables(emitted.functions, order, text.address, text.end());
        timings.phase("redirect", || {
            let left_alone = |function| self.functions.binary_search(&function).is_err();
            redirects.lead_to_entries(program, placed, &left_alone)
        })?;
        // Nothing is claimed, since an instrumented file is not for verifying.
        redirects.claims.clear();
        let no_tables = || BytesAt::empty(placed.tables_start);
        let unwinding = timings.phase("unwind", || {
            Unwinding::index(
                program,
                emitted.fdes,
                &redirects.hops,
                no_tables(),
                Span::default(),
            )
        })?;
        let contents = Contents {
            program,
            placed,
            filled: &Filled {
                text,
                tables: no_tables(),
            },
            redirects: &redirects,
            unwinding: &unwinding,

            records: &[],
            style: SectionStyle::Merged,
            suits_huge_pages: false,
            stays_stripped: false,
            dropped: &about_old_bodies(program.image.file),
            additions: Some(Additions {
                zeroed: (COUNTERS_SECTION, runtime.counters),
                is_writable,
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
        emitted: &mut Emitted,
        text: &mut BytesAt,
    ) -> Result<Vec<u8>> {
        let shape = emitted.lane_shape();
        let binary = program.image.file;
        let preamble = file::preamble(program, &emitted.directory, shape);
        let start = binary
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
            file_mode: if self.access.is_public() {
                0o664
            } else {
                0o600
            },
            ticket: (self.keeper.map(|it| it.keep(&self.counts))).unwrap_or_default(),
            is_for_glibc: is_for_glibc(program),
            follows_loader: match binary.is_library() {
                true => start.is_some(),
                false => binary.segment(elf::PT_INTERP).is_some(),
            },
            may_confine_itself: confinement::may_confine_itself(program),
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

/// Whether the file is for glibc's loader. Its start-up files name this symbol even in a library that
/// needs no other.
fn is_for_glibc(program: &Program<'_>) -> bool {
    let mut names = program.image.dynamic_symbols.iter().map(|it| it.name);
    names.any(|name| name == b"__gmon_start__")
}

/// Whether the counters' segment may be read-only until the runtime starts. A conservative garbage
/// collector scans every writable one, and then collects less often.
fn can_start_read_only(program: &Program<'_>, emitted: &Emitted) -> bool {
    let file = program.image.file;
    if file.is_library() || file.segment(elf::PT_INTERP).is_some() {
        // musl's loader fills only writable segments with zeros.
        return is_for_glibc(program) && file.dynamic_value(elf::DT_INIT).is_some();
    }
    (emitted.functions.iter()).any(|it| it.footprint.old.start == file.entry())
}

/// The loader then protects read-only segments anew, after a resolver may have started the counting.
fn has_text_relocations(file: &Elf<'_>) -> bool {
    let flags = file.dynamic_value(object::elf::DT_FLAGS).unwrap_or(0);
    file.dynamic_value(object::elf::DT_TEXTREL).is_some()
        || object::elf::DynamicFlags(flags).contains(object::elf::DF_TEXTREL)
}
