//! Which code the debug information describes. A program may have it for a few libraries only, and
//! then the moves of the rest need not be followed.

use gimli::{SectionId, UnitType};
use object::elf::SHF_COMPRESSED;
use rayon::prelude::*;

use super::abbreviations::Abbreviations;
use super::fragments::{Ranges, merged};
use super::sections::Sections;
use super::{Result, Unit, in_order};
use crate::format::elf::{Elf, Section};
use crate::plan::FunctionPlan;

pub(crate) struct Coverage {
    /// Sorted. `None` if any code may be described.
    ranges: Option<Ranges>,
}

impl Coverage {
    pub(crate) fn none() -> Self {
        Self {
            ranges: Some(Ranges::new()),
        }
    }

    /// Information that cannot be read covers everything here, and is refused when it is updated.
    pub(crate) fn of(file: &Elf<'_>) -> Self {
        let file = file.debug_holder();
        // Looking would mean decompressing twice.
        let is_compressed =
            |it: &Section<'_>| it.flags.contains(SHF_COMPRESSED) || it.is_compressed_by_name();
        let has_frames = file.section(SectionId::DebugFrame.name()).is_some();
        let ranges = match has_frames || file.sections.iter().any(is_compressed) {
            true => None,
            false => ranges_of_units(file).ok().flatten(),
        };
        Self { ranges }
    }

    pub(crate) fn has(&self, function: &FunctionPlan<'_>) -> bool {
        let Some(ranges) = &self.ranges else {
            return true;
        };
        function.graph.ranges.iter().any(|span| {
            let next = ranges.partition_point(|it| it.end <= span.start.0);
            ranges.get(next).is_some_and(|it| it.begin < span.end.0)
        })
    }
}

fn ranges_of_units(file: &Elf<'_>) -> Result<Option<Ranges>> {
    let sections = Sections::load(file)?;
    let dwarf = sections.dwarf();
    let headers = dwarf.units().collect::<gimli::Result<Vec<_>>>()?;
    let read = |header| ranges_of(dwarf.unit(header)?.unit_ref(&dwarf));
    let units: Option<Vec<_>> =
        (in_order(headers.into_par_iter().map(read))?.into_iter()).collect();
    Ok(units.map(|units| merged(units.into_iter().flatten())))
}

/// `None` if the unit has code, and does not say where.
fn ranges_of(unit: Unit<'_>) -> Result<Option<Ranges>> {
    if matches!(unit.header.type_(), UnitType::Type { .. }) {
        return Ok(Some(Ranges::new()));
    }
    let ranges: Ranges = unit.unit_ranges()?.collect::<gimli::Result<_>>()?;
    let is_unbounded = ranges.is_empty() && Abbreviations::read(unit)?.has_code;
    Ok((!is_unbounded).then_some(ranges))
}
