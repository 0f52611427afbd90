//! What the checks hand to the walk.

use super::mismatch::Pair;

/// A pair that must correspond.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub(super) to: Pair,
    pub(super) from: Option<Pair>,
    /// Whether control comes by a pointer, and so needs the `endbr64` that the input may have.
    pub(super) is_indirect: bool,
}

impl Edge {
    pub(super) fn direct(to: Pair, from: Pair) -> Self {
        Self {
            to,
            from: Some(from),
            is_indirect: false,
        }
    }

    pub(super) fn indirect(to: Pair, from: Option<Pair>) -> Self {
        Self {
            to,
            from,
            is_indirect: true,
        }
    }

    /// Edges that agree in this need only be followed once.
    pub(super) fn demand(&self) -> (Pair, bool) {
        (self.to, self.is_indirect)
    }
}
