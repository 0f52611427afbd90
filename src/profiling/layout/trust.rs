//! The policy for thin data: a block order guessed from a few samples is worse than the compiler's.

use crate::profiling::measure::{Evidence, Support};

/// For a function that has only its own samples to go by. Most also learn from the whole program's.
const MIN_SAMPLES_TO_ORDER: u64 = 2;
const MIN_SAMPLES_TO_SPLIT: u64 = 5;
/// Plain samples needed to beat an order that a profile gave: in all, and for each block that has any.
const MIN_SAMPLES_TO_RETRAIN: u64 = 100;
const SAMPLES_PER_BLOCK: u64 = 3;
/// Branch records needed before their directions, and then their absence, mean something.
const MIN_BRANCHES_TO_ORDER: u64 = 20;
const MIN_BRANCHES_TO_SPLIT: u64 = 300;

/// How much a function's counts can be relied on to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trust {
    /// That it runs. It joins the hot functions whole, in the compiler's order.
    Presence,
    /// Which way its branches mostly go. Its blocks are reordered, but stay together.
    Order,
    /// Also what is cold, and which paths are worth a clone.
    Complete,
}

impl Trust {
    pub(super) fn earned_by(support: &[Support]) -> Self {
        let earned = |it: &Support| match it.evidence {
            Evidence::Exact if it.may_miss_blocks => Self::Order,
            Evidence::Exact => Self::Complete,
            Evidence::Branches if it.events >= MIN_BRANCHES_TO_SPLIT => Self::Complete,
            Evidence::Branches if it.events >= MIN_BRANCHES_TO_ORDER => Self::Order,
            Evidence::Samples
                if it.has_trained_order
                    && it.events < MIN_SAMPLES_TO_RETRAIN.max(SAMPLES_PER_BLOCK * it.places) =>
            {
                Self::Presence
            }
            Evidence::Samples if it.may_miss_blocks && it.events < MIN_SAMPLES_TO_ORDER => {
                Self::Presence
            }
            Evidence::Samples if it.may_miss_blocks || it.events < MIN_SAMPLES_TO_SPLIT => {
                Self::Order
            }
            Evidence::Samples => Self::Complete,
            Evidence::Branches => Self::Presence,
        };
        support.iter().map(earned).max().unwrap_or(Self::Presence)
    }
}
