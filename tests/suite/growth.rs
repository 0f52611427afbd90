//! Keeping the output small: cold blocks stay in their old bodies, and a budget is met.

use std::fs;
use std::path::Path;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("growth::old_code_may_not_name_a_copied_table", |dir| {
            for flags in ["", "-fno-asynchronous-unwind-tables"] {
                old_table(dir, &format!("{MAPPED_CLANG} {flags}"));
            }
        }),
        trial("growth::fits_a_budget", fits_a_budget),
    ];
    for (name, compiler, link_flags) in [
        ("clang", MAPPED_CLANG, ""),
        ("gcc", "gcc -O2 -g -fcf-protection", ""),
        ("fixed", "clang-22 -O2 -g -fno-pic", "-no-pie"),
    ] {
        trials.push(trial(
            format!("growth::control_comes_back_with_{name}"),
            move |dir| {
                comes_back(
                    dir,
                    &compile(dir, "inputs/rare_opcode.c", compiler, link_flags),
                );
            },
        ));
    }
    trials
}

fn comes_back(dir: &Path, input: &Path) {
    let output = dir.join("out");
    restitch!["optimize", "--strict", input, "-o", output, "--", "{}"].text();
    assert_same_run(input, &output, &["rare".as_ref()]);
    let stripped = dir.join("stripped");
    cmd!["llvm-strip-22", output, "-o", stripped].text();
    restitch!["verify", input, stripped].text();

    // The rare opcodes run in the old body, and the 300,000 rounds behind them do not.
    let file = format!("--callgrind-out-file={}", dir.join("callgrind").display());
    cmd!["strip", "--strip-debug", output, "-o", stripped].text();
    cmd![
        "valgrind",
        "--tool=callgrind",
        "--compress-strings=no",
        file,
        stripped,
        "rare"
    ]
    .outcome()
    .assert_exit(0);
    let (mut is_old, mut in_old_body, mut is_call) = (false, 0, false);
    for line in fs::read_to_string(dir.join("callgrind")).unwrap().lines() {
        if let Some(name) = line.strip_prefix("fn=") {
            is_old = name.starts_with("interpret.__old");
        } else if let (true, false, Some((_, cost))) = (is_old, is_call, line.split_once(' ')) {
            in_old_body += cost.parse::<u64>().unwrap_or(0);
        }
        is_call = line.starts_with("calls=");
    }
    assert!(
        (10..200).contains(&in_old_body),
        "{in_old_body} instructions"
    );

    let script = [
        "-ex",
        "break other",
        "-ex",
        "run rare",
        "-ex",
        "up",
        "-ex",
        "print rounds",
        "-ex",
        "bt",
    ];
    let seen = cmd!["gdb", "-batch", "-nx", output].args(script).text();
    for expected in [
        " in interpret (",
        "rare_opcode.c:17",
        "= 300000",
        " in main (",
    ] {
        assert!(seen.contains(expected), "{seen}");
    }
}

/// Puts back the old instruction that takes the table's address.
fn old_table(dir: &Path, compiler: &str) {
    let (input, output) = (
        compile(dir, "inputs/rare_opcode.c", compiler, ""),
        dir.join("out"),
    );
    restitch!["optimize", "--strict", input, "-o", output, "--", "{}"].text();
    let (old, mut new) = (fs::read(&input).unwrap(), fs::read(&output).unwrap());
    let is_lea = |it: &[u8]| matches!(it, [0x48 | 0x4c, 0x8d, modrm, ..] if modrm & 0xc7 == 5);
    let mut restored = 0;
    for at in (0..old.len() - 7).filter(|&at| is_lea(&old[at..])) {
        if new[at] == 0xe9 && new[at + 5..at + 7] == [0xcc; 2] {
            new[at..at + 7].copy_from_slice(&old[at..at + 7]);
            restored += 1;
        }
    }
    assert!(restored > 0);
    write_program(&output, &new);
    let outcome = restitch!["verify", input, output].outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("old code uses a jump table beside its copy");
}

fn fits_a_budget(dir: &Path) {
    let (input, workload) = (corpus("lua").program, testdata("inputs/brief.lua"));
    let (stripped, output, profile) = (dir.join("lua"), dir.join("out"), dir.join("profile"));
    cmd!["llvm-strip-22", input, "-o", stripped].text();
    let size = |path: &Path| fs::metadata(path).unwrap().len() as f64;
    let optimize = |limit: f64| {
        let mut command = restitch![
            "optimize",
            stripped,
            "-o",
            output,
            "--save-profile",
            profile
        ];
        command
            .args([&format!("--max-growth={limit}"), "--", "{}"])
            .arg(&workload)
            .outcome()
    };
    let growth = || 100.0 * (size(&output) / size(&stripped) - 1.0);
    optimize(500.0).assert_exit(0);
    let limit = growth() * 0.7;
    optimize(limit).assert_exit(0);
    assert!(
        (limit * 0.8..=limit).contains(&growth()),
        "{} for {limit}",
        growth()
    );
    assert_same_run(&stripped, &output, &[&workload]);
    optimize(0.01)
        .assert_exit(1)
        .assert_stderr_has("--max-growth allows 0.01%");
}
