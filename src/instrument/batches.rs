//! Emitting all functions a batch at a time, since their graphs together would not fit in memory.
//!
//! So that a batch can be finished before the next is begun, its jump tables and exception tables
//! lie right behind its code. Only its calls are put right later, when every entry is known.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::calls::Calls;
use super::function;
use super::runtime::Runtime;
use crate::emit::{self, Code, FunctionCode, Label, PieceKind};
use crate::error::Result;
use crate::ids::{Addr, OutAddr};
use crate::measure::counters::Network;
use crate::measure::counters::file::Entry;
use crate::plan::{CopyIndex, FunctionPlan, PartRef, Plan};
use crate::recover::{FunctionIndex, Graph, Program, Skip};
use crate::redirect::Redirects;
use crate::unwind::{self, NewFde, Placed};
use crate::x86::encode::NEAR_JUMP_SIZE;
use crate::x86::probe::{COUNTER_SIZE, ProbeCode};

/// How much old code makes a batch: little enough for its graphs to stay in the cache.
const BATCH_BYTES: u64 = 128 << 10;

/// All that is kept of the batches.
pub(super) struct Emitted<'data> {
    /// Outlines only.
    pub(super) plans: Vec<FunctionPlan<'data>>,
    pub(super) codes: Vec<FunctionCode>,
    pub(super) directory: Vec<Entry>,
    pub(super) counters: u64,
    pub(super) call_sites: usize,
    pub(super) skipped: Vec<(FunctionIndex, Skip)>,
    /// Starts with the runtime.
    pub(super) text: Placed,
    pub(super) fdes: Vec<NewFde>,
    pub(super) redirects: Redirects,
    /// For each old entry, the new code behind the gate.
    bodies: FxHashMap<Addr, OutAddr>,
    /// Where in `text` the calls and jumps to old code end.
    transfers: Vec<u32>,
}

pub(super) fn emit_all<'data>(
    program: &Program<'data>,
    functions: &[FunctionIndex],
    runtime: &Runtime,
) -> Result<Emitted<'data>> {
    let size = Runtime::code().len() as u32;
    let spans = functions
        .iter()
        .flat_map(|&function| program.spans(function));
    let old_size: u64 = spans.map(|span| span.size()).sum();
    let mut emitted = Emitted {
        plans: Vec::with_capacity(functions.len()),
        codes: Vec::with_capacity(functions.len()),
        directory: Vec::new(),
        counters: 0,
        call_sites: 0,
        skipped: Vec::new(),
        text: Placed {
            address: runtime.address,
            bytes: Vec::with_capacity(old_size as usize * 5 / 2),
        },
        fdes: vec![NewFde::plain(runtime.address, size, Runtime::depths())],
        redirects: Redirects::default(),
        bodies: FxHashMap::default(),
        transfers: Vec::new(),
    };
    emitted.text.bytes.extend(Runtime::code());
    let calls = Calls::survey(program);
    let plan =
        |&function: &FunctionIndex| (function, plan_function(program, &calls, runtime, function));
    let mut planned = Vec::new();
    // The next batch is planned meanwhile, so that no thread waits for the steps that are serial.
    for batch in batches(program, functions).chain([&[][..]]) {
        let (plans, codes) = emitted.number_counters(program, runtime, planned)?;
        let result;
        (result, planned) = rayon::join(
            || emitted.emit(program, plans, codes),
            || batch.par_iter().map(plan).collect(),
        );
        result?;
    }
    emitted.link()?;
    Ok(emitted)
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

struct Planned<'data> {
    plan: FunctionPlan<'data>,
    code: FunctionCode,
    counters: u64,
    checksum: u32,
}

fn plan_function<'data>(
    program: &Program<'data>,
    calls: &Calls,
    runtime: &Runtime,
    function: FunctionIndex,
) -> Result<Planned<'data>, Skip> {
    let graph = program.graph(function)?;
    let network = Network::new(&program.image, &graph);
    let mut plan = function::plan(program, calls, graph, &network)?;
    // Sized at once, while it is in this core's cache. Which counters it gets makes no difference.
    plan.probes.links = runtime.links(runtime.counters);
    Ok(Planned {
        code: FunctionCode::sized(&plan),
        plan,
        counters: network.counters,
        checksum: network.checksum(),
    })
}

