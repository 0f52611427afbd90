//! What hashing needs to know of an instruction, other than the values of its constants.
//!
//! An instruction is a head, then a memory operand's offset, and then an immediate value.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::memo::Form;

/// From the low end: the length and the sizes of the offset and the value, with four bits each; the
/// traits below; and the mnemonic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Anatomy(u64);

pub(super) mod is {
    /// Padding, or a direct jump.
    pub(crate) const IGNORED: u64 = 1 << 12;
    /// A direct call, or one through a GOT slot, which is the same as one to its stub.
    pub(crate) const CALL: u64 = 1 << 13;
    /// Its offset counts from its end.
    pub(crate) const RELATIVE: u64 = 1 << 14;
    pub(crate) const IN_MEMORY: u64 = 1 << 15;
    /// Its first operand is the one in memory.
    pub(crate) const STORE: u64 = 1 << 16;
    pub(crate) const ON_STACK: u64 = 1 << 17;
    pub(crate) const ON_RBP: u64 = 1 << 18;
    /// A push, a pop, or another part of a prologue or epilogue.
    pub(crate) const FRAME_KEEPING: u64 = 1 << 19;
}

const MNEMONIC_SHIFT: u32 = 20;
const KEY_SHIFT: u32 = 36;
const SLOTS: usize = 1 << 15;

/// Anatomies, each with its [`Form::with_registers`] above it, at a place that follows from that.
static KNOWN: LazyLock<Box<[AtomicU64]>> =
    LazyLock::new(|| (0..SLOTS).map(|_| AtomicU64::new(0)).collect());

impl Anatomy {
    /// That of the instruction that starts `code`, which must not be empty.
    #[inline(always)]
    pub(super) fn of(code: &[u8]) -> Self {
        let Some(key) = Form::with_registers(code) else {
            return Self::decode(code);
        };
        // Forms that differ only in their last byte share cache lines.
        let place = ((key >> 8).wrapping_mul(0x9e37_79b9) >> 17) + (key & 0xff);
        let slot = &KNOWN[place as usize % SLOTS];
        let known = Self(slot.load(Relaxed) ^ u64::from(key) << KEY_SHIFT);
        if known.0 >> KEY_SHIFT == 0 && (1..=code.len()).contains(&known.length()) {
            return known;
        }
        let anatomy = Self::decode(code);
        let is_valid = anatomy.mnemonic() != Mnemonic::INVALID as usize;
        if is_valid && Form::of(code).is_some_and(|form| !form.is_ambiguous()) {
            slot.store(anatomy.0 | u64::from(key) << KEY_SHIFT, Relaxed);
        }
        anatomy
    }

    #[inline(never)]
    fn decode(code: &[u8]) -> Self {
        use Mnemonic::{Endbr64, Int3, Leave, Nop, Pop, Push};
        let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
        let raw = decoder.decode();
        if raw.is_invalid() {
            return Self(1);
        }
        let constants = decoder.get_constant_offsets(&raw);
        let value_size = constants.immediate_size() + constants.immediate_size2();
        let is_call =
            raw.is_call_near() || raw.is_call_near_indirect() && raw.is_ip_rel_memory_operand();
        let (offset_size, value_size) = match is_call {
            true => (4, 0),
            false => (constants.displacement_size(), value_size),
        };
        let is_jump = raw.op0_kind() == OpKind::NearBranch64 && !is_call;
        let in_memory = !is_call && raw.op_kinds().any(|kind| kind == OpKind::Memory);
        let keeps_frame = matches!(raw.mnemonic(), Push | Pop | Leave | Endbr64)
            || raw.op0_register() == Register::RSP;
        let traits = [
            (is::IGNORED, is_jump || matches!(raw.mnemonic(), Nop | Int3)),
            (is::CALL, is_call),
            (is::RELATIVE, is_call || raw.memory_base() == Register::RIP),
            (is::IN_MEMORY, in_memory),
            (is::STORE, in_memory && raw.op0_kind() == OpKind::Memory),
            (is::ON_STACK, raw.memory_base() == Register::RSP),
            (is::ON_RBP, raw.memory_base() == Register::RBP),
            (is::FRAME_KEEPING, keeps_frame),
        ];
        let traits: u64 = traits.iter().filter(|it| it.1).map(|it| it.0).sum();
        let sizes = raw.len() | offset_size << 4 | value_size << 8;
        Self(sizes as u64 | traits | (raw.mnemonic() as u64) << MNEMONIC_SHIFT)
    }

    pub(super) fn length(self) -> usize {
        self.0 as usize & 15
    }

    /// Those of the offset and of the value.
    pub(super) fn constant_sizes(self) -> (usize, usize) {
        (self.0 as usize >> 4 & 15, self.0 as usize >> 8 & 15)
    }

    pub(super) fn has(self, one: u64) -> bool {
        self.0 & one != 0
    }

    /// The decoder's number for it.
    pub(super) fn mnemonic(self) -> usize {
        (self.0 >> MNEMONIC_SHIFT) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_anatomy_is_what_the_full_decoder_gives() {
        for code in super::super::memo::examples() {
            let anatomy = Anatomy::of(&code);
            assert_eq!(anatomy, Anatomy::decode(&code), "{code:x?}");
            let (offset_size, value_size) = anatomy.constant_sizes();
            assert!(offset_size + value_size < anatomy.length(), "{code:x?}");
        }
    }
}
