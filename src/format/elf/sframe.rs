//! `.sframe`, versions 1 to 3: for each address, where the caller's frame and frame pointer are.
//!
//! A header is followed by an index of functions, sorted by address, and then by their rows.

use gimli::Reader as _;
use object::elf;

use super::{Elf, Reader, reader};
use crate::base::ids::{Addr, Span};

pub(crate) const SECTION_NAME: &str = ".sframe";
const MAGIC: u16 = 0xdee2;
const HEADER_SIZE: usize = 28;
pub(crate) const IS_SORTED: u8 = 1;
/// Addresses count from their own field, and not from the header.
const IS_FIELD_RELATIVE: u8 = 4;
/// The architecture, no fixed place for the frame pointer or the return address's, and no further header.
const X86_64: [u8; 4] = [3, 0, -8_i8 as u8, 0];

pub(crate) struct Table<'data> {
    pub(crate) version: u8,
    pub(crate) flags: u8,
    pub(crate) functions: Vec<Function<'data>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Function<'data> {
    pub(crate) code: Span,
    /// The first byte's low bits give the width of a row's offset. All else is 0 in a plain function.
    pub(crate) kind: [u8; 3],
    pub(crate) row_count: u32,
    pub(crate) rows: &'data [u8],
}

pub(crate) struct Row {
    /// From the function's start.
    pub(crate) offset: u64,
    /// Whether the CFA counts from `rsp`, and not from `rbp`.
    pub(crate) is_from_stack_pointer: bool,
    /// The CFA's offset, and then that of the saved `rbp` from the CFA, if it is saved.
    pub(crate) values: smallvec::SmallVec<[i64; 2]>,
}

impl<'data> Table<'data> {
    /// The table that `PT_GNU_SFRAME` leads to, if there is one that we can read.
    pub(crate) fn read(file: &Elf<'data>) -> Option<Self> {
        let address = file.segment(elf::PT_GNU_SFRAME)?.address;
        let section = file.section(SECTION_NAME)?;
        let is_meant = section.is_loaded() && section.span.start == address;
        is_meant.then(|| Self::parse(section.bytes, address).ok()?)?
    }

    fn parse(bytes: &'data [u8], address: Addr) -> gimli::Result<Option<Self>> {
        let whole = reader(bytes);
        let mut rest = whole;
        let (magic, version, flags) = (rest.read_u16()?, rest.read_u8()?, rest.read_u8()?);
        if magic != MAGIC || !(1..=3).contains(&version) || rest.split(4)?.slice() != X86_64 {
            return Ok(None);
        }
        let count = rest.read_u32()?;
        rest.skip(8)?;
        let (index_offset, rows_offset) = (rest.read_u32()?, rest.read_u32()?);
        let (mut index, mut all_rows) = (rest, rest);
        index.skip(index_offset as usize)?;
        all_rows.skip(rows_offset as usize)?;
        let (mut functions, mut unread) = (Vec::new(), all_rows.len());
        for _ in 0..count {
            let base = match flags & IS_FIELD_RELATIVE {
                0 => address,
                _ => address + index.offset_from(whole) as u64,
            };
            let start = match version {
                3 => index.read_i64()?,
                _ => index.read_i32()?.into(),
            };
            let code = Span::sized(base.offset(start), index.read_u32()?.into());
            let mut rows = all_rows;
            rows.skip(index.read_u32()? as usize)?;
            let (row_count, kind) = match version {
                1 => (index.read_u32()?, [index.read_u8()?, 0, 0]),
                2 => {
                    let (count, [kind, repeat, _, _]) = (index.read_u32()?, index.read_u8_array()?);
                    (count, [kind, 0, repeat])
                }
                _ => (rows.read_u16()?.into(), rows.read_u8_array()?),
            };
            let mut end = rows;
            (0..row_count).try_for_each(|_| read_row(&mut end, kind[0]).map(drop))?;
            let rows = &rows.slice()[..end.offset_from(rows)];
            // Functions that shared their rows could make a small table take any time to read.
            let Some(left) = unread.checked_sub(rows.len()) else {
                return Ok(None);
            };
            unread = left;
            functions.push(Function {
                code,
                kind,
                row_count,
                rows,
            });
        }
        Ok(Some(Self {
            version,
            flags,
            functions,
        }))
    }

    /// The table as it is stored at `address`. `None` if some code is too far from there.
    pub(crate) fn write(&self, address: u64) -> Option<Vec<u8>> {
        let (mut index, mut rows) = (Vec::new(), Vec::<u8>::new());
        for function in &self.functions {
            let base = match self.flags & IS_FIELD_RELATIVE {
                0 => address,
                _ => address + (HEADER_SIZE + index.len()) as u64,
            };
            let start = function.code.start.0.wrapping_sub(base) as i64;
            match self.version {
                3 => index.extend(start.to_le_bytes()),
                _ => index.extend(i32::try_from(start).ok()?.to_le_bytes()),
            }
            index.extend((function.code.size() as u32).to_le_bytes());
            index.extend((rows.len() as u32).to_le_bytes());
            let (count, [kind, _, repeat]) = (function.row_count.to_le_bytes(), function.kind);
            match self.version {
                1 => index.extend(count.into_iter().chain([kind])),
                2 => index.extend(count.into_iter().chain([kind, repeat, 0, 0])),
                _ => rows.extend(count[..2].iter().chain(&function.kind)),
            }
            rows.extend(function.rows);
        }
        let row_count = self.functions.iter().map(|it| it.row_count as usize).sum();
        let sizes = [self.functions.len(), row_count, rows.len(), 0, index.len()];
        let mut out = [
            &MAGIC.to_le_bytes()[..],
            &[self.version, self.flags],
            &X86_64,
        ]
        .concat();
        out.extend(sizes.into_iter().flat_map(|it| (it as u32).to_le_bytes()));
        Some([out, index, rows].concat())
    }
}

impl Function<'_> {
    pub(crate) fn read_rows(&self) -> impl Iterator<Item = Row> {
        let mut rest = reader(self.rows);
        (0..self.row_count).map_while(move |_| read_row(&mut rest, self.kind[0]).ok())
    }
}

fn read_row(input: &mut Reader<'_>, kind: u8) -> gimli::Result<Row> {
    let offset = input.read_uint(1 << (kind & 3))?;
    let shape = input.read_u8()?;
    let value = |_| match shape >> 5 & 3 {
        0 => input.read_i8().map(i64::from),
        1 => input.read_i16().map(i64::from),
        _ => input.read_i32().map(i64::from),
    };
    Ok(Row {
        offset,
        is_from_stack_pointer: shape & 1 == 1,
        values: (0..shape >> 1 & 15).map(value).collect::<Result<_, _>>()?,
    })
}
