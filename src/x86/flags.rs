//! Which status flags a stretch of code needs from what ran before it.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, RflagsBits};

use super::memo::{Form, Memo};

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

/// What one instruction does with the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Step {
    length: usize,
    read: Flags,
    overwritten: Flags,
    may_leave: bool,
}

static STEPS: Memo = Memo::new();

impl Step {
    #[inline(always)]
    fn first_in(code: &[u8]) -> Self {
        let form = Form::of(code);
        let known = form.and_then(|form| Some(STEPS.recall(form)? + form.rex_size));
        if let Some(bits) = known.filter(|bits| (bits & 15) as usize <= code.len()) {
            return Self {
                length: bits as usize & 15,
                read: Flags::of(bits >> 4),
                overwritten: Flags::of(bits >> 12),
                may_leave: bits >> 20 != 0,
            };
        }
        Self::learn(code, form)
    }

    #[inline(never)]
    fn learn(code: &[u8], form: Option<Form>) -> Self {
        let raw = Decoder::new(64, code, DecoderOptions::NONE).decode();
        let step = Self::of(&raw);
        // What a shift does depends on its count, which is no part of the form.
        if let Some(form) = form.filter(|_| !raw.is_invalid() && !is_shift(&raw)) {
            let flags = u32::from(step.read.0) << 4 | u32::from(step.overwritten.0) << 12;
            STEPS.remember(
                form,
                (step.length as u32 - form.rex_size) | flags | u32::from(step.may_leave) << 20,
            );
        }
        step
    }

    /// By the calling convention, no flag passes into or through a call.
    fn of(raw: &Instruction) -> Self {
        let overwritten = match raw.flow_control() {
            FlowControl::Call if raw.is_call_near() => Some(Flags::ALL),
            FlowControl::IndirectCall => Some(Flags::ALL),
            FlowControl::Next if !may_keep_flags(raw) => Some(Flags::of(raw.rflags_modified())),
            FlowControl::Next | FlowControl::Call | FlowControl::Interrupt => Some(Flags::NONE),
            _ => None,
        };
        Self {
            length: raw.len(),
            read: Flags::of(raw.rflags_read()),
            overwritten: overwritten.unwrap_or_default(),
            may_leave: overwritten.is_none(),
        }
    }
}

impl FlagUse {
    pub(crate) fn of(mut code: &[u8]) -> Self {
        let mut usage = Self::default();
        let mut may_have_left = false;
        while !code.is_empty() && usage.overwritten != Flags::ALL {
            let step = Step::first_in(code);
            usage.read = usage.read.with(step.read.without(usage.overwritten));
            may_have_left |= step.may_leave;
            if !may_have_left {
                usage.overwritten = usage.overwritten.with(step.overwritten);
            }
            code = &code[step.length..];
        }
        usage
    }

    /// Whether the code's first instruction reads a flag.
    pub(crate) fn is_first_a_reader(code: &[u8]) -> bool {
        Step::first_in(code).read != Flags::NONE
    }

    /// The flags that are needed before the code, given those that are needed after it.
    pub(crate) fn live_before(self, live_after: Flags) -> Flags {
        self.read.with(live_after.without(self.overwritten))
    }
}

/// A shift by `cl` and a repeated comparison change nothing when their count is zero.
fn may_keep_flags(raw: &Instruction) -> bool {
    match is_shift(raw) {
        true => raw.op_kind(raw.op_count() - 1) == OpKind::Register,
        false => raw.is_string_instruction() && (raw.has_repe_prefix() || raw.has_repne_prefix()),
    }
}

fn is_shift(raw: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        raw.mnemonic(),
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_form_uses_the_flags_as_the_full_decoder_has_it() {
        for code in super::super::memo::examples() {
            let raw = Decoder::new(64, &code, DecoderOptions::NONE).decode();
            assert_eq!(Step::first_in(&code), Step::of(&raw), "{code:x?}");
        }
    }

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
