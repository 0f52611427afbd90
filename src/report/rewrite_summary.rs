//! What a rewrite did.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

use super::Staleness;
use super::unaccounted;
use super::wording::{counted, examples, percent};
use crate::plan::{Declined, Outcome, Refusal};
use crate::profiling::measure::{saturating_sum, scale};
use crate::profiling::stale::Fit;

/// What a rewrite did. `Display` gives it in a few lines.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RewriteSummary {
    /// The functions that the profile asked to change.
    pub requested: usize,
    /// Those that were moved.
    pub rewritten: usize,
    /// The others.
    pub skipped: Vec<Skipped>,
    /// The blocks that were cloned.
    pub clones: usize,
    /// The parts that the moved functions now have.
    pub parts: usize,
    /// The moved functions' share of the profile's block counts or, without any, of its functions.
    pub applied_percent: f64,
    /// The share of the input's code that no function accounts for, and that therefore cannot move.
    pub unaccounted_percent: f64,
    /// The input's size in bytes.
    pub size_before: u64,
    /// The output's size in bytes.
    pub size_after: u64,
    /// What was asked for and not done, or may need attention.
    pub warnings: Vec<String>,
    /// Choices that were made, and need no attention.
    pub notes: Vec<String>,
    /// How well the profile fitted, if it was measured on another build.
    pub stale: Option<Staleness>,
    /// Whether the output was checked against the input.
    pub verified: bool,
    #[serde(skip)]
    total_weight: u64,
}

/// A function that the profile asked for and that was left where it is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Its name.
    pub function: String,
    /// Why, in words that may change from one release to the next.
    pub reason: String,
    /// The sum of its block counts, or 1 if the profile has none at all.
    pub weight: u64,
}

impl Skipped {
    fn new(declined: &Declined) -> Self {
        Self {
            function: declined.name.clone(),
            reason: declined.reason.to_string(),
            weight: declined.weight,
        }
    }
}

impl RewriteSummary {
    pub(crate) fn new(profile_warnings: Vec<String>, outcome: &Outcome, size_before: u64) -> Self {
        let skipped: Vec<Skipped> = outcome.declined.iter().map(Skipped::new).collect();
        let total_weight = skipped
            .iter()
            .map(|skipped| skipped.weight)
            .fold(outcome.applied_weight, u64::saturating_add);
        Self {
            requested: outcome.moved.len() + skipped.len(),
            rewritten: outcome.moved.len(),
            clones: outcome.clones,
            parts: outcome.parts,
            applied_percent: match outcome.moved.is_empty() {
                true => 0.0,
                false => 100.0 - percent(total_weight - outcome.applied_weight, total_weight),
            },
            unaccounted_percent: 0.0,
            size_before,
            size_after: size_before,
            warnings: profile_warnings
                .into_iter()
                .chain(outcome.warnings.messages())
                .collect(),
            notes: Vec::new(),
            stale: None,
            verified: false,
            skipped,
            total_weight,
        }
    }

    /// Gives the true reason for functions that the job excluded as `--skip` would have.
    pub(crate) fn explain_exclusions<'a>(
        &mut self,
        reasons: impl Iterator<Item = (Cow<'a, str>, &'a str)>,
    ) {
        let (reasons, excluded) = (BTreeMap::from_iter(reasons), Refusal::Excluded.to_string());
        for skipped in self.skipped.iter_mut().filter(|it| it.reason == excluded) {
            if let Some(&reason) = reasons.get(skipped.function.as_str()) {
                skipped.reason = reason.into();
            }
        }
    }

    /// Restates the figures in terms of the profile as it was given, before it was adapted.
    pub(crate) fn note_staleness(&mut self, fit: &Fit) {
        let stale = Staleness::new(fit);
        let kept = fit.exact_weight.saturating_add(fit.loose_weight);
        for skipped in &mut self.skipped {
            skipped.weight = scale(skipped.weight, kept, self.total_weight);
        }
        let dropped = fit.dropped.iter().map(|it| it.weight);
        self.total_weight = saturating_sum(dropped.chain([kept, fit.lost_weight]));
        self.applied_percent *= 1.0 - stale.lost_percent / 100.0;
        self.requested += fit.dropped.len();
        self.skipped.extend(fit.dropped.iter().map(Skipped::new));
        self.warnings.extend(fit.warnings.iter().cloned());
        let unusable = fit
            .dropped
            .iter()
            .filter(|it| it.reason == Refusal::Changed);
        let changed: Vec<&str> = (fit.changed.iter().chain(unusable.map(|it| &it.name)))
            .map(String::as_str)
            .collect();
        if !changed.is_empty() {
            let changed = examples(changed);
            self.warnings
                .push(format!("changed since the profile was measured: {changed}"));
        }
        if stale.lost_percent > 50.0 {
            self.warnings.push(
                "most of the profile does not fit this binary; measure this build again".into(),
            );
        }
        self.stale = Some(stale);
    }

    pub(crate) fn growth_percent(&self) -> f64 {
        percent(self.size_after, self.size_before) - 100.0
    }

    /// A line for each reason, the weightiest first, with its weightiest functions.
    pub(crate) fn skips_by_reason(&self) -> Vec<String> {
        let mut groups: BTreeMap<&str, Vec<&Skipped>> = BTreeMap::new();
        for skipped in &self.skipped {
            groups.entry(&skipped.reason).or_default().push(skipped);
        }
        let mut lines: Vec<(u64, String)> = (groups.into_iter())
            .map(|(reason, mut group)| {
                group.sort_by_key(|skipped| std::cmp::Reverse(skipped.weight));
                let weight = saturating_sum(group.iter().map(|skipped| skipped.weight));
                let share = percent(weight, self.total_weight);
                let count = counted(group.len(), "function");
                let names = examples(group.iter().map(|skipped| skipped.function.as_str()));
                (
                    weight,
                    format!("skipped {count} ({share:.1}% of the weight) as {reason}: {names}"),
                )
            })
            .collect();
        lines.sort_by_key(|(weight, _)| std::cmp::Reverse(*weight));
        lines.into_iter().map(|(_, line)| line).collect()
    }
}

impl fmt::Display for RewriteSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "rewrote {} of {} ({:.1}% of the profile's weight): {}, {}",
            HumanCount(self.rewritten as u64),
            counted(self.requested, "function"),
            self.applied_percent,
            counted(self.parts, "part"),
            counted(self.clones, "cloned block")
        )?;
        self.stale.iter().try_for_each(|it| writeln!(f, "{it}"))?;
        let unseen = unaccounted::describe(self.unaccounted_percent);
        for line in self
            .skips_by_reason()
            .iter()
            .chain(&unseen)
            .chain(&self.notes)
        {
            writeln!(f, "{line}")?;
        }
        writeln!(
            f,
            "size: {} -> {} ({:+.1}%)",
            BinaryBytes(self.size_before),
            BinaryBytes(self.size_after),
            self.growth_percent()
        )?;
        if self.verified {
            writeln!(f, "verified: the output does what the input does")?;
        }
        Ok(())
    }
}
