//! The few instructions that we write ourselves: branches and padding.

use super::Condition;

/// A call through a RIP-relative slot; the displacement follows.
pub(crate) const CALL_THROUGH_SLOT: [u8; 2] = [0xff, 0x15];
/// `prefetchit1`; the displacement follows. Processors that lack it take it for a no-op.
pub(crate) const PREFETCH_CODE: [u8; 3] = [0x0f, 0x18, 0x35];
/// A direct call with a prefix that does nothing and that no compiler writes. It tells `verify` that
/// inlined code leaves for the middle of its function. The displacement follows.
pub(crate) const SIDE_EXIT: [u8; 2] = [0x40, 0xe8];
/// That of a short conditional branch too.
pub(crate) const SHORT_JUMP_SIZE: u64 = branch_size(None, false) as u64;
pub(crate) const NEAR_JUMP_SIZE: u64 = branch_size(None, true) as u64;
pub(crate) const NEAR_CONDITIONAL_SIZE: u64 = branch_size(Some(Condition::Flags(0)), true) as u64;
pub(crate) const LONGEST_NOP: usize = 10;

/// The size of a branch whose displacement has 32 bits (`near`) or 8.
pub(crate) const fn branch_size(condition: Option<Condition>, near: bool) -> u32 {
    match (condition, near) {
        (None | Some(Condition::Flags(_)), false) => 2,
        (None, true) => 5,
        (Some(Condition::Flags(_)), true) | (Some(Condition::Transaction), _) => 6,
        (Some(Condition::Counter { uses_ecx, .. }), _) => {
            uses_ecx as u32 + if near { 9 } else { 2 }
        }
    }
}

/// Whether a short branch that ends at `end` reaches `target`.
pub(crate) fn is_within_short_reach(end: u64, target: u64) -> bool {
    i8::try_from(target.wrapping_sub(end) as i64).is_ok()
}

/// Fills `out`, which has the branch's size. `distance` counts from its end.
pub(crate) fn write_branch(
    out: &mut [u8],
    condition: Option<Condition>,
    near: bool,
    distance: i32,
) {
    let opcode: &[u8] = match (condition, near) {
        (None, false) => &[0xeb],
        (None, true) => &[0xe9],
        (Some(Condition::Flags(code)), false) => &[0x70 | code],
        (Some(Condition::Flags(code)), true) => &[0x0f, 0x80 | code],
        (Some(Condition::Transaction), _) => &[0xc7, 0xf8],
        (Some(Condition::Counter { opcode, uses_ecx }), false) => {
            &[0x67, opcode][usize::from(!uses_ecx)..]
        }
        // Taken, it hops over a short jump, which otherwise hops over the near one.
        (Some(Condition::Counter { opcode, uses_ecx }), true) => {
            &[0x67, opcode, 2, 0xeb, 5, 0xe9][usize::from(!uses_ecx)..]
        }
    };
    let (head, displacement) = out.split_at_mut(opcode.len());
    head.copy_from_slice(opcode);
    displacement.copy_from_slice(&distance.to_le_bytes()[..displacement.len()]);
}

/// Fills `out` with as few no-ops as every processor decodes quickly.
pub(crate) fn write_nops(out: &mut [u8]) {
    const NOPS: [&[u8]; LONGEST_NOP] = [
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0x00],
        &[0x0f, 0x1f, 0x40, 0x00],
        &[0x0f, 0x1f, 0x44, 0x00, 0x00],
        &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
        &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
        &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
        &[0x66, 0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
        &[0x66, 0x2e, 0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
    ];
    for chunk in out.chunks_mut(NOPS.len()) {
        chunk.copy_from_slice(NOPS[chunk.len() - 1]);
    }
}

/// Whether `code` is a plain jump through a RIP-relative slot, as in a PLT stub.
pub(crate) fn is_jump_through_slot(code: &[u8]) -> bool {
    matches!(
        code,
        [0xff, 0x25, _, _, _, _] | [0xf2, 0xff, 0x25, _, _, _, _]
    )
}

/// Whether `code` starts with `prefetchit0` or `prefetchit1`.
pub(crate) fn is_code_prefetch(code: &[u8]) -> bool {
    matches!(code, [0x0f, 0x18, 0x35 | 0x3d, ..])
}
