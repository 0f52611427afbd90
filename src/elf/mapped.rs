//! A file mapped into memory.

use std::fs::{File, Permissions};
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::error::{Error, Result};

pub(crate) struct MappedFile {
    map: Mmap,
    pub(crate) path: PathBuf,
    pub(crate) permissions: Permissions,
}

impl MappedFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // Asked before opening, which would block on a pipe.
        let metadata = path.metadata().map_err(Error::io("read", path))?;
        if !metadata.is_file() {
            return Err(Error::Unsupported(format!(
                "{} is not a regular file",
                path.display()
            )));
        }
        let file = File::open(path).map_err(Error::io("read", path))?;
        // SAFETY: we replace files by renaming and never write to one that is mapped. Like
        // every linker, we rely on nobody else changing an input while it is being read.
        #[allow(unsafe_code)]
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("read", path))?;
        Ok(Self {
            map,
            path: path.to_owned(),
            permissions: metadata.permissions(),
        })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map
    }
}
