//! A new `.sframe`: the input's functions, and what the new FDEs say in its simpler terms.

use gimli::X86_64;

use crate::backend::emit::BytesAt;
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::Elf;
use crate::format::elf::eh_frame::{Cfa, Frames, Row, Rule};
use crate::format::elf::sframe::{Function, IS_SORTED, Table};

/// Empty if the input has no table that we can read. `fdes` are the addresses of the new ones in `frames`.
pub(super) fn updated(
    file: &Elf<'_>,
    frames: &BytesAt,
    fdes: impl Iterator<Item = OutAddr>,
    free: OutAddr,
) -> Result<BytesAt> {
    let Some(mut table) = Table::read(file) else {
        return Ok(BytesAt::empty(free));
    };
    let frames = Frames::unindexed(Addr(frames.address.0), &frames.bytes);
    let added = Vec::from_iter(fdes.filter_map(|it| translate(&frames, Addr(it.0))));
    table.functions.extend(added.iter().map(|it| Function {
        code: it.code,
        kind: [it.width, 0, 0],
        row_count: it.row_count.into(),
        rows: &it.rows,
    }));
    table.functions.sort_by_key(|it| it.code.start);
    table.flags |= IS_SORTED;
    let address = free.align_up(8);
    let too_far = || Error::Unsupported(".sframe lists code that is more than 2 GiB away".into());
    let bytes = table.write(address.0).ok_or_else(too_far)?;
    Ok(BytesAt { address, bytes })
}

struct Translated {
    code: Span,
    /// A row's offset has 2 to this power bytes.
    width: u8,
    row_count: u16,
    rows: Vec<u8>,
}

/// `None` for what the format cannot say, which the assembler leaves out too.
fn translate(frames: &Frames<'_>, address: Addr) -> Option<Translated> {
    let fde = frames.fde_at(address).ok().filter(|it| it.len() > 0)?;
    let code = Span::sized(Addr(fde.initial_address()), fde.len());
    let width = u8::from(fde.len() > 0xff) + u8::from(fde.len() > 0xffff);
    let (mut rows, mut row_count, mut last) = (Vec::new(), 0_u16, Vec::new());
    for (start, row) in frames.rows(&fde).ok()? {
        let encoded = encode(&row)?;
        if encoded != last {
            rows.extend(&(start - code.start).to_le_bytes()[..1 << width]);
            rows.extend(&encoded);
            (row_count, last) = (row_count.checked_add(1)?, encoded);
        }
    }
    Some(Translated {
        code,
        width,
        row_count,
        rows,
    })
}

fn encode(row: &Row<'_>) -> Option<Vec<u8>> {
    let rule = |register| Some(row.rules.iter().find(|it| it.0 == register)?.1);
    let Cfa::Offset(base @ (X86_64::RSP | X86_64::RBP), cfa) = row.cfa else {
        return None;
    };
    let values = match (rule(X86_64::RA)?, rule(X86_64::RSP), rule(X86_64::RBP)) {
        (Rule::Offset(-8), None, Some(Rule::Offset(saved))) => vec![cfa, saved],
        (Rule::Offset(-8), None, None | Some(Rule::SameValue)) => vec![cfa],
        _ => return None,
    };
    let fits = |width: &u8| {
        let limit = 1 << ((8 << width) - 1);
        values.iter().all(|it| (-limit..limit).contains(it))
    };
    let width = (0..3).find(fits)?;
    let mut out = vec![u8::from(base == X86_64::RSP) | (values.len() as u8) << 1 | width << 5];
    for value in values {
        out.extend(&value.to_le_bytes()[..1 << width]);
    }
    Some(out)
}
