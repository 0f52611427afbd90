//! Joins runs of blocks end to end, by their gain in ext-TSP score.
//!
//! A jump scores nothing beyond [`REACH`] bytes, so the gain of putting one chain after another
//! depends only on the blocks near the seam. That bounds the work per join and keeps the whole
//! near-linear. A gain never falls as chains grow, so a stale offer in the heap is still safe.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use smallvec::SmallVec;

use super::graph::{ENTRY, FlowGraph, heap_key, weight};
use super::metrics::{FORWARD_REACH as REACH, jump_score};

/// How many of a block's heaviest edges are looked at. This bounds the cost of a huge `switch`.
const EDGES_PER_BLOCK: usize = 32;

/// Orders the blocks of `runs`, keeping each run whole. A run that starts with the entry is first.
pub(super) fn join(graph: &FlowGraph, runs: Vec<Vec<usize>>) -> Vec<usize> {
    if runs.len() < 2 {
        return runs.concat();
    }
    let mut joiner = Joiner::new(graph, runs);
    for chain in 0..joiner.chains.len() {
        joiner.offer(chain, End::Tail);
    }
    while let Some((_, Reverse((tail, head)))) = joiner.offers.pop() {
        joiner.join_if_open(tail, head);
    }
    let density = |chain: &Chain| {
        let nodes = chain.blocks.iter().map(|&block| &graph.nodes[block]);
        let fetched: f64 = nodes.map(|n| weight(n.count) * weight(n.size())).sum();
        heap_key(fetched / (chain.end - chain.start).max(1) as f64)
    };
    let mut chains = joiner.chains;
    chains.retain(|chain| !chain.blocks.is_empty());
    chains.sort_by_cached_key(|chain| (chain.blocks[0] != ENTRY, Reverse(density(chain))));
    chains.into_iter().flat_map(|chain| chain.blocks).collect()
}

/// Positions are relative to an origin of the chain's own, so that it can grow at either end.
#[derive(Default)]
struct Chain {
    blocks: VecDeque<usize>,
    start: i64,
    end: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Head,
    Tail,
}

struct Joiner<'a> {
    graph: &'a FlowGraph,
    chains: Vec<Chain>,
    /// Per block: its chain and its position there. `None` for a block in no run.
    places: Vec<Option<(usize, i64)>>,
    incident: Vec<SmallVec<[usize; 4]>>,
    /// Gains, each with the last block of one chain and the first block of the next.
    offers: BinaryHeap<(u64, Reverse<(usize, usize)>)>,
}

impl<'a> Joiner<'a> {
    fn new(graph: &'a FlowGraph, runs: Vec<Vec<usize>>) -> Self {
        let mut joiner = Self {
            graph,
            chains: runs.iter().map(|_| Chain::default()).collect(),
            places: vec![None; graph.nodes.len()],
            incident: vec![SmallVec::new(); graph.nodes.len()],
            offers: BinaryHeap::new(),
        };
        for (chain, run) in runs.into_iter().enumerate() {
            for block in run {
                joiner.push(chain, End::Tail, block);
            }
        }
        for (index, edge) in graph.edges.iter().enumerate() {
            if let (Some((a, _)), Some((b, _))) = (joiner.places[edge.from], joiner.places[edge.to])
                && a != b
                && edge.count > 0
            {
                joiner.incident[edge.from].push(index);
                joiner.incident[edge.to].push(index);
            }
        }
        for edges in &mut joiner.incident {
            edges.sort_by_key(|&edge| Reverse(graph.edges[edge].count));
            edges.truncate(EDGES_PER_BLOCK);
        }
        joiner
    }

    /// Never 0, so that a bounded number of blocks is within reach of a seam.
    fn size(&self, block: usize) -> i64 {
        self.graph.nodes[block].size().max(1) as i64
    }

    fn place(&self, block: usize) -> (usize, i64) {
        self.places[block].expect("only blocks of the runs are looked up")
    }

    fn push(&mut self, index: usize, end: End, block: usize) {
        let size = self.size(block);
        let chain = &mut self.chains[index];
        let position = match end {
            End::Head => {
                chain.blocks.push_front(block);
                chain.start -= size;
                chain.start
            }
            End::Tail => {
                chain.blocks.push_back(block);
                chain.end += size;
                chain.end - size
            }
        };
        self.places[block] = Some((index, position));
    }

    /// Offers a join at this end of `chain` to every chain that has an edge near it.
    fn offer(&mut self, chain: usize, end: End) {
        let blocks = &self.chains[chain].blocks;
        let mut gains = Vec::new();
        let mut depth = 0;
        for step in 0..blocks.len() {
            let block = match end {
                End::Head => blocks[step],
                End::Tail => blocks[blocks.len() - 1 - step],
            };
            for &index in &self.incident[block] {
                let edge = &self.graph.edges[index];
                let (other, _) = self.place(edge.from + edge.to - block);
                match end {
                    _ if other == chain => {}
                    End::Head => gains.push(((other, chain), self.score(index, other, chain))),
                    End::Tail => gains.push(((chain, other), self.score(index, chain, other))),
                }
            }
            depth += self.size(block);
            if depth >= REACH as i64 {
                break;
            }
        }
        gains.sort_by_key(|&(pair, _)| pair);
        for group in gains.chunk_by(|a, b| a.0 == b.0) {
            let (first, second) = group[0].0;
            let (first, second) = (&self.chains[first].blocks, &self.chains[second].blocks);
            let gain: f64 = group.iter().map(|&(_, gain)| gain).sum();
            if gain > 0.0 && second[0] != ENTRY {
                let seam = (first[first.len() - 1], second[0]);
                self.offers.push((heap_key(gain), Reverse(seam)));
            }
        }
    }

    /// The score of an edge between two chains, if `second` came straight after `first`.
    fn score(&self, edge: usize, first: usize, second: usize) -> f64 {
        let edge = &self.graph.edges[edge];
        let from_seam = |block| match self.place(block) {
            (chain, position) if chain == first => position - self.chains[first].end,
            (_, position) => position - self.chains[second].start,
        };
        let distance = from_seam(edge.to) - from_seam(edge.from) - self.size(edge.from);
        if distance == 0 && self.graph.nodes[edge.from].can_fall_through() {
            self.graph.fall_through_gain(edge)
        } else {
            jump_score(edge.count, distance)
        }
    }

    fn join_if_open(&mut self, tail: usize, head: usize) {
        let (first, second) = (self.place(tail).0, self.place(head).0);
        let (a, b) = (&self.chains[first], &self.chains[second]);
        if first == second || a.blocks.back() != Some(&tail) || b.blocks[0] != head {
            return;
        }
        let changed = [(End::Head, a), (End::Tail, b)]
            .map(|(end, chain)| (chain.end - chain.start < REACH as i64).then_some(end));
        let joined = if a.blocks.len() >= b.blocks.len() {
            for block in std::mem::take(&mut self.chains[second].blocks) {
                self.push(first, End::Tail, block);
            }
            first
        } else {
            for block in std::mem::take(&mut self.chains[first].blocks)
                .into_iter()
                .rev()
            {
                self.push(second, End::Head, block);
            }
            second
        };
        for end in changed.into_iter().flatten() {
            self.offer(joined, end);
        }
    }
}
