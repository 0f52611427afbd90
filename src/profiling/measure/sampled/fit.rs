//! Finds the chances of all branches that make the samples likeliest, by gradient ascent.
//!
//! The odds of a way are the exponential of its score: one part of its own, and one for each cue. All
//! parts have normal priors, so a way with few samples follows the others that have its cues.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::costs::TAKEN;
use super::cues::TAKEN_SCORE;
use super::sketch::Sketch;
use crate::recover::FunctionIndex;

const ROUNDS: i32 = 25;
/// The spread of a way's own part, at a branch and at a table jump.
const OWN_SPREAD: f32 = 1.06;
const CASE_SPREAD: f32 = 2.0;
/// The largest steps: of a way's own part, of a cue's, and of the logarithm of a function's entries.
const OWN_STEP: f32 = 0.2;
const CUE_STEP: f32 = 0.1;
const ENTRY_STEP: f32 = 0.4;
const MOMENTUM: f32 = 0.6;
const MEMORY: f32 = 0.9;
/// A slope that is small beside the prior's makes a small step.
const DAMPING: f32 = 0.3;
/// Samples follow a negative binomial of this shape, since costs are only roughly known.
const SHAPE: f64 = 2.0;
/// A function's say in the cues falls with this power of its samples.
const HEAT_DISCOUNT: f64 = 0.15;
/// How hard a function's entries and the calls to it pull at each other's logarithm, at most.
const MAX_PULL: f64 = 2.0;
/// What a function with no samples is first taken to have missed.
const MISSED_SAMPLES: f64 = 0.05;
const MAX_SCORE: f32 = 14.0;

/// A number that climbs its slope, as in Adam.
#[derive(Clone, Copy, Default)]
struct Part {
    value: f32,
    precision: f32,
    velocity: f32,
    power: f32,
}

/// What makes one round's steps differ from another's.
#[derive(Clone, Copy)]
struct Pace {
    length: f32,
    warmth: f32,
}

impl Part {
    fn with_spread(spread: f32) -> Self {
        Self {
            precision: spread.powi(-2),
            ..Self::default()
        }
    }

    fn climb(&mut self, slope: f32, step: f32, pace: Pace) {
        let slope = slope - self.precision * self.value;
        if (slope * slope).is_finite() {
            self.velocity = MOMENTUM * self.velocity + (1.0 - MOMENTUM) * slope;
            self.power = MEMORY * self.power + (1.0 - MEMORY) * slope * slope;
            let scale = (self.power / pace.warmth).sqrt() + DAMPING * self.precision + 1e-9;
            self.value += pace.length * step * self.velocity / scale;
        }
    }
}

/// The parts of the cues that several sampled branches have.
pub(super) struct Habits {
    places: FxHashMap<u64, u32>,
    parts: Vec<Part>,
}

impl Habits {
    pub(super) fn new(sampled: &[Sketch]) -> Self {
        let mut uses = FxHashMap::<u64, u8>::default();
        let (mut places, mut parts) = (FxHashMap::default(), Vec::new());
        for cue in sampled.iter().flat_map(|it| &it.cues) {
            let count = uses.entry(cue.key).or_default();
            *count = count.saturating_add(1);
            if *count == 2 {
                places.insert(cue.key, parts.len() as u32);
                parts.push(Part::with_spread(cue.spread));
            }
        }
        Self { places, parts }
    }

    fn values(&self) -> Vec<f32> {
        self.parts.iter().map(|part| part.value).collect()
    }
}

/// One of the ways out of a node that has several.
struct Choice {
    way: usize,
    own: Part,
    slope: f32,
    /// Where its habits lie among the function's.
    habits: (u32, u32),
}

/// A function, with the present guess of what it did.
pub(super) struct Guess {
    pub(super) sketch: Sketch,
    /// For each node. One visit draws as many samples as the node's cost.
    pub(super) visits: Vec<f64>,
    /// The logarithm of its entries.
    entries: Part,
    choices: Vec<Choice>,
    habits: Vec<u32>,
}

impl Guess {
    /// Its entries are those that would draw its samples.
    pub(super) fn new(mut sketch: Sketch, known: &Habits) -> Self {
        let (mut choices, mut habits) = (Vec::new(), Vec::new());
        let (cues, mut first_cue) = (std::mem::take(&mut sketch.cues), 0);
        for (way, passage) in sketch.passages.iter().enumerate() {
            let spread = match sketch.chain.ways_of(passage.from as usize).len() {
                1 => continue,
                2 => OWN_SPREAD,
                _ => CASE_SPREAD,
            };
            let (first, own) = (habits.len(), &cues[first_cue..passage.cues_end]);
            first_cue = passage.cues_end;
            habits.extend(own.iter().filter_map(|cue| known.places.get(&cue.key)));
            choices.push(Choice {
                way,
                own: Part::with_spread(spread),
                slope: 0.0,
                habits: (first as u32, habits.len() as u32),
            });
        }
        let mut guess = Self {
            sketch,
            visits: Vec::new(),
            entries: Part::default(),
            choices,
            habits,
        };
        guess.run(|habit| known.parts[habit as usize].value);
        guess.enter(
            guess.sketch.samples.max(MISSED_SAMPLES) / guess.expected_samples().iter().sum::<f64>(),
        );
        guess
    }

    pub(super) fn entries(&self) -> f64 {
        f64::from(self.entries.value).exp()
    }

    pub(super) fn enter(&mut self, entries: f64) {
        let factor = entries / self.entries();
        self.visits.iter_mut().for_each(|it| *it *= factor);
        self.entries.value = entries.ln() as f32;
    }

    pub(super) fn traffic(&self, way: usize) -> f64 {
        self.visits[self.sketch.passages[way].from as usize] * self.sketch.chain.ways[way].chance
    }

