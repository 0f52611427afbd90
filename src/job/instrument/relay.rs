//! Jobs that run side by side, each on one thread throughout, and hand a baton on in their order.
//!
//! Splitting a job's steps among threads instead would move all its data from cache to cache.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::base::error::{Error, Result};

/// A job's turn with the baton.
pub(super) struct Turn<Baton> {
    from: Receiver<Baton>,
    to: Sender<Baton>,
}

impl<Baton> Turn<Baton> {
    /// Waits for the job before, and gives `None` if that has failed.
    pub(super) fn take<T>(self, work: impl FnOnce(&mut Baton) -> Result<T>) -> Result<Option<T>> {
        let Ok(mut baton) = self.from.recv() else {
            return Ok(None);
        };
        let result = work(&mut baton)?;
        // The next job may have failed.
        let _ = self.to.send(baton);
        Ok(Some(result))
    }
}

/// The jobs' results in their order, or the first job's error. A job gives `None` if its turn did.
pub(super) fn run<Job, Baton: Send, T: Send>(
    jobs: impl Iterator<Item = Job> + Send,
    baton: Baton,
    work: impl Fn(Job, Turn<Baton>) -> Result<Option<T>> + Sync,
) -> Result<Vec<T>> {
    let (first, mut last) = channel();
    let _ = first.send(baton);
    let queue = Mutex::new(jobs.enumerate().map(move |(number, job)| {
        let (to, next) = channel();
        let from = std::mem::replace(&mut last, next);
        (number, job, Turn { from, to })
    }));
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let run_jobs = || {
        let mut results = Vec::new();
        while let Some((number, job, turn)) = next() {
            let result = work(job, turn).transpose();
            let has_failed = !matches!(result, Some(Ok(_)));
            results.extend(result.map(|result| (number, result)));
            if has_failed {
                break;
            }
        }
        results
    };
    // In a pool of its own, a thread keeps the parallel steps of its job to itself.
    let pools = (0..rayon::current_num_threads())
        .map(|_| rayon::ThreadPoolBuilder::new().num_threads(1).build());
    let pools = (pools.collect::<Result<Vec<_>, _>>())
        .map_err(|cause| Error::Unsupported(format!("cannot start threads: {cause}")))?;
    let mut results: Vec<_> = pools
        .par_iter()
        .with_max_len(1)
        .flat_map_iter(|pool| pool.install(run_jobs))
        .collect();
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_baton_passes_in_order_and_a_failure_stops_the_rest() {
        let sums = |failing| {
            run(0..500, 0, |job, turn: Turn<u32>| match job == failing {
                true => Err(Error::Unsupported(job.to_string())),
                false => turn.take(|sum| Ok(std::mem::replace(sum, *sum + job))),
            })
        };
        let expected: Vec<u32> = (0..500).map(|job| (0..job).sum()).collect();
        assert_eq!(sums(u32::MAX).unwrap(), expected);
        assert!(matches!(sums(77), Err(Error::Unsupported(job)) if job == "77"));
    }
}
