//! Comparing the layouts of two builds of a program, A and B.
//!
//! `pairing` finds each function on both sides, `function` compares its blocks, and `traffic` puts
//! a profile's counts on them. Nothing here assumes that either side is a rewrite of the other.

mod alike;
mod function;
mod inlining;
mod listing;
mod pairing;
mod placed;
mod side;
mod traffic;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

pub(crate) use function::{BranchChanges, FunctionDiff, Status};
pub(crate) use placed::{Placed, PlacedBlock};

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
        programs: [&Program<'_>; 2],
        paths: [String; 2],
        profile: Option<&Profile>,
        chosen: Option<&[Vec<FunctionIndex>; 2]>,
    ) -> Result<Self> {
        let mut pairs = pair_functions(programs);
        let (entries, mut skipped) = match profile {
            Some(profile) => assign_entries(programs, &pairs, profile)?,
            None => Default::default(),
        };
        if let Some(chosen) = chosen {
            let is_chosen =
                |it: &Pair, side: usize| it[side].is_some_and(|it| chosen[side].contains(&it));
            pairs.retain(|pair| is_chosen(pair, 0) || is_chosen(pair, 1));
            skipped.clear();
        }
        let mut functions: Vec<FunctionDiff> = (pairs.par_iter())
            .map(|pair| {
                FunctionDiff::new(
                    programs,
                    *pair,
                    entries.get(pair).copied(),
                    chosen.is_some(),
                )
            })
            .collect();

        let weights = functions.iter().map(|it| it.weight);
        let total = saturating_sum(weights.chain(skipped.iter().map(|it| it.weight)));
        let total = profile.map(|_| total);
        let [a, b] =
            [0, 1].map(|side| Totals::new(programs[side], &paths[side], &functions, side, total));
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
        functions.retain(|it| {
            it.status != Status::Same || it.weight > 0 || it.inlining_blocks > 0 || chosen.is_some()
        });
        functions.sort_by_cached_key(|function| Reverse(function.rank()));
        Ok(Self {
            same_layout: statuses[&Status::Same] == pairs.len(),
            a,
            b,
            statuses,
            displaced_functions: displaced(&pairs),
            branches,
            inlining_blocks: functions.iter().map(|it| it.inlining_blocks).sum(),
            functions,
            skipped,
        })
    }

    /// Disassembles functions, the first ones first, as long as their size is within `budget`.
    pub(crate) fn add_instructions(&mut self, programs: [&Program<'_>; 2], mut budget: u64) {
        let listers = programs.map(Lister::new);
        let mut is_affordable = |function: &&mut FunctionDiff| {
            let size: u64 = function.sides().iter().flatten().map(|it| it.size).sum();
            budget.checked_sub(size).map(|left| budget = left).is_some()
        };
        let listed: Vec<_> = self
            .functions
            .iter_mut()
            .filter(&mut is_affordable)
            .collect();
        listed.into_par_iter().for_each(|function| {
            for (lister, placed) in listers.iter().zip([&mut function.a, &mut function.b]) {
                placed.iter_mut().for_each(|it| lister.add_instructions(it));
            }
        });
    }

    pub(crate) fn drop_blocks(&mut self) {
        let sides = (self.functions.iter_mut()).flat_map(|it| [&mut it.a, &mut it.b]);
        sides.flatten().for_each(|placed| placed.blocks.clear());
    }

    /// How B is worse than A by more than `tolerance` percent, if it is.
    pub(crate) fn regression(&self, tolerance: f64) -> Option<String> {
        let (a, b) = (self.a.metrics?, self.b.metrics?);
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

/// Sums of the same terms in another order may differ by this many percent.
const ROUNDING: f64 = 1e-9;

impl Totals {
    fn new(
        program: &Program<'_>,
        path: &str,
        functions: &[FunctionDiff],
        side: usize,
        profile_weight: Option<u64>,
    ) -> Self {
        let placed = || functions.iter().filter_map(|it| it.sides()[side]);
        let mut card = Scorecard::default();
        (placed().filter(|it| it.metrics.is_some())).for_each(|it| it.score(&mut card));
        let found = saturating_sum(functions.iter().map(|it| it.placed_weight[side]));
        let old = program
            .function_indices()
            .filter(|&it| is_leftover(program, it));
        Self {
            path: path.into(),
            file_size: program.image.file.data.len() as u64,
            functions: placed().count(),
            code_bytes: placed().map(|it| it.size).sum(),
            parts: placed().map(|it| it.parts.len()).sum(),
            clones: placed().map(|it| it.clones).sum(),
            metrics: profile_weight.map(|_| card.finish()),
            profile_percent: profile_weight.map(|all| 100.0 * weight(found) / weight(all.max(1))),
            code_sections: program
                .image
                .code_sections
                .iter()
                .map(|it| it.span)
                .collect(),
            old_bodies: old.flat_map(|function| program.spans(function)).collect(),
        }
    }
}

/// The entry of each pair that has one, and the entries that name no function on either side.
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
    let mut failure = None;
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
            if let Some(&&pair) = by_function.get(&function)
                && function.is_some()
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
    let absent = unused.map(|(_, entry)| Skipped {
        function: entry.names[0].clone(),
        reason: Refusal::Absent.to_string(),
        weight: entry.weight(),
    });
    Ok((entries, absent.collect()))
}

/// The pairs outside the longest run that is in order on both sides. `pairs` is in A's order.
fn displaced(pairs: &[Pair]) -> usize {
    let on_both = || pairs.iter().filter_map(|pair| pair[0].and(pair[1]));
    let mut run_ends = Vec::new();
    for function in on_both() {
        let length = run_ends.partition_point(|&end| end < function);
        match run_ends.get_mut(length) {
            Some(end) => *end = function,
            None => run_ends.push(function),
        }
    }
    on_both().count() - run_ends.len()
}
