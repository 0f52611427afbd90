//! The temporary files and other changes that exist right now, so that an interrupt can undo them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

struct Pending {
    paths: BTreeSet<PathBuf>,
    cleanups: BTreeMap<usize, Box<dyn FnOnce() + Send>>,
}

static PENDING: Mutex<Pending> = Mutex::new(Pending {
    paths: BTreeSet::new(),
    cleanups: BTreeMap::new(),
});

fn pending() -> MutexGuard<'static, Pending> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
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
        let mut pending = pending();
        let inner = create()?;
        pending.paths.insert(inner.as_ref().to_owned());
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
        pending().paths.remove(&self.0);
    }
}

/// Something to do when this is dropped, or at an interrupt.
pub(crate) struct Cleanup(usize);

impl Cleanup {
    /// `change` returns what undoes it. Both are [`uninterrupted`].
    pub(crate) fn after<F: FnOnce() + Send + 'static, E>(
        change: impl FnOnce() -> Result<F, E>,
    ) -> Result<Self, E> {
        let cleanups = &mut pending().cleanups;
        let number = cleanups.last_key_value().map_or(0, |(last, _)| last + 1);
        cleanups.insert(number, Box::new(change()?));
        Ok(Self(number))
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        let mut pending = pending();
        if let Some(cleanup) = pending.cleanups.remove(&self.0) {
            cleanup();
        }
    }
}

/// An interrupt waits for `work`, which must neither make nor drop a `Scratch` or a `Cleanup`.
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    let _held = pending();
    work()
}

/// Calls `stop`, undoes them all, and then calls `exit`. No new one can be made meanwhile.
pub(crate) fn undo_all_between(stop: impl FnOnce(), exit: impl FnOnce()) {
    let mut pending = pending();
    stop();
    (std::mem::take(&mut pending.cleanups).into_values()).for_each(|cleanup| cleanup());
    for path in &pending.paths {
        // Nothing more can be done about one that will not go.
        let _ = if path.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        };
    }
    exit();
}
