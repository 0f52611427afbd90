//! Inlined leaf functions keep their lines and frames, in whichever unit they land.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::{BUILDS, assert_no_new_errors, can_be_verified, ledger};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    // Unoptimised code has no leaves, and link-time optimisation leaves one unit.
    let builds = BUILDS
        .iter()
        .filter(|it| !it.1.contains("-O0") && !it.1.contains("-flto"));
    let one = |&(name, compiler, link_flags): &(&str, &'static str, &'static str)| {
        trial(format!("debug_info::inlined_lines::{name}"), move |dir| {
            lines_are_kept(dir, compiler, link_flags)
        })
    };
    let relative = [4, 5].map(|version| {
        let name = format!("debug_info::inlined_lines::relative_paths::dwarf{version}");
        trial(name, move |dir| relative_paths(dir, version))
    });
    builds.map(one).chain(relative).collect()
}

/// As distributions build: each unit in its own folder, named from the top of the sources.
fn relative_paths(dir: &Path, version: u32) {
    let sources = [
        ("lib", "int leaf(int x) { return x * 3 + 1; }"),
        (
            "app",
            "int leaf(int); int main(int n, char **v) { return leaf(leaf(n)) != 13; }",
        ),
    ];
    let objects = sources.map(|(name, text)| {
        let (folder, source) = (dir.join(name), format!("{name}.c"));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join(&source), text).unwrap();
        let map = format!("-ffile-prefix-map={}=.", dir.display());
        let debug = format!("-gdwarf-{version}");
        let mut compiler = cmd!["gcc", "-O2", debug, map, "-c", source, "-o", "unit.o"];
        compiler.current_dir(&folder).text();
        folder.join("unit.o")
    });
    let (input, output) = (
        link(&objects, "gcc", &dir.join("before")),
        dir.join("after"),
    );
    rewrite(&input, "v1\nf main\nc 0\n@inline.1 0 leaf\n", &output, &[]);
    cmd![output].text();

    let named = positions(&output, "main").into_iter().map(|(_, position)| {
        let file = dir.join(position.split(':').next().unwrap());
        (file.canonicalize()).unwrap_or_else(|_| panic!("{position} names no file"))
    });
    let expected = ["app/app.c", "lib/lib.c"].map(|it| dir.join(it).canonicalize().unwrap());
    assert_eq!(named.collect::<BTreeSet<_>>(), expected.into());
}

fn lines_are_kept(dir: &Path, compiler: &str, link_flags: &str) {
    let (input, output) = (ledger(dir, compiler, link_flags), dir.join("after"));
    let dump = dump(&input);
    let calls_a_leaf = |it: &Function| it.blocks.iter().any(|it| it.leaf_callees == ["record"]);
    // `penalty` is in the unit of `record`, and the functions that open the books are not.
    let is_caller = |it: &&Function| {
        (it.name.contains("penalty") || it.name.contains("open")) && calls_a_leaf(it)
    };
    let callers: Vec<&Function> = dump.functions.iter().filter(is_caller).collect();
    assert!(callers.len() >= 2);
    let mut profile = "v1\n".to_owned();
    for caller in &callers {
        let ids: String = caller
            .blocks
            .iter()
            .map(|it| format!(" {}", it.id))
            .collect();
        profile += &format!("f {}\nc{ids}\n", caller.name);
        for block in caller
            .blocks
            .iter()
            .filter(|it| !it.leaf_callees.is_empty())
        {
            profile += &format!("@inline.1 {} record\n", block.id);
        }
    }
    let rewritten = shuffle_by(&input, &output, |_| profile);

    let callee = positions(&input, "record");
    for caller in callers {
        let before = positions(&input, &caller.name);
        let after = positions(&output, &caller.name);
        // Calls, returns and jumps may be gone.
        let works = |it: &&(String, String)| {
            !["call", "ret", "j", "nop", "cs", "data16", "xchg"]
                .iter()
                .any(|gone| it.0.starts_with(gone))
        };
        assert!(
            (&before | &callee)
                .iter()
                .filter(works)
                .eq(after.iter().filter(works)),
            "{before:#?} and {callee:#?} became {after:#?}"
        );
        // Split units get no new entries.
        if !compiler.contains("split") {
            let answers = ask(&output, &caller.name, "--inlines --no-demangle").1;
            let is_nested =
                |it: &str| it.starts_with("record\n") && it.contains(caller.name.as_str());
            assert!(answers.split("\n\n").any(is_nested), "{answers}");
        }
    }
    // An index of names does not list the new frames, which is why inlining is not the default there.
    if can_be_verified(compiler)
        && !cmd!["readelf", "-SW", output]
            .text()
            .contains(".debug_names")
    {
        assert_no_new_errors(&rewritten);
    }
}

/// The mnemonic and source position of each of a function's instructions.
fn positions(binary: &Path, function: &str) -> BTreeSet<(String, String)> {
    let (mnemonics, answers) = ask(binary, function, "--no-inlines --functions=none");
    let lines = answers.lines().filter(|line| !line.is_empty());
    mnemonics
        .into_iter()
        .zip(lines.map(str::to_owned))
        .collect()
}

/// The mnemonics of a function's instructions, and what the symbolizer says of them.
fn ask(binary: &Path, function: &str, options: &str) -> (Vec<String>, String) {
    let only = format!("--disassemble={function}");
    let listing = cmd!["objdump", "--no-show-raw-insn", only, binary].text();
    let (addresses, mnemonics): (Vec<_>, Vec<_>) = (listing.lines())
        .filter_map(|line| line.split_once(":\t"))
        .map(|(address, text)| {
            (
                format!("0x{}", address.trim()),
                text.split(' ').next().unwrap().to_owned(),
            )
        })
        .unzip();
    assert!(addresses.len() > 3, "{listing}");
    let mut symbolizer = llvm!["llvm-symbolizer", "--obj", binary];
    (
        mnemonics,
        symbolizer.args(options.split(' ')).args(addresses).text(),
    )
}
