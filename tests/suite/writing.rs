//! Whatever stops a command that writes, the folder is as it was: no partial output, no stray file.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::support::*;

/// Each writes `out`.
const WRITERS: [&str; 5] = [
    "rewrite sample --profile sample.profile --verify -o out",
    "instrument sample -o out",
    "profile sample sample.counts -o out",
    "optimize sample -o out -- sh -c {}>/dev/null",
    "diff sample sample --html out",
];
const PRINTERS: [&str; 5] = [
    "dump sample",
    "diff sample sample",
    "man",
    "completions bash",
    "--help",
];

pub fn trials() -> Vec<Trial> {
    vec![
        trial("writing::full_disk", full_disk),
        trial("writing::full_disk_at_a_later_file", later_file),
        trial("writing::read_only_folder", read_only_folder),
        trial("writing::signals", signals),
        trial("writing::signals_in_training", signals_in_training),
        trial("writing::closed_pipe", closed_pipe),
        trial("writing::running_program", running_program),
    ]
}

/// Fills the folder with the sample's files and an earlier `out`.
fn prepare(dir: &Path) {
    for name in ["sample", "sample.profile", "sample.counts"] {
        cmd!["cp", testdata("sample").join(name), dir].text();
    }
    fs::write(dir.join("out"), "earlier").unwrap();
}

/// restitch under `wrapper`, with `dir` as both its working and its temporary folder.
fn command(dir: &Path, wrapper: &str, arguments: &str) -> Command {
    let mut command = cmd!["env", "--default-signal"];
    command.args(wrapper.split_whitespace());
    command.arg(restitch_path()).args(arguments.split(' '));
    command.current_dir(dir).env("TMPDIR", dir);
    command
}

/// A hash of each file; nothing for a folder.
fn contents(dir: &Path) -> BTreeMap<PathBuf, Option<String>> {
    let hash = |path: &Path| Some(blake3::hash(&fs::read(path).ok()?).to_string());
    let entries = files_in(dir).into_iter();
    entries.map(|path| (path.clone(), hash(&path))).collect()
}

#[track_caller]
fn run_without_trace(dir: &Path, command: &mut Command) -> Outcome {
    let before = contents(dir);
    let outcome = command.outcome();
    assert_eq!(contents(dir), before, "{outcome}");
    outcome
}

/// A limit on a file's size fails a write half-way as a full disk does, and sends a signal besides.
fn full_disk(dir: &Path) {
    prepare(dir);
    for writer in WRITERS {
        run_without_trace(dir, &mut command(dir, "prlimit --fsize=100", writer))
            .assert_exit(2)
            .assert_stderr_has("error: cannot write");
    }
    let full = File::create("/dev/full").unwrap();
    (command(dir, "", "dump sample").stdout(full).outcome())
        .assert_exit(2)
        .assert_stderr_has("No space left");
}

/// The program and its first `.dwo` file fit, and the second does not.
fn later_file(dir: &Path) {
    let names: String = (0..3000).map(|it| format!("int name{it};")).collect();
    let small = "int large(void *); int main(int n, char **p) { return large(p); }";
    let large = format!("struct s {{ {names} }}; int large(struct s *p) {{ return p->name7; }}");
    fs::write(dir.join("a.c"), small).unwrap();
    fs::write(dir.join("b.c"), large).unwrap();
    fs::write(dir.join("profile"), "v1\nf main\nc 0\nf large\nc 0\n").unwrap();
    let mut compiler = cmd![
        "gcc",
        "-O2",
        "-g",
        "-gsplit-dwarf",
        "a.c",
        "b.c",
        "-o",
        "in"
    ];
    compiler.current_dir(dir).text();

    let rewrite = "rewrite in --profile profile -o out";
    run_without_trace(dir, &mut command(dir, "prlimit --fsize=40000", rewrite))
        .assert_exit(2)
        .assert_stderr_has(".dwo: File too large");
    let before = contents(dir).len();
    command(dir, "", rewrite).text();
    assert_eq!(contents(dir).len(), before + 2, "a program and a folder");
}

