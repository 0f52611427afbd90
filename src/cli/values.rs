//! Parsers for the values of options. They keep `clap` out of the library's types.

use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::backend::debug::DebugInfo;
use crate::backend::output::SectionStyle;

pub(super) fn percentage(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').parse().ok();
    number
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or_else(|| "expected a percentage, such as 95 or 12.5".into())
}

/// A percentage of a whole.
pub(super) fn share(text: &str) -> Result<f64, String> {
    match percentage(text)? {
        share @ ..=100.0 => Ok(share),
        _ => Err("expected a percentage of at most 100".into()),
    }
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    const MONTH: f64 = 31.0 * 24.0 * 3600.0;
    let number = text.trim_end_matches('s').parse().ok();
    (number.filter(|it| (0.0..=MONTH).contains(it)))
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds, such as 120, and at most a month".into())
}

pub(super) fn section_style() -> impl TypedValueParser<Value = SectionStyle> {
    use SectionStyle::{Auto, Cluster, Merged};
    one_of(&[
        ("auto", Auto, "As cluster up to 4,096 parts, then merged"),
        ("cluster", Cluster, "One for each cluster, as Clang makes"),
        ("merged", Merged, "Three: hot, exception and cold code"),
    ])
}

pub(super) fn debug_info() -> impl TypedValueParser<Value = DebugInfo> {
    one_of(&[
        ("update", DebugInfo::Update, "Make it describe the new code"),
        ("strip", DebugInfo::Strip, "Leave it out"),
    ])
}

/// Each choice is a word, its value and its help.
fn one_of<T: Copy + Send + Sync>(
    choices: &'static [(&str, T, &str)],
) -> impl TypedValueParser<Value = T> {
    let words = choices
        .iter()
        .map(|&(word, _, help)| PossibleValue::new(word).help(help));
    PossibleValuesParser::new(words).try_map(move |word| {
        let choice = choices.iter().find(|choice| choice.0 == word);
        choice.map(|choice| choice.1).ok_or("no such choice")
    })
}
