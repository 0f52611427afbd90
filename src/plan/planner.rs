//! From a profile to a plan for each function that it names. `Planner::plan` is the list of passes.

use std::borrow::Cow;

use rayon::prelude::*;

use super::inlining::{self, Callees, Inliner};
use super::order::{self, Parts};
use super::warnings::{self, Warning, Warnings};
use super::{
    Declined, Edits, FunctionPlan, OldBody, Outcome, PartRef, Refusal, Stubs, alignment, bypass,
    cloning, limits, lines, match_functions, old_body, placement, prefetch, prune, windows,
};
use crate::base::error::{Error, Result};
use crate::format::profile::{BlockId, FunctionProfile, Profile};
use crate::recover::{FunctionIndex, Graph, Program};

/// Functions differ much in size, so a longer run could leave one thread working alone.
const FUNCTIONS_PER_TASK: usize = 64;

pub(crate) struct Planner<'a, 'data> {
    pub(crate) program: &'a Program<'data>,
    pub(crate) profile: Cow<'a, Profile>,
    pub(crate) symbol_order: &'a [String],
    pub(crate) is_excluded: &'a (dyn Fn(FunctionIndex) -> bool + Sync),
}

pub(crate) struct Planned<T> {
    /// What was made of each plan, in the order of the profile.
    pub(crate) functions: Vec<T>,
    /// Every part, in address order.
    pub(crate) order: Vec<PartRef>,
    pub(crate) outcome: Outcome,
}

/// What the passes over one function know of the others.
struct Context<'data> {
    callees: Callees<'data>,
    targets: prefetch::Targets,
    /// What a byte of padding must save.
    price: u64,
    growth: limits::Growth,
}

/// What outlasts a plan here.
struct Tally {
    parts: Parts,
    clones: usize,
    /// Functions of one block take any profile, so they say nothing about whose ids it uses.
    confirms_ids: bool,
}

