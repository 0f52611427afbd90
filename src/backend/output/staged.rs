//! Writing a file beside its target and renaming it into place, so that a failure leaves nothing.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use rustix::io::Errno;
use tempfile::{NamedTempFile, TempPath};

use super::Access;
use crate::base::error::{Error, Result};
use crate::base::scratch::{self, Scratch};

/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

/// A complete file that is not yet in place. Dropping it removes it.
pub(crate) struct Staged {
    /// Closed, since a job may stage more files than a process can hold open.
    file: Scratch<TempPath>,
    target: PathBuf,
}

/// A file that is being written. Dropping it removes it.
pub(crate) struct Staging {
    file: Scratch<NamedTempFile>,
    target: PathBuf,
    access: Access,
}

impl Staging {
    /// If the target's folder is missing, it is made only when the file is put in place.
    pub(crate) fn begin(target: &Path, access: &Access) -> Result<Self> {
        let target = destination(target)?;
        Self::begin_in(nearest_folder(&target), &target, access)
    }

    /// The file stays in `folder` until it is put in place.
    pub(crate) fn begin_in(folder: &Path, target: &Path, access: &Access) -> Result<Self> {
        let mut options = File::options();
        (options.write(true).create_new(true)).mode(access.first_mode(target));
        let file = Scratch::new(|| make_in(folder, |path| options.open(path)));
        Ok(Self {
            file: file.map_err(Error::io("write", target))?,
            target: target.to_owned(),
            access: access.clone(),
        })
    }

    /// Goes on where the last call ended.
    pub(crate) fn write(
        &self,
        contents: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> Result<()> {
        let mut writer = BufWriter::new(self.file.as_file());
        let written = contents(&mut writer).and_then(|()| writer.flush());
        written.map_err(Error::io("write", &self.target))
    }

    pub(crate) fn finish(self) -> Result<Staged> {
        let granted = self.access.grant(self.file.as_file(), &self.target);
        granted.map_err(Error::io("write", &self.target))?;
        Ok(Staged {
            file: self.file.map(NamedTempFile::into_temp_path),
            target: self.target,
        })
    }
}

impl Staged {
    /// The target's folder must exist.
    pub(crate) fn write(
        target: &Path,
        access: &Access,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        require_folder(target)?;
        Self::write_with_folder(target, access, contents)
    }

    /// For a target whose folder may be missing.
    pub(crate) fn write_with_folder(
        target: &Path,
        access: &Access,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        let staging = Staging::begin(target, access)?;
        staging.write(|out| contents(out))?;
        staging.finish()
    }

    pub(crate) fn symbolic_link(text: &Path, target: &Path) -> Result<Self> {
        Self::link(target, |path| symlink(text, path))
    }

    /// Another name for this file.
    pub(crate) fn hard_link(&self, target: &Path) -> Result<Self> {
        Self::link(target, |path| fs::hard_link(self.path(), path))
    }

