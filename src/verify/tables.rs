//! Relative jump tables, whose 32-bit entries count from the table's own address.
//!
//! Nothing in a file says where a table ends, so the length that a rewrite copied is held against
//! one worked out here, from the entries themselves and from what else is referred to nearby.

use rayon::prelude::*;
use smallvec::SmallVec;

use super::code::Code;
use super::dispatch::feeds_jump;
use super::edge::Edge;
use super::layout::stored_sections;
use super::mismatch::{Check, Pair, in_order};
use super::patches::Patches;
use super::programs::Programs;
use super::survey::{Reference, Survey};
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::Elf;
use crate::format::elf::claims::{Claim, ClaimKind};
use crate::x86::{Field, Instruction, Usage};

const ENTRY_SIZE: u64 = 4;

/// What looks like a table in the input.
pub(super) struct Table {
    pub(super) span: Span,
    /// The extents that its entries lead into.
    targets: SmallVec<[Span; 2]>,
}

/// Each such table, sorted.
pub(super) struct Tables(Vec<Table>);

impl Tables {
    pub(super) fn find(programs: &Programs<'_>, survey: &Survey) -> Self {
        let sections = stored_sections(programs.files.input).map(|section| section.span);
        let mut sections: Vec<_> = sections.collect();
        sections.sort_unstable();
        let by_target = survey.references.par_chunk_by(|a, b| a.target == b.target);
        let tables = by_target.filter_map(|references| {
            let section = find_containing(&sections, references[0].target, |span| *span)?;
            Table::measure(programs, survey, references, sections[section].end)
        });
        Self(tables.collect())
    }

    pub(super) fn at(&self, base: Addr) -> Option<&Table> {
        let index = self.0.binary_search_by_key(&base, |table| table.span.start);
        Some(&self.0[index.ok()?])
    }

    /// Old bodies go on using the old tables.
    pub(super) fn check_landings(&self, programs: &Programs<'_>, patches: &Patches) -> Check {
        for Table { span, .. } in &self.0 {
            for (location, target) in entries(programs.files.input, span.start, span.end) {
                if patches.is_dead(target) && !programs.inventory.is_end(target) {
                    patches.check_landing(target, Some(location), "a jump table's entry lands")?;
                }
            }
        }
        Ok(())
    }
}

impl Table {
    pub(super) fn len(&self) -> u64 {
        self.span.size() / ENTRY_SIZE
    }

    /// `references` are all those to one address.
    fn measure(
        programs: &Programs<'_>,
        survey: &Survey,
        references: &[Reference],
        limit: Addr,
    ) -> Option<Self> {
        let (input, inventory, base) = (
            programs.files.input,
            programs.inventory,
            references[0].target,
        );
        // An entry that is never used may point at the end of its function.
        let is_label = |target: Addr| {
            survey.instruction_starts.contains(target)
                || programs.old_code.contains(target - 1) && inventory.is_end(target)
        };
        let starts_table = |address| {
            entries(input, address, limit)
                .take(1)
                .any(|it| is_label(it.1))
        };
        references.last()?.taken_at?;
        if !starts_table(base) {
            return None;
        }
        let users = references
            .iter()
            .filter_map(|it| inventory.extent(it.taken_at?));
        let mut own: SmallVec<[Span; 2]> = users.collect();
        own.dedup();

        let later = survey.references.partition_point(|it| it.target <= base);
        let mut later = &survey.references[later..];
        let mut table = Self {
            span: Span::sized(base, 0),
            targets: SmallVec::new(),
        };
        let mut is_past_reference = false;
        for (location, target) in entries(input, base, limit) {
            let here = later
                .iter()
                .take_while(|it| it.target < location + ENTRY_SIZE);
            let here = later.split_off(..here.count())?;
            let is_taken = here.iter().any(|it| it.taken_at.is_some());
            if !is_label(target) || is_taken && location != base && starts_table(location) {
                break;
            }
            // It may be other data. It may also be an entry that is loaded by itself, or the
            // biased base of an array that lies further on. From here on, ask for more.
            is_past_reference |= !here.is_empty();
            let extent = inventory.extent(target).unwrap_or_default();
            let is_own = own.contains(&extent) || table.targets.contains(&extent);
            let is_entry = match is_past_reference {
                true => is_own && survey.jumped_to.contains(target),
                false => is_own || inventory.is_start(target),
            };
            if is_entry {
                table.span.end = location + ENTRY_SIZE;
                if table.targets.last() != Some(&extent) && is_own {
                    table.targets.push(extent);
                }
            }
        }
        table.targets.sort_unstable();
        table.targets.dedup();
        (!table.span.is_empty()).then_some(table)
    }
}

/// Each entry's place and target, from `base` up to `end`.
fn entries(file: &Elf<'_>, base: Addr, end: Addr) -> impl Iterator<Item = (Addr, Addr)> {
    let (words, _) = file.bytes_from(base).as_chunks();
    let count = Span::new(base, end).size() / ENTRY_SIZE;
    std::iter::zip(0..count, words).map(move |(index, word)| {
        let target = base.offset(i32::from_le_bytes(*word).into());
        (base + index * ENTRY_SIZE, target)
    })
}

/// The tables that a rewrite has copied.
pub(super) struct Copies<'a> {
    /// Each copy with the input's base, sorted.
    by_new: Vec<(Span, Addr)>,
    /// Those of the input's tables that have a copy, sorted.
    originals: Vec<&'a Table>,
    /// The extents that their entries lead into, sorted.
    users: Vec<Span>,
}

