//! The output's program headers, and so the place in the file of everything that is loaded.

use object::elf::{self, ProgramFlags};

use super::first_page::follows_its_sections;
use super::headroom::{Headroom, SEGMENT_HEADER_SIZE, Saving};
use crate::backend::emit::BytesAt;
use crate::backend::unwind::Unwinding;
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, FileOffset, OutAddr, Span};
use crate::format::elf::{Elf, FileHeader, PAGE, Segment};
use crate::recover::Program;

/// The kernel can map code with these only where address and file offset agree modulo this size.
pub(super) const HUGE_PAGE: u64 = 2 << 20;
/// LLVM's linkers leave old code a page or two short of that, and zeros make up for it, as
/// they do for unwind data that is left out.
const MOST_ZEROS_FOR_HUGE_PAGES: u64 = 4 * PAGE;
/// A large file may have more, up to a 64th of what it loads.
const MOST_ZEROS_FOR_BCC: u64 = 4 * PAGE;
const MOST_ZEROS_FOR_BSS: u64 = 4 << 20;

/// How the segments differ from the input's. New ones are given by their addresses and sizes.
#[derive(Default)]
pub(super) struct Added {
    pub(super) zeros: Option<(OutAddr, u64)>,
    pub(super) are_zeros_writable: bool,
    pub(super) code: (OutAddr, u64),
    pub(super) data: (OutAddr, u64),
    /// Part of one of the input's, or empty.
    pub(super) left_out: Span,
    pub(super) suits_huge_pages: bool,
    /// [`HUGE_PAGE`] once the code's address suits that.
    pub(super) code_alignment: u64,
}

/// The `PT_LOAD` segments, by address.
pub(super) struct Loads(Vec<Segment>);

impl Loads {
    pub(super) fn arrange(file: &Elf<'_>, headroom: &Headroom, added: &Added) -> Result<Self> {
        // A hole is made once segments have been joined, so that those keep their numbers.
        let (tail, hole) = match divides(file, added.left_out) {
            true => (Span::default(), added.left_out),
            false => (added.left_out, Span::default()),
        };
        let mut parts = Vec::from_iter(file.loads().iter().map(|it| around(it, tail)[0]));
        for part in &mut parts {
            // In a fixed-address file an alignment only makes zeros, once the offsets have changed.
            if headroom.shift > 0 || !is_aligned(part) {
                part.alignment = part.alignment.min(PAGE);
            }
        }
        let first = &mut parts[0];
        let growth = headroom.shift + Span::new(first.stored().end, headroom.end).size();
        first.address = first.address - headroom.shift;
        first.physical_address = first.physical_address.wrapping_sub(headroom.shift);
        first.file_size += growth;
        first.memory_size += growth;
        let access = match added.are_zeros_writable {
            true => elf::PF_R | elf::PF_W,
            false => elf::PF_R,
        };
        parts.extend(added.zeros.map(|zeros| Segment {
            file_size: 0,
            ..new_segment(elf::PT_LOAD, zeros, access)
        }));
        parts.push(Segment {
            alignment: added.code_alignment,
            ..new_segment(elf::PT_LOAD, added.code, elf::PF_R | elf::PF_X)
        });
        parts.push(new_segment(elf::PT_LOAD, added.data, elf::PF_R));

        let mut loads: Vec<Segment> = Vec::new();
        for (number, part) in parts.into_iter().enumerate() {
            let is_joined = (headroom.savings.iter()).any(|it| it.joined() == Some(number));
            match loads.last_mut().filter(|_| is_joined) {
                Some(last) => join(last, &part),
                None => loads.push(part),
            }
        }
        let mut loads = Vec::from_iter(loads.iter().flat_map(|it| around(it, hole)));
        loads.retain(|load| load.memory_size > 0);
        assign_offsets(file, &mut loads, added)?;
        Ok(Self(loads))
    }

    fn at(&self, address: OutAddr) -> &Segment {
        let following = self.0.partition_point(|load| load.address.0 <= address.0);
        &self.0[following.saturating_sub(1)]
    }

    #[inline]
    pub(super) fn offset_of(&self, address: OutAddr) -> FileOffset {
        let load = self.at(address);
        load.offset + Span::new(load.address, Addr(address.0)).size()
    }

