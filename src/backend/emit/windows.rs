//! Keeping hot branches inside 32-byte windows, as `@align.1 branches` asks.
//!
//! Intel's processors from Skylake to Comet Lake cache no decoded instructions for a window in which
//! a branch, call or return reaches the last byte. A comparison that fuses with a branch counts as
//! part of it.
//!
//! What a piece costs depends only on its offset in a cache line. So a pass from a part's end gives,
//! for each offset, the least cost of all that follows, and a pass from its start makes the choices:
//! how much padding goes before each block, and which short branches are made long.

use std::array::from_fn;
use std::ops::Range;

use smallvec::SmallVec;

use super::pieces::{FunctionCode, Label, PieceKind};
use crate::base::ids::Span;
use crate::plan::{CopyIndex, FunctionPlan, LINE, falling_on};
use crate::recover::Image;
use crate::x86::encode::LONGEST_NOP;
use crate::x86::transfers::Transfers;

const WINDOW: usize = 32;
const OFFSETS: usize = LINE as usize;

// What each of these costs when it runs, in fetches.
const AT_THE_EDGE: f32 = 8.0;
const NOP: f32 = 0.5;
const NEXT_WINDOW: f32 = 0.25;
const NEXT_LINE: f32 = 0.5;

/// What it costs to run from the start of a line to each offset.
const FETCHES: [f32; 2 * OFFSETS] = {
    let (mut fetches, mut offset) = ([0.0; 2 * OFFSETS], 0);
    while offset < fetches.len() {
        fetches[offset] =
            (offset / WINDOW) as f32 * NEXT_WINDOW + (offset / OFFSETS) as f32 * NEXT_LINE;
        offset += 1;
    }
    fetches
};

/// For each offset in a line. The unit is the price of a byte.
type Costs = [f32; OFFSETS];

/// One part's pieces, as far as they bear on the cost.
pub(super) struct Windows {
    steps: Vec<Step>,
    /// That of the first copy.
    alignment: usize,
}

#[derive(Clone, Default)]
struct Step {
    /// How often it runs, over the price of a byte.
    weight: f32,
    /// The same for going on from it to the next piece.
    weight_on: f32,
    shape: Shape,
}

#[derive(Clone, Default)]
enum Shape {
    /// It runs too seldom to matter, and keeps its size.
    #[default]
    Free,
    Padding,
    /// A branch that we write, with the size of what fuses with it.
    Transfer(usize),
    /// With the offsets of its calls, returns and indirect jumps.
    Copied(SmallVec<[Range<u32>; 2]>),
}

impl Windows {
    /// For the part with this `number`, where a byte must save `price` fetches.
    pub(super) fn new(
        image: &Image<'_>,
        plan: &FunctionPlan<'_>,
        code: &FunctionCode,
        number: usize,
        price: u64,
    ) -> Self {
        let weigh = |count: u64| count as f32 / price as f32;
        let pieces = &code.parts[number].pieces;
        let mut steps = vec![Step::default(); pieces.len()];
        let mut live = plan.parts[number].copies.clone();
        live.retain(|&copy| plan.copies[copy].pruned_to.is_none());
        let falling_from = |rank| weigh(falling_on(&plan.graph, &plan.copies, &live[rank..]));
        for (rank, &copy) in live.iter().enumerate() {
            let Some(weight) = plan.copies[copy].count_worth_padding(price).map(weigh) else {
                continue;
            };
            let place = code.places[copy];
            let own = place.first_piece as usize..place.end_piece as usize;
            if let (Some(previous), Some(gap)) = (rank.checked_sub(1), own.start.checked_sub(1))
                && pieces[gap].kind == PieceKind::Padding
            {
                (steps[gap].weight, steps[gap].shape) = (falling_from(previous), Shape::Padding);
            }
            let mut before = None;
            for (piece, step) in pieces[own.clone()].iter().zip(&mut steps[own.clone()]) {
                (step.weight, step.weight_on) = (weight, weight);
                let before_this = before.take();
                match piece.kind {
                    PieceKind::Copied => {
                        let old = Span::sized(piece.origin, piece.size.into());
                        let found = before.insert(Transfers::of(image.bytes(old)));
                        step.shape = Shape::Copied(std::mem::take(&mut found.offsets));
                    }
                    PieceKind::Edit(edit) => {
                        let bytes = &plan.edits.get(edit).code.bytes;
                        step.shape = Shape::Copied(Transfers::of(bytes).offsets);
                    }
                    PieceKind::Branch {
                        condition, target, ..
                    } => {
                        let fused_size = before_this.map_or(0, |it| it.fused_size(condition));
                        step.shape = Shape::Transfer(fused_size);
                        if condition.is_none() {
                            step.weight = count_to(plan, copy, target).map_or(weight, weigh);
                            step.weight_on = 0.0;
                        }
                    }
                    _ => {}
                }
            }
            if let Some(last) = steps[own].last_mut() {
                last.weight_on = falling_from(rank);
            }
        }
        Self {
            steps,
            alignment: plan.copies[live[0]].alignment.clamp(1, LINE) as usize,
        }
    }

