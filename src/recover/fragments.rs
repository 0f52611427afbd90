//! Joining the ranges of functions that a compiler has already split, with or without symbols.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gimli::Pointer;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::image::{CodePointer, Image};
use super::ranges::{CodeRange, RangeIndex};
use super::survey::{Reference, Role, Survey};
use crate::base::disjoint_sets::DisjointSets;
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::addr_map::RawRecord;
use crate::format::elf::eh_frame::Row;
use crate::x86::Usage;

/// The ranges of one function.
pub(super) struct Group {
    /// The entry's range, then the others by address.
    pub(super) ranges: SmallVec<[RangeIndex; 4]>,
    pub(super) has_several_entries: bool,
}

/// How the start of a range is reached.
#[derive(Clone, Default)]
struct Arrivals {
    is_called: bool,
    is_address_taken: bool,
    /// The ranges that jump there, and whether by a conditional jump.
    jumps: Vec<(RangeIndex, bool)>,
}

pub(super) fn group(
    image: &Image<'_>,
    ranges: &[CodeRange<'_>],
    survey: &Survey,
    pointers: &[CodePointer],
    records: &[RawRecord<'_>],
) -> Vec<Group> {
    let mut joiner = Joiner {
        image,
        ranges,
        functions: DisjointSets::new(ranges.len()),
        arrivals: vec![Arrivals::default(); ranges.len()],
        is_fragment: Vec::new(),
        is_recorded: vec![false; ranges.len()],
        is_rewritten: image.file.is_rewritten(),
    };
    joiner.follow_references(survey, pointers);
    joiner.is_fragment = (0..ranges.len())
        .into_par_iter()
        .map(|index| joiner.looks_like_fragment(RangeIndex::new(index)))
        .collect();
    joiner.follow_slots(survey);
    joiner.follow_records(records);
    joiner.follow_jumps_to_fragments();
    joiner.follow_landing_pads();
    joiner.follow_tables(survey, pointers);

    let mut groups = vec![SmallVec::new(); ranges.len()];
    for index in (0..ranges.len()).map(RangeIndex::new) {
        groups[joiner.leader(index)].push(index);
    }
    groups.retain(|members| !members.is_empty());
    (groups
        .into_par_iter()
        .map(|members| joiner.choose_entry(members)))
    .collect()
}

/// Whether the name is one that compilers give to a part of a function.
fn is_part_name(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    [".cold", ".eh"].iter().any(|suffix| name.ends_with(suffix))
        || [".cold.", ".__part."]
            .iter()
            .any(|suffix| stem.ends_with(suffix))
}

struct Joiner<'a, 'data> {
    image: &'a Image<'data>,
    ranges: &'a [CodeRange<'data>],
    functions: DisjointSets,
    arrivals: Vec<Arrivals>,
    is_fragment: Vec<bool>,
    /// The fragments whose owner the address map names.
    is_recorded: Vec<bool>,
    is_rewritten: bool,
}

impl Joiner<'_, '_> {
    fn range_at(&self, address: Addr) -> Option<RangeIndex> {
        find_containing(self.ranges, address, |range| range.span).map(RangeIndex::new)
    }

    fn span(&self, index: RangeIndex) -> Span {
        self.ranges[index.index()].span
    }

    fn leader(&mut self, index: RangeIndex) -> RangeIndex {
        RangeIndex::new(self.functions.leader(index.index()))
    }

    fn join(&mut self, one: RangeIndex, other: RangeIndex) {
        // In an output of ours, new code and the old bodies jump into each other.
        let segment = |range| {
            self.image
                .file
                .load_holding(self.span(range))
                .map(|it| it.address)
        };
        if !self.is_rewritten || segment(one) == segment(other) {
            self.functions.merge(one.index(), other.index());
        }
    }

    /// Notes how each start is reached. A jump into a range's middle comes from its own function.
    fn follow_references(&mut self, survey: &Survey, pointers: &[CodePointer]) {
        let starts: FxHashMap<Addr, RangeIndex> = (self.ranges.iter().enumerate())
            .map(|(index, range)| (range.span.start, RangeIndex::new(index)))
            .collect();
        let marks: Vec<[AtomicBool; 2]> = self.ranges.iter().map(|_| Default::default()).collect();
        // Calls are most of the references, so they are sorted out on all threads.
        let is_jump = |reference: &&Reference| {
            let mark = match reference.role {
                Role::Call => 0,
                Role::Operand(_) => 1,
                Role::Jump | Role::ConditionalJump => return true,
            };
            let mark = starts.get(&reference.target).map(|&to| &marks[to][mark]);
            if let Some(mark) = mark.filter(|mark| !mark.load(Relaxed)) {
                mark.store(true, Relaxed);
            }
            false
        };
        let jumps: Vec<_> = (survey.ranges.par_iter().enumerate())
            .flat_map_iter(|(from, scan)| {
                let jumps = scan.references.iter().filter(is_jump);
                jumps.map(move |jump| (RangeIndex::new(from), jump.target, jump.role))
            })
            .collect();
        // Code in no known function marks what it calls, too.
        for reference in survey.gaps.iter().flat_map(|it| &it.1.references) {
            is_jump(&reference);
        }
        for (arrivals, marks) in self.arrivals.iter_mut().zip(marks) {
            [arrivals.is_called, arrivals.is_address_taken] = marks.map(AtomicBool::into_inner);
        }
        for (from, target, role) in jumps {
            if let Some(&to) = starts.get(&target) {
                self.arrivals[to]
                    .jumps
                    .push((from, role == Role::ConditionalJump));
            } else if let Some(to) = self.range_at(target) {
                self.join(from, to);
            }
        }
        for to in pointers
            .iter()
            .filter_map(|pointer| starts.get(&pointer.target))
        {
            self.arrivals[*to].is_address_taken = true;
        }
        let exported = self
            .image
            .dynamic_symbols
            .iter()
            .filter(|symbol| symbol.is_defined());
        for address in exported
            .map(|symbol| symbol.address)
            .chain([self.image.file.entry()])
        {
            if let Some(&to) = starts.get(&address) {
                self.arrivals[to].is_called = true;
            }
        }
    }

    fn looks_like_fragment(&self, index: RangeIndex) -> bool {
        let arrivals = &self.arrivals[index];
        if arrivals.is_called {
            return false;
        }
        if let Some(name) = self.ranges[index.index()].names.first() {
            return is_part_name(name);
        }
        // GCC makes no conditional tail calls, and Clang rarely one that is a function's only use.
        let is_only_branched_to = !arrivals.is_address_taken
            && arrivals.jumps.iter().any(|&(_, conditional)| conditional)
            && arrivals.jumps.windows(2).all(|pair| pair[0].0 == pair[1].0)
            && self.handling(index) == self.handling(arrivals.jumps[0].0);
        is_only_branched_to || self.starts_inside_a_frame(self.span(index).start)
    }

    /// The personality routine, and whether it has a table. The parts of a function agree in both.
    fn handling(&self, index: RangeIndex) -> (Option<Pointer>, bool) {
        let frames = &self.image.frames;
        let Some(found) = frames.covering(self.span(index).start) else {
            return (None, false);
        };
        let fde = frames.fde_at(found.address).ok();
        (fde.and_then(|fde| fde.personality()), found.lsda.is_some())
    }

    fn starts_inside_a_frame(&self, start: Addr) -> bool {
        let frames = &self.image.frames;
        let rows = frames
            .covering(start)
            .and_then(|fde| frames.rows(&frames.fde_at(fde.address).ok()?).ok());
        rows.is_some_and(|rows| {
            rows.first()
                .is_some_and(|(_, row)| row.cfa != Row::ENTRY_CFA)
        })
    }

    /// What has no name, and whose address is loaded from a word of its own, is called through that.
    fn follow_slots(&mut self, survey: &Survey) {
        let unnamed = (self.ranges.iter().enumerate())
            .filter(|(index, range)| self.is_fragment[*index] && range.names.is_empty());
        let starts = FxHashMap::from_iter(unnamed.map(|(index, range)| (range.span.start, index)));
        let called: Vec<usize> = (self.ranges.par_iter().zip(&survey.ranges))
            // A function with an indirect jump may be loading a label of its own.
            .filter(|(_, scan)| !starts.is_empty() && !scan.has_indirect_jump)
            .flat_map_iter(|(range, scan)| scan.data_uses(range.span))
            .filter(|&(.., usage)| usage == Usage::Access)
            .filter_map(|(_, slot, _)| starts.get(&self.image.word_at(slot)?).copied())
            .collect();
        for index in called {
            self.is_fragment[index] = false;
        }
    }

    fn follow_records(&mut self, records: &[RawRecord<'_>]) {
        for record in records.iter().filter(|record| record.spans.len() > 1) {
            let Some(entry) = self.range_at(record.spans[0].start) else {
                continue;
            };
            for span in record.spans[1..].iter().filter(|span| !span.is_empty()) {
                if let Some(part) = self.range_at(span.start) {
                    self.is_fragment[part] = part != entry;
                    self.is_recorded[part] = true;
                    self.join(entry, part);
                }
            }
        }
    }

    /// Whether the range is beyond doubt the start of a function.
    fn is_entry(&self, index: RangeIndex) -> bool {
        let arrivals = &self.arrivals[index];
        !self.is_fragment[index]
            && (arrivals.is_called
                || arrivals.is_address_taken
                || !self.ranges[index.index()].names.is_empty())
    }

    /// For each range, the entry that it has been joined with so far.
    fn entries(&mut self) -> Vec<Option<RangeIndex>> {
        let all = (0..self.ranges.len()).map(RangeIndex::new);
        let mut by_leader = vec![None; self.ranges.len()];
        for entry in Vec::from_iter(all.clone().filter(|&it| self.is_entry(it))) {
            by_leader[self.leader(entry)] = Some(entry);
        }
        all.map(|it| by_leader[self.leader(it)]).collect()
    }

    fn follow_jumps_to_fragments(&mut self) {
        let entries = self.entries();
        for to in (0..self.ranges.len()).map(RangeIndex::new) {
            if !self.is_fragment[to] {
                continue;
            }
            // GCC jumps to the end of its own fragment for what it holds unreachable.
            let previous = (to.index().checked_sub(1).map(RangeIndex::new))
                .filter(|&it| self.is_fragment[it] && self.span(it).end == self.span(to).start)
                .map(|it| self.leader(it));
            let mut jumps = self.arrivals[to].jumps.clone();
            let has_other_owner = (jumps.iter())
                .any(|&(from, _)| !self.is_fragment[from] && Some(self.leader(from)) != previous);
            jumps.retain(|&(from, _)| !has_other_owner || Some(self.leader(from)) != previous);
            // Its fragment may also be empty, and share its address with the next function's.
            let mut claimants = jumps.iter().filter_map(|&(from, _)| entries[from]);
            let owner = entries[to].or_else(|| {
                let first = claimants.next()?;
                claimants.all(|it| it == first).then_some(first)
            });
            for (from, _) in jumps {
                if entries[from].is_none() || entries[from] == owner {
                    self.join(from, to);
                }
            }
        }
    }

    fn follow_landing_pads(&mut self) {
        let (file, frames) = (self.image.file, &self.image.frames);
        for fde in &frames.fdes {
            // Pads can lie in another range only if the table names a base for them.
            let first_byte = fde.lsda.and_then(|lsda| file.bytes_from(lsda).first());
            if first_byte.is_none_or(|&encoding| encoding == gimli::DW_EH_PE_omit.0) {
                continue;
            }
            let sites = frames
                .lsda(file, fde)
                .ok()
                .flatten()
                .unwrap_or_default()
                .call_sites;
            for pad in sites.iter().filter_map(|site| site.pad) {
                if let (Some(from), Some(to)) = (self.range_at(fde.code.start), self.range_at(pad))
                {
                    self.join(from, to);
                }
            }
        }
    }

    /// Finds the owners of fragments that only a jump table leads to.
    fn follow_tables(&mut self, survey: &Survey, pointers: &[CodePointer]) {
        if !self.is_fragment.contains(&true) {
            return;
        }
        let mut locations: Vec<Addr> = pointers.iter().map(|pointer| pointer.location).collect();
        locations.sort_unstable();
        let dispatchers = survey
            .ranges
            .iter()
            .enumerate()
            .filter(|(_, scan)| scan.has_indirect_jump);
        let (image, entries) = (self.image, self.entries());
        for (from, scan) in dispatchers {
            for table in scan.data_starts() {
                let next = survey.data_starts.partition_point(|&start| start <= table);
                let end = survey.data_starts.get(next).map_or(u64::MAX, |next| next.0);
                let is_absolute = locations.binary_search(&table).is_ok();
                let targets = (table.0..end)
                    .step_by(if is_absolute { 8 } else { 4 })
                    .map_while(|at| match is_absolute {
                        true => image.word_at(Addr(at)),
                        false => image.relative_entry(table, Addr(at)),
                    })
                    .take_while(|&target| image.is_code(target));
                let from = RangeIndex::new(from);
                let reached = Vec::from_iter(targets.filter_map(|target| {
                    let to = self.range_at(target)?;
                    let is_foreign = (entries[from].zip(entries[to])).is_some_and(|(a, b)| a != b);
                    (!is_foreign || self.span(to).start != target).then_some(to)
                }));
                let own = self.leader(from);
                if reached.iter().any(|&to| self.leader(to) == own) {
                    for to in reached {
                        // An unreachable default lies one past its part, where another may start.
                        if self.is_fragment[to] && !self.is_recorded[to] {
                            self.join(from, to);
                        }
                    }
                }
            }
        }
    }

    fn choose_entry(&self, mut members: SmallVec<[RangeIndex; 4]>) -> Group {
        let evidence = |&index: &RangeIndex| {
            let arrivals = &self.arrivals[index];
            let is_member = |(from, _): &(RangeIndex, bool)| members.binary_search(from).is_ok();
            let is_entered = arrivals.is_called || !arrivals.jumps.iter().all(is_member);
            let is_whole = !self.is_fragment[index];
            let is_named = !self.ranges[index.index()].names.is_empty();
            (
                is_whole && (is_entered || is_named),
                is_whole,
                arrivals.jumps.is_empty(),
                arrivals.is_address_taken,
            )
        };
        let has_several_entries = members.iter().filter(|member| evidence(member).0).count() > 1;
        // Of equals this takes the last, as linkers put cold code first.
        let entry = (0..members.len())
            .max_by_key(|&at| evidence(&members[at]))
            .unwrap_or(0);
        members[..=entry].rotate_right(1);
        Group {
            ranges: members,
            has_several_entries,
        }
    }
}
