//! Debuggers, symbolizers and profilers see the output as they saw the input.

mod debugger;
mod files;
mod inlined_frames;
mod inlined_lines;
mod symbolizer;
mod trace_points;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

/// A name, a compiler with its flags, and flags for linking.
const BUILDS: &[(&str, &str, &str)] = &[
    ("clang", MAPPED_CLANG, ""),
    ("clang_unoptimised", "clang-22 -O0 -g -fno-pic", "-no-pie"),
    (
        "clang_dwarf4_types",
        "clang-22 -O2 -gdwarf-4 -xc++ -fdebug-types-section -gpubnames -gdwarf-aranges",
        "",
    ),
    (
        "clang_dwarf64",
        "clang-22 -O2 -g -gdwarf64 -ffunction-sections",
        "-Wl,--gc-sections",
    ),
    (
        "clang_names",
        "clang-22 -O2 -g -xc++ -fdebug-types-section -gpubnames",
        "",
    ),
    (
        "clang_lto",
        "clang-22 -O2 -g -flto",
        "-O2 -flto -fuse-ld=lld",
    ),
    (
        "clang_gdb_index",
        "clang-22 -O2 -g -ggnu-pubnames",
        "-fuse-ld=lld -Wl,--gdb-index",
    ),
    (
        "clang_debug_frame",
        "clang-22 -O2 -g -fno-asynchronous-unwind-tables",
        "",
    ),
    (
        "clang_zstd",
        MAPPED_CLANG,
        "-fuse-ld=lld -Wl,--compress-debug-sections=zstd",
    ),
    ("clang_split", "clang-22 -O2 -g -gsplit-dwarf -xc++", ""),
    (
        "clang_split_dwarf4",
        "clang-22 -O2 -gdwarf-4 -gsplit-dwarf",
        "",
    ),
    ("gcc", "gcc -O2 -g", ""),
    ("gcc_dwarf3", "gcc -O2 -gdwarf-3 -gstrict-dwarf", ""),
    (
        "gcc_dwarf4_zlib",
        "gcc -O2 -gdwarf-4 -fdebug-types-section",
        "-gz=zlib",
    ),
    ("gcc_lto", "gcc -O2 -g -flto", "-O2 -g -flto"),
    (
        "gcc_debug_frame",
        "gcc -O2 -g3 -fno-asynchronous-unwind-tables",
        "",
    ),
    ("gcc_split", "gcc -O2 -g -gsplit-dwarf", ""),
    (
        "gcc_split_dwarf4",
        "gcc -O2 -gdwarf-4 -gsplit-dwarf -fdebug-types-section",
        "",
    ),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("debug_info::sqlite", |dir| {
            let output = shuffle(
                &corpus("sqlite").program,
                seed_of("debug sqlite"),
                &dir.join("out"),
            );
            symbolizer::assert_same_sources(&output, 250_000);
            assert_no_new_errors(&output);
            debugger::assert_same_in_sqlite(&output, &corpus("sqlite").training);
        }),
        trial("debug_info::rust", |dir| {
            let input = dir.join("panics");
            cmd![
                "rustc",
                "--edition=2024",
                "-O",
                "-g",
                testdata("programs/panics.rs"),
                "-o",
                input
            ]
            .text();
            // Both the program's own units and some of the standard library's.
            let output = shuffle_where(&input, seed_of("debug rust"), &dir.join("out"), |it| {
                it.name.contains("panic")
            });
            symbolizer::assert_same_sources(&output, 2000);
            assert_no_new_errors(&output);
        }),
    ];
    for (name, compiler) in [
        ("clang", MAPPED_CLANG),
        ("gcc", "g++ -O2 -g"),
        ("gcc_dwarf4", "g++ -O2 -gdwarf-4 -gstrict-dwarf"),
    ] {
        trials.push(trial(format!("debug_info::cpp_by_{name}"), move |dir| {
            let input = compile(dir, "corpus/exceptions.cpp", compiler, "");
            let output = shuffle(&input, seed_of(name), &dir.join("out"));
            symbolizer::assert_same_sources(&output, 3000);
            if can_be_verified(compiler) {
                assert_no_new_errors(&output);
            }
        }));
    }
    for &(name, compiler, link_flags) in BUILDS {
        trials.push(trial(format!("debug_info::ledger::{name}"), move |dir| {
            let input = ledger(dir, compiler, link_flags);
            let output = shuffle(&input, seed_of(name), &dir.join("after"));
            assert_eq!(output.report.warnings, [""; 0]);
            assert_eq!(
                compressed_sections(&output.path),
                compressed_sections(&input)
            );
            let expected = match name {
                // gdb 13 misreads the input's own location lists, so the same code stands in.
                "clang_split" => {
                    let whole = dir.join("whole");
                    fs::create_dir(&whole).unwrap();
                    debugger::Session::record(&ledger(
                        &whole,
                        &compiler.replace(" -gsplit-dwarf", ""),
                        link_flags,
                    ))
                }
                _ => debugger::Session::record(&input),
            };
            symbolizer::assert_same_sources(&output, 150);
            let [before, after] =
                [&input, &output.path].map(|it| cmd!["readelf", "-w", it].outcome());
            assert!(
                !before.stderr.is_empty() || after.stderr.is_empty(),
                "{after}"
            );
            if can_be_verified(compiler) {
                assert_no_new_errors(&output);
            }
            // The output has its own.
            for file in files_in(dir)
                .iter()
                .filter(|it| it.extension().is_some_and(|it| it == "dwo"))
            {
                fs::remove_file(file).unwrap();
            }
            expected.assert_same_in(&output.path);
        }));
    }
    trials.extend(debugger::trials());
    trials.extend(files::trials());
    trials.extend(inlined_frames::trials());
    trials.extend(inlined_lines::trials());
    trials.extend(trace_points::trials());
    trials
}

