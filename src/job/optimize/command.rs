//! The user's command, in which `{}` stands for a file and `{dir}` for its folder.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::process::Command;

use crate::base::error::Error;

const FILE_MARK: &str = "{}";
const FOLDER_MARK: &str = "{dir}";

/// A program and its arguments, with the marks still in them.
#[derive(Clone, Copy)]
pub(crate) struct Template<'a>(pub(crate) &'a [OsString]);

/// What the marks stand for.
pub(super) struct Marks {
    pub(super) file: PathBuf,
    pub(super) folder: PathBuf,
}

impl Template<'_> {
    pub(super) fn has_marks(self) -> bool {
        self.0.iter().any(|word| {
            let word = word.to_string_lossy();
            word.contains(FILE_MARK) || word.contains(FOLDER_MARK)
        })
    }

    pub(super) fn runs_the_file(self) -> bool {
        self.0.first().is_some_and(|it| it == FILE_MARK)
    }

    pub(super) fn fill(self, marks: &Marks) -> Command {
        let mut filled = self.0.iter().map(|word| fill_in(word, marks));
        let mut command = Command::new(filled.next().unwrap_or_default());
        command.args(filled).env_remove("RESTITCH_COUNTS");
        command
    }

    pub(super) fn not_started(self, cause: io::Error) -> Error {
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
            "the command {program} cannot be started: {cause}{hint}"
        ))
    }
}

fn fill_in(word: &OsStr, marks: &Marks) -> OsString {
    let values = [(FILE_MARK, &marks.file), (FOLDER_MARK, &marks.folder)];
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
