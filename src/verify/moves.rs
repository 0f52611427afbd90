//! Addresses of functions and labels as values. One that moves must move wherever it comes from,
//! and stay unlike every other.

use object::elf;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::address_set::AddressSet;
use super::changes::Changes;
use super::lookups;
use super::mismatch::{Check, Mismatch, Pair, in_order};
use super::patches::Patches;
use super::programs::Programs;
use super::sources::{LinkTimeRelocations, Origin, Source, is_relative, symbol_locations};
use super::survey::Survey;
use crate::base::ids::{Addr, Span};
use crate::format::elf::claims::{Claim, ClaimKind};
use crate::format::elf::relocations::Relocation;
use crate::format::elf::symbols::{self, Home};

/// The values that differ at some source, for an output that makes no claims.
pub(super) fn observed(
    programs: &Programs<'_>,
    patches: &Patches,
    sources: &[Source],
) -> Vec<Pair> {
    let live = sources.iter();
    let live = live.filter(|source| !patches.replace(source.location.start));
    let pairs = live.filter_map(|it| Some(Pair::new(it.value, it.value_after(programs)?)));
    let entries = Pair::new(programs.files.input.entry(), programs.files.output.entry());
    let is_move = |pair: &Pair| programs.files.new_code.contains(pair.new);
    pairs.chain([entries]).filter(is_move).collect()
}

pub(super) struct Moves<'a> {
    new_values: FxHashMap<Addr, Addr>,
    /// The old addresses of the functions among them.
    pointers: AddressSet,
    linked: &'a LinkTimeRelocations,
}

impl<'a> Moves<'a> {
    pub(super) fn new(
        programs: &Programs<'_>,
        claims: &[Claim],
        linked: &'a LinkTimeRelocations,
    ) -> Check<Self> {
        let (mut new_values, mut old_values) = (FxHashMap::default(), FxHashMap::default());
        let is_move = |it: &&Claim| matches!(it.kind, ClaimKind::Label | ClaimKind::Pointer);
        for claim in claims.iter().filter(is_move) {
            let pair @ Pair { old, new } = Pair::new(claim.old, Addr(claim.new.0));
            let what = if !programs.files.new_code.contains(new) {
                "an address is said to move to a place that is not new code"
            } else if new_values.insert(old, new).is_some_and(|it| it != new) {
                "one address has become two"
            } else if old_values.insert(new, old).is_some_and(|it| it != old) {
                "two addresses that were unlike have become one"
            } else if claim.kind == ClaimKind::Pointer
                && !linked.show_pointers(programs.files.input)
            {
                "a function's address has moved, but the input does not show where it is stored"
            } else {
                continue;
            };
            return Err(pair.mismatch(what));
        }
        let pointers = AddressSet::new(programs.old_code.spans());
        for claim in claims.iter().filter(|it| it.kind == ClaimKind::Pointer) {
            pointers.insert(Span::sized(claim.old, 1));
        }
        Ok(Self {
            new_values,
            pointers,
            linked,
        })
    }

    pub(super) fn has_changed(&self, address: Addr) -> bool {
        self.new_values.contains_key(&address)
    }

    pub(super) fn is_changed_pointer(&self, address: Addr) -> bool {
        self.pointers.contains(address)
    }

    /// Each old value with its new one, sorted.
    pub(super) fn changed(&self) -> Vec<Pair> {
        let mut pairs = Vec::from_iter(
            self.new_values
                .iter()
                .map(|(&old, &new)| Pair::new(old, new)),
        );
        pairs.sort_unstable();
        pairs
    }

    pub(super) fn len(&self) -> usize {
        self.new_values.len()
    }

    fn after(&self, value: Addr) -> Addr {
        self.new_values.get(&value).copied().unwrap_or(value)
    }

    /// What the output must give in place of `source`.
    pub(super) fn expected(&self, source: &Source) -> Addr {
        let is_coincidence = || {
            source.origin == Origin::Number
                && self.linked.is_address(source.location.start) == Some(false)
        };
        match self.new_values.get(&source.value) {
            Some(&new) if !is_coincidence() => new,
            _ => source.value,
        }
    }

