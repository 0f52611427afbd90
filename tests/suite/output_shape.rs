//! The output as a file: other tools accept it, it is no less safe, and it is not much larger.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSection, elf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial(
            "output_shape::growth_with_all_of_lua",
            growth_with_all_of_lua,
        ),
        trial(
            "output_shape::growth_with_one_function_of_sqlite",
            growth_with_one_function,
        ),
        trial(
            "output_shape::growth_with_a_large_bss",
            growth_with_a_large_bss,
        ),
        trial("output_shape::symbols_and_sections", symbols_and_sections),
        trial(
            "output_shape::poison_catches_old_code",
            poison_catches_old_code,
        ),
    ];
    for linker in ["bfd", "lld", "mold"] {
        for mode in ["pie", "fixed", "static", "static-pie", "shared"] {
            let name = format!("output_shape::other_tools::{linker}-{mode}");
            trials.push(trial(name, move |dir| {
                other_tools(dir, linker, mode, false)
            }));
        }
    }
    let script = format!("bfd -T{}", testdata("inputs/code_first.ld").display());
    for (label, linker, mode) in [
        ("gold", "gold -Wl,--rosegment", "pie"),
        ("gold", "gold -Wl,--rosegment", "shared"),
        ("bfd", &script, "shared"),
    ] {
        let name = format!("output_shape::code_behind_the_headers::{label}-{mode}");
        let linker = linker.to_owned();
        trials.push(trial(name, move |dir| {
            other_tools(dir, &linker, mode, false)
        }));
    }
    for (linker, mode) in [
        ("bfd", "pie"),
        ("lld", "pie"),
        ("lld", "fixed"),
        ("lld", "shared"),
        ("mold", "static-pie"),
        ("mold", "static"),
    ] {
        let name = format!("output_shape::huge_pages::{linker}-{mode}");
        trials.push(trial(name, move |dir| other_tools(dir, linker, mode, true)));
    }
    for (name, flags) in [
        ("lazy", "-Wl,-z,lazy"),
        ("now", "-fuse-ld=lld -Wl,-z,now"),
        ("marked", "-Wl,-z,ibtplt"),
    ] {
        let name = format!("output_shape::calls_through_the_got::{name}");
        trials.push(trial(name, move |dir| calls_through_the_got(dir, flags)));
    }
    for (linker, mode) in [("bfd", "static"), ("lld", "fixed"), ("lld", "pie")] {
        let name = format!("output_shape::aligned_segments::{linker}-{mode}");
        trials.push(trial(name, move |dir| aligned_segments(dir, linker, mode)));
    }
    for (linker, mode) in [
        ("bfd", "pie"),
        ("lld", "fixed"),
        ("mold", "static-pie"),
        ("bfd", "static"),
    ] {
        let name = format!("output_shape::rewritten_again::{linker}-{mode}");
        trials.push(trial(name, move |dir| rewritten_again(dir, linker, mode)));
    }
    trials
}

/// A program that throws, so that a tool which damages the unwind data is found out.
fn throwing_program(dir: &Path, linker: &str, mode: &str) -> PathBuf {
    let (model, mode) = model_and_mode(mode);
    let link_flags = format!(
        "{} {mode} -Wl,--build-id,-soname,libours.so",
        linker_option(linker)
    );
    compile(
        dir,
        "programs/exceptions.cpp",
        &format!("{MAPPED_CLANG} {model}"),
        &link_flags,
    )
}

