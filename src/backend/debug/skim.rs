//! A quick first pass over a unit's entries, which lets the rest be done in parallel.

use gimli::{DwTag, Range, UnitOffset, constants};

use super::moves::Moves;
use super::scopes::Extent;
use super::{Result, Unit};

/// The least size of a batch. The output depends on it, so it is the same for any number of threads.
const BATCH_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Skim {
    /// For each function that has moved, the old ranges of its scopes, each before those in it.
    pub(super) functions: Vec<Vec<(Range, UnitOffset)>>,
    /// Where each batch of entries but the first starts. None starts inside a function.
    pub(super) batches: Vec<UnitOffset>,
}

impl Skim {
    pub(super) fn read(unit: Unit<'_>, moves: &Moves) -> Result<Self> {
        let mut skim = Self::default();
        let mut entries = unit.entries_raw(None)?;
        let (mut attributes, mut scopes) = (Vec::new(), Vec::new());
        let (mut function_at, mut discarded_at, mut batch) = (None, None, 0);
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            discarded_at = discarded_at.filter(|&outer| depth > outer);
            function_at = function_at.filter(|&outer| depth > outer);
            if function_at.is_none() {
                skim.end_function(&mut scopes);
                if offset.0 - batch >= BATCH_BYTES {
                    skim.batches.push(offset);
                    batch = offset.0;
                }
            }
            let Some(abbreviation) = entries.read_abbreviation()? else {
                continue;
            };
            if !is_scope(abbreviation.tag()) || discarded_at.is_some() {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            function_at.get_or_insert(depth);
            entries.read_attributes(abbreviation.attributes(), &mut attributes)?;
            let extent = Extent::read(unit, attributes.iter().copied())?;
            if extent.is_discarded(abbreviation.tag()) {
                discarded_at = Some(depth);
            } else if extent.has_moved(moves) {
                scopes.extend(extent.ranges.iter().map(|&range| (range, offset)));
            }
        }
        skim.end_function(&mut scopes);
        Ok(skim)
    }

    fn end_function(&mut self, scopes: &mut Vec<(Range, UnitOffset)>) {
        if !scopes.is_empty() {
            self.functions.push(scopes.clone());
            scopes.clear();
        }
    }
}

fn is_scope(tag: DwTag) -> bool {
    matches!(
        tag,
        constants::DW_TAG_subprogram
            | constants::DW_TAG_inlined_subroutine
            | constants::DW_TAG_lexical_block
            | constants::DW_TAG_try_block
            | constants::DW_TAG_catch_block
    )
}
