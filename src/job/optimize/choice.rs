//! Which builds `optimize` puts in place: the first ones, or those that timing has chosen.

use super::blame::Passed;
use super::race::Limits;
use super::subject::{Layout, Subject};
use super::trial::{INPUT, Trial};
use super::tune::tune;
use crate::base::error::Result;
use crate::base::timings::Timings;
use crate::job::rewrite::Checked;
use crate::profiling::layout::ProfileOptions;
use crate::report::{Comparison, Remarks, Tuning, Verdict};

#[derive(Clone, Copy)]
pub(crate) enum Timing {
    Measure(Limits),
    Tune(Limits),
}

/// A layout and a build for each subject.
pub(super) struct Chosen {
    pub(super) layouts: Vec<Layout>,
    pub(super) builds: Vec<Checked>,
    pub(super) measured: Option<Comparison>,
    pub(super) tuned: Option<Tuning>,
}

impl Chosen {
    pub(super) fn built(
        subjects: &[Subject<'_, '_>],
        layouts: Vec<Layout>,
        timings: &mut Timings,
    ) -> Result<Self> {
        let builds =
            (subjects.iter().zip(&layouts)).map(|(it, layout)| it.build(&layout.profile, timings));
        Ok(Self {
            builds: builds.collect::<Result<_>>()?,
            layouts,
            measured: None,
            tuned: None,
        })
    }

    pub(super) fn timed(
        trial: &mut Trial<'_>,
        subjects: &[Subject<'_, '_>],
        (layouts, mut passed): (Vec<Layout>, Passed),
        (options, timing): (&ProfileOptions, Timing),
        remarks: &mut Remarks,
        timings: &mut Timings,
    ) -> Result<Self> {
        remarks.warnings.extend(passed.warning.take());
        let (layouts, builds, measured, tuned) = match timing {
            Timing::Measure(limits) => {
                let time = || trial.time(&[INPUT, passed.version], limits);
                let measured = timings.phase("measure", time)?.comparison(1);
                if measured.verdict == Verdict::Slower {
                    let warning =
                        "the output is slower than the input; --tune looks for one that is not";
                    remarks.warnings.push(warning.into());
                }
                (layouts, passed.builds, measured, None)
            }
            Timing::Tune(limits) => {
                let (best, measured, tuning) = tune(
                    trial,
                    subjects,
                    (layouts, passed),
                    (options, limits),
                    timings,
                )?;
                (best.layouts, best.builds, measured, Some(tuning))
            }
        };
        let printed = match trial.compares_output() {
            true => " and prints as with the input",
            false => "; what it prints varies, so that was not compared",
        };
        (remarks.notes).push(format!("checked by running: the command succeeds{printed}"));
        Ok(Self {
            layouts,
            builds,
            measured: Some(measured),
            tuned,
        })
    }
}
