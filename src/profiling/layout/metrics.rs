//! How good a placement of blocks is, given their counts. Any placement will do: the input's, a
//! predicted one, or that of a binary on disk.

use serde::Serialize;

use super::graph::weight;
use crate::format::elf::PAGE;

pub(super) const FORWARD_REACH: u64 = 1024;
const BACKWARD_REACH: u64 = 640;
const CACHE_LINE: u64 = 64;

/// LLVM's ext-TSP score for a taken branch, `distance` bytes from the end of its block.
pub(super) fn jump_score(count: u64, distance: i64) -> f64 {
    let reach = if distance < 0 {
        BACKWARD_REACH
    } else {
        FORWARD_REACH
    };
    let nearness = 1.0 - weight(distance.unsigned_abs()) / weight(reach);
    0.1 * weight(count) * nearness.max(0.0)
}

/// Figures of merit for one placement of a program's code. "Hot" means executed at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayoutMetrics {
    /// Branches taken inside functions, indirect jumps included; calls and returns are not.
    pub taken_branches: u64,
    /// The share of moves from block to block that need no taken branch, from 0 to 1.
    pub fall_through_share: f64,
    /// The ext-TSP score, with LLVM's constants. Higher is better.
    pub ext_tsp_score: f64,
    /// The size of the hot blocks.
    pub hot_bytes: u64,
    /// The 64-byte lines that hold hot code.
    pub hot_cache_lines: u64,
    /// The 4 KiB pages that hold hot code.
    pub hot_pages: u64,
}

/// Collects placed blocks and edges, in any order, and then gives their [`LayoutMetrics`].
#[derive(Debug, Default)]
pub(crate) struct Scorecard {
    hot_ranges: Vec<(u64, u64)>,
    taken: u64,
    fallen: u64,
    score: f64,
}

impl Scorecard {
    /// For scoring functions in parallel. Each card's blocks are moved up by the offset beside it.
    pub(crate) fn sum<'a>(cards: impl IntoIterator<Item = (&'a Self, u64)>) -> Self {
        let mut sum = Self::default();
        for (card, offset) in cards {
            let moved = |&(start, end): &(u64, u64)| (start + offset, end + offset);
            sum.hot_ranges.extend(card.hot_ranges.iter().map(moved));
            sum.taken = sum.taken.saturating_add(card.taken);
            sum.fallen = sum.fallen.saturating_add(card.fallen);
            sum.score += card.score;
        }
        sum
    }

    pub(crate) fn block(&mut self, address: u64, size: u64, count: u64) {
        if count > 0 && size > 0 {
            let end = address.saturating_add(size);
            match self.hot_ranges.last_mut() {
                Some(last) if last.1 == address => last.1 = end,
                _ => self.hot_ranges.push((address, end)),
            }
        }
    }

    /// An edge that needs no taken branch; `conditional` if its source has another successor.
    pub(crate) fn fall_through(&mut self, count: u64, conditional: bool) {
        self.fallen = self.fallen.saturating_add(count);
        self.score += weight(count) * if conditional { 1.0 } else { 1.05 };
    }

    /// An edge taken from the block that ends at `source_end`.
    pub(crate) fn jump(&mut self, count: u64, source_end: u64, target: u64) {
        self.taken = self.taken.saturating_add(count);
        self.score += jump_score(count, target.wrapping_sub(source_end) as i64);
    }

    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    pub(crate) fn finish(mut self) -> LayoutMetrics {
        self.hot_ranges.sort_unstable();
        let transfers = self.taken.saturating_add(self.fallen);
        LayoutMetrics {
            taken_branches: self.taken,
            fall_through_share: weight(self.fallen) / weight(transfers.max(1)),
            ext_tsp_score: self.score,
            hot_bytes: self.units_touched(1),
            hot_cache_lines: self.units_touched(CACHE_LINE),
            hot_pages: self.units_touched(PAGE),
        }
    }

    fn units_touched(&self, unit: u64) -> u64 {
        let (mut touched, mut next_untouched) = (0, 0);
        for &(start, end) in &self.hot_ranges {
            let end = end.div_ceil(unit);
            touched += end.saturating_sub((start / unit).max(next_untouched));
            next_untouched = next_untouched.max(end);
        }
        touched
    }
}
