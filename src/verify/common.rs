//! The commonest instructions, read straight from the processor manual's opcode map. Asking
//! `iced-x86` about each of them would take most of the verifier's time.

use crate::base::ids::{Addr, Span};
use crate::x86::{Condition, Field, FieldKind, Flow, Instruction, Usage};

/// The low bits of an entry are the size of the immediate.
const IMMEDIATE: u8 = 7;
const KNOWN: u8 = 8;
/// A ModRM byte follows the opcode.
const MODRM: u8 = 16;
/// The operation, or its length, depends on more than the opcode.
const SPECIAL: u8 = 32;

/// The one-byte opcodes, and then those behind `0F`.
static OPCODES: [u8; 512] = {
    let (mut table, mut opcode) = ([0; 512], 0);
    while opcode < table.len() {
        table[opcode] = match opcode {
            0x00..=0x3f if opcode & 7 < 4 => KNOWN | MODRM,
            0x00..=0x3f if opcode & 7 == 4 => KNOWN | 1,
            0x00..=0x3f if opcode & 7 == 5 => KNOWN | 4,
            0x50..=0x5f | 0x98 | 0x99 => KNOWN,
            0x63 | 0x84..=0x8b | 0xd0..=0xd3 => KNOWN | MODRM,
            0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => KNOWN | MODRM | 1,
            0x69 | 0x81 => KNOWN | MODRM | 4,
            0xa8 | 0xb0..=0xb7 => KNOWN | 1,
            0xa9 => KNOWN | 4,
            0x110
            | 0x111
            | 0x128
            | 0x129
            | 0x140..=0x14f
            | 0x157
            | 0x190..=0x19f
            | 0x1af
            | 0x1b6
            | 0x1b7
            | 0x1be
            | 0x1bf => KNOWN | MODRM,
            0xc3 | 0xcc => KNOWN | SPECIAL,
            0x70..=0x7f | 0xeb => KNOWN | SPECIAL | 1,
            0xb8..=0xbf | 0xe8 | 0xe9 | 0x180..=0x18f => KNOWN | SPECIAL | 4,
            0x8d | 0xff | 0x11f => KNOWN | SPECIAL | MODRM,
            0xc6 | 0xf6 => KNOWN | SPECIAL | MODRM | 1,
            0xc7 | 0xf7 => KNOWN | SPECIAL | MODRM | 4,
            _ => 0,
        };
        opcode += 1;
    }
    table
};

/// The instruction that starts `code`, if it is one of those and has no prefix but REX. One with a
/// constant in `absolute` is not.
#[inline(always)]
pub(super) fn read(code: &[u8; 16], address: Addr, absolute: Span) -> Option<Instruction> {
    let rex = usize::from(code[0] & 0xf0 == 0x40);
    let escape = usize::from(code[rex] == 0x0f);
    let opcode = escape << 8 | usize::from(code[rex + escape]);
    let entry = OPCODES[opcode];
    if entry & KNOWN == 0 {
        return None;
    }
    let after = rex + escape + 1;
    let (modrm, sib) = (code[after], code[after + 1]);
    let (mode, has_modrm) = (modrm >> 6, entry & MODRM != 0);
    let has_sib = has_modrm & (mode != 3) & (modrm & 7 == 4);
    let is_relative = has_modrm & (modrm & 0xc7 == 5);
    let is_long = is_relative | has_modrm & (mode == 2) | has_sib & (mode == 0) & (sib & 7 == 5);
    let displacement = after + usize::from(has_modrm) + usize::from(has_sib);
    let immediate = displacement + 4 * usize::from(is_long) + usize::from(has_modrm & (mode == 1));
    let size = usize::from(entry & IMMEDIATE);
    let end = address + (immediate + size) as u64;
    let word = |at: usize| i32::from_le_bytes([0, 1, 2, 3].map(|byte| code[(at + byte) & 15]));

    let mut flow = Flow::Next;
    if entry & SPECIAL != 0 {
        let target = end.offset(if size == 1 {
            (code[immediate & 15] as i8).into()
        } else {
            word(immediate).into()
        });
        flow = match (opcode, modrm >> 3 & 7) {
            (0x8d, _) if mode != 3 => Flow::Next,
            (0xc6 | 0xc7 | 0xf6 | 0xf7, 0) | (0xff, 0 | 1 | 6) => Flow::Next,
            (0xb8..=0xbf, _) if code[0] & 0xf8 != 0x48 => Flow::Next,
            (0xff, 2) => Flow::IndirectCall,
            (0xff, 4) => Flow::IndirectJump,
            _ if rex != 0 => return None,
            (0x11f, 0) if !is_relative => Flow::Nop,
            (0xe8, _) => Flow::Call(target),
            (0xe9 | 0xeb, _) => Flow::Branch(None, target),
            (0x70..=0x7f | 0x180..=0x18f, _) => {
                Flow::Branch(Some(Condition::Flags(opcode as u8 & 15)), target)
            }
            (0xc3, _) => Flow::Return,
            (0xcc, _) => Flow::Breakpoint,
            _ => return None,
        };
    }
    if !absolute.is_empty() {
        let is_address = |at| {
            [word(at) as u32 as u64, word(at) as u64]
                .iter()
                .any(|&it| absolute.contains(Addr(it)))
        };
        if is_long && !is_relative && is_address(displacement) || size == 4 && is_address(immediate)
        {
            return None;
        }
    }
    Some(Instruction {
        address,
        length: (immediate + size) as u8,
        flow,
        memory: is_relative.then(|| Field {
            target: end.offset(word(displacement).into()),
            offset: displacement as u8,
            kind: FieldKind::Relative,
            usage: if opcode == 0x8d {
                Usage::Value
            } else {
                Usage::Access
            },
        }),
        immediate: None,
    })
}

