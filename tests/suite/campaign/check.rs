//! What every build must pass.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::build::LIBRARY;
use crate::support::*;

/// How a build is run.
pub struct Runner<'a> {
    /// A program that is all in [`LIBRARY`].
    pub host: &'a Path,
    pub arguments: &'a [&'a str],
    /// Where it may write.
    pub dir: &'a Path,
    /// How many lines a training run of a sample prints before it stops.
    pub training: u8,
}

pub enum Verdict {
    Same {
        moved: usize,
        is_poisoned: bool,
    },
    /// restitch declines the whole file, with this message.
    Refused(String),
}

impl Runner<'_> {
    fn with_surroundings(&self, mut command: Command, folder: &Path) -> Command {
        command.env("LD_LIBRARY_PATH", folder).current_dir(self.dir);
        command
    }

    fn command(&self, seconds: u32, file: &Path) -> Command {
        let program = if file.ends_with(LIBRARY) {
            self.host
        } else {
            file
        };
        let mut command = self.with_surroundings(limited(seconds, program), file.parent().unwrap());
        command.args(self.arguments);
        command
    }

    /// What an input prints, if it runs.
    pub fn printed(&self, input: &Path) -> Option<String> {
        let outcome = self.command(5, input).outcome();
        (outcome.status.success() && !outcome.stdout.is_empty()).then_some(outcome.stdout)
    }

    /// The same, if it prints that again and can also be trained.
    pub fn expected(&self, input: &Path) -> Option<String> {
        let first = self.printed(input)?;
        let training = self.train(input);
        (training.status.success() && self.printed(input)? == first).then_some(first)
    }

    fn train(&self, file: &Path) -> Outcome {
        self.command(5, file)
            .env("TRAINING", self.training.to_string())
            .outcome()
    }

    #[track_caller]
    fn assert_prints(&self, what: &str, file: &Path, expected: &str) {
        let outcome = self.command(30, file).outcome();
        let is_same = outcome.status.success() && outcome.stdout == expected;
        let is_counted = !outcome.stderr.contains("restitch:");
        assert!(is_same && is_counted, "the {what} copy differs: {outcome}");
    }

    /// Panics if a copy does not do what `input` does. The copies go in folders beside its own.
    pub fn check(&self, input: &Path, own: &BTreeSet<u64>, expected: &str, seed: u64) -> Verdict {
        let place = |name: &str| -> PathBuf {
            let folder = input.parent().unwrap().with_added_extension(name);
            fs::create_dir_all(&folder).unwrap();
            folder.join(input.file_name().unwrap())
        };
        let optimised = place("optimised");
        let mut command = restitch![
            "optimize",
            input,
            "-o",
            optimised,
            "--strict",
            "--json",
            "--threads=1"
        ];
        command
            .args((seed & 1 == 0).then_some("--inline"))
            .arg("--");
        match input.ends_with(LIBRARY) {
            true => command
                .args(["env", "LD_LIBRARY_PATH={dir}"])
                .arg(self.host),
            false => command.arg("{}"),
        };
        command.args(self.arguments).current_dir(self.dir);
        let outcome = command.env("TRAINING", self.training.to_string()).outcome();
        // Every function that the training ran may have had to stay.
        if outcome.status.code() == Some(2) || outcome.stderr.contains("never ran a function of it")
        {
            let message = outcome.stderr.lines().find(|it| it.starts_with("error"));
            let message = message
                .unwrap_or_default()
                .replace(input.to_str().unwrap(), "IN");
            return Verdict::Refused(message);
        }
        assert!(outcome.status.success(), "optimize fails: {outcome}");
        let report: Report = outcome.json();
        self.assert_prints("optimised", &optimised, expected);

        let counting = place("instrumented");
        restitch!["instrument", input, "-o", counting, "--threads=1"].text();
        self.assert_prints("instrumented", &counting, expected);

        // Training leaves functions where they are, so a random profile moves those too.
        let (dump, shuffled) = (dump(input), place("shuffled"));
        let is_own = |function: &Function| own.contains(&function.address);
        let is_small = dump.functions.len() < 300;
        let profile = shuffled.with_added_extension("profile");
        let is_wanted = |it: &Function| it.skipped.is_none() && (is_small || is_own(it));
        let (old, mut is_poisoned) = (fs::read(input).unwrap(), false);
        let functions = Vec::from_iter(dump.functions.iter().filter(|it| it.skipped.is_none()));
        let mut poisoned = |name: &str, output: &Path| {
            let (bytes, count) = poison(&old, &fs::read(output).unwrap(), &functions, is_own);
            is_poisoned |= count > 0;
            (count > 0)
                .then(|| place(name))
                .inspect(|it| write_program(it, &bytes))
        };
        // Cold blocks stay in the old bodies, so only the training's own run can do without those.
        if let Some(file) = poisoned("optimised-poisoned", &optimised) {
            // Sanitizers print addresses to standard error, which differ from run to run.
            let [poisoned, plain] = [&file, input].map(|it| self.train(it));
            let is_same = poisoned.status == plain.status && poisoned.stdout == plain.stdout;
            assert!(is_same, "{poisoned}\ndiffers from {plain}");
        }
        if dump.functions.iter().any(is_wanted) {
            let rewrite = |text: &str, output: &Path| {
                fs::write(&profile, text).unwrap();
                let run = |flags: &[&str]| {
                    let mut command =
                        restitch!["rewrite", input, "--profile", profile, "-o", output];
                    command.arg("--threads=1").args(flags).outcome()
                };
                let mut outcome = run(&["--strict"]);
                // A function with two entries in `.debug_frame` rightly draws this warning.
                if outcome.stderr.contains(".debug_frame cannot describe") {
                    outcome = run(&["--strict", "--debug-info=strip"]);
                }
                assert!(outcome.status.success(), "rewrite fails: {outcome}");
            };
            let text = random_extended_profile(&dump, seed, is_wanted);
            rewrite(&text, &shuffled);
            self.assert_prints("shuffled", &shuffled, expected);
            if let Some(file) = poisoned("shuffled-poisoned", &shuffled) {
                self.assert_prints("poisoned", &file, expected);
            }
            if seed & 2 == 0 {
                rewrite(&with_cold_left_behind(&text), &place("mixed"));
                self.assert_prints("mixed", &place("mixed"), expected);
            }
        }
        Verdict::Same {
            moved: report.rewritten,
            is_poisoned,
        }
    }
}
