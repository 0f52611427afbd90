//! `restitch diff`, the gates for CI, and the commands in docs/comparing.md.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("comparing::lua_with_clang", lua_with_clang),
        trial("comparing::exceptions", exceptions),
        trial("comparing::tiny_functions", tiny_functions),
        trial("comparing::stripped_rewrites", stripped_rewrites),
        trial("comparing::missing_weight", missing_weight),
        trial("comparing::unused_entries", unused_entries),
        trial("comparing::only_a_jump", only_a_jump),
        trial("comparing::old_bodies", old_bodies),
        trial("comparing::blocks", blocks),
        trial("comparing::fail_if_worse", fail_if_worse),
        trial("comparing::rewrite_gates", rewrite_gates),
        trial("comparing::bad_requests", bad_requests),
        trial("comparing::documented_commands", documented_commands),
    ]
}

#[track_caller]
fn assert_near(side: &Value, counted: &Counted) {
    let reported = side["metrics"]["taken_branches"].as_f64().unwrap();
    let counted = counted.taken_branches;
    assert!((reported / counted - 1.0).abs() < 0.02, "{counted}: {side}");
}

fn lua_with_clang(dir: &Path) {
    let Corpus {
        program, training, ..
    } = corpus("lua");
    let (input, ours) = (
        count(dir, "input", &program, &[&training]),
        dir.join("ours"),
    );
    // Clang moves the cold blocks too.
    let all_moving = |profile: &str| {
        profile
            .replace("@cold.1 stays\n", "")
            .replace("@keep.1 place\n", "")
    };
    let plain = String::from_iter(
        (input.profile.split_inclusive('\n')).filter(|it| !it.starts_with("@inline.1")),
    );
    assert!(rewrite(&program, all_moving(&plain), &ours, &[]).clones > 100);
    let mut relink = limited(1800, repository("scripts/corpus.sh"));
    relink
        .arg("lua-relink")
        .env("RESTITCH_PROFILE", &input.path);
    let theirs = PathBuf::from(relink.text().trim());

    let comparison = diff(&ours, &theirs, Some(&input.path));
    assert_eq!(
        comparison["same_layout"], true,
        "{}",
        comparison["functions"][0]
    );
    for (side, program) in [("a", &ours), ("b", &theirs)] {
        assert_near(&comparison[side], &count(dir, side, program, &[&training]));
    }
    let uninlined = &comparison["a"]["metrics"]["taken_branches"];

    // Without their input, two builds can be told to be the same only if whole functions are inlined.
    let whole_leaves = input.profile.replace("@frames.1 deferred\n", "");
    rewrite(&program, all_moving(&whole_leaves), &ours, &[]);
    let comparison = diff(&ours, &theirs, Some(&input.path));
    assert_eq!(
        comparison["same_layout"], true,
        "{}",
        comparison["functions"][0]
    );
    assert!(comparison["inlining_blocks"].as_u64() > Some(5));
    let ratio = comparison["a"]["metrics"]["taken_branches"]
        .as_f64()
        .unwrap()
        / uninlined.as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 0.02, "{ratio}");

    let comparison = diff_of_layouts(&program, &ours, Some(&input.path));
    assert_near(&comparison["a"], &input);
    assert_eq!(comparison["functions"][0]["name"], "luaV_execute");
}

/// Random layouts have clones that the profile knows nothing of, and several parts.
fn exceptions(dir: &Path) {
    for (name, compiler, link_flags) in [("mapped", MAPPED_CLANG, ""), ("bare", "g++ -O2", "-s")] {
        let input = compile(dir, "corpus/exceptions.cpp", compiler, link_flags);
        let counted = count(dir, name, &input, &[]);
        let output = shuffle(&input, seed_of(name), &dir.join("shuffled"));
        let comparison = diff_of_layouts(&input, &output.path, Some(&counted.path));
        assert_eq!(comparison["b"]["clones"], output.report.clones);
        assert_near(&comparison["a"], &counted);
        assert_eq!(comparison["b"]["profile_percent"], 100.0);
        assert_eq!(
            diff(&output.path, &output.path, None)["functions"],
            json!([])
        );
    }
}

