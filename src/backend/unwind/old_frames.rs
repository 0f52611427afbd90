//! Copying the old `.eh_frame` to a new address, with its relative pointers put right, and whether
//! the original is then spare.

use gimli::{DwEhPe, Reader as _, constants};
use object::elf;
use rustc_hash::FxHashMap;

use crate::backend::emit::BytesAt;
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::{PAGE, Reader, Section, reader, sframe};
use crate::recover::Program;

/// Offsets in the file change by whole pages, so less would gain nothing for sure.
const LEAST_ROOM: u64 = 2 * PAGE;

/// The old index and entries, up to the next section or the end of their segment, if only program
/// headers lead to them; else empty. A static program that registers its entries refers to them.
pub(crate) fn spare_room(program: &Program<'_>) -> Span {
    let (image, file) = (&program.image, program.image.file);
    let room = || {
        let (index, frames) = (file.section(".eh_frame_hdr")?, file.section(".eh_frame")?);
        let (index, frames) = (index.span, frames.span);
        let start = index.start.min(frames.start);
        let load = file.load_holding(Span::new(start, index.end.max(frames.end)))?;
        // GNU ld puts `.sframe` behind them, and that is made anew too.
        let is_remade = |it: &Section<'_>| {
            [index, frames].contains(&it.span)
                || it.is_named(sframe::SECTION_NAME) && sframe::Table::read(file).is_some()
        };
        let others = (file.sections.iter()).filter(|it| it.is_loaded() && !is_remade(it));
        let behind = others.map(|it| it.span.start).filter(|&it| it >= start);
        let room = Span::new(start, behind.fold(load.stored().end, Addr::min));
        let is_spare = room.size() >= LEAST_ROOM
            && index.end.max(frames.end) <= room.end
            && !load.flags.contains(elf::PF_W)
            && load.file_size == load.memory_size
            && load.address < start
            // The first page may have to take in what gives way to program headers.
            && file.loads()[0].address + PAGE <= start
            && file.segment(elf::PT_GNU_EH_FRAME)?.address == index.start;
        let is_used = || {
            let data = file.sections.iter().filter(|it| it.is_program_data());
            let mut data = data.filter(|_| file.is_fixed_address());
            let starts = [index.start, frames.start].map(|it| it.0.to_le_bytes());
            let operands = room.select(&program.survey.data_starts, |&it| it);
            !operands.iter().all(|&it| file.is_number_in_table(it))
                || (image.relocations.iter()).any(|it| room.contains(Addr(it.addend as u64)))
                || (image.dynamic_symbols.iter()).any(|it| room.contains(it.address))
                || data.any(|it| it.bytes.as_chunks().0.iter().any(|it| starts.contains(it)))
        };
        (is_spare && !is_used() && copy_is_possible(program)).then_some(room)
    };
    room().unwrap_or_default()
}

fn copy_is_possible(program: &Program<'_>) -> bool {
    let (image, span) = (&program.image, program.image.frames.span);
    // Entries behind a terminator are found through the index alone.
    let is_whole = (image.file.section(".eh_frame")).is_some_and(|it| it.span.end <= span.end + 8);
    is_whole && span.select(&image.relocations, |it| it.location).is_empty()
}

