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
use crate::backend::emit::{self, Code, FunctionCode, Label, PieceKind};
use crate::backend::redirect::Redirects;
use crate::backend::unwind::{self, NewFde, NewFrame, Placed};
use crate::base::error::Result;
use crate::base::ids::{Addr, OutAddr};
use crate::plan::{CopyIndex, FunctionPlan, PartRef, Plan, Probe};
use crate::profiling::measure::counters::Network;
use crate::profiling::measure::counters::file::{Directory, Entry, LaneShape};
use crate::recover::{FunctionIndex, Graph, Program, Skip};
use crate::x86::encode::NEAR_JUMP_SIZE;
use crate::x86::flags::Flags;
use crate::x86::probe::{COUNTER_SIZE, ProbeCode};

/// How much old code makes a batch: little enough for its graphs to stay in the cache.
const BATCH_BYTES: u64 = 32 << 10;

/// All that is kept of one batch, or of them all.
#[derive(Default)]
pub(super) struct Emitted<'data> {
    /// Outlines only.
    pub(super) plans: Vec<FunctionPlan<'data>>,
    pub(super) codes: Vec<FunctionCode>,
    pub(super) directory: Directory,
    pub(super) counters: u64,
    /// How many each of the plans has.
    pub(super) own_counters: Vec<u64>,
    pub(super) call_sites: usize,
    pub(super) skipped: Vec<(FunctionIndex, Skip)>,
    pub(super) fdes: Vec<NewFde>,
    pub(super) redirects: Redirects,
    /// For each old entry, the new code behind the gate.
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
pub(super) fn emit_all<'data>(
    program: &Program<'data>,
    functions: &[FunctionIndex],
    runtime: &Runtime,
) -> Result<(Emitted<'data>, Placed)> {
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
        plans: Vec::with_capacity(functions.len()),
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
    let mut text = Placed {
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
    fn batch(
        &self,
        functions: &[FunctionIndex],
        turn: Turn<Used>,
    ) -> Result<Option<Emitted<'data>>> {
        let mut kept = Emitted::default();
        for &function in functions {
            if let Err(reason) = self.plan(function, &mut kept) {
                kept.skipped.push((function, reason));
            }
        }
        let mut plan = with_one_part_each(std::mem::take(&mut kept.plans));
        let placed = turn.take(|used| {
            self.number_counters(&mut plan, &mut kept, used);
            let code = Code::place(&plan, std::mem::take(&mut kept.codes), used.text_end);
            let mut tables = Placed::at(code.tables_start + code.tables_size);
            let lsdas = unwind::write_exception_tables(&plan, &code, &mut tables)?;
            used.text_end = tables.end();
            Ok((code, tables, lsdas))
        })?;
        let Some((mut code, exception_tables, lsdas)) = placed else {
            return Ok(None);
        };

        // Until `link`, every call goes to the old entry.
        code.entries.clear();
        let image = &self.program.image;
        kept.redirects.move_labels(image, &plan, &code)?;
        self.store(
            code.text_start,
            &emit::fill_text(&plan, &code, &kept.redirects.operands)?,
        );
        self.store(code.tables_start, &emit::fill_tables(&plan, &code)?);
        self.store(exception_tables.address, &exception_tables.bytes);
        let functions = plan.functions.iter().zip(&code.functions);
        let frames = functions.map(|(plan, code)| NewFrame::of(plan, code));
        kept.fdes = unwind::describe(&plan, &code, frames.collect(), lsdas);
        for (plan, code) in plan.functions.iter_mut().zip(&mut code.functions) {
            let body = code.address_of(Label::Start(CopyIndex::original(Graph::ENTRY)));
            kept.bodies.push((plan.graph.ranges[0].start, body));
            let ends = transfer_ends(plan, code).map(|end| (end - self.runtime.address) as u32);
            kept.transfers.extend(ends);
            plan.keep_outline();
            code.keep_outline();
        }
        (kept.plans, kept.codes) = (plan.functions, code.functions);
        Ok(Some(kept))
    }

    /// Adds a function to a batch, with counters that are numbered from the batch's first.
    fn plan(&self, function: FunctionIndex, batch: &mut Emitted<'data>) -> Result<(), Skip> {
        let program = self.program;
        let graph = program.graph(function)?;
        let network = Network::new(&program.image, &graph, !self.runtime.is_atomic);
        let mut plan = function::plan(program, &self.calls, graph, &network)?;
        // Which counters it gets makes no difference to its size.
        let file = program.image.file;
        let finds_stack = !file.is_library()
            && program.functions[function].entry == file.entry()
            && network.live[Graph::ENTRY].with(self.calls.flags_returned_by(function))
                == Flags::NONE;
        plan.probes.links = self.runtime.links(self.runtime.counters, finds_stack);
        batch.directory.entries.push(Entry {
            offset: (program.functions[function].entry - self.runtime.image.start) as u32,
            first_counter: batch.counters as u32,
            checksum: network.checksum(),
            first_choice: batch.directory.choices.len() as u32,
        });
        batch.directory.choices.extend(network.choice());
        batch.counters += network.counters;
        batch.own_counters.push(network.counters);
        let is_call_site = |probe: &&Probe| matches!(probe.code, ProbeCode::CallTarget { .. });
        batch.call_sites += plan.probes.list.iter().filter(is_call_site).count();
        batch
            .codes
            .push(FunctionCode::drafted(&program.image, &plan));
        batch.plans.push(plan);
        Ok(())
    }

    fn number_counters(&self, plan: &mut Plan<'_>, batch: &mut Emitted<'_>, used: &mut Used) {
        let first = used.counters;
        used.counters += batch.counters;
        for (function, entry) in plan.functions.iter_mut().zip(&mut batch.directory.entries) {
            entry.first_counter = entry.first_counter.wrapping_add(first as u32);
            function.probes.links.counters =
                self.runtime.counters + u64::from(entry.first_counter) * COUNTER_SIZE;
        }
    }

    fn store(&self, address: OutAddr, bytes: &[u8]) {
        let start = (address - self.runtime.address) as usize;
        let mut text = self.text.lock().unwrap_or_else(PoisonError::into_inner);
        let size = text.len().max(start + bytes.len());
        text.resize(size, 0);
        text[start..start + bytes.len()].copy_from_slice(bytes);
    }
}

