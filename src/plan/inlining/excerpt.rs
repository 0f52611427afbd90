//! A function's *excerpt*: the blocks that are inlined for a call of it.
//!
//! They lead from the entry to a return, call nothing, and use the stack only to save registers. Each
//! edge that leaves them is a *side exit*.

use smallvec::SmallVec;

use super::debt::Debt;
use crate::base::ids::Span;
use crate::recover::{BlockIndex, Graph, Image};
use crate::x86::Snippet;
use crate::x86::stack::{self, Gprs, Spills};

pub(crate) struct Excerpt {
    /// The entry first.
    pub(super) blocks: Vec<Inlined>,
    pub(super) exits: Vec<SideExit>,
    /// The likeliest way from the entry to a return, as places in `blocks`.
    pub(super) trace: Vec<usize>,
    /// How often the function was called.
    pub(super) calls: u64,
    /// Every register that any block spills.
    pub(super) spills: Spills,
    /// Every register that anywhere does not hold the function's value.
    pub(super) displaced: Gprs,
    /// The flags that it may return without having set.
    pub(super) stale_flags: u32,
    /// What inlining it saves on each call, in taken branches.
    pub(crate) gain: f64,
    /// The bytes that it adds to a caller, with those that never run at a discount.
    pub(crate) size: f64,
    /// The share of calls that leave by a side exit.
    pub(crate) leaving: f64,
}

pub(super) struct Inlined {
    pub(super) block: BlockIndex,
    pub(super) count: Option<u64>,
    /// Without the leading instructions that are left out.
    pub(super) span: Span,
    /// Its `ret`.
    pub(super) returns: Option<Span>,
    pub(super) edits: Vec<(Span, Snippet)>,
    /// At its start.
    pub(super) spills: Spills,
    /// One for each successor, with its count.
    pub(super) ways: SmallVec<[(Way, Option<u64>); 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Block(usize),
    Exit(usize),
}

pub(super) struct SideExit {
    pub(super) to: BlockIndex,
    pub(super) count: Option<u64>,
    pub(super) spills: Spills,
    /// What the function runs before it goes on there. May be empty.
    pub(super) payment: Snippet,
    pub(super) debt: Debt,
}

impl Excerpt {
    pub(crate) fn has_exits(&self) -> bool {
        !self.exits.is_empty()
    }

    /// Whether it can take the place of this call.
    pub(crate) fn fits(&self, image: &Image<'_>, caller: &Graph<'_>, call: Span) -> bool {
        let code_at = |address| image.file.bytes_from(address);
        self.unwinds_rightly(caller, call)
            && stack::ignores_flags(code_at, call.end, self.stale_flags)
    }

    fn unwinds_rightly(&self, caller: &Graph<'_>, call: Span) -> bool {
        self.spills.is_empty()
            || caller.frame.as_ref().is_some_and(|frame| {
                // A landing pad would find the registers as the callee has left them.
                frame
                    .call_sites_over(call)
                    .iter()
                    .all(|it| it.pad.is_none())
                    && (self.spills.iter())
                        .all(|(register, _)| frame.row_at(call.start).can_describe_spill(register))
            })
    }
}
