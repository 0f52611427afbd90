//! The headers: the output must be mapped like the input, with new segments above it.

use object::elf;

use super::displaced;
use super::mismatch::{Check, Mismatch, Pair};
use crate::base::ids::{Addr, Span};
use crate::format::elf::{Elf, LE, PAGE, Section, Segment};

const PROGRAM_HEADER_SIZE: u64 = 56;

/// The two files, and where the output keeps what.
pub(super) struct Files<'data> {
    pub(super) input: &'data Elf<'data>,
    pub(super) output: &'data Elf<'data>,
    pub(super) new_code: Span,
    pub(super) new_data: Span,
    /// Sections that made room for program headers, each with its new address.
    pub(super) displaced: Vec<(Span, Addr)>,
    /// The input's unwind data, if the output does not load it.
    pub(super) left_out: Span,
    /// Where the output's ELF header and program headers are loaded.
    pub(super) headers: Span,
}

impl<'data> Files<'data> {
    pub(super) fn check(input: &'data Elf<'data>, output: &'data Elf<'data>) -> Check<Self> {
        check_file_header(input, output)?;
        let left_out = left_out(input, output);
        let (new_code, new_data) =
            check_added_loads(input, output, &check_kept_loads(input, output, left_out)?)?;
        let files = Self {
            input,
            output,
            new_code,
            new_data,
            displaced: displaced::find(input, output),
            left_out,
            headers: loaded_headers(output),
        };
        files.check_room_for_headers()?;
        files.check_other_segments()?;
        displaced::check_unused(input, &files.displaced)?;
        check_appended(input, output)?;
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

    /// Whether `address` points at what is no longer there: a section that has moved or is left out,
    /// or the input's own headers if the output has them elsewhere.
    pub(super) fn is_overwritten_by_headers(&self, address: Addr) -> bool {
        let old = loaded_headers(self.input);
        self.place_of(address) != address
            || self.left_out.contains(address)
            || old.contains(address) && old.start != self.headers.start && !self.keeps(old)
    }

    /// Whether the input's `headers` are still there, and so is all that they lead to.
    fn keeps(&self, headers: Span) -> bool {
        self.output.bytes(headers) == self.input.bytes(headers)
            && self.displaced.is_empty()
            && self.input.segment(elf::PT_GNU_EH_FRAME).is_none()
    }

    /// The headers and the sections that moved may lie only where nothing has stayed.
    fn check_room_for_headers(&self) -> Check {
        let places = (self.displaced.iter()).map(|(old, new)| Span::sized(*new, old.size()));
        let first = self.output.loads().first().map_or(Addr(0), |it| it.address);
        let is_within = |outer: Span, it: Span| outer.start <= it.start && it.end <= outer.end;
        let is_left = |at: Addr| self.displaced.iter().any(|it| it.0.contains(at));
        let is_allowed = |&it: &Span| {
            is_within(self.new_data, it)
                || is_within(Span::sized(first, PAGE), it)
                || self.input.load_holding(it).is_some() && is_left(it.end - 1)
        };
        if let Some(place) = places.clone().find(|it| !is_allowed(it)) {
            let what =
                "a section has moved to neither the first page, the new data nor another's room";
            return Err(Mismatch::in_output(place.start, what));
        }
        let sections = self.input.sections.iter().filter(|it| it.is_loaded());
        for section in sections.filter(|it| {
            !it.span.is_empty() && !it.flags.contains(elf::SHF_TLS) || !it.bytes.is_empty()
        }) {
            let Span { start, end } = section.span;
            let overlaps = |it: Span| start < it.end && it.start < end;
            if self.place_of(start) == start && places.clone().chain([self.headers]).any(overlaps) {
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
                elf::PT_LOAD
                    | elf::PT_PHDR
                    | elf::PT_GNU_EH_FRAME
                    | elf::PT_GNU_SFRAME
                    | elf::PT_NULL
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

    /// The loader works out a program's load address from `PT_PHDR`.
    fn check_header_table(&self) -> Check {
        let size = self.output.segments.len() as u64 * PROGRAM_HEADER_SIZE;
        let describes_table = |table: &Segment| {
            table.offset.0 == self.output.header.e_phoff.get(LE)
                && (table.file_size, table.memory_size) == (size, size)
        };
        let sound = match self.output.segment(elf::PT_PHDR) {
            Some(table) => describes_table(table),
            None => self.input.segment(elf::PT_PHDR).is_none() || self.input.is_library(),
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

/// The input's unwind data, up to the next section or the end of its segment, if the output has no
/// section there. Whether old code still has its FDEs is checked with the others.
fn left_out(input: &Elf<'_>, output: &Elf<'_>) -> Span {
    let is_gone = |it: &&Section<'_>| {
        matches!(it.name, b".eh_frame" | b".eh_frame_hdr" | b".sframe")
            && !stored_sections(output).any(|new| new.span.contains(it.span.start))
    };
    let room = || {
        input.section(".eh_frame").filter(is_gone)?;
        let gone = stored_sections(input).filter(is_gone).map(|it| it.span);
        let span = gone.reduce(|a, b| Span::new(a.start.min(b.start), a.end.max(b.end)))?;
        let load = (input.load_holding(span)).filter(|it| it.file_size == it.memory_size)?;
        let others = (input.sections.iter()).filter(|it| it.is_loaded() && !is_gone(it));
        // `strip` ends a segment with its last section, without the padding behind that.
        let before = others
            .clone()
            .map(|it| it.span.end)
            .filter(|&it| it <= span.start);
        let padding = before.fold(load.address, Addr::max)..=span.start;
        let mut ends = output.loads().iter().map(|it| it.stored().end);
        let start = ends.find(|it| padding.contains(it)).unwrap_or(span.start);
        let behind = others
            .map(|it| it.span.start)
            .filter(|&it| it >= span.start);
        let end = behind.fold(load.stored().end, Addr::min);
        (span.end <= end).then(|| Span::new(start, end))
    };
    room().unwrap_or_default()
}

/// The input's segments without `left_out`, which may divide one in two.
pub(super) fn kept_loads(input: &Elf<'_>, left_out: Span) -> Vec<Segment> {
    let pieces = |load: &Segment| {
        let piece = |span: Span| Segment {
            address: span.start,
            offset: load.offset + (span.start - load.address),
            file_size: span.size(),
            memory_size: span.size(),
            ..*load
        };
        let Span { start, end } = load.stored();
        match !left_out.is_empty() && load.stored().contains(left_out.start) {
            true => Vec::from(
                [
                    Span::new(start, left_out.start),
                    Span::new(left_out.end, end),
                ]
                .map(piece),
            ),
            false => vec![*load],
        }
    };
    input.loads().iter().flat_map(pieces).collect()
}

/// Returns the output's further segments.
fn check_kept_loads(input: &Elf<'_>, output: &Elf<'_>, left_out: Span) -> Check<Vec<Segment>> {
    let loads = kept_loads(input, left_out);
    let old: Vec<_> = loads.iter().filter(|it| it.memory_size > 0).collect();
    let (mut old, mut new) = (old.as_slice(), output.loads().iter());
    while let Some(first) = old.first() {
        let load = (new.next())
            .ok_or_else(|| Mismatch::general("the output has fewer segments than the input"))?;
        let is_inside = |it: &&&Segment| it.address < load.in_memory().end;
        let members = old.iter().take_while(is_inside).count().max(1);
        let members = old.split_off(..members).unwrap_or_default();
        if let Some(what) = how_load_differs(input, output, members, load) {
            return Err(Pair::new(first.address, load.address).mismatch(what));
        }
    }
    Ok(new.copied().collect())
}

/// A segment of the output may stand for several neighbours in the input.
fn how_load_differs(
    input: &Elf<'_>,
    output: &Elf<'_>,
    members: &[&Segment],
    load: &Segment,
) -> Option<&'static str> {
    let (first, last) = (members.first()?, members.last()?);
    let keeps_flags = |it: &&Segment| {
        it.flags == load.flags || (it.flags, load.flags) == (elf::PF_R, elf::PF_R | elf::PF_X)
    };
    if !members.iter().all(keeps_flags) || members.iter().all(|it| it.flags != load.flags) {
        return Some("the segment's permissions differ");
    }
    let is_first = load.offset.0 == 0 && first.offset.0 == 0 && load.file_size > 0;
    let starts_lower = is_first && input.is_fixed_address() && load.address < first.address;
    let fills_first_page = is_first
        && last.file_size == last.memory_size
        && load.file_size == load.memory_size
        && load.memory_size <= PAGE
        && load.stored().end > last.stored().end;
    let stored = members.iter().rfind(|it| it.file_size > 0).unwrap_or(first);
    let keeps_end =
        load.in_memory().end == last.in_memory().end && load.stored().end == stored.stored().end;
    let keeps_zeros = |it: &&Segment| {
        let zeros = Span::new(it.stored().end, it.in_memory().end.min(load.stored().end));
        zeros.is_empty()
            || output
                .bytes(zeros)
                .is_some_and(|it| it.iter().all(|&it| it == 0))
    };
    if !(load.address == first.address || starts_lower)
        || !(keeps_end || fills_first_page)
        || !members.iter().all(keeps_zeros)
    {
        return Some("the segment's bounds differ");
    }
    // An alignment only guides the choice of a load address, and only if the offset has it too.
    let guide = |it: &Segment| {
        let is_met = (it.address.0.wrapping_sub(it.offset.0)).is_multiple_of(it.alignment.max(1));
        if is_met { it.alignment.max(PAGE) } else { PAGE }
    };
    let is_aligned =
        input.is_fixed_address() || members.iter().map(|it| guide(it)).max() == Some(guide(load));
    (!is_mappable(load) || !is_aligned).then_some("the segment's alignment differs")
}

/// Returns the new code and the new read-only data.
fn check_added_loads(input: &Elf<'_>, output: &Elf<'_>, added: &[Segment]) -> Check<(Span, Span)> {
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
    // One segment may hold both. Sections only suggest where the code ends: no walk may pass there.
    if data.is_empty() {
        let sections = stored_sections(output).filter(|it| it.is_code());
        let ends = sections
            .map(|it| it.span.end)
            .filter(|&end| end <= code.end);
        data = Span::new(ends.fold(code.start, Addr::max), code.end);
        code.end = data.start;
    }
    Ok((code, data))
}

/// A program may find such data by its offset or from the end of the file.
fn check_appended(input: &Elf<'_>, output: &Elf<'_>) -> Check {
    let Some((offset, bytes)) = input.appended() else {
        return Ok(());
    };
    let in_place = output.data.get(offset.0 as usize..).unwrap_or_default();
    if !in_place.starts_with(bytes) || !output.data.ends_with(bytes) {
        return Err(Mismatch::general(format!(
            "the {} bytes appended to the input are not both at their offset and at the end",
            bytes.len()
        )));
    }
    Ok(())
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
