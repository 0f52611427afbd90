//! Which frame description (FDE) the runtime finds for an address, and that old code keeps its own.
//!
//! `PT_GNU_EH_FRAME` leads to `.eh_frame_hdr`: a version, three encodings, the address of
//! `.eh_frame`, a count, and that many sorted pairs of a code address and an FDE's address. The
//! runtime takes the last pair that starts at or before the address. Debuggers walk `.eh_frame`.

use gimli::CallFrameInstruction as Step;
use object::elf;
use rayon::prelude::*;

use super::changes::Changes;
use super::layout::{Files, stored_sections};
use super::mismatch::{Check, Mismatch, Pair};
use crate::base::error::Result;
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::eh_frame::{Fde, FdeRef, Frames};
use crate::format::elf::{Elf, Segment};

/// The only version and encodings for which every runtime searches the table.
const SEARCHABLE: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

pub(super) struct FrameIndex<'data> {
    pub(super) file: &'data Elf<'data>,
    pub(super) section: Frames<'data>,
    /// The FDEs that the runtime can find, sorted, one for each start.
    pub(super) found: Vec<FdeRef>,
    /// A reader for each segment, since the table may point anywhere.
    readers: Vec<(Span, Frames<'data>)>,
}

struct Header {
    address: Addr,
    eh_frame: Addr,
    /// Each FDE's first address and its own.
    entries: Vec<(Addr, Addr)>,
}

impl Header {
    fn read(file: &Elf<'_>) -> Option<Self> {
        let segment = file.segment(elf::PT_GNU_EH_FRAME)?;
        let address = segment.address;
        let (&[SEARCHABLE, eh_frame, count, ref table @ ..], _) =
            file.bytes(segment.stored())?.as_chunks()
        else {
            return None;
        };
        let relative = |base: Addr, bytes| base.offset(i32::from_le_bytes(bytes).into());
        let table = (table.as_chunks().0).get(..u32::from_le_bytes(count) as usize)?;
        let entry = |&[start, fde]: &[_; 2]| (relative(address, start), relative(address, fde));
        Some(Self {
            address,
            eh_frame: relative(address + 4, eh_frame),
            entries: table.iter().map(entry).collect(),
        })
    }
}

impl<'data> FrameIndex<'data> {
    /// Reads the section. `found` stays empty until `find_in_input` or `find_in_output` has run.
    pub(super) fn new(file: &'data Elf<'data>) -> Result<Self> {
        let reader = |span: Span| Some((span, Frames::unindexed(span.start, file.bytes(span)?)));
        let loads = file.loads().iter().map(Segment::stored);
        Ok(Self {
            file,
            section: Frames::read(file)?,
            found: Vec::new(),
            readers: loads.filter_map(reader).collect(),
        })
    }

    /// The input may register `.eh_frame` at start-up, so what either way finds counts.
    pub(super) fn find_in_input(mut self) -> Self {
        let entries = Header::read(self.file).map_or(Vec::new(), |header| header.entries);
        let listed = entries.par_iter().rev();
        let listed = listed.filter_map(|&(_, fde)| self.summary(fde));
        let mut found: Vec<_> = listed.filter(|fde| !fde.code.is_empty()).collect();
        found.extend(&self.section.fdes);
        found.par_sort_by_key(|fde| fde.code.start);
        found.dedup_by_key(|fde| fde.code.start);
        self.found = found;
        self
    }

