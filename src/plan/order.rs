//! The order of all parts in memory.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::warnings::{Warning, Warnings};
use super::{PartKind, PartRef};
use crate::recover::{FunctionIndex, Program};

/// Those of one function.
pub(super) struct Parts {
    pub(super) function: FunctionIndex,
    pub(super) kinds: SmallVec<[PartKind; 2]>,
}

/// The parts that `symbol_order` names come first. The rest follow in the order of `functions`:
/// all clusters, then all exception parts, then all cold parts.
pub(super) fn arrange<'a>(
    program: &Program<'_>,
    functions: impl Iterator<Item = &'a Parts>,
    symbol_order: &[String],
    warnings: &mut Warnings,
) -> Vec<PartRef> {
    let mut ranks: FxHashMap<&str, (usize, bool)> = FxHashMap::default();
    for (rank, name) in symbol_order.iter().enumerate() {
        ranks.entry(name).or_insert((rank, false));
    }
    let mut order = Vec::new();
    for (function, parts) in functions.enumerate() {
        let name = (!symbol_order.is_empty()).then(|| program.name(parts.function));
        let aliases = |_| program.names(parts.function).iter().skip(1);
        let names = name.iter().flat_map(aliases).chain(&name);
        for (part, &kind) in parts.kinds.iter().enumerate() {
            let listed = names.clone().filter_map(|name| {
                let (rank, is_used) = ranks.get_mut(format!("{name}{}", kind.suffix()).as_str())?;
                *is_used = true;
                Some(*rank)
            });
            let group = if kind.is_hot() { PartKind::Entry } else { kind };
            order.push((
                listed.min().unwrap_or(usize::MAX),
                group,
                PartRef { function, part },
            ));
        }
    }
    for name in symbol_order.iter().filter(|name| !ranks[name.as_str()].1) {
        warnings.add(Warning::UnknownSymbol, || name.clone());
    }
    order.sort_by_key(|&(rank, group, _)| (rank, group));
    order.into_iter().map(|(.., part)| part).collect()
}
