//! What is known when the walk begins.

use rustc_hash::FxHashSet;

use super::mismatch::Pair;
use super::moves::Moves;
use super::patches::Patches;
use super::programs::Programs;
use super::survey::Survey;
use super::tables::Copies;

/// What rules may rely on. Each part has been checked, or is a root of the walk.
pub(super) struct Facts<'a> {
    pub(super) programs: &'a Programs<'a>,
    pub(super) patches: &'a Patches,
    pub(super) survey: &'a Survey,
    pub(super) moves: Moves<'a>,
    pub(super) copies: Copies<'a>,
    /// The old and new entries of functions.
    pub(super) entries: FxHashSet<Pair>,
    /// Whether an unexplained operand is noted as a guess, in a walk that proves nothing.
    pub(super) is_guessing: bool,
}
