//! The functions that a profile asks to inline.

use rayon::iter::Either;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::choice::Leeway;
use super::excerpt::Excerpt;
use crate::base::ids::Addr;
use crate::format::profile::FunctionProfile;
use crate::recover::{FunctionIndex, Graph, Program};

pub(in crate::plan) struct Callee<'data> {
    pub(super) graph: Graph<'data>,
    pub(super) excerpt: Excerpt,
    /// The number of its first side exit among those of all callees.
    pub(super) first_exit: u32,
}

pub(in crate::plan) struct Callees<'data> {
    by_entry: FxHashMap<Addr, Callee<'data>>,
    /// Those whose calls stay through no fault of the profile. Sorted.
    pub(super) declined: Vec<FunctionIndex>,
}

impl<'data> Callees<'data> {
    /// `graph_for` gives a function's graph unless it must be left alone, or its entry does not fit it.
    pub(in crate::plan) fn find(
        program: &Program<'data>,
        matches: &[(&FunctionProfile, Option<FunctionIndex>)],
        may_have_frame: bool,
        graph_for: impl Fn(Option<&FunctionProfile>, FunctionIndex) -> Option<Graph<'data>> + Sync,
    ) -> Self {
        let calls = matches.iter().flat_map(|(entry, _)| &entry.inlined_calls);
        let names = FxHashSet::from_iter(calls.map(|(_, callee)| callee));
        let mut wanted = Vec::from_iter(names.into_iter().flat_map(|it| program.named(it)));
        wanted.sort_unstable();
        wanted.dedup();
        let entries = matches
            .iter()
            .filter_map(|&(entry, function)| Some((function?, entry)));
        let entries = FxHashMap::from_iter(entries);
        let is_forbidden = !wanted.is_empty() && program.redirects_interrupted_code();
        let callee = |function| {
            let entry = entries.get(&function).copied();
            let Some(graph) = graph_for(entry, function).filter(|_| !is_forbidden) else {
                return Some(Either::Right(function));
            };
            let leeway = Leeway {
                may_leave: may_have_frame && entry.is_some(),
                may_have_frame,
            };
            let excerpt = Excerpt::of(&program.image, &graph, entry, leeway)?;
            Some(Either::Left((excerpt, graph)))
        };
        let (found, declined): (Vec<_>, _) = wanted.into_par_iter().filter_map(callee).collect();
        let numbered = found.into_iter().scan(0, |next, (excerpt, graph)| {
            let first_exit = std::mem::replace(next, *next + excerpt.exits.len() as u32);
            Some((
                graph.ranges[0].start,
                Callee {
                    graph,
                    excerpt,
                    first_exit,
                },
            ))
        });
        Self {
            by_entry: numbered.collect(),
            declined,
        }
    }

    pub(in crate::plan) fn at(&self, entry: Addr) -> Option<&Callee<'data>> {
        self.by_entry.get(&entry)
    }
}

impl Callee<'_> {
    /// The most that inlining it once adds: bytes, and blocks with their edges and branches.
    pub(in crate::plan) fn cost(&self) -> (u64, u64) {
        let Excerpt { blocks, exits, .. } = &self.excerpt;
        let edits: usize = blocks.iter().map(|it| it.edits.len()).sum();
        let bytes: u64 = blocks.iter().map(|it| it.span.size()).sum();
        let items = 4 * (blocks.len() + exits.len()) + edits;
        (
            bytes + 4 * edits as u64 + 12 * exits.len() as u64,
            items as u64,
        )
    }
}
