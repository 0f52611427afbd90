//! From what was recorded on an output to what its input would have done.
//!
//! No-ops and direct jumps are *silent*: a layout adds and drops them. Every other instruction of the
//! output stands for one of the input's, which `verify` finds. A run of those shows which way each
//! of the input's branches went.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::model::Seam;
use crate::base::error::Result;
use crate::base::ids::{Addr, Span};
use crate::format::elf::Elf;
use crate::verify::{self, Origin};
use crate::x86::stack::{self, Step};
use crate::x86::{Decoder, Flow, Instruction};

/// Silent instructions that go on for longer are a loop.
const MAX_SILENT: usize = 256;
/// A longer run is two unrelated branches that an interrupt has spliced together.
const MAX_RUN_BYTES: u64 = 16 << 10;

/// A source and a target. `None` is a place outside the binary, or one that is not known.
pub(super) type Branch = (Option<Addr>, Option<Addr>);

pub(crate) struct Origins<'a> {
    input: &'a Elf<'a>,
    pub(super) output: &'a Elf<'a>,
    /// New instructions with the input's, sorted. The first of an inlined call has two: the call,
    /// and then its callee's.
    pairs: Vec<Origin>,
}

/// What [`Origins::branches`] has worked out so far, by a run's first address and its last branch.
pub(super) type Memo = FxHashMap<(Option<Addr>, Branch), Vec<Branch>>;

impl<'a> Origins<'a> {
    /// Fails unless `output` is a rewrite of `input`.
    pub(crate) fn find(input: &'a Elf<'a>, output: &'a Elf<'a>) -> Result<Self> {
        let pairs = verify::origins(input, output)?;
        Ok(Self {
            input,
            output,
            pairs,
        })
    }

    fn is_new(&self, address: Addr) -> bool {
        self.input.load_holding(Span::sized(address, 1)).is_none()
    }

    /// The input's instruction for a plain sample. A silent one counts as the one before it.
    pub(super) fn place(&self, address: Addr) -> Option<Addr> {
        if !self.is_new(address) {
            return Some(address);
        }
        let before = &self.pairs[..self.pairs.partition_point(|pair| pair.new <= address)];
        before.last().map(|pair| pair.old)
    }

    /// Where the output may have put another instruction before one than the input has. Sorted.
    pub(super) fn seams(&self) -> Vec<Seam> {
        let falls = |from: Addr, to: Addr| {
            let mut jumps = false;
            instruction(self.output, from).is_some_and(|it| {
                !matches!(it.flow, Flow::Return | Flow::IndirectJump)
                    && settle(self.output, it.end(), |_| jumps = true) == to
                    && !jumps
            })
        };
        let seam = |pair: &[Origin]| {
            let (before, after) = (pair[0], pair[1]);
            (after.old.0.wrapping_sub(before.old.0) != after.new - before.new).then(|| Seam {
                at: after.old,
                falls_from: falls(before.new, after.new).then_some(before.old),
            })
        };
        let mut seams: Vec<_> = self.pairs.par_windows(2).filter_map(seam).collect();
        seams.par_sort_unstable();
        seams
    }

    /// The input's instructions that one of the output's, which is not silent, stands for.
    fn meanings(&self, address: Addr) -> impl Iterator<Item = Origin> {
        let unmoved = (!self.is_new(address)).then_some(Origin {
            new: address,
            return_address: None,
            old: address,
        });
        let pairs = Span::sized(address, 1).select(&self.pairs, |pair| pair.new);
        // A side exit stands for nothing: the input made its call earlier.
        let is_exit = |it: &Origin| {
            it.return_address.is_some()
                && instruction(self.input, it.old).is_some_and(|it| it.is_call())
        };
        pairs
            .iter()
            .copied()
            .filter(move |it| !is_exit(it))
            .chain(unmoved)
    }

    /// The first from `address` on, past any side exit and the code that rebuilds its callee's frame.
    fn next_meaning(&self, mut address: Addr) -> Option<Origin> {
        for _ in 0..MAX_SILENT {
            address = settle(self.output, address, |_| ());
            if let Some(meaning) = self.meanings(address).next() {
                return Some(meaning);
            }
            address = match instruction(self.output, address)? {
                Instruction {
                    flow: Flow::Call(callee),
                    ..
                } => callee,
                other => other.end(),
            };
        }
        None
    }

    /// The branches that the input takes where the output takes these, oldest first.
    pub(super) fn branches(&self, taken: &[Branch], memo: &mut Memo) -> Vec<Branch> {
        let (mut result, mut first) = (Vec::new(), None);
        for &branch in taken {
            let known = memo.entry((first, branch));
            result.extend_from_slice(known.or_insert_with(|| self.run(first, branch)));
            first = branch.1;
        }
        result
    }

