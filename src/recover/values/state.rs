//! What registers and stack slots may hold.

use smallvec::SmallVec;

use crate::x86::effects::{Gpr, Gprs};

/// Bounds the work for each instruction. Real functions stay far below it.
const MAX_FACTS: usize = 512;

/// What a value may be, in terms of the number of its origin: a source, or while sources are
/// traced, what a junction holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Fact {
    /// A table's address, maybe plus an index.
    Table(usize),
    /// An entry of a relative table.
    Offset(usize),
    /// A code address.
    Code(usize),
}

impl Fact {
    pub(super) fn origin(self) -> usize {
        let (Self::Table(origin) | Self::Offset(origin) | Self::Code(origin)) = self;
        origin
    }

    pub(super) fn with_origin(self, origin: usize) -> Self {
        match self {
            Self::Table(_) => Self::Table(origin),
            Self::Offset(_) => Self::Offset(origin),
            Self::Code(_) => Self::Code(origin),
        }
    }
}

pub(super) type Facts = SmallVec<[Fact; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Place {
    Register(Gpr),
    /// By its distance from the CFA.
    Frame(i64),
    /// By its distance from a register that the CFA does not depend on.
    Stack(Gpr, i64),
}

/// Sorted. Most places hold nothing of interest and are left out.
pub(super) type State = SmallVec<[(Place, Fact); 2]>;

pub(super) fn merge(into: &mut State, from: &State) -> bool {
    let before = into.len();
    let mut at = 0;
    for item in from {
        while at < before && into[at] < *item {
            at += 1;
        }
        if into.get(at) != Some(item) && into.len() < MAX_FACTS {
            into.push(*item);
        }
    }
    if into.len() != before {
        into.sort();
    }
    into.len() != before
}

pub(super) fn held_in(place: Place, state: &State) -> impl Iterator<Item = Fact> {
    state
        .iter()
        .filter(move |(other, _)| *other == place)
        .map(|&(_, fact)| fact)
}

pub(super) fn survives_call(place: Place, fact: Fact) -> bool {
    match (place, fact) {
        // A callee that the compiler can see may be known to keep a table's address.
        (Place::Register(register), Fact::Table(_)) => register != Gpr::RAX,
        (Place::Register(register), _) => !Gprs::CALLER_SAVED.contains(register),
        _ => true,
    }
}
