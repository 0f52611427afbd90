//! A part's exception table. `elf::lsda` describes the format.
//!
//! A personality routine may know only what its own compiler writes. So a table has the input's
//! encodings, and no base for its landing pads.

use rustc_hash::FxHashMap;

use super::RELATIVE;
use crate::backend::emit::{self, BytesAt, FunctionCode, PartCode};
use crate::base::error::Result;
use crate::base::ids::OutAddr;
use crate::format::elf::lsda::Lsda;
use crate::format::elf::{write_sleb, write_uleb};
use crate::plan::{CopyIndex, FunctionPlan};

/// All of a table that does not depend on where it is put.
pub(super) struct Table<'a> {
    old: &'a Lsda,
    call_sites: Vec<u8>,
    actions: Vec<u8>,
    filters: Vec<i64>,
}

struct Site<'a> {
    start: u64,
    end: u64,
    pad: Option<CopyIndex>,
    filters: &'a [i64],
}

pub(super) fn describe<'a>(
    plan: &'a FunctionPlan<'_>,
    function: &FunctionCode,
    part: &PartCode,
) -> Option<Table<'a>> {
    let frame = plan.graph.frame.as_ref()?;
    let mut table = Table {
        old: frame.lsda.as_ref()?,
        call_sites: Vec::new(),
        actions: Vec::new(),
        filters: Vec::new(),
    };
    let mut sites: Vec<Site> = Vec::new();
    for piece in part.pieces.iter().filter(|piece| piece.size > 0) {
        let states = piece.states();
        let (piece_start, piece_end) = (
            u64::from(piece.offset),
            u64::from(piece.offset + piece.size),
        );
        for old in frame.call_sites_over(states) {
            let start = piece_start + (old.span.start.max(states.start) - states.start);
            let end = if old.span.end < states.end {
                piece_start + (old.span.end - states.start)
            } else {
                piece_end
            };
            let pad = old
                .pad
                .and_then(|pad| plan.graph.pad_at(pad))
                .map(CopyIndex::original);
            match sites.last_mut() {
                Some(last) if (last.end, last.pad, last.filters) == (start, pad, &old.filters) => {
                    last.end = end
                }
                _ => sites.push(Site {
                    start,
                    end,
                    pad,
                    filters: &old.filters,
                }),
            }
        }
    }

    let mut actions = FxHashMap::default();
    for site in sites {
        let pad = site.pad.map_or(0, |pad| {
            u64::from(
                part.relay_to(pad)
                    .unwrap_or_else(|| function.offset_of(pad)),
            )
        });
        let action = *actions
            .entry(site.filters)
            .or_insert_with(|| table.add_actions(site.filters));
        for field in [site.start, site.end - site.start, pad] {
            match table.old.has_fixed_fields {
                true => table.call_sites.extend((field as u32).to_le_bytes()),
                false => write_uleb(&mut table.call_sites, field),
            }
        }
        write_uleb(&mut table.call_sites, action);
    }
    Some(table)
}

impl Table<'_> {
    /// Returns the value by which a call site names the chain.
    fn add_actions(&mut self, filters: &[i64]) -> u64 {
        let first = self.actions.len() as u64 + 1;
        for (index, &filter) in filters.iter().enumerate() {
            write_sleb(&mut self.actions, filter);
            // The next action starts right behind this one-byte link.
            self.actions.push(u8::from(index + 1 < filters.len()));
        }
        self.filters.extend(filters);
        if filters.is_empty() { 0 } else { first }
    }

    /// Appends the table, and returns its address.
    pub(super) fn write(&self, out: &mut BytesAt) -> Result<OutAddr> {
        let address = out.end();
        out.bytes.push(gimli::DW_EH_PE_omit.0);
        let mut body = match self.old.has_fixed_fields {
            true => vec![gimli::DW_EH_PE_udata4.0],
            false => vec![gimli::DW_EH_PE_uleb128.0],
        };
        write_uleb(&mut body, self.call_sites.len() as u64);
        body.extend(&self.call_sites);
        body.extend(&self.actions);
        if self.filters.iter().all(|&filter| filter == 0) {
            out.bytes.push(gimli::DW_EH_PE_omit.0);
            out.bytes.extend(body);
            return Ok(address);
        }

        let (type_count, specifications) = self.used_types();
        let encoding = self.old.type_encoding.unwrap_or(gimli::DwEhPe(RELATIVE));
        let size = match encoding.format() {
            gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => 4,
            _ => 8,
        };
        out.bytes.push(encoding.0);
        write_uleb(&mut out.bytes, body.len() as u64 + type_count * size);
        out.bytes.extend(body);
        for number in (1..=type_count).rev() {
            let value = match self.old.types.get(&number).filter(|target| target.0 != 0) {
                Some(target) if encoding.application() == gimli::DW_EH_PE_pcrel => {
                    emit::distance(out.end(), target.unmoved())?.into()
                }
                target => target.map_or(0, |it| it.0 as i64),
            };
            out.bytes.extend(&value.to_le_bytes()[..size as usize]);
        }
        out.bytes.extend(specifications);
        Ok(address)
    }

    /// The highest type number in use, and the exception specifications at their old offsets.
    fn used_types(&self) -> (u64, Vec<u8>) {
        let mut highest = self.filters.iter().copied().max().unwrap_or(0).max(0) as u64;
        let mut bytes = Vec::new();
        if self.filters.iter().any(|&filter| filter < 0) {
            for (&offset, numbers) in &self.old.specifications {
                // A list may be the tail of the one before it, and then writes the same bytes.
                bytes.resize(offset as usize, 0);
                numbers
                    .iter()
                    .chain(&[0])
                    .for_each(|&number| write_uleb(&mut bytes, number));
                highest = numbers.iter().copied().fold(highest, u64::max);
            }
        }
        (highest, bytes)
    }
}
