//! Stretches of old code with the places where they are now, and an index of them by old address.

use gimli::Range;
use rayon::prelude::*;
use smallvec::SmallVec;

/// Most scopes and locations have only a few.
pub(super) type Ranges = SmallVec<[Range; 4]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// The copy that stands for the old code wherever only one can be named.
    Primary,
    /// A clone, or an old body that still runs.
    Extra,
    /// An added jump or padding, which borrows the description of one old byte.
    Filler,
}

/// Some old code, and one of the places where it is now. `new` is empty for a dropped jump.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fragment {
    pub(super) old: Range,
    pub(super) new: Range,
    pub(super) role: Role,
}

impl Fragment {
    pub(super) fn in_place(range: Range, role: Role) -> Self {
        Self {
            old: range,
            new: range,
            role,
        }
    }

    /// Whether addresses correspond one for one. If not, it is a single instruction or filler.
    pub(super) fn is_linear(&self) -> bool {
        size(self.old) == size(self.new)
    }

    /// The share of it that comes from `range`, if that has any bytes.
    pub(super) fn clip(&self, range: Range) -> Option<Self> {
        let old = shared(self.old, range);
        let is_kept = self.is_linear() || old.begin == self.old.begin;
        let new = Range {
            begin: self.start_of(old.begin),
            end: self.end_of(old.end),
        };
        (is_kept && size(old) > 0 && size(new) > 0).then_some(Self {
            old,
            new,
            role: self.role,
        })
    }

    /// Where the instruction that started at `old` starts.
    pub(super) fn start_of(&self, old: u64) -> u64 {
        match self.is_linear() {
            true => self.new.begin + old.saturating_sub(self.old.begin),
            false => self.new.begin,
        }
    }

    /// Where the instruction that ended at `old` ends.
    pub(super) fn end_of(&self, old: u64) -> u64 {
        if self.is_linear() {
            self.start_of(old)
        } else {
            self.new.end
        }
    }
}

/// An address that no range holds.
const NOWHERE: u32 = u32::MAX;

/// A fragment whose addresses are counted from a base.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    old: [u32; 2],
    new: [u32; 2],
    /// Where the new bytes just before and just behind it come from.
    neighbours: [u32; 2],
    /// The highest old end up to it, in the index.
    reach: u32,
    role: Role,
}

impl Packed {
    /// Packs and sorts fragments, which are given in their new order.
    pub(super) fn all(fragments: impl Iterator<Item = Fragment>, base: u64) -> Vec<Self> {
        let mut packed: Vec<_> = fragments
            .map(|it| Self {
                old: offsets(it.old, base),
                new: offsets(it.new, base),
                neighbours: [NOWHERE; 2],
                reach: 0,
                role: it.role,
            })
            .collect();
        let mut previous: Option<&mut Self> = None;
        for next in packed.iter_mut().filter(|it| it.has_bytes()) {
            if let Some(previous) = previous.filter(|it| it.new[1] == next.new[0]) {
                previous.neighbours[1] = next.old[0];
                next.neighbours[0] = match previous.is_linear() {
                    true => previous.old[1] - 1,
                    false => previous.old[0],
                };
            }
            previous = Some(next);
        }
        packed.sort_unstable_by_key(Self::order);
        packed
    }

    fn has_bytes(&self) -> bool {
        self.old[0] < self.old[1] && self.new[0] < self.new[1]
    }

    fn is_linear(&self) -> bool {
        self.old[1] - self.old[0] == self.new[1] - self.new[0]
    }

    /// One number, since that is compared without a branch.
    fn order(&self) -> u128 {
        let fields = [self.old[0], self.role as u32, self.new[0], self.new[1]];
        fields
            .into_iter()
            .fold(0, |key, field| key << 32 | u128::from(field))
    }
}

fn offsets(range: Range, base: u64) -> [u32; 2] {
    [range.begin, range.end].map(|it| it.saturating_sub(base).min(NOWHERE.into()) as u32)
}

