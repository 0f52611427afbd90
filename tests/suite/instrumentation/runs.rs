//! However a run goes and ends, its counts are kept.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::exactness::assert_exact;
use super::{Counts, Place, instrument, plugin, plugin_host};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("instrumentation::endings", endings),
        trial("instrumentation::processes", processes),
        trial("instrumentation::threads", threads),
        trial("instrumentation::static_pie", static_pie),
        trial("instrumentation::libraries", libraries),
        trial("instrumentation::unusable_files", unusable_files),
        trial("instrumentation::other_functions", other_functions),
        trial("instrumentation::uncounted_functions", uncounted_functions),
        trial("instrumentation::fixture", fixture),
        trial("instrumentation::runtime_is_current", |dir| {
            let built = dir.join("runtime.bin");
            cmd![repository("scripts/build-runtime.sh"), built].text();
            cmd!["cmp", built, repository("src/job/instrument/runtime.bin")].text();
        }),
    ]
}

/// `endings.c`, and an instrumented copy.
struct Endings {
    input: PathBuf,
    counting: PathBuf,
}

impl Endings {
    fn build(dir: &Path, link_flags: &str, options: &[&str]) -> Self {
        let input = compile(dir, "inputs/endings.c", "gcc -O2", link_flags);
        let counting = dir.join("counting");
        instrument(&input, &counting, options);
        Self { input, counting }
    }

    /// A run that adds to the file `name`, given by a relative path.
    fn command(&self, mode: &str, name: &str) -> Command {
        let mut command = cmd![self.counting, mode];
        command.current_dir(self.input.parent().unwrap());
        command.env("RESTITCH_COUNTS", name);
        command
    }

    fn read(&self, name: &str) -> Counts {
        Counts::read(&self.input, &self.input.with_file_name(name))
    }

    /// The counts of the loops in one run, which must end and print as the input's does.
    fn loops(&self, mode: &str) -> BTreeMap<Place, u64> {
        let outcome = self.command(mode, mode).outcome();
        outcome.assert_same_as(&cmd![self.input, mode].outcome());
        loops_times(1, &self.read(mode).places)
    }
}

fn loops_times(factor: u64, places: &BTreeMap<Place, u64>) -> BTreeMap<Place, u64> {
    let loops = (places.iter()).filter(|(place, _)| place.0 == "outer" || place.0 == "inner");
    let loops: BTreeMap<_, _> = loops
        .map(|(place, n)| (place.clone(), n * factor))
        .collect();
    assert!(loops.len() > 20, "{places:?}");
    loops
}

fn endings(dir: &Path) {
    let program = Endings::build(dir, "", &[]);
    assert_exact(dir, &program.input, &[Path::new("exit")]);
    let expected = program.loops("exit");
    for mode in ["_exit", "crash", "kill", "longjmp", "exec"] {
        assert_eq!(program.loops(mode), expected, "{mode}");
    }

    let mut command = program.command("pause", "live");
    let mut server = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "paused");
    assert_eq!(loops_times(1, &program.read("live").places), expected);
    assert!(server.wait().unwrap().success());
}

