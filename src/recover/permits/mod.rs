//! The one owner of safety: what may be done to each function, and on what evidence.
//!
//! There are four permits, and the smallest retreat is made first: a function keeps its address as a
//! value, then its entry, then all of its bytes, and only then its place. `docs/safety.md` has the rules.
//!
//! [`Evidence`] is gathered when a program is loaded, and settles which functions may move.
//! [`Permits`] settles the rest, once it is known which do.

mod boundaries;
mod bounds;
mod consequences;
mod evidence;
mod far;
mod finding;
mod follow;
mod hidden;
mod listed;
mod loaded;
mod place;
mod pointers;
mod questions;
mod shape;
mod uses;

use object::elf;
use rayon::prelude::*;

pub(super) use self::evidence::Evidence;
pub(super) use self::listed::are_a_record;
use self::loaded::Loaded;
pub(crate) use self::pointers::Pointers;
use super::{FunctionIndex, Program, RangeIndex, Reference, Skip, Surveyed};
use crate::base::error::Result;
use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::{FdeRef, Row};
use crate::x86::Flow;

/// Also gives the functions that may not move. Of several reasons for one, the plainest comes first.
pub(super) fn gather(program: &Program<'_>) -> (Evidence, Vec<(FunctionIndex, Skip)>) {
    let follow = || {
        let loaded = Loaded::read(program);
        (uses::find(program, &loaded), loaded)
    };
    let (mut evidence, (used, loaded)) = rayon::join(|| shape::examine(program), follow);
    listed::find(program, &loaded, &used, &mut evidence);
    let read_to_an_end = bounds::find(program, &loaded, &used, &mut evidence);
    consequences::draw(program, &loaded, &used, &read_to_an_end, &mut evidence);
    evidence.has_unknown_tables =
        !(program.image.file.dynamic.iter()).all(|it| is_understood(it.tag));
    evidence.far = loaded.far;
    evidence.frozen.settle();
    evidence.pinned.settle();
    evidence.landings.sort();
    evidence.landings.dedup();
    let obstacles = std::mem::take(&mut evidence.obstacles);
    (evidence, obstacles)
}

#[cfg(test)]
pub(super) fn gather_shapes(program: &Program<'_>) -> (Evidence, Vec<(FunctionIndex, Skip)>) {
    let mut evidence = shape::examine(program);
    let obstacles = std::mem::take(&mut evidence.obstacles);
    (evidence, obstacles)
}

/// Any other tag may lead to relocations that the program applies itself.
fn is_understood(tag: elf::DynamicTag) -> bool {
    const X86_64_PLT: std::ops::RangeInclusive<i64> = 0x7000_0000..=0x7000_0003;
    const FILTERS: std::ops::RangeInclusive<i64> = 0x7fff_fffd..=0x7fff_ffff;
    // From the first of GNU's tags with a value to the last of those for versions.
    const GNU: std::ops::RangeInclusive<i64> = 0x6fff_fdf4..=0x6fff_ffff;
    [0..=elf::DT_RELRENT.0, GNU, X86_64_PLT, FILTERS]
        .iter()
        .any(|known| known.contains(&tag.0))
}

impl Evidence {
    /// Whether a function's labels may take new values, given the operands that hold them.
    pub(super) fn admits_labels(&self, operands: &[Reference]) -> Result<(), Skip> {
        let is_frozen = |it: &Reference| {
            self.frozen
                .touch(Span::sized(it.instruction, it.length.into()))
        };
        match self.has_unknown_tables || operands.iter().any(is_frozen) {
            true => Err(Skip::LabelSources),
            false => Ok(()),
        }
    }

    /// Whether a constant in another function equals this address.
    pub(super) fn is_stray_number(&self, address: Addr) -> bool {
        self.stray_numbers.binary_search(&address).is_ok()
    }
}

impl Program<'_> {
    /// Whether a jump may be written over these instructions of a moved function, as far as anything
    /// but its own branches and tables goes.
    pub(crate) fn may_overwrite(&self, span: Span) -> bool {
        let inside = Span::new(span.start + 1, span.end);
        !self.evidence.frozen.touch(span)
            && inside.select(&self.evidence.landings, |&it| it).is_empty()
    }
}

