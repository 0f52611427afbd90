//! A file mapped into memory.

use std::fmt;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapMut};

use crate::base::error::{Error, Result};

pub(crate) struct MappedFile {
    map: Mmap,
    pub(crate) path: PathBuf,
    /// As the file was when it was opened.
    pub(crate) stamp: Stamp,
}

/// What changes when a file is replaced or written to, and not when it gets another name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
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
        // SAFETY: we replace files by renaming, never write to one that is mapped, and read none
        // once a user's command has run since it was mapped. Like every linker, we rely on nobody
        // else changing an input while it is being read.
        #[allow(unsafe_code)]
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("read", path))?;
        Ok(Self {
            map,
            path: path.to_owned(),
            stamp: Stamp::new(&metadata),
        })
    }

    /// A copy in our own memory, for a file that may be changed while it is in use.
    pub(crate) fn snapshot(path: &Path) -> Result<Self> {
        let mapped = Self::open(path)?;
        let copy = || {
            let mut copy = MmapMut::map_anon(mapped.map.len())?;
            File::open(path)?.read_exact(&mut copy)?;
            copy.make_read_only()
        };
        let map = copy().map_err(Error::io("read", path))?;
        Ok(Self { map, ..mapped })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map
    }
}

impl Stamp {
    fn new(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }

    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::new)
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, nanoseconds) = self.modified;
        write!(f, "{} {} {seconds}.{nanoseconds:09}", self.inode, self.size)
    }
}
