//! Turns sampled, partial or inconsistent counts of one function into a flow: the likeliest
//! counts for which every block is entered as often as it is left.
//!
//! Samples arrive by chance, so the cost of moving a count follows the Poisson likelihood: small
//! changes are cheap and large ones dear. A long block with no samples is good evidence that it
//! did not run, and a short one hardly any.

use std::collections::VecDeque;

use super::flow::{self, Quantity, Step, UNLIMITED};
use super::model::Flow;
use super::{saturating_sum, scale};

/// The count that one sample stands for in a block of one instruction.
pub(super) const COUNT_PER_SAMPLE: u64 = 1 << 18;

/// In percent of the measured value, with the cost per unit, where 100 is one unseen instruction.
const RISES: [(u64, i64); 2] = [(50, 20), (150, 55)];
const LAST_RISE_COST: i64 = 100;
/// Gentler than the Poisson curve, since one slow load can draw many times its share of samples.
const FALLS: [(u64, i64); 3] = [(33, 20), (33, 70), (24, 150)];
const LAST_FALL_COST: i64 = 400;
const BELOW_BOUND_COST: i64 = 100_000;
/// Other things being equal, flow goes the way that the compiler expected.
const UNSEEN_TAKEN_BRANCH_COST: i64 = 30;
/// A taken branch draws samples to its target, by the misses that it causes.
const SAMPLED_TAKEN_BRANCH_COST: i64 = 100;
const TRAINED_TAKEN_BRANCH_COST: i64 = 800;
/// In instructions: few runs of a function are longer, loops apart.
const LONG_PATH: u64 = 200;
const UNSEEN_UNWIND_COST: i64 = 200;

#[derive(Clone, Copy)]
pub(super) enum Estimate {
    Count(u64),
    /// Outweighs the counts along any path.
    AtLeast(u64),
    Samples {
        samples: u64,
        instructions: u64,
    },
    Unknown,
}

/// A block. The first is the entry.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub(super) estimate: Estimate,
    pub(super) landing_pad: bool,
    /// Whether control can leave the function from here.
    pub(super) leaves: bool,
    /// How often it was seen to be entered from outside the function, and to leave that.
    pub(super) entries: u64,
    pub(super) exits: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) estimate: Estimate,
    pub(super) taken: bool,
}

pub(super) fn infer(sites: &[Site], links: &[Link], has_trained_order: bool) -> Flow {
    let (way_in, way_out) = (|block: usize| 2 * block, |block: usize| 2 * block + 1);
    let outside = 2 * sites.len();
    let mut quantities = Vec::with_capacity(2 * sites.len() + links.len());
    for (block, site) in sites.iter().enumerate() {
        quantities.push(quantity(way_in(block), way_out(block), site.estimate, 1));
    }
    let taken_cost = taken_cost(sites, has_trained_order);
    for link in links {
        let cost = if link.taken { taken_cost } else { 0 };
        quantities.push(quantity(
            way_out(link.from),
            way_in(link.to),
            link.estimate,
            cost,
        ));
    }
    for (block, site) in sites.iter().enumerate() {
        if block == 0 || site.landing_pad {
            let cost = if block == 0 { 0 } else { UNSEEN_UNWIND_COST };
            quantities.push(quantity(
                outside,
                way_in(block),
                Estimate::AtLeast(site.entries),
                cost,
            ));
        }
        if site.leaves {
            let cost = if site.exits > 0 { LAST_RISE_COST } else { 0 };
            quantities.push(quantity(
                way_out(block),
                outside,
                Estimate::AtLeast(site.exits),
                cost,
            ));
        }
    }
    let values = flow::balance(outside + 1, &quantities);
    let mut flow = Flow {
        blocks: values[..sites.len()].into(),
        edges: values[sites.len()..][..links.len()].into(),
    };
    connect(sites, links, &mut flow);
    flow
}

/// The cost of a taken branch that has no count. The fewer the samples, the more the compiler's
/// order counts against them.
fn taken_cost(sites: &[Site], has_trained_order: bool) -> i64 {
    let sampled = sites.iter().filter_map(|site| match site.estimate {
        Estimate::Samples {
            samples,
            instructions,
        } => Some((samples, instructions)),
        _ => None,
    });
    let samples = saturating_sum(sampled.clone().map(|it| it.0));
    let length = saturating_sum(sampled.map(|it| it.1)).min(LONG_PATH);
    let doubt = scale(length, UNSEEN_TAKEN_BRANCH_COST.unsigned_abs(), samples) as i64;
    match (samples, has_trained_order) {
        (0, _) => UNSEEN_TAKEN_BRANCH_COST,
        (_, false) => SAMPLED_TAKEN_BRANCH_COST + doubt,
        (_, true) => TRAINED_TAKEN_BRANCH_COST + doubt,
    }
}

