//! `instrument`, the counts file and `optimize`.

mod exactness;
mod messages;
mod optimize;
mod runs;
mod surroundings;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let areas = [
        exactness::trials(),
        runs::trials(),
        surroundings::trials(),
        optimize::trials(),
        messages::trials(),
    ];
    areas.into_iter().flatten().collect()
}

/// Instruments `input` as `output`, and returns the counts file that its runs add to.
#[track_caller]
pub fn instrument(input: &Path, output: &Path, options: &[&str]) -> PathBuf {
    restitch!["instrument", input, "-o", output]
        .args(options)
        .text();
    output.with_added_extension("counts")
}

/// A function's name with a block, or with the two ends of an edge.
type Place = (String, u32, Option<u32>);

/// The counts that are not zero. Those of clones are added to their originals'.
#[derive(Debug, Default, PartialEq)]
struct Counts {
    places: BTreeMap<Place, u64>,
    profile: String,
}

impl Counts {
    /// Reads them back through `restitch profile`.
    #[track_caller]
    fn read(input: &Path, counts: &Path) -> Self {
        let path = counts.with_added_extension("profile");
        let outcome = restitch!["profile", input, counts, "-o", path].outcome();
        assert_eq!(outcome.assert_exit(0).stderr, "");
        let profile = fs::read_to_string(path).unwrap();
        let (mut places, mut function) = (BTreeMap::new(), "");
        let parse = |field: &str| {
            let (copy, count) = field.split_once(':').unwrap();
            let block: u32 = copy.split('.').next().unwrap().parse().unwrap();
            (block, count.parse::<u64>().unwrap())
        };
        for line in profile.lines() {
            let mut words = line.split(' ');
            match words.next() {
                Some("f") => function = words.next().unwrap(),
                Some("g") => {
                    for mut fields in words.map(|word| word.split(',').map(parse)) {
                        let (from, count) = fields.next().unwrap();
                        let edges = fields.map(|(to, count)| (Some(to), count));
                        for (to, count) in edges.chain([(None, count)]).filter(|it| it.1 > 0) {
                            *places.entry((function.to_owned(), from, to)).or_default() += count;
                        }
                    }
                }
                _ => {}
            }
        }
        Self { places, profile }
    }

    fn at(&self, function: &str, from: u32, to: Option<u32>) -> u64 {
        let place = (function.to_owned(), from, to);
        self.places.get(&place).copied().unwrap_or(0)
    }

    fn calls_of(&self, function: &str) -> u64 {
        self.at(function, 0, None)
    }
}

/// The library of `plugin.c`, as `dir/libplugin.so.1.0` with the soname `libplugin.so.1`.
fn plugin(dir: &Path) -> PathBuf {
    let objects = [object("inputs/plugin.c", "gcc -O2 -fPIC")];
    let linker = "gcc -shared -Wl,-soname,libplugin.so.1";
    link(&objects, linker, &dir.join("libplugin.so.1.0"))
}

fn plugin_host(dir: &Path, link_flags: &str) -> PathBuf {
    compile(dir, "inputs/plugin_host.c", "gcc -O2", link_flags)
}
