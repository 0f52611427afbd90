//! Hashes of instructions that survive moving the code and, by degrees, compiling it again.
//!
//! Profiles store them, so they depend on bytes and mnemonics' names, never on a crate's numbering.
//! A change to what they cover needs a new version of the `@blocks` line.

use std::hint::select_unpredictable;
use std::sync::LazyLock;

use iced_x86::Mnemonic;
use smallvec::SmallVec;

use super::anatomy::{Anatomy, is};

/// In a fixed-address file, values in this range are taken for addresses.
const ABSOLUTE: std::ops::Range<u64> = 1 << 20..1 << 31;

/// No hash covers padding, direct jumps or addresses. Each is 0 if it covers nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest {
    /// The bytes, in order.
    pub(crate) exact: u64,
    /// Mnemonics, constants and field offsets in any order, without what register allocation adds.
    pub(crate) operations: u64,
    /// Mnemonics in any order, without any moves.
    pub(crate) non_moves: u64,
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

/// A cheap step that keeps two small numbers from cancelling out.
fn spread(value: u64) -> u64 {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(crate) fn digest(code: &[u8], is_fixed_address: bool) -> Digest {
    let addresses = if is_fixed_address { ABSOLUTE } else { 0..0 };
    // So that a word can be read at any place.
    let mut padded = SmallVec::<[u8; 128]>::from_slice(code);
    padded.extend_from_slice(&[0; 8]);
    let (padded, names) = (&padded[..], &MNEMONICS[..]);
    let number = |at: usize, size: usize| {
        let word = i64::from_le_bytes(*padded[at..].first_chunk().expect("the code is padded"));
        let unused = 64 - 8 * size.min(8) as u32;
        select_unpredictable(
            size == 0,
            0,
            word.wrapping_shl(unused).wrapping_shr(unused) as u64,
        )
    };
    // Which way each choice goes is as good as random, so none of them is a branch.
    let erased = |value, is_address: bool| {
        select_unpredictable(is_address | addresses.contains(&value), u64::MAX, value)
    };
    let (mut digest, mut end) = (Digest::default(), 0);
    while end < code.len() {
        let (start, anatomy) = (end, Anatomy::of(&code[end..]));
        end += anatomy.length();
        if anatomy.has(is::IGNORED) {
            continue;
        }
        let (offset_size, value_size) = anatomy.constant_sizes();
        let offset_at = end - value_size - offset_size;
        let head = select_unpredictable(anatomy.has(is::CALL), 0, number(start, offset_at - start));
        let offset = erased(number(offset_at, offset_size), anatomy.has(is::RELATIVE));
        let value = erased(number(end - value_size, value_size), false);
        digest.exact = mix(digest.exact, head ^ spread(offset ^ spread(value)));

        let is_in_frame =
            anatomy.has(is::ON_STACK) | anatomy.has(is::ON_RBP) & ((offset as i64) < 0);
        let has_field = anatomy.has(is::IN_MEMORY) & !is_in_frame;
        let field = offset << 2 | u64::from(anatomy.has(is::STORE)) << 1 | 1;
        let data = select_unpredictable(has_field, field, 0) ^ spread(value);
        let (name, is_move) = names[anatomy.mnemonic()];
        let works = !anatomy.has(is::FRAME_KEEPING);
        let is_operation = works & (has_field | (value_size > 0) | !is_move);
        digest.operations = (digest.operations).wrapping_add(select_unpredictable(
            is_operation,
            mix(name, data),
            0,
        ));
        digest.non_moves =
            (digest.non_moves).wrapping_add(select_unpredictable(works & !is_move, name, 0));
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
                old.non_moves == new.non_moves,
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
        let operations = |code: [u8; 4]| digest(&code, false).operations;
        let [load, other_field, store] = [(0x8b, 8), (0x8b, 16), (0x89, 8)]
            .map(|(opcode, offset)| operations([0x48, opcode, 0x47, offset]));
        assert!(load != other_field && load != store, "8(%rdi) is data");
        assert_eq!(operations([0x48, 0x8b, 0x45, 0xf8]), 0, "-8(%rbp) is not");
    }

    #[test]
    fn stored_hashes_do_not_drift() {
        let Digest {
            exact,
            operations,
            non_moves,
        } = digest(&[0x83, 0xc0, 1, 0xc3], false);
        assert_eq!(
            [exact, operations, non_moves].map(|it| it >> 48),
            [41731, 57788, 55878]
        );
    }
}
