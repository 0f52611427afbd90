//! Making the files that `restitch profile` reads, with perf, BOLT and Valgrind.

use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSegment};

use crate::support::*;

/// Records two runs in one shell, so that there are forks, execs and two load addresses.
pub fn record(dir: &Path, program: &Path, argument: impl AsRef<Path>, hertz: u32) -> PathBuf {
    let (data, argument) = (dir.join("perf.data"), argument.as_ref());
    let twice = r#""$0" "$1" && "$0" "$1""#;
    let mut perf = cmd!["perf", "record", "-N", "-e", "cpu-clock:u", "-o", data];
    perf.args(["-F", &hertz.to_string(), "sh", "-c", twice])
        .args([program, argument])
        .text();
    data
}

pub fn bolt_fdata(dir: &Path, program: &Path, arguments: &[&Path]) -> PathBuf {
    let (data, counting) = (dir.join("bolt.fdata"), dir.join("counting"));
    let file = format!("-instrumentation-file={}", data.display());
    llvm![
        "llvm-bolt",
        program,
        "-strict",
        "-instrument",
        file,
        "-o",
        counting
    ]
    .text();
    cmd![counting].args(arguments).text();
    data
}

/// The address and length of every instruction that a run executes.
pub fn trace(program: &Path) -> Vec<(u64, u64)> {
    let outcome = cmd!["valgrind", "--tool=lackey", "--trace-mem=yes", program].outcome();
    let lines = outcome.assert_exit(0).stderr.lines();
    let steps = lines.filter_map(|line| line.strip_prefix("I  ")?.split_once(','));
    steps
        .map(|(at, length)| {
            (
                u64::from_str_radix(at, 16).unwrap(),
                length.parse().unwrap(),
            )
        })
        .collect()
}

/// What `perf record -j any -o -` would write for a trace of a fixed-address program.
pub fn branch_recording(dir: &Path, program: &Path, trace: &[(u64, u64)]) -> PathBuf {
    let taken = taken_branches(program, trace);
    let sample = |stack: &[[u64; 2]]| {
        let branches = stack.iter().rev().flat_map(|&[from, to]| [from, to, 0]);
        Vec::from_iter(
            [stack[0][1], 1, stack.len() as u64]
                .into_iter()
                .chain(branches),
        )
    };
    piped_recording(dir, program, taken.chunks(199).map(sample))
}

/// The same for one sample with no branches at each of `addresses`.
pub fn plain_recording(dir: &Path, program: &Path, addresses: &[u64]) -> PathBuf {
    piped_recording(dir, program, addresses.iter().map(|&it| vec![it, 1, 0]))
}

fn piped_recording(dir: &Path, program: &Path, samples: impl Iterator<Item = Vec<u64>>) -> PathBuf {
    const IP_TID_AND_BRANCHES: u64 = 0x803;
    let mut words = vec![u64::from_le_bytes(*b"PERFILE2"), 16];
    let mut record = |kind: u64, body: &[u64]| {
        words.push(kind | (8 + 8 * body.len() as u64) << 48);
        words.extend(body);
    };
    record(
        64,
        &[80 << 32, 0, 0, IP_TID_AND_BRANCHES, 0, 0, 0, 0, 0, 1 << 3],
    );
    let mut name = [0; 32];
    let own = program.file_name().unwrap().as_encoded_bytes();
    name[..own.len()].copy_from_slice(own);
    let name = name
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_le_bytes(word));
    let bytes = fs::read(program).unwrap();
    for segment in object::File::parse(&*bytes).unwrap().segments() {
        let (offset, size) = segment.file_range();
        let place = [1, segment.address(), size, offset].into_iter();
        record(1, &Vec::from_iter(place.chain(name.clone())));
    }
    samples.for_each(|sample| record(9, &sample));
    let data = dir.join("branches.data");
    fs::write(
        &data,
        Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes)),
    )
    .unwrap();
    data
}

/// The source and target of each. An indirect jump is taken even if it goes to the next instruction.
pub fn taken_branches(program: &Path, trace: &[(u64, u64)]) -> Vec<[u64; 2]> {
    let blocks = dump(program).functions.into_iter().flat_map(|it| it.blocks);
    let jump_ends: Vec<_> = blocks
        .filter(|it| it.indirect_jump)
        .map(|it| it.address + it.size)
        .collect();
    let is_taken =
        |pair: &&[(u64, u64)]| pair[0].0 + pair[0].1 != pair[1].0 || jump_ends.contains(&pair[1].0);
    trace
        .windows(2)
        .filter(is_taken)
        .map(|pair| [pair[0].0, pair[1].0])
        .collect()
}
