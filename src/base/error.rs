//! Why a job could not be done.

use std::any::Any;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use super::profile_error::ProfileError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not be done. No output is written when one is returned.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("cannot {action} {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried, such as "read".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system answered.
        source: io::Error,
    },
    /// A profile or symbol order has a wrong line.
    #[error(transparent)]
    Profile(#[from] ProfileError),
    /// An input is damaged.
    #[error("damaged input: {0}")]
    Malformed(String),
    /// An input is sound, but of a kind or size that cannot be handled.
    #[error("{0}")]
    Unsupported(String),
    /// The inputs do not belong together, or the request makes no sense for them.
    #[error("{0}")]
    Mismatch(String),
    /// A check failed: verification, strictness, a threshold or a training command.
    #[error("{0}")]
    CheckFailed(String),
    /// For the command line, a failed check with the summary that it judged. The library's
    /// functions return it as [`Self::CheckFailed`].
    #[doc(hidden)]
    #[error("{0}")]
    GateFailed(String, Box<dyn Any + Send + Sync>),
}

impl Error {
    /// For `map_err` on a file operation.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io {
            action,
            path: path.to_owned(),
            source,
        }
    }

    pub(crate) fn is_failed_check(&self) -> bool {
        matches!(self, Self::CheckFailed(_) | Self::GateFailed(..))
    }

    /// Keeps with a failed check the summary that it judged.
    pub(crate) fn with_figures(self, summary: &(impl Any + Clone + Send + Sync)) -> Self {
        match self {
            Self::CheckFailed(why) => Self::GateFailed(why, Box::new(summary.clone())),
            other => other,
        }
    }

    pub(crate) fn without_figures(self) -> Self {
        match self {
            Self::GateFailed(why, _) => Self::CheckFailed(why),
            other => other,
        }
    }

    /// Says which file a complaint about "the file" means.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        let named = |message| format!("{}: {message}", path.display());
        match self {
            Self::Malformed(message) => Self::Malformed(named(message)),
            Self::Unsupported(message) => Self::Unsupported(named(message)),
            Self::Mismatch(message) => Self::Mismatch(named(message)),
            other => other,
        }
    }

    /// For `map_err` on a parser's result; `what` names the structure being read.
    pub(crate) fn malformed<E: Display>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Malformed(format!("{what}: {cause}"))
    }
}
