//! Which files a training command loads, seen from outside so that it runs as it always does.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::processes;

#[derive(Default)]
pub(super) struct Seen {
    /// The other libraries of the processes that had a stand-in.
    pub(super) libraries: BTreeSet<PathBuf>,
    /// The originals that were running, and those that were at least opened.
    pub(super) ran: BTreeSet<PathBuf>,
    pub(super) opened: BTreeSet<PathBuf>,
    /// The processes that still have a stand-in after the command's end.
    pub(super) outliving: Vec<i32>,
}

/// Looks at the processes from time to time while `work` runs. That can miss a short one, so the
/// kernel is also asked to report each opening of an original.
pub(super) fn watch<T>(
    stand_ins: &BTreeSet<PathBuf>,
    originals: &BTreeSet<PathBuf>,
    work: impl FnOnce() -> T,
) -> (T, Seen) {
    const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));
    let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
    let watch = |path| {
        let number = inotify::add_watch(
            queue.as_ref()?,
            path,
            WatchFlags::OPEN | WatchFlags::ONESHOT,
        );
        Some((number.ok()?, path))
    };
    let watches: BTreeMap<i32, &PathBuf> = originals.iter().filter_map(watch).collect();

    let mut seen = Seen::default();
    let result = thread::scope(|scope| {
        let ((_until_ended, ended), start, seen) =
            (mpsc::channel::<()>(), Instant::now(), &mut seen);
        scope.spawn(move || {
            let pause = || (start.elapsed() / 8).clamp(PAUSES.0, PAUSES.1);
            while ended.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
                seen.look(stand_ins, originals);
            }
        });
        work()
    });
    seen.outliving = seen.look(stand_ins, originals);

    if let Some(queue) = &queue {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(queue, &mut buffer);
        while let Ok(event) = events.next() {
            let is_open = event.events().contains(inotify::ReadFlags::OPEN);
            (seen.opened).extend(
                watches
                    .get(&event.wd())
                    .filter(|_| is_open)
                    .map(|&it| it.clone()),
            );
        }
    }
    (result, seen)
}

impl Seen {
    /// Returns the processes that have a stand-in.
    fn look(&mut self, stand_ins: &BTreeSet<PathBuf>, originals: &BTreeSet<PathBuf>) -> Vec<i32> {
        let mut processes = processes::descendants();
        processes.retain(|pid| {
            let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
            let files = || maps.split(|&byte| byte == b'\n').filter_map(file_of_code);
            (self.ran).extend(
                files()
                    .filter(|it| originals.contains(*it))
                    .map(Path::to_owned),
            );
            let is_ours = files().any(|it| stand_ins.contains(it));
            let is_other =
                |it: &&Path| is_library(it) && !stand_ins.contains(*it) && !originals.contains(*it);
            (self.libraries).extend(
                files()
                    .filter(|it| is_ours && is_other(it))
                    .map(Path::to_owned),
            );
            is_ours
        });
        processes
    }
}

/// A line is `RANGE PERMISSIONS OFFSET DEVICE INODE PATH`.
fn file_of_code(line: &[u8]) -> Option<&Path> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let path = (fields.nth(1)?.contains(&b'x')).then(|| fields.nth(3))??;
    Some(Path::new(OsStr::from_bytes(path.trim_ascii_start())))
}

fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.split(|&byte| byte == b'.')
        .skip(1)
        .any(|part| part == b"so")
}
