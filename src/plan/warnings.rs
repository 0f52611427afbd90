//! What a profile asks for in vain, grouped so that the messages stay few and short.

use std::collections::BTreeMap;

const EXAMPLES: usize = 3;

pub(super) const MAP_ADVICE: &str = "If it was made for a build with an address map, compile with \
    -fbasic-block-address-map (before Clang 19: -fbasic-block-sections=labels) and do not run \
    llvm-strip first; without a map, `restitch dump` shows the ids to use";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Warning {
    OtherBuild,
    Unmatched,
    NoUnits,
    Superseded,
    NeedsMap,
    RejectedPath,
    UnknownBlock,
    NotInlined,
    NoSuchSite,
    NoSuchTarget,
    UnknownSymbol,
}

#[derive(Default)]
pub(crate) struct Warnings {
    /// How often each kind occurred, and the first cases.
    groups: BTreeMap<Warning, (usize, Vec<String>)>,
}

impl Warnings {
    pub(super) fn add(&mut self, kind: Warning, case: impl FnOnce() -> String) {
        let (count, cases) = self.groups.entry(kind).or_default();
        *count += 1;
        if cases.len() < EXAMPLES {
            cases.push(case());
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        for (kind, (more, more_cases)) in other.groups {
            let (count, cases) = self.groups.entry(kind).or_default();
            *count += more;
            cases.extend(more_cases.into_iter().take(EXAMPLES - cases.len()));
        }
    }

    pub(crate) fn messages(&self) -> impl Iterator<Item = String> {
        self.groups.iter().map(|(kind, (count, cases))| {
            let (what, advice) = match kind {
                Warning::OtherBuild => ("the profile was measured on another build", ""),
                Warning::Unmatched => ("no function matches", ""),
                Warning::NoUnits => (
                    "an `m` line needs debug information to match",
                    "Compile with -g or -gmlt",
                ),
                Warning::Superseded => ("entry ignored, as another names the same code", ""),
                Warning::NeedsMap => (
                    "block ids that are no block starts, so not applied",
                    MAP_ADVICE,
                ),
                Warning::RejectedPath => ("path not cloned", ""),
                Warning::UnknownBlock => ("unknown block id ignored", ""),
                Warning::NotInlined => (
                    "not inlined, as it is no leaf, and either has no short way to a return without calls or does not move",
                    "",
                ),
                Warning::NoSuchSite => ("no such block or call for a prefetch or its target", ""),
                Warning::NoSuchTarget => ("no prefetch, as no `t` line makes its target", ""),
                Warning::UnknownSymbol => ("the symbol order names no moved part", ""),
            };
            let mut message = format!("{what}: {}", cases.join("; "));
            if *count > cases.len() {
                message += &format!("; and {} more", count - cases.len());
            }
            if !advice.is_empty() {
                message += &format!(". {advice}");
            }
            message
        })
    }
}
