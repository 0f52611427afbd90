//! The language-specific data area (LSDA), which tells a personality routine where to land.
//!
//! ```text
//! header:     encoding [landing-pad base], encoding [uleb offset to the type base],
//!             encoding, uleb length of the call sites
//! call sites: start, length, pad (0: none), uleb action (0: only clean up; else offset + 1)
//! actions:    sleb filter, sleb offset to the next action (0: none)
//! types:      fixed-size pointers, numbered from 1 backwards from the type base
//! specs:      after the type base, lists of uleb type numbers that end in 0
//! ```
//!
//! A filter above 0 catches that type, 0 cleans up, and `-n` is the exception specification at
//! offset `n - 1`. The filter reaches the landing pad in a register, so its value must be kept.
//! Throwing from an address that no call site covers terminates the program.

use std::collections::BTreeMap;

use gimli::{DwEhPe, Reader as _, constants};

use super::{Elf, Reader, reader};
use crate::base::ids::{Addr, Span};

/// Far above what compilers write; they stop a damaged table from looping or exhausting memory.
const MAX_ACTIONS_PER_SITE: usize = 4096;
/// Call sites share their actions, and specifications may overlap, so a small table can mean much.
const MAX_ENTRIES_PER_TABLE: usize = 1 << 22;
const MAX_TYPE_NUMBER: u64 = 1 << 16;
const SHORTEST_CALL_SITE: u64 = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lsda {
    pub(crate) call_sites: Vec<CallSite>,
    /// The types that the actions name, by number. Address 0 catches everything.
    pub(crate) types: BTreeMap<u64, Addr>,
    /// If it is indirect, `types` holds the addresses of pointers to the types.
    pub(crate) type_encoding: Option<DwEhPe>,
    /// Whether the fields of call sites have four bytes each, as older compilers wrote them.
    pub(crate) has_fixed_fields: bool,
    pub(crate) has_pad_base: bool,
    /// The type numbers of each exception specification, by its offset.
    pub(crate) specifications: BTreeMap<u64, Vec<u64>>,
    /// Whether the call sites end just where the header says.
    pub(crate) has_exact_length: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CallSite {
    pub(crate) span: Span,
    pub(crate) pad: Option<Addr>,
    pub(crate) filters: Vec<i64>,
}

#[derive(Debug, thiserror::Error)]
#[error("the exception table is damaged or uses an unknown encoding")]
pub(crate) struct BadLsda;

impl From<gimli::Error> for BadLsda {
    fn from(_: gimli::Error) -> Self {
        Self
    }
}

/// Reads the LSDA at `address`, for the FDE that covers `code`.
///
/// `next` is where the next LSDA starts. Clang's tables for a function's parts share their
/// actions, so the stated length of each runs over the tables that follow it.
pub(crate) fn read(
    file: &Elf<'_>,
    address: Addr,
    code: Span,
    next: Option<Addr>,
) -> Result<Lsda, BadLsda> {
    let mut input = Cursor::at(file, address);
    let base_encoding = input.encoding()?;
    let pad_base = match base_encoding {
        constants::DW_EH_PE_omit => code.start,
        encoding if encoding.is_indirect() => return Err(BadLsda),
        encoding => input.pointer(encoding)?,
    };
    let type_encoding = input.encoding()?;
    let type_base = match type_encoding {
        constants::DW_EH_PE_omit => None,
        _ => Some(input.uleb_target()?),
    };
    let site_encoding = input.encoding()?;
    let actions = input.uleb_target()?;

    let has_known_types = type_base.is_none()
        || matches!(
            type_encoding.application(),
            constants::DW_EH_PE_absptr | constants::DW_EH_PE_pcrel
        );
    // The runtime would add a base to the offsets of call sites that had one.
    if !has_known_types || site_encoding.format() != site_encoding {
        return Err(BadLsda);
    }

    let mut lsda = Lsda {
        type_encoding: type_base.map(|_| type_encoding),
        has_fixed_fields: site_encoding == constants::DW_EH_PE_udata4,
        has_pad_base: base_encoding != constants::DW_EH_PE_omit,
        ..Lsda::default()
    };
    // Whatever is too short for a call site is alignment.
    let end = next.map_or(actions, |next| actions.min(next));
    // A linker drops the FDE of an empty part but not its table, which repeats our header.
    let is_next_header = |at: Addr| {
        let mut header = Cursor::at(file, at + at.0.wrapping_neg() % 4);
        base_encoding != constants::DW_EH_PE_omit
            && header.encoding().is_ok_and(|it| it == base_encoding)
            && header.pointer(base_encoding).is_ok_and(|it| it == pad_base)
    };
    let mut entries = 0;
    while input.address() + SHORTEST_CALL_SITE <= end && !is_next_header(input.address()) {
        let start = code.start + input.value(site_encoding)?;
        let span = Span::sized(start, input.value(site_encoding)?);
        let pad = input.value(site_encoding)?;
        let action = input.bytes.read_uleb128()?;
        let filters = match pad == 0 || action == 0 {
            true => Vec::new(),
            false => read_filters(file, actions + (action - 1))?,
        };
        entries += filters.len();
        let last = lsda.call_sites.last();
        if entries > MAX_ENTRIES_PER_TABLE || last.is_some_and(|last| start < last.span.end) {
            return Err(BadLsda);
        }
        lsda.call_sites.push(CallSite {
            span,
            pad: (pad != 0).then(|| pad_base + pad),
            filters,
        });
    }
    lsda.has_exact_length = input.address() == actions;
    lsda.read_types(file, type_base, type_encoding)?;
    Ok(lsda)
}

fn read_filters(file: &Elf<'_>, first: Addr) -> Result<Vec<i64>, BadLsda> {
    let mut filters = Vec::new();
    let mut input = Cursor::at(file, first);
    while filters.len() < MAX_ACTIONS_PER_SITE {
        filters.push(input.bytes.read_sleb128()?);
        let link = input.address();
        match input.bytes.read_sleb128()? {
            0 => return Ok(filters),
            offset => input = Cursor::at(file, link.offset(offset)),
        }
    }
    Err(BadLsda)
}

impl Lsda {
    fn read_types(
        &mut self,
        file: &Elf<'_>,
        base: Option<Addr>,
        encoding: DwEhPe,
    ) -> Result<(), BadLsda> {
        let mut numbers = Vec::new();
        for &filter in self.call_sites.iter().flat_map(|site| &site.filters) {
            if filter > 0 {
                numbers.push(filter as u64);
            } else if filter < 0 {
                let offset = filter.unsigned_abs() - 1;
                if self.specifications.contains_key(&offset) {
                    continue;
                }
                if offset > MAX_TYPE_NUMBER || numbers.len() > MAX_ENTRIES_PER_TABLE {
                    return Err(BadLsda);
                }
                let list = read_specification(file, base.ok_or(BadLsda)? + offset)?;
                numbers.extend(&list);
                self.specifications.insert(offset, list);
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        for number in numbers {
            let size = match encoding.format() {
                _ if number > MAX_TYPE_NUMBER => return Err(BadLsda),
                constants::DW_EH_PE_udata4 | constants::DW_EH_PE_sdata4 => 4,
                constants::DW_EH_PE_absptr
                | constants::DW_EH_PE_udata8
                | constants::DW_EH_PE_sdata8 => 8,
                _ => return Err(BadLsda),
            };
            let mut entry = Cursor::at(file, base.ok_or(BadLsda)? - number * size);
            self.types.insert(number, entry.pointer(encoding)?);
        }
        Ok(())
    }
}

fn read_specification(file: &Elf<'_>, address: Addr) -> Result<Vec<u64>, BadLsda> {
    let mut input = Cursor::at(file, address);
    let mut list = Vec::new();
    while list.len() < MAX_ACTIONS_PER_SITE {
        match input.bytes.read_uleb128()? {
            0 => return Ok(list),
            number => list.push(number),
        }
    }
    Err(BadLsda)
}

/// A reader that knows its address, which relative pointers count from.
struct Cursor<'data> {
    bytes: Reader<'data>,
    end: Addr,
    fixed_address: bool,
}

impl<'data> Cursor<'data> {
    fn at(file: &Elf<'data>, address: Addr) -> Self {
        let bytes = file.bytes_from(address);
        Self {
            bytes: reader(bytes),
            end: address + bytes.len() as u64,
            fixed_address: file.is_fixed_address(),
        }
    }

    fn address(&self) -> Addr {
        self.end - self.bytes.len() as u64
    }

    fn encoding(&mut self) -> Result<DwEhPe, BadLsda> {
        Ok(DwEhPe(self.bytes.read_u8()?))
    }

    /// Reads an offset that counts from its own end.
    fn uleb_target(&mut self) -> Result<Addr, BadLsda> {
        let offset = self.bytes.read_uleb128()?;
        Ok(self.address() + offset)
    }

    fn value(&mut self, encoding: DwEhPe) -> Result<u64, BadLsda> {
        Ok(match encoding.format() {
            constants::DW_EH_PE_uleb128 => self.bytes.read_uleb128()?,
            constants::DW_EH_PE_sleb128 => self.bytes.read_sleb128()? as u64,
            constants::DW_EH_PE_udata2 => self.bytes.read_u16()?.into(),
            constants::DW_EH_PE_sdata2 => self.bytes.read_i16()? as u64,
            constants::DW_EH_PE_udata4 => self.bytes.read_u32()?.into(),
            constants::DW_EH_PE_sdata4 => self.bytes.read_i32()? as u64,
            constants::DW_EH_PE_absptr
            | constants::DW_EH_PE_udata8
            | constants::DW_EH_PE_sdata8 => self.bytes.read_u64()?,
            _ => return Err(BadLsda),
        })
    }

    fn pointer(&mut self, encoding: DwEhPe) -> Result<Addr, BadLsda> {
        let here = self.address();
        match (encoding.application(), self.value(encoding)?) {
            (constants::DW_EH_PE_pcrel, 0) => Ok(Addr(0)),
            (constants::DW_EH_PE_pcrel, value) => Ok(here + value),
            // Anywhere else the real value would come from a relocation.
            (constants::DW_EH_PE_absptr, value) if self.fixed_address => Ok(Addr(value)),
            _ => Err(BadLsda),
        }
    }
}
