//! The files that one command works on, and where their results go.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::held::{self, Held};
use super::search::Found;
use crate::backend::output::{self, Access};
use crate::base::error::{Error, Result};

pub(crate) enum Destination {
    File(PathBuf),
    Folder(PathBuf),
    InPlace,
}

pub(crate) struct Set {
    pub(crate) members: Vec<Member>,
    /// The symbolic links that lead to members or to their folders, each with where it leads.
    pub(crate) links: BTreeMap<PathBuf, PathBuf>,
    /// The arguments, with no link in their folders' paths.
    pub(crate) named: Vec<PathBuf>,
    pub(crate) destination: Destination,
    /// The deepest folder that holds all arguments.
    pub(super) root: PathBuf,
    is_single: bool,
}

pub(crate) struct Member {
    /// As the user would write it.
    pub(crate) path: PathBuf,
    pub(crate) output: PathBuf,
    /// Of the output. It is read before any other file takes this one's place.
    pub(crate) access: Access,
    pub(crate) modified: SystemTime,
    /// Its path below `--out-dir`.
    pub(crate) relative: PathBuf,
    /// With no link in them. There are several if the set has hard links to it.
    pub(crate) places: Vec<PathBuf>,
    /// With `--in-place`, one for each of those.
    pub(crate) held: Vec<Held>,
    /// Whether an argument names it, and not just its folder.
    pub(crate) is_named: bool,
}

impl Set {
    /// Also restores files from a run that was killed and, for a run in place, holds them.
    pub(crate) fn gather(
        arguments: &[PathBuf],
        destination: Destination,
        warn: Warn<'_>,
    ) -> Result<Self> {
        let named: Vec<_> = arguments
            .iter()
            .map(|it| named_place(it))
            .collect::<Result<_>>()?;
        let folders = named
            .iter()
            .map(|it| if it.is_dir() { it } else { folder_of(it) });
        let mut set = Self {
            members: Vec::new(),
            links: BTreeMap::new(),
            root: common_folder(folders),
            is_single: matches!(&named[..], [only] if !only.is_dir()),
            named,
            destination,
        };
        if matches!(set.destination, Destination::File(_)) && !set.is_single {
            return Err(Error::Mismatch(
                "-o names one file; for several or a folder, use --out-dir or --in-place".into(),
            ));
        }
        let mut inodes = BTreeMap::new();
        for (argument, named) in arguments.iter().zip(set.named.clone()) {
            match named.is_dir() {
                true => set.add_folder(argument, &named, &mut inodes, warn)?,
                false => set.add_file(argument, &named, &mut inodes, warn)?,
            }
        }
        set.add_links_beside_named_files();
        set.keep_links_that_matter();
        match &set.destination {
            Destination::File(output) => output::require_folder(output)?,
            Destination::Folder(_) => set.refuse_to_overwrite_inputs()?,
            Destination::InPlace => set.hold(warn)?,
        }
        Ok(set)
    }

    /// Whether the user named just one file.
    pub(crate) fn is_single(&self) -> bool {
        self.is_single
    }

    /// Where a member's profile is, given the option that names a profile or a folder of them.
    pub(crate) fn profile_of(&self, member: &Member, option: &Path) -> PathBuf {
        match self.is_single && !option.is_dir() {
            true => option.to_owned(),
            false => option
                .join(&member.relative)
                .with_added_extension("profile"),
        }
    }

    /// Says which file an error is about, where there are several.
    pub(crate) fn blame(&self, member: &Member) -> impl Fn(Error) -> Error + use<> {
        let path = (!self.is_single).then(|| member.path.clone());
        move |error| match (error, &path) {
            (error, None) => error,
            (Error::CheckFailed(it), Some(path)) => {
                Error::CheckFailed(format!("{}: {it}", path.display()))
            }
            (Error::GateFailed(it, figures), Some(path)) => {
                Error::GateFailed(format!("{}: {it}", path.display()), figures)
            }
            (error, Some(path)) => error.in_file(path),
        }
    }

