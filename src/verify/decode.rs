//! The verifier's own reading of instructions. It asks `iced-x86` about each one and shares only the
//! resulting types with the rewriter, so that a fault in one decoder cannot pass both sides.

use iced_x86::{
    Code, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register,
};

use crate::ids::{Addr, Span};
use crate::x86::{Condition, Field, FieldKind, Flow, Instruction, Usage};

pub(super) type Raw = iced_x86::Instruction;

/// Decodes one instruction after another. An invalid one counts as one byte.
pub(super) struct Decoder<'code> {
    inner: iced_x86::Decoder<'code>,
    code: &'code [u8],
    start: Addr,
    /// The constants that count as addresses; empty in position-independent code.
    absolute: Span,
    raw: Raw,
}

impl<'code> Decoder<'code> {
    pub(super) fn new(code: &'code [u8], start: Addr, absolute: Span) -> Self {
        Self {
            inner: iced_x86::Decoder::with_ip(64, code, start.0, DecoderOptions::NONE),
            code,
            start,
            absolute,
            raw: Raw::default(),
        }
    }

    /// Goes on at `address`, if that lies in its code.
    pub(super) fn seek(&mut self, address: Addr) -> bool {
        self.inner.set_ip(address.0);
        let offset = address - self.start;
        offset < self.code.len() as u64 && self.inner.set_position(offset as usize).is_ok()
    }

    /// All that is known of the instruction that was decoded last.
    pub(super) fn raw(&self) -> &Raw {
        &self.raw
    }

    /// The constant of the last instruction, if that loads one of 64 bits.
    pub(super) fn wide_constant(&self) -> Option<u64> {
        (self.raw.code() == Code::Mov_r64_imm64).then(|| self.raw.immediate64())
    }

    #[inline(always)]
    fn flow(&self) -> Flow {
        let raw = &self.raw;
        let target = || Addr(raw.near_branch64());
        match raw.flow_control() {
            _ if raw.memory_base() == Register::EIP => Flow::Invalid,
            FlowControl::Next if raw.mnemonic() == Mnemonic::Nop => Flow::Nop,
            FlowControl::Next if raw.code() == Code::Hlt => Flow::Trap,
            FlowControl::Next => Flow::Next,
            FlowControl::Call if raw.is_call_near() => Flow::Call(target()),
            FlowControl::IndirectCall => Flow::IndirectCall,
            FlowControl::IndirectBranch => Flow::IndirectJump,
            FlowControl::Return => Flow::Return,
            FlowControl::Exception if raw.is_invalid() => Flow::Invalid,
            FlowControl::Exception => Flow::Trap,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => self.branch(),
            _ => match raw.code() {
                Code::Int3 => Flow::Breakpoint,
                Code::Xbegin_rel32 => Flow::Branch(Some(Condition::Transaction), target()),
                Code::Xbegin_rel16 => Flow::Invalid,
                _ => Flow::Next,
            },
        }
    }

    fn branch(&self) -> Flow {
        let raw = &self.raw;
        let condition = if raw.len() >= 5 && !raw.is_jmp_near() && !raw.is_jcc_near() {
            // A branch's length tells the size of its displacement.
            return Flow::Invalid;
        } else if raw.is_jmp_short_or_near() {
            None
        } else if raw.is_jcc_short_or_near() {
            Some(Condition::Flags(raw.condition_code() as u8 - 1))
        } else {
            let bytes = &self.code[(raw.ip() - self.start.0) as usize..][..raw.len() - 1];
            bytes
                .split_last()
                .map(|(&opcode, prefixes)| Condition::Counter {
                    opcode,
                    uses_ecx: prefixes.contains(&0x67),
                })
        };
        Flow::Branch(condition, Addr(raw.near_branch64()))
    }

