//! The blocks that could be part of an excerpt.

use crate::base::ids::Span;
use crate::recover::{Block, BlockIndex, Continuation, Graph, Image, TableKind, Target};
use crate::x86::stack::{self, Step};

/// Larger excerpts gain too little to be worth a look.
pub(super) const MAX_SIZE: u64 = 512;
const MAX_BLOCKS: usize = 96;

pub(super) type Steps = Vec<(Span, Step)>;

/// Those that such blocks lead to from the entry, which is the first.
pub(super) fn usable_blocks(
    image: &Image<'_>,
    graph: &Graph<'_>,
    may_have_frame: bool,
) -> Vec<(BlockIndex, Steps)> {
    let (mut usable, mut seen, mut next) = (Vec::new(), vec![Graph::ENTRY], 0);
    while let Some(&index) = seen.get(next).filter(|_| usable.len() < MAX_BLOCKS) {
        next += 1;
        let block = &graph.blocks[index];
        let is_frameless = |it: &(Span, Step)| {
            matches!(
                it.1,
                Step::Plain(_) | Step::Move { .. } | Step::Marker | Step::Return
            )
        };
        let steps =
            steps(image, graph, block).filter(|it| may_have_frame || it.iter().all(is_frameless));
        if let Some(steps) = steps {
            usable.push((index, steps));
            for to in &block.successors {
                seen.extend((!seen.contains(to)).then_some(*to));
            }
        }
    }
    usable
}

/// `None` unless the block could be inlined, and has its branches or its `ret` only at its end.
fn steps(image: &Image<'_>, graph: &Graph<'_>, block: &Block) -> Option<Steps> {
    let names_table = graph.tables.iter().any(|table| match &table.kind {
        TableKind::Relative { users, .. } => !block.span.select(users, |&it| it).is_empty(),
        TableKind::Absolute => false,
    });
    let branch_bytes: u64 = block.branches.iter().map(|it| it.span.size()).sum();
    let is_simple = !block.has_calls
        && block.span.size() <= MAX_SIZE
        && block.inner_targets.is_empty()
        && !matches!(block.continuation, Continuation::Guard(_))
        && block
            .branches
            .iter()
            .all(|it| matches!(it.target, Target::Block(_)))
        && block
            .branches
            .iter()
            .skip(1)
            .all(|it| it.condition.is_none())
        && (block.branches.first()).is_none_or(|it| it.span.start + branch_bytes == block.span.end);
    if names_table || !is_simple {
        return None;
    }
    let mut at = block.span.start;
    let steps = stack::steps(image.bytes(block.span))?
        .into_iter()
        .map(|(length, step)| {
            at = at + u64::from(length);
            (Span::new(at - u64::from(length), at), step)
        });
    let steps = Vec::from_iter(steps);
    let returns = steps.iter().position(|it| matches!(it.1, Step::Return));
    (returns == block.leaves.then(|| steps.len().wrapping_sub(1))).then_some(steps)
}
