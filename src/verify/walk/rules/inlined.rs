//! The rule for a call that the output has inlined.
//!
//! The output has the callee's instructions, less those that `owed` accounts for. All of them unwind as
//! the call does. A `ret` stands for going on behind the call. On either way of a branch the output may
//! take a *side exit*: it makes the call after all, to code that pays what is owed and goes on from there.

use iced_x86::InstructionInfoFactory;
use rustc_hash::FxHashSet;

use super::Step;
use super::owed::{Counterpart, Owed};
use crate::base::ids::Addr;
use crate::verify::code::{Trail, silent_successor};
use crate::verify::decode::{Raw, ignores_the_stack, is_plain_return};
use crate::verify::edge::Edge;
use crate::verify::mismatch::{Check, Mismatch, Pair};
use crate::verify::origin::Origin;
use crate::verify::walk::Walker;
use crate::x86::{Flow, Instruction};

/// What tells a side exit from the caller's next call: a prefix that does nothing.
const SIDE_EXIT: [u8; 2] = [0x40, 0xe8];
/// Ways that owe different things are followed one by one, for at most so many instructions.
const MAX_STEPS: usize = 1 << 16;

struct Site<'w, 'a> {
    walker: &'w mut Walker<'a>,
    call: &'w Instruction,
    first: Addr,
    /// The ways of branches that are still to be followed.
    pending: Vec<(Pair, Owed)>,
    paired: FxHashSet<Addr>,
    factory: InstructionInfoFactory,
    steps: usize,
}

pub(super) fn inlined(
    walker: &mut Walker<'_>,
    call: &Instruction,
    first: &Instruction,
) -> Check<Step> {
    let (Flow::Call(callee), Flow::Next) = (call.flow, first.flow) else {
        return Ok(Step::Unknown);
    };
    let mut site = Site {
        walker,
        call,
        first: first.address,
        pending: vec![(Pair::new(callee, first.address), Owed::default())],
        paired: FxHashSet::default(),
        factory: InstructionInfoFactory::new(),
        steps: 0,
    };
    // It is the caller's code that is at fault.
    let from = Some(Pair::new(call.address, first.address));
    site.check()
        .map_err(|it| Box::new(Mismatch { from, ..*it }))?;
    Ok(Step::End)
}

impl Site<'_, '_> {
    fn check(&mut self) -> Check {
        let mut seen = FxHashSet::default();
        while let Some((at, owed)) = self.pending.pop() {
            if seen.insert((at, owed.clone())) && !self.takes_side_exit(at, &owed)? {
                self.follow(at, owed)?;
            }
        }
        Ok(())
    }

    fn refuse(&self, at: Pair, what: &str) -> Box<Mismatch> {
        at.mismatch(format!(
            "the call at {} is gone, but {what}",
            self.call.address
        ))
    }

    /// Up to the next branch or return.
    fn follow(&mut self, mut at: Pair, mut owed: Owed) -> Check {
        let programs = self.walker.facts.programs;
        loop {
            self.steps += 1;
            let old = programs
                .old_code
                .settle(at.old)?
                .filter(|_| self.steps < MAX_STEPS);
            let old = old.and_then(|old| programs.old_code.at(old));
            let old = old.ok_or_else(|| self.refuse(at, "its callee comes to no end"))?;
            let raw = programs.old_code.raw(old.address);
            if !self.walker.returns_plainly(old.address)? {
                return Err(self.refuse(at, "its callee unwinds in a way of its own"));
            } else if is_plain_return(&raw) {
                return self.go_on_behind_call(at, &owed);
            }
            let next = programs.new_code.settle(at.new)?.unwrap_or(at.new);
            let (before, next) = (owed.clone(), programs.new_code.raw(next));
            let counterpart = owed.run(&raw, &next).map_err(|it| self.refuse(at, it))?;
            if counterpart == Counterpart::None {
                at.old = old.end();
                continue;
            }
            let new = self.settle(at, &before)?;
            self.reach(&new, &before)?;
            self.pair(old.address, &new);
            at = Pair::new(old.address, new.address);
            if counterpart == Counterpart::Copy {
                if !ignores_the_stack(&raw) {
                    return Err(self.refuse(at, "its callee uses the stack"));
                }
                let expected = owed.expected(&mut self.factory, &raw);
                let expected = expected.map_err(|it| self.refuse(at, it))?;
                if let Some(ways) = super::branch_ways(&old, &new) {
                    self.pending.extend(ways.map(|way| (way, owed.clone())));
                    return Ok(());
                }
                self.compare(&old, &new, [raw, expected, next])?;
            } else if programs.is_relocated(old.span()) {
                return Err(self.refuse(at, "the loader changes its callee"));
            }
            at = Pair::new(old.end(), new.end());
        }
    }

