//! With `--in-place`, nothing that stops the job loses a file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use super::{has_moved, is_same_file, job, job_under, prefix, sample, shell, tree};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("jobs::in_place_killed_at_each_step", killed),
        trial("jobs::in_place", success),
        trial("jobs::in_place_failures", failures),
        trial("jobs::in_place_newer_build", newer_build),
    ]
}

const OPTIMIZE: &str = "optimize prefix --in-place --threads 1";
const TRAIN: &str = "prefix/bin/host libplugin.so";

fn success(dir: &Path) {
    let prefix = prefix(dir);
    shell(
        dir,
        "ln prefix/bin/host prefix/bin/twin; ln prefix/bin/host outside; cp outside plain",
    );
    let (before, expected) = (tree(&prefix), shell(dir, TRAIN));
    let outcome = job(dir, OPTIMIZE, "prefix/bin/twin libplugin.so").outcome();
    outcome
        .assert_exit(0)
        .assert_stderr_has("those keep the original");
    assert!(tree(&prefix).keys().eq(before.keys()));
    assert!(
        has_moved(&prefix.join("bin/host"), "main")
            && has_moved(&prefix.join("lib/libplugin.so"), "work")
    );
    assert_eq!(prefix.join("bin/twin").metadata().unwrap().nlink(), 2);
    assert!(is_same_file(&dir.join("outside"), &dir.join("plain")));
    assert_eq!(shell(dir, TRAIN), expected);

    // To `make`, no file looks newer than another that it was not newer than.
    let times = "stat -c %y prefix/bin/host prefix/lib/*.0";
    let before = shell(dir, times);
    assert_eq!(before.lines().next(), before.lines().last());
    let again = job(dir, OPTIMIZE, &format!("{TRAIN}; {times} > seen")).outcome();
    assert_eq!(shell(dir, "cat seen"), before);
    again
        .assert_exit(0)
        .assert_stderr_has("already an output of restitch");
    assert_eq!(shell(dir, TRAIN), expected);
}

fn failures(dir: &Path) {
    let prefix = prefix(dir);
    let (before, inode) = (tree(&prefix), || {
        prefix.join("bin/host").metadata().unwrap().ino()
    });
    let original = inode();
    let second = |words| format!("'{}' {words} -- true", restitch_path().display());
    for (options, script, message) in [
        ("", format!("{TRAIN}; false"), "training command failed"),
        ("", "true".into(), "never ran"),
        (
            "",
            "rm prefix/bin/host; strip prefix/lib/*.0; false".into(),
            "failed",
        ),
        (" --max-growth 0", TRAIN.into(), "would grow"),
        (
            " --measure",
            format!("{TRAIN}; mkdir once"),
            "must succeed each time",
        ),
        ("", second(OPTIMIZE), "another restitch is working"),
        (
            "",
            second("optimize prefix/bin/host -o out"),
            "another restitch is working",
        ),
    ] {
        let outcome = job(dir, &format!("{OPTIMIZE}{options}"), &script).outcome();
        outcome.assert_exit(1).assert_stderr_has(message);
        assert_eq!(
            (tree(&prefix), inode()),
            (before.clone(), original),
            "{outcome}"
        );
    }
    let outcome = job(dir, OPTIMIZE, "kill -TERM $PPID; exec sleep 60").outcome();
    assert_eq!(outcome.status.signal(), Some(15), "{outcome}");
    assert_eq!((tree(&prefix), inode()), (before, original));
}

/// strace sends SIGKILL before each call that changes a folder, in turn.
fn killed(dir: &Path) {
    let prefix = prefix(dir);
    let (before, mut restored) = (tree(&prefix), 0);
    shell(dir, "cp -a prefix plain");
    job(dir, OPTIMIZE, TRAIN).text();
    let after = tree(&prefix);
    for call in ["mkdir", "linkat", "rename", "unlink", "unlinkat"] {
        let kills = (1..100).take_while(|number| {
            shell(dir, "rm -rf prefix tmp; cp -a plain prefix");
            let wrapper = format!("strace -o /dev/null -e inject={call}:signal=KILL:when={number}");
            if job_under(dir, &wrapper, OPTIMIZE, TRAIN)
                .outcome()
                .status
                .success()
            {
                return false;
            }
            // This one restores, and is then refused.
            let next = job(dir, "rewrite prefix --profile none --out-dir out", "").outcome();
            restored += usize::from(next.assert_exit(2).stderr.contains("restored"));
            let mut now = tree(&prefix);
            now.retain(|name, _| !name.contains("/.restitch-"));
            assert!(now.keys().eq(before.keys()), "{call} {number}: {now:#?}");
            for (name, it) in now {
                // Once all results are in place, each is final as its original is let go.
                let is_final = call.starts_with("unlink") && it == after[&name];
                assert!(it == before[&name] || is_final, "{call} {number}: {name}");
            }
            true
        });
        assert!((2..99).contains(&kills.count()), "{call}");
    }
    assert!(restored > 10, "{restored}");
}

/// What somebody else has put in the file's place stays, and so does the original.
fn newer_build(dir: &Path) {
    let program = sample(dir);
    let check = |kept: &str| {
        assert!(is_same_file(&program, "/bin/true".as_ref()));
        assert!(is_same_file(&dir.join(kept), &testdata("sample/sample")));
    };
    let outcome = job(
        dir,
        "optimize sample --in-place",
        "./sample; cp /bin/true sample",
    )
    .outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("sample.original-1");
    check("sample.original-1");

    sample(dir);
    job(dir, "optimize sample --in-place", "kill -KILL $PPID").outcome();
    fs::remove_file(&program).unwrap();
    shell(dir, "cp /bin/true sample");
    let outcome = job(dir, "optimize sample --in-place", "false").outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("sample.original-2");
    check("sample.original-2");

    shell(
        dir,
        "mkdir .sample.restitch; echo mine > .sample.restitch/notes",
    );
    job(dir, "optimize sample --in-place", "false")
        .outcome()
        .assert_exit(2);
    assert_eq!(shell(dir, "cat .sample.restitch/*"), "mine\n");
}
