//! Inlined code leaves every register as the call did, and unwinds rightly at every instruction.

mod frames;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

const FUNCTIONS: usize = 150;

pub fn trials() -> Vec<Trial> {
    vec![
        trial(
            "inlining::random_frames_by_a_random_profile",
            by_a_random_profile,
        ),
        trial("inlining::random_frames_by_their_counts", by_their_counts),
        trial(
            "inlining::none_where_a_handler_redirects_the_program",
            redirecting_handler,
        ),
        trial("inlining::verify_rejects_lost_flags", lost_flags),
        trial("inlining::none_in_a_block_of_many_calls", crowded_block),
        trial("inlining::a_skipped_callee_is_still_called", skipped_callee),
        trial(
            "inlining::is_the_default_where_debuggers_can_show_it",
            defaults,
        ),
    ]
}

fn random_frames(dir: &Path, name: &str) -> PathBuf {
    let source = dir.join("frames.s");
    fs::write(&source, frames::program(seed_of(name), FUNCTIONS)).unwrap();
    let sources = [testdata("inputs/random_frames.c"), source];
    link(&sources, "gcc -O1", &dir.join("input"))
}

/// How many lines of the callers' code have `text`.
fn count_in_callers(binary: &Path, text: &str) -> usize {
    let listing = cmd!["objdump", "-d", "--no-show-raw-insn", binary].text();
    let is_caller = |it: &&str| {
        let name = it.lines().next().unwrap_or_default();
        name.contains("<caller") && !name.contains(".__old")
    };
    let lines = listing.split("\n\n").filter(is_caller).flat_map(str::lines);
    lines.filter(|line| line.contains(text)).count()
}

#[track_caller]
fn assert_inlined_rightly(input: &Path, output: &Path) {
    let (side_exits, stack) = (
        count_in_callers(output, "rex call"),
        count_in_callers(output, "(%rsp)"),
    );
    assert!(
        side_exits > FUNCTIONS / 10 && stack > FUNCTIONS / 10,
        "{side_exits}, {stack}"
    );
    cmd![input].text();
    assert_same_run(input, output, &[]);
}

fn by_a_random_profile(dir: &Path) {
    let input = random_frames(dir, "random profile");
    let dump = dump(&input);
    let mut profiles =
        (seed_of("frames") / 2..).map(|seed| random_extended_profile(&dump, seed, |_| true));
    let profile = profiles.find(|it| it.contains("@frames.1")).unwrap();
    let output = shuffle_by(&input, &dir.join("output"), |_| profile.clone());
    assert_inlined_rightly(&input, &output.poisoned());
    diff_of_layouts(&input, &output.path, None);

    let again = shuffle(&output.path, seed_of("again"), &dir.join("again"));
    assert_same_run(&input, &again.path, &[]);

    rewrite(&input, with_cold_left_behind(&profile), &output.path, &[]);
    assert_same_run(&input, &output.path, &[]);
}

fn by_their_counts(dir: &Path) {
    let (input, output) = (random_frames(dir, "counts"), dir.join("output"));
    let counted = count(dir, "input", &input, &["unstepped".as_ref()]);
    rewrite(&input, &counted.profile, &output, &[]);
    assert_inlined_rightly(&input, &output);
    diff_of_layouts(&input, &output, Some(&counted.path));

    // As released profiles have it, the request is for whole functions with no frame.
    rewrite(
        &input,
        counted.profile.replace("@frames.1 deferred\n", ""),
        &output,
        &[],
    );
    assert_eq!(
        count_in_callers(&output, "(%rsp)") + count_in_callers(&output, "rex call"),
        0
    );
    assert_same_run(&input, &output, &["unstepped".as_ref()]);
}

