//! What `restitch rewrite` promises about its arguments, its messages and its output file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("command_line::sample", sample),
        trial(
            "command_line::profiles_as_people_save_them",
            profiles_as_saved,
        ),
        trial("command_line::wrong_lines", wrong_lines),
        trial(
            "command_line::profiles_that_do_not_fit",
            profiles_that_do_not_fit,
        ),
        trial("command_line::missing_address_map", missing_address_map),
        trial("command_line::any_number_of_threads", any_number_of_threads),
        trial("command_line::in_place", in_place),
        trial("command_line::another_owner", another_owner),
        trial("command_line::symbol_order", symbol_order),
        trial("command_line::skip", skip),
        trial(
            "command_line::skip_by_demangled_name",
            skip_by_demangled_name,
        ),
        trial("command_line::mixed_up_files", mixed_up_files),
        trial("command_line::manual", manual),
    ]
}

const PROFILE: &str = "v1\nf example\np 1 3 4\nc 0 2\nc 1 3.1 4.1\nf main\nc 0 1\n";

fn example(dir: &Path) -> PathBuf {
    compile(
        dir,
        "inputs/defining_example.ll",
        "clang-22 -O0 -fbasic-block-address-map",
        "",
    )
}

fn assert_same_bytes(a: &Path, b: &Path, what: &str) {
    assert!(
        fs::read(a).unwrap() == fs::read(b).unwrap(),
        "the bytes differ: {what}"
    );
}

/// The committed sample, and a fresh build of it, both suit the committed profile.
fn sample(dir: &Path) {
    cmd![repository("scripts/build-samples.sh"), dir].text();
    let profile = fs::read_to_string(testdata("sample/sample.profile")).unwrap();
    for input in [testdata("sample/sample"), dir.join("sample")] {
        let output = shuffle_by(&input, &dir.join("out"), |_| profile.clone());
        let report = &output.report;
        assert!(
            report.clones > 0 && report.parts > report.rewritten && report.warnings.is_empty(),
            "{report:?}"
        );
        assert_eq!(
            cmd![output.path].text(),
            "the longest chain starts at 77031 and has 351 numbers\n"
        );
        assert_same_run(&output.input, &output.poisoned(), &[]);
    }
}

fn profiles_as_saved(dir: &Path) {
    let (input, clean, output) = (example(dir), dir.join("clean"), dir.join("out"));
    rewrite(&input, PROFILE, &clean, &["--strict"]);
    let variants = [
        PROFILE.replace('\n', "\r\n"),
        format!("\u{feff}{PROFILE}"),
        PROFILE.replace(' ', "\t"),
        PROFILE.replace(' ', "   "),
        format!("  {}", PROFILE.replace('\n', " \n\t ")),
        PROFILE.replace("\nc ", "\nc").replace("\np ", "\np"),
        format!("# a comment\n\n{}", PROFILE.replace('\n', "\n\n  # more\n")),
        PROFILE.trim_end().to_owned(),
        format!(
            "\u{feff}{}",
            PROFILE
                .replace("c ", "  c")
                .replace(' ', " \t")
                .replace('\n', "\r\n")
        ),
    ];
    for variant in variants {
        rewrite(&input, &variant, &output, &["--strict"]);
        assert_same_bytes(&clean, &output, &format!("{variant:?}"));
    }
}

fn wrong_lines(dir: &Path) {
    let (input, output) = (example(dir), dir.join("out"));
    fs::write(&output, "precious").unwrap();
    for line in ["c 5 x", "c 5 5", "c 4294967298", "p 1.1 3", "g 0:", "q 1"] {
        for name in ["example", "not_in_the_binary"] {
            let outcome = try_rewrite(&input, format!("v1\n\nf {name}\n{line}\n"), &output, &[]);
            outcome
                .assert_exit(2)
                .assert_stderr_has("out.profile:4")
                .assert_stderr_has(line);
        }
    }
    assert_eq!(fs::read_to_string(&output).unwrap(), "precious");
    let names = ["defining_example", "out", "out.profile"];
    assert_eq!(
        files_in(dir),
        names.map(|it| dir.join(it)),
        "nothing else is left behind"
    );
}

