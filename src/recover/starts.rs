//! Finding a function's instructions by address, in constant time.

use smallvec::SmallVec;

use crate::ids::{Addr, Span};

/// A bit for each byte of a function's ranges, laid end to end, that starts an instruction.
pub(super) struct Starts {
    /// By address, each with the place of its first bit.
    ranges: SmallVec<[(Span, usize); 2]>,
    /// Each word of bits, with how many are set in those before it.
    words: Vec<(u64, usize)>,
}

impl Starts {
    /// Both must be sorted, and every address must lie in a range.
    pub(super) fn new(spans: &[Span], addresses: impl Iterator<Item = Addr>) -> Self {
        let (mut ranges, mut size) = (SmallVec::new(), 0);
        for &span in spans {
            ranges.push((span, size));
            size += span.size() as usize;
        }
        let mut words = vec![(0u64, 0); size / 64 + 1];
        let mut addresses = addresses.peekable();
        for &(span, first) in &ranges {
            while let Some(address) = addresses.next_if(|&address| Span::contains(span, address)) {
                let bit: usize = first + (address - span.start) as usize;
                words[bit / 64].0 |= 1 << (bit % 64);
            }
        }
        let mut total = 0;
        for (bits, before) in &mut words {
            *before = total;
            total += bits.count_ones() as usize;
        }
        Self { ranges, words }
    }

    /// The number of the instruction that starts at `address`.
    pub(super) fn index_of(&self, address: Addr) -> Option<usize> {
        let &(span, first) = self.range_from(address)?;
        let bit = (address < span.end).then(|| first + (address - span.start) as usize)?;
        (self.words[bit / 64].0 >> (bit % 64) & 1 != 0).then(|| self.set_before(bit))
    }

    /// How many instructions start below `address`.
    pub(super) fn count_below(&self, address: Addr) -> usize {
        self.range_from(address).map_or(0, |&(span, first)| {
            self.set_before(first + (address.min(span.end) - span.start) as usize)
        })
    }

    /// The last range that starts at or below `address`.
    fn range_from(&self, address: Addr) -> Option<&(Span, usize)> {
        let after = (self.ranges).partition_point(|(span, _)| span.start <= address);
        self.ranges.get(after.checked_sub(1)?)
    }

    fn set_before(&self, bit: usize) -> usize {
        let (bits, before) = self.words[bit / 64];
        before + (bits & ((1 << (bit % 64)) - 1)).count_ones() as usize
    }
}
