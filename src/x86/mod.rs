//! All that the rewriter knows of x86-64, and the only user of `iced-x86`.

mod anatomy;
mod decode;
pub(crate) mod digest;
pub(crate) mod effects;
pub(crate) mod encode;
pub(crate) mod flags;
pub(crate) mod leaf;
mod listing;
mod memo;
pub(crate) mod probe;
mod template;
mod text;
pub(crate) mod transfers;

pub(crate) use decode::{Condition, Decoder, Field, FieldKind, Flow, Instruction, Usage};
pub(crate) use listing::Listing;
pub(crate) use text::disassemble;

pub(crate) const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
pub(crate) const INT3: u8 = 0xcc;

/// Whether the code starts with the stack-limit check of `-fsplit-stack`, whose helper resumes
/// the function at a fixed distance from the return address.
pub(crate) fn checks_split_stack(code: &[u8]) -> bool {
    // cmp %fs:0x70, with %rsp or %r11
    const CHECKS: [[u8; 6]; 2] = [
        [0x64, 0x48, 0x3b, 0x24, 0x25, 0x70],
        [0x64, 0x4c, 0x3b, 0x1c, 0x25, 0x70],
    ];
    let mut prologue = code.windows(6).take(24);
    prologue.any(|window| CHECKS.iter().any(|check| check == window))
}

/// Whether the code may hold a `syscall` instruction.
pub(crate) fn may_call_system(code: &[u8]) -> bool {
    let pairs = code.iter().zip(code.get(1..).unwrap_or_default());
    pairs.fold(false, |found, pair| found | (pair == (&0x0f, &0x05)))
}
