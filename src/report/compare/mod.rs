//! Comparing the layouts of two builds of a program, A and B.
//!
//! `pairing` finds each function on both sides, `function` compares its blocks, and `traffic` puts
//! a profile's counts on them. Where a side is a verified `rewrite`, nothing is guessed: `traced`
//! finds the input's blocks in it.

mod alike;
mod build;
mod function;
mod inlining;
mod listing;
mod pairing;
mod placed;
mod rewrite;
mod side;
mod traced;
mod traffic;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

pub(crate) use build::Build;
pub(crate) use function::{BranchChanges, FunctionDiff, Status};
pub(crate) use placed::{Edge, Placed, PlacedBlock};

use super::wording::percent;
use crate::base::error::{Error, Result};
use crate::base::ids::Span;
use crate::format::profile::{FunctionProfile, Profile};
use crate::plan::{Refusal, Warnings, match_functions};
use crate::profiling::layout::{LayoutMetrics, Scorecard};
use crate::profiling::measure::{saturating_sum, weight};
use crate::profiling::stale;
use crate::recover::{FunctionIndex, Program};
use listing::Lister;
use pairing::{Pair, is_leftover, pair_functions};

#[derive(Serialize)]
pub(crate) struct Comparison {
    /// Whether every function has the same code, parts and block order on both sides.
    pub(crate) same_layout: bool,
    pub(crate) a: Totals,
    pub(crate) b: Totals,
    /// Whether the verifier has shown that the two differ in nothing but layout.
    pub(crate) verified: bool,
    /// The share of the profile's weight that each side's `compared_metrics` covers.
    pub(crate) compared_percent: Option<f64>,
    /// How many functions have each status.
    pub(crate) statuses: BTreeMap<Status, usize>,
    /// The fewest functions that must move to turn A's order of functions into B's.
    pub(crate) displaced_functions: usize,
    pub(crate) branches: BranchChanges,
    /// The blocks in which only one side has a call inlined.
    pub(crate) inlining_blocks: usize,
    /// Those that differ, have counts or were asked for. The greatest change comes first.
    pub(crate) functions: Vec<FunctionDiff>,
    /// The weightiest comes first.
    pub(crate) skipped: Vec<Skipped>,
}

#[derive(Serialize)]
pub(crate) struct Totals {
    pub(crate) path: String,
    pub(crate) file_size: u64,
    pub(crate) functions: usize,
    /// Without the old bodies that a rewrite leaves behind.
    pub(crate) code_bytes: u64,
    pub(crate) parts: usize,
    pub(crate) clones: usize,
    pub(crate) metrics: Option<LayoutMetrics>,
    /// The share of the profile's weight that `metrics` covers.
    pub(crate) profile_percent: Option<f64>,
    /// Of the functions that have the same counts on both sides.
    pub(crate) compared_metrics: Option<LayoutMetrics>,
    #[serde(skip)]
    pub(crate) code_sections: Vec<Span>,
    #[serde(skip)]
    pub(crate) old_bodies: Vec<Span>,
}

/// A function whose blocks could not be compared, and which a rewrite would leave alone.
#[derive(Serialize)]
pub(crate) struct Skipped {
    pub(crate) function: String,
    pub(crate) reason: String,
    pub(crate) weight: u64,
}

