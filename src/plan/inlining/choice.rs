//! Choosing a function's excerpt: its counts decide which blocks are worth their bytes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::debt::{Debt, Obstacle, Written};
use super::excerpt::{Excerpt, Inlined, SideExit, Way};
use super::usable::{MAX_SIZE, Steps, usable_blocks};
use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::{Row, Rule};
use crate::format::profile::{CopyId, Counts, FunctionProfile};
use crate::plan::warnings::Warnings;
use crate::plan::{BlockCopy, cloning};
use crate::recover::{BlockIndex, Graph, Image};
use crate::x86::Snippet;
use crate::x86::stack::{Gprs, Spills};

/// The candidates are the blocks that run at least once in so many calls, those that ran, and all.
const RARITIES: [u64; 2] = [4, 24];

// Gains and costs are in taken branches.
const CALL_AND_RETURN: f64 = 2.5;
const INSTRUCTION: f64 = 0.25;
/// The branch that leads to it, and the jumps that follow it and its return.
const SIDE_EXIT: f64 = 3.0;
/// For choosing among a function's excerpts: what a byte must gain on each call.
const BYTE: f64 = 1.0 / 200.0;
/// A call, the jump behind it, and a branch that has become longer.
const SIDE_EXIT_SIZE: f64 = 15.0;
/// Code that never runs takes room in the file, but none in the caches.
const IDLE_BYTE: f64 = 0.4;

/// What an excerpt may do.
#[derive(Clone, Copy)]
pub(crate) struct Leeway {
    /// Only a function that moves can take over from its excerpt.
    pub(crate) may_leave: bool,
    pub(crate) may_have_frame: bool,
}

impl Leeway {
    pub(crate) const NONE: Self = Self {
        may_leave: false,
        may_have_frame: false,
    };
    pub(crate) const ALL: Self = Self {
        may_leave: true,
        may_have_frame: true,
    };
}

struct Maker<'a> {
    image: &'a Image<'a>,
    graph: &'a Graph<'a>,
    counts: Vec<BlockCopy>,
    usable: Vec<(BlockIndex, Steps)>,
}

impl Excerpt {
    /// The best one, if the function has any. `entry` has its counts.
    pub(crate) fn of(
        image: &Image<'_>,
        graph: &Graph<'_>,
        entry: Option<&FunctionProfile>,
        leeway: Leeway,
    ) -> Option<Self> {
        let returns_plainly =
            |row: &Row<'_>| row.rules.contains(&(gimli::X86_64::RA, Rule::Offset(-8)));
        let is_plain = graph.frame.as_ref().is_none_or(|frame| {
            frame.lsda.is_none()
                && *frame.row_at(graph.ranges[0].start) == Row::at_entry()
                && frame.rows.iter().all(|(_, row)| returns_plainly(row))
        });
        // A trace point's arguments may count from the stack pointer.
        if !is_plain || !graph.labels.is_empty() || graph.has_trace_points {
            return None;
        }
        let usable = usable_blocks(image, graph, leeway.may_have_frame);
        if !usable.iter().any(|it| graph.blocks[it.0].leaves) {
            return None;
        }
        let maker = Maker {
            image,
            graph,
            counts: counts(graph, entry),
            usable,
        };
        let calls = maker.calls();
        let least = RARITIES.map(|rarity| calls.div_ceil(rarity));
        let mut least = Vec::from_iter(least.into_iter().chain([calls.min(1), 0]));
        least.dedup();
        let all = least.into_iter().filter_map(|least| maker.excerpt(least));
        let score = |it: &Self| it.gain - BYTE * it.size;
        (all.filter(|it| leeway.may_leave || it.exits.is_empty()))
            .max_by(|a, b| score(a).total_cmp(&score(b)))
    }
}

