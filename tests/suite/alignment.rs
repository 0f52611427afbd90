//! The padding that `@align` lines ask for.

use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial(
            "alignment::hot_targets_start_lines",
            hot_targets_start_lines,
        ),
        trial(
            "alignment::branches_keep_inside_windows",
            branches_keep_inside_windows,
        ),
        trial(
            "alignment::padding_avoids_hot_paths",
            padding_avoids_hot_paths,
        ),
    ]
}

/// A program whose `main` is `body`.
fn assemble(dir: &Path, body: &str) -> PathBuf {
    let source = dir.join("input.s");
    let code = format!(
        ".globl main; .type main,@function; .p2align 4
        main: .cfi_startproc; {body}; .cfi_endproc; .size main,.-main
        .type helper,@function; helper: .cfi_startproc; ret; .cfi_endproc; .size helper,1
        .section .note.GNU-stack,\"\",@progbits\n"
    );
    fs::write(&source, code).unwrap();
    link(&[source], "gcc", &dir.join("input"))
}

/// The last block is branched to a million times, and would start late in a line behind the others.
fn hot_targets_start_lines(dir: &Path) {
    let body = "test %edi,%edi; jnz 1f; .fill 55,1,0xf8; ret
        1: .fill 20,1,0xf8; xor %eax,%eax; ret";
    let (input, output) = (assemble(dir, body), dir.join("out"));
    let profile = "v1\nf main\nc 0 4 60\ng 0:1000000,60:1000000 60:1000000\n";
    let size_and_place = |request: &str| {
        rewrite(
            &input,
            format!("{profile}{request}"),
            &output,
            &["--verify"],
        );
        cmd![&output].outcome().assert_exit(0);
        let bytes = fs::read(&output).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let section = file.section_by_name(".text.hot.main").unwrap();
        (section.size(), section.address() % 64)
    };
    assert_eq!(size_and_place(""), (60 + 23, 0));
    assert_eq!(size_and_place("@align.1 cache-lines\n"), (64 + 23, 0));
}

/// The address, size and mnemonic of each instruction of the hot `main`, as objdump reads them.
fn hot_code(dir: &Path, input: &Path, options: &[&str]) -> Vec<(u64, u64, String)> {
    let output = dir.join("out");
    let mut command = restitch!["optimize", input, "-o", output];
    command.args(options).args(["--", "{}"]).text();
    cmd![&output].outcome().assert_exit(0);
    let listing = cmd!["objdump", "-w", "--disassemble=main", output].text();
    let instruction = |line: &str| {
        let [address, bytes, text] = line.split('\t').collect::<Vec<_>>()[..] else {
            return None;
        };
        let mnemonic = match text.contains("nop") || text.starts_with("xchg") {
            true => "nop",
            false => text.split_whitespace().next()?,
        };
        let address = u64::from_str_radix(address.trim().strip_suffix(':')?, 16).ok()?;
        Some((
            address,
            bytes.split_whitespace().count() as u64,
            mnemonic.to_owned(),
        ))
    };
    listing.lines().filter_map(instruction).collect()
}

/// The transfers that reach the last byte of a window, each with any `cmp` before it.
fn at_edges(code: &[(u64, u64, String)]) -> Vec<&str> {
    let pairs = code.iter().zip(&code[1..]);
    let at_edge = pairs.filter(|(before, (address, size, mnemonic))| {
        let start = if before.2 == "cmp" {
            before.0
        } else {
            *address
        };
        let transfers = ["j", "call", "ret"]
            .iter()
            .any(|it| mnemonic.starts_with(it));
        transfers && start / 32 != (address + size) / 32
    });
    at_edge.map(|(_, it)| it.2.as_str()).collect()
}

/// A loop of blocks of seeded sizes, each with a comparison and a branch, and some with a call.
fn branches_keep_inside_windows(dir: &Path) {
    let mut random = fastrand::Rng::with_seed(seed_of("windows"));
    let mut body = "push %rbx; .cfi_def_cfa_offset 16; mov $5000,%ebx; 1:".to_owned();
    for _ in 0..300 {
        let [first, second] = [(); 2].map(|()| random.u8(..24));
        let call = if random.bool() { "call helper" } else { "" };
        body += &format!(
            ".fill {first},1,0xf8; {call}; .fill {second},1,0xf8
            cmp $-{},%ebx; je 2f;",
            random.u32(1..256)
        );
    }
    body += "sub $1,%ebx; jnz 1b; 2: pop %rbx; .cfi_def_cfa_offset 8; xor %eax,%eax; ret";
    let input = assemble(dir, &body);
    let plain = hot_code(dir, &input, &[]);
    let unaligned = at_edges(&plain);
    assert!(
        unaligned.len() > 50 && unaligned.contains(&"call"),
        "{unaligned:?}"
    );

    let aligned = hot_code(dir, &input, &["--align-branches"]);
    // The last return runs only once.
    let in_loop = aligned.iter().rposition(|it| it.2 == "pop").unwrap();
    assert!(in_loop > 3000);
    assert_eq!(at_edges(&aligned[..in_loop]), [""; 0]);
}

/// The loop's branch would end a window. The way into the loop runs once, so the no-ops belong there.
fn padding_avoids_hot_paths(dir: &Path) {
    let body = "mov $100000,%eax; 1: cmp $0,%eax; je 2f; .fill 17,1,0xf8; dec %eax; cmp $0,%eax
        jne 1b; 2: ret";
    let code = hot_code(dir, &assemble(dir, body), &["--align-branches"]);
    assert_eq!(at_edges(&code), [""; 0]);
    let mut mnemonics: Vec<_> = code.iter().map(|it| it.2.as_str()).collect();
    mnemonics.dedup();
    let head = mnemonics.iter().position(|&it| it == "cmp").unwrap();
    assert_eq!(
        mnemonics[head..][..6],
        ["cmp", "je", "clc", "dec", "cmp", "jne"]
    );
}
