//! Ctrl-C, `kill` and a closed terminal end the user's command, put the inputs back and remove the
//! temporary files before they end the process.

use std::fs;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::{Handle, Signals};
use signal_hook::low_level::emulate_default_handler;

use crate::base::scratch;
use crate::job::optimize;

static CTRL_C: Mutex<Option<(Handle, JoinHandle<()>)>> = Mutex::new(None);

pub(super) fn watch() {
    // With any handler, passing `ulimit -f` is a failed write rather than the end of the process.
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::default());
    watch_for(&[SIGTERM, SIGHUP, SIGQUIT]);
    watch_for_ctrl_c();
}

/// Leaves Ctrl-C to a child while `work` waits for it, as a shell does: it is how a server's
/// training ends.
pub(super) fn ignoring_ctrl_c<T>(work: impl FnOnce() -> T) -> T {
    let watcher = CTRL_C.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some((signals, thread)) = watcher {
        signals.close();
        let _ = thread.join();
    }
    let result = work();
    watch_for_ctrl_c();
    result
}

fn watch_for_ctrl_c() {
    *CTRL_C.lock().unwrap_or_else(PoisonError::into_inner) = watch_for(&[SIGINT]);
}

/// If this fails, the signal only leaves temporary files behind.
fn watch_for(signals: &[i32]) -> Option<(Handle, JoinHandle<()>)> {
    let ignored = ignored_signals().unwrap_or(0);
    let wanted = signals.iter().filter(|&it| ignored >> (it - 1) & 1 == 0);
    let mut signals = Signals::new(wanted).ok()?;
    let handle = signals.handle();
    let thread = thread::Builder::new().spawn(move || {
        if let Some(signal) = signals.forever().next() {
            scratch::undo_all_between(
                || optimize::stop_all(signal),
                || drop(emulate_default_handler(signal)),
            );
        }
    });
    Some((handle, thread.ok()?))
}

/// A bit for each signal that stays ignored, as under `nohup`.
fn ignored_signals() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|it| it.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}