impl Comparison {
    /// `chosen` limits the comparison to these functions of each side.
    pub(crate) fn new(
        builds: &[Build<'_, '_>; 2],
        profile: Option<&Profile>,
        chosen: Option<&[Vec<FunctionIndex>; 2]>,
    ) -> Result<Self> {
        let programs = builds.each_ref().map(Build::program);
        let verified = std::ptr::eq(programs[0], programs[1]);
        let mut pairs = match verified {
            true => {
                let all = programs[0].function_indices();
                let live = all.filter(|&it| !is_leftover(programs[0], it));
                live.map(|it| [Some(it); 2]).collect()
            }
            false => pair_functions(programs),
        };
        let (entries, mut skipped) = match profile {
            Some(profile) => assign_entries(programs, &pairs, profile)?,
            None => Default::default(),
        };
        if let Some(chosen) = chosen {
            let chosen = chosen
                .each_ref()
                .map(|it| FxHashSet::from_iter(it.iter().copied()));
            let is_chosen =
                |it: &Pair, side: usize| it[side].is_some_and(|it| chosen[side].contains(&it));
            pairs.retain(|pair| is_chosen(pair, 0) || is_chosen(pair, 1));
            skipped.clear();
        }
        let mut functions: Vec<FunctionDiff> = (pairs.par_iter())
            .map(|pair| {
                let (entry, wants_blocks) = (entries.get(pair).copied(), chosen.is_some());
                match pair[0].filter(|_| verified) {
                    Some(function) => {
                        FunctionDiff::by_origin(builds, function, entry, wants_blocks)
                    }
                    None => FunctionDiff::by_content(programs, *pair, entry, wants_blocks),
                }
            })
            .collect();

        let weights = functions.iter().map(|it| it.weight);
        let total = saturating_sum(weights.chain(skipped.iter().map(|it| it.weight)));
        let total = profile.map(|_| total);
        let compared = functions.iter().filter(|it| it.is_comparable());
        let compared =
            saturating_sum(compared.map(|it| it.placed_weight[0].min(it.placed_weight[1])));
        let [a, b] = [0, 1].map(|side| Totals::new(&builds[side], &functions, side, total));
        let mut statuses = BTreeMap::from(Status::ALL.map(|status| (status, 0)));
        let mut branches = BranchChanges::default();
        for function in &functions {
            *statuses.entry(function.status).or_default() += 1;
            branches.inverted += function.branches.inverted;
            branches.added += function.branches.added;
            branches.dropped += function.branches.dropped;
            skipped.extend(function.skipped.map(|reason| Skipped {
                function: function.name.clone(),
                reason: reason.to_string(),
                weight: function.weight,
            }));
        }
        skipped.sort_by_key(|it| Reverse(it.weight));
        let displaced_functions = displaced(&functions);
        functions.retain(|it| {
            it.status != Status::Same || it.weight > 0 || it.inlining_blocks > 0 || chosen.is_some()
        });
        functions.sort_by_cached_key(|function| Reverse(function.rank()));
        Ok(Self {
            same_layout: statuses[&Status::Same] == pairs.len(),
            a,
            b,
            verified,
            compared_percent: total.map(|all| percent(compared, all)),
            statuses,
            displaced_functions,
            branches,
            inlining_blocks: functions.iter().map(|it| it.inlining_blocks).sum(),
            functions,
            skipped,
        })
    }

    /// Disassembles the blocks that are wanted of the function at each place.
    pub(crate) fn add_instructions(
        &mut self,
        builds: &[Build<'_, '_>; 2],
        is_wanted: impl Fn(usize, &PlacedBlock) -> bool + Sync,
    ) {
        let listers = builds.each_ref().map(Lister::new);
        (self.functions.par_iter_mut().enumerate()).for_each(|(place, function)| {
            for (lister, placed) in listers.iter().zip([&mut function.a, &mut function.b]) {
                let is_wanted = |block: &PlacedBlock| is_wanted(place, block);
                if let Some(placed) = placed.as_mut().filter(|it| it.blocks.iter().any(is_wanted)) {
                    lister.add_instructions(placed, is_wanted);
                }
            }
        });
    }

    /// Whether the figures cover enough of the profile to call either side better.
    pub(crate) fn can_be_judged(&self) -> bool {
        self.compared_percent >= Some(LEAST_COMPARED_PERCENT)
    }

    pub(crate) fn drop_blocks(&mut self) {
        let sides = (self.functions.iter_mut()).flat_map(|it| [&mut it.a, &mut it.b]);
        sides.flatten().for_each(|placed| placed.blocks.clear());
    }

    /// How B is worse than A by more than `tolerance` percent, if it is.
    pub(crate) fn regression(&self, tolerance: f64) -> Option<String> {
        let (a, b) = (self.a.compared_metrics?, self.b.compared_metrics?);
        if !self.can_be_judged() {
            return Some(format!(
                "only {:.1}% of the profile's weight is on both sides, but --fail-if-worse needs \
                 {LEAST_COMPARED_PERCENT}% to judge by",
                self.compared_percent?
            ));
        }
        let rise = |from: f64, to: f64| 100.0 * (to - from) / from.max(1.0);
        let more_taken = rise(weight(a.taken_branches), weight(b.taken_branches));
        let lower_score = -rise(a.ext_tsp_score, b.ext_tsp_score);
        let faults: Vec<String> = [
            (more_taken, "more taken branches"),
            (lower_score, "less ext-TSP score"),
        ]
        .iter()
        .filter(|(change, _)| *change > tolerance + ROUNDING)
        .map(|(change, what)| format!("{change:.2}% {what}"))
        .collect();
        (!faults.is_empty()).then(|| {
            let (a, b, faults) = (&self.a.path, &self.b.path, faults.join(" and "));
            format!("{b} has {faults} than {a}, but --fail-if-worse allows {tolerance}%")
        })
    }
}

const LEAST_COMPARED_PERCENT: f64 = 50.0;
/// Sums of the same terms in another order may differ by this many percent.
const ROUNDING: f64 = 1e-9;

