//! Instructions, reduced to what moving them needs: length, control flow and address operands.

use iced_x86::{Code, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

use crate::ids::{Addr, Span};

#[derive(Clone, Copy, Debug)]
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
        matches!(self.flow, Flow::Nop | Flow::Breakpoint)
    }

    pub(crate) fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call(_) | Flow::IndirectCall)
    }

    pub(crate) fn is_trap(&self) -> bool {
        matches!(self.flow, Flow::Trap | Flow::Breakpoint)
    }

    /// Where a direct call or branch has its displacement, if that has 32 bits.
    pub(crate) fn displacement_offset(&self) -> Option<u8> {
        // Decoding refuses a short branch with enough prefixes to be this long.
        (self.length >= 5).then(|| self.length - 4)
    }

    /// The operands that hold, or may hold, an address.
    pub(crate) fn operands(&self) -> impl Iterator<Item = Field> {
        self.memory.into_iter().chain(self.immediate)
    }
}

/// Decodes one instruction after another. An invalid one counts as one byte.
pub(crate) struct Decoder<'code> {
    decoder: iced_x86::Decoder<'code>,
    current: iced_x86::Instruction,
    code: &'code [u8],
    /// The absolute values that count as addresses; empty in position-independent code.
    absolute: Span,
}

impl<'code> Decoder<'code> {
    pub(crate) fn new(code: &'code [u8], address: Addr, absolute: Span) -> Self {
        Self {
            decoder: iced_x86::Decoder::with_ip(64, code, address.0, DecoderOptions::NONE),
            current: iced_x86::Instruction::default(),
            code,
            absolute,
        }
    }

    fn flow(&self, position: usize) -> Flow {
        let raw = &self.current;
        let target = || Addr(raw.near_branch_target());
        match raw.flow_control() {
            _ if raw.is_invalid() || raw.memory_base() == Register::EIP => Flow::Invalid,
            FlowControl::Next => match raw.mnemonic() {
                Mnemonic::Nop => Flow::Nop,
                Mnemonic::Hlt => Flow::Trap,
                _ => Flow::Next,
            },
            FlowControl::Call if raw.is_call_near() => Flow::Call(target()),
            // `syscall` and its kin come back to the next instruction.
            FlowControl::Call => Flow::Next,
            FlowControl::IndirectCall => Flow::IndirectCall,
            FlowControl::IndirectBranch => Flow::IndirectJump,
            FlowControl::Return => Flow::Return,
            FlowControl::Exception => Flow::Trap,
            FlowControl::Interrupt if raw.code() == Code::Int3 => Flow::Breakpoint,
            FlowControl::Interrupt => Flow::Next,
            FlowControl::XbeginXabortXend => match raw.code() {
                Code::Xbegin_rel32 => Flow::Branch(Some(Condition::Transaction), target()),
                Code::Xbegin_rel16 => Flow::Invalid,
                _ => Flow::Next,
            },
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                let bytes = &self.code[position..position + raw.len()];
                let near = raw.is_jmp_near() || raw.is_jcc_near();
                let condition = match *bytes {
                    [.., opcode, _, _, _, _] if raw.is_jcc_near() => {
                        Some(Condition::Flags(opcode & 15))
                    }
                    _ if near => None,
                    [_, _, _, _, _, ..] | [] | [_] => return Flow::Invalid,
                    [.., 0xeb, _] => None,
                    [.., opcode @ 0x70..=0x7f, _] => Some(Condition::Flags(opcode & 15)),
                    [ref prefixes @ .., opcode, _] => Some(Condition::Counter {
                        opcode,
                        uses_ecx: prefixes.contains(&0x67),
                    }),
                };
                Flow::Branch(condition, target())
            }
        }
    }

    fn memory_field(&self) -> Option<Field> {
        let raw = &self.current;
        let target = Addr(raw.memory_displacement64());
        let relative = raw.memory_base() == Register::RIP;
        let absolute = || {
            self.absolute.contains(target)
                && raw.memory_displ_size() >= 4
                && !matches!(raw.segment_prefix(), Register::FS | Register::GS)
        };
        if !relative && !absolute() {
            return None;
        }
        let offsets = self.decoder.get_constant_offsets(raw);
        let has_register =
            raw.memory_base() != Register::None || raw.memory_index() != Register::None;
        Some(Field {
            target,
            offset: offsets.displacement_offset() as u8,
            kind: match offsets.displacement_size() {
                _ if relative => FieldKind::Relative,
                8 => FieldKind::Absolute64,
                _ => FieldKind::Absolute32,
            },
            usage: match raw.mnemonic() {
                _ if has_register && !relative => Usage::Indexed,
                Mnemonic::Lea => Usage::Value,
                _ => Usage::Access,
            },
        })
    }

    fn immediate_field(&self) -> Option<Field> {
        let raw = &self.current;
        let last = raw
            .op_count()
            .checked_sub(1)
            .filter(|_| !self.absolute.is_empty())?;
        let kind = match raw.op_kind(last) {
            OpKind::Immediate32 | OpKind::Immediate32to64 => FieldKind::Absolute32,
            OpKind::Immediate64 => FieldKind::Absolute64,
            _ => return None,
        };
        let target = Addr(raw.immediate(last));
        self.absolute.contains(target).then(|| Field {
            target,
            offset: self.decoder.get_constant_offsets(raw).immediate_offset() as u8,
            kind,
            usage: Usage::Value,
        })
    }
}

impl Iterator for Decoder<'_> {
    type Item = Instruction;

    fn next(&mut self) -> Option<Instruction> {
        if !self.decoder.can_decode() {
            return None;
        }
        let (address, position) = (Addr(self.decoder.ip()), self.decoder.position());
        self.decoder.decode_out(&mut self.current);
        let mut instruction = Instruction {
            address,
            length: self.current.len() as u8,
            flow: self.flow(position),
            memory: None,
            immediate: None,
        };
        match instruction.flow {
            Flow::Invalid => {
                instruction.length = 1;
                self.decoder.set_position(position + 1).ok()?;
                self.decoder.set_ip(instruction.end().0);
            }
            Flow::Next | Flow::IndirectCall | Flow::IndirectJump => {
                instruction.memory = self.memory_field();
                instruction.immediate = self.immediate_field();
            }
            _ => {}
        }
        Some(instruction)
    }
}
