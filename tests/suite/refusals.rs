//! Files that restitch must not rewrite get exit 2 and a message that names the cause.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

/// Small stand-ins that carry what marks each runtime: its sections and symbols.
const RUNTIMES: [(&str, &[&str], &[&str]); 4] = [
    (
        "Go",
        &[".gopclntab", ".go.buildinfo", ".note.go.buildid"],
        &["runtime.pclntab", "runtime.main"],
    ),
    (
        "OCaml",
        &[],
        &[
            "caml_frametable",
            "caml_program",
            "caml_startup",
            "caml_start_program",
        ],
    ),
    (
        "GHC",
        &[],
        &[
            "hs_main",
            "hs_init",
            "stg_returnToStackTop",
            "stg_upd_frame_info",
            "StgRun",
        ],
    ),
    (
        "kernel",
        &["__ex_table", ".altinstructions", "__ksymtab", ".init.text"],
        &["linux_banner", "start_kernel"],
    ),
];

pub fn trials() -> Vec<Trial> {
    let runtimes = RUNTIMES.map(|(name, sections, symbols)| {
        trial(format!("refusals::{name}"), move |dir| {
            let sections = sections
                .iter()
                .map(|it| format!(".section {it}, \"a\", @progbits\n.quad 0\n"));
            let symbols = symbols
                .iter()
                .map(|it| format!(".text\n.globl {it}\n{it}: ret\n"));
            let markers = dir.join("markers.s");
            fs::write(&markers, String::from_iter(sections.chain(symbols))).unwrap();
            assert_refused(dir, &freestanding(dir, &[markers.to_str().unwrap()]), name);
        })
    });
    let mut trials = Vec::from(runtimes);
    trials.push(trial("refusals::other_kinds_of_file", other_kinds_of_file));
    trials.push(trial("refusals::damaged_files", damaged_files));
    trials
}

const PROFILE: &str = "v1\nf _start\nc 0\n";

fn freestanding(dir: &Path, arguments: &[&str]) -> PathBuf {
    let (source, output) = (testdata("inputs/freestanding.c"), dir.join("input"));
    cmd![
        "clang-22",
        "-nostdlib",
        "-static",
        "-fuse-ld=lld",
        source,
        "-o",
        output
    ]
    .args(arguments)
    .text();
    output
}

fn assert_refused(dir: &Path, input: &Path, cause: &str) {
    let output = dir.join("out");
    let outcome = try_rewrite(input, PROFILE, &output, &[]);
    // The folder's name must not pass for the message.
    let message = outcome
        .assert_exit(2)
        .stderr
        .replace(dir.to_str().unwrap(), "");
    assert!(
        message.to_lowercase().contains(&cause.to_lowercase()),
        "no {cause:?} in {outcome}"
    );
    assert!(!output.exists());
}

fn other_kinds_of_file(dir: &Path) {
    rewrite(&freestanding(dir, &[]), PROFILE, &dir.join("control"), &[]);
    assert_refused(
        dir,
        &freestanding(dir, &["--target=aarch64-linux-gnu"]),
        "architecture",
    );
    assert_refused(dir, &freestanding(dir, &["-m32"]), "32-bit");
    assert_refused(dir, &freestanding(dir, &["-mx32"]), "32-bit");
    let object = freestanding(dir, &["-c"]);
    assert_refused(dir, &object, "object file");
    cmd!["ar", "rc", dir.join("library.a"), object].text();
    assert_refused(dir, &dir.join("library.a"), "archive");
    assert_refused(dir, &testdata("inputs/freestanding.c"), "ELF");
    assert_refused(dir, &dir.join("absent"), "absent");
}

/// Whatever is cut off or overwritten, the answer is a result or a message, never a crash.
fn damaged_files(dir: &Path) {
    let original = fs::read(testdata("sample/sample")).unwrap();
    let profile = fs::read(testdata("sample/sample.profile")).unwrap();
    let (input, list) = (dir.join("input"), dir.join("list"));
    fs::write(&list, profile).unwrap();
    let mut rng = fastrand::Rng::with_seed(seed_of("damage"));
    for round in 0..200 {
        let mut bytes = original.clone();
        if round % 20 == 0 {
            bytes.truncate(rng.usize(..bytes.len()));
        } else {
            for _ in 0..8 {
                let any = rng.u8(..);
                bytes[rng.usize(..original.len())] = rng.choice([0, 0xff, any]).unwrap();
            }
        }
        fs::write(&input, bytes).unwrap();
        // Not `try_rewrite`: what a damaged file "does" is not defined, so there is nothing to verify.
        let mut command = restitch!["rewrite", input, "--profile", list, "--no-verify"];
        let outcome = command.arg("-o").arg(dir.join("out")).outcome();
        assert!(
            matches!(outcome.status.code(), Some(0 | 2)),
            "round {round}: {outcome}"
        );
    }
}
