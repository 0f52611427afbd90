//! The one way in which tests run `restitch rewrite`, so that every output is also verified.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::poison::poison;
use super::{Dump, Function, Outcome, Run, dump, random_extended_profile, write_program};

/// `restitch rewrite --json`. Add fields as tests come to need them.
#[derive(Deserialize, Debug)]
pub struct Report {
    pub rewritten: usize,
    pub skipped: Vec<Skip>,
    pub clones: usize,
    pub parts: usize,
    pub warnings: Vec<String>,
    pub applied_percent: f64,
    pub stale: Option<Staleness>,
}

#[derive(Deserialize, Debug)]
pub struct Staleness {
    pub exact_percent: f64,
    pub loose_percent: f64,
    pub lost_percent: f64,
    pub changed_functions: usize,
    pub renamed_functions: usize,
}

#[derive(Deserialize, Debug)]
pub struct Skip {
    pub function: String,
    pub reason: String,
}

/// Runs a rewrite that may fail, and verifies the output if it does not. The profile is saved as `OUTPUT.profile`.
#[track_caller]
pub fn try_rewrite(
    input: &Path,
    profile: impl AsRef<[u8]>,
    output: &Path,
    options: &[&str],
) -> Outcome {
    let profile_path = output.with_added_extension("profile");
    fs::write(&profile_path, profile).unwrap();
    let mut command = restitch!["rewrite", input, "--profile", profile_path, "-o", output];
    let original = if input == output {
        let copy = input.with_added_extension("original");
        fs::copy(input, &copy).unwrap();
        copy
    } else {
        input.to_owned()
    };
    // The check is a process of its own, which sees only the two files and never tries again.
    let outcome = command.arg("--no-verify").args(options).outcome();
    if outcome.status.success() {
        restitch!["verify", original, output].text();
    }
    outcome
}

/// Runs a rewrite that must succeed.
#[track_caller]
pub fn rewrite(input: &Path, profile: impl AsRef<[u8]>, output: &Path, options: &[&str]) -> Report {
    let options = [options, &["--json"]].concat();
    try_rewrite(input, profile, output, &options)
        .assert_exit(0)
        .json()
}

/// Rewrites every function that can be moved, by a random profile.
#[track_caller]
pub fn shuffle(input: &Path, seed: u64, output: &Path) -> Shuffled {
    shuffle_where(input, seed, output, |_| true)
}

/// The same for the functions that `wanted` accepts.
#[track_caller]
pub fn shuffle_where(
    input: &Path,
    seed: u64,
    output: &Path,
    wanted: impl Fn(&Function) -> bool,
) -> Shuffled {
    shuffle_by(input, output, |dump| {
        random_extended_profile(dump, seed, wanted)
    })
}

/// The same by any profile that moves something.
#[track_caller]
pub fn shuffle_by(input: &Path, output: &Path, profile: impl FnOnce(&Dump) -> String) -> Shuffled {
    let dump = dump(input);
    let report = rewrite(input, profile(&dump), output, &[]);
    assert!(report.rewritten > 0, "nothing was moved: {report:?}");
    Shuffled {
        input: input.to_owned(),
        dump,
        path: output.to_owned(),
        report,
    }
}

pub struct Shuffled {
    pub input: PathBuf,
    /// Of the input.
    pub dump: Dump,
    pub path: PathBuf,
    pub report: Report,
}

impl Shuffled {
    /// Why recovery or the rewrite left one of the input's functions alone, if they did.
    pub fn reason_to_skip<'a>(&'a self, function: &'a Function) -> Option<&'a str> {
        let reported = self
            .report
            .skipped
            .iter()
            .find(|it| it.function == function.name);
        function
            .skipped
            .as_deref()
            .or(reported.map(|it| it.reason.as_str()))
    }

    /// The input's functions that were not skipped.
    pub fn moved(&self) -> Vec<&Function> {
        let functions = self.dump.functions.iter();
        functions
            .filter(|it| self.reason_to_skip(it).is_none())
            .collect()
    }

    /// How many old entries now lead to new code.
    pub fn patched_entries(&self) -> usize {
        self.poison(|_| true).1
    }

    fn poison(&self, wanted: impl Fn(&Function) -> bool) -> (Vec<u8>, usize) {
        let [input, output] = [&self.input, &self.path].map(|it| fs::read(it).unwrap());
        poison(&input, &output, &self.moved(), wanted)
    }

    /// Writes `OUTPUT.poisoned`, a copy whose old bodies are traps.
    pub fn poisoned(&self) -> PathBuf {
        self.poisoned_where(|_| true)
    }

    /// The same, sparing functions whose old bodies may rightly run.
    pub fn poisoned_where(&self, wanted: impl Fn(&Function) -> bool) -> PathBuf {
        let (bytes, count) = self.poison(wanted);
        assert!(count > 0, "no entry of {} is patched", self.path.display());
        let path = self.path.with_added_extension("poisoned");
        write_program(&path, &bytes);
        path
    }
}
