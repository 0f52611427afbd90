//! Where the blocks of an input's function lie in a verified output.
//!
//! The output's own symbols, map and graphs play no part, so stripping it changes nothing. New
//! instructions are cut into copies of the input's blocks. Following their branches then finds the
//! jumps that stand alone, and the blocks that still run in the old body.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::placed::{Edge, Ending, Part, Placed, PlacedBlock, Role, clones_in_map};
use super::rewrite::{MAX_SILENT, Rewrite, instruction, site};
use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::{OLD_BODY_SUFFIX, name_by_address};
use crate::recover::{Block, Continuation, Graph, Target};
use crate::x86::{Flow, Instruction};

/// `before` is the function as it lies in the input, with the blocks of `graph`.
pub(super) fn trace(rewrite: &Rewrite<'_, '_>, graph: &Graph<'_>, before: &Placed) -> Placed {
    let mut tracer = Tracer {
        rewrite,
        graph,
        before,
        found: Vec::new(),
        by_start: BTreeMap::new(),
        first_copies: vec![None; graph.blocks.len()],
        landings: FxHashMap::default(),
    };
    tracer.cut_copies();
    tracer.add_inlined_blocks();
    let entry = tracer.entry();
    for (at, block) in graph.blocks.iter().enumerate() {
        if (block.is_landing_pad || block.is_label) && before.blocks[at].role == Role::Code {
            tracer.land(at);
        }
    }
    let mut linked = 0;
    while linked < tracer.found.len() {
        tracer.link(linked);
        linked += 1;
    }
    tracer.finish(entry)
}

struct Tracer<'a, 'data> {
    rewrite: &'a Rewrite<'a, 'data>,
    graph: &'a Graph<'data>,
    before: &'a Placed,
    /// Each with the place of the input's block that it is, or leads to.
    found: Vec<(PlacedBlock, usize)>,
    by_start: BTreeMap<Addr, usize>,
    /// For each of the input's blocks.
    first_copies: Vec<Option<usize>>,
    /// What `land` has answered.
    landings: FxHashMap<usize, Option<usize>>,
}

fn jump_target(instruction: &Instruction) -> Option<Addr> {
    match instruction.flow {
        Flow::Branch(None, target) => Some(target),
        _ => None,
    }
}

impl Tracer<'_, '_> {
    fn add(&mut self, block: usize, span: Span, role: Role) -> usize {
        let id = self.before.blocks[block].id.block;
        let mut placed = PlacedBlock::new(id.into(), span, role);
        placed.is_in_old_body = !self.rewrite.is_new(span.start);
        if !span.is_empty() {
            self.by_start.insert(span.start, self.found.len());
        }
        self.found.push((placed, block));
        self.found.len() - 1
    }

    fn holder(&self, address: Addr) -> Option<usize> {
        let (_, &at) = self.by_start.range(..=address).next_back()?;
        self.found[at].0.span().contains(address).then_some(at)
    }

    fn decode(&self, address: Addr) -> Option<Instruction> {
        instruction(self.rewrite.output, address)
    }

    /// The next new instruction from `address` on that is neither padding nor a hint.
    fn past_padding(&self, mut address: Addr) -> Option<Instruction> {
        for _ in 0..MAX_SILENT {
            let next = self.decode(address)?;
            let is_idle = matches!(next.flow, Flow::Nop | Flow::Next);
            if !is_idle || self.rewrite.origin(address).is_some() {
                return Some(next);
            }
            address = next.end();
        }
        None
    }

    fn cut_copies(&mut self) {
        let (rewrite, graph) = (self.rewrite, self.graph);
        let origins = rewrite.origins_in(graph.function);
        let mut own = origins.filter(|it| it.return_address.is_none()).peekable();
        while let Some(first) = own.next() {
            let Some(block) = graph.block_at(first.old) else {
                continue;
            };
            let (mut last, end) = (first, graph.blocks[block].span.end);
            while let Some(next) = own.next_if(|it| last.old < it.old && it.old < end) {
                last = next;
            }
            let end = self.end_of_copy(block.index(), last.new, last.old);
            let at = self.add(block.index(), Span::new(first.new, end), Role::Code);
            self.first_copies[block.index()].get_or_insert(at);
        }
    }

