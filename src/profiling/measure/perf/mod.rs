//! Reads `perf.data`: follows each process's mappings, and keeps what fell in one binary.

mod cursor;
mod event;
mod file;
mod packed;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use self::cursor::DAMAGED;
use self::event::Kind;
use self::file::{BUILD_ID_BYTES, BranchStack, Event, Mapping, PerfFile};
use super::origins::{Memo, Origins};
use super::recording::{Recording, Run, tally};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, FileOffset, Span};

/// How many of a recording's other files a message names.
const FILES_NAMED: usize = 5;

pub(super) fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(file::MAGIC)
}

/// The file with the header, if `path` is a folder as `perf record --threads` writes it.
pub(super) fn main_file(path: &Path) -> PathBuf {
    let inside = Some(path.join("data")).filter(|it| it.is_file());
    inside.unwrap_or_else(|| path.to_owned())
}

/// The files beside that one which hold its records. A thread that saw nothing leaves an empty one.
pub(super) fn other_files(main: &Path) -> impl Iterator<Item = PathBuf> {
    let numbered = (0..).map(|number| main.with_added_extension(format!("{number}")));
    let files = numbered.take_while(|it| main.ends_with("data") && it.is_file());
    files.filter(|it| it.metadata().is_ok_and(|it| it.len() > 0))
}

/// The binary whose samples are wanted.
pub(super) struct Target<'a> {
    /// With symbolic links resolved, as in the kernel's records.
    pub(super) path: &'a Path,
    /// If it is an output, and the places in its input are wanted.
    pub(super) origins: Option<&'a Origins<'a>>,
    pub(super) build_id: Option<&'a [u8]>,
    /// Where each loaded segment lies in the file and in memory.
    pub(super) segments: Vec<(FileOffset, Span)>,
}

impl Target<'_> {
    fn address(&self, offset: FileOffset) -> Option<Addr> {
        let holds = |(start, span): &&(FileOffset, Span)| offset - *start < span.size();
        let (start, span) = self.segments.iter().find(holds)?;
        Some(span.start + (offset - *start))
    }

    /// perf cuts a long id, and its older versions pad a short one with zeros.
    fn has_build_id(&self, recorded: &[u8]) -> bool {
        self.build_id
            .and_then(|own| recorded.strip_prefix(&own[..own.len().min(BUILD_ID_BYTES)]))
            .is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
    }
}

pub(super) fn read(
    bytes: &[u8],
    others: &[&[u8]],
    name: &str,
    target: &Target,
) -> Result<Recording> {
    let unreadable = |cause| Error::Unsupported(format!("{name} {cause}"));
    let (mut file, records) = PerfFile::open(bytes).map_err(unreadable)?;
    let add = |records| packed::unpack(&file.add_records(records, false)?).ok_or(DAMAGED);
    let parts = [records].into_iter().chain(others.iter().copied());
    let unpacked: Vec<_> = (parts.map(add).collect::<Result<_, _>>()).map_err(unreadable)?;
    for records in &unpacked {
        file.add_records(records, true).map_err(unreadable)?;
    }
    file.sort_by_time();
    let mut reader = Reader {
        target,
        processes: FxHashMap::default(),
        recordings: BTreeMap::new(),
        memo: Memo::default(),
        matches: BTreeSet::new(),
        other_files: BTreeSet::new(),
    };
    for event in file.events() {
        match event.map_err(unreadable)? {
            Event::Map(mapping) => reader.map(&mapping, file.build_ids.get(mapping.path).copied()),
            Event::Fork { parent, child } => {
                let inherited = reader.processes.get(&parent).cloned();
                reader
                    .processes
                    .insert(child, inherited.unwrap_or_default());
            }
            Event::Exec { pid } => drop(reader.processes.remove(&pid)),
            Event::Sample {
                kind,
                pid,
                ip,
                stack,
            } => reader.sample(kind, pid, ip, stack),
        }
    }
    reader.finish(name, file.has_trace)
}

/// A stretch of a process's memory that holds the target.
#[derive(Clone, Copy)]
struct Window {
    start: u64,
    end: u64,
    file_offset: FileOffset,
}

/// How a mapped file relates to the target.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    ByBuildId,
    /// The recording has no build id for it.
    ByName,
    /// It has the same name, but another build id.
    OtherBuild,
}

struct Reader<'a> {
    target: &'a Target<'a>,
    processes: FxHashMap<u32, Vec<Window>>,
    recordings: BTreeMap<Kind, Recording>,
    memo: Memo,
    matches: BTreeSet<Match>,
    other_files: BTreeSet<&'a OsStr>,
}

