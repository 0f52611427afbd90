//! Min-cost flow, in the form that repairing counts needs: start from the measured values and
//! move them, as cheaply as possible, until as much enters each node as leaves it.
//!
//! Each surplus goes along a shortest path to the nearest deficit. Errors of measurement are
//! local, so a search ends after a few nodes, and the whole takes about linear time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// Larger than any flow, yet safe to add to.
pub(super) const UNLIMITED: i128 = i128::MAX / 4;

/// Arcs that the searches may look at, per arc of the network, before they stop repairing.
const WORK_PER_ARC: usize = 2000;

/// A stretch of a convex cost curve: the value may move this far, at this cost per unit.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) length: i128,
    pub(super) cost: i64,
}

/// A flow from one node to another, whose value can be read once the network is balanced.
pub(super) struct Quantity {
    start: u64,
    rises: Range<usize>,
    falls: Range<usize>,
}

/// Arcs come in pairs: `index ^ 1` undoes `index`.
struct Arc {
    to: usize,
    room: i128,
    cost: i64,
}

pub(super) struct Network {
    arcs: Vec<Arc>,
    leaving: Vec<Vec<usize>>,
    surplus: Vec<i128>,
}

impl Network {
    pub(super) fn new(nodes: usize) -> Self {
        Self {
            arcs: Vec::new(),
            leaving: vec![Vec::new(); nodes],
            surplus: vec![0; nodes],
        }
    }

    /// Costs must not be negative, and the falls must add up to no more than `start`.
    pub(super) fn add(
        &mut self,
        (from, to): (usize, usize),
        start: u64,
        rises: &[Step],
        falls: &[Step],
    ) -> Quantity {
        self.surplus[from] -= i128::from(start);
        self.surplus[to] += i128::from(start);
        Quantity {
            start,
            rises: self.add_arcs(from, to, rises),
            falls: self.add_arcs(to, from, falls),
        }
    }

    fn add_arcs(&mut self, from: usize, to: usize, steps: &[Step]) -> Range<usize> {
        let first = self.arcs.len();
        for step in steps.iter().filter(|step| step.length > 0) {
            for (from, to, room, cost) in [
                (from, to, step.length, step.cost),
                (to, from, 0, -step.cost),
            ] {
                self.leaving[from].push(self.arcs.len());
                self.arcs.push(Arc { to, room, cost });
            }
        }
        first..self.arcs.len()
    }

    pub(super) fn value(&self, quantity: &Quantity) -> u64 {
        let used = |arcs: &Range<usize>| -> i128 {
            arcs.clone()
                .step_by(2)
                .map(|arc| self.arcs[arc ^ 1].room)
                .sum()
        };
        let value = i128::from(quantity.start) + used(&quantity.rises) - used(&quantity.falls);
        u64::try_from(value).unwrap_or(u64::MAX)
    }

    /// Leaves a surplus only where it has nowhere to go, or once the work limit is reached.
    pub(super) fn balance(&mut self) {
        let nodes = self.leaving.len();
        let mut search = Search {
            potential: vec![0; nodes],
            best: vec![None; nodes],
            work_left: WORK_PER_ARC * self.arcs.len(),
        };
        for source in 0..nodes {
            while self.surplus[source] > 0
                && let Some((sink, path)) = search.nearest_deficit(self, source)
            {
                let wanted = self.surplus[source].min(-self.surplus[sink]);
                let amount = path
                    .iter()
                    .map(|&arc| self.arcs[arc].room)
                    .fold(wanted, i128::min);
                for arc in path {
                    self.arcs[arc].room -= amount;
                    self.arcs[arc ^ 1].room += amount;
                }
                self.surplus[source] -= amount;
                self.surplus[sink] += amount;
            }
        }
    }
}

struct Search {
    /// Offsets that keep every usable arc's cost non-negative, as Dijkstra's algorithm needs.
    potential: Vec<i64>,
    /// Per node, during one search: its distance and the arc that reached it.
    best: Vec<Option<(i64, usize)>>,
    work_left: usize,
}

impl Search {
    fn nearest_deficit(&mut self, network: &Network, source: usize) -> Option<(usize, Vec<usize>)> {
        // Among equally near nodes, the first reached goes first, which keeps the search local.
        let mut queue = BinaryHeap::from([Reverse((0, 0))]);
        let mut reached = vec![source];
        let mut settled = Vec::new();
        let mut found = None;
        self.best[source] = Some((0, 0));
        while let Some(Reverse((distance, turn))) = queue.pop().filter(|_| self.work_left > 0) {
            let node = reached[turn];
            if self.best[node].is_some_and(|(best, _)| best < distance) {
                continue;
            }
            if network.surplus[node] < 0 {
                found = Some((node, distance));
                break;
            }
            settled.push((node, distance));
            self.work_left = self.work_left.saturating_sub(network.leaving[node].len());
            for &index in &network.leaving[node] {
                let arc = &network.arcs[index];
                let onward = distance + arc.cost + self.potential[node] - self.potential[arc.to];
                if arc.room > 0 && self.best[arc.to].is_none_or(|(best, _)| onward < best) {
                    self.best[arc.to] = Some((onward, index));
                    queue.push(Reverse((onward, reached.len())));
                    reached.push(arc.to);
                }
            }
        }
        let result = found.map(|(sink, length)| {
            for (node, distance) in settled {
                self.potential[node] += distance - length;
            }
            let (mut node, mut path) = (sink, Vec::new());
            while let Some((_, arc)) = self.best[node].filter(|_| node != source) {
                path.push(arc);
                node = network.arcs[arc ^ 1].to;
            }
            (sink, path)
        });
        reached.into_iter().for_each(|node| self.best[node] = None);
        result
    }
}