    pub(super) fn find_in_output(mut self, input: &FrameIndex<'_>) -> Check<Self> {
        let old_header = Header::read(input.file);
        let Some(header) = Header::read(self.file) else {
            let segment = |file: &Elf<'_>| Some(file.segment(elf::PT_GNU_EH_FRAME)?.stored());
            if old_header.is_some() || segment(self.file) != segment(input.file) {
                return Err(Mismatch::general(
                    "PT_GNU_EH_FRAME does not lead to a table that the runtime can search",
                ));
            }
            // `check_reach` shows that the runtime finds none of these, so they are for debuggers.
            self.found.clone_from(&self.section.fdes);
            self.found.dedup_by_key(|fde| fde.code.start);
            return Ok(self);
        };
        let reject = |what| Err(Mismatch::in_output(header.address, what));
        if header.address.0 % 4 != 0 || !header.entries.is_sorted_by_key(|entry| entry.0) {
            return reject("the table in .eh_frame_hdr is misaligned or out of order");
        }
        if header.eh_frame != self.section.span.start
            && old_header.is_none_or(|old| old.eh_frame != header.eh_frame)
        {
            return reject(".eh_frame_hdr does not point at .eh_frame");
        }
        let summaries: Vec<_> = (header.entries.par_iter().rev())
            .map(|&(start, fde)| self.summary(fde).filter(|fde| fde.code.start == start))
            .collect();
        let mut found = Vec::with_capacity(summaries.len());
        for (summary, &(start, fde)) in summaries.into_iter().zip(header.entries.iter().rev()) {
            found.push(summary.ok_or_else(|| {
                let what = format!(".eh_frame_hdr points at {fde}, which is no FDE for this code");
                Mismatch::in_output(start, what)
            })?);
        }
        found.dedup_by_key(|fde| fde.code.start);
        found.retain(|fde| !fde.code.is_empty() || input.covering(fde.code.start).is_some());
        found.reverse();
        self.found = found;
        Ok(self)
    }

    pub(super) fn covering(&self, address: Addr) -> Option<&FdeRef> {
        find_containing(&self.found, address, |fde| fde.code).map(|index| &self.found[index])
    }

    pub(super) fn parse(&self, address: Addr) -> Option<(&Frames<'data>, Fde<'data>)> {
        let mut readers = self.readers.iter();
        let (_, frames) = readers.find(|(span, _)| span.contains(address))?;
        Some((frames, frames.fde_at(address).ok()?))
    }

    /// The runtime skips by the stated length, but debuggers insist that it is the LSDA pointer's.
    fn has_exact_augmentation(&self, address: Addr) -> bool {
        let size = |encoding: gimli::DwEhPe| match encoding.format() {
            gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => 4,
            _ => 8,
        };
        self.parse(address).is_some_and(|(_, fde)| {
            fde.cie().fde_address_encoding().is_none_or(|encoding| {
                // It follows the entry's length, its CIE, and the code's start and size.
                let stated = self.file.bytes_from(address).get(8 + 2 * size(encoding));
                stated.map(|&it| usize::from(it)) == Some(fde.cie().lsda_encoding().map_or(0, size))
            })
        })
    }

    fn summary(&self, address: Addr) -> Option<FdeRef> {
        let (frames, fde) = self.parse(address)?;
        Some(FdeRef {
            code: Span::sized(Addr(fde.initial_address()), fde.len()),
            address,
            lsda: frames.lsda_address(&fde),
        })
    }
}

/// Checks every FDE but for the rows of new code and of `hops`, which are sorted.
pub(super) fn check(
    files: &Files<'_>,
    (old, new): (&FrameIndex<'_>, &FrameIndex<'_>),
    hops: &[Addr],
    changes: &Changes,
) -> Check {
    let is_kept = |fde: &FdeRef| {
        let Some(now) = starting_at(&new.found, fde.code.start).first() else {
            return false;
        };
        // Folded functions have several FDEs, and the order of equal keys is nobody's promise.
        let twins = starting_at(&old.section.fdes, fde.code.start);
        now.address == fde.address
            || std::iter::chain([fde], twins).any(|fde| are_alike((old, fde), (new, now)))
    };
    if let Some(fde) = old.found.par_iter().find_first(|fde| !is_kept(fde)) {
        let what = "unmoved code no longer has the FDE that it had";
        return Err(Pair::same(fde.code.start).mismatch(what));
    }
    for (index, fde) in new.found.iter().enumerate() {
        let Span { start, end } = fde.code;
        if !starting_at(&old.found, start).is_empty() {
            continue;
        }
        let is_expected = if files.new_code.contains(start) {
            end <= files.new_code.end
        } else {
            old.covering(start).is_none() && !fde.code.select(hops, |hop| *hop).is_empty()
        };
        let next = new.found.get(index + 1);
        if !is_expected || next.is_some_and(|next| next.code.start < end) {
            let what = "a new FDE covers code that is not its own";
            return Err(Mismatch::in_output(start, what));
        }
    }
    let is_odd = |fde: &&FdeRef| {
        let before = starting_at(&old.found, fde.code.start);
        before.iter().all(|it| it.address != fde.address)
            && !new.has_exact_augmentation(fde.address)
    };
    if let Some(fde) = new.found.par_iter().find_first(is_odd) {
        let what = "an FDE misstates the length of its augmentation data";
        return Err(Mismatch::in_output(fde.code.start, what));
    }
    check_section(old, new)?;
    if Header::read(files.output).is_some() {
        changes.explain(old_header_space(files.input));
    }
    Ok(())
}

