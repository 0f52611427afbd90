//! Writing the new code and its jump tables, once every address is known.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{Code, FunctionCode, Label, PartCode, PieceKind, copied_entries};
use crate::error::{Error, Result};
use crate::ids::{Addr, OutAddr, Span};
use crate::plan::{FunctionPlan, Plan};
use crate::recover::{Image, Reference, TableKind};
use crate::x86::{self, FieldKind, encode};

/// `moved_operands` gives, by instruction and old value, the operands that take a new address.
pub(crate) fn fill_text(
    image: &Image<'_>,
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
    // In the order of the old code, which is also that of the pieces in memory.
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
                image,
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
        let mut labels = function.table_entries.iter();
        for (table, base) in plan.graph.tables.iter().zip(&function.tables) {
            let Some(base) = *base else { continue };
            for &label in labels.by_ref().take(copied_entries(table).count()) {
                let target = code.resolve(function, label);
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
    image: &'a Image<'data>,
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
        let mut next_reference = 0;
        for piece in &part.pieces {
            let out = &mut out[piece.offset as usize..][..piece.size as usize];
            let address = part.address + u64::from(piece.offset);
            match piece.kind {
                PieceKind::Copied => self.copy(
                    Span::sized(piece.origin, piece.size.into()),
                    address,
                    out,
                    &mut next_reference,
                )?,
                PieceKind::Branch {
                    condition,
                    target,
                    near,
                } => {
                    let target = self.code.resolve(self.function, target);
                    encode::write_branch(
                        out,
                        condition,
                        near,
                        distance(address + u64::from(piece.size), target)?,
                    );
                }
                PieceKind::Alignment { .. } | PieceKind::Nop => encode::write_nops(out),
                PieceKind::Trap => out.fill(x86::INT3),
                PieceKind::Probe(index) => self.probe(index, address, out),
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

    /// `next` is the place among the references of the first that the last call did not reach.
    fn copy(&self, old: Span, address: OutAddr, out: &mut [u8], next: &mut usize) -> Result<()> {
        out.copy_from_slice(self.image.bytes(old));
        // As a rule a piece takes up where the one before it ended.
        let all = &self.plan.graph.references;
        let is_before = |reference: &Reference| reference.instruction < old.start;
        if !all[..*next].last().is_none_or(is_before) || all.get(*next).is_some_and(is_before) {
            *next = all.partition_point(is_before);
        }
        for reference in all[*next..]
            .iter()
            .take_while(|it| it.instruction < old.end)
        {
            *next += 1;
            let offset = reference.instruction - old.start;
            let instruction = &mut out[offset as usize..][..reference.length.into()];
            write_field(
                instruction,
                address + offset,
                reference,
                self.new_target(reference),
            )?;
        }
        Ok(())
    }

    fn new_target(&self, reference: &Reference) -> OutAddr {
        if reference.is_transfer() {
            return self.code.transfer_target(reference.target);
        }
        if let Some(&(old, new)) = self.table_operands.get(&reference.instruction) {
            return new + (reference.target - old);
        }
        if !self.image.is_code(reference.target) {
            return reference.target.unmoved();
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
