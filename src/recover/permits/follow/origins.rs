//! Where the other registers came from: which of them point into one object, and which hold a constant.
//!
//! A followed value knows only its own way. This reads what lies before an instruction in one pass, in
//! the order of the addresses, so it too tells what *may* hold.

use std::collections::BTreeMap;

use super::decoded::Decoded;
use crate::base::ids::{Addr, Span};
use crate::recover::Program;
use crate::recover::permits::loaded::Loaded;
use crate::x86::effects::{Gpr, Gprs, Memory, Operand};
use crate::x86::operation::{Kind, Operation};

/// Reading starts between one and two such stretches back, or else where the range does.
const LONG_STRETCH: u64 = 2048;
const SHORT_STRETCH: u64 = 128;
/// How many words of memory are remembered.
const MOST_WORDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Root {
    Zero,
    /// What this variable held.
    Variable(Addr),
    /// What a register held at the start.
    Earlier(Gpr),
    /// What the instruction that ends here left in a register.
    Made(Addr, Gpr),
}

/// A root plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub(super) root: Root,
    pub(super) offset: i64,
}

impl Origin {
    fn new(root: Root) -> Self {
        Self { root, offset: 0 }
    }

    fn plus(self, amount: i64) -> Self {
        let offset = self.offset.wrapping_add(amount);
        Self { offset, ..self }
    }

    pub(super) fn constant(self) -> Option<Addr> {
        (self.root == Root::Zero).then_some(Addr(self.offset as u64))
    }

    pub(super) fn distance_from(self, other: Self) -> Option<i64> {
        (self.root == other.root).then(|| self.offset.wrapping_sub(other.offset))
    }
}

type Registers = [Origin; Gpr::COUNT];

pub(super) struct Origins<'a> {
    program: &'a Program<'a>,
    loaded: &'a Loaded<'a>,
    /// What has been read. The next question is mostly about a later instruction of the same function.
    read: Span,
    registers: Registers,
    /// The registers at each branch whose target is still ahead.
    ahead: BTreeMap<Addr, Registers>,
    /// Variables and stack slots, each with what was stored in it.
    words: Vec<(Origin, Origin)>,
}

impl<'a> Origins<'a> {
    pub(super) fn new(program: &'a Program<'a>, loaded: &'a Loaded<'a>) -> Self {
        Self {
            program,
            loaded,
            read: Span::default(),
            registers: unknown(),
            ahead: BTreeMap::new(),
            words: Vec::new(),
        }
    }

    /// Makes the answers hold before the instruction at `here`. `wanted` is the register that matters most.
    pub(super) fn go_to(&mut self, here: Addr, wanted: Option<Gpr>, code: &mut Decoded<'_>) {
        let program = self.program;
        let first = match program.range_at(here) {
            Some(range) => program.ranges[range].span.start,
            None => (program.image.code_section_at(here)).map_or(here, |it| it.span.start),
        };
        let is_lasting =
            wanted.is_some_and(|it| it != Gpr::RSP && !Gprs::CALLER_SAVED.contains(it));
        // The larger code models set up constants early, and spill them.
        let stretch = match is_lasting || self.loaded.far.got.is_some() {
            true => LONG_STRETCH,
            false => SHORT_STRETCH,
        };
        // Decoding that starts inside an instruction falls into step within a few.
        let start = first + ((here - first) / stretch).saturating_sub(1) * stretch;
        if start != self.read.start || here < self.read.end {
            (self.read, self.registers) = (Span::new(start, start), unknown());
            self.ahead.clear();
            self.words.clear();
        }
        while self.read.end < here
            && let Some(operation) = code.at(self.read.end)
        {
            self.read.end = operation.end;
            self.apply(&operation);
        }
    }

    pub(super) fn of(&self, register: Gpr) -> Origin {
        self.registers[register.index()]
    }

    pub(super) fn words(&self) -> &[(Origin, Origin)] {
        &self.words
    }

    /// With an index, the first element stands for all.
    pub(super) fn address_of(&self, memory: Memory) -> Origin {
        let base = memory
            .base
            .map_or(Origin::new(Root::Zero), |it| self.of(it));
        let index = memory.index.filter(|_| !memory.is_scaled);
        (index.map_or(base, |it| self.sum(base, self.of(it)))).plus(memory.displacement)
    }

