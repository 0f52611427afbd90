//! Layout: from counts to a sections profile.
//!
//! Each function is handled alone: `trust` says how much its counts show, `cloning` chooses paths,
//! and `blocks` orders and splits it. Then `functions` orders the hot parts.

mod blocks;
mod budget;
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
mod staying;
#[cfg(test)]
mod tests;
mod trust;
mod unseen;

use std::cmp::Reverse;

use rayon::prelude::*;

pub use metrics::LayoutMetrics;
pub(crate) use metrics::Scorecard;
pub use unseen::Unmeasured;

use self::function::{Arranged, CallKind, CallSite, Measured};
use self::names::Namer;
use self::unseen::Unseen;
use crate::base::error::Result;
use crate::format::profile::{FunctionProfile, Profile, Requests};
use crate::profiling::measure::{Blend, Measurements, saturating_sum, weight};
use crate::recover::{FunctionIndex, Graph, Program};
use budget::Budget;
use calls::Inlining;

/// The hot blocks are the most frequent ones that together make up this share of all code fetched.
const HOT_SHARE: f64 = 0.99;
/// Clones go where code is hottest, and so compete for the first-level cache whatever the program's
/// size. They are priced so that this many bytes would have to save all of the taken branches.
const CLONE_BYTES_FOR_ALL_BRANCHES: u64 = 320 << 10;
/// The same for inlined code, which also saves the work of a call and a return.
const INLINE_BYTES_FOR_ALL_BRANCHES: u64 = 960 << 10;
/// Hot code that is smaller than this leaves room in the caches, so its prices fall in proportion.
const CROWDED_BYTES: f64 = 256.0 * 1024.0;
const GREATEST_DISCOUNT: f64 = 12.0;
/// Functions differ much in size, so a longer run could leave one thread working alone.
const FUNCTIONS_PER_TASK: usize = 64;
const FUNCTION_ALIGNMENT: u64 = 16;
const BYTES_PER_FETCH: f64 = 64.0;
/// Less code than this need not cover any aligned 2 MiB.
const BYTES_FOR_HUGE_PAGES: u64 = 4 << 20;

/// How to lay out. Start from `default()` and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProfileOptions {
    /// Inline hot calls even where the file's debug information cannot show that.
    pub inline: bool,
    /// Inline no calls, whatever `inline` says.
    pub no_inline: bool,
    /// Let the kernel map a large program with huge pages. Its load address is then less random.
    pub huge_pages: bool,
    /// In a fixed-address file, leave short functions in place if pointers call them.
    pub keep_callbacks: bool,
    /// Keep hot branches off 32-byte boundaries, which slow Intel's Skylake to Comet Lake.
    pub align_branches: bool,
    /// How often the price of a cloned byte is doubled or, below zero, halved.
    pub(crate) clone_price_doublings: i32,
    /// Whether hot functions stay in the order of their addresses.
    pub(crate) keeps_order: bool,
    /// The most bytes of new code to ask for, if not the usual share of the file.
    pub(crate) code_budget: Option<u64>,
}

pub(crate) struct Layout {
    pub(crate) profile: Profile,
    /// Functions that kept the compiler's block order for want of data.
    pub(crate) thin_functions: usize,
    pub(crate) unseen: Unseen,
    pub(crate) before: LayoutMetrics,
    pub(crate) after: LayoutMetrics,
}

