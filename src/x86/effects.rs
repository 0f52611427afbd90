//! What an instruction does to general registers and memory, for following values through code.

use iced_x86::{
    Code, Decoder, DecoderOptions, InstructionInfoFactory, InstructionInfoOptions, Mnemonic,
    OpAccess, OpKind, Register,
};

use crate::base::ids::Addr;

/// A general register, by its number in the instruction encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Gpr(u8);

/// A set of general registers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gprs(u16);

impl Gpr {
    pub(crate) const COUNT: usize = 16;
    pub(crate) const RAX: Self = Self(0);
    pub(crate) const RSP: Self = Self(4);
    pub(crate) const RBP: Self = Self(5);
    pub(crate) const RSI: Self = Self(6);
    pub(crate) const RDI: Self = Self(7);
    /// In the order in which the calling convention fills them.
    pub(crate) const ARGUMENTS: [Self; 6] =
        [Self::RDI, Self::RSI, Self(2), Self(1), Self(8), Self(9)];

    pub(crate) fn all() -> [Self; Self::COUNT] {
        std::array::from_fn(|number| Self(number as u8))
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn is_for_the_stack(self) -> bool {
        [Self::RSP, Self::RBP].contains(&self)
    }

    fn of(register: Register) -> Option<Self> {
        register
            .is_gpr()
            .then(|| Self(register.full_register().number() as u8))
    }
}

impl Gprs {
    /// Those that the calling convention lets a callee overwrite.
    pub(crate) const CALLER_SAVED: Self = Self(0b1111_1100_0111);
    /// `rax` and `rdx`.
    pub(super) const PRODUCT: Self = Self(0b101);
    /// What `syscall`, `cpuid` and their kin overwrite.
    pub(super) const SYSTEM: Self = Self(0b1000_0000_1111);
    /// `rcx`, `rsi` and `rdi`.
    pub(super) const STRING: Self = Self(0b1100_0010);
    /// `rcx` and `rdi`.
    pub(super) const FILL: Self = Self(0b1000_0010);
    /// `rsp` and `rbp`.
    pub(super) const FRAME: Self = Self(0b11_0000);

    pub(super) fn only(register: Register) -> Self {
        Self(Gpr::of(register).map_or(0, |it| 1 << it.0))
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Gpr> {
        let end = (u16::BITS - self.0.leading_zeros()) as u8;
        (0..end).map(Gpr).filter(move |&it| self.contains(it))
    }

    pub(crate) fn contains(self, register: Gpr) -> bool {
        self.0 >> register.0 & 1 != 0
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    pub(crate) base: Option<Gpr>,
    pub(crate) index: Option<Gpr>,
    pub(crate) is_scaled: bool,
    /// For a RIP-relative operand, the address that it names.
    pub(crate) displacement: i64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    Register(Gpr),
    Memory(Memory),
    Constant(u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    /// Copies 4 or 8 bytes, extending them to fit. A conditional move may keep the old value.
    Move {
        to: Operand,
        from: Operand,
        width: usize,
        conditional: bool,
    },
    LoadAddress {
        to: Gpr,
        from: Memory,
    },
    /// A 64-bit addition or subtraction.
    Add {
        to: Operand,
        from: Operand,
    },
    Jump(Operand),
    Call,
    Other {
        registers: Gprs,
        memory: Option<Memory>,
    },
}

/// Works out effects, reusing its buffers from one instruction to the next.
pub(crate) struct Effects(InstructionInfoFactory);

impl Effects {
    pub(crate) fn new() -> Self {
        Self(InstructionInfoFactory::new())
    }

    /// The effect of the valid instruction that starts `code`.
    pub(crate) fn of(&mut self, code: &[u8], address: Addr) -> Effect {
        let raw = Decoder::with_ip(64, code, address.0, DecoderOptions::NONE).decode();
        tracked(&raw).unwrap_or_else(|| self.overwritten(&raw))
    }

    fn overwritten(&mut self, raw: &iced_x86::Instruction) -> Effect {
        let info = self
            .0
            .info_options(raw, InstructionInfoOptions::NO_MEMORY_USAGE);
        let writes = |access| matches!(access, OpAccess::Write | OpAccess::ReadWrite);
        let registers = info
            .used_registers()
            .iter()
            .filter(|used| writes(used.access()))
            .filter_map(|used| Gpr::of(used.register()))
            .fold(0, |set, register| set | 1 << register.0);
        let stores =
            raw.op_count() > 0 && raw.op0_kind() == OpKind::Memory && writes(info.op0_access());
        Effect::Other {
            registers: Gprs(registers),
            memory: stores.then(|| memory(raw)),
        }
    }
}

fn tracked(raw: &iced_x86::Instruction) -> Option<Effect> {
    use Mnemonic::*;
    let width = |index| match raw.op_kind(index) {
        OpKind::Register => raw.op_register(index).size(),
        _ => raw.memory_size().size(),
    };
    let copy = |width: usize, conditional| {
        let (to, from) = (operand(raw, 0)?, operand(raw, 1)?);
        (width >= 4).then_some(Effect::Move {
            to,
            from,
            width,
            conditional,
        })
    };
    match raw.mnemonic() {
        Mov => copy(width(0), false),
        Movsxd => copy(4, false),
        Cmova | Cmovae | Cmovb | Cmovbe | Cmove | Cmovg | Cmovge | Cmovl | Cmovle | Cmovne
        | Cmovno | Cmovnp | Cmovns | Cmovo | Cmovp | Cmovs => copy(width(0), true),
        Cdqe => Some(Effect::Move {
            to: Operand::Register(Gpr::RAX),
            from: Operand::Register(Gpr::RAX),
            width: 4,
            conditional: false,
        }),
        Lea => Some(Effect::LoadAddress {
            to: Gpr::of(raw.op0_register())?,
            from: memory(raw),
        }),
        Add | Sub if width(0) == 8 => Some(Effect::Add {
            to: operand(raw, 0)?,
            from: operand(raw, 1)?,
        }),
        Jmp if raw.code() == Code::Jmp_rm64 => operand(raw, 0).map(Effect::Jump),
        Call => Some(Effect::Call),
        _ => None,
    }
}

pub(super) fn operand(raw: &iced_x86::Instruction, index: u32) -> Option<Operand> {
    match raw.op_kind(index) {
        OpKind::Register => Gpr::of(raw.op_register(index)).map(Operand::Register),
        OpKind::Memory => Some(Operand::Memory(memory(raw))),
        _ => raw.try_immediate(index).ok().map(Operand::Constant),
    }
}

fn memory(raw: &iced_x86::Instruction) -> Memory {
    Memory {
        base: Gpr::of(raw.memory_base()),
        index: Gpr::of(raw.memory_index()),
        is_scaled: raw.memory_index_scale() > 1,
        displacement: raw.memory_displacement64() as i64,
    }
}