    /// A copy goes on behind its last own instruction with the rest of an inlined call, and a jump.
    fn end_of_copy(&self, block: usize, new: Addr, old: Addr) -> Addr {
        let Some(mut last) = self.decode(new) else {
            return new;
        };
        let behind_call = instruction(self.rewrite.input, old).map(|it| it.end());
        while !last.flow.is_barrier()
            && let Some(next) = self.past_padding(last.end())
        {
            match self.rewrite.origin(next.address) {
                Some(origin) if origin.return_address == behind_call => last = next,
                None if self.is_last_jump(block, &next) => last = next,
                _ => break,
            }
        }
        last.end()
    }

    fn is_last_jump(&self, block: usize, next: &Instruction) -> bool {
        let own = &self.graph.blocks[block];
        let goes_on = own.continuation != Continuation::None || !own.branches.is_empty();
        let is_tail_call_block = || {
            let way = self.way_to(block, next.address);
            way.is_some_and(|it| self.before.blocks[self.past_jumps(it)].role == Role::Jump)
        };
        jump_target(next).is_some()
            && goes_on
            && self.rewrite.old_entry(next.address).is_none()
            && !is_tail_call_block()
    }

    /// The blocks of inlined callees that do not lie in line.
    fn add_inlined_blocks(&mut self) {
        let origins = self.rewrite.origins_in(self.graph.function);
        let mut open = None;
        for origin in origins.filter(|it| it.return_address.is_some()) {
            if let Some(at) = self.holder(origin.new) {
                self.found[at].0.has_inlined_call = true;
                continue;
            }
            let block = self.graph.block_at(site(origin));
            let (Some(block), Some(code)) = (block, self.decode(origin.new)) else {
                continue;
            };
            let next = self.decode(code.end());
            let jump = next.filter(|it| jump_target(it).is_some());
            let end = jump.unwrap_or(code).end();
            match open {
                Some((at, from)) if from == origin.new && self.holder(from - 1) == Some(at) => {
                    let placed: &mut (PlacedBlock, _) = &mut self.found[at];
                    placed.0.size = end - placed.0.address;
                    open = Some((at, code.end()));
                }
                _ => {
                    let at = self.add(block.index(), Span::new(origin.new, end), Role::Inlined);
                    open = Some((at, code.end()));
                }
            }
        }
    }

    /// The first of the input's blocks from this one on that is more than a way to another.
    fn past_jumps(&self, mut block: usize) -> usize {
        for _ in 0..MAX_SILENT {
            match (
                self.before.blocks[block].role,
                self.graph.blocks[block].way_on(),
            ) {
                (Role::Jump, Some(next)) => block = next.index(),
                _ => break,
            }
        }
        block
    }

    /// Which of a block and its direct successors the output's code at `address` leads to.
    fn way_to(&self, block: usize, address: Addr) -> Option<usize> {
        let wanted = self.rewrite.destination(address);
        let mut ways = direct_successors(&self.graph.blocks[block]).chain([block]);
        ways.find(|&it| {
            self.rewrite
                .old_destination(self.graph.blocks[it].span.start)
                == wanted
        })
    }

    fn entry(&mut self) -> usize {
        let first = self.land(0);
        match first.filter(|&it| self.found[it].1 == 0) {
            Some(first) => first,
            None => {
                // The counts still enter by the block that the output has dropped.
                let start = first.map_or(self.before.address, |it| self.found[it].0.address);
                let entry = self.add(0, Span::sized(start, 0), Role::Jump);
                (self.found[entry].0.edges).extend(first.map(|to| Edge::new(to, false)));
                entry
            }
        }
    }

