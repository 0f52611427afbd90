//! A guess at how often each block runs, from the graph's shape alone. A wrong guess only makes
//! the instrumented file slower.

use crate::base::disjoint_sets::DisjointSets;
use crate::recover::{Block, BlockIndex, Continuation};

const ROUNDS_PER_LOOP: f32 = 8.0;
/// Compilers fall through to what they hold likely.
const FALL_THROUGH_ODDS: f32 = 1.5;
/// Of going to a block that never returns, or that the compiler set apart.
const COLD_ODDS: f32 = 0.01;
const LEAST: f32 = 1e-12;
const MOST: f32 = 1e12;

pub(super) struct Estimate<'a> {
    blocks: &'a [Block],
    /// Runs for each call of the function.
    runs: Vec<f32>,
    loop_depth: Vec<u32>,
    /// The sum of the odds of each block's successors.
    total_odds: Vec<f32>,
}

impl<'a> Estimate<'a> {
    pub(super) fn new(blocks: &'a [Block], predecessors: &Predecessors) -> Self {
        let search = DepthFirst::new(blocks);
        let (is_header, loop_depth) = find_loops(&search, predecessors);
        let mut estimate = Self {
            blocks,
            runs: vec![LEAST; blocks.len()],
            loop_depth,
            total_odds: vec![0.0; blocks.len()],
        };
        estimate.runs[0] = 1.0;
        for &from in search.postorder.iter().rev() {
            let successors = &blocks[from.index()].successors;
            if is_header[from] {
                estimate.runs[from] = (estimate.runs[from] * ROUNDS_PER_LOOP).min(MOST);
            }
            estimate.total_odds[from] = successors.iter().map(|&to| estimate.odds(from, to)).sum();
            for &to in successors.iter().filter(|&&to| !search.descends(from, to)) {
                estimate.runs[to] += estimate.edge(from, to);
            }
        }
        estimate
    }

    pub(super) fn block(&self, block: BlockIndex) -> f32 {
        self.runs[block]
    }

    pub(super) fn edge(&self, from: BlockIndex, to: BlockIndex) -> f32 {
        (self.runs[from] * self.share(from, to)).max(LEAST)
    }

    /// How much of what leaves `from` goes to `to`.
    pub(super) fn share(&self, from: BlockIndex, to: BlockIndex) -> f32 {
        self.odds(from, to) / self.total_odds[from].max(LEAST)
    }

    fn odds(&self, from: BlockIndex, to: BlockIndex) -> f32 {
        let (source, target) = (&self.blocks[from.index()], &self.blocks[to.index()]);
        if target.successors.is_empty() && !target.leaves || target.range > source.range {
            COLD_ODDS
        } else if self.loop_depth[to] < self.loop_depth[from] {
            1.0 / (ROUNDS_PER_LOOP - 1.0)
        } else if source.continuation == Continuation::FallsTo(to) {
            FALL_THROUGH_ODDS
        } else {
            1.0
        }
    }
}

/// Each block's predecessors, in order.
pub(super) struct Predecessors {
    all: Vec<BlockIndex>,
    starts: Vec<u32>,
}

impl Predecessors {
    pub(super) fn new(blocks: &[Block]) -> Self {
        let mut starts = vec![0; blocks.len() + 1];
        for &to in blocks.iter().flat_map(|block| &block.successors) {
            starts[to] += 1;
        }
        for index in 1..starts.len() {
            starts[index] += starts[index - 1];
        }
        let mut all = vec![BlockIndex::new(0); starts[blocks.len()] as usize];
        for (from, block) in blocks.iter().enumerate().rev() {
            for &to in &block.successors {
                starts[to] -= 1;
                all[starts[to] as usize] = BlockIndex::new(from);
            }
        }
        Self { all, starts }
    }

    pub(super) fn of(&self, block: BlockIndex) -> &[BlockIndex] {
        &self.all[self.starts[block] as usize..self.starts[block.index() + 1] as usize]
    }
}

struct DepthFirst {
    postorder: Vec<BlockIndex>,
    /// When the search entered and left each block, by one clock that starts at 1.
    times: Vec<(u32, u32)>,
}

impl DepthFirst {
    fn new(blocks: &[Block]) -> Self {
        let mut postorder = Vec::with_capacity(blocks.len());
        let mut times = vec![(0, 0); blocks.len()];
        let mut clock = 0;
        let mut stack = Vec::new();
        for root in (0..blocks.len()).map(BlockIndex::new) {
            let mut next = Some(root);
            loop {
                clock += 1;
                if let Some(block) = next.filter(|&block| times[block].0 == 0) {
                    times[block].0 = clock;
                    stack.push((block, blocks[block.index()].successors.iter()));
                }
                let Some((block, successors)) = stack.last_mut() else {
                    break;
                };
                next = successors.next().copied();
                if next.is_none() {
                    times[*block].1 = clock;
                    postorder.push(*block);
                    stack.pop();
                }
            }
        }
        Self { postorder, times }
    }

    fn descends(&self, block: BlockIndex, ancestor: BlockIndex) -> bool {
        let (entered, left) = self.times[ancestor];
        (entered..=left).contains(&self.times[block].0)
    }
}

/// For each block, whether it heads a loop, and in how many loops it lies.
fn find_loops(search: &DepthFirst, predecessors: &Predecessors) -> (Vec<bool>, Vec<u32>) {
    let size = search.times.len();
    let mut is_header = vec![false; size];
    let mut enclosing: Vec<Option<BlockIndex>> = vec![None; size];
    // Inner loops come first, and then stand for all their blocks.
    let mut loops = DisjointSets::new(size);
    let mut pending = Vec::new();
    for &header in &search.postorder {
        let from_within = |block| {
            let all = predecessors.of(block).iter().copied();
            all.filter(move |&from| search.descends(from, header))
        };
        pending.extend(from_within(header));
        is_header[header] = !pending.is_empty();
        while let Some(block) = pending.pop() {
            let member = BlockIndex::new(loops.leader(block.index()));
            if loops.merge(member.index(), header.index()) {
                enclosing[member] = Some(header);
                pending.extend(from_within(member));
            }
        }
    }
    let mut depth = vec![0; size];
    for &block in search.postorder.iter().rev() {
        depth[block] =
            enclosing[block].map_or(0, |header| depth[header]) + u32::from(is_header[block]);
    }
    (is_header, depth)
}
