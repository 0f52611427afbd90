//! Stretches of code whose ends the program holds, to read between them or to ask what lies there.

use rustc_hash::FxHashSet;

use super::evidence::Evidence;
use super::finding::{Finding, Use, Used};
use super::loaded::{Loaded, code_segment_ends};
use super::place::Subject;
use crate::base::ids::{Addr, Span};
use crate::recover::{Program, RangeIndex, Skip};

/// Between two functions that are further apart, it is the pointers that are compared.
const NARROW: u64 = 64 << 10;

/// An address that one function takes, with all that is done with it.
struct End<'a> {
    address: Addr,
    findings: Vec<&'a Finding>,
}

impl End<'_> {
    fn is(&self, wanted: impl Fn(Use) -> bool) -> bool {
        self.findings.iter().any(|it| wanted(it.how))
    }

    fn is_ordered(&self) -> bool {
        self.is(|how| how == Use::Ordered)
    }

    fn meets(&self, other: &Self) -> bool {
        let is_comparison = |it: &&&Finding| matches!(it.how, Use::Compared | Use::Ordered);
        let mut own = self.findings.iter().filter(is_comparison);
        own.any(|own| other.findings.iter().any(|it| it.site == own.site))
    }
}

/// Gives the addresses from which code is read up to a known end.
pub(super) fn find(
    program: &Program<'_>,
    loaded: &Loaded<'_>,
    used: &[Used],
    evidence: &mut Evidence,
) -> FxHashSet<Addr> {
    let mut finder = Finder {
        program,
        loaded,
        used,
        evidence,
        wide: Vec::new(),
        read_to_an_end: FxHashSet::default(),
    };
    for taken in used.chunk_by(|a, b| program.range_at(a.0) == program.range_at(b.0)) {
        let direct = taken
            .iter()
            .filter_map(|(_, finding)| match finding.subject {
                Subject::Address(address) if finding.how != Use::Distances => {
                    Some((address, finding))
                }
                _ => None,
            });
        let mut direct: Vec<_> = direct
            .filter(|it| !program.is_inside_a_range(it.0))
            .collect();
        direct.sort_unstable();
        let ends = direct.chunk_by(|a, b| a.0 == b.0).map(|same| End {
            address: same[0].0,
            findings: same.iter().map(|it| it.1).collect(),
        });
        let ends: Vec<End> = ends.collect();
        let mut first = 0;
        for (place, end) in ends.iter().enumerate() {
            // One section may start where another ends.
            let section = program.image.code_section_at(end.address).map(|it| it.span);
            if section.is_some_and(|it| {
                it.start == end.address && ends.iter().any(|other| other.address == it.end)
            }) {
                continue;
            }
            // The image's start may belong with any end.
            if finder.close(&ends[first..place], end) && program.image.is_code(ends[first].address)
            {
                first = place + 1;
            }
        }
    }
    finder.hold_callers_in_wide_stretches();
    let read_to_an_end = finder.read_to_an_end;
    hold_blobs(program, evidence);
    read_to_an_end
}

struct Finder<'a> {
    program: &'a Program<'a>,
    loaded: &'a Loaded<'a>,
    used: &'a [Used],
    evidence: &'a mut Evidence,
    /// Each with whether another file is told of it, and whether it ends at a marker that is ordered.
    wide: Vec<(Span, bool, bool)>,
    read_to_an_end: FxHashSet<Addr>,
}

