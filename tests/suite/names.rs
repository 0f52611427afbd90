//! A program, and the tools that watch it, give moved code the names that it had.

use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use crate::support::*;

const SOURCE: &str = "inputs/names_its_frames.c";

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("names::dladdr::library", library),
        trial("names::dladdr::findable", findable),
        trial("names::mini_symbols", mini_symbols),
    ];
    for (name, compiler, flags) in [
        ("bfd", "gcc", "-pie"),
        ("fixed", "gcc", "-no-pie -Wl,--hash-style=both"),
        ("sysv", "gcc", "-pie -Wl,--hash-style=sysv"),
        ("lld", "gcc", "-pie"),
        ("musl", "musl-gcc", "-pie"),
    ] {
        trials.push(trial(format!("names::dladdr::{name}"), move |dir| {
            let linker = linker_option(if name == "lld" { "lld" } else { "bfd" });
            let objects = [object(SOURCE, &format!("{compiler} -O2 -fPIE"))];
            let linker = format!("{compiler} -rdynamic {flags} {linker}");
            program(&link(&objects, &linker, &dir.join("app")));
        }));
    }
    trials
}

/// Each function keeps its first block in one part, and has the others in a second.
fn divided(input: &Path) -> PathBuf {
    let output = input.with_added_extension("out");
    let profile = "v1\nf follows\nc 0\nf stays\nc 0\nf unexported\nc 0\n";
    assert_eq!(rewrite(input, profile, &output, &[]).rewritten, 3);
    output
}

fn program(input: &Path) {
    let expected = cmd![input].text();
    assert!(expected.contains("stays stays odd") && expected.ends_with("1 1\n"));
    let output = divided(input);
    assert_eq!(cmd![output].text(), expected);
    assert_sound_tables(&output);
    cmd!["strip", output].text();
    assert_eq!(cmd![output].text(), expected);
    restitch!["verify", input, output].text();
}

fn assert_sound_tables(file: &Path) {
    let text = cmd!["eu-elflint", "--gnu-ld", file].outcome().stdout;
    let names = ["hash'", "'.dynsym'", "'.gnu.version'", "hash table"];
    assert!(!names.iter().any(|it| text.contains(it)), "{text}");
}

/// Every linker takes a function's own symbol, and so does the loader, with or without a version.
fn library(dir: &Path) {
    let script = dir.join("versions");
    fs::write(&script, "ONE { main; }; TWO { follows; stays; } ONE;").unwrap();
    let flags = format!(
        "-shared -Wl,-soname,libours.so,--version-script={}",
        script.display()
    );
    let input = compile(dir, SOURCE, "gcc -O2 -fPIC", &flags);
    let (output, run) = (divided(&input), runner(dir, &input, "shared"));
    run(&output).assert_same_as(&run(&input));
    assert_sound_tables(&output);
    let exports = |file: &Path| cmd!["nm", "-Dj", "--defined-only", file].text();
    assert_eq!(exports(&output), exports(&input));

    let (source, user) = (dir.join("user.c"), dir.join("user"));
    let text = "int follows(int), (*volatile it)(int); int main(void) { it = follows; it(3); }";
    fs::write(&source, text).unwrap();
    for linker in ["bfd", "gold", "lld", "mold"] {
        let mut link = cmd!["gcc", "-fno-pic", "-no-pie", source, output, "-o", user];
        link.args(linker_option(linker).split(' '));
        assert_eq!(link.outcome().assert_exit(0).stderr, "", "{linker}");
        let text = cmd![user].env("LD_LIBRARY_PATH", dir).text();
        assert_eq!(text, "follows follows odd\nlarge\nfollows ", "{linker}");
    }
}

/// `verify` rejects a table in which a search would find a part.
fn findable(dir: &Path) {
    let input = compile(dir, SOURCE, "gcc -O2 -fPIE", "-rdynamic");
    let output = divided(&input);
    let mut bytes = fs::read(&output).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let table = file.section_by_name(".gnu.hash").unwrap();
    let start = table.file_range().unwrap().0 as usize;
    let word = |at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap());
    let bucket = |it: u32| start + 16 + 8 * word(start + 8) as usize + 4 * it as usize;
    let last_chain = (0..word(start)).map(|it| word(bucket(it))).max().unwrap();
    let own = bucket(object::elf::gnu_hash(b"stays") % word(start));
    bytes[own..own + 4].copy_from_slice(&last_chain.to_le_bytes());
    fs::write(&output, bytes).unwrap();
    let outcome = restitch!["verify", input, output].outcome();
    outcome.assert_exit(1).assert_stderr_has("a hash table");
}

/// Fedora's way to strip, which keeps the names of functions in `.gnu_debugdata`.
fn mini_symbols(dir: &Path) {
    let whole = compile(dir, SOURCE, "gcc -O2 -fPIE", "");
    let [input, output, mini] = ["in", "out", "mini"].map(|it| dir.join(it));
    cmd!["objcopy", "--only-keep-debug", whole, mini].text();
    cmd!["xz", mini].text();
    let add = format!("--add-section=.gnu_debugdata={}.xz", mini.display());
    cmd!["objcopy", "--strip-all", add, whole, input].text();
    let moved =
        ["follows", "name_caller"].map(|it| format!("f fn_{:x}\nc 0\n", symbols(&whole)[it].0));
    let profile = format!("v1\n{}", moved.concat());
    assert!(rewrite(&input, &profile, &output, &[]).warnings.is_empty());
    assert!(symbols(&output).is_empty());
    let mut gdb = cmd!["gdb", "-nx", "-batch", "-ex", "break name_caller"];
    let commands = ["ignore 1 4", "run", "backtrace", "info symbol $pc"];
    let text = gdb
        .args(commands.iter().flat_map(|it| ["-ex", it]))
        .arg(&output)
        .text();
    for expected in [" in follows[cold] ()", " in main ()", "section .text.hot"] {
        assert!(text.contains(expected), "{text}");
    }

    let damage = format!("--update-section=.gnu_debugdata={}", whole.display());
    cmd!["objcopy", damage, input].text();
    let warnings = rewrite(&input, &profile, &output, &[]).warnings;
    assert_eq!(warnings, [".gnu_debugdata is left out: it cannot be read"]);
}