/// An entry patch that is longer than its function is still read as one jump.
fn tiny_functions(dir: &Path) {
    let input = compile(dir, "inputs/tiny_functions.c", "clang-22 -O2", "");
    let is_tiny = |function: &Function| function.name.starts_with("tiny_");
    let once = shuffle_where(&input, seed_of("tiny"), &dir.join("once"), is_tiny);
    diff_of_layouts(&input, &once.path, None);

    cmd!["strip", once.path].text();
    let twice = shuffle(&once.path, seed_of("stripped"), &dir.join("twice"));
    let reasons = twice.dump.functions.iter().flat_map(|it| &it.skipped);
    assert_eq!(reasons.filter(|it| it.contains("entries")).count(), 0);
    assert_same_run(&input, &twice.path, &[]);
}

/// What `diff` says of an output depends on its code alone.
fn stripped_rewrites(dir: &Path) {
    let input = compile(dir, "inputs/evolving.c", "gcc -O2", "-s");
    let counted = count(dir, "input", &input, &[]);
    let (output, stripped, profile) = (
        dir.join("output"),
        dir.join("stripped"),
        Some(&*counted.path),
    );
    rewrite(&input, &counted.profile, &output, &[]);
    cmd!["strip", output, "-o", stripped].text();
    let with_symbols = diff_of_layouts(&input, &output, profile);
    let taken = with_symbols["b"]["metrics"]["taken_branches"]
        .as_f64()
        .unwrap();
    assert!(
        (taken / counted.taken_after_layout - 1.0).abs() < 0.01,
        "{taken}"
    );
    assert!(with_symbols["statuses"]["reordered"].as_u64() > Some(0));
    let (without, backwards) = (
        diff_of_layouts(&input, &stripped, profile),
        diff_of_layouts(&stripped, &input, profile),
    );
    assert_eq!(without["b"]["metrics"], with_symbols["b"]["metrics"]);
    assert_eq!(backwards["a"]["metrics"], with_symbols["b"]["metrics"]);

    let shuffled = shuffle(&input, seed_of("stripped"), &dir.join("shuffled")).path;
    let two = |b: &Path, input: &Path| {
        restitch![
            "diff",
            stripped,
            b,
            "--input",
            input,
            "--profile",
            counted.path,
            "--json"
        ]
        .outcome()
    };
    let both: Value = two(&shuffled, &input).assert_exit(0).json();
    assert_eq!(both["a"]["metrics"], with_symbols["b"]["metrics"]);
    assert_eq!(
        both["b"]["metrics"],
        diff_of_layouts(&input, &shuffled, profile)["b"]["metrics"]
    );
    assert_eq!(both["same_layout"], false);
    assert_eq!(two(&stripped, &input).json::<Value>()["same_layout"], true);
    two(&shuffled, &output)
        .assert_exit(2)
        .assert_stderr_has("--input must name");

    // An output that does something else is not taken for a rewrite.
    let (sample, damaged) = (testdata("sample/sample"), dir.join("damaged"));
    rewrite(&sample, "v1\nf chain_length\nc 0\n", &output, &[]);
    let mut bytes = fs::read(&output).unwrap();
    let lea_times_three = [0x48, 0x8d, 0x3c, 0x7f];
    let at = bytes.windows(4).rposition(|it| it == lea_times_three);
    bytes[at.unwrap() + 3] = 0xbf;
    fs::write(&damaged, bytes).unwrap();
    let comparison = diff(&sample, &damaged, None);
    assert_eq!(comparison["verified"], false);
    assert_eq!(comparison["statuses"]["changed"], 1);
}

