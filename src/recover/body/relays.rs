//! In an output of ours, a part may end in jumps that lead to the landing pads in another. They lie
//! in no block of the address map, and a graph with the map's blocks has the pads themselves.

use super::{Body, Step};
use crate::base::ids::{Addr, Span};
use crate::format::elf::addr_map::Record;
use crate::recover::{Image, Program};
use crate::x86::{ENDBR64, Flow};

/// Each such jump behind the record's blocks, with its pad, sorted.
pub(super) fn find(program: &Program<'_>, body: &Body<'_>, record: &Record) -> Vec<(Span, Addr)> {
    let mut relays = Vec::new();
    if body.pads().is_empty() || body.ranges.len() == 1 {
        return relays;
    }
    for mapped in &record.ranges {
        let Some(range) = body.ranges.iter().find(|it| it.start == mapped.address) else {
            continue;
        };
        let mut tail = body.within(Span::new(mapped.span().end, range.end));
        while let Some((span, pad)) = first_relay(&program.image, &mut tail) {
            // A copy of the pad cannot stand for both the pad's `endbr64` and the relay's.
            let is_marked = body.within(span).len() > 1;
            if body.contains(pad) && !(is_marked && program.splits_inlined_code) {
                relays.push((span, pad));
            }
        }
    }
    relays.sort_unstable();
    relays
}

fn first_relay(image: &Image<'_>, code: &mut &[Step]) -> Option<(Span, Addr)> {
    let start = code.first()?.address;
    let is_marked = |at| image.file.bytes_from(at).starts_with(&ENDBR64);
    let jump = *code
        .split_off(..1 + usize::from(is_marked(start)))?
        .last()?;
    let Flow::Branch(None, target) = jump.flow else {
        return None;
    };
    let pad = target - (jump.address - start);
    (is_marked(pad) == is_marked(start)).then_some((Span::new(start, jump.end()), pad))
}
