//! What the input does with an address once it is in a register: in that function and in those it calls.

use std::collections::VecDeque;

use iced_x86::{
    ConditionCode, FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register, RflagsBits,
};
use rustc_hash::FxHashSet;

use super::decode::{CALLEE_SAVED, Raw, goes_through_slot, overwrites};
use super::programs::Programs;
use crate::base::ids::{Addr, Span};

const MOST_STEPS: usize = 64;
const ARGUMENTS: [Register; 6] = [
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// So many bytes are read at this distance from it; `None` if that varies.
    Read(Option<i64>, u64),
    Sum,
    /// Control goes to a sum.
    Entered,
    Equality,
    Order,
    /// It is written to memory other than the stack.
    Stored,
}

/// A register that holds the address plus an offset, before the instruction at `at`.
#[derive(Clone, Copy)]
struct Holder {
    at: Addr,
    register: Register,
    offset: Option<i64>,
    /// Whether the GOT's address is still to be added, as in the large code model.
    lacks_got: bool,
}

pub(super) struct Tracer<'a> {
    programs: &'a Programs<'a>,
    factory: InstructionInfoFactory,
    pending: VecDeque<Holder>,
    seen: FxHashSet<(Addr, Register, bool)>,
    uses: Vec<Use>,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(programs: &'a Programs<'a>) -> Self {
        Self {
            programs,
            factory: InstructionInfoFactory::new(),
            pending: VecDeque::new(),
            seen: FxHashSet::default(),
            uses: Vec::new(),
        }
    }

    /// The uses of what the instruction at `start` takes or loads.
    pub(super) fn trace(&mut self, start: Addr) -> &[Use] {
        self.pending.clear();
        self.seen.clear();
        self.uses.clear();
        let raw = self.programs.old_code.raw(start);
        match raw.mnemonic() {
            Mnemonic::Mov
                if raw.op1_kind() == OpKind::Immediate64
                    && !self.programs.inventory.is_start(Addr(raw.immediate64()))
                    && !self.programs.files.input.is_fixed_address() =>
            {
                self.reach(Holder {
                    at: Addr(raw.next_ip()),
                    register: raw.op0_register(),
                    offset: Some(0),
                    lacks_got: true,
                });
            }
            Mnemonic::Mov | Mnemonic::Lea if raw.op0_kind() == OpKind::Register => {
                self.give(&raw, Some(0))
            }
            Mnemonic::Cmp => self.compare(&raw),
            _ => {}
        }
        for _ in 0..MOST_STEPS {
            let Some(holder) = self.pending.pop_front() else {
                break;
            };
            let raw = self.programs.old_code.raw(holder.at);
            let is_first = raw.op0_kind() == OpKind::Register
                && raw.op0_register().full_register() == holder.register;
            // The low bit tells a member function from an offset in a vtable.
            if is_first
                && matches!(raw.mnemonic(), Mnemonic::Test | Mnemonic::And)
                && raw.try_immediate(1).is_ok_and(|it| it == 1)
            {
                return &[];
            }
            match holder.lacks_got {
                true => self.add_got(&raw, holder.register),
                false => self.note_use(&raw, holder),
            }
            self.go_on(&raw, holder);
        }
        &self.uses
    }

    fn add_got(&mut self, raw: &Raw, distance: Register) {
        let is_sum =
            |pair: [Register; 2]| pair.contains(&distance) && !pair.contains(&Register::None);
        let offset = Some(raw.memory_displacement64() as i64);
        match raw.mnemonic() {
            Mnemonic::Add if is_sum([raw.op0_register(), raw.op1_register()]) => {
                self.give(raw, Some(0))
            }
            _ if !is_sum([raw.memory_base(), raw.memory_index()]) => {}
            Mnemonic::Lea => self.give(raw, offset),
            Mnemonic::Nop => {}
            _ => self
                .uses
                .push(Use::Read(offset, raw.memory_size().size() as u64)),
        }
    }

    fn note_use(&mut self, raw: &Raw, holder: Holder) {
        let is_operand = |index| {
            raw.op_kind(index) == OpKind::Register && raw.op_register(index) == holder.register
        };
        let plus = |amount: Option<i64>| Some(holder.offset?.wrapping_add(amount?));
        let constant = raw.try_immediate(1).ok().map(|it| it as i64);
        if raw.memory_base() == holder.register && raw.segment_prefix() == Register::None {
            let has_index = raw.memory_index() != Register::None;
            let offset = plus((!has_index).then_some(raw.memory_displacement64() as i64));
            match raw.mnemonic() {
                Mnemonic::Lea => self.give(raw, offset),
                Mnemonic::Mov
                | Mnemonic::Movzx
                | Mnemonic::Movsx
                | Mnemonic::Cmp
                | Mnemonic::Add
                | Mnemonic::Xor => {
                    self.uses
                        .push(Use::Read(offset, raw.memory_size().size() as u64));
                }
                _ => {}
            }
        }
        let is_in_register = raw.op0_kind() == OpKind::Register;
        match raw.mnemonic() {
            Mnemonic::Mov if is_operand(1) && is_in_register => self.give(raw, holder.offset),
            Mnemonic::Mov if is_operand(1) && raw.memory_base() == Register::RIP => {
                self.uses.push(Use::Stored)
            }
            Mnemonic::Add if is_in_register && (is_operand(0) || is_operand(1)) => {
                self.give(raw, plus(constant))
            }
            Mnemonic::Inc if is_operand(0) => self.give(raw, plus(Some(1))),
            Mnemonic::Sub if constant.is_none() && is_operand(0) != is_operand(1) => {
                // Unoptimised code subtracts to test for equality, and may first move something.
                let next = self.programs.old_code.raw(Addr(raw.next_ip()));
                let after = self.programs.old_code.raw(Addr(next.next_ip()));
                let is_asked = |it: Raw| it.condition_code() != ConditionCode::None;
                self.uses.push(if is_asked(next) || is_asked(after) {
                    Use::Sum
                } else {
                    Use::Order
                });
            }
            Mnemonic::Cmp if constant.is_none() && (is_operand(0) || is_operand(1)) => {
                self.compare(raw)
            }
            Mnemonic::Call | Mnemonic::Jmp if is_operand(0) && holder.offset != Some(0) => {
                self.uses.push(Use::Entered)
            }
            _ => {}
        }
    }

    fn go_on(&mut self, raw: &Raw, holder: Holder) {
        let go_to = |at| Holder {
            at: Addr(at),
            ..holder
        };
        match raw.flow_control() {
            FlowControl::Next
                if !overwrites(&mut self.factory, raw, holder.register)
                    && raw.mnemonic() != Mnemonic::Hlt =>
            {
                self.reach(go_to(raw.next_ip()));
            }
            FlowControl::ConditionalBranch => {
                self.reach(go_to(raw.near_branch64()));
                self.reach(go_to(raw.next_ip()));
            }
            FlowControl::UnconditionalBranch => self.reach(go_to(raw.near_branch64())),
            FlowControl::Call
                if CALLEE_SAVED.contains(&holder.register) && self.surely_returns(raw) =>
            {
                self.reach(go_to(raw.next_ip()));
            }
            FlowControl::Call if raw.is_call_near() && ARGUMENTS.contains(&holder.register) => {
                self.reach(go_to(raw.near_branch64()));
            }
            _ if goes_through_slot(raw)
                && self.takes_bytes(Addr(raw.memory_displacement64()), holder.register) =>
            {
                self.uses.push(Use::Read(None, 1));
            }
            _ => {}
        }
    }

    /// The instruction's result is the address plus `offset`.
    fn give(&mut self, raw: &Raw, offset: Option<i64>) {
        let register = raw.op0_register();
        let is_whole = register.is_gpr64()
            || register.is_gpr32() && self.programs.files.input.is_fixed_address();
        if is_whole && offset != Some(0) {
            self.uses.push(Use::Sum);
        }
        let (at, register) = (Addr(raw.next_ip()), register.full_register());
        // A pointer that has been stepped may be in a loop.
        let offset = offset.filter(|_| !self.seen.contains(&(at, register, false)));
        if is_whole {
            self.reach(Holder {
                at,
                register,
                offset,
                lacks_got: false,
            });
        }
    }

    fn reach(&mut self, holder: Holder) {
        if self
            .seen
            .insert((holder.at, holder.register, holder.lacks_got))
        {
            self.pending.push_back(holder);
        }
    }

    fn compare(&mut self, raw: &Raw) {
        let flags = self
            .programs
            .old_code
            .raw(Addr(raw.next_ip()))
            .rflags_read();
        self.uses.push(if flags & RflagsBits::CF != 0 {
            Use::Order
        } else {
            Use::Equality
        });
    }

    /// Whether the code behind a call uses its result. A landing pad would seem to.
    fn surely_returns(&mut self, call: &Raw) -> bool {
        let programs = self.programs;
        let mut next = *call;
        for _ in 0..6 {
            next = programs.old_code.raw(Addr(next.next_ip()));
            if next.mnemonic() == Mnemonic::Mov && next.op1_register() == Register::RAX {
                return (programs.old_frames.covering(Addr(call.ip())))
                    .is_some_and(|fde| fde.lsda.is_none() && fde.code.contains(Addr(next.ip())));
            } else if next.flow_control() != FlowControl::Next
                || overwrites(&mut self.factory, &next, Register::RAX)
            {
                break;
            }
        }
        false
    }

    /// Whether the import behind `slot` copies or compares what `register` points at.
    fn takes_bytes(&self, slot: Addr, register: Register) -> bool {
        let programs = self.programs;
        let relocation = Span::sized(slot, 1)
            .select(programs.relocations, |it| it.location)
            .first();
        let symbol =
            relocation.and_then(|it| programs.inventory.dynamic_symbols.get(it.symbol as usize));
        ARGUMENTS[..2].contains(&register)
            && symbol.is_some_and(|it| {
                !it.is_defined() && matches!(it.name, b"memcpy" | b"memmove" | b"memcmp" | b"bcmp")
            })
    }
}
