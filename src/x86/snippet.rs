//! Instructions of our own making, as far as they depend on no address.

use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::stack::Spills;
use crate::base::ids::OutAddr;

#[derive(Clone, Debug, Default)]
pub(crate) struct Snippet {
    /// With zeros for the displacements.
    pub(crate) bytes: SmallVec<[u8; 16]>,
    pub(crate) displacements: SmallVec<[Displacement; 1]>,
    /// From each of these offsets on, the stack pointer is so many bytes below the program's.
    pub(crate) depths: ThinVec<(u32, i32)>,
    /// From each of these offsets on, up to the next such change in its copy, so much is spilt.
    pub(crate) spills: ThinVec<(u32, Spills)>,
}

/// 32 bits that count from `end`, the end of their instruction, which is `rest` bytes behind them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Displacement {
    pub(crate) end: u32,
    pub(crate) rest: u8,
    pub(crate) aim: Aim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Aim {
    Fixed(OutAddr),
    /// So many bytes into the counters, whose address is known only once the code is placed.
    Counters(u32),
    /// The start of the function's copy with this index.
    Copy(u32),
    /// The profile's target with this number or, if its function does not move, the next instruction.
    PrefetchTarget(u32),
    /// Where a function takes over from an inlined part of it, by the number of the side exit.
    SideEntry(u32),
}

impl Snippet {
    /// An instruction that ends in its displacement.
    pub(crate) fn aimed(opcode: &[u8], aim: Aim) -> Self {
        let mut snippet = Self::default();
        snippet.bytes.extend_from_slice(opcode);
        snippet.push_displacement(aim, 0);
        snippet
    }

    pub(super) fn push_displacement(&mut self, aim: Aim, rest: u8) {
        self.bytes.extend([0; 4]);
        let end = self.bytes.len() as u32 + u32::from(rest);
        self.displacements.push(Displacement { end, rest, aim });
    }
}
