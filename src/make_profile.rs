//! The `profile` job: measurements in, a sections profile out.

use std::path::Path;

use crate::elf::{Elf, MappedFile};
use crate::error::{Error, Result};
use crate::layout::{self, ProfileOptions};
use crate::measure::{self, Measurements};
use crate::output::{Access, Staged};
use crate::profile::Profile;
use crate::recover::Program;
use crate::report::LayoutSummary;
use crate::stale;
use crate::timings::Timings;

/// Lays out the binary at `input` for the measurements in `data`: counts files, `perf.data` files
/// or BOLT `.fdata` files. Pass the profile to [`rewrite`](crate::rewrite()), or save it as text.
pub fn make_profile(
    input: &Path,
    data: &[impl AsRef<Path>],
    options: &ProfileOptions,
) -> Result<(Profile, LayoutSummary), Error> {
    let mapped = MappedFile::open(input)?;
    let file = Elf::open(&mapped)?;
    let program = load_for(&file, data)?;
    profile_files(&program, input, data, options, &mut Timings::default())
}

/// Loads as much of a program as laying it out for `data` needs.
pub(crate) fn load_for<'data>(
    file: &'data Elf<'data>,
    data: &[impl AsRef<Path>],
) -> Result<Program<'data>> {
    Program::recall(file, measure::recap(data).as_deref())
}

/// The job, for a program that is already loaded from `input`.
pub(crate) fn profile_files(
    program: &Program<'_>,
    input: &Path,
    data: &[impl AsRef<Path>],
    options: &ProfileOptions,
    timings: &mut Timings,
) -> Result<(Profile, LayoutSummary)> {
    let read = |path: &Path| measure::read(program, input, path);
    let sources = timings.phase("read the measurements", || {
        data.iter()
            .map(|path| read(path.as_ref()))
            .collect::<Result<_>>()
    })?;
    let (profile, mut summary) = profile_program(program, sources, options, timings)?;
    summary.warnings.extend(measure::overlooked_counts(data));
    Ok((profile, summary))
}

/// The same, for measurements that are already read.
pub(crate) fn profile_program(
    program: &Program<'_>,
    sources: Vec<Measurements>,
    options: &ProfileOptions,
    timings: &mut Timings,
) -> Result<(Profile, LayoutSummary)> {
    let sources = Measurements::merge(sources);
    let mut layout = timings.phase("lay out", || {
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
        profile.write_to(out)
    })?
    .commit()
}