    fn go_on_behind_call(&mut self, at: Pair, owed: &Owed) -> Check {
        if !owed.is_settled() {
            return Err(self.refuse(at, "its callee returns with a frame"));
        } else if at.new == self.first {
            return Err(self.refuse(at, "nothing stands for it"));
        }
        let code = &self.walker.facts.programs.old_code;
        if !owed.has_harmless_flags(|it| code.raw(it), self.call.end()) {
            return Err(self.refuse(at, "its caller may read flags that are lost"));
        }
        let site = Pair::new(self.call.address, self.first);
        (self.walker).require(Edge::direct(Pair::new(self.call.end(), at.new), site));
        Ok(())
    }

    fn compare(
        &mut self,
        old: &Instruction,
        new: &Instruction,
        [raw, mut expected, mut found]: [Raw; 3],
    ) -> Check {
        let (at, programs) = (
            Pair::new(old.address, new.address),
            self.walker.facts.programs,
        );
        let is_same = if raw == expected {
            matches!(super::copy(self.walker, old, new)?, Step::Next(_))
        } else {
            // Other registers may need a displacement of another size.
            expected.set_memory_displ_size(0);
            found.set_memory_displ_size(0);
            for field in old.operands() {
                super::check_operand(self.walker, old, field, field.target)
                    .map_err(|it| at.mismatch(it))?;
            }
            expected == found && !programs.is_relocated(old.span())
        };
        is_same.then_some(()).ok_or_else(|| {
            let (old, new) = (
                programs.old_code.quote(at.old),
                programs.new_code.quote(at.new),
            );
            self.refuse(
                at,
                &format!("its callee has {old} where the output has {new}"),
            )
        })
    }

    fn takes_side_exit(&mut self, at: Pair, owed: &Owed) -> Check<bool> {
        let code = &self.walker.facts.programs.new_code;
        let next = code.settle(at.new)?;
        if !next.is_some_and(|it| code.bytes_from(it).starts_with(&SIDE_EXIT)) {
            return Ok(false);
        }
        let (call, exit) = (self.call, self.settle(at, owed)?);
        let (Flow::Call(mut address), true) = (exit.flow, owed.can_be_paid()) else {
            return Err(self.refuse(at, "its callee's flags are lost"));
        };
        self.walker.mark_reached(exit.span());
        self.pair(call.address, &exit);
        // Once the callee has its frame, that answers for what is stored.
        (self.walker).compare_storing(Pair::new(call.address, exit.address), owed.stored())?;
        (self.walker).compare_states(Pair::new(call.end() - 1, exit.end() - 1))?;
        let from = Pair::new(call.address, exit.address);
        (self.walker).require(Edge::direct(Pair::new(call.end(), exit.end()), from));

        let mut owed = owed.clone();
        while !owed.is_settled() {
            let (here, new) = (
                Pair::new(at.old, address),
                self.new_instruction(at, address)?,
            );
            self.walker.mark_reached(new.span());
            self.walker.check_frameless(here, owed.stored())?;
            owed.pay(&code.raw(address))
                .map_err(|it| self.refuse(here, it))?;
            address = new.end();
        }
        (self.walker).require(Edge::direct(
            Pair::new(at.old, address),
            Pair::new(at.old, exit.address),
        ));
        Ok(true)
    }

    fn new_instruction(&self, at: Pair, address: Addr) -> Check<Instruction> {
        let programs = self.walker.facts.programs;
        let new =
            (programs.new_code.at(address)).filter(|_| programs.files.new_code.contains(address));
        new.ok_or_else(|| at.mismatch("inlined code leaves the new code"))
    }

    fn settle(&mut self, at: Pair, owed: &Owed) -> Check<Instruction> {
        let (mut address, mut trail) = (at.new, Trail::default());
        loop {
            let new = self.new_instruction(at, address)?;
            let Some(next) = silent_successor(&new) else {
                return Ok(new);
            };
            if trail.comes_round(at, address)? {
                return Err(at.mismatch("the output's jumps go round for ever"));
            }
            self.reach(&new, owed)?;
            super::prefetch(self.walker, &new, at)?;
            address = next;
        }
    }

    fn reach(&mut self, new: &Instruction, owed: &Owed) -> Check {
        self.walker.mark_reached(new.span());
        for byte in [new.address, new.end() - 1] {
            (self.walker).compare_storing(Pair::new(self.call.address, byte), owed.stored())?;
        }
        Ok(())
    }

    fn pair(&mut self, old: Addr, new: &Instruction) {
        if self.paired.insert(new.address) {
            self.walker.findings.inlined.push(Origin {
                new: new.address,
                return_address: Some(self.call.end()),
                old,
            });
        }
    }
}
