//! Stale profiles: from a profile for an earlier build to a profile for this one.
//!
//! [`stamper`] stores each function's [`Shape`] in a new profile. [`adapt`] compares those with the
//! binary: an unchanged function keeps its entry, and a changed one has its blocks matched
//! (`blocks`), its counts carried over (`counts`) and its layout made afresh.

mod blocks;
mod counts;
mod merging;
pub(crate) mod names;
mod renamed;
mod shape;
mod stripped;

use std::borrow::Cow;
use std::sync::OnceLock;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use blocks::match_blocks;
pub(crate) use counts::carry;
pub(crate) use merging::counts_in;
pub(crate) use shape::{Shape, field, layout_hash};
pub(crate) use stripped::code_hash;

use crate::base::error::{Error, Result};
use crate::format::elf::symbols::name_by_address;
use crate::format::profile::{BlockId, CopyId, FunctionProfile, Profile};
use crate::plan::{Declined, Refusal, Warnings, match_functions};
use crate::profiling::layout;
use crate::profiling::measure::{Evidence, FunctionCounts, Measurements};
use crate::recover::{FunctionIndex, Graph, Program};

/// How well a profile from another build fits. Weights are sums of the old block counts.
#[derive(Default)]
pub(crate) struct Fit {
    pub(crate) exact_weight: u64,
    pub(crate) loose_weight: u64,
    /// In changed functions that were kept, the blocks that are gone.
    pub(crate) lost_weight: u64,
    /// The functions that were laid out afresh.
    pub(crate) changed: Vec<String>,
    pub(crate) renamed: usize,
    /// The entries that were left out.
    pub(crate) dropped: Vec<Declined>,
    pub(crate) warnings: Vec<String>,
}

/// Begins the entries of a new profile with the hashes by which a later build is recognised.
pub(crate) fn stamper<'a>(
    program: &'a Program<'_>,
) -> impl Fn(&Graph) -> FunctionProfile + Sync + 'a {
    // Most functions are called from many places.
    let names: Vec<OnceLock<u64>> = vec![OnceLock::new(); program.functions.len()];
    let stubs = program.plt_slots.keys();
    let stubs: FxHashMap<_, _> = (stubs.map(|&at| (at, shape::name_hash(program, at)))).collect();
    move |graph| {
        let name_hash = |target| {
            let hash = || shape::name_hash(program, target);
            match program.function_with_entry(target) {
                Some(function) => *names[function].get_or_init(hash),
                None => stubs.get(&target).copied().unwrap_or_else(hash),
            }
        };
        let hashes = shape::llvm_hashes(graph).filter(|_| graph.has_compiler_ids);
        let ids = graph.blocks.iter().map(|block| block.id);
        FunctionProfile {
            address: Some(program.functions[graph.function].entry.0),
            blocks: Shape::with_names(program, graph, &name_hash).to_stored(),
            hashes: ids.zip(hashes.into_iter().flatten()).collect(),
            ..FunctionProfile::default()
        }
    }
}

/// For a profile that `layout` made, in which each entry names just one function.
fn entry_functions(program: &Program<'_>, made: &Profile) -> Result<Vec<Option<FunctionIndex>>> {
    let matches = match_functions(program, made, &mut Warnings::default())?;
    Ok(matches.into_iter().map(|(_, function)| function).collect())
}

pub(crate) fn was_measured_on(program: &Program<'_>, profile: &Profile) -> bool {
    profile.build_id.is_some() && profile.build_id == program.image.file.build_id_text()
}

/// The profile with this binary's names for functions that were renamed, and how many were.
pub(crate) fn rename<'a>(program: &Program<'_>, profile: &'a Profile) -> (Cow<'a, Profile>, usize) {
    let mut result = Cow::Borrowed(profile);
    if was_measured_on(program, profile) {
        return (result, 0);
    }
    let entries = &profile.functions;
    let is_orphan = |entry| renamed::is_orphan(program, entry);
    let orphans: Vec<bool> = entries.par_iter().map(is_orphan).collect();
    let found = FxHashMap::from_iter(renamed::find(program, entries, &orphans));
    let (mut count, mut new_names) = (0, FxHashMap::default());
    for (at, entry) in entries.iter().enumerate() {
        if let Some(&function) = found.get(&at) {
            count += usize::from(!names::is_by_address(&entry.names[0]));
            point_at(program, function, &mut result.to_mut().functions[at]);
            new_names.insert(&entry.names[0], result.functions[at].names[0].clone());
        } else if names::is_by_address(&entry.names[0]) && orphans[at] {
            // Another function may lie at that address now.
            let name = format!("{} of the measured build", entry.names[0]);
            result.to_mut().functions[at].names = vec![name];
        }
    }
    if let Cow::Owned(result) = &mut result {
        for calls in result.functions.iter_mut().map(|it| &mut it.inlined_calls) {
            let renamed =
                |(block, callee)| (block, new_names.get(&callee).cloned().unwrap_or(callee));
            *calls = std::mem::take(calls).into_iter().map(renamed).collect();
        }
    }
    (result, count)
}

