//! Builds with options that hide what a program does with its code, which the campaign seldom draws.

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let bare = "-fno-asynchronous-unwind-tables -fno-pic -no-pie -s";
    let signed = format!("clang-22 -O3 -fsanitize=undefined -fsanitize-trap=all {bare}");
    let builds = [
        (
            "second_stack",
            "reading_code",
            "clang-22 -O2 -fsanitize=safe-stack".into(),
        ),
        (
            "hardened_returns",
            "reading_code",
            "clang-22 -O3 -mlvi-cfi".into(),
        ),
        ("unknown_extents", "reading_code", format!("gcc -O1 {bare}")),
        (
            "end_of_segment",
            "pointer_values",
            "gcc -Os -fPIE -pie -fuse-ld=gold".into(),
        ),
        ("unknown_callee", "return_addresses", signed),
        (
            "long_way",
            "reading_code",
            "gcc -Os -fsanitize=undefined -fPIE -pie".into(),
        ),
        (
            "copied_pointer",
            "reading_code",
            "gcc -Os -fsanitize=undefined -fno-pic -no-pie".into(),
        ),
        (
            "local_taken_early",
            "reading_code",
            "gcc -O1 -fsanitize=thread".into(),
        ),
        (
            "large_model",
            "copied_builtins",
            "gcc -O2 -mcmodel=large -fPIE -pie".into(),
        ),
        (
            "checked_alignment",
            "reading_code",
            "gcc -O2 -fsanitize=alignment".into(),
        ),
    ];
    Vec::from(builds.map(|(name, program, command): (_, _, String)| {
        trial(format!("rare_options::{name}"), move |dir| {
            let (input, output) = (dir.join("input"), dir.join("output"));
            let (compiler, flags) = command.split_once(' ').unwrap();
            let source = testdata(format!("programs/{program}.c"));
            cmd![compiler, "-w", source, "-o", input]
                .args(flags.split(' '))
                .text();
            restitch!["optimize", input, "-o", output, "--", "{}"].text();
            // Sanitizers print addresses to standard error.
            let printed = |file| limited(30, file).outcome().assert_exit(0).stdout.clone();
            assert_eq!(printed(&output), printed(&input));
            shuffle(&input, seed_of(name), &output);
            assert_eq!(printed(&output), printed(&input));
        })
    }))
}
