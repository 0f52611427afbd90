//! Putting the units together: each gets its place, and what it adds goes behind the old tables.

use std::borrow::Cow;
use std::collections::BTreeMap;

use gimli::SectionId;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Table, Target};
use super::lines::NewLines;
use super::lists::{AddedLists, locations_section, ranges_section};
use super::package::SplitUnit;
use super::sections::Sections;
use super::shifts::Shifts;
use super::tree::{Copied, bytes_of};
use super::units::Updated;
use super::{Problem, Result};
use crate::format::elf::Reader;

type Unit<'a> = gimli::Unit<Reader<'a>>;

pub(super) struct Linked {
    pub(super) sections: BTreeMap<SectionId, Vec<u8>>,
    pub(super) layout: Layout,
    pub(super) split_units: Vec<SplitUnit>,
}

pub(super) struct Layout {
    /// Where the units of `.debug_info` are now, in order.
    units: Vec<Placed>,
    /// The new address of each function whose pointers have changed, by its old one.
    pointers: FxHashMap<u64, u64>,
}

pub(super) struct Placed {
    old_offset: u64,
    pub(super) offset: u64,
    pub(super) size: u64,
    shifts: Shifts,
    /// Those of its split unit, or `None` if it is no skeleton.
    split_shifts: Option<Shifts>,
}

impl Placed {
    /// The new offset of an entry that an index names. For a skeleton, that is its split unit's.
    pub(super) fn indexed_entry(&self, old: u64) -> u64 {
        self.split_shifts
            .as_ref()
            .unwrap_or(&self.shifts)
            .apply(old)
    }
}

impl Layout {
    fn holding(&self, old: u64) -> Option<&Placed> {
        self.units[..self.units.partition_point(|unit| unit.old_offset <= old)].last()
    }

    pub(super) fn unit(&self, old_offset: u64) -> Result<&Placed> {
        let unit = self
            .holding(old_offset)
            .filter(|unit| unit.old_offset == old_offset);
        unit.ok_or(Problem::Unsupported(
            "an index names a unit that is not there",
        ))
    }

    pub(super) fn entry(&self, old: u64) -> Option<u64> {
        let unit = self.holding(old)?;
        Some(
            unit.offset
                .saturating_add(unit.shifts.apply(old - unit.old_offset)),
        )
    }
}

/// A section in pieces, so that it is copied only once, when its size is known.
#[derive(Default)]
struct Pieces<'a> {
    pieces: Vec<Cow<'a, [u8]>>,
    size: usize,
}

impl<'a> Pieces<'a> {
    fn push(&mut self, bytes: impl Into<Cow<'a, [u8]>>) {
        let bytes = bytes.into();
        self.size += bytes.len();
        self.pieces.push(bytes);
    }

    fn join(mut self) -> Vec<u8> {
        if self.pieces.len() == 1 {
            return self.pieces.remove(0).into_owned();
        }
        let mut bytes = Vec::with_capacity(self.size);
        for piece in self.pieces {
            bytes.extend(&*piece);
        }
        bytes
    }
}

/// The side tables that change. Each starts with the input's, except for location lists.
struct Tables<'a> {
    old: &'a Sections<'a>,
    new: BTreeMap<SectionId, Pieces<'a>>,
}

impl<'a> Tables<'a> {
    fn section(&mut self, id: SectionId) -> &mut Pieces<'a> {
        self.new.entry(id).or_insert_with(|| {
            let mut section = Pieces::default();
            if !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists) {
                section.push(self.old.get(id.name()));
            }
            section
        })
    }

    /// Returns where the pieces start.
    fn append(&mut self, id: SectionId, pieces: impl IntoIterator<Item = Vec<u8>>) -> u64 {
        let mut start = None;
        for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
            let section = self.section(id);
            start.get_or_insert(section.size as u64);
            section.push(piece);
        }
        start.unwrap_or(0)
    }

    fn append_lists(&mut self, id: SectionId, lists: AddedLists, unit: &Unit<'_>) -> Result<u64> {
        self.append(id, [lists.preamble(unit.encoding())?]);
        Ok(self.append(id, [lists.body.bytes]))
    }
}

