//! How the offsets of a unit's entries have changed.

/// Each stretch of this many old bytes has an entry in the index.
const BUCKET_BYTES: u64 = 128;

/// The old and the new offset of each entry that has moved against the one before it.
#[derive(Default)]
pub(super) struct Steps(Vec<(u64, u64)>);

impl Steps {
    /// Entries must be noted in order.
    pub(super) fn note(&mut self, old: u64, new: u64) {
        let (last_old, last_new) = self.0.last().copied().unwrap_or_default();
        if new.wrapping_sub(old) != last_new.wrapping_sub(last_old) {
            self.0.push((old, new));
        }
    }
}

#[derive(Default)]
pub(super) struct Shifts {
    steps: Vec<(u64, u64)>,
    /// For each bucket up to the last step's, how many steps come before it.
    buckets: Vec<usize>,
}

impl Shifts {
    /// Joins the steps of a unit's batches, each with the new offset that it counts from.
    pub(super) fn join<'a>(batches: impl Iterator<Item = (&'a Steps, u64)> + Clone) -> Self {
        let count = batches.clone().map(|(steps, _)| steps.0.len()).sum();
        let (mut steps, mut buckets) = (Vec::with_capacity(count), Vec::new());
        for (batch, start) in batches {
            for &(old, new) in &batch.0 {
                buckets.resize((old / BUCKET_BYTES) as usize + 1, steps.len());
                steps.push((old, start + new));
            }
        }
        Self { steps, buckets }
    }

    pub(super) fn apply(&self, old: u64) -> u64 {
        let bucket = (old / BUCKET_BYTES) as usize;
        let [low, high] =
            [bucket, bucket + 1].map(|at| *self.buckets.get(at).unwrap_or(&self.steps.len()));
        let count = low + self.steps[low..high].partition_point(|it| it.0 <= old);
        match self.steps[..count].last() {
            Some(&(last_old, last_new)) => last_new.saturating_add(old - last_old),
            None => old,
        }
    }
}