    fn add_folder(
        &mut self,
        argument: &Path,
        folder: &Path,
        inodes: &mut Inodes,
        warn: Warn<'_>,
    ) -> Result<()> {
        let results = match &self.destination {
            Destination::Folder(results) => results.canonicalize().ok(),
            _ => None,
        };
        let mut found = Found::below(folder, results.as_deref())?;
        if !found.held.is_empty() {
            for file in &found.held {
                held::recover(file)?.into_iter().for_each(warn);
            }
            found = Found::below(folder, results.as_deref())?;
        }
        if found.binaries.is_empty() {
            return Err(Error::Mismatch(format!(
                "{} holds no ELF program or shared library",
                argument.display()
            )));
        }
        found.links.into_iter().for_each(|link| self.add_link(link));
        for real in found.binaries {
            let path = argument.join(real.strip_prefix(folder).unwrap_or(&real));
            self.add(&path, &real, &real, inodes)?;
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        argument: &Path,
        named: &Path,
        inodes: &mut Inodes,
        warn: Warn<'_>,
    ) -> Result<()> {
        let real = output::real_place(named).map_err(Error::io("read", argument))?;
        held::recover(&real)?.into_iter().for_each(warn);
        let listed = if real.starts_with(&self.root) {
            &real
        } else {
            named
        };
        let index = self.add(argument, listed, &real, inodes)?;
        self.members[index].is_named = true;
        Ok(())
    }

    /// Such as the one that a library's soname leads to.
    fn add_links_beside_named_files(&mut self) {
        let files = self.named.iter().filter(|it| !it.is_dir());
        let folders = BTreeSet::from_iter(files.map(|it| folder_of(it).to_owned()));
        let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
        let links = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_symlink()));
        links.for_each(|link| self.add_link(link.path()));
    }

    fn add_link(&mut self, link: PathBuf) {
        if let Ok(target) = link.canonicalize() {
            self.links.insert(link, target);
        }
    }

    /// `listed` is its path below the root. Returns the member's index.
    fn add(
        &mut self,
        path: &Path,
        listed: &Path,
        real: &Path,
        inodes: &mut Inodes,
    ) -> Result<usize> {
        let metadata = real.metadata().map_err(Error::io("read", path))?;
        let index = match inodes.entry((metadata.dev(), metadata.ino())) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let relative = listed.strip_prefix(&self.root).unwrap_or(listed).to_owned();
                self.members.push(Member {
                    path: path.to_owned(),
                    output: match &self.destination {
                        Destination::File(output) => output.clone(),
                        Destination::Folder(folder) => folder.join(&relative),
                        Destination::InPlace => path.to_owned(),
                    },
                    access: Access::for_program(path)?,
                    modified: metadata.modified().map_err(Error::io("read", path))?,
                    relative,
                    places: Vec::new(),
                    held: Vec::new(),
                    is_named: false,
                });
                *new.insert(self.members.len() - 1)
            }
        };
        let places = &mut self.members[index].places;
        if !places.iter().any(|known| known == real) {
            places.push(real.to_owned());
        }
        Ok(index)
    }

    fn keep_links_that_matter(&mut self) {
        let places = self.members.iter().flat_map(|it| &it.places);
        let folders = places.clone().flat_map(|it| it.ancestors());
        let mut targets = BTreeSet::from_iter(places.map(PathBuf::as_path));
        targets.extend(folders.filter(|it| it.starts_with(&self.root)));
        (self.links).retain(|_, target| targets.contains(target.as_path()));
    }

    fn refuse_to_overwrite_inputs(&self) -> Result<()> {
        let inputs = BTreeSet::from_iter(self.members.iter().flat_map(|it| &it.places));
        for Member { output, .. } in &self.members {
            if inputs.contains(&output::destination(output)?) {
                return Err(Error::Mismatch(format!(
                    "{} is an input, or a link to one; name another --out-dir, or use --in-place",
                    output.display()
                )));
            }
        }
        Ok(())
    }

    fn hold(&mut self, warn: Warn<'_>) -> Result<()> {
        for member in &mut self.members {
            let metadata = member
                .path
                .metadata()
                .map_err(Error::io("read", &member.path))?;
            if metadata.nlink() > member.places.len() as u64 {
                warn(format!(
                    "{} has hard links that were not named; those keep the original",
                    member.path.display()
                ));
            }
            for place in &member.places {
                member.held.push(Held::take(place)?);
            }
        }
        Ok(())
    }
}

/// Is told at once, since the job may fail before it has a summary.
type Warn<'a> = &'a dyn Fn(String);

/// The member that each device and inode is.
type Inodes = BTreeMap<(u64, u64), usize>;

/// A link to a file stays a link, since programs go by the name that they are started with.
fn named_place(argument: &Path) -> Result<PathBuf> {
    let resolve = || match argument.file_name().filter(|_| !argument.is_dir()) {
        Some(name) => Ok(folder_of(&std::path::absolute(argument)?)
            .canonicalize()?
            .join(name)),
        None => argument.canonicalize(),
    };
    resolve().map_err(Error::io("read", argument))
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The deepest folder that is or holds each of these.
pub(crate) fn common_folder<'a>(folders: impl IntoIterator<Item = &'a Path>) -> PathBuf {
    let common = |one: &'a Path, other: &'a Path| {
        (one.ancestors().find(|it| other.starts_with(it))).unwrap_or(one)
    };
    folders
        .into_iter()
        .reduce(common)
        .map(Path::to_owned)
        .unwrap_or_default()
}
