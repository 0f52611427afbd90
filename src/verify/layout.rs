//! The headers: the output must be mapped like the input, with new segments above it.

use object::elf;

use super::mismatch::{Check, Mismatch, Pair};
use crate::elf::{Elf, LE, PAGE, Section, Segment};
use crate::ids::{Addr, Span};

const PROGRAM_HEADER_SIZE: u64 = 56;

/// The two files, and where the output keeps what.
pub(super) struct Files<'data> {
    pub(super) input: &'data Elf<'data>,
    pub(super) output: &'data Elf<'data>,
    pub(super) new_code: Span,
    pub(super) new_data: Span,
    /// Sections that made room for program headers, each with its new address.
    pub(super) displaced: Vec<(Span, Addr)>,
    /// Where the output's ELF header and program headers are loaded.
    pub(super) headers: Span,
}

impl<'data> Files<'data> {
    pub(super) fn check(input: &'data Elf<'data>, output: &'data Elf<'data>) -> Check<Self> {
        check_file_header(input, output)?;
        let (new_code, new_data) = check_added_loads(input, check_kept_loads(input, output)?)?;
        let files = Self {
            input,
            output,
            new_code,
            new_data,
            displaced: find_displaced(input, output, new_data),
            headers: loaded_headers(output),
        };
        files.check_room_for_headers()?;
        files.check_other_segments()?;
        Ok(files)
    }

    /// Where the output keeps the byte that the input has at `address`.
    pub(super) fn place_of(&self, address: Addr) -> Addr {
        let mut displaced = self.displaced.iter();
        match displaced.find(|(old, _)| old.contains(address)) {
            Some((old, new)) => *new + (address - old.start),
            None => address,
        }
    }

    /// The output's version of the input's `span`.
    pub(super) fn after(&self, span: Span) -> Option<&'data [u8]> {
        let place = self.place_of(span.start);
        self.output.bytes(Span::sized(place, span.size()))
    }

    /// Whether `address` points into a section of the input that gave way to program headers. Its
    /// very start may as well be the end of the old headers.
    pub(super) fn is_overwritten_by_headers(&self, address: Addr) -> bool {
        self.headers.contains(address) && self.place_of(address - 1) != address - 1
    }

    fn check_room_for_headers(&self) -> Check {
        for section in stored_sections(self.input) {
            let Span { start, end } = section.span;
            if start < self.headers.end && self.headers.start < end && self.place_of(start) == start
            {
                let name = section.name.escape_ascii();
                return Err(Pair::same(start).mismatch(format!("the headers overwrite {name}")));
            }
        }
        Ok(())
    }

    fn check_other_segments(&self) -> Check {
        let is_kept = |segment: &&Segment| {
            !matches!(
                segment.kind,
                elf::PT_LOAD | elf::PT_PHDR | elf::PT_GNU_EH_FRAME | elf::PT_NULL
            )
        };
        let mut kept = self.output.segments.iter().filter(is_kept);
        for old in self.input.segments.iter().filter(is_kept) {
            let kind = old.kind;
            let new = kept.next().filter(|new| new.kind == kind).ok_or_else(|| {
                Mismatch::general(format!("the program header {kind:?} is missing"))
            })?;
            let address = match old.file_size {
                0 => old.address,
                _ => self.place_of(old.address),
            };
            let same = new.flags == old.flags
                && new.address == address
                && new.memory_size == old.memory_size
                // The loader reads neither of these for any other kind.
                && (kind == elf::PT_GNU_RELRO || new.file_size == old.file_size)
                && (!matches!(kind, elf::PT_TLS | elf::PT_NOTE | elf::PT_GNU_PROPERTY)
                    || new.alignment == old.alignment)
                && (kind == elf::PT_GNU_RELRO || self.is_moved_whole(old));
            if !same {
                return Err(Pair::new(old.address, new.address)
                    .mismatch(format!("the program header {kind:?} differs")));
            }
        }
        if let Some(extra) = kept.next() {
            let what = format!("the program header {:?} is new", extra.kind);
            return Err(Mismatch::general(what));
        }
        self.check_header_table()?;
        self.output
            .segments
            .iter()
            .filter(|segment| segment.file_size > 0)
            .filter(|segment| !matches!(segment.kind, elf::PT_LOAD | elf::PT_GNU_RELRO))
            .try_for_each(|segment| check_offset(self.output, segment))
    }

    /// Whether the sections of a segment are still as far apart as they were.
    fn is_moved_whole(&self, segment: &Segment) -> bool {
        let shift = self.place_of(segment.address) - segment.address;
        stored_sections(self.input)
            .map(|section| section.span.start)
            .filter(|&start| segment.stored().contains(start))
            .all(|start| self.place_of(start) - start == shift)
    }

    /// The loader works out the load address from `PT_PHDR`.
    fn check_header_table(&self) -> Check {
        let size = self.output.segments.len() as u64 * PROGRAM_HEADER_SIZE;
        let describes_table = |table: &Segment| {
            table.offset.0 == self.output.header.e_phoff.get(LE)
                && (table.file_size, table.memory_size) == (size, size)
        };
        let sound = match self.output.segment(elf::PT_PHDR) {
            Some(table) => describes_table(table),
            None => self.input.segment(elf::PT_PHDR).is_none(),
        };
        if !sound || (self.headers.is_empty() && !loaded_headers(self.input).is_empty()) {
            return Err(Mismatch::general(
                "the program headers are not loaded where PT_PHDR says",
            ));
        }
        Ok(())
    }
}

