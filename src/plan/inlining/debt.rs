//! What a callee's inlined code has put off.
//!
//! Inlined code never moves the stack pointer. It leaves out each `push`, with its `pop`, and each move
//! into a register that was pushed; it reads the move's source instead. That is its *debt*, which is
//! paid only if control leaves for the callee's own code. A register that it must overwrite after all is
//! *spilt*: stored just where the callee would have pushed it, which is in the red zone.

use smallvec::SmallVec;

use crate::x86::Snippet;
use crate::x86::stack::{self, ARITHMETIC_FLAGS, Gpr, Gprs, RED_ZONE, Spills, Step, Uses, WORD};

/// No larger frame is left out, so that offsets cannot overflow.
const DEEPEST: u32 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Debt {
    /// How far the callee would have lowered the stack pointer.
    depth: u32,
    slots: SmallVec<[Slot; 7]>,
    /// The flags that the callee would have set by lowering it.
    stale_flags: u32,
}

/// A word that the callee would have pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Slot {
    register: Gpr,
    /// That behind its `push`.
    depth: u32,
    /// `None` once it is spilt. Until then the register keeps the word, and this says where the
    /// callee's value of the register is.
    value: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Value {
    Unchanged,
    In {
        register: Gpr,
        is_whole: bool,
    },
    /// The stack pointer at this depth.
    FramePointer(u32),
    /// Nowhere, which is harmless if it is only popped.
    Lost,
    /// A scratch register was overwritten, and the word with it. Often that only served alignment.
    Gone,
}

/// Why an instruction cannot be inlined as things stand.
#[derive(Clone, Copy, Debug)]
pub(super) enum Obstacle {
    MustSpill(Gpr),
    Impossible,
}

/// What is inlined for one instruction.
pub(super) enum Written {
    Same,
    Nothing,
    Instead(Snippet),
}

type Result<T> = std::result::Result<T, Obstacle>;

fn demand(condition: bool) -> Result<()> {
    condition.then_some(()).ok_or(Obstacle::Impossible)
}

impl Debt {
    /// Takes the next instruction, which has the bytes `code`. Registers in `spilt` are spilt when pushed.
    pub(super) fn step(&mut self, step: Step, code: &[u8], spilt: Gprs) -> Result<Written> {
        match step {
            Step::Push(register) => self.push(register, spilt.has(register)),
            Step::Pop(register) => self.pop(register),
            Step::Lower(bytes) => self.lower(bytes),
            Step::SetFramePointer => {
                let depth = self.depth;
                let value = self.value_mut(Gpr::RBP).ok_or(Obstacle::Impossible)?;
                *value = Value::FramePointer(depth);
                Ok(Written::Nothing)
            }
            Step::Move { to, from, is_whole } => self.copy(to, from, is_whole, code),
            Step::Marker => Ok(Written::Nothing),
            Step::Return => demand(self.depth == 0).map(|()| Written::Same),
            Step::Plain(uses) => self.plain(uses, code),
        }
    }

    fn push(&mut self, register: Gpr, is_spilt: bool) -> Result<Written> {
        self.depth += WORD;
        let (depth, is_first) = (self.depth, self.slot(register).is_none());
        demand(is_first && depth + WORD <= RED_ZONE)?;
        let value = (!is_spilt).then_some(Value::Unchanged);
        self.slots.push(Slot {
            register,
            depth,
            value,
        });
        Ok(match is_spilt {
            true => self.access(stack::store, register, depth),
            false => Written::Nothing,
        })
    }

    fn pop(&mut self, register: Gpr) -> Result<Written> {
        let slot = self.slots.pop().ok_or(Obstacle::Impossible)?;
        let is_own = slot.register == register;
        demand(slot.depth == self.depth && (is_own || !slot.register.is_callee_saved()))?;
        self.depth -= WORD;
        match slot.value {
            None => {
                demand(is_own || !register.is_callee_saved())?;
                self.overwrite(Gprs::default().with(register))?;
                Ok(self.access(stack::load, register, slot.depth))
            }
            Some(value) if is_own && value != Value::Gone => Ok(Written::Nothing),
            Some(_) => Err(Obstacle::MustSpill(slot.register)),
        }
    }

    fn access(
        &self,
        write: fn(&mut SmallVec<[u8; 16]>, Gpr, u32),
        register: Gpr,
        depth: u32,
    ) -> Written {
        let mut code = Snippet::default();
        // No return address lies in between.
        write(&mut code.bytes, register, depth + WORD);
        code.spills.push((code.bytes.len() as u32, self.spills()));
        Written::Instead(code)
    }

    fn lower(&mut self, bytes: i32) -> Result<Written> {
        let depth = self.depth.checked_add_signed(bytes);
        self.depth =
            (depth.filter(|&it| it <= DEEPEST && it % WORD == 0)).ok_or(Obstacle::Impossible)?;
        while let Some(slot) = self.slots.last().filter(|it| it.depth > self.depth) {
            demand(!slot.register.is_callee_saved())?;
            self.slots.pop();
        }
        self.stale_flags = ARITHMETIC_FLAGS;
        Ok(Written::Nothing)
    }

