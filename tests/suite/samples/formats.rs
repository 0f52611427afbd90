//! The forms in which perf, BOLT and LLVM write their files, and profiles as a team keeps them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::recordings::{bolt_fdata, branch_recording, record, trace};
use super::{FIXED, MACHINE, MANY_ROUNDS, TRACEABLE, assembled, parse, profile};
use crate::instrumentation::instrument;
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("samples::perf_forms", perf_forms),
        trial("samples::exact_fdata", exact_fdata),
        trial("samples::fdata_of_tail_calls", fdata_of_tail_calls),
        trial("samples::local_functions", local_functions),
        trial("samples::compressed_map", compressed_map),
        trial("samples::recorded_on_output", recorded_on_output),
        trial("samples::gzip", gzip),
        trial("samples::merged_profiles", merged_profiles),
    ]
}

/// Each edge that ran, with clones added to their originals.
fn edges(profile: &str, function: &str) -> BTreeMap<(u32, u32), u64> {
    let entry = profile
        .split(&format!("\nf {function}\n"))
        .nth(1)
        .expect(function);
    let counts = entry.lines().find_map(|it| it.strip_prefix("g ")).unwrap();
    let pair = |text: &str| -> (u32, u64) {
        let (id, count) = text.split_once(':').unwrap();
        (
            id.split('.').next().unwrap().parse().unwrap(),
            count.parse().unwrap(),
        )
    };
    let mut edges = BTreeMap::new();
    for mut pairs in counts.split(' ').map(|field| field.split(',').map(pair)) {
        let from = pairs.next().unwrap().0;
        pairs.for_each(|(to, count)| *edges.entry((from, to)).or_default() += count);
    }
    edges
}

/// The profile of one instrumented run.
fn counted(dir: &Path, program: &Path, arguments: &[&str]) -> String {
    let counting = program.with_added_extension("counting");
    let counts = instrument(program, &counting, &[]);
    fs::write(&counts, "").unwrap();
    cmd![counting].args(arguments).text();
    profile(dir, program, &[&counts], &[]).1
}

/// perf itself converts each form to a plain file, which must give the same profile.
fn perf_forms(dir: &Path) {
    // With `-z`, perf lists no build ids.
    let input = compile(dir, MACHINE, MAPPED_CLANG, "-Wl,--build-id=none");
    let record = |name: &str, options: &[&str]| {
        let mut perf = cmd!["perf", "record", "-N", "-F8000", "-o", dir.join(name)];
        perf.args(options).arg(&input).arg(MANY_ROUNDS).text();
        dir.join(name)
    };
    let clock = "-ecpu-clock:u";
    let (packed, plain) = (record("packed", &[clock, "-z", "-m1"]), dir.join("plain"));
    cmd!["perf", "inject", "-i", packed, "-o", plain].text();
    let made = |data: &Path| profile(dir, &input, &[data], &[]).1;
    assert_eq!(made(&packed), made(&plain));

    for (name, options) in [
        ("folder", &[clock, "--threads"][..]),
        ("both", &[clock, "--threads", "-z"]),
    ] {
        let folder = record(name, options);
        assert!(parse(&made(&folder)).clusters("classify").is_some());
        assert_eq!(made(&folder.join("data")), made(&folder));
    }

    // `_start` takes a page fault, and no time.
    let faults = "-epage-faults/period=1/u";
    assert!(
        parse(&made(&record("faults", &[faults])))
            .clusters("_start")
            .is_some()
    );
    let (mixed, saved) = (record("mixed", &[faults, clock]), dir.join("saved"));
    let outcome = restitch!["profile", input, mixed, "-o", saved].outcome();
    outcome
        .assert_exit(0)
        .assert_stderr_has("only those of the clock");
    let samples = cmd!["perf", "script", "-i", mixed, "-Fevent,ip,sym"].text();
    let took_time = samples
        .lines()
        .any(|it| it.contains("clock") && it.ends_with(" _start"));
    let made = parse(&fs::read_to_string(saved).unwrap());
    assert!(made.clusters("run").is_some());
    assert_eq!(made.clusters("_start").is_some(), took_time);
}

fn exact_fdata(dir: &Path) {
    for compiler in ["clang-22 -O0", "clang-22 -O2", "gcc -O1", MAPPED_CLANG] {
        let input = compile(dir, MACHINE, compiler, "-Wl,--emit-relocs");
        let ours = counted(dir, &input, &[]);
        let bolts = profile(dir, &input, &[&bolt_fdata(dir, &input, &[])], &[]).1;
        for function in ["run", "classify"] {
            assert_eq!(
                edges(&bolts, function),
                edges(&ours, function),
                "{compiler}"
            );
        }
    }
}

