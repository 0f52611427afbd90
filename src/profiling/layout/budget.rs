//! The functions whose gain does not pay for their bytes.

use super::function::Arranged;
use super::graph::weight;
use super::trust::Trust;
use crate::recover::Program;

/// An unwind entry, its place in the index, and the gap before the next function.
const OVERHEAD: u64 = 48;
/// So much new code hardly shows beside the rounding to pages.
const FREE_BYTES: u64 = 32 << 10;
/// The share of all code fetched that may stay. In a large program, code that runs so seldom misses
/// the caches nearly every time, so its share of the time is about a hundred times this.
const NEGLIGIBLE_SHARE: f64 = 1e-5;

/// Unless the user sets a budget, it is this share of what the input loads, or else so many bytes.
const USUAL_SHARE: f64 = 0.25;
const LEAST_BUDGET: u64 = 64 << 10;
/// The share of all code fetched that may stay for the sake of that.
const SPARED_SHARE: f64 = 0.005;

pub(super) struct Budget {
    bytes: u64,
    is_strict: bool,
}

impl Budget {
    pub(super) fn exactly(bytes: u64) -> Self {
        Self {
            bytes,
            is_strict: true,
        }
    }

    pub(super) fn usual(program: &Program<'_>) -> Self {
        let loaded = program
            .image
            .file
            .sections
            .iter()
            .filter(|it| it.is_loaded());
        let loaded: f64 = loaded.map(|it| it.bytes.len() as f64).sum();
        Self {
            bytes: LEAST_BUDGET.max((USUAL_SHARE * loaded) as u64),
            is_strict: false,
        }
    }
}

/// Adds to those that `stay`, the least valuable first, until the rest pay and fit the
/// `budget`. A program whose hot code leaves room in the caches has a `discount` above 1.
pub(super) fn leave_the_least_valuable(
    arranged: &[Arranged],
    stay: &mut [bool],
    discount: f64,
    budget: Budget,
) {
    let cost = |index: usize| arranged[index].size + OVERHEAD;
    let value = |&index: &usize| arranged[index].bytes_fetched / weight(cost(index));
    let mut moving = Vec::from_iter((0..arranged.len()).filter(|&index| !stay[index]));
    moving.sort_by(|one, other| value(one).total_cmp(&value(other)));
    let mut bytes: u64 = moving.iter().copied().map(cost).sum();
    let all = arranged
        .iter()
        .map(|it| it.bytes_fetched)
        .sum::<f64>()
        .max(1.0);
    let mut share = 0.0;
    for index in moving {
        share += arranged[index].bytes_fetched / all;
        // Thin data cannot show that a function runs seldom.
        let is_below = |most: f64| share < most && arranged[index].trust == Trust::Complete;
        let is_idle = bytes > FREE_BYTES && is_below(discount * NEGLIGIBLE_SHARE);
        if is_idle || bytes > budget.bytes && (budget.is_strict || is_below(SPARED_SHARE)) {
            stay[index] = true;
            bytes -= cost(index);
        }
    }
}
