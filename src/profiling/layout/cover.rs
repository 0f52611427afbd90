//! Chooses which edges fall through.
//!
//! A block has one next block and one previous block, and the choices must not form a cycle, so
//! this is a heaviest path cover: a travelling-salesman problem. Taking edges greedily gets close.
//! A variable-depth search, in the manner of Lin and Kernighan, then forces each rejected edge in,
//! repairs what it displaced, and keeps the result if it weighs more. Loop rotation is one such
//! move: the edge that would close a loop displaces the loop's lightest edge.

use smallvec::SmallVec;

use super::graph::{Edge, FlowGraph};

const SEARCH_DEPTH: usize = 6;
const MAX_PASSES: usize = 3;
/// How many of a block's heaviest incoming edges a repair tries.
const CLAIMANTS: usize = 4;
/// The search does not look for longer cycles than this; they are cut at the end.
const LONGEST_CYCLE: usize = 128;

/// The chosen edges, as indices into the graph's edges.
pub(super) struct Cover {
    pub(super) leaving: Vec<Option<usize>>,
    pub(super) entering: Vec<Option<usize>>,
    /// Where each block's `leaving` edge leads, or `u32::MAX`. Walks through this stay in the cache.
    next: Vec<u32>,
}

impl Cover {
    pub(super) fn heaviest(graph: &FlowGraph) -> Self {
        let gain = |edge: &Edge| match edge.count {
            0 => 0.0,
            _ => graph.fall_through_gain(edge),
        };
        let gains: Vec<f64> = graph.edges.iter().map(gain).collect();
        let mut candidates: Vec<usize> = (0..gains.len()).filter(|&e| gains[e] > 0.0).collect();
        // Among equals, the compiler's choice goes first.
        let was_adjacent = |e: usize| graph.edges[e].to == graph.edges[e].from + 1;
        candidates.sort_by(|&a, &b| {
            (gains[b].total_cmp(&gains[a])).then(was_adjacent(b).cmp(&was_adjacent(a)))
        });
        let cover = Self::greedy(graph, &candidates);
        if candidates.iter().all(|&edge| cover.holds(graph, edge)) {
            return cover;
        }
        let mut claimants = vec![SmallVec::new(); graph.nodes.len()];
        for &edge in &candidates {
            let list = &mut claimants[graph.edges[edge].to];
            if list.len() < CLAIMANTS {
                list.push(edge);
            }
        }
        let mut search = Search {
            graph,
            gains,
            claimants,
            cover,
        };
        let mut is_greedy = true;
        for _ in 0..MAX_PASSES {
            let improvements = candidates.iter().filter(|&&edge| search.try_edge(edge));
            if improvements.count() == 0 {
                break;
            }
            is_greedy = false;
        }
        if !is_greedy {
            search.cut_long_cycles();
        }
        search.cover
    }

    fn greedy(graph: &FlowGraph, candidates: &[usize]) -> Self {
        let mut cover = Self {
            leaving: vec![None; graph.nodes.len()],
            entering: vec![None; graph.nodes.len()],
            next: vec![u32::MAX; graph.nodes.len()],
        };
        let mut other_end: Vec<usize> = (0..graph.nodes.len()).collect();
        for &edge in candidates {
            let Edge { from, to, .. } = graph.edges[edge];
            let free = cover.leaving[from].is_none() && cover.entering[to].is_none();
            if free && other_end[from] != to {
                let (head, tail) = (other_end[from], other_end[to]);
                (other_end[head], other_end[tail]) = (tail, head);
                cover.set(graph, edge, true);
            }
        }
        cover
    }

    pub(super) fn add_block(&mut self) {
        self.leaving.push(None);
        self.entering.push(None);
        self.next.push(u32::MAX);
    }

    pub(super) fn set(&mut self, graph: &FlowGraph, edge: usize, chosen: bool) {
        let Edge { from, to, .. } = graph.edges[edge];
        self.leaving[from] = chosen.then_some(edge);
        self.entering[to] = chosen.then_some(edge);
        self.next[from] = if chosen { to as u32 } else { u32::MAX };
    }

    /// Whether an edge between these blocks would close a cycle that the search looks for.
    fn closes_cycle(&self, from: usize, to: usize) -> bool {
        let after = |&node: &usize| self.next.get(node).map(|&next| next as usize);
        let onwards = std::iter::successors(after(&to), after);
        onwards.take(LONGEST_CYCLE).any(|node| node == from)
    }

    pub(super) fn holds(&self, graph: &FlowGraph, edge: usize) -> bool {
        self.leaving[graph.edges[edge].from] == Some(edge)
    }

    /// The chosen edges from `node` onwards. On a cycle this does not end.
    pub(super) fn onwards(&self, graph: &FlowGraph, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.leaving[node], |&e| self.leaving[graph.edges[e].to])
    }
}

