//! The `profile` job: measurements in, a sections profile out.

use std::path::Path;

use crate::backend::output::{Access, Staged};
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::elf::{Elf, MappedFile};
use crate::format::profile::{self, Profile};
use crate::profiling::layout::{self, ProfileOptions};
use crate::profiling::measure::{self, Measurements, Recorded};
use crate::profiling::stale;
use crate::recover::Program;
use crate::report::LayoutSummary;

/// Lays out the binary at `input` for the measurements in `data`: counts files, `perf.data` files,
/// BOLT `.fdata` files or earlier profiles. Pass the profile to [`rewrite`](crate::job::rewrite()), or
/// save it as text.
pub fn make_profile(
    input: &Path,
    data: &[impl AsRef<Path>],
    options: &ProfileOptions,
) -> Result<(Profile, LayoutSummary), Error> {
    let mapped = MappedFile::open(input)?;
    let file = Elf::open(&mapped)?;
    let program = load_for(&file, data)?;
    let recorded = Recorded {
        path: input,
        origins: None,
    };
    profile_files(
        &program,
        recorded,
        data,
        &[],
        options,
        &mut Timings::default(),
    )
}

/// Loads as much of a program as laying it out for `data` needs.
pub(crate) fn load_for<'data>(
    file: &'data Elf<'data>,
    data: &[impl AsRef<Path>],
) -> Result<Program<'data>> {
    Program::recall(file, measure::saved_survey(data).as_deref())
}

/// The job, for a program that is already loaded. Each file's counts are multiplied by its weight, if
/// it has one.
pub(crate) fn profile_files(
    program: &Program<'_>,
    recorded: Recorded<'_>,
    data: &[impl AsRef<Path>],
    weights: &[u64],
    options: &ProfileOptions,
    timings: &mut Timings,
) -> Result<(Profile, LayoutSummary)> {
    let read = |(index, path): (usize, &Path)| {
        let weight = weights.get(index).copied().unwrap_or(1);
        Ok(read_source(program, recorded, path)?.weighted(weight))
    };
    let sources = timings.phase("read the measurements", || {
        (data.iter().map(AsRef::as_ref).enumerate())
            .map(read)
            .collect::<Result<_>>()
    })?;
    let (profile, mut summary) = profile_program(program, sources, options, timings)?;
    summary.warnings.extend(measure::overlooked_counts(data));
    Ok((profile, summary))
}

fn read_source(program: &Program<'_>, recorded: Recorded<'_>, path: &Path) -> Result<Measurements> {
    match MappedFile::open(path) {
        Ok(file) if profile::recognises(file.bytes()) => {
            let name = path.to_string_lossy();
            stale::counts_in(program, &Profile::parse(file.bytes(), &name)?, &name)
        }
        _ => measure::read(program, recorded, path),
    }
}

/// The same, for measurements that are already read.
pub(crate) fn profile_program(
    program: &Program<'_>,
    sources: Vec<Measurements>,
    options: &ProfileOptions,
    timings: &mut Timings,
) -> Result<(Profile, LayoutSummary)> {
    let mut sources = Measurements::merge(sources);
    let mut layout = timings.phase("lay out", || {
        measure::interpret_samples(program, &mut sources);
        layout::lay_out(program, &sources, options, &stale::stamper(program))
    })?;
    if layout.profile.functions.is_empty() {
        return Err(Error::Mismatch(
            "no function that can be moved was seen to run; measure a run that uses this binary"
                .into(),
        ));
    }
    layout.profile.code_hash = stale::code_hash(program);
    let warnings = sources
        .into_iter()
        .flat_map(|source| source.warnings)
        .collect();
    let summary = LayoutSummary::new(&layout, warnings);
    Ok((layout.profile, summary))
}

pub(crate) fn save_profile(profile: &Profile, input: &Path, path: &Path) -> Result<()> {
    Staged::write(path, &Access::for_data(input, &[])?, |out| {
        profile.write_as(path, out)
    })?
    .commit()
}
