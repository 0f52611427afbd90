//! Layout: from counts to a sections profile.
//!
//! Each function is handled alone: `trust` says how much its counts show, `cloning` chooses paths,
//! and `blocks` orders and splits it. Then `functions` orders the hot parts.

mod blocks;
mod calls;
mod chains;
mod cloning;
mod cover;
mod function;
mod functions;
mod graph;
mod metrics;
mod names;
mod predict;
#[cfg(test)]
mod tests;
mod trust;

use std::cmp::Reverse;

use rayon::prelude::*;

pub use metrics::LayoutMetrics;
pub(crate) use metrics::Scorecard;

use self::function::{Arranged, CallSite, Measured};
use self::names::Namer;
use crate::error::Result;
use crate::measure::{Blend, Measurements, weight};
use crate::profile::{FunctionProfile, Profile};
use crate::recover::Program;

/// The hot blocks are the most frequent ones that together make up this share of all code fetched.
const HOT_SHARE: f64 = 0.999;
/// Clones go where code is hottest, and so compete for the first-level cache whatever the program's
/// size. They are priced so that this many bytes would have to save all of the taken branches.
const CLONE_BYTES_FOR_ALL_BRANCHES: u64 = 96 << 10;
const FUNCTION_ALIGNMENT: u64 = 16;
const BYTES_PER_FETCH: f64 = 64.0;

pub(crate) struct Layout {
    pub(crate) profile: Profile,
    /// Functions that kept the compiler's block order for want of data.
    pub(crate) thin_functions: usize,
    pub(crate) before: LayoutMetrics,
    pub(crate) after: LayoutMetrics,
}

/// With `inlines`, the profile also asks for hot calls to leaf functions to be inlined.
pub(crate) fn lay_out(
    program: &Program,
    sources: &[Measurements],
    inlines: bool,
) -> Result<Layout> {
    let blend = Blend::new(sources);
    let functions = blend.functions();
    let (measured, cards): (Vec<_>, Vec<_>) = functions
        .par_iter()
        .filter_map(|&function| {
            let graph = program.graph(function).ok()?;
            Some(Measured::new(
                program,
                &graph,
                blend.counts(program, &graph),
            ))
        })
        .unzip();
    let before = Scorecard::sum(cards).finish();

    let hot_count = least_hot_count(&measured);
    let byte_price = weight(before.taken_branches) / weight(CLONE_BYTES_FOR_ALL_BRANCHES);
    let arrange = |function: Measured| function.arrange(byte_price, hot_count);
    let arranged: Vec<Arranged> = measured.into_par_iter().map(arrange).collect();
    let ordered = in_placement_order(&arranged);

    let namer = Namer::new(program, &functions)?;
    let leaves = calls::Leaves::find(program, if inlines { &arranged } else { &[] });
    let entry = |function: &&Arranged| {
        let inlined = function
            .measured
            .calls
            .iter()
            .filter(|call| leaves.is_worth_inlining(call, byte_price));
        let site = |call: &CallSite| {
            (
                function.measured.graph.nodes[call.block].id.block,
                namer.unique_name(call.callee),
            )
        };
        let (names, unit) = namer.names_and_unit(function.measured.function);
        FunctionProfile {
            names,
            unit,
            inlined_calls: inlined.map(site).collect(),
            ..function.to_profile(|callee| namer.unique_name(callee))
        }
    };
    Ok(Layout {
        profile: Profile {
            functions: ordered.par_iter().map(entry).collect(),
            build_id: program
                .image
                .file
                .build_id_text()
                .filter(|id| !id.is_empty()),
            bypasses_plt: true,
            ..Profile::default()
        },
        thin_functions: arranged.iter().filter(|it| it.measured.is_thin()).count(),
        before,
        after: predict(&ordered),
    })
}

fn least_hot_count(functions: &[Measured]) -> u64 {
    let nodes = functions.iter().flat_map(|function| &function.graph.nodes);
    let mut blocks: Vec<_> = nodes
        .filter(|n| n.count > 0)
        .map(|n| (n.count, n.size()))
        .collect();
    blocks.par_sort_unstable_by_key(|&block| Reverse(block));
    let fetched = |&(count, size): &(u64, u64)| weight(count) * weight(size);
    let mut wanted = HOT_SHARE * blocks.iter().map(fetched).sum::<f64>();
    let last_hot = blocks.iter().find(|block| {
        wanted -= fetched(block);
        wanted <= 0.0
    });
    last_hot.map_or(0, |&(count, _)| count)
}

/// `arranged` is sorted by function.
fn in_placement_order(arranged: &[Arranged]) -> Vec<&Arranged> {
    let mut units = Vec::new();
    let mut calls = Vec::new();
    for (caller, function) in arranged.iter().enumerate() {
        let nodes = function.measured.graph.nodes.iter();
        let fetched: f64 = nodes
            .map(|node| weight(node.count) * weight(node.size()))
            .sum();
        let size = function.placement.size.next_multiple_of(FUNCTION_ALIGNMENT);
        units.push(functions::Unit {
            size,
            heat: fetched / BYTES_PER_FETCH,
        });
        for call in &function.measured.calls {
            if let Ok(callee) =
                arranged.binary_search_by_key(&call.callee, |it| it.measured.function)
            {
                let offset = function.placement.extents[call.block].map_or(size / 2, |(at, _)| at);
                calls.push(functions::Call {
                    caller,
                    offset,
                    callee,
                    count: call.count,
                });
            }
        }
    }
    functions::order(&units, &calls)
        .into_iter()
        .map(|index| &arranged[index])
        .collect()
}

fn predict(ordered: &[&Arranged]) -> LayoutMetrics {
    let mut card = Scorecard::default();
    let mut address = 0;
    for function in ordered {
        function.placement.score(
            &function.measured.graph,
            &function.cluster,
            address,
            &mut card,
        );
        address += function.placement.size.next_multiple_of(FUNCTION_ALIGNMENT);
    }
    card.finish()
}
