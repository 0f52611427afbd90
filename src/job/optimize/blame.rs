//! Finding, by halving, the functions whose move makes the user's command behave differently.

use super::subject::{Layout, Subject};
use super::trial::Trial;
use crate::base::error::{Error, Result};
use crate::base::timings::Timings;
use crate::job::rewrite::Checked;
use crate::recover::FunctionIndex;

/// With more, the program most likely looks at its file as a whole.
const MAX_AT_FAULT: usize = 8;
const REASON: &str = "the command behaves differently when it moves";

/// A build of each subject that does what the input does.
pub(super) struct Passed {
    pub(super) builds: Vec<Checked>,
    pub(super) version: usize,
    pub(super) warning: Option<String>,
}

/// Leaves functions alone until the builds pass.
pub(super) fn until_alike(
    trial: &mut Trial<'_>,
    subjects: &mut [Subject<'_, '_>],
    layouts: &[Layout],
    timings: &mut Timings,
) -> Result<Passed> {
    let (mut names, mut symptom) = (Vec::new(), String::new());
    loop {
        let builds = subjects
            .iter()
            .zip(layouts)
            .map(|(it, layout)| it.build(&layout.profile, timings));
        let builds: Vec<_> = builds.collect::<Result<_>>()?;
        let version = trial.add(&builds)?;
        let Err(difference) = timings.phase("check by running", || trial.check(version))? else {
            let warning = (!names.is_empty()).then(|| {
                format!(
                    "some functions were left alone, and `rewrite` will need: {}\n  when they move, the command {symptom}",
                    names.join(" ")
                )
            });
            return match warning {
                Some(warning) if subjects[0].job.options.strict => Err(Error::CheckFailed(
                    format!("--strict allows no warnings:\n  {warning}"),
                )),
                warning => Ok(Passed {
                    builds,
                    version,
                    warning,
                }),
            };
        };
        trial.remove(version);
        let moved = (builds.into_iter().enumerate())
            .flat_map(|(subject, build)| build.moved.into_iter().map(move |it| (subject, it)));
        let moved = Vec::from_iter(moved);
        if moved.is_empty() || names.len() == MAX_AT_FAULT {
            return Err(Error::CheckFailed(format!(
                "nothing was written: even with {} functions left alone, the command {difference}",
                names.len()
            )));
        }

        let compared_output = trial.compares_output();
        let (subject, function) = first_at_fault(trial, subjects, layouts, &moved, timings)?;
        if compared_output && !trial.compares_output() {
            // The input's own output has turned out to vary, so the blame may be false.
            subjects.iter_mut().for_each(|it| it.left_alone.clear());
            names.clear();
            continue;
        }
        if names.is_empty() {
            symptom = difference;
        }
        names.push(format!(
            "--skip {}",
            subjects[subject].job.program.name(function)
        ));
        subjects[subject].left_alone.insert(function, REASON);
    }
}

/// Moving none of the functions passes and moving all fails, so somewhere one more makes it fail.
/// That holds even if it takes several together.
fn first_at_fault(
    trial: &mut Trial<'_>,
    subjects: &[Subject<'_, '_>],
    layouts: &[Layout],
    moved: &[(usize, FunctionIndex)],
    timings: &mut Timings,
) -> Result<(usize, FunctionIndex)> {
    let (mut passes, mut fails) = (0, moved.len());
    while fails - passes > 1 {
        let count = passes.midpoint(fails);
        let build = |(index, subject): (usize, &Subject<'_, '_>)| {
            let mut left_alone = subject.left_alone.clone();
            let staying = moved[count..].iter().filter(|it| it.0 == index);
            left_alone.extend(staying.map(|it| (it.1, REASON)));
            subject.build_without_gates(&layouts[index].profile, &left_alone, timings)
        };
        let builds: Vec<_> = subjects
            .iter()
            .enumerate()
            .map(build)
            .collect::<Result<_>>()?;
        let version = trial.add(&builds)?;
        match timings.phase("search for the fault", || trial.check(version))? {
            Ok(_) => passes = count,
            Err(_) => fails = count,
        }
        trial.remove(version);
    }
    Ok(moved[passes])
}
