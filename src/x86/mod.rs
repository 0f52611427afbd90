//! All that the rewriter knows of x86-64, and the only user of `iced-x86`.

mod anatomy;
mod decode;
pub(crate) mod digest;
pub(crate) mod effects;
pub(crate) mod encode;
pub(crate) mod flags;
mod instruction;

mod listing;
mod memo;
pub(crate) mod operation;
pub(crate) mod probe;
pub(crate) mod return_slot;
mod snippet;
pub(crate) mod stack;
mod template;
mod text;
pub(crate) mod transfers;

pub(crate) use decode::Decoder;
pub(crate) use instruction::{Condition, Field, FieldKind, Flow, Instruction, Usage};
pub(crate) use listing::Listing;
pub(crate) use snippet::{Aim, Displacement, Snippet};
pub(crate) use text::disassemble;

pub(crate) const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
pub(crate) const INT3: u8 = 0xcc;

/// Whether the code may hold a `syscall` instruction.
pub(crate) fn may_call_system(code: &[u8]) -> bool {
    let pairs = code.iter().zip(code.get(1..).unwrap_or_default());
    pairs.fold(false, |found, pair| found | (pair == (&0x0f, &0x05)))
}
