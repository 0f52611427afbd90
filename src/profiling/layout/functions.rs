//! Orders functions for the instruction cache and TLB, after LLVM's cache-directed sort.
//!
//! Chains of functions are joined greedily. A join gains by shortening the calls between the two
//! chains, and loses by diluting a dense chain with a sparse one. After a join only the links of
//! the less connected chain are scored again at once; the others wait until they reach the top of
//! the heap. So a function with thousands of callers costs little more than any other.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::mem::take;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::graph::{heap_key, weight};

/// The modelled cache: a few windows of code, replaced in order of last use.
const CACHE_ENTRIES: i32 = 16;
const CACHE_ENTRY_BYTES: f64 = 2048.0;
const MISS_WEIGHT: f64 = 0.25;
/// Nearness beyond this buys nothing, and the limit bounds the work per chain.
const MAX_CHAIN_BYTES: i64 = 64 << 10;
/// Chains further apart in density than this stay apart, so that the hottest pages stay few.
const MAX_DENSITY_RATIO: f64 = 32.0;
/// Each join lowers all other offers of a caller with thousands of like callees, so a link that has
/// been put back this often is taken as it is.
const MAX_DELAYS: u8 = 64;

/// A function's hot part.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub(super) size: u64,
    /// How much of it ran, in cache lines fetched.
    pub(super) heat: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) caller: usize,
    /// The call's offset in the caller.
    pub(super) offset: u64,
    pub(super) callee: usize,
    pub(super) count: u64,
}

/// The indices of `units`, in the order to place them.
pub(super) fn order(units: &[Unit], calls: &[Call]) -> Vec<usize> {
    let mut sorter = Sorter::new(units, calls);
    let offer = |link| Some((sorter.best_join(link)?.key, Reverse(link)));
    let links = (0..sorter.links.len()).into_par_iter();
    sorter.offers = links.filter_map(offer).collect::<Vec<_>>().into();
    let mut delays = vec![0; sorter.links.len()];
    while let Some((key, Reverse(link))) = sorter.offers.pop() {
        let Some(join) = sorter.best_join(link) else {
            continue;
        };
        if join.key >= key || delays[link] == MAX_DELAYS {
            sorter.join(join.first, join.second);
        } else {
            delays[link] += 1;
            sorter.offers.push((join.key, Reverse(link)));
        }
    }
    let mut chains = sorter.chains;
    chains.retain(|chain| !chain.units.is_empty());
    chains.sort_by_key(|chain| Reverse(heap_key(chain.density())));
    chains.into_iter().flat_map(|chain| chain.units).collect()
}

#[derive(Default)]
struct Chain {
    units: VecDeque<usize>,
    /// Relative to an origin of the chain's own, so that it can grow at either end.
    start: i64,
    end: i64,
    heat: f64,
    /// For each chain that calls this one or is called by it, the link between them.
    links: FxHashMap<usize, usize>,
}

impl Chain {
    fn size(&self) -> i64 {
        self.end - self.start
    }

    fn density(&self) -> f64 {
        self.heat / self.size() as f64
    }
}

struct Join {
    key: u64,
    first: usize,
    second: usize,
}

struct Sorter {
    chains: Vec<Chain>,
    /// Per unit: its chain and its position there.
    places: Vec<(usize, i64)>,
    /// The calls between two chains, either way; empty once the link is gone.
    links: Vec<SmallVec<[Call; 1]>>,
    offers: BinaryHeap<(u64, Reverse<usize>)>,
    total_heat: f64,
}

impl Sorter {
    fn new(units: &[Unit], calls: &[Call]) -> Self {
        let alone = |(index, unit): (usize, &Unit)| Chain {
            units: [index].into(),
            end: unit.size.max(1) as i64,
            heat: unit.heat,
            ..Chain::default()
        };
        let mut chains: Vec<Chain> = units.iter().enumerate().map(alone).collect();
        let mut links: Vec<SmallVec<_>> = Vec::with_capacity(calls.len());
        for call in calls.iter().filter(|call| call.caller != call.callee) {
            let link = *chains[call.caller]
                .links
                .entry(call.callee)
                .or_insert(links.len());
            if link == links.len() {
                chains[call.callee].links.insert(call.caller, link);
                links.push(SmallVec::new());
            }
            links[link].push(*call);
        }
        Self {
            chains,
            places: (0..units.len()).map(|unit| (unit, 0)).collect(),
            links,
            offers: BinaryHeap::new(),
            total_heat: units.iter().map(|unit| unit.heat).sum::<f64>().max(1.0),
        }
    }

