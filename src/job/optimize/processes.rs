//! Running the user's command, and keeping track of every process that it starts.
//!
//! The command stays in our process group, so that it can use the terminal. We adopt its orphans
//! instead, which keeps even a daemon among our descendants.

use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use wait4::Wait4;

use crate::base::scratch;

/// How long processes get to end by themselves once they are asked to.
const GRACE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

/// The children that we had before any command ran, as after `server & exec restitch ...`.
static INHERITED: OnceLock<BTreeSet<i32>> = OnceLock::new();

pub(crate) struct Ended {
    pub(super) status: ExitStatus,
    pub(super) wall: Duration,
    /// These two include the processes that it waited for.
    pub(super) cpu: Duration,
    pub(super) peak_memory: u64,
}

/// Runs a command to its end, or stops it after `limit`.
pub(crate) fn run_to_end(command: &mut Command, limit: Option<Duration>) -> io::Result<Ended> {
    let own = process::getpid();
    INHERITED.get_or_init(|| {
        let _ = process::set_child_subreaper(Some(own));
        children()
            .remove(&own.as_raw_pid())
            .into_iter()
            .flatten()
            .collect()
    });
    thread::scope(|scope| {
        let (_until_ended, ended) = mpsc::channel::<()>();
        if let Some(limit) = limit {
            scope.spawn(move || {
                if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                    stop_all(Signal::TERM.as_raw());
                }
            });
        }
        let start = Instant::now();
        let child = scratch::uninterrupted(|| command.spawn())?;
        reap_orphans_until_end_of(Pid::from_child(&child))?;
        let (used, wall) = (child.wait4()?, start.elapsed());
        // If an interrupt has ended the command, it is about to end us.
        scratch::uninterrupted(|| ());
        Ok(Ended {
            status: used.status,
            wall,
            cpu: used.rusage.utime + used.rusage.stime,
            peak_memory: used.rusage.maxrss,
        })
    })
}

/// A script that waits for a daemon to go away would wait for ever on a zombie.
fn reap_orphans_until_end_of(child: Pid) -> io::Result<()> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    loop {
        retry_on_intr(|| process::waitid(WaitId::All, peek))?;
        if process::waitid(WaitId::Pid(child), peek | WaitIdOptions::NOHANG)?.is_some() {
            return Ok(());
        }
        let own = children().remove(&process::getpid().as_raw_pid());
        let orphans = own.into_iter().flatten().filter_map(Pid::from_raw);
        let reap =
            |&it: &Pid| matches!(process::waitpid(Some(it), WaitOptions::NOHANG), Ok(Some(_)));
        if orphans.filter(|&it| it != child).filter(reap).count() == 0 {
            thread::sleep(PAUSE);
        }
    }
}

/// The running processes that a command of ours has started.
pub(super) fn descendants() -> Vec<i32> {
    let Some(inherited) = INHERITED.get() else {
        return Vec::new();
    };
    let (mut children, mut found) = (children(), Vec::new());
    let mut parents = vec![process::getpid().as_raw_pid()];
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).into_iter().flatten() {
            if !inherited.contains(&child) {
                parents.push(child);
                found.push(child);
            }
        }
    }
    found.retain(|&it| state_and_parent(it).is_some_and(|it| it.0 != b'Z'));
    found
}

/// Passes a signal on to them all, and kills those that outlast it.
pub(crate) fn stop_all(signal: i32) {
    let send = |signal| {
        let all = descendants();
        for pid in all.iter().filter_map(|&it| Pid::from_raw(it)) {
            let _ = process::kill_process(pid, signal);
        }
        !all.is_empty()
    };
    let start = Instant::now();
    send(Signal::from_named_raw(signal).unwrap_or(Signal::TERM));
    while start.elapsed() < GRACE && !descendants().is_empty() {
        thread::sleep(PAUSE);
    }
    // Some may be another user's by now, and never go.
    while send(Signal::KILL) && start.elapsed() < 2 * GRACE {
        thread::sleep(PAUSE);
    }
}

/// By parent.
fn children() -> BTreeMap<i32, Vec<i32>> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in entries.filter_map(|it| it.file_name().to_str()?.parse().ok()) {
        if let Some((_, parent)) = state_and_parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}

fn state_and_parent(pid: i32) -> Option<(u8, i32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before them is in brackets, and may hold any character.
    let rest = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(rest).ok()?.split_whitespace();
    Some((fields.next()?.bytes().next()?, fields.next()?.parse().ok()?))
}

/// Linux counts what we use as a child's until it starts its program, so a child's peak is never
/// below ours. This makes ours as low as it can be.
pub(super) fn forget_own_peak_memory() {
    let _ = fs::write("/proc/self/clear_refs", "5");
}

pub(super) fn own_peak_memory() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = field.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}
