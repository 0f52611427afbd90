//! The functions that are better left where they are.
//!
//! Where a function's address cannot change, each call through a pointer passes the jump at its old
//! entry. For a short function that costs more than a new layout saves.

use super::function::{Arranged, CallKind};
use super::metrics::Scorecard;
use crate::elf::relocations;
use crate::measure::weight;
use crate::recover::{FunctionIndex, Program};

/// Code that stays is scattered, so it may make up only this share of all code fetched.
const MAX_SHARE: f64 = 0.025;

/// For each of `arranged`, which is sorted by function, whether it is to stay. None does that
/// `must_move`.
pub(super) fn choose(
    program: &Program,
    arranged: &[Arranged],
    must_move: impl Fn(FunctionIndex) -> bool,
) -> Vec<bool> {
    let mut stays = vec![false; arranged.len()];
    let file = program.image.file;
    if !file.is_fixed_address() || file.sections.iter().any(relocations::is_link_time_table) {
        return stays;
    }
    let mut entry_jumps = vec![0.0; arranged.len()];
    let calls = arranged.iter().flat_map(|it| &it.measured.calls);
    for call in calls.filter(|call| call.kind == CallKind::Indirect) {
        if let Ok(callee) = arranged.binary_search_by_key(&call.callee, |it| it.measured.function) {
            entry_jumps[callee] += weight(call.count);
        }
    }
    let loss_per_byte = |(index, function): (usize, &Arranged)| {
        let mut card = Scorecard::default();
        (function.placement).score(&function.measured.graph, &function.cluster, 0, &mut card);
        let saved = weight(function.measured.taken_branches) - weight(card.taken());
        let loss = entry_jumps[index] - saved.max(0.0);
        (loss > 0.0 && !must_move(function.measured.function))
            .then(|| (loss / function.measured.graph.fetched(), index))
    };
    let is_pointed_at = |&(index, _): &(usize, _)| entry_jumps[index] > 0.0;
    let pointed_at = arranged.iter().enumerate().filter(is_pointed_at);
    let mut losers: Vec<_> = pointed_at.filter_map(loss_per_byte).collect();
    losers.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut room = MAX_SHARE
        * arranged
            .iter()
            .map(|it| it.measured.graph.fetched())
            .sum::<f64>();
    for (_, index) in losers {
        let fetched = arranged[index].measured.graph.fetched();
        if fetched <= room {
            stays[index] = true;
            room -= fetched;
        }
    }
    stays
}
