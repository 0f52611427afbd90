//! Input past a stated limit is refused at once: each case runs under caps on memory and time.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("limits::clones", clones),
        trial("limits::new_code", new_code),
        trial("limits::inlining", inlining),
        trial("limits::indirect_jumps", indirect_jumps),
        trial("limits::many_interpreters", many_interpreters),
        trial("limits::compressed_size", compressed_size),
        trial("limits::reach", reach),
        trial("limits::exception_table", exception_table),
    ]
}

/// Links assembly whose one global function, `_start`, comes first.
fn assemble(dir: &Path, text: &str) -> PathBuf {
    let (source, output) = (dir.join("input.s"), dir.join("input"));
    let start = ".text\n.globl _start\n.type _start, @function\n_start:";
    fs::write(&source, format!("{start}\n{text}\n")).unwrap();
    cmd![
        "gcc",
        "-nostdlib",
        "-static",
        "-Wl,--eh-frame-hdr",
        source,
        "-o",
        output
    ]
    .text();
    output
}

/// The caps are on processor time and written memory, which a busy machine does not change.
fn capped(dir: &Path, arguments: &str) -> Command {
    let mut command = cmd!["prlimit", "--cpu=20", "--data=1500000000", restitch_path()];
    command.args(["--threads", "2"]).args(arguments.split(' '));
    command.current_dir(dir);
    command
}

fn rewrite_capped(dir: &Path, entry: &str) -> Outcome {
    fs::write(dir.join("profile"), format!("v1\nf _start\n{entry}")).unwrap();
    capped(dir, "rewrite input --profile profile -v -o out").outcome()
}

#[track_caller]
fn assert_refused(dir: &Path, entry: &str, cause: &str) {
    (rewrite_capped(dir, entry).assert_exit(2)).assert_stderr_has(cause);
    assert!(!dir.join("out").exists());
}

fn clones(dir: &Path) {
    assemble(dir, "ret\n.size _start, . - _start");
    let ids: String = (0..=1000).map(|id| format!(" {id}")).collect();
    assert_refused(
        dir,
        &format!("p{ids}\n").repeat(1001),
        "1001000 clones in _start",
    );
}

/// `ways` blocks of 6 bytes that all branch to `shared`, the `p` lines that give each its own clone
/// of that, and its id.
fn fan_in(dir: &Path, ways: usize, shared: &str, rest: &str) -> (String, usize) {
    let branches = format!(".rept {ways}\n{{disp32}} jz 1f\n.endr\nret");
    assemble(
        dir,
        &format!("{branches}\n1: {shared}\nret\n.size _start, . - _start\n{rest}"),
    );
    let id = 6 * ways + 1;
    (
        (0..ways)
            .map(|way| format!("p {} {id}\n", 6 * way))
            .collect(),
        id,
    )
}

fn new_code(dir: &Path) {
    let (paths, _) = fan_in(dir, 5000, ".rept 25000\nmovabs $1, %rax\n.endr", "");
    assert_refused(dir, &paths, "1 GiB of new code");
    let few: String = paths.split_inclusive('\n').take(4).collect();
    rewrite_capped(dir, &few).assert_exit(0);
}

/// Clones, times calls, times the callee's blocks: little code, but gigabytes of graph.
fn inlining(dir: &Path) {
    let leaf = ".type leaf, @function\nleaf:\ncmp $1, %eax\n.rept 50\njz 2f\n.endr\n2: ret\n.size leaf, . - leaf";
    let (paths, id) = fan_in(dir, 1000, ".rept 1000\ncall leaf\n.endr", leaf);
    let clones: String = (1..=1000).map(|copy| format!(" {id}.{copy}")).collect();
    let entry = format!("{paths}c 0{clones}\n@inline.1 {id} leaf\n");
    assert_refused(dir, &entry, "30000000 cloned or inlined");
}

/// Each of an interpreter's handlers may jump to every other.
fn indirect_jumps(dir: &Path) {
    let handler = "1: jmp *table(, %rdi, 8)\n.data\n.quad 1b\n.text";
    let table = ".data\n.balign 8\ntable:\n.text";
    let handlers = format!(".rept 20000\n{handler}\n.endr");
    assemble(
        dir,
        &format!("xor %edi, %edi\n{table}\n{handlers}\n.size _start, . - _start"),
    );
    rewrite_capped(dir, "c 0").assert_stderr_has("ten million targets");
}

/// The limit is the file's: an interpreter that would move alone stays if there are many like it.
fn many_interpreters(dir: &Path) {
    let interpreter = |number: usize| {
        let handler = format!("1: jmp *table{number}(, %rdi, 8)\n.data\n.quad 1b\n.text");
        format!("xor %edi, %edi\n.data\ntable{number}:\n.text\n.rept 400\n{handler}\n.endr\n")
    };
    let other = |n| {
        format!(
            ".type f{n}, @function\nf{n}: {}.size f{n}, . - f{n}\n",
            interpreter(n)
        )
    };
    let first = format!("{}.size _start, . - _start\n", interpreter(0));
    assemble(dir, &first);
    assert_eq!(rewrite_capped(dir, "c 0").assert_exit(0).stderr, "");
    assemble(dir, &(first + &String::from_iter((1..100).map(other))));
    rewrite_capped(dir, "c 0").assert_stderr_has("share of the file's ten million targets");
}

/// A few bytes of zlib that claim to hold 1 GiB.
fn compressed_size(dir: &Path) {
    let input = assemble(dir, "ret\n.size _start, . - _start");
    let section = dir.join("section");
    fs::write(&section, b"ZLIB\0\0\0\0\x40\0\0\0\x78\x9c\x03\0\0\0\0\x01").unwrap();
    llvm![
        "llvm-objcopy",
        "--add-section",
        format!(".zdebug_info={}", section.display()),
        input
    ]
    .text();
    assert_refused(dir, "c 0", "compressed bytes cannot have");
}

fn reach(dir: &Path) {
    let program = |bss: u64| {
        format!("mov zeros(%rip), %eax\nret\n.size _start, . - _start\n.lcomm zeros, {bss}")
    };
    assemble(dir, &program(3 << 30));
    assert_refused(dir, "c 0", "2 GiB");
    let instrumented = capped(dir, "instrument input -o out").outcome();
    instrumented.assert_exit(2).assert_stderr_has("2 GiB");
    assemble(dir, &program(2000 << 20));
    rewrite_capped(dir, "c 0").assert_exit(0);
}

/// Call sites, times the actions that they share, times the types of each action's specification.
fn exception_table(dir: &Path) {
    let program = |sites: usize| {
        format!(
            ".cfi_startproc\n.cfi_personality 3, _start\n.cfi_lsda 3, table
            .fill {sites}, 1, 0x90\nret\n.cfi_endproc\n.size _start, . - _start
            .section .gcc_except_table, \"a\"
            table: .byte 0xff, 3\n.uleb128 types - 1f\n1: .byte 1\n.uleb128 actions - 2f
            2: site = 0\n.rept {sites}\n.uleb128 site, 1, {sites}, 1\nsite = site + 1\n.endr
            actions: .rept 4000\n.byte 0x7f, 1\n.endr\n.byte 0, 0
            .long 0\ntypes: .fill 4000, 1, 1\n.byte 0"
        )
    };
    assemble(dir, &program(60_000));
    rewrite_capped(dir, "c 0").assert_stderr_has("exception table");
    assemble(dir, &program(30));
    let outcome = rewrite_capped(dir, "c 0");
    assert_eq!(outcome.assert_exit(0).stderr, "");
}
