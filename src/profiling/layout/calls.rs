//! Which calls are worth inlining.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::function::{Arranged, CallKind, CallSite};
use super::trust::Trust;
use crate::profiling::measure::weight;
use crate::recover::{FunctionIndex, Program};

/// An inlined call saves two taken branches: there and back.
const BRANCHES_SAVED: f64 = 2.0;
const CALL_SIZE: u64 = 5;

/// The leaf functions that ran, each with the size of its blocks that did.
pub(super) struct Leaves(FxHashMap<FunctionIndex, u64>);

impl Leaves {
    pub(super) fn find(program: &Program, arranged: &[Arranged]) -> Self {
        let is_leaf = |it: &&Arranged| {
            it.trust == Trust::Complete
                && it.calls.is_empty()
                && program.leaf(it.function).is_some()
        };
        let sizes = (arranged.par_iter().filter(is_leaf)).map(|it| (it.function, it.size_run));
        Self(sizes.collect())
    }

    /// `byte_price` is what a byte of hot code costs, in taken branches.
    pub(super) fn is_worth_inlining(&self, call: &CallSite, byte_price: f64) -> bool {
        self.0.get(&call.callee).is_some_and(|&size| {
            let cost = weight(size.saturating_sub(CALL_SIZE)) * byte_price;
            call.kind == CallKind::Direct && weight(call.count) * BRANCHES_SAVED > cost
        })
    }
}