/// A function that stays is the same, though its one jump now leads to new code.
fn only_a_jump(dir: &Path) {
    let (source, input, output) = (dir.join("jump.c"), dir.join("input"), dir.join("output"));
    let text = "__attribute__((noipa)) int work(int n) { return n < 2 ? 0 : work(n - 1) * work(n - 2); }\n\
                __attribute__((noipa)) int alias(int n) { return work(n); }\n\
                int main(int count) { return alias(count) + 1; }\n";
    fs::write(&source, text).unwrap();
    cmd!["gcc", "-O2", "-fcf-protection=none", source, "-o", input].text();
    for moved in ["work", "alias"] {
        rewrite(&input, format!("v1\nf {moved}\nc 0\n"), &output, &[]);
        let mut command = restitch!["diff", input, output, "--function=alias", "--json"];
        let comparison: Value = command.outcome().json();
        let alias = &comparison["functions"][0];
        assert_eq!(alias["status"], "same");
        assert_eq!(
            alias["a"]["address"] != alias["b"]["address"],
            moved == "alias"
        );
    }
}

fn runs(block_or_edge: &Value) -> u64 {
    block_or_edge["count"].as_u64().unwrap_or(0)
}

fn leaving(block: &Value) -> u64 {
    block["edges"].as_array().unwrap().iter().map(runs).sum()
}

/// Counts must find their way through the old body and back, and past prefetches.
fn old_bodies(dir: &Path) {
    let input = compile(dir, "inputs/evolving.c", "gcc -O2", "");
    let (counted, output) = (count(dir, "input", &input, &[]), dir.join("output"));
    let profile = random_extended_profile(&dump(&input), seed_of("old"), |_| true);
    rewrite(&input, with_cold_left_behind(&profile), &output, &[]);
    let comparison = diff_of_layouts(&input, &output, Some(&counted.path));
    let mut runs_in_old_bodies = 0;
    for function in comparison["functions"].as_array().unwrap() {
        let name = function["name"].as_str().unwrap();
        let mut command = restitch!["diff", input, output, "--function", name, "--json"];
        let one: Value = command.arg("--profile").arg(&counted.path).outcome().json();
        let [olds, news] =
            ["a", "b"].map(|it| one["functions"][0][it]["blocks"].as_array().unwrap());
        for (at, old) in olds.iter().enumerate().filter(|it| it.1["role"] == "code") {
            let copies = Vec::from_iter(news.iter().filter(|it| it["counterpart"] == at));
            for figure in [runs, leaving] {
                let shared: u64 = copies.iter().map(|it| figure(it)).sum();
                assert!(
                    shared.abs_diff(figure(old)) <= 2 * copies.len() as u64,
                    "{name}: {old} {copies:?}"
                );
            }
        }
        let staying = news.iter().filter(|it| it["in_old_body"] == true);
        runs_in_old_bodies += staying.map(runs).sum::<u64>();
    }
    assert!(runs_in_old_bodies > 0);

    // Without the input, such functions are not lost from sight, and the way out is named.
    let other = dir.join("other");
    rewrite(&input, &counted.profile, &other, &[]);
    let outcome = restitch!["diff", other, output, "--json"].outcome();
    let blind: Value = outcome.assert_stderr_has("with --input").json();
    assert_eq!(blind["a"]["functions"], comparison["a"]["functions"]);
}

fn unused_entries(dir: &Path) {
    let (source, input) = (dir.join("aliased.c"), dir.join("aliased"));
    let text = "int main(void) { return 0; }\nint other(void) __attribute__((alias(\"main\")));";
    fs::write(&source, text).unwrap();
    cmd!["gcc", "-O2", source, "-o", input].text();
    let entries = ["main", "other", "gone"].map(|name| format!("f {name}\nc 0\ng 0:7\n"));
    let profile = dir.join("profile");
    fs::write(&profile, format!("v1\n{}", entries.concat())).unwrap();
    let comparison: Value = restitch!["diff", input, input, "--profile", profile, "--json"]
        .outcome()
        .json();
    let skipped = comparison["skipped"].as_array().unwrap();
    let reason = |name: &str| &skipped.iter().find(|it| it["function"] == name).unwrap()["reason"];
    assert_eq!(reason("other"), "another entry names the same code");
    assert_eq!(reason("gone"), "no function of that name is in the binary");
}

