//! An instruction without its constants: where in its bytes they are, and what they mean.

use iced_x86::{Code, ConstantOffsets, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

use super::memo::{Form, Memo};
use super::{Condition, Field, FieldKind, Flow, Instruction, Usage};
use crate::base::ids::{Addr, Span};

/// Four bits for each of these, from the low end: the length, the kind of flow, the condition, the
/// memory operand's constant, its distance from the end and its usage, and the immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Template(u32);

mod kind {
    pub(super) const NEXT: u32 = 0;
    pub(super) const NOP: u32 = 1;
    pub(super) const CALL: u32 = 2;
    pub(super) const INDIRECT_CALL: u32 = 3;
    pub(super) const JUMP: u32 = 4;
    pub(super) const ON_FLAGS: u32 = 5;
    pub(super) const ON_COUNTER: u32 = 6;
    pub(super) const ON_ABORT: u32 = 7;
    pub(super) const INDIRECT_JUMP: u32 = 8;
    pub(super) const RETURN: u32 = 9;
    pub(super) const TRAP: u32 = 10;
    pub(super) const BREAKPOINT: u32 = 11;
    pub(super) const INVALID: u32 = 12;
}

/// How a constant that could be an address is stored.
mod constant {
    pub(super) const NONE: u32 = 0;
    pub(super) const RELATIVE: u32 = 1;
    pub(super) const SIGNED: u32 = 2;
    pub(super) const UNSIGNED: u32 = 3;
    pub(super) const WIDE: u32 = 4;
}

const USAGES: [Usage; 3] = [Usage::Value, Usage::Access, Usage::Indexed];
/// In a condition, beside the low bits of a `loop` or `jrcxz` opcode.
const USES_ECX: u8 = 4;

static TEMPLATES: Memo = Memo::new();

impl Template {
    /// That of the instruction that starts `code`, which must not be empty.
    #[inline(always)]
    pub(super) fn of(code: &[u8]) -> Self {
        let known =
            Form::of(code).and_then(|form| Some(Self(TEMPLATES.recall(form)? + form.rex_size)));
        match known {
            Some(template) if template.length() <= code.len() => template,
            _ => Self::learn(code),
        }
    }

    #[inline(never)]
    fn learn(code: &[u8]) -> Self {
        let template = Self::decode(code);
        if let Some(form) = Form::of(code).filter(|_| template.part(1) != kind::INVALID) {
            TEMPLATES.remember(form, template.0 - form.rex_size);
        }
        template
    }

    fn decode(code: &[u8]) -> Self {
        let mut decoder = iced_x86::Decoder::new(64, code, DecoderOptions::NONE);
        let raw = decoder.decode();
        let (kind, condition) = flow(&raw, &code[..raw.len()]);
        let length = if kind == kind::INVALID {
            1
        } else {
            raw.len() as u32
        };
        let [memory, distance, usage, immediate] = match kind {
            kind::NEXT | kind::INDIRECT_CALL | kind::INDIRECT_JUMP => {
                operands(&raw, &decoder.get_constant_offsets(&raw))
            }
            _ => [constant::NONE; 4],
        };
        let parts = [
            length,
            kind,
            condition.into(),
            memory,
            distance,
            usage,
            immediate,
        ];
        Self(parts.iter().rev().fold(0, |bits, part| bits << 4 | part))
    }

    fn part(self, index: u32) -> u32 {
        (self.0 >> (4 * index)) & 15
    }

    pub(super) fn length(self) -> usize {
        self.part(0) as usize
    }

    /// Whether it does more than go on to the next instruction, or may name an address.
    pub(super) fn is_notable(self, has_absolute_addresses: bool) -> bool {
        let has_constant = self.0 >> 12 != 0;
        (self.part(1) != kind::NEXT)
            | (self.part(3) == constant::RELATIVE)
            | (has_absolute_addresses & has_constant)
    }

    /// The instruction with these bytes. Absolute constants count as addresses within `absolute`.
    #[inline(always)]
    pub(super) fn filled(self, bytes: &[u8], address: Addr, absolute: Span) -> Instruction {
        let (length, end) = (bytes.len() as u8, address + bytes.len() as u64);
        let mut instruction = Instruction {
            address,
            length,
            flow: Flow::Next,
            memory: None,
            immediate: None,
        };
        if self.0 >> 4 == 0 {
            return instruction;
        }
        let target = || match (bytes.last_chunk(), bytes) {
            (Some(field), [_, _, _, _, _, ..]) => end.offset(i32::from_le_bytes(*field).into()),
            _ => end.offset((bytes[bytes.len() - 1] as i8).into()),
        };
        let condition = self.part(2) as u8;
        instruction.flow = match self.part(1) {
            kind::NEXT => Flow::Next,
            kind::NOP => Flow::Nop,
            kind::CALL => Flow::Call(target()),
            kind::INDIRECT_CALL => Flow::IndirectCall,
            kind::JUMP => Flow::Branch(None, target()),
            kind::ON_FLAGS => Flow::Branch(Some(Condition::Flags(condition)), target()),
            kind::ON_COUNTER => {
                let (opcode, uses_ecx) = (0xe0 | condition & 3, condition & USES_ECX != 0);
                Flow::Branch(Some(Condition::Counter { opcode, uses_ecx }), target())
            }
            kind::ON_ABORT => Flow::Branch(Some(Condition::Transaction), target()),
            kind::INDIRECT_JUMP => Flow::IndirectJump,
            kind::RETURN => Flow::Return,
            kind::TRAP => Flow::Trap,
            kind::BREAKPOINT => Flow::Breakpoint,
            _ => Flow::Invalid,
        };
        if self.0 >> 12 != 0 {
            let field = |constant, distance: u32, usage| {
                let offset = length - distance as u8;
                let (target, kind) = read(constant, &bytes[offset.into()..], end)?;
                (kind == FieldKind::Relative || absolute.contains(target)).then_some(Field {
                    target,
                    offset,
                    kind,
                    usage,
                })
            };
            instruction.memory = field(self.part(3), self.part(4), USAGES[self.part(5) as usize]);
            let immediate = self.part(6);
            let size = match immediate {
                constant::NONE => 0,
                constant::WIDE => 8,
                _ => 4,
            };
            instruction.immediate = field(immediate, size, Usage::Value);
        }
        instruction
    }
}

/// The constant that starts `bytes`, in an instruction that ends at `end`.
#[inline(always)]
fn read(constant: u32, bytes: &[u8], end: Addr) -> Option<(Addr, FieldKind)> {
    let word = i32::from_le_bytes(*bytes.first_chunk()?);
    Some(match constant {
        constant::RELATIVE => (end.offset(word.into()), FieldKind::Relative),
        constant::SIGNED => (Addr(0).offset(word.into()), FieldKind::Absolute32),
        constant::UNSIGNED => (Addr((word as u32).into()), FieldKind::Absolute32),
        _ => (
            Addr(u64::from_le_bytes(*bytes.first_chunk()?)),
            FieldKind::Absolute64,
        ),
    })
}

/// The kind of flow, and a branch's condition.
fn flow(raw: &iced_x86::Instruction, bytes: &[u8]) -> (u32, u8) {
    let kind = match raw.flow_control() {
        _ if raw.is_invalid() || raw.memory_base() == Register::EIP => kind::INVALID,
        FlowControl::Next => match raw.mnemonic() {
            Mnemonic::Nop => kind::NOP,
            Mnemonic::Hlt => kind::TRAP,
            _ => kind::NEXT,
        },
        FlowControl::Call if raw.is_call_near() => kind::CALL,
        // `syscall` and its kin come back to the next instruction.
        FlowControl::Call => kind::NEXT,
        FlowControl::IndirectCall => kind::INDIRECT_CALL,
        FlowControl::IndirectBranch => kind::INDIRECT_JUMP,
        FlowControl::Return => kind::RETURN,
        FlowControl::Exception => kind::TRAP,
        FlowControl::Interrupt if raw.code() == Code::Int3 => kind::BREAKPOINT,
        FlowControl::Interrupt => kind::NEXT,
        FlowControl::XbeginXabortXend => match raw.code() {
            Code::Xbegin_rel32 => kind::ON_ABORT,
            Code::Xbegin_rel16 => kind::INVALID,
            _ => kind::NEXT,
        },
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => match *bytes {
            [.., opcode, _, _, _, _] if raw.is_jcc_near() => return (kind::ON_FLAGS, opcode & 15),
            _ if raw.is_jmp_near() => kind::JUMP,
            // So many prefixes would make a short branch look like a near one.
            [_, _, _, _, _, ..] | [] | [_] => kind::INVALID,
            [.., 0xeb, _] => kind::JUMP,
            [.., opcode @ 0x70..=0x7f, _] => return (kind::ON_FLAGS, opcode & 15),
            [ref prefixes @ .., opcode, _] => {
                let size = if prefixes.contains(&0x67) {
                    USES_ECX
                } else {
                    0
                };
                return (kind::ON_COUNTER, opcode & 3 | size);
            }
        },
    };
    (kind, 0)
}

/// The last four parts of a template.
fn operands(raw: &iced_x86::Instruction, offsets: &ConstantOffsets) -> [u32; 4] {
    let immediate = match raw.op_count().checked_sub(1).map(|last| raw.op_kind(last)) {
        Some(OpKind::Immediate32) => constant::UNSIGNED,
        Some(OpKind::Immediate32to64) => constant::SIGNED,
        Some(OpKind::Immediate64) => constant::WIDE,
        _ => constant::NONE,
    };
    let is_in_thread = matches!(raw.segment_prefix(), Register::FS | Register::GS);
    let memory = match offsets.displacement_size() {
        _ if raw.memory_base() == Register::RIP => constant::RELATIVE,
        size if size < 4 || is_in_thread => return [constant::NONE, 0, 0, immediate],
        8 => constant::WIDE,
        // Only 32-bit addressing leaves the constant at its own size.
        _ if raw.memory_displ_size() == 4 => constant::UNSIGNED,
        _ => constant::SIGNED,
    };
    let has_register = raw.memory_base() != Register::None || raw.memory_index() != Register::None;
    let usage = match raw.mnemonic() {
        _ if has_register && memory != constant::RELATIVE => Usage::Indexed,
        Mnemonic::Lea => Usage::Value,
        _ => Usage::Access,
    };
    let distance = raw.len() - offsets.displacement_offset();
    [memory, distance as u32, usage as u32, immediate]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::memo::examples;

    #[test]
    fn a_remembered_form_decodes_as_the_full_decoder_has_it() {
        let (address, anywhere) = (Addr(0x40_0000), Span::new(Addr(0), Addr(u64::MAX)));
        for code in examples() {
            let template = Template::of(&code);
            assert_eq!(template, Template::decode(&code), "{code:x?}");
            let (bytes, cut) = (&code[..template.length()], template.length() - 1);
            if cut > 0 {
                assert_eq!(
                    Template::of(&code[..cut]),
                    Template::decode(&code[..cut]),
                    "{code:x?}"
                );
            }
            let own = template.filled(bytes, address, anywhere);
            let raw = iced_x86::Decoder::with_ip(64, &code, address.0, 0).decode();
            if let Flow::Call(target) | Flow::Branch(_, target) = own.flow {
                assert_eq!(target.0, raw.near_branch_target(), "{code:x?}");
            }
            if let Some(field) = own.memory {
                assert_eq!(field.target.0, raw.memory_displacement64(), "{code:x?}");
            }
            if let Some(field) = own.immediate {
                assert_eq!(
                    field.target.0,
                    raw.immediate(raw.op_count() - 1),
                    "{code:x?}"
                );
            }
        }
    }
}
