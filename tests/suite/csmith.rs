//! Random programs from Csmith. A few run with the suite; `scripts/csmith-campaign.sh` asks for more.

use std::env;
use std::path::Path;

use crate::support::*;

/// Compiling costs the most, so each object is linked in two ways and each binary gets two profiles.
const BUILDS_PER_PROGRAM: usize = 2;
const PROFILES_PER_BINARY: usize = 2;
const CASES_PER_PROGRAM: usize = BUILDS_PER_PROGRAM * 2 * PROFILES_PER_BINARY;

pub fn trials() -> Vec<Trial> {
    let cases = env::var("RESTITCH_CSMITH_CASES")
        .map_or(48, |it| it.parse::<usize>().expect("a number of cases"));
    let programs = 0..cases.div_ceil(CASES_PER_PROGRAM);
    programs
        .map(|number| {
            trial(format!("csmith::program_{number:05}"), move |dir| {
                check(dir, number)
            })
        })
        .collect()
}

fn check(dir: &Path, number: usize) {
    let mut rng = fastrand::Rng::with_seed(seed_of(&format!("csmith {number}")));
    let source = dir.join("random.c");
    let compile = |compiler: &str, object: &Path| {
        let mut words = compiler.split(' ');
        cmd![
            words.next().unwrap(),
            "-w",
            "-I/usr/include/csmith",
            "-c",
            source,
            "-o",
            object
        ]
        .args(words)
        .text();
    };
    // Some programs never end, and some have hardly any code. Neither kind counts as a case.
    loop {
        cmd![
            "csmith",
            "--seed",
            rng.u32(..).to_string(),
            "--max-funcs",
            "6",
            "-o",
            source
        ]
        .current_dir(dir)
        .text();
        if source.metadata().unwrap().len() > 20_000 {
            compile("gcc -O0", &dir.join("probe.o"));
            let probe = link(&[dir.join("probe.o")], "gcc", &dir.join("probe"));
            // A limit on processor time, unlike one on the clock, does not depend on the machine's load.
            if cmd!["prlimit", "--cpu=1", probe].outcome().status.success() {
                break;
            }
        }
    }

    for build in 0..BUILDS_PER_PROGRAM {
        let compilers = ["clang-22 -fbasic-block-address-map", "gcc", "clang-22"];
        let compiler = compilers[(number * BUILDS_PER_PROGRAM + build) % compilers.len()];
        let level = rng.choice(["-O0", "-O1", "-O2", "-O3", "-Os"]).unwrap();
        let choices = [["pie", "static-pie"], ["fixed", "static"], ["pie", "fixed"]];
        let modes = rng.choice(choices).unwrap();
        let object = dir.join(format!("{}{level}.o", compiler.replace(' ', "")));
        compile(
            &format!("{compiler} {level} {}", model_and_mode(modes[0]).0),
            &object,
        );
        let own = symbols(&object);

        for mode in modes {
            let linker = rng.choice(["bfd", "lld", "mold"]).unwrap();
            let command = format!("gcc {} {}", linker_option(linker), model_and_mode(mode).1);
            let input = link(
                std::slice::from_ref(&object),
                &command,
                &object.with_extension(format!("{linker}-{mode}")),
            );
            let linked = symbols(&input);
            let ours: Vec<_> = own
                .keys()
                .filter_map(|it| Some(linked.get(it)?.0))
                .collect();
            if rng.u8(..4) == 0 {
                cmd!["strip", input].text();
            }
            // With the argument 1, the program prints the checksum after each variable.
            let expected = cmd![input, "1"].outcome();
            expected.assert_exit(0);
            for _ in 0..PROFILES_PER_BINARY {
                // The C library is the same in every program, and other tests move it.
                let is_ours = |it: &Function| ours.contains(&it.address);
                let output = shuffle_where(&input, rng.u64(..), &dir.join("out"), is_ours);
                for function in output.dump.functions.iter().filter(|it| is_ours(it)) {
                    assert_eq!(
                        output.reason_to_skip(function),
                        None,
                        "{} in {}",
                        function.name,
                        input.display()
                    );
                }
                cmd![output.path, "1"].outcome().assert_same_as(&expected);
                cmd![output.poisoned(), "1"]
                    .outcome()
                    .assert_same_as(&expected);
            }
        }
    }
}
