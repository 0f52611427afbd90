//! The large and medium code models name an address by a 64-bit constant, to which they add the GOT's.

use rayon::prelude::*;

use crate::base::ids::{Addr, Span};
use crate::recover::{Program, Scan};

#[derive(Default)]
pub(super) struct Far {
    /// Only code that has the GOT's address can use such a constant.
    pub(super) got: Option<Addr>,
    /// The place and constant of whatever looks like a `movabs`, sorted.
    constants: Vec<(Addr, u64)>,
    /// Every place that the GOT may be said to start at.
    bases: Vec<Addr>,
    /// The survey's, and the data that the constants name. Sorted.
    data_starts: Vec<Addr>,
}

impl Far {
    pub(super) fn find(program: &Program<'_>) -> Self {
        let bases: Vec<Addr> = program.got_bases().collect();
        let is_taken = |base: &Addr| program.survey.data_starts.binary_search(base).is_ok();
        let anchored = |scan: &Scan| scan.references.iter().find_map(|it| program.got_behind(it));
        let got = (program.survey.ranges.par_iter().find_map_first(anchored))
            .or_else(|| program.survey.gaps.iter().find_map(|it| anchored(&it.1)))
            .or_else(|| bases.iter().copied().rfind(is_taken));
        if got.is_none() {
            return Self::default();
        }
        let constants = program.image.code_sections.par_iter().flat_map(|section| {
            let windows = section.bytes.par_windows(10).enumerate();
            windows.filter_map(|(offset, bytes)| match *bytes {
                [0x48 | 0x49, 0xb8..=0xbf, ref constant @ ..] => Some((
                    section.span.start + offset as u64,
                    u64::from_le_bytes(*constant.first_chunk()?),
                )),
                _ => None,
            })
        });
        let far = Self {
            got,
            constants: constants.collect(),
            bases,
            data_starts: Vec::new(),
        };
        let is_data = |&at: &Addr| {
            !program.image.is_code(at) && !program.image.file.bytes_from(at).is_empty()
        };
        let mut data_starts = program.survey.data_starts.clone();
        data_starts.extend(far.operands().map(|it| it.2).filter(is_data));
        data_starts.sort_unstable();
        data_starts.dedup();
        Self { data_starts, ..far }
    }

    /// Where objects are likely to start, if operands name those in `near`.
    pub(super) fn data_starts<'a>(&'a self, near: &'a [Addr]) -> &'a [Addr] {
        self.got.map_or(near, |_| &self.data_starts)
    }

    /// Each instruction, its constant, and the address that this gives.
    pub(super) fn operands(&self) -> impl Iterator<Item = (Addr, Addr, Addr)> {
        let constants = self.constants.iter();
        constants.filter_map(|&(at, distance)| Some((at, Addr(distance), self.got? + distance)))
    }

    /// The addresses that the constants in `code` give.
    pub(super) fn named_in(&self, code: Span) -> impl Iterator<Item = Addr> {
        let constants = code.select(&self.constants, |it| it.0).iter();
        constants.filter_map(|it| Some(self.got? + it.1))
    }

    /// Whatever the constants could name, from any base.
    pub(super) fn possible_targets(&self) -> impl Iterator<Item = Addr> {
        (self.constants.iter()).flat_map(|it| self.bases.iter().map(move |&base| base + it.1))
    }
}
