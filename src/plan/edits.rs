//! How a plan says "insert, replace or delete these instructions". The back end carries out any
//! edit alike, and does not know which pass asked for it.

use std::ops::Range;

use super::CopyIndex;
use crate::base::ids::{Addr, Span};
use crate::x86::Snippet;

#[derive(Debug)]
pub(crate) struct Edit {
    pub(crate) copy: CopyIndex,
    /// Whole old instructions, none of them a branch or jumped to but the first. Empty for an
    /// insertion, which may stand at the block's end.
    pub(crate) replaces: Span,
    /// An old address at which registers and stack are as they are at its start.
    pub(crate) state: Addr,
    pub(crate) code: Snippet,
}

/// By copy, then by address. Insertions at one place keep the order that they were added in.
#[derive(Debug, Default)]
pub(crate) struct Edits(Vec<Edit>);

impl Edits {
    pub(crate) fn add(&mut self, edits: impl IntoIterator<Item = Edit>) {
        self.0.extend(edits);
        self.0.sort_by_cached_key(|edit| (edit.copy, edit.replaces));
        debug_assert!(
            self.0
                .windows(2)
                .all(|it| it[0].copy != it[1].copy || it[0].replaces.end <= it[1].replaces.start),
            "two edits overlap"
        );
    }

    /// The numbers of a copy's edits.
    pub(crate) fn of(&self, copy: CopyIndex) -> Range<u32> {
        let start = self.0.partition_point(|edit| edit.copy < copy);
        let own = self.0[start..].iter().take_while(|edit| edit.copy == copy);
        start as u32..(start + own.count()) as u32
    }

    #[cfg(test)]
    pub(crate) fn all_mut(&mut self) -> &mut Vec<Edit> {
        &mut self.0
    }

    pub(crate) fn get(&self, number: u32) -> &Edit {
        &self.0[number as usize]
    }
}
