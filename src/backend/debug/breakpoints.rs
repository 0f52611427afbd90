//! Making a breakpoint on a line stop where it did.
//!
//! Of a line's statement rows, gdb takes only the lowest one in each scope. After a rewrite that
//! must still be the same instruction, so any row that has overtaken it ceases to be a statement.
//! Each further copy of that instruction gets a small scope of its own, and so a breakpoint too.

use gimli::{Range, UnitOffset};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::fragments::{Role, merged};
use super::moves::Moves;
use super::rows::OldTable;

/// An address that needs its own lexical block inside `scope`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stop {
    pub(super) scope: UnitOffset,
    pub(super) address: u64,
}

/// One copy of a row of the old table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PlacedRow {
    pub(super) address: u64,
    pub(super) index: u32,
}

/// Both lists are sorted.
#[derive(Default)]
pub(super) struct Breakpoints {
    pub(super) stops: Vec<Stop>,
    /// The rows that cease to be statements.
    pub(super) demoted: Vec<PlacedRow>,
}

struct Statement {
    placed: PlacedRow,
    old_address: u64,
    role: Role,
    /// The innermost one.
    scope: UnitOffset,
    /// The statement that has the breakpoint for its line in that scope.
    chosen: Option<u32>,
}

/// Each of `functions` lists old ranges, each scope before those in it.
pub(super) fn preserve(
    old: &OldTable,
    functions: &[Vec<(Range, UnitOffset)>],
    moves: &Moves,
) -> Breakpoints {
    let (stops, demoted): (Vec<_>, Vec<_>) = functions
        .par_iter()
        .map_init(Vec::new, |statements, scopes| {
            find_statements(old, scopes, moves, statements);
            choose(old, statements);
            compare(statements)
        })
        .unzip();
    // A function's scopes lie between those of its neighbours, so the stops are in order.
    let (stops, mut demoted) = (stops.concat(), demoted.concat());
    demoted.par_sort_unstable();
    Breakpoints { stops, demoted }
}

/// Lists every copy of a function's statements, by old address.
fn find_statements(
    old: &OldTable,
    scopes: &[(Range, UnitOffset)],
    moves: &Moves,
    statements: &mut Vec<Statement>,
) {
    statements.clear();
    for range in merged(scopes.iter().map(|&(range, _)| range)) {
        old.for_each_run(range, moves, |run| {
            let fragment = run.fragment();
            for (index, row) in old.rows_of(&run).filter(|(_, row)| row.is_statement) {
                let address = fragment.start_of(row.address);
                statements.push(Statement {
                    placed: PlacedRow { address, index },
                    old_address: row.address,
                    role: fragment.role,
                    scope: UnitOffset(0),
                    chosen: None,
                });
            }
        });
    }
    statements.sort_by_key(|it| it.old_address);
    for &(range, scope) in scopes {
        let first = statements.partition_point(|it| it.old_address < range.begin);
        (statements[first..].iter_mut())
            .take_while(|it| it.old_address < range.end)
            .for_each(|it| it.scope = scope);
    }
}

fn choose(old: &OldTable, statements: &mut [Statement]) {
    let key = |it: &Statement| {
        let row = &old.rows[it.placed.index as usize];
        (it.scope, row.file, row.line)
    };
    let mut chosen = FxHashMap::with_capacity_and_hasher(statements.len(), Default::default());
    for (number, it) in (0..).zip(&mut *statements) {
        if it.role == Role::Primary {
            it.chosen = Some(*chosen.entry(key(it)).or_insert(number));
        }
    }
    for it in statements.iter_mut().filter(|it| it.role == Role::Extra) {
        it.chosen = chosen.get(&key(it)).copied();
    }
}

/// Finds the copies of the chosen statements, and the others that gdb would take in their place.
fn compare(statements: &[Statement]) -> (Vec<Stop>, Vec<PlacedRow>) {
    let with_chosen =
        (statements.iter()).filter_map(|it| Some((it, &statements[it.chosen? as usize])));
    let mut stops: Vec<_> = (with_chosen.clone())
        .filter(|(it, chosen)| it.role == Role::Extra && it.old_address == chosen.old_address)
        .map(|(it, _)| Stop {
            scope: it.scope,
            address: it.placed.address,
        })
        .collect();
    stops.sort_unstable();
    stops.dedup();

    let mut with_scope: Vec<_> = stops.iter().map(|stop| stop.address).collect();
    with_scope.sort_unstable();
    let demoted = with_chosen.filter(|(it, chosen)| {
        let address = it.placed.address;
        it.old_address != chosen.old_address
            && (address < chosen.placed.address || with_scope.binary_search(&address).is_ok())
    });
    (stops, demoted.map(|(it, _)| it.placed).collect())
}