impl Finder<'_> {
    /// Finds the stretch that `end` closes, if any. `lower` are taken by the same function.
    /// Returns whether `end` is used up, and so starts no other stretch.
    fn close(&mut self, lower: &[End<'_>], end: &End<'_>) -> bool {
        let (program, image) = (self.program, &self.program.image);
        let section =
            (image.code_section_at(end.address - 1)).filter(|it| it.span.end == end.address);
        let ends_segment = code_segment_ends(image).any(|it| it == end.address);
        let last_code = || {
            image
                .code_sections
                .iter()
                .rfind(|it| it.span.end <= end.address)
        };
        let section = section.or_else(|| last_code().copied().filter(|_| ends_segment));
        let ends_a_range =
            program.range_at(end.address - 1).is_some() && program.range_at(end.address).is_none();
        let starts_something = program.function_with_entry(end.address).is_some()
            || !image.is_code(end.address)
                && (image.file.sections.iter())
                    .any(|it| it.is_loaded() && it.span.contains(end.address))
            || program.plt_slots.contains_key(&end.address);
        // It stands for the end of what lies before it, whatever is done with it.
        let is_marker =
            !starts_something && (section.is_some() || ends_a_range && !end.is(is_read));
        let is_in_padding = image.is_code(end.address) && program.range_at(end.address).is_none();

        let is_partner = |start: &&End<'_>| {
            start.is_ordered() && end.is_ordered()
                || start.is(is_read)
                    && (start.meets(end) || is_marker || is_in_padding && !end.is(is_read))
        };
        let start = (lower.iter().rfind(is_partner))
            .or(lower.last().filter(|_| is_marker && section.is_none()));
        let span = match (start, section) {
            (Some(start), _) => Span::new(start.address, end.address),
            // Nothing but the end of all code is worth having alone.
            (None, Some(section)) if is_marker || end.is_ordered() => {
                let is_own = lower.iter().any(|it| it.address == section.span.start);
                let is_named = section.name.first() != Some(&b'.');
                Span::new(
                    if is_own || is_named {
                        section.span.start
                    } else {
                        Addr(0)
                    },
                    end.address,
                )
            }
            _ => return false,
        };
        let has_all_text = (image.file.section(".text"))
            .is_some_and(|it| span.start <= it.span.start && it.span.end <= span.end);
        let is_narrow =
            !has_all_text && (span.size() <= NARROW || section.is_some_and(|it| it.span == span));
        let is_lost =
            |it: &End<'_>| !it.is_ordered() && it.is(|how| matches!(how, Use::Kept | Use::Handed));
        if start.is_some_and(|it| it.is(is_read) || is_narrow && is_lost(it)) {
            self.evidence.frozen.add(span);
            self.read_to_an_end.insert(span.start);
        }
        self.evidence
            .pinned
            .add(Span::new(span.start, span.end + 1));
        if is_narrow {
            self.evidence.hold_all(program, span, Skip::Bounded);
        } else if section.is_some() || self.loaded.is_bound(span.start) {
            self.wide
                .push((span, end.is(|how| how == Use::Handed), end.is_ordered()));
        }
        is_marker
    }

    /// In all of a program's code, only those functions stay whose own addresses may be held against the ends.
    fn hold_callers_in_wide_stretches(&mut self) {
        let program = self.program;
        self.wide.sort_unstable();
        self.wide.dedup();
        if self.wide.is_empty() {
            return;
        }
        let orders =
            |it: &&Used| (it.1.subject, it.1.how) == (Subject::ReturnAddress, Use::Ordered);
        let watchers: Vec<Addr> = self.used.iter().filter(orders).map(|it| it.0).collect();
        let has_any_caller = watchers.iter().any(|&it| program.is_address_taken(it));
        let callers = program.users_of(self.loaded, watchers);
        for &(span, is_handed, is_ordered) in &self.wide {
            if has_any_caller || is_ordered && imports_program_counters(program) {
                self.evidence.hold_all(program, span, Skip::Bounded);
                continue;
            }
            let inside = callers
                .iter()
                .filter(|&&it| span.contains(program.functions[it].entry));
            self.evidence
                .obstacles
                .extend(inside.map(|&it| (it, Skip::Bounded)));
            // The profiler of `-pg` counts only the calls that come from between them.
            if is_handed {
                let counted = program
                    .callers_of_imports(&self.loaded.far, &[b"mcount", b"_mcount", b"__fentry__"]);
                self.evidence
                    .obstacles
                    .extend(counted.into_iter().map(|it| (it, Skip::Bounded)));
            }
        }
    }
}

fn is_read(how: Use) -> bool {
    matches!(how, Use::Read { offset: None, .. })
}

/// Whether the file asks the C library or the unwinder where any of its code is running.
fn imports_program_counters(program: &Program<'_>) -> bool {
    let names: [&[u8]; 5] = [
        b"backtrace",
        b"sigaction",
        b"getcontext",
        b"_Unwind_GetIP",
        b"_Unwind_GetIPInfo",
    ];
    (program.image.dynamic_symbols.iter()).any(|it| !it.is_defined() && names.contains(&it.name))
}

/// Among compiled code, what has no unwind entries and is held by a symbol for data is one object,
/// which may be copied whole. Without symbols no function is found there either.
fn hold_blobs(program: &Program<'_>, evidence: &mut Evidence) {
    let image = &program.image;
    let symbols = image.symbols.iter().chain(&image.dynamic_symbols);
    let markers = symbols.filter(|it| {
        it.is_defined()
            && !it.is_function()
            && it.kind != object::elf::STT_SECTION
            && image.is_code(it.address)
    });
    let mut markers = Vec::from_iter(markers.map(|it| it.address));
    markers.sort_unstable();
    markers.dedup();
    let lacks_frame = |range: RangeIndex| {
        image
            .frames
            .covering(program.ranges[range].span.start)
            .is_none()
    };
    let mut done = Addr(0);
    for marker in markers {
        let rest = Span::new(
            marker,
            image
                .code_section_at(marker)
                .map_or(marker, |it| it.span.end),
        );
        let mut blob = program
            .ranges_over(rest)
            .take_while(|&it| lacks_frame(it))
            .peekable();
        // Where nothing has unwind entries, their lack says nothing.
        let is_unusual = image.frames.fdes.len() * 2 > program.ranges.len() - blob.clone().count();
        if marker >= done
            && blob.peek().is_some()
            && is_unusual
            && (program.is_address_taken(marker) || is_named_from_got(program, marker))
        {
            done = blob
                .last()
                .map_or(marker, |last| program.ranges[last].span.end);
            evidence.frozen.add(Span::new(marker, done));
            evidence.hold_all(program, Span::new(marker, done), Skip::ReadAsData);
        }
    }
}

/// The large code model takes an address by adding a constant to the GOT's.
fn is_named_from_got(program: &Program<'_>, address: Addr) -> bool {
    program.got_bases().any(|got| {
        let mut code = program.image.code_sections.iter();
        code.any(|it| memchr::memmem::find(it.bytes, &(address - got).to_le_bytes()).is_some())
    })
}
