//! Moves every function of programs that are installed. `scripts/sweep.sh` lists the files, in
//! `$RESTITCH_SWEEP`; by default two small ones show that the sweep itself works.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::support::*;

/// The only programs that are run: `--version` makes them print and exit.
const HARMLESS: &str = include_str!("../../testdata/inputs/harmless.txt");

const LEAST_MOVED_PERCENT: usize = 90;
/// An entry gets no patch where it has no room, or where a read of code may reach it.
const LEAST_PATCHED_PERCENT: usize = 75;

pub fn trials() -> Vec<Trial> {
    let listed = env::var_os("RESTITCH_SWEEP").map(|list| fs::read_to_string(list).unwrap());
    let has_floor = listed.is_none();
    let files = listed.unwrap_or("/usr/bin/sort\n/bin/sed".to_owned());
    let trials = files.lines().map(PathBuf::from).map(|file| {
        let name = format!("sweep::{}", file.to_string_lossy().replace('/', "_"));
        trial(name, move |dir| sweep(dir, &file, has_floor))
    });
    trials.collect()
}

fn sweep(dir: &Path, file: &Path, has_floor: bool) {
    let name = file.file_name().unwrap().to_str().unwrap();
    let plain_name = name.trim_start_matches("x86_64-linux-gnu-");
    let is_run = HARMLESS.split_whitespace().any(|it| it == plain_name);
    // Hand-written code and foreign runtimes may be left alone, but not these programs.
    let has_floor = has_floor || is_run;

    let outcome = restitch!["dump", file, "--json"].outcome();
    if outcome.status.code() == Some(2) && !has_floor {
        return record(&format!(
            "refused\t{name}\t{}\n",
            outcome.stderr.lines().next().unwrap()
        ));
    }
    let dump: Dump = outcome.assert_exit(0).json();
    if !has_floor && dump.functions.iter().all(|it| it.skipped.is_some()) {
        return record(&format!("refused\t{name}\tno function can be moved\n"));
    }
    let path = dir.join("out");
    let report = rewrite(
        file,
        random_extended_profile(&dump, seed_of(name), |_| true),
        &path,
        &[],
    );
    let output = Shuffled {
        input: file.to_owned(),
        dump,
        path,
        report,
    };

    if is_run {
        // Programs print their own name, and may look for files beside themselves.
        let version = |it: &Path| {
            cmd!["bash", "-c", r#"exec -a "$0" "$1" --version"#, file, it]
                .current_dir(dir)
                .outcome()
        };
        version(&output.path).assert_same_as(&version(file));
    }
    if output.report.rewritten > 0 {
        let profile = output.path.with_added_extension("profile");
        // Few functions may draw no count at all.
        let is_weighty = |line: &str| line.starts_with("g ") && line.contains(":1");
        let has_weight = fs::read_to_string(&profile)
            .unwrap()
            .lines()
            .any(is_weighty);
        diff_of_layouts(file, &output.path, has_weight.then_some(&profile));
    }
    let functions = &output.dump.functions;
    let (moved, patched) = (output.report.rewritten, output.patched_entries());
    let percent = |count: usize| count * 100 / functions.len().max(1);
    assert!(
        !has_floor
            || percent(moved) >= LEAST_MOVED_PERCENT && percent(patched) >= LEAST_PATCHED_PERCENT,
        "of {} functions, {moved} moved and {patched} have a patched entry",
        functions.len()
    );
    let mut lines = format!(
        "file\t{name}\t{}\t{}\t{}\n",
        functions.len(),
        output.moved().len(),
        u8::from(is_run)
    );
    for reason in functions.iter().filter_map(|it| output.reason_to_skip(it)) {
        lines += &format!("skip\t{name}\t{reason}\n");
    }
    record(&lines);
}

/// Appends to the table that the script sums up.
fn record(lines: &str) {
    if let Some(path) = env::var_os("RESTITCH_SWEEP_RESULTS") {
        let mut file = fs::File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap();
        file.write_all(lines.as_bytes()).unwrap();
    }
}
