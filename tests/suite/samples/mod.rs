//! `restitch profile` on perf recordings and BOLT's `.fdata`, and the layouts that come of them.

mod formats;
mod recordings;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use restitch::{BlockId, CopyId, Profile};
use serde::Deserialize;

use self::recordings::{
    bolt_fdata, branch_recording, plain_recording, record, taken_branches, trace,
};
use crate::oracle::assert_same_layout;
use crate::support::*;

const MACHINE: &str = "inputs/stack_machine.c";
/// Enough for a few hundred samples.
const MANY_ROUNDS: &str = "3000000";

pub fn trials() -> Vec<Trial> {
    let own = [
        trial("samples::fdata_of_lua", fdata_of_lua),
        trial("samples::plain_samples", plain_samples),
        trial("samples::thin_data", thin_data),
        trial("samples::unsampled_code", unsampled_code),
        trial("samples::like_branches", like_branches),
        trial("samples::order_of_an_output", order_of_an_output),
        trial("samples::callees_show_the_way", callees_show_the_way),
        trial("samples::sampled_landing_pad", sampled_landing_pad),
        trial("samples::trained_order", trained_order),
        trial("samples::branch_stacks", branch_stacks),
        trial("samples::clang_agrees", clang_agrees),
        trial("samples::namesakes", namesakes),
        trial("samples::names_with_spaces", names_with_spaces),
        trial("samples::shared_object", shared_object),
        trial("samples::refusals", refusals),
    ];
    own.into_iter().chain(formats::trials()).collect()
}

#[derive(Deserialize, Debug)]
struct Summary {
    functions: usize,
    thin_functions: usize,
    clones: usize,
    before: Metrics,
    after: Metrics,
    warnings: Vec<String>,
}

#[derive(Deserialize, Debug)]
struct Metrics {
    taken_branches: u64,
    hot_cache_lines: u64,
}

fn profile(dir: &Path, binary: &Path, data: &[&Path], options: &[&str]) -> (Summary, String) {
    let output = dir.join("made.profile");
    let mut command = restitch!["profile", binary, "-o", output, "--json"];
    let summary: Summary = command
        .args(data)
        .args(options)
        .outcome()
        .assert_exit(0)
        .json();
    // How many samples a run gives depends on the machine.
    let is_about_samples = |it: &String| it.starts_with("too few samples");
    assert!(summary.warnings.iter().all(is_about_samples), "{summary:?}");
    (summary, fs::read_to_string(output).unwrap())
}

fn parse(text: &str) -> Profile {
    Profile::parse(text.as_bytes(), "made.profile").unwrap()
}

/// Valgrind cannot read the newest DWARF, and a file with no build id is rightly matched by name.
const TRACEABLE: &str = "clang-22 -O2 -gdwarf-4 -fbasic-block-address-map";
const FIXED: &str = "-no-pie -Wl,--build-id=none";

fn branch_stacks(dir: &Path) {
    let input = compile(dir, MACHINE, TRACEABLE, FIXED);
    let steps = trace(&input);
    let (summary, text) = profile(dir, &input, &[&branch_recording(dir, &input, &steps)], &[]);

    let mut runs = BTreeMap::<u64, u64>::new();
    steps
        .iter()
        .for_each(|step| *runs.entry(step.0).or_default() += 1);
    let (dump, made) = (dump(&input), parse(&text));
    for name in ["run", "classify", "halve"] {
        for block in &dump.function(name).blocks {
            let copies = (0..20).map(|copy| CopyId {
                block: BlockId(block.id),
                copy,
            });
            let count: u64 = copies.map(|id| made.block_count_or_zero(name, id)).sum();
            let truth = runs.get(&block.address).copied().unwrap_or(0);
            assert!(
                count.abs_diff(truth) <= 1 + truth / 50,
                "{name} {}: {count}, not {truth}",
                block.id
            );
        }
    }
    assert!(text.contains(" halve 1000\n"), "no indirect call in {text}");
    assert!(!made.clone_paths("classify").unwrap().is_empty(), "{text}");

    let output = dir.join("out");
    let report = rewrite(&input, &text, &output, &["--strict"]);
    assert_eq!(report.clones, summary.clones);
    assert!(symbols(&output).contains_key("run.__old"));
    assert_same_run(&input, &output, &[]);
    let predicted = summary.before.taken_branches - summary.after.taken_branches;
    let saved = (taken_branches(&input, &steps).len()
        - taken_branches(&output, &trace(&output)).len()) as u64;
    // The indirect call now goes through a jump at the old entry, once a round.
    assert!(
        predicted > 4000 && (saved + 1000).abs_diff(predicted) < predicted / 20,
        "{saved} {summary:?}"
    );
}

