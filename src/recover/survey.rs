//! One quick pass over all the code, to learn who refers to what.

use rayon::prelude::*;
use thin_vec::ThinVec;

use super::image::Image;
use super::ranges::{self, CodeRange};
use crate::base::ids::{Addr, Span};
use crate::x86::return_slot::may_touch_return_address;
use crate::x86::{Field, FieldKind, Flow, Instruction, Listing, Usage, encode};

/// An instruction's mention of an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reference {
    pub(crate) instruction: Addr,
    pub(crate) target: Addr,
    pub(crate) length: u8,
    pub(crate) role: Role,
    /// The offset and kind of the bytes that hold `target`. A short branch has none to patch.
    pub(crate) field: Option<(u8, FieldKind)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Call,
    Jump,
    ConditionalJump,
    Operand(Usage),
}

impl Reference {
    #[inline(always)]
    pub(super) fn operand(instruction: &Instruction, field: Field) -> Self {
        Self {
            instruction: instruction.address,
            target: field.target,
            length: instruction.length,
            role: Role::Operand(field.usage),
            field: Some((field.offset, field.kind)),
        }
    }

    /// The target of a direct call or branch.
    #[inline(always)]
    pub(super) fn transfer(instruction: &Instruction) -> Option<Self> {
        let (role, target) = match instruction.flow {
            Flow::Call(target) => (Role::Call, target),
            Flow::Branch(None, target) => (Role::Jump, target),
            Flow::Branch(Some(_), target) => (Role::ConditionalJump, target),
            _ => return None,
        };
        Some(Self {
            instruction: instruction.address,
            target,
            length: instruction.length,
            role,
            field: instruction
                .displacement_offset()
                .map(|offset| (offset, FieldKind::Relative)),
        })
    }

    pub(crate) fn is_jump(&self) -> bool {
        matches!(self.role, Role::Jump | Role::ConditionalJump)
    }

    pub(crate) fn is_transfer(&self) -> bool {
        !matches!(self.role, Role::Operand(_))
    }

    pub(crate) fn takes_address(&self) -> bool {
        self.role == Role::Operand(Usage::Value)
    }

    /// Whether the value may be a plain number that only looks like an address.
    pub(crate) fn is_absolute(&self) -> bool {
        matches!(
            self.field,
            Some((_, FieldKind::Absolute32 | FieldKind::Absolute64))
        )
    }
}

/// What a linear decode of one range or gap shows.
#[derive(Debug, Default)]
pub(crate) struct Scan {
    /// Its references to code, except for branches within itself.
    pub(crate) references: Vec<Reference>,
    /// Its prefetches of code, which neither read nor take an address.
    pub(crate) prefetches: ThinVec<Reference>,
    /// Its operands that name data, by address.
    data: Vec<DataUse>,
    /// Whether it is code throughout: all of it decodes, and branches reach every piece.
    pub(crate) is_pure_code: bool,
    pub(super) has_return: bool,
    pub(super) has_indirect_jump: bool,
    pub(super) may_touch_return_address: bool,
    /// The last instruction that is not padding.
    pub(crate) last: Option<Flow>,
}

#[derive(Clone, Copy, Debug)]
struct DataUse {
    target: Addr,
    /// Of the instruction, from the start of what was scanned.
    offset: u32,
    usage: Usage,
}

impl Scan {
    /// The data addresses that it takes or indexes from.
    pub(super) fn data_starts(&self) -> impl Iterator<Item = Addr> {
        let starts = self.data.iter().filter(|it| it.usage != Usage::Access);
        starts.map(|it| it.target)
    }

    /// The instruction, target and usage of each operand that names data. `span` is what was scanned.
    pub(super) fn data_uses(&self, span: Span) -> impl Iterator<Item = (Addr, Addr, Usage)> {
        (self.data.iter()).map(move |it| (span.start + it.offset.into(), it.target, it.usage))
    }
}

pub(crate) struct Survey {
    /// One for each code range.
    pub(crate) ranges: Vec<Scan>,
    /// The gaps that hold more than padding. They may be data, so their references are guesses.
    pub(crate) gaps: Vec<(Span, Scan)>,
    /// Sorted. Each is likely the start of a data object.
    pub(crate) data_starts: Vec<Addr>,
    /// The addresses near the headers that code reads or writes.
    pub(crate) header_reads: Vec<Addr>,
    /// The code addresses that operands take, and those that dynamic symbols give. Both are sorted.
    pub(super) taken: Vec<Addr>,
    pub(super) exported: Vec<Addr>,
}

impl Survey {
    /// One that has seen nothing in any of the ranges.
    pub(super) fn of_data_alone(ranges: usize, data_starts: Vec<Addr>) -> Self {
        Self {
            ranges: (0..ranges)
                .into_par_iter()
                .map(|_| Scan::default())
                .collect(),
            gaps: Vec::new(),
            data_starts,
            header_reads: Vec::new(),
            taken: Vec::new(),
            exported: Vec::new(),
        }
    }

