//! The verifier's own reading of instructions. It shares only the resulting
//! types with the rewriter, so that a fault in one decoder cannot pass both sides.

use iced_x86::{
    Code, DecoderOptions, FlowControl, InstructionInfoFactory, InstructionInfoOptions, Mnemonic,
    OpAccess, OpKind, Register,
};

use super::common;
use crate::base::ids::{Addr, Span};
use crate::x86::{Condition, Field, FieldKind, Flow, Instruction, Usage};

pub(super) type Raw = iced_x86::Instruction;

pub(super) const CALLEE_SAVED: [Register; 6] = [
    Register::RBX,
    Register::RBP,
    Register::R12,
    Register::R13,
    Register::R14,
    Register::R15,
];

/// Decodes one instruction after another. An invalid one counts as one byte.
pub(super) struct Decoder<'code> {
    code: &'code [u8],
    address: Addr,
    /// The constants that count as addresses; empty in position-independent code.
    absolute: Span,
}

impl<'code> Decoder<'code> {
    pub(super) fn new(code: &'code [u8], address: Addr, absolute: Span) -> Self {
        Self {
            code,
            address,
            absolute,
        }
    }

    /// Goes past the next instruction if it is a plain one, which names no address and goes on to the
    /// next. Some of those it leaves to `next`.
    #[inline(always)]
    pub(super) fn next_plain(&mut self) -> Option<(Addr, &'code [u8])> {
        let length = common::plain_length(self.code.first_chunk()?, !self.absolute.is_empty())?;
        let next = self.address + length as u64;
        Some((
            std::mem::replace(&mut self.address, next),
            self.code.split_off(..length)?,
        ))
    }
}

impl Iterator for Decoder<'_> {
    type Item = Instruction;

    #[inline(always)]
    fn next(&mut self) -> Option<Instruction> {
        let common = (self.code.first_chunk())
            .and_then(|code| common::read(code, self.address, self.absolute));
        let instruction = match common {
            Some(instruction) => instruction,
            None if self.code.is_empty() => return None,
            None => read_any(self.code, self.address, self.absolute),
        };
        self.code = &self.code[instruction.length.into()..];
        self.address = instruction.end();
        Some(instruction)
    }
}

/// All that is known of the instruction that starts `code`.
pub(super) fn raw(code: &[u8], address: Addr) -> Raw {
    iced_x86::Decoder::with_ip(64, code, address.0, DecoderOptions::NONE).decode()
}

#[inline(never)]
fn read_any(code: &[u8], address: Addr, absolute: Span) -> Instruction {
    // Most that come here are the last of their function.
    let mut padded = [0; 16];
    if let Some(start) = padded.get_mut(..code.len()) {
        start.copy_from_slice(code);
        if let Some(common) = common::read(&padded, address, absolute)
            .filter(|it| usize::from(it.length) <= code.len())
        {
            return common;
        }
    }
    Full::new(code, address, absolute).instruction()
}

struct Full<'code> {
    inner: iced_x86::Decoder<'code>,
    code: &'code [u8],
    absolute: Span,
    raw: Raw,
}

impl<'code> Full<'code> {
    fn new(code: &'code [u8], address: Addr, absolute: Span) -> Self {
        let mut inner = iced_x86::Decoder::with_ip(64, code, address.0, DecoderOptions::NONE);
        let raw = inner.decode();
        Self {
            inner,
            code,
            absolute,
            raw,
        }
    }

    fn instruction(&self) -> Instruction {
        let flow = self.flow();
        let has_operands = matches!(flow, Flow::Next | Flow::IndirectCall | Flow::IndirectJump);
        Instruction {
            address: Addr(self.raw.ip()),
            length: if flow == Flow::Invalid {
                1
            } else {
                self.raw.len() as u8
            },
            flow,
            memory: self.memory().filter(|_| has_operands),
            immediate: self.immediate().filter(|_| has_operands),
        }
    }

    fn flow(&self) -> Flow {
        let raw = &self.raw;
        let target = || Addr(raw.near_branch64());
        match raw.flow_control() {
            _ if raw.memory_base() == Register::EIP => Flow::Invalid,
            FlowControl::Next if raw.mnemonic() == Mnemonic::Nop => Flow::Nop,
            FlowControl::Next if prefetch_aim(self.code, Addr(raw.ip())).is_some() => Flow::Nop,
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
            let bytes = &self.code[..raw.len() - 1];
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

/// Whether the instruction may change any part of a 64-bit register.
pub(super) fn overwrites(
    factory: &mut InstructionInfoFactory,
    raw: &Raw,
    register: Register,
) -> bool {
    let info = factory.info_options(raw, InstructionInfoOptions::NO_MEMORY_USAGE);
    let mut used = info.used_registers().iter();
    used.any(|it| {
        it.register().full_register() == register
            && !matches!(it.access(), OpAccess::Read | OpAccess::CondRead)
    })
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

/// What the instruction at `address` aims at, if it is `prefetchit0` or `prefetchit1`. Those change
/// nothing but the caches and cannot fault, so they count as no-ops.
pub(super) fn prefetch_aim(code: &[u8], address: Addr) -> Option<Addr> {
    let &[0x0f, 0x18, 0x35 | 0x3d, a, b, c, d, ..] = code else {
        return None;
    };
    Some((address + 7).offset(i32::from_le_bytes([a, b, c, d]).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commonest_instructions_read_as_the_full_decoder_has_them() {
        let (mut random, mut known, mut plain) = (fastrand::Rng::with_seed(1), 0, 0);
        for pair in 0..=u16::MAX {
            for escape in [&[][..], &[], &[], &[0x0f], &[0x0f], &[0x0f]] {
                let prefix = [&[0x66][..], &[0xf2], &[0xf3], &[], &[], &[]][random.usize(..6)];
                let rex = &[random.u8(0x40..0x50)][..random.usize(..2)];
                let tail = [random.u64(..), 0x40_1000 << (8 * random.u8(..3))][random.usize(..2)];
                let code = [
                    prefix,
                    rex,
                    escape,
                    &pair.to_be_bytes(),
                    &tail.to_le_bytes(),
                    &[0; 6],
                ]
                .concat();
                let (address, absolute) = (
                    Addr(0x1000),
                    Span::sized(Addr(0x40_0000), random.u64(..2) << 20),
                );
                let (start, full) = (
                    code.first_chunk().unwrap(),
                    Full::new(&code, address, absolute).instruction(),
                );
                if let Some(found) = common::read(start, address, absolute) {
                    assert_eq!(found, full, "{code:x?}");
                    known += 1;
                }
                if let Some(length) = common::plain_length(start, !absolute.is_empty()) {
                    assert_eq!(
                        (length, Flow::Next, None),
                        (full.length.into(), full.flow, full.operands().next()),
                        "{code:x?}"
                    );
                    plain += 1;
                }
            }
        }
        assert!(known > 40_000 && plain > 40_000, "{known} {plain}");
    }
}
