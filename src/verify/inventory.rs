//! What the input's symbols, FDEs and address map say about its code, taken at their word.

use std::sync::OnceLock;

use object::elf;
use rayon::prelude::*;

use super::frames::FrameIndex;
use crate::base::error::Result;
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::Elf;
use crate::format::elf::addr_map::{self, RawRecord, Record, flag};
use crate::format::elf::symbols::{self, Symbol};

pub(super) struct Inventory<'data> {
    pub(super) symbols: Vec<Symbol<'data>>,
    pub(super) dynamic_symbols: Vec<Symbol<'data>>,
    /// Where functions and their fragments start, sorted.
    pub(super) starts: Vec<Addr>,
    /// The code sections, cut at each start and end of a function. Each is decoded on its own.
    pub(super) extents: Vec<Span>,
    records: Vec<(RawRecord<'data>, OnceLock<Vec<Addr>>)>,
    /// Each range of the address map with its record's index, sorted.
    mapped: Vec<(Span, usize)>,
}

impl<'data> Inventory<'data> {
    pub(super) fn read(file: &Elf<'data>, frames: &FrameIndex<'_>) -> Result<Self> {
        let (records, symbols) = rayon::join(
            || addr_map::read(file),
            || symbols::read(file, elf::SHT_SYMTAB),
        );
        let (records, symbols) = (records?, symbols?);
        let dynamic_symbols = symbols::read(file, elf::SHT_DYNSYM)?;

        let sections = file.sections.iter().filter(|section| section.is_code());
        let mut sections: Vec<Span> = sections.map(|section| section.span).collect();
        sections.sort_unstable();
        sections.dedup_by(|next, previous| next.start < previous.end);
        let is_code = |address| find_containing(&sections, address, |span| *span).is_some();

        let ranges = records.iter().enumerate();
        let mut mapped: Vec<_> = ranges
            .flat_map(|(index, record)| record.spans.iter().map(move |span| (*span, index)))
            .filter(|(span, _)| is_code(span.start) && !span.is_empty())
            .collect();
        mapped.par_sort_unstable();

        let named = std::iter::chain(&symbols, &dynamic_symbols);
        let named = named.filter(|symbol| symbol.is_function() && symbol.is_defined());
        let functions: Vec<Span> = (named.map(Symbol::span))
            .chain(frames.found.iter().map(|fde| fde.code))
            .chain(mapped.iter().map(|(span, _)| *span))
            .chain([Span::sized(file.entry(), 0)])
            .filter(|span| is_code(span.start))
            .collect();

        let starts = sorted(functions.iter().map(|span| span.start));
        let cuts = std::iter::chain(&functions, &sections).flat_map(|span| [span.start, span.end]);
        let extents = (sorted(cuts).windows(2))
            .map(|cuts| Span::new(cuts[0], cuts[1]))
            .filter(|extent| is_code(extent.start))
            .collect();
        Ok(Self {
            symbols,
            dynamic_symbols,
            starts,
            extents,
            records: Vec::from_iter(records.into_iter().map(|it| (it, OnceLock::new()))),
            mapped,
        })
    }

    pub(super) fn is_start(&self, address: Addr) -> bool {
        self.starts.binary_search(&address).is_ok()
    }

    pub(super) fn extent(&self, address: Addr) -> Option<Span> {
        find_containing(&self.extents, address, |extent| *extent).map(|index| self.extents[index])
    }

    /// Compilers put the label of a case that cannot happen there.
    pub(super) fn is_end(&self, address: Addr) -> bool {
        self.extent(address - 1).is_some_and(|it| it.end == address)
    }

    /// The entry of the function that holds `address`, as far as the address map joins its parts.
    pub(super) fn function_start(&self, address: Addr) -> Option<Addr> {
        match self.record_index(address) {
            Some(index) => Some(self.records[index].0.spans[0].start),
            None => {
                (self.starts[..self.starts.partition_point(|&it| it <= address)].last()).copied()
            }
        }
    }

    pub(super) fn record(&self, address: Addr) -> Option<Record> {
        Some(self.records[self.record_index(address)?].0.decode())
    }

    fn record_index(&self, address: Addr) -> Option<usize> {
        find_containing(&self.mapped, address, |(span, _)| *span).map(|index| self.mapped[index].1)
    }

    /// Whether the compiler promises that control does not run on past `end`.
    pub(super) fn never_runs_past(&self, end: Addr) -> bool {
        let Some(index) = self.record_index(end - 1) else {
            return false;
        };
        let (record, ends) = &self.records[index];
        let ends = ends.get_or_init(|| {
            let blocks = record.decode().ranges.into_iter().flat_map(|it| it.blocks);
            let closed = blocks.filter(|block| block.flags & flag::FALLS_THROUGH == 0);
            let closed = closed.filter(|block| !block.span.is_empty());
            let mut ends: Vec<_> = closed.map(|block| block.span.end).collect();
            ends.sort_unstable();
            ends
        });
        ends.binary_search(&end).is_ok()
    }
}

fn sorted(addresses: impl Iterator<Item = Addr>) -> Vec<Addr> {
    let mut addresses: Vec<_> = addresses.collect();
    addresses.par_sort_unstable();
    addresses.dedup();
    addresses
}