/// Where the input has no table, the runtime finds its entries only if the program registers them.
/// `is_named` tells whether the program names an address in a span.
pub(super) fn check_reach(files: &Files<'_>, is_named: impl Fn(Span) -> bool) -> Check {
    let has_table = |file: &Elf<'_>| file.segment(elf::PT_GNU_EH_FRAME).is_some();
    let is_found = files.input.dynamic_value(elf::DT_NEEDED).is_none()
        || (files.input.section(".eh_frame")).is_some_and(|it| is_named(it.span));
    match has_table(files.input) || files.new_code.is_empty() || has_table(files.output) == is_found
    {
        true => Ok(()),
        false => Err(Mismatch::general(
            "only one of the two files can be unwound at run time",
        )),
    }
}

/// The section must tell debuggers what the table tells the runtime.
fn check_section(old: &FrameIndex<'_>, new: &FrameIndex<'_>) -> Check {
    let is_stored = |fde: &&FdeRef| {
        let stored = starting_at(&new.section.fdes, fde.code.start);
        let was_missing = || {
            !starting_at(&old.found, fde.code.start).is_empty()
                && starting_at(&old.section.fdes, fde.code.start).is_empty()
        };
        let agrees = |it: &FdeRef| it.address == fde.address || are_alike((new, it), (new, fde));
        stored.iter().any(agrees) || was_missing()
    };
    let is_listed = |fde: &&FdeRef| !starting_at(&new.found, fde.code.start).is_empty();
    let odd = (new.found.par_iter().find_first(|fde| !is_stored(fde)))
        .or_else(|| new.section.fdes.par_iter().find_first(|it| !is_listed(it)));
    match odd {
        Some(fde) => Err(Mismatch::in_output(
            fde.code.start,
            ".eh_frame and the table in .eh_frame_hdr disagree about this code",
        )),
        None => Ok(()),
    }
}

fn starting_at(sorted: &[FdeRef], start: Addr) -> &[FdeRef] {
    Span::sized(start, 1).select(sorted, |fde| fde.code.start)
}

/// The input's `.eh_frame_hdr` and the gap behind it, which new FDEs may take.
fn old_header_space(input: &Elf<'_>) -> Span {
    let Some(header) = input.segment(elf::PT_GNU_EH_FRAME).map(Segment::stored) else {
        return Span::default();
    };
    let starts = stored_sections(input).map(|section| section.span.start);
    let next = starts.filter(|&start| start > header.start).min();
    Span::new(header.start, next.unwrap_or(header.end))
}

fn are_alike(a: (&FrameIndex<'_>, &FdeRef), b: (&FrameIndex<'_>, &FdeRef)) -> bool {
    let (Some((a_frames, a)), Some((b_frames, b))) =
        (a.0.parse(a.1.address), b.0.parse(b.1.address))
    else {
        return false;
    };
    let heading = |frames: &Frames<'_>, fde: &Fde<'_>| {
        let cie = fde.cie();
        let indirect = fde
            .lsda()
            .filter(|it| matches!(it, gimli::Pointer::Indirect(_)));
        (
            (fde.initial_address(), fde.len()),
            (frames.lsda_address(fde), indirect),
            (cie.personality(), cie.is_signal_trampoline()),
            (cie.code_alignment_factor(), cie.data_alignment_factor()),
            cie.return_address_register(),
        )
    };
    // Expressions are named by their offset, so they are compared as part of rows.
    let is_plain = |step: &Step<usize>| {
        !matches!(
            step,
            Step::DefCfaExpression { .. } | Step::Expression { .. } | Step::ValExpression { .. }
        )
    };
    let same_steps = || {
        let mut others = b_frames.steps(&b);
        let is_next = |step: gimli::Result<Step<usize>>| {
            step.as_ref().is_ok_and(is_plain) && Some(step) == others.next()
        };
        a_frames.steps(&a).all(is_next) && others.next().is_none()
    };
    heading(a_frames, &a) == heading(b_frames, &b)
        && (same_steps() || a_frames.rows(&a) == b_frames.rows(&b))
}
