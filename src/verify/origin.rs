//! What the walk finds a new instruction to stand for.

use crate::base::ids::Addr;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    pub(crate) new: Addr,
    /// In inlined code, where the input's call returns to.
    pub(crate) return_address: Option<Addr>,
    pub(crate) old: Addr,
}

/// All that the walk has paired.
#[derive(Default)]
pub(crate) struct Pairing {
    pub(crate) origins: Vec<Origin>,
    /// Entries, labels and the targets of tables and patches: each old address with a new one.
    pub(crate) landings: Vec<(Addr, Addr)>,
}
