//! Where a function takes over from its excerpts: a mark for each side exit, at a stub that pays the
//! debt or, if there is none, at the block itself.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::callees::Callees;
use crate::base::ids::Span;
use crate::format::profile::BlockId;
use crate::plan::{BlockCopy, CopyIndex, Edge, Edit, FunctionPlan, Mark, MarkKey};

pub(in crate::plan) fn add_side_entries(plan: &mut FunctionPlan<'_>, callees: &Callees<'_>) {
    let entry = plan.graph.ranges[0].start;
    let Some(callee) = callees.at(entry).filter(|it| it.excerpt.has_exits()) else {
        return;
    };
    let mut clones: FxHashMap<BlockId, Vec<CopyIndex>> = FxHashMap::default();
    for index in (callee.graph.blocks.len()..plan.first_inlined).map(CopyIndex::new) {
        clones
            .entry(plan.copies[index].id.block)
            .or_default()
            .push(index);
    }
    let mut edits = Vec::new();
    let mut exits = Vec::from_iter(callee.excerpt.exits.iter().zip(callee.first_exit..));
    exits.sort_by_key(|(exit, _)| Reverse(exit.count));
    for (exit, number) in exits {
        let block = &callee.graph.blocks[exit.to];
        let clones = clones.get(&block.id).into_iter().flatten().copied();
        let copies = clones.chain([CopyIndex::original(exit.to)]);
        let hottest = copies.max_by_key(|&it| plan.copies[it].count.unwrap_or(0));
        let mut copy = hottest.unwrap_or(CopyIndex::original(exit.to));
        if !exit.payment.bytes.is_empty() {
            let to = plan.copies[copy].pruned_to.unwrap_or(copy);
            copy = CopyIndex::new(plan.copies.len());
            plan.stubs.first.get_or_insert(copy);
            let edges = smallvec![Edge {
                to,
                count: exit.count
            }];
            plan.copies
                .push(BlockCopy::added(block.id, exit.to, edges, exit.count));
            plan.parts[0].copies.push(copy);
            edits.push(Edit {
                copy,
                replaces: Span::sized(block.span.start, 0),
                state: entry,
                code: exit.payment.clone(),
            });
        }
        plan.marks.push(Mark {
            key: MarkKey::SideEntry(number),
            copy,
            old: block.span.start,
            symbol: None,
        });
    }
    plan.edits.add(edits);
}
