//! Inlining leaf functions, as `@inline` lines ask.
//!
//! The calling block is cut in two behind the call. The call then counts as a jump to a copy of the
//! callee's blocks, and each `ret` as a jump to the second half, so the usual branch rules remove
//! most of both. The callee's likeliest way through lies in line, and the rest further on.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::warnings::{Warning, Warnings};
use super::{BlockCopy, CopyIndex, Edge, Part, PartKind, cloning};
use crate::base::ids::{Addr, Span};
use crate::format::profile::{BlockId, CopyId, Counts, FunctionProfile};
use crate::recover::{
    Block, BlockIndex, Branch, Continuation, FunctionIndex, Graph, Program, Target,
};
use crate::x86;

/// A function that can be inlined, with its own counts.
pub(super) struct Leaf<'data> {
    pub(super) graph: Graph<'data>,
    /// One for each block.
    counts: Vec<BlockCopy>,
    /// The likeliest way from the entry to a return.
    trace: Vec<BlockIndex>,
}

/// By entry.
pub(super) type Leaves<'data> = FxHashMap<Addr, Leaf<'data>>;

/// The functions that some entry asks to inline, where that can be done.
pub(super) fn find_leaves<'data>(
    program: &Program<'data>,
    matches: &[(&FunctionProfile, Option<FunctionIndex>)],
    is_excluded: impl Fn(FunctionIndex) -> bool + Sync,
) -> Leaves<'data> {
    let calls = matches.iter().flat_map(|(entry, _)| &entry.inlined_calls);
    let wanted: FxHashSet<FunctionIndex> = calls
        .flat_map(|(_, callee)| program.named(callee))
        .collect();
    let entries: FxHashMap<_, _> = matches
        .iter()
        .filter_map(|&(entry, function)| Some((function?, entry)))
        .collect();
    let leaf = |function| {
        let graph = program.leaf(function).filter(|_| !is_excluded(function))?;
        Some((
            graph.ranges[0].start,
            Leaf::new(graph, entries.get(&function).copied()),
        ))
    };
    wanted.into_par_iter().filter_map(leaf).collect()
}

impl<'data> Leaf<'data> {
    fn new(graph: Graph<'data>, entry: Option<&FunctionProfile>) -> Self {
        // What the callee's clones did, its originals do here.
        let blocks = entry.iter().flat_map(|entry| entry.block_counts.iter());
        let edges = entry.iter().flat_map(|entry| entry.edge_counts.iter());
        let original = |id: CopyId| CopyId::from(id.block);
        let merged = FunctionProfile {
            block_counts: Counts::summed(blocks.map(|(id, count)| (original(id), count))),
            edge_counts: Counts::summed(edges.map(|((a, b), n)| ((original(a), original(b)), n))),
            ..FunctionProfile::default()
        };
        let counts = cloning::clone_paths(&graph.blocks, &merged, "", &mut Warnings::default());
        let trace = likeliest_way(&graph, &counts);
        Self {
            graph,
            counts,
            trace,
        }
    }
}

/// The way whose rarest edge is the most frequent, and among such the shortest.
fn likeliest_way(graph: &Graph<'_>, counts: &[BlockCopy]) -> Vec<BlockIndex> {
    use std::cmp::Reverse;
    let mut came_from = vec![None; counts.len()];
    let mut pending =
        std::collections::BinaryHeap::from([(u64::MAX, Reverse(0), Graph::ENTRY, Graph::ENTRY)]);
    while let Some((width, Reverse(length), block, from)) = pending.pop() {
        if came_from[block].is_some() {
            continue;
        }
        came_from[block] = Some(from);
        if graph.blocks[block].leaves {
            let back = |&block: &BlockIndex| came_from[block].filter(|_| block != Graph::ENTRY);
            let mut way: Vec<_> = std::iter::successors(Some(block), back).collect();
            way.reverse();
            return way;
        }
        for (&to, edge) in graph.blocks[block]
            .successors
            .iter()
            .zip(&counts[block.index()].edges)
        {
            pending.push((
                width.min(edge.count.unwrap_or(0)),
                Reverse(length + 1),
                to,
                block,
            ));
        }
    }
    vec![Graph::ENTRY]
}

pub(super) struct Inliner<'a, 'data> {
    pub(super) program: &'a Program<'data>,
    pub(super) leaves: &'a Leaves<'data>,
    pub(super) graph: &'a mut Graph<'data>,
    pub(super) copies: &'a mut Vec<BlockCopy>,
}

