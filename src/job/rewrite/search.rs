//! Finding the programs and libraries below a folder.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use object::elf;

use super::held;
use crate::base::error::{Error, Result};

/// What lies below a folder. Links are not followed.
#[derive(Default)]
pub(crate) struct Found {
    pub(crate) binaries: Vec<PathBuf>,
    pub(super) others: Vec<PathBuf>,
    pub(super) links: Vec<PathBuf>,
    /// The files that a run in place holds, or held when it was killed.
    pub(super) held: Vec<PathBuf>,
}

impl Found {
    pub(crate) fn below(folder: &Path, except: Option<&Path>) -> Result<Self> {
        let (mut found, mut folders) = (Self::default(), vec![folder.to_owned()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).map_err(Error::io("read", &folder))? {
                let entry = entry.map_err(Error::io("read", &folder))?;
                let path = entry.path();
                let kind = entry.file_type().map_err(Error::io("read", &path))?;
                let is_temporary =
                    (entry.file_name().as_encoded_bytes()).starts_with(b".restitch-");
                if is_temporary || Some(path.as_path()) == except {
                } else if kind.is_symlink() {
                    found.links.push(path);
                } else if kind.is_dir() {
                    match held::file_held_by(&path) {
                        Some(file) => found.held.push(file),
                        None => folders.push(path),
                    }
                } else if kind.is_file() && is_linked_binary(&path) {
                    found.binaries.push(path);
                } else {
                    found.others.push(path);
                }
            }
        }
        found.binaries.sort();
        Ok(found)
    }
}

/// A file that cannot be read, such as a server's key, is none.
fn is_linked_binary(path: &Path) -> bool {
    let mut start = [0; 18];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    let kind = u16::from_le_bytes([start[16], start[17]]);
    read.is_ok()
        && start.starts_with(&elf::ELFMAG)
        && [elf::ET_EXEC.0, elf::ET_DYN.0].contains(&kind)
}
