//! Min-cost flow, in the form that repairing counts needs: start from the measured values and
//! move them, as cheaply as possible, until as much enters each node as leaves it.
//!
//! Each surplus goes along a shortest path to the nearest deficit. Errors of measurement are
//! local, so a search ends after a few nodes, and the whole takes about linear time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Larger than any flow, yet safe to add to.
pub(super) const UNLIMITED: i128 = i128::MAX / 4;

/// Arcs that the searches may look at, per quantity, before they stop repairing.
const WORK_PER_QUANTITY: usize = 4000;

/// A stretch of a convex cost curve: the value may move this far, at this cost per unit.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    pub(super) length: i128,
    pub(super) cost: i64,
}

/// A flow from one node to another, with a convex cost for leaving its measured value.
pub(super) struct Quantity {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) measured: u64,
    /// Costs must not be negative, nor fall from one step to the next.
    pub(super) rises: [Step; 3],
    /// Their lengths must add up to no more than `measured`.
    pub(super) falls: [Step; 5],
}

impl Quantity {
    /// How far, and at what cost, a value that has moved by `shift` can go on in one direction.
    fn next_step(&self, shift: i128, rising: bool) -> Step {
        let (ahead, behind, mut gone) = match rising {
            true => (&self.rises[..], &self.falls[..], shift),
            false => (&self.falls[..], &self.rises[..], -shift),
        };
        if gone < 0 {
            // Undoing an earlier move gives its cost back.
            for step in behind {
                if -gone <= step.length {
                    return Step {
                        length: -gone,
                        cost: -step.cost,
                    };
                }
                gone += step.length;
            }
        }
        for step in ahead {
            if gone < step.length {
                return Step {
                    length: step.length - gone,
                    cost: step.cost,
                };
            }
            gone -= step.length;
        }
        Step::default()
    }
}

/// The value of each quantity. A surplus is left only where it has nowhere to go, or once the
/// work limit is reached.
pub(super) fn balance(nodes: usize, quantities: &[Quantity]) -> Vec<u64> {
    let mut solver = Solver::new(nodes, quantities);
    // Going through the nodes in order would use up every deficit on one side of the next search.
    let mut sources: Vec<usize> = (0..nodes)
        .filter(|&node| solver.surplus[node] > 0)
        .collect();
    sources.sort_by_key(|node| node.reverse_bits());
    for source in sources {
        while solver.surplus[source] > 0
            && let Some(sink) = solver.nearest_deficit(source)
        {
            solver.send(source, sink);
        }
    }
    let value = |(quantity, shift): (&Quantity, i128)| {
        u64::try_from(i128::from(quantity.measured) + shift).unwrap_or(u64::MAX)
    };
    quantities.iter().zip(solver.shifts).map(value).collect()
}

/// Arc `2 * q` raises quantity `q`, and arc `2 * q + 1`, which runs the other way, lowers it.
#[derive(Clone, Copy)]
struct Arc {
    to: usize,
    /// `None` once it can carry no more.
    cost: Option<i64>,
    /// Another arc from the same node.
    sibling: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Node {
    first_arc: Option<usize>,
    /// An offset that keeps every usable arc's cost non-negative, as Dijkstra's algorithm needs.
    potential: i64,
    /// The last search that reached it, with its distance and the arc that it came by.
    search: usize,
    distance: i64,
    arrival: usize,
}

struct Solver<'a> {
    quantities: &'a [Quantity],
    shifts: Vec<i128>,
    surplus: Vec<i128>,
    arcs: Vec<Arc>,
    nodes: Vec<Node>,
    searches: usize,
    work_left: usize,
    /// Distances, each with an index into `reached`: among equals, the first reached goes first.
    queue: BinaryHeap<Reverse<(i64, usize)>>,
    reached: Vec<usize>,
}

impl<'a> Solver<'a> {
    fn new(nodes: usize, quantities: &'a [Quantity]) -> Self {
        let mut solver = Self {
            quantities,
            shifts: vec![0; quantities.len()],
            surplus: vec![0; nodes],
            arcs: Vec::with_capacity(2 * quantities.len()),
            nodes: vec![Node::default(); nodes],
            searches: 0,
            work_left: WORK_PER_QUANTITY * quantities.len(),
            queue: BinaryHeap::new(),
            reached: Vec::new(),
        };
        for (index, quantity) in quantities.iter().enumerate() {
            solver.surplus[quantity.from] -= i128::from(quantity.measured);
            solver.surplus[quantity.to] += i128::from(quantity.measured);
            for (from, to) in [(quantity.from, quantity.to), (quantity.to, quantity.from)] {
                let sibling = solver.nodes[from].first_arc.replace(solver.arcs.len());
                solver.arcs.push(Arc {
                    to,
                    cost: None,
                    sibling,
                });
            }
            solver.update_costs(index);
        }
        solver
    }

    fn step(&self, arc: usize) -> Step {
        self.quantities[arc / 2].next_step(self.shifts[arc / 2], arc.is_multiple_of(2))
    }

    fn update_costs(&mut self, quantity: usize) {
        for arc in [2 * quantity, 2 * quantity + 1] {
            let step = self.step(arc);
            self.arcs[arc].cost = (step.length > 0).then_some(step.cost);
        }
    }

    fn reach(&mut self, index: usize, distance: i64, arrival: usize) {
        let node = &mut self.nodes[index];
        if node.search != self.searches || distance < node.distance {
            (node.search, node.distance, node.arrival) = (self.searches, distance, arrival);
            self.queue.push(Reverse((distance, self.reached.len())));
            self.reached.push(index);
        }
    }

    fn nearest_deficit(&mut self, source: usize) -> Option<usize> {
        self.searches += 1;
        self.queue.clear();
        self.reached.clear();
        self.reach(source, 0, 0);
        loop {
            let Reverse((distance, turn)) = self.queue.pop()?;
            let index = self.reached[turn];
            let node = self.nodes[index];
            if node.distance < distance {
                continue;
            }
            if self.surplus[index] < 0 {
                for &nearer in &self.reached {
                    let nearer = &mut self.nodes[nearer];
                    nearer.potential += (nearer.distance - distance).min(0);
                    nearer.distance = distance;
                }
                return Some(index);
            }
            let mut next = node.first_arc;
            while let Some(index) = next {
                self.work_left = self.work_left.checked_sub(1)?;
                let Arc { to, cost, sibling } = self.arcs[index];
                if let Some(cost) = cost {
                    self.reach(
                        to,
                        distance + cost + node.potential - self.nodes[to].potential,
                        index,
                    );
                }
                next = sibling;
            }
        }
    }

    /// Sends as much as it can, at one cost, along the path that the last search found.
    fn send(&mut self, source: usize, sink: usize) {
        let mut amount = self.surplus[source].min(-self.surplus[sink]);
        let mut node = sink;
        while node != source {
            let arc = self.nodes[node].arrival;
            amount = amount.min(self.step(arc).length);
            node = self.arcs[arc ^ 1].to;
        }
        node = sink;
        while node != source {
            let arc = self.nodes[node].arrival;
            self.shifts[arc / 2] += if arc.is_multiple_of(2) {
                amount
            } else {
                -amount
            };
            self.update_costs(arc / 2);
            node = self.arcs[arc ^ 1].to;
        }
        self.surplus[source] -= amount;
        self.surplus[sink] += amount;
    }
}
