//! What timing two versions of a program showed.

use std::fmt;
use std::time::Duration;

use indicatif::BinaryBytes;
use serde::Serialize;

use super::wording::counted;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Comparison {
    /// Of B, by wall time.
    pub(crate) verdict: Verdict,
    pub(crate) wall: Ratio,
    pub(crate) cpu: Ratio,
    /// Medians.
    pub(crate) a: Costs,
    pub(crate) b: Costs,
    pub(crate) pairs: usize,
    /// A peak of memory up to this is only an upper bound.
    pub(crate) memory_floor: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Faster,
    Slower,
    NoMeasurableDifference,
}

/// B's time over A's, with its 95% interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Ratio {
    pub(crate) ratio: f64,
    pub(crate) low: f64,
    pub(crate) high: f64,
}

/// Of one run.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Costs {
    pub(crate) wall_seconds: f64,
    pub(crate) cpu_seconds: f64,
    /// The most bytes that one of its processes had resident.
    pub(crate) peak_memory: u64,
}

/// What `bench` prints.
#[derive(Serialize)]
pub(crate) struct BenchSummary {
    pub(crate) paths: [String; 2],
    #[serde(flatten)]
    pub(crate) comparison: Comparison,
}

impl Ratio {
    pub(crate) fn verdict(&self) -> Verdict {
        match (self.high < 1.0, self.low > 1.0) {
            (true, _) => Verdict::Faster,
            (_, true) => Verdict::Slower,
            _ => Verdict::NoMeasurableDifference,
        }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ratio, low, high } = self;
        write!(f, "{ratio:.3} ({low:.3} to {high:.3})")
    }
}

impl Comparison {
    pub(super) fn write(&self, f: &mut fmt::Formatter<'_>, [a, b]: [&str; 2]) -> fmt::Result {
        let (pairs, percent) = (
            counted(self.pairs, "pair"),
            100.0 * (self.wall.ratio - 1.0).abs(),
        );
        match self.verdict {
            Verdict::Faster => write!(
                f,
                "{b} is faster: it takes {percent:.1}% less time than {a}"
            ),
            Verdict::Slower => write!(
                f,
                "{b} is slower: it takes {percent:.1}% more time than {a}"
            ),
            Verdict::NoMeasurableDifference => {
                write!(f, "no measurable difference between {a} and {b}")
            }
        }?;
        writeln!(f, ", in {pairs} of runs")?;
        writeln!(f, "{:<18}{a:>15}{b:>15}   ratio (95% interval)", "measured")?;
        for (name, a, b, ratio) in [
            (
                "wall time",
                self.a.wall_seconds,
                self.b.wall_seconds,
                self.wall,
            ),
            ("CPU time", self.a.cpu_seconds, self.b.cpu_seconds, self.cpu),
        ] {
            let [a, b] = [a, b].map(Duration::from_secs_f64);
            writeln!(f, "  {name:<16}{a:>15.2?}{b:>15.2?}   {ratio}")?;
        }
        let [a, b] = [self.a, self.b].map(|it| match it.peak_memory > self.memory_floor {
            true => BinaryBytes(it.peak_memory).to_string(),
            false => format!("<= {}", BinaryBytes(it.peak_memory)),
        });
        writeln!(f, "  {:<16}{a:>15}{b:>15}", "peak memory")
    }
}

impl fmt::Display for BenchSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "A: {}\nB: {}", self.paths[0], self.paths[1])?;
        self.comparison.write(f, ["A", "B"])
    }
}
