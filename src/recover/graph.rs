//! A function's blocks and everything that must follow them when they move.

use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::{CodePointer, Frame, FunctionIndex, Reference};
use crate::base::ids::{Addr, Span, index_type};
use crate::format::elf::addr_map::Record;
use crate::format::profile::BlockId;
use crate::x86::Condition;

index_type! {
    /// A block's place in its graph: the entry's range first, each range in address order.
    BlockIndex
}

#[derive(Debug)]
pub(crate) struct Graph<'data> {
    pub(crate) function: FunctionIndex,
    /// The entry's range first.
    pub(crate) ranges: Vec<Span>,
    /// The first is the entry.
    pub(crate) blocks: Vec<Block>,
    /// The address-map record that the blocks come from, one for one.
    pub(crate) record: Option<Record>,
    /// Whether block ids are the compiler's, rather than byte offsets.
    pub(crate) has_compiler_ids: bool,
    pub(crate) has_trace_points: bool,
    /// Direct calls and address operands, by address.
    pub(crate) references: Vec<Reference>,
    /// By address.
    pub(crate) calls: Vec<Call>,
    pub(crate) tables: Vec<JumpTable>,
    /// The addresses in the function that the program holds as values, sorted.
    pub(crate) labels: Vec<Addr>,
    /// The data words that hold labels.
    pub(crate) label_words: Vec<CodePointer>,
    /// The instructions that hold labels, by address.
    pub(crate) label_operands: Vec<Reference>,
    /// `None` if the function has no unwind information.
    pub(crate) frame: Option<Frame<'data>>,
    /// The lowest address past the entry that a branch, table, return or exception can lead to.
    pub(crate) first_landing: Option<Addr>,
    /// The blocks by start. Of those that share one, the empty ones come first.
    pub(super) by_address: Vec<BlockIndex>,
}

/// A block as a profile knows it. One from the address map may hold several branches, and inline
/// assembly may even jump around in it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Block {
    pub(crate) id: BlockId,
    /// Without alignment padding. May be empty.
    pub(crate) span: Span,
    /// Which of the function's ranges it lies in.
    pub(crate) range: usize,
    /// Where branches, falling through and indirect jumps lead, each block once.
    pub(crate) successors: SmallVec<[BlockIndex; 2]>,
    /// Its direct jumps, by address.
    pub(crate) branches: SmallVec<[Branch; 1]>,
    pub(crate) continuation: Continuation,
    /// The addresses past its start that are jumped to, sorted.
    pub(crate) inner_targets: ThinVec<Addr>,
    /// Where exceptions thrown in it land, sorted.
    pub(crate) pads: ThinVec<BlockIndex>,
    pub(crate) is_landing_pad: bool,
    /// Whether its start is one of the graph's labels.
    pub(crate) is_label: bool,
    pub(crate) has_calls: bool,
    /// Whether it ends in a call that has a landing pad, as LLVM's `invoke` does.
    pub(crate) invokes: bool,
    /// Whether it jumps through a table or to a label.
    pub(crate) has_indirect_jump: bool,
    /// Whether it returns or jumps out of the function.
    pub(crate) leaves: bool,
    /// For a block that the planner copied from a callee, the call that it replaces.
    pub(crate) inlined_at: Option<Addr>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Branch {
    pub(crate) span: Span,
    pub(crate) condition: Option<Condition>,
    pub(crate) target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Block(BlockIndex),
    /// An instruction past the start of a block.
    Inside(BlockIndex, Addr),
    Outside(Addr),
}

/// What follows a block's last instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Continuation {
    #[default]
    None,
    FallsTo(BlockIndex),
    /// Believed not to be reached, but the processor could go on to here, so the new code must too.
    Guard(Target),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) span: Span,
    /// `None` for an indirect call.
    pub(crate) target: Option<Addr>,
}

#[derive(Clone, Debug)]
pub(crate) struct JumpTable {
    pub(crate) address: Addr,
    pub(crate) kind: TableKind,
    pub(crate) targets: Vec<Addr>,
    /// The indirect jumps that go through it.
    pub(crate) jumps: Vec<Addr>,
}

