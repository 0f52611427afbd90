//! Room for more program headers, right behind the ELF header.
//!
//! Putting the table anywhere else makes `strip` warn and `eu-strip` break the program. So the
//! sections behind the table move away: only headers and dynamic tags refer to those. Where they
//! cannot, a fixed-address file starts a page lower. That is the second choice because
//! `objcopy --only-keep-debug` warns about the gap.

use object::elf;

use super::OldBytes;
use super::huge_pages::Gap;
use crate::elf::{Elf, FileHeader, PAGE, Section, Segment};
use crate::error::{Error, Result};
use crate::ids::{Addr, FileOffset, OutAddr, Span};
use crate::recover::Program;
use crate::unwind::Placed;

const SEGMENT_HEADER_SIZE: u64 = 56;
/// Linux maps nothing below this by default.
const LOWEST_ADDRESS: u64 = 0x1_0000;

const ADDRESS_TAGS: [elf::DynamicTag; 10] = [
    elf::DT_HASH,
    elf::DT_GNU_HASH,
    elf::DT_SYMTAB,
    elf::DT_STRTAB,
    elf::DT_VERSYM,
    elf::DT_VERDEF,
    elf::DT_VERNEED,
    elf::DT_RELA,
    elf::DT_RELR,
    elf::DT_JMPREL,
];

#[derive(Default)]
pub(super) struct Headroom {
    /// How many bytes are put in front of the input's.
    pub(super) shift: u64,
    pub(super) gap: Gap,
    /// The sections that move, and where to.
    displaced: Span,
    destination: OutAddr,
}

impl Headroom {
    /// Finds room for `count` headers. Displaced sections go to `free` or above.
    pub(super) fn make(program: &Program<'_>, count: usize, free: OutAddr) -> Result<Self> {
        let file = program.image.file;
        let no_room = |why: &str| {
            Error::Unsupported(format!("there is no room for more program headers: {why}"))
        };
        let size = size_of::<FileHeader>() as u64 + count as u64 * SEGMENT_HEADER_SIZE;
        let first = file
            .loads()
            .first()
            .filter(|first| first.offset.0 == 0 && size <= PAGE);
        let first = first
            .ok_or_else(|| no_room("the file does not load its own headers, or has too many"))?;
        let headers = Span::sized(first.address, size);

        let mut stored: Vec<&Section> = file
            .sections
            .iter()
            .filter(|section| section.is_loaded() && !section.bytes.is_empty())
            .collect();
        stored.sort_by_key(|section| section.span);
        let is_in_the_way = |end: Addr| {
            stored
                .iter()
                .take_while(move |section| section.span.start < end)
        };
        if is_in_the_way(headers.end).next().is_none() && first.file_size >= size {
            return Ok(Self::default());
        }
        let can_shift = file.is_fixed_address() && first.address.0 >= LOWEST_ADDRESS + PAGE;
        let shift_or_fail = |why: &str| match can_shift {
            true => Ok(Self {
                shift: PAGE,
                ..Self::default()
            }),
            false => Err(no_room(why)),
        };

        let mut displaced = Span::new(
            stored
                .first()
                .map_or(headers.end, |section| section.span.start),
            headers.end,
        );
        // A segment of notes moves whole.
        for _ in 0..2 {
            let sections = is_in_the_way(displaced.end).map(|section| section.span);
            let segments = file
                .segments
                .iter()
                .filter(|segment| is_movable_segment(segment))
                .map(Segment::stored);
            let touched = sections.chain(segments.filter(|span| displaced.contains(span.start)));
            displaced.end = touched.map(|span| span.end).fold(displaced.end, Addr::max);
        }
        if let Some(section) =
            is_in_the_way(displaced.end).find(|section| !is_movable(section, file))
        {
            return shift_or_fail(&format!("{} cannot be moved", section.name.escape_ascii()));
        }
        let is_used = !Span::new(displaced.start + 1, headers.end)
            .select(&program.survey.data_starts, |&start| start)
            .is_empty();
        if displaced.end > first.stored().end || is_used {
            return shift_or_fail("the program uses what lies behind them");
        }
        let alignment = is_in_the_way(displaced.end)
            .map(|section| section.alignment)
            .fold(1, u64::max)
            .min(PAGE);
        Ok(Self {
            displaced,
            destination: free.align_up(alignment) + displaced.start.0 % alignment,
            ..Self::default()
        })
    }

