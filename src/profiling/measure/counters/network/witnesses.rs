//! Counters that flow conservation makes needless, unless increments are lost.

use super::{Network, Passage, spanning};

impl Network {
    pub(super) fn is_witness(&self, counter: u32) -> bool {
        u64::from(counter) >= self.first_witness
    }

    pub(super) fn add_witnesses(&mut self) {
        let is_counted: Vec<bool> = self.passages.iter().map(|it| it.1.is_some()).collect();
        let mut wanted = spanning::differences(self.vertices(), &self.arcs, &is_counted);
        for (is_wanted, (passage, _)) in wanted.iter_mut().zip(&self.passages) {
            *is_wanted &= matches!(passage, Passage::Body(_));
        }
        self.first_witness = self.counters;
        self.add_counters(wanted);
    }

    /// Corrects the `flows` of the passages, which were derived from the other counters.
    pub(super) fn hear_witnesses(&self, counters: &[u64], flows: &mut [u64]) {
        let mut runs = Vec::with_capacity(self.nodes.len());
        let mut is_disputed = false;
        for (&(passage, counter), flow) in self.passages.iter().zip(&mut *flows) {
            if let Passage::Body(_) = passage {
                let seen = counter.map_or(*flow, |counter| counters[counter as usize]);
                is_disputed |= std::mem::replace(flow, seen) != seen;
                runs.push(seen);
            }
        }
        if !is_disputed {
            return;
        }
        for (&(passage, _), flow) in self.passages.iter().zip(flows) {
            if let Passage::Direct(from, to) | Passage::Door(from, to) = passage {
                *flow = if runs[from] == 0 {
                    0
                } else {
                    runs[to].min(*flow)
                };
            }
        }
    }
}
