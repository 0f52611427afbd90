//! Following one value from one instruction to everything that is done with it: through registers,
//! the stack, fields and tables, into callees and back out of them.
//!
//! Only one value is known at a time, and no branch is decided, so this finds what *may* happen.
//! It ends where the value reaches a variable or a caller, from which `uses` goes on.

mod decoded;
mod operands;
mod origins;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use self::decoded::Decoded;
use self::origins::{Origins, Root};
use super::finding::{Finding, Use};
use super::loaded::Loaded;
use super::place::{Base, Path, Place, Subject, Value};
use crate::base::ids::{Addr, Span};
use crate::recover::Program;
use crate::x86::effects::{Gpr, Gprs, Memory, Operand};
use crate::x86::operation::{Kind, Operation};

/// A base may be set up long before its use. While a register holds it in the function where following
/// began, a step costs so many times less.
const HOISTED: u32 = 8;
/// A table gets few steps. If an address is copied out of it, it gets so many times as many.
const COPIED: u32 = 4;
/// How many calls deep a value is followed.
const DEEPEST: u8 = 4;

/// Where a value goes that is no instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Exit {
    Variable(Addr),
    /// The result of the function that holds this address.
    Result(Addr),
}

#[derive(Clone, Copy)]
pub(super) struct Fact {
    pub(super) at: Addr,
    pub(super) place: Place,
    pub(super) value: Value,
}

#[derive(Default, PartialEq)]
pub(super) struct Trail {
    pub(super) findings: Vec<Finding>,
    pub(super) exits: Vec<(Exit, Path, Value)>,
    /// The functions that are called through the value, each with the place that it returns to.
    pub(super) calls: Vec<(Addr, Addr)>,
}

/// A call that the value has been followed into.
#[derive(Clone, Copy)]
struct Frame {
    call: Addr,
    returns_to: Addr,
    caller: Option<u32>,
    depth: u8,
}

pub(super) struct Follower<'a> {
    program: &'a Program<'a>,
    loaded: &'a Loaded<'a>,
    code: Decoded<'a>,
    origins: Origins<'a>,
    pending: VecDeque<(Fact, Option<u32>)>,
    seen: FxHashMap<(Addr, Place, Value), Value>,
    frames: Vec<Frame>,
    /// The outermost calls in which the word that holds the value is overwritten.
    overwriting_calls: Vec<Addr>,
    /// Whether the low bit was tested, which tells a member function from an offset in a vtable.
    is_tagged: bool,
    /// Whether a distance went into a jump, which makes its table a jump table.
    is_dispatch: bool,
    trail: Trail,
    /// Those of the step that is being made.
    start: Addr,
    fact: Fact,
    frame: Option<u32>,
}

impl<'a> Follower<'a> {
    pub(super) fn new(program: &'a Program<'a>, loaded: &'a Loaded<'a>) -> Self {
        Self {
            program,
            loaded,
            code: Decoded::new(&program.image),
            origins: Origins::new(program, loaded),
            pending: VecDeque::new(),
            seen: FxHashMap::default(),
            frames: Vec::new(),
            overwriting_calls: Vec::new(),
            is_tagged: false,
            is_dispatch: false,
            trail: Trail::default(),
            start: Addr(0),
            fact: Fact {
                at: Addr(0),
                place: Place::register(Gpr::RAX, Path::default()),
                value: Value::Distance(Addr(0)),
            },
            frame: None,
        }
    }

    /// Looks at about `steps` instructions, the nearest first.
    pub(super) fn follow(&mut self, first: Fact, steps: u32) -> Trail {
        self.overwriting_calls.clear();
        let trail = self.walk(first, steps);
        // A stack slot is used again once its object is dead, often for a callee's result.
        match self.overwriting_calls.is_empty() || trail.findings.is_empty() {
            true => trail,
            false => self.walk(first, steps),
        }
    }

    fn walk(&mut self, first: Fact, steps: u32) -> Trail {
        self.pending.clear();
        self.seen.clear();
        self.frames.clear();
        (self.is_tagged, self.is_dispatch, self.start) = (false, false, first.at);
        self.pending.push_back((first, None));
        let mut budget = steps * HOISTED;
        let image = &self.program.image;
        let mut is_table = first.value.table().is_some_and(|it| !image.is_in_got(it));
        while let Some((fact, frame)) = self.pending.pop_front() {
            (self.fact, self.frame) = (fact, frame);
            let is_address = matches!(fact.value, Value::Code(Subject::Address(_), _));
            if is_table && is_address && frame.is_none() && !fact.place.path.is_empty() {
                (budget, is_table) = (budget * COPIED, false);
            }
            let is_hoisted = frame.is_none() && fact.place.path.is_empty();
            let cost = if is_hoisted { 1 } else { HOISTED };
            // Straight code needs no queue.
            while budget >= cost
                && let Some(operation) = self.code.at(self.fact.at)
            {
                budget -= cost;
                if !self.step(&operation) {
                    break;
                }
                self.fact.at = operation.end;
            }
        }
        if self.is_tagged {
            // An offset is read only once a table has been added to it. A check of alignment tests that bit too.
            let is_in_vtable = |it: &Finding| {
                matches!(
                    it.how,
                    Use::Read {
                        offset: None | Some(..0),
                        ..
                    } | Use::Offset(_)
                        | Use::EnteredAt(_)
                )
            };
            self.trail.findings.retain(|it| !is_in_vtable(it));
        }
        if self.is_dispatch {
            self.trail.findings.retain(|it| it.how != Use::Distances);
        }
        std::mem::take(&mut self.trail)
    }

