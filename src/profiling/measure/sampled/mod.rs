//! What plain samples say of a whole program: how often each block ran, also in functions that have
//! none, whether the blocks are already in a trained order, and whether there are samples enough.
//!
//! `sketch` makes each function a Markov `chain`, with `costs` for its blocks and `cues` for its
//! branches. `fit` then finds the chances of all branches at once.

mod chain;
mod costs;
mod cues;
mod fit;
mod sketch;

use std::collections::{BTreeMap, BTreeSet};

use object::elf;
use rayon::prelude::*;

use self::costs::Costs;
use self::fit::{Guess, Habits};
use self::sketch::{Setting, Sketch};
use super::infer::COUNT_PER_SAMPLE;
use super::model::{Count, Evidence, Measurements, saturating_sum, scale, weight};
use crate::recover::{FunctionIndex, Program};

/// A function with no samples stays where it is if it is expected to be entered less often. One entry
/// draws a sample for each instruction.
const LEAST_ENTRIES: f64 = 3e-4;
/// Constructors surely ran. They get enough for their likelier callees to move too.
const CONSTRUCTOR_ENTRIES: f64 = 4.0 * LEAST_ENTRIES;
/// How many samples a function with none is taken to have missed, at most.
const MISSED_SAMPLES: f64 = 0.3;
/// How many calls the search goes on from the callees of sampled code.
const MAX_DEPTH: usize = 7;
/// The pull of a function on the calls to it, where code that is not fitted calls it too.
const SLACK_PULL: f64 = 0.2;
/// Compilers that guess get about 55% of the moves between blocks to fall through, and those with a
/// profile over 70%.
const TRAINED_FALL_THROUGH_SHARE: f64 = 0.62;
/// A larger share of the time in blocks with no sample draws a warning.
const MAX_MISSED_PERCENT: u64 = 20;

/// Works out the counts behind the plain samples among `sources`. If there is no other kind, which
/// would see more than can be guessed, it adds the functions that likely ran unseen.
pub(crate) fn interpret_samples(program: &Program, sources: &mut [Measurements]) {
    let is_alone = sources.len() == 1;
    let Some(source) = (sources.iter_mut()).find(|it| it.evidence == Evidence::Samples) else {
        return;
    };
    let sampled = Vec::from_iter(source.functions.iter().map(|(&index, it)| (index, it)));
    let factor = weight(source.factor);
    let setting = Setting {
        program,
        costs: Costs::learn(program, &sampled, factor),
        factor,
        seams: &source.seams,
    };
    let sketches = sampled.par_iter().filter_map(|&(function, counts)| {
        let samples = counts.blocks.iter().map(|it| it.known().unwrap_or(0));
        Sketch::new(&setting, function, &Vec::from_iter(samples))
    });
    let sketches: Vec<_> = sketches.collect();
    let mut habits = Habits::new(&sketches);
    let mut guesses: Vec<_> =
        (sketches.into_par_iter().map(|it| Guess::new(it, &habits))).collect();

    // A callee with no samples shows that the calls to it are rare.
    let mut seen = BTreeSet::from_iter(source.functions.keys().copied());
    let callees = guesses.iter().flat_map(Guess::calls).map(|it| it.0);
    let callees = Vec::from_iter(callees.filter(|&it| seen.insert(it)));
    let unsampled = |&it: &_| Some(Guess::new(Sketch::new(&setting, it, &[])?, &habits));
    guesses.par_extend(callees.par_iter().filter_map(unsampled));
    fit::fit(&mut guesses, &mut habits, &slack(program, &seen));
    let is_trained = fall_through_share(&guesses) >= TRAINED_FALL_THROUGH_SHARE;
    guesses.retain(|it| it.sketch.samples > 0.0 || is_alone && it.entries() >= LEAST_ENTRIES);
    if is_alone {
        let seen = source.functions.keys().copied().collect();
        add_further_callees(&setting, &habits, seen, &mut guesses);
        source.warnings.extend(warn_if_sparse(source));
    }

    let unit = weight(COUNT_PER_SAMPLE) * factor;
    for Guess { sketch, visits, .. } in guesses.iter().filter(|it| it.sketch.is_complete) {
        let flow = sketch.flow(visits, unit);
        let counts = source.functions.entry(sketch.function).or_default();
        counts.blocks.resize(flow.blocks.len(), Count::Counted(0));
        counts.fitted = Some(flow);
    }
    for counts in source.functions.values_mut() {
        counts.may_miss_blocks = counts.fitted.is_none();
        counts.has_trained_order = is_trained;
    }
}

