//! What packagers do to a program works on the output, and leaves nothing that the input lacked.

use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection, ObjectSegment};

use crate::support::*;

const SOURCE: &str = "programs/switches.c";

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("packaging::strip_leaves_nothing", strip_leaves_nothing),
        trial(
            "packaging::stripped_stays_stripped",
            stripped_stays_stripped,
        ),
        trial("packaging::earlier_claims", earlier_claims),
        trial("packaging::debugedit_and_dwz", debugedit_and_dwz),
        trial("packaging::constant_pointer", constant_pointer),
        trial("packaging::template_argument", template_argument),
        trial("packaging::sframe", sframe),
        trial(
            "packaging::index_by_section_offset",
            index_by_section_offset,
        ),
    ];
    for linker in ["bfd", "lld"] {
        trials.push(trial(
            format!("packaging::patchelf::{linker}"),
            move |dir| patchelf(dir, linker),
        ));
    }
    for (name, linker, flags) in [
        ("bfd", "bfd", "-pie"),
        ("lld", "lld", "-pie"),
        // GNU ld puts exception tables behind the entries.
        ("divided", "bfd", "-fexceptions"),
        ("fixed", "bfd", "-fexceptions -no-pie -rdynamic"),
    ] {
        trials.push(trial(
            format!("packaging::one_eh_frame::{name}"),
            move |dir| one_eh_frame(dir, linker, flags),
        ));
    }
    trials
}

/// The name and size of each.
fn sections(binary: &Path) -> Vec<(String, u64)> {
    let bytes = fs::read(binary).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let describe = |it: object::Section| (it.name().unwrap().to_owned(), it.size());
    file.sections().map(describe).collect()
}

fn added_sections(input: &Path, output: &Path) -> Vec<String> {
    let old = sections(input);
    let names = sections(output).into_iter().map(|it| it.0);
    Vec::from_iter(names.filter(|name| old.iter().all(|it| it.0 != *name)))
}

fn stripped(file: &Path) -> PathBuf {
    let copy = file.with_added_extension("stripped");
    cmd!["strip", file, "-o", copy].text();
    copy
}

fn optimized(input: &Path) -> PathBuf {
    let output = input.with_added_extension("fast");
    restitch!["optimize", input, "-o", output, "--", "{}"].text();
    assert_same_run(input, &output, &[]);
    output
}

fn is_loaded_addition(name: &str) -> bool {
    let code = [".text.hot", ".text.split", ".rodata.jump_tables"];
    code.contains(&name) || name.starts_with(".eh_frame")
}

fn strip_leaves_nothing(dir: &Path) {
    let input = compile(dir, SOURCE, "gcc -O2", "");
    let output = optimized(&input);
    assert!(!address_map(&output).is_empty());
    let output = stripped(&output);
    let added = added_sections(&stripped(&input), &output);
    assert!(
        !added.is_empty() && added.iter().all(|it| is_loaded_addition(it)),
        "{added:?}"
    );
    restitch!["verify", input, output].text();
}

fn stripped_stays_stripped(dir: &Path) {
    let input = stripped(&compile(dir, SOURCE, "gcc -O2", ""));
    let output = optimized(&input);
    let mut added = added_sections(&input, &output);
    added.retain(|it| !is_loaded_addition(it));
    assert_eq!(added, [".debug.restitch.claims"]);
    cmd!["eu-elflint", "--gnu-ld", output].text();
}

/// The section had another name, under which it must still be read: here its version is refused.
fn earlier_claims(dir: &Path) {
    let input = compile(dir, SOURCE, "gcc -O2", "");
    let (output, claims) = (dir.join("out"), dir.join("claims"));
    shuffle(&input, 1, &output);
    let rename = "--rename-section=.debug.restitch.claims=.restitch.claims";
    cmd!["objcopy", rename, output].text();
    restitch!["verify", input, output].text();
    fs::write(&claims, 99u32.to_le_bytes()).unwrap();
    let update = format!("--update-section=.restitch.claims={}", claims.display());
    cmd!["objcopy", update, output].text();
    let outcome = restitch!["verify", input, output].outcome();
    outcome.assert_exit(2).assert_stderr_has("version 99");
}

/// Builds `app` in `dir` from these units, with debug information.
fn from_units(dir: &Path, units: &[(&str, &str)], flags: &[&str]) -> PathBuf {
    for (name, text) in units {
        fs::write(dir.join(name), text).unwrap();
    }
    let mut compiler = cmd!["gcc", "-O2", "-g", "-o", "app"];
    compiler.args(flags).args(units.iter().map(|it| it.0));
    compiler.current_dir(dir).text();
    dir.join("app")
}

const TWO_UNITS: [(&str, &str); 2] = [
    (
        "caller.c",
        "int triple(int); int main(int n, char **v) { return triple(triple(n)) != 9; }",
    ),
    ("callee.c", "int triple(int x) { return x * 3; }"),
];

