//! A post-link optimiser for x86-64 ELF.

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
