//! Programs as they are released: built by a profile and optimised at link time, or static and
//! stripped with no unwind tables.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("releases::clang_pgo_lto", |dir| {
            let [raw, merged] = ["raw", "merged"].map(|it| dir.join(it));
            let build = |flag: String| c_program(dir, "clang-22 -flto=thin -fuse-ld=lld", &flag);
            cmd![build("-fprofile-generate".into())]
                .env("LLVM_PROFILE_FILE", &raw)
                .text();
            llvm!["llvm-profdata", "merge", raw, "-o", merged].text();
            all_moves(dir, &build(format!("-fprofile-use={}", merged.display())));
        }),
        trial("releases::gcc_pgo_lto", |dir| {
            cmd![c_program(dir, "gcc -flto", "-fprofile-generate")].text();
            all_moves(
                dir,
                &c_program(dir, "gcc -flto", "-fprofile-use -Werror=missing-profile"),
            );
        }),
        trial("releases::rustc_pgo_lto", rustc_pgo_lto),
        trial("releases::table_loaded_everywhere", table_loaded_everywhere),
        trial("releases::stripped_musl", stripped_musl),
    ]
}

fn c_program(dir: &Path, compiler: &str, flags: &str) -> PathBuf {
    let command = format!("{compiler} -O2 {flags} -B{}", llvm_tool("").display());
    link(
        &[testdata("programs/switches.c")],
        &command,
        &dir.join("input"),
    )
}

fn rustc_pgo_lto(dir: &Path) {
    let [input, raw, merged] = ["input", "raw", "merged"].map(|it| dir.join(it));
    let build = |flags: &[String]| {
        let source = testdata("programs/panics.rs");
        let mut rustc = cmd!["rustc", "--edition=2024", "-O", "-Cstrip=debuginfo", source];
        rustc.args(flags).arg("-o").arg(&input).text();
    };
    build(&["-Cprofile-generate".into()]);
    cmd![input]
        .env("LLVM_PROFILE_FILE", &raw)
        .outcome()
        .assert_exit(0);
    llvm!["llvm-profdata", "merge", raw, "-o", merged].text();
    build(&[
        "-Clto=thin".into(),
        format!("-Cprofile-use={}", merged.display()),
    ]);
    all_moves(dir, &input);
}

fn all_moves(dir: &Path, input: &Path) {
    let output = shuffle(input, seed_of("releases"), &dir.join("out"));
    let functions = &output.dump.functions;
    assert!(functions.iter().any(|it| !it.tables.is_empty()));
    for function in functions.iter().filter(|it| !it.tables.is_empty()) {
        assert_eq!(output.reason_to_skip(function), None, "{}", function.name);
    }
    assert!(output.moved().len() * 100 >= functions.len() * 95);
    assert_same_run(input, &output.poisoned(), &[]);
}

/// Each handler loads the table's address again. One more load makes it the end of an array.
fn table_loaded_everywhere(dir: &Path) {
    const HANDLERS: usize = 700;
    let handler = |it| format!(".L{it}: add ${it}, %eax\nlea table(%rip), %r8\njmp .Lnext\n");
    let entry = |it| format!(".long .L{it} - table\n");
    let source = format!(
        ".globl main\n.type main, @function\nmain: .cfi_startproc\n\
         lea table(%rip), %r8\nlea array(%rip), %rax\nsub %r8, %rax\n\
         mov ${HANDLERS}, %ecx\ntest %edi, %edi\njz .Ldone\nlea table(%rip), %r8\n\
         .Lnext: sub $1, %ecx\njs .Ldone\nmovslq (%r8,%rcx,4), %rdx\nadd %r8, %rdx\njmp *%rdx\n{}\
         .Ldone: mov %eax, %esi\nlea format(%rip), %rdi\nxor %eax, %eax\n\
         push %rax\n.cfi_adjust_cfa_offset 8\ncall printf@plt\npop %rax\n.cfi_adjust_cfa_offset -8\n\
         ret\n.cfi_endproc\n.size main, . - main\n\
         .section .rodata\nformat: .asciz \"%d\"\n.p2align 2\narray: .long 1, 2, 3\ntable:\n{}\
         .section .note.GNU-stack, \"\", @progbits\n",
        String::from_iter((0..HANDLERS).map(handler)),
        String::from_iter((0..HANDLERS).map(entry)),
    );
    fs::write(dir.join("handlers.s"), source).unwrap();
    all_moves(
        dir,
        &link(&[dir.join("handlers.s")], "gcc", &dir.join("input")),
    );
}

fn stripped_musl(dir: &Path) {
    let named = c_program(dir, "musl-gcc -static", "");
    let input = dir.join("stripped");
    cmd!["strip", named, "-o", input].text();
    let output = shuffle(&input, seed_of("musl"), &dir.join("out"));
    assert_same_run(&input, &output.poisoned(), &[]);

    let optimized = dir.join("optimized");
    restitch!["optimize", input, "-o", optimized, "--", "{}"].text();
    cmd!["strip", optimized].text();
    restitch!["verify", input, optimized].text();

    let (real, moved) = (symbols(&named), output.moved());
    for function in &output.dump.functions {
        assert!(
            real.values().any(|it| it.0 == function.address),
            "{}",
            function.name
        );
    }
    for name in [
        "printf",
        "vfprintf",
        "printf_core",
        "memcpy",
        "__stdio_write",
    ] {
        assert!(moved.iter().any(|it| it.address == real[name].0), "{name}");
    }
    let counted = count(dir, "musl", &input, &[]);
    assert!(
        counted
            .profile
            .contains(&format!("f fn_{:x}\n", real["printf_core"].0))
    );
}
