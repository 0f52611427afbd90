//! Path cloning, by LLVM's rules.
//!
//! `p b0 b1 .. bn` clones `b1..bn`, and turns `b0`'s edge and each clone's edge along the path to
//! the next clone. Paths apply in order, each to the graph that the earlier ones left.

use rustc_hash::FxHashMap;

use super::warnings::{Warning, Warnings};
use super::{BlockCopy, CopyIndex, Edge};
use crate::format::profile::{BlockId, FunctionProfile};
use crate::recover::{Block, BlockIndex, Target};

/// The originals, then the clones in the order of their making.
pub(super) fn clone_paths(
    blocks: &[Block],
    entry: &FunctionProfile,
    name: &str,
    warnings: &mut Warnings,
) -> Vec<BlockCopy> {
    let mut cloner = Cloner {
        blocks,
        entry,
        searched_to: (0, 0),
        copies: Vec::with_capacity(blocks.len() + entry.paths.iter().map(Vec::len).sum::<usize>()),
    };
    for (index, block) in blocks.iter().enumerate() {
        let edges = block.successors.iter().map(|&to| Edge {
            to: CopyIndex::original(to),
            count: None,
        });
        let mut copy = BlockCopy {
            id: block.id.into(),
            block: BlockIndex::new(index),
            edges: edges.collect(),
            count: None,
            pruned_to: None,
            alignment: 1,
            room_in_line: 0,
            spills: Default::default(),
        };
        cloner.take_given_counts(&mut copy);
        cloner.copies.push(copy);
    }
    if entry.paths.is_empty() {
        return cloner.copies;
    }

    let by_id: FxHashMap<BlockId, BlockIndex> = (cloner.copies.iter())
        .map(|copy| (copy.id.block, copy.block))
        .collect();
    let mut counters: FxHashMap<BlockId, u32> = FxHashMap::default();
    let mut next_number = |id| {
        *counters
            .entry(id)
            .and_modify(|count| *count += 1)
            .or_insert(1)
    };
    for path in &entry.paths {
        match cloner.check(path, &by_id) {
            Ok(steps) => {
                let mut previous = CopyIndex::original(by_id[&path[0]]);
                for (&id, slot) in path[1..].iter().zip(steps) {
                    previous = cloner.clone_behind(previous, slot, by_id[&id], next_number(id));
                }
            }
            Err(cause) => {
                // LLVM uses up a number for every id of a rejected path, the first included.
                for &id in path {
                    next_number(id);
                }
                warnings.add(Warning::RejectedPath, || {
                    let ids: Vec<String> = path.iter().map(BlockId::to_string).collect();
                    format!("`p {}` in {name} ({cause})", ids.join(" "))
                });
            }
        }
    }
    cloner.copies
}

struct Cloner<'a> {
    blocks: &'a [Block],
    entry: &'a FunctionProfile,
    copies: Vec<BlockCopy>,
    /// Places in the entry's block and edge counts.
    searched_to: (usize, usize),
}

