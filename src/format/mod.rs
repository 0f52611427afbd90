//! Readers and writers of ELF files and sections profiles. Nothing here judges code.

pub mod elf;
pub mod profile;