fn profiles_that_do_not_fit(dir: &Path) {
    let (input, output) = (example(dir), dir.join("out"));
    for profile in ["", "v1\n", "v1\nf from_another_program\nc 0\n"] {
        try_rewrite(&input, profile, &output, &[]).assert_exit(2);
        assert!(!output.exists());
    }
    for (extra, mentioned) in [
        ("f absent\nc 0\n", "absent"),
        ("f visit\nc 0 77\n", "77"),
        ("f visit\nc 0\np 0 55\n", "55"),
    ] {
        let profile = format!("{PROFILE}{extra}");
        try_rewrite(&input, &profile, &output, &["--strict"])
            .assert_exit(1)
            .assert_stderr_has(mentioned);
        assert!(!output.exists());
        try_rewrite(&input, &profile, &output, &[])
            .assert_exit(0)
            .assert_stderr_has(mentioned);
        assert_same_run(&input, &output, &[]);
        fs::remove_file(&output).unwrap();
    }
}

fn missing_address_map(dir: &Path) {
    let (removed, output) = (dir.join("removed"), dir.join("out"));
    llvm![
        "llvm-strip",
        "--keep-symbol=example",
        "--keep-symbol=main",
        "--strip-unneeded",
        "-R.llvm_bb_addr_map",
        example(dir),
        "-o",
        removed
    ]
    .text();
    let never_had_one = compile(dir, "inputs/defining_example.ll", "clang-22 -O0", "");
    for input in [removed, never_had_one] {
        try_rewrite(&input, PROFILE, &output, &[])
            .assert_exit(2)
            .assert_stderr_has("-fbasic-block-address-map");
        assert!(!output.exists());
    }
}

fn any_number_of_threads(dir: &Path) {
    for input in [
        corpus("lua").program,
        compile(dir, "corpus/exceptions.cpp", MAPPED_CLANG, ""),
    ] {
        let profile = random_profile(&dump(&input), 1);
        let [one, others @ ..] = ["1", "2", "7"].map(|threads| {
            rewrite(
                &input,
                &profile,
                &dir.join(threads),
                &["--threads", threads],
            );
            dir.join(threads)
        });
        others
            .iter()
            .for_each(|other| assert_same_bytes(&one, other, "by thread count"));
    }
}

fn in_place(dir: &Path) {
    let (input, apart) = (example(dir), dir.join("apart"));
    fs::set_permissions(&input, Permissions::from_mode(0o4750)).unwrap();
    rewrite(&input, PROFILE, &apart, &[]);
    rewrite(&input, PROFILE, &input, &[]);
    assert_same_bytes(&input, &apart, "in place");
    for file in [input, apart] {
        assert_eq!(
            fs::metadata(file).unwrap().permissions().mode() & 0o7777,
            0o4750
        );
    }
}

/// The output belongs to whoever made it, so it must not run as its owner.
fn another_owner(dir: &Path) {
    let (mut input, output) = (PathBuf::from("/usr/bin/passwd"), dir.join("out"));
    if dir.metadata().unwrap().uid() == 0 {
        input = example(dir);
        chown(&input, Some(65534), None).unwrap();
        fs::set_permissions(&input, Permissions::from_mode(0o4755)).unwrap();
    }
    restitch!["instrument", input, "-o", output].text();
    let modes = [input, output].map(|it| it.metadata().unwrap().mode() & 0o7777);
    assert_eq!(modes, [0o4755, 0o755]);
}

fn symbol_order(dir: &Path) {
    let (input, output, list) = (example(dir), dir.join("out"), dir.join("order"));
    let assert_order = |options: &[&str], expected: &[&str]| {
        rewrite(&input, PROFILE, &output, options);
        assert_same_run(&input, &output, &[]);
        let symbols = symbols(&output);
        assert!(
            expected.is_sorted_by_key(|it| symbols[*it].0),
            "not {expected:?}: {symbols:#x?}"
        );
    };
    assert_order(
        &[],
        &[
            "example",
            "example.__part.1",
            "main",
            "example.cold",
            "main.cold",
        ],
    );
    for order in [
        &[
            "example.__part.1",
            "main",
            "example",
            "main.cold",
            "example.cold",
        ][..],
        &[
            "main.cold",
            "example",
            "main",
            "example.cold",
            "example.__part.1",
        ],
    ] {
        fs::write(&list, order.join("\r\n")).unwrap();
        assert_order(&["--symbol-order", list.to_str().unwrap()], order);
    }
    // What is listed comes first.
    fs::write(&list, "main\n").unwrap();
    assert_order(
        &["--symbol-order", list.to_str().unwrap()],
        &["main", "example", "example.__part.1"],
    );
}

