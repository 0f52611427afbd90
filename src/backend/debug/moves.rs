//! Where each old address is now, in the forms that DWARF asks for.
//!
//! Lists in DWARF mix code that moved with code that did not, so addresses here are plain numbers.

use gimli::Range;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::fragments::{Edges, Fragment, Fragments, Packed, Ranges, Role, byte_at, merged, size};
use super::sites::{Clobber, Clobbers, Site};
use super::{Problem, Result};
use crate::backend::emit::{CodeMaps, Label, Moved, Piece, PieceKind};
use crate::base::ids::{Addr, OutAddr, Span};
use crate::plan::{CopyIndex, FunctionPlan};
use crate::recover::{Block, Graph, Program};

/// Compilers align functions to this, so a smaller gap between two is padding.
const FUNCTION_ALIGNMENT: u64 = 16;

#[derive(Default)]
pub(super) struct Moves {
    /// By the code that each new byte comes from: for lines and scopes.
    by_origin: Fragments,
    /// By where registers and stack were as they are at each new byte: for variables.
    by_state: Fragments,
    /// Old bodies that only jump to the new code, each standing for its first byte.
    old_entries: Fragments,
    /// The inlined calls, by old address. Elsewhere their code counts as the call.
    pub(super) sites: Vec<Site>,
    pub(super) clobbers: Clobbers,
    /// The old bodies, sorted.
    vacated: Vec<Range>,
}

impl Moves {
    /// `unpatched` are the old entries that do not lead to the new code.
    pub(super) fn new(
        program: &Program<'_>,
        maps: &CodeMaps<'_, '_>,
        unpatched: &[Addr],
    ) -> Result<Self> {
        let loads = program.image.file.loads();
        let base = loads.first().map_or(0, |load| load.address.0);
        if maps.placed.tables_start.0 - base >= u32::MAX.into() {
            return Err(Problem::Unsupported("the code is spread over 4 GiB"));
        }
        let unpatched: FxHashSet<Addr> = unpatched.iter().copied().collect();
        let described = Vec::from_iter(maps.iter());
        let (by_origin, by_state): (Vec<_>, Vec<_>) = described
            .par_iter()
            .map_init(Collector::default, |found, &function| {
                let plan = function.plan;
                found.function(function);
                found.old_body(plan, unpatched.contains(&plan.graph.ranges[0].start));
                (
                    Packed::all(found.by_origin.drain(..), base),
                    Packed::all(found.by_state.drain(..), base),
                )
            })
            .unzip();
        let with_padding = |&span: &Span| {
            let next = Span::sized(span.end, FUNCTION_ALIGNMENT)
                .select(&program.ranges, |it| it.span.start);
            range_of(Span::new(
                span.start,
                next.first().map_or(span.end, |it| it.span.start),
            ))
        };
        let old_ranges = described.iter().flat_map(|it| &it.plan.graph.ranges);
        let patched = described
            .iter()
            .map(|it| {
                let (entry, body) = (it.plan.graph.ranges[0], &it.plan.old_body);
                let in_use = body
                    .runs
                    .iter()
                    .map(|it| it.0)
                    .chain(body.ways_back.iter().map(|it| it.0));
                let ends = in_use
                    .map(|it| it.start)
                    .filter(|&start| start > entry.start);
                Span::new(entry.start, ends.fold(entry.end, Addr::min))
            })
            .filter(|it| !unpatched.contains(&it.start));
        let as_entry = |span: Span| Fragment {
            old: byte_at(span.start.0),
            new: range_of(span),
            role: Role::Filler,
        };
        let (by_origin, by_state) = rayon::join(
            || Fragments::new(by_origin, base),
            || Fragments::new(by_state, base),
        );
        let mut sites = Vec::from_iter(maps.iter().flat_map(sites_in));
        sites.sort_by_key(|it| it.call.begin);
        let mut clobbers = Vec::from_iter(maps.iter().flat_map(clobbers_in));
        clobbers.sort_by_key(|it| it.code.begin);
        Ok(Self {
            sites,
            clobbers: Clobbers(clobbers),
            by_origin,
            by_state,
            old_entries: Fragments::new(vec![Packed::all(patched.map(as_entry), base)], base),
            vacated: merged(old_ranges.map(with_padding)).into_vec(),
        })
    }

