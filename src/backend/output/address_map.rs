//! The output's basic-block address map, as Clang would write it: a range for each part, and
//! clones under their original's id. A moved function that had no record gets one, so that its
//! blocks keep the ids that the profile used.

use object::elf;

use super::Contents;
use super::header::NonLoaded;
use crate::backend::emit::{FunctionCode, PieceKind};
use crate::base::ids::{Addr, Span};
use crate::format::elf::addr_map::{
    self, Analysis, BlockRange, MappedBlock, Record, feature, flag,
};
use crate::plan::{CopyIndex, FunctionPlan};
use crate::recover::Target;

const COMPILERS_NAME: &str = ".llvm_bb_addr_map";
/// The first version with block ids and several ranges.
const OLDEST_WRITTEN_VERSION: u8 = 2;

/// A moved function's record, encoded but for the addresses of its parts.
pub(crate) struct NewRecord {
    bytes: Vec<u8>,
    address_fields: Vec<usize>,
}

impl NewRecord {
    pub(crate) fn of(plan: &FunctionPlan<'_>, code: &FunctionCode) -> Self {
        let mut bytes = Vec::with_capacity(32 + 6 * plan.copies.len());
        let address_fields = record(plan, code).write(&mut bytes);
        Self {
            bytes,
            address_fields,
        }
    }
}

pub(super) fn updated(contents: &Contents<'_, '_>) -> NonLoaded {
    let mut bytes = Vec::new();
    for old in &contents.program.records {
        let entry = old.spans[0].start;
        // mold keeps the records of discarded functions, at address 0.
        if contents.placed.entries.contains_key(&entry) || !contents.program.image.is_code(entry) {
            continue;
        }
        match old.version < OLDEST_WRITTEN_VERSION {
            true => {
                let version = OLDEST_WRITTEN_VERSION;
                Record {
                    version,
                    ..old.decode()
                }
                .write(&mut bytes);
            }
            false => bytes.extend(&*old.bytes),
        }
    }
    bytes.reserve(contents.records.iter().map(|it| it.bytes.len()).sum());
    for (record, placed) in contents.records.iter().zip(&contents.placed.functions) {
        let start = bytes.len();
        bytes.extend(&record.bytes);
        for (field, address) in record.address_fields.iter().zip(&placed.addresses) {
            bytes[start + field..][..8].copy_from_slice(&address.0.to_le_bytes());
        }
    }
    // `strip` keeps the compiler's map, but must not keep one that the input lacked.
    let name = match contents.program.image.file.section(COMPILERS_NAME) {
        Some(_) => COMPILERS_NAME,
        None => ".debug.llvm_bb_addr_map",
    };
    NonLoaded {
        kind: addr_map::SECTION_TYPE,
        flags: elf::SHF_LINK_ORDER,
        ..NonLoaded::new(name, bytes)
    }
}

fn record(plan: &FunctionPlan<'_>, code: &FunctionCode) -> Record {
    // The compiler's call marks, hashes and analysis do not describe blocks with inlined code.
    let old = plan
        .graph
        .record
        .as_ref()
        .filter(|_| plan.first_inlined >= plan.copies.len());
    let old_blocks: Vec<&MappedBlock> = old.iter().flat_map(|record| record.blocks()).collect();
    let mut following = plan.parts.iter().flat_map(|part| &part.copies).skip(1);
    let ranges = plan.parts.iter().map(|part| {
        // Blocks are stored by their offsets, and the real address is filled in later.
        let address = Addr(0);
        let mut blocks: Vec<MappedBlock> = Vec::with_capacity(part.copies.len());
        for &copy in &part.copies {
            let old = old_blocks.get(plan.copies[copy].block.index()).copied();
            let mut block = block(plan, code, copy, old, following.next().copied());
            match blocks.last_mut() {
                // Inlined code counts to the block before it, so the profile's order still shows.
                Some(last) if copy.index() >= plan.first_inlined => {
                    last.span.end = block.span.end;
                    last.flags = last.flags & !flag::FALLS_THROUGH | block.flags;
                    continue;
                }
                Some(last) if last.span.end != address => {}
                // The no-op in front of a part's first landing pad counts as the pad's.
                _ if block.span.start == address + 1 => {
                    block.span.start = address;
                    block.call_marks.iter_mut().for_each(|mark| *mark += 1);
                }
                _ => {}
            }
            blocks.push(block);
        }
        BlockRange { address, blocks }
    });
    let multi_range = if plan.parts.len() > 1 {
        feature::MULTI_RANGE
    } else {
        0
    };
    Record {
        version: old.map_or(0, |old| old.version).max(OLDEST_WRITTEN_VERSION),
        features: old.map_or(0, |old| old.features) & !feature::MULTI_RANGE | multi_range,
        ranges: ranges.collect(),
        entry_count: old.map_or(0, |old| old.entry_count),
    }
}

