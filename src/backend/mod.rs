//! From plans to a file: the bytes of new code, patches to old code, unwind data, the ELF file
//! and its debug information.

pub mod debug;
pub mod emit;
pub mod output;
pub mod redirect;
pub mod unwind;
