//! A file that ran in the training, from its counts to any number of builds.

use std::path::Path;

use super::Request;
use super::training::{Counting, hash};
use crate::base::error::Result;
use crate::base::timings::Timings;
use crate::format::elf::MappedFile;
use crate::format::profile::Profile;
use crate::job::input::Input;
use crate::job::make_profile::profile_program;
use crate::job::rewrite::{Checked, Job, LeftAlone, RewriteOptions, Set, changed_input};
use crate::profiling::layout::ProfileOptions;
use crate::profiling::measure::Measurements;
use crate::report::{LayoutSummary, RewriteSummary};

pub(super) struct Subject<'a, 'data> {
    pub(super) set: &'a Set,
    pub(super) counting: &'a Counting,
    pub(super) job: Job<'a, 'data>,
    /// Kept only for `--tune`.
    pub(super) measurements: Option<Measurements>,
    /// What running its builds has shown to be at fault.
    pub(super) left_alone: LeftAlone,
}

pub(super) struct Layout {
    pub(super) profile: Profile,
    pub(super) summary: LayoutSummary,
}

/// Opens a file once more after the training, which may have built it again.
pub(super) fn reopen(request: &Request<'_>, path: &Path, then: &Counting) -> Result<Input> {
    let open = |path: &Path| match request.timing {
        _ if !path.exists() => Err(changed_input(path, None)),
        None => MappedFile::open(path),
        // The command will run again while this is read.
        Some(_) => MappedFile::snapshot(path),
    };
    let input = Input::open_by(open, path, request.options.debug_file.as_deref())?;
    match hash(&input.mapped) == then.hash {
        true => Ok(input),
        false => Err(changed_input(path, None)),
    }
}

impl Subject<'_, '_> {
    /// With `--max-growth`, the most valuable code that fits. If none does, all, so that the gate fails.
    pub(super) fn lay_out(
        &self,
        measurements: Measurements,
        options: &ProfileOptions,
        timings: &mut Timings,
    ) -> Result<Layout> {
        const HALVINGS: usize = 10;
        let Some(most) = self.job.options.max_growth else {
            return self.lay_out_as_asked(measurements, options, timings);
        };
        let unbounded = ProfileOptions {
            code_budget: Some(u64::MAX),
            ..options.clone()
        };
        let mut best = self.lay_out_as_asked(measurements.clone(), &unbounded, timings)?;
        let whole = self.sizes(&best, timings)?;
        if whole.growth_percent() <= most {
            return Ok(best);
        }
        let (mut low, mut high) = (0u64, whole.size_after.saturating_sub(whole.size_before));
        for _ in 0..HALVINGS {
            let budget = low.midpoint(high);
            let options = ProfileOptions {
                code_budget: Some(budget),
                ..options.clone()
            };
            let layout = self.lay_out_as_asked(measurements.clone(), &options, timings)?;
            match self.sizes(&layout, timings)? {
                it if it.growth_percent() > most => high = budget,
                it if it.rewritten == 0 => low = budget,
                _ => (low, best) = (budget, layout),
            }
        }
        Ok(best)
    }

    fn sizes(&self, layout: &Layout, timings: &mut Timings) -> Result<RewriteSummary> {
        let options = &RewriteOptions {
            verify: false,
            ..self.without_gates()
        };
        let job = Job {
            options,
            ..self.job
        };
        Ok(self
            .named_in(job.run(&layout.profile, &self.left_alone, timings))?
            .summary)
    }

    fn without_gates(&self) -> RewriteOptions {
        RewriteOptions {
            strict: false,
            min_applied: None,
            max_growth: None,
            ..self.job.options.clone()
        }
    }

    fn lay_out_as_asked(
        &self,
        measurements: Measurements,
        options: &ProfileOptions,
        timings: &mut Timings,
    ) -> Result<Layout> {
        let made = profile_program(self.job.program, vec![measurements], options, timings);
        let (profile, summary) = self.named_in(made)?;
        Ok(Layout { profile, summary })
    }

    pub(super) fn build(&self, profile: &Profile, timings: &mut Timings) -> Result<Checked> {
        self.named_in(self.job.run(profile, &self.left_alone, timings))
    }

    /// For a build that is meant to apply only a part of the profile.
    pub(super) fn build_without_gates(
        &self,
        profile: &Profile,
        left_alone: &LeftAlone,
        timings: &mut Timings,
    ) -> Result<Checked> {
        let options = &self.without_gates();
        self.named_in(
            Job {
                options,
                ..self.job
            }
            .run(profile, left_alone, timings),
        )
    }

    fn named_in<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(self.set.blame(&self.set.members[self.counting.member]))
    }
}
