//! The functions that the user wants left alone.

use rayon::prelude::*;
use wildmatch::WildMatch;

use crate::recover::{FunctionIndex, Program};
use crate::report::any_spelling;

pub(crate) struct SkipList(Vec<WildMatch>);

impl SkipList {
    pub(crate) fn new(patterns: &[String]) -> Self {
        Self(patterns.iter().map(|text| WildMatch::new(text)).collect())
    }

    pub(crate) fn has(&self, program: &Program<'_>, function: FunctionIndex) -> bool {
        !self.0.is_empty() && matches(&self.0, program, function)
    }

    /// The functions that it does not name.
    pub(crate) fn others(&self, program: &Program<'_>) -> Vec<FunctionIndex> {
        let all = program.function_indices();
        all.filter(|&it| !self.has(program, it)).collect()
    }

    /// A warning for each pattern that protects nothing.
    pub(crate) fn idle_patterns(&self, program: &Program<'_>) -> impl Iterator<Item = String> {
        let is_idle = |pattern: &&WildMatch| {
            let functions = (0..program.functions.len()).into_par_iter();
            !functions.any(|at| {
                matches(
                    std::slice::from_ref(pattern),
                    program,
                    FunctionIndex::new(at),
                )
            })
        };
        self.0.iter().filter(is_idle).map(|pattern| {
            format!("--skip {pattern} matches no function; `restitch dump` lists their names")
        })
    }
}

fn matches(patterns: &[WildMatch], program: &Program<'_>, function: FunctionIndex) -> bool {
    let fits = |name: &str| {
        any_spelling(name, |it| {
            patterns.iter().any(|pattern| pattern.matches(it))
        })
    };
    fits(&program.name(function))
        || program
            .names(function)
            .iter()
            .skip(1)
            .any(|name| fits(name))
}