/// BOLT counts no way past a conditional tail call, and none towards one.
fn fdata_of_tail_calls(dir: &Path) {
    let main = "push %rbx\n.cfi_adjust_cfa_offset 8\nmov $800, %ebx
        1: mov %ebx, %edi\ncall early\ncall late\ndec %ebx\njnz 1b
        xor %eax, %eax\npop %rbx\n.cfi_adjust_cfa_offset -8\nret";
    let early = "test $7, %edi\njz slow\ninc %eax\nret";
    let late = "test $1, %edi\njz 1f\ntest $2, %edi\njz 1f\ntest $1, %edi\njnz slow\ninc %eax\nret\n1: ret";
    let slow = "mov $0, %eax\nret";
    let input = assembled(
        dir,
        &[
            ("main", main),
            ("early", early),
            ("late", late),
            ("slow", slow),
        ],
    );
    let ours = counted(dir, &input, &[]);
    let bolts = profile(dir, &input, &[&bolt_fdata(dir, &input, &[])], &[]).1;
    for function in ["early", "late"] {
        assert_eq!(edges(&bolts, function), edges(&ours, function));
    }
}

/// Builds in `dir`, from sources in a folder below it.
fn namesakes(dir: &Path, name: &str, flags: &str) -> PathBuf {
    let mut command = cmd![
        "clang-22",
        "-O2",
        "-fbasic-block-address-map",
        "-fuse-ld=lld",
        "-o",
        name
    ];
    let sources = ["lib/namesakes.c", "lib/namesakes_other.c"];
    command
        .args(flags.split(' '))
        .args(sources)
        .current_dir(dir)
        .text();
    dir.join(name)
}

fn local_functions(dir: &Path) {
    cmd!["ln", "-s", testdata("programs"), dir.join("lib")].text();
    let moves_other_helper = |input: &Path, selector: &str| {
        let (output, text) = (
            dir.join("out"),
            format!("v1\n{selector}\nf helper\nc 0\nf main\nc 0\n"),
        );
        assert_eq!(rewrite(input, text, &output, &["--strict"]).rewritten, 2);
        let listing = llvm!["llvm-nm", "-j", "--no-sort", output].text();
        assert_eq!(listing.matches("helper.__old").count(), 1);
        let old = symbols(&output)["helper.__old"].0;
        let dump = dump(input);
        let helpers = dump.functions.iter().filter(|it| it.name == "helper");
        assert_eq!(helpers.map(|it| it.address).max(), Some(old), "{selector}");
    };
    // As `printf 'lib/namesakes_other.c;helper' | md5sum` gives it, with the bytes reversed.
    moves_other_helper(&namesakes(dir, "lines", "-gmlt"), "u 8b625811b7903a04");
    for (name, flags) in [
        ("five", "-g -gsplit-dwarf"),
        ("four", "-gdwarf-4 -gsplit-dwarf"),
    ] {
        let input = namesakes(dir, name, flags);
        moves_other_helper(&input, "m lib/namesakes_other.c");
        let is_split = |file: &PathBuf| file.extension().is_some_and(|it| it == "dwo");
        (files_in(dir).into_iter().filter(is_split)).for_each(|it| fs::remove_file(it).unwrap());
        let dump = dump(&input);
        assert_eq!(
            dump.function("other_unit").unit.as_deref(),
            Some("lib/namesakes_other.c")
        );
    }
}

fn compressed_map(dir: &Path) {
    let objects = [object("programs/switches.c", MAPPED_CLANG)];
    let flags = "clang-22 -fuse-ld=lld -Wl,--compress-sections=.llvm_bb_addr_map=zlib";
    let input = link(&objects, flags, &dir.join("packed"));
    let sections = llvm!["llvm-readelf", "-S", input].text();
    assert!(
        sections
            .lines()
            .any(|it| it.contains("LLVM_BB_ADDR_MAP") && it.contains(" LC "))
    );
    let output = shuffle(&input, 1, &dir.join("out"));
    assert!(output.dump.function("dense").is_mapped());
    assert!(address_map(&output.path).len() >= address_map(&input).len());
    assert_same_run(&input, &output.poisoned(), &[]);
}

fn gzip(dir: &Path) {
    let (sample, counts) = (testdata("sample/sample"), testdata("sample/sample.counts"));
    let (text, packed) = (
        profile(dir, &sample, &[&counts], &[]).1,
        dir.join("made.gz"),
    );
    restitch!["profile", sample, counts, "-o", packed].text();
    assert_eq!(cmd!["zcat", packed].text(), text);
    let packed = fs::read(packed).unwrap();
    let (first, second) = (dir.join("first"), dir.join("second"));
    rewrite(&sample, text, &first, &[]);
    rewrite(&sample, &packed, &second, &[]);
    cmd!["cmp", first, second].text();
    let outcome = try_rewrite(&sample, &packed[..packed.len() - 9], &second, &[]);
    outcome.assert_exit(2).assert_stderr_has("cut short");
}

