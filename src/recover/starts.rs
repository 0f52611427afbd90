//! Finding a function's instructions by address, in constant time.

use smallvec::SmallVec;

use crate::base::ids::{Addr, Span};

/// A place for each byte of a function's ranges, laid end to end, and one behind them.
pub(super) struct Starts {
    /// By address, each with the place of its first byte.
    ranges: SmallVec<[(Span, usize); 2]>,
    /// The number from 1 of the instruction that starts there, or else 0.
    numbers: Vec<u32>,
}

impl Starts {
    /// `spans` must be sorted, and instructions of these `lengths` must fill them.
    pub(super) fn new(spans: &[Span], lengths: impl Iterator<Item = u8>) -> Self {
        let (mut ranges, mut size) = (SmallVec::new(), 0);
        for &span in spans {
            ranges.push((span, size));
            size += span.size() as usize;
        }
        let (mut numbers, mut place, mut number) = (vec![0; size + 1], 0, 1);
        for length in lengths {
            numbers[place] = number;
            (place, number) = (place + usize::from(length), number + 1);
        }
        numbers[size] = number;
        Self { ranges, numbers }
    }

    /// The index of the instruction that starts at `address`.
    #[inline]
    pub(super) fn index_of(&self, address: Addr) -> Option<usize> {
        let &(span, first) = self.range_from(address)?;
        let place = (address < span.end).then(|| first + (address - span.start) as usize)?;
        (self.numbers[place] as usize).checked_sub(1)
    }

    /// How many instructions start below `address`.
    #[inline]
    pub(super) fn count_below(&self, address: Addr) -> usize {
        let next = self.range_from(address).and_then(|&(span, first)| {
            let place = first + (address.min(span.end) - span.start) as usize;
            self.numbers[place..].iter().find(|&&number| number != 0)
        });
        next.map_or(0, |&number| number as usize - 1)
    }

    /// The last range that starts at or below `address`.
    #[inline]
    fn range_from(&self, address: Addr) -> Option<&(Span, usize)> {
        let after = (self.ranges).partition_point(|(span, _)| span.start <= address);
        self.ranges.get(after.checked_sub(1)?)
    }
}
