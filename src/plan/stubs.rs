//! Copies that hold none of their block's code: at most edits, and then a jump to another copy of
//! that block. They hold probes, or pay the debt of inlined code.

use rustc_hash::FxHashMap;

use super::CopyIndex;
use crate::base::ids::Addr;
use crate::recover::BlockIndex;

#[derive(Debug, Default)]
pub(crate) struct Stubs {
    /// The copies from this one on are stubs.
    pub(crate) first: Option<CopyIndex>,
    /// Those that stand in for blocks as labels, or in the relative table at an address.
    pub(crate) target_stubs: FxHashMap<(Option<Addr>, BlockIndex), CopyIndex>,
    /// If not, relative tables lead through the labels' target stubs.
    pub(crate) tables_have_target_stubs: bool,
}

impl Stubs {
    pub(crate) fn has(&self, copy: CopyIndex) -> bool {
        self.first.is_some_and(|first| copy >= first)
    }

    pub(crate) fn target_stub(&self, table: Option<Addr>, block: BlockIndex) -> Option<CopyIndex> {
        let table = table.filter(|_| self.tables_have_target_stubs);
        self.target_stubs.get(&(table, block)).copied()
    }
}
