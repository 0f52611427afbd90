//! The order of entries. Placement changes with every measurement, so a file has its entries by
//! name, where two profiles compare line by line, and their placement on `@order.1` lines.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::FunctionProfile;
use super::text::Text;

pub(super) const ORDER_TAG: &str = "@order.1";

/// The entries as a file has them, after adding any lines that restore their order to `text`.
/// Those lines know entries by address, so without one for each the order stays.
pub(super) fn by_name<'a>(
    entries: &'a [FunctionProfile],
    text: &mut Text,
) -> Vec<&'a FunctionProfile> {
    let key = |entry: &&'a FunctionProfile| (entry.names.first(), &entry.unit, entry.guid);
    let mut sorted = Vec::from_iter(entries);
    let addresses = Vec::from_iter(entries.iter().filter_map(|entry| entry.address));
    if sorted.is_sorted_by_key(key) || FxHashSet::from_iter(&addresses).len() < entries.len() {
        return sorted;
    }
    sorted.par_sort_by_key(key);
    // About one address in eight ends a line, whatever comes before it, so a change stays local.
    let ends_line = |address: &u64| address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61 == 0;
    for line in addresses.split_inclusive(ends_line) {
        text.word(ORDER_TAG);
        for &address in line {
            text.mark(b' ').hash(address);
        }
        text.mark(b'\n');
    }
    sorted
}

/// Entries that `addresses` does not name go last, as they were.
pub(super) fn restore(entries: &mut [FunctionProfile], addresses: &[u64]) {
    let places: FxHashMap<_, _> = addresses.iter().zip(0..).collect();
    let place = |entry: &FunctionProfile| places.get(&entry.address?).copied();
    entries.sort_by_cached_key(|entry| place(entry).unwrap_or(usize::MAX));
}
