//! Emitting all functions a batch at a time, since their graphs together would not fit in memory.
//!
//! So that a batch can be finished before the next is begun, its jump tables and exception tables
//! lie right behind its code. Only its calls are put right later, when every entry is known.

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::calls::Calls;
use super::function;
use super::relay::{self, Turn};
use super::runtime::Runtime;
use crate::backend::emit::{
    self, BytesAt, CodeMap, CodeMaps, Draft, Footprint, Label, Placed, PlacedFunction, Targets,
};
use crate::backend::redirect::Redirects;
use crate::backend::unwind::{self, NewFde, NewFrame};
use crate::base::error::Result;
use crate::base::ids::{Addr, OutAddr};
use crate::plan::{CopyIndex, FunctionPlan, PartRef};
use crate::profiling::measure::counters::Network;
use crate::profiling::measure::counters::file::{Directory, Entry, LaneShape};
use crate::recover::{FunctionIndex, Graph, Program, Skip};
use crate::x86::flags::Flags;
use crate::x86::probe::COUNTER_SIZE;

/// How much old code makes a batch: little enough for its graphs to stay in the cache.
const BATCH_BYTES: u64 = 32 << 10;

/// All that is kept of one batch, or of them all.
#[derive(Default)]
pub(super) struct Emitted {
    pub(super) functions: Vec<PlacedFunction>,
    pub(super) directory: Directory,
    pub(super) counters: u64,
    /// How many each of the functions has.
    pub(super) own_counters: Vec<u64>,
    pub(super) call_sites: usize,
    pub(super) skipped: Vec<(FunctionIndex, Skip)>,
    pub(super) fdes: Vec<NewFde>,
    pub(super) redirects: Redirects,
    /// For each old entry, the new code behind the entry stub.
    bodies: Vec<(Addr, OutAddr)>,
    /// Where in the text the calls and jumps to old code end.
    transfers: Vec<u32>,
}

/// What the batches so far have used up.
struct Used {
    text_end: OutAddr,
    counters: u64,
}

/// Also returns the text, which starts with the runtime. It is of no use if the counters turn out
/// not to fit the runtime's room.
pub(super) fn emit_all(
    program: &Program<'_>,
    functions: &[FunctionIndex],
    runtime: &Runtime,
) -> Result<(Emitted, BytesAt)> {
    let spans = functions
        .iter()
        .flat_map(|&function| program.spans(function));
    let old_size: u64 = spans.map(|span| span.size()).sum();
    let mut bytes = Vec::with_capacity(old_size as usize * 5 / 2);
    bytes.extend(Runtime::code());
    let size = bytes.len() as u64;
    let emitter = Emitter {
        program,
        runtime,
        calls: Calls::survey(program),
        text: Mutex::new(bytes),
    };
    let used = Used {
        text_end: runtime.address + size,
        counters: 0,
    };
    let batches = relay::run(batches(program, functions), used, |batch, turn| {
        emitter.batch(batch, turn)
    })?;

    let mut all = Emitted {
        functions: Vec::with_capacity(functions.len()),
        fdes: vec![NewFde::plain(
            runtime.address,
            size as u32,
            Runtime::depths(),
        )],
        ..Emitted::default()
    };
    batches.into_iter().for_each(|batch| all.append(batch));
    let bytes = emitter
        .text
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner);
    let mut text = BytesAt {
        address: runtime.address,
        bytes,
    };
    all.link(&mut text)?;
    Ok((all, text))
}

