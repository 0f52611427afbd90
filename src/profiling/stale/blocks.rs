//! Finds each block of a changed function in the function as it was.
//!
//! Blocks whose hash, alone or with their surroundings', is unique on both sides become anchors.
//! Matches then spread along edges: among one block's few neighbours, a weak hash is enough.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::names::unique_pairs;
use super::shape::Shape;
use super::shape::field::{CALLEES, EXACT, NON_MOVES, OPERATIONS};
use crate::x86::digest::mix;

const ALL: u64 = EXACT | LOOSE;
const LOOSE: u64 = OPERATIONS | NON_MOVES | CALLEES;

/// The fields to compare and how many edges away to look, the most telling first. `LOOSE` comes
/// before `ALL` because a short block can take another's registers by chance.
const ANCHORS: [(u64, usize); 9] = [
    (LOOSE, 2),
    (ALL, 1),
    (LOOSE, 1),
    (LOOSE, 0),
    (NON_MOVES, 2),
    (ALL, 0),
    (CALLEES, 0),
    (NON_MOVES, 1),
    (NON_MOVES | CALLEES, 0),
];

/// For each block of `new`, its place in `old`. Clones share one; blocks without code have none.
pub(crate) fn match_blocks(old: &Shape, new: &Shape) -> Vec<Option<usize>> {
    if old.is_identical_to(new) {
        return (0..new.nodes.len()).map(Some).collect();
    }
    let mut matcher = Matcher {
        old: Side::new(old),
        new: Side::new(new),
        has_all_edges: old.has_all_edges,
        pending: Vec::new(),
    };
    for (fields, radius) in ANCHORS {
        if matcher.has_all_edges || radius == 0 {
            let pairs = unique_pairs(
                matcher.old.keys(fields, radius),
                matcher.new.keys(fields, radius),
            );
            matcher.join_all(pairs);
            matcher.spread(false);
        }
    }
    matcher.join_all(vec![(matcher.old.entry, matcher.new.entry)]);
    matcher.join_in_order();
    let matched = matcher.old.partners.iter().enumerate();
    matcher.pending = matched.filter_map(|(at, to)| Some((at, (*to)?))).collect();
    matcher.spread(true);

    let ids = new.nodes.iter().map(|node| node.id);
    let by_id: FxHashMap<_, _> = (ids.clone().zip(&matcher.new.partners))
        .filter_map(|(id, partner)| Some((id, (*partner)?)))
        .collect();
    (ids.zip(&matcher.new.partners))
        .map(|(id, partner)| partner.or_else(|| by_id.get(&id).copied()))
        .collect()
}

/// A function without the blocks that only lead elsewhere.
struct Side {
    entry: usize,
    hashes: Vec<u64>,
    next: Vec<Vec<usize>>,
    previous: Vec<Vec<usize>>,
    partners: Vec<Option<usize>>,
}

impl Side {
    fn new(shape: &Shape) -> Self {
        let (ends, size) = (shape.ends(), shape.nodes.len());
        let (mut next, mut previous) = (vec![Vec::new(); size], vec![Vec::new(); size]);
        for (from, node) in shape.nodes.iter().enumerate() {
            for &to in node.successors.iter().filter(|_| node.hash != 0) {
                if previous[ends[to]].last() != Some(&from) {
                    next[from].push(ends[to]);
                    previous[ends[to]].push(from);
                }
            }
        }
        Self {
            entry: ends[0],
            hashes: shape.nodes.iter().map(|node| node.hash).collect(),
            next,
            previous,
            partners: vec![None; size],
        }
    }

    fn is_free(&self, block: usize) -> bool {
        self.partners[block].is_none() && self.hashes[block] != 0
    }

    fn free(&self, blocks: &[usize], fields: u64) -> Vec<(u64, usize)> {
        let free = blocks.iter().filter(|&&block| self.is_free(block));
        free.map(|&block| (self.hashes[block] & fields, block))
            .filter(|&(key, _)| key != 0 || fields == 0)
            .collect()
    }

    /// The free blocks, each with a hash of all that lies within `radius` edges.
    fn keys(&self, fields: u64, radius: usize) -> Vec<(u64, usize)> {
        let mut keys: Vec<u64> = self.hashes.iter().map(|hash| hash & fields).collect();
        for _ in 0..radius {
            let sum = |blocks: &[usize]| {
                let hashes = blocks.iter().map(|&block| mix(0, keys[block]));
                hashes.fold(0, u64::wrapping_add)
            };
            keys = (keys.iter().zip(&self.next).zip(&self.previous))
                .map(|((&own, next), previous)| mix(mix(own, sum(next)), sum(previous)))
                .collect();
        }
        let keyed = keys.into_iter().zip(0..);
        keyed
            .filter(|&(key, block)| key != 0 && self.is_free(block))
            .collect()
    }
}

