//! Putting a set's results in place, with the links and the unchanged files that belong to them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::set::{Destination, Member, Set, common_folder, folder_of};
use super::{Checked, commit};
use crate::backend::output::{Staged, Staging};
use crate::base::error::Result;

impl Set {
    /// Finds out now whatever would keep the results from being written.
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.members.iter().try_for_each(|member| {
            Staged::write_with_folder(&member.output, &member.access, |_| Ok(())).map(drop)
        })
    }

    /// Writes all or nothing. There is a place in `builds` for each member; those without a build
    /// stay as they are.
    pub(crate) fn deliver(
        &self,
        builds: Vec<Option<Checked>>,
        mut others: Vec<Staged>,
    ) -> Result<()> {
        let (mut links, now) = (Vec::new(), SystemTime::now());
        for (member, build) in self.members.iter().zip(&builds) {
            let file = match (build, &self.destination) {
                (Some(build), _) => build.file(),
                (None, Destination::InPlace) => continue,
                (None, _) => {
                    others.push(copy(member)?);
                    &others[others.len() - 1]
                }
            };
            // A program that was older than its library would be linked again, and lose its layout.
            if self.members.len() > 1 {
                file.set_modified(now);
            }
            for twin in &member.places[1..] {
                links.push(file.hard_link(&self.result_at(twin))?);
            }
            (member.held.iter()).try_for_each(|held| held.expect(file.path()))?;
        }
        if let Destination::Folder(folder) = &self.destination {
            for (link, text) in self.relative_links() {
                links.push(Staged::symbolic_link(&text, &folder.join(link))?);
            }
        }
        others.append(&mut links);
        let held = self.members.iter().flat_map(|it| &it.held);
        commit(builds.into_iter().flatten().collect(), others, || {
            held.for_each(|it| it.let_go())
        })
    }

    fn result_at(&self, place: &Path) -> PathBuf {
        match (&self.destination, place.strip_prefix(&self.root)) {
            (Destination::Folder(folder), Ok(relative)) => folder.join(relative),
            (Destination::Folder(folder), Err(_)) => {
                folder.join(place.file_name().unwrap_or_default())
            }
            _ => place.to_owned(),
        }
    }

    /// Each link's path below the root, and a text for it that does not leave the root.
    fn relative_links(&self) -> Vec<(PathBuf, PathBuf)> {
        let listed = |it: &Member| (it.places[0].clone(), self.root.join(&it.relative));
        let listed = BTreeMap::from_iter(self.members.iter().map(listed));
        let describe = |(link, target): (&PathBuf, &PathBuf)| {
            let target = listed.get(target).unwrap_or(target);
            let from = folder_of(link);
            let is_to_next_link = |text: &PathBuf| {
                text.file_name() == Some(text.as_os_str())
                    && self.links.contains_key(&from.join(text))
            };
            let text = link.read_link().ok().filter(is_to_next_link);
            let relative = link
                .strip_prefix(&self.root)
                .ok()
                .filter(|_| link != target)?;
            Some((
                relative.to_owned(),
                text.unwrap_or_else(|| path_between(from, target)),
            ))
        };
        self.links.iter().filter_map(describe).collect()
    }
}

fn copy(member: &Member) -> Result<Staged> {
    let staging = Staging::begin(&member.output, &member.access)?;
    staging.write(|out| io::copy(&mut File::open(&member.path)?, out).map(drop))?;
    staging.finish()
}

fn path_between(folder: &Path, target: &Path) -> PathBuf {
    let shared = common_folder([folder, target]).iter().count();
    let up = folder.iter().skip(shared).map(|_| "..".as_ref());
    let path: PathBuf = up.chain(target.iter().skip(shared)).collect();
    if path.as_os_str().is_empty() {
        ".".into()
    } else {
        path
    }
}
