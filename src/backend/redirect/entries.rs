//! The jumps from a function's old body to its new code: at the entry, and on the ways back.
//!
//! Nothing may land inside a patch. Where five bytes are too many, two lead to a jump in padding
//! nearby; where even that fails, the old entry stays and runs the old body.

use std::collections::BTreeMap;

use super::{Patch, Redirects};
use crate::backend::emit::{self, Footprint, Placed};
use crate::base::error::Result;
use crate::base::ids::{Addr, OutAddr, Span};

use crate::recover::{Permits, Program, RangeIndex};
use crate::x86::encode::{self, NEAR_JUMP_SIZE, SHORT_JUMP_SIZE};
use crate::x86::{ENDBR64, INT3};

/// How many ranges to either side a short jump could reach.
const NEIGHBOURS: usize = 16;

pub(super) fn patch_entries(
    program: &Program<'_>,
    permits: &Permits<'_>,
    placed: &Placed,
    redirects: &mut Redirects,
) -> Result<()> {
    let mut patcher = Patcher {
        program,
        permits,
        padding: BTreeMap::new(),
        redirects,
    };
    let mut cramped = Vec::new();
    for function in &placed.functions {
        // One that the entry's jump touches is wholly replaced by it.
        for (span, target) in function.ways_back() {
            patcher.write_jump(span, NEAR_JUMP_SIZE, target)?;
        }
        if !patcher.jump(&function.footprint, NEAR_JUMP_SIZE, function.entry())? {
            cramped.push((&function.footprint, function.entry()));
        }
    }
    // Hops come second, as a tiny function has the first right to its own padding.
    for (function, target) in cramped {
        if !patcher.hop(function, target)? {
            patcher.redirects.unpatched.push(function.old.start);
        }
    }
    Ok(())
}

struct Patcher<'a, 'data> {
    program: &'a Program<'data>,
    permits: &'a Permits<'a>,
    /// What is left of the dead padding behind each range that has been asked about.
    padding: BTreeMap<RangeIndex, Span>,
    redirects: &'a mut Redirects,
}

impl Patcher<'_, '_> {
    fn padding_after(&mut self, range: RangeIndex) -> &mut Span {
        self.padding
            .entry(range)
            .or_insert_with(|| self.permits.to_use_padding_after(range).unwrap_or_default())
    }

    /// Indirect calls must still meet `endbr64` first.
    fn site(&self, function: &Footprint) -> Addr {
        let marked = self.program.image.bytes(function.old).starts_with(&ENDBR64);
        function.old.start + if marked { ENDBR64.len() as u64 } else { 0 }
    }

    /// Puts a jump of `size` bytes at the entry, if there is room.
    fn jump(&mut self, function: &Footprint, size: u64, target: OutAddr) -> Result<bool> {
        let (range, site) = (function.old, Span::sized(self.site(function), size));
        // What is left of an instruction that the jump cuts becomes traps.
        let cut = self
            .program
            .image
            .decode(range)
            .map(|instruction| instruction.end())
            .find(|&end| end >= site.end);
        let end = cut.unwrap_or(site.end);
        let covered = Span::new(range.start + 1, end);
        if site.start >= range.end
            || function
                .first_landing
                .is_some_and(|landing| covered.contains(landing))
            || !self.permits.to_patch_entry(range.start, end)
        {
            return Ok(false);
        }
        if end > range.end {
            let padding = self.padding_after(self.program.functions[function.function].ranges[0]);
            if padding.start != range.end || padding.end < end {
                return Ok(false);
            }
            padding.start = end;
        }
        self.write_jump(Span::new(site.start, end), size, target)?;
        Ok(true)
    }

    fn hop(&mut self, function: &Footprint, target: OutAddr) -> Result<bool> {
        if !self.permits.to_hop_from(self.site(function)) {
            return Ok(false);
        }
        let from = self.site(function) + SHORT_JUMP_SIZE;
        let own = self.program.functions[function.function].ranges[0].index();
        let nearby =
            own.saturating_sub(NEIGHBOURS)..(own + NEIGHBOURS).min(self.program.ranges.len());
        for range in nearby.map(RangeIndex::new) {
            // Taken from the end, to leave the start for a jump that overhangs its function.
            let padding = *self.padding_after(range);
            let hop = Span::new(padding.end - NEAR_JUMP_SIZE, padding.end);
            let overhang = if range.index() == own {
                SHORT_JUMP_SIZE
            } else {
                0
            };
            if padding.size() < NEAR_JUMP_SIZE + overhang
                || !encode::is_within_short_reach(from.0, hop.start.0)
            {
                continue;
            }
            if self.jump(function, SHORT_JUMP_SIZE, hop.start.unmoved())? {
                let rest = self.padding_after(range);
                rest.end = hop.start;
                // The no-op that the hop cuts would no longer decode.
                let rest = *rest;
                self.redirects.patches.push(Patch {
                    address: rest.start,
                    bytes: smallvec::smallvec![INT3; rest.size() as usize],
                });
                self.write_jump(hop, NEAR_JUMP_SIZE, target)?;
                self.redirects.hops.push(hop);
                return Ok(true);
            }
            break;
        }
        Ok(false)
    }

    fn write_jump(&mut self, span: Span, size: u64, target: OutAddr) -> Result<()> {
        let mut bytes = smallvec::smallvec![INT3; span.size() as usize];
        let distance = emit::distance(span.start.unmoved() + size, target)?;
        encode::write_branch(
            &mut bytes[..size as usize],
            None,
            size == NEAR_JUMP_SIZE,
            distance,
        );
        self.redirects.patches.push(Patch {
            address: span.start,
            bytes,
        });
        Ok(())
    }
}