fn block(
    plan: &FunctionPlan<'_>,
    code: &FunctionCode,
    copy: CopyIndex,
    old: Option<&MappedBlock>,
    next: Option<CopyIndex>,
) -> MappedBlock {
    let (placed, pieces) = (&plan.copies[copy], code.pieces_of(copy));
    let source = &plan.graph.blocks[placed.block];
    let start = Addr(code.offset_of(copy).into());
    let first_offset = pieces.first().map_or(0, |piece| piece.offset);
    let new_mark = |old_mark: Addr| {
        let holder = pieces.iter().rfind(|piece| {
            piece.origin <= old_mark
                && piece.kind == PieceKind::Copied
                && old_mark <= piece.origin + u64::from(piece.size)
        });
        match holder {
            Some(piece) => piece.offset - first_offset + (old_mark - piece.origin) as u32,
            // A tail call, which is a branch.
            None => (pieces.iter().take_while(|piece| piece.origin < old_mark))
                .map(|piece| piece.size)
                .sum(),
        }
    };

    let stands_in = |copy: CopyIndex| plan.copies[copy].pruned_to.unwrap_or(copy);
    let ends_in_copied_code = pieces.last().is_none_or(|piece| {
        !matches!(
            piece.kind,
            PieceKind::Branch {
                condition: None,
                ..
            }
        )
    });
    let runs_on = ends_in_copied_code
        && (source.continuation != Default::default()
            || source
                .branches
                .last()
                .is_some_and(|last| last.span.end == source.span.end));
    let jumps_to_next = !source.has_indirect_jump
        && next.is_some_and(|next| placed.edges.iter().any(|edge| edge.to == stands_in(next)));
    let flags = old.map_or_else(
        || {
            let is_tail_call = source
                .branches
                .iter()
                .any(|branch| matches!(branch.target, Target::Outside(_)));
            let flags = [
                (source.leaves, flag::RETURN),
                (is_tail_call, flag::TAIL_CALL),
                (source.is_landing_pad, flag::LANDING_PAD),
                (source.has_indirect_jump, flag::INDIRECT_JUMP),
            ];
            flags
                .iter()
                .filter(|(is_set, _)| *is_set)
                .map(|(_, flag)| flag)
                .sum()
        },
        |old| old.flags & !flag::FALLS_THROUGH,
    );
    MappedBlock {
        id: old.map_or(placed.id.block.0, |old| old.id),
        span: Span::sized(
            start,
            pieces.iter().map(|piece| u64::from(piece.size)).sum(),
        ),
        flags: flags
            | if next.is_some() && (runs_on || jumps_to_next) {
                flag::FALLS_THROUGH
            } else {
                0
            },
        call_marks: old
            .iter()
            .flat_map(|old| {
                old.call_marks
                    .iter()
                    .map(|&mark| new_mark(old.span.start + u64::from(mark)))
            })
            .collect(),
        hash: old.map_or(0, |old| old.hash),
        analysis: old.and_then(|old| old.analysis.as_deref()).map(|analysis| {
            Box::new(Analysis {
                count: placed.count.unwrap_or(analysis.count),
                ..analysis.clone()
            })
        }),
    }
}