struct Matcher {
    old: Side,
    new: Side,
    has_all_edges: bool,
    /// Matches whose neighbours have yet to be looked at.
    pending: Vec<(usize, usize)>,
}

impl Matcher {
    fn join_all(&mut self, pairs: Vec<(usize, usize)>) {
        for (old, new) in pairs {
            if self.old.is_free(old) && self.new.is_free(new) {
                self.old.partners[old] = Some(new);
                self.new.partners[new] = Some(old);
                self.pending.push((old, new));
            }
        }
    }

    /// With `by_edges_alone`, a block's place in the graph is evidence enough.
    fn spread(&mut self, by_edges_alone: bool) {
        while let Some((old, new)) = self.pending.pop() {
            self.join_successors_by_position(old, new, by_edges_alone);
            let weakest = (by_edges_alone && self.has_all_edges).then_some(0);
            for fields in [LOOSE, ALL, CALLEES, NON_MOVES].into_iter().chain(weakest) {
                self.join_all(unique_pairs(
                    self.old.free(&self.old.next[old], fields),
                    self.new.free(&self.new.next[new], fields),
                ));
                self.join_all(unique_pairs(
                    self.old.free(&self.old.previous[old], fields),
                    self.new.free(&self.new.previous[new], fields),
                ));
            }
        }
    }

    /// The same test, or the same table, leads to the same places.
    fn join_successors_by_position(&mut self, old: usize, new: usize, by_edges_alone: bool) {
        let (olds, news) = (&self.old.next[old], &self.new.next[new]);
        let is_alike =
            |old: usize, new: usize| (self.old.hashes[old] ^ self.new.hashes[new]) & NON_MOVES == 0;
        let pairs = olds.iter().copied().zip(news.iter().copied());
        let is_contradicted = |(old, new): (usize, usize)| {
            self.old.partners[old].is_some_and(|it| it != new && news.contains(&it))
        };
        if self.has_all_edges
            && olds.len() == news.len()
            && (olds.len() > 2 || is_alike(old, new))
            && !pairs.clone().any(is_contradicted)
        {
            let pairs = pairs.filter(|&(old, new)| by_edges_alone || is_alike(old, new));
            self.join_all(pairs.collect());
        }
    }

    /// Where both sides have equally many free blocks of one hash, they go in address order.
    fn join_in_order(&mut self) {
        let mut groups: BTreeMap<u64, [Vec<usize>; 2]> = BTreeMap::new();
        for (number, side) in [&self.old, &self.new].into_iter().enumerate() {
            for (key, block) in side.keys(LOOSE, 0) {
                groups.entry(key).or_default()[number].push(block);
            }
        }
        for [olds, news] in groups.into_values() {
            if olds.len() == news.len() {
                self.join_all(olds.into_iter().zip(news).collect());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::shape::Node;
    use super::*;
    use crate::format::profile::BlockId;

    /// Few distinct hashes, so that most matches must come from the edges.
    #[test]
    fn shuffled_and_edited_graphs_match_their_originals() {
        let mut rng = fastrand::Rng::with_seed(8);
        let (mut right, mut total) = (0, 0);
        for _ in 0..100 {
            let size = rng.usize(10..80);
            let node = |at: usize| Node {
                id: BlockId(at as u32),
                hash: mix(0, rng.u64(..12)),
                successors: [(at + 1) % size, (at + rng.usize(2..size)) % size].into(),
            };
            let nodes: Vec<Node> = (0..size).map(node).collect();
            let mut origins: Vec<usize> = (0..size).collect();
            rng.shuffle(&mut origins[1..]);
            let place = |old: &usize| origins.iter().position(|it| it == old).unwrap();
            let edited = origins.iter().map(|&old| Node {
                id: BlockId(place(&old) as u32),
                hash: match rng.u8(..10) {
                    0 => rng.u64(..),
                    _ => nodes[old].hash ^ rng.u64(..) & EXACT,
                },
                successors: nodes[old].successors.iter().map(place).collect(),
            });
            let [new, old] = [edited.collect(), nodes].map(|nodes| Shape {
                nodes,
                has_all_edges: true,
            });
            let found = match_blocks(&old, &new).into_iter().zip(origins);
            right += found.filter(|&(found, old)| found == Some(old)).count();
            total += size;
        }
        assert!(right * 100 >= total * 95, "{right} of {total}");
    }
}
