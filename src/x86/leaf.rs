//! Instructions that do the same whatever the stack pointer is.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, Register,
};

/// The size of `code` without a final plain `ret`, if all the rest neither uses the stack nor
/// transfers control, other than by direct branches.
pub(crate) fn body_size(code: &[u8]) -> Option<usize> {
    let mut factory = InstructionInfoFactory::new();
    for raw in Decoder::new(64, code, DecoderOptions::NONE) {
        if raw.code() == Code::Retnq {
            return (raw.next_ip() as usize == code.len()).then_some(raw.ip() as usize);
        }
        let is_local = matches!(
            raw.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
        );
        let uses_stack = factory
            .info(&raw)
            .used_registers()
            .iter()
            .any(|used| used.register().full_register() == Register::RSP);
        let uses_shadow_stack = matches!(
            raw.mnemonic(),
            Mnemonic::Rdsspd | Mnemonic::Rdsspq | Mnemonic::Incsspd | Mnemonic::Incsspq
        );
        if !is_local || uses_stack || uses_shadow_stack || raw.mnemonic() == Mnemonic::Hlt {
            return None;
        }
    }
    Some(code.len())
}
