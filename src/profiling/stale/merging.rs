//! A profile of this or another build as a source of counts, so that several can be added up.

use std::borrow::Cow;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Shape, carry, rename, stripped};
use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::format::profile::{CopyId, FunctionProfile, Profile};
use crate::plan::{Warnings, match_functions};
use crate::profiling::measure::{Evidence, FunctionCounts, Measurements, saturating_sum, scale};
use crate::recover::{BlockIndex, FunctionIndex, Graph, Program};

/// Smaller losses than this draw no warning.
const NOTABLE_PERCENT: u64 = 2;

/// `name` is the profile's, for messages.
pub(crate) fn counts_in(
    program: &Program<'_>,
    profile: &Profile,
    name: &str,
) -> Result<Measurements> {
    if profile.functions.iter().all(|entry| entry.weight() == 0) {
        return Err(Error::Unsupported(format!(
            "{name} is of an unknown kind of measurement: a profile with no counts on `g` lines"
        )));
    }
    let by_address = stripped::by_address(program, profile);
    let named = by_address.map_or_else(|| rename(program, profile).0, Cow::Owned);
    let matches = match_functions(program, &named, &mut Warnings::default())?;
    let found = matches.par_iter().filter_map(|&(entry, function)| {
        let function = function?;
        Some((function, carried(program, entry, function)?))
    });
    let found: Vec<_> = found.collect();

    let total = saturating_sum(matches.iter().map(|(entry, _)| entry.weight()));
    let kept = saturating_sum(found.iter().map(|(_, (_, weight))| *weight));
    let lost = scale(total.saturating_sub(kept), 100, total);
    let mut warnings = profile.warnings.clone();
    if lost >= NOTABLE_PERCENT {
        warnings.push(format!("{lost}% of the weight of {name} is in code that this build does not have or cannot move"));
    }
    Ok(Measurements {
        functions: (found
            .into_iter()
            .map(|(function, (counts, _))| (function, counts)))
        .collect(),
        warnings,
        ..Measurements::new(Evidence::Exact)
    })
}

/// Also gives the weight that was found.
fn carried(
    program: &Program<'_>,
    entry: &FunctionProfile,
    function: FunctionIndex,
) -> Option<(FunctionCounts, u64)> {
    let graph = program.graph(function).ok()?;
    // An entry without hashes is taken as it stands.
    let as_it_stands = || (Shape::of(program, &graph), Shape::of(program, &graph));
    let (old, new) = Shape::then_and_now(program, &graph, entry).unwrap_or_else(as_it_stands);
    let mut carried = carry(entry, &old, &new, &graph);
    if carried.found_weight <= entry.weight() / 3 {
        return None;
    }
    if let Some(ids) = old.ids_if_unchanged(&new) {
        let places: FxHashMap<_, _> = (graph.blocks.iter().map(|it| it.id))
            .zip(graph.block_indices())
            .collect();
        for ((block, callee), &count) in &entry.call_counts {
            let block = ids.get(block).and_then(|id| places.get(id));
            let site = block.map(|&block| indirect_site(&graph, block));
            if let (Some(site), &[callee]) = (site, &program.named(callee)[..]) {
                carried.counts.calls.insert((site, callee), count);
            }
        }
    }
    carried.counts.may_miss_blocks = keeps_unseen_blocks(entry);
    Some((carried.counts, carried.found_weight))
}

/// The block's first indirect call, or else the jump that ends it.
fn indirect_site(graph: &Graph<'_>, block: BlockIndex) -> Addr {
    let call = graph.calls_in(block).iter().find(|it| it.target.is_none());
    call.map_or(graph.blocks[block].span.end - 1, |call| call.span.start)
}

/// Whether it leaves nothing cold, though some blocks have no count. It then rests on samples.
fn keeps_unseen_blocks(entry: &FunctionProfile) -> bool {
    let listed: FxHashSet<CopyId> = entry.clusters.iter().flatten().copied().collect();
    let mut blocks = entry.blocks.iter().map(|block| CopyId::from(block.id));
    blocks.clone().all(|block| listed.contains(&block))
        && blocks.any(|block| entry.block_counts.get(block).is_none())
}
