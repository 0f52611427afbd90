//! What one instruction does with a followed value that is among its operands.

use super::origins::Root;
use super::{Exit, Fact, Follower};
use crate::base::ids::Addr;
use crate::recover::permits::finding::Use;
use crate::recover::permits::place::{Base, Path, Place, Subject, Value};
use crate::x86::effects::{Gpr, Memory, Operand};
use crate::x86::operation::{Kind, Operation, VectorMove};

/// A pointer that is further from the value than this is one to some other object.
const LARGEST_OBJECT: i64 = 512;

impl Follower<'_> {
    /// A vector register is followed only through the moves that come straight after one another.
    pub(super) fn step_vector(&mut self, operation: &Operation, own: u8) -> bool {
        let Fact { place, value, .. } = self.fact;
        let (Kind::Vector(moved), Some((offset, rest))) = (operation.kind, place.path.split())
        else {
            return !matches!(
                operation.kind,
                Kind::Other | Kind::Call | Kind::Jump | Kind::Branch | Kind::Return | Kind::Stop
            );
        };
        if moved.from == Some(own) && offset < moved.size.into() {
            self.move_lane(operation, moved, offset, (rest, value));
        }
        moved.to != Some(own) || moved.is_high && offset == 0
    }

    /// `held` is the word at `offset` in what is moved.
    fn move_lane(
        &mut self,
        operation: &Operation,
        moved: VectorMove,
        offset: i64,
        held: (Path, Value),
    ) {
        match (moved.to, operation.first) {
            (Some(to), _) => {
                if let Some(path) = held.0.behind(offset + if moved.is_high { 8 } else { 0 }) {
                    let place = Place {
                        base: Base::Vector(to),
                        path,
                    };
                    self.reach(operation.end, place, held.1, self.frame);
                }
            }
            (None, Some(Operand::Memory(memory))) => {
                let displacement = memory.displacement.wrapping_add(offset);
                self.write(
                    operation,
                    Some(Operand::Memory(Memory {
                        displacement,
                        ..memory
                    })),
                    Some(held),
                );
            }
            (None, register) => self.write(operation, register, Some(held)),
        }
    }

    /// Notes what an instruction that names the base does. Returns whether the fact survives it.
    pub(super) fn use_in(&mut self, operation: &Operation) -> bool {
        let Fact { place, value, .. } = self.fact;
        let (first, second) = (operation.first, operation.second);
        let located = operation.memory().and_then(|memory| place.locate(memory));
        if let (Some((offset, has_index)), Value::Code(..) | Value::CodeFromGot(_)) =
            (located, value)
            && place.path.is_empty()
            && operation.kind != Kind::LoadAddress
            && let read @ Value::Code(_, offset) = value.indexed(has_index).plus(Some(offset))
        {
            let width = operation.width;
            self.note(read, Use::Read { offset, width });
        }
        let [one, other] = [first, second].map(|it| self.held_by(it?, operation));
        let constant = match second {
            Some(Operand::Constant(it)) if other.is_none() => Some(it as i64),
            _ => None,
        };
        let whole = || {
            [one, other]
                .into_iter()
                .flatten()
                .filter(|it| it.0.is_empty())
        };
        match operation.kind {
            Kind::Copy | Kind::ConditionalCopy | Kind::SignExtend => {
                self.write(operation, first, other);
            }
            Kind::Vector(moved) => {
                for offset in (0..moved.size.into()).step_by(8) {
                    let lane = match second {
                        Some(Operand::Memory(memory)) => self.loaded_from(memory, offset, 8),
                        _ => other,
                    };
                    if let Some(held) = lane.filter(|it| matches!(it.1, Value::Code(..))) {
                        self.move_lane(operation, moved, offset, held);
                    }
                }
            }
            Kind::LoadAddress => {
                if let Some((offset, has_index)) = located {
                    let mut sum = Some((place.path, value));
                    if has_index {
                        sum = sum.and_then(|it| self.add(it, None));
                    }
                    let sum = sum.and_then(|it| self.add(it, Some(offset)));
                    self.write(operation, first, sum);
                }
            }
            Kind::Add | Kind::Subtract => {
                let sign = if operation.kind == Kind::Add { 1 } else { -1 };
                let amount = second
                    .map_or(Some(1), |_| constant)
                    .map(|it| it.wrapping_mul(sign));
                if let Some(held) = one.filter(|_| place.base == Base::Register(Gpr::RSP))
                    && first.is_some_and(|it| place.is_base(it))
                {
                    return amount.is_some_and(|amount| self.rebase(held.0, amount));
                } else if sign < 0 && amount.is_none() {
                    // Unoptimised code subtracts to test for equality.
                    let uses: &[Use] = match self.code.asks_for_order(operation.end) {
                        Some(false) => &[Use::Compared, Use::Scrambled],
                        _ => &[Use::Ordered],
                    };
                    whole().for_each(|it| uses.iter().for_each(|&how| self.note(it.1, how)));
                } else {
                    let sum = one.or(other).and_then(|held| self.add(held, amount));
                    self.write(operation, first, sum);
                }
            }
            Kind::Test if constant == Some(1) => self.is_tagged |= whole().count() > 0,
            // An address keeps its alignment, and with it the room for a tag.
            Kind::Mask
                if whole().count() > 0 && constant.is_some_and(|it| (-16..16).contains(&it)) =>
            {
                return true;
            }
            Kind::Mask | Kind::Scramble => whole().for_each(|it| self.note(it.1, Use::Scrambled)),
            Kind::Derive => (other.into_iter().filter(|it| it.0.is_empty()))
                .for_each(|it| self.note(it.1, Use::Scrambled)),
            // Values near zero stand for "none" or "default".
            Kind::Compare
                if whole().count() > 0 && constant.is_none_or(|it| it.unsigned_abs() > 4096) =>
            {
                let how = match self.code.asks_for_order(operation.end) {
                    Some(true) => Use::Ordered,
                    _ => Use::Compared,
                };
                whole().for_each(|it| self.note(it.1, how));
            }
            Kind::Push => {
                if let Some((path, value)) = one
                    && let Some(path) = path.behind(0)
                {
                    self.reach(
                        operation.end,
                        Place::register(Gpr::RSP, path),
                        value,
                        self.frame,
                    );
                }
            }
            Kind::Call | Kind::Jump => {
                if let Some((path, Value::Code(Subject::Address(callee), Some(0)))) = one
                    && path.is_empty()
                    && operation.kind == Kind::Call
                {
                    self.trail.calls.push((callee, operation.end));
                }
                self.is_dispatch |= matches!(one, Some((_, Value::Distance(_))));
                if let Some((path, entered @ Value::Code(_, offset))) = one
                    && path.is_empty()
                    && offset != Some(0)
                {
                    self.note(entered, Use::EnteredAt(offset));
                }
            }
            Kind::Other if first.is_none() && matches!(second, Some(Operand::Register(_))) => {
                whole().for_each(|it| self.note(it.1, Use::Kept));
            }
            _ => {}
        }
        match first {
            Some(Operand::Memory(_)) => {
                let covers_word = |(start, has_index): (i64, bool)| {
                    let stored = start..start.saturating_add(operation.width.into());
                    !has_index && place.path.split().is_some_and(|it| stored.contains(&it.0))
                };
                let is_overwritten =
                    operation.overwrites_first() && located.is_some_and(covers_word);
                let is_callers = place.base != Base::Register(Gpr::RSP);
                if let Some(frame) = self.frame.filter(|_| is_overwritten && is_callers) {
                    self.overwriting_calls
                        .push(self.frames[frame as usize].call);
                }
                !is_overwritten
            }
            _ => !(operation.overwrites_first() && first.is_some_and(|it| place.is_base(it))),
        }
    }

    /// The path from an operand's value to the followed one, and what that is.
    fn held_by(&self, operand: Operand, operation: &Operation) -> Option<(Path, Value)> {
        let Fact { place, value, .. } = self.fact;
        match operand {
            Operand::Memory(memory) => self.loaded_from(memory, 0, operation.width),
            _ => place.is_base(operand).then_some((place.path, value)),
        }
    }

    /// The same for the bytes at `lane` from an operand in memory.
    fn loaded_from(&self, memory: Memory, lane: i64, width: u8) -> Option<(Path, Value)> {
        let Fact { place, value, .. } = self.fact;
        let (offset, has_index) = place.locate(memory)?;
        let offset = offset.wrapping_add(lane);
        if let Some((own, rest)) = place.path.split() {
            return (own == offset).then_some((rest, value));
        }
        let element = value.indexed(has_index).plus(Some(offset));
        let Value::Table { address, has_index } = element else {
            return None;
        };
        let loaded = match width {
            8 => self.loaded.value_at(address, has_index)?,
            4 if self.loaded.is_distance_to_code(address) => Value::Distance(address),
            _ => return None,
        };
        Some((Path::default(), loaded))
    }

    fn add(&mut self, (path, value): (Path, Value), amount: Option<i64>) -> Option<(Path, Value)> {
        if let Some((offset, rest)) = path.split() {
            return Some((
                rest.behind(offset.wrapping_sub(amount.unwrap_or(0)))?,
                value,
            ));
        }
        match (value, value.plus(amount)) {
            _ if amount == Some(0) => {}
            (Value::CodeFromGot(_), _) => {}
            (Value::Distance(_), _)
                if amount.is_none_or(|it| self.loaded.is_absolute(Addr(it as u64))) =>
            {
                self.note(value, Use::Distances);
            }
            (_, Value::Code(_, offset)) => self.note(value, Use::Offset(offset)),
            _ => {}
        }
        Some((path, value.plus(amount)))
    }

    fn write(&mut self, operation: &Operation, to: Option<Operand>, held: Option<(Path, Value)>) {
        let Some((path, value)) = held else {
            return;
        };
        let is_narrow = match self.program.image.file.is_fixed_address() {
            true => operation.width < 4,
            false => operation.width < 8 && operation.kind != Kind::LoadAddress,
        };
        if is_narrow && !matches!(value, Value::Distance(_)) {
            if path.is_empty() {
                self.note(value, Use::Scrambled);
            }
            return;
        }
        // A return address is stored by every unwinder, which then reads the code of signal frames.
        let is_return = matches!(value, Value::Code(Subject::ReturnAddress, _));
        match to {
            Some(Operand::Register(register)) => {
                let is_in_object = |(offset, _)| {
                    !is_return && (-LARGEST_OBJECT / 8..LARGEST_OBJECT).contains(&offset)
                };
                if path.split().is_none_or(is_in_object) || register.is_for_the_stack() {
                    self.reach(
                        operation.end,
                        Place::register(register, path),
                        value,
                        self.frame,
                    );
                }
            }
            Some(Operand::Memory(memory)) => {
                let is_local = memory.base.is_some_and(Gpr::is_for_the_stack);
                if !is_local && path.is_empty() {
                    self.note(value, Use::Kept);
                }
                if is_local || !is_return && !matches!(value, Value::Distance(_)) {
                    self.store(operation, memory, path, value);
                }
            }
            _ => {}
        }
    }

    fn store(&mut self, operation: &Operation, memory: Memory, path: Path, value: Value) {
        let address = Addr(memory.displacement as u64);
        if memory.base.is_none() || self.loaded.is_absolute(address) {
            return self
                .trail
                .exits
                .push((Exit::Variable(address), path, value));
        }
        // Each constructor stores the address of a vtable.
        let is_table = value.table().is_some();
        let Some(base) = (memory.base).filter(|base| !is_table || base.is_for_the_stack()) else {
            return;
        };
        if let Some(field) = path.behind(memory.displacement) {
            let place = Place::register(base, field);
            self.reach(operation.end, place, value, self.frame);
        }
        self.store_through_aliases(operation, memory, path, value);
    }

    /// The object was there before the value, so other registers and words may already point at it.
    fn store_through_aliases(
        &mut self,
        store: &Operation,
        memory: Memory,
        path: Path,
        value: Value,
    ) {
        self.origins
            .go_to(self.fact.at, memory.base, &mut self.code);
        let origins = &self.origins;
        let word = origins.address_of(memory);
        if let Some(variable) = word.constant() {
            return self
                .trail
                .exits
                .push((Exit::Variable(variable), path, value));
        }
        let from = |pointer| {
            let distance = word.distance_from(pointer)?;
            path.behind(distance)
                .filter(|_| (0..LARGEST_OBJECT).contains(&distance))
        };
        let mut places = Vec::new();
        let mut variables = Vec::new();
        for register in Gpr::all().into_iter().filter(|&it| Some(it) != memory.base) {
            places.extend(from(origins.of(register)).map(|it| Place::register(register, it)));
        }
        if let Root::Variable(variable) = word.root {
            variables.extend(path.behind(word.offset).map(|it| (variable, it)));
        }
        for &(address, pointer) in origins.words() {
            let Some(field) = from(pointer) else {
                continue;
            };
            variables.extend(address.constant().map(|it| (it, field)));
            places.extend([Gpr::RBP, Gpr::RSP].into_iter().find_map(|stack| {
                let slot = address.distance_from(origins.of(stack))?;
                Some(Place::register(stack, field.behind(slot)?))
            }));
        }
        let exits = variables
            .into_iter()
            .map(|it| (Exit::Variable(it.0), it.1, value));
        self.trail.exits.extend(exits);
        for place in places {
            self.reach(store.end, place, value, self.frame);
        }
    }
}
