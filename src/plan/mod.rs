//! Planning: from a profile and block graphs to parts made of block copies, and edits to those.
//! No address of the output is involved.

mod alignment;
mod bypass;
mod cloning;
mod edits;
mod guids;
mod inlining;
mod limits;
mod lines;
mod matching;
mod old_body;
mod order;
mod placement;
mod planner;
mod prefetch;
mod prune;
mod stubs;
#[cfg(test)]
mod tests;
mod warnings;
mod windows;

use smallvec::SmallVec;

pub(crate) use edits::{Edit, Edits};
pub(crate) use inlining::{Excerpt, InlinedCall, Leeway};
pub(crate) use lines::{LINE, falling_on};
pub(crate) use matching::match_functions;
pub(crate) use old_body::OldBody;
pub(crate) use planner::{Planned, Planner};
pub(crate) use prefetch::{Mark, MarkKey};
pub(crate) use stubs::Stubs;
pub(crate) use warnings::Warnings;

use crate::base::ids::index_type;
use crate::format::profile::{BlockId, CopyId};
use crate::recover::{BlockIndex, FunctionIndex, Graph, Skip};
use crate::x86::stack::Spills;

index_type! {
    /// A copy's place in its function's plan. An original has the index of its block.
    CopyIndex
}

/// One block, or one clone of it.
#[derive(Clone, Debug)]
pub(crate) struct BlockCopy {
    pub(crate) id: CopyId,
    pub(crate) block: BlockIndex,
    /// One for each of the block's successors, in the same order.
    pub(crate) edges: SmallVec<[Edge; 2]>,
    /// `None` where the profile has none, which is not a count of zero.
    pub(crate) count: Option<u64>,
    /// The copy that stands in for it, if it did nothing but lead there.
    pub(crate) pruned_to: Option<CopyIndex>,
    pub(crate) alignment: u32,
    /// Unless 0: it starts the next cache line if fewer bytes than this are left in one.
    pub(crate) room_in_line: u8,
    /// At its start.
    pub(crate) spills: Spills,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub(crate) to: CopyIndex,
    pub(crate) count: Option<u64>,
}

/// A run of copies that stays together, with a symbol and an unwind entry of its own.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) kind: PartKind,
    pub(crate) copies: Vec<CopyIndex>,
    /// If its branches are to be kept inside their windows, what a byte of padding must save.
    pub(crate) window_price: Option<u64>,
}

/// In the order that a function's parts have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PartKind {
    Entry,
    Cluster(usize),
    Exception,
    Cold,
}

#[derive(Debug)]
pub(crate) struct FunctionPlan<'data> {
    pub(crate) graph: Graph<'data>,
    pub(crate) copies: Vec<BlockCopy>,
    /// The entry's part is the first.
    pub(crate) parts: Vec<Part>,
    pub(crate) edits: Edits,
    pub(crate) stubs: Stubs,
    pub(crate) old_body: OldBody,
    pub(crate) marks: Vec<Mark>,
    /// The copies from this place on are inlined code, and the rest of the blocks that called it.
    pub(crate) first_inlined: usize,
    pub(crate) inlined_calls: Vec<InlinedCall>,
    /// The copies with code that no edge or exception leads to, as when all that led to a block
    /// now leads to its clones.
    pub(crate) unreached: Vec<CopyIndex>,
}

/// A part, by its place among the planned functions and in that function's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PartRef {
    pub(crate) function: usize,
    pub(crate) part: usize,
}

/// What became of a profile's requests.
#[derive(Default)]
pub(crate) struct Outcome {
    /// In the order of the profile.
    pub(crate) moved: Vec<FunctionIndex>,
    pub(crate) clones: usize,
    pub(crate) parts: usize,
    pub(crate) declined: Vec<Declined>,
    /// The weight of the entries that were applied.
    pub(crate) applied_weight: u64,
    pub(crate) warnings: Warnings,
}

/// A function that the profile asked for and that stays where it is.
pub(crate) struct Declined {
    pub(crate) name: String,
    pub(crate) reason: Refusal,
    pub(crate) weight: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Unsafe(#[from] Skip),
    #[error("no function of that name is in the binary")]
    Absent,
    #[error("it matches a --skip pattern")]
    Excluded,
    #[error("the profile's block ids are for an address map that it lacks")]
    NeedsMap,
    #[error("it has changed too much since it was measured")]
    Changed,
}

impl BlockCopy {
    /// The number of every copy that no profile can name.
    const ADDED: u32 = u32::MAX;

    /// One that inlining adds. It counts as a clone, since other code stands for its addresses.
    fn added(
        id: BlockId,
        block: BlockIndex,
        edges: SmallVec<[Edge; 2]>,
        count: Option<u64>,
    ) -> Self {
        Self {
            id: CopyId {
                block: id,
                copy: Self::ADDED,
            },
            block,
            edges,
            count,
            pruned_to: None,
            alignment: 1,
            room_in_line: 0,
            spills: Spills::default(),
        }
    }

    pub(crate) fn is_added(&self) -> bool {
        self.id.copy == Self::ADDED
    }
}

impl CopyIndex {
    pub(crate) const fn original(block: BlockIndex) -> Self {
        Self::new(block.index())
    }
}

impl PartKind {
    /// What the part's symbol adds to the function's name.
    pub(crate) fn suffix(self) -> String {
        match self {
            Self::Entry => String::new(),
            Self::Cluster(number) => format!(".__part.{number}"),
            Self::Exception => ".eh".into(),
            Self::Cold => ".cold".into(),
        }
    }

    pub(crate) fn is_hot(self) -> bool {
        self < Self::Exception
    }
}

impl FunctionPlan<'_> {
    /// The copy that runs when something goes to `block` by its address.
    pub(crate) fn primary(&self, block: BlockIndex) -> CopyIndex {
        let original = CopyIndex::original(block);
        self.copies[original].pruned_to.unwrap_or(original)
    }

    /// The edge by which `copy` goes on where its block goes to `successor`.
    pub(crate) fn edge(&self, copy: CopyIndex, successor: BlockIndex) -> Edge {
        let copy = &self.copies[copy];
        match self.graph.blocks[copy.block]
            .successors
            .binary_search(&successor)
        {
            Ok(slot) => copy.edges[slot],
            Err(_) => Edge {
                to: self.primary(successor),
                count: None,
            },
        }
    }
}
