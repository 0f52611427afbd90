//! A file's executable bytes, read one instruction at a time.

use object::elf;

use super::decode::{self, Decoder, Raw};
use super::mismatch::{Check, Pair};
use crate::base::ids::{Addr, Span};
use crate::format::elf::Elf;
use crate::x86::{self, Field, FieldKind, Flow, Instruction, Usage};

pub(super) const LONGEST_INSTRUCTION: u64 = 15;

pub(super) struct Code<'data> {
    segments: Vec<(Span, &'data [u8])>,
    /// The values that are addresses as they stand; empty in a position-independent file.
    absolute: Span,
}

impl<'data> Code<'data> {
    pub(super) fn new(file: &Elf<'data>) -> Self {
        let loads = file.loads();
        let executable = loads.iter().filter(|load| load.flags.contains(elf::PF_X));
        Self {
            segments: executable
                .filter_map(|load| Some((load.stored(), file.bytes(load.stored())?)))
                .collect(),
            absolute: match (loads.first(), loads.last()) {
                (Some(first), Some(last)) if file.is_fixed_address() => {
                    Span::new(first.address, last.in_memory().end)
                }
                _ => Span::default(),
            },
        }
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        self.segments.iter().map(|(span, _)| *span)
    }

    pub(super) fn contains(&self, address: Addr) -> bool {
        self.spans().any(|span| span.contains(address))
    }

    pub(super) fn bytes_from(&self, address: Addr) -> &'data [u8] {
        let mut segments = self.segments.iter();
        match segments.find(|(span, _)| span.contains(address)) {
            Some((span, bytes)) => &bytes[(address - span.start) as usize..],
            None => &[],
        }
    }

    /// As much of `span` as is there.
    pub(super) fn bytes(&self, span: Span) -> &'data [u8] {
        let rest = self.bytes_from(span.start);
        &rest[..rest.len().min(span.size() as usize)]
    }

    pub(super) fn decode(&self, span: Span) -> Decoder<'data> {
        Decoder::new(self.bytes(span), span.start, self.absolute)
    }

    pub(super) fn decode_from(&self, address: Addr) -> Decoder<'data> {
        Decoder::new(self.bytes_from(address), address, self.absolute)
    }

    #[inline(always)]
    pub(super) fn at(&self, address: Addr) -> Option<Instruction> {
        self.decode_from(address).next()
    }

    /// All that the decoder knows of the instruction at `address`; an invalid one outside code.
    pub(super) fn raw(&self, address: Addr) -> Raw {
        decode::raw(self.bytes_from(address), address)
    }

    pub(super) fn has_endbr(&self, address: Addr) -> bool {
        self.bytes_from(address).starts_with(&x86::ENDBR64)
    }

    /// The instruction at `address` in quotes, for a message.
    pub(super) fn quote(&self, address: Addr) -> String {
        let bytes = self.bytes(Span::sized(address, LONGEST_INSTRUCTION));
        match x86::disassemble(bytes, address).first() {
            Some((_, text)) => format!("`{}`", Vec::from_iter(text.split_whitespace()).join(" ")),
            None => "no code".to_owned(),
        }
    }

    /// Where control first does something when it starts at `address`; `None` if it never does.
    pub(super) fn settle(&self, mut address: Addr) -> Check<Option<Addr>> {
        let (start, mut trail) = (address, Trail::default());
        while let Some(next) = self.at(address).as_ref().and_then(silent_successor) {
            if trail.comes_round(Pair::same(start), address)? {
                return Ok(None);
            }
            address = next;
        }
        Ok(Some(address))
    }
}

/// Where a silent instruction, a no-op or a direct jump, goes. These change nothing but the place.
pub(super) fn silent_successor(instruction: &Instruction) -> Option<Addr> {
    match instruction.flow {
        Flow::Nop => Some(instruction.end()),
        Flow::Branch(None, target) => Some(target),
        _ => None,
    }
}

/// Notices when silent instructions form a loop, by remembering every power-of-two-th of them.
#[derive(Default)]
pub(super) struct Trail {
    steps: u32,
    remembered: Option<Addr>,
}

impl Trail {
    pub(super) const LIMIT: u32 = 1 << 16;

    pub(super) fn comes_round(&mut self, start: Pair, address: Addr) -> Check<bool> {
        if self.remembered == Some(address) {
            return Ok(true);
        }
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.remembered = Some(address);
        }
        if self.steps > Self::LIMIT {
            let what = format!("more than {} no-ops and jumps run in a row", Self::LIMIT);
            return Err(start.mismatch(what));
        }
        Ok(false)
    }
}

/// The bytes of an instruction that `field` takes up, as offsets.
pub(super) fn field_range(field: Field) -> std::ops::Range<usize> {
    let width = match field.kind {
        FieldKind::Relative | FieldKind::Absolute32 => 4,
        FieldKind::Absolute64 => 8,
    };
    usize::from(field.offset)..usize::from(field.offset) + width
}

/// The address that `bytes` give, in a field of an instruction that ends at `end`.
pub(super) fn field_target(kind: FieldKind, bytes: &[u8], end: Addr) -> Option<Addr> {
    Some(match kind {
        FieldKind::Relative => end.offset(i32::from_le_bytes(*bytes.first_chunk()?).into()),
        FieldKind::Absolute32 => Addr(u32::from_le_bytes(*bytes.first_chunk()?).into()),
        FieldKind::Absolute64 => Addr(u64::from_le_bytes(*bytes.first_chunk()?)),
    })
}

/// The 32-bit displacement of a direct call or branch.
pub(super) fn transfer_field(instruction: &Instruction) -> Option<Field> {
    let (Flow::Call(target) | Flow::Branch(_, target)) = instruction.flow else {
        return None;
    };
    Some(Field {
        target,
        offset: instruction.displacement_offset()?,
        kind: FieldKind::Relative,
        usage: Usage::Value,
    })
}