fn missing_weight(dir: &Path) {
    let input = compile(dir, "inputs/evolving.c", MAPPED_CLANG, "");
    let (counted, unrelated) = (count(dir, "input", &input, &[]), testdata("sample/sample"));
    let outcome = restitch![
        "diff",
        input,
        unrelated,
        "--profile",
        counted.path,
        "--fail-if-worse=100"
    ]
    .outcome();
    outcome
        .assert_exit(1)
        .assert_stderr_has("0.0% of the profile's weight is on both sides");
    let row = outcome
        .stdout
        .lines()
        .find(|it| it.starts_with("taken branches"));
    assert!(!row.unwrap().contains('%'), "{outcome}");
}

fn blocks(dir: &Path) {
    let input = dir.join("input");
    let compiler = "clang-22 -O0 -fbasic-block-address-map";
    let built = compile(dir, "inputs/defining_example.ll", compiler, "");
    llvm![
        "llvm-objcopy",
        "--redefine-sym=example=_ZN2ns7exampleEi",
        built,
        input
    ]
    .text();
    let (output, other) = (dir.join("output"), dir.join("other"));
    let profile = "v1\nf _ZN2ns7exampleEi\np 1 3 4\nc 0 1 3.1 4.1 6\nc 2 3 4\n\
                   g 0:5,1:5 1:5,3.1:5 3.1:5,4.1:5 4.1:5,6:5 6:5\n";
    rewrite(&input, profile, &output, &[]);
    let show = |name: &str| {
        let profile = output.with_extension("profile");
        restitch![
            "diff",
            input,
            output,
            "--function",
            name,
            "--profile",
            profile
        ]
    };

    let text = show("ns::example").text();
    for wanted in [
        "ns::example(int): reordered",
        "je     <block 2>",
        "block 4.1 (count 5, clone, jump dropped)",
        "block 0 (count 5, inverted, jump dropped)",
    ] {
        assert!(text.contains(wanted), "{wanted} in {text}");
    }
    let comparison: Value = show("_ZN2ns7exampleEi").arg("--json").outcome().json();
    let blocks = comparison["functions"][0]["b"]["blocks"]
        .as_array()
        .unwrap();
    let places = blocks
        .iter()
        .map(|it| format!("{}:{}", it["part"], it["id"].as_str().unwrap()));
    assert_eq!(
        Vec::from_iter(places).join(" "),
        "0:0 0:1 0:3.1 0:4.1 0:6 1:2 1:3 1:4 2:5"
    );

    // The same ids in the same order, but each clone stands where the other did.
    let paths = "v1\nf _ZN2ns7exampleEi\np 1 3\np 2 3\n";
    rewrite(&input, format!("{paths}c 0 3.1 3.2\n"), &output, &[]);
    rewrite(&input, format!("{paths}c 0 3.2 3.1\n"), &other, &[]);
    assert_eq!(diff(&output, &other, None)["statuses"]["reordered"], 1);
}

fn fail_if_worse(dir: &Path) {
    let input = compile(dir, "inputs/evolving.c", MAPPED_CLANG, "");
    let (counted, output) = (count(dir, "input", &input, &[]), dir.join("output"));
    rewrite(&input, &counted.profile, &output, &[]);
    let gate = |a: &Path, b: &Path, flag: &str| {
        restitch!["diff", a, b, "--profile", counted.path, flag, "--json"].outcome()
    };
    gate(&input, &output, "--fail-if-worse").assert_exit(0);
    gate(&input, &input, "--fail-if-worse").assert_exit(0);
    let failed = gate(&output, &input, "--fail-if-worse");
    failed
        .assert_exit(1)
        .assert_stderr_has("more taken branches");
    let failure = failed.json::<Value>()["failure"].clone();
    assert!(failure.as_str().unwrap().contains("more taken branches"));
    gate(&output, &input, "--fail-if-worse=5").assert_exit(1);
    gate(&output, &input, "--fail-if-worse=100000%").assert_exit(0);
}

