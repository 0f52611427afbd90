//! Finds the functions of entries whose names are not in the binary.

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::names::{is_by_address, similar_pairs, unique_pairs, without_hashes};
use super::shape::Shape;
use crate::format::profile::FunctionProfile;
use crate::recover::{FunctionIndex, Program};

/// Whether the entry's names lead nowhere, or to whatever lies at an address by chance.
pub(super) fn is_orphan(program: &Program<'_>, entry: &FunctionProfile) -> bool {
    let is_unchanged = |function| match (Shape::stored_in(entry), program.graph(function)) {
        (Some(then), Ok(graph)) => then.is_identical_to(&Shape::of(program, &graph)),
        _ => false,
    };
    !entry.names.iter().any(|name| {
        let mut named = program.named(name).into_iter();
        named.any(|it| !is_by_address(name) || entry.blocks.is_empty() || is_unchanged(it))
    })
}

/// The places in the profile of orphans, each with the only function that it can mean.
pub(super) fn find(
    program: &Program<'_>,
    entries: &[FunctionProfile],
    is_orphan: &[bool],
) -> Vec<(usize, FunctionIndex)> {
    let (mut orphans, named): (Vec<usize>, Vec<usize>) =
        (0..entries.len()).partition(|&at| is_orphan[at]);
    if orphans.is_empty() {
        return Vec::new();
    }
    let names: FxHashSet<_> = named.iter().flat_map(|&at| &entries[at].names).collect();
    let claimed: FxHashSet<_> = names
        .into_iter()
        .flat_map(|name| program.named(name))
        .collect();
    // Nameless entries have the empty stem, and may be any function.
    let stem_of_entry = |at: usize| match &entries[at].names[0] {
        name if is_by_address(name) => "".into(),
        name => without_hashes(name),
    };
    let stems: FxHashSet<_> = orphans.iter().map(|&at| stem_of_entry(at)).collect();
    let free: Vec<_> = (program.function_indices())
        .filter(|function| !claimed.contains(function))
        .collect();
    let mut candidates: Vec<_> = (free.into_par_iter())
        .filter_map(|function| {
            let own = program.names(function).iter().map(|it| without_hashes(it));
            let stem = own.chain(["".into()]).find(|it| stems.contains(it))?;
            Some((stem, function))
        })
        .collect();

    let mut found = unique_pairs(
        orphans.iter().map(|&at| (stem_of_entry(at), at)),
        (candidates.iter().filter(|(stem, _)| !stem.is_empty())).cloned(),
    );
    let taken: FxHashSet<_> = found.iter().map(|pair| pair.1).collect();
    candidates.retain(|(_, function)| !taken.contains(function));
    if orphans.iter().all(|&at| entries[at].blocks.is_empty()) {
        return found;
    }

    // Where names leave a choice, as with instances of a generic function, the code decides.
    let placed: FxHashSet<_> = found.iter().map(|pair| pair.0).collect();
    orphans.retain(|at| !placed.contains(at));
    let describe = |shape: Shape| (shape.distinct(u64::MAX), shape.features());
    let mut entries: Vec<_> = (orphans.into_iter())
        .filter_map(|at| {
            Some((
                stem_of_entry(at),
                describe(Shape::stored_in(&entries[at])?),
                at,
            ))
        })
        .collect();
    let mut candidates: Vec<_> = (candidates.into_par_iter())
        .filter_map(|(stem, function)| {
            let shape = Shape::of(program, &program.graph(function).ok()?);
            Some((stem, describe(shape), function))
        })
        .collect();
    found.extend(unique_pairs(
        (entries.iter()).map(|(stem, (blocks, _), at)| ((stem, blocks), *at)),
        (candidates.iter()).map(|(stem, (blocks, _), function)| ((stem, blocks), *function)),
    ));
    let (placed, taken): (FxHashSet<_>, FxHashSet<_>) = found.iter().copied().unzip();
    entries.retain(|(.., at)| !placed.contains(at));
    candidates.retain(|(.., function)| !taken.contains(function));
    found.extend(similar_pairs(
        &Vec::from_iter(
            entries
                .into_iter()
                .map(|(stem, code, at)| (stem, code.1, at)),
        ),
        &Vec::from_iter(
            candidates
                .into_iter()
                .map(|(stem, code, it)| (stem, code.1, it)),
        ),
    ));
    found
}
