//! Ctrl-C and `kill` remove the temporary files before they end the process.

use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};
use signal_hook::low_level::emulate_default_handler;

use crate::scratch;

static CTRL_C: Mutex<Option<(Handle, JoinHandle<()>)>> = Mutex::new(None);

pub(super) fn watch() {
    watch_for(SIGTERM);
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
    *CTRL_C.lock().unwrap_or_else(PoisonError::into_inner) = watch_for(SIGINT);
}

/// If this fails, the signal only leaves temporary files behind.
fn watch_for(signal: i32) -> Option<(Handle, JoinHandle<()>)> {
    let mut signals = Signals::new([signal]).ok()?;
    let handle = signals.handle();
    let thread = thread::Builder::new().spawn(move || {
        if signals.forever().next().is_some() {
            scratch::remove_all_and(|| drop(emulate_default_handler(signal)));
        }
    });
    Some((handle, thread.ok()?))
}
