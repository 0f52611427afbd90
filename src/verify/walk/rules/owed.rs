//! How the output's registers and stack differ from the input's inside an inlined call.
//!
//! The input has pushed a return address, and perhaps more. The output's stack pointer has not moved.
//! For each word that the input has pushed, the output has either *stored* it at the same address, or
//! still holds it in its register. In the second case the input's value of that register may be in
//! another, or in none.

use iced_x86::{Code, FlowControl, InstructionInfoFactory, OpAccess, OpKind, Register, RflagsBits};

use crate::base::ids::Addr;
use crate::verify::decode::{CALLEE_SAVED, Raw};

/// Signal handlers leave so much below the stack pointer alone.
const RED_ZONE: i64 = 128;
const RETURN_ADDRESS: i64 = 8;
const MAX_LOOK_AHEAD: usize = 64;
const SET_BY_ADDING: u32 = RflagsBits::CF
    | RflagsBits::PF
    | RflagsBits::AF
    | RflagsBits::ZF
    | RflagsBits::SF
    | RflagsBits::OF;

pub(super) type Verdict<T = ()> = Result<T, &'static str>;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Owed {
    /// How far the input's stack pointer is below its return address.
    depth: i64,
    words: Vec<Word>,
    /// The flags that only the input has set.
    flags: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Word {
    register: Register,
    /// How far it is below the return address.
    depth: i64,
    is_stored: bool,
    /// Where the output has what the input has in `register`.
    place: Place,
    /// Whether the output has lost the word itself.
    is_lost: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Same,
    /// A 64-bit register, or a 32-bit one if the upper half is zero.
    Other(Register),
    /// Nowhere, but it is the address so far below the return address.
    Address(i64),
    Nowhere,
}

/// What the output has for an instruction of the input.
#[derive(PartialEq, Eq)]
pub(super) enum Counterpart {
    None,
    /// Its next instruction, which is a store or a load.
    Access,
    /// It must have the same instruction, but for [`Owed::expected`].
    Copy,
}

fn demand(condition: bool, otherwise: &'static str) -> Verdict {
    condition.then_some(()).ok_or(otherwise)
}

/// The register of a `code` whose other operand is so many bytes below the stack pointer.
fn stack_operand(raw: &Raw, code: Code) -> Option<(Register, i64)> {
    let has_memory = raw.op0_kind() == OpKind::Memory || raw.op1_kind() == OpKind::Memory;
    let is_plain = raw.memory_index() == Register::None && raw.segment_prefix() == Register::None;
    (raw.code() == code && has_memory && is_plain && raw.memory_base() == Register::RSP).then(
        || {
            let register = raw.op_register(u32::from(code == Code::Mov_rm64_r64));
            (register, -(raw.memory_displacement64() as i64))
        },
    )
}

/// The target and source of a move between registers of 32 or 64 bits.
fn register_move(raw: &Raw) -> Option<(Register, Register)> {
    use Code::{Mov_r32_rm32, Mov_r64_rm64, Mov_rm32_r32, Mov_rm64_r64};
    let is_move = matches!(
        raw.code(),
        Mov_r32_rm32 | Mov_r64_rm64 | Mov_rm32_r32 | Mov_rm64_r64
    );
    (is_move && raw.op0_kind() == OpKind::Register && raw.op1_kind() == OpKind::Register)
        .then(|| (raw.op0_register(), raw.op1_register()))
}

/// With a count of zero, a shift or a string instruction leaves the flags as they were.
fn always_written(raw: &Raw) -> u32 {
    let may_do_nothing = raw.is_string_instruction()
        || [raw.op1_register(), raw.op2_register()].contains(&Register::CL);
    if may_do_nothing {
        0
    } else {
        raw.rflags_modified()
    }
}

/// The part of `whole` that is as large as `part`, which is no `ah`.
fn part_like(whole: Register, part: Register) -> Option<Register> {
    let is_high = |it: Register| {
        matches!(
            it,
            Register::AH | Register::CH | Register::DH | Register::BH
        )
    };
    let mut all = Register::values().filter(|it| it.is_gpr() && !is_high(*it));
    all.find(|it| it.full_register() == whole.full_register() && it.size() == part.size())
        .filter(|_| !is_high(part))
}

impl Owed {
    pub(super) fn is_settled(&self) -> bool {
        self.depth == 0 && self.words.is_empty()
    }

