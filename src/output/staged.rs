//! Writing a file beside its target and renaming it into place, so that a failure leaves nothing.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::error::{Error, Result};
use crate::scratch::{self, Scratch};

/// A complete file that is not yet in place. Dropping it removes it.
pub(crate) struct Staged {
    /// Closed, since a job may stage more files than a process can hold open.
    file: Scratch<TempPath>,
    target: PathBuf,
}

impl Staged {
    /// Without `permissions`, the file gets those of any new text file.
    pub(crate) fn write(
        target: &Path,
        permissions: Option<Permissions>,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        let target = resolve(target)?;
        Self::write_in(folder_of(&target), &target, permissions, contents)
    }

    /// For a target whose folder may be missing. That is made only when the file is put in place.
    pub(crate) fn write_with_folder(
        target: &Path,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        let target = resolve(target)?;
        let nearest = target.ancestors().map(folder_of).find(|it| it.exists());
        Self::write_in(nearest.unwrap_or(&target), &target, None, contents)
    }

    fn write_in(
        folder: &Path,
        target: &Path,
        permissions: Option<Permissions>,
        contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<Self> {
        let stage = || {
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
            let mut writer = BufWriter::new(file.as_file());
            contents(&mut writer)?;
            writer.flush()?;
            drop(writer);
            if let Some(permissions) = permissions {
                file.as_file().set_permissions(permissions)?;
            }
            Ok(file.map(tempfile::NamedTempFile::into_temp_path))
        };
        Ok(Self {
            file: stage().map_err(Error::io("write", target))?,
            target: target.to_owned(),
        })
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
