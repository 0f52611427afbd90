//! Where instructions start, worked out only for the ranges that are asked about.

use rustc_hash::FxHashMap;

use crate::base::ids::Addr;
use crate::recover::{Program, RangeIndex};
use crate::x86::operation::{Operation, Operations};
use crate::x86::{Flow, Instruction};

pub(super) struct Boundaries<'a> {
    program: &'a Program<'a>,
    known: FxHashMap<RangeIndex, Vec<(Addr, Flow)>>,
}

impl<'a> Boundaries<'a> {
    pub(super) fn new(program: &'a Program<'a>) -> Self {
        Self {
            program,
            known: FxHashMap::default(),
        }
    }

    /// The instructions of the range, and the place among them of the one that starts at `address`.
    fn find(&mut self, address: Addr) -> Option<(&[(Addr, Flow)], usize)> {
        let (program, range) = (self.program, self.program.range_at(address)?);
        let decode = || program.image.decode(program.ranges[range].span);
        let brief = |it: Instruction| (it.address, it.flow);
        let all = (self.known.entry(range)).or_insert_with(|| decode().map(brief).collect());
        Some((all, all.binary_search_by_key(&address, |it| it.0).ok()?))
    }

    pub(super) fn flow_at(&mut self, address: Addr) -> Option<Flow> {
        self.find(address).map(|(all, place)| all[place].1)
    }

    pub(super) fn is_behind_a_call(&mut self, address: Addr) -> bool {
        (self.find(address))
            .is_some_and(|(all, place)| all[..place].last().is_some_and(|it| it.1.is_call()))
    }

    /// The operations from `before` instructions ahead of `address` to `after` behind it.
    pub(super) fn around(
        &mut self,
        address: Addr,
        before: usize,
        after: usize,
    ) -> Vec<(Addr, Operation)> {
        let file = self.program.image.file;
        let Some((all, place)) = self.find(address) else {
            return Vec::new();
        };
        let near = &all[place.saturating_sub(before)..all.len().min(place + after + 1)];
        let mut operations = Operations::new(file.bytes_from(near[0].0), near[0].0);
        (near
            .iter()
            .filter_map(|&(at, _)| Some((at, operations.at(at)?))))
        .collect()
    }
}
