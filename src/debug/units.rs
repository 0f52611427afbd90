//! Updating one unit, and the split unit that belongs to it.

use std::path::Path;

use gimli::{Section as _, UnitType, constants};

use super::abbreviations::Abbreviations;
use super::breakpoints::Stop;
use super::buffer::{Buffer, Link, Shifts, Target};
use super::edits::Renewed;
use super::lists::{AddedLists, Lists};
use super::moves::Moves;
use super::package::Package;
use super::scopes::{self, Extent};
use super::sections::Sections;
use super::{Result, Unit, entries, lines, split_files};

/// A copy of a unit, and what it adds to the side tables. Only its own references are filled in.
pub(super) struct Copied {
    pub(super) info: Buffer,
    pub(super) shifts: Shifts,
    pub(super) abbreviations: Vec<u8>,
    pub(super) ranges: AddedLists,
    pub(super) locations: AddedLists,
    pub(super) lines: Vec<u8>,
    pub(super) addresses: Vec<u8>,
    /// The references in its old location lists.
    pub(super) old_links: Vec<Link>,
}

#[derive(Default)]
pub(super) struct Updated {
    /// `None` if its bytes stay as they are.
    pub(super) main: Option<Copied>,
    pub(super) split: Option<Copied>,
    /// The name of its `.dwo` file, if that should have been updated and was not found.
    missing: Option<String>,
}

pub(super) fn update<'a>(
    unit: Unit<'a>,
    sections: &'a Sections<'_>,
    package: &Package<'_>,
    moves: &Moves,
) -> Result<Updated> {
    if matches!(unit.header.type_(), UnitType::Type { .. }) {
        return Ok(Updated::default());
    }
    let root = unit.entry(unit.header.root_offset())?;
    let extent = Extent::read(unit, root.attrs().iter().copied())?;
    let abbreviations = Abbreviations::read(unit)?;
    let is_unbounded = extent.ranges.is_empty() && abbreviations.has_code;
    let section = super::lists::locations_section(unit.header.version());
    let locations = sections.get(section.name());
    if !extent.has_moved(moves) && !is_unbounded {
        // Other compilers than LLVM's also refer to entries from expressions, by section offset.
        let producer = root
            .attr_value(constants::DW_AT_producer)
            .and_then(|it| unit.attr_string(it).ok());
        let is_llvm = producer.is_some_and(|it| it.to_string_lossy().contains("clang"));
        let main = (abbreviations.has_outside_references || !is_llvm)
            .then(|| copy(unit, locations, &Moves::default(), &[], None, None));
        return Ok(Updated {
            main: main.transpose()?,
            ..Updated::default()
        });
    }

    let Some(id) = unit.dwo_id else {
        let (lines, stops) =
            lines::update(unit, || scopes::moved_scopes(unit, moves), moves)?.unzip();
        let main = copy(
            unit,
            locations,
            moves,
            &stops.unwrap_or_default(),
            lines,
            None,
        )?;
        return Ok(Updated {
            main: Some(main),
            ..Updated::default()
        });
    };
    let Some(member) = package.compile_unit(id) else {
        let lines = lines::update(unit, || Ok(Vec::new()), moves)?.map(|(lines, _)| lines);
        return Ok(Updated {
            main: Some(copy(unit, locations, moves, &[], lines, None)?),
            split: None,
            missing: Some(split_files::dwo_name(unit)?.to_string_lossy().into_owned()),
        });
    };
    let mut dwarf = member.dwarf();
    dwarf.make_dwo(&sections.dwarf());
    let mut split = dwarf.unit(dwarf.unit_header(gimli::DebugInfoOffset(0))?)?;
    (split.low_pc, split.addr_base) = (unit.low_pc, unit.addr_base);
    if unit.header.version() < 5 {
        split.rnglists_base = unit.rnglists_base;
    }
    let split = split.unit_ref(&dwarf);
    let (lines, stops) = lines::update(unit, || scopes::moved_scopes(split, moves), moves)?.unzip();
    Ok(Updated {
        main: Some(copy(
            unit,
            locations,
            moves,
            &[],
            lines,
            package.new_dwo_path(id).as_deref(),
        )?),
        split: Some(copy(
            split,
            member.part(section),
            moves,
            &stops.unwrap_or_default(),
            None,
            None,
        )?),
        missing: None,
    })
}

fn copy<'a>(
    unit: Unit<'a>,
    old_locations: &'a [u8],
    moves: &Moves,
    stops: &[Stop],
    lines: Option<Buffer>,
    dwo_path: Option<&Path>,
) -> Result<Copied> {
    let mut lists = Lists::new(unit, old_locations);
    let mut tree = entries::copy(
        unit,
        bytes_of(unit.dwarf.debug_info.reader().slice(), &unit.header),
        moves,
        stops,
        Renewed {
            lines: lines.is_some(),
            dwo_path,
        },
        &mut lists,
    )?;
    let is_split = unit.dwarf.file_type == gimli::DwarfFileType::Dwo;
    let own = |target| match target {
        Target::InUnit(old) => Some(tree.shifts.apply(old)),
        // A split unit is alone in its section.
        Target::InSection(old) if is_split => Some(tree.shifts.apply(old)),
        _ => None,
    };
    tree.info.fill(own)?;
    lists.locations.body.fill(own)?;
    Ok(Copied {
        info: tree.info,
        shifts: tree.shifts,
        abbreviations: tree.abbreviations.unwrap_or_default(),
        ranges: lists.ranges,
        locations: lists.locations,
        lines: lines.unwrap_or_default().bytes,
        addresses: lists.addresses.bytes,
        old_links: lists.old_links,
    })
}

/// A unit's bytes, header included.
pub(super) fn bytes_of<'a>(
    section: &'a [u8],
    header: &gimli::UnitHeader<crate::elf::Reader<'_>>,
) -> &'a [u8] {
    &section[header.offset().0..][..header.length_including_self()]
}

pub(super) fn describe_missing(units: &[Updated]) -> Option<String> {
    let mut missing = units.iter().filter_map(|unit| unit.missing.as_ref());
    let first = missing.next()?;
    let others = match missing.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "split debug information was not found or does not match ({first}{others}): lines and backtraces are \
         updated, but variables and inlined calls in moved code are not; put the .dwp or .dwo files beside the input"
    ))
}
