//! Walks the input and the new code in step.
//!
//! A pair of places *corresponds* if both programs do the same from there on. No-ops and direct
//! jumps are silent, so both sides first *settle*: they run on to an instruction that does
//! something. If the output has by then left for an old address, the input must settle there too.
//! Otherwise one of the `rules` must match the two instructions, and it names the next pairs.
//!
//! Each new instruction keeps the meaning that it was first given, so it is compared only once.

mod rules;
mod unwind;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::address_set::AddressSet;
use super::code::{Trail, silent_successor};
use super::edge::Edge;
use super::facts::Facts;
use super::mismatch::{self, Check, Mismatch, Pair, in_order};
use super::origin::Origin;
use super::unwinding::Unwinder;
use crate::base::ids::{Addr, Span};
use crate::x86::{self, Flow, Instruction};

/// Neighbouring roots mostly share a function, and so the FDEs that a task has decoded.
const ROOTS_PER_TASK: usize = 256;

pub(super) struct Walk<'a> {
    facts: &'a Facts<'a>,
    /// For each byte of new code that starts an instruction, `meaning_of` the input's; else 0.
    meanings: Vec<AtomicU32>,
    reached: AddressSet,
}

#[derive(Default)]
pub(super) struct Findings {
    pub(super) instructions: usize,
    /// Operands that differ in a way that only missing claims could explain.
    pub(super) guesses: Vec<Pair>,
    /// The instructions of inlined calls, with their callees'.
    pub(super) inlined: Vec<Origin>,
    /// The old addresses, other than those of traps and padding, that new code goes to.
    pub(super) exits: Vec<Addr>,
    undecided: Vec<Undecided>,
}

/// The landing pad of a silent instruction that could stand for several of the input's.
struct Undecided {
    new: Addr,
    candidates: SmallVec<[Addr; 2]>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(facts: &'a Facts<'a>) -> Self {
        let span = facts.programs.files.new_code;
        let meanings = (0..span.size() as usize).into_par_iter();
        Self {
            facts,
            meanings: meanings.map(|_| AtomicU32::new(0)).collect(),
            reached: AddressSet::new([span]),
        }
    }

    /// Whether it succeeds does not depend on the order of the roots, but what it finds wrong does.
    pub(super) fn run(&self, roots: &[Edge], in_parallel: bool) -> Check<Findings> {
        let task = |roots: &[Edge]| {
            let mut walker = Walker::new(self);
            mismatch::all(roots.iter().map(|&root| walker.explore(root)))?;
            Check::Ok(walker.findings)
        };
        let mut total = Findings::default();
        let (mut pads, mut decided) = (Vec::new(), FxHashSet::default());
        let mut roots = roots;
        while !roots.is_empty() {
            let findings: Vec<_> = match in_parallel {
                true => (roots.par_chunks(ROOTS_PER_TASK).map(task)).collect::<Check<_>>(),
                false => in_order(roots.chunks(ROOTS_PER_TASK).map(task).collect()),
            }?;
            pads.clear();
            for found in findings {
                total.instructions += found.instructions;
                total.guesses.extend(found.guesses);
                total.inlined.extend(found.inlined);
                total.exits.extend(found.exits);
                for pad in &found.undecided {
                    pads.extend(self.decide(pad)?);
                }
            }
            pads.sort_unstable();
            // A pad's own silent instructions may name it again.
            pads.retain(|pad| decided.insert(pad.to));
            roots = &pads;
        }
        Ok(total)
    }

    /// What is left to show of a pad. As a rule, the walk has come to it from a call by now.
    fn decide(&self, pad: &Undecided) -> Check<Option<Edge>> {
        let programs = self.facts.programs;
        let settled = programs.new_code.settle(pad.new)?;
        let known = settled.and_then(|new| Some(self.slot(new)?.load(Relaxed)));
        let edge = |old| Some(Edge::indirect(Pair::new(old, pad.new), None));
        for &old in &pad.candidates {
            if programs.old_code.settle(old)?.map(|it| self.meaning_of(it)) == known {
                let is_shown = known.is_some()
                    && self.reached.contains(pad.new)
                    && programs.old_code.has_endbr(old) == programs.new_code.has_endbr(pad.new);
                return Ok(if is_shown { None } else { edge(old) });
            }
        }
        // Or it is a mark of its own, and then a jump into a pad that the walk has come to.
        let mark = x86::ENDBR64.len() as u64;
        let behind = programs.new_code.settle(pad.new + mark)?;
        // Either may lead to a pad that stays in the old body.
        for &old in &pad.candidates {
            let is_marked = programs.old_code.has_endbr(old);
            let (from, reached) = if is_marked {
                (old + mark, behind)
            } else {
                (old, settled)
            };
            if reached.is_some() && programs.old_code.settle(from)? == reached {
                return Ok(edge(old));
            }
        }
        let known = behind.and_then(|new| Some(self.slot(new)?.load(Relaxed)));
        for &old in pad
            .candidates
            .iter()
            .filter(|it| programs.old_code.has_endbr(**it))
        {
            if (programs.old_code.settle(old + mark)?).map(|it| self.meaning_of(it)) == known {
                return Ok(edge(old));
            }
        }
        Ok(edge(pad.candidates[0]))
    }

