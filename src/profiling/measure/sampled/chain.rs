//! A function as a Markov chain: from the chance of each way out of a node to how often each runs.
//!
//! The equations are solved by elimination from the last node back. With nodes in reverse postorder,
//! a node's row then holds little more than the headers of the loops around it.

use std::collections::BTreeSet;
use std::ops::Range;

/// A loop with no way out is taken to go round this often.
const MAX_ROUNDS: f64 = 1e7;
/// The steps that one elimination may take: enough for a threaded interpreter, and then for each way.
const FREE_STEPS: usize = 4 << 20;
const STEPS_PER_WAY: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Way {
    /// `None` leaves the function.
    pub(super) to: Option<u32>,
    pub(super) chance: f64,
}

/// Node 0 is the entry, and each other node is reached from an earlier one.
pub(super) struct Chain {
    pub(super) ways: Vec<Way>,
    rows: Vec<Row>,
    terms: Vec<(u32, f64)>,
}

#[derive(Clone, Default)]
struct Row {
    ways: Range<usize>,
    /// Its terms for later nodes, the last first, and for earlier ones.
    ahead: Range<usize>,
    behind: Range<usize>,
    /// Visits for each arrival from an earlier node.
    rounds: f64,
}

impl Chain {
    /// `counts` says how many of `ways` each node has. `None` if it is too tangled to solve quickly.
    pub(super) fn new(ways: Vec<Way>, counts: &[usize]) -> Option<Self> {
        let (mut rows, mut terms) = (vec![Row::default(); counts.len()], Vec::<(u32, f64)>::new());
        let (mut end, mut steps_left) = (ways.len(), FREE_STEPS + STEPS_PER_WAY * ways.len());
        for (node, count) in counts.iter().enumerate().rev() {
            let (own, first) = (end - count..end, terms.len());
            end = own.start;
            let mut open = BTreeSet::from_iter(ways[own.clone()].iter().filter_map(|it| it.to));
            while let Some(&later) = open.last().filter(|&&it| it as usize > node) {
                open.pop_last();
                let behind = &terms[rows[later as usize].behind.clone()];
                steps_left = steps_left.checked_sub(1 + behind.len())?;
                open.extend(behind.iter().map(|it| it.0));
                terms.push((later, 0.0));
            }
            let middle = terms.len();
            terms.extend(open.range(..node as u32).map(|&it| (it, 0.0)));
            rows[node] = Row {
                ways: own,
                ahead: first..middle,
                behind: middle..terms.len(),
                rounds: 1.0,
            };
        }
        Some(Self { ways, rows, terms })
    }

    pub(super) fn ways_of(&self, node: usize) -> Range<usize> {
        self.rows[node].ways.clone()
    }

    /// How often each node runs for one entry, by the present chances.
    pub(super) fn visits(&mut self) -> Vec<f64> {
        let mut sums = vec![0.0; self.rows.len()];
        for node in (0..self.rows.len()).rev() {
            let row = self.rows[node].clone();
            for way in &self.ways[row.ways] {
                if let Some(to) = way.to {
                    sums[to as usize] += way.chance;
                }
            }
            for term in row.ahead {
                let later = self.terms[term].0 as usize;
                let share = std::mem::take(&mut sums[later]) * self.rows[later].rounds;
                self.terms[term].1 = share;
                for &(header, chance) in &self.terms[self.rows[later].behind.clone()] {
                    sums[header as usize] += share * chance;
                }
            }
            for (header, chance) in &mut self.terms[row.behind] {
                *chance = std::mem::take(&mut sums[*header as usize]);
            }
            let leaving = 1.0 - std::mem::take(&mut sums[node]);
            self.rows[node].rounds = 1.0 / leaving.max(1.0 / MAX_ROUNDS);
        }
        let mut visits = sums;
        visits[0] = self.rows[0].rounds;
        for (node, row) in self.rows.iter().enumerate() {
            for &(later, share) in &self.terms[row.ahead.clone()] {
                visits[later as usize] += visits[node] * share;
            }
        }
        visits
    }

    /// Turns what a visit to each node earns into all that is earned from there to the function's
    /// end, by the chances of the last call to [`Self::visits`].
    pub(super) fn accumulate(&self, earnings: &mut [f64]) {
        let sum = |terms: &Range<usize>, earnings: &[f64]| {
            let mut sum = 0.0;
            for &(node, share) in &self.terms[terms.clone()] {
                sum += share * earnings[node as usize];
            }
            sum
        };
        for (node, row) in self.rows.iter().enumerate().rev() {
            earnings[node] += sum(&row.ahead, earnings);
        }
        for (node, row) in self.rows.iter().enumerate() {
            earnings[node] = (earnings[node] + sum(&row.behind, earnings)) * row.rounds;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each node leads to the next, out of the function, and anywhere.
    fn tangle(size: u32, rng: &mut fastrand::Rng) -> Option<Chain> {
        let ways = (0..size).flat_map(|node| {
            let (next, chance) = (Some(node + 1).filter(|&it| it < size), 0.9 * rng.f64());
            let anywhere = Some(rng.u32(..size));
            [(next, chance), (None, 0.1), (anywhere, 0.9 - chance)]
        });
        let ways = ways.map(|(to, chance)| Way { to, chance }).collect();
        Chain::new(ways, &vec![3; size as usize])
    }

    #[test]
    fn solutions_meet_their_equations() {
        let mut rng = fastrand::Rng::with_seed(5);
        for size in 1..40 {
            let mut chain = tangle(size, &mut rng).unwrap();
            let visits = chain.visits();
            let earnings = Vec::from_iter(visits.iter().map(|_| rng.f64()));
            let (mut totals, mut arrivals) = (earnings.clone(), vec![0.0; visits.len()]);
            chain.accumulate(&mut totals);
            arrivals[0] = 1.0;
            for node in 0..visits.len() {
                let mut expected = earnings[node];
                for way in &chain.ways[chain.ways_of(node)] {
                    if let Some(to) = way.to {
                        arrivals[to as usize] += visits[node] * way.chance;
                        expected += way.chance * totals[to as usize];
                    }
                }
                assert!((totals[node] - expected).abs() < 1e-9);
            }
            assert!((visits.iter().zip(arrivals)).all(|(a, b)| (a - b).abs() < 1e-9));
        }
    }

    #[test]
    fn a_large_tangle_is_refused() {
        assert!(tangle(20_000, &mut fastrand::Rng::with_seed(5)).is_none());
    }
}