/// The copy has room for `more` bytes.
pub(super) fn copy(program: &Program<'_>, address: OutAddr, more: usize) -> Result<BytesAt> {
    let span = program.image.frames.span;
    let old = program.image.bytes(span);
    let unsupported =
        || Error::Unsupported(".eh_frame holds a pointer that cannot be moved".into());
    if !span
        .select(&program.image.relocations, |entry| entry.location)
        .is_empty()
    {
        return Err(unsupported());
    }
    let mut bytes = Vec::with_capacity(old.len() + more);
    bytes.extend(old);
    let shift = (address - span.start.unmoved()) as i64;
    for (offset, encoding) in pointers(old).map_err(Error::malformed(".eh_frame"))? {
        let field = &mut bytes[offset..offset + size_of(encoding).ok_or_else(unsupported)?];
        // A stored zero is a null pointer, whatever the encoding.
        if encoding.application() != constants::DW_EH_PE_pcrel
            || field.iter().all(|&byte| byte == 0)
        {
            continue;
        }
        if let Ok(narrow) = <[u8; 4]>::try_from(&*field) {
            let moved = i32::try_from(i64::from(i32::from_le_bytes(narrow)) - shift)
                .map_err(|_| unsupported())?;
            field.copy_from_slice(&moved.to_le_bytes());
        } else if let Ok(wide) = <[u8; 8]>::try_from(&*field) {
            field.copy_from_slice(&i64::from_le_bytes(wide).wrapping_sub(shift).to_le_bytes());
        }
    }
    Ok(BytesAt { address, bytes })
}

fn size_of(encoding: DwEhPe) -> Option<usize> {
    match encoding.format() {
        constants::DW_EH_PE_udata4 | constants::DW_EH_PE_sdata4 => Some(4),
        constants::DW_EH_PE_absptr | constants::DW_EH_PE_udata8 | constants::DW_EH_PE_sdata8 => {
            Some(8)
        }
        _ => None,
    }
}

/// How a CIE's FDEs encode their code address and their LSDA's.
#[derive(Clone, Copy)]
struct Encodings {
    code: DwEhPe,
    lsda: Option<DwEhPe>,
}

/// The offset and encoding of every pointer in the section. `gimli` gives only their values.
fn pointers(section: &[u8]) -> gimli::Result<Vec<(usize, DwEhPe)>> {
    let whole = reader(section);
    let mut found = Vec::new();
    let mut take = |input: &mut Reader<'_>, encoding| {
        found.push((input.offset_from(whole), encoding));
        input.skip(size_of(encoding).unwrap_or(0))
    };
    let mut cies = FxHashMap::default();
    let mut rest = whole;
    while !rest.is_empty() {
        let start = rest.offset_from(whole);
        let length = rest.read_u32()?;
        let mut entry = rest.split(length as usize)?;
        let distance_to_cie = entry.read_u32()? as usize;
        if distance_to_cie == 0 {
            cies.insert(start, read_cie(&mut entry, &mut take)?);
            continue;
        }
        let cie = cies.get(&(start + 4).wrapping_sub(distance_to_cie));
        let encodings: Encodings = *cie.ok_or(gimli::Error::UnknownAugmentation)?;
        take(&mut entry, encodings.code)?;
        if let Some(encoding) = encodings.lsda {
            entry.skip(size_of(encodings.code).unwrap_or(0))?;
            entry.skip_leb128()?;
            take(&mut entry, encoding)?;
        }
    }
    Ok(found)
}

fn read_cie<'data>(
    entry: &mut Reader<'data>,
    take: &mut impl FnMut(&mut Reader<'data>, DwEhPe) -> gimli::Result<()>,
) -> gimli::Result<Encodings> {
    let mut encodings = Encodings {
        code: constants::DW_EH_PE_absptr,
        lsda: None,
    };
    entry.read_u8()?;
    let augmentation = entry.read_null_terminated_slice()?;
    // Code alignment, data alignment, return address register.
    for _ in 0..3 {
        entry.skip_leb128()?;
    }
    for letter in augmentation.slice() {
        match letter {
            b'z' => entry.skip_leb128()?,
            b'L' => {
                encodings.lsda =
                    Some(DwEhPe(entry.read_u8()?)).filter(|encoding| !encoding.is_absent())
            }
            b'R' => encodings.code = DwEhPe(entry.read_u8()?),
            b'P' => {
                let encoding = DwEhPe(entry.read_u8()?);
                take(entry, encoding)?;
            }
            _ => {}
        }
    }
    Ok(encodings)
}
