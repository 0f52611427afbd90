//! Solved counts against Callgrind, which counts every instruction and jump of the input.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use super::{Counts, instrument};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, workload) in [("sqlite", "sql"), ("lua", "lua"), ("lua-nopic", "lua")] {
        trials.push(trial(
            format!("instrumentation::exact_on_{name}"),
            move |dir| {
                let workload = testdata("inputs/brief").with_extension(workload);
                let checked = assert_exact(dir, &corpus(name).program, &[&workload]);
                assert!(checked > 3000, "only {checked} counts");
            },
        ));
    }
    for (source, compiler, link_flags) in [
        ("programs/computed_goto.c", "gcc -O2 -fno-pic", "-no-pie"),
        ("programs/label_values.c", MAPPED_CLANG, ""),
        ("programs/live_flags.c", "gcc -O2", ""),
        ("programs/long_jumps.c", "gcc -O2", ""),
        ("programs/switches.c", "clang-22 -O2 -fno-pic", "-no-pie"),
        ("programs/exceptions.cpp", "g++ -O2", ""),
        ("programs/exceptions.cpp", MAPPED_CLANG, ""),
    ] {
        let stem = Path::new(source).file_stem().unwrap().display();
        let name = format!("instrumentation::exact_on_{stem}_by_{compiler:.3}");
        trials.push(trial(name, move |dir| {
            let checked = assert_exact(dir, &compile(dir, source, compiler, link_flags), &[]);
            assert!(checked > 20, "only {checked} counts");
        }));
    }
    trials.push(trial(
        "instrumentation::exact_on_tail_call_to_neighbour",
        |dir| {
            let input = compile(dir, "inputs/tail_call_to_neighbour.s", "clang-22", "");
            assert!(assert_exact(dir, &input, &[]) >= 4);
        },
    ));
    trials
}

/// Compares every block's count and every jump's, and returns how many were not zero.
pub(super) fn assert_exact(dir: &Path, input: &Path, arguments: &[&Path]) -> usize {
    let (plain, counting, log) = (dir.join("plain"), dir.join("count"), dir.join("callgrind"));
    // Valgrind 3.19 gives up on Clang's DWARF 5.
    cmd!["objcopy", "--strip-debug", input, plain].text();
    let mut callgrind = cmd!["valgrind", "-q", "--tool=callgrind", "--collect-jumps=yes"];
    callgrind.args(["--dump-instr=yes", "--dump-line=no", "--skip-plt=no"]);
    callgrind.args(["--compress-pos=no", "--compress-strings=no"]);
    callgrind.arg(format!("--callgrind-out-file={}", log.display()));
    let expected = callgrind.arg(&plain).args(arguments).text();
    let trace = Trace::parse(&fs::read_to_string(log).unwrap(), &plain);

    let counts = instrument(input, &counting, &[]);
    // Under Valgrind too, since paths may depend on where the program is loaded.
    let mut run = cmd!["valgrind", "-q", "--tool=none", counting];
    assert_eq!(run.args(arguments).text(), expected);
    let counts = Counts::read(input, &counts);

    let (mut checked, mut wrong) = (0, Vec::new());
    for function in dump(input)
        .functions
        .iter()
        .filter(|it| it.skipped.is_none())
    {
        let by_id: HashMap<u32, &Block> = function.blocks.iter().map(|it| (it.id, it)).collect();
        for block in function.blocks.iter().filter(|block| block.size > 0) {
            let end = block.address + block.size;
            let runs = trace.instructions.get(&block.address).copied().unwrap_or(0);
            // Callgrind lists no falling through, and a jump to an empty block has two meanings.
            let jumps = (block.successors.iter().map(|id| by_id[id]))
                .filter(|to| to.size > 0 && !(end..end + 64).contains(&to.address))
                .map(|to| {
                    let from_block = (to.address, block.address)..(to.address, end);
                    (
                        Some(to.id),
                        trace.jumps.range(from_block).map(|it| it.1).sum(),
                    )
                });
            for (to, truth) in jumps.chain([(None, runs)]) {
                let count = counts.at(&function.name, block.id, to);
                checked += usize::from(truth > 0);
                if count != truth {
                    wrong.push(format!(
                        "{} {} {to:?}: {count}, not {truth}",
                        function.name, block.id
                    ));
                }
            }
        }
    }
    // Valgrind makes `vfork` a `fork`, and the child's counts are not in its log.
    wrong.retain(|count| !count.starts_with("by_vfork "));
    assert!(wrong.is_empty(), "{wrong:#?}");
    checked
}

#[derive(Default)]
struct Trace {
    instructions: HashMap<u64, u64>,
    /// By target and source.
    jumps: BTreeMap<(u64, u64), u64>,
}

impl Trace {
    /// A line is an address and its cost. After `calls=`, `jump=` or `jcnd=`, which give a count
    /// and a target, it is the source instead.
    fn parse(text: &str, program: &Path) -> Self {
        let address = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let (mut trace, mut is_ours, mut jump) = (Self::default(), false, None);
        for line in text.lines() {
            let (first, rest) = line.split_once([' ', '=']).unwrap_or((line, ""));
            match (first, address(first)) {
                ("ob", _) => is_ours = Path::new(rest) == program,
                _ if !is_ours => {}
                ("calls" | "jump" | "jcnd", _) => {
                    let count: u64 = rest.split([' ', '/']).next().unwrap().parse().unwrap();
                    jump = rest.split(' ').find_map(address).map(|to| (to, count));
                }
                (_, Some(at)) => match jump.take() {
                    Some((to, count)) => *trace.jumps.entry((to, at)).or_default() += count,
                    None => {
                        *trace.instructions.entry(at).or_default() +=
                            rest.trim().parse().unwrap_or(0)
                    }
                },
                _ => {}
            }
        }
        trace
    }
}
