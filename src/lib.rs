//! A post-link optimiser for x86-64 ELF.

mod profile;

pub use profile::{BlockId, CopyId, Profile, ProfileError};
