//! The code that instrumentation adds. A probe changes no register, and nothing in the 128 bytes
//! below the stack pointer (the red zone), where a function may keep data.

use iced_x86::{Code, Decoder, DecoderOptions, OpKind, Register};

use super::flags::Flags;
use super::snippet::{Aim, Snippet};
use crate::base::ids::{Addr, OutAddr};

pub(crate) const COUNTER_SIZE: u64 = 8;
const RED_ZONE: i32 = 128;
const RAX: u8 = 0;
const RCX: u8 = 1;
const RSP: u8 = 4;

/// Counters are numbered from their function's first. `live` flags are preserved.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ProbeCode {
    Count {
        counter: u32,
        live: Flags,
    },
    /// Maps the counts file, unless this process has done so.
    Attach {
        live: Flags,
    },
    /// Has the runtime count where the call at `site` goes.
    CallTarget {
        operand: Operand,
        site: Addr,
        is_tail_call: bool,
    },
    /// Counts which of `target_stubs` places, a counter's size apart, a jump goes to.
    JumpTarget {
        operand: Operand,
        /// The index of the copy that is the first of them.
        first_target_stub: u32,
        first_counter: u32,
        target_stubs: u32,
        live: Flags,
    },
}

/// What a probe refers to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Links {
    pub(crate) is_atomic: bool,
    /// The lowest address of the input, from which call sites are measured.
    pub(crate) image: Addr,
    /// The number of the function's first counter.
    pub(crate) first_counter: u32,
    /// A byte that is zero until the process has called `attach`.
    pub(crate) is_attached: OutAddr,
    pub(crate) attach: OutAddr,
    pub(crate) record_call: OutAddr,
}

/// The operand of an indirect call or jump. Registers have their numbers in the encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Register(u8),
    Memory {
        base: Option<u8>,
        /// With the logarithm of its scale.
        index: Option<(u8, u8)>,
        displacement: i32,
    },
    Variable(Aim),
}

impl Operand {
    /// `None` for a form that compilers do not make: far, with a segment, or with 32-bit addresses.
    pub(crate) fn of_transfer(code: &[u8], address: Addr) -> Option<Self> {
        let raw = Decoder::with_ip(64, code, address.0, DecoderOptions::NONE).decode();
        let (base, index) = (raw.memory_base(), raw.memory_index());
        let number = |register: Register| register.is_gpr64().then(|| register.number() as u8);
        if !matches!(raw.code(), Code::Call_rm64 | Code::Jmp_rm64)
            || matches!(raw.segment_prefix(), Register::FS | Register::GS)
            || base.is_gpr32()
            || index.is_gpr32()
        {
            return None;
        }
        Some(match raw.op0_kind() {
            OpKind::Register => Self::Register(number(raw.op0_register()).filter(|&n| n != RSP)?),
            _ if base == Register::RIP => {
                Self::Variable(Aim::Fixed(OutAddr(raw.memory_displacement64())))
            }
            _ => Self::Memory {
                base: number(base),
                index: number(index).map(|index| (index, raw.memory_index_scale().ilog2() as u8)),
                displacement: raw.memory_displacement64() as i32,
            },
        })
    }
}

impl ProbeCode {
    /// Whether it moves the stack pointer, and then may also borrow `rax` and `rcx`.
    pub(crate) fn uses_stack(self) -> bool {
        !matches!(self, Self::Count { live, .. } if !live.are_changed_by_increment())
    }

    pub(crate) fn assemble(self, links: &Links) -> Snippet {
        let mut code = Snippet::default();
        let counter_at = |number: u32| {
            let number = links.first_counter.wrapping_add(number);
            Operand::Variable(Aim::Counters(number.wrapping_mul(COUNTER_SIZE as u32)))
        };
        match self {
            Self::Count { counter, .. } if !self.uses_stack() => {
                code.increment(counter_at(counter), links);
            }
            Self::Count { counter, live } => code.below_red_zone(|code| {
                code.keeping(live, |code| code.increment(counter_at(counter), links));
            }),
            Self::Attach { live } if live == Flags::NONE => {
                code.unless_attached(links, |code| {
                    code.below_red_zone(|code| code.call(links.attach));
                });
            }
            Self::Attach { live } => code.below_red_zone(|code| {
                code.keeping(live, |code| {
                    code.unless_attached(links, |code| code.call(links.attach));
                });
            }),
            // Unwind rows still look in the red zone for the registers that an epilogue popped.
            Self::CallTarget {
                operand,
                site,
                is_tail_call: true,
            } => code.below_red_zone(|code| code.record_call(operand, site, links)),
            Self::CallTarget { operand, site, .. } => code.record_call(operand, site, links),
            Self::JumpTarget {
                operand,
                first_target_stub,
                first_counter,
                target_stubs,
                live,
            } => code.below_red_zone(|code| {
                code.saving(RCX, |code| {
                    code.instruction(0x8b, RCX, operand, 0); // mov
                    code.borrowing_rax(live, |code| {
                        code.count_target_stub(
                            first_target_stub,
                            target_stubs,
                            counter_at(first_counter),
                            links,
                        );
                    });
                });
            }),
        }
        code
    }
}

