//! How many samples an instruction draws each time that it runs, beside other instructions.
//!
//! Those of one block run equally often, so the places of its samples show which kinds are slow.
//! A sample falls on the instruction after the slow one.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::base::ids::{Addr, Span};
use crate::profiling::measure::{FunctionCounts, weight};
use crate::recover::{FunctionIndex, Program};
use crate::x86::digest::{digest, mix};
use crate::x86::{Flow, Instruction};

/// What arriving costs: at any block, at a function, and by a taken branch.
pub(super) const BLOCK: f64 = 1.5;
pub(super) const ENTRY: f64 = 7.0;
pub(super) const TAKEN: f64 = 3.5;
const INSTRUCTION: f64 = 0.8;
const BYTE: f64 = 0.16;
/// A kind is taken to have had this many samples already, at the usual cost.
const PRIOR_SAMPLES: f64 = 10.0;
/// A block counts for no more than this many samples, or a few hot loops would decide everything.
const MAX_BLOCK_SAMPLES: f64 = 5.0;
const KINDS: usize = 3;
const PASSES: usize = 2;

/// An instruction, with the hashes of [`Digest`](crate::x86::digest::Digest).
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) address: Addr,
    length: u8,
    pub(super) flow: Flow,
    pub(super) operation: u64,
    pub(super) mnemonic: u64,
}

impl Step {
    /// Whether a layout may add or drop it.
    pub(super) fn is_silent(&self) -> bool {
        matches!(self.flow, Flow::Nop | Flow::Branch(None, _))
    }
}

pub(super) fn steps(program: &Program, span: Span) -> Vec<Step> {
    let is_fixed_address = program.image.file.is_fixed_address();
    let step = |it: Instruction| {
        let digest = digest(program.image.bytes(it.span()), is_fixed_address);
        Step {
            address: it.address,
            length: it.length,
            flow: it.flow,
            operation: digest.operations,
            mnemonic: digest.non_moves,
        }
    };
    program.image.decode(span).map(step).collect()
}

/// The time from one instruction to the next.
struct Gap {
    kinds: [u64; KINDS],
    usual_cost: f64,
    end: Addr,
}

fn gaps(steps: &[Step]) -> impl Iterator<Item = Gap> {
    steps.windows(2).map(|pair| {
        let (before, after) = (pair[0], pair[1]);
        let form = u64::from(before.length) << 1 | u64::from(before.operation != 0);
        let is_branch = matches!(after.flow, Flow::Branch(..));
        Gap {
            kinds: [
                mix(before.mnemonic, form),
                before.operation,
                mix(after.mnemonic, is_branch.into()),
            ],
            usual_cost: INSTRUCTION + BYTE * f64::from(after.length),
            end: after.address,
        }
    })
}

/// The factors by which kinds differ from the usual cost.
#[derive(Default)]
pub(super) struct Costs([FxHashMap<u64, f64>; KINDS]);

impl Costs {
    /// The counts have been multiplied by `factor`.
    pub(super) fn learn(
        program: &Program,
        sampled: &[(FunctionIndex, &FunctionCounts)],
        factor: f64,
    ) -> Self {
        let sampled_blocks = |&(function, counts): &(_, &FunctionCounts)| {
            let blocks = program.graph(function).map_or(Vec::new(), |it| it.blocks);
            let hits = |at| counts.hits.get(&at).map_or(0.0, |&it| weight(it) / factor);
            let spans = blocks.iter().map(|it| it.span).filter(|it| it.size() > 1);
            let spans = spans.filter(|it| counts.hits.range(it.start + 1..it.end).next().is_some());
            let with_hits = |gap: Gap| (hits(gap.end), gap);
            let rows = spans.map(|it| Vec::from_iter(gaps(&steps(program, it)).map(with_hits)));
            Vec::from_iter(rows.filter(|row| row.len() > 1))
        };
        let blocks: Vec<_> = sampled.par_iter().flat_map_iter(sampled_blocks).collect();
        let mut costs = Self::default();
        for kind in (0..KINDS).cycle().take(PASSES * KINDS) {
            let mut tallies = FxHashMap::<u64, (f64, f64)>::default();
            for block in &blocks {
                let samples: f64 = block.iter().map(|it| it.0).sum();
                let own = Vec::from_iter(block.iter().map(|it| costs.of_gap(&it.1)));
                let counted = samples.min(MAX_BLOCK_SAMPLES);
                let per_cost = counted / own.iter().sum::<f64>();
                for ((hits, gap), cost) in block.iter().zip(own).filter(|_| samples > 0.0) {
                    let (seen, expected) = tallies.entry(gap.kinds[kind]).or_default();
                    *seen += counted * hits / samples;
                    *expected += per_cost * cost / costs.factor(gap, kind);
                }
            }
            let ratio = |(seen, expected)| (seen + PRIOR_SAMPLES) / (expected + PRIOR_SAMPLES);
            costs.0[kind] = tallies.iter().map(|(&key, &it)| (key, ratio(it))).collect();
        }
        costs
    }

    fn factor(&self, gap: &Gap, kind: usize) -> f64 {
        self.0[kind].get(&gap.kinds[kind]).copied().unwrap_or(1.0)
    }

    fn of_gap(&self, gap: &Gap) -> f64 {
        (0..KINDS).fold(gap.usual_cost, |cost, kind| cost * self.factor(gap, kind))
    }

    pub(super) fn of_block(&self, steps: &[Step]) -> f64 {
        BLOCK + gaps(steps).map(|gap| self.of_gap(&gap)).sum::<f64>()
    }
}
