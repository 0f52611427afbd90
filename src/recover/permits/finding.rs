//! What is done with a code address.

use super::place::Subject;
use crate::base::ids::Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Use {
    /// Memory at it is read or written. The offset is `None` if it varies, or the length does.
    Read { offset: Option<i32>, width: u8 },
    /// A constant, or else something unknown, is added to it.
    Offset(Option<i32>),
    /// Control goes to it after an addition.
    EnteredAt(Option<i32>),
    /// It is held against another value for equality.
    Compared,
    /// It is held against another value for order, or one is subtracted from the other.
    Ordered,
    /// It is hashed, masked or cut short.
    Scrambled,
    /// It is stored or returned.
    Kept,
    /// It is an argument of a function that is not known, or lies in another file.
    Handed,
    /// It is this argument of a function in another file, which may take the next for a length.
    Imported(u8),
    /// It is a table whose entries are added to an address.
    Distances,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Finding {
    pub(super) subject: Subject,
    pub(super) how: Use,
    /// The instruction that uses it, and the outermost call on the way there.
    pub(super) site: Addr,
    pub(super) call: Option<Addr>,
}

/// A finding, with the instruction that following began at.
pub(super) type Used = (Addr, Finding);