    /// For something that may have no bytes, and so lie at the very end of its segment's.
    pub(super) fn offset_near(&self, address: OutAddr) -> FileOffset {
        let load = self.at(address);
        self.offset_of(address).min(load.offset + load.file_size)
    }

    pub(super) fn stores(&self, span: Span) -> bool {
        !span.is_empty() && span.end <= self.at(span.start.unmoved()).stored().end
    }

    /// All the program headers.
    pub(super) fn headers(
        &self,
        program: &Program<'_>,
        headroom: &Headroom,
        unwinding: &Unwinding,
    ) -> Vec<Segment> {
        let file = program.image.file;
        let leading_to = |kind, table: &BytesAt, alignment| Segment {
            offset: self.offset_of(table.address),
            alignment,
            ..new_segment(kind, (table.address, table.bytes.len() as u64), elf::PF_R)
        };
        let index = leading_to(elf::PT_GNU_EH_FRAME, &unwinding.index, 4);
        let (mut headers, mut loads) = (Vec::new(), self.0.as_slice());
        for &segment in &file.segments {
            match segment.kind {
                elf::PT_NULL => {}
                elf::PT_PHDR if headroom.savings.contains(&Saving::OwnHeader) => {}
                elf::PT_LOAD => headers.extend(std::mem::take(&mut loads)),
                elf::PT_GNU_EH_FRAME => headers.push(index),
                elf::PT_GNU_SFRAME if !unwinding.sframe.bytes.is_empty() => {
                    headers.push(leading_to(segment.kind, &unwinding.sframe, 8));
                }
                _ => headers.push(self.carried_over(segment, headroom)),
            }
        }
        headers.extend(super::headroom::needs_new_index(program).then_some(index));
        let start = self.0[0].address.unmoved() + size_of::<FileHeader>() as u64;
        let table = (start, headers.len() as u64 * SEGMENT_HEADER_SIZE);
        for own in headers.iter_mut().filter(|it| it.kind == elf::PT_PHDR) {
            *own = Segment {
                offset: self.offset_of(start),
                alignment: own.alignment,
                ..new_segment(own.kind, table, own.flags)
            };
        }
        headers
    }

    fn carried_over(&self, mut segment: Segment, headroom: &Headroom) -> Segment {
        let moved = headroom.moved(segment.address);
        if let Some(moved) = moved.filter(|_| follows_its_sections(&segment)) {
            (segment.address, segment.physical_address) = (Addr(moved.0), moved.0);
        }
        if segment.address != Addr(0) {
            segment.offset = self.offset_of(segment.address.unmoved());
        }
        segment
    }
}

/// Whether its segment goes on behind `left_out`.
pub(super) fn divides(file: &Elf<'_>, left_out: Span) -> bool {
    let load = file.load_holding(left_out).filter(|_| !left_out.is_empty());
    load.is_some_and(|it| left_out.end < it.stored().end)
}

/// What a segment has before `left_out` and behind it. The second may be empty.
pub(super) fn around(load: &Segment, left_out: Span) -> [Segment; 2] {
    let is_cut = !left_out.is_empty() && load.stored().contains(left_out.start);
    let piece = |start: u64, file_size, memory_size| Segment {
        address: load.address + start,
        physical_address: load.physical_address.wrapping_add(start),
        file_size,
        memory_size,
        ..*load
    };
    if !is_cut {
        return [*load, piece(0, 0, 0)];
    }
    let (start, end) = (left_out.start - load.address, left_out.end - load.address);
    let behind = piece(end, load.file_size - end, load.memory_size - end);
    [piece(0, start, start), behind]
}

fn new_segment(
    kind: elf::ProgramType,
    (address, size): (OutAddr, u64),
    flags: ProgramFlags,
) -> Segment {
    Segment {
        kind,
        flags,
        offset: FileOffset(0),
        address: Addr(address.0),
        physical_address: address.0,
        file_size: size,
        memory_size: size,
        alignment: PAGE,
    }
}

fn is_aligned(load: &Segment) -> bool {
    let distance = load.address.0.wrapping_sub(load.offset.0);
    load.alignment.is_power_of_two() && distance.is_multiple_of(load.alignment)
}