/// See [`fit::fit`].
fn slack(program: &Program, fitted: &BTreeSet<FunctionIndex>) -> Vec<f64> {
    let mut slack = vec![f64::INFINITY; program.functions.len()];
    let mut limit = |target, pull: f64| {
        if let Some(function) = program.function_with_entry(target) {
            slack[function] = pull.min(slack[function]);
        }
    };
    program.pointers.iter().for_each(|it| limit(it.target, 0.0));
    for (scan, owner) in program.survey.ranges.iter().zip(&program.owners) {
        let is_fitted = fitted.contains(owner);
        for reference in &scan.references {
            if reference.takes_address() {
                limit(reference.target, 0.0);
            } else if reference.is_transfer() && !is_fitted {
                limit(reference.target, SLACK_PULL);
            }
        }
    }
    slack
}

/// Adds constructors, and what the functions with no samples are likely to call. `seen` has the others.
fn add_further_callees(
    setting: &Setting,
    habits: &Habits,
    mut seen: BTreeSet<FunctionIndex>,
    guesses: &mut Vec<Guess>,
) {
    seen.extend(guesses.iter().map(|it| it.sketch.function));
    let constructors = constructors(setting.program).filter(|it| !seen.contains(it));
    let mut entries = BTreeMap::from_iter(constructors.map(|it| (it, CONSTRUCTOR_ENTRIES)));
    let mut first_new = 0;
    for _ in 0..MAX_DEPTH {
        let callers = guesses[first_new..].iter();
        let calls = (callers.filter(|it| it.sketch.samples == 0.0)).flat_map(Guess::calls);
        for (callee, count) in calls.filter(|it| !seen.contains(&it.0)) {
            *entries.entry(callee).or_default() += count;
        }
        let likely = Vec::from_iter(entries.extract_if(.., |_, count| *count >= LEAST_ENTRIES));
        seen.extend(likely.iter().map(|it| it.0));
        first_new = guesses.len();
        guesses.par_extend(likely.into_par_iter().filter_map(|(callee, entries)| {
            let mut guess = Guess::new(Sketch::new(setting, callee, &[])?, habits);
            guess.enter(entries);
            let expected: f64 = guess.expected_samples().iter().sum();
            guess.enter(entries / (1.0 + expected / MISSED_SAMPLES));
            Some(guess)
        }));
    }
}

fn constructors(program: &Program) -> impl Iterator<Item = FunctionIndex> {
    let sections = program.image.file.sections.iter();
    let arrays = sections.filter(|it| it.kind == elf::SHT_INIT_ARRAY);
    let pointers = arrays
        .flat_map(|array| (program.pointers.iter()).filter(|it| array.span.contains(it.location)));
    pointers.filter_map(|it| program.function_with_entry(it.target))
}

/// Of the moves from block to block.
fn fall_through_share(guesses: &[Guess]) -> f64 {
    let (mut falls, mut moves) = (0.0, f64::MIN_POSITIVE);
    for guess in guesses {
        for (way, passage) in guess.sketch.passages.iter().enumerate() {
            if guess.sketch.chain.ways[way].to.is_some() {
                moves += guess.traffic(way);
                falls += guess.traffic(way) * f64::from(!passage.is_taken);
            }
        }
    }
    falls / moves
}

/// By Good and Turing, the share of samples that are alone in their blocks is about that of the
/// time in blocks that have none.
fn warn_if_sparse(sampled: &Measurements) -> Option<String> {
    let blocks = sampled.functions.values().flat_map(|it| &it.blocks);
    let counts = blocks.filter_map(|count| count.known());
    let all = saturating_sum(counts.clone());
    let missed = scale(
        saturating_sum(counts.filter(|&it| it <= sampled.factor)),
        100,
        all,
    );
    (missed > MAX_MISSED_PERCENT).then(|| {
        format!(
            "too few samples: about {missed}% of the time is in blocks that have none; record for \
             longer or at a higher rate, until that is at most {MAX_MISSED_PERCENT}%"
        )
    })
}