impl Cloner<'_> {
    /// Takes the counts that the profile gives for this very copy.
    fn take_given_counts(&mut self, copy: &mut BlockCopy) {
        let (next_block, next_edge) = &mut self.searched_to;
        let own = self
            .entry
            .block_counts
            .run(next_block, |id| id.cmp(&copy.id));
        copy.count = own.first().map(|&(_, count)| count);
        let given = (self.entry.edge_counts).run(next_edge, |(from, _)| from.cmp(&copy.id));
        if given.is_empty() {
            return copy.edges.iter_mut().for_each(|edge| edge.count = None);
        }
        let successors = &self.blocks[copy.block.index()].successors;
        for (edge, successor) in copy.edges.iter_mut().zip(successors) {
            let id = self.blocks[successor.index()].id;
            let to_any_copy = given[given.partition_point(|&((_, to), _)| to.block < id)..].iter();
            edge.count = to_any_copy
                .map_while(|&((_, to), count)| (to.block == id).then_some(count))
                .reduce(u64::saturating_add);
        }
    }

    /// For each step of a valid path, the edge that it takes.
    fn check(
        &self,
        path: &[BlockId],
        by_id: &FxHashMap<BlockId, BlockIndex>,
    ) -> Result<Vec<usize>, String> {
        let find = |id| {
            by_id
                .get(id)
                .copied()
                .ok_or_else(|| format!("no block has id {id}"))
        };
        let mut previous = find(path.first().ok_or("it is empty")?)?;
        let mut steps = Vec::new();
        for id in &path[1..] {
            let next = find(id)?;
            let (from, to) = (&self.blocks[previous.index()], &self.blocks[next.index()]);
            if from.has_indirect_jump {
                return Err(format!("block {} ends in an indirect jump", from.id));
            }
            if !to.is_clonable() {
                return Err(format!(
                    "block {id} is a landing pad or has a call with one"
                ));
            }
            steps.push(
                self.edge_between(previous, next)
                    .ok_or_else(|| format!("block {id} does not follow block {}", from.id))?,
            );
            previous = next;
        }
        Ok(steps)
    }

    /// A jump to an empty block looks like one to the block that shares its address.
    fn edge_between(&self, from: BlockIndex, to: BlockIndex) -> Option<usize> {
        let edges = &self.copies[CopyIndex::original(from)].edges;
        let behind_empty = |&block: &BlockIndex| {
            let block = &self.blocks[block.index()];
            block.forwards_to().filter(|next| {
                block.span.is_empty() && self.blocks[next.index()].span.start == block.span.start
            })
        };
        let is_branched_to = |block| {
            self.blocks[from.index()]
                .branches
                .iter()
                .any(|branch| branch.target == Target::Block(block))
        };
        std::iter::successors(Some(to), behind_empty)
            .filter(|&block| block == to || is_branched_to(block))
            .find_map(|block| {
                edges
                    .iter()
                    .position(|edge| edge.to == CopyIndex::original(block))
            })
    }

    /// Clones `block` and turns an edge of `previous` to the clone.
    fn clone_behind(
        &mut self,
        previous: CopyIndex,
        slot: usize,
        block: BlockIndex,
        number: u32,
    ) -> CopyIndex {
        let (original, index) = (
            CopyIndex::original(block),
            CopyIndex::new(self.copies.len()),
        );
        let mut clone = self.copies[original].clone();
        clone.id.copy = number;
        self.take_given_counts(&mut clone);
        if let (None, Some(arriving)) = (clone.count, self.copies[previous].edges[slot].count) {
            move_flow(
                &mut self.copies[original],
                &mut clone,
                arriving,
                (previous == original).then_some(slot),
            );
        }
        self.copies[previous].edges[slot].to = index;
        self.copies.push(clone);
        index
    }
}

/// Moves the flow that arrives along the path from the original to its clone, and shares it out
/// over the edges as the original's was. `self_loop` is the edge that arrives, if it is the
/// original's own: then the two take turns.
fn move_flow(
    original: &mut BlockCopy,
    clone: &mut BlockCopy,
    arriving: u64,
    self_loop: Option<usize>,
) {
    let Some(count) = original.count.map(u128::from) else {
        clone.count = Some(arriving);
        return;
    };
    let arriving = u128::from(arriving).min(count);
    let (moved, turned_back, looping) = match self_loop {
        Some(_) if arriving > 0 => {
            // Each run of the clone follows one of the original, and uses the edge at most twice.
            let moved = (arriving * count / (count + arriving)).max(arriving.div_ceil(2));
            (moved, arriving - moved, arriving)
        }
        _ => (arriving, 0, 0),
    };
    let others = || {
        original
            .edges
            .iter()
            .enumerate()
            .filter(|(slot, _)| Some(*slot) != self_loop)
    };
    let leaving: u128 = others()
        .filter_map(|(_, edge)| edge.count)
        .map(u128::from)
        .sum();
    let (to_share, total) = (moved - turned_back, leaving.max(count - looping).max(1));

    // Rounding the running total keeps the shares' sum exact.
    let (mut seen, mut shared) = (0u128, 0u128);
    for (slot, (kept, taken)) in original.edges.iter_mut().zip(&mut clone.edges).enumerate() {
        let Some(edge_count) = kept.count.map(u128::from) else {
            continue;
        };
        let share = if Some(slot) == self_loop {
            turned_back
        } else {
            seen += edge_count;
            let so_far = seen
                .checked_mul(to_share)
                .map_or(seen / total * to_share, |product| product / total);
            let share = so_far.saturating_sub(shared).min(edge_count);
            shared += share;
            share
        };
        kept.count = Some((edge_count - share) as u64);
        taken.count = Some(share as u64);
    }
    original.count = Some((count - moved) as u64);
    clone.count = Some(moved as u64);
}
