//! A temporary place from which the instrumented file behaves as the input does from its own.
//!
//! Programs find libraries (`$ORIGIN`) and resources by paths from their own file. So the folders
//! around the input are mirrored by symbolic links, and nothing is written beside the input.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::error::{Error, Result};
use crate::scratch::Scratch;

/// How many `..` a path from the input's folder may have.
const LEVELS_ABOVE: usize = 3;

/// Dropping it removes it all.
pub(super) struct StandIn {
    root: Scratch<TempDir>,
    /// The mirror of the folder that really holds the input.
    pub(super) folder: PathBuf,
    /// Where the instrumented file goes.
    pub(super) file: PathBuf,
    /// The same file, by the name that the user gave the input.
    pub(super) named: PathBuf,
}

impl StandIn {
    pub(super) fn prepare(input: &Path, soname: Option<&[u8]>) -> Result<Self> {
        let real = input.canonicalize().map_err(Error::io("read", input))?;
        let temporary = std::env::temp_dir();
        Self::mirror(input, &real, soname).map_err(Error::io("make a folder in", &temporary))
    }

    fn mirror(input: &Path, real: &Path, soname: Option<&[u8]>) -> io::Result<Self> {
        let root = Scratch::new(|| tempfile::Builder::new().prefix("restitch-").tempdir())?;
        let folders: Vec<&Path> = real.ancestors().skip(1).take(LEVELS_ABOVE + 1).collect();
        let top = folders.last().copied().unwrap_or(real);
        let base = root.path().join("files");
        let mirrored = |path: &Path| {
            base.iter()
                .chain(path.iter().skip(top.iter().count()))
                .collect()
        };
        let (file, folder): (PathBuf, PathBuf) = (mirrored(real), mirrored(folders[0]));
        fs::create_dir_all(&folder)?;

        let link = |target: &Path, link: &Path| match if link == file {
            Ok(())
        } else {
            symlink(target, link)
        } {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        };
        let name = input.file_name().unwrap_or_default();
        link(&file, &folder.join(name))?;
        if let Some(name) = soname.and_then(|name| Path::new(OsStr::from_bytes(name)).file_name()) {
            link(&file, &folder.join(name))?;
        }
        // A folder that cannot be listed has nothing to mirror.
        let listings = folders
            .iter()
            .filter_map(|folder| fs::read_dir(folder).ok());
        for entry in listings.flatten().flatten() {
            let path = entry.path();
            let is_alias = entry.file_type()?.is_symlink()
                && path.canonicalize().is_ok_and(|target| target == real);
            if path != real {
                link(if is_alias { &file } else { &path }, &mirrored(&path))?;
            }
        }
        // The folder's path may end up in a shell script, where the user's names must not be syntax.
        let mut bytes = folders[0]
            .iter()
            .skip(top.iter().count())
            .flat_map(OsStr::as_bytes);
        let folder = if bytes.all(|byte| byte.is_ascii_alphanumeric() || b"._-+".contains(byte)) {
            folder
        } else {
            let plain = root.path().join("folder");
            link(&folder, &plain)?;
            plain
        };
        Ok(Self {
            root,
            named: folder.join(name),
            folder,
            file,
        })
    }

    pub(super) fn counts(&self) -> PathBuf {
        self.root.path().join("counts")
    }
}