impl<'data> Emitted<'data> {
    fn number_counters(
        &mut self,
        program: &Program<'data>,
        runtime: &Runtime,
        batch: Vec<(FunctionIndex, Result<Planned<'data>, Skip>)>,
    ) -> Result<(Plan<'data>, Vec<FunctionCode>)> {
        let mut functions = Vec::with_capacity(batch.len());
        let mut codes = Vec::with_capacity(batch.len());
        for (function, planned) in batch {
            let Planned {
                mut plan,
                code,
                counters,
                checksum,
            } = match planned {
                Ok(planned) => planned,
                Err(reason) => {
                    self.skipped.push((function, reason));
                    continue;
                }
            };
            self.directory.push(Entry {
                offset: (program.functions[function].entry - runtime.image.start) as u32,
                first_counter: self.counters as u32,
                checksum,
            });
            plan.probes.links = runtime.links(runtime.counters + self.counters * COUNTER_SIZE);
            self.counters += counters;
            let probes = plan.probes.list.iter();
            self.call_sites += probes
                .filter(|probe| matches!(probe.code, ProbeCode::CallTarget { .. }))
                .count();
            functions.push(plan);
            codes.push(code);
        }
        runtime.check_room(self.counters * COUNTER_SIZE)?;
        Ok((with_one_part_each(functions), codes))
    }

    fn emit(
        &mut self,
        program: &Program<'data>,
        mut plan: Plan<'data>,
        sized: Vec<FunctionCode>,
    ) -> Result<()> {
        if plan.functions.is_empty() {
            return Ok(());
        }
        let mut code = Code::place(&plan, sized, self.text.end());
        // Until `link`, every call goes to the old entry.
        code.entries.clear();
        self.redirects.operands.clear();
        self.redirects.move_labels(&program.image, &plan, &code)?;
        let text = emit::fill_text(&program.image, &plan, &code, &self.redirects.operands)?;
        self.text.bytes.extend(text);
        let tables_offset = code.tables_start - self.text.address;
        self.text.bytes.resize(tables_offset as usize, 0);
        self.text.bytes.extend(emit::fill_tables(&plan, &code)?);
        self.fdes
            .extend(unwind::describe(&plan, &code, &mut self.text)?);

        let start = self.text.address;
        let kept: Vec<_> = (plan.functions.par_iter_mut().zip(&mut code.functions))
            .map(|(plan, code)| {
                let body = code.address_of(Label::Start(CopyIndex::original(Graph::ENTRY)));
                let ends = transfer_ends(plan, code).map(|end| (end - start) as u32);
                let kept = (plan.graph.ranges[0].start, body, ends.collect::<Vec<_>>());
                plan.keep_outline();
                code.keep_outline();
                kept
            })
            .collect();
        for (entry, body, transfers) in kept {
            self.bodies.insert(entry, body);
            self.transfers.extend(transfers);
        }
        self.plans.extend(plan.functions);
        self.codes.extend(code.functions);
        Ok(())
    }

    fn link(&mut self) -> Result<()> {
        let (text, bodies) = (&self.text, &self.bodies);
        let new_distance = |&end: &u32| {
            let from = text.address + end.into();
            let old = i32::from_le_bytes(*text.bytes[..end as usize].last_chunk()?);
            let body = *bodies.get(&Addr(from.0).offset(old.into()))?;
            Some(emit::distance(from, body).map(|distance| (end, distance)))
        };
        let changes: Vec<_> = self
            .transfers
            .par_iter()
            .filter_map(new_distance)
            .collect::<Result<_>>()?;
        for (end, distance) in changes {
            self.text.bytes[end as usize - 4..end as usize]
                .copy_from_slice(&distance.to_le_bytes());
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
