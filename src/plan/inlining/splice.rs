//! Putting excerpts into a caller.
//!
//! The calling block is cut in two behind the call. The call then counts as a jump to a copy of the
//! excerpt, and each `ret` as a jump to the second half, so the usual branch rules remove most of
//! both. A side exit is a copy of the call with another target. The likeliest way through lies in line,
//! and the rest further on.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::callees::{Callee, Callees};
use super::excerpt::{Inlined, Way};
use crate::base::ids::{Addr, Span};
use crate::format::profile::{BlockId, FunctionProfile};
use crate::plan::warnings::{Warning, Warnings};
use crate::plan::{BlockCopy, CopyIndex, Edge, Edit, Part, PartKind};
use crate::recover::{
    Block, BlockIndex, Branch, Continuation, FunctionIndex, Graph, Program, Target,
};
use crate::x86::encode::SIDE_EXIT;
use crate::x86::stack::{Gprs, Spills};
use crate::x86::{Aim, Snippet};

pub(in crate::plan) struct Inliner<'a, 'data> {
    pub(in crate::plan) program: &'a Program<'data>,
    pub(in crate::plan) callees: &'a Callees<'data>,
    pub(in crate::plan) graph: &'a mut Graph<'data>,
    pub(in crate::plan) copies: &'a mut Vec<BlockCopy>,
    pub(in crate::plan) edits: &'a mut Vec<Edit>,
    pub(in crate::plan) calls: &'a mut Vec<InlinedCall>,
}

/// One copy of a call that is inlined, for debug information.
#[derive(Debug)]
pub(crate) struct InlinedCall {
    pub(crate) call: Span,
    pub(crate) callee: FunctionIndex,
    /// The copies of the excerpt's blocks, the entry's first.
    pub(crate) copies: Range<usize>,
    /// The caller's registers that it may overwrite, besides those that any call does.
    pub(crate) spills: Spills,
    /// The registers that may not hold the callee's values.
    pub(crate) displaced: Gprs,
}

/// One inlined call. It adds as many blocks as copies, in one order: the excerpt's, its side exits,
/// and the second half.
struct Site<'a> {
    callee: &'a Callee<'a>,
    call: Span,
    /// The calling block, before it was cut.
    whole: Block,
    count: Option<u64>,
    first_block: usize,
    first_copy: usize,
}