/// Only an address singles out every function.
fn point_at(program: &Program<'_>, function: FunctionIndex, entry: &mut FunctionProfile) {
    entry.names = vec![name_by_address(program.functions[function].entry)];
    (entry.unit, entry.guid) = (None, None);
}

enum Verdict {
    /// There are no hashes to tell by, so the entry stands as it is.
    Unchecked,
    Unchanged(FxHashMap<BlockId, BlockId>),
    Changed {
        found_weight: u64,
        blocks: Vec<BlockId>,
    },
    Lost(Refusal),
}

/// Makes a profile for `program`. The fit is `None` if nothing shows the profile to be stale.
pub(crate) fn adapt<'a>(
    program: &Program<'_>,
    profile: &'a Profile,
) -> Result<(Cow<'a, Profile>, Option<Fit>)> {
    if let Some(profile) = stripped::by_address(program, profile) {
        return Ok((Cow::Owned(profile), None));
    }
    if was_measured_on(program, profile) {
        return Ok((Cow::Borrowed(profile), None));
    }
    let (named, renamed) = rename(program, profile);
    let has_hashes = |entry: &FunctionProfile| !entry.blocks.is_empty() || !entry.hashes.is_empty();
    if renamed == 0 && !profile.functions.iter().any(has_hashes) {
        return Ok((named, None));
    }
    let mut warnings = Warnings::default();
    let mut adapted = Profile {
        functions: named.functions.clone(),
        warnings: profile.warnings.clone(),
        requests: profile.requests,
        // Hashes say more than a build id can.
        build_id: (profile.build_id.clone()).filter(|_| !profile.functions.iter().all(has_hashes)),
        ..Profile::default()
    };
    let unidentified = Profile {
        functions: std::mem::take(&mut adapted.functions),
        ..Profile::default()
    };
    let matches = match_functions(program, &unidentified, &mut warnings)?;
    let (verdicts, counts): (Vec<_>, Vec<_>) = (matches.par_iter())
        .map(|&(entry, function)| judge(program, entry, function))
        .unzip();
    let mut fresh = match (verdicts.iter()).any(|it| matches!(it, Verdict::Changed { .. })) {
        true => lay_out(program, counts)?,
        false => FxHashMap::default(),
    };

    let weigh = FunctionProfile::weigher(&profile.functions);
    let add = |total: &mut u64, weight| *total = total.saturating_add(weight);
    let mut fit = Fit {
        renamed,
        warnings: warnings.messages().collect(),
        ..Fit::default()
    };
    for (&(entry, function), verdict) in matches.iter().zip(verdicts) {
        let name = || function.map_or_else(|| entry.names[0].clone(), |it| program.name(it).into());
        let mut kept = match (verdict, function.and_then(|it| fresh.remove(&it))) {
            (Verdict::Unchecked, _) => {
                add(&mut fit.exact_weight, weigh(entry));
                entry.clone()
            }
            (Verdict::Unchanged(ids), _) => {
                add(&mut fit.exact_weight, weigh(entry));
                renumbered(entry, &ids)
            }
            (
                Verdict::Changed {
                    found_weight,
                    blocks,
                },
                Some(fresh),
            ) => {
                add(&mut fit.loose_weight, found_weight);
                add(&mut fit.lost_weight, weigh(entry) - found_weight);
                fit.changed.push(name());
                split_only_if_it_was(entry, fresh, &blocks)
            }
            (verdict, _) => {
                fit.dropped.push(Declined {
                    name: name(),
                    reason: match verdict {
                        Verdict::Lost(reason) => reason,
                        _ => Refusal::Changed,
                    },
                    weight: weigh(entry),
                });
                continue;
            }
        };
        (function.iter()).for_each(|&function| point_at(program, function, &mut kept));
        adapted.functions.push(kept);
    }
    if adapted.functions.is_empty() {
        return Err(Error::Mismatch(
            "every function of the profile has changed beyond recognition or is gone; measure \
             this build"
                .into(),
        ));
    }
    let is_other_build = profile.build_id.is_some();
    let is_stale = is_other_build || renamed + fit.changed.len() + fit.dropped.len() > 0;
    Ok(match is_stale || !is_numbered_alike(&matches, &adapted) {
        true => (Cow::Owned(adapted), Some(fit)),
        false => (named, None),
    })
}