/// As the suite's own, but without inlining, after which debuggers know fewer values.
#[track_caller]
fn shuffle_where(
    input: &Path,
    seed: u64,
    output: &Path,
    wanted: impl Fn(&Function) -> bool,
) -> Shuffled {
    shuffle_by(input, output, |dump| random_profile_of(dump, seed, wanted))
}

#[track_caller]
fn shuffle(input: &Path, seed: u64, output: &Path) -> Shuffled {
    shuffle_where(input, seed, output, |_| true)
}

/// Builds `dir/start` from two units. Any `.dwo` files are put beside it.
fn ledger(dir: &Path, compiler: &str, link_flags: &str) -> PathBuf {
    let mut words = compiler.split_whitespace();
    let driver = words.next().unwrap();
    let sources = ["debug/first.c", "debug/ledger.c"].map(testdata);
    cmd![driver, "-c"]
        .args(words)
        .args(sources)
        .current_dir(dir)
        .text();
    link(
        &["first.o", "ledger.o"].map(|it| dir.join(it)),
        &format!("{driver} {link_flags}"),
        &dir.join("start"),
    )
}

/// LLVM's verifier never ends on a call site in a lexical block, which only GCC writes.
fn can_be_verified(compiler: &str) -> bool {
    compiler.starts_with("clang") || compiler.contains("-gstrict-dwarf")
}

/// Each compressed section, with its format.
fn compressed_sections(binary: &Path) -> Vec<(String, object::CompressionFormat)> {
    use object::{Object, ObjectSection};
    let bytes = fs::read(binary).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let sections = file.sections().map(|it| {
        (
            it.name().unwrap().to_owned(),
            it.compressed_file_range().unwrap().format,
        )
    });
    // A linker leaves a section alone if it is too small to gain.
    sections
        .filter(|(name, _)| name.ends_with("debug_info") || name.ends_with("debug_line"))
        .collect()
}

/// `llvm-dwarfdump --verify` must find no more errors of any kind than in the input.
#[track_caller]
fn assert_no_new_errors(output: &Shuffled) {
    let errors = |binary: &Path| {
        let report = output.path.with_added_extension("errors");
        let option = format!("--verify-json={}", report.display());
        let outcome = llvm!["llvm-dwarfdump", "--verify", option, binary].outcome();
        assert!(outcome.stdout.contains("Verifying"), "{outcome}");
        let report: serde_json::Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        (
            report["error-categories"].as_object().unwrap().clone(),
            outcome,
        )
    };
    let package = output.path.with_added_extension("dwp");
    let (before, _) = errors(&output.input);
    for file in [&output.path]
        .into_iter()
        .chain(package.exists().then_some(&package))
    {
        let (after, outcome) = errors(file);
        for (kind, found) in after {
            let allowed = before.get(&kind).and_then(|it| it["count"].as_u64());
            // An operation that LLVM does not know counts once for each range of its variable.
            if kind == "Invalid DWARF expressions" && allowed.is_some() {
                continue;
            }
            assert!(
                found["count"].as_u64() <= allowed,
                "{kind}: {found}, against {allowed:?}, from {outcome}"
            );
        }
    }
}

/// Shows the first difference in its context.
#[track_caller]
fn assert_same_text(expected: &str, actual: &str) {
    let [expected, actual] = [expected, actual].map(|it| it.lines().collect::<Vec<_>>());
    let same = std::iter::zip(&expected, &actual)
        .take_while(|(a, b)| a == b)
        .count();
    let context =
        |lines: &[&str]| lines[same.saturating_sub(12)..lines.len().min(same + 4)].join("\n");
    assert!(
        expected == actual,
        "line {same} differs:\n--- input\n{}\n--- output\n{}",
        context(&expected),
        context(&actual)
    );
}