    fn offer(&mut self, link: usize) {
        if let Some(join) = self.best_join(link) {
            self.offers.push((join.key, Reverse(link)));
        }
    }

    /// The better way round for the two chains of a link, if joining them gains anything.
    fn best_join(&self, link: usize) -> Option<Join> {
        let calls = &self.links[link];
        let call = calls.first()?;
        let (caller, callee) = (self.places[call.caller].0, self.places[call.callee].0);
        let (a, b) = (&self.chains[caller], &self.chains[callee]);
        let (sparser, denser) = (a.density().min(b.density()), a.density().max(b.density()));
        if a.size() + b.size() > MAX_CHAIN_BYTES || denser > sparser * MAX_DENSITY_RATIO {
            return None;
        }
        let apart = self.misses(a.heat, a.size()) + self.misses(b.heat, b.size());
        let together = self.misses(a.heat + b.heat, a.size() + b.size());
        let join = |first, second| {
            let gain = self.nearness(calls, first, second) + MISS_WEIGHT * (apart - together);
            // Per byte of the smaller chain: small functions get the places next to their callers.
            let key = heap_key(gain / a.size().min(b.size()) as f64);
            Join { key, first, second }
        };
        [join(callee, caller), join(caller, callee)]
            .into_iter()
            .max_by_key(|join| join.key)
            .filter(|join| join.key > 0)
    }

    /// Expected misses in code of this heat and size: the fetches that find its window evicted.
    fn misses(&self, heat: f64, size: i64) -> f64 {
        let window_share = heat / size as f64 * CACHE_ENTRY_BYTES / self.total_heat;
        heat * (1.0 - window_share.min(1.0)).powi(CACHE_ENTRIES)
    }

    fn nearness(&self, calls: &[Call], first: usize, second: usize) -> f64 {
        let from_seam = |unit: usize| match self.places[unit] {
            (chain, position) if chain == first => position - self.chains[first].end,
            (_, position) => position - self.chains[second].start,
        };
        let score = |call: &Call| {
            let site = from_seam(call.caller) + call.offset as i64;
            let distance = site.abs_diff(from_seam(call.callee)).max(1);
            weight(call.count) / weight(distance).sqrt().sqrt()
        };
        calls.iter().map(score).sum()
    }

    fn join(&mut self, first: usize, second: usize) {
        let bulk = |chain: &Chain| chain.units.len() + chain.links.len();
        let appends = bulk(&self.chains[first]) >= bulk(&self.chains[second]);
        let (kept, gone) = if appends {
            (first, second)
        } else {
            (second, first)
        };
        let absorbed = take(&mut self.chains[gone]);
        let chain = &mut self.chains[kept];
        chain.heat += absorbed.heat;
        let shift = if appends {
            chain.units.extend(&absorbed.units);
            chain.end += absorbed.size();
            chain.end - absorbed.end
        } else {
            absorbed
                .units
                .iter()
                .rev()
                .for_each(|&unit| chain.units.push_front(unit));
            chain.start -= absorbed.size();
            chain.start - absorbed.start
        };
        for &unit in &absorbed.units {
            self.places[unit] = (kept, self.places[unit].1 + shift);
        }
        for (other, link) in absorbed.links {
            self.chains[other].links.remove(&gone);
            let calls = take(&mut self.links[link]);
            if other != kept {
                let link = *self.chains[kept].links.entry(other).or_insert(link);
                self.chains[other].links.insert(kept, link);
                self.links[link].extend(calls);
                self.offer(link);
            }
        }
    }
}
