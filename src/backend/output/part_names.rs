//! Dynamic symbols for the code of an exported function that its own symbol does not cover.
//!
//! `dladdr` goes through every chain of the hash table, and a search by name only through the chain
//! of that name. So each such part gets a symbol with the function's name, in another chain.

use object::elf;
use rustc_hash::FxHashMap;

use super::Contents;
use super::first_page;
use crate::base::ids::Addr;
use crate::format::elf::hash_tables::HashTable;
use crate::format::elf::symbols::{Home, Symbol};
use crate::format::elf::{Elf, Section};
use crate::plan::PartRef;
use crate::recover::Image;

const SYMBOL_SIZE: usize = 24;
/// A full table gets more buckets, and this many times as many always leave one empty in practice.
const MOST_GROWTH: usize = 16;

#[derive(Default)]
pub(super) struct PartNames<'a> {
    /// In the order of the new symbols.
    pub(super) names: Vec<PartName>,
    /// The loader's tables that grow, and so move.
    pub(super) tables: Vec<(&'a Section<'a>, Growth)>,
}

#[derive(Clone, Copy)]
pub(super) struct PartName {
    /// The number of the function's own dynamic symbol.
    pub(super) symbol: usize,
    /// `None` for the old body.
    pub(super) part: Option<PartRef>,
}

pub(super) enum Growth {
    /// By this many bytes of symbols, which can be written once sections have numbers.
    Symbols(usize),
    Replaced(Vec<u8>),
}

impl Growth {
    pub(super) fn size(&self, section: &Section<'_>) -> u64 {
        match self {
            Self::Symbols(added) => (section.bytes.len() + added) as u64,
            Self::Replaced(bytes) => bytes.len() as u64,
        }
    }
}

impl<'a> PartNames<'a> {
    /// `None` if some are wanted, and the tables cannot take them.
    pub(super) fn choose(contents: &Contents<'a, 'a>) -> Option<Self> {
        let names = wanted(contents);
        if names.is_empty() {
            return Some(Self::default());
        }
        let image = &contents.program.image;
        let symbols = image.dynamic_symbols.as_slice();
        let mut tables = Vec::new();
        for section in image.file.sections.iter().filter(|it| it.is_loaded()) {
            let growth = match section.kind {
                elf::SHT_DYNSYM => Growth::Symbols(names.len() * SYMBOL_SIZE),
                elf::SHT_GNU_VERSYM => Growth::Replaced(versions(image, section, &names)?),
                elf::SHT_HASH | elf::SHT_GNU_HASH => {
                    let mut table = HashTable::read(section, symbols.len())?;
                    match table.filter {
                        Some(_) => add_to_gnu_table(&mut table, symbols, &names)?,
                        None => add_to_plain_table(&mut table, symbols, &names),
                    }
                    Growth::Replaced(table.write())
                }
                _ => continue,
            };
            tables.push((section, growth));
        }
        let sections = Vec::from_iter(tables.iter().map(|it| it.0));
        first_page::can_move_tables(contents.program, &sections).then_some(Self { names, tables })
    }
}

fn wanted(contents: &Contents<'_, '_>) -> Vec<PartName> {
    let symbols = contents.program.image.dynamic_symbols.iter().enumerate();
    let named = symbols.filter(|(_, it)| {
        it.is_defined() && it.size > 0 && it.binding != elf::STB_LOCAL && it.kind != elf::STT_OBJECT
    });
    // Of several names, `dladdr` gives the first.
    let exported: FxHashMap<Addr, usize> = named.rev().map(|(at, it)| (it.address, at)).collect();
    let mut names = Vec::new();
    for (function, placed) in contents.placed.functions.iter().enumerate() {
        let entry = placed.footprint.old.start;
        let Some(&symbol) = exported.get(&entry) else {
            continue;
        };
        let follows = (contents.redirects.moved_pointers.binary_search(&entry)).is_ok();
        let parts = (usize::from(follows)..placed.addresses.len())
            .filter(|&part| placed.footprint.parts[part].size > 0)
            .map(|part| Some(PartRef { function, part }));
        let parts = follows.then_some(None).into_iter().chain(parts);
        names.extend(parts.map(|part| PartName { symbol, part }));
    }
    names
}

/// What a part's symbol is like, given its function's. Tracers pass over one without a type, but
/// profilers and debuggers take its name. GNU ld would mix two definitions up, so in a library it is
/// an undefined one with an address, which only `dladdr` looks at.
pub(super) fn symbol_for_part<'data>(file: &Elf<'_>, own: &Symbol<'data>) -> Symbol<'data> {
    let (kind, home) = match file.can_be_linked_to() {
        true => (elf::STT_FUNC, Home::Special(elf::SHN_UNDEF)),
        false => (elf::STT_NOTYPE, own.home),
    };
    Symbol {
        binding: elf::STB_WEAK,
        other: Default::default(),
        kind,
        home,
        ..*own
    }
}

fn versions(image: &Image<'_>, section: &Section<'_>, names: &[PartName]) -> Option<Vec<u8>> {
    const NONE: [u8; 2] = [1, 0];
    let old = (section.bytes.as_chunks().0).get(..image.dynamic_symbols.len())?;
    let added = names.iter().map(|it| match image.file.can_be_linked_to() {
        true => &NONE,
        false => &old[it.symbol],
    });
    Some(old.iter().chain(added).flatten().copied().collect())
}

/// The new symbols become the chains of the empty buckets, which no name in the table chooses.
fn add_to_gnu_table(
    table: &mut HashTable<'_>,
    symbols: &[Symbol<'_>],
    names: &[PartName],
) -> Option<()> {
    let old = table.buckets.clone();
    while !table.buckets.contains(&0) {
        let count = table.buckets.len() + old.len();
        (count <= MOST_GROWTH * old.len()).then_some(())?;
        // With a multiple of the buckets, each name can keep its chain.
        table.buckets.truncate(old.len());
        table.buckets.resize(count, 0);
        for symbol in &symbols[table.first()..] {
            let bucket = table.bucket_of(table.hash(symbol.name));
            table.buckets[bucket] = old[bucket % old.len()];
        }
    }
    let empty = Vec::from_iter((0..table.buckets.len()).filter(|&it| table.buckets[it] == 0));
    for (chain, bucket) in names.chunks(names.len().div_ceil(empty.len())).zip(empty) {
        table.buckets[bucket] = (table.first() + table.words.len()) as u32;
        for name in chain {
            let hash = table.hash(symbols[name.symbol].name);
            (table.bucket_of(hash) != bucket).then(|| table.words.push(hash & !1))?;
        }
        *table.words.last_mut()? |= 1;
    }
    Some(())
}

/// `dladdr` needs no chain here, but `eu-elflint` wants the same symbols in both tables.
fn add_to_plain_table(table: &mut HashTable<'_>, symbols: &[Symbol<'_>], names: &[PartName]) {
    for name in names {
        let own = table.bucket_of(table.hash(symbols[name.symbol].name));
        let (other, symbol) = (table.bucket_of(own as u32 + 1), table.words.len() as u32);
        table.words.push(match other == own {
            true => 0,
            false => std::mem::replace(&mut table.buckets[other], symbol),
        });
    }
}