fn debugedit_and_dwz(dir: &Path) {
    let (input, output) = (from_units(dir, &TWO_UNITS, &[]), dir.join("out"));
    rewrite(
        &input,
        "v1\nf main\nc 0\n@inline.1 0 triple\n",
        &output,
        &[],
    );
    for mut tool in [cmd!["debugedit", "-b", dir, "-d", "/moved"], cmd!["dwz"]] {
        let outcome = tool.arg(&output).outcome();
        let complaints = outcome
            .stderr
            .lines()
            .filter(|it| !it.contains("not beneficial"));
        assert_eq!(complaints.count(), 0, "{outcome}");
    }
    let (start, size) = symbols(&output)["main"];
    let addresses = (start..start + size).map(|it| format!("{it:x}"));
    let lines = cmd!["addr2line", "-e", output].args(addresses).text();
    assert!(
        lines.contains("/moved/caller.c:1") && lines.contains("/moved/callee.c:1"),
        "{lines}"
    );
}

fn constant_pointer(dir: &Path) {
    let source = "__attribute__((noipa)) int apply(int (*it)(int)) { return it(-1); }\n\
                  __attribute__((noipa)) static int visit(int x) { return x + 1; }\n\
                  int main(void) { int (*known)(int) = visit; return apply(known) * 2; }";
    for flags in ["-g", "-gsplit-dwarf", "-gsplit-dwarf -gdwarf-4"] {
        let flags = Vec::from_iter(flags.split(' ').chain(["-fno-toplevel-reorder"]));
        assert_known_is_visit(&from_units(dir, &[("only.c", source)], &flags));
    }
}

/// Clang gives it by `DW_OP_addrx`, and without split DWARF too.
fn template_argument(dir: &Path) {
    let source = "int first() { return 7; } extern \"C\" {\n\
                  [[gnu::noinline]] int visit(int x) { return x + 1; }\n\
                  [[gnu::noinline, gnu::weak]] int apply(int (*it)(int)) { return it(-1); } }\n\
                  template <int (*known)(int)> [[gnu::noinline]] int run() { return apply(known) * 2; }\n\
                  int main() { return run<visit>(); }";
    fs::write(dir.join("only.cpp"), source).unwrap();
    let mut compiler = cmd!["clang-22", "-O1", "-g", "only.cpp", "-o", "app"];
    compiler.current_dir(dir).text();
    let output = dir.join("out");
    rewrite(&dir.join("app"), "v1\nf visit\nc 0\n", &output, &[]);
    let text = llvm!["llvm-dwarfdump", "--name=known", output].text();
    let (_, slot) = text.split_once("DW_OP_addrx 0x").unwrap();
    let slot = usize::from_str_radix(slot.split(',').next().unwrap(), 16).unwrap();
    let table = llvm!["llvm-dwarfdump", "--debug-addr", output].text();
    let address = format!("{:#018x}", symbols(&output)["visit"].0);
    let mut slots = table.lines().skip_while(|it| *it != "Addrs: [").skip(1);
    assert_eq!(slots.nth(slot), Some(address.as_str()), "{table}");
}

fn assert_known_is_visit(input: &Path) {
    let output = input.with_file_name("out");
    rewrite(input, "v1\nf visit\nc 0\n", &output, &[]);
    for file in [input, &output] {
        let mut gdb = cmd!["gdb", "-nx", "-batch", "-ex", "break apply", "-ex", "run"];
        let text = gdb
            .args(["-ex", "up", "-ex", "print known"])
            .arg(file)
            .text();
        assert!(text.trim_end().ends_with(" <visit>"), "{text}");
    }
}

/// A function that keeps its order gets the rows that the assembler gave it, and the old ones stay.
fn sframe(dir: &Path) {
    let rows = |file: &Path, name: &str| {
        let (start, _) = symbols(file)[name];
        let text = cmd!["readelf", "--sframe", file].text();
        let (_, rest) = text.split_once(&format!("pc = {start:#x},")).expect(name);
        let rows = rest.lines().skip(2).take_while(|it| !it.trim().is_empty());
        Vec::from_iter(rows.map(|row| {
            let (address, rules) = row.trim().split_once(' ').unwrap();
            (
                u64::from_str_radix(address, 16).unwrap() - start,
                rules.to_owned(),
            )
        }))
    };
    let source = "int puts(const char *);\n\
                  int main(void) { char text[40000]; text[0] = 0; return puts(text) < 0; }";
    for level in ["-O0", "-O2"] {
        let input = from_units(dir, &[("only.c", source)], &[level, "-Wa,--gsframe"]);
        let (output, expected) = (dir.join("out"), rows(&input, "main"));
        rewrite(&input, "v1\nf main\nc 0\n", &output, &[]);
        assert!(expected.len() > 2);
        assert_eq!(rows(&output, "main"), expected);
        assert_eq!(rows(&output, "main.__old"), expected);

        let mut bytes = fs::read(&output).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let (start, size) = file
            .section_by_name(".sframe")
            .unwrap()
            .file_range()
            .unwrap();
        bytes[(start + size - 1) as usize] ^= 8;
        fs::write(&output, bytes).unwrap();
        let outcome = restitch!["verify", input, output].outcome();
        outcome.assert_exit(1).assert_stderr_has(".sframe");
    }
}

