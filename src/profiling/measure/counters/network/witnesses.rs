//! Counters that flow conservation makes needless, unless increments are lost.

use super::{ArcRole, Network, spanning};

impl Network {
    pub(super) fn is_witness(&self, counter: u32) -> bool {
        u64::from(counter) >= self.first_witness
    }

    pub(super) fn add_witnesses(&mut self) {
        let is_counted: Vec<bool> = self.arc_roles.iter().map(|it| it.1.is_some()).collect();
        let mut wanted = spanning::differences(self.vertices(), &self.arcs, &is_counted);
        for (is_wanted, (arc_role, _)) in wanted.iter_mut().zip(&self.arc_roles) {
            *is_wanted &= matches!(arc_role, ArcRole::Body(_));
        }
        self.first_witness = self.counters;
        self.add_counters(wanted);
    }

    /// Corrects the `flows` of the arcs, which were derived from the other counters.
    pub(super) fn hear_witnesses(&self, counters: &[u64], flows: &mut [u64]) {
        let mut runs = Vec::with_capacity(self.nodes.len());
        let mut is_disputed = false;
        for (&(arc_role, counter), flow) in self.arc_roles.iter().zip(&mut *flows) {
            if let ArcRole::Body(_) = arc_role {
                let seen = counter.map_or(*flow, |counter| counters[counter as usize]);
                is_disputed |= std::mem::replace(flow, seen) != seen;
                runs.push(seen);
            }
        }
        if !is_disputed {
            return;
        }
        for (&(arc_role, _), flow) in self.arc_roles.iter().zip(flows) {
            if let ArcRole::Direct(from, to) | ArcRole::TargetStub(from, to) = arc_role {
                *flow = if runs[from] == 0 {
                    0
                } else {
                    runs[to].min(*flow)
                };
            }
        }
    }
}
