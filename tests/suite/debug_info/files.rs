//! Debug files, packages, stripping, and what the user is told.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection, ObjectSegment};

use super::debugger::{Session, comparable, gdb};
use super::symbolizer::without_part;
use super::{ledger, shuffle};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("debug_info::a_pair_can_be_made_of_the_output", |dir| {
            let input = ledger(dir, MAPPED_CLANG, "");
            let output = shuffle(&input, seed_of("pair"), &dir.join("after"));
            detach(&output.path, "--strip-all");
            assert_same_run(&input, &output.path, &[]);
            Session::record(&input).assert_same_in(&output.path);
        }),
        trial("debug_info::a_debug_file_is_updated", |dir| {
            let whole = ledger(dir, "gcc -O2 -g", "-Wl,--compress-debug-sections=zlib-gnu");
            let (profile, expected) = (
                random_profile(&dump(&whole), seed_of("debug file")),
                Session::record(&whole),
            );
            for strip in ["--strip-all", "--strip-debug"] {
                let (input, output) = (dir.join("input"), dir.join("after"));
                cmd!["cp", whole, input].text();
                let companion = detach(&input, strip);
                let report = rewrite(
                    &input,
                    &profile,
                    &output,
                    &["--debug-file", companion.to_str().unwrap()],
                );
                assert_eq!(report.warnings, [""; 0]);
                assert!(!has_section(&output, ".debug_info"));
                assert_eq!(
                    has_section(&output, ".symtab"),
                    has_section(&input, ".symtab")
                );
                let updated = output.with_added_extension("debug");
                assert_eq!(symbols(&updated)["post.__old"], symbols(&whole)["post"]);
                expected.assert_same_in(&output);
            }
        }),
        trial("debug_info::a_debug_file_is_never_left_stale", |dir| {
            let input = ledger(dir, MAPPED_CLANG, "");
            let (profile, output) = (random_profile(&dump(&input), 1), dir.join("after"));
            let (mut companion, updated) =
                (detach(&input, "--strip-debug"), dir.join("after.debug"));
            let name = companion.file_name().unwrap().to_owned();
            // gdb looks in the first two places.
            for (folder, is_found) in [(".", true), (".debug", true), ("elsewhere", false)] {
                let place = dir.join(folder).join(&name);
                fs::create_dir_all(dir.join(folder)).unwrap();
                fs::rename(std::mem::replace(&mut companion, place.clone()), place).unwrap();
                let report = rewrite(&input, &profile, &output, &[]);
                assert_eq!(report.warnings.is_empty(), is_found, "{report:?}");
                assert_eq!(fs::remove_file(&updated).is_ok(), is_found);
            }
            let report = rewrite(&input, &profile, &output, &[]);
            assert!(
                report.warnings.concat().contains("--debug-file"),
                "{report:?}"
            );
            assert!(!has_section(&output, ".gnu_debuglink"));

            let option = ["--debug-file", companion.to_str().unwrap()];
            let again = dir.join("again");
            try_rewrite(&output, &profile, &again, &option)
                .assert_exit(2)
                .assert_stderr_has("build ids differ");
            fs::write(&companion, "text").unwrap();
            try_rewrite(&input, &profile, &again, &option)
                .assert_exit(2)
                .assert_stderr_has("not the input's debug file");
        }),
        trial("debug_info::a_package_is_updated", |dir| {
            for version in [4, 5] {
                let compiler = format!(
                    "clang-22 -O2 -gdwarf-{version} -gsplit-dwarf -xc++ -fdebug-types-section"
                );
                let input = ledger(dir, &compiler, "");
                llvm![
                    "llvm-dwp",
                    "-e",
                    input,
                    "-o",
                    input.with_added_extension("dwp")
                ]
                .text();
                remove_dwo_files(dir);
                let output = shuffle(&input, seed_of("package"), &dir.join("after"));
                assert_eq!(output.report.warnings, [""; 0]);
                super::symbolizer::assert_same_sources(&output, 150);
                super::assert_no_new_errors(&output);
                // gdb 13 crashes on any package of DWARF 5.
                if version == 4 {
                    Session::record(&input).assert_same_in(&output.path);
                }
            }
        }),
        trial("debug_info::missing_split_units_are_named", |dir| {
            let input = ledger(
                dir,
                "clang-22 -O2 -g -gsplit-dwarf -fsplit-dwarf-inlining",
                "",
            );
            remove_dwo_files(dir);
            let output = shuffle(&input, seed_of("missing"), &dir.join("after"));
            assert!(
                output
                    .report
                    .warnings
                    .concat()
                    .contains("first.dwo and 1 more"),
                "{:?}",
                output.report
            );
            let [before, after] = [&input, &output.path].map(|binary| {
                let text = comparable(&gdb(binary, "run crash\necho START\\n\nbacktrace"));
                text.lines()
                    .take(5)
                    .map(|line| without_part(line.split(" (").next().unwrap()).to_owned())
                    .collect::<Vec<_>>()
            });
            assert!(before.len() == 5 && before == after, "{before:?} {after:?}");
            super::symbolizer::assert_same_sources(&output, 150);
        }),
        trial("debug_info::the_code_does_not_depend_on_it", |dir| {
            let input = ledger(dir, "gcc -O2 -g", "");
            let (profile, bare) = (random_profile(&dump(&input), 1), dir.join("bare"));
            cmd![
                "objcopy",
                "--strip-debug",
                "--keep-file-symbols",
                input,
                bare
            ]
            .text();
            let runs = [
                (&input, "update", true),
                (&input, "strip", false),
                (&bare, "update", false),
            ];
            let images = runs.map(|(input, mode, has_dwarf)| {
                let output = dir.join("out");
                rewrite(input, &profile, &output, &["--debug-info", mode]);
                assert_eq!(has_section(&output, ".debug_line"), has_dwarf);
                let bytes = fs::read(output).unwrap();
                let file = object::File::parse(&*bytes).unwrap();
                // The first segment holds the file's header.
                file.segments()
                    .skip(1)
                    .map(|it| it.data().unwrap().to_vec())
                    .collect::<Vec<_>>()
            });
            assert!(images[0] == images[1] && images[0] == images[2]);
        }),
        trial("debug_info::damage_gives_a_message", |dir| {
            let input = ledger(
                dir,
                "gcc -O2 -g -gpubnames -fno-asynchronous-unwind-tables",
                "",
            );
            let (profile, bytes) = (random_profile(&dump(&input), 1), fs::read(&input).unwrap());
            let file = object::File::parse(&*bytes).unwrap();
            let sections: Vec<_> = file
                .sections()
                .filter(|it| it.name().unwrap().starts_with(".debug_"))
                .collect();
            let (mut rng, mut refused) = (fastrand::Rng::with_seed(seed_of("damage")), 0);
            for _ in 0..40 {
                let (start, size) = rng.choice(&sections).unwrap().file_range().unwrap();
                let mut damaged = bytes.clone();
                for _ in 0..rng.u8(1..4) {
                    damaged[(start + rng.u64(..size)) as usize] =
                        rng.choice([0, 1, 0x7f, 0xff]).unwrap();
                }
                fs::write(&input, damaged).unwrap();
                let outcome = try_rewrite(&input, &profile, &dir.join("out"), &[]);
                if !outcome.status.success() {
                    outcome
                        .assert_exit(2)
                        .assert_stderr_has("--debug-info strip");
                    refused += 1;
                }
            }
            assert!(refused > 0);
        }),
        trial("debug_info::perf_does_not_take_new_code_for_bss", |dir| {
            let input = compile(dir, "inputs/busy_beside_bss.c", "gcc -O1", "");
            let output = dir.join("after");
            rewrite(&input, "v1\nf busy\nc 0\n", &output, &[]);
            let found = shares(dir, &output, &input);
            assert!(
                found.get("busy").is_some_and(|&share| share > 50.0),
                "{found:?}"
            );
        }),
        trial("debug_info::perf_finds_the_same_functions", |dir| {
            let Corpus {
                program, timing, ..
            } = corpus("lua");
            let output = shuffle(&program, seed_of("perf"), &dir.join("after"));
            let [before, after] =
                [&program, &output.path].map(|binary| shares(dir, binary, &timing));
            assert!(before["luaV_execute"] > 15.0, "{before:?}");
            for (name, share) in &before {
                let found = after.get(name).copied().unwrap_or(0.0);
                assert!(
                    *share < 10.0 || found > share / 3.0,
                    "{name}: {before:?} {after:?}"
                );
            }
            let is_lost = |name: &str| name.starts_with("0x") || name.ends_with(".__old");
            let lost: f64 = after
                .iter()
                .filter(|(name, _)| is_lost(name))
                .map(|(_, share)| share)
                .sum();
            assert!(lost < 3.0, "{after:?}");
        }),
    ]
}