/// One copy for each block. What the function's clones did, its originals do here.
fn counts(graph: &Graph<'_>, entry: Option<&FunctionProfile>) -> Vec<BlockCopy> {
    let blocks = entry.iter().flat_map(|entry| entry.block_counts.iter());
    let edges = entry.iter().flat_map(|entry| entry.edge_counts.iter());
    let original = |id: CopyId| CopyId::from(id.block);
    let merged = FunctionProfile {
        block_counts: Counts::summed(blocks.map(|(id, count)| (original(id), count))),
        edge_counts: Counts::summed(edges.map(|((a, b), n)| ((original(a), original(b)), n))),
        ..FunctionProfile::default()
    };
    cloning::clone_paths(&graph.blocks, &merged, "", &mut Warnings::default())
}

impl Maker<'_> {
    /// From the blocks that ran at least `least` times.
    fn excerpt(&self, least: u64) -> Option<Excerpt> {
        let is_frequent =
            |&at: &usize| self.counts[self.usable[at].0.index()].count.unwrap_or(0) >= least;
        let mut chosen = Vec::from_iter((0..self.usable.len()).filter(is_frequent));
        let mut spilt = Gprs::default();
        // Each round spills one more register or drops a block.
        loop {
            self.trim(&mut chosen);
            chosen.first().filter(|&&it| it == 0)?;
            match self.write(&chosen, spilt) {
                Ok(excerpt) => return self.weigh(excerpt),
                Err((Obstacle::MustSpill(register), _)) if !spilt.has(register) => {
                    spilt = spilt.with(register)
                }
                Err((_, at)) => {
                    chosen.remove(at);
                    spilt = Gprs::default();
                }
            }
        }
    }

    fn calls(&self) -> u64 {
        let edges = self.counts.iter().flat_map(|it| &it.edges);
        let rounds = edges
            .filter(|it| it.to.index() == 0)
            .filter_map(|it| it.count);
        rounds.fold(self.counts[0].count.unwrap_or(0), u64::saturating_sub)
    }

    /// For each block, how much of its count has met no block that is not chosen.
    fn shares(&self, chosen: &[usize]) -> Vec<f64> {
        const ROUNDS: usize = 12;
        let counted = |at: usize| &self.counts[self.usable[chosen[at]].0.index()];
        let mut arrivals = vec![Vec::new(); chosen.len()];
        for from in 0..chosen.len() {
            for edge in &counted(from).edges {
                if let Some(to) = self.place(chosen, BlockIndex::new(edge.to.index())) {
                    arrivals[to].push((from, edge.count.unwrap_or(0) as f64));
                }
            }
        }
        let mut shares = vec![1.0; chosen.len()];
        for at in (0..ROUNDS).flat_map(|_| 1..chosen.len()) {
            let arriving: f64 = arrivals[at]
                .iter()
                .map(|&(from, count)| count * shares[from])
                .sum();
            shares[at] = (arriving / counted(at).count.unwrap_or(0).max(1) as f64).min(1.0);
        }
        shares
    }

    fn place(&self, chosen: &[usize], block: BlockIndex) -> Option<usize> {
        chosen.iter().position(|&it| self.usable[it].0 == block)
    }

    /// Keeps the blocks that lie on a way from the entry to a return.
    fn trim(&self, chosen: &mut Vec<usize>) {
        let block = |at: usize| &self.graph.blocks[self.usable[chosen[at]].0];
        let edges = (0..chosen.len()).flat_map(|from| {
            let successors = block(from).successors.iter();
            successors
                .filter_map(|&to| self.place(chosen, to))
                .map(move |to| (from, to))
        });
        let edges = Vec::from_iter(edges);
        let spread = |mut marks: Vec<bool>, edges: &[(usize, usize)]| {
            while edges.iter().fold(false, |any, &(from, to)| {
                any | (marks[from] && !std::mem::replace(&mut marks[to], true))
            }) {}
            marks
        };
        let reached = spread(chosen.iter().map(|&it| it == 0).collect(), &edges);
        let backwards = Vec::from_iter(edges.iter().rev().map(|&(from, to)| (to, from)));
        let returning = spread(
            (0..chosen.len()).map(|at| block(at).leaves).collect(),
            &backwards,
        );
        let mut keep = reached.into_iter().zip(returning);
        chosen.retain(|_| keep.next() == Some((true, true)));
    }

    /// The debt at the start of each block. An obstacle comes with the place of its block.
    fn debts(&self, chosen: &[usize], spilt: Gprs) -> Result<Vec<Debt>, (Obstacle, usize)> {
        let (mut debts, mut pending) = (vec![None; chosen.len()], vec![0]);
        debts[0] = Some(Debt::default());
        while let Some(at) = pending.pop() {
            let ((index, steps), mut debt) = (
                &self.usable[chosen[at]],
                debts[at].clone().unwrap_or_default(),
            );
            for &(span, step) in steps {
                (debt.step(step, self.image.bytes(span), spilt)).map_err(|it| (it, at))?;
            }
            for to in (self.graph.blocks[*index].successors.iter())
                .filter_map(|&to| self.place(chosen, to))
            {
                let has_changed = match &mut debts[to] {
                    Some(known) => known.merge(&debt).map_err(|it| (it, to))?,
                    unknown => unknown.replace(debt.clone()).is_none(),
                };
                pending.extend(has_changed.then_some(to));
            }
        }
        Ok(debts.into_iter().flatten().collect())
    }

    /// Its gain counts only the instructions that are left out or added.
    fn write(&self, chosen: &[usize], spilt: Gprs) -> Result<Excerpt, (Obstacle, usize)> {
        let (calls, shares) = (self.calls(), self.shares(chosen));
        let mut excerpt = Excerpt {
            blocks: Vec::new(),
            exits: Vec::new(),
            trace: Vec::new(),
            calls,
            spills: Spills::default(),
            displaced: Gprs::default(),
            stale_flags: 0,
            gain: 0.0,
            size: 0.0,
            leaving: 0.0,
        };
        for (at, mut debt) in self.debts(chosen, spilt)?.into_iter().enumerate() {
            let (index, steps) = &self.usable[chosen[at]];
            let (block, counted) = (&self.graph.blocks[*index], &self.counts[index.index()]);
            let within = |count: Option<u64>| Some((count? as f64 * shares[at]).ceil() as u64);
            let mut inlined = Inlined {
                block: *index,
                count: within(counted.count),
                span: block.span,
                returns: steps.last().filter(|_| block.leaves).map(|it| it.0),
                edits: Vec::new(),
                spills: debt.spills(),
                ways: SmallVec::new(),
            };
            for &(span, step) in steps {
                match (debt.step(step, self.image.bytes(span), spilt)).map_err(|it| (it, at))? {
                    Written::Same => continue,
                    // Its address would have to follow the function that it names.
                    Written::Instead(_) if self.names_code(span) => {
                        return Err((Obstacle::Impossible, at));
                    }
                    Written::Instead(code) => inlined.edits.push((span, code)),
                    Written::Nothing => {
                        excerpt.gain += INSTRUCTION * excerpt.share(inlined.count);
                        match inlined.span.start == span.start {
                            true => inlined.span.start = span.end,
                            false => inlined.edits.push((span, Snippet::default())),
                        }
                    }
                }
                excerpt.spills = excerpt.spills.or(debt.spills());
                excerpt.displaced = debt.displaced(excerpt.displaced);
            }
            if block.leaves {
                excerpt.stale_flags |= debt.stale_flags();
            }
            for (&to, edge) in block.successors.iter().zip(&counted.edges) {
                let way = match self.place(chosen, to) {
                    Some(to) => Way::Block(to),
                    None => Way::Exit(
                        excerpt
                            .add_exit(to, within(edge.count), &debt)
                            .map_err(|it| (it, at))?,
                    ),
                };
                inlined.ways.push((way, within(edge.count)));
            }
            excerpt.blocks.push(inlined);
        }
        Ok(excerpt)
    }

    fn names_code(&self, instruction: Span) -> bool {
        let references = instruction.select(&self.graph.references, |it| it.instruction);
        references.iter().any(|it| self.image.is_code(it.target))
    }

    fn weigh(&self, mut excerpt: Excerpt) -> Option<Excerpt> {
        let price = |count: Option<u64>| if count > Some(0) { 1.0 } else { IDLE_BYTE };
        let (mut bytes, mut returning) = (0, 0.0);
        for block in &excerpt.blocks {
            let grown = |size: u64, (old, new): &(Span, Snippet)| {
                size + new.bytes.len() as u64 - old.size()
            };
            let size = block.edits.iter().fold(block.span.size(), grown);
            bytes += size;
            excerpt.size += size as f64 * price(block.count);
            returning += excerpt.share(block.returns.and(block.count));
        }
        for exit in &excerpt.exits {
            excerpt.size += SIDE_EXIT_SIZE * price(exit.count);
            excerpt.leaving += excerpt.share(exit.count);
        }
        excerpt.gain += CALL_AND_RETURN * returning - SIDE_EXIT * excerpt.leaving;
        // With no counts, the one that leaves least is best.
        if excerpt.calls == 0 {
            excerpt.gain = -(excerpt.exits.len() as f64) * MAX_SIZE as f64;
        }
        excerpt.trace = likeliest_way(&excerpt.blocks);
        (bytes <= MAX_SIZE && self.starts_with_work(&excerpt)).then_some(excerpt)
    }

    /// Something must be left to stand for the call, and be met before any branch.
    fn starts_with_work(&self, excerpt: &Excerpt) -> bool {
        let first = &excerpt.blocks[0];
        let is_left_out = |at: Addr| {
            (first.edits.iter()).any(|(old, new)| old.start == at && new.bytes.is_empty())
        };
        let mut left = (self.image.decode(first.span)).filter(|it| !is_left_out(it.address));
        left.next()
            .is_some_and(|it| it.flow == crate::x86::Flow::Next)
    }
}