impl Snippet {
    /// Changes the flags, which do not pass into a call.
    fn record_call(&mut self, target: Operand, site: Addr, links: &Links) {
        self.instruction(0xff, 6, target, 0); // push
        self.deepen(8);
        self.bytes.push(0x68); // push
        self.word((site - links.image) as i32);
        self.deepen(8);
        self.call(links.record_call);
        self.deepen(-16);
    }

    /// Counts the target stub that `rcx` points at, if it is one. Changes `rax`, `rcx` and the flags.
    fn count_target_stub(
        &mut self,
        first_target_stub: u32,
        target_stubs: u32,
        counters: Operand,
        links: &Links,
    ) {
        const JAE: u8 = 0x73;
        self.instruction(
            0x8d,
            RAX,
            Operand::Variable(Aim::Copy(first_target_stub)),
            0,
        ); // lea
        self.instruction(0x29, RAX, Operand::Register(RCX), 0); // sub
        self.instruction(0x81, 7, Operand::Register(RCX), 4); // cmp
        self.word((u64::from(target_stubs) * COUNTER_SIZE) as i32);
        self.skipped_if(JAE, |code| {
            code.instruction(0x8d, RAX, counters, 0); // lea
            let counter = Operand::Memory {
                base: Some(RAX),
                index: Some((RCX, 0)),
                displacement: 0,
            };
            code.increment(counter, links);
        });
    }

    fn unless_attached(&mut self, links: &Links, body: impl FnOnce(&mut Self)) {
        const JNE: u8 = 0x75;
        let is_attached = Operand::Variable(Aim::Fixed(links.is_attached));
        self.instruction(0x80, 7, is_attached, 1); // cmpb
        self.bytes.push(0);
        self.skipped_if(JNE, body);
    }

    fn skipped_if(&mut self, branch: u8, body: impl FnOnce(&mut Self)) {
        self.bytes.extend([branch, 0]);
        let start = self.bytes.len();
        body(self);
        self.bytes[start - 1] = (self.bytes.len() - start) as u8;
    }

    fn below_red_zone(&mut self, body: impl FnOnce(&mut Self)) {
        self.bytes.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea -128(%rsp),%rsp
        self.deepen(RED_ZONE);
        body(self);
        self.bytes.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea 128(%rsp),%rsp
        self.deepen(-RED_ZONE);
    }

    fn saving(&mut self, register: u8, body: impl FnOnce(&mut Self)) {
        self.bytes.push(0x50 | register); // push
        self.deepen(8);
        body(self);
        self.bytes.push(0x58 | register); // pop
        self.deepen(-8);
    }

    /// Holds the flags in `ax` while `body` runs. That is many times quicker than `popf`.
    fn keeping(&mut self, live: Flags, body: impl FnOnce(&mut Self)) {
        if live == Flags::NONE {
            return body(self);
        }
        self.saving(RAX, |code| {
            code.bytes.extend([0x9f, 0x0f, 0x90, 0xc0]); // lahf; seto %al
            body(code);
            code.bytes.extend([0x04, 0x7f, 0x9e]); // add $127,%al; sahf
        });
    }

    fn borrowing_rax(&mut self, live: Flags, body: impl FnOnce(&mut Self)) {
        self.keeping(live, |code| code.saving(RAX, body));
    }

    fn increment(&mut self, counter: Operand, links: &Links) {
        const LOCK: u8 = 0xf0;
        if links.is_atomic {
            self.bytes.push(LOCK);
        }
        self.instruction(0xff, 0, counter, 0);
    }

    fn call(&mut self, target: OutAddr) {
        self.bytes.push(0xe8);
        self.push_displacement(Aim::Fixed(target), 0);
    }

    /// A 64-bit instruction up to its immediate, which has `immediate_size` bytes. An operand on
    /// the stack is found where the program would find it.
    fn instruction(&mut self, opcode: u8, register: u8, operand: Operand, immediate_size: u8) {
        const REX_W: u8 = 0x48;
        const NO_INDEX: (u8, u8) = (4, 0);
        const NO_BASE: u8 = 5;
        let register = register << 3;
        match operand {
            Operand::Register(other) => {
                self.bytes
                    .extend([REX_W | other >> 3, opcode, 0xc0 | register | other & 7]);
            }
            Operand::Variable(target) => {
                self.bytes.extend([REX_W, opcode, register | 5]);
                self.push_displacement(target, immediate_size);
            }
            Operand::Memory {
                base,
                index,
                displacement,
            } => {
                let mode = if base.is_some() { 0x84 } else { 0x04 };
                let depth = if base == Some(RSP) { self.depth() } else { 0 };
                let (base, (index, scale)) = (base.unwrap_or(NO_BASE), index.unwrap_or(NO_INDEX));
                self.bytes.extend([
                    REX_W | (index >> 3) << 1 | base >> 3,
                    opcode,
                    mode | register,
                    scale << 6 | (index & 7) << 3 | base & 7,
                ]);
                self.word(displacement.wrapping_add(depth));
            }
        }
    }

    fn word(&mut self, value: i32) {
        self.bytes.extend_from_slice(&value.to_le_bytes());
    }

    fn depth(&self) -> i32 {
        self.depths.last().map_or(0, |&(_, depth)| depth)
    }

    fn deepen(&mut self, bytes: i32) {
        self.depths
            .push((self.bytes.len() as u32, self.depth() + bytes));
    }
}
