//! Remembers what the decoder said of each *form* of instruction, as asking again is slow.
//!
//! A form is all that decides an ordinary instruction's length and operation:
//!
//! ```text
//! [66, F2 or F3] [REX, of which only W counts] [0F] opcode, and the next byte
//! ```
//!
//! The rest names registers and constants. A program has a few thousand common forms. Instructions
//! with other prefixes or longer opcodes have no form, and are decoded every time.

use std::hint::select_unpredictable;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const FORMS: usize = 1 << 20;
const ESCAPED: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Form {
    /// From the high end: the prefix, W, the escape, the opcode and the next byte.
    number: u32,
    /// 1 if a REX prefix makes this instruction longer than others of its form.
    pub(super) rex_size: u32,
}

impl Form {
    /// The form of the instruction that starts `code`, should that be whole and valid.
    #[inline(always)]
    pub(super) fn of(code: &[u8]) -> Option<Self> {
        let mut word = match code.first_chunk() {
            Some(bytes) => u64::from_le_bytes(*bytes),
            None => padded(code),
        };
        let mut prefix = 0;
        if let first @ (0x66 | 0xf2 | 0xf3) = word as u8 {
            (prefix, word) = (if first == 0x66 { 1 } else { first & 3 }, word >> 8);
        }
        let (has_rex, is_wide) = (word & 0xf0 == 0x40, word & 0xf8 == 0x48);
        word = select_unpredictable(has_rex, word >> 8, word);
        let is_escaped = word as u8 == 0x0f;
        word = select_unpredictable(is_escaped, word >> 8, word);
        let kind = u32::from(prefix) << 2 | u32::from(is_wide) << 1 | u32::from(is_escaped);
        let number = kind << 16 | u32::from((word as u16).swap_bytes());
        let rex_size = has_rex.into();
        // A SIB byte without a base brings four more bytes.
        ((word >> 8) & 0x07_c7 != 0x05_04).then_some(Self { number, rex_size })
    }

    /// Whether more bytes or bits than the form's can change the operation.
    fn is_ambiguous(self) -> bool {
        match (self.number & ESCAPED != 0, (self.number >> 8) as u8) {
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
            (0..FORMS).map(|_| AtomicU32::new(0)).collect()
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
