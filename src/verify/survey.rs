//! One pass over all of the input's code: what it refers to, and what the output changed in it.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::address_set::AddressSet;
use super::changes::Changes;
use super::code::{field_range, field_target, transfer_field};
use super::decode::prefetch_aim;
use super::edge::Edge;
use super::mismatch::{self, Check, Pair, in_order};
use super::patches::{Patches, check_progress, edge_from};
use super::programs::Programs;
use super::sources::Source;
use crate::base::ids::{Addr, Span};
use crate::format::elf::Segment;
use crate::x86::{Field, FieldKind, Flow, Instruction, Usage};

const EXTENTS_PER_TASK: usize = 64;
const RETURN: u8 = 0xc3;

pub(super) struct Survey {
    pub(super) instruction_starts: AddressSet,
    /// Instructions that the one before them never runs into, padding aside.
    pub(super) jumped_to: AddressSet,
    /// Sorted.
    pub(super) references: Vec<Reference>,
    /// The operands whose value is an address in code.
    pub(super) sources: Vec<Source>,
    /// The direct calls and branches that go somewhere else in the output.
    pub(super) retargeted: Vec<Edge>,
    /// Each instruction that takes or loads the address of code or of its bounds, with that address. Sorted.
    pub(super) takers: Vec<(Addr, Addr)>,
    /// Those that the large code model finds the GOT from, which are not among `takers`.
    pub(super) anchors: Vec<(Addr, Addr)>,
    /// The addresses that they give the GOT.
    pub(super) got_bases: BTreeSet<Addr>,
    /// Each direct call that a `ret` follows, with its callee.
    pub(super) calls_before_returns: Vec<(Addr, Addr)>,
    /// In position-independent code, each 64-bit constant that could be a distance, with its instruction.
    pub(super) wide_constants: Vec<(Addr, u64)>,
}

/// An operand or relocation that names an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reference {
    pub(super) target: Addr,
    /// The instruction, if it takes the address as a value and so may use it as a table's base.
    pub(super) taken_at: Option<Addr>,
}

/// The findings in a few extents.
struct Task<'a> {
    programs: &'a Programs<'a>,
    patches: &'a Patches,
    changes: &'a Changes,
    references: Vec<Reference>,
    sources: Vec<Source>,
    retargeted: Vec<Edge>,
    /// The places of the words that hold a code address.
    pointers: &'a AddressSet,
    takers: Vec<(Addr, Addr)>,
    calls_before_returns: Vec<(Addr, Addr)>,
    wide_constants: Vec<(Addr, u64)>,
}

impl Survey {
    pub(super) fn take(
        programs: &Programs<'_>,
        patches: &Patches,
        changes: &Changes,
    ) -> Check<Self> {
        let relocated = programs.relocations.iter().map(|relocation| Reference {
            target: Addr(relocation.addend as u64),
            taken_at: None,
        });
        let mut survey = Self {
            instruction_starts: AddressSet::new(programs.old_code.spans()),
            jumped_to: AddressSet::new(programs.old_code.spans()),
            references: relocated.collect(),
            sources: Vec::new(),
            retargeted: Vec::new(),
            takers: Vec::new(),
            anchors: Vec::new(),
            got_bases: BTreeSet::new(),
            calls_before_returns: Vec::new(),
            wide_constants: Vec::new(),
        };
        let pointers = &AddressSet::new(programs.files.input.loads().iter().map(Segment::stored));
        let relocated = programs.relocations.iter().map(|it| it.location);
        let holds_code = |&at: &Addr| {
            programs
                .word_at(at)
                .is_some_and(|it| programs.is_code_or_bound(it))
        };
        pointers.extend(&Vec::from_iter(relocated.filter(holds_code)));
        let tasks = programs.inventory.extents.par_chunks(EXTENTS_PER_TASK);
        let tasks = tasks.map(|extents| {
            let mut task = Task {
                programs,
                patches,
                changes,
                references: Vec::new(),
                sources: Vec::new(),
                retargeted: Vec::new(),
                pointers,
                takers: Vec::new(),
                calls_before_returns: Vec::new(),
                wide_constants: Vec::new(),
            };
            mismatch::all(extents.iter().map(|&extent| task.scan(extent, &survey)))?;
            Ok(task)
        });
        for task in in_order(tasks.collect())? {
            survey.references.extend(task.references);
            survey.sources.extend(task.sources);
            survey.retargeted.extend(task.retargeted);
            survey.takers.extend(task.takers);
            survey
                .calls_before_returns
                .extend(task.calls_before_returns);
            survey.wide_constants.extend(task.wide_constants);
        }
        survey.references.par_sort_unstable();
        survey.set_anchors_apart(programs);
        for patch in &patches.all {
            let site = patch.jump.instruction.start;
            if !survey.instruction_starts.contains(site) {
                return Err(Pair::same(site).mismatch("a patch starts inside an instruction"));
            }
        }
        Ok(survey)
    }