impl Totals {
    fn new(
        build: &Build<'_, '_>,
        functions: &[FunctionDiff],
        side: usize,
        profile_weight: Option<u64>,
    ) -> Self {
        let placed = || functions.iter().filter_map(|it| it.sides()[side]);
        let score = |is_wanted: fn(&FunctionDiff) -> bool| {
            let mut card = Scorecard::default();
            let wanted = functions.iter().filter(|it| is_wanted(it));
            let counted =
                wanted.filter_map(|it| it.sides()[side].filter(|it| it.metrics.is_some()));
            counted.for_each(|it| it.score(&mut card));
            card.finish()
        };
        let found = saturating_sum(functions.iter().map(|it| it.placed_weight[side]));
        let (program, own) = (build.program(), build.own);
        let old = program.function_indices().filter(|&it| {
            is_leftover(program, it) || build.rewrite.as_ref().is_some_and(|all| all.has_moved(it))
        });
        Self {
            path: build.path.clone(),
            file_size: own.image.file.data.len() as u64,
            functions: placed().count(),
            code_bytes: placed().map(|it| it.size).sum(),
            parts: placed().map(|it| it.parts.len()).sum(),
            clones: placed().map(|it| it.clones).sum(),
            metrics: profile_weight.map(|_| score(|_| true)),
            profile_percent: profile_weight.map(|all| percent(found, all)),
            compared_metrics: profile_weight.map(|_| score(FunctionDiff::is_comparable)),
            code_sections: own.image.code_sections.iter().map(|it| it.span).collect(),
            old_bodies: old.flat_map(|function| program.spans(function)).collect(),
        }
    }
}

/// The entry of each pair that has one, and the entries that neither side has a use for.
fn assign_entries<'a>(
    programs: [&Program<'_>; 2],
    pairs: &[Pair],
    profile: &'a Profile,
) -> Result<(FxHashMap<Pair, &'a FunctionProfile>, Vec<Skipped>)> {
    if profile.functions.iter().all(|it| it.weight() == 0) {
        return Err(Error::Mismatch(
            "the profile has no counts (`g` lines) to score a layout by; `restitch profile` writes \
             one that has"
                .into(),
        ));
    }
    let (mut entries, mut used) = (FxHashMap::default(), FxHashSet::default());
    let (mut failure, mut absent) = (None, FxHashSet::default());
    // A profile may name a function by its address in the build that was measured.
    let mut order = [0, 1];
    order.sort_by_key(|&side| !stale::was_measured_on(programs[side], profile));
    for side in order {
        if used.len() == profile.functions.len() {
            break;
        }
        let by_function: FxHashMap<_, _> = pairs.iter().map(|pair| (pair[side], pair)).collect();
        let (renamed, _) = stale::rename(programs[side], profile);
        let matches = match_functions(programs[side], &renamed, &mut Warnings::default());
        let before = used.clone();
        for (entry, function) in matches.map_err(|it| failure = Some(it)).unwrap_or_default() {
            let place = renamed.functions.element_offset(entry).unwrap_or_default();
            if function.is_none() {
                absent.insert(place);
            } else if let Some(&&pair) = by_function.get(&function)
                && !before.contains(&place)
            {
                used.insert(place);
                entries.entry(pair).or_insert(&profile.functions[place]);
            }
        }
    }
    if let Some(failure) = failure.filter(|_| used.is_empty()) {
        return Err(failure);
    }
    entries.retain(|_, entry| entry.weight() > 0);
    let unused = (profile.functions.iter().enumerate()).filter(|(at, _)| !used.contains(at));
    let skipped = unused.map(|(at, entry)| Skipped {
        function: entry.names[0].clone(),
        reason: match absent.contains(&at) {
            true => Refusal::Absent.to_string(),
            false => "another entry names the same code".into(),
        },
        weight: entry.weight(),
    });
    Ok((entries, skipped.collect()))
}

/// The functions outside the longest run that is in order on both sides.
fn displaced(functions: &[FunctionDiff]) -> usize {
    let addresses = |it: &FunctionDiff| Some((it.a.as_ref()?.address, it.b.as_ref()?.address));
    let mut on_both = Vec::from_iter(functions.iter().filter_map(addresses));
    on_both.sort_unstable();
    let mut run_ends = Vec::new();
    for &(_, function) in &on_both {
        let length = run_ends.partition_point(|&end| end < function);
        match run_ends.get_mut(length) {
            Some(end) => *end = function,
            None => run_ends.push(function),
        }
    }
    on_both.len() - run_ends.len()
}
