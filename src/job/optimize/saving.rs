//! `--save-profile`: a file for one input, and a folder for a set.

use super::Request;
use super::subject::{Layout, Subject};
use crate::backend::output::{self, Access, Staged};
use crate::base::error::Result;
use crate::job::rewrite::Set;
use crate::report::Remarks;

pub(super) fn check_writable(set: &Set, request: &Request<'_>) -> Result<()> {
    let Some(option) = request.save_profile else {
        return Ok(());
    };
    set.members.iter().try_for_each(|member| {
        let path = set.profile_of(member, option);
        if path == option {
            output::require_folder(&path)?;
        }
        Staged::write_with_folder(&path, &Access::for_data(&member.path, &[])?, |_| Ok(()))
            .map(drop)
    })
}

pub(super) fn stage(
    request: &Request<'_>,
    subjects: &[Subject<'_, '_>],
    layouts: &[Layout],
) -> Result<Vec<Staged>> {
    let Some(option) = request.save_profile else {
        return Ok(Vec::new());
    };
    let stage = |(subject, layout): (&Subject<'_, '_>, &Layout)| {
        let member = &subject.set.members[subject.counting.member];
        let names_from = Vec::from_iter(request.options.debug_file.as_deref());
        let access = Access::for_data(&member.path, &names_from)?;
        let path = subject.set.profile_of(member, option);
        Staged::write_with_folder(&path, &access, |out| layout.profile.write_as(&path, out))
    };
    subjects.iter().zip(layouts).map(stage).collect()
}

pub(super) fn save(
    request: &Request<'_>,
    subjects: &[Subject<'_, '_>],
    layouts: &[Layout],
) -> Result<()> {
    Staged::commit_all(stage(request, subjects, layouts)?, || ())
}

pub(super) fn describe(
    set: &Set,
    request: &Request<'_>,
    subjects: &[Subject<'_, '_>],
    remarks: &mut Remarks,
) {
    let Some(option) = request.save_profile else {
        return;
    };
    // Without a map the ids are offsets, which Clang would take for its own numbers.
    let has_maps = subjects.iter().all(|it| !it.job.program.records.is_empty());
    remarks.notes.push(format!(
        "saved {} for `restitch rewrite --profile`{}",
        option.display(),
        if has_maps && option.extension().is_none_or(|it| it != "gz") {
            " or Clang's -fbasic-block-sections=list="
        } else {
            ""
        }
    ));
    for (index, member) in set.members.iter().enumerate() {
        let path = set.profile_of(member, option);
        if path.exists() && subjects.iter().all(|it| it.counting.member != index) {
            remarks.warnings.push(format!(
                "{} is from an earlier training, and `rewrite` will apply it too",
                path.display()
            ));
        }
    }
}
