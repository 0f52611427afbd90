//! What every area of the suite needs. Helpers panic with a full explanation, so tests just call them.
//!
//! ```ignore
//! trial("area::name", |dir| {                          // `dir` is empty, and kept if the test fails
//!     let input = compile(dir, "sample/sample.c", MAPPED_CLANG, "-no-pie");
//!     let output = shuffle(&input, 1, &dir.join("out")); // random profile, rewrite, verify
//!     assert_same_run(&input, &output.path, &[]);
//!     assert_same_run(&input, &output.poisoned(), &[]);
//!     assert!(llvm!["llvm-nm", &output.path].text().contains("main.__old"));
//! })
//! ```

#[macro_use]
mod run;
mod build;
mod counted;
mod dump;
mod inspect;
mod poison;
mod profile;
mod rewrite;

use std::cell::RefCell;
use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub use build::*;
pub use counted::*;
pub use dump::*;
pub use inspect::*;
pub use libtest_mimic::Trial;
pub use poison::poison;
pub use profile::*;
pub use rewrite::*;
pub use run::*;

thread_local! {
    /// The message and place of this thread's last panic.
    static FAILURE: RefCell<String> = const { RefCell::new(String::new()) };
}

pub fn run_trials(trials: Vec<Trial>) -> ExitCode {
    panic::set_hook(Box::new(|info| FAILURE.set(info.to_string())));
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit_code()
}

/// A test that works in an empty folder of its own.
pub fn trial(name: impl Into<String>, body: impl FnOnce(&Path) + Send + 'static) -> Trial {
    let name = name.into();
    let dir = scratch().join(name.replace("::", "."));
    Trial::test(name, move || {
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir)?;
        match catch_failure(|| body(&dir)) {
            Ok(()) => Ok(fs::remove_dir_all(&dir)?),
            Err(failure) => Err(format!("{failure}\nfiles are kept in {}", dir.display()).into()),
        }
    })
}

/// The result, or else the message of the assertion that failed.
pub fn catch_failure<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|_| FAILURE.take())
}

/// A path below the top of the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path below `testdata`.
pub fn testdata(path: impl AsRef<Path>) -> PathBuf {
    repository("testdata").join(path)
}

fn scratch() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("suite")
}