    /// An anchor is only added to, so it may point into a patch. With one, constants take addresses too.
    fn set_anchors_apart(&mut self, programs: &Programs<'_>) {
        let candidates = programs.got_bases();
        let base_of = |&(at, address): &(Addr, Addr)| {
            let near = Span::new(Addr(address.0.saturating_sub(512)), at + 512);
            let sums = near
                .select(&self.wide_constants, |it| it.0)
                .iter()
                .map(|it| address + it.1);
            sums.take_while(|_| at - address < 512)
                .find(|it| candidates.contains(it))
        };
        (self.anchors, self.takers) = self.takers.iter().partition(|it| base_of(it).is_some());
        let bases = BTreeSet::from_iter(self.anchors.iter().filter_map(base_of));
        if !bases.is_empty() {
            let constants = self.wide_constants.iter();
            let sums = constants.flat_map(|&(at, it)| bases.iter().map(move |&got| (at, got + it)));
            let is_bound = |&(_, address): &(Addr, Addr)| {
                programs.inventory.is_start(address)
                    || programs.inventory.is_end(address)
                    || programs.is_end_of_code(address)
            };
            self.takers.extend(sums.filter(is_bound));
            self.takers.sort_unstable();
        }
        self.got_bases = bases;
        let is_in_anchor = |source: &Source| {
            let instruction = Span::new(source.location.start - 4, source.location.start);
            !instruction.select(&self.anchors, |it| it.0).is_empty()
        };
        self.sources
            .retain(|it| programs.inventory.is_start(it.value) || !is_in_anchor(it));
    }
}

