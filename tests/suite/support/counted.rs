//! Counting a program's branches in an instrumented run, and comparing two programs.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Run;

pub struct Counted {
    /// The sections profile made from the run, and its file.
    pub profile: String,
    pub path: PathBuf,
    pub taken_branches: f64,
    /// What the profile's layout would take in the same run.
    pub taken_after_layout: f64,
}

/// Files in `dir` are named after `label`.
#[track_caller]
pub fn count(dir: &Path, label: &str, program: &Path, arguments: &[&Path]) -> Counted {
    let [counting, counts, path] =
        ["counting", "counts", "counted"].map(|it| dir.join(format!("{label}.{it}")));
    restitch!["instrument", program, "-o", counting].text();
    let mut run = cmd![counting];
    run.args(arguments).env("RESTITCH_COUNTS", &counts).text();
    let mut profile = restitch!["profile", program, counts, "-o", path, "--json"];
    let summary: Value = profile.outcome().assert_exit(0).json();
    let taken = |when: &str| summary[when]["taken_branches"].as_f64().unwrap();
    Counted {
        profile: fs::read_to_string(&path).unwrap(),
        path,
        taken_branches: taken("before"),
        taken_after_layout: taken("after"),
    }
}

/// `restitch diff --json`, which must succeed.
#[track_caller]
pub fn diff(a: &Path, b: &Path, profile: Option<&Path>) -> Value {
    let mut command = restitch!["diff", a, b, "--json"];
    command.args(profile.iter().flat_map(|it| ["--profile".as_ref(), *it]));
    command.outcome().assert_exit(0).json()
}

/// `diff` of a program and its rewrite, in which it must find nothing but another layout.
#[track_caller]
pub fn diff_of_layouts(a: &Path, b: &Path, profile: Option<&Path>) -> Value {
    let comparison = diff(a, b, profile);
    assert_eq!(comparison["verified"], true);
    for status in ["changed", "added", "removed"] {
        assert_eq!(comparison["statuses"][status], 0, "{status}");
    }
    let compared = comparison["compared_percent"].as_f64();
    assert!(profile.is_none() || compared >= Some(99.9), "{compared:?}");
    comparison
}
