//! Several files, or a folder, from one training run.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::Value;

use super::{has_moved, is_same_file, job, prefix, shell, tree};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("jobs::folder", folder),
        trial("jobs::files_in_two_folders", files),
        trial("jobs::wrong_sets", wrong_sets),
    ]
}

fn folder(dir: &Path) {
    let (prefix, out) = (prefix(dir), dir.join("out"));
    shell(
        &prefix,
        r#"cp lib/libplugin.so.1.0 lib/libidle.so; ln bin/host bin/twin; ln -s lib lib64
           ln -s "$PWD/bin/host" run; echo text > README; ln -s README NOTES
           head -c 100 bin/host > bin/damaged"#,
    );
    let before = tree(&prefix);
    let words =
        "optimize prefix --out-dir out --save-profile saved --json --skip absent --skip prepare";
    let outcome = job(dir, words, "echo run >> log; {}/run libplugin.so").outcome();
    let summary: Value = outcome.assert_exit(0).json();
    assert_eq!(fs::read_to_string(dir.join("log")).unwrap(), "run\n");
    assert_eq!(tree(&prefix), before);
    assert_eq!(files_in(&dir.join("tmp")).len(), 0);

    let rows = summary["files"].as_array().unwrap().iter();
    let rows =
        Vec::from_iter(rows.map(|it| (it["input"].as_str().unwrap(), it["verified"] == true)));
    let expected = [
        ("prefix/bin/damaged", false),
        ("prefix/bin/host", true),
        ("prefix/lib/libidle.so", false),
        ("prefix/lib/libplugin.so.1.0", true),
    ];
    assert_eq!(rows, expected);
    assert_eq!(summary["files"][2]["unchanged"], "it did not run");
    assert!(summary["other_libraries"].to_string().contains("libc.so.6"));
    assert_eq!(
        outcome.stderr.matches("matches no function").count(),
        1,
        "{outcome}"
    );

    let results = tree(&out);
    assert!(
        has_moved(&out.join("bin/host"), "main")
            && has_moved(&out.join("lib/libplugin.so"), "work")
    );
    assert!(is_same_file(
        &out.join("lib/libidle.so"),
        &prefix.join("lib/libidle.so")
    ));
    assert_eq!(out.join("bin/twin").metadata().unwrap().nlink(), 2);
    for link in ["lib/libplugin.so", "lib/libplugin.so.1", "lib64"] {
        assert_eq!(results[link], before[link]);
    }
    assert_eq!(results["run"], "-> bin/host");
    assert!(!results.contains_key("README") && !results.contains_key("NOTES"));
    assert_same_run(
        &prefix.join("run"),
        &out.join("run"),
        &[Path::new("libplugin.so")],
    );

    let text = job(
        dir,
        "rewrite prefix --profile saved --out-dir again --sections merged --skip prepare",
        "",
    )
    .text();
    assert!(text.contains("rewrote and verified 2 of 4 files"), "{text}");
    assert_eq!(tree(&dir.join("again")), results);
}

fn files(dir: &Path) {
    let (prefix, out) = (prefix(dir), dir.join("out"));
    let words = "optimize prefix/bin/host prefix/lib/libplugin.so.1 --out-dir out";
    job(dir, words, "{} libplugin.so").text();
    assert!(
        has_moved(&out.join("bin/host"), "main")
            && has_moved(&out.join("lib/libplugin.so"), "work")
    );
    assert!(tree(&out).keys().eq(tree(&prefix).keys()));

    // A library whose link leads out of the set's folder takes the link's place.
    shell(
        dir,
        "mkdir elsewhere; mv prefix/lib/*.0 elsewhere; ln -s ../../elsewhere/libplugin.so.1.0 prefix/lib",
    );
    let outcome = job(dir, &words.replace("dir out", "dir far"), "{} libplugin.so").outcome();
    assert!(
        !outcome.assert_exit(0).stderr.contains("itself"),
        "{outcome}"
    );
    shell(dir, "mv elsewhere away");
    assert!(has_moved(&dir.join("far/lib/libplugin.so"), "work"));
    shell(dir, "mv away elsewhere");

    // One file that fails its check keeps all from being written.
    let words = words.replace("dir out", "dir none");
    let outcome = job(dir, &format!("{words} --max-growth 1"), "{} libplugin.so").outcome();
    outcome.assert_exit(1).assert_stderr_has("error: prefix/");
    assert!(!dir.join("none").exists());
}

fn wrong_sets(dir: &Path) {
    prefix(dir);
    shell(dir, "mkdir empty tmp; echo text > text");
    let before = tree(dir);
    for (words, script, message) in [
        (
            "optimize prefix --in-place --budget 5",
            "touch ran",
            "--measure",
        ),
        ("optimize prefix -o out", "touch ran {}", "use --out-dir"),
        (
            "optimize prefix --out-dir prefix",
            "touch ran {}",
            "use --in-place",
        ),
        (
            "optimize empty --out-dir out",
            "touch ran {}",
            "holds no ELF",
        ),
        (
            "optimize prefix text --out-dir out",
            "touch ran {}",
            "not ELF",
        ),
        (
            "optimize prefix --out-dir text",
            "touch ran {}",
            "Not a directory",
        ),
        (
            "optimize prefix --in-place --debug-file text",
            "touch ran",
            "for one file",
        ),
        (
            "rewrite prefix --profile text --in-place",
            "",
            "a folder of profiles",
        ),
    ] {
        job(dir, words, script)
            .outcome()
            .assert_exit(2)
            .assert_stderr_has(message);
        assert_eq!(tree(dir), before, "{words}");
    }
}
