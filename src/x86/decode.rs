//! Decoding a run of instructions.

use super::Instruction;
use super::template::Template;
use crate::base::ids::{Addr, Span};

/// Decodes one instruction after another. An invalid one counts as one byte.
pub(crate) struct Decoder<'code> {
    code: &'code [u8],
    address: Addr,
    /// The absolute values that count as addresses; empty in position-independent code.
    absolute: Span,
}

impl<'code> Decoder<'code> {
    pub(crate) fn new(code: &'code [u8], address: Addr, absolute: Span) -> Self {
        Self {
            code,
            address,
            absolute,
        }
    }
}

impl Iterator for Decoder<'_> {
    type Item = Instruction;

    #[inline(always)]
    fn next(&mut self) -> Option<Instruction> {
        if self.code.is_empty() {
            return None;
        }
        let template = Template::of(self.code);
        let instruction = template.filled(
            self.code.split_off(..template.length())?,
            self.address,
            self.absolute,
        );
        self.address = instruction.end();
        Some(instruction)
    }
}