    /// Where a call, an indirect jump or an exception arrives that is meant for this block.
    fn land(&mut self, block: usize) -> Option<usize> {
        if let Some(&known) = self.landings.get(&block) {
            return known;
        }
        let old = self.graph.blocks[block].span.start;
        let found = match self.rewrite.landing(old) {
            Some(new) => self.arrive(new, block),
            None => self.first_copies[self.past_jumps(block)].or_else(|| self.arrive(old, block)),
        };
        self.landings.insert(block, found);
        found
    }

    /// What runs at `address`, unless that is outside the function.
    fn arrive(&mut self, address: Addr, from: usize) -> Option<usize> {
        let mut hint = None;
        let at = self.arrive_noting(address, from, &mut hint)?;
        // Hints before a block's first instruction are part of it.
        let block = &mut self.found[at].0;
        if let Some(start) = hint.filter(|&it| it < block.address && !block.is_in_old_body) {
            self.by_start.remove(&block.address);
            self.by_start.insert(start, at);
            (block.address, block.size) = (start, block.span().end - start);
        }
        Some(at)
    }

    fn arrive_noting(
        &mut self,
        mut address: Addr,
        from: usize,
        hint: &mut Option<Addr>,
    ) -> Option<usize> {
        for _ in 0..MAX_SILENT {
            let holder = self.holder(address);
            if holder.is_some_and(|it| self.found[it].0.address == address) {
                return holder;
            }
            let code = self.decode(address)?;
            let entry = self.rewrite.old_entry(address);
            address = match (holder, jump_target(&code)) {
                (Some(_), Some(target)) if hint.is_none() => target,
                (Some(_), _) => return holder,
                _ if !self.rewrite.is_new(address) => match self.graph.block_at(address) {
                    Some(block) => return Some(self.add_old(block.index(), &code)),
                    None if self.graph.target_at(address) == Target::Outside(address) => break,
                    None if code.flow == Flow::Nop => code.end(),
                    None => jump_target(&code)?,
                },
                _ if entry.is_some_and(|it| it != self.before.address) => break,
                (None, Some(_)) => {
                    let way = self.way_to(from, address)?;
                    let end = self.past_jumps(way);
                    let is_jump = |it: &usize| self.before.blocks[*it].role == Role::Jump;
                    let own = [end, way].into_iter().find(is_jump);
                    let role = own.map_or(Role::Relay, |_| Role::Jump);
                    return Some(self.add(own.unwrap_or(way), code.span(), role));
                }
                _ if self.rewrite.origin(address).is_some() => break,
                _ if code.flow == Flow::Nop => code.end(),
                _ if code.flow == Flow::Next => {
                    hint.get_or_insert(address);
                    code.end()
                }
                _ => break,
            };
        }
        None
    }

    /// A block of the old body, from `first` up to any patch.
    fn add_old(&mut self, block: usize, first: &Instruction) -> usize {
        let is_patch = |code: &Instruction| {
            let was = instruction(self.rewrite.input, code.address);
            jump_target(code).is_some() && was.as_ref().and_then(jump_target).is_none()
        };
        if is_patch(first) {
            return self.add(block, first.span(), Role::Relay);
        }
        let mut span = Span::new(first.address, self.graph.blocks[block].span.end);
        let mut code = std::iter::successors(Some(*first), |it| {
            self.decode(it.end()).filter(|it| it.address < span.end)
        });
        span.end = code.find(is_patch).map_or(span.end, |it| it.end());
        self.add(block, span, self.before.blocks[block].role)
    }