#[derive(Clone, Debug)]
pub(crate) enum TableKind {
    /// 32-bit offsets from the table's address. The new code gets a copy.
    Relative {
        /// The instructions whose operand points into the table on the way to a jump, sorted.
        users: Vec<Addr>,
        /// Where the words behind the table would lead. They are copied too, in case it is longer.
        overrun: Vec<Addr>,
    },
    /// Labels, which are changed in place.
    Absolute,
}

impl Block {
    /// Whether LLVM would clone it.
    pub(crate) fn is_clonable(&self) -> bool {
        !self.is_landing_pad && !self.invokes
    }

    /// The block that it falls into, or jumps to when no conditional branch is taken.
    pub(crate) fn way_on(&self) -> Option<BlockIndex> {
        match (self.continuation, self.branches.last()) {
            (Continuation::FallsTo(next), _) => Some(next),
            (
                _,
                Some(&Branch {
                    condition: None,
                    target: Target::Block(next),
                    ..
                }),
            ) => Some(next),
            _ => None,
        }
    }

    /// The block that it leads to if it is empty or only a jump.
    pub(crate) fn forwards_to(&self) -> Option<BlockIndex> {
        match (self.branches.as_slice(), self.continuation) {
            ([], Continuation::FallsTo(next)) if self.span.is_empty() => Some(next),
            (
                &[
                    Branch {
                        span,
                        condition: None,
                        target: Target::Block(next),
                    },
                ],
                _,
            ) if span == self.span => Some(next),
            _ => None,
        }
    }
}

impl Graph<'_> {
    pub(crate) const ENTRY: BlockIndex = BlockIndex::new(0);

    pub(crate) fn block_indices(&self) -> impl DoubleEndedIterator<Item = BlockIndex> + use<> {
        (0..self.blocks.len()).map(BlockIndex::new)
    }

    /// The block whose instructions include `address`.
    pub(crate) fn block_at(&self, address: Addr) -> Option<BlockIndex> {
        let after = self
            .by_address
            .partition_point(|&block| self.blocks[block].span.start <= address);
        let block = self.by_address[after.checked_sub(1)?];
        self.blocks[block].span.contains(address).then_some(block)
    }

    /// What a jump to `address` reaches. One into padding reaches the block behind it.
    pub(crate) fn target_at(&self, address: Addr) -> Target {
        if let Some(block) = self.block_at(address) {
            return match self.blocks[block].span.start == address {
                true => Target::Block(block),
                false => Target::Inside(block, address),
            };
        }
        let next = self
            .by_address
            .partition_point(|&block| self.blocks[block].span.start < address);
        let in_range =
            |block: &&BlockIndex| self.ranges[self.blocks[**block].range].contains(address);
        self.by_address
            .get(next)
            .filter(in_range)
            .map_or(Target::Outside(address), |&block| Target::Block(block))
    }

    /// What the processor runs next from `address`: like [`Self::target_at`], but never an empty block.
    pub(super) fn code_at(&self, address: Addr) -> Target {
        match self.target_at(address) {
            Target::Block(first) => (first.index()..self.blocks.len())
                .map(BlockIndex::new)
                .take_while(|&block| self.blocks[block].range == self.blocks[first].range)
                .find(|&block| !self.blocks[block].span.is_empty())
                .map_or(Target::Outside(address), Target::Block),
            other => other,
        }
    }

    /// The block that an exception enters when it lands at `address`. That may be an empty one.
    pub(crate) fn pad_at(&self, address: Addr) -> Option<BlockIndex> {
        let here = Span::sized(address, 1)
            .select(&self.by_address, |&block| self.blocks[block].span.start);
        let marked = here
            .iter()
            .find(|&&block| self.blocks[block].is_landing_pad);
        marked.or(here.last()).copied()
    }

    /// Whether the block is an empty one past its range's last byte.
    pub(crate) fn ends_range(&self, block: BlockIndex) -> bool {
        let block = &self.blocks[block];
        block.span.start == self.ranges[block.range].end
    }

    pub(crate) fn calls_in(&self, block: BlockIndex) -> &[Call] {
        self.calls_of(&self.blocks[block])
    }

    pub(crate) fn calls_of(&self, block: &Block) -> &[Call] {
        let calls = if block.has_calls {
            &self.calls[..]
        } else {
            &[]
        };
        block.span.select(calls, |call| call.span.start)
    }
}
