//! A separate debug file, as `objcopy --only-keep-debug` makes it.
//!
//! It has the program's section headers without their contents, the symbol table and the DWARF.
//! The program names it in `.gnu_debuglink`, with a checksum, and both have the same build id.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::elf;

use super::{Elf, MappedFile, Section};
use crate::base::error::{Error, Result};

pub(crate) const DEBUG_LINK: &str = ".gnu_debuglink";

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// The debug file of a binary that has no DWARF of its own, if it lies where gdb would look.
pub(crate) fn find_debug_file(binary: &Path) -> Option<PathBuf> {
    let mapped = MappedFile::open(binary).ok()?;
    let file = Elf::open(&mapped).ok()?;
    if file.section(".debug_info").is_some() {
        return None;
    }
    let (binary, system) = (binary.canonicalize().ok()?, Path::new(SYSTEM_FOLDER));
    let by_id = file.build_id_text().and_then(|id| {
        let (folder, rest) = id.split_at_checked(2)?;
        Some(system.join(format!(".build-id/{folder}/{rest}.debug")))
    });
    let link = file.section(DEBUG_LINK);
    let name = link.and_then(|link| link.bytes.split(|&byte| byte == 0).next());
    let name = name.and_then(|name| Path::new(OsStr::from_bytes(name)).file_name());
    let folder = binary.parent()?;
    let mirror = system.join(folder.strip_prefix("/").ok()?);
    let folders = [folder.to_owned(), folder.join(".debug"), mirror];
    let by_name = folders.into_iter().filter_map(|it| Some(it.join(name?)));
    by_id.into_iter().chain(by_name).find(|path| {
        path.canonicalize().is_ok_and(|it| it != binary)
            && MappedFile::open(path).is_ok_and(|it| Elf::parse_with(&mapped, Some(&it)).is_ok())
    })
}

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