    fn copy(&mut self, to: Gpr, from: Gpr, is_whole: bool, code: &[u8]) -> Result<Written> {
        if !to.is_callee_saved() || self.value(to).is_none() {
            let none = Gprs::default();
            let (reads, writes) = (none.with(from), none.with(to));
            return self.plain(
                Uses {
                    reads,
                    writes,
                    ..Uses::default()
                },
                code,
            );
        }
        // Paying the debt must not overwrite a source, so none is a register that may come to be owed.
        let is_spilt = self.slot(from).is_some_and(|it| it.value.is_none());
        let value = match self.value(from) {
            Some(Value::In {
                register,
                is_whole: was_whole,
            }) => Value::In {
                register,
                is_whole: is_whole && was_whole,
            },
            _ if is_spilt || !from.is_callee_saved() => Value::In {
                register: from,
                is_whole,
            },
            _ => return Err(Obstacle::MustSpill(to)),
        };
        *self.value_mut(to).ok_or(Obstacle::Impossible)? = value;
        Ok(Written::Nothing)
    }

    fn plain(&mut self, uses: Uses, code: &[u8]) -> Result<Written> {
        demand(uses.reads_flags & self.stale_flags == 0)?;
        self.stale_flags &= !uses.writes_flags;
        let mut changed: Option<SmallVec<[u8; 16]>> = None;
        for slot in self.slots.iter().filter(|it| uses.reads.has(it.register)) {
            let must_spill = Obstacle::MustSpill(slot.register);
            match slot.value {
                None | Some(Value::Unchanged | Value::Gone) => {}
                Some(Value::In { register, is_whole }) => {
                    let code = changed.as_deref().unwrap_or(code);
                    changed = Some(
                        stack::substituted(code, slot.register, register, is_whole)
                            .ok_or(must_spill)?,
                    );
                }
                Some(Value::Lost) => return Err(must_spill),
                Some(Value::FramePointer(_)) => return Err(Obstacle::Impossible),
            }
        }
        self.overwrite(uses.writes)?;
        Ok(changed.map_or(Written::Same, |bytes| {
            Written::Instead(Snippet {
                bytes,
                ..Snippet::default()
            })
        }))
    }

    fn overwrite(&mut self, registers: Gprs) -> Result<()> {
        for slot in &mut self.slots {
            match slot.value {
                None => {}
                Some(_) if registers.has(slot.register) => match slot.register.is_callee_saved() {
                    true => return Err(Obstacle::MustSpill(slot.register)),
                    false => slot.value = Some(Value::Gone),
                },
                Some(Value::In { register, .. }) if registers.has(register) => {
                    slot.value = Some(Value::Lost)
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Makes it hold for a way that arrives with `other` too. Returns whether that changed it.
    pub(super) fn merge(&mut self, other: &Self) -> Result<bool> {
        let place = |it: &Slot| (it.register, it.depth);
        demand(
            self.depth == other.depth
                && self
                    .slots
                    .iter()
                    .map(place)
                    .eq(other.slots.iter().map(place)),
        )?;
        let before = self.clone();
        self.stale_flags |= other.stale_flags;
        for (own, other) in self.slots.iter_mut().zip(&other.slots) {
            if own.value != other.value {
                own.value = Some(if own.register.is_callee_saved() {
                    Value::Lost
                } else {
                    Value::Gone
                });
            }
        }
        Ok(*self != before)
    }

    pub(super) fn stale_flags(&self) -> u32 {
        self.stale_flags
    }

    pub(super) fn is_none(&self) -> bool {
        self.depth == 0
    }

    /// `others`, and the registers that do not hold the callee's values.
    pub(super) fn displaced(&self, others: Gprs) -> Gprs {
        let slots = self
            .slots
            .iter()
            .filter(|it| !matches!(it.value, None | Some(Value::Unchanged | Value::Gone)));
        slots.fold(others, |all, it| all.with(it.register))
    }

    /// Counted from the caller's stack pointer.
    pub(super) fn spills(&self) -> Spills {
        self.spilt(WORD)
    }

    fn spilt(&self, shift: u32) -> Spills {
        let slots = self.slots.iter().filter(|it| it.value.is_none());
        slots.fold(Spills::default(), |all, it| {
            all.with(it.register, it.depth + shift)
        })
    }

    /// The code that pays it, once the return address is pushed, and how many instructions that has.
    pub(super) fn payment(&self) -> Result<(Snippet, u32)> {
        demand(self.stale_flags == 0)?;
        let (mut code, mut instructions) = (Snippet::default(), 0);
        if self.is_none() {
            return Ok((code, instructions));
        }
        let mut spills = self.spilt(0);
        code.spills.push((0, spills));
        for slot in self.slots.iter().filter(|it| it.value.is_some()) {
            stack::store(&mut code.bytes, slot.register, slot.depth);
            spills = spills.with(slot.register, slot.depth);
            code.spills.push((code.bytes.len() as u32, spills));
            instructions += 1;
        }
        for slot in &self.slots {
            match slot.value {
                None | Some(Value::Unchanged) => continue,
                Some(Value::In { register, is_whole }) => {
                    stack::copy(&mut code.bytes, slot.register, register, is_whole)
                }
                Some(Value::FramePointer(depth)) => {
                    stack::point(&mut code.bytes, slot.register, depth)
                }
                Some(Value::Lost | Value::Gone) => return Err(Obstacle::MustSpill(slot.register)),
            }
            instructions += 1;
        }
        stack::point(&mut code.bytes, Gpr::RSP, self.depth);
        code.spills
            .push((code.bytes.len() as u32, Spills::default()));
        Ok((code, instructions + 1))
    }

    fn slot(&self, register: Gpr) -> Option<&Slot> {
        self.slots.iter().find(|it| it.register == register)
    }

    fn value(&self, register: Gpr) -> Option<Value> {
        self.slot(register)?.value
    }

    fn value_mut(&mut self, register: Gpr) -> Option<&mut Value> {
        let slot = self.slots.iter_mut().find(|it| it.register == register)?;
        slot.value.as_mut()
    }
}
