//! What the output may have in place of an instruction of the input.
//!
//! A rule is given two settled instructions. If it knows the pair, it checks it, calls
//! `Walker::require` for each other place that control may go to, and says where control goes next.
//! A transformation that writes anything but a copy needs a rule of its own in `RULES`.

mod calls;
mod inlined;
mod owed;

use crate::base::ids::Addr;
use crate::verify::code::{field_range, field_target, transfer_field};
use crate::verify::decode::{are_opposite, prefetch_aim};
use crate::verify::edge::Edge;
use crate::verify::mismatch::{Check, Pair};
use crate::verify::sources::Source;
use crate::verify::walk::Walker;
use crate::x86::{Field, Flow, Instruction, Usage};

pub(super) enum Step {
    /// The rule is not about such a pair.
    Unknown,
    Next(Pair),
    /// Control leaves in the same way, to a place that is checked where its address comes from.
    End,
}

type Rule = fn(&mut Walker<'_>, &Instruction, &Instruction) -> Check<Step>;

const RULES: [Rule; 5] = [
    copy,
    conditional_branch,
    direct_call,
    calls::through_slot,
    inlined::inlined,
];

/// Returns the next pair, if control goes on.
pub(super) fn apply(
    walker: &mut Walker<'_>,
    old: &Instruction,
    new: &Instruction,
) -> Check<Option<Pair>> {
    for rule in RULES {
        match rule(walker, old, new)? {
            Step::Unknown => {}
            Step::Next(next) => return Ok(Some(next)),
            Step::End => return Ok(None),
        }
    }
    let programs = walker.facts.programs;
    Err(places(old, new).mismatch(format!(
        "the instructions differ: the input has {}; the output has {}",
        programs.old_code.quote(old.address),
        programs.new_code.quote(new.address)
    )))
}

/// The same bytes, but for operands that name the same or a corresponding address.
pub(super) fn copy(walker: &mut Walker<'_>, old: &Instruction, new: &Instruction) -> Check<Step> {
    if matches!(old.flow, Flow::Branch(..) | Flow::Call(_) | Flow::Invalid)
        || !same_bytes_around(walker, old, new, old.operands())?
    {
        return Ok(Step::Unknown);
    }
    for field in old.operands() {
        let bytes = walker.facts.programs.new_code.bytes(new.span());
        let target = field_target(field.kind, &bytes[field_range(field)], new.end());
        check_operand(walker, old, field, target.unwrap_or_default())
            .map_err(|what| places(old, new).mismatch(what))?;
    }
    Ok(run_on(walker, old, new))
}

fn conditional_branch(
    walker: &mut Walker<'_>,
    old: &Instruction,
    new: &Instruction,
) -> Check<Step> {
    let Some([taken, not_taken]) = branch_ways(old, new) else {
        return Ok(Step::Unknown);
    };
    transfer(walker, taken, places(old, new));
    Ok(Step::Next(not_taken))
}

/// Where the new branch goes if taken and if not, given the same condition or the opposite one.
pub(super) fn branch_ways(old: &Instruction, new: &Instruction) -> Option<[Pair; 2]> {
    let (Flow::Branch(Some(condition), target), Flow::Branch(Some(written), new_target)) =
        (old.flow, new.flow)
    else {
        return None;
    };
    let (taken, not_taken) = match written {
        _ if written == condition => (target, old.end()),
        _ if are_opposite(written, condition) => (old.end(), target),
        _ => return None,
    };
    Some([
        Pair::new(taken, new_target),
        Pair::new(not_taken, new.end()),
    ])
}

fn direct_call(walker: &mut Walker<'_>, old: &Instruction, new: &Instruction) -> Check<Step> {
    let (Flow::Call(callee), Flow::Call(new_callee)) = (old.flow, new.flow) else {
        return Ok(Step::Unknown);
    };
    if !same_bytes_around(walker, old, new, transfer_field(old))? {
        return Ok(Step::Unknown);
    }
    if callee == old.end() && !walker.facts.programs.inventory.is_start(callee) {
        return Err(places(old, new).mismatch("moved code reads its own address with a call"));
    }
    transfer(walker, Pair::new(callee, new_callee), places(old, new));
    Ok(run_on(walker, old, new))
}

/// A prefetch of code is silent, so it is matched with nothing. It must aim at code, or at what the
/// input names.
pub(super) fn prefetch(walker: &Walker<'_>, silent: &Instruction, at: Pair) -> Check {
    let (code, named) = (
        &walker.facts.programs.new_code,
        &walker.facts.survey.references,
    );
    let aim = prefetch_aim(code.bytes(silent.span()), silent.address);
    let is_known = |aim: Addr| {
        code.contains(aim)
            || code.contains(aim - 1)
            || named.binary_search_by_key(&aim, |it| it.target).is_ok()
    };
    match aim.is_none_or(is_known) {
        true => Ok(()),
        false => Err(Pair::new(at.old, silent.address).mismatch("a prefetch aims at no code")),
    }
}

fn places(old: &Instruction, new: &Instruction) -> Pair {
    Pair::new(old.address, new.address)
}

fn transfer(walker: &mut Walker<'_>, to: Pair, from: Pair) {
    // An entry is left to its own walk, which keeps each thread within one function.
    if !walker.facts.entries.contains(&to) {
        walker.require(Edge::direct(to, from));
    }
}

pub(super) fn run_on(walker: &Walker<'_>, old: &Instruction, new: &Instruction) -> Step {
    let inventory = walker.facts.programs.inventory;
    let may_stay_away = old.is_call() || old.is_trap();
    if old.flow.is_barrier() || may_stay_away && inventory.never_runs_past(old.end()) {
        return Step::End;
    }
    Step::Next(Pair::new(old.end(), new.end()))
}

/// Whether two instructions are the same outside `fields`, which come in order.
fn same_bytes_around(
    walker: &Walker<'_>,
    old: &Instruction,
    new: &Instruction,
    fields: impl IntoIterator<Item = Field>,
) -> Check<bool> {
    let programs = walker.facts.programs;
    if old.length != new.length {
        return Ok(false);
    }
    if programs.is_relocated(old.span()) {
        return Err(places(old, new).mismatch("the loader changes an instruction that has moved"));
    }
    let before = programs.old_code.bytes(old.span());
    let after = programs.new_code.bytes(new.span());
    let mut from = 0;
    for field in fields.into_iter().map(field_range) {
        if before[from..field.start] != after[from..field.start] {
            return Ok(false);
        }
        from = field.end;
    }
    Ok(before[from..] == after[from..])
}

fn check_operand(
    walker: &mut Walker<'_>,
    old: &Instruction,
    field: Field,
    found: Addr,
) -> Result<(), String> {
    let facts = walker.facts;
    let expected = match field.usage {
        Usage::Value => facts.moves.expected(&Source::operand(old, field, true)),
        _ => field.target,
    };
    let (input, target) = (facts.programs.files.input, field.target);
    if found == expected {
        return match facts
            .copies
            .must_follow(facts.programs.old_code, old.address, field)
        {
            true => Err(format!(
                "the jump table at {target} is used beside its copy"
            )),
            false => Ok(()),
        };
    }
    if facts.copies.allow(facts.survey, input, field, found) {
        return Ok(());
    }
    if facts.is_guessing {
        let guess = (field.usage == Usage::Value).then_some(Pair::new(target, found));
        walker.findings.guesses.extend(guess);
        return Ok(());
    }
    Err(format!(
        "the operand of {} names {found} in the output, where {expected} is right",
        facts.programs.old_code.quote(old.address)
    ))
}
