//! A file whose place other files take for a while, and that cannot be lost meanwhile.
//!
//! Beside `NAME` is a private folder, `.NAME.restitch`:
//!
//! ```text
//! original    a hard link, made before anything takes its place
//! record      the stamp of each file of ours, written before it goes there; also the lock
//! ```
//!
//! Every step is one rename, and all state is on the disk. So the same few lines put the original
//! back after a failure, after a signal, and in the run that follows a power cut.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::changed_input;
use crate::backend::output::sync;
use crate::base::error::{Error, Result};
use crate::base::scratch::{self, Cleanup};
use crate::format::elf::{COUNTERS_SECTION, Elf, MappedFile, Stamp};

const SUFFIX: &str = ".restitch";

/// Dropping it puts the original back, unless it was told to [`let_go`](Self::let_go).
pub(crate) struct Held {
    place: Place,
    _put_back: Cleanup,
    /// Last, so that the lock outlasts the cleanup.
    record: File,
}

#[derive(Clone)]
struct Place {
    file: PathBuf,
    folder: PathBuf,
}

impl Held {
    /// `file` has no link in its path.
    pub(super) fn take(file: &Path) -> Result<Self> {
        let place = Place::of(file);
        let mut record = None;
        let put_back = Cleanup::after(|| {
            match DirBuilder::new().mode(0o700).create(&place.folder) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                    return Err(place.busy());
                }
                made => made.map_err(Error::io("write beside", file))?,
            }
            record = Some(place.lock()?);
            let place = place.clone();
            // If this fails, the folder stays for the next run.
            Ok(move || drop(place.end()))
        })?;
        let held = Self {
            record: record.ok_or_else(|| place.busy())?,
            _put_back: put_back,
            place,
        };
        let Place { folder, .. } = &held.place;
        let keep = || {
            fs::hard_link(file, held.place.original())?;
            folder.ancestors().take(2).try_for_each(sync)
        };
        scratch::uninterrupted(keep).map_err(Error::io("keep a hard link to", file))?;
        Ok(held)
    }

    /// For files that are to take the original's place.
    pub(crate) fn folder(&self) -> &Path {
        &self.place.folder
    }

    /// Notes that this complete file may be overwritten, should it be found in the original's place.
    pub(crate) fn expect(&self, ours: &Path) -> Result<()> {
        let note = || {
            sync(ours)?;
            let stamp = Stamp::of(ours).ok_or(io::ErrorKind::NotFound)?;
            (&self.record).write_all(format!("{stamp}\n").as_bytes())?;
            self.record.sync_data()
        };
        note().map_err(Error::io("write beside", &self.place.file))
    }

    /// Puts there a file that is [expected](Self::expect).
    pub(crate) fn show(&self, ours: &Path) -> Result<()> {
        let Place { file, folder } = &self.place;
        scratch::uninterrupted(|| match self.place.may_be_overwritten() {
            true => link_over(ours, file, folder).map_err(Error::io("write", file)),
            false => {
                let kept = self.place.end().map_err(Error::io("write", file))?;
                Err(changed_input(file, kept.as_deref()))
            }
        })
    }

    pub(crate) fn show_original(&self) -> Result<()> {
        self.show(&self.place.original())
    }

    /// What is in the original's place now is to stay.
    pub(super) fn let_go(&self) {
        let _ = sync(self.place.file.parent().unwrap_or(&self.place.file));
        let _ = fs::remove_file(self.place.original());
    }
}

/// Undoes what a run that was killed has done to `file`, and says so.
pub(super) fn recover(file: &Path) -> Result<Option<String>> {
    let place = Place::of(file);
    let Ok(folder) = place.folder.symlink_metadata() else {
        return Ok(None);
    };
    // In a folder that all can write to, anyone could offer an "original".
    if !folder.is_dir() || folder.uid() != rustix::process::geteuid().as_raw() {
        return Err(Error::Mismatch(format!(
            "another user's restitch is working on {}, or was killed; run it again as the owner of {}",
            file.display(),
            place.folder.display()
        )));
    }
    let is_ours = |name: OsString| {
        ["original", "record", "next"].iter().any(|it| name == *it)
            || name.as_bytes().starts_with(b".restitch-")
    };
    let mut entries = fs::read_dir(&place.folder).map_err(Error::io("read", &place.folder))?;
    if !entries.all(|it| it.is_ok_and(|it| is_ours(it.file_name()))) {
        return Err(Error::Mismatch(format!(
            "{} holds files that restitch did not put there; move it away",
            place.folder.display()
        )));
    }
    let _lock = place.lock()?;
    let had_original = place.original().exists();
    let kept = scratch::uninterrupted(|| place.end()).map_err(Error::io("restore", file))?;
    Ok(had_original.then(|| match kept {
        None => format!(
            "restored {}, as an earlier run was cut short",
            file.display()
        ),
        Some(kept) => format!(
            "{} was replaced after an earlier run was cut short; what it was before is now {}",
            file.display(),
            kept.display()
        ),
    }))
}

