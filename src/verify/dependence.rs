//! Code of the input that depends on where code is: it reads it, computes with its address, or holds
//! a return address against one. What it depends on must not have changed.

use std::collections::BTreeMap;

use iced_x86::{Mnemonic, Register};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::facts::Facts;
use super::mismatch::{self, Check, Mismatch, Pair};
use super::uses::{Tracer, Use};
use crate::base::ids::{Addr, Span};

/// Between two functions that are further apart, it is the pointers that are compared.
const NARROW: u64 = 64 << 10;
const READS_CHANGED_CODE: &str = "the program reads code that has changed";

/// What one function does with an address that may be an end of a stretch of code.
#[derive(Default)]
struct End {
    is_ordered: bool,
    is_compared: bool,
    is_read: bool,
}

pub(super) fn check(facts: &Facts<'_>, moved: &[Addr]) -> Check {
    let programs = facts.programs;
    let by_function = |a: &(Addr, Addr), b: &(Addr, Addr)| {
        programs.inventory.extent(a.0) == programs.inventory.extent(b.0)
    };
    let functions = facts.survey.takers.par_chunk_by(by_function);
    let uses = functions.map_init(
        || Tracer::new(programs),
        |tracer, takers| {
            let (mut checks, mut ends) = (Vec::new(), BTreeMap::<Addr, End>::new());
            for &(taker, address) in takers {
                let end = ends.entry(address).or_default();
                for &how in tracer.trace(taker) {
                    end.is_ordered |= how == Use::Order;
                    end.is_compared |= matches!(how, Use::Order | Use::Equality);
                    end.is_read |= matches!(how, Use::Read(..));
                    checks.push(check_use(facts, moved, taker, address, how));
                }
            }
            for ((&start, low), (&end, high)) in ends.iter().zip(ends.iter().skip(1)) {
                let is_marker = programs.inventory.is_end(end) && !programs.inventory.is_start(end);
                if low.is_read && high.is_compared && !high.is_read && is_marker {
                    checks.push(check_unchanged(facts, Span::new(start, end)));
                }
                if low.is_ordered && high.is_ordered {
                    checks.push(check_between(facts, moved, Span::new(start, end)));
                }
            }
            mismatch::all(checks)
        },
    );
    let failed: Vec<Check> = uses.filter(Check::is_err).collect();
    mismatch::all(failed.into_iter().chain([check_returns(facts, moved)]))
}

/// Whether the code at `address` has a copy that runs in its place. `moved` holds the entries of those, sorted.
pub(super) fn has_moved(facts: &Facts<'_>, moved: &[Addr], address: Addr) -> bool {
    let start = facts.programs.inventory.extent(address).map(|it| it.start);
    start.is_some_and(|it| moved.binary_search(&it).is_ok())
}

fn check_use(facts: &Facts<'_>, moved: &[Addr], taker: Addr, address: Addr, how: Use) -> Check {
    let (programs, inventory) = (facts.programs, facts.programs.inventory);
    let has_changed = facts.moves.has_changed(address);
    let is_label =
        !inventory.is_start(address) && inventory.extent(address) == inventory.extent(taker);
    let what = match how {
        Use::Read(offset, size) => {
            let start = address.offset(offset.unwrap_or(0));
            // A loop may read on through the function.
            let function = inventory
                .extent(start)
                .filter(|it| inventory.is_start(it.start));
            let span = Span::new(start, function.map_or(start + size, |it| it.end));
            let is_same = programs.old_code.bytes(span) == programs.new_code.bytes(span);
            (has_changed || !is_same && programs.old_code.contains(address))
                .then_some(READS_CHANGED_CODE)
        }
        Use::Sum | Use::Entered => {
            has_changed.then_some("the program computes with an address that has moved")
        }
        Use::Equality | Use::Order
            if is_label && has_moved(facts, moved, address) && is_behind_a_call(facts, address) =>
        {
            Some("the program compares a return address, which is no longer the same")
        }
        Use::Order => {
            (has_changed && !is_label).then_some("the program orders an address that has moved")
        }
        Use::Stored => {
            (has_changed && is_label && programs.old_code.raw(taker).mnemonic() == Mnemonic::Lea)
                .then_some("a label has moved that its function hands out")
        }
        Use::Equality => None,
    };
    what.map_or(Ok(()), |what| {
        let mut mismatch = Mismatch::at(Some(address), None, what);
        mismatch.from = Some(Pair::same(taker));
        Err(mismatch)
    })
}

