//! Where the user's command finds the files that stand in for the inputs: in a mirror or, with
//! `--in-place`, at the inputs' own paths.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use tempfile::TempDir;

use super::command::Marks;
use super::mirror::Mirror;
use crate::backend::output::{self, Access, Staged, Staging};
use crate::base::error::{Error, Result};
use crate::base::scratch::{self, Scratch};
use crate::job::rewrite::{Destination, Set, folder_of, link_over};

/// Dropping it removes its temporary files. Members go by their place in the set.
pub(super) struct Stage<'a> {
    pub(super) set: &'a Set,
    pub(super) marks: Marks,
    root: Scratch<TempDir>,
    mirror: Option<Mirror>,
    access: Vec<Access>,
}

/// A file that is ready to take a member's place.
pub(super) struct StandIn {
    member: usize,
    pub(super) file: Staged,
}

impl<'a> Stage<'a> {
    pub(super) fn new(set: &'a Set) -> Result<Self> {
        let is_in_place = matches!(set.destination, Destination::InPlace);
        let parent = match is_in_place {
            true => std::env::temp_dir(),
            false => folder_for_programs(set)?,
        };
        let prepare = || {
            let parent = parent.canonicalize()?;
            let root =
                Scratch::new(|| (tempfile::Builder::new().prefix("restitch-")).tempdir_in(parent))?;
            // A server may become another user before it starts its program again.
            fs::set_permissions(root.path(), Permissions::from_mode(0o711))?;
            let mirror = (!is_in_place)
                .then(|| Mirror::new(set, root.path()))
                .transpose()?;
            Ok((root, mirror.unzip()))
        };
        let (root, (mirror, marks)) = prepare().map_err(Error::io("make a folder in", &parent))?;
        let first = &set.named[0];
        let access = set.members.iter().map(|it| Access::for_stand_in(&it.path));
        Ok(Self {
            marks: marks.unwrap_or_else(|| Marks {
                file: first.clone(),
                folder: if first.is_dir() {
                    first
                } else {
                    folder_of(first)
                }
                .to_owned(),
            }),
            access: access.collect::<Result<_>>()?,
            set,
            root,
            mirror,
        })
    }

    pub(super) fn is_in_place(&self) -> bool {
        self.mirror.is_none()
    }

    /// A path for a temporary file, which is on no search path of the command's.
    pub(super) fn private(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// The paths at which the command finds a member.
    pub(super) fn places(&self, member: usize) -> impl Iterator<Item = PathBuf> {
        let real = self.set.members[member].places.iter();
        real.map(|it| {
            self.mirror
                .as_ref()
                .map_or(it.clone(), |mirror| mirror.of(it))
        })
    }

    pub(super) fn add_soname(&self, member: usize, soname: &[u8]) -> Result<()> {
        let real = &self.set.members[member].places[0];
        match (
            &self.mirror,
            Path::new(OsStr::from_bytes(soname)).file_name(),
        ) {
            (Some(mirror), Some(name)) => {
                (mirror.add_name(real, name)).map_err(Error::io("write in", self.root.path()))
            }
            _ => Ok(()),
        }
    }

    /// Copies a file to where one rename can put it in the member's place.
    pub(super) fn admit(&self, member: usize, source: &Path) -> Result<StandIn> {
        let (held, access) = (&self.set.members[member].held, &self.access[member]);
        let staging = match held.first() {
            Some(held) => {
                Staging::begin_in(held.folder(), &self.set.members[member].places[0], access)
            }
            None => Staging::begin_in(self.root.path(), &self.private("stand-in"), access),
        }?;
        staging.write(|out| io::copy(&mut File::open(source)?, out).map(drop))?;
        let file = staging.finish()?;
        // Otherwise `make check` would link again whatever depends on it.
        file.set_modified(self.set.members[member].modified);
        held.iter().try_for_each(|held| held.expect(file.path()))?;
        Ok(StandIn { member, file })
    }

    pub(super) fn show(&self, StandIn { member, file }: &StandIn) -> Result<()> {
        match self.is_in_place() {
            true => (self.set.members[*member].held.iter()).try_for_each(|it| it.show(file.path())),
            false => self.places(*member).try_for_each(|place| {
                scratch::uninterrupted(|| link_over(file.path(), &place, self.root.path()))
                    .map_err(Error::io("write", &place))
            }),
        }
    }

    /// Lets the command find the inputs themselves again.
    pub(super) fn clear(&self) -> Result<()> {
        for member in &self.set.members {
            member.held.iter().try_for_each(|it| it.show_original())?;
            for (real, mirror) in member
                .places
                .iter()
                .flat_map(|it| Some(it).zip(self.mirror.as_ref()))
            {
                let place = mirror.of(real);
                // The command may have removed it, or its folder.
                let _ = fs::remove_file(&place).and_then(|()| symlink(real, &place));
            }
        }
        Ok(())
    }
}

/// The temporary folder or, if no program may run from that, the one that the results go to.
fn folder_for_programs(set: &Set) -> Result<PathBuf> {
    let is_noexec =
        |it: &Path| statvfs(it).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOEXEC));
    let (usual, output) = (
        std::env::temp_dir(),
        output::destination(&set.members[0].output)?,
    );
    let beside_output = output.ancestors().find(|it| it.is_dir());
    match [Some(usual.as_path()), beside_output]
        .into_iter()
        .flatten()
        .find(|it| !is_noexec(it))
    {
        Some(folder) => Ok(folder.to_owned()),
        None => Err(Error::Unsupported(format!(
            "{} is mounted noexec, as is the output's folder; set TMPDIR to one where programs may run",
            usual.display()
        ))),
    }
}
