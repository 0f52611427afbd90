//! Assigns a recording's addresses to blocks and edges.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::model::add_counts;
use super::recording::{Recording, Run};
use super::{Count, Evidence, FunctionCounts, Measurements, saturating_sum, scale};
use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::recover::{
    BlockIndex, Branch, Continuation, FunctionIndex, Graph, Program, Skip, Target,
};

/// Above this share of records that fit no branch, they describe some other build.
const MAX_MISFIT_PERCENT: u64 = 20;
/// Smaller losses than this draw no warning.
const NOTABLE_PERCENT: u64 = 2;

/// The records that belong to one function.
#[derive(Default)]
struct Records {
    samples: Vec<(Addr, u64)>,
    /// Those that start in it.
    branches: Vec<(Addr, Addr, u64)>,
    runs: Vec<(Run, u64)>,
    entries: u64,
}

impl Records {
    fn weight(&self) -> u64 {
        let samples = self.samples.iter().map(|&(_, count)| count);
        saturating_sum(samples.chain(self.branches.iter().map(|&(.., count)| count)))
    }
}

pub(super) fn attribute(
    program: &Program,
    recording: Recording,
    name: &str,
) -> Result<Measurements> {
    let evidence = if recording.branches.is_empty() {
        Evidence::Samples
    } else {
        Evidence::Branches
    };
    let has_runs = !recording.runs.is_empty();
    let outcomes: Vec<_> = by_function(program, &recording, evidence)
        .into_par_iter()
        .map(|(function, records)| {
            let counted = program.graph(function).map(|graph| {
                let mut counter = Counter::new(program, &graph, evidence, has_runs);
                counter.count(&records);
                (counter.counts, counter.misfits)
            });
            (function, records.weight(), counted)
        })
        .collect();

    let mut measurements = Measurements {
        warnings: recording.warnings,
        ..Measurements::new(evidence)
    };
    let total = saturating_sum(outcomes.iter().map(|it| it.1).chain([recording.misplaced]));
    let percent = |weight| scale(weight, 100, total);
    let mut misfits = recording.misplaced;
    let mut skipped: Vec<(u64, FunctionIndex, Skip)> = Vec::new();
    for (function, weight, counted) in outcomes {
        match counted {
            Ok((counts, own_misfits)) => {
                misfits = misfits.saturating_add(own_misfits);
                measurements.functions.insert(function, counts);
            }
            Err(reason) => skipped.push((weight, function, reason)),
        }
    }
    let misfit = format!(
        "{}% of {name} does not fit the binary's code",
        percent(misfits)
    );
    if percent(misfits) > MAX_MISFIT_PERCENT {
        return Err(Error::Mismatch(format!(
            "{misfit}, so it is from another program or build; record this build"
        )));
    } else if percent(misfits) >= NOTABLE_PERCENT {
        measurements
            .warnings
            .push(format!("{misfit}; is it from another build?"));
    }
    let lost = percent(saturating_sum(skipped.iter().map(|it| it.0)));
    if let Some(&(_, function, reason)) = skipped.iter().max().filter(|_| lost >= NOTABLE_PERCENT) {
        let function = program.name(function);
        let message = format!(
            "{lost}% of {name} is in functions that cannot be moved, most in {function:?}: {reason}"
        );
        if measurements.functions.is_empty() {
            return Err(Error::Unsupported(message));
        }
        measurements.warnings.push(message);
    }
    if measurements.functions.is_empty() {
        return Err(Error::Mismatch(format!(
            "{name} has no samples in the binary's functions; record a longer run"
        )));
    }
    Ok(measurements)
}

