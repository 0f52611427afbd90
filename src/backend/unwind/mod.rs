//! Unwind data for the new code: an FDE and an exception table for each part, and a new index.
//!
//! Old bodies still run, and debuggers read only one section named `.eh_frame`. So the new entries
//! follow a copy of the old ones, and the original is left out if it can be. Otherwise a few new
//! entries can take the old index's place right in front of it.

mod cfi;
mod entries;
mod lsda;
mod old_frames;
mod sframe;

use rayon::prelude::*;

use crate::backend::emit::{self, BytesAt, CodeMaps, FunctionCode, Placed};
use crate::base::error::Result;
use crate::base::ids::{Addr, OutAddr, Span};
use crate::plan::{FunctionPlan, PartRef};
use crate::recover::Program;
use entries::EntryWriter;

pub(crate) use cfi::{CIE_PROGRAM, DATA_ALIGNMENT, program_for};
pub(crate) use entries::NewFde;
pub(crate) use old_frames::spare_room;

const END_MARK: [u8; 4] = [0; 4];
const RELATIVE: u8 = gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0;

/// What a function's new FDEs say that depends on no address.
pub(crate) struct NewFrame {
    personality: Option<gimli::Pointer>,
    /// One for each part.
    programs: Vec<Vec<u8>>,
}

impl NewFrame {
    /// `None` for a function without unwind information.
    pub(crate) fn of(plan: &FunctionPlan<'_>, code: &FunctionCode) -> Option<Self> {
        let frame = plan.graph.frame.as_ref()?;
        let program = |part| program_for(frame, part, &plan.edits);
        Some(Self {
            personality: frame.personality,
            programs: code.parts.iter().map(program).collect(),
        })
    }
}

pub(crate) struct Unwinding {
    pub(crate) exception_tables: BytesAt,
    pub(crate) frames: BytesAt,
    /// Whether `frames` overwrites the old index and runs on into the old `.eh_frame`.
    pub(crate) extends_old_frames: bool,
    /// The old index and entries, if the output does without them.
    pub(crate) left_out: Span,
    /// The new `.sframe`, or empty.
    pub(crate) sframe: BytesAt,
    /// The new `.eh_frame_hdr`, which comes last.
    pub(crate) index: BytesAt,
}

impl Unwinding {
    /// Lays the data out behind the jump tables. `hops` are jumps that were put into old padding.
    pub(crate) fn build(
        program: &Program<'_>,
        maps: &CodeMaps<'_, '_>,
        frames: Vec<Option<NewFrame>>,
        hops: &[Span],
        left_out: Span,
    ) -> Result<Self> {
        let mut exception_tables = BytesAt::empty(maps.placed.tables_end.align_up(4));
        let tables = write_exception_tables(maps, &mut exception_tables)?;
        let fdes = describe(maps.placed, frames, tables);
        Self::index(program, fdes, hops, exception_tables, left_out)
    }

    /// Writes the entries and their index behind `exception_tables`.
    pub(crate) fn index(
        program: &Program<'_>,
        mut fdes: Vec<NewFde>,
        hops: &[Span],
        exception_tables: BytesAt,
        left_out: Span,
    ) -> Result<Self> {
        // A hop runs before its function has touched the stack, which is what a CIE starts from.
        fdes.extend(
            hops.iter()
                .map(|hop| NewFde::plain(hop.start.unmoved(), hop.size() as u32, [])),
        );

        let old = &program.image.frames;
        let mut free = exception_tables.end().align_up(8);
        let needed = EntryWriter::write_all(BytesAt::empty(free), &fdes)?
            .0
            .bytes
            .len() as u64;
        let extends_old_frames = left_out.is_empty() && room_before_frames(program) >= needed;
        let (frames, shift) = match extends_old_frames {
            true => (BytesAt::empty(old.span.start.unmoved() - needed), 0),
            false => (
                old_frames::copy(program, free, needed as usize + END_MARK.len())?,
                free - old.span.start.unmoved(),
            ),
        };
        let (mut frames, mut table) = EntryWriter::write_all(frames, &fdes)?;
        if !extends_old_frames {
            frames.bytes.extend(END_MARK);
            free = frames.end();
        }
        let new_fdes = table.iter().map(|it| it.1);
        let sframe = sframe::updated(program.image.file, &frames, new_fdes, free)?;
        table.extend(
            old.fdes
                .iter()
                .map(|fde| (fde.code.start.unmoved(), fde.address.unmoved() + shift)),
        );
        let index = write_index(sframe.end().align_up(4), frames.address, table)?;
        Ok(Self {
            exception_tables,
            frames,
            extends_old_frames,
            left_out,
            sframe,
            index,
        })
    }
}

/// Appends the parts' exception tables to `out`, and returns each part's address for its own.
pub(crate) fn write_exception_tables(
    maps: &CodeMaps<'_, '_>,
    out: &mut BytesAt,
) -> Result<Vec<Option<OutAddr>>> {
    let describe = |&PartRef { function, part }: &PartRef| {
        let moved = maps.get(function)?;
        lsda::describe(moved.plan, moved.code, &moved.code.parts[part])
    };
    let tables: Vec<_> = maps.placed.order.par_iter().map(describe).collect();
    (tables.into_iter())
        .map(|table| table.map(|table| table.write(out)).transpose())
        .collect()
}

/// An FDE for each part, given each function's frame and what [`write_exception_tables`] returned.
pub(crate) fn describe(
    placed: &Placed,
    mut frames: Vec<Option<NewFrame>>,
    tables: Vec<Option<OutAddr>>,
) -> Vec<NewFde> {
    let fde = |(&at, lsda): (&PartRef, _)| {
        let (frame, (start, part)) = (frames[at.function].as_mut()?, placed.part(at));
        Some(NewFde {
            start,
            size: part.size,
            personality: frame.personality,
            lsda,
            program: std::mem::take(&mut frame.programs[at.part]),
        })
    };
    placed.order.iter().zip(tables).filter_map(fde).collect()
}

/// How many bytes the old index leaves free right in front of `.eh_frame`.
fn room_before_frames(program: &Program<'_>) -> u64 {
    let (file, frames) = (program.image.file, program.image.frames.span);
    let Some(index) = file.section(".eh_frame_hdr") else {
        return 0;
    };
    let room = Span::new(index.span.start, frames.start);
    let is_adjacent = index.span.end <= frames.start
        && frames.start - index.span.end < 8
        && file.bytes(room).is_some();
    let is_used = !room
        .select(&program.survey.data_starts, |&start: &Addr| start)
        .is_empty();
    if is_adjacent && !is_used {
        room.size()
    } else {
        0
    }
}

/// `.eh_frame_hdr`: a pointer to `.eh_frame`, then each FDE's code and address, sorted.
fn write_index(
    address: OutAddr,
    frames: OutAddr,
    mut table: Vec<(OutAddr, OutAddr)>,
) -> Result<BytesAt> {
    const VERSION: u8 = 1;
    let from_index = gimli::DW_EH_PE_datarel.0 | gimli::DW_EH_PE_sdata4.0;
    let mut index = BytesAt::empty(address);
    index
        .bytes
        .extend([VERSION, RELATIVE, gimli::DW_EH_PE_udata4.0, from_index]);
    index.push_relative(frames)?;
    index.bytes.extend((table.len() as u32).to_le_bytes());
    index.bytes.reserve(8 * table.len());
    table.sort();
    for (code, fde) in table {
        for target in [code, fde] {
            index
                .bytes
                .extend(emit::distance(address, target)?.to_le_bytes());
        }
    }
    Ok(index)
}
