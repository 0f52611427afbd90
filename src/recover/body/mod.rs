//! A function's instructions, decoded and checked.

mod relays;

use super::starts::Starts;
use super::{Call, Frame, FunctionIndex, Program, Reference, Skip};
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::addr_map::{Record, feature};
use crate::format::elf::eh_frame::Row;
use crate::x86::{Flow, Listing};

/// An instruction without its operands, which few have.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) address: Addr,
    pub(super) flow: Flow,
    length: u8,
}

impl Step {
    pub(super) fn end(&self) -> Addr {
        self.address + u64::from(self.length)
    }

    pub(super) fn span(&self) -> Span {
        Span::new(self.address, self.end())
    }
}

pub(super) struct Body<'data> {
    pub(super) entry: Addr,
    /// By address.
    pub(super) ranges: Vec<Span>,
    /// By address.
    pub(super) instructions: Vec<Step>,
    starts: Starts,
    /// Direct calls and address operands, by address.
    pub(super) references: Vec<Reference>,
    /// By address.
    pub(super) calls: Vec<Call>,
    /// The places in `instructions` of the indirect jumps.
    pub(super) jumps: Vec<usize>,
    pub(super) frame: Option<Frame<'data>>,
    /// Its address-map record, if that agrees with the instructions.
    pub(super) record: Option<Record>,
    /// For each instruction, whether a range starts there or a branch or exception leads there.
    pub(super) is_target: Vec<bool>,
}

impl<'data> Body<'data> {
    pub(super) fn decode(program: &Program<'data>, index: FunctionIndex) -> Result<Self, Skip> {
        let function = &program.functions[index];
        let mut ranges: Vec<Span> = program.spans(index).collect();
        ranges.sort_unstable();
        let size: u64 = ranges.iter().map(|range| range.size()).sum();
        let mut instructions = Vec::new();
        let mut references = Vec::with_capacity(size as usize / 12);
        let mut calls = Vec::with_capacity(size as usize / 16);
        let (mut jumps, mut targets) = (Vec::new(), Vec::with_capacity(size as usize / 16));
        let mut listing = Listing::default();
        for &range in &ranges {
            program.image.list(range, &mut listing);
            if listing.size() != range.size() {
                return Err(Skip::Undecodable);
            }
            let first = instructions.len();
            instructions.extend(listing.extents().map(|(address, length)| Step {
                address,
                flow: Flow::Next,
                length,
            }));
            for (place, instruction) in listing.notable() {
                instructions[first + place].flow = instruction.flow;
                match instruction.flow {
                    Flow::Invalid => return Err(Skip::Undecodable),
                    Flow::Branch(_, target) => targets.push(target),
                    Flow::IndirectJump => jumps.push(first + place),
                    Flow::Call(_) | Flow::IndirectCall => {
                        let direct = Reference::transfer(&instruction);
                        calls.push(Call {
                            span: instruction.span(),
                            target: direct.map(|call| call.target),
                        });
                        references.extend(direct);
                    }
                    _ => {}
                }
                if instruction.memory.is_some() || instruction.immediate.is_some() {
                    for field in instruction.operands() {
                        references.push(Reference::operand(&instruction, field));
                    }
                }
            }
        }
        let mut body = Self {
            entry: function.entry,
            frame: Frame::read(&program.image, &ranges)?,
            is_target: vec![false; instructions.len()],
            starts: Starts::new(&ranges, instructions.iter().map(|step| step.length)),
            ranges,
            instructions,
            references,
            calls,
            jumps,
            record: None,
        };
        body.mark_targets(&targets)?;
        body.mark_trace_points(program)?;
        if let Some(record) = function.record.map(|it| program.records[it].decode()) {
            let relays = relays::find(program, &body, &record);
            if body.agrees_with(&record, &relays)
                && !(program.splits_inlined_code && body.jumps_between_middles(&record))
            {
                body.frame.iter_mut().for_each(|it| it.bypass(&relays));
                body.record = Some(record);
            }
        }
        Ok(body)
    }

    fn mark_targets(&mut self, branch_targets: &[Addr]) -> Result<(), Skip> {
        for &target in branch_targets {
            match self.index_of(target) {
                Some(index) => self.is_target[index] = true,
                None if self.contains(target) => return Err(Skip::JumpIntoInstruction),
                None => {}
            }
        }
        for range in &self.ranges {
            self.is_target[self.starts.index_of(range.start).ok_or(Skip::Undecodable)?] = true;
        }
        for &pad in self.frame.iter().flat_map(|frame| &frame.pads) {
            self.is_target[self.starts.index_of(pad).ok_or(Skip::ExceptionTables)?] = true;
        }
        Ok(())
    }

