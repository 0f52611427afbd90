//! Cutting a function's instructions into blocks: by the address map, or else by disassembly.

use rustc_hash::FxHashMap;

use super::Block;
use super::body::{Body, Step};
use super::indirect::Indirect;
use crate::base::ids::{Addr, Span};
use crate::format::elf::addr_map::{Record, flag};
use crate::format::profile::BlockId;
use crate::x86::Flow;

/// The record's blocks, with its ids.
pub(super) fn from_record(body: &Body<'_>, record: &Record, ranges: &[Span]) -> Vec<Block> {
    let mut blocks = Vec::with_capacity(record.ranges.iter().map(|range| range.blocks.len()).sum());
    let places: FxHashMap<Addr, usize> = ranges.iter().map(|it| it.start).zip(0..).collect();
    for mapped in &record.ranges {
        // An empty range holds only empty blocks, which can be counted to any other.
        let range = places.get(&mapped.address).copied().unwrap_or(0);
        for block in &mapped.blocks {
            let is_landing_pad = block.flags & flag::LANDING_PAD != 0;
            let mut span = block.span;
            // A pad that starts a part has a no-op put before it, which is not its own.
            if is_landing_pad
                && span.start == mapped.address
                && !span.is_empty()
                && body.pads().binary_search(&(span.start + 1)).is_ok()
                && body.within(span)[0].flow == Flow::Nop
            {
                span.start = span.start + 1;
            }
            blocks.push(Block {
                id: BlockId(block.id),
                span,
                range,
                is_landing_pad,
                ..Block::default()
            });
        }
    }
    blocks
}

/// Basic blocks, without the padding between them.
pub(super) fn by_disassembly(body: &Body<'_>, indirect: &Indirect, ranges: &[Span]) -> Vec<Block> {
    let mut is_target = body.is_target.clone();
    let table_targets = indirect.tables.iter().flat_map(|table| &table.targets);
    for index in table_targets
        .chain(&indirect.labels)
        .filter_map(|&target| body.index_of(target))
    {
        is_target[index] = true;
    }
    let mut found = Vec::with_capacity(body.instructions.len() / 3 + 1);
    for (range, &span) in ranges.iter().enumerate() {
        let code = body.within(span);
        let is_target = &is_target[body.index_of(span.start).unwrap_or(0)..];
        let mut start = 0;
        for end in 1..=code.len() {
            let last = &code[end - 1];
            let ends_block =
                matches!(last.flow, Flow::Branch(..) | Flow::Trap) || last.flow.is_barrier();
            if end < code.len() && !ends_block && !is_target[end] {
                continue;
            }
            let is_dead_start = start > 0 && code[start - 1].flow.is_barrier() && !is_target[start];
            let kept = without_padding(
                &code[start..end],
                is_target[start],
                is_dead_start,
                end == code.len(),
            );
            if let (Some(first), Some(last)) = (kept.first(), kept.last()) {
                found.push((Span::new(first.address, last.end()), range));
            }
            start = end;
        }
    }
    let block = |(span, range)| Block {
        span,
        range,
        ..Block::default()
    };
    found.into_iter().map(block).collect()
}

fn without_padding(
    mut code: &[Step],
    is_target: bool,
    is_dead_start: bool,
    ends_range: bool,
) -> &[Step] {
    while is_dead_start && code.first().is_some_and(|step| step.flow.is_padding()) {
        code = &code[1..];
    }
    // A no-op that aligns nothing is there for a reason, such as a line to break on.
    let aligns = ends_range
        || code
            .last()
            .is_some_and(|last| last.end().0.is_multiple_of(8));
    let keep = usize::from(is_target);
    while aligns && code.len() > keep && code[code.len() - 1].flow == Flow::Nop {
        code = &code[..code.len() - 1];
    }
    code
}

/// Gives each block its offset in the function's ranges, laid end to end.
pub(super) fn number_by_offset(blocks: &mut [Block], ranges: &[Span]) {
    let bases: smallvec::SmallVec<[u64; 2]> = ranges
        .iter()
        .scan(0, |total, range| {
            Some(std::mem::replace(total, *total + range.size()))
        })
        .collect();
    let offset = |block: &Block| {
        (bases[block.range] + (block.span.start - ranges[block.range].start)) as u32
    };
    // An empty block shares its offset with the next, so it gets a number past the function's end.
    let mut spare = ranges.iter().map(|range| range.size() as u32).sum::<u32>()..;
    for (index, block) in blocks.iter_mut().enumerate() {
        let is_spare = index > 0 && (block.span.is_empty() || offset(block) == 0);
        block.id = BlockId(if is_spare {
            spare.next().unwrap_or_default()
        } else {
            offset(block)
        });
    }
}
