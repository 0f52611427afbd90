//! The symbol tables. A function's names go to its new code, and the old body gets a local one.

use object::elf::{self, SymbolInfo, SymbolSection};
use object::pod::{bytes_of, bytes_of_slice};
use object::{LittleEndian, U16, U32, U64};
use rustc_hash::FxHashMap;

use super::header::{Extended, NonLoaded};
use super::headroom::Headroom;
use super::part_names::{PartName, symbol_for_part};
use super::sections::SectionTable;
use super::{Contents, OldBytes};
use crate::base::error::Result;
use crate::base::ids::{Addr, OutAddr};
use crate::format::elf::symbols::{self, Home, OLD_BODY_SUFFIX, Symbol};
use crate::format::elf::{Elf, LE};
use crate::plan::{MarkKey, PartRef};

type RawSymbol = elf::Sym64<LittleEndian>;

pub(super) struct SymbolTable<'a> {
    /// `.symtab` and `.strtab`.
    pub(super) sections: [Extended<'a>; 2],
    pub(super) first_global: usize,
}

/// Where the output has the things that the input's symbols name.
struct Places<'a, 'data> {
    contents: &'a Contents<'data, 'data>,
    table: &'a SectionTable<'data>,
    headroom: &'a Headroom,
    /// The number of each placed function, by its old entry.
    moved: FxHashMap<Addr, usize>,
}

/// A dynamic symbol follows its function only if every other pointer to it does.
pub(super) fn update_dynamic<'a>(
    contents: &Contents<'a, 'a>,
    table: &SectionTable<'a>,
    headroom: &Headroom,
    old: &mut OldBytes<'_, '_>,
) -> Result<()> {
    let image = &contents.program.image;
    let Some(section) = image
        .file
        .sections
        .iter()
        .find(|section| section.kind == elf::SHT_DYNSYM && section.is_loaded())
    else {
        return Ok(());
    };
    let places = Places::new(contents, table, headroom);
    for (index, symbol) in image.dynamic_symbols.iter().enumerate() {
        let follows = symbol.is_defined()
            && contents
                .redirects
                .moved_pointers
                .binary_search(&symbol.address)
                .is_ok();
        let updated = match follows {
            true => Some(places.at_part(
                symbol,
                PartRef {
                    function: places.moved[&symbol.address],
                    part: 0,
                },
            )),
            false => places.in_place(symbol),
        };
        if let Some(updated) = updated {
            old.write(
                section.span.start + (index * size_of::<RawSymbol>()) as u64,
                bytes_of(&updated),
            )?;
        }
    }
    Ok(())
}

/// The records that follow the input's dynamic symbols.
pub(super) fn for_parts<'a>(
    contents: &Contents<'a, 'a>,
    table: &SectionTable<'a>,
    headroom: &Headroom,
    names: &[PartName],
) -> Vec<u8> {
    let places = Places::new(contents, table, headroom);
    let record = |name: &PartName| {
        let image = &contents.program.image;
        let symbol = symbol_for_part(image.file, &image.dynamic_symbols[name.symbol]);
        let mut record = match name.part {
            Some(part) => places.at_part(&symbol, part),
            None => places.in_place(&symbol).unwrap_or_default(),
        };
        if let Home::Special(section) = symbol.home {
            record.st_shndx.set(LE, section);
        }
        record
    };
    bytes_of_slice(&Vec::from_iter(names.iter().map(record))).to_vec()
}

/// A stripped input gets a table too, with its dynamic symbols, which profilers would else ignore.
pub(super) fn updated<'a>(
    contents: &Contents<'a, 'a>,
    table: &SectionTable<'a>,
    headroom: &Headroom,
) -> SymbolTable<'a> {
    let program = contents.program;
    let (kind, old) = match program.image.symbols.is_empty() {
        true => (elf::SHT_DYNSYM, &program.image.dynamic_symbols),
        false => (elf::SHT_SYMTAB, &program.image.symbols),
    };
    let file = program.image.file;
    let old_names = names_of(file.symbols_holder().unwrap_or(file), kind);
    let places = Places::new(contents, table, headroom);
    build(places, old, old_names, FxHashMap::default())
}

/// The symbol table of `holder`, a file whose names the program does not know.
pub(super) fn of_other_file<'a, 'other>(
    contents: &Contents<'a, 'a>,
    table: &SectionTable<'a>,
    headroom: &Headroom,
    holder: &Elf<'other>,
) -> Option<SymbolTable<'other>> {
    let old = symbols::read_from(holder, contents.program.image.file).ok()?;
    let functions = old.iter().filter(|it| it.is_defined() && it.is_function());
    let names = functions.filter_map(|it| Some((it.address, str::from_utf8(it.name).ok()?)));
    let places = Places::new(contents, table, headroom);
    let old_names = names_of(holder, elf::SHT_SYMTAB);
    Some(build(places, &old, old_names, names.collect()))
}

