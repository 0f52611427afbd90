//! Telling quickly, without graphs, that a function is the same on both sides. Most are.

use std::iter::zip;

use crate::base::ids::Span;
use crate::profiling::stale::layout_hash;
use crate::profiling::stale::names::symbol_at;
use crate::recover::{FunctionIndex, Program};
use crate::x86::{Flow, Instruction};

/// Whether the two have the same instructions in the same parts and order.
pub(super) fn is_laid_out_alike(sides: [(&Program<'_>, FunctionIndex); 2]) -> bool {
    let programs = sides.map(|(program, _)| program);
    let [a, b] = sides.map(|(program, function)| Vec::from_iter(program.spans(function)));
    if a.len() != b.len() || zip(&a, &b).any(|(a, b)| a.size() != b.size()) {
        return false;
    }
    let is_rewrite = programs.iter().any(|it| it.image.file.is_rewritten());
    is_rewrite && a == b && a.iter().all(|&span| is_only_retargeted(programs, span))
        || layout_hash(programs[0], &a) == layout_hash(programs[1], &b)
}

/// Whether the bytes are the same, but for calls and jumps that follow a function that has moved.
fn is_only_retargeted(programs: [&Program<'_>; 2], span: Span) -> bool {
    let [a, b] = programs.map(|program| program.image.bytes(span));
    let is_kept = |old: Instruction| {
        let bytes = (old.address - span.start) as usize..(old.end() - span.start) as usize;
        if a.get(bytes.clone()) == b.get(bytes) {
            return true;
        }
        let new = programs[1].image.decode(old.span()).next();
        match (old.flow, new.map(|it| it.flow)) {
            (Flow::Call(from), Some(Flow::Call(to)))
            | (Flow::Branch(None, from), Some(Flow::Branch(None, to))) => {
                let name = symbol_at(programs[0], from);
                name.is_some() && name == symbol_at(programs[1], to)
            }
            _ => false,
        }
    };
    a == b || programs[0].image.decode(span).all(is_kept)
}