/// `begin_entry` gives what else a function's entry is to say of its graph.
pub(crate) fn lay_out(
    program: &Program,
    sources: &[Measurements],
    options: &ProfileOptions,
    begin_entry: &(dyn Fn(&Graph) -> FunctionProfile + Sync),
) -> Result<Layout> {
    let blend = Blend::new(program, sources);
    let functions = blend.functions();
    let measure = |&function: &FunctionIndex| {
        let counts = blend.counts(program, function);
        Ok(counts
            .map_err(|why| (function, why))?
            .map(|(graph, counts)| {
                let (measured, card) = Measured::new(program, &graph, counts);
                (Box::new((measured, begin_entry(&graph))), card)
            }))
    };
    let (measured, namer) = rayon::join(
        || {
            functions
                .par_iter()
                .with_max_len(FUNCTIONS_PER_TASK)
                .map(measure)
                .collect::<Vec<Result<_, _>>>()
        },
        || Namer::new(program, &functions),
    );
    let mut left_out = Vec::new();
    let keep = |result: Result<_, _>| result.map_err(|it| left_out.push(it)).ok()?;
    let (measured, cards): (Vec<_>, Vec<_>) = measured.into_iter().filter_map(keep).unzip();
    let seen = Vec::from_iter(measured.iter().map(|it| &it.0));
    let unseen = Unseen::find(program, sources, &seen, &left_out)?;
    let namer = namer?;
    let (before, (hot_count, hot_bytes)) = rayon::join(
        || Scorecard::sum(cards.iter().map(|card| (card, 0))).finish(),
        || hot_blocks(measured.iter().map(|it| &it.0)),
    );

    let discount = (CROWDED_BYTES / weight(hot_bytes)).clamp(1.0, GREATEST_DISCOUNT);
    let price = |bytes| weight(before.taken_branches) / weight(bytes) / discount;
    let (clone_price, inline_price) = (
        price(CLONE_BYTES_FOR_ALL_BRANCHES) * 2f64.powi(options.clone_price_doublings),
        price(INLINE_BYTES_FOR_ALL_BRANCHES),
    );
    // Its graph is in the cache only this once more, and its memory serves the next function.
    let arrange = |job: Box<(Measured, FunctionProfile)>| {
        let (measured, mut entry) = *job;
        (entry.names, entry.unit) = namer.names_and_unit(measured.function);
        (measured.arrange(clone_price, hot_count, &mut entry), entry)
    };
    let jobs = measured.into_par_iter().with_max_len(FUNCTIONS_PER_TASK);
    let (mut arranged, mut entries): (Vec<_>, Vec<_>) = jobs.map(arrange).unzip();

    let inlining = (!options.no_inline)
        .then(|| Inlining::find(program, (&arranged, &entries), inline_price, options.inline));
    if let Some(inlining) = inlining.flatten() {
        arranged.par_iter_mut().for_each(|it| inlining.choose(it));
    }

    let (mut order, mut stays) = rayon::join(
        || match options.keeps_order {
            true => (0..arranged.len()).collect(),
            false => placement_order(program, &arranged),
        },
        || match options.keep_callbacks {
            true => staying::choose(program, &arranged),
            false => vec![false; arranged.len()],
        },
    );
    order.retain(|&index| !stays[index]);
    let budget = options
        .code_budget
        .map_or_else(|| Budget::usual(program), Budget::exactly);
    budget::leave_the_least_valuable(&arranged, &mut stays, discount, budget);
    let moves = |callee| {
        (arranged.binary_search_by_key(&callee, |it| it.function)).is_ok_and(|at| !stays[at])
    };
    let functions = entries.par_iter_mut().zip(&arranged);
    functions.for_each(|(entry, it)| describe_calls(&it.calls, moves, &namer, entry));
    let inlines_frames = entries.iter().any(|it| !it.inlined_calls.is_empty());
    let moving = Vec::from_iter(order.iter().copied().filter(|&index| !stays[index]));
    let in_place = cards.iter().zip(&stays).filter(|it| *it.1).map(|it| it.0);
    let after = predict(&arranged, &moving, in_place);
    Ok(Layout {
        profile: Profile {
            functions: order
                .iter()
                .map(|&index| FunctionProfile {
                    stays: stays[index],
                    ..std::mem::take(&mut entries[index])
                })
                .collect(),
            build_id: (program.image.file.build_id_text()).filter(|id| !id.is_empty()),
            requests: Requests {
                bypasses_plt: true,
                cold_stays: true,
                inlines_frames,
                cache_lines: true,
                branches: options.align_branches,
                huge_pages: options.huge_pages && can_fill_a_huge_page(program),
            },
            ..Profile::default()
        },
        thin_functions: order.iter().filter(|&&it| arranged[it].is_thin).count(),
        unseen,
        before,
        after,
    })
}

fn describe_calls(
    calls: &[CallSite],
    moves: impl Fn(FunctionIndex) -> bool,
    namer: &Namer,
    entry: &mut FunctionProfile,
) {
    for call in calls {
        let site = || (call.block_id, namer.unique_name(call.callee));
        if call.kind == CallKind::Indirect {
            let total = entry.call_counts.entry(site()).or_default();
            *total = total.saturating_add(call.count);
        } else if call.is_inlined && moves(call.callee) {
            entry.inlined_calls.insert(site());
        }
    }
}

fn can_fill_a_huge_page(program: &Program) -> bool {
    let sections = program.image.code_sections.iter();
    saturating_sum(sections.map(|section| section.span.size())) >= BYTES_FOR_HUGE_PAGES
}

/// The least count that a hot block has, and the size of them all.
fn hot_blocks<'a>(functions: impl Iterator<Item = &'a Measured>) -> (u64, u64) {
    let nodes = functions.flat_map(|function| &function.graph.nodes);
    let mut blocks: Vec<_> = nodes
        .filter(|n| n.count > 0)
        .map(|n| (n.count, n.size()))
        .collect();
    blocks.par_sort_unstable_by_key(|&block| Reverse(block));
    let fetched = |&(count, size): &(u64, u64)| weight(count) * weight(size);
    let mut wanted = HOT_SHARE * blocks.iter().map(fetched).sum::<f64>();
    let mut bytes = 0;
    let last_hot = blocks.iter().find(|block| {
        bytes += block.1;
        wanted -= fetched(block);
        wanted <= 0.0
    });
    (last_hot.map_or(0, |&(count, _)| count), bytes)
}

fn placement_order(program: &Program, arranged: &[Arranged]) -> Vec<usize> {
    let mut places = vec![None; program.functions.len()];
    for (place, function) in arranged.iter().enumerate() {
        places[function.function] = Some(place);
    }
    let unit = |function: &Arranged| functions::Unit {
        size: function.size.next_multiple_of(FUNCTION_ALIGNMENT),
        heat: function.bytes_fetched / BYTES_PER_FETCH,
    };
    let mut calls = Vec::with_capacity(arranged.iter().map(|it| it.calls.len()).sum());
    for (caller, function) in arranged.iter().enumerate() {
        calls.extend(function.calls.iter().filter_map(|call| {
            Some(functions::Call {
                caller,
                offset: call.offset,
                callee: places[call.callee]?,
                count: call.count,
            })
        }));
    }
    functions::order(&Vec::from_iter(arranged.iter().map(unit)), &calls)
}

/// The functions that are not in `order` have their cards `in_place`.
fn predict<'a>(
    arranged: &'a [Arranged],
    order: &[usize],
    in_place: impl Iterator<Item = &'a Scorecard>,
) -> LayoutMetrics {
    const ABOVE_ALL_OLD_CODE: u64 = 1 << 48;
    let mut end = ABOVE_ALL_OLD_CODE;
    let placed = order.iter().map(|&index| {
        let (function, address) = (&arranged[index], end);
        end += function.size.next_multiple_of(FUNCTION_ALIGNMENT);
        (&function.card, address)
    });
    Scorecard::sum(in_place.map(|card| (card, 0)).chain(placed)).finish()
}