fn skipped_callee(dir: &Path) {
    let (input, output) = (
        compile(dir, "programs/fast_paths.cpp", "clang++-22 -O2", ""),
        dir.join("output"),
    );
    let (take, profile) = ("_Z4takeP4Poolli", count(dir, "input", &input, &[]).profile);
    assert!(
        profile
            .lines()
            .any(|it| it.starts_with("@inline.1") && it.ends_with(take))
    );
    rewrite(&input, profile, &output, &["--strict", "--skip", take]);
    let calls = |binary| {
        cmd!["objdump", "-d", binary]
            .text()
            .matches(&format!("<{take}>\n"))
            .count()
    };
    assert!(calls(&output) >= 2 * calls(&input));
    assert_same_run(&input, &output, &[]);
}

fn redirecting_handler(dir: &Path) {
    for compiler in [
        "gcc -O2",
        "clang-22 -O0 -fno-pic",
        "gcc -O0 -DINDIRECT",
        "clang-22 -O2 -DINDIRECT",
    ] {
        let link_flags = if compiler.contains("-fno-pic") {
            "-no-pie -s"
        } else {
            ""
        };
        let input = compile(dir, "inputs/resumes_elsewhere.c", compiler, link_flags);
        let (profile, output) = (
            count(dir, compiler, &input, &[]).profile,
            dir.join("output"),
        );
        assert!(profile.contains("\n@inline.1 "), "{compiler}");
        rewrite(&input, profile, &output, &["--strict"]);
        assert_same_run(&input, &output, &["fault".as_ref()]);
    }
}

/// Both files are changed alike, so that the caller adds the carry too.
fn lost_flags(dir: &Path) {
    let (input, output) = (
        compile(dir, "inputs/returns_flags.c", "gcc -O2", ""),
        dir.join("output"),
    );
    let profile = "v1\n@frames.1 deferred\nf checked\nc 0\n@inline.1 0 doubled\n";
    rewrite(&input, profile, &output, &["--strict"]);
    cmd![output].text();
    for file in [&input, &output] {
        let mut bytes = fs::read(file).unwrap();
        for at in 0..bytes.len() - 5 {
            if bytes[at..].starts_with(&[0x05, 0x67, 0x45, 0x23, 0x01]) {
                bytes[at] = 0x15;
            }
        }
        write_program(file, &bytes);
    }
    restitch!["verify", input, output]
        .outcome()
        .assert_exit(1)
        .assert_stderr_has("flags that are lost");
}

/// Each cut would copy the block's list of landing pads.
fn crowded_block(dir: &Path) {
    let source = "[[gnu::noinline]] int leaf(int n) { if (n < 0) throw n; return n + 1; }\n\
                  struct Guard { ~Guard() { asm(\"nop\"); } };\n\
                  int main(int n, char **) { Guard guard; for (int i = 0; i < 999; i++) { CALLS } return n < 0; }";
    for (calls, is_inlined) in [(10, true), (100, false)] {
        fs::write(
            dir.join("calls.cpp"),
            source.replace("CALLS", &"n = leaf(n);".repeat(calls)),
        )
        .unwrap();
        let input = compile(dir, dir.join("calls.cpp"), "g++ -O2", "");
        let profile = count(dir, &calls.to_string(), &input, &[]).profile;
        assert_eq!(profile.contains("\n@inline.1 "), is_inlined);
    }
}

fn defaults(dir: &Path) {
    for (flags, option, is_inlined) in [
        ("", "--quiet", true),
        ("-g", "--quiet", true),
        ("-g", "--no-inline", false),
        ("-g -gpubnames", "--quiet", false),
        ("-g -gpubnames", "--inline", true),
    ] {
        let input = compile(
            dir,
            "programs/fast_paths.cpp",
            &format!("clang++-22 -O2 {flags}"),
            "",
        );
        let [output, profile] = ["output", "profile"].map(|it| dir.join(it));
        restitch![
            "optimize",
            input,
            "-o",
            output,
            "--strict",
            "--save-profile",
            profile,
            option,
            "--",
            "{}"
        ]
        .text();
        let profile = fs::read_to_string(profile).unwrap();
        assert_eq!(
            profile.contains("\n@inline.1 "),
            is_inlined,
            "{flags} {option}"
        );
        assert_same_run(&input, &output, &[]);
    }
}
