//! Finding and reading the `.dwo` files or the package of a program with split DWARF.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::SectionId;
use object::{Object, ObjectSection};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::{Result, Unit, in_order};
use crate::base::error::Error;
use crate::format::elf::{MappedFile, Reader};

/// The debug sections of one file, by name, and its path. Type units come in many sections of one name.
pub(super) struct Source(pub(super) BTreeMap<String, Vec<u8>>, pub(super) PathBuf);

impl Source {
    fn read(path: &Path) -> Result<Self> {
        let mapped = MappedFile::open(path)?;
        let read = || -> object::Result<_> {
            let mut sections: BTreeMap<String, Vec<u8>> = BTreeMap::new();
            for section in object::File::parse(mapped.bytes())?.sections() {
                let name = section.name()?.replacen(".zdebug_", ".debug_", 1);
                if name.starts_with(".debug_") {
                    sections
                        .entry(name)
                        .or_default()
                        .extend(&*section.uncompressed_data()?);
                }
            }
            Ok(Self(sections, path.to_owned()))
        };
        Ok(read().map_err(Error::malformed(&path.to_string_lossy()))?)
    }

    pub(super) fn is_package(&self) -> bool {
        !self.get(SectionId::DebugCuIndex).is_empty()
    }

    pub(super) fn get(&self, id: SectionId) -> &[u8] {
        id.dwo_name()
            .and_then(|name| self.0.get(name))
            .map_or(&[], |bytes| bytes)
    }
}

pub(super) fn dwo_name(skeleton: Unit<'_>) -> Result<&Path> {
    let name = skeleton
        .dwo_name()?
        .map(|name| skeleton.attr_string(name))
        .transpose()?;
    Ok(as_path(name))
}

fn as_path(name: Option<Reader<'_>>) -> &Path {
    Path::new(OsStr::from_bytes(name.map_or(&[], |name| name.slice())))
}

/// Reads the files that hold the split units of the program at `path`, where debuggers find them.
pub(super) fn find(
    path: &Path,
    dwarf: &gimli::Dwarf<Reader<'_>>,
    units: &[gimli::Unit<Reader<'_>>],
) -> Result<Vec<Source>> {
    let skeletons: Vec<_> = units.iter().filter(|unit| unit.dwo_id.is_some()).collect();
    let real = path.canonicalize().map_err(Error::io("read", path))?;
    let packages = [path, &real].map(|it| it.with_added_extension("dwp"));
    if let Some(package) = packages
        .iter()
        .find(|it| it.is_file() && !skeletons.is_empty())
    {
        return Ok(vec![Source::read(package)?]);
    }
    let folder = real.parent().unwrap_or(&real);
    let (mut paths, mut seen) = (Vec::new(), FxHashSet::default());
    for skeleton in skeletons {
        let (name, built_in) = (
            dwo_name(skeleton.unit_ref(dwarf))?,
            as_path(skeleton.comp_dir),
        );
        let places = [
            built_in.join(name),
            folder.join(built_in).join(name),
            folder.join(name),
            folder.join(name.file_name().unwrap_or_default()),
        ];
        paths.extend(
            places
                .into_iter()
                .find(|it| it.is_file())
                .filter(|it| seen.insert(it.clone())),
        );
    }
    in_order(paths.par_iter().map(|path| Source::read(path)))
}
