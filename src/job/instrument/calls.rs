//! Probes at calls: before an indirect one, for its target, and behind `fork`, so that the child
//! takes a lane of its own.

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::Row;
use crate::format::elf::symbols::Symbol;
use crate::plan::CopyIndex;
use crate::recover::{BlockIndex, FunctionIndex, Graph, Program, Reference, Role};
use crate::x86::flags::{FlagUse, Flags};
use crate::x86::probe::{Operand, ProbeCode};
use crate::x86::{Aim, Flow};

/// What instrumentation inserts, before it is assembled into an edit.
pub(super) struct Probe {
    pub(super) copy: CopyIndex,
    /// It runs when the copy reaches this old address, which may be the block's end.
    pub(super) at: Addr,
    /// An old address at which registers and stack are as they are there.
    pub(super) state: Addr,
    pub(super) code: ProbeCode,
}

impl Probe {
    pub(super) fn new(copy: CopyIndex, at: Addr, state: Addr, code: ProbeCode) -> Self {
        Self {
            copy,
            at,
            state,
            code,
        }
    }
}

/// What the whole program shows about the functions that it calls.
pub(super) struct Calls {
    /// The entries, PLT stubs and GOT slots of the functions that fork.
    forks: FxHashSet<Addr>,
    /// Hand-written functions may answer in the flags.
    returning_flags: FxHashSet<FunctionIndex>,
}

impl Calls {
    pub(super) fn survey(program: &Program<'_>) -> Self {
        Self {
            forks: ways_into(program, |name| {
                matches!(name, b"fork" | b"_Fork" | b"forkpty" | b"daemon")
            }),
            returning_flags: returning_flags(program),
        }
    }

    pub(super) fn flags_returned_by(&self, function: FunctionIndex) -> Flags {
        match self.returning_flags.contains(&function) {
            true => Flags::ALL,
            false => Flags::NONE,
        }
    }

    /// Adds the probes for the calls in `block` to its copy `copy`.
    pub(super) fn add_probes(
        &self,
        program: &Program<'_>,
        graph: &Graph<'_>,
        block: BlockIndex,
        copy: CopyIndex,
        probes: &mut Vec<Probe>,
    ) {
        let calls = graph.calls_in(block).iter();
        let calls = calls.map(|call| (call.span, call.target));
        let tail_call = indirect_tail_call(program, graph, block).map(|span| (span, None));
        for (span, mut target) in calls.chain(tail_call) {
            let site = span.start;
            if target.is_none() {
                match Operand::of_transfer(program.image.bytes(span), site) {
                    Some(Operand::Variable(Aim::Fixed(slot)))
                        if program.image.is_in_got(Addr(slot.0)) =>
                    {
                        target = Some(Addr(slot.0));
                    }
                    Some(operand) => {
                        let is_tail_call = tail_call == Some((span, None));
                        let code = ProbeCode::CallTarget {
                            operand,
                            site,
                            is_tail_call,
                        };
                        probes.push(Probe::new(copy, site, site, code));
                    }
                    None => {}
                }
            }
            if target.is_some_and(|target| self.forks.contains(&target)) {
                let code = ProbeCode::Attach { live: Flags::NONE };
                probes.push(Probe::new(copy, span.end, span.end - 1, code));
            }
        }
    }
}

/// A jump that leaves with another stack, as `longjmp` does, may go where the red zone is in use.
fn indirect_tail_call(program: &Program<'_>, graph: &Graph<'_>, block: BlockIndex) -> Option<Span> {
    let block = &graph.blocks[block];
    let ends_in_branch =
        (block.branches.last()).is_some_and(|last| last.span.end == block.span.end);
    if !block.leaves || block.has_indirect_jump || ends_in_branch {
        return None;
    }
    let last = program.image.decode(block.span).last()?;
    let has_no_frame = graph.frame.as_ref()?.row_at(last.address).cfa == Row::ENTRY_CFA;
    (last.flow == Flow::IndirectJump && has_no_frame).then(|| last.span())
}

/// The entries, PLT stubs and GOT slots of the functions whose names `is_wanted` accepts.
pub(super) fn ways_into(
    program: &Program<'_>,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> FxHashSet<Addr> {
    let image = &program.image;
    let is_wanted = |symbol: &&Symbol<'_>| is_wanted(symbol.name);
    let slots = image.relocations.iter().filter(|entry| {
        let symbol = image.dynamic_symbols.get(entry.symbol as usize);
        symbol.filter(is_wanted).is_some()
    });
    let symbols = image.symbols.iter().chain(&image.dynamic_symbols);
    let entries = symbols.filter(is_wanted).filter(|it| it.is_defined());
    let mut ways: FxHashSet<Addr> = (slots.map(|entry| entry.location))
        .chain(entries.map(|symbol| symbol.address))
        .collect();
    let stubs = (program.plt_slots.iter()).filter(|(_, slot)| ways.contains(slot));
    ways.extend(stubs.map(|(&stub, _)| stub).collect::<Vec<_>>());
    ways
}

/// The functions behind a call of which comes an instruction that reads a flag.
fn returning_flags(program: &Program<'_>) -> FxHashSet<FunctionIndex> {
    let reads_flags_after = |call: &&Reference| {
        let behind = (program.image.file).bytes_from(call.instruction + call.length.into());
        FlagUse::is_first_a_reader(behind)
    };
    (program.survey.ranges.par_iter())
        .flat_map_iter(|scan| &scan.references)
        .filter(|reference| reference.role == Role::Call)
        .filter(reads_flags_after)
        .filter_map(|call| program.function_with_entry(call.target))
        .collect()
}
