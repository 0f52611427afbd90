//! Puts a profile's counts on a function as it lies in a binary.
//!
//! The two may differ in their clones, and the binary may bypass blocks that were only a jump. So
//! both graphs are walked together from the entry, and a state is a copy in the profile with a
//! block in the binary. A copy that has several states shares its count out as flow arrives.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::placed::{Placed, PlacedBlock, Role};
use crate::format::profile::{BlockId, CopyId, Counts, FunctionProfile};
use crate::profiling::layout::Scorecard;
use crate::profiling::measure::{Evidence, RepairedCounts, weight};
use crate::profiling::stale::{self, Shape};
use crate::recover::{Graph, Program};

const MAX_ROUNDS: usize = 200;
const SETTLED: f64 = 1e-6;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    copy: CopyId,
    block: usize,
    /// The binary has no stop for this copy: control is still on its way out of `block`.
    is_bypassed: bool,
}

/// Edges of the binary, each as a block and a place among its edges.
type Route = SmallVec<[(usize, usize); 1]>;

struct Step {
    from: usize,
    to: usize,
    count: f64,
    route: Route,
}

#[derive(Default)]
struct Walk {
    states: Vec<State>,
    places: FxHashMap<State, usize>,
    steps: Vec<Step>,
    /// The flow that enters a state from outside the function.
    entering: Vec<(usize, f64)>,
}

/// Counts and scores `placed`, whose ids `entry` must use.
pub(super) fn apply(entry: &FunctionProfile, placed: &mut Placed) {
    let walk = Walk::new(entry, &placed.blocks);
    let shares = walk.shares();
    let add = |total: &mut Option<u64>, flow: f64| {
        *total = Some(total.unwrap_or(0).saturating_add(flow.round() as u64));
    };
    for block in &mut placed.blocks {
        block.count = Some(0);
        block.edges.iter_mut().for_each(|edge| edge.count = Some(0));
    }
    let mut numbers = vec![None; placed.blocks.len()];
    let counts = FxHashMap::from_iter(entry.block_counts.iter());
    for (state, share) in walk.states.iter().zip(&shares) {
        if !state.is_bypassed {
            let count = counts.get(&state.copy).copied().unwrap_or(0);
            add(&mut placed.blocks[state.block].count, share * weight(count));
            let number = numbers[state.block].get_or_insert(state.copy.copy);
            *number = state.copy.copy.min(*number);
        }
    }
    for step in &walk.steps {
        let flow = shares[step.from] * step.count;
        for (position, &(block, edge)) in step.route.iter().enumerate() {
            add(&mut placed.blocks[block].edges[edge].count, flow);
            if position > 0 {
                add(&mut placed.blocks[block].count, flow);
            }
        }
    }
    placed.number_clones(&numbers);
    let mut card = Scorecard::default();
    placed.score(&mut card);
    placed.metrics = Some(card.finish());
}

impl Walk {
    fn new(entry: &FunctionProfile, blocks: &[PlacedBlock]) -> Self {
        let originals: FxHashMap<BlockId, usize> = (blocks.iter().enumerate())
            .filter(|(_, block)| block.id.copy == 0 && block.is_copy())
            .map(|(at, block)| (block.id.block, at))
            .collect();
        let routes = routes(blocks);
        // The walk leaps about, and a binary search would miss the cache at every step.
        let leaving = FxHashMap::from_iter(entry.edge_counts.by_source());
        let arriving = Counts::summed(entry.edge_counts.iter().map(|((_, to), n)| (to, n)));
        let unexplained = (entry.block_counts.iter())
            .map(|(copy, count)| (copy, count.saturating_sub(arriving.get(copy).unwrap_or(0))));

        let (mut walk, mut done) = (Self::default(), 0);
        let mut reached = FxHashSet::default();
        // First the ways into the function, then whatever those did not lead to.
        let starts = (unexplained.map(|start| (start, true)))
            .chain(entry.block_counts.iter().map(|start| (start, false)));
        for ((copy, count), is_way_in) in starts {
            let wanted = count > 0 && (is_way_in || !reached.contains(&copy));
            let Some(&block) = originals.get(&copy.block).filter(|_| wanted) else {
                continue;
            };
            let start = walk.place(copy, block, false);
            walk.entering.push((start, weight(count)));
            while let Some(&state) = walk.states.get(done) {
                reached.insert(state.copy);
                for &((_, next), count) in leaving.get(&state.copy).copied().unwrap_or_default() {
                    let has_code = |&at: &usize| blocks[at].role == Role::Code;
                    let (to, route) = match routes.get(&(state.block, next.block)) {
                        Some((block, route)) => (walk.place(next, *block, false), route.clone()),
                        None if originals.get(&next.block).is_some_and(has_code) => continue,
                        None => (walk.place(next, state.block, true), Route::new()),
                    };
                    walk.steps.push(Step {
                        from: done,
                        to,
                        count: weight(count),
                        route,
                    });
                }
                done += 1;
            }
        }
        walk
    }

