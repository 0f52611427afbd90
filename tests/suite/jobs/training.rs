//! What a training command may do to a job, and what the job says of a training that missed something.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use serde_json::Value;

use super::{has_moved, is_same_file, job, job_under, prefix, sample, shell};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("jobs::input_changes_in_training", input_changes),
        trial("jobs::processes_of_the_training", processes),
        trial("jobs::short_training", short),
        trial("jobs::input_runs_beside_its_copy", bypassed),
        trial("jobs::verified_by_default", verified),
        trial("jobs::hot_code_without_counts", uncounted),
        trial("jobs::nothing_applied", nothing_applied),
        trial("jobs::library_with_an_entry", library_with_entry),
        trial("jobs::noexec_temporary_folder", noexec),
        trial("jobs::profile_after_strip", after_strip),
        trial("jobs::code_in_no_function", unaccounted),
    ]
}

fn input_changes(dir: &Path) {
    for change in ["cp /bin/true sample", ": > sample", "rm sample"] {
        sample(dir);
        let outcome = job(
            dir,
            "optimize sample -o sample",
            &format!("{{}}; {change}; ls -li > listing"),
        )
        .outcome();
        outcome.assert_exit(1).assert_stderr_has("sample changed");
        let line = |text: String| {
            text.lines()
                .find(|it| it.ends_with(" sample"))
                .map(|it| it.split_whitespace().collect::<String>())
        };
        assert_eq!(line(shell(dir, "ls -li")), line(shell(dir, "cat listing")));
        assert_eq!(files_in(&dir.join("tmp")).len(), 0);
    }
    // A build that gives the same bytes again does no harm.
    let program = sample(dir);
    job(
        dir,
        "optimize sample -o sample",
        "{}; cp sample new; mv new sample",
    )
    .text();
    assert!(has_moved(&program, "chain_length"));
}

fn processes(dir: &Path) {
    sample(dir);
    // One is a daemon, and one ignores the signal.
    let script = r#"(setsid sleep 60 & echo $! > pids); trap '' TERM; sleep 60 &
                    echo $! $$ >> pids; {}; kill -TERM $PPID; wait"#;
    let outcome = job(dir, "optimize sample -o out", script).outcome();
    assert_eq!(outcome.status.signal(), Some(15), "{outcome}");
    let pids = fs::read_to_string(dir.join("pids")).unwrap();
    assert_eq!(pids.split_whitespace().count(), 3);
    for pid in pids.split_whitespace() {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        assert!(stat.is_empty() || stat.contains(") Z "), "{stat}");
    }

    let until_gone =
        "({} & echo $! > pid); while kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done";
    job(dir, "optimize sample -o out", until_gone).text();

    let outcome = job(dir, "optimize sample -o out", "{}; exit 3").outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("the instrumented copy made it fail");
    assert!(!outcome.stderr.contains("|| true"));
}

fn short(dir: &Path) {
    sample(dir);
    prefix(dir);
    assert_eq!(
        job(dir, "optimize sample -o out", "{}")
            .outcome()
            .assert_exit(0)
            .stderr,
        ""
    );
    let outcome = job(
        dir,
        "optimize prefix --out-dir fast",
        "{}/bin/host libplugin.so",
    )
    .outcome();
    outcome
        .assert_exit(0)
        .assert_stderr_has("too short to trust");
}

fn bypassed(dir: &Path) {
    sample(dir);
    let outcome = job(dir, "optimize sample -o out", "{}; ./sample").outcome();
    outcome
        .assert_exit(0)
        .assert_stderr_has("warning: sample itself");
    let outcome = job(dir, "optimize sample -o out", "./sample {}").outcome();
    outcome.assert_exit(1).assert_stderr_has("sample itself");
}

fn verified(dir: &Path) {
    sample(dir);
    for (options, expected) in [
        ("", true),
        (" --no-verify", false),
        (" --no-verify --verify", true),
    ] {
        let words = format!("rewrite sample --profile sample.profile -o out --json{options}");
        let summary: Value = job(dir, &words, "").outcome().assert_exit(0).json();
        assert_eq!(summary["verified"], expected, "{options}");
    }
}