    /// Their no-ops are not padding, and must be copied.
    fn mark_trace_points(&mut self, program: &Program<'_>) -> Result<(), Skip> {
        for &site in (self.ranges.iter()).flat_map(|&range| program.trace_points_in(range)) {
            let step = &mut self.instructions[self.starts.index_of(site).ok_or(Skip::Probed)?];
            if !matches!(step.flow, Flow::Nop | Flow::Next) {
                return Err(Skip::Probed);
            }
            step.flow = Flow::Next;
        }
        Ok(())
    }

    /// Whether the record's blocks tile the ranges, with nothing but padding and `relays` between them.
    fn agrees_with(&self, record: &Record, relays: &[(Span, Addr)]) -> bool {
        let mut covered = 0;
        let tiles = record
            .ranges
            .iter()
            .filter(|range| !range.span().is_empty())
            .all(|mapped| {
                let Some(range) = Span::sized(mapped.address, 1)
                    .select(&self.ranges, |it| it.start)
                    .first()
                else {
                    return false;
                };
                covered += 1;
                let is_filler = |step: &Step| {
                    step.flow.is_padding()
                        || find_containing(relays, step.address, |it| it.0).is_some()
                };
                let is_padding =
                    |gap: Span| gap.is_empty() || self.within(gap).iter().all(is_filler);
                let is_boundary =
                    |at: Addr| at == range.end || range.contains(at) && self.index_of(at).is_some();
                let mut at = range.start;
                let blocks_fit = mapped.blocks.iter().all(|block| {
                    let gap =
                        Span::new(std::mem::replace(&mut at, block.span.end), block.span.start);
                    (gap.start == gap.end
                        || gap.start < gap.end && is_boundary(gap.end) && is_padding(gap))
                        && is_boundary(block.span.end)
                });
                blocks_fit && is_padding(Span::new(at, range.end))
            });
        let starts_at_entry = record
            .blocks()
            .next()
            .is_some_and(|first| first.span.start == self.entry);
        !record.has(feature::OMIT_BLOCKS)
            && tiles
            && covered == self.ranges.len()
            && starts_at_entry
    }

    /// Whether a branch leads into the middle of another of the record's blocks, as inlined code
    /// does. Such blocks cannot be counted or laid out.
    fn jumps_between_middles(&self, record: &Record) -> bool {
        let mut spans: Vec<Span> = record.blocks().map(|block| block.span).collect();
        spans.sort_unstable();
        self.instructions.iter().any(|instruction| {
            let Flow::Branch(_, target) = instruction.flow else {
                return false;
            };
            find_containing(&spans, target, |span| *span).is_some_and(|at| {
                spans[at].start != target && !spans[at].contains(instruction.address)
            })
        })
    }

    /// The landing pads, sorted.
    pub(super) fn pads(&self) -> &[Addr] {
        self.frame.as_ref().map_or(&[], |frame| &frame.pads)
    }

    pub(super) fn contains(&self, address: Addr) -> bool {
        find_containing(&self.ranges, address, |range| *range).is_some()
    }

    pub(super) fn is_end(&self, address: Addr) -> bool {
        self.ranges
            .binary_search_by_key(&address, |range| range.end)
            .is_ok()
    }

    /// The instruction that starts at `address`.
    pub(super) fn index_of(&self, address: Addr) -> Option<usize> {
        self.starts.index_of(address)
    }

    pub(super) fn within(&self, span: Span) -> &[Step] {
        let [start, end] = [span.start, span.end].map(|at| self.starts.count_below(at));
        &self.instructions[start..end.max(start)]
    }

    /// The address operand of an indirect call or jump.
    pub(super) fn operand_of(&self, step: &Step) -> Option<&Reference> {
        (step
            .span()
            .select(&self.references, |reference| reference.instruction))
        .first()
    }

    /// Whether the stack at `address` may be as it is for a tail call.
    pub(super) fn may_have_no_frame(&self, address: Addr) -> bool {
        self.frame
            .as_ref()
            .is_none_or(|frame| frame.row_at(address).cfa == Row::ENTRY_CFA)
    }
}
