//! What instrumenting did.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

use super::unaccounted;
use super::wording::{counted, examples};
use crate::recover::{FunctionIndex, Program, Skip};

/// What instrumenting did. `Display` gives it in a few lines.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstrumentSummary {
    /// The functions that got counters.
    pub instrumented: usize,
    /// The others. They run as before, and no profile will name them.
    pub skipped: Vec<Uncounted>,
    /// The share of the input's code that no function accounts for, and that is not counted.
    pub unaccounted_percent: f64,
    /// How many counters there are.
    pub counters: u64,
    /// The file that runs add to, unless `RESTITCH_COUNTS` names another.
    pub counts_file: String,
    /// The input's size in bytes.
    pub size_before: u64,
    /// The output's size in bytes.
    pub size_after: u64,
    /// What may need attention.
    pub warnings: Vec<String>,
}

/// A function that got no counters.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Uncounted {
    /// Its name.
    pub function: String,
    /// Why, in words that may change from one release to the next.
    pub reason: String,
}

impl InstrumentSummary {
    pub(crate) fn new(
        program: &Program<'_>,
        instrumented: usize,
        skipped: &[(FunctionIndex, Skip)],
        counts_file: &Path,
    ) -> Self {
        let skipped = skipped.iter().filter(|(_, why)| *why != Skip::OldBody);
        let uncounted = |&(function, reason): &(FunctionIndex, Skip)| Uncounted {
            function: program.name(function).into(),
            reason: reason.to_string(),
        };
        Self {
            instrumented,
            skipped: skipped.map(uncounted).collect(),
            unaccounted_percent: unaccounted::unaccounted_percent(program),
            counters: 0,
            counts_file: counts_file.display().to_string(),
            size_before: program.image.file.data.len() as u64,
            size_after: 0,
            warnings: Vec::new(),
        }
    }

    /// A line for each reason, the commonest first, with a few of its functions.
    pub(crate) fn skips_by_reason(&self) -> Vec<String> {
        let mut groups: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for Uncounted { function, reason } in &self.skipped {
            groups.entry(reason).or_default().push(function);
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        let line = |(reason, names): (&str, Vec<&str>)| {
            format!(
                "cannot count {}{} as {reason}: {}",
                counted(names.len(), "function"),
                if names.len() > 1 { ", each" } else { "" },
                examples(names)
            )
        };
        groups.into_iter().map(line).collect()
    }
}

impl fmt::Display for InstrumentSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "instrumented {} of {}, with {}",
            HumanCount(self.instrumented as u64),
            counted(self.instrumented + self.skipped.len(), "function"),
            counted(self.counters as usize, "counter")
        )?;
        let unseen = unaccounted::describe(self.unaccounted_percent);
        for line in self.skips_by_reason().iter().chain(&unseen) {
            writeln!(f, "{line}")?;
        }
        let [before, after] = [self.size_before, self.size_after].map(BinaryBytes);
        writeln!(f, "size: {before} -> {after}")?;
        writeln!(
            f,
            "runs add to {}, or to $RESTITCH_COUNTS",
            self.counts_file
        )
    }
}
