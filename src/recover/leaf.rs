//! Leaf functions: those whose code would do the same inside any caller.

use super::{Continuation, FunctionIndex, Graph, Program, Target};
use crate::format::elf::eh_frame::Row;
use crate::x86;

/// Larger functions gain too little from inlining to be worth a look.
const MAX_SIZE: u64 = 512;

/// The function's graph, if it never touches the stack and leaves only by a final `ret`.
pub(super) fn recover<'data>(
    program: &Program<'data>,
    function: FunctionIndex,
) -> Option<Graph<'data>> {
    let size: u64 = program.spans(function).map(|span| span.size()).sum();
    let calls = |span| program.image.decode(span).any(|it| it.is_call());
    let graph = (size <= MAX_SIZE && !program.spans(function).any(calls))
        .then(|| program.graph(function).ok())??;
    let has_plain_frame = graph.frame.as_ref().is_none_or(|frame| {
        frame.lsda.is_none() && frame.rows.iter().all(|(_, row)| *row == Row::at_entry())
    });
    let stays_inside = graph.blocks.iter().all(|block| {
        let code = program.image.bytes(block.span);
        block.inner_targets.is_empty()
            && !matches!(block.continuation, Continuation::Guard(_))
            && block
                .branches
                .iter()
                .all(|branch| matches!(branch.target, Target::Block(_)))
            && x86::leaf::body_size(code).is_some_and(|body| (body < code.len()) == block.leaves)
    });
    // Something must be left to stand for the call.
    let starts_with_work = program
        .image
        .decode(graph.ranges[0])
        .next()
        .is_some_and(|first| first.flow == x86::Flow::Next);
    let returns = graph.blocks.iter().any(|block| block.leaves);
    // A trace point's arguments may count from the stack pointer.
    let is_unmarked = graph.labels.is_empty() && !graph.has_trace_points;
    (has_plain_frame && stays_inside && starts_with_work && returns && is_unmarked).then_some(graph)
}
