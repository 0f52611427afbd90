//! The walk's demand that each new instruction unwinds like the one that it stands for.

use smallvec::SmallVec;

use super::{Undecided, Walker};
use crate::base::ids::Addr;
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

    /// Whether the input unwinds at `address` as at an entry, with no exception table.
    pub(in crate::verify) fn is_frameless(&mut self, address: Addr) -> Check<bool> {
        Ok(self.old_unwinder.state(address)?.is_frameless())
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
