//! What a failed check returns.

use crate::base::ids::Addr;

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
    /// An address in the function to blame, where that is neither `old` nor `from`.
    pub(super) culprit: Option<Addr>,
    /// What other checks found beside it.
    pub(super) others: Vec<Mismatch>,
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
            culprit: None,
            others: Vec::new(),
        })
    }

    pub(super) fn blaming(mut self: Box<Self>, culprit: Addr) -> Box<Self> {
        self.culprit = Some(culprit);
        self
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

/// The results of independent checks, or all their failures in their order, whichever thread won.
pub(super) fn in_order<T>(results: Vec<Check<T>>) -> Check<Vec<T>> {
    let (mut passed, mut failed) = (Vec::with_capacity(results.len()), None::<Box<Mismatch>>);
    for result in results {
        match (result, &mut failed) {
            (Ok(value), _) => passed.push(value),
            (Err(mismatch), None) => failed = Some(mismatch),
            (Err(mut mismatch), Some(first)) => {
                let others = std::mem::take(&mut mismatch.others);
                first.others.extend([*mismatch].into_iter().chain(others));
            }
        }
    }
    failed.map_or(Ok(passed), Err)
}

/// Makes every check, and gives all that fail.
pub(super) fn all(checks: impl IntoIterator<Item = Check>) -> Check {
    in_order(checks.into_iter().filter(Check::is_err).collect()).map(drop)
}
