//! Phrases that several summaries share.

use indicatif::HumanCount;

use super::names::one_line;

/// "1 part", or "1,200 parts".
pub(super) fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", HumanCount(count as u64))
}

/// The first few names, and how many more there are.
pub(super) fn examples<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 3;
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(SHOWN).map(one_line)).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {} more", HumanCount(more as u64)),
    }
}

pub(super) fn percent(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}