impl Inliner<'_, '_> {
    /// Inlines the calls that `entry` names, wherever a cluster has a copy of their block.
    pub(super) fn apply(
        &mut self,
        parts: &mut [Part],
        entry: &FunctionProfile,
        name: &str,
        warnings: &mut Warnings,
    ) {
        let mut wanted: FxHashMap<BlockId, Vec<Addr>> = FxHashMap::default();
        for (block, callee) in &entry.inlined_calls {
            let entries = self
                .program
                .named(callee)
                .into_iter()
                .map(|callee| self.program.functions[callee].entry);
            let callees: Vec<Addr> = entries
                .filter(|entry| self.leaves.contains_key(entry))
                .collect();
            if callees.is_empty() {
                warnings.add(Warning::NotInlined, || format!("{callee} in {name}"));
            }
            wanted.entry(*block).or_default().extend(callees);
        }
        if wanted.is_empty() {
            return;
        }
        let mut unexecuted = Vec::new();
        for part in parts.iter_mut().filter(|part| part.kind.is_hot()) {
            let mut side_ways = Vec::new();
            for mut copy in std::mem::take(&mut part.copies) {
                let falls_in = part.copies.last().is_some_and(|&last| {
                    self.copies[last].edges.iter().any(|edge| edge.to == copy)
                });
                if !falls_in {
                    part.copies.append(&mut side_ways);
                }
                part.copies.push(copy);
                while let Some((call, callee)) = wanted
                    .get(&self.copies[copy].id.block)
                    .and_then(|callees| self.first_call(copy, callees))
                {
                    let leaf = &self.leaves[&callee];
                    let (first, rest) = self.inline(copy, call, leaf);
                    let copy_of = |block: BlockIndex| CopyIndex::new(first + block.index());
                    part.copies
                        .extend(leaf.trace.iter().copied().map(copy_of).chain([rest]));
                    for other in leaf
                        .graph
                        .block_indices()
                        .filter(|block| !leaf.trace.contains(block))
                        .map(copy_of)
                    {
                        match self.copies[other].count {
                            Some(1..) => side_ways.push(other),
                            _ => unexecuted.push(other),
                        }
                    }
                    copy = rest;
                }
            }
            part.copies.append(&mut side_ways);
        }
        let cold = parts.iter().position(|part| part.kind == PartKind::Cold);
        parts[cold.unwrap_or(0)].copies.append(&mut unexecuted);
        self.graph
            .references
            .sort_by_key(|reference| (reference.instruction, reference.field.map(|field| field.0)));
        self.graph
            .references
            .dedup_by_key(|reference| (reference.instruction, reference.field));
    }

    /// The copy's first call to one of `callees`, if the block can be cut there.
    fn first_call(&self, copy: CopyIndex, callees: &[Addr]) -> Option<(Span, Addr)> {
        let index = self.copies[copy].block;
        let block = &self.graph.blocks[index];
        let call = self
            .graph
            .calls_in(index)
            .iter()
            .find(|call| call.target.is_some_and(|target| callees.contains(&target)))?;
        let goes_on = call.span.end < block.span.end
            || matches!(block.continuation, Continuation::FallsTo(_));
        let is_straight = block.inner_targets.is_empty()
            && block
                .branches
                .iter()
                .all(|branch| branch.span.start > call.span.start);
        (goes_on && is_straight).then_some((call.span, call.target?))
    }

    /// Returns the place of the first of the callee's copies, and the copy for the block's rest.
    fn inline(&mut self, copy: CopyIndex, call: Span, leaf: &Leaf<'_>) -> (usize, CopyIndex) {
        let (first_block, first_copy, length) = (
            self.graph.blocks.len(),
            self.copies.len(),
            leaf.graph.blocks.len(),
        );
        let block_at = |offset: usize| BlockIndex::new(first_block + offset);
        let (rest_block, rest) = (block_at(length), CopyIndex::new(first_copy + length));
        let caller = self.copies[copy].clone();
        let whole = self.graph.blocks[caller.block].clone();
        let jump = |span, to| Branch {
            span,
            condition: None,
            target: Target::Block(to),
        };
        let calls = leaf.counts[0].count.unwrap_or(0).max(1);
        let scaled = |count: Option<u64>| {
            let share =
                u128::from(count.unwrap_or(0)) * u128::from(caller.count?) / u128::from(calls);
            Some(u64::try_from(share).unwrap_or(u64::MAX))
        };

        for (offset, (source, counted)) in leaf.graph.blocks.iter().zip(&leaf.counts).enumerate() {
            let mut block = Block {
                id: whole.id,
                range: whole.range,
                inlined_at: Some(call.start),
                leaves: false,
                ..source.clone()
            };
            block
                .successors
                .iter_mut()
                .for_each(|to| *to = block_at(to.index()));
            for branch in &mut block.branches {
                if let Target::Block(to) = &mut branch.target {
                    *to = block_at(to.index());
                }
            }
            if let Continuation::FallsTo(to) = &mut block.continuation {
                *to = block_at(to.index());
            }
            let edges = counted.edges.iter().map(|edge| Edge {
                to: CopyIndex::new(first_copy + edge.to.index()),
                count: scaled(edge.count),
            });
            let mut edges: smallvec::SmallVec<_> = edges.collect();
            if source.leaves {
                let body = x86::leaf::body_size(self.program.image.bytes(source.span)).unwrap_or(0);
                block.branches.push(jump(
                    Span::new(source.span.start + body as u64, source.span.end),
                    rest_block,
                ));
                block.successors.push(rest_block);
                edges.push(Edge {
                    to: rest,
                    count: scaled(counted.count),
                });
            }
            self.graph.blocks.push(block);
            // Numbered as a clone: the callee's own code is what stands for these addresses.
            let id = CopyId {
                block: whole.id,
                copy: u32::MAX,
            };
            self.copies.push(BlockCopy {
                id,
                block: block_at(offset),
                edges,
                count: scaled(counted.count),
                pruned_to: None,
                alignment: 1,
                room_in_line: 0,
            });
        }
        self.graph.references.extend(&leaf.graph.references);

        let head = Block {
            id: whole.id,
            span: Span::new(whole.span.start, call.end),
            range: whole.range,
            successors: smallvec::smallvec![block_at(0)],
            branches: smallvec::smallvec![jump(call, block_at(0))],
            pads: whole.pads.clone(),
            has_calls: whole.has_calls,
            is_landing_pad: whole.is_landing_pad,
            is_label: whole.is_label,
            ..Block::default()
        };
        let tail = Block {
            span: Span::new(call.end, whole.span.end),
            is_landing_pad: false,
            is_label: false,
            ..whole
        };
        self.graph.blocks.extend([tail, head]);
        self.copies[copy].block = block_at(length + 1);
        self.copies[copy].edges = smallvec::smallvec![Edge {
            to: CopyIndex::new(first_copy),
            count: caller.count
        }];
        self.copies.push(BlockCopy {
            block: rest_block,
            ..caller
        });
        (first_copy, rest)
    }
}