fn read_only_folder(dir: &Path) {
    prepare(dir);
    let is_root = dir.metadata().unwrap().uid() == 0;
    let wrapper = match is_root {
        true => "setpriv --bounding-set -dac_override --inh-caps -dac_override",
        false => "",
    };
    fs::set_permissions(dir, Permissions::from_mode(0o555)).unwrap();
    let outcomes = WRITERS.map(|it| run_without_trace(dir, &mut command(dir, wrapper, it)));
    fs::set_permissions(dir, Permissions::from_mode(0o755)).unwrap();
    for outcome in outcomes {
        (outcome.assert_exit(2)).assert_stderr_has("/out: Permission denied");
        assert!(!outcome.stderr.contains(".restitch-"), "{outcome}");
    }
}

/// strace makes every write be tried again and sends the signal, so it comes with a file half made.
fn signals(dir: &Path) {
    prepare(dir);
    let cases = WRITERS.map(|writer| (writer, 2)).into_iter();
    for (writer, signal) in cases.chain([1, 3, 15].map(|signal| (WRITERS[0], signal))) {
        let wrapper = format!(
            "prlimit --core=0 strace -o /dev/null -e inject=write:error=EINTR:signal={signal}"
        );
        let outcome = run_without_trace(dir, &mut command(dir, &wrapper, writer));
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome}");
    }
}

fn signals_in_training(dir: &Path) {
    prepare(dir);
    let optimize = |wrapper: &str, training: &str| {
        let mut command = command(dir, wrapper, "optimize sample -o out -- sh -c");
        command.args([training, "{}"]);
        command
    };
    let stop_parent = "kill -TERM $PPID; while kill -0 $PPID 2>/dev/null; do sleep 0.05; done";
    let outcome = run_without_trace(dir, &mut optimize("", stop_parent));
    assert_eq!(outcome.status.signal(), Some(15), "{outcome}");

    // A terminal sends Ctrl-C to both.
    run_without_trace(dir, &mut optimize("", "kill -INT $PPID $$"))
        .assert_exit(1)
        .assert_stderr_has("SIGINT");

    optimize("nohup", "kill -HUP $PPID $$; $0").text();
    assert_same_run(&dir.join("sample"), &dir.join("out"), &[]);
}

/// With no reader for its summary or its warnings, a command still does its job.
fn closed_pipe(dir: &Path) {
    prepare(dir);
    let status = |arguments: &str| {
        let (_, writer) = std::io::pipe().unwrap();
        let mut command = command(dir, "", arguments);
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        command.status().unwrap().code()
    };
    for writer in WRITERS {
        command(dir, "", writer).text();
        let expected = contents(dir);
        fs::remove_file(dir.join("out")).unwrap();
        assert_eq!(status(&format!("--time {writer}")), Some(0), "{writer}");
        assert_eq!(contents(dir), expected, "{writer}");
    }
    for printer in PRINTERS {
        assert_eq!(status(printer), Some(0), "{printer}");
    }
    assert_eq!(status("dump absent"), Some(2));
}

fn running_program(dir: &Path) {
    let program = dir.join("cat");
    cmd!["cp", "/bin/cat", program].text();
    let mut running = cmd![program];
    running.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut running = running.spawn().unwrap();
    let mut input = running.stdin.take().unwrap();
    let mut lines = BufReader::new(running.stdout.take().unwrap()).lines();
    let mut echo = |text: &str| {
        writeln!(input, "{text}").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), text);
    };

    echo("before");
    command(dir, "", "optimize cat -o cat -- {} /etc/passwd").text();
    echo("after");
    drop(input);
    assert!(running.wait().unwrap().success());

    assert_eq!(files_in(dir), [program.as_path()]);
    restitch!["verify", "/bin/cat", program].text();
    assert_same_run(Path::new("/bin/cat"), &program, &[Path::new("/etc/passwd")]);
}
