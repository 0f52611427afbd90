//! Reading the text files that arguments name, and keeping results off the inputs.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::backend::output;
use crate::base::error::{Error, Result};
use crate::format::elf::MappedFile;
use crate::format::profile::{self, Profile};
use crate::profiling::measure;

pub(super) fn read_profile(path: &Path) -> Result<Profile> {
    read_profile_for(path, None)
}

/// As [`Profile::parse_for`] does.
pub(super) fn read_profile_for(path: &Path, build_id: Option<&str>) -> Result<Profile> {
    // A pipe cannot be mapped.
    let mapped = MappedFile::open(path).ok();
    let bytes = match &mapped {
        Some(mapped) => Cow::Borrowed(mapped.bytes()),
        None => Cow::Owned(read(path)?),
    };
    let name = path.to_string_lossy();
    Profile::parse_for(&bytes, &name, build_id).map_err(|error| {
        let kind = if bytes.starts_with(&object::elf::ELFMAG) {
            "is a binary"
        } else if measure::recognises(&bytes) {
            "holds measurements"
        } else {
            return error.into();
        };
        Error::Mismatch(format!(
            "{name} {kind}, not a sections profile; make one with `restitch profile IN DATA -o FILE`"
        ))
    })
}

pub(super) fn read_symbol_order(path: &Path) -> Result<Vec<String>> {
    Ok(profile::parse_symbol_order(
        &read(path)?,
        &path.to_string_lossy(),
    )?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(Error::io("read", path))
}

/// For a result that cannot stand in for any of the `others`.
pub(super) fn refuse_to_overwrite<'a>(
    result: &Path,
    others: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    refuse_to_overwrite_any([result.to_owned()], others.into_iter().cloned())
}

pub(super) fn refuse_to_overwrite_any(
    results: impl IntoIterator<Item = PathBuf>,
    others: impl IntoIterator<Item = PathBuf>,
) -> Result<()> {
    let place = |path: &Path| output::real_place(path).ok();
    let others = BTreeMap::from_iter(others.into_iter().filter_map(|it| Some((place(&it)?, it))));
    match results.into_iter().find_map(|it| others.get(&place(&it)?)) {
        Some(other) => Err(Error::Mismatch(format!(
            "the result would overwrite {}; give it another name",
            other.display()
        ))),
        None => Ok(()),
    }
}
