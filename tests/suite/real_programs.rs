//! Large programs, with every function shuffled, split and cloned.

use std::path::Path;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for name in ["sqlite", "lua", "lua-mold", "lua-relocs", "lua-nopic"] {
        trials.push(trial(format!("real_programs::{name}"), move |dir| {
            let Corpus {
                program,
                training,
                timing,
            } = corpus(name);
            let runs: [&[&Path]; 2] = [&[&training], &[&timing]];
            survives_shuffling(dir, &program, &runs, Function::is_mapped);
        }));
    }
    trials.extend([
        trial("real_programs::exceptions_by_clang", |dir| {
            let input = compile(dir, "corpus/exceptions.cpp", MAPPED_CLANG, "");
            survives_shuffling(dir, &input, &[&[]], Function::is_mapped);
        }),
        trial("real_programs::exceptions_by_gcc", |dir| {
            let input = compile(
                dir,
                "corpus/exceptions.cpp",
                "g++ -O2",
                "-static-libstdc++ -static-libgcc",
            );
            survives_shuffling(dir, &input, &[&[]], |_| true);
            cmd!["strip", input].text();
            survives_shuffling(dir, &input, &[&[]], |_| true);
        }),
        trial("real_programs::rust_panics", |dir| {
            let (source, input) = (testdata("programs/panics.rs"), dir.join("panics"));
            let map = "-Cllvm-args=-basic-block-address-map";
            cmd![
                "rustc",
                "--edition=2024",
                "-O",
                map,
                "-Cstrip=debuginfo",
                source,
                "-o",
                input
            ]
            .text();
            survives_shuffling(dir, &input, &[&[]], |_| true);
        }),
    ]);
    trials
}

/// At least 99% of the functions that `counts` accepts must move, and run only as new code.
fn survives_shuffling(dir: &Path, input: &Path, runs: &[&[&Path]], counts: fn(&Function) -> bool) {
    let output = shuffle(
        input,
        seed_of(&dir.file_name().unwrap().to_string_lossy()),
        &dir.join("out"),
    );
    let report = &output.report;
    assert_eq!(report.warnings, [""; 0]);
    assert!(report.clones > report.rewritten / 2, "{report:?}");
    assert!(report.parts > report.rewritten * 3 / 2, "{report:?}");

    let counted: Vec<_> = output
        .dump
        .functions
        .iter()
        .filter(|it| counts(it))
        .collect();
    let reasons = counted
        .iter()
        .filter_map(|it| Some((&it.name, output.reason_to_skip(it)?)));
    let skipped: Vec<_> = reasons.collect();
    assert!(
        counted.len() > 50 && skipped.len() * 100 <= counted.len(),
        "of {}, skipped {skipped:#?}",
        counted.len()
    );

    let poisoned = output.poisoned();
    let patched = output.patched_entries();
    assert!(
        patched * 100 >= report.rewritten * 95,
        "only {patched} entries are patched: {report:?}"
    );
    for arguments in runs {
        assert_same_run(input, &output.path, arguments);
        assert_same_run(input, &poisoned, arguments);
    }
}
