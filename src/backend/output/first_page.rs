//! What lies behind the program headers, and which of it may move to make room for more.
//!
//! A section moves only if its format is known to hold no distance to anything else, and nothing
//! but headers and dynamic tags refers to it.

use std::collections::BTreeSet;

use object::elf;
use rayon::prelude::*;

use crate::base::ids::{Addr, Span};
use crate::format::elf::{Elf, Note, PAGE, Section, Segment};
use crate::recover::Program;

/// The tags that give a table's address, each with the tag of its size if it has one.
pub(super) const TABLE_TAGS: [(elf::DynamicTag, Option<elf::DynamicTag>); 10] = [
    (elf::DT_HASH, None),
    (elf::DT_GNU_HASH, None),
    (elf::DT_SYMTAB, None),
    (elf::DT_VERSYM, None),
    (elf::DT_VERDEF, None),
    (elf::DT_VERNEED, None),
    (elf::DT_STRTAB, Some(elf::DT_STRSZ)),
    (elf::DT_RELA, Some(elf::DT_RELASZ)),
    (elf::DT_RELR, Some(elf::DT_RELRSZ)),
    (elf::DT_JMPREL, Some(elf::DT_PLTRELSZ)),
];

pub(super) struct FirstPage {
    /// By address.
    pub(super) occupants: Vec<Occupant>,
    /// Whether the program refers to its own file header or program headers.
    pub(super) are_headers_used: bool,
}

/// A section, or the sections of a segment of notes, which move together.
#[derive(Clone, Copy)]
pub(super) struct Occupant {
    pub(super) span: Span,
    pub(super) alignment: u64,
    pub(super) can_move: bool,
    pub(super) content: Content,
}

/// The later, the more it matters that it lies in the first page: all that a core dump keeps.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Content {
    #[default]
    Other,
    Notes,
    BuildId,
}

impl FirstPage {
    /// `first` is the segment that loads the headers.
    pub(super) fn survey(program: &Program<'_>, first: &Segment) -> Self {
        let file = program.image.file;
        let page = Span::sized(first.address, PAGE);
        let sections = (file.sections.iter())
            .filter(|it| it.is_loaded() && !it.bytes.is_empty() && page.contains(it.span.start));
        let notes: Vec<Note<'_>> = file.notes().collect();
        let mut parts: Vec<Occupant> = sections.map(|it| Occupant::of(it, file, &notes)).collect();
        let segments = (file.segments.iter())
            .filter(|it| follows_its_sections(it) && it.file_size > 0 && page.contains(it.address));
        parts.extend(segments.map(|segment| Occupant {
            span: segment.stored(),
            alignment: segment.alignment.clamp(1, PAGE),
            can_move: parts_fill(file, segment.stored()),
            content: Content::Other,
        }));
        parts.sort_by_key(|part| part.span);
        parts.dedup_by(|next, last| {
            let overlaps = next.span.start < last.span.end;
            if overlaps {
                last.absorb(next);
            }
            overlaps
        });

        let headers_end = parts.first().map_or(page.end, |it| it.span.start);
        let headers = Span::new(first.address, headers_end);
        let movable = parts.iter().filter(|it| it.can_move);
        let end = movable.map(|it| it.span.end).fold(headers_end, Addr::max);
        let used = used_addresses(program, Span::new(first.address, end + 1));
        let maybe_used = words_into(file, Span::new(first.address, end.min(page.end) + 1));
        let any_in = |span: Span, sorted: &[Addr]| !span.select(sorted, |&it| it).is_empty();
        for part in &mut parts {
            // A word of data may be any number, so only one that names a table's start counts.
            let (named, suspect) = match part.content {
                Content::Other => (part.span, Span::sized(part.span.start, 1)),
                _ => (Span::new(part.span.start, part.span.end + 1), part.span),
            };
            part.can_move &= part.span.end <= first.stored().end
                && !any_in(named, &used)
                && !any_in(suspect, &maybe_used);
        }
        Self {
            occupants: parts,
            are_headers_used: any_in(headers, &used) || maybe_used.first() == Some(&first.address),
        }
    }
}

impl Occupant {
    fn of(section: &Section<'_>, file: &Elf<'_>, notes: &[Note<'_>]) -> Self {
        let own = || notes.iter().filter(|note| note.section == section.index);
        let (content, can_move) = match section.kind {
            elf::SHT_NOTE => (
                match own().any(Note::is_build_id) {
                    true => Content::BuildId,
                    false => Content::Notes,
                },
                own().next().is_some() && own().all(is_self_contained),
            ),
            _ => (
                Content::Other,
                section.name == b".interp" || is_whole_table(section, file),
            ),
        };
        Self {
            span: section.span,
            alignment: section.alignment.clamp(1, PAGE),
            can_move,
            content,
        }
    }

    fn absorb(&mut self, other: &Self) {
        self.span.end = self.span.end.max(other.span.end);
        self.alignment = self.alignment.max(other.alignment);
        self.can_move &= other.can_move;
        self.content = self.content.max(other.content);
    }

    /// Takes `size` bytes from the first of `holes` that has them from `least` on.
    pub(super) fn take_room(&self, size: u64, holes: &mut [Span], least: Addr) -> Option<Span> {
        holes.iter_mut().find_map(|hole| {
            let place = Span::sized(Addr(self.place_from(hole.start.max(least).0)), size);
            (place.end <= hole.end).then(|| {
                hole.start = place.end;
                place
            })
        })
    }

    /// The first address from `least` on that is aligned as its own is.
    pub(super) fn place_from(&self, least: u64) -> u64 {
        least + self.span.start.0.wrapping_sub(least) % self.alignment
    }
}

pub(super) fn follows_its_sections(segment: &Segment) -> bool {
    matches!(
        segment.kind,
        elf::PT_INTERP | elf::PT_NOTE | elf::PT_GNU_PROPERTY
    )
}

/// Whether only dynamic tags lead to these sections, wherever they lie.
pub(super) fn can_move_tables(program: &Program<'_>, tables: &[&Section<'_>]) -> bool {
    let file = program.image.file;
    let spans = tables.iter().map(|it| it.span);
    let all = spans.reduce(|a, b| Span::new(a.start.min(b.start), a.end.max(b.end)));
    let all = all.unwrap_or_default();
    let (used, maybe_used) = (used_addresses(program, all), words_into(file, all));
    let is_number = |value: Addr| {
        file.is_number_in_table(value) && program.survey.data_starts.binary_search(&value).is_ok()
    };
    tables.iter().all(|table| {
        is_whole_table(table, file)
            && !table.bytes.is_empty()
            && (table.span.select(&used, |&it| it).iter()).all(|&it| is_number(it))
            && maybe_used.binary_search(&table.span.start).is_err()
    })
}

