//! A file mapped into memory.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::error::{Error, Result};

pub(crate) struct MappedFile {
    map: Mmap,
    pub(crate) path: PathBuf,
    /// Those that a changed copy gets.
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
            permissions: permissions_of_copy(&metadata),
        })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map
    }
}

/// A copy belongs to us, so another owner's set-ID bits would hand out our own rights.
fn permissions_of_copy(file: &Metadata) -> Permissions {
    const SET_IDS: u32 = 0o6000;
    let owner = |it: &Metadata| (it.uid(), it.gid());
    let is_ours = std::fs::metadata("/proc/self").is_ok_and(|us| owner(&us) == owner(file));
    Permissions::from_mode(file.mode() & !if is_ours { 0 } else { SET_IDS })
}