fn check_unchanged(facts: &Facts<'_>, span: Span) -> Check {
    let (old, new) = (facts.programs.old_code, &facts.programs.new_code);
    let extents = span.select(&facts.programs.inventory.extents, |it| it.start);
    let changed = extents.iter().filter(|&&it| old.bytes(it) != new.bytes(it));
    mismatch::all(changed.map(|it| Err(Mismatch::at(Some(it.start), None, READS_CHANGED_CODE))))
}

fn is_behind_a_call(facts: &Facts<'_>, address: Addr) -> bool {
    let extent = facts.programs.inventory.extent(address).unwrap_or_default();
    let mut code = facts.programs.old_code.decode(extent);
    code.any(|it| it.is_call() && it.end() == address)
}

/// One function holds something against both ends of `span`.
fn check_between(facts: &Facts<'_>, moved: &[Addr], span: Span) -> Check {
    let programs = facts.programs;
    let inventory = programs.inventory;
    let is_stretch = (inventory.is_start(span.start) || programs.is_image_start(span.start))
        && (inventory.is_start(span.end)
            || inventory.is_end(span.end)
            || programs.is_end_of_code(span.end));
    let text = programs.files.input.section(".text").map(|it| it.span);
    let has_all_text = text.is_some_and(|it| span.start <= it.start && it.end <= span.end);
    let inside = span.select(moved, |&it| it).iter();
    let leaves =
        |entry: Addr| facts.moves.has_changed(entry) || !has_all_text && span.size() <= NARROW;
    let left = inside.filter(|&&it| is_stretch && leaves(it));
    mismatch::all(left.map(|&entry| {
        let what = format!(
            "a function has left the bounds {} and {}, which the program uses",
            span.start, span.end
        );
        Err(Mismatch::at(Some(entry), None, what))
    }))
}

/// A callee may go on behind the `ret` that follows its call, as with split stacks.
fn check_returns(facts: &Facts<'_>, moved: &[Addr]) -> Check {
    let calls = facts.survey.calls_before_returns.iter();
    let calls: Vec<_> = calls
        .filter(|call| has_moved(facts, moved, call.0))
        .collect();
    let callees: FxHashSet<Addr> = calls.iter().map(|call| call.1).collect();
    let callees: FxHashSet<Addr> = (callees
        .into_par_iter()
        .filter(|&it| returns_elsewhere(facts, it)))
    .collect();
    mismatch::all(
        calls
            .iter()
            .filter(|call| callees.contains(&call.1))
            .map(|call| {
                Err(Mismatch::at(
                    Some(call.0),
                    None,
                    "a call has moved whose callee reads or changes its return address",
                ))
            }),
    )
}

/// The stack is measured here, since such a callee's unwind rows describe the frame that it makes up.
fn returns_elsewhere(facts: &Facts<'_>, callee: Addr) -> bool {
    let programs = facts.programs;
    let mut tracer = Tracer::new(programs);
    let (mut depth, mut has_frame_pointer) = (Some(0), false);
    for instruction in
        (programs.old_code).decode(programs.inventory.extent(callee).unwrap_or_default())
    {
        let raw = programs.old_code.raw(instruction.address);
        let offset = raw.memory_displacement64() as i64;
        let is_slot = match raw.memory_base() {
            Register::RSP => Some(offset) == depth,
            Register::RBP => has_frame_pointer && offset == 8,
            _ => false,
        };
        has_frame_pointer |= depth == Some(8)
            && (raw.mnemonic(), raw.op0_register(), raw.op1_register())
                == (Mnemonic::Mov, Register::RBP, Register::RSP);
        let is_plain = raw.op0_register() != Register::RSP
            && !instruction.is_call()
            && !instruction.flow.is_barrier();
        depth = depth
            .filter(|_| is_plain)
            .map(|it| it - i64::from(raw.stack_pointer_increment()));
        if !is_slot || raw.memory_index() != Register::None {
            continue;
        }
        let is_changed = raw.op0_register() == Register::None
            && matches!(raw.mnemonic(), Mnemonic::Add | Mnemonic::Inc);
        let is_relied_on = |how: &Use| matches!(how, Use::Read(..) | Use::Entered);
        if is_changed
            || raw.mnemonic() == Mnemonic::Mov
                && tracer.trace(instruction.address).iter().any(is_relied_on)
        {
            return true;
        }
    }
    false
}
