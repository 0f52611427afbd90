//! A function's instructions, decoded and checked.

use super::{Frame, FunctionIndex, Program, Skip};
use crate::elf::addr_map::{Record, feature};
use crate::elf::eh_frame::Row;
use crate::ids::{Addr, Span, find_containing};
use crate::x86::{Flow, Instruction};

pub(super) struct Body<'data> {
    pub(super) entry: Addr,
    /// By address.
    pub(super) ranges: Vec<Span>,
    /// By address.
    pub(super) instructions: Vec<Instruction>,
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
        let mut instructions = Vec::with_capacity(size as usize / 3);
        for &range in &ranges {
            instructions.extend(program.image.decode(range));
        }
        if instructions
            .iter()
            .any(|instruction| instruction.flow == Flow::Invalid)
        {
            return Err(Skip::Undecodable);
        }
        let mut body = Self {
            entry: function.entry,
            frame: Frame::read(&program.image, &ranges)?,
            is_target: vec![false; instructions.len()],
            ranges,
            instructions,
            record: None,
        };
        body.mark_targets()?;
        body.record = (function
            .record
            .map(|record| program.records[record].decode()))
        .filter(|record| {
            body.agrees_with(record)
                && !(program.splits_inlined_code && body.jumps_between_middles(record))
        });
        Ok(body)
    }

    fn mark_targets(&mut self) -> Result<(), Skip> {
        let branches = self
            .instructions
            .iter()
            .filter_map(|instruction| match instruction.flow {
                Flow::Branch(_, target) if self.contains(target) => {
                    Some((target, Skip::JumpIntoInstruction))
                }
                _ => None,
            });
        let starts = self
            .ranges
            .iter()
            .map(|range| (range.start, Skip::Undecodable));
        let pads = self.pads().iter().map(|&pad| (pad, Skip::ExceptionTables));
        let targets: Vec<usize> = (branches.chain(starts).chain(pads))
            .map(|(address, reason)| self.index_of(address).ok_or(reason))
            .collect::<Result<_, _>>()?;
        for index in targets {
            self.is_target[index] = true;
        }
        Ok(())
    }

    /// Whether the record's blocks tile the ranges, with nothing but padding between them.
    fn agrees_with(&self, record: &Record) -> bool {
        let mut covered = 0;
        let tiles = record
            .ranges
            .iter()
            .filter(|range| !range.span().is_empty())
            .all(|mapped| {
                let Some(range) = self
                    .ranges
                    .iter()
                    .find(|range| range.start == mapped.address)
                else {
                    return false;
                };
                covered += 1;
                let mut rest = self.within(*range).iter().peekable();
                let blocks_fit = mapped.blocks.iter().all(|block| {
                    let mut at = block.span.start;
                    while rest
                        .next_if(|next| next.address < at && next.is_padding())
                        .is_some()
                    {}
                    let starts_well = rest.peek().map_or(range.end, |next| next.address) == at;
                    while let Some(next) = rest.next_if(|next| next.address < block.span.end) {
                        at = next.end();
                    }
                    starts_well && at == block.span.end
                });
                blocks_fit && rest.all(Instruction::is_padding)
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
        self.instructions
            .binary_search_by_key(&address, |instruction| instruction.address)
            .ok()
    }

    pub(super) fn within(&self, span: Span) -> &[Instruction] {
        span.select(&self.instructions, |instruction| instruction.address)
    }

    /// Whether the stack at `address` may be as it is for a tail call.
    pub(super) fn may_have_no_frame(&self, address: Addr) -> bool {
        self.frame
            .as_ref()
            .is_none_or(|frame| frame.row_at(address).cfa == Row::ENTRY_CFA)
    }
}
