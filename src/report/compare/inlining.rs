//! Knowing a function again after a rewrite has inlined calls in it.
//!
//! Its blocks keep their ids. The address map counts the callee's likeliest way to the calling
//! block, and the callee's other blocks to whichever block lies before them.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::format::profile::BlockId;
use crate::profiling::stale::{Shape, field};

/// The blocks in which two shapes differ.
#[derive(Default)]
pub(super) struct Inlining {
    /// Those with other calls.
    pub(super) callers: FxHashSet<BlockId>,
    /// All of them, each with its hash in the plainer shape.
    pub(super) hosts: FxHashMap<BlockId, u64>,
}

impl Inlining {
    /// `None` unless inlining can explain how `rewritten` differs from `plain`.
    pub(super) fn between(plain: &Shape, rewritten: &Shape) -> Option<Self> {
        let hashes: FxHashMap<_, _> = plain.nodes.iter().map(|it| (it.id, it.hash)).collect();
        let ids: FxHashSet<_> = rewritten.nodes.iter().map(|node| node.id).collect();
        let mut found = Self::default();
        let (mut calling, mut holding) = (0, 0);
        for node in &rewritten.nodes {
            let hash = *hashes.get(&node.id)?;
            if (hash ^ node.hash) & field::CALLEES != 0 {
                calling += 1;
                found.callers.insert(node.id);
            } else if hash != node.hash {
                holding += 1;
            } else {
                continue;
            }
            found.hosts.insert(node.id, hash);
        }
        // On each side, a call leaves code behind one block, and all cold code behind one more.
        let is_plausible = calling > 0 && holding <= 2 * (calling + 1);
        (is_plausible && ids.len() == hashes.len()).then_some(found)
    }

    /// Gives the blocks the hashes that they had without inlined code.
    pub(super) fn undo(&self, shape: &mut Shape) {
        for node in &mut shape.nodes {
            node.hash = self.hosts.get(&node.id).copied().unwrap_or(node.hash);
        }
    }
}
