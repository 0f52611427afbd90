//! A function's recovered blocks on one side, and matching them with the other side and a profile.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};

use super::inlining::Inlining;
use super::placed::Placed;
use super::traffic;
use crate::format::elf::symbols::OLD_BODY_SUFFIX;
use crate::format::profile::{BlockId, FunctionProfile};
use crate::profiling::stale::{Shape, match_blocks};
use crate::recover::{Call, Graph, Program};

pub(super) struct Side<'a, 'data> {
    program: &'a Program<'data>,
    pub(super) graph: Graph<'data>,
    shape: Shape,
    /// Whether a rewrite has moved it.
    is_moved: bool,
    pub(super) placed: &'a mut Placed,
}

impl<'a, 'data> Side<'a, 'data> {
    pub(super) fn new(
        program: &'a Program<'data>,
        graph: Graph<'data>,
        placed: &'a mut Placed,
    ) -> Self {
        let shape = Shape::of(program, &graph).with_map_ids(&graph);
        placed.add_blocks(&graph, &shape);
        let old_body = format!("{}{OLD_BODY_SUFFIX}", program.name(graph.function));
        Self {
            program,
            graph,
            shape,
            is_moved: program.has_name(&old_body),
            placed,
        }
    }

    /// Whether the entry's ids mean this side's blocks.
    fn is_described_by(&mut self, entry: &FunctionProfile) -> bool {
        if let Some(then) = Shape::stored_in(entry) {
            if let Some(inlining) = Inlining::between(&then, &self.shape)
                && self.is_moved
                && !entry.inlined_calls.is_empty()
            {
                inlining.undo(&mut self.shape);
                return true;
            }
            return then.has_same_code_as(&self.shape);
        }
        if let Some((then, now)) = Shape::then_and_now(self.program, &self.graph, entry) {
            return then
                .ids_if_unchanged(&now.with_map_ids(&self.graph))
                .is_some();
        }
        let ids: FxHashSet<BlockId> = self.shape.nodes.iter().map(|node| node.id).collect();
        (entry.block_counts.iter()).all(|(copy, _)| ids.contains(&copy.block))
    }

    /// The entry's counts in this side's ids, and the weight that found a place.
    pub(super) fn counts<'entry>(
        &mut self,
        entry: &'entry FunctionProfile,
    ) -> Option<(Cow<'entry, FunctionProfile>, u64)> {
        let fits = self.is_described_by(entry);
        match fits && !entry.edge_counts.is_empty() {
            true => Some((Cow::Borrowed(entry), entry.weight())),
            false => self.estimate(entry, fits.then_some(&self.shape)),
        }
    }

    /// `measured` stands in for the shape of the measured code, if the entry does not have it.
    fn estimate(
        &self,
        entry: &FunctionProfile,
        measured: Option<&Shape>,
    ) -> Option<(Cow<'static, FunctionProfile>, u64)> {
        let (then, now) = Shape::then_and_now(self.program, &self.graph, entry)
            .map(|(then, now)| (then, now.with_map_ids(&self.graph)))
            .or_else(|| Some((measured?.clone(), self.shape.clone())))?;
        let code = (self.program, &self.graph);
        let (estimate, weight) = traffic::estimate(entry, [&then, &now], code, self.placed);
        Some((Cow::Owned(estimate), weight))
    }

    fn blocks_that_call_a_leaf(&self, inlining: &Inlining) -> FxHashSet<BlockId> {
        let is_leaf = |call: &Call| {
            let callee = call
                .target
                .and_then(|it| self.program.function_with_entry(it));
            let graph = callee.and_then(|callee| self.program.graph(callee).ok());
            graph.is_some_and(|graph| graph.calls.is_empty())
        };
        (self.graph.block_indices().zip(&self.shape.nodes))
            .filter(|(_, node)| inlining.callers.contains(&node.id))
            .filter(|(block, _)| self.graph.calls_in(*block).iter().any(is_leaf))
            .map(|(_, node)| node.id)
            .collect()
    }

    /// Each part as its blocks' ids, each with the places of the cloned blocks that it leads to.
    pub(super) fn arrangement(&self, inlining: &Inlining) -> Vec<Vec<(BlockId, Vec<usize>)>> {
        let blocks = &self.placed.blocks;
        let mut parts: Vec<Vec<usize>> = vec![Vec::new(); self.placed.parts.len()];
        (blocks.iter().enumerate()).for_each(|(at, block)| parts[block.part].push(at));
        // The order of parts in memory is the linker's affair.
        parts[1..]
            .sort_by_cached_key(|part| Vec::from_iter(part.iter().map(|&it| blocks[it].id.block)));
        let places: FxHashMap<usize, usize> = parts.iter().flatten().copied().zip(0..).collect();
        let clones = blocks.iter().filter(|block| block.id.copy > 0);
        let cloned: FxHashSet<BlockId> = clones.map(|block| block.id.block).collect();
        let (nodes, ends) = (&self.shape.nodes, self.shape.ends());
        let describe = |&at: &usize| {
            let node = &nodes[at];
            let targets = (node.successors.iter().map(|&to| ends[to]))
                .filter(|_| !inlining.hosts.contains_key(&node.id))
                .filter(|_| node.hash != 0 && !self.graph.blocks[at].has_indirect_jump)
                .filter(|&to| nodes[to].hash != 0 && cloned.contains(&nodes[to].id));
            let mut targets: Vec<usize> = targets.map(|to| places[&to]).collect();
            targets.sort_unstable();
            targets.dedup();
            (node.id, targets)
        };
        (parts.iter().map(|part| part.iter().map(describe).collect())).collect()
    }
}

