//! Timing several versions of a program against each other.
//!
//! In a *round*, each runs once. Rounds come in twos, one in a random order and one in its reverse,
//! so that neither drift nor going first favours any. Which pages the kernel gave a file is a bias
//! that more rounds do not remove, so every few rounds a *lap* ends and all files are read anew.
//! Laps, not rounds, are what is independent, and so what the interval is made from.

use std::time::Duration;

use fastrand::Rng;

use super::statistics::{estimate, median};
use crate::base::error::Result;
use crate::report::{Comparison, Costs, Ratio};

/// Fewer give no interval that is of use.
pub(super) const LAPS_FOR_AN_INTERVAL: usize = 3;
/// With fewer, an interval is too often narrow by chance.
const LAPS_TO_STOP_EARLY: usize = 10;

/// Where the versions run. They go by number.
pub(super) trait Track {
    /// Drops the version's files from the page cache.
    fn evict(&mut self, version: usize);
    fn run(&mut self, version: usize) -> Result<Costs>;
    /// The time since any fixed moment.
    fn clock(&self) -> Duration;
}

/// When to stop.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) budget: Duration,
    /// The half-width of an interval that is narrow enough, as a share of the ratio.
    pub(crate) precision: f64,
}

/// By lap, then round, then place in the list of versions.
pub(super) struct Laps(Vec<Vec<Vec<Costs>>>);

/// Runs at least `least` laps, whatever the budget. Stopping depends on the width of the intervals
/// and never on where they lie, so it makes no difference appear.
pub(super) fn race(
    track: &mut impl Track,
    versions: &[usize],
    limits: Limits,
    least: usize,
    random: &mut Rng,
) -> Result<Laps> {
    let (start, mut laps) = (track.clock(), Laps(Vec::new()));
    let (mut order, mut rounds) = (Vec::from_iter(0..versions.len()), 2);
    loop {
        random.shuffle(&mut order);
        for &place in &order {
            track.evict(versions[place]);
            track.run(versions[place])?;
        }
        let mut lap = vec![vec![Costs::default(); versions.len()]; rounds];
        for (number, round) in lap.iter_mut().enumerate() {
            match number % 2 {
                0 => random.shuffle(&mut order),
                _ => order.reverse(),
            }
            for &place in &order {
                round[place] = track.run(versions[place])?;
            }
        }
        laps.0.push(lap);

        let (done, spent) = (laps.0.len(), track.clock() - start);
        // Longer laps waste less on untimed runs, if there is time for enough of them.
        if done == 1 && spent * 2 * LAPS_TO_STOP_EARLY as u32 <= limits.budget {
            rounds = 4;
        }
        let is_narrow = |place| {
            let Ratio { ratio, high, .. } = laps.wall_ratio(0, place);
            high / ratio - 1.0 <= limits.precision
        };
        let is_out_of_time = spent + spent / done as u32 > limits.budget;
        if done >= least && is_out_of_time
            || done >= LAPS_TO_STOP_EARLY && (1..versions.len()).all(is_narrow)
        {
            return Ok(laps);
        }
    }
}

impl Laps {
    /// The time of the version at place `b` over that of the one at `a`.
    pub(super) fn wall_ratio(&self, a: usize, b: usize) -> Ratio {
        self.ratio(a, b, |it| it.wall_seconds)
    }

    /// No peak of memory up to `memory_floor` could be seen.
    pub(super) fn compare(&self, a: usize, b: usize, memory_floor: u64) -> Comparison {
        let typical = |place: usize| {
            let of = |cost: fn(&Costs) -> f64| {
                median(self.0.iter().flatten().map(|it| cost(&it[place])))
            };
            Costs {
                wall_seconds: of(|it| it.wall_seconds),
                cpu_seconds: of(|it| it.cpu_seconds),
                peak_memory: of(|it| it.peak_memory as f64) as u64,
            }
        };
        let wall = self.wall_ratio(a, b);
        Comparison {
            verdict: wall.verdict(),
            wall,
            cpu: self.ratio(a, b, |it| it.cpu_seconds),
            a: typical(a),
            b: typical(b),
            pairs: self.0.iter().map(Vec::len).sum(),
            memory_floor,
        }
    }

    fn ratio(&self, a: usize, b: usize, time: fn(&Costs) -> f64) -> Ratio {
        /// Processor time comes in microseconds, and may be none.
        const LEAST: f64 = 1e-6;
        let of_round = |it: &Vec<Costs>| (time(&it[b]).max(LEAST) / time(&it[a]).max(LEAST)).ln();
        let of_lap = |lap: &Vec<Vec<Costs>>| median(lap.iter().map(of_round));
        estimate(self.0.iter().map(of_lap).collect())
    }
}

