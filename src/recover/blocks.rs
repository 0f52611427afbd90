//! Building a function's graph: its blocks, and the edges between them.

use rustc_hash::FxHashSet;

use super::body::{Body, Step};
use super::indirect::{self, Indirect};
use super::{
    Block, BlockIndex, Branch, Continuation, FunctionIndex, Graph, Program, Skip, Target, partition,
};
use crate::base::ids::{Addr, Span};
use crate::format::elf::addr_map::flag;
use crate::x86::Flow;

pub(super) fn recover<'data>(
    program: &Program<'data>,
    function: FunctionIndex,
) -> Result<Graph<'data>, Skip> {
    if let Some(reason) = program.functions[function].obstacle {
        return Err(reason);
    }
    let body = Body::decode(program, function)?;
    let indirect = indirect::resolve(program, &body)?;

    let ranges: Vec<Span> = program.spans(function).collect();
    let mut blocks = match &body.record {
        Some(record) => partition::from_record(&body, record, &ranges),
        None => partition::by_disassembly(&body, &indirect, &ranges),
    };
    let has_compiler_ids = body.record.is_some()
        && FxHashSet::from_iter(blocks.iter().map(|block| block.id)).len() == blocks.len();
    if !has_compiler_ids {
        partition::number_by_offset(&mut blocks, &ranges);
    }
    let mut by_address: Vec<BlockIndex> = (0..blocks.len()).map(BlockIndex::new).collect();
    by_address.sort_by_key(|&block| blocks[block].span);
    let mut graph = Graph {
        function,
        ranges,
        blocks,
        record: None,
        has_compiler_ids,
        has_trace_points: (body.ranges.iter()).any(|&it| !program.trace_points_in(it).is_empty()),
        references: Vec::new(),
        calls: Vec::new(),
        tables: Vec::new(),
        labels: Vec::new(),
        label_words: Vec::new(),
        label_operands: Vec::new(),
        frame: None,
        first_landing: first_landing(&body, &indirect),
        by_address,
    };
    Linker {
        program,
        body: &body,
        indirect: &indirect,
        block_starting: block_starts(&body, &graph.blocks),
    }
    .link(&mut graph)?;
    if !indirect.open_jumps.is_empty() && has_unreached_code(&graph, &body) {
        // Such code can only be the target of a label plus a constant.
        return Err(Skip::LabelArithmetic);
    }
    Ok(Graph {
        references: body.references,
        calls: body.calls,
        record: body.record,
        frame: body.frame,
        tables: indirect.tables,
        labels: indirect.labels,
        label_words: indirect.label_words,
        label_operands: indirect.label_operands,
        ..graph
    })
}

fn first_landing(body: &Body<'_>, indirect: &Indirect) -> Option<Addr> {
    let after_entry = body.index_of(body.entry)? + 1;
    let in_code = (after_entry..body.instructions.len())
        .find(|&index| {
            body.is_target[index]
                || body.instructions[index - 1].flow.is_call()
                || body.instructions[index - 1].flow.is_trap()
        })
        .map(|index| body.instructions[index].address);
    let in_tables = indirect
        .tables
        .iter()
        .flat_map(|table| &table.targets)
        .chain(&indirect.labels);
    in_tables
        .copied()
        .filter(|&target| target > body.entry)
        .chain(in_code)
        .min()
}

fn has_unreached_code(graph: &Graph<'_>, body: &Body<'_>) -> bool {
    let is_entered = entered(&graph.blocks);
    let is_code = |block: &Block| {
        body.within(block.span)
            .iter()
            .any(|instruction| !instruction.flow.is_padding() && !instruction.flow.is_trap())
    };
    graph
        .blocks
        .iter()
        .zip(is_entered)
        .any(|(block, is_entered)| !is_entered && is_code(block))
}

/// For each block, whether anything leads to it.
fn entered(blocks: &[Block]) -> Vec<bool> {
    let mut is_entered: Vec<bool> = blocks
        .iter()
        .map(|block| block.is_landing_pad || block.is_label)
        .collect();
    is_entered[Graph::ENTRY] = true;
    for block in blocks {
        for &successor in &block.successors {
            is_entered[successor] = true;
        }
        if let Continuation::Guard(Target::Block(next)) = block.continuation {
            is_entered[next] |= !block.span.is_empty();
        }
    }
    is_entered
}

