//! Hashes of instructions that survive moving the code and, by degrees, compiling it again.
//!
//! Profiles store them, so they depend on bytes and mnemonics' names, never on a crate's numbering.
//! A change to what they cover needs a new version of the `@blocks` line.

use std::sync::LazyLock;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

/// In a fixed-address file, values in this range are taken for addresses.
const ABSOLUTE: std::ops::Range<u64> = 1 << 20..1 << 31;
const DIRECT_CALL: [u8; 5] = [0xe8, 0, 0, 0, 0];

/// No hash covers padding, direct jumps or addresses. Each is 0 if it covers nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest {
    /// The bytes, in order.
    pub(crate) exact: u64,
    /// Mnemonics, constants and field offsets in any order, without what register allocation adds.
    pub(crate) operations: u64,
    /// Mnemonics in any order, without any moves.
    pub(crate) outline: u64,
}

/// Folds a value into a hash, with the finaliser of SplitMix64.
pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    let mut x = (hash.rotate_left(23) ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

pub(crate) fn mix_bytes(hash: u64, bytes: &[u8]) -> u64 {
    bytes.chunks(8).fold(hash, |hash, chunk| {
        let short = || chunk.iter().fold(0, |word, &b| word << 8 | u64::from(b));
        mix(
            hash,
            chunk
                .try_into()
                .map_or_else(|_| short(), u64::from_be_bytes),
        )
    })
}

pub(crate) fn digest(code: &[u8], is_fixed_address: bool) -> Digest {
    let is_address = |value| is_fixed_address && ABSOLUTE.contains(&value);
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let (mut digest, mut raw) = (Digest::default(), Instruction::default());
    while decoder.can_decode() {
        let start = decoder.position();
        decoder.decode_out(&mut raw);
        let is_jump = raw.op0_kind() == OpKind::NearBranch64 && !raw.is_call_near();
        if is_jump || matches!(raw.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
            continue;
        }
        let (mut buffer, mut stored) = ([0; 16], &code[start..decoder.position()]);
        // A call through a GOT slot is the same as one to its stub.
        if raw.is_call_near_indirect() && raw.is_ip_rel_memory_operand() {
            stored = &DIRECT_CALL;
            raw = Decoder::new(64, stored, DecoderOptions::NONE).decode();
        }
        buffer[..stored.len()].copy_from_slice(stored);
        let fields = || decoder.get_constant_offsets(&raw);
        let mut erase = |offset: usize, size: usize| buffer[offset..offset + size].fill(0);

        let (name, is_move) = MNEMONICS[raw.mnemonic() as usize];
        let (mut operation, mut has_data) = (name, false);
        for operand in 0..raw.op_count() {
            if raw.op_kind(operand) == OpKind::NearBranch64 {
                erase(stored.len() - 4, 4);
            } else if raw.op_kind(operand) == OpKind::Memory {
                let mut offset = raw.memory_displacement64();
                if raw.memory_base() == Register::RIP || is_address(offset) {
                    erase(fields().displacement_offset(), fields().displacement_size());
                    offset = u64::MAX;
                }
                if !is_in_frame(&raw) {
                    (operation, has_data) = (mix(mix(operation, operand.into()), offset), true);
                }
            } else if let Ok(mut value) = raw.try_immediate(operand) {
                if is_address(value) {
                    erase(fields().immediate_offset(), fields().immediate_size());
                    value = u64::MAX;
                }
                (operation, has_data) = (mix(operation, value), true);
            }
        }
        digest.exact = mix_bytes(digest.exact, &buffer[..stored.len()]);
        if !keeps_the_frame(&raw) {
            if has_data || !is_move {
                digest.operations = digest.operations.wrapping_add(operation);
            }
            if !is_move {
                digest.outline = digest.outline.wrapping_add(name);
            }
        }
    }
    digest
}

/// The hash of each mnemonic's name, and whether it only moves data.
static MNEMONICS: LazyLock<Vec<(u64, bool)>> = LazyLock::new(|| {
    let describe = |mnemonic| {
        let name = format!("{mnemonic:?}");
        let is_move = ["Mov", "Vmov", "Lea"].iter().any(|it| name.starts_with(it));
        (mix_bytes(0, name.as_bytes()), is_move)
    };
    Mnemonic::values().map(describe).collect()
});

fn is_in_frame(raw: &Instruction) -> bool {
    raw.memory_base() == Register::RSP
        || raw.memory_base() == Register::RBP && (raw.memory_displacement64() as i64) < 0
}

fn keeps_the_frame(raw: &Instruction) -> bool {
    use Mnemonic::{Endbr64, Leave, Pop, Push};
    matches!(raw.mnemonic(), Push | Pop | Leave | Endbr64) || raw.op0_register() == Register::RSP
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_hash_ignores_more() {
        // add $1,%eax; lea 0x10(%rip),%rsi; call .
        let base = [
            0x83, 0xc0, 1, 0x48, 0x8d, 0x35, 0x10, 0, 0, 0, 0xe8, 0, 0, 0, 0,
        ];
        let agreement = |code: &[u8]| {
            let (old, new) = (digest(&base, false), digest(code, false));
            [
                old.exact == new.exact,
                old.operations == new.operations,
                old.outline == new.outline,
            ]
        };
        let with = |at: usize, byte| {
            let mut code = base;
            code[at] = byte;
            agreement(&code)
        };
        assert_eq!(with(6, 0x20), [true; 3], "another address");
        assert_eq!(with(11, 0x20), [true; 3], "another callee");
        assert_eq!(with(1, 0xc1), [false, true, true], "another register");
        assert_eq!(with(2, 2), [false, false, true], "another constant");
        assert_eq!(with(1, 0xe8), [false; 3], "sub for add");
        let followed_by = |more: &[u8]| agreement(&[&base, more].concat());
        assert_eq!(followed_by(&[0x90, 0x74, 5]), [true; 3], "nop; je");
        let spill = [0x48, 0x89, 0x44, 0x24, 8];
        assert_eq!(followed_by(&spill), [false, true, true]);
    }

    #[test]
    fn stored_hashes_do_not_drift() {
        let Digest {
            exact,
            operations,
            outline,
        } = digest(&[0x83, 0xc0, 1, 0xc3], false);
        assert_eq!(
            [exact, operations, outline].map(|it| it >> 48),
            [55782, 29109, 55878]
        );
    }
}
