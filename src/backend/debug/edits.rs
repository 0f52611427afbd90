//! What becomes of each attribute of one entry.

use std::path::Path;

use gimli::{DwAt, DwForm, Range, constants};

use super::buffer::{Table, Target};
use super::fragments::{Fragment, Ranges};
use super::lists::{ListName, Lists};
use super::moves::Moves;
use super::scopes::{Extent, ranges_of};
use super::slots::{DW_AT_LLVM_STMT_SEQUENCE, Edit, Slot};
use super::{Result, Unit};

impl Edit {
    pub(super) fn list(name: DwAt, indexed_form: DwForm, list: ListName) -> Self {
        match list {
            ListName::Offset(target) => Self::Offset(name, target),
            ListName::Index(index) => Self::Index(name, indexed_form, index),
        }
    }

    pub(super) fn ranges(name: DwAt, ranges: &[Range], lists: &mut Lists<'_>) -> Self {
        Self::list(name, constants::DW_FORM_rnglistx, lists.add_ranges(ranges))
    }
}

/// A unit keeps its `DW_AT_low_pc`, which is the base of the lists that stay.
pub(super) fn move_unit(
    slots: &mut [Slot<'_>],
    extent: &Extent,
    moves: &Moves,
    lists: &mut Lists<'_>,
) {
    if !extent.has_moved(moves) {
        return;
    }
    let edit = Edit::ranges(
        constants::DW_AT_ranges,
        &moves.unit_code(&extent.ranges),
        lists,
    );
    for slot in slots {
        match slot.attribute.name() {
            constants::DW_AT_high_pc if extent.is_list => slot.edit = Edit::Drop,
            constants::DW_AT_high_pc | constants::DW_AT_ranges => slot.edit = edit,
            _ => {}
        }
    }
}

/// Handles scopes, and the entries that name a single address, such as labels. Returns the new code
/// of a scope that has moved.
pub(super) fn move_scope<'a>(
    unit: Unit<'a>,
    slots: &mut [Slot<'a>],
    extent: &Extent,
    moves: &Moves,
    cuts: &mut Vec<u64>,
    lists: &mut Lists<'_>,
) -> Result<Option<Ranges>> {
    let new = extent.has_moved(moves).then(|| extent.follow(moves, cuts));
    let moved_point = |old: u64| Some(moves.point(old)).filter(|&new| new != old);
    let only = match new.as_deref() {
        Some(&[only]) if !extent.is_list => Some(only),
        None if extent.ranges.is_empty() => extent
            .low
            .and_then(moved_point)
            .map(|at| Range { begin: at, end: at }),
        _ => None,
    };
    for slot in slots {
        slot.edit = match (slot.attribute.name(), only, &new) {
            (constants::DW_AT_low_pc, Some(only), _) => Edit::Address(only.begin),
            (constants::DW_AT_high_pc, Some(only), _) => Edit::End(only),
            (constants::DW_AT_low_pc, _, Some(_)) => Edit::Drop,
            (constants::DW_AT_high_pc, _, Some(_)) if extent.is_list => Edit::Drop,
            (constants::DW_AT_high_pc | constants::DW_AT_ranges, _, Some(new)) => {
                Edit::ranges(constants::DW_AT_ranges, new, lists)
            }
            (constants::DW_AT_entry_pc, ..) => {
                let start = extent.low.or(extent.ranges.first().map(|it| it.begin));
                let from_start = || start?.checked_add(slot.attribute.udata_value()?);
                let old = unit
                    .attr_address(slot.attribute.value())?
                    .or_else(from_start);
                old.and_then(moved_point).map_or(Edit::Keep, Edit::Address)
            }
            _ => continue,
        };
    }
    Ok(new)
}

/// Gives a list to a variable whose one location does not hold in the inlined code of its `scope`.
pub(super) fn spare_location(
    unit: Unit<'_>,
    slots: &mut [Slot<'_>],
    scope: &[Range],
    moves: &Moves,
    lists: &mut Lists<'_>,
) {
    let is_location = |it: &&mut Slot<'_>| it.attribute.name() == constants::DW_AT_location;
    let Some(slot) = slots.iter_mut().find(is_location) else {
        return;
    };
    let Some(expression) = slot.attribute.exprloc_value().map(|it| it.0.slice()) else {
        return;
    };
    let spare = |&it| moves.clobbers.spare(it, expression, unit.encoding());
    let left = Ranges::from_iter(scope.iter().flat_map(spare));
    if *left != *scope {
        let list = lists.add_plain_locations(left.into_iter().map(|it| (it, expression)));
        slot.edit = Edit::list(constants::DW_AT_location, constants::DW_FORM_loclistx, list);
    }
}

/// Whether an attribute of a call site gives the address behind the call, or that of the call.
fn is_return_address(name: DwAt) -> Option<bool> {
    match name {
        constants::DW_AT_call_return_pc | constants::DW_AT_low_pc => Some(true),
        constants::DW_AT_call_pc => Some(false),
        _ => None,
    }
}

/// An address inside the instruction that a call site describes.
pub(super) fn call_in<'a>(unit: Unit<'a>, slots: &[Slot<'a>]) -> Result<Option<u64>> {
    for slot in slots {
        if let Some(is_return) = is_return_address(slot.attribute.name()) {
            let address = unit.attr_address(slot.attribute.value())?;
            return Ok(address.map(|it| it.saturating_sub(is_return.into())));
        }
    }
    Ok(None)
}

pub(super) fn move_call<'a>(unit: Unit<'a>, slots: &mut [Slot<'a>], copy: &Fragment) -> Result<()> {
    for slot in slots {
        if let Some(is_return) = is_return_address(slot.attribute.name())
            && let Some(old) = unit.attr_address(slot.attribute.value())?
        {
            slot.edit = Edit::Address(if is_return {
                copy.end_of(old)
            } else {
                copy.start_of(old)
            });
        }
    }
    Ok(())
}

/// What a unit has that is new, apart from its entries and lists.
#[derive(Clone, Copy, Default)]
pub(super) struct Renewed<'a> {
    pub(super) lines: bool,
    pub(super) dwo_path: Option<&'a Path>,
}

pub(super) fn renew(slots: &mut [Slot<'_>], renewed: Renewed<'_>, is_root: bool) {
    for slot in slots {
        slot.edit = match slot.attribute.name() {
            name @ constants::DW_AT_stmt_list if renewed.lines && is_root => {
                Edit::Offset(name, Target::Added(Table::Lines, 0))
            }
            constants::DW_AT_loclists_base => Edit::Drop,
            DW_AT_LLVM_STMT_SEQUENCE if renewed.lines => Edit::Drop,
            constants::DW_AT_dwo_name | constants::DW_AT_GNU_dwo_name
                if renewed.dwo_path.is_some() =>
            {
                Edit::DwoPath
            }
            _ => continue,
        };
    }
}

/// Handles location lists, and the range lists that nothing else has.
pub(super) fn move_lists<'a>(
    unit: Unit<'a>,
    slots: &mut [Slot<'a>],
    moves: &Moves,
    lists: &mut Lists<'a>,
) -> Result<()> {
    let views_slot = slots
        .iter()
        .position(|slot| slot.attribute.name() == constants::DW_AT_GNU_locviews);
    for index in 0..slots.len() {
        let slot = &slots[index];
        if !slot.can_name_code || !matches!(slot.edit, Edit::Keep) {
            continue;
        }
        let (name, value) = (slot.attribute.name(), slot.attribute.value());
        if let Some(list) = unit.attr_locations_offset(value)? {
            let views_slot = views_slot.filter(|_| name == constants::DW_AT_location);
            let views = views_slot.map(|at| slots[at].attribute);
            let views =
                views.and_then(|it| it.offset_value().or(it.udata_value().map(|it| it as usize)));
            let new = lists.update_locations(list, views, moves)?;
            slots[index].edit = Edit::list(name, constants::DW_FORM_loclistx, new.list);
            if let Some((at, views)) = views_slot.zip(new.views) {
                slots[at].edit = Edit::Offset(constants::DW_AT_GNU_locviews, views);
            }
        } else if unit.attr_ranges_offset(value)?.is_some() {
            let old = ranges_of(unit, value)?;
            if old.iter().any(|&range| moves.touches(range)) {
                slots[index].edit = Edit::ranges(name, &moves.code(&old), lists);
            } else if lists.is_indexed() {
                slots[index].edit = Edit::ranges(name, &old, lists);
            }
        }
    }
    Ok(())
}