fn other_tools(dir: &Path, linker: &str, mode: &str, for_huge_pages: bool) {
    let input = throwing_program(dir, linker, mode);
    let output = dir.join("out");
    let profile = random_profile_of(&dump(&input), seed_of(mode), Function::is_mapped);
    rewrite(&input, &profile, &output, &[]);
    if for_huge_pages {
        let size = || fs::metadata(&output).unwrap().len();
        let plain_size = size();
        rewrite(&input, profile + "@align.1 huge-pages\n", &output, &[]);
        let bytes = fs::read(&input).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let left_out = file.section_by_name(".eh_frame").unwrap().size();
        assert!(size() <= plain_size + (48 << 10) + left_out);
        assert_code_suits_huge_pages(&output);
    }
    assert_no_less_safe(&input, &output);

    let run = runner(dir, &input, mode);
    let expected = run(&input);
    expected.assert_exit(0);

    let (llvm_strip, llvm_readelf) = (llvm_tool("llvm-strip"), llvm_tool("llvm-readelf"));
    let editors: [(&Path, &[&str], bool); 6] = [
        ("strip".as_ref(), &[], true),
        ("strip".as_ref(), &["--strip-debug"], true),
        (&llvm_strip, &[], true),
        ("eu-strip".as_ref(), &[], true),
        ("objcopy".as_ref(), &[], true),
        ("objcopy".as_ref(), &["--only-keep-debug"], false),
    ];
    for (tool, options, runs) in editors {
        let [before, after] = [&input, &output].map(|file| {
            let edited = file.with_added_extension("edited");
            write_program(&edited, &fs::read(file).unwrap());
            (cmd![tool].args(options).arg(&edited).outcome(), edited)
        });
        assert_no_new_complaint(&before.0, &after.0);
        if runs {
            run(&after.1).assert_same_as(&expected);
        }
    }
    for reader in ["readelf".as_ref(), llvm_readelf.as_path()] {
        let [before, after] =
            [&input, &output].map(|it| cmd![reader, "-hlSsdrnV", "-u", it].outcome());
        assert_no_new_complaint(&before, &after);
    }
}

fn assert_code_suits_huge_pages(output: &Path) {
    const HUGE_PAGE: u64 = 2 << 20;
    let bytes = fs::read(output).unwrap();
    let file = ElfFile64::<Endianness>::parse(&*bytes).unwrap();
    let (endian, segments) = (file.endian(), file.elf_program_headers().iter());
    let code: Vec<_> = segments
        .filter(|it| it.p_flags(endian).contains(elf::PF_X))
        .collect();
    let [_old, new] = code[..] else {
        panic!("{} code segments", code.len());
    };
    assert_eq!(new.p_align(endian), HUGE_PAGE);
    for it in code {
        assert_eq!(
            it.p_vaddr(endian) % HUGE_PAGE,
            it.p_offset(endian) % HUGE_PAGE
        );
    }
}

/// Room for headers and the gap for huge pages both move the input's segments in the file.
fn aligned_segments(dir: &Path, linker: &str, mode: &str) {
    let source = dir.join("aligned.c");
    let text = "#include <stdio.h>\n\
                _Alignas(1 << 24) char data[1];\n\
                char *volatile pointer = data;\n\
                int main(void) { printf(\"%lx\", (long)pointer % (1 << 24)); }\n";
    fs::write(&source, text).unwrap();
    let (model, mode) = model_and_mode(mode);
    let link_flags = format!("{} {mode}", linker_option(linker));
    let input = compile(dir, source, &format!("gcc -O2 {model}"), &link_flags);
    let (output, stripped) = (dir.join("out"), dir.join("stripped"));
    for extension in ["", "@align.1 huge-pages\n"] {
        rewrite(
            &input,
            format!("v1\nf main\nc 0\n{extension}"),
            &output,
            &[],
        );
        cmd!["strip", output, "-o", stripped].text();
        // A load address may be aligned by chance.
        for _ in 0..4 {
            assert_same_run(&input, &output, &[]);
            assert_same_run(&input, &stripped, &[]);
        }
    }
}

fn assert_no_new_complaint(before: &Outcome, after: &Outcome) {
    let no_worse = after.status == before.status
        && after.stderr.lines().count() <= before.stderr.lines().count();
    assert!(
        no_worse,
        "{}\nbut for the input only:\n{}",
        after, before.stderr
    );
}

fn assert_no_less_safe(input: &Path, output: &Path) {
    let bytes = [input, output].map(|it| fs::read(it).unwrap());
    let [before, after] = bytes
        .each_ref()
        .map(|it| ElfFile64::<Endianness>::parse(&**it).unwrap());
    let flags_of = |file: &ElfFile64, kind| -> Vec<_> {
        let headers = file.elf_program_headers().iter();
        headers
            .filter(|it| it.p_type(file.endian()) == kind)
            .map(|it| it.p_flags(file.endian()))
            .collect()
    };
    assert_eq!(flags_of(&after, elf::PT_GNU_STACK), [elf::PF_R | elf::PF_W]);
    assert_eq!(
        flags_of(&after, elf::PT_GNU_RELRO),
        flags_of(&before, elf::PT_GNU_RELRO)
    );
    assert!(
        !flags_of(&after, elf::PT_LOAD)
            .iter()
            .any(|it| it.contains(elf::PF_W | elf::PF_X))
    );

    let [old_id, new_id] = [&before, &after].map(|it| it.build_id().unwrap().expect("a build id"));
    assert!(old_id != new_id && old_id.len() == new_id.len());
}