/// Whether sections tell what `span` holds, from its first byte to its last.
fn parts_fill(file: &Elf<'_>, span: Span) -> bool {
    let spans = || (file.sections.iter().filter(|it| it.is_loaded())).map(|it| it.span);
    spans().any(|it| it.start == span.start) && spans().any(|it| it.end == span.end)
}

/// The ABI tag, the build id, gold's version, properties, and the JSON of packages and of `dlopen`.
fn is_self_contained(note: &Note<'_>) -> bool {
    matches!(
        (note.owner, note.kind),
        (b"GNU", 1 | 3 | 4 | 5) | (b"FDO", 0xcafe_1a7e | 0x407c_0c0a)
    )
}

/// Whether a tag names the section, and none names it together with another.
fn is_whole_table(section: &Section<'_>, file: &Elf<'_>) -> bool {
    let tables = TABLE_TAGS.iter().filter_map(|&(tag, size)| {
        let size = size.and_then(|it| file.dynamic_value(it));
        Some((Addr(file.dynamic_value(tag)?), size))
    });
    let mut own = tables
        .filter(|&(start, size)| Span::sized(start, size.unwrap_or(1)).contains(section.span.start))
        .peekable();
    own.peek().is_some()
        && own.all(|(start, size)| {
            start == section.span.start && size.is_none_or(|it| it == section.span.size())
        })
}

/// The addresses in `span` that code, relocations, dynamic symbols or unknown tags name, sorted.
fn used_addresses(program: &Program<'_>, span: Span) -> Vec<Addr> {
    let (image, survey) = (&program.image, &program.survey);
    let relocated = image.relocations.iter().flat_map(|it| {
        let target = (it.kind == elf::R_X86_64_RELATIVE).then_some(Addr(it.addend as u64));
        [Some(it.location), target].into_iter().flatten()
    });
    let defined = image.dynamic_symbols.iter().filter(|it| {
        let is_offset = it.kind == elf::STT_TLS || it.address == Addr(0);
        it.is_defined() && !is_offset
    });
    let is_known = |tag: elf::DynamicTag| {
        tag.0 <= elf::DT_RELRENT.0
            || tag == elf::DT_RELACOUNT
            || TABLE_TAGS.iter().any(|it| it.0 == tag)
    };
    let tagged = image.file.dynamic.iter().filter(|it| !is_known(it.tag));
    let mut used: Vec<Addr> = (span.select(&survey.data_starts, |&it| it).iter())
        .chain(&survey.header_reads)
        .copied()
        .chain(relocated)
        .chain(defined.map(|it| it.address))
        .chain(tagged.map(|it| Addr(it.value)))
        .filter(|&address| span.contains(address))
        .collect();
    used.sort_unstable();
    used
}

/// The addresses in `span` that a word of data may name without a relocation, sorted.
fn words_into(file: &Elf<'_>, span: Span) -> Vec<Addr> {
    const WORDS_PER_TASK: usize = 1 << 16;
    let is_fixed = file.is_fixed_address();
    let mut found = Vec::new();
    let own_notes = file.notes().filter(|note| !is_self_contained(note));
    let own_notes: BTreeSet<usize> = own_notes.map(|note| note.section).collect();
    let holders = (file.sections.iter())
        .filter(|it| it.is_program_data() || it.is_loaded() && own_notes.contains(&it.index));
    for section in holders {
        let skipped = section.span.start.0.wrapping_neg() % 4;
        let (words, _) = (section.bytes.get(skipped as usize..).unwrap_or_default()).as_chunks();
        let tasks = words.par_chunks(WORDS_PER_TASK).enumerate();
        found.par_extend(tasks.flat_map_iter(|(task, words)| {
            let mut at = section.span.start + skipped + (task * WORDS_PER_TASK * 4) as u64;
            let mut found = Vec::new();
            for &word in words {
                let value = i32::from_le_bytes(word);
                let (relative, absolute) = (at.offset(value.into()), Addr(value as u64));
                if span.contains(relative) {
                    found.push(relative);
                }
                if is_fixed && span.contains(absolute) {
                    found.push(absolute);
                }
                at = at + 4;
            }
            found
        }));
    }
    found.sort_unstable();
    found
}
