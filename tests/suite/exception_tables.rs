//! New exception tables are of the kind that the input's compiler wrote.

use std::fs;
use std::path::Path;

use object::{Object, ObjectSection};

use crate::support::*;

const FIXED_FIELDS: &str = "-mllvm -use-leb128-directives=false";

pub fn trials() -> Vec<Trial> {
    let kinds = [
        (
            "null_pointers",
            "g++ -O2 -fPIE -fno-dwarf2-cfi-asm".into(),
            "-pie",
        ),
        (
            "fixed_fields",
            format!("clang++-22 -O2 -fno-pic {FIXED_FIELDS}"),
            "-no-pie",
        ),
    ];
    let mut trials = Vec::from(kinds.map(|(name, compiler, mode): (_, String, _)| {
        trial(format!("exception_tables::{name}"), move |dir| {
            let input = compile(dir, "programs/exceptions.cpp", &compiler, mode);
            let output = shuffle(&input, seed_of(name), &dir.join("out"));
            assert_eq!(output.moved().len(), output.dump.functions.len());
            assert_same_run(&input, &output.poisoned(), &[]);
        })
    }));
    trials.push(trial("exception_tables::foreign_pad", foreign_pad));
    trials.push(trial("exception_tables::unreachable", unreachable_tables));
    trials
}

/// With fields of four bytes, the first call site's pad lies at a known place.
fn foreign_pad(dir: &Path) {
    let compiler = format!("clang-22 -O2 -fexceptions {FIXED_FIELDS}");
    let input = compile(dir, "programs/cleanups_in_c.c", &compiler, "");
    let output = dir.join("out");
    rewrite(&input, "v1\nf climb\nc 0\n", &output, &[]);
    let mut bytes = fs::read(&output).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let tables = file.section_by_name(".gcc_except_table.new").unwrap();
    let start = tables.file_range().unwrap().0 as usize;
    // The entry's part has no call site.
    assert_eq!(bytes[start..start + 7], [0xff, 0xff, 3, 0, 0xff, 0xff, 3]);
    let sites = start + 8;
    bytes[sites + 10] = 1;
    fs::write(&output, bytes).unwrap();
    let outcome = restitch!["verify", input, output].outcome();
    outcome.assert_exit(1).assert_stderr_has("personality");
}

/// With no index, a dynamic program's threads end without running their cleanups.
fn unreachable_tables(dir: &Path) {
    let link_flags = &format!("-pthread {} -Wl,--no-eh-frame-hdr", linker_option("lld"));
    let input = compile(dir, "programs/forced_unwind.cpp", "g++ -O2", link_flags);
    let output = shuffle(&input, seed_of("unreachable"), &dir.join("out"));
    assert!(
        !cmd!["readelf", "-lW", output.path]
            .text()
            .contains("GNU_EH_FRAME")
    );
    let run = |file| limited(20, file).outcome();
    run(&output.path).assert_same_as(&run(&input));

    let source = testdata("programs/cleanups_in_c.c");
    let mut link = cmd![
        "clang-22",
        "-w",
        "-fexceptions",
        "--rtlib=compiler-rt",
        "--unwindlib=libgcc",
        source,
        "-o",
        input
    ];
    link.args(["-static-libgcc", "-fuse-ld=lld", "-Wl,--no-eh-frame-hdr"])
        .text();
    let refused = restitch!["instrument", input, "-o", output.path].outcome();
    refused
        .assert_exit(2)
        .assert_stderr_has("link with --eh-frame-hdr");
}
