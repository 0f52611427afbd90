//! Cutting the code sections into ranges, each all or part of one function.

use std::borrow::Cow;

use object::elf;
use rayon::prelude::*;

use super::image::{Image, is_plt};
use crate::base::error::Result;
use crate::base::ids::{Addr, Span, index_type};
use crate::format::elf::addr_map::RawRecord;
use crate::format::elf::dwarf::DebugSections;
use crate::format::elf::symbols::Symbol;
use crate::x86::encode::NEAR_JUMP_SIZE;
use crate::x86::{ENDBR64, Flow};

const RANGES_PER_TASK: usize = 1024;

index_type! {
    /// A code range, in address order.
    RangeIndex
}

#[derive(Debug)]
pub(crate) struct CodeRange<'data> {
    pub(crate) span: Span,
    /// The names of its start, the best first.
    pub(crate) names: Vec<Cow<'data, str>>,
    /// Whether another function starts inside it.
    pub(super) overlaps: bool,
    /// Whether it was lengthened to hold an entry patch.
    pub(super) is_outgrown: bool,
}

impl CodeRange<'_> {
    pub(super) fn unnamed(span: Span) -> Self {
        Self {
            span,
            names: Vec::new(),
            overlaps: false,
            is_outgrown: false,
        }
    }
}

/// The ranges that unwind entries, symbols, the address map and DWARF vouch for.
pub(super) fn find<'data>(
    image: &Image<'data>,
    records: &[RawRecord<'_>],
) -> Result<Vec<CodeRange<'data>>> {
    let mut symbols: Vec<(Addr, &Symbol<'data>)> =
        (image.symbols.par_iter().chain(&image.dynamic_symbols))
            .filter(|symbol| names_code(symbol) && image.is_code(symbol.address))
            .map(|symbol| (symbol.address, symbol))
            .collect();
    symbols.par_sort_by(|a, b| {
        a.0.cmp(&b.0)
            .then_with(|| preference(a.1).cmp(&preference(b.1)))
    });
    // With a symbol table there is nothing to learn from DWARF, which is slow to walk.
    let mut described = Vec::new();
    if image.symbols.is_empty() && image.file.section(".debug_info").is_some() {
        described = DebugSections::load(image.file)?.function_bounds()?;
        described.sort();
    }

    let mut spans: Vec<Span> = (image.frames.fdes.iter().map(|fde| fde.code))
        .chain(symbols.iter().map(|(_, symbol)| symbol.span()))
        .chain(
            records
                .iter()
                .flat_map(|record| record.spans.iter().copied()),
        )
        .chain(described.iter().map(|(span, _)| *span))
        .filter(|span| {
            let section = image.code_section_at(span.start);
            !span.is_empty()
                && section.is_some_and(|section| span.end <= section.span.end && !is_plt(section))
        })
        .collect();
    // Each source is nearly in order, which this sort makes use of.
    spans.par_sort();
    spans.dedup();

    let mut ranges: Vec<CodeRange> = Vec::with_capacity(spans.len());
    for span in spans {
        match ranges.last_mut() {
            Some(last) if span.start < last.span.end => {
                last.overlaps |= span.start != last.span.start;
                last.span.end = last.span.end.max(span.end);
            }
            _ => ranges.push(CodeRange::unnamed(span)),
        }
    }
    cover_entry_patches(image, &mut ranges);
    ranges.par_chunks_mut(RANGES_PER_TASK).for_each(|ranges| {
        let mut rest = &symbols[symbols.partition_point(|it| it.0 < ranges[0].span.start)..];
        for range in ranges {
            let start = range.span.start;
            rest = &rest[rest.iter().take_while(|it| it.0 < start).count()..];
            let own = &rest[..rest.iter().take_while(|it| it.0 == start).count()];
            range.names = names_at(start, own, &described);
        }
    });
    Ok(ranges)
}

/// In an output of ours, the jump at a tiny function's entry may reach into the padding behind it.
/// Cut in two, its displacement would be read as other instructions.
fn cover_entry_patches(image: &Image<'_>, ranges: &mut [CodeRange<'_>]) {
    const LONGEST: u64 = ENDBR64.len() as u64 + NEAR_JUMP_SIZE;
    let mut next_start = Addr(u64::MAX);
    for range in ranges.iter_mut().rev() {
        let span = range.span;
        if span.size() < LONGEST
            && let Some(section) = image.code_section_at(span.start)
        {
            let end = (span.start + LONGEST).min(next_start).min(section.span.end);
            let mut code = image.decode(Span::new(span.start, end));
            if let Some(last) = code.find(|instruction| instruction.end() >= span.end)
                && matches!(last.flow, Flow::Branch(None, _))
            {
                range.span.end = last.end();
                range.is_outgrown = last.end() > span.end;
            }
        }
        next_start = span.start;
    }
}

fn names_code(symbol: &Symbol<'_>) -> bool {
    // Clang gives the parts of a split function no type.
    let untyped = symbol.kind == elf::STT_NOTYPE && symbol.size > 0;
    symbol.is_defined() && !symbol.name.is_empty() && (symbol.is_function() || untyped)
}

/// An ifunc's name is for the function that its resolver picks, not for the resolver.
fn preference(symbol: &Symbol<'_>) -> (bool, bool, bool) {
    (
        symbol.kind == elf::STT_GNU_IFUNC,
        symbol.binding == elf::STB_LOCAL,
        symbol.binding == elf::STB_WEAK,
    )
}

/// `symbols` are those at `address`.
fn names_at<'data>(
    address: Addr,
    symbols: &[(Addr, &Symbol<'data>)],
    described: &[(Span, Option<String>)],
) -> Vec<Cow<'data, str>> {
    let here = Span::sized(address, 1);
    let from_dwarf = here.select(described, |(span, _)| span.start).iter();
    let mut names = Vec::with_capacity(symbols.len());
    let decode = |name| encoding_rs::UTF_8.decode_without_bom_handling(name).0;
    names.extend(symbols.iter().map(|(_, symbol)| decode(symbol.name)));
    names.extend(from_dwarf.filter_map(|(_, name)| name.clone().map(Cow::Owned)));
    if names.len() > 1 {
        let mut seen = rustc_hash::FxHashSet::default();
        names.retain(|name| seen.insert(name.clone()));
    }
    names
}

/// The code that no range covers: padding, linker stubs, and whatever has no known bounds.
pub(super) fn gaps(image: &Image<'_>, ranges: &[CodeRange<'_>]) -> Vec<Span> {
    let mut gaps = Vec::new();
    for section in &image.code_sections {
        let mut start = section.span.start;
        for range in section.span.select(ranges, |range| range.span.start) {
            gaps.push(Span::new(start, range.span.start));
            start = range.span.end;
        }
        gaps.push(Span::new(start, section.span.end));
    }
    gaps.retain(|gap| !gap.is_empty());
    gaps
}
