//! Writing a file beside its target and renaming it into place, so that a failure leaves nothing.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use crate::error::{Error, Result};
use crate::scratch::{self, Scratch};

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
    permissions: Option<Permissions>,
}

impl Staging {
    /// Without `permissions`, the file gets those of any new text file.
    pub(crate) fn begin(target: &Path, permissions: Option<Permissions>) -> Result<Self> {
        let target = resolve(target)?;
        Self::begin_in(folder_of(&target), &target, permissions)
    }

    fn begin_in(folder: &Path, target: &Path, permissions: Option<Permissions>) -> Result<Self> {
        let open = || {
            // Opened here because `tempfile`'s own errors name a file that the user never asked for.
            let create = |path: &Path| fs::File::create_new(path);
            let file = Scratch::new(|| {
                let mut builder = tempfile::Builder::new();
                builder.prefix(".restitch-").make_in(folder, create)
            })?;
            if let Some(permissions) = &permissions {
                // A private program stays private while it is written.
                let access = Permissions::from_mode(permissions.mode() & 0o777);
                file.as_file().set_permissions(access)?;
            }
            Ok(file)
        };
        Ok(Self {
            file: open().map_err(Error::io("write", target))?,
            target: target.to_owned(),
            permissions,
        })
    }

    /// Goes on where the last call ended.
    pub(crate) fn write(
        &self,
        contents: impl FnOnce(&mut BufWriter<&fs::File>) -> io::Result<()>,
    ) -> Result<()> {
        let mut writer = BufWriter::new(self.file.as_file());
        let written = contents(&mut writer).and_then(|()| writer.flush());
        written.map_err(Error::io("write", &self.target))
    }

    pub(crate) fn finish(self) -> Result<Staged> {
        if let Some(permissions) = self.permissions {
            let set = self.file.as_file().set_permissions(permissions);
            set.map_err(Error::io("write", &self.target))?;
        }
        Ok(Staged {
            file: self.file.map(NamedTempFile::into_temp_path),
            target: self.target,
        })
    }
}

impl Staged {
    /// Without `permissions`, the file gets those of any new text file.
    pub(crate) fn write(
        target: &Path,
        permissions: Option<Permissions>,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        let staging = Staging::begin(target, permissions)?;
        staging.write(|out| contents(out))?;
        staging.finish()
    }

    /// For a target whose folder may be missing. That is made only when the file is put in place.
    pub(crate) fn write_with_folder(
        target: &Path,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        let target = resolve(target)?;
        let nearest = target.ancestors().map(folder_of).find(|it| it.exists());
        let staging = Staging::begin_in(nearest.unwrap_or(&target), &target, None)?;
        staging.write(|out| contents(out))?;
        staging.finish()
    }

    /// Where the file is until it is put in place.
    pub(crate) fn path(&self) -> &Path {
        &self.file
    }

    pub(crate) fn commit(self) -> Result<()> {
        Self::commit_all(vec![self])
    }

    /// Puts in place files that belong together. An interrupt does not come between them.
    pub(crate) fn commit_all(mut files: Vec<Self>) -> Result<()> {
        scratch::uninterrupted(|| {
            for Self { target, .. } in &files {
                let folder = folder_of(target);
                fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
            }
            for Self { file, target } in &mut files {
                fs::rename(&file.inner, &target).map_err(Error::io("write", target))?;
                file.inner.disable_cleanup(true);
            }
            Ok(())
        })
    }
}

/// A link is written through: renaming over it would leave the file that it names as it was.
fn resolve(target: &Path) -> Result<PathBuf> {
    let target = target.canonicalize().unwrap_or_else(|_| target.to_owned());
    if target.exists() && !target.is_file() {
        return Err(Error::Unsupported(format!(
            "cannot write {}: it is not a regular file",
            target.display()
        )));
    }
    Ok(target)
}

fn folder_of(path: &Path) -> &Path {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    folder.unwrap_or(Path::new("."))
}
