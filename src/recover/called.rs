//! Functions that no symbol or unwind entry vouches for, as in a stripped program linked with musl.
//!
//! The gaps between known ranges are decoded from their starts, and cut wherever nothing runs on or
//! branches across. A piece counts as a function if something calls it or jumps to it. One whose
//! address is only taken may be data, so it must also call a function.

use object::elf;
use rayon::prelude::*;

use super::image::{CodePointer, Image, is_plt};
use super::ranges::{self, CodeRange};
use crate::base::ids::{Addr, Span};
use crate::format::elf::Section;
use crate::x86::{FieldKind, Flow, Usage};

/// The C runtime's start-up files leave less than this undescribed in every program.
const LEAST_BYTES: u64 = 512;
/// The search decodes all code once more, which less than one part in so many does not repay.
const LEAST_SHARE: u64 = 200;
/// A shorter gap may be an alignment.
const SHORTEST_GAP: u64 = 64;

/// What a linear decode shows. Each list is sorted in the end.
#[derive(Default)]
struct Leads {
    called: Vec<Addr>,
    /// Each target, with the jump.
    jumps: Vec<(Addr, Addr)>,
    /// By relative operands and by variables, which seldom name a label.
    taken: Vec<Addr>,
    /// By constants, which may be the cases of a switch, or by operands that may be numbers.
    pointed_at: Vec<Addr>,
}

struct Piece {
    span: Span,
    /// Whether it ends as a function does.
    is_closed: bool,
    calls_a_function: bool,
}

/// Adds them to `known`, which is sorted.
pub(super) fn add(image: &Image<'_>, pointers: &[CodePointer], known: &mut Vec<CodeRange<'_>>) {
    let mut gaps = ranges::gaps(image, known);
    gaps.retain(|gap| {
        image
            .code_section_at(gap.start)
            .is_some_and(|it| !is_plt(it))
    });
    let sizes = gaps.iter().map(|gap| gap.size());
    let unknown: u64 = sizes.filter(|&size| size >= SHORTEST_GAP).sum();
    let all: u64 = image.code_sections.iter().map(|it| it.span.size()).sum();
    if unknown < LEAST_BYTES.max(all / LEAST_SHARE) {
        return;
    }
    let spans = known.par_iter().map(|range| range.span);
    let mut leads = (spans.chain(gaps.par_iter().copied()))
        .fold(Leads::default, |leads, span| leads.with(image, span))
        .reduce(Leads::default, Leads::join);
    leads.called.push(image.file.entry());
    let holders = |is_kind: fn(&Section<'_>) -> bool| {
        let sections = image.file.sections.iter().filter(|it| is_kind(it));
        Vec::from_iter(sections.map(|it| it.span))
    };
    let arrays = holders(|it| matches!(it.kind, elf::SHT_INIT_ARRAY | elf::SHT_FINI_ARRAY));
    let variables = holders(|it| it.name == b".data");
    for pointer in pointers {
        let lies_in = |spans: &[Span]| spans.iter().any(|it| it.contains(pointer.location));
        match (lies_in(&arrays), lies_in(&variables)) {
            (true, _) => leads.called.push(pointer.target),
            (_, true) => leads.taken.push(pointer.target),
            _ => leads.pointed_at.push(pointer.target),
        }
    }
    leads.jumps.par_sort_unstable();
    for list in leads.lists() {
        list.par_sort_unstable();
        list.dedup();
    }

    let found: Vec<Span> = (gaps.par_iter())
        .flat_map_iter(|&gap| cut(image, gap, &leads))
        .filter(|piece| piece.is_closed && leads.vouch_for(piece))
        .map(|piece| piece.span)
        .collect();
    known.extend(found.iter().map(|&span| CodeRange::unnamed(span)));
    known.sort_by_key(|range| range.span);
}

impl Leads {
    fn with(mut self, image: &Image<'_>, span: Span) -> Self {
        for instruction in image.decode(span).take_while(|it| it.flow != Flow::Invalid) {
            match instruction.flow {
                // A call to the next instruction only reads its address.
                Flow::Call(target) if target != instruction.end() => self.called.push(target),
                Flow::Branch(None, target) => self.jumps.push((target, instruction.address)),
                _ => {}
            }
            for field in instruction.operands() {
                match (field.usage, field.kind) {
                    _ if !image.is_code(field.target) => {}
                    (Usage::Value, FieldKind::Relative) => self.taken.push(field.target),
                    (Usage::Value, _) => self.pointed_at.push(field.target),
                    _ => {}
                }
            }
        }
        self
    }

    fn join(mut self, mut other: Self) -> Self {
        self.jumps.append(&mut other.jumps);
        for (own, other) in self.lists().into_iter().zip(other.lists()) {
            own.append(other);
        }
        self
    }

    fn lists(&mut self) -> [&mut Vec<Addr>; 3] {
        [&mut self.called, &mut self.taken, &mut self.pointed_at]
    }

    fn jumps_to(&self, target: Addr) -> impl Iterator<Item = Addr> {
        let jumps = Span::sized(target, 1).select(&self.jumps, |it| it.0);
        jumps.iter().map(|it| it.1)
    }

    /// Whether a function that is called starts between the two.
    fn are_apart(&self, one: Addr, other: Addr) -> bool {
        let between = Span::new(one.min(other) + 1, one.max(other) + 1);
        !between.select(&self.called, |&it| it).is_empty()
    }

    fn vouch_for(&self, piece: &Piece) -> bool {
        let is_in = |list| has(list, piece.span.start);
        is_in(&self.called)
            || self.jumps_to(piece.span.start).next().is_some()
            || piece.calls_a_function && (is_in(&self.taken) || is_in(&self.pointed_at))
    }
}

fn has(sorted: &[Addr], address: Addr) -> bool {
    sorted.binary_search(&address).is_ok()
}

/// Goes only as far as the first bytes that are no instruction.
fn cut(image: &Image<'_>, gap: Span, leads: &Leads) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    // The last instruction that is not padding, and how far the current piece is known to reach.
    let (mut last, mut reach) = (Flow::Return, gap.start);
    // The cases of a switch may lie anywhere before the next entry.
    let mut has_switch = false;
    for instruction in image.decode(gap).take_while(|it| it.flow != Flow::Invalid) {
        let at = instruction.address;
        if instruction.is_padding() {
            continue;
        }

        let is_cut_off = last.is_barrier() || last.is_trap();
        let is_tail_called = || leads.jumps_to(at).any(|it| leads.are_apart(it, at));
        let is_entry = || has(&leads.called, at) || has(&leads.taken, at);
        let follows_last_call = last.is_call() && has(&leads.pointed_at, at);
        if (is_cut_off || follows_last_call) && at > reach && (!has_switch || is_tail_called())
            || (is_cut_off || last.is_call()) && is_entry()
            || pieces.is_empty()
        {
            pieces.push(Piece {
                span: Span::sized(at, 0),
                is_closed: false,
                calls_a_function: false,
            });
            (reach, has_switch) = (at, false);
        }
        let Some(piece) = pieces.last_mut() else {
            break;
        };
        last = instruction.flow;
        piece.span.end = instruction.end();
        piece.is_closed = last.is_barrier() || last.is_trap() || last.is_call();
        match last {
            Flow::Call(target) => {
                piece.calls_a_function |= target != instruction.end() && image.is_code(target)
            }
            Flow::Branch(_, target) if target < gap.end && !leads.are_apart(at, target) => {
                reach = reach.max(target);
            }
            Flow::IndirectJump => has_switch = true,
            _ => {}
        }
    }
    pieces
}