    /// Checks every source, and all else in the dynamic tables that may change.
    pub(super) fn check(
        &self,
        programs: &Programs<'_>,
        (patches, survey): (&Patches, &Survey),
        sources: &[Source],
        changes: &Changes,
    ) -> Check {
        let check = |source: &Source| {
            let (location, found) = (source.location.start, source.value_after(programs));
            let expected = match source.origin {
                Origin::Called if found == Some(source.value) => source.value,
                _ => self.expected(source),
            };
            let is_address = matches!(source.origin, Origin::Certain | Origin::Called)
                || survey.instruction_starts.contains(expected)
                    && self.linked.is_address(location) != Some(false);
            if is_address && patches.is_dead(expected) && !programs.inventory.is_end(expected) {
                patches.check_landing(expected, Some(location), "an address points")?;
            }
            if patches.replace(location) {
                return Ok(());
            }
            let at = Pair::new(location, programs.files.place_of(location));
            check_value(at, source.value, expected, found)
                .map_err(|it| it.blaming(source.value))?;
            if source.origin != Origin::Doubtful {
                changes.explain(source.location);
            }
            Ok(())
        };
        in_order(
            sources
                .par_iter()
                .map(check)
                .filter(Check::is_err)
                .collect(),
        )?;

        let (old, new) = (programs.files.input.entry(), programs.files.output.entry());
        if new != self.after(old) {
            return Err(Pair::new(old, new).mismatch("the entry points differ"));
        }
        check_dynamic_tags(programs, changes)?;
        self.check_symbols(programs, changes)?;
        (programs.relocations.iter())
            .try_for_each(|it| self.check_relocation(programs, it, changes))
    }

    fn check_relocation(
        &self,
        programs: &Programs<'_>,
        relocation: &Relocation,
        changes: &Changes,
    ) -> Check {
        let (files, location) = (&programs.files, relocation.location);
        let reject = |what| Err(Pair::same(location).mismatch(what));
        let addend = Addr(relocation.addend as u64);
        if files.place_of(location) != location {
            return reject("a relocation applies to a section that has moved");
        }
        if is_relative(relocation) {
            if files.is_overwritten_by_headers(addend) {
                return reject("a relocation points at data that gave way to program headers");
            }
            // Some linkers also store the addend at the place, where the loader overwrites it.
            if files.output.read_u64(location) == Some(self.after(addend).0) {
                changes.explain(Span::sized(location, 8));
            }
            return Ok(());
        }
        let symbols = &programs.inventory.dynamic_symbols;
        if let Some(symbol) = symbols.get(relocation.symbol as usize)
            && symbol.is_defined()
            && self.after(symbol.address) + addend.0 != self.after(symbol.address + addend.0)
        {
            let what = "a relocation adds an offset to or across an address that has moved";
            return Err(Pair::same(location).mismatch(what).blaming(symbol.address));
        }
        Ok(())
    }

    /// A dynamic symbol's section and size follow its value.
    fn check_symbols(&self, programs: &Programs<'_>, changes: &Changes) -> Check {
        let files = &programs.files;
        let table = files.input.dynamic_value(elf::DT_SYMTAB).map(Addr);
        let after = symbols::read(files.output, elf::SHT_DYNSYM)
            .ok()
            .filter(|_| symbol_locations(files.output).next() == table.map(|it| files.place_of(it)))
            .unwrap_or_default();
        let before = &programs.inventory.dynamic_symbols;
        if table.is_some() && before.len() > after.len() {
            return Err(Mismatch::general("the dynamic symbols cannot be compared"));
        }
        if before.len() < after.len() {
            lookups::check(files, (before, &after), changes)?;
        }
        for ((old, new), at) in before.iter().zip(&after).zip(symbol_locations(files.input)) {
            if matches!((old.home, new.home), (Home::Section(_), Home::Section(_))) {
                changes.explain(Span::sized(at + 6, 2));
            }
            if old.is_defined() && new.address != old.address {
                let is_displaced = new.address == files.place_of(old.address);
                let part = programs.new_frames.covering(new.address);
                if is_displaced {
                    changes.explain(Span::sized(at + 8, 8));
                } else if new.span().end <= part.map_or(files.new_code, |fde| fde.code).end {
                    changes.explain(Span::sized(at + 16, 8));
                }
            }
        }
        Ok(())
    }
}

fn check_value(at: Pair, old: Addr, expected: Addr, found: Option<Addr>) -> Check {
    let found = found.unwrap_or_default();
    if found == expected {
        return Ok(());
    }
    Err(at.mismatch(match expected == old {
        true => format!("the address {old} became {found}, but it has not moved"),
        false => format!("the address {old} has moved to {expected}, but here it is {found}"),
    }))
}

/// Tags that point at a displaced section must follow it.
fn check_dynamic_tags(programs: &Programs<'_>, changes: &Changes) -> Check {
    let files = &programs.files;
    for entry in &files.input.dynamic {
        if matches!(
            entry.tag,
            elf::DT_HASH
                | elf::DT_GNU_HASH
                | elf::DT_STRTAB
                | elf::DT_SYMTAB
                | elf::DT_RELA
                | elf::DT_JMPREL
                | elf::DT_RELR
                | elf::DT_VERSYM
                | elf::DT_VERDEF
                | elf::DT_VERNEED
        ) {
            let (at, old) = (Pair::same(entry.location), Addr(entry.value));
            let found = files.output.read_u64(entry.location).map(Addr);
            check_value(at, old, files.place_of(old), found)?;
            changes.explain(Span::sized(entry.location, 8));
        }
    }
    Ok(())
}