    fn vacated_in(&self, range: Range) -> impl Iterator<Item = &Range> {
        let first = self.vacated.partition_point(|it| it.end <= range.begin);
        self.vacated[first..]
            .iter()
            .take_while(move |it| it.begin < range.end)
    }

    /// Whether any of `range` has moved. Linkers point the ranges of discarded code at 0.
    pub(super) fn touches(&self, range: Range) -> bool {
        range.begin != 0 && self.vacated_in(range).next().is_some()
    }

    /// The stretches of `range` that have not moved.
    pub(super) fn unmoved(&self, range: Range) -> impl Iterator<Item = Range> {
        let last = Range {
            begin: range.end,
            end: range.end,
        };
        let mut begin = range.begin;
        (self.vacated_in(range).copied().chain([last]))
            .map(move |gone| Range {
                begin: std::mem::replace(&mut begin, gone.end),
                end: gone.begin,
            })
            .filter(|&it| size(it) > 0)
    }

    /// The copies of the stretches of `range` that have moved, by old address.
    pub(super) fn moved(&self, range: Range) -> impl Iterator<Item = Fragment> {
        self.by_origin
            .overlapping(range)
            .filter_map(move |it| it.clip(range))
    }

    /// The old bodies that start in `range`. A call through a pointer may pass their entries, and a
    /// debugger steps into a call only if it finds a line there.
    pub(super) fn old_entries(&self, range: Range) -> impl Iterator<Item = Fragment> {
        self.old_entries.overlapping(range)
    }

    /// The code of a unit that had `ranges`, sorted. It keeps them, for the old entries' lines.
    pub(super) fn unit_code(&self, ranges: &[Range]) -> Ranges {
        merged(ranges.iter().copied().chain(self.code(ranges)))
    }

    /// All the code that comes from `ranges`, sorted.
    pub(super) fn code(&self, ranges: &[Range]) -> Ranges {
        let real = ranges.iter().filter(|range| range.begin != 0);
        self.image(&self.by_origin, real.copied())
    }

    /// All the addresses at which registers and stack are as they were in `range`, sorted.
    pub(super) fn states(&self, range: Range) -> Ranges {
        self.image(&self.by_state, [range])
    }

    fn image(&self, fragments: &Fragments, ranges: impl IntoIterator<Item = Range>) -> Ranges {
        let mut edges = Edges::default();
        for range in ranges {
            self.unmoved(range).for_each(|range| edges.add(range));
            fragments.add_image(range, &mut edges);
        }
        edges.ranges()
    }

    /// Where the primary copy of the instruction at `old` starts. Padding leads to what follows.
    pub(super) fn point(&self, old: u64) -> u64 {
        let Some(body) = self.vacated_in(byte_at(old)).next() else {
            return old;
        };
        let mut later = self.by_origin.overlapping(Range {
            begin: old,
            end: body.end,
        });
        later
            .find(|it| it.role == Role::Primary)
            .map_or(old, |it| it.start_of(old))
    }

    /// Every copy of the instruction that holds `old`, the primary one first.
    pub(super) fn copies(&self, old: u64) -> SmallVec<[Fragment; 2]> {
        let is_copy = |it: &Fragment| it.role != Role::Filler && size(it.new) > 0;
        let mut copies: SmallVec<[Fragment; 2]> = self
            .by_origin
            .overlapping(byte_at(old))
            .filter(is_copy)
            .collect();
        copies.sort_by_key(|it| (it.role, it.new));
        copies
    }
}

#[derive(Default)]
struct Collector {
    by_origin: Vec<Fragment>,
    by_state: Vec<Fragment>,
    /// How far the current part is described.
    end: u64,
    /// The old byte that the last new one comes from.
    last_byte: Option<u64>,
    /// A jump or an inlined call that has just been left out.
    dropped: Option<(Range, Role)>,
}

impl Collector {
    fn function(&mut self, function: Moved<'_, '_>) {
        let plan = function.plan;
        for (planned, (start, part)) in plan.parts.iter().zip(function.parts()) {
            (self.end, self.last_byte, self.dropped) = (start.0, None, None);
            for &index in &planned.copies {
                match plan.stubs.has(index) {
                    true => self.stub(function, index),
                    false => self.copy(function, index),
                }
            }
            for piece in part.relay_pieces() {
                self.pad_to(new_range(start, piece).end, piece.state);
            }
            self.pad_to(start.0 + u64::from(part.size), plan.graph.ranges[0].start);
        }
    }

