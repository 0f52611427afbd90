//! Scripted gdb sessions.

use std::fs;
use std::path::Path;

use super::{assert_same_text, ledger, shuffle, shuffle_where};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, compiler) in [("clang", MAPPED_CLANG), ("gcc", "gcc -O2 -g")] {
        trials.extend([
            trial(
                format!("debug_info::every_block_apart::{name}"),
                move |dir| {
                    let input = ledger(dir, compiler, "");
                    let output = dir.join("after");
                    let report = rewrite(&input, every_block_apart(&dump(&input)), &output, &[]);
                    assert!(report.parts > 30 && report.clones > 10, "{report:?}");
                    Session::record(&input).assert_same_in(&output);
                },
            ),
            trial(format!("debug_info::core_dump::{name}"), move |dir| {
                let input = ledger(dir, compiler, "");
                let output = shuffle(&input, seed_of(name), &dir.join("after"));
                let [before, after] = [&input, &output.path].map(|binary| {
                    let core = binary.with_added_extension("core");
                    gdb(
                        binary,
                        &format!("run crash\ngenerate-core-file {}", core.display()),
                    );
                    let text = gdb(
                        binary,
                        &format!(
                            "core-file {}\necho START\\n\nbacktrace -full",
                            core.display()
                        ),
                    );
                    comparable(&text)
                });
                assert!(
                    before.contains("penalty (") && before.contains("main ("),
                    "{before}"
                );
                assert_same_text(&before, &after);
            }),
        ]);
    }
    trials.extend([
        trial("debug_info::call_sites_name_no_scattered_function", |dir| {
            for (compiler, link_flags) in [
                (MAPPED_CLANG, ""),
                ("gcc -O2 -gdwarf-4", ""),
                ("clang-22 -O2 -g -flto", "-O2 -flto -fuse-ld=lld"),
            ] {
                let (input, output) = (ledger(dir, compiler, link_flags), dir.join("after"));
                rewrite(&input, every_block_apart(&dump(&input)), &output, &[]);
                let text = llvm!["llvm-dwarfdump", "--debug-info", output].text();
                let entries = || text.split("\n\n");
                let sites = Vec::from_iter(entries().filter(|it| it.contains("call_site\n")));
                let scattered = entries()
                    .filter(|it| it.contains("DW_TAG_subprogram") && it.matches("[0x").count() > 1);
                let offsets = Vec::from_iter(scattered.map(|it| it[2..10].to_owned() + " \""));
                assert!(offsets.len() > 2 && sites.len() > 5, "{text}");
                let is_named = |offset: &String| sites.iter().any(|it| it.contains(offset));
                assert!(!offsets.iter().any(is_named), "{text}");
            }
        }),
        trial("debug_info::a_second_rewrite", |dir| {
            let input = ledger(dir, MAPPED_CLANG, "");
            let first = shuffle(&input, seed_of("first"), &dir.join("first"));
            // Moved again, the callback would be called at an old entry, where gdb finds no `@entry` values.
            let second = shuffle_where(&first.path, seed_of("second"), &dir.join("after"), |it| {
                it.name != "swings"
            });
            super::assert_no_new_errors(&second);
            Session::record(&input).assert_same_in(&second.path);
        }),
        trial("debug_info::unmoved_unit_behind_a_moved_one", |dir| {
            // GCC's expressions name entries by their offset in the section.
            let input = ledger(dir, "gcc -O2 -g", "");
            let output = shuffle_where(&input, 1, &dir.join("after"), |it| {
                it.name.starts_with("open")
            });
            let before = Session::record(&input);
            assert!(before.text.contains("<synthetic pointer>"));
            before.assert_same_in(&output.path);
        }),
        trial("debug_info::step_into_a_callback", |dir| {
            // In a fixed-address file, pointers lead to the jump at the old entry.
            let input = ledger(dir, "gcc -O0 -g -fno-pic", "-no-pie");
            let output = shuffle(&input, seed_of("callback"), &dir.join("after"));
            let line = source_lines()
                .into_iter()
                .find(|(_, text)| text.contains("= amount_on("))
                .unwrap()
                .0;
            let text = gdb(
                &output.path,
                &format!("tbreak ledger.c:{line}\nrun\nstep\nstep\necho START\\n\nbacktrace"),
            );
            assert!(comparable(&text).starts_with("#0  swings ("), "{text}");
        }),
    ]);
    trials
}

/// Clones every block that can be, once for each way into it, and gives each block a part.
pub fn every_block_apart(dump: &Dump) -> String {
    let mut profile = "v1\n".to_owned();
    for function in dump
        .functions
        .iter()
        .filter(|it| it.skipped.is_none() && it.unit.is_some())
    {
        profile += &format!("f {}\n", function.name);
        for block in function.blocks.iter().filter(|it| !it.indirect_jump) {
            let is_clonable = |id: &&u32| {
                function
                    .blocks
                    .iter()
                    .any(|it| it.id == **id && it.clonable)
            };
            for next in block.successors.iter().filter(is_clonable) {
                profile += &format!("p {} {next}\n", block.id);
            }
        }
        profile += "c 0\n";
        for block in function.blocks.iter().skip(1).rev() {
            profile += &format!("c {}\n", block.id);
        }
    }
    profile
}

