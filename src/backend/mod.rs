//! From plans to a file: the bytes of new code, patches to old code, unwind data, the ELF file
//! and its debug information. [`build`] is the list of these stages.

mod build;
pub mod debug;
pub mod emit;
mod files;
pub mod output;
pub mod redirect;
mod request;
pub mod unwind;

pub(crate) use build::build;
pub(crate) use files::Files;
#[cfg(test)]
pub(crate) use request::Faults;
pub(crate) use request::Request;
