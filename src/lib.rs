//! A post-link optimiser for x86-64 ELF.

mod elf;
mod error;
mod ids;
mod layout;
mod measure;
mod profile;
mod recover;
mod x86;

pub use layout::LayoutMetrics;
pub use profile::{BlockId, CopyId, Profile, ProfileError};
