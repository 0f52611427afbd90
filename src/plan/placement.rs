//! Sorting a function's copies into parts, as LLVM does.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::warnings::{Warning, Warnings};
use super::{BlockCopy, CopyIndex, Part, PartKind};
use crate::profile::{CopyId, FunctionProfile};
use crate::recover::{Block, Graph};

pub(super) fn place(
    blocks: &[Block],
    copies: &[BlockCopy],
    entry: &FunctionProfile,
    name: &str,
    warnings: &mut Warnings,
) -> Vec<Part> {
    let by_id: FxHashMap<CopyId, usize> = copies
        .iter()
        .enumerate()
        .map(|(index, copy)| (copy.id, index))
        .collect();
    // Each copy's part and its rank there. What no cluster lists is cold, in its original order.
    let mut places: Vec<(PartKind, usize)> = (0..copies.len())
        .map(|index| (PartKind::Cold, index))
        .collect();
    for (number, cluster) in entry.clusters.iter().enumerate() {
        for (rank, id) in cluster.iter().enumerate() {
            match by_id.get(id) {
                Some(&index) => places[index] = (PartKind::Cluster(number), rank),
                None => warnings.add(Warning::UnknownBlock, || format!("{id} in {name}")),
            }
        }
    }

    // A part's exception table has one base for all landing pads.
    let pads: Vec<usize> = (0..blocks.len())
        .filter(|&index| blocks[index].is_landing_pad)
        .collect();
    if pads
        .windows(2)
        .any(|pair| places[pair[0]].0 != places[pair[1]].0)
    {
        for index in pads {
            places[index] = (PartKind::Exception, index);
        }
    }

    let entry_index = Graph::ENTRY.index();
    let entry_kind = places[entry_index].0;
    let mut order: Vec<usize> = (0..copies.len()).collect();
    order.sort_unstable_by_key(|&index| (index != entry_index, places[index].1));
    let mut parts: BTreeMap<PartKind, Vec<CopyIndex>> = BTreeMap::new();
    for index in order {
        let kind = if places[index].0 == entry_kind {
            PartKind::Entry
        } else {
            places[index].0
        };
        parts.entry(kind).or_default().push(CopyIndex::new(index));
    }
    parts
        .into_iter()
        .map(|(kind, copies)| Part { kind, copies })
        .collect()
}
