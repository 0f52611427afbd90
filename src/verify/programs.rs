//! The two programs as read, before anything that the rewrite claims has been looked at.

use super::code::Code;
use super::frames::FrameIndex;
use super::inventory::Inventory;
use super::layout::Files;
use crate::base::ids::{Addr, Span};
use crate::format::elf::relocations::Relocation;

pub(super) struct Programs<'a> {
    pub(super) files: Files<'a>,
    pub(super) old_code: &'a Code<'a>,
    /// All of the output's code, at old addresses and at new ones.
    pub(super) new_code: Code<'a>,
    pub(super) old_frames: &'a FrameIndex<'a>,
    pub(super) new_frames: FrameIndex<'a>,
    pub(super) inventory: &'a Inventory<'a>,
    /// The input's dynamic relocations, sorted by location.
    pub(super) relocations: &'a [Relocation],
    /// The locations of those that apply to code, sorted.
    pub(super) text_relocations: Vec<Addr>,
}

impl Programs<'_> {
    /// The address that the input's word at `location` holds when it is loaded, if the file says.
    pub(super) fn word_at(&self, location: Addr) -> Option<Addr> {
        let input = self.files.input;
        match Span::sized(location, 1).select(self.relocations, |it| it.location) {
            [] => input
                .read_u64(location)
                .filter(|_| input.is_fixed_address())
                .map(Addr),
            [relocation, ..] => (relocation.kind == object::elf::R_X86_64_RELATIVE)
                .then_some(Addr(relocation.addend as u64)),
        }
    }

    pub(super) fn is_image_start(&self, address: Addr) -> bool {
        self.files
            .input
            .loads()
            .first()
            .is_some_and(|it| it.address == address)
    }

    pub(super) fn is_end_of_code(&self, address: Addr) -> bool {
        self.old_code.spans().any(|it| it.end == address)
    }

    pub(super) fn is_code_or_bound(&self, address: Addr) -> bool {
        self.old_code.contains(address)
            || self.old_code.contains(address - 1)
            || self.is_image_start(address)
    }

    /// Where the input's GOT may be said to start.
    pub(super) fn got_bases(&self) -> Vec<Addr> {
        let sections = self
            .files
            .input
            .sections
            .iter()
            .filter(|it| it.name.starts_with(b".got"));
        sections.map(|it| it.span.start).collect()
    }

    /// Whether the loader writes into `span` of the input's code.
    pub(super) fn is_relocated(&self, span: Span) -> bool {
        !span.select(&self.text_relocations, |at| *at).is_empty()
    }
}