fn by_function(
    program: &Program,
    recording: &Recording,
    evidence: Evidence,
) -> BTreeMap<FunctionIndex, Records> {
    let mut groups = BTreeMap::<_, Records>::new();
    for (&address, &count) in recording
        .samples
        .iter()
        .filter(|_| evidence == Evidence::Samples)
    {
        if let Some(function) = program.function_at(address) {
            groups
                .entry(function)
                .or_default()
                .samples
                .push((address, count));
        }
    }
    for (&(from, to), &count) in &recording.branches {
        if let Some(from) = from
            && let Some(function) = program.function_at(from)
        {
            groups
                .entry(function)
                .or_default()
                .branches
                .push((from, to, count));
        }
        if let Some(callee) = program.function_with_entry(to) {
            let entries = &mut groups.entry(callee).or_default().entries;
            *entries = entries.saturating_add(count);
        }
    }
    for (&run, &count) in &recording.runs {
        if let Some(function) = program.function_at(run.first) {
            groups.entry(function).or_default().runs.push((run, count));
        }
    }
    groups
}

/// Whether a block is empty or only a jump.
fn only_leads_on(graph: &Graph, block: BlockIndex) -> bool {
    let block = &graph.blocks[block];
    let is_jump = |it: &Branch| it.condition.is_none() && it.span == block.span;
    block.span.is_empty() || block.branches.first().is_some_and(is_jump)
}

struct Counter<'a> {
    program: &'a Program<'a>,
    graph: &'a Graph<'a>,
    counts: FunctionCounts,
    has_runs: bool,
    misfits: u64,
}

impl<'a> Counter<'a> {
    /// Starts at 0 whatever this kind of recording would have shown, had it happened.
    fn new(
        program: &'a Program<'a>,
        graph: &'a Graph<'a>,
        evidence: Evidence,
        has_runs: bool,
    ) -> Self {
        let mut counts = FunctionCounts::default();
        for (index, block) in graph.block_indices().zip(&graph.blocks) {
            let is_visible = !block.span.is_empty() && (evidence == Evidence::Samples || has_runs);
            counts.blocks.push(if is_visible {
                Count::Counted(0)
            } else {
                Count::Uncounted
            });
            if evidence == Evidence::Branches {
                let chooses = block.successors.len() > 1 || block.leaves;
                // BOLT takes `jcc; jmp` as one block, so it lists no edge between the two. Its
                // counters also miss the way past a conditional tail call.
                let is_hidden = |to| {
                    !has_runs
                        && block.continuation == Continuation::FallsTo(to)
                        && (block.leaves || only_leads_on(graph, to))
                };
                let start = |to| match chooses && !is_hidden(to) {
                    true => Count::Counted(0),
                    false => Count::Uncounted,
                };
                counts
                    .edges
                    .extend(block.successors.iter().map(|&to| ((index, to), start(to))));
            }
        }
        Self {
            program,
            graph,
            counts,
            has_runs,
            misfits: 0,
        }
    }

    fn count(&mut self, records: &Records) {
        for &(address, count) in &records.samples {
            if let Some(block) = self.block_reached(address) {
                self.add_to_block(block, count);
                self.counts.hits.insert(address, count);
            }
        }
        for &(from, to, count) in &records.branches {
            self.branch(from, to, count);
        }
        for &(run, count) in &records.runs {
            self.run(run, count);
        }
        if records.samples.is_empty() && !self.has_runs {
            let edges = self.counts.edges.iter();
            let ways_back = edges.filter(|((_, to), _)| *to == Graph::ENTRY);
            let rounds = saturating_sum(ways_back.filter_map(|(_, count)| count.known()));
            self.counts.entries = Some(records.entries.saturating_sub(rounds));
        }
        // Without runs, the calls to a function that never branches are all there is to go by.
        let never_branches = self
            .graph
            .blocks
            .iter()
            .all(|block| block.successors.len() < 2);
        if records.samples.is_empty() && !self.has_runs && never_branches {
            let calls_out = records.branches.iter().map(|&(.., count)| count);
            self.counts.blocks[Graph::ENTRY] =
                Count::Counted(calls_out.fold(records.entries, u64::max));
        }
    }