fn rewrite_gates(dir: &Path) {
    let (input, output) = (testdata("sample/sample"), dir.join("output"));
    let profile = "v1\nf chain_length\nc 0\ng 0:90\nf print\nc 0\ng 0:10\n";
    let attempt = |options: &[&str]| {
        fs::write(&output, "earlier").unwrap();
        let outcome = try_rewrite(&input, profile, &output, options);
        let is_untouched = fs::read(&output).unwrap() == b"earlier";
        assert_eq!(is_untouched, !outcome.status.success(), "{outcome}");
        outcome
    };
    attempt(&["--skip", "print", "--min-applied", "90"]).assert_exit(0);
    attempt(&["--skip", "print", "--min-applied", "90.5%"])
        .assert_exit(1)
        .assert_stderr_has("90.0% of the profile's weight");
    attempt(&["--min-applied", "100"]).assert_exit(0);

    let [before, after] = [&input, &output].map(|it| fs::metadata(it).unwrap().len() as f64);
    let growth = 100.0 * (after / before - 1.0);
    attempt(&["--max-growth", &(growth + 0.1).to_string()]).assert_exit(0);
    attempt(&["--max-growth", &(growth - 0.1).to_string()])
        .assert_exit(1)
        .assert_stderr_has("would grow");
    let failed: Value = attempt(&["--skip", "print", "--min-applied", "95", "--json"])
        .assert_exit(1)
        .json();
    assert_eq!(failed["applied_percent"], 90.0);
    assert!(
        failed["failure"]
            .as_str()
            .unwrap()
            .contains("--min-applied")
    );
    attempt(&["--max-growth", "much"]).assert_exit(2);
}

fn bad_requests(dir: &Path) {
    let (sample, uncounted) = (dir.join("sample"), testdata("sample/sample.profile"));
    fs::copy(testdata("sample/sample"), &sample).unwrap();
    let foreign = dir.join("foreign.profile");
    fs::write(&foreign, "v1\nf other\nc 0\ng 0:1\n").unwrap();
    for (mut command, message) in [
        (restitch!["diff", sample, uncounted], "sample.profile: "),
        (restitch!["diff", sample, dir.join("none")], "none"),
        (
            restitch!["diff", sample, sample, "--function", "f"],
            "no function is named f",
        ),
        (
            restitch!["diff", sample, sample, "--fail-if-worse"],
            "--profile",
        ),
        (
            restitch!["diff", sample, sample, "--profile", uncounted],
            "no counts",
        ),
        (
            restitch!["diff", sample, sample, "--profile", foreign],
            "matches nothing",
        ),
        (
            restitch!["diff", sample, sample, "--html", sample],
            "would overwrite",
        ),
    ] {
        command.outcome().assert_exit(2).assert_stderr_has(message);
    }
}

/// Each `$` line of a console block must succeed and print the lines under it, in that order.
fn documented_commands(dir: &Path) {
    symlink(testdata(""), dir.join("testdata")).unwrap();
    symlink(restitch_path(), dir.join("restitch")).unwrap();
    let path = format!("{}:{}", dir.display(), std::env::var("PATH").unwrap());
    let page = fs::read_to_string(repository("docs/comparing.md")).unwrap();
    let blocks = page.split("```console").skip(1);
    let sessions = blocks.map(|rest| rest.split("```").next().unwrap());
    let steps: Vec<&str> = sessions.flat_map(|it| it.split("\n$ ").skip(1)).collect();
    assert!(steps.iter().filter(|it| it.starts_with("objdump")).count() >= 3);
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    for step in steps {
        let mut lines = step.lines();
        let mut shell = cmd!["bash", "-eo", "pipefail", "-c", lines.next().unwrap()];
        let printed = shell.current_dir(dir).env("PATH", &path).text();
        let mut rest = printed.lines().map(words);
        for wanted in lines.map(words).filter(|it| !it.is_empty() && it != "...") {
            assert!(
                rest.any(|it| it == wanted),
                "{wanted:?} in {step}\n{printed}"
            );
        }
    }
}
