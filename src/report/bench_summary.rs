//! What timing two versions of a program showed.

use std::fmt;
use std::time::Duration;

use indicatif::BinaryBytes;
use serde::Serialize;

use super::markdown::{self, Markdown, Table};
use super::names::one_line;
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
    fn sentence(&self, [a, b]: [&str; 2]) -> String {
        let percent = 100.0 * (self.wall.ratio - 1.0).abs();
        let verdict = match self.verdict {
            Verdict::Faster => format!("{b} is faster: it takes {percent:.1}% less time than {a}"),
            Verdict::Slower => format!("{b} is slower: it takes {percent:.1}% more time than {a}"),
            Verdict::NoMeasurableDifference => {
                format!("no measurable difference between {a} and {b}")
            }
        };
        format!("{verdict}, in {} of runs\n", counted(self.pairs, "pair"))
    }

    /// Each figure's name, A's, B's and their ratio.
    fn rows(&self) -> [[String; 4]; 3] {
        let time = |name: &str, seconds: [f64; 2], ratio: Ratio| {
            let [a, b] = seconds.map(|it| format!("{:.2?}", Duration::from_secs_f64(it)));
            [name.into(), a, b, ratio.to_string()]
        };
        let [a, b] = [self.a, self.b].map(|it| match it.peak_memory > self.memory_floor {
            true => BinaryBytes(it.peak_memory).to_string(),
            false => format!("<= {}", BinaryBytes(it.peak_memory)),
        });
        [
            time(
                "wall time",
                [self.a.wall_seconds, self.b.wall_seconds],
                self.wall,
            ),
            time(
                "CPU time",
                [self.a.cpu_seconds, self.b.cpu_seconds],
                self.cpu,
            ),
            ["peak memory".into(), a, b, String::new()],
        ]
    }

    pub(super) fn write(&self, f: &mut fmt::Formatter<'_>, [a, b]: [&str; 2]) -> fmt::Result {
        f.write_str(&self.sentence([a, b]))?;
        writeln!(f, "{:<18}{a:>15}{b:>15}   ratio (95% interval)", "measured")?;
        self.rows().iter().try_for_each(|[name, a, b, ratio]| {
            writeln!(
                f,
                "{}",
                format!("  {name:<16}{a:>15}{b:>15}   {ratio}").trim_end()
            )
        })
    }

    pub(super) fn markdown(&self, [a, b]: [&str; 2]) -> [String; 2] {
        let mut table = Table::new(["measured", a, b, "ratio (95% interval)"], 1..4);
        self.rows().into_iter().for_each(|row| table.add(row));
        [self.sentence([a, b]), table.finish()]
    }
}

impl fmt::Display for BenchSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = self.paths.each_ref().map(|path| one_line(path));
        writeln!(f, "A: {a}\nB: {b}")?;
        self.comparison.write(f, ["A", "B"])
    }
}

impl Markdown for BenchSummary {
    fn markdown(&self) -> Vec<String> {
        let mut blocks = vec![markdown::heading("bench", self.paths.each_ref())];
        blocks.extend(self.comparison.markdown(["A", "B"]));
        blocks
    }
}