    /// The same, for what an unknown amount is added to.
    fn sum(&self, one: Origin, other: Origin) -> Origin {
        let (constant, rest) = match (one.constant(), other.constant()) {
            (Some(_), Some(_)) => return one.plus(other.offset),
            (Some(constant), None) => (constant, other),
            (None, Some(constant)) => (constant, one),
            (None, None) => return one,
        };
        let is_address = |it: &Addr| self.loaded.is_in_memory(*it);
        let from_got = self.loaded.far.got.map(|got| got + constant.0);
        match from_got
            .filter(is_address)
            .or(Some(constant).filter(is_address))
        {
            Some(address) if !self.is_on_stack(rest) => {
                Origin::new(Root::Zero).plus(address.0 as i64)
            }
            _ => rest.plus(constant.0 as i64),
        }
    }

    fn is_on_stack(&self, address: Origin) -> bool {
        [Gpr::RSP, Gpr::RBP]
            .iter()
            .any(|&it| self.of(it).root == address.root)
    }

    fn value_of(&self, operand: Operand, width: u8) -> Option<Origin> {
        match operand {
            Operand::Constant(it) => Some(Origin::new(Root::Zero).plus(it as i64)),
            Operand::Register(it) => {
                Some(self.of(it)).filter(|it| width == 8 || it.root == Root::Zero)
            }
            Operand::Memory(memory) if width == 8 => {
                let address = self.address_of(memory);
                let stored = self.words.iter().find(|it| it.0 == address);
                let variable = || Some(Origin::new(Root::Variable(address.constant()?)));
                stored.map(|it| it.1).or_else(variable)
            }
            Operand::Memory(_) => None,
        }
    }

    fn result_of(&self, operation: &Operation, own: Origin) -> Option<Origin> {
        let source = || self.value_of(operation.second?, operation.width);
        match operation.kind {
            Kind::Copy => source(),
            Kind::LoadAddress => Some(self.address_of(operation.memory()?)),
            Kind::Add => Some(self.sum(own, source()?)),
            Kind::Subtract => Some(own.plus((source()?.constant()?.0 as i64).wrapping_neg())),
            _ => None,
        }
    }

    fn apply(&mut self, operation: &Operation) {
        let made = |register| Origin::new(Root::Made(operation.end, register));
        let stack = Gpr::RSP.index();
        match (operation.kind, operation.first) {
            (Kind::Branch | Kind::Jump, Some(Operand::Constant(target)))
                if Span::sized(operation.end, 2 * LONG_STRETCH).contains(Addr(target)) =>
            {
                self.ahead.entry(Addr(target)).or_insert(self.registers);
            }
            (Kind::Push, _) => self.registers[stack] = self.registers[stack].plus(-8),
            (Kind::Pop, _) => self.registers[stack] = self.registers[stack].plus(8),
            _ => {}
        }
        match operation.first.filter(|_| operation.overwrites_first()) {
            Some(Operand::Register(to)) => {
                let result = self.result_of(operation, self.of(to));
                self.registers[to.index()] = result.unwrap_or(made(to));
            }
            Some(Operand::Memory(to)) => self.remember(operation, self.address_of(to)),
            _ => {}
        }
        let lost = match operation.kind {
            Kind::Call => Gprs::CALLER_SAVED,
            _ => operation.clobbers,
        };
        for register in lost.iter() {
            self.registers[register.index()] = made(register);
        }
        // A branch mostly leads round what is rare, such as a sanitizer's report, or on from an early return.
        if let Some(registers) = self.ahead.remove(&operation.end) {
            self.registers = registers;
        }
    }

    fn remember(&mut self, store: &Operation, address: Origin) {
        if address.root != Root::Zero && !self.is_on_stack(address) {
            return;
        }
        let source = store
            .second
            .filter(|_| store.kind == Kind::Copy && store.width == 8);
        let value = source.and_then(|it| self.value_of(it, 8));
        self.words.retain(|it| it.0 != address);
        if self.words.len() == MOST_WORDS {
            self.words.remove(0);
        }
        self.words.extend(value.map(|it| (address, it)));
    }
}

fn unknown() -> Registers {
    Gpr::all().map(|it| Origin::new(Root::Earlier(it)))
}