    /// Sets the sizes of padding, and those of some branches to their `long_sizes`, which are 0 where
    /// there is no choice. Returns the offset in a line at which the part must start.
    pub(super) fn fit(&self, sizes: &mut [u32], long_sizes: &[u32]) -> u32 {
        // The costs of what lies ahead count from `skipped` bytes further on.
        let (mut ahead, mut skipped) = ([0.0; OFFSETS], 0);
        // What lies ahead of each padding, and the offsets at which each branch is better long.
        let (mut behind_padding, mut better_long) = (Vec::new(), Vec::new());
        for (index, step) in self.steps.iter().enumerate().rev() {
            let size = sizes[index] as usize;
            let costs = match step.shape {
                Shape::Free => {
                    skipped += size;
                    continue;
                }
                Shape::Padding => {
                    let ahead = shifted(&ahead, skipped);
                    behind_padding.push(ahead);
                    step.least_with_padding(&ahead)
                }
                _ if long_sizes[index] > 0 => {
                    let [short, long] = [size, long_sizes[index] as usize]
                        .map(|size| step.costs(size, &shifted(&ahead, size + skipped)));
                    better_long.push(from_fn::<_, OFFSETS, _>(|at| long[at] < short[at]));
                    from_fn(|at| lesser(short[at], long[at]))
                }
                _ => step.costs(size, &shifted(&ahead, size + skipped)),
            };
            // Only differences matter, and small numbers keep them exact.
            (ahead, skipped) = (from_fn(|at| costs[at] - costs[0]), 0);
        }

        let starts = (0..OFFSETS).step_by(self.alignment);
        let start = cheapest(starts, |at| ahead[(at + skipped) % OFFSETS]);
        let mut offset = start;
        for (index, step) in self.steps.iter().enumerate() {
            match step.shape {
                Shape::Free => {}
                Shape::Padding => {
                    let ahead = behind_padding.pop().expect("the first pass met it too");
                    let cost = |size| step.of_nops(size) + step.of_arriving(offset + size, &ahead);
                    sizes[index] = cheapest(0..WINDOW, cost) as u32;
                }
                _ if long_sizes[index] > 0 && better_long.pop().is_some_and(|at| at[offset]) => {
                    sizes[index] = long_sizes[index];
                }
                _ => {}
            }
            offset = (offset + sizes[index] as usize) % OFFSETS;
        }
        start as u32
    }
}

impl Step {
    /// Those of the piece and of all that lies `ahead` of it, both by the offset of its start. What is
    /// the same at every offset is left out.
    fn costs(&self, size: usize, ahead: &Costs) -> Costs {
        let last = size.saturating_sub(1) % OFFSETS;
        let (to_last, to_end) = (&FETCHES[last..][..OFFSETS], &FETCHES[last + 1..][..OFFSETS]);
        let mut costs = from_fn(|at| {
            let own = self.weight * (to_last[at] - FETCHES[at])
                + self.weight_on * (to_end[at] - to_last[at]);
            own + (last + 1) as f32 + ahead[at]
        });
        let mut charge_edges = |end: usize, size: usize| {
            let first = OFFSETS - end % OFFSETS;
            for at in (first..first + size).flat_map(|at| [at, at + WINDOW]) {
                costs[at % OFFSETS] += self.weight * AT_THE_EDGE;
            }
        };
        match &self.shape {
            Shape::Transfer(fused_size) => charge_edges(size, size + fused_size),
            Shape::Copied(transfers) => {
                (transfers.iter()).for_each(|it| charge_edges(it.end as usize, it.len()));
            }
            Shape::Free | Shape::Padding => {}
        }
        costs
    }

    fn least_with_padding(&self, ahead: &Costs) -> Costs {
        let arriving: [f32; OFFSETS + WINDOW] = from_fn(|end| self.of_arriving(end, ahead));
        let mut least = [f32::INFINITY; OFFSETS];
        for size in 0..WINDOW {
            let (nops, arriving) = (self.of_nops(size), &arriving[size..][..OFFSETS]);
            for (least, cost) in least.iter_mut().zip(arriving) {
                *least = lesser(*least, nops + cost);
            }
        }
        from_fn(|at| least[at] - self.weight * FETCHES[at])
    }

    fn of_nops(&self, size: usize) -> f32 {
        self.weight * size.div_ceil(LONGEST_NOP) as f32 * NOP + size as f32
    }

    /// The cost from the start of the line to the padding's `end`, and from there on.
    fn of_arriving(&self, end: usize, ahead: &Costs) -> f32 {
        self.weight * FETCHES[end] + ahead[end % OFFSETS]
    }
}

/// The same costs, by the offset `distance` bytes earlier.
fn shifted(costs: &Costs, distance: usize) -> Costs {
    let twice = [*costs; 2];
    let from = &twice.as_flattened()[distance % OFFSETS..][..OFFSETS];
    from_fn(|at| from[at])
}

/// Unlike `f32::min`, this is one vector instruction.
fn lesser(one: f32, other: f32) -> f32 {
    if one < other { one } else { other }
}

/// The first of the cheapest.
fn cheapest(choices: impl Iterator<Item = usize>, cost: impl Fn(usize) -> f32) -> usize {
    let priced = choices.map(|choice| (cost(choice), choice));
    let least = priced.reduce(|least, it| if it.0 < least.0 { it } else { least });
    least.map_or(0, |it| it.1)
}

fn count_to(plan: &FunctionPlan<'_>, copy: CopyIndex, target: Label) -> Option<u64> {
    let mut edges = plan.copies[copy].edges.iter();
    edges.find(|edge| Label::of(plan, edge.to) == target)?.count
}
