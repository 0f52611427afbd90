//! `bench`, `--measure` and `--tune`. Their statistics have unit tests on made-up timings; here
//! no test depends on which of two like programs is the faster.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{has_moved, is_same_file, job, prefix, shell};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("jobs::tune", tune),
        trial("jobs::bench", bench),
        trial("jobs::measure", measure),
        trial("jobs::measure_finds_the_function_at_fault", fault),
    ]
}

const MEASURE: &str = "optimize knows_its_place -o out --measure --budget 0";

fn program(dir: &Path) -> PathBuf {
    compile(dir, "inputs/knows_its_place.c", "gcc -O2", "")
}

fn bench(dir: &Path) {
    fs::write(dir.join("light"), "").unwrap();
    fs::write(
        dir.join("heavy"),
        "dd if=/dev/zero of=/dev/null bs=100M count=1; sleep 0.1",
    )
    .unwrap();
    let outcome = job(
        dir,
        "bench light heavy --budget 3 --fail-if-slower --json",
        ". {}",
    )
    .outcome();
    let result: Value = outcome
        .assert_exit(1)
        .assert_stderr_has("heavy is slower")
        .json();
    let number = |path| result.pointer(path).and_then(Value::as_f64).unwrap();
    assert!(
        result["verdict"] == "slower" && number("/wall/low") > 1.0,
        "{result}"
    );
    assert!(
        number("/b/peak_memory") > 100e6 && number("/a/peak_memory") < 100e6,
        "{result}"
    );
    assert!(
        number("/b/cpu_seconds") > 0.0 && number("/b/wall_seconds") > 0.1,
        "{result}"
    );

    prefix(dir);
    shell(dir, "cp -a prefix copy");
    let text = job(
        dir,
        "bench prefix copy --budget 0",
        "{}/bin/host libplugin.so; echo {} >> log",
    )
    .text();
    assert!(
        text.contains("6 pairs") && text.contains("peak memory"),
        "{text}"
    );
    assert_eq!(
        shell(dir, "grep -c prefix$ log; grep -c copy$ log"),
        "9\n9\n"
    );

    let outcome = job(dir, "bench prefix copy", "{}/bin/host absent.so").outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("absent.so: cannot open");
    job(dir, "bench prefix copy", "true")
        .outcome()
        .assert_exit(2);
    job(dir, "bench prefix absent", "true {}")
        .outcome()
        .assert_exit(2);
}

/// Neither a path in what is printed, nor output that varies, nor standard input is a difference.
fn measure(dir: &Path) {
    program(dir);
    fs::write(dir.join("input"), "word\n").unwrap();
    for (script, note) in [
        (
            "read -r line && {} && echo {} $line",
            "prints as with the input",
        ),
        ("{} && echo $$", "what it prints varies"),
    ] {
        let mut command = job(dir, &format!("{MEASURE} --json --strict"), script);
        let outcome = command
            .stdin(File::open(dir.join("input")).unwrap())
            .outcome();
        let summary: Value = outcome.assert_exit(0).json();
        assert!(summary["notes"].to_string().contains(note), "{summary}");
        assert_eq!(summary["measured"]["pairs"], 6);
        assert!(has_moved(&dir.join("out"), "stir"));
    }
}

fn fault(dir: &Path) {
    let (input, output) = (program(dir), dir.join("out"));
    shell(dir, "./knows_its_place where > expected");
    let by_status = "{} where | cmp -s - expected || mkdir trained";
    for (script, symptom) in [("{} where", "prints something else"), (by_status, "fails")] {
        let outcome = job(dir, MEASURE, script).outcome();
        (outcome
            .assert_exit(0)
            .assert_stderr_has("need: --skip whereabouts\n"))
        .assert_stderr_has(symptom);
        assert!(has_moved(&output, "shake") && !has_moved(&output, "whereabouts"));
        assert_same_run(&input, &output, &["where".as_ref()]);
        fs::remove_file(&output).unwrap();
    }
    let outcome = job(dir, &format!("{MEASURE} --strict"), "{} where").outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("--skip whereabouts");
    assert!(!output.exists());
}

/// The command sleeps for all but the file that is to win, which it tells by its bytes.
fn tune(dir: &Path) {
    let (input, output) = (program(dir), dir.join("out"));
    let tuned = |seconds: u32, wins: &str| -> Value {
        let words =
            format!("optimize knows_its_place -o out --tune {seconds} --save-profile saved --json");
        let script = format!("{{}}; {wins} || sleep 0.04");
        let summary = job(dir, &words, &script).outcome().assert_exit(0).json();
        job(
            dir,
            "rewrite knows_its_place --profile saved --sections merged -o again",
            "",
        )
        .text();
        assert!(is_same_file(&output, &dir.join("again")));
        assert_same_run(&input, &output, &[]);
        summary
    };
    let summary = tuned(0, "cmp -s {} knows_its_place");
    assert!(
        summary["tuned"]["kept"].is_null() && is_same_file(&input, &output),
        "{summary}"
    );

    job(dir, "optimize knows_its_place -o default", "{}").text();
    let summary = tuned(8, "! { cmp -s {} knows_its_place || cmp -s {} default; }");
    assert!(
        summary["tuned"]["against_default"]["ratio"].as_f64() < Some(1.0),
        "{summary}"
    );
    assert!(has_moved(&output, "stir") && !is_same_file(&output, &dir.join("default")));
}
