//! The `rewrite` job for a set of files, each with its own profile.

use std::collections::BTreeSet;
use std::path::Path;

use super::check::refuse_warnings;
use super::search::Found;
use super::set::{Member, Set};
use super::{Checked, IdleSkips, Job, LeftAlone, RewriteOptions};
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::format::profile::Profile;
use crate::job::input::Input;
use crate::recover::Program;
use crate::report::{FileSummary, Files, Remarks, RewriteSummary, Row};

/// `read` reads a profile for the binary with this build id.
pub(crate) fn rewrite_set(
    set: &Set,
    profiles: &Path,
    read: impl Fn(&Path, Option<&str>) -> Result<Profile> + Sync,
    options: &RewriteOptions,
    timings: &mut Timings,
) -> Result<Files<RewriteSummary>> {
    let mut remarks = Remarks {
        warnings: unused_profiles(set, profiles)?,
        ..Remarks::default()
    };
    refuse_warnings(&remarks.warnings, options)?;
    let mut idle_skips = IdleSkips::default();
    let mut rewrite = |member: &Member, path: &Path| -> Result<Checked> {
        let input = Input::open(&member.path, options.debug_file.as_deref())?;
        let file = input.parse(options.keep_appended)?;
        let load = || {
            rayon::join(
                || read(path, file.build_id_text().as_deref()),
                || Program::load(&file),
            )
        };
        let (profile, program) = timings.phase("load", load);
        let (profile, program) = (profile?, program?);
        idle_skips.note(&options.skip, &program);
        let job = Job {
            input: &input.mapped,
            program: &program,
            output: &member.output,
            access: &member.access,
            options,
        };
        let checked = job.run(&profile, &LeftAlone::new(), timings)?;
        if set.is_single() {
            // The process ends with this job, so freeing these would only cost time.
            std::mem::forget((profile, program));
        }
        Ok(checked)
    };
    let (mut builds, mut results) = (Vec::new(), Vec::new());
    for member in &set.members {
        let path = set.profile_of(member, profiles);
        let build = (set.is_single() || path.exists()).then(|| rewrite(member, &path));
        let build = build.transpose().map_err(set.blame(member))?;
        results
            .push((build.as_ref().map(|it| it.summary.clone())).ok_or("it has no profile".into()));
        builds.push(build);
    }
    idle_skips.report(options, &mut remarks)?;
    set.deliver(builds, Vec::new())?;
    Ok(set.summarise(results, remarks))
}

/// A warning for each, or an error if that is all of them.
fn unused_profiles(set: &Set, folder: &Path) -> Result<Vec<String>> {
    if set.is_single() {
        return Ok(Vec::new());
    }
    let wanted = BTreeSet::from_iter(set.members.iter().map(|it| set.profile_of(it, folder)));
    if !wanted.iter().any(|it| it.exists()) {
        return Err(Error::Mismatch(format!(
            "several files need a folder of profiles, as `optimize --save-profile` makes it for the \
             same arguments; there is no {}",
            set.profile_of(&set.members[0], folder).display()
        )));
    }
    let mut unused = Found::below(folder, None)?.others;
    unused.retain(|it| it.extension().is_some_and(|it| it == "profile") && !wanted.contains(it));
    unused.sort();
    let warn = |it: &std::path::PathBuf| format!("{} is for none of the inputs", it.display());
    Ok(unused.iter().map(warn).collect())
}

impl Set {
    /// There is a result for each member, or the reason why it stays as it is.
    pub(crate) fn summarise<T: FileSummary>(
        &self,
        mut results: Vec<Result<T, String>>,
        remarks: Remarks,
    ) -> Files<T> {
        if self.is_single()
            && let Some(Ok(only)) = results.pop()
        {
            return Files::one(only, remarks);
        }
        let row = |(member, result): (&Member, Result<T, String>)| Row {
            input: member.path.display().to_string(),
            output: member.output.display().to_string(),
            unchanged: result.as_ref().err().cloned(),
            summary: result.ok(),
        };
        let files = self.members.iter().zip(results).map(row).collect();
        Files::Set { files, remarks }
    }
}
