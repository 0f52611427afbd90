//! A function's unwind rows and exception tables, merged over its ranges.

use std::collections::BTreeMap;

use gimli::{Pointer, X86_64};

use super::{Image, Skip};
use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::{Cfa, Row, Rule, may_use_register};
use crate::format::elf::lsda::{CallSite, Lsda};

#[derive(Debug)]
pub(crate) struct Frame<'data> {
    /// Each row with the address from which it holds, sorted. Never empty.
    pub(crate) rows: Vec<(Addr, Row<'data>)>,
    pub(crate) personality: Option<Pointer>,
    /// With the call sites sorted.
    pub(crate) lsda: Option<Lsda>,
    /// The landing pads, sorted.
    pub(super) pads: Vec<Addr>,
}

impl<'data> Frame<'data> {
    /// Reads the frame of a function with these sorted ranges; `None` if it has none.
    pub(super) fn read(image: &Image<'data>, ranges: &[Span]) -> Result<Option<Self>, Skip> {
        let frames = &image.frames;
        let fdes = |range: &Span| range.select(&frames.fdes, |fde| fde.code.start);
        let fdes: smallvec::SmallVec<[_; 2]> = ranges.iter().map(fdes).collect();
        if fdes.iter().all(|own| own.is_empty()) {
            return Ok(None);
        }
        let mut frame = Self {
            rows: Vec::new(),
            personality: None,
            lsda: None,
            pads: Vec::new(),
        };
        let mut handling = None;
        for (range, own) in ranges.iter().zip(fdes) {
            let [found] = own else {
                return Err(Skip::Unwinding);
            };
            let fde = frames.fde_at(found.address).map_err(|_| Skip::Unwinding)?;
            let rows = frames.rows(&fde).map_err(|_| Skip::Unwinding)?;
            let is_plain = found.code == *range
                && !fde.is_signal_trampoline()
                && fde.cie().return_address_register() == X86_64::RA
                && !rows.is_empty()
                && !rows.iter().any(|(_, row)| depends_on_address(row));
            if !is_plain {
                return Err(Skip::Unwinding);
            }
            match frame.rows.is_empty() {
                true => frame.rows = rows,
                false => frame.rows.extend(rows),
            }
            let is_absolute = (fde.cie().personality_with_encoding())
                .is_some_and(|(encoding, _)| encoding.application() == gimli::DW_EH_PE_absptr);
            let is_relocated = is_absolute && !image.file.is_fixed_address();
            let lsda = (frames.lsda(image.file, found)).map_err(|_| Skip::ExceptionTables)?;
            // A new part mixes the ranges' code, and has one routine and one table for all of it.
            let own = (fde.personality(), lsda.is_some());
            if is_relocated || *handling.get_or_insert(own) != own {
                return Err(Skip::ExceptionTables);
            }
            frame.personality = fde.personality();
            if let Some(lsda) = lsda {
                merge(frame.lsda.get_or_insert_default(), lsda, *range)?;
            }
        }
        if let Some(lsda) = &mut frame.lsda {
            lsda.call_sites.sort_by_key(|site| site.span);
        }
        frame.list_pads();
        Ok(Some(frame))
    }

    fn list_pads(&mut self) {
        let sites = self.lsda.iter().flat_map(|lsda| &lsda.call_sites);
        self.pads = sites.filter_map(|site| site.pad).collect();
        self.pads.sort_unstable();
        self.pads.dedup();
    }

    /// Leads exceptions straight to where these sorted relays would take them.
    pub(super) fn bypass(&mut self, relays: &[(Span, Addr)]) {
        let Some(lsda) = self.lsda.as_mut().filter(|_| !relays.is_empty()) else {
            return;
        };
        for pad in lsda.call_sites.iter_mut().filter_map(|it| it.pad.as_mut()) {
            if let Ok(relay) = relays.binary_search_by_key(pad, |it| it.0.start) {
                *pad = relays[relay].1;
            }
        }
        self.list_pads();
    }

    /// A frame that only debuggers know; `None` if its rows would not hold in the new code.
    pub(crate) fn of_rows(mut rows: Vec<(Addr, Row<'data>)>) -> Option<Self> {
        rows.sort_by_key(|(start, _)| *start);
        let can_move = !rows.is_empty() && !rows.iter().any(|(_, row)| depends_on_address(row));
        can_move.then_some(Self {
            rows,
            personality: None,
            lsda: None,
            pads: Vec::new(),
        })
    }

    /// The place in `rows` of the row that holds at `address`.
    pub(crate) fn row_index(&self, address: Addr) -> usize {
        self.rows
            .partition_point(|(start, _)| *start <= address)
            .saturating_sub(1)
    }

    pub(crate) fn row_at(&self, address: Addr) -> &Row<'data> {
        &self.rows[self.row_index(address)].1
    }

    /// The call sites that cover any of `span`.
    pub(crate) fn call_sites_over(&self, span: Span) -> &[CallSite] {
        let sites = self.lsda.as_ref().map_or(&[][..], |lsda| &lsda.call_sites);
        let rest = &sites[sites.partition_point(|site| site.span.end <= span.start)..];
        &rest[..rest.partition_point(|site| site.span.start < span.end)]
    }
}

fn merge(into: &mut Lsda, mut from: Lsda, range: Span) -> Result<(), Skip> {
    fn merge_map<V: PartialEq + Clone>(
        into: &mut BTreeMap<u64, V>,
        from: BTreeMap<u64, V>,
    ) -> bool {
        from.into_iter()
            .all(|(key, value)| *into.entry(key).or_insert_with(|| value.clone()) == value)
    }
    if into.call_sites.is_empty() {
        into.has_fixed_fields = from.has_fixed_fields;
    }
    if into.types.is_empty() && from.type_encoding.is_some() {
        into.type_encoding = from.type_encoding;
    }
    let agrees = (from.types.is_empty() || into.type_encoding == from.type_encoding)
        && (from.call_sites.is_empty() || into.has_fixed_fields == from.has_fixed_fields)
        && merge_map(&mut into.types, from.types)
        && merge_map(&mut into.specifications, from.specifications);
    for site in &mut from.call_sites {
        site.span.end = site.span.end.min(range.end);
    }
    into.call_sites.extend(
        from.call_sites
            .into_iter()
            .filter(|site| !site.span.is_empty()),
    );
    agrees.then_some(()).ok_or(Skip::ExceptionTables)
}

/// Whether the row computes with the instruction pointer, which differs in the new code.
fn depends_on_address(row: &Row<'_>) -> bool {
    let uses_pc = |expression| may_use_register(expression, |register| register == X86_64::RA);
    matches!(row.cfa, Cfa::Expression(expression) if uses_pc(expression))
        || row.rules.iter().any(|(_, rule)| matches!(rule, Rule::Expression(expression) | Rule::ValExpression(expression) if uses_pc(expression)))
}