impl<'a> Inliner<'a, '_> {
    /// Inlines the calls that `entry` names, wherever a cluster has a copy of their block.
    pub(in crate::plan) fn apply(
        &mut self,
        parts: &mut [Part],
        entry: &FunctionProfile,
        name: &str,
        warnings: &mut Warnings,
    ) {
        let mut wanted: FxHashMap<BlockId, Vec<Addr>> = FxHashMap::default();
        for (block, callee) in &entry.inlined_calls {
            let named = self.program.named(callee);
            let entries = named.iter().map(|&it| self.program.functions[it].entry);
            let callees = Vec::from_iter(entries.filter(|&it| self.callees.at(it).is_some()));
            let is_declined = |it| self.callees.declined.binary_search(it).is_ok();
            if callees.is_empty() && !named.iter().any(is_declined) {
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
                    let added = self.inline(copy, call, callee);
                    let (trace, copy_at) =
                        (&callee.excerpt.trace, |at| CopyIndex::new(added.start + at));
                    copy = copy_at(added.len() - 1);
                    part.copies
                        .extend(trace.iter().copied().map(copy_at).chain([copy]));
                    for other in (0..added.len() - 1)
                        .filter(|at| !trace.contains(at))
                        .map(copy_at)
                    {
                        match self.copies[other].count {
                            Some(1..) => side_ways.push(other),
                            _ => unexecuted.push(other),
                        }
                    }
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

    /// The copy's first call to one of `wanted`, if the block can be cut there.
    fn first_call(&self, copy: CopyIndex, wanted: &[Addr]) -> Option<(Span, &'a Callee<'a>)> {
        let index = self.copies[copy].block;
        let block = &self.graph.blocks[index];
        let (call, callee) = self.graph.calls_in(index).iter().find_map(|call| {
            let callee = self
                .callees
                .at(call.target.filter(|it| wanted.contains(it))?)?;
            (callee
                .excerpt
                .fits(&self.program.image, self.graph, call.span))
            .then_some((call.span, callee))
        })?;
        let goes_on =
            call.end < block.span.end || matches!(block.continuation, Continuation::FallsTo(_));
        let is_straight = block.inner_targets.is_empty()
            && block
                .branches
                .iter()
                .all(|branch| branch.span.start > call.start);
        (goes_on && is_straight).then_some((call, callee))
    }

    /// Returns the places of the copies that it adds.
    fn inline(&mut self, copy: CopyIndex, call: Span, callee: &Callee<'_>) -> Range<usize> {
        let caller = self.copies[copy].clone();
        let site = Site {
            callee,
            call,
            whole: self.graph.blocks[caller.block].clone(),
            count: caller.count,
            first_block: self.graph.blocks.len(),
            first_copy: self.copies.len(),
        };
        for inlined in &callee.excerpt.blocks {
            self.add_block(&site, inlined);
        }
        self.calls.push(InlinedCall {
            call,
            callee: callee.graph.function,
            copies: site.first_copy..self.copies.len(),
            spills: callee.excerpt.spills,
            displaced: callee.excerpt.displaced,
        });
        for exit in 0..callee.excerpt.exits.len() {
            self.add_exit(&site, exit);
        }
        let whole = &site.whole;
        let head = Block {
            span: Span::new(whole.span.start, call.end),
            successors: smallvec![site.block(0)],
            branches: smallvec![jump(call, site.block(0))],
            is_landing_pad: whole.is_landing_pad,
            is_label: whole.is_label,
            ..site.around_call()
        };
        let tail = Block {
            span: Span::new(call.end, whole.span.end),
            is_landing_pad: false,
            is_label: false,
            ..whole.clone()
        };
        self.graph.blocks.extend([tail, head]);
        self.copies[copy].block = site.block(site.rest() + 1);
        self.copies[copy].edges = smallvec![site.edge(0, caller.count)];
        self.copies.push(BlockCopy {
            block: site.block(site.rest()),
            ..caller
        });
        site.first_copy..self.copies.len()
    }

    fn add_block(&mut self, site: &Site<'_>, inlined: &Inlined) {
        let source = &site.callee.graph.blocks[inlined.block];
        let mut ways: SmallVec<[_; 2]> = (inlined.ways.iter())
            .map(|&(way, count)| (site.place(way), count))
            .collect();
        let block_for = |old: BlockIndex| {
            let slot = source.successors.partition_point(|&it| it < old);
            site.block(ways[slot].0)
        };
        let mut block = Block {
            id: site.whole.id,
            span: inlined.span,
            range: site.whole.range,
            inlined_at: Some(site.call.start),
            branches: source.branches.clone(),
            ..Block::default()
        };
        for branch in &mut block.branches {
            if let Target::Block(to) = &mut branch.target {
                *to = block_for(*to);
            }
        }
        if let Continuation::FallsTo(to) = source.continuation {
            block.continuation = Continuation::FallsTo(block_for(to));
        }
        if let Some(ret) = inlined.returns {
            block.branches.push(jump(ret, site.block(site.rest())));
            ways.push((site.rest(), inlined.count));
        }
        ways.sort_unstable();
        block.successors = ways.iter().map(|it| site.block(it.0)).collect();
        let edges = (ways.iter()).map(|&(to, count)| site.edge(to, site.scaled(count)));
        let copy = self.add(
            block,
            edges.collect(),
            site.scaled(inlined.count),
            inlined.spills,
        );
        self.edits
            .extend(inlined.edits.iter().map(|(old, code)| Edit {
                copy,
                replaces: *old,
                state: site.call.start,
                code: code.clone(),
            }));
        let references = inlined
            .span
            .select(&site.callee.graph.references, |it| it.instruction);
        self.graph.references.extend(references);
    }

    fn add_exit(&mut self, site: &Site<'_>, number: usize) {
        let exit = &site.callee.excerpt.exits[number];
        let (count, rest) = (site.scaled(exit.count), site.block(site.rest()));
        let block = Block {
            successors: smallvec![rest],
            continuation: Continuation::FallsTo(rest),
            ..site.around_call()
        };
        let copy = self.add(
            block,
            smallvec![site.edge(site.rest(), count)],
            count,
            exit.spills,
        );
        let aim = Aim::SideEntry(site.callee.first_exit + number as u32);
        let mut code = Snippet::aimed(&SIDE_EXIT, aim);
        // A signal is unwound from its first byte, and the callee, which answers for the spills, from its last.
        code.spills.push((1, Spills::default()));
        self.edits.push(Edit {
            copy,
            replaces: site.call,
            state: site.call.start,
            code,
        });
    }

    fn add(
        &mut self,
        block: Block,
        edges: SmallVec<[Edge; 2]>,
        count: Option<u64>,
        spills: Spills,
    ) -> CopyIndex {
        let index = BlockIndex::new(self.graph.blocks.len());
        self.copies.push(BlockCopy {
            spills,
            ..BlockCopy::added(block.id, index, edges, count)
        });
        self.graph.blocks.push(block);
        CopyIndex::new(self.copies.len() - 1)
    }
}

impl Site<'_> {
    fn place(&self, way: Way) -> usize {
        match way {
            Way::Block(at) => at,
            Way::Exit(at) => self.callee.excerpt.blocks.len() + at,
        }
    }

    /// The place of the second half.
    fn rest(&self) -> usize {
        self.place(Way::Exit(self.callee.excerpt.exits.len()))
    }

    fn block(&self, place: usize) -> BlockIndex {
        BlockIndex::new(self.first_block + place)
    }

    fn edge(&self, place: usize, count: Option<u64>) -> Edge {
        Edge {
            to: CopyIndex::new(self.first_copy + place),
            count,
        }
    }

    /// This call's share of one of the callee's counts.
    fn scaled(&self, count: Option<u64>) -> Option<u64> {
        let calls = u128::from(self.callee.excerpt.calls.max(1));
        let share = u128::from(count.unwrap_or(0)) * u128::from(self.count?) / calls;
        Some(u64::try_from(share).unwrap_or(u64::MAX))
    }

    /// A block of the caller that holds the call and leads nowhere.
    fn around_call(&self) -> Block {
        Block {
            id: self.whole.id,
            span: self.call,
            range: self.whole.range,
            pads: self.whole.pads.clone(),
            has_calls: true,
            ..Block::default()
        }
    }
}

fn jump(span: Span, to: BlockIndex) -> Branch {
    Branch {
        span,
        condition: None,
        target: Target::Block(to),
    }
}
