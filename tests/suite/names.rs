//! A program, and the tools that watch it, give moved code the names that it had.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use crate::support::*;

const SOURCE: &str = "inputs/names_its_frames.c";

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("names::dladdr::library", library),
        trial("names::dladdr::findable", findable),
        trial("names::dladdr::old_room", old_room),
        trial("names::dladdr::old_bodies", old_bodies),
        trial("names::mini_symbols", mini_symbols),
        trial("names::gprof", gprof),
        trial("names::sanitizer", sanitizer),
        trial("names::bcc", bcc),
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
    let symbols = cmd!["nm", "-D", output].text();
    cmd!["strip", output].text();
    assert_eq!(cmd!["nm", "-D", output].text(), symbols);
    assert_eq!(cmd![output].text(), expected);
    restitch!["verify", input, output].text();
    cmd!["patchelf", "--set-rpath", "/long".repeat(40), output].text();
    assert_eq!(cmd![output].text(), expected);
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

fn old_bodies(dir: &Path) {
    let input = compile(dir, SOURCE, "gcc -O2 -fPIE", "-rdynamic");
    let (output, profile) = (
        dir.join("out"),
        "v1\n@cold.1 stays\nf follows\nc 0\nf stays\nc 0\n",
    );
    assert_eq!(rewrite(&input, profile, &output, &[]).rewritten, 2);
    assert!(!symbols(&output).contains_key("follows.cold"));
    assert_same_run(&input, &output, &[]);
}

/// A few more symbols do not cost a second copy of many.
fn old_room(dir: &Path) {
    let many = dir.join("many.c");
    let variables = (0..500).map(|it| format!("int exported{it} = 1;"));
    fs::write(&many, String::from_iter(variables)).unwrap();
    let objects = [object(SOURCE, "gcc -O2 -fPIE"), object(many, "gcc")];
    for linker in ["bfd", "lld"] {
        let command = format!("gcc -rdynamic {}", linker_option(linker));
        let input = link(&objects, &command, &dir.join(linker));
        program(&input);
        let bytes = fs::read(divided(&input)).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let address = |name| file.section_by_name(name).unwrap().address();
        assert!(address(".dynsym") < address(".text"), "{linker}");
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

fn gprof(dir: &Path) {
    let input = compile(dir, SOURCE, "gcc -O2 -pg", "-pg");
    let calls = |file: &Path| {
        cmd![file].current_dir(dir).text();
        let text = cmd!["gprof", "-bp", file].current_dir(dir).text();
        let rows = text.lines().map(|it| Vec::from_iter(it.split_whitespace()));
        let counts = rows.filter(|it| it.len() == 7 && it[3].parse::<u32>().is_ok());
        BTreeSet::from_iter(counts.map(|it| format!("{} {}", it[6], it[3])))
    };
    let (expected, output) = (calls(&input), dir.join("out"));
    assert!(expected.contains("name_caller 24"), "{expected:?}");
    rewrite(
        &input,
        "v1\nf follows\nc 0\nf name_caller\nc 0\n",
        &output,
        &[],
    );
    assert_eq!(calls(&output), expected);
}

/// The fault lies in a block that no training reached.
fn sanitizer(dir: &Path) {
    let source = "#include <stdlib.h>\n\
                  __attribute__((noipa)) int look(int *all, int at) {\n\
                  if (at > 0)\n\
                  return all[at];\n\
                  return 0; }\n\
                  int main(int n, char **v) { int *all = malloc(4), it = 0;\n\
                  for (int i = 0; i < 500000; i++) it += look(all, n - 1);\n\
                  free(all); return it; }";
    fs::write(dir.join("only.c"), source).unwrap();
    let input = compile(
        dir,
        dir.join("only.c"),
        "gcc -O1 -g -fsanitize=address",
        "-fsanitize=address",
    );
    let output = dir.join("out");
    restitch!["optimize", input, "-o", output, "--", "{}"].text();
    assert_ne!(symbols(&output)["look"], symbols(&input)["look"]);
    let frames = |file: &Path| {
        let report = cmd![file, "fault"].outcome().stderr;
        let frames = report
            .lines()
            .filter(|it| it.contains("only.c:") && it.contains('#'));
        Vec::from_iter(frames.map(|it| it.split_once(" in ").unwrap().1.to_owned()))
    };
    let expected = frames(&input);
    assert!(expected[0].starts_with("look ") && expected[0].ends_with("only.c:4"));
    assert_eq!(frames(&output), expected);
}

/// bcc finds the name of an address by the distance that `.text` has from its place in the file.
fn bcc(dir: &Path) {
    let script = "import bcc, ctypes, os, sys\n\
                  it = ctypes.cast(ctypes.CDLL(sys.argv[1]).follows, ctypes.c_void_p).value\n\
                  print(bcc.SymbolCache(os.getpid()).resolve(it + 1, False)[:2])";
    for linker in ["bfd", "lld"] {
        let flags = format!("-shared {}", linker_option(linker));
        let output = divided(&compile(dir, SOURCE, "gcc -O2 -fPIC", &flags));
        let text = cmd!["/usr/bin/python3", "-c", script, output].text();
        assert_eq!(text, "(b'follows', 1)\n", "{linker}");
    }
}
