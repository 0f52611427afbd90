//! Writing the new code and its jump tables, once every address is known.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::draft::{Draft, Link, PartDraft};
use super::pieces::Spot;
use super::place::{Placed, PlacedFunction};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr};
use crate::plan::MarkKey;
use crate::recover::Reference;
use crate::x86::{self, FieldKind};

#[derive(Default)]
pub(crate) struct BytesAt {
    pub(crate) address: OutAddr,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct Filled {
    pub(crate) text: BytesAt,
    pub(crate) tables: BytesAt,
}

/// What drafts refer to outside their own functions.
pub(crate) struct Targets<'a> {
    /// Calls and jumps to these old entries go to the new ones.
    pub(crate) entries: &'a FxHashMap<Addr, OutAddr>,
    /// By instruction and old value, the operands that take a new address.
    pub(crate) operands: &'a FxHashMap<(Addr, Addr), OutAddr>,
    pub(crate) marks: &'a FxHashMap<MarkKey, OutAddr>,
    pub(crate) counters: OutAddr,
}

impl BytesAt {
    pub(crate) fn empty(address: OutAddr) -> Self {
        Self {
            address,
            bytes: Vec::new(),
        }
    }

    pub(crate) fn end(&self) -> OutAddr {
        self.address + self.bytes.len() as u64
    }

    /// Appends the 32-bit distance from where it is stored to `target`.
    pub(crate) fn push_relative(&mut self, target: OutAddr) -> Result<()> {
        let distance = distance(self.end(), target)?;
        self.bytes.extend(distance.to_le_bytes());
        Ok(())
    }
}

/// There is a draft for each placed function.
pub(crate) fn fill(drafts: Vec<Draft>, placed: &Placed, targets: &Targets<'_>) -> Result<Filled> {
    let mut tables = BytesAt::empty(placed.tables_start);
    for (draft, function) in drafts.iter().zip(&placed.functions) {
        let mut spots = draft.table_entries.iter();
        for (_, base, entries) in function.tables() {
            for &spot in spots.by_ref().take(entries as usize) {
                let target = targets.resolve(function, spot);
                tables.bytes.extend(distance(base, target)?.to_le_bytes());
            }
        }
    }

    let mut text = BytesAt {
        address: placed.text_start,
        bytes: vec![0; (placed.text_end - placed.text_start) as usize],
    };
    let mut slices: Vec<Vec<&mut [u8]>> = (drafts.iter())
        .map(|draft| draft.parts.iter().map(|_| Default::default()).collect())
        .collect();
    let (mut rest, mut at) = (text.bytes.as_mut_slice(), placed.text_start);
    for &part in &placed.order {
        // With the gap before it, so that all threads share the cost of the fresh pages.
        let end = placed.end_of(part);
        (slices[part.function][part.part], rest) = rest.split_at_mut((end - at) as usize);
        at = end;
    }
    // In the order of the old code, which is also that of the drafts in memory.
    let mut jobs: Vec<_> = placed.functions.iter().zip(drafts).zip(slices).collect();
    jobs.sort_by_cached_key(|((function, _), _)| function.footprint.function);
    (jobs.into_par_iter()).try_for_each(|((function, draft), slices)| {
        let mut parts = draft.parts.iter().zip(&function.addresses).zip(slices);
        parts.try_for_each(|((part, &address), out)| targets.fill(function, part, address, out))
    })?;
    Ok(Filled { text, tables })
}

impl<'a> Targets<'a> {
    /// For code with no counters, whose calls go straight to the new entries.
    pub(crate) fn new(placed: &'a Placed, operands: &'a FxHashMap<(Addr, Addr), OutAddr>) -> Self {
        Self {
            entries: &placed.entries,
            marks: &placed.marks,
            operands,
            counters: OutAddr(0),
        }
    }

    fn resolve(&self, function: &PlacedFunction, spot: Spot) -> OutAddr {
        match spot {
            Spot::Old(old) => self.entries.get(&old).copied().unwrap_or(old.unmoved()),
            Spot::Own { .. } => function.address_at(spot),
        }
    }

    fn fill(
        &self,
        function: &PlacedFunction,
        part: &PartDraft,
        address: OutAddr,
        out: &mut [u8],
    ) -> Result<()> {
        let (gap, out) = out.split_at_mut(out.len() - part.bytes.len());
        gap.fill(x86::INT3);
        out.copy_from_slice(&part.bytes);
        for &link in &part.links {
            let (end, rest, target) = match link {
                Link::Own {
                    end,
                    rest,
                    part,
                    offset,
                } => (end, rest, function.address_at(Spot::Own { part, offset })),
                Link::Transfer { end, old } => (end, 0, self.resolve(function, Spot::Old(old))),
                Link::PrefetchTarget { end, number } => {
                    let target = self.marks.get(&MarkKey::Asked(number)).copied();
                    (end, 0, target.unwrap_or(address + end.into()))
                }
                Link::SideEntry { end, number } => {
                    (end, 0, self.marks[&MarkKey::SideEntry(number)])
                }
                Link::Fixed { end, rest, address } => (end, rest, address),
                Link::Counters { end, rest, offset } => (end, rest, self.counters + offset.into()),
            };
            let distance = distance(address + end.into(), target)?;
            out[end as usize - usize::from(rest) - 4..][..4]
                .copy_from_slice(&distance.to_le_bytes());
        }
        for operand in &part.operands {
            let old = &operand.reference;
            let moved = || self.operands.get(&(old.instruction, old.target)).copied();
            let in_tables = operand.in_tables.map(|it| function.tables_start + it);
            let target = in_tables.or_else(moved).unwrap_or(old.target.unmoved());
            let out = &mut out[operand.offset as usize..];
            write_field(out, address + operand.offset.into(), old, target)?;
        }
        Ok(())
    }
}

/// Points a reference at `target`, in the bytes of an instruction that lies at `address`.
pub(crate) fn write_field(
    instruction: &mut [u8],
    address: OutAddr,
    reference: &Reference,
    target: OutAddr,
) -> Result<()> {
    let Some((offset, kind)) = reference.field else {
        return Ok(());
    };
    let field = &mut instruction[offset.into()..];
    match kind {
        FieldKind::Relative => field[..4].copy_from_slice(
            &distance(address + u64::from(reference.length), target)?.to_le_bytes(),
        ),
        _ if target == reference.target.unmoved() => {}
        FieldKind::Absolute32 => {
            field[..4].copy_from_slice(&distance(OutAddr(0), target)?.to_le_bytes())
        }
        FieldKind::Absolute64 => field[..8].copy_from_slice(&target.0.to_le_bytes()),
    }
    Ok(())
}

/// The 32-bit displacement that leads from one address to another.
pub(crate) fn distance(from: OutAddr, to: OutAddr) -> Result<i32> {
    i32::try_from((to - from) as i64).map_err(|_| {
        Error::Unsupported(
            "the new code would lie more than 2 GiB from code or data that it uses; \
             restitch takes programs whose image, with .bss, is smaller than that"
                .into(),
        )
    })
}