    fn old_body(&mut self, plan: &FunctionPlan<'_>, is_entry_unpatched: bool) {
        let running = plan.running_old_code(is_entry_unpatched).into_iter();
        let role = |is_alone| if is_alone { Role::Primary } else { Role::Extra };
        let running =
            running.map(|(span, is_alone)| Fragment::in_place(range_of(span), role(is_alone)));
        let entry = plan.graph.ranges[0].start;
        let jumps = plan
            .old_body
            .ways_back
            .iter()
            .filter(|it| is_entry_unpatched || it.0.start != entry);
        let jumps = jumps.map(|&(span, _)| Fragment {
            old: byte_at(span.start.0),
            new: range_of(span),
            role: Role::Filler,
        });
        let mut fragments = Vec::from_iter(running.chain(jumps));
        fragments.sort_by_key(|it| it.new.begin);
        fragments.into_iter().for_each(|it| self.add(it, None));
    }

    /// It counts as a prologue in which no variable has a place yet.
    fn stub(&mut self, function: Moved<'_, '_>, index: CopyIndex) {
        let (entry, (part, pieces)) = (
            function.plan.graph.ranges[0].start.0,
            function.pieces_of(index),
        );
        let new = Range {
            begin: self.end,
            end: pieces.last().map_or(self.end, |it| new_range(part, it).end),
        };
        append(
            &mut self.by_origin,
            Fragment {
                old: byte_at(entry),
                new,
                role: Role::Filler,
            },
        );
        (self.end, self.last_byte, self.dropped) = (new.end, Some(entry), None);
    }

    fn copy(&mut self, function: Moved<'_, '_>, index: CopyIndex) {
        let (graph, copy) = (&function.plan.graph, &function.plan.copies[index]);
        let (block, (part, pieces)) = (&graph.blocks[copy.block], function.pieces_of(index));
        let role = if copy.id.copy == 0 {
            Role::Primary
        } else {
            Role::Extra
        };
        // For the caller, inlined code is its call while that is under way.
        let in_call = block
            .inlined_at
            .map(|call| call_at(graph, call).map_or(call, |it| it.end - 1));
        let mut described = block.span.start.0;
        for piece in pieces.iter().filter(|it| it.size > 0 || in_call.is_none()) {
            let new = new_range(part, piece);
            self.pad_to(new.begin, in_call.unwrap_or(block.span.start));
            let filler = |old: Addr| Fragment {
                old: byte_at(old.0),
                new,
                role: Role::Filler,
            };
            let (fragment, state) = match (in_call, self.dropped.take()) {
                (Some(call), Some((old, role))) if old.end == call.0 + 1 => {
                    (Fragment { old, new, role }, in_call)
                }
                (Some(call), _) => (filler(call), None),
                // A side exit is the rest of a call that has begun, so no breakpoint belongs there.
                (None, _) if copy.is_added() && matches!(piece.kind, PieceKind::Edit(_)) => (
                    Fragment {
                        old: byte_at(block.span.end.0 - 1),
                        new,
                        role,
                    },
                    None,
                ),
                (None, _) => (
                    replaced(function.plan, block, piece)
                        .map_or(filler(piece.origin), |old| Fragment { old, new, role }),
                    (piece.state != piece.origin).then_some(piece.state),
                ),
            };
            self.add(fragment, state);
            if fragment.role != Role::Filler {
                described = fragment.old.end;
            }
            (self.end, self.last_byte) = (new.end, Some(fragment.old.end - 1));
        }
        if in_call.is_none() && described < block.span.end.0 {
            let old = Range {
                begin: described,
                end: block.span.end.0,
            };
            self.dropped = Some((old, role));
            let at = match pieces.last() {
                Some(last) => new_range(part, last).end,
                None => {
                    function
                        .address_of(Label::of(function.plan, copy.pruned_to.unwrap_or(index)))
                        .0
                }
            };
            self.by_origin.push(Fragment {
                old,
                new: Range { begin: at, end: at },
                role,
            });
        }
    }

    /// Padding belongs to the code before it, as it does in a compiler's output.
    fn pad_to(&mut self, address: u64, state: Addr) {
        if self.end < address {
            let old = byte_at(self.last_byte.unwrap_or(state.0));
            let new = Range {
                begin: self.end,
                end: address,
            };
            self.add(
                Fragment {
                    old,
                    new,
                    role: Role::Filler,
                },
                Some(state),
            );
            self.end = address;
        }
    }