fn is_numbered_alike(matches: &[(&FunctionProfile, Option<FunctionIndex>)], new: &Profile) -> bool {
    (matches.iter().zip(&new.functions))
        .all(|((old, _), new)| old.clusters == new.clusters && old.paths == new.paths)
}

/// Unchanged functions give their counts too: what is hot, and worth a clone, depends on them all.
fn judge(
    program: &Program<'_>,
    entry: &FunctionProfile,
    function: Option<FunctionIndex>,
) -> (Verdict, Option<(FunctionIndex, FunctionCounts)>) {
    let Some(function) = function else {
        return (Verdict::Lost(Refusal::Absent), None);
    };
    let Ok(graph) = program.graph(function) else {
        return (Verdict::Unchecked, None);
    };
    let Some((old, new)) = Shape::then_and_now(program, &graph, entry) else {
        return (Verdict::Unchecked, None);
    };
    let carried = carry(entry, &old, &new, &graph);
    let weight = entry.weight();
    let verdict = match old.ids_if_unchanged(&new) {
        Some(ids) => Verdict::Unchanged(ids),
        // With most of the counts guessed, the compiler's order is the better bet.
        None if carried.found_weight <= weight / 3 => {
            return (Verdict::Lost(Refusal::Changed), None);
        }
        None => Verdict::Changed {
            found_weight: carried.found_weight,
            blocks: graph.blocks.iter().map(|block| block.id).collect(),
        },
    };
    (verdict, Some((function, carried.counts)))
}

fn lay_out(
    program: &Program<'_>,
    counts: Vec<Option<(FunctionIndex, FunctionCounts)>>,
) -> Result<FxHashMap<FunctionIndex, FunctionProfile>> {
    let measurements = Measurements {
        functions: counts.into_iter().flatten().collect(),
        ..Measurements::new(Evidence::Exact)
    };
    let profile = layout::lay_out(program, &[measurements], &Default::default(), &|_| {
        FunctionProfile::default()
    })?
    .profile;
    if profile.functions.is_empty() {
        return Ok(FxHashMap::default());
    }
    let functions = entry_functions(program, &profile)?.into_iter();
    let entries = functions.zip(profile.functions);
    Ok(entries
        .filter_map(|(it, entry)| Some((it?, entry)))
        .collect())
}

/// An entry that left nothing cold may rest on samples, where a count of 0 proves little.
fn split_only_if_it_was(
    old: &FunctionProfile,
    mut fresh: FunctionProfile,
    blocks: &[BlockId],
) -> FunctionProfile {
    let listed = |entry: &FunctionProfile| -> FxHashSet<CopyId> {
        entry.clusters.iter().flatten().copied().collect()
    };
    let (was_listed, is_listed) = (listed(old), listed(&fresh));
    let was_whole = !old.blocks.is_empty()
        && (old.blocks.iter()).all(|block| was_listed.contains(&block.id.into()));
    if let Some(cluster) = fresh.clusters.last_mut().filter(|_| was_whole) {
        let ids = blocks.iter().map(|&id| CopyId::from(id));
        cluster.extend(ids.filter(|id| !is_listed.contains(id)));
    }
    FunctionProfile {
        line: old.line,
        ..fresh
    }
}

fn renumbered(entry: &FunctionProfile, ids: &FxHashMap<BlockId, BlockId>) -> FunctionProfile {
    let block = |id: &BlockId| *ids.get(id).unwrap_or(id);
    let copy = |id: &CopyId| CopyId {
        block: block(&id.block),
        ..*id
    };
    let keeps_ids = ids.iter().all(|(old, new)| old == new);
    let (clusters, paths) = (entry.clusters.iter(), entry.paths.iter());
    let (blocks, edges) = (entry.block_counts.iter(), entry.edge_counts.iter());
    FunctionProfile {
        line: entry.line,
        stays: entry.stays,
        clusters: clusters.map(|it| it.iter().map(copy).collect()).collect(),
        paths: paths.map(|it| it.iter().map(block).collect()).collect(),
        block_counts: blocks.map(|(id, count)| (copy(&id), count)).collect(),
        inlined_calls: (entry.inlined_calls.iter())
            .map(|(id, callee)| (block(id), callee.clone()))
            .collect(),
        // Other functions name its targets by their ids, so those hold only if no id has changed.
        prefetch_targets: if keeps_ids {
            entry.prefetch_targets.clone()
        } else {
            Default::default()
        },
        prefetches: if keeps_ids {
            entry.prefetches.clone()
        } else {
            Vec::new()
        },
        edge_counts: edges.map(|((a, b), n)| ((copy(&a), copy(&b)), n)).collect(),
        ..FunctionProfile::default()
    }
}