struct Search<'a> {
    graph: &'a FlowGraph,
    gains: Vec<f64>,
    claimants: Vec<SmallVec<[usize; CLAIMANTS]>>,
    cover: Cover,
}

/// One edge put in, and those that must go to make room.
struct Move {
    edge: usize,
    displaced: SmallVec<[usize; 3]>,
    gain: f64,
}

impl Search<'_> {
    /// Whether forcing `edge` in led to a heavier cover. If not, the cover is as it was.
    fn try_edge(&mut self, edge: usize) -> bool {
        let mut moves = SmallVec::<[Move; SEARCH_DEPTH]>::new();
        // The margin keeps rounding errors from passing for gains.
        let (mut total, mut best_total, mut best_length) = (0.0, self.gains[edge] * 1e-9, 0);
        let mut next = self.plan_move(edge, &moves, f64::MIN);
        while let Some(step) = next {
            for &displaced in &step.displaced {
                self.cover.set(self.graph, displaced, false);
            }
            self.cover.set(self.graph, step.edge, true);
            total += step.gain;
            moves.push(step);
            if total > best_total {
                (best_total, best_length) = (total, moves.len());
            }
            next = self.best_repair(&moves);
        }
        for step in moves.drain(best_length..).rev() {
            self.cover.set(self.graph, step.edge, false);
            for displaced in step.displaced {
                self.cover.set(self.graph, displaced, true);
            }
        }
        best_length > 0
    }

    /// The best move that uses a block end which earlier moves left free.
    fn best_repair(&self, moves: &[Move]) -> Option<Move> {
        if moves.len() == SEARCH_DEPTH {
            return None;
        }
        let displaced = moves.iter().flat_map(|step| &step.displaced);
        let options = displaced.flat_map(|&edge| {
            let Edge { from, to, .. } = self.graph.edges[edge];
            let leaving = self.cover.leaving[from].is_none();
            let entering = self.cover.entering[to].is_none();
            let out = self.graph.nodes[from].out.iter().filter(move |_| leaving);
            out.chain(self.claimants[to].iter().filter(move |_| entering))
        });
        options.fold(None, |best: Option<Move>, &edge| {
            let least = best.as_ref().map_or(f64::MIN, |best| best.gain);
            self.plan_move(edge, moves, least).or(best)
        })
    }

    /// `None` if the edge is in already, or if the move would undo one of the `earlier` ones or gain
    /// less than `least`.
    fn plan_move(&self, edge: usize, earlier: &[Move], least: f64) -> Option<Move> {
        let was_added = |edge: usize| earlier.iter().any(|step| step.edge == edge);
        let was_displaced = earlier.iter().any(|step| step.displaced.contains(&edge));
        if self.gains[edge] == 0.0 || was_displaced || self.cover.holds(self.graph, edge) {
            return None;
        }
        let Edge { from, to, .. } = self.graph.edges[edge];
        let rivals = [self.cover.leaving[from], self.cover.entering[to]];
        let mut displaced: SmallVec<_> = rivals.into_iter().flatten().collect();
        let gain_for = |displaced: &[usize]| {
            self.gains[edge] - displaced.iter().map(|&edge| self.gains[edge]).sum::<f64>()
        };
        if displaced.iter().any(|&rival| was_added(rival)) || gain_for(&displaced) < least {
            return None;
        }
        if self.cover.closes_cycle(from, to) {
            let links = self.cover.onwards(self.graph, to);
            let cycle = links.take_while(|&link| self.graph.edges[link].from != from);
            let by_gain = |a: &usize, b: &usize| self.gains[*a].total_cmp(&self.gains[*b]);
            let lightest =
                (cycle.take(LONGEST_CYCLE).filter(|&link| !was_added(link))).min_by(by_gain)?;
            if !displaced.contains(&lightest) {
                displaced.push(lightest);
            }
        }
        let gain = gain_for(&displaced);
        (gain >= least).then_some(Move {
            edge,
            displaced,
            gain,
        })
    }

    fn cut_long_cycles(&mut self) {
        let mut seen = vec![false; self.graph.nodes.len()];
        let mut walked = Vec::new();
        for start in 0..seen.len() {
            let is_new = |&e: &usize| !std::mem::replace(&mut seen[self.graph.edges[e].from], true);
            walked.clear();
            walked.extend(self.cover.onwards(self.graph, start).take_while(is_new));
            let is_cycle = self.cover.entering[start].is_some_and(|e| walked.last() == Some(&e));
            let by_gain = |a: &usize, b: &usize| self.gains[*a].total_cmp(&self.gains[*b]);
            if is_cycle && let Some(lightest) = walked.iter().copied().min_by(by_gain) {
                self.cover.set(self.graph, lightest, false);
            }
        }
    }
}