impl<'a> Copies<'a> {
    pub(super) fn new(
        programs: &Programs<'_>,
        tables: &'a Tables,
        claims: &[Claim],
    ) -> Check<Self> {
        let (mut by_new, mut originals) = (Vec::new(), Vec::new());
        for claim in claims.iter().filter(|it| it.kind == ClaimKind::Table) {
            let at = Pair::new(claim.old, Addr(claim.new.0));
            let size = claim.size.saturating_mul(ENTRY_SIZE);
            let (copy, data) = (Span::sized(at.new, size), programs.files.new_data);
            let original = programs.files.input.bytes(Span::sized(at.old, size));
            if size == 0 || original.is_none() || !data.contains(at.new) || copy.end > data.end {
                return Err(at.mismatch("a jump table or its copy lies outside its segment"));
            }
            if let Some(table) = tables.at(at.old) {
                if claim.size < table.len() {
                    return Err(at.mismatch(format!(
                        "a jump table has at least {} entries, but its copy has {}",
                        table.len(),
                        claim.size
                    )));
                }
                originals.push(table);
            }
            by_new.push((copy, at.old));
        }
        by_new.sort_unstable();
        originals.sort_unstable_by_key(|table| table.span);
        if let Some([_, (copy, old)]) = by_new.windows(2).find(|it| it[1].0.start < it[0].0.end) {
            return Err(Pair::new(*old, copy.start).mismatch("two copies of jump tables overlap"));
        }
        let mut users = Vec::from_iter(originals.iter().flat_map(|it| it.targets.iter().copied()));
        users.sort_unstable();
        users.dedup();
        Ok(Self {
            by_new,
            originals,
            users,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.by_new.len()
    }

    /// The entries that lead somewhere else than they did.
    pub(super) fn edges(&self, programs: &Programs<'_>) -> impl Iterator<Item = Edge> {
        let files = &programs.files;
        let pairs = self.by_new.iter().flat_map(|&(copy, base)| {
            let before = entries(files.input, base, base + copy.size());
            before.zip(entries(files.output, copy.start, copy.end))
        });
        pairs.filter_map(|(old, new)| {
            let (from, to) = (Pair::new(old.0, new.0), Pair::new(old.1, new.1));
            // Data behind a table may be too far away for 32 bits, but a label must be exact.
            let is_wrapped = !programs.old_code.contains(to.old) && (to.new - to.old) as u32 == 0;
            (to.old != to.new && !is_wrapped).then(|| Edge::indirect(to, Some(from)))
        })
    }

    /// Whether an operand may name `new` where the input has `field`.
    pub(super) fn allow(&self, survey: &Survey, input: &Elf<'_>, field: Field, new: Addr) -> bool {
        let Some(index) = find_containing(&self.by_new, new, |(copy, _)| *copy) else {
            return false;
        };
        let (copy, base) = self.by_new[index];
        let offset = new - copy.start;
        let is_entry = || {
            let mut entries = entries(input, base, base + copy.size());
            let entry = entries.nth((offset / ENTRY_SIZE) as usize);
            offset.is_multiple_of(ENTRY_SIZE)
                && entry.is_some_and(|(_, target)| survey.instruction_starts.contains(target))
        };
        field.target == base + offset && (offset == 0 || field.usage != Usage::Value && is_entry())
    }

    pub(super) fn may_be_used_at(&self, address: Addr) -> bool {
        find_containing(&self.users, address, |&it| it).is_some()
    }

    /// Where control passes between a function's old and new code, they share registers. Then no old
    /// instruction that can still run may name a table that has a copy.
    pub(super) fn check_shared(
        &self,
        programs: &Programs<'_>,
        patches: &Patches,
        mut crossings: Vec<Addr>,
    ) -> Check {
        let ways_back = patches.all.iter().filter(|it| it.is_way_back);
        crossings.extend(ways_back.map(|it| it.jump.instruction.start));
        crossings.sort_unstable();
        let is_crossed = |extent: &Span| !extent.select(&crossings, |&it| it).is_empty();
        let shared = self
            .originals
            .iter()
            .filter(|it| it.targets.iter().any(is_crossed));
        let mut extents = Vec::from_iter(shared.flat_map(|it| it.targets.iter().copied()));
        extents.sort_unstable();
        extents.dedup();
        let code = programs.old_code;
        let check = |&extent: &Span| {
            let mut live = code
                .decode(extent)
                .filter(|it| !patches.replace(it.address));
            let names_table = |it: &Instruction| {
                it.operands()
                    .any(|field| self.must_follow(code, it.address, field))
            };
            live.find(names_table).map_or(Ok(()), |user| {
                Err(Pair::same(user.address).mismatch("old code uses a jump table beside its copy"))
            })
        };
        in_order(extents.par_iter().map(check).collect()).map(drop)
    }

    /// Whether the instruction at `user` may not go on naming `target`. An entry of the old
    /// table added to the base of the new one, or the reverse, would be a wild jump.
    pub(super) fn must_follow(&self, code: &Code<'_>, user: Addr, field: Field) -> bool {
        find_containing(&self.originals, field.target, |table| table.span).is_some_and(|index| {
            let table = self.originals[index];
            table.targets.iter().any(|extent| extent.contains(user))
                && match field.usage {
                    Usage::Value => field.target == table.span.start && feeds_jump(code, user),
                    Usage::Access => true,
                    _ => field.target == table.span.start,
                }
        })
    }
}