/// gdb 14 and later name entries by `DW_FORM_ref_addr`. Clang's index is made to: its first unit
/// starts the section, so only the form differs.
fn index_by_section_offset(dir: &Path) {
    let compiler = "clang-22 -O2 -g -gpubnames";
    let [input, index] = [compile(dir, SOURCE, compiler, ""), dir.join("index")];
    let listing = |file: &Path| {
        let output = shuffle(file, 1, &file.with_added_extension("out")).path;
        let text = llvm!["llvm-dwarfdump", "--debug-names", output].text();
        let offsets = text
            .lines()
            .filter_map(|it| it.split_once("DW_IDX_die_offset: 0x"));
        Vec::from_iter(offsets.map(|it| u64::from_str_radix(it.1, 16).unwrap()))
    };
    let expected = listing(&input);
    assert!(!expected.is_empty());

    let option = |name: &str| format!("--{name}-section=.debug_names={}", index.display());
    cmd!["objcopy", option("dump"), input].text();
    let mut bytes = fs::read(&index).unwrap();
    let word = |at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let start = 36 + word(32) + 4 * (word(8) + word(20) + 3 * word(24));
    const BY_UNIT_OFFSET: [u8; 2] = [0x03, 0x13];
    let forms = (start..start + word(28) - 1).filter(|&at| bytes[at..at + 2] == BY_UNIT_OFFSET);
    let forms = Vec::from_iter(forms);
    assert!(!forms.is_empty());
    forms.into_iter().for_each(|at| bytes[at + 1] = 0x10);
    fs::write(&index, bytes).unwrap();
    cmd!["objcopy", option("update"), input].text();
    assert_eq!(listing(&input), expected);
}

fn patchelf(dir: &Path, linker: &str) {
    let flags = format!("{} -shared -Wl,-soname,libours.so", linker_option(linker));
    let input = compile(dir, SOURCE, "gcc -O2 -fPIC", &flags);
    let run = runner(dir, &input, "shared");
    let expected = run(&input);
    let patch = |file: &Path, length| {
        cmd!["patchelf", "--set-rpath", "/long".repeat(length), file].text();
    };
    for is_patched_before in [false, true] {
        if is_patched_before {
            patch(&input, 20);
        }
        let output = shuffle(&input, 1, &dir.join("out")).path;
        patch(&output, 40);
        run(&output).assert_same_as(&expected);
        run(&stripped(&output)).assert_same_as(&expected);
    }
}

fn one_eh_frame(dir: &Path, linker: &str, flags: &str) {
    let function = |it| format!("int f{it}(int x) {{ return x + {it}; }}\n");
    let source = "#include <execinfo.h>\n#include <pthread.h>\n#include <stdio.h>\n\
                  const char page[4096] = {1};\n\
                  int depth(void) { void *all[9]; return backtrace(all, 9); }\n\
                  void say(int *it) { printf(\"%d %x\", *it, NUMBER); }\n\
                  int main(void) { int it __attribute__((cleanup(say))) = depth(); say(&it); pthread_exit(0); }\n"
        .to_owned()
        + &String::from_iter((0..500).map(function));
    let build = |number: u64| {
        let flags = format!(
            "{} {flags} -O0 -g0 -DNUMBER={number}",
            linker_option(linker)
        );
        from_units(
            dir,
            &[("many.c", &source)],
            &Vec::from_iter(flags.split(' ')),
        )
    };
    // A constant that looks like an address among the entries does not keep them.
    let bytes = fs::read(build(1)).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let among_entries = file.section_by_name(".eh_frame").unwrap().address() + 4000;
    let input = build(among_entries);
    let output = shuffle_where(&input, 1, &dir.join("out"), |it| it.name != "depth").path;
    assert_same_run(&input, &output, &[]);
    assert_same_run(&input, &stripped(&output), &[]);
    let unwinding = |file| {
        let all = sections(file).into_iter();
        let sizes = all
            .filter(|it| it.0.starts_with(".eh_frame"))
            .map(|it| it.1);
        sizes.sum::<u64>()
    };
    let bytes = fs::read(&output).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let old_place = file
        .segments()
        .filter(|it| (it.address()..it.address() + it.size()).contains(&among_entries));
    assert_eq!(old_place.count(), 0);
    restitch!["verify", input, stripped(&output)].text();
    // Each function has an entry for its old body and one for its new, but not a third.
    assert!(unwinding(&output) < unwinding(&input) * 5 / 2);
}