fn clang_agrees(dir: &Path) {
    for source in [MACHINE, "programs/switches.c", "programs/exceptions.cpp"] {
        let input = compile(dir, source, MAPPED_CLANG, "-Wl,--emit-relocs");
        // As if from a hundred runs, so that every function has data enough to be split and cloned.
        let data = bolt_fdata(dir, &input, &[]);
        fs::write(
            &data,
            fs::read_to_string(&data).unwrap().replace('\n', "00\n"),
        )
        .unwrap();
        let (summary, text) = profile(dir, &input, &[&data], &[]);
        assert!(summary.clones > 0, "{source}: {summary:?}");
        let dump = dump(&input);
        let is_mapped = |entry: &&str| {
            dump.function(entry.split_whitespace().next().unwrap())
                .is_mapped()
        };
        let entries: Vec<_> = text.split("\nf ").skip(1).filter(is_mapped).collect();
        let mapped = format!("v1\nf {}\n", entries.join("\nf "));
        let output = assert_same_layout(
            dir,
            source,
            &format!("{MAPPED_CLANG} -Werror"),
            &input,
            &mapped,
        );
        assert_same_run(&input, &output, &[]);
    }
}

fn fdata_of_lua(dir: &Path) {
    let lua = corpus("lua-relocs");
    let data = bolt_fdata(dir, &lua.program, &[&lua.training]);
    let (summary, text) = profile(dir, &lua.program, &[&data], &[]);
    let Summary { before, after, .. } = &summary;
    assert!(
        after.taken_branches * 3 < before.taken_branches * 2,
        "{summary:?}"
    );
    assert!(
        after.hot_cache_lines < before.hot_cache_lines,
        "{summary:?}"
    );
    assert_eq!(
        profile(dir, &lua.program, &[&data], &["--threads", "1"]).1,
        text
    );

    let (doubled, _) = profile(dir, &lua.program, &[&data, &data], &[]);
    assert_eq!(
        doubled.before.taken_branches / 1000,
        2 * before.taken_branches / 1000
    );

    let output = dir.join("out");
    let report = rewrite(&lua.program, &text, &output, &["--strict"]);
    let kept = text.matches("@keep.1 place").count();
    assert_eq!(report.rewritten + kept, summary.functions);
    assert_same_run(&lua.program, &output, &[&lua.timing]);

    let other = corpus("lua-nopic").program;
    let refused = restitch!["profile", other, data, "-o", dir.join("none")].outcome();
    refused
        .assert_exit(2)
        .assert_stderr_has("another program or build");
}

fn compiler_order(function: &Function) -> Vec<CopyId> {
    function
        .blocks
        .iter()
        .map(|it| BlockId(it.id).into())
        .collect()
}

/// A layout from plain samples, judged by the true counts.
fn plain_samples(dir: &Path) {
    let sqlite = corpus("sqlite-relocs");
    let counted = bolt_fdata(dir, &sqlite.program, &[&sqlite.timing]);
    let truth = profile(dir, &sqlite.program, &[&counted], &[]).1;
    let sampled = record(dir, &sqlite.program, &sqlite.training, 20_000);
    let text = profile(dir, &sqlite.program, &[&sampled], &[]).1;
    let alone = profile(dir, &sqlite.program, &[&sampled], &["--threads", "1"]).1;
    assert!(text == alone, "the number of threads changes the profile");
    let made = parse(&text);

    let (dump, mut function) = (dump(&sqlite.program), "");
    let (mut before, mut after) = (0, 0);
    for line in truth.lines() {
        let fields: Vec<_> = line.split(' ').collect();
        match fields[0] {
            "f" => function = fields[1],
            "g" => {
                let old = compiler_order(dump.function(function));
                before += fall_throughs(&fields[1..], &old);
                after += fall_throughs(
                    &fields[1..],
                    made.clusters(function).map_or(&old, |it| &it[0]),
                );
            }
            _ => {}
        }
    }
    assert!(after > before + before / 10, "{after} against {before}");
}

