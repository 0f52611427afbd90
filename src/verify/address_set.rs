//! A set of addresses, one bit each, that many threads can change at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::ids::{Addr, Span};

pub(super) struct AddressSet {
    /// Addresses outside these ranges are never members.
    ranges: Vec<(Span, Vec<AtomicU64>)>,
}

impl AddressSet {
    /// An empty set with room for `spans`, which are few, disjoint and sorted.
    pub(super) fn new(spans: impl IntoIterator<Item = Span>) -> Self {
        let words = |span: Span| (0..span.size().div_ceil(64)).map(|_| AtomicU64::new(0));
        let ranges = spans.into_iter().map(|span| (span, words(span).collect()));
        Self {
            ranges: ranges.collect(),
        }
    }

    pub(super) fn contains(&self, address: Addr) -> bool {
        let range = self.ranges.iter().find(|(span, _)| span.contains(address));
        range.is_some_and(|(span, words)| {
            let bit = address - span.start;
            words[bit as usize / 64].load(Relaxed) >> (bit % 64) & 1 != 0
        })
    }

    pub(super) fn insert(&self, span: Span) {
        self.update(span, |word, mask| word.fetch_or(mask, Relaxed));
    }

    /// Adds addresses that come in order, touching each word once.
    pub(super) fn extend(&self, mut sorted: &[Addr]) {
        for (range, words) in &self.ranges {
            let word_of = |address: &Addr| (*address - range.start) as usize / 64;
            let inside = range.select(sorted, |address| *address);
            for group in inside.chunk_by(|a, b| word_of(a) == word_of(b)) {
                let bits = group.iter().map(|at| 1 << ((*at - range.start) % 64));
                words[word_of(&group[0])].fetch_or(bits.fold(0, |all, bit| all | bit), Relaxed);
            }
            sorted = &sorted[sorted.partition_point(|address| *address < range.end)..];
        }
    }

    /// For adding addresses near one another, in the range that holds `first`.
    pub(super) fn adder(&self, first: Addr) -> Adder<'_> {
        let range = self.ranges.iter().find(|(span, _)| span.contains(first));
        let (start, words) = range.map_or((first, &[][..]), |(span, words)| (span.start, words));
        Adder {
            start,
            words,
            word: 0,
            bits: 0,
        }
    }

    pub(super) fn remove(&self, span: Span) {
        self.update(span, |word, mask| word.fetch_and(!mask, Relaxed));
    }

    fn update(&self, span: Span, change: impl Fn(&AtomicU64, u64) -> u64) {
        for (range, words) in &self.ranges {
            let common = Span::new(span.start.max(range.start), span.end.min(range.end));
            let mut bit = common.start - range.start;
            let end = bit + common.size();
            while bit < end {
                let count = (64 - bit % 64).min(end - bit);
                change(
                    &words[bit as usize / 64],
                    u64::MAX >> (64 - count) << (bit % 64),
                );
                bit += count;
            }
        }
    }

    /// The longest runs of members, in order.
    pub(super) fn present(&self) -> Vec<Span> {
        self.runs(0)
    }

    /// The longest runs of addresses that there is room for but that are not members.
    pub(super) fn absent(&self) -> Vec<Span> {
        self.runs(u64::MAX)
    }

    fn runs(&self, inversion: u64) -> Vec<Span> {
        let mut runs: Vec<Span> = Vec::new();
        for (range, words) in &self.ranges {
            for (word, index) in words.iter().zip(0..) {
                let mut bits = word.load(Relaxed) ^ inversion;
                while bits != 0 {
                    let first = bits.trailing_zeros();
                    let count = (bits >> first).trailing_ones();
                    bits &= !(u64::MAX >> (64 - count) << first);
                    let start = range.start + (index * 64 + u64::from(first));
                    let end = range.end.min(start + u64::from(count));
                    match runs.last_mut() {
                        _ if start >= end => {}
                        Some(last) if last.end == start => last.end = end,
                        _ => runs.push(Span::new(start, end)),
                    }
                }
            }
        }
        runs
    }
}

/// Touches each word once. The last is written when it is dropped.
pub(super) struct Adder<'a> {
    start: Addr,
    words: &'a [AtomicU64],
    word: usize,
    bits: u64,
}

impl Adder<'_> {
    #[inline(always)]
    pub(super) fn add(&mut self, address: Addr) {
        let bit = address - self.start;
        if bit as usize / 64 != self.word {
            self.write();
            self.word = bit as usize / 64;
        }
        self.bits |= 1 << (bit % 64);
    }

    fn write(&mut self) {
        if let Some(word) = self.words.get(self.word) {
            word.fetch_or(std::mem::take(&mut self.bits), Relaxed);
        }
    }
}

impl Drop for Adder<'_> {
    fn drop(&mut self) {
        self.write();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::seeded_cases())]

        #[test]
        fn agrees_with_a_plain_set(steps in prop::collection::vec((0..4u8, 0..450u64, 0..140u64), 0..12)) {
            compare_after_each(steps);
        }
    }

    fn compare_after_each(steps: Vec<(u8, u64, u64)>) {
        let room = [Span::sized(Addr(7), 200), Span::sized(Addr(300), 129)];
        let has_room = |at: &u64| room.iter().any(|span| span.contains(Addr(*at)));
        let members = |runs: Vec<Span>| -> BTreeSet<u64> {
            runs.iter().flat_map(|run| run.start.0..run.end.0).collect()
        };
        let (set, mut model) = (AddressSet::new(room), BTreeSet::new());
        for (kind, start, size) in steps {
            let span = Span::sized(Addr(start), size);
            let addresses = span.start.0..span.end.0;
            match kind {
                0 => {
                    set.insert(span);
                    model.extend(addresses.filter(has_room));
                }
                1 => {
                    let some: Vec<_> = addresses.step_by(3).map(Addr).collect();
                    set.extend(&some);
                    model.extend(some.iter().map(|at| at.0).filter(has_room));
                }
                _ => {
                    set.remove(span);
                    model.retain(|at| !addresses.contains(at));
                }
            }
            assert!((0..600).all(|at| set.contains(Addr(at)) == model.contains(&at)));
            assert_eq!(members(set.present()), model);
            let rest = (0..600).filter(|at| has_room(at) && !model.contains(at));
            assert_eq!(members(set.absent()), rest.collect());
        }
    }
}
