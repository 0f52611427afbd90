//! Carries an entry's counts over to the blocks that were matched. The rest stay missing, for flow
//! inference to fill in.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::blocks::match_blocks;
use super::shape::{Shape, field};
use crate::format::profile::{CopyId, FunctionProfile};
use crate::profiling::measure::{Count, FunctionCounts, saturating_sum, scale};
use crate::recover::{BlockIndex, Graph};

pub(crate) struct Carried {
    pub(crate) counts: FunctionCounts,
    /// The part of the entry's weight whose blocks were found.
    pub(crate) found_weight: u64,
}

/// `new` is the shape of `graph`.
pub(crate) fn carry(
    entry: &FunctionProfile,
    old: &Shape,
    new: &Shape,
    graph: &Graph<'_>,
) -> Carried {
    let measured = Measured::new(entry, old);
    let partners = match_blocks(old, new);
    let mut heirs = vec![Vec::new(); old.nodes.len()];
    for (block, partner) in partners.iter().enumerate() {
        partner.iter().for_each(|&old| heirs[old].push(block));
    }
    // How clones share a count is not known.
    let source = |block: usize| {
        partners[block].filter(|&old| heirs[old].len() == 1 && new.nodes[block].hash != 0)
    };
    let known = |count: Option<u64>| count.map_or(Count::Missing, Count::Counted);
    let blocks =
        (0..partners.len()).map(|block| known(source(block).map(|it| measured.blocks[it])));
    let mut counts = FunctionCounts {
        blocks: blocks.collect(),
        ..FunctionCounts::default()
    };

    let ends = new.ends();
    for (block, node) in new.nodes.iter().enumerate() {
        let Some(from) = source(block).filter(|_| !entry.edge_counts.is_empty()) else {
            continue;
        };
        let was = &old.nodes[from];
        let olds: Vec<usize> = was.successors.iter().map(|&to| measured.ends[to]).collect();
        let ways: FxHashMap<usize, u64> = (olds.iter())
            .map(|&to| (to, measured.edges.get(&(from, to)).copied().unwrap_or(0)))
            .collect();
        let mut targets: Vec<Option<usize>> = (node.successors.iter())
            .map(|&to| partners[ends[to]].filter(|old| ways.contains_key(old)))
            .collect();
        // The same test goes the same ways, even if what lies there has changed.
        if old.has_all_edges
            && (olds.len(), targets.len()) == (2, 2)
            && (was.hash ^ node.hash) & field::NON_MOVES == 0
            && (targets.iter().zip(&olds)).all(|(found, old)| found.is_none_or(|it| it == *old))
        {
            targets = olds.iter().copied().map(Some).collect();
        }
        let mut uses = FxHashMap::<_, usize>::default();
        targets
            .iter()
            .for_each(|to| *uses.entry(to).or_default() += 1);
        for (&to, target) in node.successors.iter().zip(&targets) {
            if let Some(old) = target.filter(|_| uses[target] == 1) {
                let edge = (BlockIndex::new(block), BlockIndex::new(to));
                counts.edges.insert(edge, Count::Counted(ways[&old]));
            }
        }
    }

    let heir = |old: usize| Some(BlockIndex::new(*heirs[old].first()?));
    for (&[first, second, third], &count) in &measured.paths {
        let step = |from: BlockIndex, to: BlockIndex| {
            let mut successors = graph.blocks[from].successors.iter().copied();
            successors.find(|it| ends[it.index()] == to.index())
        };
        if let (Some(first), Some(second), Some(third)) = (heir(first), heir(second), heir(third))
            && step(first, second) == Some(second)
            && let Some(third) = step(second, third)
        {
            counts.paths.insert([first, second, third], count);
        }
    }

    let found = (0..old.nodes.len()).filter(|&old| !heirs[measured.ends[old]].is_empty());
    Carried {
        counts,
        found_weight: saturating_sum(found.map(|old| measured.blocks[old])),
    }
}

/// An entry's counts with clones added to their originals, by place in the old shape. Edges and
/// paths pass over blocks without code.
struct Measured {
    ends: Vec<usize>,
    blocks: Vec<u64>,
    edges: FxHashMap<(usize, usize), u64>,
    /// What cloning has shown of where control goes, given where it came from.
    paths: BTreeMap<[usize; 3], u64>,
}

impl Measured {
    fn new(entry: &FunctionProfile, shape: &Shape) -> Self {
        let places: FxHashMap<_, _> = shape.nodes.iter().map(|node| node.id).zip(0..).collect();
        let place = |copy: CopyId| -> Option<usize> { places.get(&copy.block).copied() };
        let add = |total: &mut u64, count| *total = total.saturating_add(count);
        let ends = shape.ends();
        let (mut blocks, mut is_cloned) = (vec![0; ends.len()], vec![false; ends.len()]);
        for (copy, count) in entry.block_counts.iter() {
            if let Some(block) = place(copy) {
                add(&mut blocks[block], count);
                is_cloned[block] |= copy.copy > 0;
            }
        }
        let (mut edges, mut paths) = (FxHashMap::default(), BTreeMap::new());
        for ((source, copy), count) in entry.edge_counts.iter() {
            let (Some(from), Some(to)) = (place(source), place(copy)) else {
                continue;
            };
            add(edges.entry((from, ends[to])).or_default(), count);
            if is_cloned[to] && shape.nodes[to].successors.len() <= 2 {
                let total = entry.block_counts.get(copy).unwrap_or(0);
                for &((_, next), leaving) in entry.edge_counts.leaving(copy) {
                    if let Some(next) = place(next) {
                        let path = paths.entry([from, to, ends[next]]).or_default();
                        add(path, scale(count, leaving, total));
                    }
                }
            }
        }
        Self {
            ends,
            blocks,
            edges,
            paths,
        }
    }
}
