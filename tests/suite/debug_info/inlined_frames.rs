//! A debugger sees an inlined call as a frame, and shows no value that the input would not.

use std::collections::BTreeSet;
use std::path::Path;

use super::debugger::gdb;
use super::{assert_no_new_errors, can_be_verified};
use crate::support::*;

/// At each instruction of `trade` and its callees: the stack, and each value that gdb claims to know.
const WALK: &str = "break trade\nrun\npython
while gdb.newest_frame().name() != 'main':
    frame, stack = gdb.newest_frame(), []
    while frame.name() != 'main':
        stack.append(frame)
        frame = frame.older()
    if not any(word in frame.architecture().disassemble(stack[0].pc())[0]['asm'] for word in ('jmp', 'nop')):
        print('FACT', *(f'{it.name()}:{it.find_sal().line}' if at else it.name() for at, it in enumerate(stack)))
        for it in stack:
            block = it.block()
            while block:
                for symbol in block:
                    value = symbol.value(it) if symbol.is_variable or symbol.is_argument else None
                    if value is not None and 'optimized' not in (text := str(value)) and '0x' not in text:
                        print('FACT', it.name(), symbol.name, '=', text)
                block = None if block.function else block.superblock
    gdb.execute('stepi', to_string=True)
end";

pub fn trials() -> Vec<Trial> {
    let builds = [
        ("clang", MAPPED_CLANG),
        (
            "clang_dwarf4",
            "clang-22 -O2 -gdwarf-4 -fno-omit-frame-pointer",
        ),
        ("gcc", "gcc -O2 -g -fno-shrink-wrap"),
    ];
    let one = |(name, compiler)| {
        trial(format!("debug_info::inlined_frames::{name}"), move |dir| {
            frames(dir, compiler)
        })
    };
    let base_types = trial(
        "debug_info::inlined_frames::base_types_stay_first",
        base_types,
    );
    builds.map(one).into_iter().chain([base_types]).collect()
}

fn facts(binary: &Path) -> BTreeSet<String> {
    let text = gdb(binary, WALK);
    text.lines()
        .filter_map(|it| Some(it.strip_prefix("FACT ")?.to_owned()))
        .collect()
}

fn frames(dir: &Path, compiler: &str) {
    let input = compile(dir, "debug/stock.c", compiler, "");
    let output = shuffle_by(&input, &dir.join("after"), |dump| {
        let trade = dump.functions.iter().find(|it| it.name == "trade").unwrap();
        let ids = String::from_iter(trade.blocks.iter().map(|it| format!(" {}", it.id)));
        let callers = trade
            .blocks
            .iter()
            .filter(|it| it.partial_callees == ["sell"]);
        let requests = String::from_iter(callers.map(|it| format!("@inline.1 {} sell\n", it.id)));
        format!("v1\n@frames.1 deferred\nf sell\nc 0\nf trade\nc{ids}\n{requests}")
    });
    assert_eq!(output.report.warnings, [""; 0]);
    let listing = cmd!["objdump", "--disassemble=trade", output.path].text();
    assert!(
        listing.contains("rex call") && listing.contains("imul"),
        "{listing}"
    );

    let (before, after) = (facts(&input), facts(&output.path));
    let invented = Vec::from_iter(after.difference(&before));
    assert!(invented.is_empty(), "{invented:#?}");
    for fact in [
        "price sell:32 trade:39",
        "restock sell:26 trade:39",
        "sell grade = 101",
        "trade day = 1",
    ] {
        assert!(after.contains(fact), "no {fact} in {after:#?}");
    }

    let stops = gdb(&output.path, "break sell\nrun\nbacktrace\ninfo locals");
    assert!(
        stops.contains("#0  sell (")
            && stops.contains("#1  trade (")
            && stops.contains("customers = 0"),
        "{stops}"
    );
    if can_be_verified(compiler) {
        assert_no_new_errors(&output);
    }
}

/// GCC describes the value of a `double` by an expression that names its type in one byte.
fn base_types(dir: &Path) {
    let leaf = "leaf_with_a_name_of_some_length_".repeat(5);
    let source = format!(
        "#include <stdio.h>
         __attribute__((noipa)) long {leaf}(long n) {{ return n * 3; }}
         __attribute__((noipa)) void show(double it) {{ printf(\"%g\", it); }}
         __attribute__((noipa)) void pass(double it) {{ show(it); puts(\"\"); }}
         int main(int count, char **_) {{ pass({leaf}(count)); }}"
    );
    std::fs::write(dir.join("real.c"), source).unwrap();
    let (input, output) = (
        compile(dir, dir.join("real.c"), "gcc -O2 -g", ""),
        dir.join("after"),
    );
    rewrite(
        &input,
        format!("v1\nf main\nc 0\n@inline.1 0 {leaf}\n"),
        &output,
        &["--strict"],
    );
    let stops = gdb(
        &output,
        &format!("break {leaf}\nbreak show\nrun\nbacktrace\ncontinue\nbacktrace"),
    );
    assert!(
        stops.contains("#1  main (") && stops.contains("show (it=3"),
        "{stops}"
    );
}