impl Excerpt {
    fn share(&self, count: Option<u64>) -> f64 {
        count.unwrap_or(0) as f64 / self.calls.max(1) as f64
    }

    fn add_exit(
        &mut self,
        to: BlockIndex,
        count: Option<u64>,
        debt: &Debt,
    ) -> Result<usize, Obstacle> {
        let (payment, instructions) = debt.payment()?;
        self.gain -= INSTRUCTION * f64::from(instructions) * self.share(count);
        if let Some(at) = self
            .exits
            .iter()
            .position(|it| it.to == to && it.debt == *debt)
        {
            let total = &mut self.exits[at].count;
            *total = [*total, count]
                .into_iter()
                .flatten()
                .reduce(u64::saturating_add);
            return Ok(at);
        }
        self.exits.push(SideExit {
            to,
            count,
            spills: debt.spills(),
            payment,
            debt: debt.clone(),
        });
        Ok(self.exits.len() - 1)
    }
}

/// The way whose rarest edge is the most frequent, and among such the shortest.
fn likeliest_way(blocks: &[Inlined]) -> Vec<usize> {
    let mut came_from = vec![None; blocks.len()];
    let mut pending = BinaryHeap::from([(u64::MAX, Reverse(0), 0, 0)]);
    while let Some((width, Reverse(length), at, from)) = pending.pop() {
        if came_from[at].is_some() {
            continue;
        }
        came_from[at] = Some(from);
        if blocks[at].returns.is_some() {
            let back = |&at: &usize| came_from[at].filter(|_| at != 0);
            let mut way = Vec::from_iter(std::iter::successors(Some(at), back));
            way.reverse();
            return way;
        }
        for &(way, count) in &blocks[at].ways {
            if let Way::Block(to) = way {
                pending.push((width.min(count.unwrap_or(0)), Reverse(length + 1), to, at));
            }
        }
    }
    vec![0]
}
