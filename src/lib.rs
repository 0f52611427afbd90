//! A post-link optimiser for x86-64 ELF.
//!
//! The library does the jobs of the `restitch` command: [`instrument`] makes a binary that counts
//! its branches, [`make_profile`] turns counts or samples into a [`Profile`], and [`rewrite`]
//! applies one.
//!
//! ```
//! use std::path::Path;
//!
//! let text = std::fs::read("testdata/sample/sample.profile")?;
//! let profile = restitch::Profile::parse(&text, "sample.profile")?;
//! let mut options = restitch::RewriteOptions::default();
//! options.verify = true;
//!
//! let folder = tempfile::tempdir()?;
//! let (input, output) = (Path::new("testdata/sample/sample"), folder.path().join("sample"));
//! let summary = restitch::rewrite(input, &profile, &output, &options)?;
//! assert_eq!((summary.rewritten, summary.clones), (1, 2));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

#[doc(hidden)]
pub mod cli;
mod compare;
mod debug;
mod elf;
mod emit;
mod error;
mod ids;
mod instrument;
mod layout;
mod make_profile;
mod measure;
mod optimize;
mod output;
mod plan;
mod profile;
mod recover;
mod redirect;
mod report;
mod rewrite;
mod scratch;
mod stale;
mod timings;
mod unwind;
mod verify;
mod x86;

pub use debug::DebugInfo;
pub use error::Error;
pub use instrument::{InstrumentOptions, instrument};
pub use layout::LayoutMetrics;
pub use make_profile::make_profile;
pub use output::SectionStyle;
pub use profile::{BlockId, CopyId, Profile, ProfileError};
pub use report::{InstrumentSummary, LayoutSummary, Skipped, Staleness, Summary, Uncounted};
pub use rewrite::{RewriteOptions, rewrite};
