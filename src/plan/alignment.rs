//! Which copies start at an aligned address: entries, and the heads of hot loops.

use super::{BlockCopy, CopyIndex, Part};
use crate::base::ids::Addr;
use crate::recover::{Graph, Program};

/// What compilers align functions and loops to.
const USUAL: u32 = 16;
/// A loop is worth aligning if it goes round this many times for each run through the padding.
const ROUNDS_PER_FALL_IN: u64 = 8;
/// ...and this many times in all, for each entry to the function.
const ROUNDS_PER_CALL: u64 = 2;

pub(super) fn align(
    program: &Program<'_>,
    graph: &Graph<'_>,
    copies: &mut [BlockCopy],
    parts: &[Part],
) {
    let entry = CopyIndex::original(Graph::ENTRY);
    let calls = copies[entry.index()].count.unwrap_or(0);
    let mut places = vec![(0, 0); copies.len()];
    for (number, part) in parts.iter().enumerate() {
        for (rank, &copy) in part.copies.iter().enumerate() {
            places[copy] = (number, rank);
        }
    }

    for part in parts.iter().filter(|part| part.kind.is_hot()) {
        let live: Vec<CopyIndex> = part
            .copies
            .iter()
            .copied()
            .filter(|&copy| copies[copy.index()].pruned_to.is_none())
            .collect();
        let mut back_edges: Vec<(CopyIndex, Option<u64>)> = Vec::new();
        for &from in &live {
            let is_backward =
                |to: CopyIndex| places[to].0 == places[from].0 && places[to].1 <= places[from].1;
            if !graph.blocks[copies[from.index()].block].has_indirect_jump {
                back_edges.extend(
                    copies[from.index()]
                        .edges
                        .iter()
                        .filter(|edge| is_backward(edge.to))
                        .map(|edge| (edge.to, edge.count)),
                );
            }
        }
        back_edges.sort_unstable();
        for edges in back_edges.chunk_by(|one, other| one.0 == other.0) {
            let head = edges[0].0;
            let rank = live.partition_point(|&copy| places[copy].1 < places[head].1);
            let falling_in = rank.checked_sub(1).and_then(|previous| {
                copies[live[previous].index()]
                    .edges
                    .iter()
                    .find(|edge| edge.to == head)?
                    .count
            });
            let is_worth_it = match edges
                .iter()
                .filter_map(|edge| edge.1)
                .reduce(u64::saturating_add)
            {
                Some(rounds) => {
                    rounds / ROUNDS_PER_FALL_IN > falling_in.unwrap_or(0)
                        && rounds / ROUNDS_PER_CALL >= calls
                }
                // With nothing measured, the compiler's choice stands.
                None => {
                    copies[head.index()].count.is_none()
                        && copies[head.index()].id.copy == 0
                        && was_aligned(graph, &copies[head.index()])
                }
            };
            if is_worth_it && !graph.blocks[copies[head.index()].block].span.is_empty() {
                copies[head.index()].alignment = USUAL;
            }
        }
    }
    copies[entry.index()].alignment = entry_alignment(program, graph.ranges[0].start);
}

fn was_aligned(graph: &Graph<'_>, copy: &BlockCopy) -> bool {
    let start = graph.blocks[copy.block].span.start;
    let previous = copy
        .block
        .index()
        .checked_sub(1)
        .map(|previous| &graph.blocks[previous]);
    start.0.is_multiple_of(USUAL.into())
        && previous.is_some_and(|previous| previous.span.end < start)
}

/// The old entry's alignment. More than the usual counts only where padding shows that it was asked
/// for, or where a pointer to the function may rely on it.
fn entry_alignment(program: &Program<'_>, entry: Addr) -> u32 {
    const CACHE_LINE: u32 = 64;
    let old = program
        .image
        .alignment_of(entry)
        .min(crate::format::elf::PAGE) as u32;
    let previous = program
        .range_at(entry)
        .and_then(|range| range.index().checked_sub(1));
    let is_padded =
        previous.is_some_and(|previous| entry - program.ranges[previous].span.end >= USUAL.into());
    match old {
        _ if is_padded => old,
        _ if program.is_address_taken(entry) => old.min(CACHE_LINE),
        // Pointers to member functions need the low bit clear.
        2..USUAL => 2,
        _ => old.min(USUAL),
    }
}
