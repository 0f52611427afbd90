//! Recovery: from an ELF file to functions and their block graphs.
//!
//! Loading a [`Program`] surveys all the code once. A function's [`Graph`] is built on request.

mod blocks;
mod body;
mod called;
mod callees;
mod effects;
mod fragments;
mod frame;
mod graph;
mod handlers;
mod image;
mod indirect;
mod partition;
mod permits;
mod ranges;
mod runtimes;
mod saved_survey;
mod skip;
mod starts;
mod survey;
mod tables;
mod values;

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

pub(crate) use frame::Frame;
pub(crate) use graph::{
    Block, BlockIndex, Branch, Call, Continuation, Graph, JumpTable, TableKind, Target,
};
pub(crate) use image::{CodePointer, Image};
pub(crate) use permits::Permits;
pub(crate) use ranges::{CodeRange, RangeIndex};
pub(crate) use skip::Skip;
pub(crate) use survey::{Reference, Role, Scan, Survey};

use self::fragments::Group;
use self::permits::Evidence;
use crate::base::error::Result;
use crate::base::ids::{Addr, Span, find_containing, index_type};
use crate::format::elf::addr_map::{self, RawRecord};
use crate::format::elf::dwarf::DebugSections;
use crate::format::elf::symbols::{address_in_name, name_by_address};
use crate::format::elf::{Elf, trace_points};
use crate::format::profile::normalise_unit;
use crate::x86;

index_type! {
    /// A function, in the order of the entries' addresses.
    FunctionIndex
}

#[derive(Debug)]
pub(crate) struct Function {
    pub(crate) entry: Addr,
    /// The entry's range, then the others by address.
    pub(crate) ranges: smallvec::SmallVec<[RangeIndex; 4]>,
    /// Its place in `Program::records`.
    pub(crate) record: Option<usize>,
    /// What is known to prevent a move before the function is looked at closely.
    pub(crate) obstacle: Option<Skip>,
}

pub(crate) struct Program<'data> {
    pub(crate) image: Image<'data>,
    pub(crate) records: Vec<RawRecord<'data>>,
    pub(crate) ranges: Vec<CodeRange<'data>>,
    pub(crate) survey: Survey,
    /// By target.
    pub(crate) pointers: Vec<CodePointer>,
    pub(crate) functions: Vec<Function>,
    /// The function of each range.
    pub(crate) owners: Vec<FunctionIndex>,
    /// The GOT slot that each PLT stub jumps through.
    pub(crate) plt_slots: FxHashMap<Addr, Addr>,
    entries: FxHashMap<Addr, FunctionIndex>,
    /// Whether to set aside records whose blocks hold inlined code, as in an output of ours.
    splits_inlined_code: bool,
    evidence: Evidence,
    /// Those that can move, sorted.
    trace_points: Vec<Addr>,
    /// What prefetches of code aim at, and what symbols say that they may. Sorted.
    prefetch_targets: Vec<Addr>,
    dead_ends: FxHashSet<Addr>,
    /// The hash of each name with its function and its place among that one's names, sorted.
    by_name: Vec<(u64, FunctionIndex, u32)>,
    /// The sum of the squares of each function's indirect jumps, which few files need.
    squared_jumps: OnceLock<u128>,
}

/// A program whose code has all been surveyed, so that the evidence about it is complete. Only
/// such a one can be given [`Permits`], and so be changed.
pub(crate) struct Surveyed<'data>(Program<'data>);

impl<'data> std::ops::Deref for Surveyed<'data> {
    type Target = Program<'data>;
    fn deref(&self) -> &Program<'data> {
        &self.0
    }
}

impl<'data> From<Surveyed<'data>> for Program<'data> {
    fn from(surveyed: Surveyed<'data>) -> Self {
        surveyed.0
    }
}

impl<'data> Surveyed<'data> {
    /// Lets tests make the outputs that the evidence prevents.
    #[cfg(test)]
    pub(crate) fn ignoring_evidence(mut self) -> Self {
        let (evidence, obstacles) = permits::gather_shapes(&self);
        (self.0.functions.iter_mut()).for_each(|function| function.obstacle = None);
        for (function, reason) in obstacles {
            self.0.functions[function].obstacle = Some(reason);
        }
        Self(Program { evidence, ..self.0 })
    }

    /// Makes graphs keep the address map's blocks and ids even where they hold inlined code. Such
    /// graphs can be compared, but not counted or laid out.
    pub(crate) fn with_mapped_blocks(mut self) -> Program<'data> {
        // In an output of ours, those entries are the ways back from old bodies.
        if self.splits_inlined_code {
            for function in &mut self.0.functions {
                function.obstacle.take_if(|it| *it == Skip::SeveralEntries);
            }
        }
        Program {
            splits_inlined_code: false,
            ..self.0
        }
    }
}