/// Fragments by old address. Clones make them overlap.
#[derive(Default)]
pub(super) struct Fragments {
    base: u64,
    sorted: Vec<Packed>,
    /// For each stretch of `1 << bucket_bits` old bytes, the first fragment to reach beyond its start.
    buckets: Vec<u32>,
    bucket_bits: u32,
    /// For each group of fragments, the old bytes that they and their neighbours lie within.
    surroundings: Vec<[u32; 2]>,
}

const GROUP: usize = 8;

impl Fragments {
    pub(super) fn new(mut groups: Vec<Vec<Packed>>, base: u64) -> Self {
        groups.sort_by_key(|group| group.first().map(Packed::order));
        let mut sorted = groups.concat();
        drop(groups);
        // Only a function with several ranges leaves anything to do.
        if !sorted.is_sorted_by_key(Packed::order) {
            sorted.par_sort_unstable_by_key(Packed::order);
        }
        let span = sorted.last().map_or(0, |last| last.old[1] as usize);
        let bucket_bits = (span / sorted.len().max(1)).max(1).ilog2() + 1;
        let (mut buckets, mut reach) = (Vec::with_capacity((span >> bucket_bits) + 1), 0);
        for (index, fragment) in (0..).zip(&mut sorted) {
            reach = fragment.old[1].max(reach);
            fragment.reach = reach;
            buckets.resize((reach as usize).div_ceil(1 << bucket_bits), index);
        }
        let surrounding = |group: &[Packed]| {
            let with_bytes = group.iter().filter(|it| it.has_bytes());
            let lowest = with_bytes
                .clone()
                .map(|it| it.old[0].min(it.neighbours[0]).min(it.neighbours[1]));
            let highest = with_bytes
                .map(|it| it.old[1].max(it.neighbours[0].max(it.neighbours[1]).saturating_add(1)));
            [lowest.min().unwrap_or(0), highest.max().unwrap_or(NOWHERE)]
        };
        Self {
            surroundings: sorted.chunks(GROUP).map(surrounding).collect(),
            base,
            sorted,
            buckets,
            bucket_bits,
        }
    }

    /// The place of the first fragment that reaches beyond `begin`.
    fn first_beyond(&self, begin: u32) -> usize {
        let bucket = begin as usize >> self.bucket_bits;
        let [low, high] = [bucket, bucket + 1]
            .map(|at| (self.buckets.get(at)).map_or(self.sorted.len(), |&it| it as usize));
        low + self.sorted[low..high].partition_point(|it| it.reach <= begin)
    }

    fn packed_in(&self, [begin, end]: [u32; 2]) -> impl Iterator<Item = &Packed> {
        (self.sorted[self.first_beyond(begin)..].iter())
            .take_while(move |it| it.old[0] < end)
            .filter(move |it| it.old[1] > begin)
    }

    pub(super) fn overlapping(&self, range: Range) -> impl Iterator<Item = Fragment> {
        let addresses = |[begin, end]: [u32; 2]| Range {
            begin: self.base + u64::from(begin),
            end: self.base + u64::from(end),
        };
        self.packed_in(offsets(range, self.base))
            .map(move |it| Fragment {
                old: addresses(it.old),
                new: addresses(it.new),
                role: it.role,
            })
    }

    /// Adds the new code that comes from `range`. A variable may live through thousands of fragments
    /// that are still together, so only those are noted whose neighbour comes from elsewhere.
    pub(super) fn add_image(&self, range: Range, edges: &mut Edges) {
        let [begin, end] = offsets(range, self.base);
        if begin >= end {
            return;
        }
        let is_outside = |old: u32| old.wrapping_sub(begin) >= end - begin;
        let is_within = |&&[low, high]: &&[u32; 2]| begin <= low && high <= end && high != NOWHERE;
        let mut next = self.first_beyond(begin);
        loop {
            if next.is_multiple_of(GROUP) {
                next += GROUP
                    * self.surroundings[next / GROUP..]
                        .iter()
                        .take_while(is_within)
                        .count();
            }
            let Some(it) = self.sorted.get(next).filter(|it| it.old[0] < end) else {
                return;
            };
            next += 1;
            if it.old[1] <= begin {
                continue;
            }
            let mut cut = [
                begin.saturating_sub(it.old[0]),
                it.old[1].saturating_sub(end),
            ];
            if cut != [0, 0] && !it.is_linear() {
                if cut[0] > 0 {
                    continue;
                }
                cut[1] = 0;
            }
            if (cut[0] > 0 || is_outside(it.neighbours[0])) && it.has_bytes() {
                edges.begins.push(self.base + u64::from(it.new[0] + cut[0]));
            }
            if (cut[1] > 0 || is_outside(it.neighbours[1])) && it.has_bytes() {
                edges.ends.push(self.base + u64::from(it.new[1] - cut[1]));
            }
        }
    }
}

