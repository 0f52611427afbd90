//! What an instruction does with the values that it is given, for following an address to its uses.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits,
};

use super::effects::{self, Gprs, Memory, Operand};
use crate::base::ids::Addr;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    pub(crate) end: Addr,
    pub(crate) kind: Kind,
    /// `None` for an operand that is no general register, memory or constant.
    pub(crate) first: Option<Operand>,
    pub(crate) second: Option<Operand>,
    /// The size in bytes of the operand in memory, or else of the first.
    pub(crate) width: u8,
    /// The registers that it overwrites without naming them.
    pub(crate) clobbers: Gprs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The first operand gets the second.
    Copy,
    /// It may also keep what it has.
    ConditionalCopy,
    SignExtend,
    LoadAddress,
    Add,
    Subtract,
    /// `and` or `or`.
    Mask,
    /// Arithmetic on both operands that leaves no address.
    Scramble,
    /// The same, on the second alone.
    Derive,
    Compare,
    Test,
    Push,
    Pop,
    /// Reads or writes memory through those of `rsi` and `rdi` that it clobbers.
    String,
    /// Moves bytes into a vector register, out of one, or between two.
    Vector(VectorMove),
    /// The target is the first operand.
    Call,
    Jump,
    Branch,
    Return,
    /// Nothing runs behind it.
    Stop,
    /// It has no operands, or makes no use of them.
    Idle,
    /// It overwrites its first operand, if that is a register.
    Other,
}

/// Compilers copy small structures, and pairs of pointers, through vector registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VectorMove {
    /// The registers' numbers; `None` where the operand is in `Operation`.
    pub(crate) to: Option<u8>,
    pub(crate) from: Option<u8>,
    pub(crate) size: u8,
    /// Whether the bytes go to the second eight of the register, and the first eight stay.
    pub(crate) is_high: bool,
}

impl Operation {
    pub(crate) fn memory(&self) -> Option<Memory> {
        match (self.first, self.second) {
            (Some(Operand::Memory(memory)), _) | (_, Some(Operand::Memory(memory))) => Some(memory),
            _ => None,
        }
    }

    /// Whether its first operand loses the value that it had.
    pub(crate) fn overwrites_first(&self) -> bool {
        use Kind::*;
        match self.kind {
            Copy | SignExtend | LoadAddress | Add | Subtract | Mask | Scramble | Derive | Pop => {
                true
            }
            // A register is loaded, or a vector is stored.
            Vector(_) => true,
            Other => matches!(self.first, Some(Operand::Register(_))) || self.width >= 16,
            _ => false,
        }
    }
}

/// Decodes anywhere in one run of code.
pub(crate) struct Operations<'code> {
    decoder: Decoder<'code>,
    start: Addr,
    raw: Instruction,
}

impl<'code> Operations<'code> {
    pub(crate) fn new(code: &'code [u8], start: Addr) -> Self {
        Self {
            decoder: Decoder::new(64, code, DecoderOptions::NONE),
            start,
            raw: Instruction::default(),
        }
    }

    /// `None` outside the code.
    pub(crate) fn at(&mut self, address: Addr) -> Option<Operation> {
        self.seek(address)?;
        let raw = &self.raw;
        let operand = |index| match raw.op_kind(index) {
            _ if index >= raw.op_count() => None,
            OpKind::NearBranch64 => Some(Operand::Constant(raw.near_branch64())),
            OpKind::Memory if matches!(raw.segment_prefix(), Register::FS | Register::GS) => None,
            _ => effects::operand(raw, index),
        };
        // The middle one of three is a vector, or a second source that `Derive` does not need.
        let second = if raw.op2_kind() == OpKind::Memory {
            2
        } else {
            1
        };
        let (kind, clobbers) = classify(raw);
        let width = match raw.memory_size().size() {
            size if size != 0 && raw.op_kinds().any(|it| it == OpKind::Memory) => size,
            _ => raw.op0_register().size(),
        };
        Some(Operation {
            end: Addr(raw.next_ip()),
            kind,
            first: operand(0),
            second: operand(second),
            width: width.min(64) as u8,
            clobbers,
        })
    }

