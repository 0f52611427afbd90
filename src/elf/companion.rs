//! A separate debug file, as `objcopy --only-keep-debug` makes it.
//!
//! It has the program's section headers without their contents, the symbol table and the DWARF.
//! The program names it in `.gnu_debuglink`, with a checksum, and both have the same build id.

use std::path::Path;

use object::elf;

use super::{Elf, MappedFile, Section};
use crate::error::{Error, Result};

pub(crate) const DEBUG_LINK: &str = ".gnu_debuglink";

impl<'data> Elf<'data> {
    /// Parses a file whose symbols and debug information may be in `companion`.
    pub(crate) fn parse_with(
        mapped: &'data MappedFile,
        companion: Option<&'data MappedFile>,
    ) -> Result<Self> {
        let mut file = Self::open(mapped)?;
        if let Some(companion) = companion {
            file.attach_companion(companion.bytes(), &companion.path)?;
        }
        Ok(file)
    }

    fn attach_companion(&mut self, data: &'data [u8], path: &Path) -> Result<()> {
        let mismatch = |why: &str| {
            Error::Mismatch(format!(
                "{} is not the input's debug file: {why}",
                path.display()
            ))
        };
        let companion = Self::parse_sections(data).map_err(|error| mismatch(&error.to_string()))?;
        let checksum = self
            .section(DEBUG_LINK)
            .and_then(|link| link.bytes.last_chunk());
        match (self.build_id(), companion.build_id(), checksum) {
            (Some(own), Some(other), _) if own == other => {}
            (Some(_), Some(_), _) => return Err(mismatch("their build ids differ")),
            (.., Some(&checksum)) => {
                let mut actual = flate2::Crc::new();
                actual.update(data);
                if actual.sum() != u32::from_le_bytes(checksum) {
                    return Err(mismatch("its checksum is not the one in .gnu_debuglink"));
                }
            }
            _ => {}
        }
        let mut code = self.sections.iter().filter(|section| section.is_code());
        if code.any(|section| companion.counterpart(section).is_none()) {
            return Err(mismatch("their code sections differ"));
        }
        self.companion = Some(Box::new(companion));
        Ok(())
    }

    /// The loaded section that is the same as one of another file.
    pub(super) fn counterpart(&self, other: &Section<'_>) -> Option<&Section<'data>> {
        let is_same = |own: &&Section<'_>| {
            own.is_loaded() && own.span == other.span && own.name == other.name
        };
        self.sections.iter().find(is_same)
    }

    /// The file that has the debug information.
    pub(crate) fn debug_holder(&self) -> &Self {
        self.companion.as_deref().unwrap_or(self)
    }

    /// The companion, if it has a symbol table and this file has none.
    pub(crate) fn symbols_holder(&self) -> Option<&Self> {
        let has_symbols = |file: &Self| {
            file.sections
                .iter()
                .any(|section| section.kind == elf::SHT_SYMTAB)
        };
        self.companion
            .as_deref()
            .filter(|companion| has_symbols(companion) && !has_symbols(self))
    }
}
