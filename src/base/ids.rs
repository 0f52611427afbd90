//! Distinct types for numbers that must not be mixed up.

use std::fmt;
use std::ops::{Add, Sub};

/// Declares a dense `u32` index, and lets it index a `Vec` of the item that it numbers.
macro_rules! index_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(u32);

        impl $name {
            pub(crate) const fn new(index: usize) -> Self {
                Self(index as u32)
            }

            pub(crate) const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl<T> std::ops::Index<$name> for Vec<T> {
            type Output = T;
            fn index(&self, index: $name) -> &T {
                &self[index.index()]
            }
        }

        impl<T> std::ops::IndexMut<$name> for Vec<T> {
            fn index_mut(&mut self, index: $name) -> &mut T {
                &mut self[index.index()]
            }
        }
    };
}
pub(crate) use index_type;

/// Declares a byte position. Arithmetic wraps, since positions come from untrusted files.
macro_rules! position_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub(crate) struct $name(pub(crate) u64);

        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        impl Sub<u64> for $name {
            type Output = Self;
            fn sub(self, bytes: u64) -> Self {
                Self(self.0.wrapping_sub(bytes))
            }
        }

        impl Sub for $name {
            type Output = u64;
            fn sub(self, earlier: Self) -> u64 {
                self.0.wrapping_sub(earlier.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

position_type! {
    /// A link-time address in a file that is being read.
    Addr
}
position_type! {
    /// A link-time address in the file that is being written.
    OutAddr
}
position_type! {
    /// A position in a file.
    FileOffset
}

impl Addr {
    pub(crate) fn offset(self, bytes: i64) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }

    /// The same place in the output: whatever the input loads keeps its address.
    pub(crate) fn unmoved(self) -> OutAddr {
        OutAddr(self.0)
    }
}

impl OutAddr {
    pub(crate) fn align_up(self, alignment: u64) -> Self {
        Self(self.0.next_multiple_of(alignment))
    }
}

/// A half-open range of input addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Span {
    pub(crate) start: Addr,
    pub(crate) end: Addr,
}

impl Span {
    pub(crate) fn new(start: Addr, end: Addr) -> Self {
        Self { start, end }
    }

    pub(crate) fn sized(start: Addr, size: u64) -> Self {
        Self::new(start, Addr(start.0.saturating_add(size)))
    }

    pub(crate) fn size(self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.start >= self.end
    }

    pub(crate) fn contains(self, address: Addr) -> bool {
        self.start <= address && address < self.end
    }

    /// The items of a slice, sorted by `key`, whose key lies in this span.
    pub(crate) fn select<T>(self, sorted: &[T], key: impl Fn(&T) -> Addr) -> &[T] {
        let rest = &sorted[sorted.partition_point(|item| key(item) < self.start)..];
        // Most spans hold very few items.
        let mut bound = 0;
        while bound < rest.len() && key(&rest[bound]) < self.end {
            bound = 2 * bound + 1;
        }
        let unsure = &rest[bound / 2..bound.min(rest.len())];
        &rest[..bound / 2 + unsure.partition_point(|item| key(item) < self.end)]
    }
}

/// Like `partition_point`, but with no search if the answer is `guess`.
pub(crate) fn partition_point_near<T>(
    sorted: &[T],
    guess: usize,
    is_before: impl Fn(&T) -> bool,
) -> usize {
    let (passed, rest) = sorted.split_at(guess);
    match passed.last().is_none_or(&is_before) && !rest.first().is_some_and(&is_before) {
        true => guess,
        false => sorted.partition_point(is_before),
    }
}

/// Finds the item that holds `address` among disjoint items sorted by address.
pub(crate) fn find_containing<T>(
    sorted: &[T],
    address: Addr,
    span: impl Fn(&T) -> Span,
) -> Option<usize> {
    let index = sorted
        .partition_point(|item| span(item).start <= address)
        .checked_sub(1)?;
    span(&sorted[index]).contains(address).then_some(index)
}
