//! Running the user's command on the instrumented file, and explaining why it counted nothing.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::{Command, ExitStatus};

use super::stand_in::StandIn;
use crate::elf::{Elf, MappedFile};
use crate::error::{Error, Result};
use crate::measure::{Measurements, counters};
use crate::recover::Program;

const FILE_MARK: &str = "{}";
const FOLDER_MARK: &str = "{dir}";

/// A command and its arguments, with the marks still in them.
pub(super) struct Training<'a>(&'a [OsString]);

impl<'a> Training<'a> {
    /// Refuses a command that cannot run the instrumented file.
    pub(super) fn new(words: &'a [OsString], input: &Elf<'_>) -> Result<Self> {
        let has_mark = |word: &OsString| {
            let word = word.to_string_lossy();
            word.contains(FILE_MARK) || word.contains(FOLDER_MARK)
        };
        let fault = if !words.iter().any(has_mark) {
            "the training command has no {} or {dir}, so it would not run the instrumented copy"
        } else if input.is_library() && words[0] == FILE_MARK {
            "the input is a shared library, which cannot be run"
        } else {
            return Ok(Self(words));
        };
        Err(Error::Mismatch(format!("{fault}; {}", advice(input))))
    }

    pub(super) fn run(
        &self,
        stand_in: &StandIn,
        run: impl FnOnce(&mut Command) -> io::Result<ExitStatus>,
    ) -> Result<()> {
        let mut filled = self.0.iter().map(|word| fill_in(word, stand_in));
        let mut command = Command::new(filled.next().unwrap_or_default());
        command.args(filled).env_remove("RESTITCH_COUNTS");
        let status = run(&mut command).map_err(|cause| self.not_started(&cause))?;
        match status.success() {
            true => Ok(()),
            false => Err(Error::CheckFailed(format!(
                "the training command failed ({status}), so nothing was written; if it is meant to \
                 fail, wrap it as in: sh -c '{{}} ARG... || true'"
            ))),
        }
    }

    fn not_started(&self, cause: &io::Error) -> Error {
        let program = self.0[0].to_string_lossy();
        let hint = if program.contains(char::is_whitespace) {
            "; no shell reads it, so leave out the quotes or put `sh -c` in front"
        } else if program.contains('=') {
            "; to set a variable, put `env` in front"
        } else if program.starts_with("./{") {
            "; {} and {dir} are whole paths, so leave out the ./"
        } else {
            ""
        };
        Error::CheckFailed(format!(
            "the training command {program} cannot be started: {cause}{hint}"
        ))
    }
}

fn advice(input: &Elf<'_>) -> &'static str {
    match input.is_library() {
        true => {
            "run a program that loads it, as in `-- env LD_LIBRARY_PATH={dir} HOST`, or with \
             LD_PRELOAD={} if HOST has an RPATH"
        }
        false => {
            "write {} in place of the program, as in `-- {} ARG...`. If something else starts \
             it, as ctest does, follow `restitch instrument --help`"
        }
    }
}

/// Replaces each `{}` and `{dir}` in a word.
fn fill_in(word: &OsStr, stand_in: &StandIn) -> OsString {
    let values = [
        (FILE_MARK, &stand_in.named),
        (FOLDER_MARK, &stand_in.folder),
    ];
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some((&first, others)) = rest.split_first() {
        let found = (values.iter()).find(|(mark, _)| rest.starts_with(mark.as_bytes()));
        rest = match found {
            Some((mark, path)) => {
                filled.extend(path.as_os_str().as_bytes());
                &rest[mark.len()..]
            }
            None => {
                filled.push(first);
                others
            }
        };
    }
    OsString::from_vec(filled)
}

pub(super) fn read_counts(program: &Program<'_>, stand_in: &StandIn) -> Result<Measurements> {
    let path = stand_in.counts();
    if !path.exists() {
        return Err(Error::CheckFailed(format!(
            "the training command never ran the instrumented file; {}",
            advice(program.image.file)
        )));
    }
    let file = MappedFile::open(&path)?;
    let measurements = counters::read(program, file.bytes(), "the counts file")?;
    match measurements.functions.is_empty() {
        true => Err(Error::CheckFailed(
            "the training command loaded the instrumented file, but never ran a function of it; \
             train on a workload that uses it"
                .into(),
        )),
        false => Ok(measurements),
    }
}