    /// `state` is given where it is not the fragment's origin.
    fn add(&mut self, fragment: Fragment, state: Option<Addr>) {
        let old = state.map_or(fragment.old, |state| byte_at(state.0));
        append(&mut self.by_origin, fragment);
        append(&mut self.by_state, Fragment { old, ..fragment });
    }
}

fn sites_in<'a>(function: Moved<'a, 'a>) -> impl Iterator<Item = Site> + 'a {
    let plan = function.plan;
    let fragments = move |index: usize| {
        let block = &plan.graph.blocks[plan.copies[index].block];
        let (part, pieces) = function.pieces_of(CopyIndex::new(index));
        pieces
            .iter()
            .filter(|it| it.size > 0)
            .map(move |piece| Fragment {
                old: replaced(plan, block, piece).unwrap_or(byte_at(piece.origin.0)),
                new: new_range(part, piece),
                role: Role::Extra,
            })
    };
    plan.inlined_calls.iter().map(move |it| Site {
        call: range_of(it.call),
        callee: it.callee,
        fragments: it.copies.clone().flat_map(fragments).collect(),
        displaced: it.displaced.callee_saved_bits(),
    })
}

/// Inlined code with the padding in front of it, and the first byte of each side exit.
fn clobbers_in(function: Moved<'_, '_>) -> Vec<Clobber> {
    let (plan, mut clobbers) = (function.plan, Vec::<Clobber>::new());
    for planned in plan.parts.iter().filter(|_| !plan.inlined_calls.is_empty()) {
        let mut end = None;
        for &index in &planned.copies {
            let ((part, pieces), copy) = (function.pieces_of(index), &plan.copies[index]);
            let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else {
                continue;
            };
            let (start, last) = (new_range(part, first).begin, new_range(part, last).end);
            let begin = end.replace(last).unwrap_or(start);
            if !copy.is_added() || plan.stubs.has(index) {
                continue;
            }
            let site = plan
                .inlined_calls
                .partition_point(|it| it.copies.start <= index.index());
            let site = &plan.inlined_calls[site - 1];
            let end = if site.copies.contains(&index.index()) {
                last
            } else {
                start + 1
            };
            let spilt = site.spills.iter().fold(0, |bits, it| bits | 1 << it.0.0);
            match clobbers
                .last_mut()
                .filter(|it| (it.code.end, it.spilt) == (begin, spilt))
            {
                Some(before) => before.code.end = end,
                None => clobbers.push(Clobber {
                    code: Range { begin, end },
                    spilt,
                }),
            }
        }
    }
    clobbers
}

fn append(fragments: &mut Vec<Fragment>, next: Fragment) {
    match fragments.last_mut() {
        Some(last)
            if (last.old.end, last.new.end, last.role)
                == (next.old.begin, next.new.begin, next.role)
                && last.is_linear()
                && next.is_linear() =>
        {
            (last.old.end, last.new.end) = (next.old.end, next.new.end);
        }
        _ => fragments.push(next),
    }
}

/// The old instructions that a piece copies or replaces, if any.
fn replaced(plan: &FunctionPlan<'_>, block: &Block, piece: &Piece) -> Option<Range> {
    let span = match piece.kind {
        PieceKind::Copied => Span::sized(piece.origin, piece.size.into()),
        PieceKind::Branch { .. } => {
            Span::sized(piece.origin, 1)
                .select(&block.branches, |it| it.span.start)
                .first()?
                .span
        }
        PieceKind::Edit(edit) => Some(plan.edits.get(edit).replaces).filter(|it| !it.is_empty())?,
        _ => return None,
    };
    Some(range_of(span))
}

fn call_at(graph: &Graph<'_>, start: Addr) -> Option<Span> {
    let calls = Span::sized(start, 1).select(&graph.calls, |call| call.span.start);
    calls.first().map(|call| call.span)
}

fn new_range(part: OutAddr, piece: &Piece) -> Range {
    let begin = part.0 + u64::from(piece.offset);
    Range {
        begin,
        end: begin + u64::from(piece.size),
    }
}

fn range_of(span: Span) -> Range {
    Range {
        begin: span.start.0,
        end: span.end.0,
    }
}
