//! The walk's demand that each new instruction unwinds like the one that it stands for.

use gimli::{Register, X86_64};
use smallvec::SmallVec;

use super::{Undecided, Walker};
use crate::base::ids::Addr;
use crate::format::elf::eh_frame::{Cfa, Row, Rule};
use crate::verify::code::{Trail, silent_successor};
use crate::verify::mismatch::{Check, Pair};
use crate::verify::unwinding::State;
use crate::x86::Instruction;

impl<'a> Walker<'a> {
    /// A signal is unwound from an instruction's first byte, and a call from its last.
    pub(super) fn compare_unwinding(&mut self, old: &Instruction, new: &Instruction) -> Check {
        self.compare_states(Pair::new(old.address, new.address))?;
        let last = Pair::new(old.end() - 1, new.end() - 1);
        if old.is_call() {
            return self.compare_states(last);
        }
        (self.compare_states(Pair::new(old.address, last.new)))
            .or_else(|_| self.compare_states(last))
    }

    /// Whether the instruction that was just compared is its FDE's last. Compilers let a path that
    /// they hold unreachable run off the end, and the rows that follow describe another frame.
    pub(super) fn ends_its_frame(&self, old: &Instruction) -> bool {
        let fde = || self.facts.programs.old_frames.covering(old.address);
        self.alike.0.end <= old.end() && fde().is_some_and(|fde| fde.code.end == old.end())
    }

    /// Whether unwinding the input at `address` does no more than restore registers and return.
    pub(in crate::verify) fn returns_plainly(&mut self, address: Addr) -> Check<bool> {
        Ok(self.old_unwinder.state(address)?.returns_plainly())
    }

    /// Compares with the state of a call whose inlined code may have overwritten the `stored` registers.
    /// Each comes with how far below the call's return address it lies.
    pub(in crate::verify) fn compare_storing(
        &mut self,
        at: Pair,
        stored: impl Iterator<Item = (Register, i64)>,
    ) -> Check {
        let stored = Vec::from_iter(stored);
        if stored.is_empty() {
            return self.compare_states(at);
        }
        let (old, new) = (
            self.old_unwinder.state(at.old)?,
            self.new_unwinder.state(at.new)?,
        );
        let row = old.row().and_then(|row| storing(row, &stored));
        let row = row.ok_or_else(|| {
            at.mismatch("inlined code overwrites a register that unwinding needs")
        })?;
        match old
            .compare_as(Some(&row), &new)
            .map_err(|how| how.mismatch(at, &old, &new))?
        {
            Some(_) => {
                Err(at.mismatch("inlined code overwrites a register that a landing pad may need"))
            }
            None => Ok(()),
        }
    }

    /// For new code of the function at `at.old` that has only its return address on the stack.
    pub(in crate::verify) fn check_frameless(
        &mut self,
        at: Pair,
        stored: impl Iterator<Item = (Register, i64)>,
    ) -> Check {
        let (old, new) = (
            self.old_unwinder.state(at.old)?,
            self.new_unwinder.state(at.new)?,
        );
        let mut row = Row::at_entry();
        let saves = stored.map(|(register, depth)| (register, Rule::Offset(-8 - depth)));
        let mut rules = Vec::from_iter(saves.chain(row.rules.iter().copied()));
        rules.sort_by_key(|it| it.0);
        row.rules = rules.into();
        match old.compare_as(Some(&row), &new) {
            Ok(None) => Ok(()),
            Ok(Some(_)) => Err(at.mismatch("a frame is rebuilt under a landing pad")),
            Err(how) => Err(how.mismatch(at, &old, &new)),
        }
    }

    pub(in crate::verify) fn compare_states(&mut self, at: Pair) -> Check {
        if self.alike.0.contains(at.old) && self.alike.1.contains(at.new) {
            return Ok(());
        }
        let old = self.old_unwinder.state(at.old)?;
        let new = self.new_unwinder.state(at.new)?;
        let pads = old
            .compare(&new)
            .map_err(|how| how.mismatch(at, &old, &new))?;
        if let Some(pads) = pads {
            self.require_pad(pads, at);
        }
        self.alike = (old.span, new.span);
        Ok(())
    }

    /// A silent instruction unwinds like `previous`, or like some place on the input's way from `old`.
    pub(super) fn check_silent(
        &mut self,
        silent: &Instruction,
        old: Addr,
        previous: Option<Addr>,
    ) -> Check {
        let new = self.new_unwinder.state(silent.address)?;
        self.check_silent_byte(Pair::new(old, silent.address), &new, previous)?;
        let last = silent.end() - 1;
        if !new.span.contains(last) {
            let new = self.new_unwinder.state(last)?;
            self.check_silent_byte(Pair::new(old, last), &new, previous)?;
        }
        Ok(())
    }

    fn check_silent_byte(&mut self, at: Pair, new: &State<'a>, previous: Option<Addr>) -> Check {
        let code = self.facts.programs.old_code;
        let mut trail = Trail::default();
        let way = std::iter::successors(Some(at.old), |&address| {
            let next = silent_successor(&code.at(address)?)?;
            matches!(trail.comes_round(at, address), Ok(false)).then_some(next)
        });
        let (mut pads, mut failure) = (SmallVec::<[Pair; 2]>::new(), None);
        for address in previous.into_iter().chain(way) {
            // The way may lead through a function that was never moved because of its FDE.
            let Ok(old) = self.old_unwinder.state(address) else {
                continue;
            };
            match old.compare(new) {
                Ok(None) => return Ok(()),
                Ok(Some(pair)) if pads.contains(&pair) => {}
                Ok(Some(pair)) => pads.push(pair),
                Err(how) if failure.as_ref().is_some_and(|(nearest, _)| *nearest >= how) => {}
                Err(how) => failure = Some((how, old)),
            }
        }
        match (pads.as_slice(), failure) {
            ([], Some((how, old))) => return Err(how.mismatch(at, &old, new)),
            ([], None) => return Err(at.mismatch("the input's FDE cannot be read")),
            (&[only], _) => self.require_pad(only, at),
            ([first, ..], _) => self.findings.undecided.push(Undecided {
                new: first.new,
                candidates: pads.iter().map(|pair| pair.old).collect(),
            }),
        }
        Ok(())
    }
}

/// The row of a call, with a rule for each stored register that its frame has not saved itself.
fn storing<'data>(row: &Row<'data>, stored: &[(Register, i64)]) -> Option<Row<'data>> {
    let Cfa::Offset(base, offset) = row.cfa else {
        return None;
    };
    let mut rules = row.rules.to_vec();
    for &(register, depth) in stored {
        if register == base {
            return None;
        }
        if let Err(place) = rules.binary_search_by_key(&register, |it| it.0) {
            (base == X86_64::RSP).then_some(())?;
            rules.insert(place, (register, Rule::Offset(-offset - 8 - depth)));
        }
    }
    let is_plain = rules.iter().all(|it| matches!(it.1, Rule::Offset(_)));
    is_plain.then(|| Row {
        rules: rules.into(),
        ..*row
    })
}
