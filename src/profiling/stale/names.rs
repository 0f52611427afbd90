//! Knowing a function again when the build has changed its name, or it never had one.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::base::ids::Addr;
use crate::format::elf::symbols::{OLD_BODY_SUFFIX, address_in_name};
use crate::recover::Program;

/// Suffixes that a compiler makes up to keep local names apart. A number follows each.
const MADE_UP: [&str; 3] = [".llvm.", ".__uniq.", ".lto_priv."];

/// A name without the parts that change from one build to the next.
pub(crate) fn without_hashes(name: &str) -> Cow<'_, str> {
    let mut stem = Cow::Borrowed(name);
    for marker in MADE_UP.iter().filter(|_| name.contains('.')) {
        if let Some((before, after)) = stem.split_once(marker) {
            let rest = after.find('.').map_or("", |dot| &after[dot..]);
            stem = format!("{before}{rest}").into();
        }
    }
    // Rust's first scheme ends a path with `h` and 16 digits; its second hashes each crate's name.
    if (stem.starts_with("_R") || stem.starts_with("_ZN") && stem.contains("17h"))
        && let Ok(path) = rustc_demangle::try_demangle(&stem)
    {
        return format!("{path:#}").into();
    }
    stem
}

/// Whether this is how a function without a symbol is named. It means nothing in another build.
pub(crate) fn is_by_address(name: &str) -> bool {
    // `fn_1` and `fn_ab` are likelier to be real names.
    address_in_name(name).is_some_and(|address| address.0 > 0xff)
}

/// The name of the function, PLT stub or GOT slot at `address`.
pub(crate) fn symbol_at<'a>(program: &'a Program<'_>, address: Addr) -> Option<Cow<'a, str>> {
    let own = program.function_with_entry(address).and_then(|function| {
        let name = program.names(function).first()?;
        Some(name.strip_suffix(OLD_BODY_SUFFIX).unwrap_or(name))
    });
    if let Some(name) = own {
        return (!is_by_address(name)).then_some(name.into());
    }
    let slot = program.plt_slots.get(&address).copied().unwrap_or(address);
    let index = program.image.relocation_at(slot)?.symbol as usize;
    let name = program.image.dynamic_symbols.get(index)?.name;
    (!name.is_empty()).then(|| String::from_utf8_lossy(name))
}

/// Pairs the items whose key occurs exactly once on each side, in the order of `left`.
pub(crate) fn unique_pairs<K: Eq + Hash, L: Copy, R: Copy>(
    left: impl IntoIterator<Item = (K, L)>,
    right: impl IntoIterator<Item = (K, R)>,
) -> Vec<(L, R)> {
    let mut places = FxHashMap::default();
    let mut groups: Vec<(Option<L>, Option<R>)> = Vec::new();
    for (key, item) in left {
        let place = *places.entry(key).or_insert(groups.len());
        match groups.get_mut(place) {
            Some(group) => group.0 = None,
            None => groups.push((Some(item), None)),
        }
    }
    for (key, item) in right {
        if let Some(&place) = places.get(&key)
            && groups[place].1.replace(item).is_some()
        {
            groups[place].0 = None;
        }
    }
    let pairs = groups.into_iter();
    pairs.filter_map(|(left, right)| left.zip(right)).collect()
}

/// Pairs functions by the blocks that only the two of them have. Each comes with a group, outside
/// which it is not paired, and with the features of its shape.
pub(crate) fn similar_pairs<K: Eq + Hash, L: Copy, R: Copy>(
    left: &[(K, Vec<u64>, L)],
    right: &[(K, Vec<u64>, R)],
) -> Vec<(L, R)> {
    const MIN_SHARED: usize = 3;
    const MAX_FEATURES_PER_SHARED: usize = 10;
    fn features<K, T>(all: &[(K, Vec<u64>, T)]) -> impl Iterator<Item = ((&K, u64), usize)> {
        let numbered = all.iter().enumerate();
        numbered.flat_map(|(at, (group, own, _))| own.iter().map(move |&it| ((group, it), at)))
    }
    let mut votes = unique_pairs(features(left), features(right));
    votes.sort_unstable();
    let mut tallies: Vec<_> = votes.chunk_by(|a, b| a == b).collect();
    tallies.sort_by_key(|votes| Reverse(votes.len()));
    let mut is_taken = [left.len(), right.len()].map(|size| vec![false; size]);
    let mut pairs = Vec::new();
    for votes in tallies {
        let (a, b) = votes[0];
        let size = left[a].1.len().max(right[b].1.len());
        let is_similar = votes.len() >= MIN_SHARED.max(size / MAX_FEATURES_PER_SHARED);
        if is_similar && !is_taken[0][a] && !is_taken[1][b] {
            (is_taken[0][a], is_taken[1][b]) = (true, true);
            pairs.push((left[a].2, right[b].2));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_made_up_parts_go() {
        for (name, stem) in [
            ("fill.llvm.1234567", "fill"),
            ("_ZL4fillv.__uniq.98.llvm.7", "_ZL4fillv"),
            ("fill.__uniq.98.part.0", "fill.part.0"),
            ("fill.constprop.1", "fill.constprop.1"),
            ("_ZN3app4fill17h0123456789abcdefE.llvm.5", "app::fill"),
            ("_RNvCs1234_3app4fill", "app::fill"),
            ("_ZN3app4fillEi", "_ZN3app4fillEi"),
        ] {
            assert_eq!(without_hashes(name), stem);
        }
    }

    #[test]
    fn ambiguous_keys_pair_nothing() {
        let (left, right) = ("aabcd".chars().zip(0..), "dabbe".chars().zip(0..));
        assert_eq!(unique_pairs(left, right), [(4, 0)]);
    }
}