fn skip(dir: &Path) {
    let (input, output) = (example(dir), dir.join("out"));
    let report = rewrite(&input, PROFILE, &output, &["--skip", "exam*"]);
    assert_eq!(
        (report.rewritten, report.skipped[0].function.as_str()),
        (1, "example")
    );
    assert_eq!(symbols(&output)["example"], symbols(&input)["example"]);
    assert_same_run(&input, &output, &[]);

    // `main` calls a function that moves, and keeps its bytes all the same.
    let main = |file: &Path| {
        let (bytes, (address, size)) = (fs::read(file).unwrap(), symbols(file)["main"]);
        let parsed = object::File::parse(&*bytes).unwrap();
        let text = parsed.section_by_name(".text").unwrap();
        text.data_range(address, size).unwrap().unwrap().to_vec()
    };
    for (options, is_kept) in [(&["--skip", "main"][..], true), (&[], false)] {
        rewrite(&input, "v1\nf example\nc 0 2 1\n", &output, options);
        assert_eq!(main(&input) == main(&output), is_kept);
    }
}

fn skip_by_demangled_name(dir: &Path) {
    let (input, output) = (example(dir), dir.join("out"));
    llvm![
        "llvm-objcopy",
        "--redefine-sym=example=_ZN2ns7exampleEi",
        input
    ]
    .text();
    let profile = PROFILE.replace("example", "_ZN2ns7exampleEi");
    for pattern in ["ns::example", "ns::example(int)", "ns::*"] {
        let report = rewrite(&input, &profile, &output, &["--strict", "--skip", pattern]);
        assert_eq!(report.skipped[0].function, "_ZN2ns7exampleEi");
    }
    try_rewrite(
        &input,
        &profile,
        &output,
        &["--strict", "--skip", "ns::exam"],
    )
    .assert_exit(1)
    .assert_stderr_has("--skip ns::exam matches no function");
}

/// The message names the file, and no input is lost.
fn mixed_up_files(dir: &Path) {
    let names = ["sample", "sample.counts", "sample.profile"];
    for name in names {
        fs::copy(testdata("sample").join(name), dir.join(name)).unwrap();
    }
    for (line, message) in [
        (
            "profile sample.counts sample -o out",
            "sample.counts: the file is not ELF",
        ),
        (
            "verify sample sample.profile",
            "sample.profile: the file is not ELF",
        ),
        (
            "rewrite sample --profile sample.counts -o out",
            "sample.counts holds measurements",
        ),
        (
            "rewrite sample.profile --profile sample -o out",
            "sample.profile: the file is not ELF",
        ),
        (
            "rewrite sample --profile sample -o out",
            "sample is a binary",
        ),
        (
            "rewrite sample --profile sample.profile -o ./sample.profile",
            "would overwrite",
        ),
        ("instrument sample -o sample", "would overwrite"),
        (
            "optimize sample -o out --save-profile out -- {}",
            "would overwrite",
        ),
    ] {
        let outcome = restitch![].args(line.split(' ')).current_dir(dir).outcome();
        outcome.assert_exit(2).assert_stderr_has(message);
    }
    assert_eq!(files_in(dir), names.map(|name| dir.join(name)));
    for name in names {
        assert_same_bytes(&testdata("sample").join(name), &dir.join(name), name);
    }
}

/// Every command has an example, and its options are in the manual page and are completed.
fn manual(dir: &Path) {
    let page = restitch!["man"].text().replace("\\-", "-");
    fs::write(dir.join("script"), restitch!["completions", "bash"].text()).unwrap();
    let overview = restitch!["--help"].text();
    let lines = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1);
    let commands = lines.map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|&command| command != "help").collect();
    assert!(commands.contains(&"optimize"), "{overview}");
    for command in commands {
        let help = restitch![command, "-h"].text();
        let example = format!("\n  restitch {command} ");
        assert!(
            help.contains(&example) && page.contains(&example),
            "{command}"
        );
        let press_tab = format!(
            "source ./script; COMP_WORDS=(restitch {command} --); COMP_CWORD=2; \
             _restitch restitch -- {command}; echo ${{COMPREPLY[*]}}"
        );
        let offered = cmd!["bash", "-c", press_tab].current_dir(dir).text();
        let (options, _) = help.split_once("Example").unwrap();
        let words = options.split([' ', '[', '\n']);
        for option in words.filter(|word| word.starts_with("--") && word.len() > 2) {
            assert!(
                page.contains(option) && offered.contains(option),
                "{command} {option}"
            );
        }
    }
}