fn quantity(from: usize, to: usize, estimate: Estimate, cost_if_unknown: i64) -> Quantity {
    let (measured, firmness, last_rise_cost) = match estimate {
        Estimate::Count(count) => (count, 1, LAST_RISE_COST),
        Estimate::Samples {
            samples,
            instructions,
        } => {
            let count = scale(samples, COUNT_PER_SAMPLE, instructions).max(samples);
            (count, instructions as i64, LAST_RISE_COST)
        }
        Estimate::Unknown => (0, 1, cost_if_unknown),
        Estimate::AtLeast(count) => {
            let only = |length, cost| Step { length, cost };
            let none = Step::default();
            return Quantity {
                from,
                to,
                measured: count,
                rises: [only(UNLIMITED, cost_if_unknown), none, none],
                falls: [only(count.into(), BELOW_BOUND_COST), none, none, none, none],
            };
        }
    };
    let step = |length, cost| Step {
        length,
        cost: cost * firmness,
    };
    let share = |(percent, cost)| step(scale(measured, percent, 100).into(), cost);
    let ([a, b], [c, d, e]) = (RISES.map(share), FALLS.map(share));
    let rest = i128::from(measured) - c.length - d.length - e.length;
    // A block that has a sample has run, however long the unsampled way to it.
    let floor = match estimate {
        Estimate::Samples { samples, .. } => {
            rest.min((samples.min(1) * COUNT_PER_SAMPLE / LONG_PATH).into())
        }
        _ => 0,
    };
    Quantity {
        from,
        to,
        measured,
        rises: [a, b, step(UNLIMITED, last_rise_cost)],
        falls: [
            c,
            d,
            e,
            step(rest - floor, LAST_FALL_COST),
            Step {
                length: floor,
                cost: BELOW_BOUND_COST.max(LAST_FALL_COST * firmness),
            },
        ],
    }
}

/// The cheapest flow may circle in a loop that nothing enters. This sends one more run of the
/// function through each such loop, so that the way to it and from it does not pass for cold.
fn connect(sites: &[Site], links: &[Link], flow: &mut Flow) {
    let entries =
        (0..sites.len()).filter(|&b| b == 0 || sites[b].landing_pad && flow.blocks[b] > 0);
    let inward = Tree::grow(entries, links.iter().map(|link| (link.from, link.to)), flow);
    let is_island = |&block: &usize| {
        flow.blocks[block] > 0
            && inward.parents[block].is_some_and(|(edge, _)| flow.edges[edge] == 0)
    };
    let mut islands: Vec<usize> = (0..sites.len()).filter(is_island).collect();
    if islands.is_empty() {
        return;
    }
    let exits = (0..sites.len()).filter(|&block| sites[block].leaves);
    let outward = Tree::grow(exits, links.iter().map(|link| (link.to, link.from)), flow);
    islands.retain(|&block| sites[block].leaves || outward.parents[block].is_some());
    for &block in &islands {
        flow.blocks[block] = flow.blocks[block].saturating_add(1);
    }
    inward.send_one_from_each(&islands, flow);
    outward.send_one_from_each(&islands, flow);
}

/// The ways from some roots to every block that cross the fewest unused edges.
struct Tree {
    /// Parents come before their children.
    order: Vec<usize>,
    /// The edge and the block towards the root.
    parents: Vec<Option<(usize, usize)>>,
}

impl Tree {
    fn grow(
        roots: impl Iterator<Item = usize>,
        edges: impl Iterator<Item = (usize, usize)>,
        flow: &Flow,
    ) -> Self {
        let mut next = vec![Vec::new(); flow.blocks.len()];
        for (edge, (from, to)) in edges.enumerate() {
            next[from].push((edge, to));
        }
        let mut tree = Self {
            order: Vec::new(),
            parents: vec![None; next.len()],
        };
        let mut seen = vec![false; next.len()];
        let mut queue: VecDeque<_> = roots.map(|root| (root, None)).collect();
        while let Some((block, parent)) = queue.pop_front() {
            if std::mem::replace(&mut seen[block], true) {
                continue;
            }
            tree.order.push(block);
            tree.parents[block] = parent;
            for &(edge, child) in &next[block] {
                match flow.edges[edge] {
                    0 => queue.push_back((child, Some((edge, block)))),
                    _ => queue.push_front((child, Some((edge, block)))),
                }
            }
        }
        tree
    }

