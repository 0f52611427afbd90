//! Code that is known to have run, and yet has no counts. The profile's weight leaves it out.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::function::Measured;
use crate::base::error::Result;
use crate::profiling::measure::counters::{Tally, check_misfits};
use crate::profiling::measure::{Evidence, LeftOut, Measurements, saturating_sum, weight};
use crate::recover::{FunctionIndex, Program};

/// A function that ran and has no part in the profile.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Unmeasured {
    /// Its name.
    pub function: String,
    /// How often measured code called it. Calls from elsewhere are not known.
    pub calls: u64,
}

#[derive(Default)]
pub(crate) struct Unseen {
    /// The most called first.
    pub(crate) functions: Vec<Unmeasured>,
    /// Their share of the measured calls within the file.
    pub(crate) calls_percent: f64,
    pub(crate) warnings: Vec<String>,
}

impl Unseen {
    pub(super) fn find(
        program: &Program,
        sources: &[Measurements],
        measured: &[&Measured],
        left_out: &[(FunctionIndex, LeftOut)],
    ) -> Result<Self> {
        let mut is_measured = vec![false; program.functions.len()];
        measured
            .iter()
            .for_each(|it| is_measured[it.function] = true);
        let mut unseen: BTreeMap<_, u64> = left_out.iter().map(|it| (it.0, 0)).collect();
        // Where only samples were taken, most functions that ran briefly have none.
        let is_exact = sources.iter().all(|it| it.evidence == Evidence::Exact);
        let calls = || measured.iter().flat_map(|function| &function.calls);
        for call in calls().filter(|call| !is_measured[call.callee]) {
            if is_exact || unseen.contains_key(&call.callee) {
                let total = unseen.entry(call.callee).or_default();
                *total = total.saturating_add(call.count);
            }
        }
        let own_calls = saturating_sum(unseen.values().copied());
        let all_calls = saturating_sum(calls().map(|call| call.count));
        let describe = |(function, calls)| Unmeasured {
            function: program.name(function).into(),
            calls,
        };
        let mut functions: Vec<_> = unseen.into_iter().map(describe).collect();
        functions.sort_by_key(|function| Reverse(function.calls));

        let misfits = left_out.iter().filter_map(|(function, why)| match why {
            LeftOut::Misfit(file) => Some((function, file)),
            LeftOut::Unmovable => None,
        });
        let mut warnings = Vec::new();
        if let Some((_, file)) = misfits.clone().next() {
            let counts_of = |(function, _)| {
                sources
                    .iter()
                    .flat_map(move |it| it.functions.get(function))
            };
            let all = Tally::of(sources.iter().flat_map(|it| it.functions.values()));
            warnings.extend(check_misfits(
                program,
                file,
                Tally::of(misfits.flat_map(counts_of)),
                all,
            )?);
        }
        Ok(Self {
            functions,
            calls_percent: 100.0 * weight(own_calls) / weight(all_calls.max(1)),
            warnings,
        })
    }
}