fn names_of<'a>(file: &Elf<'a>, kind: elf::SectionType) -> &'a [u8] {
    let table = file.sections.iter().find(|section| section.kind == kind);
    let names = table.and_then(|section| file.sections.get(section.link as usize));
    names.map_or(&[0], |section| section.bytes)
}

fn build<'a, 'names>(
    places: Places<'a, '_>,
    old: &[Symbol<'_>],
    old_names: &'names [u8],
    other_names: FxHashMap<Addr, &'a str>,
) -> SymbolTable<'names> {
    let (program, placed) = (places.contents.program, places.contents.placed);
    let added = placed.functions.iter().map(|it| {
        let (function, parts) = (it.footprint.function, it.addresses.len());
        (parts + program.functions[function].ranges.len()) * (program.name(function).len() + 12)
    });
    let mut builder = Builder {
        places,
        other_names,
        old_names_size: old_names.len(),
        names: Vec::with_capacity(added.sum()),
        locals: Vec::with_capacity(old.len() + placed.order.len() + program.ranges.len()),
        has_parts: vec![false; placed.functions.len()],
        has_name: vec![false; placed.functions.len()],
    };
    builder.locals.push(RawSymbol::default());
    let mut globals = Vec::new();
    for symbol in old.iter().skip(1) {
        builder.carry_over(symbol, &mut globals);
    }
    // A file symbol with no name ends the run of the last file's locals.
    builder.locals.push(RawSymbol {
        st_info: SymbolInfo::new(elf::STB_LOCAL, elf::STT_FILE),
        st_shndx: U16::new(LE, elf::SHN_ABS),
        ..RawSymbol::default()
    });
    for function in 0..placed.functions.len() {
        builder.add_parts(function);
    }

    let bytes = [bytes_of_slice(&builder.locals), bytes_of_slice(&globals)].concat();
    let symbols = NonLoaded {
        kind: elf::SHT_SYMTAB,
        alignment: 8,
        entry_size: size_of::<RawSymbol>() as u64,
        ..NonLoaded::new(".symtab", bytes)
    };
    let names = NonLoaded {
        kind: elf::SHT_STRTAB,
        ..NonLoaded::new(".strtab", builder.names)
    };
    SymbolTable {
        sections: [(&[], symbols), (old_names, names)],
        first_global: builder.locals.len(),
    }
}

struct Builder<'a, 'data> {
    places: Places<'a, 'data>,
    /// By old address, those that go before the program's.
    other_names: FxHashMap<Addr, &'a str>,
    old_names_size: usize,
    /// Those that follow the old ones.
    names: Vec<u8>,
    locals: Vec<RawSymbol>,
    has_parts: Vec<bool>,
    has_name: Vec<bool>,
}

impl Builder<'_, '_> {
    fn carry_over(&mut self, symbol: &Symbol<'_>, globals: &mut Vec<RawSymbol>) {
        let program = self.places.contents.program;
        let is_local = symbol.binding == elf::STB_LOCAL;
        let names_code = symbol.is_defined()
            && (symbol.is_function() || symbol.kind == elf::STT_NOTYPE && symbol.size > 0);
        let function = names_code
            .then(|| {
                (program.function_with_entry(symbol.address))
                    .or_else(|| program.function_at(symbol.address))
            })
            .flatten()
            .map(|function| program.functions[function].entry);
        let updated =
            match function.and_then(|entry| Some((entry, *self.places.moved.get(&entry)?))) {
                Some((entry, function)) if entry == symbol.address => {
                    self.has_name[function] = true;
                    if is_local {
                        // Tools tell statics of one name apart by the file symbol before them.
                        self.add_parts(function);
                    }
                    Some(self.places.at_part(symbol, PartRef { function, part: 0 }))
                }
                // An old part's name may now be a new part's. Its range is named with the old body.
                Some(_)
                    if program.range_at(symbol.address).is_some_and(|range| {
                        program.ranges[range].span.start == symbol.address
                    }) =>
                {
                    None
                }
                _ => (self.places.at_mark(symbol)).or_else(|| self.places.in_place(symbol)),
            };
        if is_local { &mut self.locals } else { globals }.extend(updated);
    }