struct Linker<'a, 'data> {
    program: &'a Program<'data>,
    body: &'a Body<'data>,
    indirect: &'a Indirect,
    block_starting: Vec<Option<BlockIndex>>,
}

/// For each instruction, the block that it is the first of.
fn block_starts(body: &Body<'_>, blocks: &[Block]) -> Vec<Option<BlockIndex>> {
    let mut starts = vec![None; body.instructions.len()];
    for (index, block) in blocks
        .iter()
        .enumerate()
        .filter(|(_, it)| !it.span.is_empty())
    {
        if let Some(first) = body.index_of(block.span.start) {
            starts[first] = Some(BlockIndex::new(index));
        }
    }
    starts
}

impl Linker<'_, '_> {
    fn link(&self, graph: &mut Graph<'_>) -> Result<(), Skip> {
        let mut mapped = self.body.record.iter().flat_map(|record| record.blocks());
        let mut inner_targets = Vec::new();
        for index in graph.block_indices() {
            let map_flags = mapped.next().map(|block| block.flags);
            self.link_block(graph, index, map_flags, &mut inner_targets)?;
        }
        for &label in &self.indirect.labels {
            match graph.target_at(label) {
                Target::Block(block) => graph.blocks[block].is_label = true,
                Target::Inside(block, address) => inner_targets.push((block, address)),
                Target::Outside(_) => return Err(Skip::LabelSources),
            }
        }
        inner_targets.sort_unstable();
        inner_targets.dedup();
        for (block, address) in inner_targets {
            graph.blocks[block].inner_targets.push(address);
        }
        for &pad in self.body.pads() {
            let block = graph.pad_at(pad).ok_or(Skip::ExceptionTables)?;
            graph.blocks[block].is_landing_pad = true;
        }
        let is_entered = entered(&graph.blocks);
        for (block, is_entered) in graph.blocks.iter_mut().zip(is_entered) {
            if !is_entered && block.span.is_empty() && block.successors.is_empty() {
                block.continuation = Continuation::None;
            }
        }
        Ok(())
    }

    fn target_at(&self, graph: &Graph<'_>, address: Addr) -> Target {
        let block = (self.body.index_of(address)).and_then(|first| self.block_starting[first]);
        block.map_or_else(|| graph.target_at(address), Target::Block)
    }

    /// Gives a block its edges. Targets in the middle of blocks are added to `inner_targets`.
    fn link_block(
        &self,
        graph: &mut Graph<'_>,
        index: BlockIndex,
        map_flags: Option<u8>,
        inner_targets: &mut Vec<(BlockIndex, Addr)>,
    ) -> Result<(), Skip> {
        let code = self.body.within(graph.blocks[index].span);
        let mut lead_to = |block: &mut Block, target| match target {
            Target::Block(successor) => block.successors.push(successor),
            Target::Inside(holder, address) => inner_targets.push((holder, address)),
            Target::Outside(_) => {}
        };
        for step in code.iter().filter(|step| step.flow != Flow::Next) {
            match step.flow {
                Flow::Branch(condition, address) => {
                    let is_tail_call = map_flags.is_some_and(|flags| flags & flag::TAIL_CALL != 0);
                    let target = match is_tail_call && address == self.body.entry {
                        true => Target::Outside(address),
                        false => self.target_at(graph, address),
                    };
                    // Clang jumps to a range's end for what it holds unreachable. Where a function
                    // starts there, a conditional jump may be a tail call that the map does not mark.
                    let is_unreachable = || {
                        map_flags.is_some()
                            && !is_tail_call
                            && self.body.is_end(address)
                            && (condition.is_none()
                                || self.program.function_with_entry(address).is_none())
                    };
                    let block = &mut graph.blocks[index];
                    block.leaves |= matches!(target, Target::Outside(_)) && !is_unreachable();
                    block.branches.push(Branch {
                        span: step.span(),
                        condition,
                        target,
                    });
                    lead_to(block, target);
                }
                Flow::IndirectJump => {
                    let local = self.indirect.jumps.get(&step.address);
                    let is_open = self
                        .indirect
                        .open_jumps
                        .binary_search(&step.address)
                        .is_ok();
                    let block = &mut graph.blocks[index];
                    block.has_indirect_jump |= local.is_some();
                    block.leaves |=
                        local.is_none() || is_open && self.body.may_have_no_frame(step.address);
                    for &address in local.into_iter().flatten() {
                        let target = self.target_at(graph, address);
                        lead_to(&mut graph.blocks[index], target);
                    }
                }
                Flow::Return => graph.blocks[index].leaves = true,
                Flow::Call(_) | Flow::IndirectCall => graph.blocks[index].has_calls = true,
                _ => {}
            }
        }
        let continuation = self.continuation(graph, index, code.last(), map_flags)?;
        let block = &mut graph.blocks[index];
        block.continuation = continuation;
        if let Continuation::FallsTo(next) = continuation {
            block.successors.push(next);
        }
        match &mut block.successors[..] {
            [] | [_] => {}
            [one, other] if one != other => {
                (*one, *other) = (Ord::min(*one, *other), Ord::max(*one, *other))
            }
            _ => {
                block.successors.sort_unstable();
                block.successors.dedup();
            }
        }
        if let Some(frame) = self
            .body
            .frame
            .as_ref()
            .filter(|frame| !frame.pads.is_empty())
        {
            for call in code.iter().filter(|step| step.flow.is_call()) {
                let site = frame
                    .call_sites_over(Span::sized(call.end() - 1, 1))
                    .first();
                let pad = site.and_then(|site| graph.pad_at(site.pad?));
                let block = &mut graph.blocks[index];
                block.pads.extend(pad);
                // An invoke ends its block. Other calls lie in call sites only because neighbours merge.
                block.invokes = pad.is_some()
                    && block.successors.len() <= 1
                    && !block.leaves
                    && !block.has_indirect_jump;
            }
            let pads = &mut graph.blocks[index].pads;
            pads.sort_unstable();
            pads.dedup();
        }
        Ok(())
    }