#[track_caller]
pub fn gdb(binary: &Path, script: &str) -> String {
    let path = tempfile::NamedTempFile::new().unwrap();
    // Where the system keeps the C library's debug information, it is slow to read.
    let settings = "set debug-file-directory /nonexistent";
    fs::write(
        &path,
        format!("set width 0\nset print frame-info location\nset print address off\n{script}\n"),
    )
    .unwrap();
    let outcome = cmd![
        "gdb",
        "-nx",
        "-batch",
        "-iex",
        settings,
        "-x",
        path.path(),
        binary
    ]
    .outcome();
    outcome.assert_exit(0);
    assert!(
        !outcome.stderr.contains("DWARF") && !outcome.stderr.contains("internal"),
        "{outcome}"
    );
    outcome.stdout
}

/// What follows `START`, without process numbers and the values that can only be addresses.
pub fn comparable(text: &str) -> String {
    let lines = text.lines().skip_while(|line| *line != "START").skip(1);
    let lines = lines.filter(|line| {
        !line.starts_with('[') && !line.starts_with("Using host") && !line.is_empty()
    });
    let is_address =
        |word: &str| word.starts_with("0x") || word.bytes().filter(u8::is_ascii_digit).count() > 6;
    let words = |line: &str| {
        line.split_inclusive([' ', '='])
            .filter(|word| !is_address(word))
            .collect::<String>()
    };
    // Of several lines that start at one address, gdb may show any.
    let innermost = |line: &str| {
        line.split(" at /")
            .next()
            .filter(|_| line.starts_with("#0"))
            .map(words)
    };
    // A pointer may lead to the old entry.
    lines
        .map(|line| {
            innermost(line)
                .unwrap_or_else(|| words(line))
                .replace("..old>", ">")
                + "\n"
        })
        .collect()
}

fn source_lines() -> Vec<(usize, String)> {
    let source = fs::read_to_string(testdata("debug/ledger.c")).unwrap();
    (1..).zip(source.lines().map(str::to_owned)).collect()
}

/// Stops at every line and shows each frame's variables, then stops at functions and finishes them.
pub struct Session {
    script: String,
    text: String,
}

impl Session {
    #[track_caller]
    pub fn record(binary: &Path) -> Self {
        let lines = breakable_lines(binary);
        let mut script: String = lines
            .iter()
            .map(|line| format!("break ledger.c:{line}\n"))
            .collect();
        script += &format!(
            "commands 1-{}\nsilent\nprintf \"STOP %d\\n\", $_hit_bpnum\nbacktrace -full 3\ncontinue\nend\n",
            lines.len()
        );
        script += "echo START\\n\nrun > /dev/null\ndelete\n";
        for function in ["post", "penalty", "swings", "settle"] {
            script += &format!(
                "echo BREAK\\n\ntbreak -qualified {function}\nrun > /dev/null\ninfo args\nfinish\n"
            );
        }
        let text = comparable(&gdb(binary, &script));
        assert!(
            text.matches("#2 ").count() > 50 && text.matches("Value returned").count() >= 3,
            "{text}"
        );
        Self { script, text }
    }

    #[track_caller]
    pub fn assert_same_in(&self, binary: &Path) {
        assert_same_text(&self.text, &comparable(&gdb(binary, &self.script)));
    }
}

/// The lines of `ledger.c` on which gdb stops, other than at a jump, which a new layout may drop.
fn breakable_lines(binary: &Path) -> Vec<usize> {
    let lines = source_lines()
        .into_iter()
        .filter(|(_, text)| text.starts_with("    "));
    let lines: Vec<usize> = lines.map(|(number, _)| number).collect();
    let script = format!(
        "python
for line in {lines:?}:
    places = gdb.decode_line(f'ledger.c:{{line}}')[1]
    first = [gdb.selected_inferior().architecture().disassemble(it.pc)[0]['asm'] for it in places]
    if all(it.line == line for it in places) and not any('jmp' in it or 'nop' in it for it in first):
        print(line)
end"
    );
    gdb(binary, &script)
        .lines()
        .map(|line| line.parse().unwrap())
        .collect()
}

/// Stops in a few of the largest functions, and shows every frame's variables.
#[track_caller]
pub fn assert_same_in_sqlite(output: &Shuffled, workload: &Path) {
    let mut script = String::new();
    for function in [
        "sqlite3WhereBegin",
        "sqlite3BtreeInsert",
        "sqlite3VdbeHalt",
        "balance",
        "sqlite3Update",
    ] {
        script += &format!("tbreak {function}\n");
    }
    script += &format!(
        "set print frame-arguments scalars\nset print max-depth 0\necho START\\n\nrun {} > /dev/null\n",
        workload.display()
    );
    script += &["frame apply all -q info args\nbacktrace\n"; 5].join("continue\n");
    let [before, after] =
        [&output.input, &output.path].map(|binary| comparable(&gdb(binary, &script)));
    assert!(before.contains("sqlite3VdbeExec"), "{before}");
    assert_same_text(&before, &after);
}
