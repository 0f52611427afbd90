//! A union-find forest.

/// Sets of numbers that can be merged.
pub(crate) struct DisjointSets(Vec<u32>);

impl DisjointSets {
    pub(crate) fn new(size: usize) -> Self {
        Self((0..size as u32).collect())
    }

    #[inline]
    pub(crate) fn leader(&mut self, mut member: usize) -> usize {
        while self.0[member] as usize != member {
            self.0[member] = self.0[self.0[member] as usize];
            member = self.0[member] as usize;
        }
        member
    }

    /// Puts `member`'s set under `host`'s leader. Returns whether the two sets differed.
    #[inline]
    pub(crate) fn merge(&mut self, member: usize, host: usize) -> bool {
        let (member, host) = (self.leader(member), self.leader(host));
        self.0[member] = host as u32;
        member != host
    }
}
