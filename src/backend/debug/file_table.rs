//! The directories and files in a line table's header.
//!
//! Before DWARF 5 each list ends in an empty name, and counts from 1. From then on it starts with
//! the form of its entries and their number, and counts from 0.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use gimli::{AttributeValue, LineProgramHeader, constants};
use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Table, Target};
use super::{Result, Unit};
use crate::format::elf::Reader;

/// A source file, apart from any table.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Source {
    path: PathBuf,
    md5: Option<[u8; 16]>,
}

pub(super) fn source(unit: Unit<'_>, file: u64) -> Result<Source> {
    let header = (unit.line_program.as_ref().map(|it| it.header())).filter(|it| it.file_has_md5());
    Ok(Source {
        path: path(unit, file)?,
        md5: header.and_then(|it| Some(*it.file(file)?.md5())),
    })
}

/// A file's whole path, or a question mark if the table has no such file.
fn path(unit: Unit<'_>, file: u64) -> Result<PathBuf> {
    let header = unit.line_program.as_ref().map(|it| it.header());
    let Some((header, file)) = header.and_then(|header| Some((header, header.file(file)?))) else {
        return Ok("?".into());
    };
    let base = unit.comp_dir.map(AttributeValue::String);
    let directory = file
        .directory(header)
        .filter(|_| base.is_none() || file.directory_index() != 0);
    let parts = [base, directory, Some(file.path_name())]
        .into_iter()
        .flatten();
    parts
        .map(|part| Ok(OsStr::from_bytes(unit.attr_string(part)?.slice())))
        .collect()
}

/// A unit's files, and those that it is to get.
pub(super) struct FileTable<'a> {
    numbers: FxHashMap<PathBuf, u32>,
    next_number: u32,
    pub(super) added: Vec<&'a Source>,
}

impl<'a> FileTable<'a> {
    pub(super) fn read(unit: Unit<'_>, header: &LineProgramHeader<Reader<'_>>) -> Result<Self> {
        let first = u32::from(header.version() < 5);
        let next_number = first + header.file_names().len() as u32;
        let numbered = (first..next_number).map(|number| Ok((path(unit, number.into())?, number)));
        Ok(Self {
            numbers: numbered.collect::<Result<_>>()?,
            next_number,
            added: Vec::new(),
        })
    }

    pub(super) fn number(&mut self, source: &'a Source) -> u32 {
        let path = &source.path;
        if let Some(&number) = self.numbers.get(path) {
            return number;
        }
        self.added.push(source);
        self.numbers.insert(path.to_owned(), self.next_number);
        self.next_number += 1;
        self.next_number - 1
    }
}

/// Writes both lists, with the files `added`. Checksums are left out unless all have one.
/// From DWARF 5 on the names go to `strings`, where alone `debugedit` can change them.
pub(super) fn write<'a>(
    unit: Unit<'a>,
    header: &LineProgramHeader<Reader<'a>>,
    added: &[&Source],
    out: &mut Buffer,
    strings: &mut Vec<u8>,
) -> Result<()> {
    const PATH: [u8; 2] = [
        constants::DW_LNCT_path.0 as u8,
        constants::DW_FORM_line_strp.0 as u8,
    ];
    const DIRECTORY: [u8; 2] = [
        constants::DW_LNCT_directory_index.0 as u8,
        constants::DW_FORM_udata.0 as u8,
    ];
    const MD5: [u8; 2] = [
        constants::DW_LNCT_MD5.0 as u8,
        constants::DW_FORM_data16.0 as u8,
    ];
    let has_md5 = header.file_has_md5() && added.iter().all(|it| it.md5.is_some());
    let (is_counted, directories) = (header.version() >= 5, header.include_directories());
    let mut write_name = |out: &mut Buffer, name: &[u8]| {
        if is_counted {
            let place = Target::Added(Table::LineStrings, strings.len() as u64);
            out.link(place, header.format().word_size());
        }
        let home = if is_counted {
            &mut *strings
        } else {
            &mut out.bytes
        };
        home.extend(name.iter().chain(&[0]));
    };
    if is_counted {
        out.bytes.extend([&[1][..], &PATH].concat());
        out.uleb(directories.len() as u64);
    }
    for &directory in directories {
        write_name(out, unit.attr_string(directory)?.slice());
    }
    if is_counted {
        let columns = &[PATH, DIRECTORY, MD5][..2 + usize::from(has_md5)];
        out.bytes.push(columns.len() as u8);
        out.bytes.extend(columns.concat());
        out.uleb((header.file_names().len() + added.len()) as u64);
    } else {
        out.bytes.push(0);
    }
    let mut write_file = |name: &[u8], directory, md5: Option<[u8; 16]>| {
        write_name(out, name);
        out.uleb(directory);
        out.bytes
            .extend(md5.filter(|_| has_md5).into_iter().flatten());
        if !is_counted {
            // No time and no size.
            out.bytes.extend([0, 0]);
        }
    };
    for file in header.file_names() {
        write_file(
            unit.attr_string(file.path_name())?.slice(),
            file.directory_index(),
            Some(*file.md5()),
        );
    }
    let base = OsStr::from_bytes(unit.comp_dir.map_or(&[], |it| it.slice()));
    for Source { path, md5 } in added {
        write_file(
            seen_from(base.as_ref(), path).as_os_str().as_bytes(),
            0,
            *md5,
        );
    }
    out.bytes.extend((!is_counted).then_some(0));
    Ok(())
}

/// Readers put a unit's directory in front of a relative path. With `-ffile-prefix-map=$PWD=.` both
/// are relative to the same place, so the path must first lead out of that directory.
fn seen_from(directory: &Path, path: &Path) -> PathBuf {
    if directory.is_absolute() || path.is_absolute() {
        return path.into();
    }
    let [from, to] = [directory, path].map(|it| {
        let steps = it.components().filter(|&step| step != Component::CurDir);
        steps.collect::<Vec<_>>()
    });
    let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
    let up = from[shared..].iter().map(|_| &Component::ParentDir);
    up.chain(&to[shared..]).collect()
}
