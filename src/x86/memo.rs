//! Remembers what the decoder said of each *form* of instruction, as asking again is slow.
//!
//! A form is all that decides an ordinary instruction's length and operation:
//!
//! ```text
//! [66, F2 or F3] [REX, of which only W counts] [0F] opcode, and the next byte
//! ```
//!
//! Of the next byte, the commonest opcodes use only some bits or none, which keeps the table of forms
//! within the cache. The rest names registers and constants. A program has a few thousand common forms. Instructions
//! with other prefixes or longer opcodes have no form, and are decoded every time.

use std::hint::select_unpredictable;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Prefix and W.
const KINDS: usize = 8;

/// The byte behind an opcode is rotated, so that its register field is on top and can be cut off.
const ROTATION: u32 = 2;
const ALL_BUT_THE_REGISTER: u8 = 0xc7_u8.rotate_left(ROTATION);
const SIB_WITHOUT_DISPLACEMENT: u8 = 0x04_u8.rotate_left(ROTATION);

/// The bits of the rotated byte that can bear on the operation.
const fn used_bits(is_escaped: bool, opcode: u8) -> u8 {
    const NO_OPERAND_BYTE: u8 = 0;
    match (is_escaped, opcode) {
        // push, pop, branches, calls, ret, int3 and moves of a constant
        (false, 0x50..=0x5f | 0x70..=0x7f | 0xb0..=0xbf | 0xc3 | 0xcc | 0xe8 | 0xe9 | 0xeb)
        | (true, 0x80..=0x8f) => NO_OPERAND_BYTE,
        // Arithmetic, test, xchg, mov and lea
        (false, 0x00..=0x3f) if opcode & 4 == 0 => ALL_BUT_THE_REGISTER,
        (false, 0x63 | 0x84..=0x8b | 0x8d) => ALL_BUT_THE_REGISTER,
        // Vector, conditional and widening moves
        (true, 0x10 | 0x11 | 0x28 | 0x29 | 0x40..=0x4f | 0xb6 | 0xb7 | 0xbe | 0xbf) => {
            ALL_BUT_THE_REGISTER
        }
        _ => u8::MAX,
    }
}

/// By escape and opcode, the number of the first form above its [`used_bits`]; and the number of
/// forms of one kind. With no numbers left out, the common forms take few cache lines.
const NUMBERING: ([u32; 512], usize) = {
    let (mut opcodes, mut forms, mut index) = ([0; 512], 0, 0);
    while index < opcodes.len() {
        let bits = used_bits(index >= 256, index as u8) as u32;
        opcodes[index] = forms << 8 | bits;
        forms += bits + 1;
        index += 1;
    }
    (opcodes, forms as usize)
};
static OPCODES: [u32; 512] = NUMBERING.0;
const FORM_BITS: u32 = 20;
const _: () = assert!(KINDS * NUMBERING.1 <= 1 << FORM_BITS);

#[derive(Clone, Copy)]
pub(super) struct Form {
    number: u32,
    is_escaped: bool,
    opcode: u8,
    /// 1 if a REX prefix makes this instruction longer than others of its form.
    pub(super) rex_size: u32,
}

impl Form {
    /// The form of the instruction that starts `code`, should that be whole and valid.
    #[inline(always)]
    pub(super) fn of(code: &[u8]) -> Option<Self> {
        Self::read(code).map(|(form, _)| form)
    }

    /// A number of 27 bits for the form and all that could name `rsp` or `rbp` as a base or a result.
    #[inline(always)]
    pub(super) fn with_registers(code: &[u8]) -> Option<u32> {
        Self::read(code).map(|(form, registers)| form.number | registers << FORM_BITS)
    }

