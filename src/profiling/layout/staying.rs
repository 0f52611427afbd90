//! The functions that are better left where they are.
//!
//! Where a function's address cannot change, each call through a pointer passes the jump at its old
//! entry. For a short function that costs more than a new layout saves.

use super::function::{Arranged, CallKind};
use crate::format::elf::relocations;
use crate::recover::Program;

/// For each of `arranged`, which is sorted by function, whether it is to stay.
pub(super) fn choose(program: &Program, arranged: &[Arranged]) -> Vec<bool> {
    let file = program.image.file;
    if !file.is_fixed_address() || file.sections.iter().any(relocations::is_link_time_table) {
        return vec![false; arranged.len()];
    }
    let mut must_move = vec![false; arranged.len()];
    let mut entry_jumps = vec![0u64; arranged.len()];
    for call in arranged.iter().flat_map(|it| &it.calls) {
        let Ok(callee) = arranged.binary_search_by_key(&call.callee, |it| it.function) else {
            continue;
        };
        if call.kind == CallKind::Indirect {
            entry_jumps[callee] = entry_jumps[callee].saturating_add(call.count);
        }
        // Inlining takes the callee's counts from its entry.
        must_move[callee] |= call.is_inlined;
    }
    let stays = |(index, function): (usize, &Arranged)| {
        !must_move[index] && entry_jumps[index] > function.branches_saved
    };
    arranged.iter().enumerate().map(stays).collect()
}