pub(super) fn stored_sections<'file>(
    file: &'file Elf<'_>,
) -> impl Iterator<Item = &'file Section<'file>> {
    let sections = file.sections.iter();
    sections.filter(|section| section.is_loaded() && !section.bytes.is_empty())
}

fn check_file_header(input: &Elf<'_>, output: &Elf<'_>) -> Check {
    let fixed_fields = |file: &Elf<'_>| {
        let header = file.header;
        (
            object::bytes_of(header)[..size_of::<elf::Ident>()].to_vec(),
            header.e_type.get(LE),
            header.e_version.get(LE),
            header.e_flags.get(LE),
            header.e_ehsize.get(LE),
        )
    };
    if fixed_fields(input) != fixed_fields(output) {
        return Err(Mismatch::general("the ELF headers differ"));
    }
    Ok(())
}

/// Returns the output's further segments.
fn check_kept_loads<'file>(input: &Elf<'_>, output: &'file Elf<'_>) -> Check<&'file [Segment]> {
    let (kept, added) = (output.loads().split_at_checked(input.loads().len()))
        .ok_or_else(|| Mismatch::general("the output has fewer segments than the input"))?;
    for (index, (old, new)) in std::iter::zip(input.loads(), kept).enumerate() {
        let may_start_lower = index == 0 && input.is_fixed_address();
        // An alignment only guides the choice of a load address.
        let is_aligned = input.is_fixed_address() || new.alignment == old.alignment;
        let what = if new.flags != old.flags {
            "the segment's permissions differ"
        } else if new.in_memory().end != old.in_memory().end
            || new.stored().end != old.stored().end
            || !(new.address == old.address || may_start_lower && new.address < old.address)
        {
            "the segment's bounds differ"
        } else if !is_mappable(new) || !is_aligned {
            "the segment's alignment differs"
        } else {
            continue;
        };
        return Err(Pair::new(old.address, new.address).mismatch(what));
    }
    Ok(added)
}

/// Returns the new code and the new read-only data.
fn check_added_loads(input: &Elf<'_>, added: &[Segment]) -> Check<(Span, Span)> {
    let (mut code, mut data) = (Span::default(), Span::default());
    let mut free = (input.loads().last()).map_or(Addr(0), |last| last.in_memory().end);
    for load in added {
        let reject = |what| Err(Mismatch::in_output(load.address, what));
        let role = match load.flags {
            flags if flags == elf::PF_R | elf::PF_X => &mut code,
            flags if flags == elf::PF_R => &mut data,
            _ => return reject("a new segment is neither code nor read-only data"),
        };
        if !role.is_empty() {
            return reject(
                "more segments are new than one rewrite adds; \
                 verify each rewrite against its own input",
            );
        }
        if !is_mappable(load) || load.file_size != load.memory_size {
            return reject("a new segment has an impossible offset, alignment or size");
        }
        if load.address.0 / PAGE < free.0.div_ceil(PAGE) {
            return reject("a new segment shares a page with the one before it");
        }
        *role = load.stored();
        free = role.end;
    }
    Ok((code, data))
}

fn is_mappable(load: &Segment) -> bool {
    let alignment = load.alignment.max(1);
    alignment.is_power_of_two()
        && (load.file_size == 0
            || load
                .address
                .0
                .wrapping_sub(load.offset.0)
                .is_multiple_of(PAGE))
}

/// The kernel reads some segments by offset, and the dynamic loader by address.
fn check_offset(file: &Elf<'_>, segment: &Segment) -> Check {
    if file.offset_of(segment.stored()) != Some(segment.offset) {
        let what = format!("{:?} has an offset unlike its address", segment.kind);
        return Err(Mismatch::in_output(segment.address, what));
    }
    Ok(())
}

fn loaded_headers(file: &Elf<'_>) -> Span {
    let table = file.segments.len() as u64 * PROGRAM_HEADER_SIZE;
    let size = file.header.e_phoff.get(LE).saturating_add(table);
    let first = file.loads().first();
    first
        .filter(|load| load.offset.0 == 0 && size <= load.file_size)
        .map_or(Span::default(), |load| Span::sized(load.address, size))
}

/// Section headers only suggest these. The bytes, and all that points at them, are compared later.
fn find_displaced(input: &Elf<'_>, output: &Elf<'_>, new_data: Span) -> Vec<(Span, Addr)> {
    let is_found_through_headers = |section: &&Section| match section.kind {
        elf::SHT_NOTE => true,
        elf::SHT_PROGBITS => section.name == b".interp",
        elf::SHT_DYNSYM
        | elf::SHT_STRTAB
        | elf::SHT_HASH
        | elf::SHT_GNU_HASH
        | elf::SHT_GNU_VERSYM
        | elf::SHT_GNU_VERDEF
        | elf::SHT_GNU_VERNEED
        | elf::SHT_RELA
        | elf::SHT_RELR => !input.dynamic.is_empty(),
        _ => false,
    };
    let mut copies: Vec<_> = stored_sections(output)
        .filter(|section| new_data.contains(section.span.start))
        .collect();
    let copy_of = |old: &Section| {
        let is_copy = |new: &&Section| {
            (new.name, new.kind, new.span.size()) == (old.name, old.kind, old.span.size())
                && (new.span.start - old.span.start).is_multiple_of(old.alignment.max(1))
        };
        let index = copies.iter().position(is_copy)?;
        Some((old.span, copies.remove(index).span.start))
    };
    stored_sections(input)
        .filter(is_found_through_headers)
        .filter_map(copy_of)
        .collect()
}
