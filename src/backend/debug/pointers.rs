//! The slots of `.debug_addr` from which `DW_OP_addrx` takes the address of a function that has moved.
//!
//! Such a slot changes in place, so no expression needs to. Compilers give a function's code another
//! slot than its address as a value; one that an attribute uses too stays.

use gimli::{AttributeValue, Operation};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::package::Package;
use super::scopes::Extent;
use super::{Result, Unit, in_order};

const SLOT_SIZE: usize = 8;

/// The offset and new value of each. `moved` gives the new addresses by the old.
pub(super) fn changed_slots<'a>(
    units: &[Unit<'a>],
    package: &Package<'a>,
    section: &[u8],
    moved: &FxHashMap<u64, u64>,
) -> Result<Vec<(usize, u64)>> {
    let mut starts = Vec::from_iter(units.iter().map(|unit| unit.addr_base.0));
    starts.sort_unstable();
    let of_unit = |&unit: &Unit<'a>| {
        let start = unit.addr_base.0;
        // Only before DWARF 5 can a table start the section.
        if start == 0 && unit.dwo_id.is_none() {
            return Ok(Vec::new());
        }
        let end = starts.get(starts.partition_point(|&it| it <= start));
        let table = section.get(start..end.map_or(section.len(), |&it| it));
        let slots = table.unwrap_or_default().as_chunks::<SLOT_SIZE>().0.iter();
        let slots = slots.map(|&it| u64::from_le_bytes(it)).enumerate();
        let candidates = Vec::from_iter(slots.filter(|it| moved.contains_key(&it.1)));
        if candidates.is_empty() || unit.dwo_id.is_none() && only_name_code(unit, &candidates)? {
            return Ok(Vec::new());
        }
        let values = match unit.dwo_id.and_then(|id| package.compile_unit(id)) {
            Some(member) => {
                let (dwarf, split) = member.unit_for(unit)?;
                slots_of_values(split.unit_ref(&dwarf))?
            }
            None => slots_of_values(unit)?,
        };
        let changed = candidates.into_iter().filter(|it| values.contains(&it.0));
        let changed = changed.map(|(slot, old)| (start + slot * SLOT_SIZE, moved[&old]));
        Ok(changed.collect())
    };
    Ok(in_order(units.par_iter().map(of_unit))?.concat())
}

pub(super) fn change(section: &mut [u8], slots: &[(usize, u64)]) {
    for &(offset, value) in slots {
        section[offset..][..SLOT_SIZE].copy_from_slice(&value.to_le_bytes());
    }
}

/// Whether each is the only slot for one of the unit's own functions, which spares reading most units.
fn only_name_code(unit: Unit<'_>, slots: &[(usize, u64)]) -> Result<bool> {
    let root = unit.entry(unit.header.root_offset())?;
    let mut code = Extent::read(unit, root.attrs().iter().copied())?
        .ranges
        .to_vec();
    code.sort_unstable_by_key(|it| it.begin);
    let mut seen = FxHashSet::default();
    Ok(slots.iter().all(|&(_, address)| {
        let before = &code[..code.partition_point(|it| it.begin <= address)];
        before.last().is_some_and(|it| address < it.end) && seen.insert(address)
    }))
}

/// The slots that expressions use, and no attribute does.
fn slots_of_values(unit: Unit<'_>) -> Result<FxHashSet<usize>> {
    let (mut values, mut code) = (FxHashSet::default(), FxHashSet::default());
    let mut scan = |expression: gimli::Expression<_>| {
        let mut operations = expression.operations(unit.encoding());
        while let Ok(Some(operation)) = operations.next() {
            if let Operation::AddressIndex { index } = operation {
                values.insert(index.0);
            }
        }
    };
    let mut entries = unit.entries();
    while let Some(entry) = entries.next_dfs()? {
        for attribute in entry.attrs() {
            match attribute.value() {
                AttributeValue::DebugAddrIndex(index) => _ = code.insert(index.0),
                AttributeValue::Exprloc(expression) => scan(expression),
                value => {
                    let Some(offset) = unit.attr_locations_offset(value)? else {
                        continue;
                    };
                    let mut list = unit.locations(offset)?;
                    while let Ok(Some(location)) = list.next() {
                        scan(location.data);
                    }
                }
            }
        }
    }
    Ok(&values - &code)
}