    fn word(&mut self, register: Register) -> Option<&mut Word> {
        self.words
            .iter_mut()
            .find(|it| it.register == register.full_register())
    }

    /// Runs the input's `old`, if it is about the frame. `next` is the output's next instruction.
    pub(super) fn run(&mut self, old: &Raw, next: &Raw) -> Verdict<Counterpart> {
        let register = old.op0_register();
        match old.code() {
            Code::Endbr64 if next.code() != Code::Endbr64 => Ok(Counterpart::None),
            Code::Push_r64 if register != Register::RSP => self.push(register, next),
            Code::Pop_r64 if register != Register::RSP => self.pop(register, next),
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if register == Register::RSP => {
                self.lower(old.immediate(1) as i64)
            }
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 if register == Register::RSP => {
                self.lower(-(old.immediate(1) as i64))
            }
            _ => match register_move(old) {
                Some((to, from)) => self.copy(to, from),
                None => Ok(Counterpart::Copy),
            },
        }
    }

    fn push(&mut self, register: Register, next: &Raw) -> Verdict<Counterpart> {
        self.depth += 8;
        let below = RETURN_ADDRESS + self.depth;
        demand(
            self.word(register).is_none() && below <= RED_ZONE,
            "its callee pushes too much",
        )?;
        let is_stored = stack_operand(next, Code::Mov_rm64_r64) == Some((register, below));
        self.words.push(Word {
            register,
            depth: self.depth,
            is_stored,
            place: Place::Same,
            is_lost: false,
        });
        Ok(if is_stored {
            Counterpart::Access
        } else {
            Counterpart::None
        })
    }

    fn pop(&mut self, register: Register, next: &Raw) -> Verdict<Counterpart> {
        let word = self.words.pop().filter(|it| it.depth == self.depth);
        let word = word.ok_or("its callee pops what it has not pushed")?;
        self.depth -= 8;
        let is_own = word.register == register;
        if !word.is_stored {
            demand(
                is_own && !word.is_lost,
                "a word that its callee pops is lost",
            )?;
            return Ok(Counterpart::None);
        }
        let load = stack_operand(next, Code::Mov_r64_rm64);
        demand(
            load == Some((register, RETURN_ADDRESS + word.depth)),
            "a stored register is not loaded",
        )?;
        demand(
            is_own || !CALLEE_SAVED.contains(&word.register),
            "its callee does not restore a register",
        )?;
        self.overwrite(register).map(|()| Counterpart::Access)
    }

    fn lower(&mut self, bytes: i64) -> Verdict<Counterpart> {
        self.depth += bytes;
        let is_dropped = |it: &Word| it.depth > self.depth;
        let drops_a_save =
            (self.words.iter()).any(|it| is_dropped(it) && CALLEE_SAVED.contains(&it.register));
        demand(
            self.depth >= 0 && self.depth % 8 == 0 && !drops_a_save,
            "its callee drops what it must restore",
        )?;
        self.words = self
            .words
            .iter()
            .copied()
            .filter(|it| !is_dropped(it))
            .collect();
        self.flags = SET_BY_ADDING;
        Ok(Counterpart::None)
    }

    /// A move into a register that still holds its word is not made.
    fn copy(&mut self, to: Register, from: Register) -> Verdict<Counterpart> {
        let place = match self.word(from).map_or(Place::Same, |it| it.place) {
            _ if from == Register::RSP => Place::Address(self.depth),
            Place::Same if from != Register::ESP => Place::Other(from),
            Place::Other(other) if from.is_gpr32() => Place::Other(other.full_register32()),
            other @ Place::Other(_) => other,
            _ => Place::Nowhere,
        };
        let word = self
            .word(to)
            .filter(|it| !it.is_stored && CALLEE_SAVED.contains(&it.register));
        Ok(word.map_or(Counterpart::Copy, |word| {
            word.place = place;
            Counterpart::None
        }))
    }