    fn memory(&self) -> Option<Field> {
        let raw = &self.raw;
        let target = Addr(raw.memory_displacement64());
        let is_relative = raw.memory_base() == Register::RIP;
        let is_in_thread = matches!(raw.segment_prefix(), Register::FS | Register::GS);
        if !is_relative && (is_in_thread || !self.absolute.contains(target)) {
            return None;
        }
        let offsets = self.inner.get_constant_offsets(raw);
        let kind = match offsets.displacement_size() {
            _ if is_relative => FieldKind::Relative,
            4 => FieldKind::Absolute32,
            8 => FieldKind::Absolute64,
            _ => return None,
        };
        let registers = [raw.memory_base(), raw.memory_index()];
        let usage = match raw.mnemonic() {
            _ if !is_relative && registers != [Register::None; 2] => Usage::Indexed,
            Mnemonic::Lea => Usage::Value,
            _ => Usage::Access,
        };
        Some(Field {
            target,
            offset: offsets.displacement_offset() as u8,
            kind,
            usage,
        })
    }

    fn immediate(&self) -> Option<Field> {
        let raw = &self.raw;
        let last = raw.op_count().checked_sub(1)?;
        let (kind, size) = match raw.op_kind(last) {
            OpKind::Immediate32 | OpKind::Immediate32to64 => (FieldKind::Absolute32, 4),
            OpKind::Immediate64 => (FieldKind::Absolute64, 8),
            _ => return None,
        };
        let target = Addr(raw.immediate(last));
        self.absolute.contains(target).then_some(Field {
            target,
            offset: raw.len() as u8 - size,
            kind,
            usage: Usage::Value,
        })
    }
}

impl Iterator for Decoder<'_> {
    type Item = Instruction;

    #[inline(always)]
    fn next(&mut self) -> Option<Instruction> {
        if !self.inner.can_decode() {
            return None;
        }
        self.inner.decode_out(&mut self.raw);
        let mut instruction = Instruction {
            address: Addr(self.raw.ip()),
            length: self.raw.len() as u8,
            flow: self.flow(),
            memory: None,
            immediate: None,
        };
        match instruction.flow {
            Flow::Invalid => {
                instruction.length = 1;
                let position = (instruction.end() - self.start) as usize;
                self.inner.set_ip(instruction.end().0);
                self.inner.set_position(position).ok()?;
            }
            Flow::Next | Flow::IndirectCall | Flow::IndirectJump => {
                if !self.absolute.is_empty() {
                    (instruction.memory, instruction.immediate) = (self.memory(), self.immediate());
                } else if self.raw.memory_base() == Register::RIP {
                    instruction.memory = self.memory();
                }
            }
            _ => {}
        }
        Some(instruction)
    }
}

/// Whether one branch is taken just when the other is not.
pub(super) fn are_opposite(one: Condition, other: Condition) -> bool {
    // The processor numbers each condition next to its negation.
    matches!((one, other), (Condition::Flags(a), Condition::Flags(b)) if a != b && a / 2 == b / 2)
}

/// Whether the instruction jumps or calls through a pointer at a place that counts from its end.
pub(super) fn goes_through_slot(raw: &Raw) -> bool {
    matches!(raw.code(), Code::Jmp_rm64 | Code::Call_rm64)
        && raw.memory_base() == Register::RIP
        && raw.segment_prefix() == Register::None
}

pub(super) fn is_plain_return(raw: &Raw) -> bool {
    raw.code() == Code::Retnq
}

/// Whether the instruction does the same with one word more or less on the stack.
pub(super) fn ignores_the_stack(raw: &Raw) -> bool {
    use Mnemonic::{Hlt, Incsspd, Incsspq, Rdsspd, Rdsspq};
    let goes_on = matches!(
        raw.flow_control(),
        FlowControl::Next | FlowControl::ConditionalBranch
    );
    let mut factory = InstructionInfoFactory::new();
    let mut registers = factory.info(raw).used_registers().iter();
    goes_on
        && !matches!(raw.mnemonic(), Hlt | Incsspd | Incsspq | Rdsspd | Rdsspq)
        && registers.all(|used| used.register().full_register() != Register::RSP)
}
