//! Copying a unit's tree of entries: in batches side by side, which are then joined.

use gimli::{Section as _, UnitOffset};
use rayon::prelude::*;

use super::abbreviations::Abbreviations;
use super::buffer::{Buffer, Field, Link, Table, Target};
use super::entries::{self, Batch, Revision};
use super::lists::{AddedLists, Lists};
use super::shifts::Shifts;
use super::{Result, Unit, in_order};

/// A copy of a unit, and what it adds to the side tables. Only its own references are filled in.
pub(super) struct Copied {
    pub(super) info: Buffer,
    pub(super) shifts: Shifts,
    pub(super) abbreviations: Vec<u8>,
    pub(super) ranges: AddedLists,
    pub(super) locations: AddedLists,
    pub(super) addresses: Vec<u8>,
}

/// `batches` are where each but the first starts. A split unit must be one batch, since it names
/// its lists and addresses by index.
pub(super) fn copy<'a>(
    unit: Unit<'a>,
    old_locations: &'a [u8],
    batches: &[UnitOffset],
    revision: Revision<'_>,
) -> Result<Copied> {
    let old = bytes_of(unit.dwarf.debug_info.reader().slice(), &unit.header);
    let mut abbreviations = Abbreviations::read(unit)?;
    if !batches.is_empty() {
        abbreviations.leave_codes_open();
    }
    let starts = batches.iter().map(|start| start.0);
    let bounds: Vec<_> = [0].into_iter().chain(starts).chain([old.len()]).collect();
    let mut batches = in_order(bounds.par_windows(2).with_max_len(1).map(|bounds| {
        entries::copy(
            unit,
            &old[..bounds[1]],
            bounds[0],
            revision,
            abbreviations.clone(),
            Lists::new(unit, old_locations),
        )
    }))?;
    let (shifts, abbreviations) = fill_in(unit, abbreviations, &mut batches)?;

    let (mut infos, mut ranges, mut locations) = (Vec::new(), Vec::new(), Vec::new());
    let mut addresses = Vec::new();
    for Batch { info, lists, .. } in batches {
        infos.push(info);
        ranges.push(lists.ranges);
        locations.push(lists.locations);
        addresses.extend(lists.addresses.bytes);
    }
    let (mut info, (ranges, locations)) = rayon::join(
        || Buffer::join(infos),
        || (AddedLists::join(ranges), AddedLists::join(locations)),
    );
    finish_header(unit, &mut info, !abbreviations.is_empty())?;
    Ok(Copied {
        info,
        shifts,
        abbreviations,
        ranges,
        locations,
        addresses,
    })
}

/// What a batch learns from those before it.
struct Place {
    info: u64,
    ranges: u64,
    locations: u64,
    /// The code of each shape that it added.
    codes: Vec<u64>,
}

/// Fills in the references within the unit. Returns its shifts and its private abbreviations.
fn fill_in<'a>(
    unit: Unit<'a>,
    mut abbreviations: Abbreviations<'a>,
    batches: &mut [Batch<'a>],
) -> Result<(Shifts, Vec<u8>)> {
    let mut places = Vec::new();
    let (mut info, mut ranges, mut locations) = (0, 0, 0);
    for batch in &*batches {
        places.push(Place {
            info,
            ranges,
            locations,
            codes: abbreviations.merge(&batch.abbreviations),
        });
        info += batch.info.len();
        ranges += batch.lists.ranges.body.len();
        locations += batch.lists.locations.body.len();
    }
    let steps = batches.iter().zip(&places);
    let shifts = Shifts::join(steps.map(|(batch, place)| (&batch.steps, place.info)));
    let origins = std::mem::take(&mut batches[0].origins);
    let is_split = unit.dwarf.file_type == gimli::DwarfFileType::Dwo;
    in_order(batches.par_iter_mut().zip(places).map(|(batch, place)| {
        let own = |target| match target {
            Target::InUnit(old) => Some(shifts.apply(old)),
            // A split unit is alone in its section.
            Target::InSection(old) if is_split => Some(shifts.apply(old)),
            Target::InBatch(at) => Some(place.info + at),
            Target::Origin(number) => Some(origins[number]),
            Target::Shape(number) => Some(place.codes[number]),
            _ => None,
        };
        batch.info.fill(own)?;
        for link in &mut batch.info.links {
            match &mut link.target {
                Target::Added(Table::Ranges, at) => *at += place.ranges,
                Target::Added(Table::Locations, at) => *at += place.locations,
                _ => {}
            }
        }
        batch.lists.locations.body.fill(own)
    }))?;
    Ok((shifts, abbreviations.finish()))
}

fn finish_header(unit: Unit<'_>, info: &mut Buffer, has_own_abbreviations: bool) -> Result<()> {
    let format = unit.header.format();
    let (after_length, word) = (format.initial_length_size(), format.word_size());
    if has_own_abbreviations {
        let version_and_kind = if unit.header.version() < 5 { 2 } else { 4 };
        info.links.push(Link {
            field: Field::fixed((after_length + version_and_kind).into(), word),
            target: Target::Added(Table::Abbreviations, 0),
        });
    }
    info.close(Field::fixed((after_length - word).into(), word))
}

/// A unit's bytes, header included.
pub(super) fn bytes_of<'a>(
    section: &'a [u8],
    header: &gimli::UnitHeader<crate::format::elf::Reader<'_>>,
) -> &'a [u8] {
    &section[header.offset().0..][..header.length_including_self()]
}
