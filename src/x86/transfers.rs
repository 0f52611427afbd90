//! Where straight code has calls and other transfers, and what it ends with that fuses with a branch.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};
use smallvec::SmallVec;

use super::Condition;

#[derive(Default)]
pub(crate) struct Transfers {
    /// Of calls, returns and indirect jumps.
    pub(crate) offsets: SmallVec<[Range<u32>; 2]>,
    last: Instruction,
}

impl Transfers {
    pub(crate) fn of(code: &[u8]) -> Self {
        use FlowControl::{Call, IndirectBranch, IndirectCall, Return};
        let mut found = Self::default();
        let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
        while decoder.can_decode() {
            decoder.decode_out(&mut found.last);
            if let Call | IndirectCall | IndirectBranch | Return = found.last.flow_control() {
                (found.offsets).push(found.last.ip32()..found.last.next_ip32());
            }
        }
        found
    }

    /// The size of the last instruction if Intel's Skylake runs it as one with such a branch, or else 0.
    pub(crate) fn fused_size(&self, condition: Option<Condition>) -> usize {
        use Mnemonic::{Add, And, Cmp, Dec, Inc, Sub, Test};
        let Some(Condition::Flags(code)) = condition else {
            return 0;
        };
        let last = &self.last;
        let (on_carry, on_result) = (matches!(code, 2 | 3 | 6 | 7), matches!(code, 4 | 5 | 12..));
        let in_memory = last.op0_kind() == OpKind::Memory;
        let keeps_apart =
            last.is_ip_rel_memory_operand() || in_memory && last.op1_kind() != OpKind::Register;
        let fuses = match last.mnemonic() {
            Test => true,
            Cmp => on_carry || on_result,
            _ if in_memory => false,
            And => true,
            Add | Sub => on_carry || on_result,
            Inc | Dec => on_result,
            _ => false,
        };
        if fuses && !keeps_apart { last.len() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_fuses_depends_on_operands_and_condition() {
        // For jo, jb, je, js and jl.
        let fused = |code: &[u8]| {
            [0, 2, 4, 8, 12].map(|it| Transfers::of(code).fused_size(Some(Condition::Flags(it))))
        };
        assert_eq!(fused(&[0x85, 0xc0]), [2; 5], "test %eax,%eax");
        assert_eq!(fused(&[0x83, 0xf8, 1]), [0, 3, 3, 0, 3], "cmp $1,%eax");
        assert_eq!(fused(&[0x39, 0x07]), [0, 2, 2, 0, 2], "cmp %eax,(%rdi)");
        assert_eq!(fused(&[0xff, 0xc8]), [0, 0, 2, 0, 2], "dec %eax");
        assert_eq!(fused(&[0x83, 0x3f, 1]), [0; 5], "cmpl $1,(%rdi)");
        assert_eq!(fused(&[0x01, 0x07]), [0; 5], "add %eax,(%rdi)");
        assert_eq!(fused(&[0x3b, 5, 0, 0, 0, 0]), [0; 5], "cmp 0(%rip),%eax");
        assert_eq!(
            fused(&[0x85, 0xc0, 0x89, 0xc1]),
            [0; 5],
            "a move comes last"
        );
    }
}