    /// Also gives REX's R and B, whether the register field says 4, and the base in any SIB byte.
    #[inline(always)]
    fn read(code: &[u8]) -> Option<(Self, u32)> {
        let mut word = match code.first_chunk() {
            Some(bytes) => u64::from_le_bytes(*bytes),
            None => padded(code),
        };
        let mut prefix = 0;
        if let first @ (0x66 | 0xf2 | 0xf3) = word as u8 {
            (prefix, word) = (if first == 0x66 { 1 } else { first & 3 }, word >> 8);
        }
        let (has_rex, is_wide) = (word & 0xf0 == 0x40, word & 0xf8 == 0x48);
        let rex = select_unpredictable(has_rex, word as u32 & 5 | 8, 0);
        word = select_unpredictable(has_rex, word >> 8, word);
        let is_escaped = word as u8 == 0x0f;
        word = select_unpredictable(is_escaped, word >> 8, word);
        let kind = u32::from(prefix) << 1 | u32::from(is_wide);
        let (opcode, next) = (word as u8, (word >> 8) as u8);
        let entry = OPCODES[usize::from(is_escaped) << 8 | usize::from(opcode)];
        let (first, mask) = (entry >> 8, entry as u8);
        let used = next.rotate_left(ROTATION) & mask;
        let form = Self {
            number: kind * NUMBERING.1 as u32 + first + u32::from(used),
            is_escaped,
            opcode,
            rex_size: has_rex.into(),
        };
        let base = select_unpredictable((next & 7 == 4) & (mask != 0), (word >> 16) as u32 & 7, 0);
        let names_rsp = u32::from((next & 0x38 == 0x20) & (mask != 0));
        // A SIB byte without a base brings four more bytes.
        let has_no_base =
            (used & ALL_BUT_THE_REGISTER == SIB_WITHOUT_DISPLACEMENT) & ((word >> 16) & 7 == 5);
        (!has_no_base).then_some((form, rex | names_rsp << 1 | base << 4))
    }

    /// Whether more bytes or bits than the form's can change the operation.
    pub(super) fn is_ambiguous(self) -> bool {
        match (self.is_escaped, self.opcode) {
            // Longer opcodes, and moves of control and debug registers
            (true, opcode) => matches!(opcode, 0x0f | 0x38 | 0x3a | 0x20..=0x23),
            // Prefixes
            (_, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3) => true,
            // VEX, EVEX, XOP and REX2, and the no-op that REX makes an exchange
            (_, opcode) => matches!(opcode, 0x62 | 0x8f | 0xc4 | 0xc5 | 0xd5 | 0x90),
        }
    }
}

#[cold]
fn padded(code: &[u8]) -> u64 {
    (code.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// Facts about forms, as bits that are not all zero.
pub(super) struct Memo(LazyLock<Box<[AtomicU32]>>);

impl Memo {
    pub(super) const fn new() -> Self {
        // In a static, each page in use would fault twice: once when read, and again when written.
        Self(LazyLock::new(|| {
            (0..KINDS * NUMBERING.1)
                .map(|_| AtomicU32::new(0))
                .collect()
        }))
    }

    #[inline(always)]
    pub(super) fn recall(&self, form: Form) -> Option<u32> {
        Some(self.0[form.number as usize].load(Relaxed)).filter(|&facts| facts != 0)
    }

    /// `facts` must hold for every instruction of the form.
    pub(super) fn remember(&self, form: Form, facts: u32) {
        if !form.is_ambiguous() {
            self.0[form.number as usize].store(facts, Relaxed);
        }
    }
}

/// Code of each opcode and addressing mode, with seeded prefixes, registers and constants.
#[cfg(test)]
pub(super) fn examples() -> impl Iterator<Item = Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    let heads: [&[u8]; 6] = [&[], &[0x66], &[0xf2], &[0xf3], &[0x67], &[0x64]];
    let escapes: [&[u8]; 2] = [&[], &[0x0f]];
    let pairs = (0..=u16::MAX).filter(|pair| matches!(pair & 7, 0 | 4 | 5));
    let forms = pairs.flat_map(move |pair| escapes.map(|escape| (escape, pair)));
    forms.flat_map(move |(escape, pair)| {
        let prefix = heads[random.usize(..2 * heads.len()).saturating_sub(heads.len())];
        [
            0,
            random.u64(..),
            random.u64(..) & !7 | 5,
            0x40_1000,
            0x4010,
            1,
        ]
        .map(|constants| {
            let rex = [random.u8(0x40..0x50)];
            let rex = &rex[..usize::from(constants != 0)];
            [
                prefix,
                rex,
                escape,
                &pair.to_be_bytes(),
                &constants.to_le_bytes(),
                &[0; 4],
            ]
            .concat()
        })
    })
}
