//! Where a followed value is, and what it is.

use crate::base::ids::Addr;
use crate::x86::effects::{Gpr, Memory, Operand};

/// The base itself, or the word that is reached by loading from it at each offset of the path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub(super) base: Base,
    pub(super) path: Path,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Base {
    Register(Gpr),
    /// The address that the instruction itself names.
    Constant(Addr),
    /// A vector register, as if it were the address of its bytes.
    Vector(u8),
}

/// Two steps reach a field of an object whose pointer is in a variable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Path {
    offsets: [i32; 2],
    length: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Value {
    /// A code address plus an offset, which is `None` if it varies.
    Code(Subject, Option<i32>),
    /// The address of initialised data. With an index, the first element stands for all.
    Table { address: Addr, has_index: bool },
    /// The 32 bits at this address, which may be a distance to code.
    Distance(Addr),
    /// What gives this code address once the GOT's is added.
    CodeFromGot(Addr),
    /// The same for a table.
    TableFromGot(Addr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Subject {
    Address(Addr),
    /// Any of the addresses in the table from this word on.
    AnyFrom(Addr),
    /// That of the function in which following began.
    ReturnAddress,
}

impl Path {
    pub(super) fn is_empty(self) -> bool {
        self.length == 0
    }

    /// The path from a base at `offset` from which this one's base is stored.
    pub(super) fn behind(self, offset: i64) -> Option<Self> {
        (self.length < 2).then_some(Self {
            offsets: [offset.try_into().ok()?, self.offsets[0]],
            length: self.length + 1,
        })
    }

    /// The first offset, and the path from the word there.
    pub(super) fn split(self) -> Option<(i64, Self)> {
        let rest = Self {
            offsets: [self.offsets[1], 0],
            length: self.length.checked_sub(1)?,
        };
        Some((self.offsets[0].into(), rest))
    }
}

impl Place {
    pub(super) fn register(register: Gpr, path: Path) -> Self {
        Self {
            base: Base::Register(register),
            path,
        }
    }

    pub(super) fn is_base(&self, operand: Operand) -> bool {
        match (self.base, operand) {
            (Base::Register(own), Operand::Register(other)) => own == other,
            (Base::Constant(own), Operand::Constant(other)) => own.0 == other,
            _ => false,
        }
    }

    /// If `memory` counts from the base: by what constant, and whether a register is added too.
    pub(super) fn locate(&self, memory: Memory) -> Option<(i64, bool)> {
        let registers = [memory.base, memory.index];
        match self.base {
            Base::Register(own) => (registers.contains(&Some(own)))
                .then_some((memory.displacement, !registers.contains(&None))),
            Base::Vector(_) => None,
            Base::Constant(own) => {
                (own.0 == memory.displacement as u64).then_some((0, registers != [None; 2]))
            }
        }
    }
}

impl Value {
    /// The same for all values that a loop could step through.
    pub(super) fn sort(self) -> Self {
        match self {
            Self::Code(subject, _) => Self::Code(subject, None),
            Self::Table { .. } => Self::Table {
                address: Addr(0),
                has_index: false,
            },
            Self::Distance(_) => Self::Distance(Addr(0)),
            Self::CodeFromGot(_) => self,
            Self::TableFromGot(_) => Self::TableFromGot(Addr(0)),
        }
    }

    pub(super) fn table(self) -> Option<Addr> {
        match self {
            Self::Table { address, .. } | Self::TableFromGot(address) => Some(address),
            _ => None,
        }
    }

    pub(super) fn indexed(self, has_index: bool) -> Self {
        if has_index { self.plus(None) } else { self }
    }

    /// What it is once a constant, or else something unknown, has been added.
    pub(super) fn plus(self, amount: Option<i64>) -> Self {
        match (self, amount) {
            (Self::Code(subject, offset), _) => {
                let sum = || offset?.checked_add(amount?.try_into().ok()?);
                Self::Code(subject, sum())
            }
            (Self::Table { address, has_index }, _) => Self::Table {
                address: address.offset(amount.unwrap_or(0)),
                has_index: has_index || amount.is_none(),
            },
            (Self::CodeFromGot(address), None) => Self::Code(Subject::Address(address), Some(0)),
            (Self::TableFromGot(address), None) => Self::Table {
                address,
                has_index: false,
            },
            (Self::TableFromGot(address), Some(amount)) => {
                Self::TableFromGot(address.offset(amount))
            }
            (Self::Distance(_) | Self::CodeFromGot(_), _) => self,
        }
    }
}