/// Halves the field until one is left, within the budget if each can run one lap of each heat.
pub(super) fn fastest(
    track: &mut impl Track,
    mut field: Vec<usize>,
    limits: Limits,
    random: &mut Rng,
) -> Result<usize> {
    let end = track.clock() + limits.budget;
    while field.len() > 1 {
        let heats = field.len().next_power_of_two().ilog2();
        let budget = end.saturating_sub(track.clock()) / heats;
        let laps = race(track, &field, Limits { budget, ..limits }, 1, random)?;
        let times = (0..field.len()).map(|place| laps.wall_ratio(0, place).ratio);
        let mut ranked = Vec::from_iter(times.zip(field.iter().copied()));
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        field = Vec::from_iter(ranked[..field.len().div_ceil(2)].iter().map(|it| it.1));
    }
    Ok(field[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Verdict;

    /// Has noise, drift, stalls, a bias for each reading of a file, and an advantage for running twice.
    struct Machine {
        seconds: Vec<f64>,
        biases: Vec<f64>,
        load: f64,
        last: usize,
        now: f64,
        random: Rng,
    }

    impl Machine {
        fn new(seconds: &[f64], seed: u64) -> Self {
            Self {
                seconds: seconds.to_vec(),
                biases: vec![0.0; seconds.len()],
                load: 0.0,
                last: 0,
                now: 0.0,
                random: Rng::with_seed(seed),
            }
        }

        fn normal(&mut self) -> f64 {
            (0..12).map(|_| self.random.f64()).sum::<f64>() - 6.0
        }
    }

    impl Track for Machine {
        fn evict(&mut self, version: usize) {
            self.biases[version] = 0.02 * self.normal();
        }

        fn run(&mut self, version: usize) -> Result<Costs> {
            self.load = 0.95 * self.load + 0.01 * self.normal();
            let stall = if self.random.f64() < 0.03 {
                self.random.f64()
            } else {
                0.0
            };
            let warmth = if std::mem::replace(&mut self.last, version) == version {
                -0.02
            } else {
                0.0
            };
            let noise = 0.02 * self.normal() + self.biases[version] + self.load + stall + warmth;
            let seconds = self.seconds[version] * noise.exp();
            self.now += seconds;
            Ok(Costs {
                wall_seconds: seconds,
                ..Costs::default()
            })
        }

        fn clock(&self) -> Duration {
            Duration::from_secs_f64(self.now)
        }
    }

    const LIMITS: Limits = Limits {
        budget: Duration::from_secs(30),
        precision: 0.005,
    };

    /// In how many of 200 races the verdict is this one.
    fn verdicts(seconds: [f64; 2], limits: Limits, wanted: Verdict) -> usize {
        let verdict = |seed| {
            let (machine, random) = (
                &mut Machine::new(&seconds, seed),
                &mut Rng::with_seed(!seed),
            );
            let laps = race(machine, &[0, 1], limits, LAPS_FOR_AN_INTERVAL, random);
            laps.unwrap().compare(0, 1, 0).verdict
        };
        (0..200).map(verdict).filter(|&it| it == wanted).count()
    }

    #[test]
    fn a_copy_seldom_differs() {
        for (seconds, precision) in [(0.02, 0.02), (0.2, 0.005), (1.0, 0.005), (20.0, 0.005)] {
            let limits = Limits {
                precision,
                ..LIMITS
            };
            let same = verdicts([seconds; 2], limits, Verdict::NoMeasurableDifference);
            assert!(same >= 180, "{same} at {seconds} s");
        }
    }

    #[test]
    fn five_percent_are_found() {
        assert!(verdicts([0.2, 0.21], LIMITS, Verdict::Slower) >= 180);
        assert!(verdicts([0.21, 0.2], LIMITS, Verdict::Faster) >= 180);
    }

    #[test]
    fn a_race_ends_when_narrow_or_out_of_time() {
        let spent = |precision| {
            let (machine, limits) = (
                &mut Machine::new(&[0.05; 2], 1),
                Limits {
                    precision,
                    ..LIMITS
                },
            );
            race(machine, &[0, 1], limits, 3, &mut Rng::with_seed(1)).unwrap();
            machine.now
        };
        assert!(spent(0.05) < 10.0);
        assert!((29.0..31.0).contains(&spent(0.0)));
    }

    #[test]
    fn halving_finds_the_fastest() {
        let wins = (0..50).filter(|&seed| {
            let (mut seconds, best) = ([0.1; 9], seed as usize % 9);
            seconds[best] = 0.095;
            let (machine, random) = (
                &mut Machine::new(&seconds, seed),
                &mut Rng::with_seed(!seed),
            );
            let limits = Limits {
                budget: Duration::from_secs(60),
                ..LIMITS
            };
            fastest(machine, (0..9).collect(), limits, random).unwrap() == best
                && machine.now < 62.0
        });
        assert!(wins.count() >= 45);
    }
}
