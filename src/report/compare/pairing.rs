//! Which function of B each function of A is.

use std::hash::Hash;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::OLD_BODY_SUFFIX;
use crate::profiling::stale::names::{is_by_address, similar_pairs, unique_pairs, without_hashes};
use crate::profiling::stale::{Shape, layout_hash};
use crate::recover::{FunctionIndex, Program};
use crate::x86::Flow;

pub(super) type Pair = [Option<FunctionIndex>; 2];

/// What a rewrite leaves behind: an old body, or a jump in padding that stands in for its entry.
pub(super) fn is_leftover(program: &Program<'_>, function: FunctionIndex) -> bool {
    match program.names(function).first() {
        Some(name) => name.contains(OLD_BODY_SUFFIX),
        None => program.spans(function).all(|span| {
            let mut code = program.image.decode(span);
            matches!(code.next().map(|it| it.flow), Some(Flow::Branch(None, to))
                if code.next().is_none() && is_in_other_segment(program, span, to))
        }),
    }
}

fn is_in_other_segment(program: &Program<'_>, span: Span, address: Addr) -> bool {
    let segment = program.image.file.load_holding(span);
    segment.is_some_and(|segment| !segment.in_memory().contains(address))
}

/// Every function of either side once, in A's order and then B's.
pub(super) fn pair_functions(programs: [&Program<'_>; 2]) -> Vec<Pair> {
    let mut pairing = Pairing {
        programs,
        free: programs.map(|program| {
            let all = program.function_indices();
            all.filter(|&it| !is_leftover(program, it)).collect()
        }),
        pairs: Vec::new(),
    };
    let symbol = |program: &Program<'_>, function| {
        let name = program.name(function);
        (!is_by_address(&name)).then(|| name.into_owned())
    };
    let stem = |program: &Program<'_>, function| {
        symbol(program, function).map(|name| without_hashes(&name).into_owned())
    };
    let code = |program: &Program<'_>, function| {
        layout_hash(program, &program.spans(function).collect::<Vec<_>>())
    };
    // A moved function keeps even a name that was made from its address.
    let is_rewrite = (programs.iter()).any(|it| it.function_indices().any(|f| is_leftover(it, f)));
    pairing.by(|program, it| match is_rewrite {
        true => Some(program.name(it).into_owned()),
        false => symbol(program, it),
    });
    // Static functions may share a name.
    pairing.by(stem);
    pairing.by(|program, it| Some((stem(program, it), code(program, it))));
    pairing
        .in_order(|program, it| Some((stem(program, it), shape(program, it)?.distinct(u64::MAX))));
    pairing.by_similarity(|program, it| Some((stem(program, it), shape(program, it)?.features())));
    pairing.in_order(stem);

    let Pairing {
        mut pairs, free, ..
    } = pairing;
    pairs.extend(free[0].iter().map(|&a| [Some(a), None]));
    pairs.sort_unstable();
    pairs.extend(free[1].iter().map(|&b| [None, Some(b)]));
    pairs
}

fn shape(program: &Program<'_>, function: FunctionIndex) -> Option<Shape> {
    Some(Shape::of(program, &program.graph(function).ok()?))
}

trait Key<K>: Fn(&Program<'_>, FunctionIndex) -> Option<K> + Sync {}
impl<K, F: Fn(&Program<'_>, FunctionIndex) -> Option<K> + Sync> Key<K> for F {}

struct Pairing<'a, 'data> {
    programs: [&'a Program<'data>; 2],
    /// Sorted.
    free: [Vec<FunctionIndex>; 2],
    pairs: Vec<Pair>,
}

impl Pairing<'_, '_> {
    /// Pairs the functions whose key is unique on both sides.
    fn by<K: Eq + Hash + Send>(&mut self, key: impl Key<K>) {
        let [left, right] = self.keyed(key);
        self.take(unique_pairs(left, right));
    }

    /// Pairs the first function of each key with the first, the second with the second, and so on.
    fn in_order<K: Eq + Hash + Send + Clone>(&mut self, key: impl Key<K>) {
        let [left, right] = self.keyed(key).map(|keyed| {
            let mut seen = FxHashMap::default();
            keyed.into_iter().map(move |(key, function)| {
                let number = seen.entry(key.clone()).and_modify(|it| *it += 1);
                ((key, *number.or_insert(0)), function)
            })
        });
        self.take(unique_pairs(left, right));
    }

    fn by_similarity(&mut self, key: impl Key<(Option<String>, Vec<u64>)>) {
        let [left, right] = self.keyed(key).map(|keyed| {
            Vec::from_iter(
                keyed
                    .into_iter()
                    .map(|((stem, features), it)| (stem, features, it)),
            )
        });
        self.take(similar_pairs(&left, &right));
    }

    fn keyed<K: Send>(&self, key: impl Key<K>) -> [Vec<(K, FunctionIndex)>; 2] {
        [0, 1].map(|side| {
            let keyed = |&function| Some((key(self.programs[side], function)?, function));
            match self.free[1 - side].is_empty() {
                true => Vec::new(),
                false => self.free[side].par_iter().filter_map(keyed).collect(),
            }
        })
    }

    fn take(&mut self, pairs: Vec<(FunctionIndex, FunctionIndex)>) {
        let (left, right): (FxHashSet<_>, _) = pairs.iter().copied().unzip();
        for (free, taken) in self.free.iter_mut().zip([left, right]) {
            free.retain(|function| !taken.contains(function));
        }
        (self.pairs).extend(pairs.into_iter().map(|(a, b)| [Some(a), Some(b)]));
    }
}