impl<'data> Program<'data> {
    pub(crate) fn load(file: &'data Elf<'data>) -> Result<Surveyed<'data>> {
        Self::recall(file, None).map(Surveyed)
    }

    /// Takes what graphs need from a [`saved_survey`](Self::saved_survey), if it fits the file, instead of a survey.
    /// The program then knows no obstacles and no references to code, which is enough for laying out
    /// functions that were counted.
    pub(crate) fn recall(file: &'data Elf<'data>, saved_survey: Option<&[u8]>) -> Result<Self> {
        let (image, records) = rayon::join(|| Image::read(file), || addr_map::read(file));
        let (image, records) = (image?, records?);
        runtimes::refuse_foreign_runtime(file, [&image.symbols, &image.dynamic_symbols])?;
        let (ranges, pointers) =
            rayon::join(|| ranges::find(&image, &records), || image.code_pointers());
        let mut ranges = ranges?;
        // A counts file of an earlier release knows only the ranges that the file describes.
        if !saved_survey.is_some_and(|bytes| saved_survey::is_of(bytes, &ranges)) {
            called::add(&image, &pointers, &mut ranges);
        }
        let regroup = || {
            let survey = Survey::take(&image, &ranges);
            fragments::group(&image, &ranges, &survey, &pointers, &records)
        };
        if let Some(saved_survey) =
            saved_survey.and_then(|bytes| saved_survey::read(bytes, &ranges, regroup))
        {
            let survey = Survey::of_data_alone(ranges.len(), saved_survey.data_starts);
            let mut program = Self::new(
                image,
                records,
                ranges,
                survey,
                pointers,
                saved_survey.groups,
            );
            program.by_name = program.index_names();
            program.dead_ends.extend(saved_survey.dead_ends);
            return Ok(program);
        }
        let survey = Survey::take(&image, &ranges);
        let groups = fragments::group(&image, &ranges, &survey, &pointers, &records);
        let mut program = Self::new(image, records, ranges, survey, pointers, groups);
        (program.by_name, program.dead_ends) =
            rayon::join(|| program.index_names(), || callees::dead_ends(&program));
        let (evidence, obstacles) = permits::gather(&program);
        for (function, reason) in obstacles {
            program.functions[function].obstacle.get_or_insert(reason);
        }
        program.evidence = evidence;
        Ok(program)
    }

    fn new(
        image: Image<'data>,
        records: Vec<RawRecord<'data>>,
        ranges: Vec<CodeRange<'data>>,
        survey: Survey,
        pointers: Vec<CodePointer>,
        groups: Vec<Group>,
    ) -> Self {
        let function = |group: Group| Function {
            entry: ranges[group.ranges[0]].span.start,
            ranges: group.ranges,
            record: None,
            obstacle: group.has_several_entries.then_some(Skip::SeveralEntries),
        };
        let mut functions: Vec<Function> = groups.into_iter().map(function).collect();
        functions.sort_by_key(|function| function.entry);
        let mut owners = vec![FunctionIndex::new(0); ranges.len()];
        let mut entries = FxHashMap::with_capacity_and_hasher(functions.len(), FxBuildHasher);
        for (index, function) in functions.iter().enumerate() {
            entries.insert(function.entry, FunctionIndex::new(index));
            for &range in &function.ranges {
                owners[range] = FunctionIndex::new(index);
            }
        }
        for (index, record) in records.iter().enumerate() {
            if let Some(&function) = entries.get(&record.spans[0].start) {
                functions[function].record.get_or_insert(index);
            }
        }
        let prefetches = survey.ranges.iter().flat_map(|scan| &scan.prefetches);
        let named = image.symbols.iter().filter(|it| it.is_prefetch_target());
        let mut prefetch_targets = Vec::from_iter(
            prefetches
                .map(|it| it.target)
                .chain(named.map(|it| it.address)),
        );
        prefetch_targets.sort_unstable();
        prefetch_targets.dedup();
        Self {
            prefetch_targets,
            plt_slots: callees::plt_slots(&image),
            splits_inlined_code: image.file.is_rewritten(),
            trace_points: trace_points::sites(image.file).0,
            image,
            records,
            ranges,
            survey,
            pointers,
            functions,
            owners,
            entries,
            evidence: Evidence::default(),
            dead_ends: FxHashSet::default(),
            by_name: Vec::new(),
            squared_jumps: OnceLock::new(),
        }
    }

    /// What [`recall`](Self::recall) needs.
    pub(crate) fn saved_survey(&self) -> Vec<u8> {
        saved_survey::write(self)
    }

    /// Recovers a function's blocks, or says why it cannot be moved.
    pub(crate) fn graph(&self, function: FunctionIndex) -> Result<Graph<'data>, Skip> {
        blocks::recover(self, function)
    }

    /// The GOT slot, if `stub` is a PLT stub that does nothing but jump through it.
    pub(crate) fn slot_behind(&self, stub: Addr) -> Option<Addr> {
        let slot = *self.plt_slots.get(&stub)?;
        let code = self.image.file.bytes_from(stub);
        let code = code.strip_prefix(&x86::ENDBR64).unwrap_or(code);
        let is_jump = |length| {
            code.get(..length)
                .is_some_and(x86::encode::is_jump_through_slot)
        };
        (is_jump(6) || is_jump(7)).then_some(slot)
    }

    pub(crate) fn function_indices(&self) -> impl Iterator<Item = FunctionIndex> + use<> {
        (0..self.functions.len()).map(FunctionIndex::new)
    }

    pub(crate) fn range_at(&self, address: Addr) -> Option<RangeIndex> {
        find_containing(&self.ranges, address, |range| range.span).map(RangeIndex::new)
    }

    pub(crate) fn function_at(&self, address: Addr) -> Option<FunctionIndex> {
        self.range_at(address).map(|range| self.owners[range])
    }

    pub(crate) fn function_with_entry(&self, address: Addr) -> Option<FunctionIndex> {
        self.entries.get(&address).copied()
    }

    pub(crate) fn spans(&self, function: FunctionIndex) -> impl Iterator<Item = Span> {
        self.functions[function]
            .ranges
            .iter()
            .map(|&range| self.ranges[range].span)
    }

    /// The names that the file gives a function, the best first.
    pub(crate) fn names(&self, function: FunctionIndex) -> &[Cow<'data, str>] {
        &self.ranges[self.functions[function].ranges[0]].names
    }

    /// A function's best name, or one made from its address.
    pub(crate) fn name(&self, function: FunctionIndex) -> Cow<'data, str> {
        let made_up = || name_by_address(self.functions[function].entry).into();
        self.names(function)
            .first()
            .cloned()
            .unwrap_or_else(made_up)
    }

    fn index_names(&self) -> Vec<(u64, FunctionIndex, u32)> {
        let hashes = |function| {
            let names = self.names(function).iter().zip(0..);
            names.map(move |(name, place)| (FxBuildHasher.hash_one(&**name), function, place))
        };
        let functions = (0..self.functions.len()).into_par_iter();
        let mut by_name: Vec<_> =
            (functions.map(FunctionIndex::new).flat_map_iter(hashes)).collect();
        by_name.par_sort_unstable();
        by_name
    }

    /// The functions with this name or alias. Static functions may share one.
    pub(crate) fn named(&self, name: &str) -> Vec<FunctionIndex> {
        let (by_name, wanted) = (&self.by_name, FxBuildHasher.hash_one(name));
        let mut found: Vec<FunctionIndex> = by_name
            [by_name.partition_point(|entry| entry.0 < wanted)..]
            .iter()
            .take_while(|entry| entry.0 == wanted)
            .filter(|&&(_, function, place)| self.names(function)[place as usize] == name)
            .map(|entry| entry.1)
            .collect();
        if found.is_empty() {
            found.extend(address_in_name(name).and_then(|it| self.function_with_entry(it)));
        }
        found
    }

    /// Whether any function has this name or alias.
    pub(crate) fn has_name(&self, name: &str) -> bool {
        let (by_name, wanted) = (&self.by_name, FxBuildHasher.hash_one(name));
        (by_name[by_name.partition_point(|entry| entry.0 < wanted)..].iter())
            .take_while(|entry| entry.0 == wanted)
            .any(|&(_, function, place)| self.names(function)[place as usize] == name)
    }

    /// For each function, whether [`named`](Self::named) may find more than it by one of its names.
    pub(crate) fn may_have_namesakes(&self) -> Vec<bool> {
        let mut has_twin = vec![false; self.functions.len()];
        let alike = self.by_name.chunk_by(|one, other| one.0 == other.0);
        for &(_, function, _) in alike.filter(|alike| alike.len() > 1).flatten() {
            has_twin[function] = true;
        }
        has_twin
    }

    /// The name of each function's compile unit, where DWARF gives one.
    pub(crate) fn unit_names(&self) -> Result<Vec<Option<Arc<str>>>> {
        let mut names = vec![None; self.functions.len()];
        for unit in DebugSections::load(self.image.file)?.compile_units()? {
            let name: Arc<str> = normalise_unit(&unit.name).into();
            for span in unit.spans {
                for function in span.select(&self.functions, |function| function.entry) {
                    names[self.entries[&function.entry]].get_or_insert_with(|| name.clone());
                }
            }
        }
        Ok(names)
    }

    pub(crate) fn prefetch_targets_in(&self, span: Span) -> &[Addr] {
        span.select(&self.prefetch_targets, |&it| it)
    }

    pub(crate) fn trace_points_in(&self, span: Span) -> &[Addr] {
        span.select(&self.trace_points, |&site| site)
    }
}