    /// Its direct calls and tail calls, with how often each is made.
    pub(super) fn calls(&self) -> impl Iterator<Item = (FunctionIndex, f64)> {
        (self.sketch.calls.iter()).map(|&(way, callee)| (callee, self.traffic(way)))
    }

    /// Works out the chances and the visits from the parts.
    fn run(&mut self, habit_value: impl Fn(u32) -> f32) {
        let entries = self.entries();
        let (chain, passages) = (&mut self.sketch.chain, &self.sketch.passages);
        let mut totals = vec![0.0; passages.len()];
        for choice in &self.choices {
            let passage = &passages[choice.way];
            let mut score = choice.own.value + if passage.is_taken { TAKEN_SCORE } else { 0.0 };
            for &habit in &self.habits[choice.habits.0 as usize..choice.habits.1 as usize] {
                score += habit_value(habit);
            }
            let odds = score.clamp(-MAX_SCORE, MAX_SCORE).exp().into();
            chain.ways[choice.way].chance = odds;
            totals[passage.from as usize] += odds;
        }
        for choice in &self.choices {
            chain.ways[choice.way].chance /= totals[passages[choice.way].from as usize];
        }
        self.visits = chain.visits();
        self.visits.iter_mut().for_each(|it| *it *= entries);
    }

    /// For each node.
    pub(super) fn expected_samples(&self) -> Vec<f64> {
        let Sketch { chain, nodes, .. } = &self.sketch;
        let visited = nodes.iter().zip(&self.visits);
        let mut expected = Vec::from_iter(visited.map(|(node, visits)| node.cost * visits));
        for (way, passage) in chain.ways.iter().zip(&self.sketch.passages) {
            if let (Some(to), true) = (way.to, passage.jumps) {
                let traffic = self.visits[passage.from as usize] * way.chance;
                expected[to as usize] += TAKEN * traffic;
            }
        }
        expected
    }

    /// Moves its own parts. `pulls` has the slope for each function's entries, and for a call to it.
    fn climb(&mut self, pulls: &[(f64, f64)], pace: Pace) {
        let Sketch {
            chain,
            nodes,
            passages,
            ..
        } = &self.sketch;
        // By how much one more expected sample in each node would raise the likelihood's logarithm.
        let mut wants = self.expected_samples();
        for (want, node) in wants.iter_mut().zip(nodes) {
            *want = SHAPE * (node.samples - *want) / (*want * (*want + SHAPE) + 1e-60);
        }
        let mut tolls = vec![0.0; passages.len()];
        for &(way, callee) in &self.sketch.calls {
            tolls[way] += pulls[callee.index()].1;
        }
        let mut earnings = Vec::from_iter(wants.iter().zip(nodes).map(|it| it.0 * it.1.cost));
        for ((way, passage), toll) in chain.ways.iter().zip(passages).zip(&mut tolls) {
            if let (Some(to), true) = (way.to, passage.jumps) {
                *toll += TAKEN * wants[to as usize];
            }
            earnings[passage.from as usize] += way.chance * *toll;
        }
        chain.accumulate(&mut earnings);
        for choice in &mut self.choices {
            let (way, from) = (chain.ways[choice.way], passages[choice.way].from as usize);
            let by_this = tolls[choice.way] + way.to.map_or(0.0, |to| earnings[to as usize]);
            let by_any = earnings[from] - wants[from] * nodes[from].cost;
            choice.slope = (self.visits[from] * way.chance * (by_this - by_any)) as f32;
            choice.own.climb(choice.slope, OWN_STEP, pace);
        }
        let slope = self.entries() * earnings[0] + pulls[self.sketch.function.index()].0;
        self.entries.climb(slope as f32, ENTRY_STEP, pace);
    }

    fn add_slopes(&self, slopes: &mut [f32]) {
        let say = (1.0 + self.sketch.samples).powf(-HEAT_DISCOUNT) as f32;
        for choice in self.choices.iter().filter(|it| it.slope.is_finite()) {
            for &habit in &self.habits[choice.habits.0 as usize..choice.habits.1 as usize] {
                slopes[habit as usize] += say * choice.slope;
            }
        }
    }
}

/// `slack` says for each of the program's functions how far it may pull at the calls to it if they
/// are too few, which they may well be if it has other callers.
pub(super) fn fit(guesses: &mut [Guess], habits: &mut Habits, slack: &[f64]) {
    for round in 0..ROUNDS {
        let pace = Pace {
            length: (2.0 * (ROUNDS - round) as f32 / ROUNDS as f32).min(1.0),
            warmth: 1.0 - MEMORY.powi(round + 1),
        };
        let mut calls = vec![0.0; slack.len()];
        for (callee, count) in guesses.iter().flat_map(Guess::calls) {
            calls[callee] += count;
        }
        let mut pulls = vec![(0.0, 0.0); slack.len()];
        for guess in guesses.iter().filter(|it| calls[it.sketch.function] > 0.0) {
            let function = guess.sketch.function;
            let excess = (guess.entries() / calls[function]).ln();
            let pull = excess
                .clamp(-MAX_PULL, MAX_PULL)
                .min(slack[function.index()]);
            pulls[function] = (-pull, pull / calls[function]);
        }
        guesses.par_iter_mut().for_each(|it| it.climb(&pulls, pace));
        // In one order, so that the sums are the same with any number of threads.
        let mut slopes = vec![0.0; habits.parts.len()];
        guesses.iter().for_each(|it| it.add_slopes(&mut slopes));
        for (part, slope) in habits.parts.iter_mut().zip(slopes) {
            part.climb(slope, CUE_STEP, pace);
        }
        let values = habits.values();
        (guesses.par_iter_mut()).for_each(|it| it.run(|habit| values[habit as usize]));
    }
}
