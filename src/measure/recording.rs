//! What a profiler saw, by link-time address. Readers make this; blocks come later.

use rustc_hash::FxHashMap;

use crate::ids::Addr;

#[derive(Debug, Default)]
pub(super) struct Recording {
    /// Where plain samples fell.
    pub(super) samples: FxHashMap<Addr, u64>,
    /// Moves from an instruction to a target. `None` is a place outside the binary.
    pub(super) branches: FxHashMap<(Option<Addr>, Addr), u64>,
    /// Stretches that ran with no taken branch, from the first instruction to the last.
    pub(super) runs: FxHashMap<(Addr, Addr), u64>,
    /// The weight of records that claim to be in the binary, but name no place in it.
    pub(super) misplaced: u64,
    pub(super) warnings: Vec<String>,
}

pub(super) fn tally<K: Eq + std::hash::Hash>(counts: &mut FxHashMap<K, u64>, key: K, count: u64) {
    let total = counts.entry(key).or_default();
    *total = total.saturating_add(count);
}