fn join(load: &mut Segment, next: &Segment) {
    if next.file_size > 0 {
        load.file_size = next.stored().end - load.address;
    }
    load.memory_size = next.in_memory().end - load.address;
    load.flags |= next.flags;
    load.alignment = load.alignment.max(next.alignment);
}

/// The first number from `least` on that equals `model` modulo `modulus`, a power of two.
pub(super) fn next_alike(least: u64, model: u64, modulus: u64) -> u64 {
    least + model.wrapping_sub(least) % modulus
}

/// `perf` finds symbols by their place in the file, and puts those of `.bss` behind the stored
/// bytes. Code that lay there would go by their names. So it is stored before the writable
/// segments, or where that costs more, behind as many zeros as `.bss` has.
fn assign_offsets(file: &Elf<'_>, loads: &mut [Segment], added: &Added) -> Result<()> {
    let suits_huge_pages = added.suits_huge_pages;
    let is_code = |load: &Segment| load.flags.contains(elf::PF_X);
    let is_writable = |load: &&Segment| load.flags.contains(elf::PF_W);
    let mut order: Vec<usize> = (0..loads.len()).collect();
    let writable = || file.loads().iter().filter(is_writable);
    let zeros: u64 = writable().map(|it| it.memory_size - it.file_size).sum();
    let padding = writable().map(|it| it.alignment).fold(2 * PAGE, u64::max);
    // `strip` restores the order of addresses, and would then pad code to its huge page anew.
    if zeros > padding
        && !suits_huge_pages
        && let Some(first @ 1..) = loads.iter().position(|it| is_writable(&it))
    {
        order[first..].sort_by_key(|&it| !is_code(&loads[it]));
    }

    let largest_code = file.loads().iter().filter(|it| is_code(it));
    let largest_code = largest_code.max_by_key(|it| it.file_size);
    let appended = (file.appended()).map(|(start, bytes)| start.0..start.0 + bytes.len() as u64);
    let (mut free, mut free_for_code) = (0, 0);
    let text = file.section(".text").filter(|_| !suits_huge_pages);
    let text = text.filter(|_| !file.is_fixed_address() && has_symbols(file));
    let most_zeros =
        MOST_ZEROS_FOR_BCC.max(file.loads().iter().map(|it| it.file_size).sum::<u64>() / 64);
    let mut text_shift = None;
    for number in order {
        let load = &mut loads[number];
        let (address, alignment) = (load.address, load.alignment.max(PAGE));
        let from = |least| next_alike(least, address.0, alignment);
        let mut offset = match is_code(load) && free_for_code <= free + MOST_ZEROS_FOR_BSS {
            _ if number == 0 => 0,
            true => from(free.max(free_for_code)),
            false => from(free),
        };
        // bcc takes all code to be as far from its place in the file as `.text` is.
        if let Some(alike) = text_shift.and_then(|it| address.0.checked_sub(it))
            && is_code(load)
            && (offset..=from(free) + most_zeros).contains(&alike)
        {
            offset = from(alike);
        }
        let huge = next_alike(offset, address.0, HUGE_PAGE);
        if suits_huge_pages
            && number > 0
            && largest_code.is_some_and(|it| load.stored().contains(it.address))
            && huge - offset <= MOST_ZEROS_FOR_HUGE_PAGES + added.left_out.size()
        {
            offset = huge;
        }
        if let Some(taken) = &appended
            && offset < taken.end
            && taken.start < offset + load.file_size
        {
            if number == 0 {
                return Err(Error::Unsupported(
                    "the appended data lies where the output must have its first segment; \
                     use the file as it was before, and append the data to the output"
                        .into(),
                ));
            }
            offset = from(taken.end);
        }
        load.offset = FileOffset(offset);
        if text.is_some_and(|it| load.stored().contains(it.span.start)) {
            text_shift = address.0.checked_sub(offset);
        }
        free_for_code = free_for_code.max(offset + load.memory_size);
        if load.file_size > 0 {
            free = offset + load.file_size;
        }
    }
    Ok(())
}

fn has_symbols(file: &Elf<'_>) -> bool {
    file.companion.is_some() || file.sections.iter().any(|it| it.kind == elf::SHT_SYMTAB)
}