    fn continuation(
        &self,
        graph: &Graph<'_>,
        index: BlockIndex,
        last: Option<&Step>,
        map_flags: Option<u8>,
    ) -> Result<Continuation, Skip> {
        if last.is_some_and(|last| last.flow.is_barrier()) {
            return Ok(Continuation::None);
        }
        let block = &graph.blocks[index];
        let next = BlockIndex::new(index.index() + 1);
        let next = graph
            .blocks
            .get(next.index())
            .filter(|next| next.range == block.range)
            .map(|_| next);
        let guard = || Continuation::Guard(graph.code_at(block.span.end));
        let may_stop = last.is_some_and(|last| last.flow.is_call() || last.flow.is_trap());
        let stops = match (map_flags, last) {
            (Some(flags), _) if flags & flag::FALLS_THROUGH == 0 && may_stop => {
                return Ok(Continuation::None);
            }
            (Some(flags), None) => flags & flag::FALLS_THROUGH == 0,
            (None, Some(last)) => {
                last.flow == Flow::Trap
                    || last.flow.is_call()
                        && next.is_some_and(|next| {
                            self.never_returns(last, graph.blocks[next].span.start)
                        })
            }
            _ => false,
        };
        match next {
            Some(next) if !stops => Ok(Continuation::FallsTo(next)),
            // Assembly may end one unwind entry and run straight on into the next.
            None if map_flags.is_none()
                && !may_stop
                && let Target::Block(next) = graph.code_at(block.span.end) =>
            {
                Ok(Continuation::FallsTo(next))
            }
            // A compiler ends a function so only where it holds the end unreachable.
            None if map_flags.is_none()
                && !may_stop
                && self.runs_into_function(graph.ranges[block.range].end) =>
            {
                Err(Skip::FallsThrough)
            }
            _ => Ok(guard()),
        }
    }

    fn never_returns(&self, call: &Step, next: Addr) -> bool {
        let callee = match call.flow {
            Flow::Call(target) => Some(target),
            _ => self.body.operand_of(call).map(|slot| slot.target),
        };
        let frame_changes = self.body.frame.as_ref().is_some_and(|frame| {
            frame.row_at(call.address).cfa != frame.row_at(next).cfa
                || frame.pads.binary_search(&next).is_ok()
        });
        frame_changes || callee.is_some_and(|callee| self.program.dead_ends.contains(&callee))
    }

    /// Whether running on from `end` reaches a function with the stack as it is there.
    fn runs_into_function(&self, end: Addr) -> bool {
        let mut code = self.program.image.decode(Span::sized(
            end,
            self.program.image.file.bytes_from(end).len().min(64) as u64,
        ));
        let next = code.find(|instruction| instruction.flow != Flow::Nop);
        self.body.may_have_no_frame(end - 1)
            && next.is_some_and(|next| next.flow != Flow::Breakpoint)
    }
}
