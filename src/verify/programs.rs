//! The two programs as read, before anything that the rewrite claims has been looked at.

use super::code::Code;
use super::frames::FrameIndex;
use super::layout::Files;
use super::outline::Outline;
use crate::elf::relocations::Relocation;
use crate::ids::{Addr, Span};

pub(super) struct Programs<'a> {
    pub(super) files: Files<'a>,
    pub(super) old_code: &'a Code<'a>,
    /// All of the output's code, at old addresses and at new ones.
    pub(super) new_code: Code<'a>,
    pub(super) old_frames: &'a FrameIndex<'a>,
    pub(super) new_frames: FrameIndex<'a>,
    pub(super) outline: &'a Outline<'a>,
    /// The input's dynamic relocations, sorted by location.
    pub(super) relocations: &'a [Relocation],
    /// The locations of those that apply to code, sorted.
    pub(super) text_relocations: Vec<Addr>,
}

impl Programs<'_> {
    /// Whether the loader writes into `span` of the input's code.
    pub(super) fn is_relocated(&self, span: Span) -> bool {
        !span.select(&self.text_relocations, |at| *at).is_empty()
    }
}
