//! The commands, as functions that print nothing.

mod input;
pub mod instrument;
pub mod make_profile;
pub mod optimize;
pub mod rewrite;
pub mod skip_list;