fn batches<'a>(
    program: &'a Program<'_>,
    mut rest: &'a [FunctionIndex],
) -> impl Iterator<Item = &'a [FunctionIndex]> {
    std::iter::from_fn(move || {
        let mut size = 0;
        let has_room = |&&function: &&FunctionIndex| {
            let own: u64 = program.spans(function).map(|span| span.size()).sum();
            size += own;
            size - own < BATCH_BYTES
        };
        let count = rest.iter().take_while(has_room).count();
        rest.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

struct Emitter<'a, 'data> {
    program: &'a Program<'data>,
    runtime: &'a Runtime,
    calls: Calls,
    text: Mutex<Vec<u8>>,
}

impl<'data> Emitter<'_, 'data> {
    /// The stages of the back end, as far as they need no other batch.
    fn batch(&self, functions: &[FunctionIndex], turn: Turn<Used>) -> Result<Option<Emitted>> {
        let (mut kept, image) = (Emitted::default(), &self.program.image);
        let draft = |&function: &FunctionIndex| {
            let plan = self.plan(function, &mut kept);
            let plan = plan
                .map_err(|why| kept.skipped.push((function, why)))
                .ok()?;
            let code = emit::size_up(image, &plan);
            let (footprint, draft) = (Footprint::of(&plan, &code), Draft::of(image, &plan, &code));
            let frame = NewFrame::of(&plan, &code);
            Some((footprint, draft, frame, Some(CodeMap { plan, code }.into())))
        };
        let (footprints, drafts, frames, maps): (Vec<_>, Vec<_>, _, _) =
            functions.iter().filter_map(draft).collect();

        let mut placed = None;
        let taken = turn.take(|used| {
            let order = one_part_each(footprints.len());
            let placed = placed.insert(Placed::new(footprints, order, used.text_end));
            let maps = CodeMaps { placed, maps };
            let mut tables = BytesAt::empty(maps.placed.tables_end);
            let lsdas = unwind::write_exception_tables(&maps, &mut tables)?;
            let first_counter = used.counters;
            (used.text_end, used.counters) = (tables.end(), first_counter + kept.counters);
            Ok((maps, tables, lsdas, first_counter))
        })?;
        let Some((maps, exception_tables, lsdas, first_counter)) = taken else {
            return Ok(None);
        };
        for entry in &mut kept.directory.entries {
            entry.first_counter = entry.first_counter.wrapping_add(first_counter as u32);
        }

        kept.redirects.move_labels(image, &maps)?;
        for (function, draft) in maps.iter().zip(&drafts) {
            let body = function.address_of(Label::Start(CopyIndex::original(Graph::ENTRY)));
            (kept.bodies).push((function.plan.graph.ranges[0].start, body));
            let start = (function.pieces_of(CopyIndex::new(0)).0 - self.runtime.address) as u32;
            (kept.transfers).extend(draft.transfer_ends(0).map(|end| start + end));
        }
        let targets = Targets {
            // Until `link`, every call goes to the old entry.
            entries: &FxHashMap::default(),
            operands: &kept.redirects.operands,
            marks: &maps.placed.marks,
            counters: self.runtime.counters + first_counter * COUNTER_SIZE,
        };
        let filled = emit::fill(drafts, maps.placed, &targets)?;
        for bytes in [filled.text, filled.tables, exception_tables] {
            self.store(bytes);
        }
        kept.fdes = unwind::describe(maps.placed, frames, lsdas);
        drop(maps);
        kept.functions = placed.map_or_else(Vec::new, |it| it.functions);
        Ok(Some(kept))
    }

    /// Its counters are numbered from the batch's first.
    fn plan(
        &self,
        function: FunctionIndex,
        batch: &mut Emitted,
    ) -> Result<FunctionPlan<'data>, Skip> {
        let program = self.program;
        let graph = program.graph(function)?;
        let network = Network::new(&program.image, &graph, !self.runtime.is_atomic);
        let file = program.image.file;
        let finds_stack = !file.is_library()
            && program.functions[function].entry == file.entry()
            && network.live[Graph::ENTRY].with(self.calls.flags_returned_by(function))
                == Flags::NONE;
        let links = self.runtime.links(batch.counters as u32, finds_stack);
        let (plan, call_sites) = function::plan(program, &self.calls, graph, &network, &links)?;
        batch.directory.entries.push(Entry {
            offset: (program.functions[function].entry - self.runtime.image.start) as u32,
            first_counter: batch.counters as u32,
            checksum: network.checksum(),
            first_choice: batch.directory.choices.len() as u32,
        });
        batch.directory.choices.extend(network.choice());
        batch.counters += network.counters;
        batch.own_counters.push(network.counters);
        batch.call_sites += call_sites;
        Ok(plan)
    }

    fn store(&self, BytesAt { address, bytes }: BytesAt) {
        let start = (address - self.runtime.address) as usize;
        let mut text = self.text.lock().unwrap_or_else(PoisonError::into_inner);
        let size = text.len().max(start + bytes.len());
        text.resize(size, 0);
        text[start..start + bytes.len()].copy_from_slice(&bytes);
    }
}

impl Emitted {
    pub(super) fn lane_shape(&self) -> LaneShape {
        LaneShape {
            counters: u32::try_from(self.counters).unwrap_or(u32::MAX),
            call_slots: Runtime::call_slots(self.call_sites + self.functions.len()),
        }
    }

    fn append(&mut self, batch: Self) {
        self.functions.extend(batch.functions);
        self.directory.append(batch.directory);
        self.counters += batch.counters;
        self.own_counters.extend(batch.own_counters);
        self.call_sites += batch.call_sites;
        self.skipped.extend(batch.skipped);
        self.fdes.extend(batch.fdes);
        self.redirects.patches.extend(batch.redirects.patches);
        self.bodies.extend(batch.bodies);
        self.transfers.extend(batch.transfers);
    }

    fn link(&mut self, text: &mut BytesAt) -> Result<()> {
        let bodies = FxHashMap::from_iter(std::mem::take(&mut self.bodies));
        let new_distance = |end: u32| {
            let from = text.address + end.into();
            let old = i32::from_le_bytes(*text.bytes[..end as usize].last_chunk()?);
            let body = *bodies.get(&Addr(from.0).offset(old.into()))?;
            Some(emit::distance(from, body).map(|distance| (end as usize, distance)))
        };
        let transfers = std::mem::take(&mut self.transfers).into_par_iter();
        let changes: Vec<_> = transfers.filter_map(new_distance).collect::<Result<_>>()?;
        for (end, distance) in changes {
            text.bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
        }
        Ok(())
    }
}

pub(super) fn one_part_each(functions: usize) -> Vec<PartRef> {
    Vec::from_iter((0..functions).map(|function| PartRef { function, part: 0 }))
}
