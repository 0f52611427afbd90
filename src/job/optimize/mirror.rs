//! A temporary place from which other files behave as the inputs do from their own.
//!
//! Programs find libraries (`$ORIGIN`) and resources by paths from their own file. So the folders
//! around the inputs are mirrored by symbolic links, and nothing is written beside an input.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use super::command::Marks;
use crate::job::rewrite::{Set, common_folder, folder_of};

/// How many `..` a path from an input's folder may have.
const LEVELS_ABOVE: usize = 3;

pub(super) struct Mirror {
    /// The real folder that holds all that is mirrored, and its mirror.
    top: PathBuf,
    base: PathBuf,
}

impl Mirror {
    /// Makes it inside `root`, with a link to each input in that input's place.
    pub(super) fn new(set: &Set, root: &Path) -> io::Result<(Self, Marks)> {
        let files =
            BTreeSet::from_iter(set.members.iter().flat_map(|it| &it.places).map(|it| &**it));
        let named_folders = Vec::from_iter(set.named.iter().filter(|it| it.is_dir()));
        let is_inside = |path: &&Path| named_folders.iter().any(|it| path.starts_with(it));
        let mut listed = BTreeSet::new();
        let links = set.links.keys().map(PathBuf::as_path).filter(is_inside);
        let links = links.chain(
            set.named
                .iter()
                .map(PathBuf::as_path)
                .filter(|it| it.is_symlink()),
        );
        for file in files.iter().copied().chain(links) {
            let inside = file.ancestors().skip(1).take_while(is_inside).count();
            listed.extend(file.ancestors().skip(1).take(inside.max(1) + LEVELS_ABOVE));
        }
        let mirror = Self {
            top: common_folder(listed.iter().copied()),
            base: root.join("files"),
        };
        let folders = BTreeSet::from_iter(listed.iter().flat_map(|it| it.ancestors()));
        for folder in folders.iter().filter(|it| it.starts_with(&mirror.top)) {
            fs::create_dir(mirror.of(folder))?;
            fs::set_permissions(mirror.of(folder), Permissions::from_mode(0o755))?;
        }
        mirror.keep_out_strangers(&folders)?;
        (files.iter()).try_for_each(|file| link(file, &mirror.of(file)))?;

        let first = &set.named[0];
        let real = first.canonicalize()?;
        let name = first.file_name().filter(|_| !real.is_dir());
        if let Some(name) = name {
            mirror.add_name(&real, name)?;
        }
        // A folder that cannot be listed has nothing to mirror.
        let listings = listed.iter().filter_map(|folder| fs::read_dir(folder).ok());
        for entry in listings.flatten().flatten() {
            let path = entry.path();
            let is_link = entry.file_type().is_ok_and(|it| it.is_symlink());
            let target = is_link.then(|| path.canonicalize().ok()).flatten();
            let target = target.filter(|it| files.contains(&**it) || listed.contains(&**it));
            link(
                &target.map_or(path.clone(), |it| mirror.of(&it)),
                &mirror.of(&path),
            )?;
        }

        let mut folder = mirror.of(name.map_or(&real, |_| folder_of(&real)));
        // The folder's path may end up in a shell script, where the user's names must not be syntax.
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-+".contains(byte);
        let own_part = folder.iter().skip(root.iter().count());
        if !own_part.flat_map(OsStr::as_bytes).all(is_plain) {
            link(&folder, &root.join("folder"))?;
            folder = root.join("folder");
        }
        let file = name.map_or(folder.clone(), |name| folder.join(name));
        Ok((mirror, Marks { file, folder }))
    }

    /// Where the mirror has a real path.
    pub(super) fn of(&self, real: &Path) -> PathBuf {
        let below = real.iter().skip(self.top.iter().count());
        self.base.iter().chain(below).collect()
    }

    /// Lets an input answer to another name in its folder, unless that is taken.
    pub(super) fn add_name(&self, real: &Path, name: &OsStr) -> io::Result<()> {
        let file = self.of(real);
        link(&file, &file.with_file_name(name))
    }

    /// A private folder protects the files in it, whatever their own modes.
    fn keep_out_strangers(&self, folders: &BTreeSet<&Path>) -> io::Result<()> {
        let all = folders.iter().filter_map(|it| it.metadata().ok());
        let private = all.filter(|it| it.mode() & 0o001 == 0);
        let rights = BTreeSet::from_iter(private.map(|it| (it.uid(), it.gid(), it.mode() & 0o050)));
        let mode = match Vec::from_iter(rights)[..] {
            [] => return Ok(()),
            [(owner, group, mode)] if chown(&self.base, Some(owner), Some(group)).is_ok() => mode,
            _ => 0,
        };
        fs::set_permissions(&self.base, Permissions::from_mode(0o700 | mode))
    }
}

fn link(target: &Path, link: &Path) -> io::Result<()> {
    match symlink(target, link) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}
