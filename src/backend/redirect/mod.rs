//! Changes to the old program that lead it into the new code.
//!
//! Nothing here judges what is safe: each change is made where its [`Permits`] allow it.

mod entries;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::backend::emit::{self, CodeMaps, Label, Placed};
use crate::base::error::Result;
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::claims::{Claim, ClaimKind};

use crate::plan::MarkKey;
use crate::recover::{
    CodePointer, FunctionIndex, Image, Permits, Program, RangeIndex, Reference, Scan, Surveyed,
};

/// New bytes for a place in the old program.
pub(crate) struct Patch {
    pub(crate) address: Addr,
    pub(crate) bytes: SmallVec<[u8; 16]>,
}

/// A new displacement for a call or jump in the old program.
pub(crate) type CallPatch = (Addr, [u8; 4]);

const RANGES_PER_TASK: usize = 2048;

#[derive(Default)]
pub(crate) struct Redirects {
    /// These come before `patches`. A large program has very many, so their lists are not joined.
    pub(crate) calls: Vec<Vec<CallPatch>>,
    /// Where two overlap, the later one counts.
    pub(crate) patches: Vec<Patch>,
    /// By instruction and old value, the operands of moved code that take a new address.
    pub(crate) operands: FxHashMap<(Addr, Addr), OutAddr>,
    /// The entries of the functions whose address has changed, sorted.
    pub(crate) moved_pointers: Vec<Addr>,
    /// The jumps put into padding, which need unwind entries.
    pub(crate) hops: Vec<Span>,
    /// The old entries that could not be patched, so that their old bodies still run.
    pub(crate) unpatched: Vec<Addr>,
    pub(crate) claims: Vec<Claim>,
}

impl Redirects {
    pub(crate) fn choose(
        program: &Surveyed<'_>,
        maps: &CodeMaps<'_, '_>,
        left_alone: &(dyn Fn(FunctionIndex) -> bool + Sync),
    ) -> Result<Self> {
        let placed = maps.placed;
        let permits = &Permits::grant(program, |it| placed.entries.contains_key(&it), left_alone);
        let all_but_calls = || -> Result<_> {
            let mut redirects = Self::default();
            redirects.move_labels(&program.image, maps)?;
            redirects.move_pointers(&program.image, placed, permits)?;
            redirects.aim_prefetches(program, placed, permits)?;
            entries::patch_entries(program, permits, placed, &mut redirects)?;
            redirects.claim_code(maps);
            redirects.claims.sort_unstable();
            Ok(redirects)
        };
        let calls = || retargeted_calls(program, placed, permits);
        let (redirects, calls) = rayon::join(all_but_calls, calls);
        Ok(Self {
            calls: calls?,
            ..redirects?
        })
    }

    /// Redirects calls and old entries, and leaves every function its old address.
    pub(crate) fn lead_to_entries(
        &mut self,
        program: &Surveyed<'_>,
        placed: &Placed,
        left_alone: &(dyn Fn(FunctionIndex) -> bool + Sync),
    ) -> Result<()> {
        let permits = &Permits::grant(program, |it| placed.entries.contains_key(&it), left_alone);
        self.calls = retargeted_calls(program, placed, permits)?;
        entries::patch_entries(program, permits, placed, self)
    }

    fn move_pointers(
        &mut self,
        image: &Image<'_>,
        placed: &Placed,
        permits: &Permits<'_>,
    ) -> Result<()> {
        let pointers =
            permits.to_change_pointers(|old| placed.entries.get(&old).map(|new| new.0))?;
        for word in &pointers.words {
            self.move_word(image, word, placed.entries[&word.target]);
        }
        for operand in &pointers.operands {
            self.move_operand(image, operand, placed.entries[&operand.target])?;
        }
        for &entry in &pointers.entries {
            self.claim(ClaimKind::Pointer, entry, placed.entries[&entry], 0);
        }
        self.moved_pointers = pointers.entries;
        Ok(())
    }

