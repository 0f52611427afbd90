//! A quick look at whether a function may touch its own return address.

use memchr::memmem;

/// How many instructions a prologue may be spread over.
const PROLOGUE: usize = 32;

/// Looks for an operand that names the slot, at each depth that the stack has in the prologue and at
/// the depth that it is left with. `lengths` are those of the instructions of `code`.
pub(crate) fn may_touch_return_address(code: &[u8], lengths: impl Iterator<Item = u8>) -> bool {
    let (mut depth, mut since, mut at, mut has_frame_pointer) = (0u32, 0, 0, false);
    for length in lengths.take(PROLOGUE) {
        let end = at + usize::from(length);
        let growth = match code[at..end] {
            [0x50..=0x57] | [0x41, 0x50..=0x57] => 8,
            [0x58..=0x5f] | [0x41, 0x58..=0x5f] if depth == 0 => return true,
            [0x48, 0x83, 0xec, size] => size.into(),
            [0x48, 0x81, 0xec, a, b, c, d] => u32::from_le_bytes([a, b, c, d]),
            [0x48, 0x89, 0xe5] => {
                has_frame_pointer |= depth == 8;
                0
            }
            [0xe8, ..] => break,
            _ => 0,
        };
        if growth != 0 {
            if names_stack_slot(&code[since..end], depth) {
                return true;
            }
            (depth, since) = (depth.wrapping_add(growth), end);
        }
        at = end;
    }
    // 8(%rbp)
    let is_above_frame = |at: usize| at > 0 && code[at - 1] & 0xc7 == 0x45;
    names_stack_slot(&code[since..], depth)
        || has_frame_pointer && memchr::memchr_iter(8, code).any(is_above_frame)
}

/// Whether `code` may have the operand `depth(%rsp)`.
fn names_stack_slot(code: &[u8], depth: u32) -> bool {
    const ON_RSP: u8 = 0x24;
    let [a, b, c, d] = depth.to_le_bytes();
    let (mode, size) = match depth {
        0 => (0x04, 1),
        1..128 => (0x44, 2),
        _ => (0x84, 5),
    };
    let tail = &[ON_RSP, a, b, c, d][..size];
    let has_mode = |at: usize| at > 0 && code[at - 1] & 0xc7 == mode;
    match code.len() {
        // Setting up a search costs more than it saves here.
        ..64 => (0..code.len())
            .any(|at| code[at] == ON_RSP && code[at..].starts_with(tail) && has_mode(at)),
        _ => memmem::find_iter(code, tail).any(has_mode),
    }
}
