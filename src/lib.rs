//! A post-link optimiser for x86-64 ELF.
//!
//! The library does the main jobs of the `restitch` command:
//!
//! | Function | Does |
//! |---|---|
//! | [`instrument()`] | makes a copy of a binary that counts its branches |
//! | [`make_profile()`] | turns counts or samples into a [`Profile`] |
//! | [`rewrite()`] | applies a profile |
//! | [`verify()`] | checks a rewritten binary against its input |
//!
//! None of them prints, and all work on [rayon](https://docs.rs/rayon)'s current thread pool.
//! [`Profile`] also reads, writes and answers questions about a sections profile.
//!
//! ```
//! use std::{path::Path, process::Command};
//!
//! let app = Path::new("testdata/sample/sample");
//! let folder = tempfile::tempdir()?;
//! let [counting, fast] = ["counting", "fast"].map(|name| folder.path().join(name));
//!
//! let instrumented = restitch::instrument(app, &counting, &Default::default())?;
//! let trained = Command::new(&counting).output()?;
//! let data = [instrumented.counts_file];
//! let (profile, layout) = restitch::make_profile(app, &data, &Default::default())?;
//! assert!(layout.after.taken_branches < layout.before.taken_branches);
//!
//! let mut options = restitch::RewriteOptions::default();
//! options.min_applied = Some(90.0);
//! println!("{}", restitch::rewrite(app, &profile, &fast, &options)?);
//! restitch::verify(app, &fast)?;
//! assert_eq!(Command::new(&fast).output()?, trained);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod backend;
mod base;
mod cli;
mod format;
#[cfg(fuzzing)]
#[path = "../tests/fuzz/mod.rs"]
mod fuzz;
mod job;
mod plan;
mod profiling;
mod recover;
mod report;
mod verify;
mod x86;

pub use backend::debug::DebugInfo;
pub use backend::output::SectionStyle;
pub use base::error::Error;
pub use cli::run_command_line;
pub use format::profile::{BlockId, CopyId, Profile, ProfileError};
pub use job::instrument::{InstrumentOptions, instrument};
pub use job::make_profile::make_profile;
pub use job::rewrite::{RewriteOptions, rewrite};
pub use profiling::layout::{LayoutMetrics, ProfileOptions, Unmeasured};
pub use report::{InstrumentSummary, LayoutSummary, RewriteSummary, Skipped, Staleness, Uncounted};
pub use verify::verify;
