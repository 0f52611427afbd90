//! The temporary files and folders that exist right now, so that an interrupt can remove them.

use std::fs;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn paths() -> MutexGuard<'static, Vec<PathBuf>> {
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
        paths.push(inner.as_ref().to_owned());
        let _listed = Listed(inner.as_ref().to_owned());
        Ok(Self { inner, _listed })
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
        paths().retain(|path| *path != self.0);
    }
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