/// How many of a `g` line's edges lead to the next block of `order`. A clone counts as its original.
fn fall_throughs(fields: &[&str], order: &[CopyId]) -> u64 {
    let next: BTreeMap<_, _> = order
        .windows(2)
        .map(|it| (it[0].block.0, it[1].block.0))
        .collect();
    let pair = |text: &str| -> (u32, u64) {
        let (id, count) = text.split_once(':').unwrap();
        (
            id.split('.').next().unwrap().parse().unwrap(),
            count.parse().unwrap(),
        )
    };
    let falling = |field: &&str| -> u64 {
        let mut pairs = field.split(',').map(pair);
        let next = next.get(&pairs.next().unwrap().0);
        pairs
            .filter(|edge| Some(&edge.0) == next)
            .map(|edge| edge.1)
            .sum()
    };
    fields.iter().map(falling).sum()
}

fn thin_data(dir: &Path) {
    let sqlite = corpus("sqlite");
    let data = record(dir, &sqlite.program, &sqlite.training, 4000);
    let (summary, text) = profile(dir, &sqlite.program, &[&data], &[]);
    let (dump, made) = (dump(&sqlite.program), parse(&text));
    let is_reordered_whole = |function: &&Function| {
        let old = compiler_order(function);
        made.clusters(&function.name)
            .is_some_and(|new| new[0].len() == old.len() && new[0] != old)
    };
    let whole = dump.functions.iter().filter(is_reordered_whole).count();
    assert!(whole > 20, "{whole} of {summary:?}");

    let output = dir.join("out");
    let report = rewrite(&sqlite.program, &text, &output, &["--strict"]);
    assert_eq!(report.rewritten, summary.functions);
    assert_same_run(&sqlite.program, &output, &[&sqlite.timing]);
}

/// A program of functions in assembly, whose `main` returns 0.
fn assembled(dir: &Path, functions: &[(&str, &str)]) -> PathBuf {
    let function = |(name, body): &(&str, &str)| {
        format!(
            ".p2align 4\n.globl {name}\n.type {name}, @function\n{name}:\n.cfi_startproc\n{body}\n.cfi_endproc\n.size {name}, . - {name}\n"
        )
    };
    let (source, text) = (
        dir.join("input.s"),
        String::from_iter(functions.iter().map(function)),
    );
    fs::write(
        &source,
        text + ".section .note.GNU-stack, \"\", @progbits\n",
    )
    .unwrap();
    let linker = format!("gcc -Wl,--emit-relocs {FIXED}");
    link(&[source], &linker, &dir.join("input"))
}

/// `samples` has lines of a function, an offset and a count.
fn from_samples(dir: &Path, input: &Path, samples: &str) -> (Summary, Profile) {
    let lines = String::from_iter(samples.lines().map(|it| format!("1 {it}\n")));
    fs::write(dir.join("samples"), format!("no_lbr\n{lines}")).unwrap();
    let (summary, text) = profile(dir, input, &[&dir.join("samples")], &[]);
    (summary, parse(&text))
}

fn unsampled_code(dir: &Path) {
    let main = "call called\ntest %eax, %eax\njnz 1f\nret\n1: call fatal\nud2";
    let zero = "mov $0, %eax\nret";
    let called = "call deeper\njmp last";
    let input = assembled(
        dir,
        &[
            ("main", main),
            ("called", called),
            ("deeper", zero),
            ("last", zero),
            ("fatal", zero),
            ("unused", zero),
        ],
    );
    let (summary, made) = from_samples(dir, &input, "main 0 40\nmain 9 20");
    let is_listed = |name| made.clusters(name).is_some();
    assert_eq!(
        ["called", "deeper", "last", "fatal", "unused"].map(is_listed),
        [true, true, true, false, false]
    );
    assert_eq!(summary.warnings, [""; 0]);
    let (summary, _) = from_samples(dir, &input, "main 0 3\nmain 9 1");
    assert!(summary.warnings[0].contains("about 25% of the time"));
}

/// The id of the block that follows the entry.
fn second_block(made: &Profile, function: &str) -> u32 {
    made.clusters(function).unwrap()[0][1].block.0
}

