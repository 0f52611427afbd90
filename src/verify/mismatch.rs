//! What a failed check returns.

use crate::ids::Addr;

pub(super) type Check<T = ()> = Result<T, Box<Mismatch>>;

/// An address in the input and the one in the output that should correspond to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Pair {
    pub(super) old: Addr,
    pub(super) new: Addr,
}

#[derive(Debug)]
pub(super) struct Mismatch {
    pub(super) old: Option<Addr>,
    pub(super) new: Option<Addr>,
    /// The branch, table entry or patch that leads to the place.
    pub(super) from: Option<Pair>,
    pub(super) what: String,
}

impl Pair {
    pub(super) fn new(old: Addr, new: Addr) -> Self {
        Self { old, new }
    }

    pub(super) fn same(address: Addr) -> Self {
        Self::new(address, address)
    }

    pub(super) fn mismatch(self, what: impl Into<String>) -> Box<Mismatch> {
        Mismatch::at(Some(self.old), Some(self.new), what)
    }
}

impl Mismatch {
    pub(super) fn at(old: Option<Addr>, new: Option<Addr>, what: impl Into<String>) -> Box<Self> {
        Box::new(Self {
            old,
            new,
            from: None,
            what: what.into(),
        })
    }

    /// One that concerns no particular address.
    pub(super) fn general(what: impl Into<String>) -> Box<Self> {
        Self::at(None, None, what)
    }

    /// One at a place that stands for nothing in the input.
    pub(super) fn in_output(address: Addr, what: impl Into<String>) -> Box<Self> {
        Self::at(None, Some(address), what)
    }
}

/// The results of parallel checks, or the first failure in their order, whichever thread won.
pub(super) fn in_order<T>(results: Vec<Check<T>>) -> Check<Vec<T>> {
    results.into_iter().collect()
}
