//! Running tools and programs, always under a time limit.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::{env, fmt, fs};

/// `cmd![program, argument...]`: a `Command` with a time limit. Arguments may be of mixed types.
macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        let mut command = $crate::support::limited(120, &$program);
        command.args::<_, &std::ffi::OsStr>([$(std::ffi::OsStr::new(&$argument)),*]);
        command
    }};
}

/// `llvm!["llvm-nm", argument...]`: a tool of LLVM 22.
macro_rules! llvm {
    ($tool:expr $(, $argument:expr)* $(,)?) => {
        cmd![$crate::support::llvm_tool($tool) $(, $argument)*]
    };
}

/// `restitch!["dump", argument...]`: the program under test. To rewrite, use `rewrite` instead.
macro_rules! restitch {
    ($($argument:expr),* $(,)?) => {
        cmd![$crate::support::restitch_path() $(, $argument)*]
    };
}

/// A command that is stopped, with its children, after so many seconds. It then exits with 124.
pub fn limited(seconds: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=2", &seconds.to_string()]);
    command.arg(program).stdin(Stdio::null());
    command
}

pub fn llvm_tool(name: &str) -> PathBuf {
    static FOLDER: LazyLock<String> = LazyLock::new(|| cmd!["llvm-config-22", "--bindir"].text());
    Path::new(FOLDER.trim()).join(name)
}

/// `$RESTITCH_BIN` lets the suite test another build, such as a rewritten one.
pub fn restitch_path() -> PathBuf {
    let built = env!("CARGO_BIN_EXE_restitch");
    env::var_os("RESTITCH_BIN").map_or(built.into(), PathBuf::from)
}

/// How a command ended. Displays as a full account, for failure messages.
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Outcome {
    #[track_caller]
    pub fn assert_exit(&self, code: i32) -> &Self {
        assert!(
            self.status.code() == Some(code),
            "expected exit {code} from {self}"
        );
        self
    }

    #[track_caller]
    pub fn assert_stderr_has(&self, text: &str) -> &Self {
        assert!(
            self.stderr.contains(text),
            "expected {text:?} on stderr from {self}"
        );
        self
    }

    #[track_caller]
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> T {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("unexpected JSON ({error}) from {self}"),
        }
    }

    /// Asserts that two runs ended alike and printed the same.
    #[track_caller]
    pub fn assert_same_as(&self, expected: &Self) {
        let same = self.status == expected.status
            && self.stdout == expected.stdout
            && self.stderr == expected.stderr;
        assert!(same, "{self}\ndiffers from {expected}");
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            status,
            stdout,
            stderr,
            command,
        } = self;
        write!(
            f,
            "{command}\n{status}\n--- stdout\n{stdout:.3000}\n--- stderr\n{stderr:.3000}"
        )
    }
}

pub trait Run {
    /// Runs the command, however it ends.
    fn outcome(&mut self) -> Outcome;
    /// Runs a command that must succeed, and returns its standard output.
    fn text(&mut self) -> String;
}

impl Run for Command {
    fn outcome(&mut self) -> Outcome {
        let command = format!("{self:?}").replace('"', "");
        let output = self.output().expect(&command);
        let outcome = Outcome {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            command,
        };
        // A second try that succeeds would hide the rewriter's bug.
        let is_retried = outcome
            .stderr
            .contains("verification rejected their new code");
        assert!(!is_retried, "{outcome}");
        outcome
    }

    #[track_caller]
    fn text(&mut self) -> String {
        let outcome = self.outcome();
        outcome.assert_exit(0);
        outcome.stdout
    }
}

/// Asserts that `original` succeeds and prints something, and that `changed` does just the same.
#[track_caller]
pub fn assert_same_run(original: &Path, changed: &Path, arguments: &[&Path]) {
    let expected = limited(30, original).args(arguments).outcome();
    expected.assert_exit(0);
    assert!(
        !expected.stdout.is_empty(),
        "nothing to compare from {expected}"
    );
    limited(30, changed)
        .args(arguments)
        .outcome()
        .assert_same_as(&expected);
}

/// Writes an executable file. Another process makes the final copy: a descriptor that we held open
/// could leak into a child of another test's thread, and running the file would fail as "busy".
pub fn write_program(path: &Path, bytes: &[u8]) {
    let staged = path.with_added_extension("staged");
    fs::write(&staged, bytes).unwrap();
    cmd!["install", staged, path].text();
    fs::remove_file(staged).unwrap();
}
