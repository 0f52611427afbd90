//! Writing a file beside its target and renaming it into place, so that a failure leaves nothing.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::scratch::Scratch;

/// A complete file that is not yet in place. Dropping it removes it.
pub(crate) struct Staged {
    file: Scratch<NamedTempFile>,
    target: PathBuf,
}

impl Staged {
    /// Without `permissions`, the file gets those of any new text file.
    pub(crate) fn write(
        target: &Path,
        permissions: Option<Permissions>,
        contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self> {
        use std::os::unix::fs::PermissionsExt;
        // A link is written through: renaming over it would leave the file that it names as it was.
        let target = target.canonicalize().unwrap_or_else(|_| target.to_owned());
        if target.exists() && !target.is_file() {
            return Err(Error::Unsupported(format!(
                "cannot write {}: it is not a regular file",
                target.display()
            )));
        }
        let stage = || {
            let folder = target
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty());
            let file = Scratch::new(|| {
                tempfile::Builder::new()
                    .prefix(".restitch-")
                    .permissions(Permissions::from_mode(0o666))
                    .tempfile_in(folder.unwrap_or(Path::new(".")))
            })?;
            let mut writer = BufWriter::new(file.as_file());
            contents(&mut writer)?;
            writer.flush()?;
            drop(writer);
            permissions
                .map(|permissions| file.as_file().set_permissions(permissions))
                .transpose()?;
            Ok(file)
        };
        let file = stage().map_err(Error::io("write", &target))?;
        Ok(Self { file, target })
    }

    /// Where the file is until it is put in place.
    pub(crate) fn path(&self) -> &Path {
        self.file.path()
    }

    pub(crate) fn commit(self) -> Result<()> {
        let persisted = self
            .file
            .inner
            .persist(&self.target)
            .map_err(|failure| failure.error);
        persisted
            .map(drop)
            .map_err(Error::io("write", &self.target))
    }
}
