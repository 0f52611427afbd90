//! What a job did to one file, or to each of a set.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::RewriteSummary;
use super::names::one_line;
use super::wording::counted;

/// A file's summary, which is that of its rewrite or has more.
pub(crate) trait FileSummary: Serialize + fmt::Display {
    fn rewrite(&self) -> &RewriteSummary;
    fn rewrite_mut(&mut self) -> &mut RewriteSummary;

    /// Lines about hot code that the rewrite never heard of.
    fn omissions(&self) -> Vec<String> {
        Vec::new()
    }
}

impl FileSummary for RewriteSummary {
    fn rewrite(&self) -> &RewriteSummary {
        self
    }

    fn rewrite_mut(&mut self) -> &mut RewriteSummary {
        self
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Files<T> {
    One(T),
    Set {
        files: Vec<Row<T>>,
        #[serde(flatten)]
        remarks: Remarks,
    },
}

#[derive(Serialize)]
pub(crate) struct Row<T> {
    pub(crate) input: String,
    pub(crate) output: String,
    /// Why it was left as it is.
    pub(crate) unchanged: Option<String>,
    #[serde(flatten)]
    pub(crate) summary: Option<T>,
}

/// Messages about the job as a whole.
#[derive(Default, Serialize)]
pub(crate) struct Remarks {
    pub(crate) warnings: Vec<String>,
    pub(crate) notes: Vec<String>,
}

impl<T: FileSummary> Files<T> {
    pub(crate) fn one(mut summary: T, remarks: Remarks) -> Self {
        summary.rewrite_mut().warnings.extend(remarks.warnings);
        summary.rewrite_mut().notes.extend(remarks.notes);
        Self::One(summary)
    }

    /// Each file's summary, with what to put before a message about it.
    pub(crate) fn each(&self) -> Vec<(String, &T)> {
        match self {
            Self::One(summary) => vec![(String::new(), summary)],
            Self::Set { files, .. } => (files.iter())
                .filter_map(|it| Some((format!("{}: ", one_line(&it.input)), it.summary.as_ref()?)))
                .collect(),
        }
    }

    pub(crate) fn shared_warnings(&self) -> &[String] {
        match self {
            Self::One(_) => &[],
            Self::Set { remarks, .. } => &remarks.warnings,
        }
    }
}

impl<T: FileSummary> fmt::Display for Files<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (files, remarks) = match self {
            Self::One(summary) => return fmt::Display::fmt(summary, f),
            Self::Set { files, remarks } => (files, remarks),
        };
        let width = files
            .iter()
            .map(|it| it.input.chars().count())
            .fold(4, usize::max);
        writeln!(
            f,
            "{:<width$}{:>22}{:>9}{:>13}{:>9}",
            "file", "functions moved", "weight", "unaccounted", "size"
        )?;
        // The files that changed come last, where a terminal still shows them.
        let mut rows = Vec::from_iter(files);
        rows.sort_by_key(|it| it.summary.is_some());
        for Row {
            input,
            unchanged,
            summary,
            ..
        } in rows
        {
            let input = one_line(input);
            let Some(it) = summary.as_ref().map(T::rewrite) else {
                let why = unchanged.iter().flat_map(|it| it.lines()).next();
                writeln!(
                    f,
                    "{input:<width$}  left as it is: {}",
                    why.unwrap_or_default()
                )?;
                continue;
            };
            let [rewritten, requested] =
                [it.rewritten, it.requested].map(|it| HumanCount(it as u64));
            writeln!(
                f,
                "{input:<width$}{:>22}{:>8.1}%{:>12.1}%{:>+8.1}%",
                format!("{rewritten} of {requested}"),
                it.applied_percent,
                it.unaccounted_percent,
                it.growth_percent()
            )?;
        }
        let changed = self.each();
        for (name, summary) in &changed {
            let it = summary.rewrite();
            for line in (summary.omissions().iter())
                .chain(&it.skips_by_reason())
                .chain(&it.notes)
            {
                writeln!(f, "{name}{line}")?;
            }
        }
        remarks
            .notes
            .iter()
            .try_for_each(|it| writeln!(f, "{it}"))?;
        let is_verified = changed.iter().all(|(_, it)| it.rewrite().verified);
        let done = if is_verified {
            "rewrote and verified"
        } else {
            "rewrote"
        };
        writeln!(
            f,
            "{done} {} of {}",
            changed.len(),
            counted(files.len(), "file")
        )
    }
}