/// `Some` if the two have the same ids and code, but for the inlining that it describes.
pub(super) fn reconcile(a: &mut Side<'_, '_>, b: &mut Side<'_, '_>) -> Option<Inlining> {
    if a.shape.has_same_code_as(&b.shape) {
        return Some(Inlining::default());
    }
    let inlining = match (a.is_moved, b.is_moved) {
        (_, true) => Inlining::between(&a.shape, &b.shape)?,
        (true, false) => Inlining::between(&b.shape, &a.shape)?,
        (false, false) => return None,
    };
    let mut explained = a.blocks_that_call_a_leaf(&inlining);
    explained.extend(b.blocks_that_call_a_leaf(&inlining));
    (explained == inlining.callers).then(|| {
        inlining.undo(&mut a.shape);
        inlining.undo(&mut b.shape);
        inlining
    })
}

/// Returns the weight that found a place on each side.
pub(super) fn add_counts(
    entry: &FunctionProfile,
    sides: &mut [Option<Side<'_, '_>>; 2],
    has_same_ids: bool,
) -> [u64; 2] {
    let fits = (sides.each_mut()).map(|it| it.as_mut().is_some_and(|it| it.is_described_by(entry)));
    // The other side inherits from the one that fits or, if none does, has the fewer clones.
    let mut order = [0, 1];
    order.sort_by_key(|&at| {
        (
            !fits[at],
            sides[at].as_ref().map(|it| (it.is_moved, it.placed.clones)),
        )
    });
    let fitting = (sides[order[0]].as_ref()).filter(|_| fits[order[0]]);
    let measured = fitting.map(|side| side.shape.clone());

    let mut weights = [0; 2];
    let mut counts: Option<(Cow<'_, FunctionProfile>, u64)> = None;
    for at in order {
        let Some(side) = &mut sides[at] else { continue };
        let is_first = at == order[0];
        if is_first && fits[at] && !entry.edge_counts.is_empty() {
            counts = Some((Cow::Borrowed(entry), entry.weight()));
        } else if counts.is_none() || !has_same_ids {
            counts = side.estimate(entry, measured.as_ref());
        }
        if let Some((counts, weight)) = &counts {
            traffic::apply(counts, side.placed);
            weights[at] = *weight;
        }
    }
    weights
}

/// Gives blocks their counterparts and branch changes. Returns whether the code is the same.
pub(super) fn pair_blocks(a: &mut Side<'_, '_>, b: &mut Side<'_, '_>, has_same_ids: bool) -> bool {
    let counterparts = match has_same_ids {
        true => a.placed.places_of(b.placed),
        false => match_blocks(&a.shape, &b.shape),
    };
    a.placed.pair_with(b.placed, counterparts);
    let all_found = |own: &Side<'_, '_>, other: &Shape| {
        (own.placed.blocks.iter().zip(&own.shape.nodes)).all(|(block, node)| {
            node.hash == 0
                || (block.counterpart).is_some_and(|it| other.nodes[it].hash == node.hash)
        })
    };
    has_same_ids || all_found(a, &b.shape) && all_found(b, &a.shape)
}