fn uncounted(dir: &Path) {
    fs::create_dir(dir.join("bin")).unwrap();
    sample(&dir.join("bin"));
    let text = job(
        dir,
        "optimize bin --out-dir out --skip chain_length",
        "{}/sample",
    )
    .text();
    let line = text.lines().find(|it| it.contains("leaves out"));
    assert!(
        line.is_some_and(|it| it.starts_with("bin/sample: ") && it.contains("chain_length")),
        "{text}"
    );
}

fn nothing_applied(dir: &Path) {
    let program = sample(dir);
    let outcome = job(
        dir,
        "rewrite sample --profile sample.profile --skip chain_length -o out",
        "",
    )
    .outcome();
    outcome
        .assert_exit(0)
        .assert_stderr_has("warning: nothing was applied");
    assert!(is_same_file(&program, &dir.join("out")));
}

fn library_with_entry(dir: &Path) {
    let source = r#"__attribute__((noinline)) static long zero(volatile long n) { while (n) n--; return n; }
                    void begin(void) { __asm__ volatile("syscall" :: "a"(231), "D"(zero(100))); }"#;
    fs::write(dir.join("a.c"), source).unwrap();
    shell(
        dir,
        &format!(
            "gcc -O1 -fPIC -shared -nostdlib {} -e begin a.c -o liba.so",
            linker_option("lld")
        ),
    );
    job(dir, "optimize liba.so -o out -- {}", "").text();
    assert!(has_moved(&dir.join("out"), "zero"));
    shell(dir, "./out");
}

fn noexec(dir: &Path) {
    sample(dir);
    fs::write(
        dir.join("wrapper"),
        r#"mount -t tmpfs -o noexec none tmp && exec "$@""#,
    )
    .unwrap();
    let optimize = |output| {
        job_under(
            dir,
            "unshare -rm sh wrapper",
            &format!("optimize sample -o {output}"),
            "{}",
        )
    };
    optimize("out").text();
    assert!(has_moved(&dir.join("out"), "chain_length"));
    optimize("tmp/out")
        .outcome()
        .assert_exit(2)
        .assert_stderr_has("is mounted noexec");
}

fn after_strip(dir: &Path) {
    for (compiler, id, is_for_clang) in [
        ("gcc -O2", "sha1", false),
        ("gcc -O2", "none", false),
        (MAPPED_CLANG, "sha1", true),
    ] {
        let input = compile(
            dir,
            "inputs/knows_its_place.c",
            compiler,
            &format!("-Wl,--build-id={id}"),
        );
        let outcome = job(
            dir,
            "optimize knows_its_place -o out --save-profile saved --inline --json",
            "{}",
        )
        .outcome();
        let whole: Value = outcome.assert_exit(0).json();
        assert_eq!(whole["notes"].to_string().contains("Clang"), is_for_clang);
        shell(dir, "strip knows_its_place -o bare");
        let report = rewrite(
            &dir.join("bare"),
            fs::read(dir.join("saved")).unwrap(),
            &dir.join("again"),
            &[],
        );
        assert!(
            report.applied_percent > 99.9 && report.stale.is_none(),
            "{report:?}"
        );
        assert_eq!(whole["clones"], report.clones);
        assert_same_run(&input, &dir.join("again"), &[]);
    }
}

fn unaccounted(dir: &Path) {
    let share = |description: &str| {
        let filler = format!(".text; f: .rept 10000; inc %rax; .endr; ret; {description}");
        let source = format!(r#"__asm__("{filler}"); int main(void) {{}}"#);
        fs::write(dir.join("a.c"), source).unwrap();
        shell(dir, "gcc -O2 a.c -o in");
        let text = job(dir, "optimize in -o out", "{}").text();
        let line = text.lines().find(|it| it.contains("in no known function"));
        let summary: Value = job(dir, "instrument in -o out --json", "").outcome().json();
        let share = summary["unaccounted_percent"].as_f64().unwrap();
        assert!(
            share < 1.0 || line.unwrap().starts_with(&format!("{share:.1}%")),
            "{text}"
        );
        share
    };
    assert!(share(".type f, @function; .size f, . - f") < 1.0 && share("") > 95.0);
}
