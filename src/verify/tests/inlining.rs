//! Faults in inlined code, and in the stubs that its side exits lead to.

use super::{Fault, assert_rejected_with, compile};
use crate::plan::{BlockCopy, CopyIndex, Edit, FunctionPlan};
use crate::x86::encode::SIDE_EXIT;
use crate::x86::stack::Spills;

/// Stores and loads of 64 bits, with an 8-bit displacement from the stack pointer.
fn stack_access(bytes: &[u8], opcode: u8) -> Option<usize> {
    (bytes.windows(5)).position(|it| it[1] == opcode && it[2] & 0xc7 == 0x44 && it[3] == 0x24)
}

/// Has `spoil` change the `n`th edit that `is_wanted`.
fn change(
    plan: &mut FunctionPlan<'_>,
    n: usize,
    is_wanted: impl Fn(&Edit, bool) -> bool,
    spoil: impl FnOnce(&mut Edit),
) -> Option<()> {
    let edits = plan.edits.all_mut().iter_mut();
    let mut wanted = edits.filter(|it| is_wanted(it, plan.stubs.has(it.copy)));
    wanted.nth(n).map(spoil)
}

fn slot_moved(plan: &mut FunctionPlan<'_>, n: usize, opcode: u8, in_stub: bool) -> Option<()> {
    let place = |it: &Edit| stack_access(&it.code.bytes, opcode);
    change(
        plan,
        n,
        |it, is_stub| is_stub == in_stub && place(it).is_some(),
        |it| {
            let at = place(it).unwrap() + 4;
            it.code.bytes[at] ^= 8;
        },
    )
}

fn access_left_out(plan: &mut FunctionPlan<'_>, n: usize, opcode: u8) -> Option<()> {
    let is_access =
        |it: &Edit, is_stub: bool| !is_stub && stack_access(&it.code.bytes, opcode).is_some();
    change(plan, n, is_access, |it| {
        it.code.bytes[..5].copy_from_slice(&[0x0f, 0x1f, 0x44, 0, 0])
    })
}

/// The last byte of a stub says how far it lowers the stack pointer.
fn wrong_depth(plan: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    change(
        plan,
        n,
        |_, is_stub| is_stub,
        |it| *it.code.bytes.last_mut().unwrap() ^= 16,
    )
}

/// A stub fills a saved register from the wrong one.
fn wrong_source(plan: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let place = |it: &Edit| {
        (it.code.bytes.windows(2)).position(|it| {
            it[0] == 0x89 && (0xc0..0xe0).chain(0xf0..=0xff).any(|mode| mode == it[1])
        })
    };
    change(
        plan,
        n,
        |it, is_stub| is_stub && place(it).is_some(),
        |it| {
            let at = place(it).unwrap() + 1;
            it.code.bytes[at] ^= 8;
        },
    )
}

fn spills_not_described(plan: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let has_spills =
        |it: &Edit, is_stub: bool| is_stub && it.code.spills.iter().any(|it| !it.1.is_empty());
    change(plan, n, has_spills, |it| {
        it.code
            .spills
            .iter_mut()
            .for_each(|it| it.1 = Spills::default())
    })
}

fn spills_forgotten_in_a_block(plan: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let graph = &plan.graph;
    let needs_rule = |copy: &&mut BlockCopy| {
        let block = &graph.blocks[copy.block];
        let row =
            (graph.frame.as_ref().zip(block.inlined_at)).map(|(frame, call)| frame.row_at(call));
        let is_new = |register| row.is_some_and(|row| row.rules.iter().all(|it| it.0 != register));
        block.span.size() > 8 && copy.spills.iter().any(|it| is_new(it.0))
    };
    plan.copies.iter_mut().filter(needs_rule).nth(n)?.spills = Spills::default();
    Some(())
}

/// An instruction goes on reading a register that nothing was moved into.
fn not_renamed(plan: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let is_renamed = |it: &Edit| {
        let code = &it.code;
        !code.bytes.is_empty() && code.spills.is_empty() && !code.bytes.starts_with(&SIDE_EXIT)
    };
    let at = (plan.edits.all_mut().iter().enumerate())
        .filter(|it| is_renamed(it.1))
        .nth(n)?
        .0;
    plan.edits.all_mut().remove(at);
    Some(())
}

/// A side exit goes past its stub.
fn debt_unpaid(plan: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let mark = (plan.marks.iter_mut().filter(|it| plan.stubs.has(it.copy))).nth(n)?;
    mark.copy = CopyIndex::original(plan.copies[mark.copy].block);
    Some(())
}

#[test]
fn faults_in_inlined_frames_are_rejected() {
    const STORE: u8 = 0x89;
    const LOAD: u8 = 0x8b;
    const GONE: &[&str] = &["is gone"];
    const UNWINDING: &[&str] = &["unwind"];
    const EITHER: &[&str] = &["is gone", "unwind"];
    let faults: [(&str, Fault, &[&str]); _] = [
        (
            "a spill elsewhere",
            |it, n| slot_moved(it, n, STORE, false),
            EITHER,
        ),
        (
            "a load from elsewhere",
            |it, n| slot_moved(it, n, LOAD, false),
            GONE,
        ),
        (
            "a stub that saves elsewhere",
            |it, n| slot_moved(it, n, STORE, true),
            GONE,
        ),
        ("no spill", |it, n| access_left_out(it, n, STORE), EITHER),
        ("no load", |it, n| access_left_out(it, n, LOAD), EITHER),
        ("a frame of another size", wrong_depth, GONE),
        ("a wrong source", wrong_source, GONE),
        ("a stub with no rules", spills_not_described, UNWINDING),
        (
            "a block with no rules",
            spills_forgotten_in_a_block,
            UNWINDING,
        ),
        ("an old operand", not_renamed, GONE),
        ("a stub left out", debt_unpaid, EITHER),
    ];
    assert_rejected_with(&compile("fast_paths.cpp", &[]), true, &faults);
}