    fn slot(&self, new: Addr) -> Option<&AtomicU32> {
        let offset = new - self.facts.programs.files.new_code.start;
        self.meanings.get(usize::try_from(offset).ok()?)
    }

    /// The input's code spans less than 4 GiB, so this tells its addresses apart.
    fn meaning_of(&self, old: Addr) -> u32 {
        (old - self.before_code()) as u32
    }

    fn before_code(&self) -> Addr {
        let first = self.facts.programs.old_code.spans().next();
        first.unwrap_or_default().start - 1
    }

    /// Each new instruction that has been given one.
    pub(super) fn meanings(&self) -> impl Iterator<Item = Origin> {
        let (old, new) = (self.before_code(), self.facts.programs.files.new_code.start);
        let all = self.meanings.iter().map(|it| it.load(Relaxed)).zip(0u64..);
        all.filter(|it| it.0 != 0)
            .map(move |(meaning, offset)| Origin {
                new: new + offset,
                return_address: None,
                old: old + u64::from(meaning),
            })
    }

    /// New code that no walk has come to.
    pub(super) fn unreached(&self) -> Vec<Span> {
        self.reached.absent()
    }
}

/// One thread's part of the walk.
pub(super) struct Walker<'a> {
    pub(super) facts: &'a Facts<'a>,
    pub(super) findings: Findings,
    walk: &'a Walk<'a>,
    pending: Vec<Edge>,
    pads: FxHashSet<Pair>,
    old_unwinder: Unwinder<'a, 'a>,
    new_unwinder: Unwinder<'a, 'a>,
    /// Every address in the first range unwinds like every address in the second.
    alike: (Span, Span),
    /// Reached, but not yet entered in the shared set.
    run: Span,
}

impl<'a> Walker<'a> {
    fn new(walk: &'a Walk<'a>) -> Self {
        let programs = walk.facts.programs;
        Self {
            facts: walk.facts,
            findings: Findings::default(),
            walk,
            pending: Vec::new(),
            pads: FxHashSet::default(),
            old_unwinder: Unwinder::new(programs.old_frames, Span::default()),
            new_unwinder: Unwinder::new(&programs.new_frames, programs.files.new_code),
            alike: Default::default(),
            run: Span::default(),
        }
    }

    /// Demands that a pair correspond.
    pub(super) fn require(&mut self, edge: Edge) {
        self.pending.push(edge);
    }

    /// Takes each pair once, since silent instructions at a pad may have that same pad.
    fn require_pad(&mut self, pads: Pair, from: Pair) {
        if self.pads.insert(pads) {
            self.require(Edge::indirect(pads, Some(from)));
        }
    }

    fn explore(&mut self, root: Edge) -> Check {
        // What an earlier root left behind when it failed would only fail in the same function.
        self.pending.clear();
        self.pending.push(root);
        while let Some(mut edge) = self.pending.pop() {
            self.follow(&mut edge).map_err(|mismatch| {
                let from = mismatch.from.or(edge.from);
                Box::new(Mismatch { from, ..*mismatch })
            })?;
        }
        self.walk.reached.insert(std::mem::take(&mut self.run));
        Ok(())
    }

    /// Goes on from `edge` for as long as the rules name a next pair, keeping `edge` up to date.
    fn follow(&mut self, edge: &mut Edge) -> Check {
        let programs = self.facts.programs;
        if edge.is_indirect
            && programs.old_code.has_endbr(edge.to.old)
            && !programs.new_code.has_endbr(edge.to.new)
        {
            return Err(edge.to.mismatch("an indirect target has lost its endbr64"));
        }
        // The branch, call, trap or last instruction of an FDE that an added jump may stand for.
        let mut previous = edge.from.filter(|_| !edge.is_indirect).map(|from| from.old);
        while !self.is_known(edge.to)
            && let Some((old, new)) = self.settle(edge.to, previous)?
            && self.give_meaning(&old, &new)?
        {
            let at = Pair::new(old.address, new.address);
            self.findings.instructions += 1;
            self.mark_reached(new.span());
            let next = rules::apply(self, &old, &new)?;
            self.compare_unwinding(&old, &new)?;
            let Some(next) = next else {
                break;
            };
            previous = (old.flow != Flow::Next || self.ends_its_frame(&old)).then_some(at.old);
            if previous.is_some() {
                edge.from = Some(at);
            }
            edge.to = self.pass_plain_copies(next);
            previous = previous.filter(|_| edge.to == next);
        }
        Ok(())
    }