impl Task<'_> {
    fn scan(&mut self, extent: Span, survey: &Survey) -> Check {
        let (old_code, new_code) = (self.programs.old_code, &self.programs.new_code);
        let (mut starts, mut jumped_to) = (
            survey.instruction_starts.adder(extent.start),
            survey.jumped_to.adder(extent.start),
        );
        let (before, after) = (old_code.bytes(extent), new_code.bytes(extent));
        let (mut is_clean, mut is_cut_off) = (true, true);
        let mut code = old_code.decode(extent);
        loop {
            while !is_cut_off && let Some((address, _)) = code.next_plain() {
                starts.add(address);
            }
            let Some(instruction) = code.next() else {
                return Ok(());
            };
            let offset = (instruction.address - extent.start) as usize;
            let bytes = offset..offset + usize::from(instruction.length);
            // movabs
            if instruction.length == 10
                && let [0x48 | 0x49, 0xb8..=0xbf, ref constant @ ..] = before[bytes.clone()]
                && let Ok(constant) = constant.try_into().map(i64::from_le_bytes)
                && i32::try_from(constant).is_ok()
            {
                self.wide_constants
                    .push((instruction.address, constant as u64));
            }
            starts.add(instruction.address);
            if is_cut_off {
                jumped_to.add(instruction.address);
            }
            is_cut_off = instruction.flow.is_barrier()
                || instruction.is_trap()
                || (is_cut_off && instruction.is_padding());
            is_clean &= instruction.flow != Flow::Invalid;

            if instruction.flow == Flow::Nop && is_clean {
                self.note_prefetch(&instruction);
            }
            for field in instruction.operands() {
                self.note_operand(&instruction, field, is_clean)?;
            }
            let (Flow::Call(target) | Flow::Branch(_, target)) = instruction.flow else {
                continue;
            };
            if instruction.is_call() && before.get(bytes.end) == Some(&RETURN) {
                self.calls_before_returns
                    .push((instruction.address, target));
            }
            if self.patches.replace(instruction.address) {
                continue;
            }
            match (transfer_field(&instruction), after.get(bytes.clone())) {
                // Bytes behind an unknown instruction may be data, so a change is left open.
                (Some(field), Some(now)) if is_clean && *now != before[bytes] => {
                    self.note_retargeted(&instruction, field, now)?;
                }
                _ => {
                    let from = Some(instruction.address);
                    self.patches.check_landing(target, from, "a branch lands")?;
                }
            }
        }
    }

    fn note_operand(&mut self, instruction: &Instruction, field: Field, is_clean: bool) -> Check {
        let is_value = field.usage == Usage::Value;
        self.references.push(Reference {
            target: field.target,
            taken_at: is_value.then_some(instruction.address),
        });
        if is_value && self.programs.old_code.contains(field.target) {
            self.sources
                .push(Source::operand(instruction, field, is_clean));
        }
        if is_clean {
            self.note_taker(instruction, field);
        }
        let files = &self.programs.files;
        let is_number = || {
            field.usage != Usage::Access
                && field.kind != FieldKind::Relative
                && files.input.is_number_in_table(field.target)
        };
        if is_clean && files.is_overwritten_by_headers(field.target) && !is_number() {
            let what = format!("the data at {} gave way to program headers", field.target);
            return Err(Pair::same(instruction.address).mismatch(what));
        }
        if field.usage == Usage::Access && is_clean && self.patches.replace(field.target) {
            let mut mismatch = Pair::same(field.target).mismatch("patched code is used as data");
            mismatch.from = Some(Pair::same(instruction.address));
            return Err(mismatch);
        }
        Ok(())
    }

    /// One of the input's may follow its target to new code.
    fn note_prefetch(&mut self, instruction: &Instruction) {
        let (programs, at) = (self.programs, instruction.address);
        let Some(before) = prefetch_aim(programs.old_code.bytes(instruction.span()), at) else {
            return;
        };
        self.references.push(Reference {
            target: before,
            taken_at: None,
        });
        let after = prefetch_aim(programs.new_code.bytes(instruction.span()), at);
        if after.is_some_and(|it| programs.new_code.contains(it)) {
            self.changes
                .explain(Span::new(instruction.end() - 4, instruction.end()));
        }
    }

    fn note_taker(&mut self, instruction: &Instruction, field: Field) {
        let (programs, inventory) = (self.programs, self.programs.inventory);
        let is_fixed = programs.files.input.is_fixed_address();
        let address = match field.usage {
            Usage::Value => Some(field.target),
            Usage::Access if is_fixed || self.pointers.contains(field.target) => {
                programs.word_at(field.target)
            }
            _ => None,
        };
        // Any other constant in a fixed-address file is most likely a number.
        let is_address = |&it: &Addr| {
            let is_own = || {
                field.usage == Usage::Value
                    && inventory.extent(it) == inventory.extent(instruction.address)
            };
            inventory.is_start(it)
                || inventory.is_end(it)
                || programs.is_image_start(it)
                || programs.is_end_of_code(it)
                || inventory.extent(it).is_some() && (!is_fixed || is_own())
        };
        let address = address
            .filter(|&it| programs.is_code_or_bound(it))
            .filter(is_address);
        self.takers
            .extend(address.map(|it| (instruction.address, it)));
    }

    fn note_retargeted(&mut self, instruction: &Instruction, field: Field, now: &[u8]) -> Check {
        let displacement = &now[field_range(field)];
        if let Some(target) = field_target(FieldKind::Relative, displacement, instruction.end()) {
            let from = Pair::same(instruction.address);
            let to = Pair::new(field.target, target);
            // Without claims, a patch over an entry's own jump looks like this.
            let is_jump = matches!(instruction.flow, Flow::Branch(None, _));
            let as_patch = is_jump.then(|| edge_from(self.programs, instruction.address, target));
            let as_patch = as_patch.filter(|it| it.to.old != instruction.address);
            self.retargeted
                .push(as_patch.unwrap_or(Edge::direct(to, from)));
            let start = instruction.address + u64::from(field.offset);
            self.changes.explain(Span::new(start, instruction.end()));
        }
        match instruction.flow {
            Flow::Branch(None, _) => check_progress(self.programs, instruction.address),
            _ => Ok(()),
        }
    }
}
