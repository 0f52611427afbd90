//! Bypassing the blocks that are empty or only a jump.

use super::{BlockCopy, CopyIndex, OldBody, Part};
use crate::recover::{Block, Graph};

/// Turns every edge into such a block to where it leads. The copy there takes the highest count
/// of those that it now stands for, so that the order of visiting cannot matter.
pub(super) fn prune(blocks: &[Block], copies: &mut [BlockCopy], parts: &[Part]) {
    let forward = |index: CopyIndex| {
        let copy = &copies[index.index()];
        let block = &blocks[copy.block.index()];
        let has_own_address = copy.id.copy == 0
            && (copy.block == Graph::ENTRY || block.is_landing_pad || block.is_label);
        (block.forwards_to().is_some() && !has_own_address).then(|| copy.edges[0].to)
    };
    let mut next: Vec<Option<CopyIndex>> = vec![None; copies.len()];
    // A part that the profile asks for does not vanish.
    for part in parts
        .iter()
        .filter(|part| part.copies.iter().any(|&copy| forward(copy).is_none()))
    {
        for &copy in &part.copies {
            next[copy] = forward(copy);
        }
    }

    if next.iter().all(Option::is_none) {
        return;
    }

    let mut on_walk = vec![false; copies.len()];
    for start in (0..copies.len()).map(CopyIndex::new) {
        if next[start].is_none() {
            continue;
        }
        let mut walk = Vec::new();
        let mut at = start;
        while let (Some(further), None, false) =
            (next[at], copies[at.index()].pruned_to, on_walk[at])
        {
            on_walk[at] = true;
            walk.push(at);
            at = further;
        }
        // A cycle of jumps is an endless loop, which stays whole.
        if let Some(cycle) = walk.iter().position(|&visited| visited == at) {
            walk.drain(cycle..).for_each(|member| next[member] = None);
        }
        let end = copies[at.index()].pruned_to.unwrap_or(at);
        for pruned in walk {
            copies[pruned.index()].pruned_to = Some(end);
            copies[end.index()].count = copies[end.index()].count.max(copies[pruned.index()].count);
        }
    }

    let stand_ins: Vec<Option<CopyIndex>> = copies.iter().map(|copy| copy.pruned_to).collect();
    for edge in copies.iter_mut().flat_map(|copy| &mut copy.edges) {
        edge.to = stand_ins[edge.to].unwrap_or(edge.to);
    }
}

/// The copies with code that are left with no way to them from new code.
pub(super) fn unreached(
    blocks: &[Block],
    copies: &[BlockCopy],
    old_body: &OldBody,
) -> Vec<CopyIndex> {
    let mut is_reached = vec![false; copies.len()];
    is_reached[0] = true;
    let mut pending = vec![CopyIndex::new(0)];
    while let Some(copy) = pending.pop() {
        let copy = &copies[copy.index()];
        let pads = blocks[copy.block.index()]
            .pads
            .iter()
            .map(|&pad| CopyIndex::original(pad));
        pads.chain(copy.edges.iter().map(|edge| edge.to))
            .for_each(|next| {
                if !old_body.holds(next) && !std::mem::replace(&mut is_reached[next], true) {
                    pending.push(next);
                }
            });
    }
    let is_left = |&index: &CopyIndex| {
        let copy = &copies[index.index()];
        let block = &blocks[copy.block.index()];
        // Inlined code is reached through the block that called it.
        !is_reached[index]
            && !old_body.holds(index)
            && copy.pruned_to.is_none()
            && !block.span.is_empty()
            && !copy.is_added()
    };
    (0..copies.len())
        .map(CopyIndex::new)
        .filter(is_left)
        .collect()
}