    /// Returns whether the fact still holds at the next instruction, and control goes there.
    fn step(&mut self, operation: &Operation) -> bool {
        let Fact { place, .. } = self.fact;
        let names = |operand: Option<Operand>| match operand {
            Some(Operand::Memory(memory)) => place.locate(memory).is_some(),
            Some(other) => place.is_base(other),
            None => false,
        };
        let is_named = names(operation.first) || names(operation.second);
        let is_intact = matches!(operation.kind, Kind::Idle | Kind::Stop)
            || !is_named
            || self.use_in(operation);
        let base = match place.base {
            Base::Register(base) => base,
            Base::Vector(own) => return self.step_vector(operation, own),
            Base::Constant(_) => return false,
        };
        let is_whole = place.path.is_empty();
        match operation.kind {
            Kind::Push if base == Gpr::RSP => self.adjust_stack(-8),
            Kind::Pop if base == Gpr::RSP => self.pop(operation),
            Kind::String
                if is_whole
                    && [Gpr::RSI, Gpr::RDI].contains(&base)
                    && operation.clobbers.contains(base) =>
            {
                self.read_from()
            }
            Kind::Call | Kind::Jump if base == Gpr::RAX && self.is_hardened_return(operation) => {
                return self.leave(base);
            }
            Kind::Call => return self.call(operation, base),
            Kind::Jump => return self.transfer(operation.first, self.frame),
            Kind::Branch => {
                self.transfer(operation.first, self.frame);
                self.reach(operation.end, place, self.fact.value, self.frame);
                return false;
            }
            Kind::Return => return self.leave(base),
            Kind::Stop => return false,
            _ => {}
        }
        is_intact && !operation.clobbers.contains(base)
    }

    /// Against speculation, a return may be `pop`, `lfence` and a jump through that register, or a
    /// call of code that drops the return address and returns.
    fn is_hardened_return(&self, transfer: &Operation) -> bool {
        const DROP: [u8; 5] = [0x48, 0x8d, 0x64, 0x24, 0x08];
        let (image, here) = (&self.program.image, self.fact.at);
        match (transfer.kind, transfer.first) {
            (Kind::Jump, Some(Operand::Register(it))) if it != Gpr::RAX => {
                matches!(
                    image.bytes(Span::new(here - 4, here)),
                    [0x58..=0x5f, 0x0f, 0xae, 0xe8]
                )
            }
            (Kind::Call, Some(Operand::Constant(target))) if Addr(target) - here < 32 => {
                image.file.bytes_from(Addr(target)).starts_with(&DROP)
            }
            _ => false,
        }
    }

    fn adjust_stack(&mut self, amount: i64) {
        self.rebase(self.fact.place.path, amount);
    }

    /// Keeps the fact true when a constant is added to its base.
    fn rebase(&mut self, path: Path, amount: i64) -> bool {
        let moved =
            (path.split()).and_then(|(offset, rest)| rest.behind(offset.wrapping_sub(amount)));
        moved.inspect(|&it| self.fact.place.path = it).is_some()
    }

    fn pop(&mut self, operation: &Operation) {
        if let Some((0, rest)) = self.fact.place.path.split()
            && let Some(Operand::Register(register)) = operation.first
        {
            let place = Place::register(register, rest);
            self.reach(operation.end, place, self.fact.value, self.frame);
        }
        self.adjust_stack(8);
    }

    fn call(&mut self, operation: &Operation, base: Gpr) -> bool {
        let depth = self.frame.map_or(0, |it| self.frames[it as usize].depth);
        if Gpr::ARGUMENTS.contains(&base) && depth < DEEPEST {
            self.frames.push(Frame {
                call: self
                    .frame
                    .map_or(self.fact.at, |it| self.frames[it as usize].call),
                returns_to: operation.end,
                caller: self.frame,
                depth: depth + 1,
            });
            self.transfer(operation.first, Some(self.frames.len() as u32 - 1));
        }
        let callee = match operation.first {
            Some(Operand::Constant(callee)) => Some(Addr(callee)),
            _ => operation
                .memory()
                .map(|slot| Addr(slot.displacement as u64)),
        };
        let is_overwritten =
            !self.fact.place.path.is_empty() && self.overwriting_calls.contains(&self.fact.at);
        (!Gprs::CALLER_SAVED.contains(base) || callee.is_some_and(|it| self.spares(it, base)))
            && !is_overwritten
            && self.program.may_return(callee, operation.end)
    }