    /// Of the flags that are set by the instruction that ends at `address`: whether they are asked
    /// which side is the greater, or only for equality. `None` if they are not asked at all.
    pub(crate) fn asks_for_order(&mut self, mut address: Addr) -> Option<bool> {
        const ORDER: u32 = RflagsBits::CF | RflagsBits::OF | RflagsBits::SF;
        let mut asked = 0;
        for _ in 0..16 {
            if self.seek(address).is_none() {
                break;
            }
            let raw = &self.raw;
            asked |= raw.rflags_read();
            let goes_on = matches!(
                raw.flow_control(),
                FlowControl::Next | FlowControl::ConditionalBranch
            );
            if raw.rflags_modified() != 0 || !goes_on {
                break;
            }
            address = Addr(raw.next_ip());
        }
        (asked != 0).then_some(asked & ORDER != 0)
    }

    fn seek(&mut self, address: Addr) -> Option<()> {
        (self
            .decoder
            .set_position(usize::try_from(address - self.start).ok()?))
        .ok()?;
        self.decoder.set_ip(address.0);
        self.decoder
            .can_decode()
            .then(|| self.decoder.decode_out(&mut self.raw))
    }
}

fn classify(raw: &Instruction) -> (Kind, Gprs) {
    use Mnemonic::*;
    let is_self = || raw.op1_kind() == OpKind::Register && raw.op0_register() == raw.op1_register();
    let kind = match raw.mnemonic() {
        Mov | Xchg => Kind::Copy,
        Cmova | Cmovae | Cmovb | Cmovbe | Cmove | Cmovg | Cmovge | Cmovl | Cmovle | Cmovne
        | Cmovno | Cmovnp | Cmovns | Cmovo | Cmovp | Cmovs => Kind::ConditionalCopy,
        Movsxd => Kind::SignExtend,
        Lea => Kind::LoadAddress,
        Xor | Sub | Sbb if is_self() => return (Kind::Idle, Gprs::only(raw.op0_register())),
        Add | Inc => Kind::Add,
        Sub | Dec => Kind::Subtract,
        // What is left is a tag.
        And if raw.try_immediate(1).is_ok_and(|it| it < 16) => {
            return (Kind::Test, Gprs::only(raw.op0_register()));
        }
        And | Or => Kind::Mask,
        Mul | Div | Idiv | Imul if raw.op_count() == 1 => return (Kind::Test, Gprs::PRODUCT),
        Imul if raw.op_count() == 3 => Kind::Derive,
        Xor | Sbb | Adc | Imul | Neg | Not | Shl | Shr | Sar | Rol | Ror | Bswap | Crc32 => {
            Kind::Scramble
        }
        Movzx | Movsx | Rorx | Shlx | Shrx | Sarx => Kind::Derive,
        Movups | Movaps | Movdqu | Movdqa | Movupd | Movapd | Vmovups | Vmovaps | Vmovdqu
        | Vmovdqa => vector_move(
            raw,
            raw.op0_register().size().max(raw.op1_register().size()),
            false,
        ),
        Movq | Vmovq => vector_move(raw, 8, false),
        Punpcklqdq | Movlhps | Movhps | Pinsrq if raw.op0_kind() == OpKind::Register => {
            vector_move(raw, 8, true)
        }
        Cmp => Kind::Compare,
        Test | Bt => Kind::Test,
        Push => Kind::Push,
        Pop => Kind::Pop,
        Nop | Endbr64 | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchw
        | Prefetchit0 | Prefetchit1 => Kind::Idle,
        Cdqe | Lfence => Kind::Idle,
        Cdq | Cqo | Cwde | Rdtsc | Cmpxchg => return (Kind::Other, Gprs::PRODUCT),
        Cpuid | Syscall | Rdtscp | Xgetbv => return (Kind::Idle, Gprs::SYSTEM),
        Leave => return (Kind::Idle, Gprs::FRAME),
        Hlt | Int3 => Kind::Stop,
        Stosb | Stosw | Stosd | Stosq | Scasb => return (Kind::String, Gprs::FILL),
        _ if raw.is_string_instruction() => return (Kind::String, Gprs::STRING),
        _ => match raw.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall => Kind::Call,
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Kind::Jump,
            FlowControl::ConditionalBranch => Kind::Branch,
            FlowControl::Return => Kind::Return,
            FlowControl::Exception => Kind::Stop,
            _ => Kind::Other,
        },
    };
    (kind, Gprs::default())
}

fn vector_move(raw: &Instruction, size: usize, is_high: bool) -> Kind {
    let number = |register: Register| {
        register
            .is_vector_register()
            .then(|| register.number() as u8)
    };
    Kind::Vector(VectorMove {
        to: number(raw.op0_register()),
        from: number(raw.op1_register()),
        size: size as u8,
        is_high,
    })
}
