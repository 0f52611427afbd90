//! `.debug_frame`: unwind rows for debuggers alone, in nearly the format of `.eh_frame`.
//!
//! The old entries stay, as they are still true of the old bodies. Each new part gets one more.

use gimli::{BaseAddresses, CieOrFde, Format, UnwindSection, X86_64};
use rayon::prelude::*;

use super::Result;
use super::buffer::Buffer;
use crate::backend::emit::{CodeMaps, Moved};
use crate::backend::unwind::{CIE_PROGRAM, DATA_ALIGNMENT, program_for};
use crate::base::ids::{Addr, Span};
use crate::format::elf::{Reader, eh_frame, reader, write_sleb};
use crate::plan::FunctionPlan;
use crate::recover::{Frame, Program};

type Fde<'a> = gimli::FrameDescriptionEntry<Reader<'a>>;

pub(super) fn update(
    old: &[u8],
    program: &Program<'_>,
    maps: &CodeMaps<'_, '_>,
    warnings: &mut Vec<String>,
) -> Result<Option<Vec<u8>>> {
    if old.is_empty() {
        return Ok(None);
    }
    let mut section = gimli::DebugFrame::from(reader(old));
    section.set_address_size(8);
    let bases = BaseAddresses::default();
    let (mut entries, mut fdes) = (section.entries(&bases), Vec::new());
    while let Some(entry) = entries.next()? {
        if let CieOrFde::Fde(partial) = entry {
            fdes.push(partial.parse(gimli::DebugFrame::cie_from_offset)?);
        }
    }
    fdes.sort_by_key(Fde::initial_address);

    let has_fde = |function: &Moved<'_, '_>| {
        let mut ranges = function.plan.graph.ranges.iter();
        ranges.any(|&range| !fdes_in(&fdes, range).is_empty())
    };
    let described = Vec::from_iter(maps.iter().filter(has_fde));
    let programs = described.par_iter().map(|function| {
        let frame = read_frame(&section, &fdes, function.plan)?;
        let program = |part| program_for(&frame, part, &function.plan.edits);
        Some(Vec::from_iter(function.code.parts.iter().map(program)))
    });
    let programs: Vec<_> = programs.collect();

    let mut out = Buffer {
        bytes: old.to_vec(),
        links: Vec::new(),
    };
    write_entry(&mut out, |out| {
        const ID_VERSION_AUGMENTATION_AND_CODE_ALIGNMENT: [u8; 7] =
            [0xff, 0xff, 0xff, 0xff, 1, 0, 1];
        out.bytes.extend(ID_VERSION_AUGMENTATION_AND_CODE_ALIGNMENT);
        write_sleb(&mut out.bytes, DATA_ALIGNMENT);
        out.bytes.push(X86_64::RA.0 as u8);
        out.bytes.extend(CIE_PROGRAM);
    })?;
    let mut lost = Vec::new();
    for (function, programs) in described.into_iter().zip(programs) {
        let graph = &function.plan.graph;
        lost.extend(
            (programs.is_none() && graph.frame.is_none()).then(|| program.name(graph.function)),
        );
        for ((address, part), program) in function.parts().zip(programs.into_iter().flatten()) {
            write_entry(&mut out, |out| {
                out.number(old.len() as u64, 4);
                out.number(address.0, 8);
                out.number(part.size.into(), 8);
                out.bytes.extend(program);
            })?;
        }
    }
    if let [first, ..] = lost.as_slice() {
        warnings.push(format!(
            ".debug_frame cannot describe the new code of {} functions, such as {first}; --skip leaves them in place",
            lost.len()
        ));
    }
    Ok(Some(out.bytes))
}

fn fdes_in<'a, 'data>(fdes: &'a [Fde<'data>], range: Span) -> &'a [Fde<'data>] {
    range.select(fdes, |fde| Addr(fde.initial_address()))
}

fn read_frame<'a>(
    section: &gimli::DebugFrame<Reader<'a>>,
    fdes: &[Fde<'a>],
    function: &FunctionPlan<'_>,
) -> Option<Frame<'a>> {
    let mut rows = Vec::new();
    for &range in &function.graph.ranges {
        let fde = fdes_in(fdes, range)
            .first()
            .filter(|fde| fde.initial_address() == range.start.0 && fde.len() >= range.size())?;
        rows.extend(eh_frame::rows_in(section, &BaseAddresses::default(), fde).ok()?);
    }
    Frame::of_rows(rows)
}

fn write_entry(out: &mut Buffer, contents: impl FnOnce(&mut Buffer)) -> Result<()> {
    let length = out.open(Format::Dwarf32);
    contents(out);
    let size = (out.bytes.len() - length.at).next_multiple_of(8);
    out.bytes.resize(length.at + size, gimli::DW_CFA_nop.0);
    out.close(length)
}
