//! Room for more program headers is found without moving anything that the program refers to, and
//! data that is appended to a file is never put where it may not be found.

use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use crate::instrumentation::instrument;
use crate::support::*;

const MOVE_MAIN: &str = "v1\nf main\nc 0\n";

pub fn trials() -> Vec<Trial> {
    let cases = [
        ("THROUGH_HEADERS", "bfd", "pie"),
        ("THROUGH_HEADERS", "bfd", "static"),
        ("THROUGH_HEADERS", "lld", "fixed"),
        ("THROUGH_HEADERS", "lld", "static"),
        ("THROUGH_HEADERS", "mold", "static-pie"),
        ("THROUGH_HEADERS -DOWN_NOTE", "bfd", "pie"),
        ("THROUGH_HEADERS -DOWN_NOTE", "bfd", "shared"),
        ("THROUGH_HEADERS -DOWN_NOTE", "gold", "shared"),
        ("THROUGH_HEADERS -DOWN_NOTE", "lld", "shared"),
        ("THROUGH_HEADERS -DOWN_NOTE", "lld", "fixed"),
        ("THROUGH_HEADERS -DOWN_NOTE", "mold", "pie"),
        ("BY_ADDRESS", "lld", "pie"),
        ("BY_LOAD", "bfd", "pie"),
        ("BY_POINTER", "bfd", "pie"),
        ("BY_POINTER", "lld", "fixed"),
        ("BY_DISTANCE", "bfd", "pie"),
        ("FROM_FILE_HEADER -DOWN_NOTE", "lld", "fixed"),
    ];
    let notes = cases.map(|(way, linker, mode)| {
        let label = way.replace(" -D", "-").to_lowercase();
        trial(format!("headers::{label}::{linker}-{mode}"), move |dir| {
            notes_keep_working(dir, way, linker, mode)
        })
    });
    let mut trials = Vec::from(notes);
    trials.extend([
        trial("headers::verify_guards_notes", verify_guards_notes),
        trial("headers::old_headers_stay", old_headers_stay),
        trial("headers::appended_data", appended_data),
    ]);
    trials
}

fn note_reader(dir: &Path, way: &str, linker: &str, mode: &str) -> PathBuf {
    let (model, mode) = model_and_mode(mode);
    let script = dir.join("id.ld");
    fs::write(&script, "HIDDEN(id_note = ADDR(.note.gnu.build-id));").unwrap();
    let mut flags = format!(
        "{} {mode} -Wl,--build-id=sha1,--eh-frame-hdr,-soname,libours.so",
        linker_option(linker)
    );
    if way.starts_with("BY_") {
        flags += &format!(" {}", script.display());
    }
    let compiler = format!("gcc -O2 {model} -D{way}");
    compile(dir, "inputs/reads_its_notes.c", &compiler, &flags)
}

fn notes_keep_working(dir: &Path, way: &str, linker: &str, mode: &str) {
    let input = note_reader(dir, way, linker, mode);
    let run = runner(dir, &input, mode);
    let expected = run(&input);
    assert!(!expected.assert_exit(0).stdout.is_empty());
    assert_eq!(expected.stdout.contains("reached"), way.contains("OWN"));

    let [output, edited, counting] = ["out", "edited", "counting"].map(|it| dir.join(it));
    assert_eq!(
        rewrite(&input, MOVE_MAIN, &output, &["--strict"]).rewritten,
        1
    );
    run(&output).assert_same_as(&expected);
    let bytes = fs::read(&output).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let id = file.section_by_name(".note.gnu.build-id").unwrap();
    let (offset, size) = id.file_range().unwrap();
    assert!(offset + size <= 4096, "a core dump would lack the build id");
    for strip in ["strip".into(), llvm_tool("llvm-strip"), "eu-strip".into()] {
        // LLVM's refuses GNU ld's static programs.
        let [before, after] = [&input, &output].map(|it| cmd![strip, it, "-o", edited].outcome());
        if before.status.success() {
            assert_eq!(after.assert_exit(0).stderr, "");
            run(&edited).assert_same_as(&expected);
        }
    }
    instrument(&input, &counting, &[]);
    run(&counting).assert_same_as(&expected);
}

/// Three more headers are needed, no section can move, and the program reads its file header.
fn old_headers_stay(dir: &Path) {
    let flags = "-static -fuse-ld=gold -Wl,--rosegment,--build-id,--no-eh-frame-hdr";
    let input = compile(
        dir,
        "inputs/reads_its_notes.c",
        "gcc -O2 -DFROM_FILE_HEADER",
        flags,
    );
    let [output, stripped] = ["out", "stripped"].map(|it| dir.join(it));
    rewrite(&input, MOVE_MAIN, &output, &["--strict"]);
    assert_same_run(&input, &output, &[]);
    for strip in ["strip", "eu-strip"] {
        cmd![strip, output, "-o", stripped].text();
        assert_same_run(&input, &stripped, &[]);
    }
}

/// A note that may move is rewritten, and then turned in both files into one that may not.
fn verify_guards_notes(dir: &Path) {
    let input = note_reader(dir, "THROUGH_HEADERS", "bfd", "pie");
    let output = dir.join("out");
    rewrite(&input, MOVE_MAIN, &output, &[]);
    for path in [&input, &output] {
        let mut bytes = fs::read(path).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let note = file.section_by_name(".note.ABI-tag").unwrap();
        let owner = note.file_range().unwrap().0 as usize + 12;
        bytes[owner..owner + 3].copy_from_slice(b"Own");
        fs::write(path, bytes).unwrap();
    }
    let outcome = restitch!["verify", input, output].outcome();
    outcome.assert_exit(1).assert_stderr_has("a note has moved");
}

fn appended_data(dir: &Path) {
    let plain = compile(dir, "inputs/finds_its_luggage.c", "gcc -O2", "");
    let [input, output] = ["bundle", "out"].map(|it| dir.join(it));
    let bytes = fs::read(plain).unwrap();
    let offset = PathBuf::from(bytes.len().to_string());
    let luggage = format!("suitcase{}umbrella", " ".repeat(20_000));
    write_program(&input, &[&bytes, luggage.as_bytes()].concat());
    assert_eq!(cmd![input, offset].text(), "8 suitcase\n8 umbrella\n");

    let profile = dir.join("profile");
    fs::write(&profile, MOVE_MAIN).unwrap();
    let jobs: [(&str, &[&Path]); 3] = [
        ("instrument", &[]),
        ("optimize", &["--".as_ref(), "{}".as_ref(), &offset]),
        ("rewrite", &["--profile".as_ref(), &profile]),
    ];
    for (job, rest) in jobs {
        let refused = restitch![job, input, "-o", output].args(rest).outcome();
        refused.assert_exit(2).assert_stderr_has("--keep-appended");
        assert!(!output.exists());
        let mut allowed = restitch![job, input, "-o", output, "--keep-appended"];
        allowed.args(rest).text();
        assert_same_run(&input, &output, &[&offset]);
        fs::rename(&output, dir.join(job)).unwrap();
    }

    let good = fs::read(dir.join("rewrite")).unwrap();
    for place in [bytes.len(), good.len() - 1] {
        let mut bad = good.clone();
        bad[place] ^= 1;
        fs::write(&output, bad).unwrap();
        let outcome = restitch!["verify", input, output].outcome();
        outcome.assert_exit(1).assert_stderr_has("appended");
    }
}
