//! Sorting a function's copies into parts, as LLVM does.

use super::warnings::{Warning, Warnings};
use super::{BlockCopy, CopyIndex, Part, PartKind};
use crate::format::profile::{CopyId, FunctionProfile};
use crate::recover::{Block, Graph};

pub(super) fn place(
    blocks: &[Block],
    copies: &[BlockCopy],
    entry: &FunctionProfile,
    name: &str,
    warnings: &mut Warnings,
) -> Vec<Part> {
    let mut by_id: Vec<(CopyId, usize)> = copies.iter().map(|copy| copy.id).zip(0..).collect();
    by_id.sort();
    // Each copy's part and its rank there. What no cluster lists is cold, in its original order.
    let mut places: Vec<(PartKind, usize)> = (0..copies.len())
        .map(|index| (PartKind::Cold, index))
        .collect();
    let (mut listed, mut is_listed) = (Vec::with_capacity(copies.len()), vec![false; copies.len()]);
    for (number, cluster) in entry.clusters.iter().enumerate() {
        for (rank, id) in cluster.iter().enumerate() {
            match by_id
                .binary_search_by_key(id, |it| it.0)
                .map(|at| by_id[at].1)
            {
                Ok(index) => {
                    places[index] = (PartKind::Cluster(number), rank);
                    if !std::mem::replace(&mut is_listed[index], true) {
                        listed.push(index);
                    }
                }
                Err(_) => warnings.add(Warning::UnknownBlock, || format!("{id} in {name}")),
            }
        }
    }

    // LLVM keeps all landing pads in one part, since its exception tables have one base for them.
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
    let key = |index: usize| {
        let (kind, rank) = places[index];
        let kind = if kind == entry_kind {
            PartKind::Entry
        } else {
            kind
        };
        (kind, index != entry_index, rank, CopyIndex::new(index))
    };
    // Taken in the profile's order, the copies are nearly sorted.
    let is_unlisted = |index: &usize| !is_listed[*index];
    let mut order: Vec<_> = (listed
        .into_iter()
        .chain((0..copies.len()).filter(is_unlisted)))
    .map(key)
    .collect();
    order.sort();
    let part = |run: &[(PartKind, bool, usize, CopyIndex)]| Part {
        kind: run[0].0,
        copies: run.iter().map(|place| place.3).collect(),
        window_price: None,
    };
    order.chunk_by(|a, b| a.0 == b.0).map(part).collect()
}
