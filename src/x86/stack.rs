//! What an instruction does to a stack frame, and the instructions that do such work at another time.

use iced_x86::{
    Code, Decoder, DecoderOptions, Encoder, FlowControl, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register, RflagsBits,
};
use smallvec::SmallVec;

use crate::base::ids::Addr;

/// A general register, by the processor's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gpr(u8);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Gprs(u16);

pub(crate) const WORD: u32 = 8;
/// So far below the stack pointer, no signal handler overwrites the stack.
pub(crate) const RED_ZONE: u32 = 128;
/// Those that adding to the stack pointer sets.
pub(crate) const ARITHMETIC_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Push(Gpr),
    Pop(Gpr),
    /// Lowers the stack pointer by so many bytes, and sets the flags.
    Lower(i32),
    /// Of all 64 bits if `is_whole`, and otherwise of the low 32.
    Move {
        to: Gpr,
        from: Gpr,
        is_whole: bool,
    },
    /// `mov %rsp, %rbp`.
    SetFramePointer,
    /// `endbr64`, which only indirect branches need.
    Marker,
    Return,
    /// Anything else that does the same whatever the stack pointer is, or a direct branch.
    Plain(Uses),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Uses {
    pub(crate) reads: Gprs,
    pub(crate) writes: Gprs,
    pub(crate) reads_flags: u32,
    pub(crate) writes_flags: u32,
}

impl Gpr {
    pub(crate) const RSP: Self = Self(4);
    pub(crate) const RBP: Self = Self(5);
    /// With their DWARF numbers.
    pub(crate) const CALLEE_SAVED: [(Self, u16); 6] = [
        (Self(3), 3),
        (Self(5), 6),
        (Self(12), 12),
        (Self(13), 13),
        (Self(14), 14),
        (Self(15), 15),
    ];

    fn of(register: Register) -> Option<Self> {
        (register.is_gpr()).then(|| Self(register.full_register().number() as u8))
    }

    pub(crate) fn is_callee_saved(self) -> bool {
        Self::CALLEE_SAVED.iter().any(|it| it.0 == self)
    }

    /// The part of it that `other` is of its own register.
    fn sized_like(self, other: Register) -> Option<Register> {
        let number = u32::from(self.0);
        Some(match other.size() {
            8 => Register::RAX + number,
            4 => Register::EAX + number,
            2 => Register::AX + number,
            _ if (Register::AH..=Register::BH).contains(&other) => return None,
            _ if number < 4 => Register::AL + number,
            _ => Register::SPL + (number - 4),
        })
    }
}

impl Gprs {
    pub(crate) fn has(self, register: Gpr) -> bool {
        self.0 >> register.0 & 1 == 1
    }

    /// The DWARF numbers of the callee-saved ones, as bits.
    pub(crate) fn callee_saved_bits(self) -> u16 {
        let own = Gpr::CALLEE_SAVED.iter().filter(|it| self.has(it.0));
        own.fold(0, |bits, it| bits | 1 << it.1)
    }

    pub(crate) fn with(self, register: Gpr) -> Self {
        Self(self.0 | 1 << register.0)
    }
}

/// Each instruction of `code` with its length, or `None` if any makes another use of the stack or
/// transfers control in another way.
pub(crate) fn steps(code: &[u8]) -> Option<Vec<(u8, Step)>> {
    let mut factory = InstructionInfoFactory::new();
    let all = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    all.map(|raw| Some((raw.len() as u8, step(&mut factory, &raw)?)))
        .collect()
}

fn step(factory: &mut InstructionInfoFactory, raw: &iced_x86::Instruction) -> Option<Step> {
    use Code::*;
    let [first, second] = [raw.op0_register(), raw.op1_register()].map(Gpr::of);
    let amount = || i32::try_from(raw.immediate(1) as i64).ok();
    match (raw.code(), first, second) {
        (Retnq, ..) => Some(Step::Return),
        (Endbr64, ..) => Some(Step::Marker),
        (Sub_rm64_imm8 | Sub_rm64_imm32, Some(Gpr::RSP), _) => amount().map(Step::Lower),
        (Add_rm64_imm8 | Add_rm64_imm32, Some(Gpr::RSP), _) => {
            amount()?.checked_neg().map(Step::Lower)
        }
        (Mov_rm64_r64 | Mov_r64_rm64, Some(Gpr::RBP), Some(Gpr::RSP)) => {
            Some(Step::SetFramePointer)
        }
        (_, Some(Gpr::RSP), _) | (_, _, Some(Gpr::RSP)) => None,
        (Push_r64, Some(register), _) => Some(Step::Push(register)),
        (Pop_r64, Some(register), _) => Some(Step::Pop(register)),
        (Mov_rm64_r64 | Mov_r64_rm64 | Mov_rm32_r32 | Mov_r32_rm32, Some(to), Some(from)) => {
            let is_whole = raw.op0_register().is_gpr64();
            Some(Step::Move { to, from, is_whole })
        }
        _ => plain(factory, raw).map(Step::Plain),
    }
}

fn plain(factory: &mut InstructionInfoFactory, raw: &iced_x86::Instruction) -> Option<Uses> {
    use Mnemonic::{Hlt, Incsspd, Incsspq, Nop, Rdsspd, Rdsspq};
    let mut uses = Uses {
        reads_flags: raw.rflags_read(),
        writes_flags: surely_set(raw),
        ..Uses::default()
    };
    let registers = factory.info(raw).used_registers().iter();
    for used in registers.filter(|_| raw.mnemonic() != Nop) {
        let Some(register) = Gpr::of(used.register()) else {
            continue;
        };
        match used.access() {
            OpAccess::Read | OpAccess::CondRead => uses.reads = uses.reads.with(register),
            _ => uses.writes = uses.writes.with(register),
        }
    }
    let is_local = raw.flow_control() == FlowControl::Next
        || raw.is_jcc_short_or_near()
        || raw.is_jmp_short_or_near();
    let is_special = matches!(raw.mnemonic(), Hlt | Rdsspd | Rdsspq | Incsspd | Incsspq);
    let uses_stack = uses.reads.has(Gpr::RSP) || uses.writes.has(Gpr::RSP);
    (is_local && !is_special && !uses_stack).then_some(uses)
}

