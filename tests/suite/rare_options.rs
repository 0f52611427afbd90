//! Builds with options that hide what a program does with its code, which the campaign seldom draws.

use std::fs;
use std::path::Path;

use object::{Object, ObjectSection};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("rare_options::hoisted_table", |dir| {
            reads_are_seen(dir, "inputs/hoisted_table.c", "gcc -O2")
        }),
        trial(
            "rare_options::build_id_like_a_distance",
            build_id_names_nothing,
        ),
        trial("rare_options::called_from_a_gap", called_from_a_gap),
        trial("rare_options::caller_from_got", caller_from_got),
    ];
    trials.push(trial(
        "rare_options::resolver_before_text_relocations_end",
        |dir| {
            let (input, output) = (dir.join("input"), dir.join("output"));
            let word = dir.join("word.s");
            fs::write(
                &word,
                ".section .rodata\n.quad main\n.section .note.GNU-stack\n",
            )
            .unwrap();
            link(
                &[testdata("programs/ifuncs.c"), word],
                "gcc -O2 -fPIE -pie -Wl,-z,notext",
                &input,
            );
            restitch!["optimize", input, "-o", output, "--", "{}"].text();
            assert_same_run(&input, &output, &[]);
        },
    ));
    trials.extend(small_programs());
    trials.extend(large_programs());
    trials
}

fn large_programs() -> Vec<Trial> {
    let builds = [
        ("from_got", "gcc -O2 -mcmodel=large -fPIC -pie"),
        ("from_spilled_got", "clang-22 -O0 -mcmodel=large -fPIE -pie"),
        (
            "through_registers",
            "clang-22 -O1 -mcmodel=large -fno-pic -no-pie",
        ),
        (
            "far_data",
            "gcc -O2 -mcmodel=medium -mlarge-data-threshold=0 -fPIE -pie",
        ),
        ("return_thunk", "gcc -O2 -mfunction-return=thunk"),
        ("spared_register", "gcc -Os -fsanitize=address -DTRAINS"),
        ("string_copy", "gcc -Os -fprofile-generate -DTRAINS"),
        (
            "older_pointer",
            "gcc -O1 -fsanitize=undefined -fno-pic -no-pie",
        ),
        ("copied_constant", "clang-22 -O0 -fno-pic -no-pie"),
        ("fenced_vector", "clang-22 -O1 -mseses"),
    ];
    Vec::from(builds.map(|(name, command)| {
        trial(format!("rare_options::large::{name}"), move |dir| {
            reads_are_seen(dir, "programs/reading_code.c", command)
        })
    }))
}

/// A function may keep its bytes by luck, since a read of its neighbour could reach it. So this asks for each verdict.
fn reads_are_seen(dir: &Path, source: &str, command: &str) {
    let (input, (compiler, flags)) = (dir.join("input"), command.split_once(' ').unwrap());
    cmd![
        compiler,
        "-w",
        testdata(source),
        testdata("inputs/filler.s"),
        "-o",
        input
    ]
    .args(flags.split(' '))
    .text();
    let functions = dump(&input).functions;
    let is_read = |it: &Function| {
        it.skipped
            .as_ref()
            .is_some_and(|why| why.contains("read as data"))
    };
    let read = Vec::from_iter(functions.iter().filter(|it| is_read(it)).map(|it| &it.name));
    let named = functions.iter().filter(|it| it.name.starts_with("by_"));
    assert!(!read.is_empty());
    assert_eq!(read, Vec::from_iter(named.map(|it| &it.name)));
}

/// The target of a conditional tail call is no fragment if code in no known function calls it.
fn called_from_a_gap(dir: &Path) {
    let compiler =
        "gcc -O2 -DTRAINS -fno-asynchronous-unwind-tables -fstack-clash-protection -fno-pic";
    let input = compile(
        dir,
        "programs/odd_entries.c",
        compiler,
        "-no-pie -fuse-ld=mold",
    );
    let mut named = dump(&input).functions.into_iter();
    let callee = named.find(|it| it.name == "three_bytes").unwrap().address;
    cmd!["strip", input].text();
    assert!(dump(&input).functions.iter().any(|it| it.address == callee));
}

fn caller_from_got(dir: &Path) {
    let compiler = "gcc -O2 -mcmodel=large -fPIE";
    let input = compile(dir, "programs/return_addresses.c", compiler, "-pie");
    let functions = dump(&input).functions;
    let skipped = |name: &str| &functions.iter().find(|it| it.name == name).unwrap().skipped;
    assert!(skipped("asks_twice").as_ref().unwrap().contains("return"));
    assert_eq!(skipped("main"), &None);
}

fn build_id_names_nothing(dir: &Path) {
    let main_with = |id: u32| {
        let flags = format!("-Wl,--build-id=0x{:08x}", id.swap_bytes());
        let input = compile(dir, "inputs/hoisted_table.c", "gcc -O2", &flags);
        let bytes = fs::read(&input).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let note = file.section_by_name(".note.gnu.build-id").unwrap();
        let mut functions = dump(&input).functions.into_iter();
        (
            functions.find(|it| it.name == "main").unwrap(),
            note.address() + 16,
        )
    };
    let (main, id) = main_with(0);
    // The first instruction saves a register, in one byte or two.
    for second in [1, 2] {
        assert_eq!(
            main_with((main.address + second - id) as u32).0.skipped,
            None
        );
    }
}

fn small_programs() -> Vec<Trial> {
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
            "far_labels",
            "code_bounds",
            "gcc -Os -fno-toplevel-reorder -mcmodel=medium -fPIC -pie".into(),
        ),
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
            "far_table_of_distances",
            "fixup_tables",
            "gcc -Os -mcmodel=medium -mlarge-data-threshold=0 -fPIE -pie".into(),
        ),
        (
            "large_table_of_distances",
            "fixup_tables",
            "clang-22 -O2 -mcmodel=large -fPIE -pie".into(),
        ),
        (
            "label_from_got",
            "label_values",
            "clang-22 -O1 -mcmodel=large -fPIE -pie".into(),
        ),
        (
            "bounds_from_got",
            "code_bounds",
            "gcc -O0 -mcmodel=large -fPIE -pie".into(),
        ),
        (
            "anchor_in_a_gap",
            "copied_builtins",
            "clang-22 -O2 -mcmodel=large -fno-asynchronous-unwind-tables -fPIC -pie -fuse-ld=gold -s".into(),
        ),
        (
            "helper_from_slot",
            "split_stacks",
            "gcc -O0 -fsplit-stack -mcmodel=large -fPIC -pie -fuse-ld=gold".into(),
        ),
        (
            "helper_like_a_fragment",
            "split_stacks",
            "gcc -O0 -fsplit-stack -mcmodel=large -fPIC -pie -fuse-ld=mold -s".into(),
        ),
        (
            "helper_from_a_constant",
            "split_stacks",
            "clang-22 -O2 -fsplit-stack -mcmodel=large -fno-pic -no-pie -fuse-ld=gold -s".into(),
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
