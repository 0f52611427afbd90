//! What a job tells the back end.

use std::path::Path;

use super::debug::{Coverage, DebugInfo};
use super::output::{self, Access, SectionStyle};
use crate::base::error::Result;
use crate::base::ids::OutAddr;
use crate::recover::{FunctionIndex, Surveyed};

pub(crate) struct Request<'a, 'data> {
    pub(crate) program: &'a Surveyed<'data>,
    pub(crate) input: &'a Path,
    pub(crate) output: &'a Path,
    pub(crate) access: &'a Access,
    /// These keep every byte.
    pub(crate) is_left_alone: &'a (dyn Fn(FunctionIndex) -> bool + Sync),
    pub(crate) sections: SectionStyle,
    pub(crate) debug_info: DebugInfo,
    /// Where the program's companion was read from.
    pub(crate) debug_file: Option<&'a Path>,
    /// Whether an input with no symbol table gives an output with none.
    pub(crate) stays_stripped: bool,
    pub(crate) suits_huge_pages: bool,
    #[cfg(test)]
    pub(crate) faults: Faults<'a>,
}

/// The points at which tests spoil a build. The later stages go on in good faith.
#[cfg(test)]
#[derive(Clone, Copy)]
pub(crate) struct Faults<'a> {
    pub(crate) plan: &'a (dyn Fn(&mut crate::plan::FunctionPlan<'_>) + Sync),
    pub(crate) redirects: &'a (dyn Fn(&mut super::redirect::Redirects) + Sync),
}

#[cfg(test)]
impl Faults<'_> {
    pub(crate) const NONE: Self = Self {
        plan: &|_| (),
        redirects: &|_| (),
    };
}

impl Request<'_, '_> {
    pub(super) fn coverage(&self) -> Coverage {
        match self.debug_info {
            DebugInfo::Update => Coverage::of(self.program.image.file),
            DebugInfo::Strip => Coverage::none(),
        }
    }

    pub(super) fn text_start(&self) -> Result<OutAddr> {
        match self.suits_huge_pages {
            true => output::first_address_for_huge_pages(self.program),
            false => Ok(output::first_free_address(self.program.image.file)),
        }
    }

    /// Whether the input itself is the right output if nothing moves.
    pub(super) fn can_be_copied(&self) -> bool {
        // These go by the program's name.
        let has_side_file =
            self.debug_file.is_some() || self.input.with_added_extension("dwp").exists();
        self.debug_info == DebugInfo::Update && !has_side_file
    }
}
