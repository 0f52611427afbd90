//! The cost of each phase, for `--time` and progress displays.

use std::time::{Duration, Instant};

#[derive(Default)]
pub(crate) struct Timings {
    pub(crate) phases: Vec<(&'static str, Duration)>,
    /// Told the name of each phase as it starts.
    pub(crate) on_start: Option<Box<dyn Fn(&'static str) + Send + Sync>>,
}

impl Timings {
    pub(crate) fn phase<T>(&mut self, name: &'static str, work: impl FnOnce() -> T) -> T {
        if let Some(on_start) = &self.on_start {
            on_start(name);
        }
        let start = Instant::now();
        let result = work();
        self.phases.push((name, start.elapsed()));
        result
    }
}