/// For each opcode: which values of the register field make it plain, and with which prefixes. From
/// the lowest, those bits stand for none, `66`, `F3` and `F2`.
static PLAIN: [(u8, u8); 512] = {
    let (mut table, mut opcode) = ([(0, 0); 512], 0);
    while opcode < table.len() {
        let entry = OPCODES[opcode];
        // With 66, an immediate of four bytes has two.
        let usual = if entry & IMMEDIATE == 4 { 1 } else { 3 };
        table[opcode] = match opcode {
            0x110 | 0x111 => (u8::MAX, 15),
            0x16c | 0x16e | 0x174 | 0x176 | 0x1d4 | 0x1d6 | 0x1eb | 0x1ef | 0x1fe => (u8::MAX, 2),
            0x16f | 0x17e | 0x17f => (u8::MAX, 6),
            0x8d | 0xb8..=0xbf => (u8::MAX, usual),
            0xc6 | 0xc7 | 0xf6 | 0xf7 => (1, usual),
            0xff => (0b0100_0011, usual),
            _ if entry & (KNOWN | SPECIAL) == KNOWN => (u8::MAX, usual),
            _ => (0, 0),
        };
        opcode += 1;
    }
    table
};

/// For each ModRM byte, how many bytes it comes to with its SIB byte and displacement.
static OPERAND_SIZES: [u8; 256] = {
    let (mut table, mut modrm) = ([0; 256], 0);
    while modrm < table.len() {
        let has_sib = modrm < 0xc0 && modrm & 7 == 4;
        table[modrm] = 1 + has_sib as u8 + [0, 1, 4, 0][modrm >> 6];
        modrm += 1;
    }
    table
};

/// The length of the instruction that starts `code`, if it is seen at a glance to be *plain*: to name
/// no address and to go on to the next. It makes hardly a decision, since most instructions are.
#[inline(always)]
pub(super) fn plain_length(code: &[u8; 16], has_absolute_addresses: bool) -> Option<usize> {
    let mut word = u64::from_le_bytes(*code.first_chunk()?);
    let (mut length, mut prefix_bit) = (1, 1);
    if let prefix @ (0x66 | 0xf2 | 0xf3) = word as u8 {
        prefix_bit = [8, 4, 2][usize::from(prefix & 1) + 2 * usize::from(prefix == 0x66)];
        (length, word) = (2, word >> 8);
    }
    let (rex, is_wide) = (u32::from(word & 0xf0 == 0x40), word & 0xf8 == 0x48);
    word >>= 8 * rex;
    let escape = u32::from(word as u8 == 0x0f);
    word >>= 8 * escape;
    let (opcode, modrm) = (
        (escape as usize) << 8 | usize::from(word as u8),
        (word >> 8) as u8,
    );
    let (entry, (fields, prefixes)) = (OPCODES[opcode], PLAIN[opcode]);
    let has_modrm = (entry & MODRM != 0) | (escape != 0);
    let operand = OPERAND_SIZES[usize::from(modrm)] * u8::from(has_modrm);
    length += (rex + escape) as usize + usize::from(operand + (entry & IMMEDIATE));

    let has_no_base = (modrm & 0xc7 == 5) | (modrm & 0xc7 == 4) & ((word >> 16) & 7 == 5);
    let is_odd = has_modrm & has_no_base
        | (opcode == 0x8d) & (modrm >= 0xc0)
        | (opcode & !7 == 0xb8) & is_wide
        | has_absolute_addresses & ((operand >= 5) | (entry & IMMEDIATE == 4));
    let is_listed = (fields >> (modrm >> 3 & 7) & 1 != 0) & (prefixes & prefix_bit != 0);
    (is_listed & !is_odd).then_some(length)
}
