//! Calls through the GOT in place of calls to PLT stubs, as `@bypass.1 plt` asks. This is the smallest
//! pass that makes edits.

use super::{CopyIndex, Edit, FunctionPlan};
use crate::recover::{Call, Program};
use crate::x86::encode::CALL_THROUGH_SLOT;
use crate::x86::{Aim, Snippet};

pub(super) fn bypass_plt(program: &Program<'_>, plan: &FunctionPlan<'_>) -> Vec<Edit> {
    let edit = |copy, call: &Call| {
        // A longer call is part of a TLS sequence, which tools recognise by its bytes.
        let slot = program.slot_behind(call.target.filter(|_| call.span.size() == 5)?)?;
        Some(Edit {
            copy,
            replaces: call.span,
            state: call.span.start,
            code: Snippet::aimed(&CALL_THROUGH_SLOT, Aim::Fixed(slot.unmoved())),
        })
    };
    let copies = (0..).map(CopyIndex::new).zip(&plan.copies);
    let edits = copies.flat_map(|(index, copy)| {
        let calls = plan.graph.calls_in(copy.block).iter();
        calls.filter_map(move |call| edit(index, call))
    });
    edits.collect()
}
