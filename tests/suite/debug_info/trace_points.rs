//! USDT probes fire in the output as they do in the input.

use std::path::Path;

use super::debugger::{every_block_apart, gdb};
use crate::support::*;

const PROBES: [&str; 5] = ["entry", "leaf", "join", "cold", "padding"];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, compiler, link_flags) in [
        ("map", MAPPED_CLANG, ""),
        ("gcc", "gcc -O2 -g", ""),
        ("static", "gcc -O2 -g -fno-pic", "-static"),
    ] {
        trials.push(trial(format!("debug_info::probes::{name}"), move |dir| {
            let input = compile(dir, "debug/traced.c", compiler, link_flags);
            let expected = firings(&input);
            let has_fired = |probe| expected.iter().any(|line| line.contains(probe));
            assert!(PROBES.into_iter().all(has_fired), "{expected:?}");

            let shuffled = shuffle(&input, seed_of(name), &dir.join("shuffled"));
            let is_held_back = |skip: &Skip| skip.reason.contains("probe");
            assert!(!shuffled.report.skipped.iter().any(is_held_back));
            assert_eq!(firings(&shuffled.poisoned()), expected);
            let again = shuffle(&shuffled.path, seed_of("again"), &dir.join("again"));
            assert_eq!(firings(&again.path), expected);

            let cloned = dir.join("cloned");
            rewrite(&input, every_block_apart(&dump(&input)), &cloned, &[]);
            assert!(notes(&cloned) > notes(&input), "no probe was cloned");
            assert_eq!(firings(&cloned), expected);

            let optimized = dir.join("optimized");
            restitch!["optimize", "--inline", input, "-o", optimized, "--", "{}"].text();
            assert_eq!(firings(&optimized), expected);

            let instrumented = dir.join("instrumented");
            restitch!["instrument", input, "-o", instrumented].text();
            assert_eq!(notes(&instrumented), 0);
        }));
    }
    trials.push(trial("debug_info::probes::loaded_notes", |dir| {
        let input = compile(
            dir,
            "debug/traced.c",
            "gcc -O2 -DLOADED_NOTES -fno-pic",
            "-no-pie",
        );
        let shuffled = shuffle(&input, seed_of("loaded"), &dir.join("shuffled"));
        let dump = dump(&input);
        let reason = shuffled.reason_to_skip(dump.function("at_entry"));
        assert!(
            reason.is_some_and(|it| it.contains("probe") || it.contains("lists its instructions")),
            "{reason:?}"
        );
        assert_same_run(&input, &shuffled.path, &[]);
    }));
    trials
}

/// Each probe that a run passes, with its argument.
fn firings(binary: &Path) -> Vec<String> {
    let trace = |probe| {
        format!(
            "break -probe-stap test:{probe}\ncommands\nsilent\n\
             printf \"fired {probe} %ld\\n\", $_probe_arg0\ncontinue\nend\n"
        )
    };
    let session = gdb(binary, &(PROBES.map(trace).concat() + "run"));
    assert!(session.contains("exited normally"), "{session}");
    let fired = session.lines().filter(|line| line.starts_with("fired"));
    fired.map(str::to_owned).collect()
}

fn notes(binary: &Path) -> usize {
    let notes = cmd!["readelf", "--notes", binary].text();
    notes.matches("NT_STAPSDT").count()
}
