//! The `--skip` patterns that protect nothing in any file of a job.

use super::RewriteOptions;
use super::check::refuse_warnings;
use crate::base::error::Result;
use crate::job::skip_list::SkipList;
use crate::recover::Program;
use crate::report::Remarks;

/// The warnings that hold for every program so far.
#[derive(Default)]
pub(crate) struct IdleSkips(Option<Vec<String>>);

impl IdleSkips {
    pub(crate) fn note(&mut self, patterns: &[String], program: &Program<'_>) {
        let mut idle = Vec::from_iter(SkipList::new(patterns).idle_patterns(program));
        idle.retain(|it| self.0.as_ref().is_none_or(|so_far| so_far.contains(it)));
        self.0 = Some(idle);
    }

    pub(crate) fn report(&self, options: &RewriteOptions, remarks: &mut Remarks) -> Result<()> {
        let warnings = self.0.as_deref().unwrap_or_default();
        remarks.warnings.extend_from_slice(warnings);
        refuse_warnings(warnings, options)
    }
}
