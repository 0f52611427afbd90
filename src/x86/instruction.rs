//! Instructions, reduced to what moving them needs: length, control flow and address operands.

use crate::base::ids::{Addr, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Instruction {
    pub(crate) address: Addr,
    pub(crate) length: u8,
    pub(crate) flow: Flow,
    /// The address in its memory operand, if it names one.
    pub(crate) memory: Option<Field>,
    /// An immediate that could be an address; only in fixed-address files.
    pub(crate) immediate: Option<Field>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    Nop,
    Call(Addr),
    IndirectCall,
    /// A direct jump, conditional or not.
    Branch(Option<Condition>, Addr),
    IndirectJump,
    Return,
    /// `ud2` or `hlt`. Only a signal handler could go on behind it.
    Trap,
    /// `int3`: a trap that also serves as padding.
    Breakpoint,
    /// Not an instruction that we know or can move.
    Invalid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// The low four bits of a `jcc` opcode.
    Flags(u8),
    /// `jrcxz` and the `loop`s, which have no inverse and reach only 127 bytes.
    Counter { opcode: u8, uses_ecx: bool },
    /// `xbegin`, which branches when its transaction aborts.
    Transaction,
}

/// Bytes of an instruction that hold an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub(crate) target: Addr,
    /// From the instruction's start.
    pub(crate) offset: u8,
    pub(crate) kind: FieldKind,
    pub(crate) usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FieldKind {
    /// 32 bits that count from the instruction's end.
    Relative,
    Absolute32,
    Absolute64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    /// The address itself is the result: `lea` or an immediate.
    Value,
    /// Memory at the address is read or written.
    Access,
    /// Memory at the address plus a register is read or written.
    Indexed,
}

impl Flow {
    pub(crate) fn is_padding(self) -> bool {
        matches!(self, Flow::Nop | Flow::Breakpoint)
    }

    pub(crate) fn is_call(self) -> bool {
        matches!(self, Flow::Call(_) | Flow::IndirectCall)
    }

    pub(crate) fn is_trap(self) -> bool {
        matches!(self, Flow::Trap | Flow::Breakpoint)
    }

    /// Whether the next instruction in memory can never follow this one.
    pub(crate) fn is_barrier(self) -> bool {
        matches!(
            self,
            Flow::Branch(None, _) | Flow::IndirectJump | Flow::Return
        )
    }
}

impl Condition {
    pub(crate) fn inverted(self) -> Option<Self> {
        match self {
            Self::Flags(code) => Some(Self::Flags(code ^ 1)),
            Self::Counter { .. } | Self::Transaction => None,
        }
    }
}

impl Instruction {
    pub(crate) fn end(&self) -> Addr {
        self.address + u64::from(self.length)
    }

    pub(crate) fn span(&self) -> Span {
        Span::new(self.address, self.end())
    }

    pub(crate) fn is_padding(&self) -> bool {
        self.flow.is_padding()
    }

    pub(crate) fn is_call(&self) -> bool {
        self.flow.is_call()
    }

    pub(crate) fn is_trap(&self) -> bool {
        self.flow.is_trap()
    }

    /// Where a direct call or branch has its displacement, if that has 32 bits.
    pub(crate) fn displacement_offset(&self) -> Option<u8> {
        // Decoding refuses a short branch with enough prefixes to be this long.
        (self.length >= 5).then(|| self.length - 4)
    }

    /// The operands that hold, or may hold, an address.
    #[inline(always)]
    pub(crate) fn operands(&self) -> impl Iterator<Item = Field> + use<> {
        self.memory.into_iter().chain(self.immediate)
    }
}