    /// A compiler that knows the callee keeps values in any register that this does not write.
    fn spares(&mut self, callee: Addr, register: Gpr) -> bool {
        const LARGEST: u64 = 1024;
        let program = self.program;
        let body = program.range_at(callee).map(|it| program.ranges[it].span);
        let Some(body) = body.filter(|it| register != Gpr::RAX && it.size() <= LARGEST) else {
            return false;
        };
        let mut at = callee;
        while at < body.end
            && let Some(operation) = self.code.at(at)
        {
            let is_first = matches!(operation.first, Some(Operand::Register(it)) if it == register);
            if is_first && operation.overwrites_first() || operation.clobbers.contains(register) {
                return false;
            }
            at = operation.end;
        }
        true
    }

    /// What a call or jump that is given the value goes to or through, if its function has set that up.
    fn resolve(&mut self, target: Operand) -> Option<Operand> {
        let place = self.fact.place;
        let is_argument = |it: &Gpr| place.base == Base::Register(*it);
        if !Gpr::ARGUMENTS.iter().any(is_argument) || place.is_base(target) {
            return None;
        }
        let slot = match target {
            Operand::Register(register) => {
                self.origins
                    .go_to(self.fact.at, Some(register), &mut self.code);
                let origin = self.origins.of(register);
                match (origin.root, origin.offset) {
                    (Root::Zero, callee) => return Some(Operand::Constant(callee as u64)),
                    (Root::Variable(slot), 0) => slot,
                    _ => return None,
                }
            }
            Operand::Memory(slot) if slot.base.and(self.loaded.far.got).is_some() => {
                self.origins.go_to(self.fact.at, slot.base, &mut self.code);
                self.origins.address_of(slot).constant()?
            }
            _ => return None,
        };
        Some(Operand::Memory(Memory {
            base: None,
            index: None,
            is_scaled: false,
            displacement: slot.0 as i64,
        }))
    }

    /// Goes on at the target of a call or jump. Gives `false`, as the next instruction is not it.
    fn transfer(&mut self, target: Option<Operand>, frame: Option<u32>) -> bool {
        let Fact { place, value, .. } = self.fact;
        let target = target.and_then(|it| self.resolve(it)).or(target);
        let target = match target {
            Some(Operand::Constant(target)) => Addr(target),
            Some(Operand::Memory(slot)) if slot.base.or(slot.index).is_none() => {
                let slot = Addr(slot.displacement as u64);
                let Some(own) = self.loaded.function_behind(slot) else {
                    self.hand_over(slot, frame);
                    return false;
                };
                own
            }
            _ => {
                if target.is_some_and(|it| !place.is_base(it)) {
                    self.hand_over(Addr(0), frame);
                }
                return false;
            }
        };
        self.reach(target, place, value, frame);
        false
    }

    fn hand_over(&mut self, slot: Addr, frame: Option<u32>) {
        let Fact { place, value, .. } = self.fact;
        let is_argument = |it: &Gpr| place == Place::register(*it, Path::default());
        if let Some(argument) = Gpr::ARGUMENTS.iter().position(is_argument) {
            let outer = std::mem::replace(&mut self.frame, frame);
            match self.loaded.reads_argument(slot, argument) {
                true => self.read_from(),
                false => self.note(value, Use::Handed),
            }
            if self.program.image.relocation_at(slot).is_some() {
                self.note(value, Use::Imported(argument as u8));
            }
            self.frame = outer;
        }
    }

    fn read_from(&mut self) {
        let (offset, width) = (None, 1);
        self.note(self.fact.value, Use::Read { offset, width });
    }

    fn leave(&mut self, base: Gpr) -> bool {
        let Fact { place, value, .. } = self.fact;
        match (self.frame.map(|it| self.frames[it as usize]), value) {
            (_, Value::Code(_, offset)) if base == Gpr::RSP && offset != Some(0) => {
                if place.path.split() == Some((0, Path::default())) {
                    self.note(value, Use::EnteredAt(offset));
                }
            }
            _ if base != Gpr::RAX => {}
            (Some(frame), _) => self.reach(frame.returns_to, place, value, frame.caller),
            (None, _) => {
                if place.path.is_empty() {
                    self.note(value, Use::Kept);
                }
                self.trail
                    .exits
                    .push((Exit::Result(self.start), place.path, value));
            }
        }
        false
    }

    /// A place that comes round with another offset is followed once more, with one that varies.
    fn reach(&mut self, at: Addr, place: Place, mut value: Value, frame: Option<u32>) {
        match self.seen.entry((at, place, value.sort())) {
            Entry::Vacant(free) => drop(free.insert(value)),
            Entry::Occupied(mut known) => {
                let varying = known.get().plus(None);
                if [value, varying].contains(known.get()) {
                    return;
                }
                value = varying;
                known.insert(varying);
            }
        }
        self.pending.push_back((Fact { at, place, value }, frame));
    }

    fn note(&mut self, value: Value, how: Use) {
        let subject = match (value, how) {
            (Value::Code(subject, _), _) => subject,
            (Value::Distance(table), Use::Distances) => Subject::Address(table),
            _ => return,
        };
        self.trail.findings.push(Finding {
            subject,
            how,
            site: self.fact.at,
            call: self.frame.map(|it| self.frames[it as usize].call),
        });
    }
}
