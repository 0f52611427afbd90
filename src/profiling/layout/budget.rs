//! The functions whose gain does not pay for their bytes.

use super::function::Arranged;
use super::graph::weight;
use super::trust::Trust;

/// An unwind entry, its place in the index, and the gap before the next function.
const OVERHEAD: u64 = 48;
/// So much new code hardly shows beside the rounding to pages.
const FREE_BYTES: u64 = 32 << 10;
/// The share of all code fetched that may stay. In a large program, code that runs so seldom misses
/// the caches nearly every time, so its share of the time is about a hundred times this.
const NEGLIGIBLE_SHARE: f64 = 1e-5;

/// Adds to those that `stay`, the least valuable first, until the rest pay and take at most `budget`
/// bytes. A program whose hot code leaves room in the caches has a `discount` above 1.
pub(super) fn leave_the_least_valuable(
    arranged: &[Arranged],
    stay: &mut [bool],
    discount: f64,
    budget: Option<u64>,
) {
    let cost = |index: usize| arranged[index].size + OVERHEAD;
    let value = |&index: &usize| arranged[index].bytes_fetched / weight(cost(index));
    let mut moving = Vec::from_iter((0..arranged.len()).filter(|&index| !stay[index]));
    moving.sort_by(|one, other| value(one).total_cmp(&value(other)));
    let mut bytes: u64 = moving.iter().copied().map(cost).sum();
    let mut negligible =
        discount * NEGLIGIBLE_SHARE * arranged.iter().map(|it| it.bytes_fetched).sum::<f64>();
    for index in moving {
        negligible -= arranged[index].bytes_fetched;
        // Thin data cannot show that a function runs seldom.
        let is_idle =
            negligible > 0.0 && bytes > FREE_BYTES && arranged[index].trust == Trust::Complete;
        if is_idle || budget.is_some_and(|budget| bytes > budget) {
            stay[index] = true;
            bytes -= cost(index);
        }
    }
}