    fn link(&mut self, at: usize) {
        let (placed, block) = &self.found[at];
        let (span, block, stays) = (placed.span(), *block, placed.is_in_old_body);
        if placed.role == Role::Inlined || span.is_empty() {
            return;
        }
        let (own, rewrite) = (&self.graph.blocks[block], self.rewrite);
        let (mut ending, mut edges, mut runs_on) = (Ending::default(), Vec::new(), false);
        for code in rewrite.output.image.decode(span) {
            runs_on = !code.flow.is_barrier();
            let Flow::Branch(condition, target) = code.flow else {
                continue;
            };
            let is_inlined =
                (rewrite.origin(code.address)).is_some_and(|it| it.return_address.is_some());
            if is_inlined || span.start < target && target < span.end {
                continue;
            }
            let to = self.arrive(target, block);
            ending.condition = condition.or(ending.condition);
            ending.jumps = condition.is_none() && to.is_some();
            edges.extend(to.map(|to| Edge::new(to, true)));
        }
        if runs_on
            && !own.successors.is_empty()
            && let Some(to) = self.arrive(span.end, block)
        {
            edges.retain(|edge| edge.to != to);
            edges.push(Edge::new(to, false));
        }
        if own.has_indirect_jump && self.found[at].0.role == Role::Code {
            let direct = FxHashSet::from_iter(direct_successors(own));
            for to in (own.successors.iter().map(|it| it.index())).filter(|it| !direct.contains(it))
            {
                // The old body keeps its relative tables.
                let to = match &self.graph.blocks[to] {
                    old if stays && !old.is_label => self.arrive(old.span.start, to),
                    _ => self.land(to),
                };
                edges.extend(to.map(|to| Edge::new(to, true)));
            }
        }
        let mut seen = FxHashSet::default();
        edges.retain(|edge| seen.insert(edge.to));
        (self.found[at].0.ending, self.found[at].0.edges) = (ending, edges);
    }

    fn finish(mut self, entry: usize) -> Placed {
        let output = self.rewrite.output;
        let range_of = |block: &PlacedBlock| match block.is_in_old_body {
            true => (true, None),
            false => (false, output.range_at(block.address)),
        };
        let first_range = range_of(&self.found[entry].0);
        let mut order = Vec::from_iter(0..self.found.len());
        order.sort_by_cached_key(|&at| {
            let (block, range) = (&self.found[at].0, range_of(&self.found[at].0));
            (at != entry, range != first_range, range, block.address)
        });
        let mut places = vec![0; order.len()];
        (order.iter().enumerate()).for_each(|(place, &at)| places[at] = place);

        let copies =
            (self.found.iter()).filter(|it| it.0.role == Role::Code && !it.0.is_in_old_body);
        let counted_clones = copies.count() - self.first_copies.iter().flatten().count();
        let mut blocks = Vec::from_iter(
            order
                .iter()
                .map(|&at| std::mem::take(&mut self.found[at].0)),
        );
        let (name, mut parts) = (&self.before.parts[0].name, Vec::new());
        for blocks in blocks.chunk_by_mut(|a, b| range_of(a) == range_of(b)) {
            let (is_old, range) = range_of(&blocks[0]);
            let range = range.map(|it| &output.ranges[it]);
            let address = range.map_or(blocks[0].address, |it| it.span.start);
            for block in &mut *blocks {
                block.part = parts.len();
                (block.edges.iter_mut()).for_each(|edge| edge.to = places[edge.to]);
            }
            parts.push(Part {
                name: match range.and_then(|it| it.names.first()) {
                    Some(symbol) => symbol.to_string(),
                    None if is_old => format!("{name}{OLD_BODY_SUFFIX}"),
                    None if parts.is_empty() => name.clone(),
                    None => name_by_address(address),
                },
                address,
                size: range.map_or(blocks.iter().map(|it| it.size).sum(), |it| it.span.size()),
            });
        }
        // Only a map knows of the clones that have no bytes.
        let mapped = output.function_with_entry(parts[0].address);
        let mut placed = Placed {
            address: parts[0].address,
            size: parts.iter().map(|part| part.size).sum(),
            parts,
            clones: counted_clones.max(mapped.map_or(0, |it| clones_in_map(output, it))),
            metrics: None,
            blocks,
        };
        placed.number_clones(&[]);
        placed
    }
}

fn direct_successors(block: &Block) -> impl Iterator<Item = usize> {
    let targets = block.branches.iter().filter_map(|it| match it.target {
        Target::Block(to) | Target::Inside(to, _) => Some(to),
        Target::Outside(_) => None,
    });
    targets.chain(block.way_on()).map(|it| it.index())
}
