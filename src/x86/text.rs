//! Disassembly for people, in the syntax that objdump uses.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};

use crate::base::ids::Addr;

pub(crate) fn disassemble(code: &[u8], address: Addr) -> Vec<(Addr, String)> {
    let mut formatter = GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_first_operand_char_index(7);
    Decoder::with_ip(64, code, address.0, DecoderOptions::NONE)
        .into_iter()
        .map(|instruction| {
            let mut text = String::new();
            formatter.format(&instruction, &mut text);
            (Addr(instruction.ip()), text)
        })
        .collect()
}
