//! Claims for an output that has lost its own, as to `llvm-strip`. They are checked like any others.

use rustc_hash::FxHashSet;

use super::edge::Edge;
use super::facts::Facts;
use super::mismatch::{Check, Pair};
use super::tables::{Copies, Tables};
use super::walk::Walk;
use crate::base::ids::OutAddr;
use crate::format::elf::claims::{Claim, ClaimKind};

/// Starts from `roots` and from the values that are seen to have `moved`. Each table or label that
/// the walk meets gives further roots.
pub(super) fn claims(
    facts: &Facts<'_>,
    tables: &Tables,
    mut roots: Vec<Edge>,
    mut moved: Vec<Pair>,
) -> Check<Vec<Claim>> {
    let programs = facts.programs;
    let walk = Walk::new(facts);
    let (mut claims, mut seen) = (Vec::new(), FxHashSet::default());
    loop {
        moved.sort_unstable();
        let known = claims.len();
        for pair in moved.into_iter().filter(|pair| seen.insert(*pair)) {
            let (kind, size) = match tables.at(pair.old) {
                _ if programs.files.new_code.contains(pair.new) => {
                    roots.push(Edge::indirect(pair, None));
                    match programs.inventory.is_start(pair.old) {
                        true => (ClaimKind::Pointer, 0),
                        false => (ClaimKind::Label, 0),
                    }
                }
                Some(table) => (ClaimKind::Table, table.len()),
                None => continue,
            };
            claims.push(Claim {
                kind,
                old: pair.old,
                new: OutAddr(pair.new.0),
                size,
            });
        }
        roots.extend(Copies::new(programs, tables, &claims[known..])?.edges(programs));
        if roots.is_empty() {
            return Ok(claims);
        }
        roots.sort_unstable();
        // On one thread, so that a damaged file always gives the same message.
        moved = walk.run(&roots, false)?.guesses;
        roots.clear();
    }
}