    /// The same for one straight run and the branch that ends it.
    fn run(&self, first: Option<Addr>, (last, went_to): Branch) -> Vec<Branch> {
        let mut steps = Vec::new();
        let mut result = Vec::new();
        if let Some(last) = last {
            let is_sound = |first: &Addr| *first <= last && last - *first < MAX_RUN_BYTES;
            let first = first.filter(is_sound).unwrap_or_else(|| {
                result.push((None, None));
                last
            });
            let code = Decoder::new(self.output.bytes_from(first), first, Span::default());
            let run = code.take_while(|it| it.address <= last);
            let working = run.filter(|it| silent_successor(it).is_none());
            steps.extend(working.flat_map(|it| self.meanings(it.address)));
            if steps.is_empty() {
                // The run before has already looked past these jumps.
                return result;
            }
        }
        let next = went_to.and_then(|to| self.next_meaning(to));
        let next = next.map(|next| next.old);
        for pair in steps.windows(2) {
            if !self.follow(pair[0], pair[1].old, &mut result) {
                result.push((None, None));
            }
        }
        let last = steps.last().copied();
        let is_direct =
            (last.zip(next)).is_some_and(|(from, to)| self.follow(from, to, &mut result));
        if !is_direct {
            let last = last.map(|last| last.old);
            let landing = went_to.and_then(|to| self.landing(last, to)).or(next);
            result.push((last, landing));
            if let Some(landing) = landing {
                settle(self.input, landing, |jump| result.push(jump));
            }
        }
        result
    }

    /// Where the input arrives, before any silent instruction, if an indirect branch or a return
    /// takes the output to `target`.
    fn landing(&self, source: Option<Addr>, target: Addr) -> Option<Addr> {
        if !self.is_new(target) {
            return Some(target);
        }
        let source = source.and_then(|source| instruction(self.input, source));
        let before = self
            .place(target - 1)
            .and_then(|it| instruction(self.input, it))?;
        let may_return = source.is_none_or(|it| it.flow == Flow::Return);
        (may_return && before.is_call()).then(|| before.end())
    }

    /// Adds the branches that lead from one of the input's instructions to the next that does
    /// anything. Returns whether the code shows such a way.
    fn follow(&self, from: Origin, to: Addr, result: &mut Vec<Branch>) -> bool {
        let Some(source) = instruction(self.input, from.old) else {
            return false;
        };
        let (way_on, target) = match source.flow {
            Flow::Branch(_, target) => (Some(source.end()), Some(target)),
            Flow::Call(target) => (None, Some(target)),
            Flow::IndirectCall | Flow::IndirectJump | Flow::Return => (None, None),
            _ => (Some(source.end()), None),
        };
        let is_return = |at| instruction(self.input, at).is_some_and(|it| it.flow == Flow::Return);
        let start = result.len();
        for way in way_on.into_iter().chain(target) {
            result.extend((Some(way) != way_on).then_some((Some(from.old), Some(way))));
            let mut reached = settle(self.input, way, |jump| result.push(jump));
            // Nothing stands for the work on the frame of inlined code, nor for its `ret`.
            for _ in (0..MAX_SILENT).filter(|_| from.return_address.is_some() || source.is_call()) {
                let Some(next) = self.behind_frame_work(reached).filter(|_| reached != to) else {
                    break;
                };
                reached = settle(self.input, next, |jump| result.push(jump));
            }
            if let Some(back) = from.return_address.filter(|_| is_return(reached)) {
                result.push((Some(reached), Some(back)));
                reached = settle(self.input, back, |jump| result.push(jump));
            }
            if reached == to {
                return true;
            }
            result.truncate(start);
        }
        false
    }

    fn behind_frame_work(&self, address: Addr) -> Option<Addr> {
        let span = instruction(self.input, address)?.span();
        let steps = stack::steps(self.input.bytes(span)?)?;
        (!matches!(steps.first()?.1, Step::Plain(_) | Step::Return)).then_some(span.end)
    }
}

fn instruction(file: &Elf<'_>, address: Addr) -> Option<Instruction> {
    Decoder::new(file.bytes_from(address), address, Span::default()).next()
}

fn silent_successor(instruction: &Instruction) -> Option<Addr> {
    match instruction.flow {
        Flow::Nop => Some(instruction.end()),
        Flow::Branch(None, target) => Some(target),
        _ => None,
    }
}

/// The first instruction from `address` on that is not silent.
fn settle(file: &Elf<'_>, mut address: Addr, mut on_jump: impl FnMut(Branch)) -> Addr {
    for _ in 0..MAX_SILENT {
        let step =
            instruction(file, address).and_then(|it| Some((it.flow, silent_successor(&it)?)));
        let Some((flow, next)) = step else {
            break;
        };
        if flow != Flow::Nop {
            on_jump((Some(address), Some(next)));
        }
        address = next;
    }
    address
}