    fn aim_prefetches(
        &mut self,
        program: &Program<'_>,
        placed: &Placed,
        permits: &Permits<'_>,
    ) -> Result<()> {
        for (range, scan) in (0..).map(RangeIndex::new).zip(&program.survey.ranges) {
            for prefetch in scan
                .prefetches
                .iter()
                .filter(|_| permits.to_patch_calls(range))
            {
                if let Some(&new) = placed.marks.get(&MarkKey::Old(prefetch.target)) {
                    self.move_operand(&program.image, prefetch, new)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn move_labels(&mut self, image: &Image<'_>, maps: &CodeMaps<'_, '_>) -> Result<()> {
        for function in maps.iter() {
            let plan = function.plan;
            let moved = |label| function.address_of(Label::by_address(plan, label));
            let has_moved = |&label: &Addr| moved(label) != label.unmoved();
            for word in plan
                .graph
                .label_words
                .iter()
                .filter(|it| has_moved(&it.target))
            {
                self.move_word(image, word, moved(word.target));
            }
            for operand in plan
                .graph
                .label_operands
                .iter()
                .filter(|it| has_moved(&it.target))
            {
                self.move_operand(image, operand, moved(operand.target))?;
            }
            for &label in plan.graph.labels.iter().filter(|it| has_moved(it)) {
                self.claim(ClaimKind::Label, label, moved(label), 0);
            }
        }
        Ok(())
    }

    fn claim_code(&mut self, maps: &CodeMaps<'_, '_>) {
        for function in &maps.placed.functions {
            let old = function.footprint.old.start;
            self.claim(ClaimKind::Function, old, function.entry(), 0);
            for (old, new, entries) in function.tables() {
                self.claim(ClaimKind::Table, old, new, entries);
            }
        }
        for function in maps.iter() {
            let plan = function.plan;
            for &copy in &plan.unreached {
                let old = plan.graph.blocks[plan.copies[copy].block].span.start;
                let new = function.address_of(Label::Start(copy));
                self.claim(ClaimKind::Block, old, new, 0);
            }
        }
    }

    fn claim(&mut self, kind: ClaimKind, old: Addr, new: OutAddr, size: u64) {
        self.claims.push(Claim {
            kind,
            old,
            new,
            size,
        });
    }

    fn move_word(&mut self, image: &Image<'_>, word: &CodePointer, new: OutAddr) {
        // Some linkers store a relocated value in place as well as in the addend.
        let in_place = word.stored_at != word.location
            && image.file.read_u64(word.location) == Some(word.target.0);
        for address in in_place
            .then_some(word.location)
            .into_iter()
            .chain([word.stored_at])
        {
            self.patches.push(Patch {
                address,
                bytes: new.0.to_le_bytes().as_slice().into(),
            });
        }
    }

    /// Changes an operand where it is, and in any new copy of its instruction.
    fn move_operand(&mut self, image: &Image<'_>, operand: &Reference, new: OutAddr) -> Result<()> {
        self.patches.push(patch_operand(image, operand, new)?);
        self.operands
            .insert((operand.instruction, operand.target), new);
        Ok(())
    }
}

fn retargeted_calls(
    program: &Program<'_>,
    placed: &Placed,
    permits: &Permits<'_>,
) -> Result<Vec<Vec<CallPatch>>> {
    let mut still_runs = vec![true; program.functions.len()];
    for function in &placed.functions {
        still_runs[function.footprint.function] = function.footprint.uses_old_body;
    }
    let patch = |call: &Reference| {
        let (field, _) = call.field.filter(|_| call.is_transfer())?;
        let end = call.instruction.unmoved() + call.length.into();
        let distance = emit::distance(end, *placed.entries.get(&call.target)?);
        Some(distance.map(|it| (call.instruction + field.into(), it.to_le_bytes())))
    };
    let patch_all = |(task, scans): (usize, &[Scan])| {
        (scans.iter().zip(task * RANGES_PER_TASK..))
            .filter(|&(_, range)| {
                permits.to_patch_calls(RangeIndex::new(range)) && still_runs[program.owners[range]]
            })
            .flat_map(|(scan, _)| scan.references.iter().filter_map(patch))
            .collect()
    };
    let tasks = program.survey.ranges.par_chunks(RANGES_PER_TASK);
    tasks.enumerate().map(patch_all).collect()
}

fn patch_operand(image: &Image<'_>, reference: &Reference, target: OutAddr) -> Result<Patch> {
    let address = reference.instruction;
    let mut bytes =
        SmallVec::from_slice(image.bytes(Span::sized(address, reference.length.into())));
    emit::write_field(&mut bytes, address.unmoved(), reference, target)?;
    Ok(Patch { address, bytes })
}
