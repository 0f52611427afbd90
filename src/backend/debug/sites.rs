//! Where the code of each inlined call lies, and which locations do not hold there.

use gimli::{Encoding, Operation, Range, X86_64};

use super::fragments::{Fragment, Ranges, merged};
use crate::format::elf::reader;
use crate::recover::FunctionIndex;

/// The DWARF numbers of `rbx`, `rbp`, `rsp` and `r12` to `r15`, as bits.
const KEPT_BY_CALLS: u16 = 0xf0c8;

/// `DW_OP_addr` alone is the place of a static variable. In a longer expression it may name code.
const PLAIN_ADDRESS_SIZE: usize = 9;

/// One copy of a call that is inlined.
pub(super) struct Site {
    /// The old call.
    pub(super) call: Range,
    pub(super) callee: FunctionIndex,
    /// From the callee's old code, starting with its entry.
    pub(super) fragments: Vec<Fragment>,
    /// By DWARF number, the registers that may not hold the callee's values.
    pub(super) displaced: u16,
}

/// New code that has overwritten what its function had in any register that calls do not keep, and
/// in the `spilt` ones.
#[derive(Clone, Copy)]
pub(super) struct Clobber {
    pub(super) code: Range,
    pub(super) spilt: u16,
}

/// By address.
#[derive(Default)]
pub(super) struct Clobbers(pub(super) Vec<Clobber>);

impl Site {
    /// The new code that comes from these old ranges, starting with where it is entered.
    pub(super) fn image(&self, old: &[Range]) -> Ranges {
        let clipped = || {
            (self.fragments.iter())
                .flat_map(|fragment| old.iter().filter_map(|&it| fragment.clip(it)))
        };
        let mut ranges = merged(clipped().map(|it| it.new));
        let entry = clipped().next().map_or(0, |it| it.new.begin);
        if let Some(first) = ranges
            .iter()
            .position(|it| it.begin <= entry && entry < it.end)
        {
            ranges[..=first].rotate_right(1);
        }
        ranges
    }

    /// Whether a location of the callee's says the same here, and in another unit.
    pub(super) fn keeps(&self, location: &[u8], encoding: Encoding) -> bool {
        use Operation::*;
        let differs = u32::from(self.displaced) | 1 << X86_64::RSP.0;
        let holds = |register: gimli::Register| {
            differs.unbounded_shr(register.0.into()) & 1 == 0 && register != X86_64::RA
        };
        let mut operations = gimli::Expression(reader(location)).operations(encoding);
        operations.all(|operation| match operation {
            Ok(Register { register }) => holds(register),
            Ok(RegisterOffset {
                register,
                base_type,
                ..
            }) => holds(register) && base_type.0 == 0,
            Ok(Address { .. }) => location.len() == PLAIN_ADDRESS_SIZE,
            Ok(Deref { base_type, .. }) => base_type.0 == 0,
            Ok(
                UnsignedConstant { .. }
                | SignedConstant { .. }
                | PlusConstant { .. }
                | ImplicitValue { .. }
                | Piece { .. }
                | StackValue
                | Pick { .. }
                | Drop
                | Swap
                | Rot
                | Plus
                | Minus
                | Mul
                | Div
                | Mod
                | Neg
                | Abs
                | And
                | Or
                | Xor
                | Not
                | Shl
                | Shr
                | Shra
                | Eq
                | Ne
                | Lt
                | Le
                | Gt
                | Ge,
            ) => true,
            _ => false,
        })
    }
}

impl Clobbers {
    pub(super) fn over(&self, code: Range) -> &[Clobber] {
        let rest = &self.0[self.0.partition_point(|it| it.code.end <= code.begin)..];
        &rest[..rest.partition_point(|it| it.code.begin < code.end)]
    }

    /// What is left of `code` for a location of the caller's.
    pub(super) fn spare(&self, code: Range, location: &[u8], encoding: Encoding) -> Ranges {
        let (clobbers, mut left, mut begin) = (self.over(code), Ranges::new(), code.begin);
        let needs = if clobbers.is_empty() {
            0
        } else {
            registers_of(location, encoding)
        };
        let is_volatile = needs & !u32::from(KEPT_BY_CALLS) != 0;
        for clobber in clobbers
            .iter()
            .filter(|it| is_volatile || needs & u32::from(it.spilt) != 0)
        {
            left.extend((begin < clobber.code.begin).then_some(Range {
                begin,
                end: clobber.code.begin,
            }));
            begin = clobber.code.end;
        }
        left.extend((begin < code.end).then_some(Range { begin, ..code }));
        left
    }
}

/// As bits by DWARF number. The highest stands for all from there on.
fn registers_of(location: &[u8], encoding: Encoding) -> u32 {
    let (mut operations, mut bits) = (gimli::Expression(reader(location)).operations(encoding), 0);
    while let Ok(Some(operation)) = operations.next() {
        if let Operation::Register { register } | Operation::RegisterOffset { register, .. } =
            operation
        {
            bits |= 1 << register.0.min(31);
        }
    }
    bits
}
