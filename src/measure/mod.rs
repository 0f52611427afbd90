//! Measuring: from a workload's traces to counts of blocks and edges.

mod attribute;
pub(crate) mod counters;
mod fdata;
mod flow;
mod infer;
mod model;
mod perf;
mod recording;
mod repair;

use std::path::Path;

pub(crate) use model::{
    Count, Evidence, FunctionCounts, Measurements, saturating_sum, scale, weight,
};
pub(crate) use repair::{Blend, RepairedCounts, Support};

use self::counters::file::CountsFile;
use crate::elf::MappedFile;
use crate::error::{Error, Result};
use crate::recover::Program;

/// Whether [`read`] knows this kind of file.
pub(crate) fn recognises(bytes: &[u8]) -> bool {
    counters::file::recognises(bytes)
        || perf::recognises(bytes)
        || fdata::recognises(&encoding_rs::UTF_8.decode(bytes).0)
}

/// What [`Program::recall`] can use, if these are all counts files. Their faults are left to [`read`].
pub(crate) fn recap(paths: &[impl AsRef<Path>]) -> Option<Vec<u8>> {
    let mut recaps = paths.iter().map(|path| {
        let file = MappedFile::open(path.as_ref()).ok()?;
        let bytes = Some(file.bytes()).filter(|it| counters::file::recognises(it))?;
        Some(CountsFile::parse(bytes, "").ok()?.recap.to_vec())
    });
    let first = recaps.next()??;
    (recaps.all(|other| other.as_ref() == Some(&first))).then_some(first)
}

/// Reads a file of measurements of `program`, which was loaded from `binary`. The file's contents
/// say what kind it is.
pub(crate) fn read(program: &Program, binary: &Path, path: &Path) -> Result<Measurements> {
    let file = MappedFile::open(path)?;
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
        let elf = program.image.file;
        let target = perf::Target {
            path: &binary.canonicalize().map_err(Error::io("read", binary))?,
            build_id: elf.build_id(),
            segments: elf
                .loads()
                .iter()
                .map(|load| (load.offset, load.stored()))
                .collect(),
        };
        perf::read(bytes, &name, &target)?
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
                "{name} {fault}; expected a counts file, a perf.data file or a BOLT .fdata file"
            )));
        }
        fdata::read(&text, &name, &program.image.symbols)?
    };
    attribute::attribute(program, recording, &name)
}
