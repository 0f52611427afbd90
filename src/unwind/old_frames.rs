//! Copying the old `.eh_frame` to a new address, with its relative pointers put right.

use gimli::{DwEhPe, Reader as _, constants};
use rustc_hash::FxHashMap;

use super::Placed;
use crate::elf::{Reader, reader};
use crate::error::{Error, Result};
use crate::ids::OutAddr;
use crate::recover::Program;

/// The copy has room for `more` bytes.
pub(super) fn copy(program: &Program<'_>, address: OutAddr, more: usize) -> Result<Placed> {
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
    Ok(Placed { address, bytes })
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
