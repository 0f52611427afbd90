//! Code prefetch: the `t` and `i` lines, and the prefetches that an input already has.

use std::fs;
use std::path::Path;

use crate::support::*;

const TARGET: &str = "<__llvm_prefetch_target_late_0_1>";

pub fn trials() -> Vec<Trial> {
    vec![
        trial("prefetch::inserted", inserted),
        trial("prefetch::own_follow_their_target", own_follow_their_target),
    ]
}

/// Each instruction of a function, with its address.
fn listing(file: &Path, function: &str) -> Vec<(u64, String)> {
    let wanted = format!("--disassemble-symbols={function}");
    let text = cmd!["llvm-objdump-22", "--no-show-raw-insn", wanted, file].text();
    let line = |line: &str| {
        let (address, rest) = line.trim().split_once(':')?;
        Some((
            u64::from_str_radix(address, 16).ok()?,
            rest.trim().to_owned(),
        ))
    };
    text.lines().filter_map(line).collect()
}

/// What comes behind a function's first call.
fn behind_call(file: &Path, function: &str) -> (u64, String) {
    let code = listing(file, function);
    let call = code.iter().position(|it| it.1.starts_with("call")).unwrap();
    let (address, _) = code[call];
    code.get(call + 1)
        .cloned()
        .unwrap_or((address + 5, String::new()))
}

#[track_caller]
fn assert_aimed(output: &Path, prefetch: &str) {
    let (target, _) = behind_call(output, "late");
    assert!(
        prefetch.ends_with(&format!("{target:#x} {TARGET}")),
        "{prefetch}"
    );
}

fn inserted(dir: &Path) {
    let (input, output) = (
        compile(dir, "inputs/prefetching.c", MAPPED_CLANG, ""),
        dir.join("out"),
    );
    let profile = "v1\nf early\nc 0\ni 0,1 late,0,1\nf late\nc 0\nt 0,1\n";
    rewrite(&input, profile, &output, &["--strict"]);
    let (_, prefetch) = behind_call(&output, "early");
    assert!(prefetch.starts_with("prefetchit1"), "{prefetch}");
    assert_aimed(&output, &prefetch);
    assert_same_run(&input, &output, &[]);

    let mut bytes = fs::read(&output).unwrap();
    let at = bytes
        .windows(3)
        .rposition(|it| it == [0x0f, 0x18, 0x35])
        .unwrap();
    bytes[at + 6] ^= 0x40;
    write_program(&output, &bytes);
    let outcome = restitch!["verify", input, output].outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("a prefetch aims at no code");

    // As in LLVM, one whose target is not made aims at the next instruction.
    rewrite(&input, profile, &output, &["--skip=late"]);
    assert!(behind_call(&output, "early").1.contains("\t(%rip)"));
    for (from, to, warning) in [
        ("t 0,1", "", "no `t` line makes its target: late,0,1"),
        (
            "i 0,1",
            "i 0,9",
            "no such block or call for a prefetch or its target: 0,9 in early",
        ),
    ] {
        let report = rewrite(&input, profile.replace(from, to), &output, &[]);
        assert!(report.warnings[0].contains(warning), "{report:?}");
    }
}

fn own_follow_their_target(dir: &Path) {
    let input = compile(
        dir,
        "inputs/prefetching.c",
        &format!("{MAPPED_CLANG} -DOWN"),
        "",
    );
    for (profile, moved) in [
        ("v1\nf late\nc 0\n", 1),
        ("v1\nf late\nc 0\nf early\nc 0\n", 2),
    ] {
        let output = dir.join("out");
        assert_eq!(
            rewrite(&input, profile, &output, &["--strict"]).rewritten,
            moved
        );
        let code = listing(&output, "early");
        assert_aimed(
            &output,
            &code
                .iter()
                .find(|it| it.1.starts_with("prefetchit1"))
                .unwrap()
                .1,
        );
        assert_same_run(&input, &output, &[]);
    }
}
