//! Measuring: from a workload's traces to counts of blocks and edges.

mod attribute;
pub(crate) mod counters;
mod fdata;
mod flow;
mod infer;
mod model;
mod origins;
mod perf;
mod recording;
mod repair;
mod sampled;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

pub(crate) use model::{
    Count, Evidence, FunctionCounts, Measurements, saturating_sum, scale, weight,
};
pub(crate) use origins::Origins;
pub(crate) use repair::{Blend, LeftOut, RepairedCounts, Support};
pub(crate) use sampled::interpret_samples;

use self::counters::file::CountsFile;
use crate::base::error::{Error, Result};
use crate::format::elf::MappedFile;
use crate::recover::Program;

/// Whether [`read`] knows this kind of file.
pub(crate) fn recognises(bytes: &[u8]) -> bool {
    counters::file::recognises(bytes)
        || perf::recognises(bytes)
        || fdata::recognises(&encoding_rs::UTF_8.decode(bytes).0)
}

/// What [`Program::recall`] can use, if these are all counts files. Their faults are left to [`read`].
pub(crate) fn saved_survey(paths: &[impl AsRef<Path>]) -> Option<Vec<u8>> {
    let mut saved_surveys = paths.iter().map(|path| {
        let file = MappedFile::open(path.as_ref()).ok()?;
        let bytes = Some(file.bytes()).filter(|it| counters::file::recognises(it))?;
        Some(CountsFile::parse(bytes, "").ok()?.saved_survey.to_vec())
    });
    let first = saved_surveys.next()??;
    (saved_surveys.all(|other| other.as_ref() == Some(&first))).then_some(first)
}

/// A warning for each file that runs without `RESTITCH_COUNTS` added to, while others added to one of
/// `paths`, unless it is among those.
pub(crate) fn overlooked_counts(paths: &[impl AsRef<Path>]) -> Vec<String> {
    let named: Vec<_> = paths.iter().flat_map(fs::canonicalize).collect();
    let warning = |path: &Path| {
        let file = MappedFile::open(path).ok()?;
        let bytes = Some(file.bytes()).filter(|it| counters::file::recognises(it))?;
        let counts = CountsFile::parse(bytes, "").ok()?;
        let other_path = counts.other_path;
        let own = path.metadata().ok()?;
        let began = own.created().or(own.modified()).ok()?;
        let other = MappedFile::open(other_path).ok()?;
        let is_overlooked = !named.contains(&other_path.canonicalize().ok()?)
            && other_path.metadata().ok()?.modified().ok()? >= began
            && CountsFile::parse(other.bytes(), "").is_ok_and(|it| it.is_of_same_build(&counts));
        is_overlooked.then(|| {
            format!(
                "{} has counts too, from processes that did not see RESTITCH_COUNTS, as after their \
                 environment was cleared; name it as well",
                other_path.display()
            )
        })
    };
    let warnings: BTreeSet<_> = paths.iter().filter_map(|it| warning(it.as_ref())).collect();
    warnings.into_iter().collect()
}

/// The binary that recordings are of: the program's own file or, with `origins`, an output of it.
#[derive(Clone, Copy)]
pub(crate) struct Recorded<'a> {
    pub(crate) path: &'a Path,
    pub(crate) origins: Option<&'a Origins<'a>>,
}

/// Reads a file of measurements of `program`. The file's contents say what kind it is.
pub(crate) fn read(program: &Program, recorded: Recorded<'_>, path: &Path) -> Result<Measurements> {
    let file = MappedFile::open(&perf::main_file(path))?;
    let (bytes, name) = (file.bytes(), path.display().to_string());
    if counters::file::recognises(bytes) {
        let measurements = counters::read(program, bytes, &name)?;
        return match measurements.functions.is_empty() {
            true => Err(Error::Mismatch(format!(
                "{name} holds only zeros: the instrumented file was loaded, but none of its functions ran"
            ))),
            false => Ok(measurements),
        };
    }
    let recording = if perf::recognises(bytes) {
        let Recorded {
            path: binary,
            origins,
        } = recorded;
        let elf = origins.map_or(program.image.file, |it| it.output);
        let target = perf::Target {
            path: &binary.canonicalize().map_err(Error::io("read", binary))?,
            origins,
            build_id: elf.build_id(),
            segments: elf
                .loads()
                .iter()
                .map(|load| (load.offset, load.stored()))
                .collect(),
        };
        let parts = perf::other_files(&file.path).map(|path| MappedFile::open(&path));
        let parts: Vec<_> = parts.collect::<Result<_>>()?;
        let parts = Vec::from_iter(parts.iter().map(MappedFile::bytes));
        perf::read(bytes, &parts, &name, &target)?
    } else {
        let text = encoding_rs::UTF_8.decode(bytes).0;
        if !fdata::recognises(&text) {
            let fault = if text.trim().is_empty() {
                "is empty"
            } else if bytes.starts_with(&object::elf::ELFMAG) {
                "is a binary, not what its runs counted"
            } else {
                "is of an unknown kind"
            };
            return Err(Error::Unsupported(format!(
                "{name} {fault}; expected a counts file, a perf.data file, a BOLT .fdata file or a profile"
            )));
        }
        if recorded.origins.is_some() {
            return Err(Error::Unsupported(format!(
                "{name} is an .fdata file, and --recorded-on is only for perf.data"
            )));
        }
        fdata::read(&text, &name, &program.image.symbols)?
    };
    let mut measurements = attribute::attribute(program, recording, &name)?;
    if let (Some(origins), Evidence::Samples) = (recorded.origins, measurements.evidence) {
        measurements.seams = origins.seams();
    }
    Ok(measurements)
}
