//! An input as jobs open it: with its separate debug file, and refused early if it cannot be changed.

use std::path::Path;

use crate::backend::output;
use crate::base::error::Result;
use crate::format::elf::{Elf, MappedFile};

pub(crate) struct Input {
    pub(crate) mapped: MappedFile,
    companion: Option<MappedFile>,
}

impl Input {
    pub(crate) fn open(path: &Path, debug_file: Option<&Path>) -> Result<Self> {
        Self::open_by(MappedFile::open, path, debug_file)
    }

    pub(crate) fn open_by(
        open: impl Fn(&Path) -> Result<MappedFile>,
        path: &Path,
        debug_file: Option<&Path>,
    ) -> Result<Self> {
        Ok(Self {
            mapped: open(path)?,
            companion: debug_file.map(open).transpose()?,
        })
    }

    pub(crate) fn parse(&self, keeps_appended: bool) -> Result<Elf<'_>> {
        let file = Elf::parse_with(&self.mapped, self.companion.as_ref())?;
        output::refuse_appended_data(&file, keeps_appended)?;
        Ok(file)
    }
}
