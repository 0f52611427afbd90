//! Counts by block or by edge.

use std::cmp::Ordering;

use crate::base::ids::partition_point_near;

/// A map as a sorted list: a large profile has a million counts, which are read and never changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Counts<K>(Vec<(K, u64)>);

impl<K: Copy + Ord> Counts<K> {
    /// Adds up the counts of each key.
    pub(crate) fn summed(counts: impl IntoIterator<Item = (K, u64)>) -> Self {
        Self::merged(counts, u64::saturating_add)
    }

    fn merged(counts: impl IntoIterator<Item = (K, u64)>, merge: impl Fn(u64, u64) -> u64) -> Self {
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|&(key, _)| key);
        counts.dedup_by(|later, kept| {
            let is_repeated = later.0 == kept.0;
            if is_repeated {
                kept.1 = merge(kept.1, later.1);
            }
            is_repeated
        });
        Self(counts)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn get(&self, key: K) -> Option<u64> {
        let place = self.0.binary_search_by_key(&key, |&(key, _)| key).ok()?;
        Some(self.0[place].1)
    }

    /// The counts of the keys for which `order` says `Equal`. `next` is where the last search ended,
    /// and as a rule where this one begins.
    pub(crate) fn run(&self, next: &mut usize, order: impl Fn(K) -> Ordering) -> &[(K, u64)] {
        let start = partition_point_near(&self.0, *next, |&(key, _)| order(key).is_lt());
        let own = self.0[start..].iter().take_while(|it| order(it.0).is_eq());
        *next = start + own.count();
        &self.0[start..*next]
    }

    /// In the order of the keys.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (K, u64)> {
        self.0.iter().copied()
    }
}

type Edges<K> = [((K, K), u64)];

impl<K: Copy + Ord> Counts<(K, K)> {
    /// Each source, with the edges that leave it.
    pub(crate) fn by_source(&self) -> impl Iterator<Item = (K, &Edges<K>)> {
        self.0
            .chunk_by(|a, b| a.0.0 == b.0.0)
            .map(|edges| (edges[0].0.0, edges))
    }

    /// The edges that leave `source`, in the order of their targets.
    pub(crate) fn leaving(&self, source: K) -> &Edges<K> {
        self.run(&mut 0, |(from, _)| from.cmp(&source))
    }
}

/// The last count of a key wins.
impl<K: Copy + Ord> FromIterator<(K, u64)> for Counts<K> {
    fn from_iter<I: IntoIterator<Item = (K, u64)>>(counts: I) -> Self {
        Self::merged(counts, |_, later| later)
    }
}
