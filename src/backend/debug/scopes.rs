//! Scopes: the entries that cover code, such as functions, inlined calls and lexical blocks.

use gimli::{Attribute, AttributeValue, DwTag, Range, constants};

use super::fragments::{Ranges, Role, size};
use super::moves::Moves;
use super::{Result, Unit};
use crate::format::elf::Reader;

/// What an entry's attributes say about its code.
#[derive(Default)]
pub(super) struct Extent {
    pub(super) low: Option<u64>,
    /// In the order given, since the first holds the entry point. None of them is empty.
    pub(super) ranges: Ranges,
    pub(super) is_list: bool,
}

impl Extent {
    pub(super) fn read<'a>(
        unit: Unit<'a>,
        attributes: impl Iterator<Item = Attribute<Reader<'a>>>,
    ) -> Result<Self> {
        let (mut extent, mut high) = (Self::default(), None);
        for attribute in attributes {
            match attribute.name() {
                constants::DW_AT_low_pc => extent.low = unit.attr_address(attribute.value())?,
                constants::DW_AT_high_pc => high = Some(attribute.value()),
                constants::DW_AT_ranges => {
                    extent.ranges = ranges_of(unit, attribute.value())?;
                    extent.is_list = true;
                }
                _ => {}
            }
        }
        if let (Some(begin), Some(high), false) = (extent.low, high, extent.is_list) {
            let end = match high {
                AttributeValue::Udata(size) => begin.checked_add(size),
                address => unit.attr_address(address)?,
            };
            if let Some(end) = end.filter(|&end| begin < end) {
                extent.ranges.push(Range { begin, end });
            }
        }
        Ok(extent)
    }

    /// Whether it is a function that the linker discarded. Its children's addresses mean nothing.
    pub(super) fn is_discarded(&self, tag: DwTag) -> bool {
        let start = self.ranges.first().map(|it| it.begin).or(self.low);
        tag == constants::DW_TAG_subprogram && start.is_some_and(|it| it == 0 || it >= u64::MAX - 1)
    }

    pub(super) fn has_moved(&self, moves: &Moves) -> bool {
        self.ranges.iter().any(|&range| moves.touches(range))
    }

    /// The new ranges, starting with the entry point: that is where debuggers put a breakpoint.
    ///
    /// LLVM loses a scope whose range spans two of its parent's, so ranges are joined wherever
    /// they can be, and where an enclosing scope had to be cut (`cuts`) they are cut as well.
    pub(super) fn follow(&self, moves: &Moves, cuts: &mut Vec<u64>) -> Ranges {
        let mut ranges = moves.code(&self.ranges);
        let first = self.ranges[0];
        let holds = |ranges: &[Range], address| {
            let index = ranges.partition_point(|it| it.end <= address);
            ranges
                .get(index)
                .is_some_and(|it| it.begin <= address)
                .then_some(index)
        };
        let first_kept = || {
            moves
                .moved(first)
                .find(|it| it.role == Role::Primary)
                .map(|it| it.new.begin)
        };
        let entry = Some(moves.point(first.begin))
            .filter(|&it| holds(&ranges, it).is_some())
            .or_else(first_kept);
        let mut cut_at = |cut: u64| {
            let index = holds(&ranges, cut).filter(|&index| ranges[index].begin < cut)?;
            let end = std::mem::replace(&mut ranges[index].end, cut);
            ranges.insert(index + 1, Range { begin: cut, end });
            Some(cut)
        };
        for &cut in cuts.iter() {
            cut_at(cut);
        }
        cuts.extend(entry.and_then(cut_at));
        if let Some(index) = entry.and_then(|entry| holds(&ranges, entry)) {
            ranges[..=index].rotate_right(1);
        }
        ranges
    }
}

pub(super) fn ranges_of<'a>(unit: Unit<'a>, list: AttributeValue<Reader<'a>>) -> Result<Ranges> {
    let mut ranges = Ranges::new();
    if let Some(mut list) = unit.attr_ranges(list)? {
        while let Some(range) = list.next()? {
            if size(range) > 0 {
                ranges.push(range);
            }
        }
    }
    Ok(ranges)
}