fn merged_profiles(dir: &Path) {
    let input = compile(dir, MACHINE, MAPPED_CLANG, "");
    let [short, long] = ["100", "7000"].map(|rounds| {
        let text = counted(dir, &input, &[rounds]);
        fs::write(dir.join(rounds), &text).unwrap();
        (dir.join(rounds), text)
    });
    let merged = profile(dir, &input, &[&short.0, &long.0], &["--weights=30,2"]).1;
    for function in ["run", "classify"] {
        let mut expected = BTreeMap::new();
        for (text, weight) in [(&short.1, 30), (&long.1, 2)] {
            for (edge, count) in edges(text, function) {
                *expected.entry(edge).or_default() += weight * count;
            }
        }
        assert_eq!(edges(&merged, function), expected);
    }
    assert!(merged.contains(" halve 17000\n"), "{merged}");
    let outcome = restitch![
        "profile",
        input,
        short.0,
        "--weights=1,2",
        "-o",
        dir.join("none")
    ]
    .outcome();
    outcome
        .assert_exit(2)
        .assert_stderr_has("one number for each");

    // A profile of the release before adds to the counts of this one.
    let [old, new] = [("old.c", ""), ("new.c", "-DNEXT")].map(|(name, flag)| {
        fs::copy(testdata("inputs/evolving.c"), dir.join(name)).unwrap();
        compile(dir, dir.join(name), &format!("{MAPPED_CLANG} {flag}"), "")
    });
    let (earlier, saved) = (dir.join("earlier"), dir.join("saved"));
    fs::write(&earlier, counted(dir, &old, &[])).unwrap();
    let fresh = counted(dir, &new, &[]);
    let outcome = restitch![
        "profile",
        new,
        earlier,
        dir.join("new.counting.counts"),
        "-o",
        saved
    ]
    .outcome();
    outcome
        .assert_exit(0)
        .assert_stderr_has("this build does not have");
    let merged = fs::read_to_string(saved).unwrap();
    for function in ["steady", "score"] {
        let total = |text| edges(text, function).values().sum::<u64>();
        assert!(
            total(&merged).abs_diff(2 * total(&fresh)) <= total(&fresh) / 20,
            "{merged}"
        );
    }
}

/// Each round is laid out from a recording of the round before. Returns the last output.
fn assert_rounds_agree(dir: &Path, input: &Path, functions: [&str; 2], feature: &str) -> PathBuf {
    let (exact, output) = (counted(dir, input, &[]), dir.join("out"));
    let options = ["--recorded-on", output.to_str().unwrap(), "--inline"];
    let mut text = exact.clone();
    for round in 0..3 {
        rewrite(input, &text, &output, &["--strict"]);
        let data = branch_recording(dir, &output, &trace(&output));
        if round == 2 {
            cmd!["strip", "-R.restitch.claims", output].text();
        }
        text = profile(dir, input, &[&data], &options).1;
        assert!(text.contains(feature), "{text}");
        for function in functions {
            let (actual, truth) = (edges(&text, function), edges(&exact, function));
            for edge in truth.keys().chain(actual.keys()) {
                let [actual, truth] = [&actual, &truth].map(|it| *it.get(edge).unwrap_or(&0));
                let is_close = actual.abs_diff(truth) <= 1 + truth / 20;
                assert!(
                    is_close,
                    "round {round}, {function} {edge:?}: {actual}, not {truth}"
                );
            }
        }
    }
    output
}

fn recorded_on_output(dir: &Path) {
    let source = dir.join("leaf.c");
    let text = "volatile int odd, even;\n\
                __attribute__((noinline)) void leaf(int n) { if (n % 3) odd += n; else even = n; }\n\
                int main(void) { for (int n = 0; n < 900; n++) if (n % 5) leaf(n); else even++; }\n";
    fs::write(&source, text).unwrap();
    let input = compile(dir, source, "gcc -O1", FIXED);
    assert_rounds_agree(dir, &input, ["main", "leaf"], "\n@inline.1 ");

    let input = compile(dir, MACHINE, TRACEABLE, FIXED);
    let output = assert_rounds_agree(dir, &input, ["run", "classify"], "\np ");
    let options = ["--recorded-on", output.to_str().unwrap()];
    let data = record(dir, &output, MANY_ROUNDS, 4000);
    let made = parse(&profile(dir, &input, &[&data], &options).1);
    assert!(made.clusters("run").is_some() && made.clusters("classify").is_some());
    let mut command = restitch![
        "profile",
        testdata("sample/sample"),
        data,
        "-o",
        dir.join("none")
    ];
    let outcome = command.args(options).outcome();
    outcome
        .assert_exit(2)
        .assert_stderr_has("must name an output of");
}