/// The file that `path` holds the original of, if it is such a folder.
pub(super) fn file_held_by(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.as_bytes();
    let name = name.strip_prefix(b".")?.strip_suffix(SUFFIX.as_bytes())?;
    (!name.is_empty()).then(|| path.with_file_name(OsStr::from_bytes(name)))
}

/// Makes `target` another name of `file`, at one stroke. All three are on one file system.
pub(crate) fn link_over(file: &Path, target: &Path, own_folder: &Path) -> io::Result<()> {
    // Renaming a file over itself would leave both names.
    if Stamp::of(file) == Stamp::of(target) {
        return Ok(());
    }
    let next = own_folder.join("next");
    fs::hard_link(file, &next)?;
    fs::rename(next, target)
}

impl Place {
    fn of(file: &Path) -> Self {
        let mut name = OsString::from(".");
        name.extend([file.file_name().unwrap_or_default(), SUFFIX.as_ref()]);
        Self {
            file: file.to_owned(),
            folder: file.with_file_name(name),
        }
    }

    fn original(&self) -> PathBuf {
        self.folder.join("original")
    }

    fn record(&self) -> PathBuf {
        self.folder.join("record")
    }

    fn lock(&self) -> Result<File> {
        let record = File::options()
            .append(true)
            .create(true)
            .open(self.record());
        let record = record.map_err(|cause| {
            // Only an empty one goes.
            let _ = fs::remove_dir(&self.folder);
            Error::io("write beside", &self.file)(cause)
        })?;
        match record.try_lock() {
            // Its holder may have just removed it.
            Ok(()) if record.metadata().is_ok_and(|it| it.nlink() > 0) => Ok(record),
            Ok(()) | Err(TryLockError::WouldBlock) => Err(self.busy()),
            Err(TryLockError::Error(cause)) => Err(Error::io("lock", &self.record())(cause)),
        }
    }

    fn busy(&self) -> Error {
        Error::Mismatch(format!(
            "another restitch is working on {} in place; wait until it ends",
            self.file.display()
        ))
    }

    /// Not if somebody else has put a file there, such as a newer build.
    fn may_be_overwritten(&self) -> bool {
        let Some(stamp) = Stamp::of(&self.file) else {
            return true;
        };
        let record = fs::read_to_string(self.record()).unwrap_or_default();
        // An instrumented file is of no use to anyone, even if a command has changed it.
        let is_instrumented = |file: MappedFile| {
            Elf::parse(file.bytes()).is_ok_and(|it| it.section(COUNTERS_SECTION).is_some())
        };
        Some(stamp) == Stamp::of(&self.original())
            || record.lines().any(|line| line == stamp.to_string())
            || MappedFile::open(&self.file).is_ok_and(is_instrumented)
    }

    /// Puts the original back or, if its place is taken, under the name that is returned.
    fn end(&self) -> io::Result<Option<PathBuf>> {
        let mut kept = None;
        if self.original().exists() {
            if !self.may_be_overwritten() {
                let name = |number| self.file.with_added_extension(format!("original-{number}"));
                kept = (1..u32::MAX)
                    .map(name)
                    .find(|it| it.symlink_metadata().is_err());
            }
            fs::rename(self.original(), kept.as_ref().unwrap_or(&self.file))?;
            sync(self.file.parent().unwrap_or(&self.file))?;
        }
        match self.folder.exists() {
            true => fs::remove_dir_all(&self.folder).map(|()| kept),
            false => Ok(kept),
        }
    }
}