    /// Unlike a file, a link replaces a link.
    fn link(target: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<Self> {
        let stage = || {
            let folder = real_place(folder_of(&std::path::absolute(target)?))?;
            let target = folder.join(target.file_name().unwrap_or_default());
            let file =
                Scratch::new(|| Ok(make_in(nearest_folder(&target), create)?.into_temp_path()))?;
            Ok(Self { file, target })
        };
        stage().map_err(Error::io("write", target))
    }

    /// Build tools go by this, but no result depends on it, so a failure is passed over.
    pub(crate) fn set_modified(&self, time: SystemTime) {
        let _ = File::open(self.path()).and_then(|file| file.set_modified(time));
    }

    /// Where the file is until it is put in place.
    pub(crate) fn path(&self) -> &Path {
        &self.file
    }

    pub(crate) fn commit(self) -> Result<()> {
        Self::commit_all(vec![self], || ())
    }

    /// Puts all the files in place or none, and if it is all, calls `then` before any interrupt.
    pub(crate) fn commit_all(mut files: Vec<Self>, then: impl FnOnce()) -> Result<()> {
        let mut targets = BTreeSet::new();
        if let Some(twice) = files.iter().find(|it| !targets.insert(&it.target)) {
            return Err(Error::Mismatch(format!(
                "two results would be written to {}; give one another name",
                twice.target.display()
            )));
        }
        for Self { file, target } in &files {
            // Otherwise a power cut could leave an empty file where the old one was.
            if target.exists() && !file.is_symlink() {
                sync(file).map_err(Error::io("write", target))?;
            }
        }
        scratch::uninterrupted(|| {
            let mut undo = Undo::default();
            let last = files.len().saturating_sub(1);
            for (index, Self { file, target }) in files.iter_mut().enumerate() {
                if let Err(cause) = undo.rename(file, target, index < last) {
                    undo.run();
                    return Err(Error::io("write", target)(cause));
                }
                file.inner.disable_cleanup(true);
            }
            then();
            Ok(())
        })
    }
}

/// What a commit has done so far.
#[derive(Default)]
struct Undo {
    folders: Vec<PathBuf>,
    /// Each target, with the file that was there.
    files: Vec<(PathBuf, Option<TempPath>)>,
}

impl Undo {
    fn rename(&mut self, file: &Path, target: &Path, may_be_undone: bool) -> io::Result<()> {
        let missing = folder_of(target).ancestors().take_while(|it| !it.exists());
        for folder in Vec::from_iter(missing).into_iter().rev() {
            fs::create_dir(folder)?;
            self.folders.push(folder.to_owned());
        }
        // Not every file system has hard links.
        let keep =
            |path: &Path| fs::hard_link(target, path).or_else(|_| fs::copy(target, path).map(drop));
        let is_needed = may_be_undone && target.symlink_metadata().is_ok();
        let old = is_needed.then(|| make_in(folder_of(target), keep));
        let old = old.transpose()?.map(NamedTempFile::into_temp_path);
        fs::rename(file, target)?;
        self.files.push((target.to_owned(), old));
        Ok(())
    }

    fn run(self) {
        for (target, old) in self.files {
            match old.map(|old| old.persist(&target)) {
                Some(Ok(())) => {}
                // It is the only copy, so it stays under its temporary name.
                Some(Err(failure)) => drop(failure.path.keep()),
                None => drop(fs::remove_file(target)),
            }
        }
        for folder in self.folders.iter().rev() {
            let _ = fs::remove_dir(folder);
        }
    }
}

/// `create` opens the file itself, as `tempfile`'s errors name a file that the user never asked for.
fn make_in<T>(
    folder: &Path,
    create: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    (tempfile::Builder::new().prefix(".restitch-")).make_in(folder, create)
}

/// Waits until a file, or a folder's list of names, is on the disk.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Fails unless the folder that would hold `target` exists.
pub(crate) fn require_folder(target: &Path) -> Result<()> {
    let target = destination(target)?;
    let folder = folder_of(&target).metadata();
    folder.map(drop).map_err(Error::io("write", &target))
}

/// The regular file that writing to `target` replaces or makes. A link is written through: renaming
/// over it would leave the file that it names as it was.
pub(crate) fn destination(target: &Path) -> Result<PathBuf> {
    let place = real_place(target).map_err(Error::io("write", target))?;
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let fault = if target.exists() && !target.is_file() {
        "it is not a regular file"
    } else if target.exists() && identity(target) != identity(&place) {
        "it leads to a file that has been deleted"
    } else {
        return Ok(place);
    };
    let message = format!("cannot write {}: {fault}", target.display());
    Err(Error::Unsupported(message))
}

/// The absolute path with no link in it, of something that need not exist yet.
pub(crate) fn real_place(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    'again: for _ in 0..MAX_LINKS {
        let (mut place, mut parts) = (PathBuf::new(), path.components());
        while let Some(part) = parts.next() {
            match part {
                Component::ParentDir => drop(place.pop()),
                _ => place.push(part),
            }
            if let Ok(text) = place.read_link() {
                path = folder_of(&place).join(text).join(parts.as_path());
                continue 'again;
            }
        }
        return Ok(place);
    }
    Err(Errno::LOOP.into())
}

fn nearest_folder(target: &Path) -> &Path {
    let nearest = target.ancestors().skip(1).find(|it| it.exists());
    nearest.unwrap_or(target)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