    fn place(&mut self, copy: CopyId, block: usize, is_bypassed: bool) -> usize {
        let state = State {
            copy,
            block,
            is_bypassed,
        };
        *self.places.entry(state).or_insert_with(|| {
            self.states.push(state);
            self.states.len() - 1
        })
    }

    /// Each state's share of its copy's count.
    fn shares(&self) -> Vec<f64> {
        let mut shares = vec![1.0; self.states.len()];
        for _ in 0..MAX_ROUNDS {
            let mut inflows = vec![f64::MIN_POSITIVE; shares.len()];
            let steps = self
                .steps
                .iter()
                .map(|it| (it.to, shares[it.from] * it.count));
            for (state, flow) in steps.chain(self.entering.iter().copied()) {
                inflows[state] += flow;
            }
            let mut totals = FxHashMap::<CopyId, f64>::default();
            for (state, inflow) in self.states.iter().zip(&inflows) {
                *totals.entry(state.copy).or_default() += inflow;
            }
            let mut change = 0f64;
            for ((share, state), inflow) in shares.iter_mut().zip(&self.states).zip(inflows) {
                let next = inflow / totals[&state.copy];
                change = change.max((next - std::mem::replace(share, next)).abs());
            }
            if change < SETTLED {
                break;
            }
        }
        shares
    }
}

/// How each block gets to the block of each id: directly, or else through jump-only blocks.
fn routes(blocks: &[PlacedBlock]) -> FxHashMap<(usize, BlockId), (usize, Route)> {
    const LONGEST: usize = 8;
    let mut routes = FxHashMap::default();
    for (from, block) in blocks.iter().enumerate() {
        for (slot, edge) in block.edges.iter().enumerate() {
            let (mut to, mut route): (usize, Route) = (edge.to, smallvec![(from, slot)]);
            if blocks[to].is_copy() {
                routes.insert((from, blocks[to].id.block), (to, route.clone()));
            }
            while let (Role::Jump | Role::Relay, [onward], ..LONGEST) =
                (blocks[to].role, &blocks[to].edges[..], route.len())
            {
                route.push((to, 0));
                to = onward.to;
                if blocks[to].is_copy() {
                    (routes.entry((from, blocks[to].id.block))).or_insert((to, route.clone()));
                }
            }
        }
    }
    routes
}

/// Counts in the ids of `placed` for an entry that was measured on other code, and the weight that
/// was matched. `then` and `now` are the shapes of that code and of `graph`.
pub(super) fn estimate(
    entry: &FunctionProfile,
    [then, now]: [&Shape; 2],
    (program, graph): (&Program<'_>, &Graph<'_>),
    placed: &Placed,
) -> (FunctionProfile, u64) {
    let carried = stale::carry(entry, then, now, graph);
    let counts = RepairedCounts::new(program, graph, carried.counts, Evidence::Exact);
    let id = |at: usize| placed.blocks[at].id;
    let edges = (graph.blocks.iter().enumerate()).flat_map(|(from, block)| {
        (block.successors.iter()).map(move |to| (id(from), id(to.index())))
    });
    let estimate = FunctionProfile {
        block_counts: (0..graph.blocks.len()).map(id).zip(counts.blocks).collect(),
        edge_counts: edges.zip(counts.edges).filter(|edge| edge.1 > 0).collect(),
        ..FunctionProfile::default()
    };
    (estimate, carried.found_weight)
}