    /// Names a function's new parts and old ranges, unless that has been done.
    fn add_parts(&mut self, function: usize) {
        if std::mem::replace(&mut self.has_parts[function], true) {
            return;
        }
        let Places {
            contents, table, ..
        } = self.places;
        let (program, placed) = (contents.program, &contents.placed.functions[function]);
        let own_name = match self.other_names.get(&placed.footprint.old.start) {
            Some(&name) => name.into(),
            None => program.name(placed.footprint.function),
        };
        for part in usize::from(self.has_name[function])..placed.addresses.len() {
            let at = PartRef { function, part };
            let (address, part) = contents.placed.part(at);
            let suffix = part.kind.suffix();
            self.add_local(
                &[&own_name, &suffix],
                address,
                part.size.into(),
                table.of_part(at),
            );
        }
        for (name, address, part) in placed.named_marks() {
            self.add_local(
                &[name],
                address,
                0,
                table.of_part(PartRef { function, part }),
            );
            if let Some(mark) = self.locals.last_mut() {
                mark.st_info = SymbolInfo::new(elf::STB_LOCAL, elf::STT_NOTYPE);
            }
        }
        for (number, &range) in program.functions[placed.footprint.function]
            .ranges
            .iter()
            .enumerate()
        {
            let range = &program.ranges[range];
            let section = program
                .image
                .code_section_at(range.span.start)
                .and_then(|section| table.renumber(section.index));
            let other = self.other_names.get(&range.span.start).copied();
            let name: [&str; 3] = match other.or(range.names.first().map(|it| &**it)) {
                Some(name) => [name, "", OLD_BODY_SUFFIX],
                None => [
                    &own_name,
                    if number == 0 { "" } else { ".cold" },
                    OLD_BODY_SUFFIX,
                ],
            };
            self.add_local(
                &name,
                range.span.start.unmoved(),
                range.span.size(),
                section.unwrap_or(0),
            );
        }
    }

    fn add_local(&mut self, name: &[&str], address: OutAddr, size: u64, section: usize) {
        self.locals.push(RawSymbol {
            st_name: U32::new(LE, (self.old_names_size + self.names.len()) as u32),
            st_info: SymbolInfo::new(elf::STB_LOCAL, elf::STT_FUNC),
            st_shndx: U16::new(LE, SymbolSection(section as u16)),
            st_value: U64::new(LE, address.0),
            st_size: U64::new(LE, size),
            ..RawSymbol::default()
        });
        name.iter()
            .for_each(|piece| self.names.extend(piece.as_bytes()));
        self.names.push(0);
    }
}

impl<'a, 'data> Places<'a, 'data> {
    fn new(
        contents: &'a Contents<'data, 'data>,
        table: &'a SectionTable<'data>,
        headroom: &'a Headroom,
    ) -> Self {
        let functions = contents.placed.functions.iter();
        let entries = functions.map(|function| function.footprint.old.start);
        Self {
            contents,
            table,
            headroom,
            moved: entries.zip(0..).collect(),
        }
    }

    fn at_part(&self, symbol: &Symbol<'_>, part: PartRef) -> RawSymbol {
        let (address, code) = self.contents.placed.part(part);
        raw(
            symbol,
            address,
            code.size.into(),
            SymbolSection(self.table.of_part(part) as u16),
        )
    }

    /// For a prefetch target that has moved with its function.
    fn at_mark(&self, symbol: &Symbol<'_>) -> Option<RawSymbol> {
        let (program, placed) = (self.contents.program, self.contents.placed);
        let old = Some(symbol.address).filter(|_| symbol.is_prefetch_target())?;
        let new = *placed.marks.get(&MarkKey::Old(old))?;
        let function = *self
            .moved
            .get(&program.functions[program.function_at(old)?].entry)?;
        let parts =
            (0..placed.functions[function].addresses.len()).map(|part| PartRef { function, part });
        let part = parts
            .filter(|&it| placed.part(it).0 <= new)
            .max_by_key(|&it| placed.part(it).0)?;
        Some(raw(
            symbol,
            new,
            0,
            SymbolSection(self.table.of_part(part) as u16),
        ))
    }

    /// `None` if the symbol's section is gone.
    fn in_place(&self, symbol: &Symbol<'_>) -> Option<RawSymbol> {
        let (address, section) = match symbol.home {
            Home::Special(section) => (None, section),
            Home::Section(index) => {
                let section = self
                    .contents
                    .program
                    .image
                    .file
                    .sections
                    .get(index)
                    .filter(|section| section.is_loaded());
                let is_displaced = section
                    .is_some_and(|section| self.headroom.moved(section.span.start).is_some());
                (
                    self.headroom.moved(symbol.address).filter(|_| is_displaced),
                    SymbolSection(self.table.renumber(index)? as u16),
                )
            }
        };
        Some(raw(
            symbol,
            address.unwrap_or(symbol.address.unmoved()),
            symbol.size,
            section,
        ))
    }
}

fn raw(symbol: &Symbol<'_>, address: OutAddr, size: u64, section: SymbolSection) -> RawSymbol {
    RawSymbol {
        st_name: U32::new(LE, symbol.name_offset),
        st_info: SymbolInfo::new(symbol.binding, symbol.kind),
        st_other: symbol.other,
        st_shndx: U16::new(LE, section),
        st_value: U64::new(LE, address.0),
        st_size: U64::new(LE, size),
    }
}