    /// What `follow` would do, but quickly, for instructions that name no address, have the same bytes
    /// on both sides and are known to unwind alike. Gives the first pair that is not such.
    fn pass_plain_copies(&mut self, mut at: Pair) -> Pair {
        let (programs, (old, new)) = (self.facts.programs, self.alike);
        if !old.contains(at.old) || !new.contains(at.new) || !programs.text_relocations.is_empty() {
            return at;
        }
        // The last instruction of a frame is left to `follow`.
        let room = (old.end - at.old).min(new.end - at.new) - 1;
        let mut copies = programs.new_code.bytes(Span::sized(at.new, room));
        let (start, mut code) = (at.new, programs.old_code.decode_from(at.old));
        while let Some((address, bytes)) = code.next_plain()
            && let Some(copy) = copies.split_off(..bytes.len())
            && std::iter::zip(bytes, copy).all(|(old, new)| old == new)
            && let Some(slot) = self.walk.slot(at.new)
            && (slot.compare_exchange(0, self.walk.meaning_of(address), Relaxed, Relaxed)).is_ok()
        {
            self.findings.instructions += 1;
            at = Pair::new(at.old + bytes.len() as u64, at.new + bytes.len() as u64);
        }
        self.mark_reached(Span::new(start, at.new));
        at
    }

    /// Saves decoding the commonest pair: one that is settled, and that a walk has come to.
    fn is_known(&self, at: Pair) -> bool {
        let meaning = self.walk.slot(at.new).map_or(0, |slot| slot.load(Relaxed));
        meaning != 0 && self.walk.before_code() + u64::from(meaning) == at.old
    }

    /// The next instructions to compare, unless the pair is shown to correspond without.
    fn settle(
        &mut self,
        at: Pair,
        previous: Option<Addr>,
    ) -> Check<Option<(Instruction, Instruction)>> {
        let programs = self.facts.programs;
        let (mut address, mut trail) = (at.new, Trail::default());
        let new = loop {
            if !programs.files.new_code.contains(address) {
                return self.check_exit(Pair::new(at.old, address)).map(|()| None);
            }
            let new = programs.new_code.at(address);
            let new = new.ok_or_else(|| at.mismatch("the new code cannot be read"))?;
            let Some(next) = silent_successor(&new) else {
                break new;
            };
            if trail.comes_round(at, address)? {
                return match programs.old_code.settle(at.old)? {
                    Some(_) => Err(at.mismatch("the output's jumps go round for ever")),
                    None => Ok(None),
                };
            }
            self.mark_reached(new.span());
            self.check_silent(&new, at.old, previous)?;
            rules::prefetch(self, &new, at)?;
            address = next;
        };
        let mut old = programs.old_code.at(at.old);
        if let Some(next) = old.as_ref().and_then(silent_successor) {
            old = (programs.old_code.settle(next)?).and_then(|old| programs.old_code.at(old));
        }
        match old {
            Some(old) => Ok(Some((old, new))),
            None => Err(Pair::new(at.old, address).mismatch(format!(
                "the input runs no instruction here; the output has {}",
                programs.new_code.quote(address)
            ))),
        }
    }

    /// Old code does in the output what it does in the input, unless it is dead.
    fn check_exit(&mut self, at: Pair) -> Check {
        let code = self.facts.programs.old_code;
        if at.old != at.new && code.settle(at.old)? != code.settle(at.new)? {
            return Err(at.mismatch("control goes to places that do not correspond"));
        }
        if self.facts.patches.is_dead(at.new) {
            return Err(at.mismatch("control lands inside a patch"));
        }
        // Code that no FDE or symbol bounds may hold any number of functions.
        let inventory = self.facts.programs.inventory;
        let is_one_function = |it: Span| inventory.is_start(it.start) && inventory.is_end(it.end);
        if self.facts.copies.may_be_used_at(at.new)
            && inventory.extent(at.new).is_some_and(is_one_function)
            && code
                .at(at.new)
                .is_some_and(|it| !it.is_trap() && !it.is_padding())
        {
            self.findings.exits.push(at.new);
        }
        Ok(())
    }

    /// Returns whether the pair is new.
    fn give_meaning(&self, old: &Instruction, new: &Instruction) -> Check<bool> {
        let at = Pair::new(old.address, new.address);
        let slot = self.walk.slot(at.new);
        let slot = slot.ok_or_else(|| at.mismatch("the new code cannot be read"))?;
        let meaning = self.walk.meaning_of(at.old);
        match slot.compare_exchange(0, meaning, Relaxed, Relaxed) {
            Ok(_) => Ok(true),
            Err(known) if known == meaning => Ok(false),
            Err(known) => Err(at.mismatch(format!(
                "control goes to new code that stands for {} instead",
                self.walk.before_code() + u64::from(known)
            ))),
        }
    }

    pub(super) fn mark_reached(&mut self, span: Span) {
        if self.run.end != span.start {
            self.walk.reached.insert(self.run);
            self.run.start = span.start;
        }
        self.run.end = span.end;
    }
}
