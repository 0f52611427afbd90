//! The static and the dynamic symbol table.

use object::elf::{self, SectionType, SymbolBind, SymbolOther, SymbolType};

use super::{Elf, LE};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};

/// Appended to the name of a body that a rewrite has left behind.
pub(crate) const OLD_BODY_SUFFIX: &str = ".__old";
/// LLVM gives such a name to a place inside a function that prefetches aim at.
pub(crate) const PREFETCH_TARGET_PREFIX: &str = "__llvm_prefetch_target_";

/// What a function without a symbol is called.
pub(crate) fn name_by_address(entry: Addr) -> String {
    format!("fn_{:x}", entry.0)
}

/// The address in a name of that form.
pub(crate) fn address_in_name(name: &str) -> Option<Addr> {
    u64::from_str_radix(name.strip_prefix("fn_")?, 16)
        .ok()
        .map(Addr)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Symbol<'data> {
    pub(crate) name: &'data [u8],
    /// Where the name starts in the string table.
    pub(crate) name_offset: u32,
    pub(crate) address: Addr,
    pub(crate) size: u64,
    pub(crate) kind: SymbolType,
    pub(crate) binding: SymbolBind,
    pub(crate) other: SymbolOther,
    pub(crate) home: Home,
}

/// Where a symbol is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    Section(usize),
    /// Undefined, absolute or common.
    Special(elf::SymbolSection),
}

impl Symbol<'_> {
    pub(crate) fn span(&self) -> Span {
        Span::sized(self.address, self.size)
    }

    pub(crate) fn is_function(&self) -> bool {
        matches!(self.kind, elf::STT_FUNC | elf::STT_GNU_IFUNC)
    }

    /// Whether its value is an address in the file.
    pub(crate) fn is_defined(&self) -> bool {
        matches!(self.home, Home::Section(_)) && self.kind != elf::STT_TLS
    }
}

/// Reads `SHT_SYMTAB` or `SHT_DYNSYM`, null symbol included. Empty if the table is absent.
pub(crate) fn read<'data>(file: &Elf<'data>, table: SectionType) -> Result<Vec<Symbol<'data>>> {
    if let (Some(companion), elf::SHT_SYMTAB) = (file.symbols_holder(), table) {
        return read_from(companion, file);
    }
    let read_all = || -> object::Result<_> {
        let table = file.raw_sections.symbols(LE, file.data, table)?;
        let mut symbols = Vec::with_capacity(table.len());
        for (index, raw) in table.enumerate() {
            symbols.push(Symbol {
                name: table.symbol_name(LE, raw)?,
                name_offset: raw.st_name.get(LE),
                address: Addr(raw.st_value.get(LE)),
                size: raw.st_size.get(LE),
                kind: raw.st_type(),
                binding: raw.st_bind(),
                other: raw.st_other,
                home: match table.symbol_section(LE, raw, index)? {
                    Some(section) => Home::Section(section.0),
                    None => Home::Special(raw.st_shndx.get(LE)),
                },
            });
        }
        Ok(symbols)
    };
    read_all().map_err(Error::malformed("symbol table"))
}

/// The symbols that `holder` keeps for `file`, with the numbers that their sections have in `file`.
pub(crate) fn read_from<'data>(holder: &Elf<'data>, file: &Elf<'_>) -> Result<Vec<Symbol<'data>>> {
    let own_index = |section| file.counterpart(section).map_or(usize::MAX, |it| it.index);
    let own_indices: Vec<usize> = holder.sections.iter().map(own_index).collect();
    let mut symbols = read(holder, elf::SHT_SYMTAB)?;
    for symbol in &mut symbols {
        if let Home::Section(index) = &mut symbol.home {
            *index = own_indices.get(*index).copied().unwrap_or(usize::MAX);
        }
    }
    Ok(symbols)
}

impl Symbol<'_> {
    pub(crate) fn is_prefetch_target(&self) -> bool {
        self.kind == elf::STT_NOTYPE && self.name.starts_with(PREFETCH_TARGET_PREFIX.as_bytes())
    }
}