    /// The instruction that does in the output what `old` does in the input, which this then runs.
    pub(super) fn expected(
        &mut self,
        factory: &mut InstructionInfoFactory,
        old: &Raw,
    ) -> Verdict<Raw> {
        const LOST: &str = "a value that its callee reads is lost";
        demand(old.rflags_read() & self.flags == 0, LOST)?;
        self.flags &= !always_written(old);
        let mut new = *old;
        let mut read_from = |register: Register| match self.word(register).map(|it| it.place) {
            None | Some(Place::Same) => Ok(register),
            Some(Place::Other(other)) if register.size() <= other.size() => {
                part_like(other, register).ok_or(LOST)
            }
            _ => Err(LOST),
        };
        for operand in (0..old.op_count()).filter(|&it| old.op_kind(it) == OpKind::Register) {
            new.set_op_register(operand, read_from(old.op_register(operand))?);
        }
        new.set_memory_base(read_from(old.memory_base())?);
        new.set_memory_index(read_from(old.memory_index())?);
        // What it reads without naming it has not been renamed.
        for used in factory.info(&new).used_registers() {
            let is_read = !matches!(used.access(), OpAccess::Write);
            demand(
                !is_read
                    || self
                        .word(used.register())
                        .is_none_or(|it| it.place == Place::Same),
                LOST,
            )?;
        }
        for used in factory.info(old).used_registers() {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                self.overwrite(used.register().full_register())?;
            }
        }
        Ok(new)
    }

    /// On both sides, with the same value.
    fn overwrite(&mut self, register: Register) -> Verdict {
        for word in &mut self.words {
            if word.register == register && !word.is_stored {
                demand(
                    !CALLEE_SAVED.contains(&register),
                    "a register is overwritten that was not saved",
                )?;
                word.is_lost = true;
            } else if matches!(word.place, Place::Other(it) if it.full_register() == register) {
                word.place = Place::Nowhere;
            }
        }
        Ok(())
    }

    /// The callee-saved registers that are stored, each with how far below the return address.
    pub(super) fn stored(&self) -> impl Iterator<Item = (gimli::Register, i64)> {
        const DWARF_NUMBERS: [u16; 6] = [3, 6, 12, 13, 14, 15];
        (self.words.iter().filter(|it| it.is_stored)).filter_map(|word| {
            let at = CALLEE_SAVED.iter().position(|&it| it == word.register)?;
            Some((gimli::Register(DWARF_NUMBERS[at]), word.depth))
        })
    }

    /// Whether the input, from `address` on, overwrites the flags that differ or calls, before it reads any.
    pub(super) fn has_harmless_flags(&self, code_at: impl Fn(Addr) -> Raw, address: Addr) -> bool {
        let (mut next, mut differing) = (address, self.flags);
        for _ in 0..MAX_LOOK_AHEAD {
            let raw = code_at(next);
            if differing == 0
                || matches!(
                    raw.flow_control(),
                    FlowControl::Call | FlowControl::IndirectCall
                )
            {
                return true;
            }
            let is_jump = raw.is_jmp_short_or_near();
            if raw.rflags_read() & differing != 0
                || !is_jump && raw.flow_control() != FlowControl::Next
            {
                return false;
            }
            differing &= !always_written(&raw);
            next = if is_jump {
                Addr(raw.near_branch64())
            } else {
                next + raw.len() as u64
            };
        }
        false
    }

    /// Whether control may leave for the callee's own code.
    pub(super) fn can_be_paid(&self) -> bool {
        self.flags == 0
    }

    /// Runs an instruction of the output, which has by now pushed the return address too.
    pub(super) fn pay(&mut self, new: &Raw) -> Verdict {
        const WRONG: &str = "its callee's frame is not rebuilt";
        if let Some((register, depth)) = stack_operand(new, Code::Mov_rm64_r64) {
            let word = self
                .word(register)
                .filter(|it| it.depth == depth && !it.is_stored && !it.is_lost);
            word.ok_or(WRONG)?.is_stored = true;
            return Ok(());
        }
        let (to, place) = match (stack_operand(new, Code::Lea_r64_m), register_move(new)) {
            (Some((Register::RSP, depth)), _) => {
                let is_paid = self
                    .words
                    .iter()
                    .all(|it| it.is_stored && it.place == Place::Same);
                demand(is_paid && depth == self.depth, WRONG)?;
                *self = Self::default();
                return Ok(());
            }
            (Some((to, depth)), _) => (to, Place::Address(depth)),
            (_, Some((to, from))) => (to, Place::Other(from)),
            _ => return Err(WRONG),
        };
        let word = self.word(to).filter(|it| it.is_stored && it.place == place);
        word.ok_or(WRONG)?.place = Place::Same;
        self.overwrite(to.full_register())
    }
}