    /// Adds 1 along the way from each of `starts` to its root, the start itself left out.
    fn send_one_from_each(&self, starts: &[usize], flow: &mut Flow) {
        let mut carried = vec![0; self.parents.len()];
        starts.iter().for_each(|&block| carried[block] = 1);
        for &block in self.order.iter().rev() {
            if let Some((edge, parent)) = self.parents[block] {
                carried[parent] += carried[block];
                flow.edges[edge] = flow.edges[edge].saturating_add(carried[block]);
                flow.blocks[parent] = flow.blocks[parent].saturating_add(carried[block]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn solve(blocks: &[Estimate], edges: &[(usize, usize, Estimate)]) -> Flow {
        let site = |(block, &estimate)| Site {
            estimate,
            landing_pad: false,
            leaves: block + 1 == blocks.len(),
            entries: 0,
            exits: 0,
        };
        let link = |&(from, to, estimate)| Link {
            from,
            to,
            estimate,
            taken: to != from + 1,
        };
        let sites: Vec<_> = blocks.iter().enumerate().map(site).collect();
        infer(&sites, &edges.iter().map(link).collect::<Vec<_>>(), false)
    }

    fn unknown(edges: &[(usize, usize)]) -> Vec<(usize, usize, Estimate)> {
        edges
            .iter()
            .map(|&(from, to)| (from, to, Estimate::Unknown))
            .collect()
    }

    fn sampled(samples: u64, instructions: u64) -> Estimate {
        Estimate::Samples {
            samples,
            instructions,
        }
    }

    #[test]
    fn unseen_flow_takes_the_shorter_arm() {
        let blocks = [
            sampled(80, 8),
            sampled(0, 30),
            sampled(0, 1),
            sampled(80, 8),
        ];
        let flow = solve(&blocks, &unknown(&[(0, 1), (0, 2), (1, 3), (2, 3)]));
        assert_eq!(flow.blocks, [10, 0, 10, 10].map(|it| it * COUNT_PER_SAMPLE));
    }

    #[test]
    fn the_way_into_a_sampled_loop_has_run() {
        let blocks = [
            sampled(0, 5),
            sampled(0, 5),
            sampled(1000, 20),
            sampled(0, 5),
        ];
        let rounds = 50 * COUNT_PER_SAMPLE;
        let flow = solve(&blocks, &unknown(&[(0, 1), (1, 2), (2, 2), (2, 3)]));
        assert_eq!(
            (flow.blocks, flow.edges),
            (vec![1, 1, rounds + 1, 1], vec![1, 1, rounds, 1])
        );
    }

    #[test]
    fn one_sample_keeps_a_long_path_alive() {
        let blocks = [sampled(0, 90), sampled(1, 2), sampled(0, 90)];
        let flow = solve(&blocks, &unknown(&[(0, 1), (1, 2)]));
        assert_eq!(flow.blocks, [COUNT_PER_SAMPLE / LONG_PATH; 3]);
    }

    #[test]
    fn true_counts_stand_and_damaged_ones_balance() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let size = rng.usize(2..25);
            let mut edges: Vec<_> = (1..size).map(|to| (to - 1, to)).collect();
            edges.extend((0..size - 1).map(|from| (from, rng.usize(..size))));
            let mut truth = Flow {
                blocks: vec![0; size],
                edges: vec![0; edges.len()],
            };
            for _ in 0..20 {
                let mut block = 0;
                while block + 1 < size {
                    truth.blocks[block] += 1;
                    let edge = if rng.u8(..8) > 0 {
                        block
                    } else {
                        size - 1 + block
                    };
                    truth.edges[edge] += 1;
                    block = edges[edge].1;
                }
                truth.blocks[block] += 1;
            }
            let solve_with = |measure: &mut dyn FnMut(u64) -> Estimate| {
                let blocks: Vec<_> = truth.blocks.iter().map(|&n| measure(n)).collect();
                let counts = edges.iter().zip(&truth.edges);
                solve(
                    &blocks,
                    &counts
                        .map(|(e, &n)| (e.0, e.1, measure(n)))
                        .collect::<Vec<_>>(),
                )
            };
            assert_eq!(solve_with(&mut Estimate::Count), truth);
            let flow = solve_with(&mut |count| match rng.u8(..4) {
                0 => Estimate::Unknown,
                _ => Estimate::Count(rng.u64(..=2 * count)),
            });
            for block in 0..size {
                let through = |end: fn(&(usize, usize)) -> usize| -> u64 {
                    let counts = edges.iter().zip(&flow.edges);
                    counts
                        .filter(|(edge, _)| end(edge) == block)
                        .map(|(_, n)| n)
                        .sum()
                };
                assert!(block == 0 || through(|edge| edge.1) == flow.blocks[block]);
                assert!(block + 1 == size || through(|edge| edge.0) == flow.blocks[block]);
            }
        }
    }
}