fn rewritten_again(dir: &Path, linker: &str, mode: &str) {
    let original = throwing_program(dir, linker, mode);
    let mut input = original.clone();
    for round in 1..=3 {
        let output = dir.join(format!("round{round}"));
        let dump = dump(&input);
        let ours = |it: &Function| {
            it.unit.is_some() || it.names().any(|it| it == "main" || it == "_Z7throwerl")
        };
        let report = rewrite(
            &input,
            random_profile_of(&dump, seed_of(mode) ^ round, ours),
            &output,
            &[],
        );
        assert_ne!(
            symbols(&output)["_Z7throwerl"].0,
            symbols(&input)["_Z7throwerl"].0,
            "{report:?}"
        );
        assert_no_less_safe(&input, &output);
        assert_same_run(&original, &output, &[]);
        input = output;
    }
    cmd!["strip", input].text();
    assert_same_run(&original, &input, &[]);
}

/// The bytes of the file that are loaded, and those of them that are code.
fn loaded_and_code_bytes(binary: &Path) -> (u64, u64) {
    let bytes = fs::read(binary).unwrap();
    let file = ElfFile64::<Endianness>::parse(&*bytes).unwrap();
    let loads = file
        .elf_program_headers()
        .iter()
        .filter(|it| it.p_type(file.endian()) == elf::PT_LOAD);
    let code = file
        .sections()
        .filter(|it| it.kind() == object::SectionKind::Text);
    (
        loads.map(|it| it.p_filesz(file.endian())).sum(),
        code.map(|it| it.size()).sum(),
    )
}

fn section_size(binary: &Path, name: &str) -> u64 {
    let bytes = fs::read(binary).unwrap();
    object::File::parse(&*bytes)
        .unwrap()
        .section_by_name(name)
        .expect(name)
        .size()
}

/// Moves the functions in their own block order. Beyond their code and jump tables, the loaded bytes may
/// grow by `unwind_data` and a few small sections, and the stripped file by two more pages of padding.
fn assert_modest_growth(
    dir: &Path,
    input: &Path,
    wanted: impl Fn(&Function) -> bool,
    unwind_data: u64,
) {
    let (mut profile, mut code, mut tables) = ("v1\n".to_owned(), 0, 0);
    for function in dump(input)
        .functions
        .iter()
        .filter(|it| it.is_mapped() && wanted(it))
    {
        let ids: Vec<_> = function.blocks.iter().map(|it| it.id.to_string()).collect();
        if let Some(unit) = &function.unit {
            profile += &format!("m {unit}\n");
        }
        profile += &format!("f {}\nc {}\n", function.name, ids.join(" "));
        code += function
            .parts
            .iter()
            .map(|it| it.size.next_multiple_of(16))
            .sum::<u64>();
        tables += function.tables.iter().map(|it| it.entries * 4).sum::<u64>();
    }
    let output = dir.join("out");
    rewrite(
        input,
        profile,
        &output,
        &["--strict", "--sections", "merged"],
    );

    let [before, after] = [input, &output].map(loaded_and_code_bytes);
    assert!(
        after.1 - before.1 >= code * 8 / 10,
        "the code was not copied: {before:?}, {after:?}"
    );
    let allowed = (code + tables) * 105 / 100 + unwind_data + 6000;
    assert!(
        after.0 - before.0 <= allowed,
        "loaded bytes: {} -> {}, allowed {allowed} more",
        before.0,
        after.0
    );

    let [before, after] = [input, &output].map(|file| {
        llvm!["llvm-strip", file, "-o", dir.join("stripped")].text();
        fs::metadata(dir.join("stripped")).unwrap().len()
    });
    assert!(
        after - before <= allowed + 8192,
        "stripped size: {before} -> {after}, allowed {allowed} more"
    );
}

fn growth_with_all_of_lua(dir: &Path) {
    let input = corpus("lua").program;
    // Old and new code each need their FDEs and index entries.
    let unwind_data =
        2 * (section_size(&input, ".eh_frame") + section_size(&input, ".eh_frame_hdr"));
    assert_modest_growth(dir, &input, |_| true, unwind_data);
}