/// Moves a program's debug information to a file of its own, as a packager does.
fn detach(binary: &Path, strip: &str) -> PathBuf {
    let companion = binary.with_added_extension("symbols");
    cmd!["objcopy", "--only-keep-debug", binary, companion].text();
    cmd!["strip", strip, binary].text();
    cmd!["objcopy", "--add-gnu-debuglink", companion, binary].text();
    companion
}

fn remove_dwo_files(dir: &Path) {
    for name in ["first.dwo", "ledger.dwo"] {
        fs::remove_file(dir.join(name)).unwrap();
    }
}

fn has_section(binary: &Path, name: &str) -> bool {
    let bytes = fs::read(binary).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    file.section_by_name(name).is_some()
}

/// The percentage of samples that `perf report` gives each function of a program.
fn shares(dir: &Path, binary: &Path, argument: &Path) -> BTreeMap<String, f64> {
    let (data, name) = (dir.join("perf.data"), binary.file_name().unwrap());
    cmd![
        "perf",
        "record",
        "-N",
        "-e",
        "cpu-clock:u",
        "-o",
        data,
        binary,
        argument
    ]
    .text();
    let mut shares = BTreeMap::new();
    let report = cmd![
        "perf",
        "report",
        "-i",
        data,
        "--stdio",
        "-q",
        "--sort=symbol",
        "--dsos",
        name
    ]
    .text();
    for (share, symbol) in report.lines().filter_map(|line| line.split_once("%  [.] ")) {
        let symbol = symbol.split_whitespace().next().unwrap();
        *shares.entry(without_part(symbol).to_owned()).or_default() +=
            share.trim().parse::<f64>().unwrap();
    }
    shares
}