impl<'data> Planner<'_, 'data> {
    /// All plans together would not fit in the cache, nor always in memory. So each is handed to
    /// `then` as soon as it is made.
    pub(crate) fn plan_each<T: Send>(
        self,
        then: impl Fn(FunctionPlan<'data>) -> T + Sync,
    ) -> Result<Planned<T>> {
        let (program, profile) = (self.program, &*self.profile);
        (profile.functions.iter()).try_for_each(limits::refuse_too_many_clones)?;
        let mut outcome = Outcome::default();
        let mut matches = match_functions(program, profile, &mut outcome.warnings)?;
        matches.retain(|(entry, _)| entry.asks_for_a_change());
        let weight = FunctionProfile::weigher(matches.iter().map(|it| it.0));
        let weights = matches.iter().map(|(entry, _)| weight(entry));
        let context = Context {
            callees: Callees::find(
                program,
                &matches,
                profile.requests.inlines_frames,
                |entry, function| self.graph_for(entry, function).ok(),
            ),
            targets: prefetch::Targets::number(&matches),
            price: lines::byte_price(weights.fold(0, u64::saturating_add)),
            growth: limits::Growth::default(),
        };

        // In the order of addresses, each function finds in the cache what the last one looked up.
        let mut results: Vec<_> = matches.iter().map(|_| None).collect();
        let mut jobs: Vec<_> = matches.iter().zip(&mut results).collect();
        jobs.sort_by_key(|((_, function), _)| *function);
        let jobs = jobs.into_par_iter().with_max_len(FUNCTIONS_PER_TASK);
        jobs.for_each(|(&(entry, function), result)| {
            let mut warnings = Warnings::default();
            let graph = function.ok_or(Refusal::Absent).and_then(|function| {
                let graph = self.graph_for(Some(entry), function)?;
                // Once one is left out for this, the check of the growth fails.
                let fits = context.growth.admits(&graph, entry, &context.callees);
                fits.then_some(graph).ok_or(Refusal::Excluded)
            });
            let plan = graph.map(|graph| self.plan(graph, entry, &context, &mut warnings));
            *result = Some((plan.map(|plan| (Tally::of(&plan), then(plan))), warnings));
        });
        context.growth.check()?;

        let (mut tallies, mut functions) = (Vec::new(), Vec::with_capacity(matches.len()));
        for ((entry, function), (planned, warnings)) in
            matches.into_iter().zip(results.into_iter().flatten())
        {
            outcome.warnings.absorb(warnings);
            match planned {
                Ok((tally, made)) => {
                    outcome.applied_weight = outcome.applied_weight.saturating_add(weight(entry));
                    outcome.moved.push(tally.parts.function);
                    outcome.clones += tally.clones;
                    tallies.push(tally);
                    functions.push(made);
                }
                Err(reason) => {
                    let name = function
                        .map_or_else(|| entry.names[0].clone(), |it| program.name(it).into());
                    if reason == Refusal::NeedsMap {
                        outcome.warnings.add(Warning::NeedsMap, || name.clone());
                    }
                    outcome.declined.push(Declined {
                        name,
                        reason,
                        weight: weight(entry),
                    });
                }
            }
        }
        refuse_profile_for_lost_map(&tallies, &outcome.declined)?;
        let parts = tallies.iter().map(|it| &it.parts);
        let order = order::arrange(program, parts, self.symbol_order, &mut outcome.warnings);
        outcome.parts = order.len();
        Ok(Planned {
            functions,
            order,
            outcome,
        })
    }

    fn plan(
        &self,
        mut graph: Graph<'data>,
        entry: &FunctionProfile,
        context: &Context<'data>,
        warnings: &mut Warnings,
    ) -> FunctionPlan<'data> {
        let (program, requests) = (self.program, &self.profile.requests);
        let name = program.name(graph.function);
        let mut copies = cloning::clone_paths(&graph.blocks, entry, &name, warnings);
        let mut parts = placement::place(&graph.blocks, &copies, entry, &name, warnings);
        let (first_inlined, mut edits, mut inlined_calls) = (copies.len(), Vec::new(), Vec::new());
        Inliner {
            program,
            callees: &context.callees,
            graph: &mut graph,
            copies: &mut copies,
            edits: &mut edits,
            calls: &mut inlined_calls,
        }
        .apply(&mut parts, entry, &name, warnings);
        prune::prune(&graph.blocks, &mut copies, &parts);
        alignment::align(program, &graph, &mut copies, &parts);
        if requests.branches {
            windows::choose_parts(&copies, &mut parts, context.price);
        }
        if requests.cache_lines {
            lines::fit(&graph, &mut copies, &parts, context.price);
        }
        let old_body = match requests.cold_stays {
            true => old_body::leave_cold(program, &graph, first_inlined, &copies, &mut parts),
            false => OldBody::default(),
        };
        let mut plan = FunctionPlan {
            unreached: prune::unreached(&graph.blocks, &copies, &old_body),
            old_body,
            graph,
            copies,
            parts,
            first_inlined,
            inlined_calls,
            edits: Edits::default(),
            stubs: Stubs::default(),
            marks: Vec::new(),
        };
        plan.edits.add(edits);
        if requests.bypasses_plt {
            plan.edits.add(bypass::bypass_plt(program, &plan));
        }
        prefetch::apply(program, &mut plan, (entry, &context.targets), warnings);
        inlining::add_side_entries(&mut plan, &context.callees);
        plan
    }

    fn graph_for(
        &self,
        entry: Option<&FunctionProfile>,
        function: FunctionIndex,
    ) -> Result<Graph<'data>, Refusal> {
        if (self.is_excluded)(function) {
            return Err(Refusal::Excluded);
        }
        let graph = self.program.graph(function)?;
        if let Some(entry) = entry.filter(|_| !graph.has_compiler_ids) {
            let mut starts: Vec<BlockId> = graph.blocks.iter().map(|block| block.id).collect();
            starts.sort_unstable();
            let mut ids = (entry.clusters.iter().flatten().map(|copy| &copy.block))
                .chain(entry.paths.iter().flatten());
            if !ids.all(|id| starts.binary_search(id).is_ok()) {
                return Err(Refusal::NeedsMap);
            }
        }
        Ok(graph)
    }
}

impl Tally {
    fn of(plan: &FunctionPlan<'_>) -> Self {
        let own = &plan.copies[..plan.first_inlined];
        Self {
            parts: Parts {
                function: plan.graph.function,
                kinds: plan.parts.iter().map(|part| part.kind).collect(),
            },
            clones: own.iter().filter(|copy| copy.id.copy > 0).count(),
            confirms_ids: plan.graph.has_compiler_ids || plan.parts[0].copies.len() > 1,
        }
    }
}

fn refuse_profile_for_lost_map(tallies: &[Tally], declined: &[Declined]) -> Result<()> {
    let fitting = tallies.iter().filter(|it| it.confirms_ids);
    let misfits = declined.iter().filter(|it| it.reason == Refusal::NeedsMap);
    if misfits.count() > fitting.count() {
        return Err(Error::Mismatch(format!(
            "the profile's block ids are not those of this binary. {}",
            warnings::MAP_ADVICE
        )));
    }
    Ok(())
}
