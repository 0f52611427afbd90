//! Keeping hot runs of code in few cache lines, as `@align.1 cache-lines` asks.
//!
//! A processor fetches from one line at a time, up to the first taken branch. So a *run*, which
//! leads from a branch target to the next likely taken branch, costs a fetch for each line that it
//! touches. Padding in front of the target saves one if the run's remainder would not fit otherwise.

use super::{BlockCopy, CopyIndex, Part};
use crate::recover::Graph;
use crate::x86::encode::NEAR_JUMP_SIZE;

pub(crate) const LINE: u32 = 64;
/// Padding is priced so that this many bytes would have to save a fetch for each block executed.
const BYTES_FOR_ALL_BLOCKS: u64 = 1_000_000;
/// What running through padding costs, in fetches.
const COST_OF_FALLING_IN: u64 = 4;
/// A run's size is a guess until branches are sized, and a tight fit gains little.
const MARGIN: u64 = 12;
const LONGEST_RUN: u64 = 256;

/// What a byte of padding must save, in a profile whose block counts add up to `weight`.
pub(super) fn byte_price(weight: u64) -> u64 {
    (weight / BYTES_FOR_ALL_BLOCKS).max(1)
}

pub(super) fn fit(graph: &Graph<'_>, copies: &mut [BlockCopy], parts: &[Part], price: u64) {
    if copies.iter().all(|copy| copy.count <= Some(price)) {
        return;
    }
    for part in parts
        .iter()
        .filter(|part| part.kind.is_hot() && part.window_price.is_none())
    {
        let mut live = part.copies.clone();
        live.retain(|copy| copies[copy.index()].pruned_to.is_none());
        for rank in 0..live.len() {
            let falling_in = rank
                .checked_sub(1)
                .map_or(0, |before| falling_on(graph, copies, &live[before..]));
            let count = copies[live[rank].index()].count.unwrap_or(0);
            let gain = count.saturating_sub(falling_in.saturating_mul(1 + COST_OF_FALLING_IN));
            if gain <= price {
                continue;
            }
            let remainder =
                (run_size(graph, copies, &live[rank..]).max(1) - 1) % u64::from(LINE) + 1;
            let room = (remainder + MARGIN).min(LINE.into());
            // Where padding is needed, it takes half of the room on average.
            if gain / price > room / 2 {
                copies[live[rank].index()].room_in_line = room as u8;
                // Offsets in a part only say where its lines start if the part starts one.
                let first = &mut copies[live[0].index()];
                first.alignment = first.alignment.max(LINE);
            }
        }
    }
}

/// How often the first of `order` falls into the second.
pub(crate) fn falling_on(graph: &Graph<'_>, copies: &[BlockCopy], order: &[CopyIndex]) -> u64 {
    let copy = &copies[order[0].index()];
    let next = order
        .get(1)
        .filter(|_| !graph.blocks[copy.block].has_indirect_jump);
    let edges = copy.edges.iter().filter(|edge| Some(&edge.to) == next);
    edges
        .filter_map(|edge| edge.count)
        .fold(0, u64::saturating_add)
}

/// The bytes from the first of `order` to a call, or to where half of its flow has branched off.
fn run_size(graph: &Graph<'_>, copies: &[BlockCopy], order: &[CopyIndex]) -> u64 {
    const WHOLE: u128 = 1 << 16;
    let (mut size, mut share) = (0, WHOLE);
    for rank in 0..order.len().min(LONGEST_RUN as usize) {
        let copy = &copies[order[rank].index()];
        let block = &graph.blocks[copy.block];
        let is_inlined = |call| block.branches.iter().any(|branch| branch.span == call);
        if let Some(call) = graph
            .calls_of(block)
            .first()
            .filter(|call| !is_inlined(call.span))
        {
            return size + (call.span.end - block.span.start);
        }
        let falling = falling_on(graph, copies, &order[rank..]);
        let keeps_a_branch =
            (block.branches.iter()).any(|branch| branch.condition.is_some() || falling == 0);
        size += block.span.size()
            - block
                .branches
                .iter()
                .map(|branch| branch.span.size())
                .sum::<u64>();
        size += u64::from(keeps_a_branch) * NEAR_JUMP_SIZE;
        share = share.min(WHOLE) * u128::from(falling) / u128::from(copy.count.unwrap_or(0).max(1));
        if share < WHOLE / 2 || size > LONGEST_RUN {
            break;
        }
    }
    size
}