/// A program with 40 functions, and `unseen`, that each have two arms of one size, at 5 and 9.
fn like_functions(dir: &Path) -> (PathBuf, Vec<String>) {
    let body = "cmp $7, %edi\njne 1f\nimul %esi, %eax\nret\n1: shl $3, %eax\nret";
    let names = Vec::from_iter((0..40).map(|it| format!("like{it}")));
    let mut functions = vec![("main", "jmp unseen"), ("unseen", body)];
    functions.extend(names.iter().map(|name| (name.as_str(), body)));
    (assembled(dir, &functions), names)
}

/// A taken branch draws samples, so of two arms with as many, the one that falls through ran more.
/// In an output, that is not the input's.
fn order_of_an_output(dir: &Path) {
    let (input, names) = like_functions(dir);
    let swapped = String::from_iter(names.iter().map(|name| format!("f {name}\nc 0 9 5\n")));
    let output = dir.join("out");
    rewrite(&input, format!("v1\n{swapped}"), &output, &["--strict"]);
    let of_output = ["--recorded-on", output.to_str().unwrap()];
    for (sampled, options, arm) in [(&input, &[][..], 5), (&output, &of_output, 9)] {
        let symbols = symbols(sampled);
        let places = |name: &String| [0, 0, 0, 5, 5, 9, 9].map(|it| symbols[name].0 + it);
        let addresses = Vec::from_iter(names.iter().flat_map(places).chain([symbols["main"].0]));
        let data = plain_recording(dir, sampled, &addresses);
        let made = parse(&profile(dir, &input, &[&data], options).1);
        assert_eq!(second_block(&made, "like0"), arm);
        // `main` is only a jump, which takes time like any other entry.
        let entries = |name| made.block_count_or_zero(name, BlockId(0).into());
        assert!((1..2 * entries("like0")).contains(&entries("main")));
    }
}

/// A function with no samples follows the others that make the same test.
fn like_branches(dir: &Path) {
    let (input, names) = like_functions(dir);
    for arm in [5, 9] {
        let lines = names.iter().map(|name| format!("{name} {arm} 2\n"));
        let samples = String::from_iter(lines) + "main 0 1";
        assert_eq!(
            second_block(&from_samples(dir, &input, &samples).1, "unseen"),
            arm
        );
    }
}

/// The samples of a callee show which arm of its caller ran, though neither arm has any.
fn callees_show_the_way(dir: &Path) {
    let main = "test %edi, %edi\njnz 1f\ncall near\nret\n1: call far\nret";
    let leaf = "imul %esi, %eax\n".repeat(20) + "ret";
    let input = assembled(dir, &[("main", main), ("near", &leaf), ("far", &leaf)]);
    for (callee, arm) in [("near", 4), ("far", 10)] {
        let made = from_samples(dir, &input, &format!("main 0 2\n{callee} 3 12")).1;
        assert_eq!(second_block(&made, "main"), arm);
    }
}

/// No branch leads to a landing pad, so its samples must be kept in another way.
fn sampled_landing_pad(dir: &Path) {
    let source = "programs/exceptions.cpp";
    let input = compile(dir, source, MAPPED_CLANG, "-Wl,--emit-relocs");
    let dump = dump(&input);
    let (function, pad) = (dump.functions.iter())
        .find_map(|it| Some((it, it.blocks.iter().find(|block| block.landing_pad)?)))
        .unwrap();
    let (name, offset) = (&function.name, pad.address - function.blocks[0].address);
    let made = from_samples(dir, &input, &format!("{name} 0 9\n{name} {offset:x} 9")).1;
    assert!(made.block_count_or_zero(name, BlockId(pad.id).into()) > 0);
    assert_eq!(made.clusters(name).unwrap()[0].len(), function.blocks.len());
}

/// The same samples reorder `skewed`, unless the rest of the program shows that the compiler knew.
fn trained_order(dir: &Path) {
    let body = "test %edi, %edi\njnz 1f\nmov $0, %eax\nret\n1: mov $0, %eax\nret";
    let input = assembled(dir, &[("main", body), ("skewed", body)]);
    for (offset, second) in [("a", 10), ("4", 4)] {
        let samples = format!("skewed 0 20\nskewed a 20\nmain 0 900\nmain {offset} 900");
        let (summary, made) = from_samples(dir, &input, &samples);
        assert_eq!(second_block(&made, "skewed"), second);
        assert_eq!(summary.thin_functions, usize::from(second == 4));
    }
    let (data, output) = (dir.join("samples"), dir.join("again"));
    let shown = restitch!["profile", input, data, "-o", output].text();
    assert!(shown.contains("the compiler's block order"), "{shown}");
}

