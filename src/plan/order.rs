//! The order of all parts in memory.

use rustc_hash::FxHashMap;

use super::warnings::{Warning, Warnings};
use super::{FunctionPlan, PartKind, PartRef};
use crate::recover::Program;

/// The parts that `symbol_order` names come first. The rest follow in the order of `functions`:
/// all clusters, then all exception parts, then all cold parts.
pub(crate) fn arrange(
    program: &Program<'_>,
    functions: &[FunctionPlan<'_>],
    symbol_order: &[String],
    warnings: &mut Warnings,
) -> Vec<PartRef> {
    let mut ranks: FxHashMap<&str, (usize, bool)> = FxHashMap::default();
    for (rank, name) in symbol_order.iter().enumerate() {
        ranks.entry(name).or_insert((rank, false));
    }
    let mut order = Vec::new();
    for (function, plan) in functions.iter().enumerate() {
        let names = (!symbol_order.is_empty()).then(|| {
            let aliases = program.names(plan.graph.function).iter().skip(1);
            aliases.map(AsRef::as_ref).chain([plan.name.as_str()])
        });
        let names = names.into_iter().flatten();
        for (part, placed) in plan.parts.iter().enumerate() {
            let listed = names.clone().filter_map(|name| {
                let (rank, is_used) =
                    ranks.get_mut(format!("{name}{}", placed.kind.suffix()).as_str())?;
                *is_used = true;
                Some(*rank)
            });
            let group = if placed.kind.is_hot() {
                PartKind::Entry
            } else {
                placed.kind
            };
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
