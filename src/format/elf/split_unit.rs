//! The name of a compile unit whose entries lie in a `.dwo` file, as with `-gsplit-dwarf`.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::{DwarfFileType, DwarfSections};
use object::{Object, ObjectSection};

use super::{MappedFile, Reader, reader};

type Skeleton<'a, 'data> = gimli::UnitRef<'a, Reader<'data>>;

/// The skeleton has none of its own. If the `.dwo` file is gone or packaged, its line table tells.
pub(super) fn name(skeleton: Skeleton<'_, '_>) -> Option<String> {
    from_split_file(skeleton).or_else(|| from_line_table(skeleton))
}

fn path(text: Reader<'_>) -> &Path {
    Path::new(OsStr::from_bytes(text.slice()))
}

fn from_split_file(skeleton: Skeleton<'_, '_>) -> Option<String> {
    let name = skeleton.attr_string(skeleton.dwo_name().ok()??).ok()?;
    let folder = skeleton.comp_dir.map_or(Path::new(""), path);
    let mapped = MappedFile::open(&folder.join(path(name))).ok()?;
    let file = object::File::parse(mapped.bytes()).ok()?;
    let load = |id: gimli::SectionId| {
        // Type units come first, each in a section of the same name.
        let named = file.sections().filter(|it| it.name().ok() == id.dwo_name());
        (named.last()).map_or(Ok(Cow::Borrowed(&[][..])), |it| it.uncompressed_data())
    };
    let sections = DwarfSections::load(load).ok()?;
    let mut dwarf = sections.borrow(|section| reader(section));
    dwarf.file_type = DwarfFileType::Dwo;
    let mut units = dwarf
        .units()
        .map_while(|header| dwarf.unit(header.ok()?).ok());
    let unit = units.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
    Some(unit.name?.to_string_lossy().into_owned())
}

/// DWARF 5 lists the unit's own file first. Before that, headers may come earlier.
fn from_line_table(skeleton: Skeleton<'_, '_>) -> Option<String> {
    let header = skeleton.line_program.as_ref()?.header();
    let mut files = header.file_names().iter().map_while(|file| {
        let folder = file
            .directory(header)
            .filter(|_| file.directory_index() != 0);
        let parts = folder.into_iter().chain([file.path_name()]);
        let parts = parts.map(|part| skeleton.attr_string(part).map(path));
        parts.collect::<gimli::Result<PathBuf>>().ok()
    });
    let is_source = |file: &PathBuf| {
        let extension = file.extension().unwrap_or_default().as_bytes();
        header.version() >= 5 || matches!(extension, [b'c' | b'C', ..])
    };
    Some(files.find(is_source)?.to_string_lossy().into_owned())
}
