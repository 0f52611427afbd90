//! Declarations for call sites to name in place of a function that now has several ranges.
//!
//! gdb 13 overruns its heap when it reads a call site whose origin has a list of ranges. Given a
//! declaration, as for a callee in another unit, it finds the function by its symbol.

use gimli::{AttributeSpecification, AttributeValue, UnitOffset, constants};
use rustc_hash::FxHashMap;

use super::abbreviations::Abbreviations;
use super::buffer::Buffer;
use super::moves::Moves;
use super::scopes::Extent;
use super::slots::{Edit, Slot};
use super::{Result, Unit};
use crate::base::ids::Addr;
use crate::recover::Program;

/// A call site's origin: its offset, and whether that counts from the start of the section.
type Origin = (usize, bool);
/// [`symbol_if_scattered`], for one file.
pub(super) type CallTargets<'a> = dyn Fn(Unit<'_>, Origin) -> Result<Option<String>> + Sync + 'a;

/// For each origin that a batch has met, the place of its declaration if it needs one.
#[derive(Default)]
pub(super) struct Declarations(FxHashMap<Origin, Option<u64>>);

impl Declarations {
    /// `slots` are those of a call site. `declare` writes a declaration, and returns its place.
    pub(super) fn redirect(
        &mut self,
        unit: Unit<'_>,
        slots: &mut [Slot<'_>],
        targets: &CallTargets<'_>,
        declare: impl FnOnce(&str) -> u64,
    ) -> Result<()> {
        let names = [
            constants::DW_AT_call_origin,
            constants::DW_AT_abstract_origin,
        ];
        let Some(slot) = slots
            .iter_mut()
            .find(|it| names.contains(&it.attribute.name()))
        else {
            return Ok(());
        };
        let origin = match slot.attribute.raw_value() {
            AttributeValue::UnitRef(at) => (at.0, false),
            AttributeValue::DebugInfoRef(at) if unit.dwo_id.is_none() => (at.0, true),
            _ => return Ok(()),
        };
        let place = match self.0.get(&origin) {
            Some(&known) => known,
            None => {
                let name = targets(unit, origin)?;
                *self.0.entry(origin).or_insert(name.as_deref().map(declare))
            }
        };
        slot.edit = place.map_or(slot.edit, Edit::Added);
        Ok(())
    }
}

/// The symbol of an origin that now has several ranges. `units` are in the order of their section.
pub(super) fn symbol_if_scattered(
    (program, units, moves): (&Program<'_>, &[Unit<'_>], &Moves),
    unit: Unit<'_>,
    (at, is_in_section): Origin,
) -> Result<Option<String>> {
    let read = |unit: Unit<'_>, at| {
        let entry = unit.entry(UnitOffset(at)).ok();
        entry
            .map(|it| Extent::read(unit, it.attrs().iter().copied()))
            .transpose()
    };
    let before = &units[..units.partition_point(|it| it.header.offset().0 <= at)];
    let extent = match before.last().filter(|_| is_in_section) {
        Some(&holder) => read(holder, at - holder.header.offset().0)?,
        None => read(unit, at)?,
    };
    let scattered =
        extent.filter(|it| it.has_moved(moves) && it.follow(moves, &mut Vec::new()).len() > 1);
    let function = scattered.and_then(|it| program.function_at(Addr(it.ranges[0].begin)));
    Ok(function.map(|it| program.name(it).into_owned()))
}

/// Returns its place.
pub(super) fn write(out: &mut Buffer, abbreviations: &mut Abbreviations<'_>, symbol: &str) -> u64 {
    let place = out.len();
    let shape = [
        (constants::DW_AT_name, constants::DW_FORM_string),
        (constants::DW_AT_linkage_name, constants::DW_FORM_string),
        (constants::DW_AT_declaration, constants::DW_FORM_flag),
    ];
    let shape = shape.map(|(name, form)| AttributeSpecification::new(name, form, None));
    abbreviations.write_code(out, constants::DW_TAG_subprogram, false, shape);
    out.bytes
        .extend([symbol.as_bytes(), &[0], symbol.as_bytes(), &[0, 1]].concat());
    place
}
