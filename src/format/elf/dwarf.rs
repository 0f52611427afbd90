//! What recovery takes from DWARF: the compile unit and the bounds of each function.

use std::borrow::Cow;

use gimli::{DwarfSections, constants};
use rayon::prelude::*;

use super::{Elf, Reader, reader, split_unit};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};

/// The DWARF sections of a file, decompressed.
pub(crate) struct DebugSections<'data>(DwarfSections<Cow<'data, [u8]>>);

/// The code of one compile unit.
pub(crate) struct CompileUnit {
    /// `DW_AT_name`.
    pub(crate) name: String,
    pub(crate) spans: Vec<Span>,
}

impl<'data> DebugSections<'data> {
    pub(crate) fn load(file: &Elf<'data>) -> Result<Self> {
        let file = file.debug_holder();
        DwarfSections::load(|id| match file.section(id.name()) {
            Some(section) => file.contents(section),
            None => Ok(Cow::Borrowed(&[][..])),
        })
        .map(Self)
    }

    pub(crate) fn dwarf(&self) -> gimli::Dwarf<Reader<'_>> {
        self.0.borrow(|section| reader(section))
    }

    pub(crate) fn compile_units(&self) -> Result<Vec<CompileUnit>> {
        self.for_each_unit(|unit| {
            let name = unit.name.map(|name| name.to_string_lossy().into_owned());
            let split_name = || unit.dwo_id.and_then(|_| split_unit::name(unit));
            Ok(CompileUnit {
                name: name.or_else(split_name).unwrap_or_default(),
                spans: spans(unit.unit_ranges()?)?,
            })
        })
    }

    /// The units' code, sorted, or why calls that are inlined there could not be described in full.
    pub(crate) fn code_open_to_inlining(
        &self,
        file: &Elf<'_>,
    ) -> Result<std::result::Result<Vec<Span>, &'static str>> {
        if [".debug_names", ".gdb_index"]
            .iter()
            .any(|it| file.debug_holder().section(it).is_some())
        {
            return Ok(Err("the index of names does not list them"));
        }
        let per_unit = self.for_each_unit(|unit| {
            let header = unit.line_program.as_ref().map(|it| it.header());
            Ok(match (unit.dwo_id, header) {
                (Some(_), _) => Err("the debug information is split"),
                (_, Some(header)) if header.file_has_source() => {
                    Err("a line table holds source text")
                }
                _ => Ok(spans(unit.unit_ranges()?)?),
            })
        })?;
        let all: std::result::Result<Vec<_>, _> = per_unit.into_iter().collect();
        Ok(all.map(|all| {
            let mut spans = all.concat();
            spans.sort_unstable();
            spans
        }))
    }

    /// Every range of every subprogram, with the subprogram's name where it has its own.
    pub(crate) fn function_bounds(&self) -> Result<Vec<(Span, Option<String>)>> {
        let per_unit = self.for_each_unit(|unit| {
            let mut found = Vec::new();
            let mut entries = unit.entries();
            while let Some(entry) = entries.next_dfs()? {
                if entry.tag() != constants::DW_TAG_subprogram {
                    continue;
                }
                let name = entry
                    .attr_value(constants::DW_AT_linkage_name)
                    .or_else(|| entry.attr_value(constants::DW_AT_name))
                    .and_then(|value| unit.attr_string(value).ok())
                    .map(|name| name.to_string_lossy().into_owned());
                let spans = spans(unit.die_ranges(entry)?)?;
                found.extend(spans.into_iter().map(|span| (span, name.clone())));
            }
            Ok(found)
        })?;
        Ok(per_unit.concat())
    }

    fn for_each_unit<T: Send>(
        &self,
        visit: impl Fn(gimli::UnitRef<'_, Reader<'_>>) -> gimli::Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let dwarf = self.dwarf();
        let visit_all = || -> gimli::Result<_> {
            let headers = dwarf.units().collect::<gimli::Result<Vec<_>>>()?;
            let results: Vec<_> = headers
                .into_par_iter()
                .map(|header| visit(dwarf.unit(header)?.unit_ref(&dwarf)))
                .collect();
            results.into_iter().collect()
        };
        visit_all().map_err(Error::malformed("debug information"))
    }
}

fn spans(mut ranges: gimli::RangeIter<Reader<'_>>) -> gimli::Result<Vec<Span>> {
    let mut spans = Vec::new();
    while let Some(range) = ranges.next()? {
        // Linkers point the ranges of discarded code at 0.
        if range.begin != 0 && range.begin < range.end {
            spans.push(Span::new(Addr(range.begin), Addr(range.end)));
        }
    }
    Ok(spans)
}