/// Whether the code from `address` on sets all of `flags`, or makes a call, before it could read one.
pub(crate) fn ignores_flags<'a>(
    code_at: impl Fn(Addr) -> &'a [u8],
    mut address: Addr,
    mut flags: u32,
) -> bool {
    const FARTHEST: usize = 32;
    for _ in 0..FARTHEST {
        if flags == 0 {
            return true;
        }
        let raw = Decoder::with_ip(64, code_at(address), address.0, DecoderOptions::NONE).decode();
        address = match raw.flow_control() {
            _ if raw.rflags_read() & flags != 0 => return false,
            FlowControl::Next => Addr(raw.next_ip()),
            FlowControl::UnconditionalBranch => Addr(raw.near_branch_target()),
            other => return matches!(other, FlowControl::Call | FlowControl::IndirectCall),
        };
        flags &= !surely_set(&raw);
    }
    false
}

/// A shift by `cl` or a repeated comparison sets no flags if its count is zero.
fn surely_set(raw: &iced_x86::Instruction) -> u32 {
    let counts_by_cl = (1..raw.op_count()).any(|it| raw.op_register(it) == Register::CL);
    if counts_by_cl || raw.is_string_instruction() {
        0
    } else {
        raw.rflags_modified()
    }
}

/// The instruction `code`, reading `by` wherever it read `register`. Unless `is_whole`, the two agree
/// only in their low 32 bits.
pub(crate) fn substituted(
    code: &[u8],
    register: Gpr,
    by: Gpr,
    is_whole: bool,
) -> Option<SmallVec<[u8; 16]>> {
    let mut raw = Decoder::new(64, code, DecoderOptions::NONE).decode();
    let other = |old: Register| match Gpr::of(old) == Some(register) {
        true => by.sized_like(old).filter(|_| is_whole || old.size() < 8),
        false => Some(old),
    };
    for operand in 0..raw.op_count() {
        if raw.op_kind(operand) == OpKind::Register {
            raw.set_op_register(operand, other(raw.op_register(operand))?);
        }
    }
    raw.set_memory_base(other(raw.memory_base())?);
    raw.set_memory_index(other(raw.memory_index())?);
    let mut encoder = Encoder::new(64);
    encoder.encode(&raw, 0).ok()?;
    let bytes = encoder.take_buffer();
    // An operand that the instruction does not name cannot be changed.
    let written = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
    let mut factory = InstructionInfoFactory::new();
    let mut used = factory.info(&written).used_registers().iter();
    let is_gone = used.all(|it| Gpr::of(it.register()) != Some(register));
    (is_gone && written.code() == raw.code() && !raw.is_ip_rel_memory_operand())
        .then(|| bytes.as_slice().into())
}

/// Appends a store of `register` so many bytes below the stack pointer.
pub(crate) fn store(out: &mut SmallVec<[u8; 16]>, register: Gpr, below: u32) {
    below_the_stack(out, 0x89, register, below);
}

pub(crate) fn load(out: &mut SmallVec<[u8; 16]>, register: Gpr, below: u32) {
    below_the_stack(out, 0x8b, register, below);
}

/// Appends a `lea`, which leaves the flags alone.
pub(crate) fn point(out: &mut SmallVec<[u8; 16]>, register: Gpr, below: u32) {
    below_the_stack(out, 0x8d, register, below);
}

pub(crate) fn copy(out: &mut SmallVec<[u8; 16]>, to: Gpr, from: Gpr, is_whole: bool) {
    let rex = 0x40 | u8::from(is_whole) << 3 | from.0 >> 3 << 2 | to.0 >> 3;
    out.extend((rex != 0x40).then_some(rex));
    out.extend([0x89, 0xc0 | (from.0 & 7) << 3 | to.0 & 7]);
}

fn below_the_stack(out: &mut SmallVec<[u8; 16]>, opcode: u8, register: Gpr, below: u32) {
    let (mode, size) = if below <= 128 { (0x44, 1) } else { (0x84, 4) };
    let (rex, operands) = (0x48 | register.0 >> 3 << 2, mode | (register.0 & 7) << 3);
    out.extend([rex, opcode, operands, 0x24]);
    out.extend_from_slice(&below.wrapping_neg().to_le_bytes()[..size]);
}

/// The callee-saved registers whose values lie below the stack pointer, beyond what the unwind row says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Spills([u8; 6]);

impl Spills {
    /// Any other register is left out. `below` is within the red zone.
    pub(crate) fn with(mut self, register: Gpr, below: u32) -> Self {
        if let Some(at) = Gpr::CALLEE_SAVED.iter().position(|it| it.0 == register) {
            self.0[at] = below as u8;
        }
        self
    }

    /// With the registers of both.
    pub(crate) fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].max(other.0[at])))
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Each with how many bytes below the stack pointer it lies.
    pub(crate) fn iter(self) -> impl Iterator<Item = (gimli::Register, u32)> {
        let all = Gpr::CALLEE_SAVED.into_iter().zip(self.0);
        (all.filter(|it| it.1 > 0))
            .map(|((_, number), below)| (gimli::Register(number), below.into()))
    }
}
