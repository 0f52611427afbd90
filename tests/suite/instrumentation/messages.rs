//! Each way of getting no usable counts has a message that names it, and leaves no output.

use std::fs;
use std::path::Path;

use super::{instrument, plugin, plugin_host};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("instrumentation::wrong_counts", wrong_counts),
        trial("instrumentation::damaged_counts", damaged_counts),
        trial("instrumentation::failed_training", failed_training),
        trial("instrumentation::instrumented_input", instrumented_input),
        trial("instrumentation::skipped_functions", skipped_functions),
    ]
}

fn wrong_counts(dir: &Path) {
    let (sample, output) = (testdata("sample/sample"), dir.join("out"));
    let good = fs::read(testdata("sample/sample.counts")).unwrap();
    let changed = |change: fn(&mut Vec<u8>)| {
        let mut bytes = good.clone();
        change(&mut bytes);
        bytes
    };
    let stripped = dir.join("stripped");
    llvm!["llvm-strip", sample, "-o", stripped].text();
    for (input, bytes, cause) in [
        (
            &plugin_host(dir, ""),
            good.clone(),
            "counts of another binary",
        ),
        (&stripped, good.clone(), "stripped since"),
        (&sample, Vec::new(), "is empty"),
        (
            &sample,
            changed(|bytes| bytes[4096..].fill(0)),
            "only zeros",
        ),
        (&sample, changed(|bytes| bytes.truncate(40)), "cut short"),
        (
            &sample,
            changed(|bytes| bytes.truncate(1000)),
            "holds no run",
        ),
        (&sample, changed(|bytes| bytes.truncate(5000)), "cut short"),
        (&sample, good.repeat(2), "joined into one"),
        (&sample, changed(|bytes| bytes[16] = 9), "version 9"),
        (&sample, changed(|bytes| bytes[70] ^= 1), "damaged preamble"),
    ] {
        let counts = dir.join("counts");
        fs::write(&counts, bytes).unwrap();
        let outcome = restitch!["profile", input, counts, "-o", output].outcome();
        outcome.assert_exit(2).assert_stderr_has(cause);
        assert!(!output.exists(), "{cause}");
    }

    fs::write(dir.join("out.counts"), good).unwrap();
    let outcome = restitch!["instrument", stripped, "-o", output].outcome();
    outcome.assert_exit(0).assert_stderr_has("remove it");
}

/// Whatever a header's numbers and the counters hold, there is no panic.
fn damaged_counts(dir: &Path) {
    let (counts, output) = (dir.join("counts"), dir.join("out"));
    let good = fs::read(testdata("sample/sample.counts")).unwrap();
    let mut random = fastrand::Rng::with_seed(seed_of("damaged_counts"));
    for round in 0..30 {
        let mut bytes = good.clone();
        match round % 3 {
            0 => bytes[random.usize(20..32)] = random.u8(..),
            1 => random.fill(&mut bytes[4096..]),
            _ => bytes[4096..][random.usize(..200)..][..40].fill(0xff),
        }
        fs::write(&counts, bytes).unwrap();
        let outcome =
            restitch!["profile", testdata("sample/sample"), counts, "-o", output].outcome();
        assert!(matches!(outcome.status.code(), Some(0 | 2)), "{outcome}");
    }
}

fn failed_training(dir: &Path) {
    let (sample, output) = (testdata("sample/sample"), dir.join("out"));
    let cases: [(&[&str], &str); 8] = [
        (&["sh", "-c", "{}; exit 3"], "failed (exit status: 3)"),
        (&["sh", "-c", "{}; kill -KILL $$"], "SIGKILL"),
        // Ctrl-C reaches restitch too.
        (&["sh", "-c", "{}; kill -INT $PPID $$"], "SIGINT"),
        (&["./absent", "{}"], "./absent cannot be started"),
        (&["true", "{}"], "never ran the instrumented file"),
        (&["./{}"], "leave out the ./"),
        (&["{} input"], "leave out the quotes"),
        (&["PATH={dir}", "sample"], "put `env` in front"),
    ];
    for (training, cause) in cases {
        let mut command = restitch![
            "optimize",
            sample,
            "-o",
            output,
            "--save-profile",
            "saved",
            "--"
        ];
        command.current_dir(dir).env("TMPDIR", dir);
        command
            .args(training)
            .outcome()
            .assert_exit(1)
            .assert_stderr_has(cause);
        assert_eq!(files_in(dir).len(), 0, "{cause}");
    }

    for (mut command, cause) in [
        (
            restitch!["optimize", sample, "-o", dir.join("no/out"), "--", "{}"],
            "cannot write",
        ),
        (
            restitch!["optimize", sample, "-o", output, "--", sample],
            "write {} in place of the program",
        ),
        (
            restitch!["optimize", plugin(dir), "-o", output, "--", "{}"],
            "run a program that loads it",
        ),
    ] {
        let outcome = command.outcome();
        outcome.assert_exit(2).assert_stderr_has(cause);
        assert_eq!(outcome.stdout, "", "the training ran in vain");
    }
}

fn instrumented_input(dir: &Path) {
    let (sample, counting, output) = (
        testdata("sample/sample"),
        dir.join("counting"),
        dir.join("out"),
    );
    instrument(&sample, &counting, &[]);
    let (counts, profile) = (
        testdata("sample/sample.counts"),
        testdata("sample/sample.profile"),
    );
    for mut command in [
        restitch!["profile", counting, counts, "-o", output],
        restitch!["rewrite", counting, "--profile", profile, "-o", output],
        restitch!["instrument", counting, "-o", output],
        restitch!["verify", sample, counting],
    ] {
        command
            .outcome()
            .assert_exit(2)
            .assert_stderr_has("counting: the file is an instrumented copy");
    }
    let outcome = restitch!["profile", sample, counting, "-o", output].outcome();
    outcome
        .assert_exit(2)
        .assert_stderr_has("is a binary, not what its runs counted");
    assert!(!output.exists());
}

/// The program prints the first bytes of a function, which an entry's jump would change.
fn skipped_functions(dir: &Path) {
    let (source, output) = (dir.join("reader.c"), dir.join("counting"));
    let text = "#include <stdio.h>\n\
                int read_me(int n) { return printf(\"%d\", n); }\n\
                int (*volatile pointer)(int) = read_me;\n\
                int main(void) { printf(\"%lx\", *(long *)pointer); }\n";
    fs::write(&source, text).unwrap();
    let input = compile(dir, source, "gcc -O2", "");
    restitch!["instrument", input, "-o", output].text();
    assert_same_run(&input, &output, &[]);

    fs::remove_file(output.with_added_extension("counts")).unwrap();
    let mut command = restitch!["instrument", input, "-o", output];
    let outcome = command.args(["--skip=mai*", "--skip=absent"]).outcome();
    (outcome.assert_exit(0)).assert_stderr_has("absent matches no function");
    assert_same_run(&input, &output, &[]);
    let symbols = cmd!["nm", output].text();
    assert!(
        symbols.contains("_start.__old") && !symbols.contains("main.__old"),
        "{symbols}"
    );
}
