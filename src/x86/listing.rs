//! Decoding a whole range at once, which is twice as quick as one instruction after another.
//!
//! Lengths come first, with no decision that a processor could mispredict. Then only the few
//! instructions that lead somewhere or name an address need a closer look.

use std::mem::take;

use super::Instruction;
use super::template::Template;
use crate::base::ids::{Addr, Span};

/// The instructions of one range. It can be used again for another, which saves allocating.
#[derive(Default)]
pub(crate) struct Listing<'code> {
    code: &'code [u8],
    /// The same, and whatever can be read behind it.
    with_tail: &'code [u8],
    start: Addr,
    /// The absolute values that count as addresses; empty in position-independent code.
    absolute: Span,
    /// Each instruction's offset and template.
    all: Vec<(usize, Template)>,
    second_half: Vec<(usize, Template)>,
}

impl<'code> Listing<'code> {
    /// Finds the same instructions as a [`Decoder`](super::Decoder) would in the first `size` bytes.
    pub(crate) fn read(&mut self, bytes: &'code [u8], size: usize, start: Addr, absolute: Span) {
        (self.code, self.with_tail) = (bytes.get(..size).unwrap_or_default(), bytes);
        (self.start, self.absolute) = (start, absolute);
        self.find_instructions();
    }

    /// Each length has to wait for the one before it, so two halves are read side by side. The
    /// second may begin inside an instruction, but soon falls into step, and counts from there on.
    fn find_instructions(&mut self) {
        let (code, with_tail, middle) = (self.code, self.with_tail, self.code.len() / 2);
        let (mut all, mut second_half) = (take(&mut self.all), take(&mut self.second_half));
        for list in [&mut all, &mut second_half] {
            list.clear();
            list.reserve(code.len() / 3);
        }
        let (mut first, mut second) = (0, middle);
        while first < middle && second < code.len() {
            first = advance(code, with_tail, first, &mut all);
            second = advance(code, with_tail, second, &mut second_half);
        }
        let mut guessed = &second_half[..];
        while first < code.len() {
            match guessed {
                [(offset, _), rest @ ..] if *offset < first => guessed = rest,
                [(offset, _), ..] if *offset == first => {
                    all.extend_from_slice(take(&mut guessed));
                    first = second;
                }
                _ => first = advance(code, with_tail, first, &mut all),
            }
        }
        (self.all, self.second_half) = (all, second_half);
    }

    /// How many bytes were read.
    pub(crate) fn size(&self) -> u64 {
        self.code.len() as u64
    }

    /// The address and length of every instruction.
    pub(crate) fn extents(&self) -> impl ExactSizeIterator<Item = (Addr, u8)> {
        (self.all.iter()).map(|&(at, template)| (self.start + at as u64, template.length() as u8))
    }

    /// With its place, every instruction that does more than go on to the next, or has an address
    /// among its operands. Some others may come too.
    pub(crate) fn notable(&self) -> impl Iterator<Item = (usize, Instruction)> {
        // Sixty-four are sorted out at a time, without a decision for each.
        let has_absolute = !self.absolute.is_empty();
        let add_bit = move |bits: u64, (_, template): &(_, Template)| {
            bits << 1 | u64::from(template.is_notable(has_absolute))
        };
        let (mut chunks, mut first, mut bits) = ((0..).step_by(64).zip(self.all.chunks(64)), 0, 0);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                while bits == 0 {
                    let (place, chunk) = chunks.next()?;
                    (first, bits) = (place, chunk.iter().rfold(0, add_bit));
                }
                let place = first + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                Some((place, self.instruction(place)))
            },
        )
    }

    pub(crate) fn backwards(&self) -> impl Iterator<Item = Instruction> {
        (0..self.all.len()).rev().map(|at| self.instruction(at))
    }

    #[inline(always)]
    fn instruction(&self, place: usize) -> Instruction {
        let (offset, template) = self.all[place];
        let bytes = &self.code[offset..offset + template.length()];
        template.filled(bytes, self.start + offset as u64, self.absolute)
    }
}

/// Lists the instruction at `offset`, and returns the offset of the next.
#[inline(always)]
fn advance(
    code: &[u8],
    with_tail: &[u8],
    offset: usize,
    list: &mut Vec<(usize, Template)>,
) -> usize {
    // No instruction is longer, and with a fixed size the checks for the end fall away.
    let template = if let Some(enough) = with_tail.get(offset..offset + 16)
        && let template = Template::of(enough)
        && offset + template.length() <= code.len()
    {
        template
    } else {
        at_the_end(&code[offset..])
    };
    list.push((offset, template));
    offset + template.length()
}

#[inline(never)]
fn at_the_end(code: &[u8]) -> Template {
    Template::of(code)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::x86::{Decoder, Flow};

    /// Runs of one byte keep the two halves out of step.
    fn code() -> impl Strategy<Value = Vec<u8>> {
        any::<[u8; 2]>().prop_flat_map(|[one, other]| {
            prop_oneof![
                vec(Just(one), 0..100),
                vec(select(vec![one, other, 0x48, 0xe8]), 0..100),
                vec(any::<u8>(), 0..100),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::base::seeded_cases() })]

        #[test]
        fn a_listing_has_what_decoding_one_by_one_finds(
            code in code(),
            tail in vec(any::<u8>(), 0..20),
            is_fixed: bool,
        ) {
            let (start, absolute) = (Addr(0x1000), Span::sized(Addr(0), u64::from(is_fixed) << 40));
            let with_tail = [&code[..], &tail].concat();
            let mut listing = Listing::default();
            listing.read(&[0xc3; 9], 9, Addr(0), absolute);
            listing.read(&with_tail, code.len(), start, absolute);

            let expected: Vec<_> = Decoder::new(&code, start, absolute).collect();
            let extents = expected.iter().map(|it| (it.address, it.length));
            assert!(listing.extents().eq(extents), "{code:x?}");
            let matters = |(_, it): &(usize, Instruction)| {
                it.flow != Flow::Next || it.operands().next().is_some()
            };
            let expected = expected.into_iter().enumerate().filter(matters);
            assert!(listing.notable().filter(matters).eq(expected), "{code:x?}");
        }
    }
}
