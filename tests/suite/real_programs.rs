//! SQLite and Lua, with every function shuffled, split and cloned.

use std::path::Path;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let cases = [("sqlite", 1), ("lua", 2), ("lua-lld", 3), ("lua-nopic", 4)];
    let trials = cases.map(|(name, seed)| {
        trial(format!("real_programs::{name}"), move |dir| {
            let Corpus {
                program,
                training,
                timing,
            } = corpus(name);
            survives_shuffling(dir, &program, seed, &[&[&training], &[&timing]]);
        })
    });
    trials.into()
}

fn survives_shuffling(dir: &Path, input: &Path, seed: u64, runs: &[&[&Path]]) {
    let output = shuffle(input, seed, &dir.join("out"));
    let report = &output.report;
    assert_eq!(report.warnings, [""; 0]);
    assert!(report.clones > report.rewritten, "{report:?}");
    assert!(report.parts > report.rewritten * 3 / 2, "{report:?}");

    let mapped = || output.dump.functions.iter().filter(|it| it.is_mapped());
    let moved = output.moved().iter().filter(|it| it.is_mapped()).count();
    let unrecovered = mapped().filter_map(|it| Some((&it.name, it.skipped.as_ref()?)));
    let unwritten = report.skipped.iter().map(|it| (&it.function, &it.reason));
    let skipped: Vec<_> = unrecovered.chain(unwritten).collect();
    assert!(
        moved > 0 && moved * 100 >= mapped().count() * 99,
        "moved {moved}, skipped {skipped:#?}"
    );

    let poisoned = output.poisoned();
    for arguments in runs {
        assert_same_run(input, &output.path, arguments);
        assert_same_run(input, &poisoned, arguments);
    }
}
