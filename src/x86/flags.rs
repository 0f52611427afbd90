//! Which status flags a stretch of code needs from what ran before it.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, RflagsBits};

/// A set of status flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(u8);

impl Flags {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self::of(u32::MAX);

    const fn of(bits: u32) -> Self {
        use RflagsBits as Bit;
        Self((bits & (Bit::OF | Bit::SF | Bit::ZF | Bit::AF | Bit::CF | Bit::PF)) as u8)
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether `inc`, which leaves only the carry alone, would change one of them.
    pub(crate) fn are_changed_by_increment(self) -> bool {
        self.without(Self::of(RflagsBits::CF)) != Self::NONE
    }
}

/// What code does with the flags that it starts with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FlagUse {
    read: Flags,
    /// On every way out.
    overwritten: Flags,
}

impl FlagUse {
    /// By the calling convention, no flag passes into or through a call.
    pub(crate) fn of(code: &[u8]) -> Self {
        let mut usage = Self::default();
        let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
        let mut raw = Instruction::default();
        let mut may_have_left = false;
        while decoder.can_decode() && usage.overwritten != Flags::ALL {
            decoder.decode_out(&mut raw);
            let read = Flags::of(raw.rflags_read()).without(usage.overwritten);
            usage.read = usage.read.with(read);
            let overwritten = match raw.flow_control() {
                FlowControl::Call if raw.is_call_near() => Flags::ALL,
                FlowControl::IndirectCall => Flags::ALL,
                FlowControl::Next if !may_keep_flags(&raw) => Flags::of(raw.rflags_modified()),
                FlowControl::Next | FlowControl::Call | FlowControl::Interrupt => Flags::NONE,
                _ => {
                    may_have_left = true;
                    Flags::NONE
                }
            };
            if !may_have_left {
                usage.overwritten = usage.overwritten.with(overwritten);
            }
        }
        usage
    }

    /// Whether the code's first instruction reads a flag.
    pub(crate) fn is_first_a_reader(code: &[u8]) -> bool {
        let first = Decoder::new(64, code, DecoderOptions::NONE).decode();
        Flags::of(first.rflags_read()) != Flags::NONE
    }

    /// The flags that are needed before the code, given those that are needed after it.
    pub(crate) fn live_before(self, live_after: Flags) -> Flags {
        self.read.with(live_after.without(self.overwritten))
    }
}

/// A shift by `cl` and a repeated comparison change nothing when their count is zero.
fn may_keep_flags(raw: &Instruction) -> bool {
    use Mnemonic::*;
    match raw.mnemonic() {
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd => {
            raw.op_kind(raw.op_count() - 1) == OpKind::Register
        }
        _ => raw.is_string_instruction() && (raw.has_repe_prefix() || raw.has_repne_prefix()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_certain_write_ends_the_life_of_a_flag() {
        let cases: [(&str, &[u8], bool); 7] = [
            ("cmp %eax,%ebx; sete %al", b"\x39\xc3\x0f\x94\xc0", false),
            ("sete %al; cmp %eax,%ebx", b"\x0f\x94\xc0\x39\xc3", true),
            ("shl $3,%eax", b"\xc1\xe0\x03", false),
            ("shl %cl,%eax", b"\xd3\xe0", true),
            ("repe cmpsb", b"\xf3\xa6", true),
            ("jrcxz; cmp %eax,%ebx", b"\xe3\x10\x39\xc3", true),
            ("call *%rax", b"\xff\xd0", false),
        ];
        for (text, code, is_live) in cases {
            let live = FlagUse::of(code).live_before(Flags::ALL);
            assert_eq!(live.are_changed_by_increment(), is_live, "{text}");
        }
    }
}