/// Two static functions of one name, which BOLT numbers, each get their own counts and entry.
fn namesakes(dir: &Path) {
    for (compiler, marker) in [
        (MAPPED_CLANG, "m namesakes_other.c\nf helper\n"),
        ("clang-22 -O2", "\nf fn_"),
    ] {
        let objects =
            ["programs/namesakes.c", "programs/namesakes_other.c"].map(|it| object(it, compiler));
        let input = link(&objects, "gcc -Wl,--emit-relocs", &dir.join("namesakes"));
        let (summary, text) = profile(dir, &input, &[&bolt_fdata(dir, &input, &[])], &[]);
        assert!(text.contains(marker), "{text}");
        let output = dir.join("out");
        assert_eq!(
            rewrite(&input, &text, &output, &["--strict"]).rewritten,
            summary.functions
        );
        assert_same_run(&input, &output, &[]);
    }
}

/// BOLT escapes a space in a name, such as that of an Objective-C method.
fn names_with_spaces(dir: &Path) {
    let source = dir.join("spaces.c");
    let text = r#"int odd(int) __asm__("two words");
        __attribute__((noinline)) int odd(int n) { return n & 1 ? n * 3 : n / 7; }
        volatile int n; int main() { for (int i = 0; i < 99; i++) n = odd(n + i) & 255; }"#;
    fs::write(&source, text).unwrap();
    let input = compile(dir, source, MAPPED_CLANG, "-Wl,--emit-relocs");
    let data = bolt_fdata(dir, &input, &[]);
    let recorded = fs::read_to_string(&data).unwrap();
    assert!(recorded.contains(r"two\ words"), "{recorded}");
    let (_, text) = profile(dir, &input, &[&data], &[]);
    assert!(text.contains("\nf fn_"), "{text}");
}

fn shared_object(dir: &Path) {
    let library = object(MACHINE, &format!("{MAPPED_CLANG} -fPIC -DLIBRARY"));
    let library = link(&[library], "gcc -shared", &dir.join("libmachine.so"));
    let driver = object(MACHINE, &format!("{MAPPED_CLANG} -DDRIVER"));
    let driver = link(&[driver, library.clone()], "gcc", &dir.join("driver"));
    let data = record(dir, &driver, MANY_ROUNDS, 4000);
    let renamed = dir.join("renamed.so");
    fs::rename(library, &renamed).unwrap();
    let made = parse(&profile(dir, &renamed, &[&data], &[]).1);
    assert!(made.clusters("run").is_some() && made.clusters("classify").is_some());
    assert!(made.clusters("main").is_none());
}

fn refusals(dir: &Path) {
    let input = compile(dir, MACHINE, MAPPED_CLANG, "");
    let data = record(dir, &input, MANY_ROUNDS, 4000);
    let refuses = |binary: &Path, data: &Path, cause: &str| {
        let output = dir.join("none");
        restitch!["profile", binary, data, "-o", output]
            .outcome()
            .assert_exit(2)
            .assert_stderr_has(cause);
        assert!(!output.exists());
    };
    let recording = fs::read(&data).unwrap();
    for (bytes, cause) in [
        (&recording[..recording.len() / 2], "cut short"),
        (b"", "is empty"),
        (b"v1\nf main\n", "of an unknown kind"),
        (b"no_lbr cycles\n", "has no samples"),
        (b"1 elsewhere 4 1 elsewhere 9 0 5\n", "another program"),
        (
            b"1 main 4 1 main 9 0 5\n1 main 4 1\n",
            "written:2: expected",
        ),
    ] {
        fs::write(dir.join("written"), bytes).unwrap();
        refuses(&input, &dir.join("written"), cause);
    }
    refuses(&input, &dir.join("absent"), "cannot read");
    refuses(&testdata("sample/sample"), &data, "never ran");
    refuses(
        &compile(dir, MACHINE, "clang-22 -O1", ""),
        &data,
        "another build",
    );
    restitch!["profile", input, data, "-o", data]
        .outcome()
        .assert_exit(2)
        .assert_stderr_has("would overwrite");
}