/// What a rewrite may change in the old program.
pub(crate) struct Permits<'a> {
    program: &'a Program<'a>,
    /// For each range, whether its calls and operands may change.
    is_patchable: Vec<bool>,
    is_left_alone: &'a (dyn Fn(FunctionIndex) -> bool + Sync),
}

impl<'a> Permits<'a> {
    /// The functions that are left alone keep every byte.
    pub(crate) fn grant(
        program: &'a Surveyed<'a>,
        is_moved: impl Fn(Addr) -> bool + Sync,
        is_left_alone: &'a (dyn Fn(FunctionIndex) -> bool + Sync),
    ) -> Self {
        let is_patchable = |range: RangeIndex| {
            let (span, scan) = (program.ranges[range].span, &program.survey.ranges[range]);
            let function = &program.functions[program.owners[range]];
            let points_inside = |reference: &Reference| {
                !reference.is_transfer()
                    && reference.target != function.entry
                    && span.contains(reference.target)
            };
            // A symbol alone does not show that these bytes are instructions.
            let is_code = || {
                scan.is_pure_code
                    && (function.record.is_some()
                        || program.image.frames.covering(span.start).is_some()
                        || !program.is_pointed_at(span.start))
            };
            !program.evidence.frozen.touch(span)
                && (is_moved(function.entry)
                    || function.obstacle.is_none()
                        && is_code()
                        && !scan.references.iter().any(points_inside)
                        && !is_left_alone(program.owners[range]))
        };
        let ranges = (0..program.ranges.len()).into_par_iter();
        Self {
            program,
            is_patchable: ranges.map(RangeIndex::new).map(is_patchable).collect(),
            is_left_alone,
        }
    }

    pub(crate) fn to_patch_calls(&self, range: RangeIndex) -> bool {
        self.is_patchable[range]
    }

    /// Whether a jump may be written over a moved function's bytes from `entry` to `end`.
    pub(crate) fn to_patch_entry(&self, entry: Addr, end: Addr) -> bool {
        self.program.may_overwrite(Span::new(entry, end))
    }

    /// Whether the jump at `site` may lead through padding, which then unwinds as a plain entry does.
    pub(crate) fn to_hop_from(&self, site: Addr) -> bool {
        let frames = &self.program.image.frames;
        let is_plain = |fde: &FdeRef| {
            let rows = frames.rows(&frames.fde_at(fde.address).ok()?).ok()?;
            Some(rows.iter().rfind(|it| it.0 <= site)?.1 == Row::at_entry())
        };
        (frames.covering(site)).is_none_or(|fde| is_plain(fde) == Some(true))
    }

    /// The padding behind a range, if nothing can run or use it.
    pub(crate) fn to_use_padding_after(&self, range: RangeIndex) -> Option<Span> {
        let program = self.program;
        let start = program.ranges[range].span.end;
        let section_end = program.image.code_section_at(start - 1)?.span.end;
        let next = program.ranges.get(range.index() + 1);
        let padding = Span::new(
            start,
            next.map_or(section_end, |next| next.span.start.min(section_end)),
        );
        let is_dead = program.survey.ranges[range]
            .last
            .is_some_and(Flow::is_barrier)
            && !program.evidence.frozen.touch(padding)
            && !self.has_landing_in(padding)
            && !(self.is_left_alone)(program.owners[range])
            && program
                .image
                .decode(padding)
                .all(|instruction| instruction.is_padding());
        is_dead.then_some(padding)
    }

    /// The functions whose addresses may change to those that `new_entry` gives, with every source.
    pub(crate) fn to_change_pointers(
        &self,
        new_entry: impl Fn(Addr) -> Option<u64> + Sync,
    ) -> Result<Pointers> {
        pointers::that_may_change(self.program, &self.is_patchable, new_entry)
    }

    /// Whether anything other than a branch within its own range may lead into `span`.
    fn has_landing_in(&self, span: Span) -> bool {
        !span
            .select(&self.program.evidence.landings, |&it| it)
            .is_empty()
    }
}
