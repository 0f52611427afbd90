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

    /// Runs a phase at the same time as `others`, so that each fills the other's serial steps.
    pub(crate) fn beside<T: Send, U: Send>(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> T + Send,
        others: impl FnOnce(&mut Self) -> U + Send,
    ) -> (T, U) {
        let mut beside = Self::default();
        let results = rayon::join(|| self.phase(name, work), || others(&mut beside));
        self.phases.append(&mut beside.phases);
        results
    }
}
