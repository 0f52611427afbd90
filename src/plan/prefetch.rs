//! Code prefetch, as `t` and `i` lines ask, and the targets of the prefetches that the input has.

use rustc_hash::FxHashMap;

use super::warnings::{Warning, Warnings};
use super::{CopyIndex, Edit, FunctionPlan};
use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::PREFETCH_TARGET_PREFIX;
use crate::format::profile::{CopyId, FunctionProfile, Site};
use crate::recover::{BlockIndex, FunctionIndex, Program};
use crate::x86::encode::PREFETCH_CODE;
use crate::x86::{Aim, ENDBR64, Snippet};

/// A place in a copy whose new address others will ask for.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    pub(crate) key: MarkKey,
    pub(crate) copy: CopyIndex,
    pub(crate) old: Addr,
    pub(crate) symbol: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MarkKey {
    /// What the input's own prefetches and symbols name.
    Old(Addr),
    /// A `t` line, by its number in the profile.
    Asked(u32),
    /// Where a side exit of inlined code leads, by its number.
    SideEntry(u32),
}

/// The number of each `t` line.
pub(super) struct Targets(FxHashMap<(FunctionIndex, Site), u32>);

impl Targets {
    pub(super) fn number(matches: &[(&FunctionProfile, Option<FunctionIndex>)]) -> Self {
        let all = matches.iter().flat_map(|&(entry, function)| {
            (entry.prefetch_targets.iter()).filter_map(move |&site| Some((function?, site)))
        });
        Self(all.zip(0..).collect())
    }
}

pub(super) fn apply(
    program: &Program<'_>,
    plan: &mut FunctionPlan<'_>,
    (entry, targets): (&FunctionProfile, &Targets),
    warnings: &mut Warnings,
) {
    mark_old_targets(program, plan);
    if entry.prefetch_targets.is_empty() && entry.prefetches.is_empty() {
        return;
    }
    let (function, name) = (plan.graph.function, program.name(plan.graph.function));
    let own = plan.copies[..plan.first_inlined].iter().map(|it| it.id);
    let copies: FxHashMap<CopyId, CopyIndex> = own.zip((0..).map(CopyIndex::new)).collect();
    let mut find = |plan: &FunctionPlan<'_>, site: Site| {
        let found =
            (copies.get(&site.copy)).and_then(|&copy| Some((copy, address_of(plan, copy, site)?)));
        if found.is_none() {
            warnings.add(Warning::NoSuchSite, || format!("{site} in {name}"));
        }
        found
    };
    for &site in &entry.prefetch_targets {
        let Some((copy, old)) = find(plan, site) else {
            continue;
        };
        let (block, calls) = (site.copy.block, site.calls);
        plan.marks.push(Mark {
            key: MarkKey::Asked(targets.0[&(function, site)]),
            copy,
            old,
            symbol: Some(format!("{PREFETCH_TARGET_PREFIX}{name}_{block}_{calls}")),
        });
    }
    let sites = Vec::from_iter(entry.prefetches.iter().map(|it| find(plan, it.0)));
    let mut edits = Vec::new();
    for ((site, callee, target), found) in entry.prefetches.iter().zip(sites) {
        let mut callees = program.named(callee).into_iter();
        let Some(&number) = callees.find_map(|it| targets.0.get(&(it, *target))) else {
            warnings.add(Warning::NoSuchTarget, || format!("{callee},{target}"));
            continue;
        };
        let is_emitted = |&(copy, _): &(CopyIndex, _)| {
            plan.copies[copy].pruned_to.is_none() && !plan.old_body.holds(copy)
        };
        let Some((copy, mut at)) = found.filter(is_emitted) else {
            continue;
        };
        // Indirect jumps must still meet `endbr64` first.
        let is_marked = program.image.file.bytes_from(at).starts_with(&ENDBR64);
        at = at + if is_marked { ENDBR64.len() as u64 } else { 0 };
        if at > plan.graph.blocks[plan.copies[copy].block].span.end {
            continue;
        }
        edits.push(Edit {
            copy,
            replaces: Span::sized(at, 0),
            // What follows a call may belong to another frame.
            state: at - u64::from(site.calls > 0 && !is_marked),
            code: Snippet::aimed(&PREFETCH_CODE, Aim::PrefetchTarget(number)),
        });
    }
    plan.edits.add(edits);
}

/// `None` if the copy has fewer calls, or if that one or an earlier one was inlined.
fn address_of(plan: &FunctionPlan<'_>, copy: CopyIndex, site: Site) -> Option<Addr> {
    let block = &plan.graph.blocks[plan.copies[copy].block];
    let Some(call) = site.calls.checked_sub(1) else {
        return Some(block.span.start);
    };
    let call = plan.graph.calls_of(block).get(call as usize)?.span;
    (block.branches.iter().all(|it| it.span != call)).then_some(call.end)
}

fn mark_old_targets(program: &Program<'_>, plan: &mut FunctionPlan<'_>) {
    let graph = &plan.graph;
    for &old in graph
        .ranges
        .iter()
        .flat_map(|&it| program.prefetch_targets_in(it))
    {
        // One behind a block's last call may lie in padding.
        let block: Option<BlockIndex> = graph.block_at(old).or(graph.block_at(old - 1));
        plan.marks.extend(block.map(|block| Mark {
            key: MarkKey::Old(old),
            copy: CopyIndex::original(block),
            old,
            symbol: None,
        }));
    }
}