impl Emitted<'_> {
    pub(super) fn lane_shape(&self) -> LaneShape {
        LaneShape {
            counters: u32::try_from(self.counters).unwrap_or(u32::MAX),
            call_slots: Runtime::call_slots(self.call_sites + self.plans.len()),
        }
    }

    fn append(&mut self, batch: Self) {
        self.plans.extend(batch.plans);
        self.codes.extend(batch.codes);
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

    fn link(&mut self, text: &mut Placed) -> Result<()> {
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

pub(super) fn with_one_part_each(functions: Vec<FunctionPlan<'_>>) -> Plan<'_> {
    let order = (0..functions.len()).map(|function| PartRef { function, part: 0 });
    Plan {
        order: order.collect(),
        functions,
    }
}

/// The ends of a function's direct calls and jumps to other functions. Each ends in its distance.
fn transfer_ends<'a>(
    plan: &'a FunctionPlan<'_>,
    code: &'a FunctionCode,
) -> impl Iterator<Item = OutAddr> + 'a {
    let part = &code.parts[0];
    part.pieces.iter().flat_map(move |piece| {
        let start = part.address + piece.offset.into();
        let (calls, jump) = match piece.kind {
            PieceKind::Copied if u64::from(piece.size) >= NEAR_JUMP_SIZE => {
                let calls = (piece.states()).select(&plan.graph.calls, |call| call.span.start);
                (calls, None)
            }
            PieceKind::Branch {
                target: Label::Outside(_),
                ..
            } => (&[][..], Some(start + piece.size.into())),
            _ => (&[][..], None),
        };
        let direct = calls.iter().filter(|call| call.target.is_some());
        (direct.map(move |call| start + (call.span.end - piece.origin))).chain(jump)
    })
}