    fn block_reached(&self, address: Addr) -> Option<BlockIndex> {
        match self.graph.target_at(address) {
            Target::Block(block) | Target::Inside(block, _) => Some(block),
            Target::Outside(_) => None,
        }
    }

    fn add_to_block(&mut self, block: BlockIndex, count: u64) {
        self.counts.blocks[block] = self.counts.blocks[block].plus(Count::Counted(count));
    }

    fn add_to_edge(&mut self, from: BlockIndex, to: BlockIndex, count: u64) {
        if let Some(edge) = self.counts.edges.get_mut(&(from, to)) {
            *edge = match *edge {
                // With runs, its block's count says more. Without, this is all there is.
                Count::Uncounted if !self.has_runs => Count::Counted(count),
                known => known.plus(Count::Counted(count)),
            };
        }
    }

    /// The successor of `from` by which control gets to `address`: maybe an empty block before it.
    fn successor_at(&self, from: BlockIndex, address: Addr) -> Option<BlockIndex> {
        let Target::Block(to) = self.graph.target_at(address) else {
            return None;
        };
        let falls_to = |&block: &BlockIndex| match self.graph.blocks[block].continuation {
            Continuation::FallsTo(next) => Some(next),
            _ => None,
        };
        if self.graph.blocks[from]
            .successors
            .binary_search(&to)
            .is_ok()
        {
            return Some(to);
        }
        let mut onwards = std::iter::successors(falls_to(&from), falls_to);
        let reached =
            onwards.find(|&block| block == to || !self.graph.blocks[block].span.is_empty());
        falls_to(&from).filter(|_| reached == Some(to))
    }

    fn branch(&mut self, from: Addr, to: Addr, count: u64) {
        // BOLT lists the fall from alignment padding as an edge.
        let Some(source) = self.graph.block_at(from) else {
            return;
        };
        let is_call = self
            .graph
            .calls
            .binary_search_by_key(&from, |call| call.span.start)
            .is_ok();
        let may_leave = is_call || self.graph.blocks[source].leaves;
        match (
            self.successor_at(source, to),
            self.program.function_with_entry(to),
        ) {
            (Some(target), _) if !is_call => self.add_to_edge(source, target, count),
            (_, Some(callee)) if may_leave => {
                add_counts(&mut self.counts.calls, [((from, callee), count)])
            }
            // A return, a call through the PLT, or a move within what is one block to us.
            _ if may_leave || self.graph.block_at(to) == Some(source) && to > from => {}
            _ => self.misfits = self.misfits.saturating_add(count),
        }
    }

    fn run(&mut self, run: Run, count: u64) {
        let (Some(first), Some(last)) =
            (self.block_reached(run.first), self.graph.block_at(run.last))
        else {
            return;
        };
        let mut path: Vec<_> = (first.index()..=last.index())
            .map(BlockIndex::new)
            .collect();
        let falls = |pair: &[BlockIndex]| {
            self.graph.blocks[pair[0]].continuation == Continuation::FallsTo(pair[1])
        };
        // An interrupt can splice two unrelated branches together.
        if run.first > run.last || path.is_empty() || !path.windows(2).all(falls) {
            return;
        }
        if self.graph.target_at(run.first) == Target::Block(first) {
            self.add_to_block(first, count);
        }
        for pair in path.windows(2) {
            self.add_to_edge(pair[0], pair[1], count);
            self.add_to_block(pair[1], count);
        }
        let before = run.came_from.and_then(|from| self.graph.block_at(from));
        path.splice(
            ..0,
            before.filter(|&block| self.successor_at(block, run.first) == Some(first)),
        );
        path.extend(run.went_to.and_then(|to| self.successor_at(last, to)));
        let through_choice = |path: &&[BlockIndex]| self.graph.blocks[path[1]].successors.len() > 1;
        let paths = path.windows(3).filter(through_choice);
        add_counts(
            &mut self.counts.paths,
            paths.map(|path| ([path[0], path[1], path[2]], count)),
        );
    }
}
