//! Which calls are worth inlining.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::function::{Arranged, CallKind, CallSite};
use super::trust::Trust;
use crate::base::ids::{Span, find_containing};
use crate::format::elf::dwarf::DebugSections;
use crate::format::profile::FunctionProfile;
use crate::plan::{Excerpt, Leeway};
use crate::profiling::measure::weight;
use crate::recover::{FunctionIndex, Program};

const CALL_SIZE: f64 = 5.0;
/// Even an excerpt that is no larger than its call has a cost: that of looking at it.
const LEAST_SIZE: f64 = 4.0;
/// Few excerpts gain more on a call, in taken branches.
const MOST_GAIN: f64 = 5.0;
/// Each inlined call cuts its block in two, which takes time in proportion to the rest.
const MOST_CALLS_IN_A_BLOCK: usize = 64;

/// The excerpts of the functions that are called often.
pub(super) struct Inlining<'a> {
    program: &'a Program<'a>,
    excerpts: FxHashMap<FunctionIndex, Excerpt>,
    /// The code that debuggers know, sorted. Its frames must not be lost in code that they do not.
    described: Vec<Span>,
    /// What a byte of hot code costs, in taken branches.
    byte_price: f64,
}

impl<'a> Inlining<'a> {
    /// `entries` have the counts of `arranged`, which is sorted by function. Unless it `is_forced`,
    /// there is none for a file whose debug information could not show it.
    pub(super) fn find(
        program: &'a Program<'a>,
        (arranged, entries): (&[Arranged], &[FunctionProfile]),
        byte_price: f64,
        is_forced: bool,
    ) -> Option<Self> {
        let described = if is_forced {
            Vec::new()
        } else {
            described_code(program)?
        };
        let calls = arranged.iter().flat_map(|it| &it.calls);
        let is_frequent = |it: &&CallSite| {
            it.kind == CallKind::Direct && weight(it.count) * MOST_GAIN > LEAST_SIZE * byte_price
        };
        let mut callees = Vec::from_iter(calls.filter(is_frequent).map(|it| it.callee));
        callees.sort_unstable();
        callees.dedup();
        let excerpt = |function| {
            let at = arranged
                .binary_search_by_key(&function, |it| it.function)
                .ok()?;
            let graph =
                (arranged[at].trust == Trust::Complete).then(|| program.graph(function).ok())??;
            Some((
                function,
                Excerpt::of(&program.image, &graph, Some(&entries[at]), Leeway::ALL)?,
            ))
        };
        let excerpts = callees.into_par_iter().filter_map(excerpt).collect();
        Some(Self {
            program,
            excerpts,
            described,
            byte_price,
        })
    }

    /// Marks the calls that are worth their bytes.
    pub(super) fn choose(&self, caller: &mut Arranged) {
        let is_described = |it: FunctionIndex| {
            find_containing(&self.described, self.program.functions[it].entry, |&it| it).is_some()
        };
        let mut calls_in = FxHashMap::<_, usize>::default();
        caller
            .calls
            .iter()
            .for_each(|it| *calls_in.entry(it.block_id).or_default() += 1);
        let is_open = |it: &&mut CallSite| {
            it.kind == CallKind::Direct && calls_in[&it.block_id] <= MOST_CALLS_IN_A_BLOCK
        };
        for call in caller.calls.iter_mut().filter(is_open) {
            let Some(excerpt) = self.excerpts.get(&call.callee) else {
                continue;
            };
            let added = (excerpt.size - CALL_SIZE).max(LEAST_SIZE);
            if weight(call.count) * excerpt.gain > added * self.byte_price
                && (is_described(caller.function) || !is_described(call.callee))
            {
                call.is_inlined = true;
                caller.size += added as u64;
                call.count = (weight(call.count) * excerpt.leaving.min(1.0)).ceil() as u64;
            }
        }
    }
}

fn described_code(program: &Program<'_>) -> Option<Vec<Span>> {
    let file = program.image.file;
    DebugSections::load(file)
        .ok()?
        .code_open_to_inlining(file)
        .ok()?
        .ok()
}
