//! How much a profile may ask for. Cloning and inlining multiply, so each function's cost is worked
//! out before any of it is built.

use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::{FxHashMap, FxHashSet};

use super::inlining::Callees;
use crate::base::error::{Error, Result};
use crate::format::profile::{BlockId, FunctionProfile};
use crate::recover::{Block, Graph};

const MAX_CLONES_PER_FUNCTION: usize = 1_000_000;
/// Blocks, edges and branches that cloning and inlining add. Memory grows with these.
const MAX_ADDED_ITEMS: u64 = 30_000_000;
/// Half of what a 32-bit branch reaches, which leaves the rest to the input.
const MAX_NEW_CODE: u64 = 1 << 30;

pub(super) fn refuse_too_many_clones(entry: &FunctionProfile) -> Result<()> {
    let clones: usize = entry.paths.iter().map(|path| path.len() - 1).sum();
    if clones > MAX_CLONES_PER_FUNCTION {
        return Err(Error::Unsupported(format!(
            "line {} of the profile asks for {clones} clones in {}, and the limit is \
             {MAX_CLONES_PER_FUNCTION}; remove some of its `p` lines",
            entry.line, entry.names[0]
        )));
    }
    Ok(())
}

/// What the functions planned so far cost together.
#[derive(Default)]
pub(super) struct Growth {
    bytes: AtomicU64,
    added_items: AtomicU64,
}

impl Growth {
    /// Adds the most that `entry` can make of `graph`, and tells whether the limits still hold.
    pub(super) fn admits(
        &self,
        graph: &Graph<'_>,
        entry: &FunctionProfile,
        callees: &Callees<'_>,
    ) -> bool {
        let mut clones: FxHashMap<BlockId, u64> = FxHashMap::default();
        for &id in entry.paths.iter().flat_map(|path| &path[1..]) {
            *clones.entry(id).or_default() += 1;
        }
        let inlining: FxHashSet<BlockId> = entry.inlined_calls.iter().map(|it| it.0).collect();
        let (mut bytes, mut added_items) = (0, 0);
        for index in graph.block_indices() {
            let block = &graph.blocks[index];
            let clones = clones.get(&block.id).copied().unwrap_or(0);
            bytes += (1 + clones) * block.span.size();
            added_items += clones * items(block);
            if inlining.contains(&block.id) {
                let calls = graph.calls_in(index).iter();
                for callee in calls.filter_map(|call| callees.at(call.target?)) {
                    let (own_bytes, own_items) = callee.cost();
                    bytes += (1 + clones) * own_bytes;
                    // The block is cut in two.
                    added_items +=
                        (1 + clones) * (own_items + items(block) + 2 * block.pads.len() as u64);
                }
            }
        }
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.added_items.fetch_add(added_items, Ordering::Relaxed);
        self.check().is_ok()
    }

    pub(super) fn check(&self) -> Result<()> {
        let excess = if self.bytes.load(Ordering::Relaxed) > MAX_NEW_CODE {
            "1 GiB of new code".into()
        } else if self.added_items.load(Ordering::Relaxed) > MAX_ADDED_ITEMS {
            format!("{MAX_ADDED_ITEMS} cloned or inlined blocks, edges and branches")
        } else {
            return Ok(());
        };
        Err(Error::Unsupported(format!(
            "the profile asks for more than {excess}; clone fewer paths or move fewer functions"
        )))
    }
}

fn items(block: &Block) -> u64 {
    (1 + block.successors.len() + block.branches.len()) as u64
}
