//! The policy for thin data. "Never sampled" is not "cold", and a block order guessed from a few
//! samples is worse than the compiler's.

use crate::profiling::measure::{Evidence, Support};

/// Plain samples needed for each block that has any.
const SAMPLES_PER_BLOCK: u64 = 3;
const MIN_SAMPLES: u64 = 20;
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
        let earned = |&Support {
                          evidence,
                          events,
                          places,
                      }: &Support| match evidence {
            Evidence::Exact => Self::Complete,
            Evidence::Branches if events >= MIN_BRANCHES_TO_SPLIT => Self::Complete,
            Evidence::Branches if events >= MIN_BRANCHES_TO_ORDER => Self::Order,
            Evidence::Samples if events >= MIN_SAMPLES.max(SAMPLES_PER_BLOCK * places) => {
                Self::Order
            }
            Evidence::Branches | Evidence::Samples => Self::Presence,
        };
        support.iter().map(earned).max().unwrap_or(Self::Presence)
    }
}