fn growth_with_one_function(dir: &Path) {
    let input = corpus("sqlite").program;
    let index = section_size(&input, ".eh_frame_hdr");
    assert_modest_growth(dir, &input, |it| it.name == "sqlite3_step", index);
}

fn growth_with_a_large_bss(dir: &Path) {
    for mode in ["pie", "fixed"] {
        let (model, mode) = model_and_mode(mode);
        let input = compile(
            dir,
            "programs/large_bss.c",
            &format!("{MAPPED_CLANG} {model}"),
            mode,
        );
        assert_modest_growth(dir, &input, |_| true, 0);
        let [before, after] = [input, dir.join("out")].map(|it| fs::metadata(it).unwrap().len());
        assert!(after < before + (32 << 10), "{before} -> {after}");
    }
}

fn symbols_and_sections(dir: &Path) {
    let input = compile(
        dir,
        "inputs/defining_example.ll",
        "clang-22 -O0 -fbasic-block-address-map",
        "",
    );
    let (profile, output) = ("v1\nf example\nc 0 2\nc 3 4\n", dir.join("out"));
    let new_sections = |options| {
        rewrite(&input, profile, &output, options);
        let bytes = fs::read(&output).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let names = file.sections().map(|it| it.name().unwrap().to_owned());
        BTreeSet::from_iter(names.filter(|it| it.starts_with(".text.")))
    };
    assert_eq!(
        Vec::from_iter(new_sections(&["--sections", "merged"])),
        [".text.hot", ".text.split"]
    );
    let per_cluster = [
        ".text.hot.example",
        ".text.hot.example.example.__part.1",
        ".text.split.example",
    ];
    assert_eq!(Vec::from_iter(new_sections(&[])), per_cluster);

    let (old, new) = (symbols(&input), symbols(&output));
    assert_eq!(new["example.__old"], old["example"]);
    assert_eq!(new["main"], old["main"]);
    for (symbol, section) in ["example", "example.__part.1", "example.cold"]
        .into_iter()
        .zip(per_cluster)
    {
        assert_eq!(new[symbol].1, section_size(&output, section));
        assert!(
            cmd!["objdump", "-d", "-j", section, output]
                .text()
                .contains(&format!("<{symbol}>:"))
        );
    }
}

/// Here one function jumps into the middle of another, whose old body therefore runs.
fn poison_catches_old_code(dir: &Path) {
    let input = compile(dir, "inputs/side_entry.c", "gcc -O2", "");
    let output = shuffle_where(&input, 1, &dir.join("out"), |it| it.name == "host");
    assert_same_run(&input, &output.path, &[]);
    const SIGTRAP: i32 = 5;
    assert_eq!(
        cmd![output.poisoned()].outcome().status.signal(),
        Some(SIGTRAP)
    );
}

/// The calls still bind to a preloaded library, and `verify` knows each one's slot.
fn calls_through_the_got(dir: &Path, link_flags: &str) {
    let [program, library, input, output, preloaded] =
        ["main.c", "library.c", "input", "out", "library.so"].map(|name| dir.join(name));
    let code = "int getpid(void), getuid(void); int main(void) { getuid(); return getpid() + 1; }";
    fs::write(&program, code).unwrap();
    fs::write(&library, "int getpid(void) { return 41; }").unwrap();
    cmd!["gcc", "-shared", "-fpic", library, "-o", preloaded].text();
    link(&[program], &format!("clang-22 -O1 {link_flags}"), &input);
    let calls = |request: &str| {
        rewrite(
            &input,
            format!("v1\n{request}\nf main\nc 0\n"),
            &output,
            &["--verify"],
        );
        let mut run = cmd![&output];
        run.env("LD_PRELOAD", &preloaded).outcome().assert_exit(42);
        let listing = cmd!["objdump", "--disassemble=main", output].text();
        ["@plt>", "call   *"].map(|kind| listing.matches(kind).count())
    };
    assert_eq!(calls(""), [2, 0]);
    assert_eq!(calls("@bypass.1 plt"), [0, 2]);

    let mut bytes = fs::read(&output).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let section = file.section_by_name(".text.hot.main").unwrap();
    let start = section.file_range().unwrap().0 as usize;
    let call = bytes[start..].windows(2).position(|it| it == [0xff, 0x15]);
    bytes[start + call.unwrap() + 2] ^= 8;
    fs::write(&output, bytes).unwrap();
    restitch!["verify", input, output].outcome().assert_exit(1);
}