fn processes(dir: &Path) {
    let program = Endings::build(dir, "", &[]);
    let whole = program.loops("nothing");
    let profile = program.read("nothing").profile;
    let calls_to = |factor: i64| {
        (0..300_000)
            .filter(|n| n % 5 != 1 && matches!(n % 7, 1 | 2) && (n % 3 == 1) == (factor == 3))
            .count()
    };
    for (callee, factor) in [("twice", 2), ("thrice", 3)] {
        let line = format!(" {callee} {}\n", calls_to(factor));
        assert!(profile.contains(&line), "no {line:?} in {profile}");
    }

    // Parent and child both run all that follows the call.
    let mut forked = loops_times(2, &whole);
    for (place, before) in program.loops("exit") {
        *forked.get_mut(&place).unwrap() -= before;
    }
    assert_eq!(program.loops("fork"), forked);

    // These race to make the file, too.
    let start = |_| {
        program
            .command("nothing", "many")
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut run in (0..12).map(start).collect::<Vec<_>>() {
        assert!(run.wait().unwrap().success());
    }
    assert_eq!(
        loops_times(1, &program.read("many").places),
        loops_times(12, &whole)
    );

    // A run takes over the lane of one that has ended.
    let size = || dir.join("nothing").metadata().unwrap().len();
    let before = size();
    assert_eq!(program.loops("nothing"), loops_times(2, &whole));
    assert_eq!(size(), before);
}

fn threads(dir: &Path) {
    let program = Endings::build(dir, "", &["--atomic"]);
    assert_eq!(
        program.loops("threads"),
        loops_times(4, &program.loops("nothing"))
    );

    // Otherwise increments are lost, which must not make it seem that other blocks ran.
    let exact = program.loops("threads");
    fs::remove_file(dir.join("threads")).unwrap();
    let racy = Endings::build(dir, "", &[]).loops("threads");
    let mut blocks = racy.keys().filter(|place| place.2.is_none());
    assert_eq!(blocks.find(|block| !exact.contains_key(block)), None);
}

/// Here counted code runs before the program has relocated itself.
fn static_pie(dir: &Path) {
    let program = Endings::build(dir, "-static-pie", &[]);
    program.loops("kill");
    let counts = program.read("kill");
    for function in [
        "_start",
        "_dl_relocate_static_pie",
        "early",
        "main",
        "outer",
    ] {
        assert_eq!(counts.calls_of(function), 1, "{function}");
    }
    assert_eq!(counts.calls_of("inner"), 805);
}

fn libraries(dir: &Path) {
    let (library, host) = (plugin(dir), plugin_host(dir, ""));
    let (counting_library, counting_host) = (dir.join("library"), dir.join("host"));
    let counts = instrument(&library, &counting_library, &[]);
    instrument(&host, &counting_host, &[]);
    let expected = cmd![host, library, library].text();
    assert_eq!(
        cmd![host, counting_library, counting_library].text(),
        expected
    );
    let counts = Counts::read(&library, &counts);
    assert_eq!(
        (counts.calls_of("prepare"), counts.calls_of("work")),
        (2, 2)
    );

    // In a folder, each file of a process has counts of its own.
    let folder = dir.join("folder");
    fs::create_dir(&folder).unwrap();
    cmd![counting_host, counting_library]
        .env("RESTITCH_COUNTS", &folder)
        .text();
    let read = |input, name| Counts::read(input, &folder.join(name));
    assert_eq!(read(&library, "library.counts").calls_of("work"), 1);
    assert_eq!(read(&host, "host.counts").calls_of("main"), 1);
}

fn unusable_files(dir: &Path) {
    let program = Endings::build(dir, "", &[]);
    let expected = cmd![program.input, "fork"].text();
    fs::write(dir.join("notes"), "not counts").unwrap();
    fs::copy(testdata("sample/sample.counts"), dir.join("others")).unwrap();
    for (name, cause) in [
        ("missing/counts", "cannot be opened"),
        (&"long".repeat(3000), "cannot be opened"),
        ("notes", "not this build's counts file"),
        ("others", "not this build's counts file"),
        ("/dev/null", "cannot be extended"),
    ] {
        let before = fs::read(dir.join(name)).ok();
        let outcome = program.command("fork", name).outcome();
        outcome.assert_exit(0).assert_stderr_has(cause);
        outcome.assert_stderr_has(&format!("{name:.100}"));
        assert_eq!(
            (outcome.stderr.lines().count(), &outcome.stdout),
            (1, &expected)
        );
        assert!(
            fs::read(dir.join(name)).ok() == before,
            "{name} was changed"
        );
    }

    // An empty file, or one whose creator was killed, is completed.
    program.command("exit", "whole").text();
    let whole = fs::read(dir.join("whole")).unwrap();
    for length in [0, 20, 70] {
        fs::write(dir.join("part"), &whole[..length]).unwrap();
        program.command("exit", "part").text();
        assert!(fs::read(dir.join("part")).unwrap() == whole, "{length}");
    }
}

/// If the last step fails, the format has changed: raise its version, and add a file of that one.
fn fixture(dir: &Path) {
    let (sample, counting) = (testdata("sample/sample"), dir.join("counting"));
    let committed = dir.join("committed");
    let read = |name| {
        fs::copy(testdata("sample").join(name), &committed).unwrap();
        Counts::read(&sample, &committed)
    };
    let counts = read("sample.counts");
    assert_eq!(
        (counts.calls_of("chain_length"), counts.calls_of("print")),
        (99_998, 5)
    );
    assert_eq!(read("sample.v3.counts"), counts);

    let fresh = instrument(&sample, &counting, &["--threads=1"]);
    let first = fs::read(&counting).unwrap();
    instrument(&sample, &counting, &["--threads=3"]);
    assert!(fs::read(&counting).unwrap() == first);
    assert_same_run(&sample, &counting, &[]);
    cmd!["cmp", fresh, committed].text();
}

/// A later release may find other functions than the one that counted.
fn other_functions(dir: &Path) {
    let (source, counting) = (dir.join("found.c"), dir.join("counting"));
    // Only its symbol shows `halt`, and with it that the call does not return.
    let text = r#"
        asm(".text; .type halt, @function; halt: ud2; .size halt, 2");
        asm(".type plain, @function; plain: lea 1(%rdi), %eax; nop; nop; ret; .size plain, .-plain");
        asm(".type check, @function; check: .cfi_startproc; test %edi, %edi; jnz 1f; call halt;"
            "1: mov %edi, %eax; ret; .cfi_endproc; .size check, .-check");
        int check(int), plain(int), puts(const char *);
        int main(int argc) { puts("done"); return plain(check(argc)) - 2; }"#;
    fs::write(&source, text).unwrap();
    let (more, fewer) = (compile(dir, source, "gcc -O2", ""), dir.join("fewer"));
    cmd!["objcopy", "-Nhalt", "-Nplain", more, fewer].text();

    let counts = instrument(&fewer, &counting, &[]);
    cmd![counting].text();
    assert_eq!(Counts::read(&more, &counts).calls_of("check"), 1);

    fs::remove_file(&counts).unwrap();
    instrument(&more, &counting, &[]);
    cmd![counting].text();
    let outcome = restitch!["profile", fewer, counts, "-o", dir.join("saved")].outcome();
    outcome.assert_exit(0).assert_stderr_has("1 of the");
    let profile = fs::read_to_string(dir.join("saved")).unwrap();
    assert!(profile.contains("\nf check\n"), "{profile}");
}

/// `twice` is called through a pointer, and `event` directly.
fn uncounted_functions(dir: &Path) {
    let program = Endings::build(dir, "", &["--skip=twice", "--skip=event"]);
    program.command("nothing", "counts").text();
    let mut command = restitch![
        "profile",
        program.input,
        dir.join("counts"),
        "-o",
        dir.join("out")
    ];
    assert!(command.text().contains("leaves out 2 functions that ran"));
    let summary: serde_json::Value = command.arg("--json").outcome().json();
    let twice = (0..300_000).filter(|n| n % 5 != 1 && matches!(n % 7, 1 | 2) && n % 3 != 1);
    let expected = serde_json::json!([
        {"function": "twice", "calls": twice.count()},
        {"function": "event", "calls": 1},
    ]);
    assert_eq!(summary["unmeasured"], expected);
}
