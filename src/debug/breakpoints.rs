//! Making a breakpoint on a line stop where it did.
//!
//! Of a line's statement rows, gdb takes only the lowest one in each scope. After a rewrite that
//! must still be the same instruction, so any row that has overtaken it ceases to be a statement.
//! Each further copy of that instruction gets a small scope of its own, and so a breakpoint too.

use gimli::{Range, UnitOffset};
use rustc_hash::{FxHashMap, FxHashSet};

use super::lines::PlacedRow;
use super::moves::Role;

/// An address that needs its own lexical block inside `scope`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stop {
    pub(super) scope: UnitOffset,
    pub(super) address: u64,
}

/// `scopes` are old ranges, each scope before those in it. The result is sorted.
pub(super) fn preserve(rows: &mut [PlacedRow], scopes: &[(Range, UnitOffset)]) -> Vec<Stop> {
    let mut statements: Vec<&mut PlacedRow> =
        rows.iter_mut().filter(|it| it.row.is_statement).collect();
    statements.sort_by_key(|it| it.old_address);
    let mut innermost = vec![None; statements.len()];
    for &(range, scope) in scopes {
        let [begin, end] =
            [range.begin, range.end].map(|at| statements.partition_point(|it| it.old_address < at));
        innermost[begin..end].fill(Some(scope));
    }
    let mut statements: Vec<_> = std::iter::zip(statements, innermost)
        .filter_map(|(placed, scope)| Some(((scope?, placed.row.file, placed.row.line), placed)))
        .collect();

    // The old and the new address of each breakpoint.
    let mut chosen = FxHashMap::default();
    for (key, placed) in statements.iter().filter(|(_, it)| it.role == Role::Primary) {
        chosen
            .entry(*key)
            .or_insert((placed.old_address, placed.row.address));
    }
    let mut stops: Vec<Stop> = (statements.iter())
        .filter(|(key, it)| {
            it.role == Role::Extra
                && chosen
                    .get(key)
                    .is_some_and(|&(old, _)| old == it.old_address)
        })
        .map(|((scope, ..), it)| Stop {
            scope: *scope,
            address: it.row.address,
        })
        .collect();
    stops.sort_unstable();
    stops.dedup();

    let has_scope: FxHashSet<u64> = stops.iter().map(|stop| stop.address).collect();
    for (key, placed) in &mut statements {
        if let Some(&(old, new)) = chosen.get(key) {
            let would_be_taken =
                placed.row.address < new || has_scope.contains(&placed.row.address);
            placed.row.is_statement = placed.old_address == old || !would_be_taken;
        }
    }
    stops
}