impl<'a> Reader<'a> {
    fn map(&mut self, mapping: &Mapping<'a>, listed_build_id: Option<&[u8]>) {
        let path = mapping
            .path
            .strip_suffix(b" (deleted)")
            .unwrap_or(mapping.path);
        let name = Path::new(OsStr::from_bytes(path)).file_name();
        let found = match mapping.build_id.or(listed_build_id) {
            Some(id) if self.target.has_build_id(id) => Some(Match::ByBuildId),
            _ if name != self.target.path.file_name() => None,
            Some(_) => Some(Match::OtherBuild),
            None => Some(Match::ByName),
        };
        self.matches.extend(found);
        let (start, end) = (mapping.start, mapping.start.saturating_add(mapping.size));
        let windows = self.processes.entry(mapping.pid).or_default();
        // A new mapping replaces what lay under it.
        *windows = (windows.iter())
            .flat_map(|&old| {
                let resume = end.max(old.start);
                let file_offset = old.file_offset + (resume - old.start);
                [
                    Window {
                        end: start.min(old.end),
                        ..old
                    },
                    Window {
                        start: resume,
                        file_offset,
                        ..old
                    },
                ]
            })
            .filter(|window| window.start < window.end)
            .collect();
        if matches!(found, Some(Match::ByBuildId | Match::ByName)) {
            let file_offset = FileOffset(mapping.file_offset);
            windows.push(Window {
                start,
                end,
                file_offset,
            });
        } else if path.starts_with(b"/") {
            self.other_files.extend(name);
        }
    }

    fn sample(&mut self, kind: Kind, pid: u32, ip: u64, stack: BranchStack) {
        let Some(windows) = self.processes.get(&pid) else {
            return;
        };
        let locate = |address: u64| {
            let window = windows
                .iter()
                .find(|w| (w.start..w.end).contains(&address))?;
            self.target
                .address(window.file_offset + (address - window.start))
        };
        let recording = self.recordings.entry(kind).or_default();
        let origins = self.target.origins;
        if let Some(address) = locate(ip).and_then(|at| origins.map_or(Some(at), |it| it.place(at)))
        {
            tally(&mut recording.samples, address, 1);
        }
        let (mut came_from, mut run_start) = (None, None);
        let mut taken = Vec::from_iter(
            stack
                .branches()
                .map(|(from, to)| (locate(from), locate(to))),
        );
        if let Some(origins) = origins {
            taken = origins.branches(&taken, &mut self.memo);
        }
        for (from, to) in taken {
            if let Some((first, last)) = run_start.zip(from) {
                let run = Run {
                    came_from,
                    first,
                    last,
                    went_to: to,
                };
                tally(&mut recording.runs, run, 1);
            }
            if let Some(to) = to {
                tally(&mut recording.branches, (from, to), 1);
            }
            (came_from, run_start) = (from, to);
        }
    }

    fn finish(mut self, name: &str, has_trace: bool) -> Result<Recording> {
        let binary = self.target.path.display();
        (self.recordings).retain(|_, it| !it.samples.is_empty() || !it.branches.is_empty());
        let (is_empty, has_several) = (self.recordings.is_empty(), self.recordings.len() > 1);
        let best =
            (self.recordings.into_iter()).min_by_key(|(kind, it)| (it.branches.is_empty(), *kind));
        let (kind, mut recording) = best.unwrap_or((Kind::Clock, Recording::default()));
        if has_several {
            let warning =
                format!("{name} has samples of several events; only those of {kind} count");
            recording.warnings.push(warning);
        }
        let cause = match self.matches.first() {
            None => {
                let others = self.other_files.iter().take(FILES_NAMED);
                let others: Vec<_> = others.map(|file| format!("{file:?}")).collect();
                format!(
                    "never ran {binary} (it ran [{}]); record that binary",
                    others.join(", ")
                )
            }
            Some(Match::OtherBuild) => {
                format!(
                    "was recorded from another build of {binary}; record this build or, if that one is its output, name it with --recorded-on"
                )
            }
            Some(_) if is_empty && has_trace => {
                "holds a raw trace; turn it into branch stacks with \
                `perf inject --itrace=i100usle --strip -i TRACE -o STACKS`"
                    .to_owned()
            }
            Some(_) if is_empty => format!("has no samples in {binary}; record a longer run"),
            Some(Match::ByName) if self.target.build_id.is_some() => {
                recording.warnings.push(format!(
                    "{name} has no build id for {binary}, so it is matched by name alone"
                ));
                return Ok(recording);
            }
            Some(_) => return Ok(recording),
        };
        Err(Error::Mismatch(format!("{name} {cause}")))
    }
}
