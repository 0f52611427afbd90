//! How much of each function the page holds, so that it opens quickly for any binary.

use std::cmp::Reverse;

use crate::report::compare::{Comparison, Edge, FunctionDiff, PlacedBlock};

/// The page has the instructions of this many bytes of code, and this many blocks and edges.
const LISTED_BYTES: u64 = 2_000_000;
const DRAWN_ITEMS: u64 = 400_000;

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Share {
    Nothing,
    Blocks,
    /// The blocks, and the instructions of those that ran.
    HotCode,
    AllCode,
}

impl Share {
    pub(crate) fn lists(self, block: &PlacedBlock) -> bool {
        self == Self::AllCode || self == Self::HotCode && has_run(block)
    }
}

fn has_run(block: &PlacedBlock) -> bool {
    block.count > Some(0)
}

/// Taken branches that ran or, without counts, all of them.
pub(super) fn drawn_edges(block: &PlacedBlock) -> impl Iterator<Item = &Edge> {
    (block.edges.iter()).filter(|it| it.taken && it.count != Some(0))
}

/// One for each function. Those that got worse are served first, then the weightiest, and code that
/// ran comes before any that did not.
pub(crate) fn shares(comparison: &Comparison) -> Vec<Share> {
    let functions = &comparison.functions;
    let mut order = Vec::from_iter(0..functions.len());
    let loss = |it: &FunctionDiff| it.taken_change().unwrap_or(0).max(0);
    order.sort_by_key(|&at| Reverse((loss(&functions[at]), functions[at].weight)));

    let mut shares = vec![Share::Nothing; functions.len()];
    let mut grant = |[from, to]: [Share; 2], left: &mut u64, cost: fn(&PlacedBlock) -> u64| {
        for &at in &order {
            let sides = functions[at].sides().into_iter().flatten();
            let mut blocks = sides.flat_map(|it| &it.blocks).peekable();
            if shares[at] == from
                && blocks.peek().is_some()
                && let Some(rest) = left.checked_sub(blocks.map(cost).sum())
            {
                (shares[at], *left) = (to, rest);
            }
        }
    };
    let (mut items, mut bytes) = (DRAWN_ITEMS, LISTED_BYTES);
    grant([Share::Nothing, Share::Blocks], &mut items, |it| {
        1 + drawn_edges(it).count() as u64
    });
    grant([Share::Blocks, Share::HotCode], &mut bytes, |it| {
        it.size * u64::from(has_run(it))
    });
    grant([Share::HotCode, Share::AllCode], &mut bytes, |it| {
        it.size * u64::from(!has_run(it))
    });
    for (share, function) in shares.iter_mut().zip(functions) {
        if *share == Share::HotCode && function.weight == 0 {
            *share = Share::Blocks;
        }
    }
    shares
}
