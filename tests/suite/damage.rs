//! Damaged input: a result or a clear error, never a panic or a hang.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use object::read::elf::{FileHeader, SectionHeader};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![trial("damage::binaries", binaries)]
}

/// The file's headers and each of its sections, so that small tables are hit as often as code.
fn regions(bytes: &[u8]) -> Vec<(usize, usize)> {
    let endian = object::LittleEndian;
    let header = object::elf::FileHeader64::parse(bytes).unwrap();
    let sections = header.section_headers(endian, bytes).unwrap();
    let tables = [
        (0, 64 + 56 * u64::from(header.e_phnum(endian))),
        (header.e_shoff(endian), 64 * sections.len() as u64),
    ];
    let contents = sections.iter().filter_map(|it| it.file_range(endian));
    let all = contents.chain(tables).chain(tables).filter(|it| it.1 > 0);
    all.map(|(start, size)| (start as usize, size as usize))
        .collect()
}

/// `$RESTITCH_DAMAGE_CASES` makes a longer campaign of it.
fn binaries(dir: &Path) {
    let cases = std::env::var("RESTITCH_DAMAGE_CASES").map_or(150, |text| text.parse().unwrap());
    let input = compile(
        dir,
        "programs/exception_specifications.cpp",
        &format!("{MAPPED_CLANG} -std=gnu++14 -Wno-deprecated"),
        "",
    );
    let (profile, damaged) = (dir.join("profile"), dir.join("damaged"));
    fs::write(
        &profile,
        random_extended_profile(&dump(&input), 1, |_| true),
    )
    .unwrap();
    let original = fs::read(&input).unwrap();
    let (regions, mut rng) = (regions(&original), Rng::with_seed(seed_of("damage")));
    let mut refused = 0;
    for _ in 0..cases {
        let mut bytes = original.clone();
        let (start, size) = *rng.choice(&regions).unwrap();
        for _ in 0..rng.u8(1..6) {
            let byte = &mut bytes[start + rng.usize(..size)];
            let choices = [0, 0xff, 0x80, *byte ^ 1 << rng.u8(..8), rng.u8(..)];
            *byte = rng.choice(choices).unwrap();
        }
        fs::write(&damaged, bytes).unwrap();
        let outcome = restitch![
            "rewrite",
            damaged,
            "--profile",
            profile,
            "--verify",
            "-o",
            dir.join("out")
        ]
        .outcome();
        match outcome.status.code() {
            Some(0) => {}
            Some(1 | 2) if outcome.stderr.contains("error: ") => refused += 1,
            _ => panic!("{outcome}"),
        }
    }
    assert!(
        refused > 0 && refused < cases,
        "{refused} of {cases} were refused"
    );
}