    /// Where in the output a loaded byte of the input lies.
    pub(super) fn place(&self, old: FileOffset) -> FileOffset {
        old + self.shift + if old < self.gap.at { 0 } else { self.gap.size }
    }

    /// The new address of something that is displaced.
    pub(super) fn moved(&self, old: Addr) -> Option<OutAddr> {
        self.displaced
            .contains(old)
            .then(|| self.destination + (old - self.displaced.start))
    }

    /// Points the dynamic tags at the displaced sections' new place, and returns their bytes.
    pub(super) fn displace(&self, file: &Elf<'_>, old: &mut OldBytes<'_, '_>) -> Result<Placed> {
        if self.displaced.is_empty() {
            return Ok(Placed::default());
        }
        for entry in file
            .dynamic
            .iter()
            .filter(|entry| ADDRESS_TAGS.contains(&entry.tag))
        {
            if let Some(moved) = self.moved(Addr(entry.value)) {
                old.write(entry.location, &moved.0.to_le_bytes())?;
            }
        }
        Ok(Placed {
            address: self.destination,
            bytes: old.read(self.displaced)?,
        })
    }

    /// The output's program headers. `offset_of` gives the file offset of a new address.
    pub(super) fn segments(
        &self,
        file: &Elf<'_>,
        new_loads: &[Segment],
        unwind_index: Segment,
        offset_of: &dyn Fn(OutAddr) -> FileOffset,
    ) -> Vec<Segment> {
        let mut segments: Vec<Segment> = file
            .segments
            .iter()
            .map(|&segment| self.carried_over(segment, offset_of))
            .collect();
        let loads_end = segments
            .iter()
            .rposition(|segment| segment.kind == elf::PT_LOAD)
            .map_or(0, |last| last + 1);
        segments.splice(loads_end..loads_end, new_loads.iter().copied());
        match segments
            .iter_mut()
            .find(|segment| segment.kind == elf::PT_GNU_EH_FRAME)
        {
            Some(segment) => *segment = unwind_index,
            None => segments.push(unwind_index),
        }

        let size = segments.len() as u64 * SEGMENT_HEADER_SIZE;
        let start = size_of::<FileHeader>() as u64;
        let address = file.loads()[0].address - self.shift + start;
        for table in segments
            .iter_mut()
            .filter(|segment| segment.kind == elf::PT_PHDR)
        {
            *table = Segment {
                offset: FileOffset(start),
                address,
                physical_address: address.0,
                file_size: size,
                memory_size: size,
                ..*table
            };
        }
        segments
    }

    fn carried_over(
        &self,
        mut segment: Segment,
        offset_of: &dyn Fn(OutAddr) -> FileOffset,
    ) -> Segment {
        if let Some(moved) = self
            .moved(segment.address)
            .filter(|_| is_movable_segment(&segment))
        {
            return Segment {
                offset: offset_of(moved),
                address: Addr(moved.0),
                physical_address: moved.0,
                ..segment
            };
        }
        let distance = self.place(segment.offset) - segment.offset;
        if distance == 0 || segment.memory_size == 0 && segment.offset.0 == 0 {
            return segment;
        }
        if segment.kind == elf::PT_LOAD && !segment.keeps_alignment(distance) {
            // Offsets and addresses now agree only within a page.
            segment.alignment = segment.alignment.min(PAGE);
        }
        if segment.kind == elf::PT_LOAD && segment.offset.0 == 0 && segment.file_size > 0 {
            segment.address = segment.address - self.shift;
            segment.physical_address = segment.physical_address.wrapping_sub(self.shift);
            segment.file_size += self.shift;
            segment.memory_size += self.shift;
        } else {
            segment.offset = self.place(segment.offset);
        }
        segment
    }
}

fn is_movable_segment(segment: &Segment) -> bool {
    matches!(
        segment.kind,
        elf::PT_INTERP | elf::PT_NOTE | elf::PT_GNU_PROPERTY
    )
}

fn is_movable(section: &Section<'_>, file: &Elf<'_>) -> bool {
    let is_tagged = || {
        file.dynamic
            .iter()
            .any(|entry| ADDRESS_TAGS.contains(&entry.tag) && entry.value == section.span.start.0)
    };
    section.kind == elf::SHT_NOTE || section.name == b".interp" || is_tagged()
}
