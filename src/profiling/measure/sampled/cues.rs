//! What a branch has in common with others.
//!
//! Inlining, templates and macros repeat a test in many functions, and it mostly goes the same way in
//! all. Each has too few samples to show which, but together they have enough.

use smallvec::SmallVec;

use super::costs::Step;
use crate::recover::{BlockIndex, Continuation, Graph};
use crate::x86::digest::mix;
use crate::x86::{Condition, Flow};

/// How far one cue is expected to move the logarithm of a way's odds.
const WEAK: f32 = 0.5;
const USUAL: f32 = 0.7;
const STRONG: f32 = 1.05;
/// Until samples say otherwise, the compiler's fall-through is the likelier way.
pub(super) const TAKEN_SCORE: f32 = -0.4;

/// Ways that have the same cue share one part of their score.
#[derive(Clone, Copy)]
pub(super) struct Cue {
    pub(super) key: u64,
    pub(super) spread: f32,
}

/// An output's order is what an earlier profile knew.
pub(super) const JUMPS_IN_OUTPUT: Cue = Cue {
    key: 0,
    spread: STRONG,
};

/// Hashes of one block's code.
#[derive(Default)]
pub(super) struct Traits {
    /// The operations of its last instruction, of its last two and three, and of all.
    endings: [u64; 4],
    mnemonics: u64,
    last_mnemonic: u64,
    /// The mnemonics of its last four instructions, in order.
    cadence: u64,
    first_operation: Option<u64>,
    first_callee: Option<u64>,
    last_callee: Option<u64>,
    /// That of its last conditional branch.
    condition: u64,
}

impl Traits {
    pub(super) fn of(steps: &[Step]) -> Self {
        let is_work = |it: &&Step| !matches!(it.flow, Flow::Branch(..) | Flow::Nop);
        let backwards = || steps.iter().rev().filter(is_work);
        let ending = |length| {
            (backwards().take(length)).fold(0, |sum: u64, it| sum.wrapping_add(it.operation))
        };
        let mnemonics = || backwards().map(|it| it.mnemonic).filter(|&it| it != 0);
        let mut callees = steps.iter().filter_map(|it| match it.flow {
            Flow::Call(callee) => Some(callee.0),
            Flow::IndirectCall => Some(0),
            _ => None,
        });
        let condition = steps.iter().rev().find_map(|it| match it.flow {
            Flow::Branch(Some(Condition::Flags(code)), _) => Some(code.into()),
            _ => None,
        });
        Self {
            endings: [1, 2, 3, usize::MAX].map(ending),
            mnemonics: mnemonics().fold(0, u64::wrapping_add),
            last_mnemonic: mnemonics().next().unwrap_or(0),
            cadence: backwards().take(4).map(|it| it.mnemonic).fold(0, mix),
            first_operation: steps.iter().map(|it| it.operation).find(|&it| it != 0),
            first_callee: callees.clone().next(),
            last_callee: callees.rfind(|&it| it != 0),
            condition: condition.unwrap_or(16),
        }
    }
}

/// One function's blocks, as cues see them.
pub(super) struct Scene<'a> {
    pub(super) graph: &'a Graph<'a>,
    pub(super) traits: Vec<Traits>,
    pub(super) predecessors: Vec<SmallVec<[BlockIndex; 2]>>,
    /// Each block's place in reverse postorder.
    pub(super) ranks: Vec<u32>,
}

impl Scene<'_> {
    /// Adds the cues of a way out of `from`. `None` leaves the function.
    pub(super) fn add_cues(&self, from: BlockIndex, to: Option<BlockIndex>, cues: &mut Vec<Cue>) {
        let mut add = |kind, spread, facts: &[u64]| {
            let key = facts.iter().copied().fold(kind, mix);
            cues.push(Cue { key, spread });
        };
        let (source, here) = (&self.graph.blocks[from], &self.traits[from]);
        let Some(to) = to else {
            return add(0, WEAK, &[]);
        };
        let (target, there) = (&self.graph.blocks[to], &self.traits[to]);
        // Each handler of a threaded interpreter has its own jump to all the others.
        if source.has_indirect_jump {
            return add(1, 2.0 * STRONG, &[target.span.start.0]);
        }
        let is_taken = source.continuation != Continuation::FallsTo(to);
        let (taken, joins) = (is_taken.into(), (self.predecessors[to].len() > 1).into());
        // What holds on this way, whichever way round the compiler put the branch.
        let outcome = here.condition ^ u64::from(!is_taken);
        let (test, [last, two, three, all]) = (mix(outcome, here.last_mnemonic), here.endings);
        // Only the difference between the two ways matters, so one has the cues of the test.
        if outcome & 1 == 0 {
            add(2, WEAK, &[test]);
            add(3, USUAL, &[outcome, last]);
            add(4, USUAL, &[outcome, three]);
            add(5, USUAL, &[outcome, all]);
            add(6, USUAL, &[outcome, here.cadence]);
            if let Some(callee) = here.last_callee {
                add(7, STRONG, &[outcome, callee]);
            }
            if let [before] = self.predecessors[from][..] {
                add(8, USUAL, &[outcome, all, self.traits[before].endings[3]]);
            }
        }
        let goes_back = (self.ranks[to] <= self.ranks[from]).into();
        let (calls, leaves) = (there.first_callee.is_some().into(), target.leaves.into());
        add(9, WEAK, &[taken, goes_back, joins, calls, leaves]);
        add(10, USUAL, &[joins, there.endings[3]]);
        add(11, USUAL, &[test, joins, there.mnemonics]);
        add(12, USUAL, &[outcome, two, there.endings[3]]);
        if let Some(operation) = there.first_operation {
            add(13, WEAK, &[joins, operation]);
        }
        if let Some(callee) = there.first_callee {
            add(14, STRONG, &[joins, callee]);
        }
        if is_taken {
            let (start, end) = (source.span.end.0, target.span.start.0);
            let distance = end.abs_diff(start).leading_zeros().into();
            add(15, WEAK, &[]);
            add(16, WEAK, &[(end < start).into(), joins, distance]);
            if let Continuation::FallsTo(other) = source.continuation {
                let other = self.traits[other].mnemonics;
                add(17, USUAL, &[test, there.mnemonics, other]);
            }
        }
    }
}