pub(super) fn link(
    sections: &Sections<'_>,
    units: &[Unit<'_>],
    mut updated: Vec<Updated>,
    pointers: FxHashMap<u64, u64>,
) -> Result<Linked> {
    let layout = Layout {
        units: lay_out(units, &mut updated),
        pointers,
    };
    let old_info = sections.get(SectionId::DebugInfo.name());
    let mut info = Pieces::default();
    let mut tables = Tables {
        old: sections,
        new: BTreeMap::new(),
    };
    let mut split_units = Vec::new();
    for ((unit, updated), placed) in units.iter().zip(updated).zip(&layout.units) {
        match updated.main {
            Some(copied) => info
                .push(link_unit(unit, copied, updated.lines, placed, &layout, &mut tables)?.bytes),
            None => info.push(bytes_of(old_info, &unit.header)),
        }
        if let Some((id, copied)) = unit.dwo_id.zip(updated.split) {
            split_units.push(SplitUnit {
                id,
                parts: link_split_unit(unit, copied, &mut tables)?,
            });
        }
    }
    tables
        .new
        .extend((info.size > 0).then_some((SectionId::DebugInfo, info)));
    let sections = tables.new.into_par_iter();
    Ok(Linked {
        sections: sections.map(|(id, pieces)| (id, pieces.join())).collect(),
        layout,
        split_units,
    })
}

fn lay_out(units: &[Unit<'_>], updated: &mut [Updated]) -> Vec<Placed> {
    let take_shifts = |copied: &mut Option<Copied>| {
        copied
            .as_mut()
            .map(|it| std::mem::take(&mut it.shifts))
            .unwrap_or_default()
    };
    let mut end = 0;
    let placed = units.iter().zip(updated).map(|(unit, updated)| {
        let size = updated
            .main
            .as_ref()
            .map_or(unit.header.length_including_self() as u64, |it| {
                it.info.len()
            });
        end += size;
        Placed {
            old_offset: unit.header.offset().0 as u64,
            offset: end - size,
            size,
            shifts: take_shifts(&mut updated.main),
            split_shifts: unit.dwo_id.map(|_| take_shifts(&mut updated.split)),
        }
    });
    placed.collect()
}

fn link_unit(
    unit: &Unit<'_>,
    mut copied: Copied,
    mut lines: NewLines,
    placed: &Placed,
    layout: &Layout,
    tables: &mut Tables<'_>,
) -> Result<Buffer> {
    let entry = |target| match target {
        Target::InUnit(old) => Some(placed.shifts.apply(old)),
        Target::InSection(old) => layout.entry(old),
        Target::Pointer(old) => layout.pointers.get(&old).copied(),
        _ => None,
    };
    let version = unit.header.version();
    copied.locations.body.fill(entry)?;
    let abbreviations = tables.append(SectionId::DebugAbbrev, [copied.abbreviations]);
    let ranges = tables.append_lists(ranges_section(version), copied.ranges, unit)?;
    let locations = tables.append_lists(locations_section(version), copied.locations, unit)?;
    let strings = tables.append(SectionId::DebugLineStr, [lines.strings]);
    lines.header.fill(|target| match target {
        Target::Added(Table::LineStrings, at) => Some(strings + at),
        _ => None,
    })?;
    let pieces = [lines.header.bytes].into_iter().chain(lines.program);
    let lines = tables.append(SectionId::DebugLine, pieces);
    copied.info.fill(|target| match target {
        Target::Added(Table::Abbreviations, at) => Some(abbreviations + at),
        Target::Added(Table::Ranges, at) => Some(ranges + at),
        Target::Added(Table::Locations, at) => Some(locations + at),
        Target::Added(Table::Lines, at) => Some(lines + at),
        _ => entry(target),
    })?;
    Ok(copied.info)
}

fn link_split_unit(
    skeleton: &Unit<'_>,
    mut copied: Copied,
    tables: &mut Tables<'_>,
) -> Result<Vec<(SectionId, Vec<u8>)>> {
    let (encoding, version) = (skeleton.encoding(), skeleton.header.version());
    let (mut parts, mut ranges) = (Vec::new(), 0);
    if version < 5 {
        ranges = tables
            .append_lists(SectionId::DebugRanges, copied.ranges, skeleton)?
            .saturating_sub(skeleton.rnglists_base.0 as u64);
        let slots = tables
            .append(SectionId::DebugAddr, [copied.addresses])
            .saturating_sub(skeleton.addr_base.0 as u64)
            / 8;
        copied.locations.body.fill(|target| match target {
            Target::Added(Table::Addresses, slot) => Some(slots + slot),
            _ => None,
        })?;
    } else {
        parts.push((
            SectionId::DebugRngLists,
            [copied.ranges.preamble(encoding)?, copied.ranges.body.bytes].concat(),
        ));
    }
    let preamble = copied.locations.preamble(encoding)?;
    copied.info.fill(|target| match target {
        Target::Added(Table::Ranges, at) => Some(ranges + at),
        Target::Added(Table::Locations, at) => Some(preamble.len() as u64 + at),
        Target::Pointer(_) => None,
        _ => Some(0),
    })?;
    parts.push((
        locations_section(version),
        [preamble, copied.locations.body.bytes].concat(),
    ));
    parts.push((SectionId::DebugInfo, copied.info.bytes));
    if !copied.abbreviations.is_empty() {
        parts.push((SectionId::DebugAbbrev, copied.abbreviations));
    }
    Ok(parts)
}