    pub(super) fn take(image: &Image<'_>, ranges: &[CodeRange<'_>]) -> Self {
        let scans: Vec<Scan> = ranges
            .par_iter()
            .map_init(Scanner::default, |scanner, range| {
                scanner.scan(image, range.span)
            })
            .collect();
        let gaps: Vec<(Span, Scan)> = ranges::gaps(image, ranges)
            .into_par_iter()
            .map_init(Scanner::default, |scanner, gap| {
                (gap, scanner.scan(image, gap))
            })
            .filter(|(_, scan)| scan.last.is_some())
            .collect();
        let all = || {
            scans
                .par_iter()
                .chain(gaps.par_iter().map(|(_, scan)| scan))
        };
        let operands =
            all().flat_map_iter(|scan| scan.references.iter().filter(|it| !it.is_transfer()));
        let defined = image
            .dynamic_symbols
            .par_iter()
            .filter(|it| it.is_defined());
        let reads = all().flat_map_iter(|scan| &scan.data);
        let header_reads =
            reads.filter(|it| it.usage == Usage::Access && image.near_headers.contains(it.target));
        let header_reads = header_reads.map(|it| it.target).collect();
        Self {
            data_starts: sorted(all().flat_map_iter(Scan::data_starts)),
            taken: sorted(operands.map(|it| it.target)),
            exported: sorted(defined.map(|it| it.address)),
            ranges: scans,
            gaps,
            header_reads,
        }
    }
}

fn sorted(addresses: impl ParallelIterator<Item = Addr>) -> Vec<Addr> {
    let mut addresses: Vec<_> = addresses.collect();
    addresses.par_sort_unstable();
    addresses.dedup();
    addresses
}

#[derive(Default)]
struct Scanner<'data> {
    listing: Listing<'data>,
    /// For each byte, which of the marks below it has.
    marks: Vec<u8>,
    references: Vec<Reference>,
    data: Vec<DataUse>,
}

const INSTRUCTION: u8 = 1;
const TARGET: u8 = 2;
/// The start of code that nothing falls into.
const ISLAND: u8 = 4;

impl<'data> Scanner<'data> {
    fn scan(&mut self, image: &Image<'data>, span: Span) -> Scan {
        image.list(span, &mut self.listing);
        let mut flows = self.listing.backwards().map(|it| it.flow);
        let mut scan = Scan {
            last: flows.find(|flow| !flow.is_padding()),
            ..Scan::default()
        };
        self.marks.clear();
        self.marks.resize(span.size() as usize, 0);
        for (address, _) in self.listing.extents() {
            self.marks[(address - span.start) as usize] = INSTRUCTION;
        }
        let mut decodes = true;
        let (mut behind_barrier, mut seen_to) = (false, span.start);
        for (_, instruction) in self.listing.notable() {
            if behind_barrier && seen_to != instruction.address {
                self.marks[(seen_to - span.start) as usize] |= ISLAND;
                behind_barrier = false;
            }
            seen_to = instruction.end();
            let mark = &mut self.marks[(instruction.address - span.start) as usize];
            if instruction.is_padding() {
                behind_barrier &= *mark & TARGET == 0;
                continue;
            }
            if behind_barrier && !instruction.is_trap() {
                *mark |= ISLAND;
            }
            behind_barrier = instruction.flow.is_barrier();
            match instruction.flow {
                Flow::Next => {}
                Flow::Invalid => decodes = false,
                Flow::Return => scan.has_return = true,
                Flow::IndirectJump => scan.has_indirect_jump = true,
                Flow::Branch(_, target) if span.contains(target) => {
                    self.marks[(target - span.start) as usize] |= TARGET
                }
                _ => self.references.extend(Reference::transfer(&instruction)),
            }
            if instruction.memory.is_none() && instruction.immediate.is_none() {
                continue;
            }
            for field in instruction.operands() {
                if image.is_code(field.target) {
                    let reference = Reference::operand(&instruction, field);
                    match encode::is_code_prefetch(image.bytes(instruction.span())) {
                        true => scan.prefetches.push(reference),
                        false => self.references.push(reference),
                    }
                } else {
                    self.data.push(DataUse {
                        target: field.target,
                        offset: (instruction.address - span.start) as u32,
                        usage: field.usage,
                    });
                }
            }
        }
        if let Some(mark) = self.marks.get_mut((seen_to - span.start) as usize)
            && behind_barrier
        {
            *mark |= ISLAND;
        }
        (scan.references, scan.data) = (self.references.to_vec(), self.data.to_vec());
        self.references.clear();
        self.data.clear();
        let lengths = self.listing.extents().map(|(_, length)| length);
        scan.may_touch_return_address = may_touch_return_address(image.bytes(span), lengths);

        // Tables, landing pads and a function's other ranges lead to code that no branch here does.
        let has_hidden_edges = || {
            scan.has_indirect_jump
                || image
                    .frames
                    .covering(span.start)
                    .is_some_and(|fde| fde.lsda.is_some())
                || scan
                    .references
                    .iter()
                    .any(|reference| reference.role == Role::ConditionalJump)
        };
        let has_mark = |wanted, missing| {
            self.marks.iter().fold(false, |found, mark| {
                found | (mark & (wanted | missing) == wanted)
            })
        };
        scan.is_pure_code = decodes
            && !has_mark(TARGET, INSTRUCTION)
            && (!has_mark(ISLAND, TARGET) || has_hidden_edges());
        scan
    }
}