/// Where some ranges begin and end, in any order.
#[derive(Default)]
pub(super) struct Edges {
    begins: SmallVec<[u64; 16]>,
    ends: SmallVec<[u64; 16]>,
}

impl Edges {
    pub(super) fn add(&mut self, range: Range) {
        self.begins.push(range.begin);
        self.ends.push(range.end);
    }

    /// The ranges in order, with those that meet joined.
    pub(super) fn ranges(&mut self) -> Ranges {
        self.begins.sort_unstable();
        self.ends.sort_unstable();
        let mut ranges = Ranges::new();
        for (&begin, &end) in self.begins.iter().zip(&self.ends) {
            match ranges.last_mut() {
                Some(last) if begin <= last.end => last.end = end,
                _ => ranges.push(Range { begin, end }),
            }
        }
        ranges
    }
}

/// Sorts ranges, and joins those that meet.
pub(super) fn merged(ranges: impl IntoIterator<Item = Range>) -> Ranges {
    let mut edges = Edges::default();
    // One that ends before it begins would pair the others' edges wrongly.
    let ranges = ranges.into_iter().filter(|it| it.begin <= it.end);
    ranges.for_each(|range| edges.add(range));
    edges.ranges()
}

pub(super) fn byte_at(address: u64) -> Range {
    Range {
        begin: address,
        end: address.saturating_add(1),
    }
}

pub(super) fn size(range: Range) -> u64 {
    range.end.saturating_sub(range.begin)
}

pub(super) fn shared(one: Range, other: Range) -> Range {
    Range {
        begin: one.begin.max(other.begin),
        end: one.end.min(other.end),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const BASE: u64 = 1 << 40;

    fn sized(offset: u64, size: u64) -> Range {
        Range {
            begin: BASE + offset,
            end: BASE + offset + size,
        }
    }

    /// Half of the layouts keep old neighbours near, which lets whole groups be passed over.
    fn layouts() -> impl Strategy<Value = Vec<Fragment>> {
        let piece = (
            0..200u64,
            1..12u64,
            prop::bool::weighted(0.03),
            prop::option::of(0..6u64),
        );
        (any::<bool>(), vec(piece, 0..60)).prop_map(|(is_near, pieces)| {
            let mut next = 1000;
            let place =
                |((old, size, has_gap, new_size), rank): ((u64, u64, bool, Option<u64>), u64)| {
                    let new = sized(next + u64::from(has_gap), new_size.unwrap_or(size));
                    next = new.end - BASE;
                    let old = sized(20 + if is_near { 3 * rank + old % 6 } else { old }, size);
                    Fragment {
                        old,
                        new,
                        role: Role::Primary,
                    }
                };
            pieces.into_iter().zip(0..).map(place).collect()
        })
    }

    proptest! {
        #![proptest_config(crate::base::seeded_cases())]

        #[test]
        fn an_image_is_the_union_of_the_clipped_fragments(
            all in layouts(),
            ranges in vec((0..260u64, 0..150u64), 30),
        ) {
            let groups = all.chunks(25).map(|it| Packed::all(it.iter().copied(), BASE));
            let fragments = Fragments::new(groups.collect(), BASE);
            for range in ranges.into_iter().map(|(offset, size)| sized(offset, size)) {
                let mut edges = Edges::default();
                fragments.add_image(range, &mut edges);
                let clipped = all.iter().filter_map(|it| it.clip(range));
                prop_assert_eq!(edges.ranges(), merged(clipped.map(|it| it.new)));
            }
        }
    }
}
