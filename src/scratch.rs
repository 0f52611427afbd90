//! The temporary files and folders that exist right now, so that an interrupt can remove them.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn paths() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A `tempfile` file or folder, which is listed for as long as it lives.
pub(crate) struct Scratch<T> {
    pub(crate) inner: T,
    _listed: Listed,
}

struct Listed(PathBuf);

impl<T: AsRef<Path>> Scratch<T> {
    pub(crate) fn new(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        // Locked first, so that nothing exists unlisted.
        let mut paths = paths();
        let inner = create()?;
        paths.insert(inner.as_ref().to_owned());
        let _listed = Listed(inner.as_ref().to_owned());
        Ok(Self { inner, _listed })
    }

    /// Another handle to the same path.
    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Scratch<U> {
        Scratch {
            inner: convert(self.inner),
            _listed: self._listed,
        }
    }
}

impl<T> Deref for Scratch<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        paths().remove(&self.0);
    }
}

/// An interrupt waits for `work`, which must neither make nor drop a `Scratch`.
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    let _held = paths();
    work()
}

/// Removes them all, and then calls `exit` while no new one can be made.
pub(crate) fn remove_all_and(exit: impl FnOnce()) {
    let paths = paths();
    for path in paths.iter() {
        // Nothing more can be done about one that will not go.
        let _ = if path.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        };
    }
    exit();
}
