//! What gathering evidence asks of a program.

use object::elf;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::far::Far;
use super::loaded::Loaded;
use crate::base::ids::{Addr, Span, find_containing};
use crate::recover::{FunctionIndex, Program, RangeIndex, Reference};

impl Program<'_> {
    pub(super) fn ranges_over(
        &self,
        span: Span,
    ) -> impl DoubleEndedIterator<Item = RangeIndex> + Clone + use<> {
        let first = self.ranges.partition_point(|it| it.span.end <= span.start);
        let end = self.ranges.partition_point(|it| it.span.start < span.end);
        (first..end).map(RangeIndex::new)
    }

    /// Whether the address is in a function and is not its entry.
    pub(super) fn is_inside_a_range(&self, address: Addr) -> bool {
        self.function_with_entry(address).is_none() && self.range_at(address).is_some()
    }

    pub(super) fn has_indirect_jump(&self, function: FunctionIndex) -> bool {
        (self.functions[function].ranges.iter()).any(|&it| self.survey.ranges[it].has_indirect_jump)
    }

    /// Whether control goes on at `next` after a call, direct or through a slot.
    pub(super) fn may_return(&self, callee: Option<Addr>, next: Addr) -> bool {
        !callee.is_some_and(|it| self.dead_ends.contains(&it))
            && self
                .range_at(next - 1)
                .is_none_or(|it| self.ranges[it].span.end != next)
    }

    pub(super) fn names_in_an_operand(&self, instruction: Addr, target: Addr) -> bool {
        let scan = self.range_at(instruction).map(|it| &self.survey.ranges[it]);
        let own =
            scan.map(|it| Span::sized(instruction, 1).select(&it.references, |it| it.instruction));
        own.is_some_and(|own| own.iter().any(|it| it.target == target))
    }

    /// Whether a word of data, an operand or a dynamic symbol gives this address.
    pub(crate) fn is_address_taken(&self, address: Addr) -> bool {
        self.is_pointed_at(address) || self.survey.exported.binary_search(&address).is_ok()
    }

    pub(super) fn is_pointed_at(&self, address: Addr) -> bool {
        !Span::sized(address, 1)
            .select(&self.pointers, |it| it.target)
            .is_empty()
            || self.survey.taken.binary_search(&address).is_ok()
    }

    /// The range or gap at `address`, if it is known to hold more than instructions.
    pub(super) fn data_in_code_at(&self, address: Addr) -> Option<Span> {
        match self.range_at(address) {
            Some(range) => (self.is_inside_a_range(address)
                || !self.survey.ranges[range].is_pure_code)
                .then(|| self.ranges[range].span),
            None => {
                let gap = find_containing(&self.survey.gaps, address, |it| it.0)?;
                Some(self.survey.gaps[gap].0)
            }
        }
    }

    /// The functions that call one of these entries, take its address or reach it by tail calls.
    pub(super) fn users_of(
        &self,
        loaded: &Loaded<'_>,
        mut entries: Vec<Addr>,
    ) -> Vec<FunctionIndex> {
        let (mut users, mut seen) = (Vec::new(), FxHashSet::default());
        while !entries.is_empty() {
            let wanted = FxHashSet::from_iter(entries.drain(..).filter(|&it| seen.insert(it)));
            // A word that holds the address stands for it, and so does a stub that jumps through that.
            let is_wanted = &|target: Addr| {
                let slot = (self.plt_slots.get(&target).copied())
                    .or(Some(target).filter(|&it| !self.image.is_code(it)));
                let behind = slot.and_then(|it| loaded.function_behind(it));
                wanted.contains(&behind.unwrap_or(target))
            };
            let found: Vec<(FunctionIndex, bool)> = (0..self.ranges.len())
                .into_par_iter()
                .flat_map_iter(|range| {
                    let (scan, span) = (&self.survey.ranges[range], self.ranges[range].span);
                    let direct = scan.references.iter().map(|it| (it.target, it.is_jump()));
                    // What is loaded into a register may be called or jumped to.
                    let loads = (scan.data_uses(span).map(|it| it.1))
                        .chain(loaded.far.named_in(span))
                        .flat_map(|it| [(it, false), (it, scan.has_indirect_jump)]);
                    let uses = direct.chain(loads).filter(|it| is_wanted(it.0));
                    uses.map(move |it| (self.owners[range], it.1))
                })
                .collect();
            for (user, is_tail_call) in found {
                match is_tail_call {
                    true => entries.push(self.functions[user].entry),
                    false => users.push(user),
                }
            }
        }
        users
    }

    /// The functions that call one of these, through its stub or its slot.
    pub(super) fn callers_of_imports(&self, far: &Far, names: &[&[u8]]) -> Vec<FunctionIndex> {
        let image = &self.image;
        let is_named = |symbol: u32| {
            image
                .dynamic_symbols
                .get(symbol as usize)
                .is_some_and(|it| names.contains(&it.name))
        };
        let slots: FxHashSet<Addr> = (image
            .relocations
            .iter()
            .filter(|it| is_named(it.symbol))
            .map(|it| it.location))
        .collect();
        let calls = move |&range: &usize| {
            let (scan, span) = (&self.survey.ranges[range], self.ranges[range].span);
            (scan.references.iter().map(|it| it.target))
                .chain(scan.data_uses(span).map(|it| it.1))
                .chain(far.named_in(span))
                .any(|it| slots.contains(self.plt_slots.get(&it).unwrap_or(&it)))
        };
        let callers = (0..self.ranges.len()).filter(calls);
        callers.map(|range| self.owners[range]).collect()
    }

    /// Where the GOT may be said to start.
    pub(super) fn got_bases(&self) -> impl Iterator<Item = Addr> {
        let file = self.image.file;
        let sections = [".got", ".got.plt"]
            .into_iter()
            .filter_map(|name| file.section(name));
        sections
            .map(|it| it.span.start)
            .chain(file.dynamic_value(elf::DT_PLTGOT).map(Addr))
    }

    /// Whether the operand is the place in its own function from which the large code model finds
    /// the GOT. It keeps its value wherever the instruction goes.
    pub(in crate::recover) fn is_anchor(&self, operand: &Reference) -> bool {
        self.got_behind(operand).is_some()
    }

    /// The GOT's address, if the operand is an anchor.
    pub(super) fn got_behind(&self, operand: &Reference) -> Option<Addr> {
        const NEARBY: u64 = 256;
        if !operand.takes_address()
            || operand.is_absolute()
            || operand.instruction - operand.target > NEARBY
        {
            return None;
        }
        let range = match self.range_at(operand.instruction) {
            Some(range) => self.ranges[range].span,
            None => self.data_in_code_at(operand.instruction)?,
        };
        let near = Span::new(
            range
                .start
                .max(Addr(operand.target.0.saturating_sub(NEARBY))),
            range.end.min(operand.instruction + NEARBY),
        );
        let has_distance = |&got: &Addr| {
            memchr::memmem::find(
                self.image.bytes(near),
                &(got - operand.target).to_le_bytes(),
            )
            .is_some()
        };
        self.got_bases()
            .filter(|_| range.contains(operand.target))
            .find(has_distance)
    }
}
