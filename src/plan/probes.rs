//! What instrumentation adds to a function's plan. In any other plan, all of it is empty.

use rustc_hash::FxHashMap;

use super::CopyIndex;
use crate::base::ids::Addr;
use crate::recover::BlockIndex;
use crate::x86::probe::{Links, ProbeCode};

#[derive(Debug, Default)]
pub(crate) struct Probes {
    /// By copy, then by address.
    pub(crate) list: Vec<Probe>,
    /// For each copy and one more, how many probes come before its own.
    pub(crate) starts: Vec<u32>,
    /// The copies from this one on are stubs: they hold at most probes, and then go on to a copy
    /// of their block by their only edge.
    pub(crate) first_stub: Option<CopyIndex>,
    /// The stubs that stand in for blocks as labels, or in the relative table at an address.
    pub(crate) doors: FxHashMap<(Option<Addr>, BlockIndex), CopyIndex>,
    /// If not, relative tables lead through the labels' doors.
    pub(crate) tables_have_doors: bool,
    pub(crate) links: Links,
}

#[derive(Debug)]
pub(crate) struct Probe {
    pub(crate) copy: CopyIndex,
    /// It runs when the copy reaches this old address, which may be the block's end.
    pub(crate) at: Addr,
    /// An old address at which registers and stack are as they are there.
    pub(crate) state: Addr,
    pub(crate) code: ProbeCode,
    /// For a probe that tells doors apart, the first of them.
    pub(crate) first_door: Option<CopyIndex>,
}

impl Probe {
    pub(crate) fn new(copy: CopyIndex, at: Addr, state: Addr, code: ProbeCode) -> Self {
        Self {
            copy,
            at,
            state,
            code,
            first_door: None,
        }
    }
}

impl Probes {
    pub(crate) fn is_stub(&self, copy: CopyIndex) -> bool {
        self.first_stub.is_some_and(|first| copy >= first)
    }

    pub(crate) fn door(&self, table: Option<Addr>, block: BlockIndex) -> Option<CopyIndex> {
        self.doors
            .get(&(table.filter(|_| self.tables_have_doors), block))
            .copied()
    }

    /// The places in `list` of a copy's probes.
    pub(crate) fn of(&self, copy: CopyIndex) -> std::ops::Range<usize> {
        match self.starts.get(copy.index()..) {
            Some(&[start, end, ..]) => start as usize..end as usize,
            _ => 0..0,
        }
    }

    /// Sorts the list, for a plan with so many copies.
    pub(crate) fn finish(&mut self, copies: usize) {
        self.list.sort_by_key(|probe| (probe.copy, probe.at));
        self.starts = vec![0; copies + 1];
        for probe in &self.list {
            self.starts[probe.copy.index() + 1] += 1;
        }
        for index in 0..copies {
            self.starts[index + 1] += self.starts[index];
        }
    }
}
