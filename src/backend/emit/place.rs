//! Giving each part and each copied jump table its address.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::draft::{TABLE_ENTRY_SIZE, copied_entries};
use super::pieces::{FunctionCode, Label, Spot};
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::PAGE;
use crate::plan::{FunctionPlan, LINE, Mark, MarkKey, PartKind, PartRef};
use crate::recover::FunctionIndex;

/// The room that a function needs, and the old entry that is to lead there.
pub(crate) struct Footprint {
    pub(crate) function: FunctionIndex,
    /// The range that starts at the old entry.
    pub(crate) old: Span,
    /// The lowest address past the old entry that its own code can lead to.
    pub(crate) first_landing: Option<Addr>,
    /// Whether cold blocks still run in the old body.
    pub(crate) uses_old_body: bool,
    /// The old instructions to overwrite with a jump, each with its target.
    ways_back: Vec<(Span, Spot)>,
    marks: Vec<(Mark, Spot)>,
    pub(crate) parts: SmallVec<[PartSize; 2]>,
    /// The old address of each table that has a copy, and how many entries that has.
    tables: Vec<(Addr, u64)>,
}

#[derive(Clone, Copy)]
pub(crate) struct PartSize {
    pub(crate) kind: PartKind,
    pub(crate) size: u32,
    pub(crate) alignment: u32,
    line_offset: Option<u32>,
}

/// Where everything new goes.
pub(crate) struct Placed {
    pub(crate) functions: Vec<PlacedFunction>,
    /// Every part, in address order.
    pub(crate) order: Vec<PartRef>,
    pub(crate) text_start: OutAddr,
    pub(crate) text_end: OutAddr,
    /// The copied jump tables start the read-only data behind the text.
    pub(crate) tables_start: OutAddr,
    pub(crate) tables_end: OutAddr,
    /// The new entry for each old one.
    pub(crate) entries: FxHashMap<Addr, OutAddr>,
    pub(crate) marks: FxHashMap<MarkKey, OutAddr>,
}

pub(crate) struct PlacedFunction {
    pub(crate) footprint: Footprint,
    /// One for each part.
    pub(crate) addresses: SmallVec<[OutAddr; 2]>,
    /// Its tables follow each other from here.
    pub(super) tables_start: OutAddr,
}

impl Footprint {
    pub(crate) fn of(plan: &FunctionPlan<'_>, code: &FunctionCode) -> Self {
        let parts = plan.parts.iter().zip(&code.parts);
        let parts = parts.map(|(part, code)| PartSize {
            kind: part.kind,
            size: code.size,
            alignment: code.alignment,
            line_offset: code.line_offset,
        });
        let tables = plan.graph.tables.iter();
        let tables = tables.map(|it| (it.address, copied_entries(it).count() as u64));
        let ways_back = plan.old_body.ways_back.iter();
        let spot_of = |mark: &Mark| match plan.copies[mark.copy].pruned_to {
            Some(other) => code.spot_of(Label::of(plan, other)),
            None if plan.old_body.holds(mark.copy) => Spot::Old(mark.old),
            None => code.spot_in(mark.copy, mark.old),
        };
        Self {
            marks: plan
                .marks
                .iter()
                .map(|it| (it.clone(), spot_of(it)))
                .collect(),
            uses_old_body: !plan.old_body.runs.is_empty(),
            ways_back: ways_back
                .map(|&(span, copy)| (span, code.spot_in(copy, span.start)))
                .collect(),
            function: plan.graph.function,
            old: plan.graph.ranges[0],
            first_landing: plan.graph.first_landing,
            parts: parts.collect(),
            tables: tables.filter(|it| it.1 > 0).collect(),
        }
    }
}

impl Placed {
    pub(crate) fn new(footprints: Vec<Footprint>, order: Vec<PartRef>, start: OutAddr) -> Self {
        let unplaced = |footprint: Footprint| PlacedFunction {
            addresses: smallvec::smallvec![start; footprint.parts.len()],
            tables_start: start,
            footprint,
        };
        let mut functions: Vec<_> = footprints.into_iter().map(unplaced).collect();
        let mut end = start;
        for &PartRef { function, part } in &order {
            let size = functions[function].footprint.parts[part];
            let mut address = end.align_up(size.alignment.into());
            if let Some(offset) = size.line_offset {
                address = address + u64::from(offset).wrapping_sub(address.0) % u64::from(LINE);
            }
            functions[function].addresses[part] = address;
            end = address + size.size.into();
        }
        let mut placed = Self::without_tables(functions, order, start, end);
        for function in &mut placed.functions {
            function.tables_start = placed.tables_end;
            let entries: u64 = function.footprint.tables.iter().map(|it| it.1).sum();
            placed.tables_end = placed.tables_end + entries * TABLE_ENTRY_SIZE;
        }
        placed
    }

    /// For functions whose tables, if any, already lie in the text.
    pub(crate) fn without_tables(
        functions: Vec<PlacedFunction>,
        order: Vec<PartRef>,
        text_start: OutAddr,
        text_end: OutAddr,
    ) -> Self {
        let entries = functions.iter();
        let entries = entries.map(|it| (it.footprint.old.start, it.entry()));
        // On a page of its own, but right behind the text in the file.
        let tables_start = text_end.align_up(PAGE) + text_end.align_up(16).0 % PAGE;
        let marks = functions.iter().flat_map(|function| {
            (function.footprint.marks.iter())
                .map(|(mark, spot)| (mark.key, function.address_at(*spot)))
        });
        Self {
            entries: entries.collect(),
            marks: marks.collect(),
            functions,
            order,
            text_start,
            text_end,
            tables_start,
            tables_end: tables_start,
        }
    }

    pub(crate) fn part(&self, PartRef { function, part }: PartRef) -> (OutAddr, PartSize) {
        let function = &self.functions[function];
        (function.addresses[part], function.footprint.parts[part])
    }

    pub(crate) fn end_of(&self, part: PartRef) -> OutAddr {
        let (address, part) = self.part(part);
        address + part.size.into()
    }
}

impl PlacedFunction {
    pub(crate) fn entry(&self) -> OutAddr {
        self.addresses[0]
    }

    /// The name, address and part of each mark that has a symbol and lies in new code.
    pub(crate) fn named_marks(&self) -> impl Iterator<Item = (&str, OutAddr, usize)> {
        (self.footprint.marks.iter()).filter_map(|&(ref mark, spot)| match spot {
            Spot::Own { part, .. } => Some((
                mark.symbol.as_deref()?,
                self.address_at(spot),
                part as usize,
            )),
            Spot::Old(_) => None,
        })
    }

    pub(crate) fn ways_back(&self) -> impl Iterator<Item = (Span, OutAddr)> {
        (self.footprint.ways_back.iter()).map(|&(span, spot)| (span, self.address_at(spot)))
    }

    /// The old address, new address and number of entries of each table that has a copy.
    pub(crate) fn tables(&self) -> impl Iterator<Item = (Addr, OutAddr, u64)> {
        let tables = self.footprint.tables.iter();
        tables.scan(self.tables_start, |next, &(old, entries)| {
            let new = std::mem::replace(next, *next + entries * TABLE_ENTRY_SIZE);
            Some((old, new, entries))
        })
    }

    pub(super) fn address_at(&self, spot: Spot) -> OutAddr {
        match spot {
            Spot::Own { part, offset } => self.addresses[part as usize] + offset.into(),
            Spot::Old(old) => old.unmoved(),
        }
    }
}
