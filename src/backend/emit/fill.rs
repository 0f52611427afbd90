//! Writing the new code and its jump tables, once every address is known.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::draft::Link;
use super::{Code, FunctionCode, Label, PartCode, PieceKind, Spot, copied_entries};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr};
use crate::plan::{FunctionPlan, Plan};
use crate::recover::{Reference, TableKind};
use crate::x86::{self, FieldKind};

/// `moved_operands` gives, by instruction and old value, the operands that take a new address.
pub(crate) fn fill_text(
    plan: &Plan<'_>,
    code: &Code,
    moved_operands: &FxHashMap<(Addr, Addr), OutAddr>,
) -> Result<Vec<u8>> {
    let mut text = vec![0; code.text_size as usize];
    let mut slices: Vec<Vec<&mut [u8]>> = (code.functions.iter())
        .map(|function| function.parts.iter().map(|_| Default::default()).collect())
        .collect();
    let (mut rest, mut at) = (text.as_mut_slice(), code.text_start);
    for &placed in &plan.order {
        let part = code.part(placed);
        // With the gap before it, so that all threads share the cost of the fresh pages.
        (slices[placed.function][placed.part], rest) =
            rest.split_at_mut((part.end() - at) as usize);
        at = part.end();
    }
    // In the order of the old code, which is also that of the drafts in memory.
    let mut jobs: Vec<_> = plan
        .functions
        .iter()
        .zip(&code.functions)
        .zip(slices)
        .collect();
    jobs.sort_by_cached_key(|((plan, _), _)| plan.graph.function);
    jobs.into_par_iter()
        .try_for_each(|((plan, function), slices)| {
            let filler = Filler {
                plan,
                code,
                function,
                moved_operands,
                table_operands: table_operands(plan, function),
            };
            function
                .parts
                .iter()
                .zip(slices)
                .try_for_each(|(part, out)| filler.part(part, out))
        })?;
    Ok(text)
}

pub(crate) fn fill_tables(plan: &Plan<'_>, code: &Code) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(code.tables_size as usize);
    for (plan, function) in plan.functions.iter().zip(&code.functions) {
        let mut spots = function.table_entries.iter();
        for (table, base) in plan.graph.tables.iter().zip(&function.tables) {
            let Some(base) = *base else { continue };
            for &spot in spots.by_ref().take(copied_entries(table).count()) {
                let target = code.resolve(function, spot);
                bytes.extend(distance(base, target)?.to_le_bytes());
            }
        }
    }
    Ok(bytes)
}

/// For each instruction that points into a relative table, the table's old and new address.
fn table_operands(
    plan: &FunctionPlan<'_>,
    function: &FunctionCode,
) -> FxHashMap<Addr, (Addr, OutAddr)> {
    let mut operands = FxHashMap::default();
    for (table, copy) in plan.graph.tables.iter().zip(&function.tables) {
        if let (TableKind::Relative { users, .. }, &Some(copy)) = (&table.kind, copy) {
            operands.extend(users.iter().map(|&user| (user, (table.address, copy))));
        }
    }
    operands
}

struct Filler<'a, 'data> {
    plan: &'a FunctionPlan<'data>,
    code: &'a Code,
    function: &'a FunctionCode,
    moved_operands: &'a FxHashMap<(Addr, Addr), OutAddr>,
    table_operands: FxHashMap<Addr, (Addr, OutAddr)>,
}

impl Filler<'_, '_> {
    fn part(&self, part: &PartCode, out: &mut [u8]) -> Result<()> {
        let (gap, out) = out.split_at_mut(out.len() - part.size as usize);
        gap.fill(x86::INT3);
        out.copy_from_slice(&part.draft.bytes);
        for &link in &part.draft.links {
            let (end, rest, target) = match link {
                Link::Branch { end, part, offset } => {
                    (end, 0, self.function.address_at(Spot::Own { part, offset }))
                }
                Link::Transfer { end, old } => (end, 0, self.code.transfer_target(old)),
                Link::Data { end, rest, address } => (end, rest, address.unmoved()),
            };
            let distance = distance(part.address + end.into(), target)?;
            out[end as usize - usize::from(rest) - 4..][..4]
                .copy_from_slice(&distance.to_le_bytes());
        }
        for &(offset, ref operand) in &part.draft.operands {
            let (out, address) = (&mut out[offset as usize..], part.address + offset.into());
            write_field(out, address, operand, self.new_target(operand))?;
        }
        if !self.plan.probes.list.is_empty() {
            for piece in &part.pieces {
                if let PieceKind::Probe(index) = piece.kind {
                    let out = &mut out[piece.offset as usize..][..piece.size as usize];
                    self.probe(index, part.address + piece.offset.into(), out);
                }
            }
        }
        Ok(())
    }

    fn probe(&self, index: u32, address: OutAddr, out: &mut [u8]) {
        let (probes, function) = (&self.plan.probes, self.function);
        let probe = &probes.list[index as usize];
        let door = probe
            .first_door
            .map(|door| function.address_of(Label::Start(door)));
        probe
            .code
            .write(out, address, &probes.links, door.unwrap_or(address));
    }

    fn new_target(&self, reference: &Reference) -> OutAddr {
        if let Some(&(old, new)) = self.table_operands.get(&reference.instruction) {
            return new + (reference.target - old);
        }
        let moved = self
            .moved_operands
            .get(&(reference.instruction, reference.target));
        moved.copied().unwrap_or(reference.target.unmoved())
    }
}

/// Points a reference at `target`, in the bytes of an instruction that lies at `address`.
pub(crate) fn write_field(
    instruction: &mut [u8],
    address: OutAddr,
    reference: &Reference,
    target: OutAddr,
) -> Result<()> {
    let Some((offset, kind)) = reference.field else {
        return Ok(());
    };
    let field = &mut instruction[offset.into()..];
    match kind {
        FieldKind::Relative => field[..4].copy_from_slice(
            &distance(address + u64::from(reference.length), target)?.to_le_bytes(),
        ),
        _ if target == reference.target.unmoved() => {}
        FieldKind::Absolute32 => {
            field[..4].copy_from_slice(&distance(OutAddr(0), target)?.to_le_bytes())
        }
        FieldKind::Absolute64 => field[..8].copy_from_slice(&target.0.to_le_bytes()),
    }
    Ok(())
}

/// The 32-bit displacement that leads from one address to another.
pub(crate) fn distance(from: OutAddr, to: OutAddr) -> Result<i32> {
    i32::try_from((to - from) as i64).map_err(|_| {
        Error::Unsupported(
            "the new code would lie more than 2 GiB from code or data that it uses; \
             restitch takes programs whose image, with .bss, is smaller than that"
                .into(),
        )
    })
}
