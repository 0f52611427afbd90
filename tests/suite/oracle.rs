//! Clang applies the same profiles at compile time. Our parts and block order must equal its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let cases = [
        ("corpus/exceptions.cpp", "-O2", 1),
        ("programs/switches.c", "-O2", 4),
        ("programs/switches.c", "-O0", 2),
        ("programs/computed_goto.c", "-O2", 3),
        ("programs/exceptions.cpp", "-O2", 4),
        ("programs/exceptions.cpp", "-O0", 2),
        ("programs/exceptions.cpp", "-Os", 2),
        ("programs/forced_unwind.cpp", "-O2", 2),
    ];
    let random = cases.map(|(source, level, profiles)| {
        let name = format!("oracle::{}{level}", source.replace('/', "_"));
        trial(name.clone(), move |dir| {
            let compiler = MAPPED_CLANG.replace("-O2", level);
            let input = compile(dir, source, &compiler, "");
            let dump = dump(&input);
            for round in 0..profiles {
                let profile = random_profile_of(
                    &dump,
                    seed_of(&format!("{name}{round}")),
                    Function::is_mapped,
                );
                assert_same_layout(dir, source, &compiler, &input, &profile);
            }
        })
    });
    let mut trials = Vec::from(random);
    trials.push(trial("oracle::defining_example", defining_example));
    trials.push(trial("oracle::special_cases", special_cases));
    trials
}

const EXAMPLE: &str = "inputs/defining_example.ll";
const UNOPTIMISED: &str = "clang-22 -O0 -fbasic-block-address-map";

fn defining_example(dir: &Path) {
    let input = compile(dir, EXAMPLE, UNOPTIMISED, "");
    let blocks = dump(&input)
        .functions
        .into_iter()
        .find(|it| it.name == "example")
        .unwrap()
        .blocks;
    let mut edges: Vec<_> = blocks
        .iter()
        .flat_map(|from| from.successors.iter().map(|&to| (from.id, to)))
        .collect();
    edges.sort();
    assert_eq!(
        edges,
        [
            (0, 1),
            (0, 2),
            (1, 3),
            (2, 3),
            (2, 5),
            (3, 4),
            (4, 2),
            (4, 6)
        ]
    );

    let profile = "v1\nf example\np 1 3 4\np 4 2\nc 1 3.1 4.1 6\nc 0 2 3 4 2.1 5\n";
    let output = assert_same_layout(dir, EXAMPLE, UNOPTIMISED, &input, profile);
    let parts = [
        ("example".to_owned(), vec![0, 2, 3, 4, 2, 5]),
        ("example.__part.0".to_owned(), vec![1, 3, 4, 6]),
    ];
    assert_eq!(layout(&output, "example"), parts);
    assert_same_run(&input, &output, &[]);
}

fn special_cases(dir: &Path) {
    let input = compile(dir, EXAMPLE, UNOPTIMISED, "");
    for lines in [
        // The entry block is unlisted, or not first.
        "c 3 4\n",
        "c 6\nc 4 0 2\n",
        // Ids that name nothing still use up their cluster's number.
        "c 0 1\nc 99 3.1\nc 4\n",
        // A rejected path uses up clone numbers.
        "p 3 1\np 1 3\nc 0 1 3.1\nc 3.2 4\n",
        "p 1 3\np 0 1 3\np 2 3\nc 0 3.1\nc 3.2 4\nc 3.3 2\n",
        // A path may return to its start, and clones that are not listed go cold.
        "p 2 3 4 2\nc 0 2 3.1\n",
    ] {
        let output = assert_same_layout(
            dir,
            EXAMPLE,
            UNOPTIMISED,
            &input,
            &format!("v1\nf example\n{lines}"),
        );
        assert_same_run(&input, &output, &[]);
    }
}

/// Returns our output.
pub fn assert_same_layout(
    dir: &Path,
    source: &str,
    compiler: &str,
    input: &Path,
    profile: &str,
) -> PathBuf {
    let (ours, theirs, list) = (dir.join("ours"), dir.join("theirs"), dir.join("list"));
    let report = rewrite(input, profile, &ours, &[]);
    assert!(report.skipped.is_empty(), "{report:?}");

    fs::write(&list, profile).unwrap();
    let (source, object) = (testdata(source), dir.join("theirs.o"));
    let sections = format!("-fbasic-block-sections=list={}", list.display());
    let mut words = compiler.split(' ');
    let mut clang = cmd![
        words.next().unwrap(),
        sections,
        "-c",
        source.file_name().unwrap(),
        "-o",
        object
    ];
    clang
        .args(words)
        .current_dir(source.parent().unwrap())
        .text();
    link(&[object], "g++", &theirs);

    let (our_layouts, their_layouts) = (Layouts::read(&ours), Layouts::read(&theirs));
    let names: Vec<_> = profile
        .lines()
        .filter_map(|line| line.strip_prefix("f "))
        .collect();
    assert!(!names.is_empty());
    for name in names {
        assert_eq!(
            our_layouts.of(name),
            their_layouts.of(name),
            "ours and clang's, by {}",
            list.display()
        );
    }
    ours
}

fn layout(binary: &Path, function: &str) -> Vec<(String, Vec<u32>)> {
    Layouts::read(binary).of(function)
}

struct Layouts {
    symbols: BTreeMap<String, (u64, u64)>,
    records: Vec<MapRecord>,
}

impl Layouts {
    fn read(binary: &Path) -> Self {
        Self {
            symbols: symbols(binary),
            records: address_map(binary),
        }
    }

    /// Each part's symbol and block ids, in the map's order.
    fn of(&self, function: &str) -> Vec<(String, Vec<u32>)> {
        let clusters = (0..10).map(|number| format!(".__part.{number}"));
        let suffixes = [String::new()]
            .into_iter()
            .chain(clusters)
            .chain([".eh".into(), ".cold".into()]);
        let names = suffixes.map(|suffix| function.to_owned() + &suffix);
        let names: Vec<_> = names.filter(|it| self.symbols.contains_key(it)).collect();

        let mut records = self.records.iter();
        let ranges = &records
            .find(|it| it.address == self.symbols[function].0)
            .expect(function)
            .ranges;
        let starts: Vec<_> = ranges.iter().map(|it| it.address).collect();
        assert_eq!(
            starts,
            Vec::from_iter(names.iter().map(|it| self.symbols[it].0)),
            "ranges and {names:?}"
        );
        let ids = ranges
            .iter()
            .map(|range| range.blocks.iter().map(|it| it.id).collect());
        names.into_iter().zip(ids).collect()
    }
}
