//! What a profiler saw, by link-time address. Readers make this; blocks come later.

use rustc_hash::FxHashMap;

use crate::base::ids::Addr;

/// The instructions between two taken branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Run {
    pub(super) came_from: Option<Addr>,
    pub(super) first: Addr,
    pub(super) last: Addr,
    pub(super) went_to: Option<Addr>,
}

#[derive(Debug, Default)]
pub(super) struct Recording {
    /// Where plain samples fell.
    pub(super) samples: FxHashMap<Addr, u64>,
    /// Moves from an instruction to a target. `None` is a place outside the binary.
    pub(super) branches: FxHashMap<(Option<Addr>, Addr), u64>,
    pub(super) runs: FxHashMap<Run, u64>,
    /// The weight of records that claim to be in the binary, but name no place in it.
    pub(super) misplaced: u64,
    pub(super) warnings: Vec<String>,
}

pub(super) fn tally<K: Eq + std::hash::Hash>(counts: &mut FxHashMap<K, u64>, key: K, count: u64) {
    let total = counts.entry(key).or_default();
    *total = total.saturating_add(count);
}
