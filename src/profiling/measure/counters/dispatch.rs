//! How the edges of indirect jumps are counted.
//!
//! A table entry or label can be pointed at a *target stub*. If only one jump leads through that,
//! a counter in it counts an edge. Where jumps share their targets, as computed gotos do, the stubs
//! lie in a row instead, and each jump counts the one that it is about to take.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::base::ids::Addr;
use crate::recover::{Block, BlockIndex, Continuation, JumpTable, TableKind, Target};

#[derive(Default)]
pub(crate) struct Dispatch {
    /// The relative table, which has target stubs of its own, behind a block's indirect jump. Other jumps
    /// go to labels.
    tables: FxHashMap<BlockIndex, Addr>,
    /// The row of target stubs, each with its table and its target.
    pub(crate) target_stubs: Vec<(Option<Addr>, BlockIndex)>,
    target_stub_numbers: FxHashMap<(Option<Addr>, BlockIndex), u32>,
    /// By block.
    pub(crate) shared: Vec<SharedJump>,
    /// How many counters they have together. These are the function's first.
    pub(super) counters: u64,
}

pub(crate) struct SharedJump {
    pub(crate) block: BlockIndex,
    /// The part of the row that holds its target stubs. It has a counter for each.
    pub(crate) target_stubs: Range<u32>,
    pub(crate) first_counter: u32,
}

impl Dispatch {
    /// `block_at` gives the block that holds an instruction.
    pub(super) fn new(
        blocks: &[Block],
        tables: &[JumpTable],
        block_at: impl Fn(Addr) -> Option<BlockIndex>,
    ) -> Self {
        let mut dispatch = Self {
            tables: own_tables(blocks, tables, block_at).unwrap_or_default(),
            ..Self::default()
        };
        let jumps = || {
            let all = (0..).map(BlockIndex::new).zip(blocks);
            all.filter(|(_, block)| block.has_indirect_jump)
        };
        let mut users = FxHashMap::<_, u32>::default();
        for (index, block) in jumps() {
            for &to in &block.successors {
                *users.entry((dispatch.table_of(index), to)).or_default() += 1;
            }
        }
        for (index, block) in jumps() {
            let table = dispatch.table_of(index);
            let is_shared = (block.successors.iter())
                .any(|&to| users[&(table, to)] > 1 || goes_directly(block, to));
            if is_shared {
                dispatch.share(index, block);
            }
        }
        dispatch
    }

    fn share(&mut self, index: BlockIndex, block: &Block) {
        let (mut first, mut last) = (u32::MAX, 0);
        for &to in &block.successors {
            let target_stub = (self.table_of(index), to);
            let number = *self
                .target_stub_numbers
                .entry(target_stub)
                .or_insert_with(|| {
                    self.target_stubs.push(target_stub);
                    self.target_stubs.len() as u32 - 1
                });
            (first, last) = (first.min(number), last.max(number));
        }
        self.shared.push(SharedJump {
            block: index,
            target_stubs: first..last + 1,
            first_counter: self.counters as u32,
        });
        self.counters += u64::from(last + 1 - first);
    }

    pub(crate) fn tables_have_target_stubs(&self) -> bool {
        !self.tables.is_empty()
    }

    pub(crate) fn table_of(&self, block: BlockIndex) -> Option<Addr> {
        self.tables.get(&block).copied()
    }

    /// The counter of an indirect jump's edge, if the jump is a shared one.
    pub(super) fn counter(&self, from: BlockIndex, to: BlockIndex) -> Option<u32> {
        let place = self.shared.binary_search_by_key(&from, |jump| jump.block);
        let jump = &self.shared[place.ok()?];
        let target_stub = self.target_stub_numbers[&(self.table_of(from), to)];
        Some(
            jump.first_counter
                .wrapping_add(target_stub - jump.target_stubs.start),
        )
    }
}

/// Whether a branch or falling through leads from a block to its successor `to`.
pub(super) fn goes_directly(block: &Block, to: BlockIndex) -> bool {
    !block.has_indirect_jump
        || block.continuation == Continuation::FallsTo(to)
        || (block.branches.iter()).any(|branch| branch.target == Target::Block(to))
}

/// `None` if a jump may use a relative table and something else: then all use the labels' target stubs.
fn own_tables(
    blocks: &[Block],
    tables: &[JumpTable],
    block_at: impl Fn(Addr) -> Option<BlockIndex>,
) -> Option<FxHashMap<BlockIndex, Addr>> {
    let mut own = FxHashMap::default();
    let is_relative = |table: &&JumpTable| matches!(table.kind, TableKind::Relative { .. });
    for table in tables.iter().filter(is_relative) {
        for &jump in &table.jumps {
            let block = block_at(jump)?;
            let successors = &blocks[block.index()].successors;
            let may_use_labels = successors.iter().any(|to| blocks[to.index()].is_label);
            if own.insert(block, table.address).is_some() || may_use_labels {
                return None;
            }
        }
    }
    Some(own)
}
