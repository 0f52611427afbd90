//! New CIEs and FDEs in `.eh_frame`'s format.

use gimli::{Pointer, X86_64};

use super::{CIE_PROGRAM, DATA_ALIGNMENT, RELATIVE};
use crate::backend::emit::BytesAt;
use crate::base::error::Result;
use crate::base::ids::OutAddr;
use crate::format::elf::write_sleb;

pub(crate) struct NewFde {
    pub(super) start: OutAddr,
    pub(super) size: u32,
    pub(super) personality: Option<Pointer>,
    pub(super) lsda: Option<OutAddr>,
    pub(super) program: Vec<u8>,
}

impl NewFde {
    /// For code that starts as a function does, and then at most moves the stack pointer: from each
    /// offset in `depths` on, so many bytes lie below the return address.
    pub(crate) fn plain(
        start: OutAddr,
        size: u32,
        depths: impl IntoIterator<Item = (u32, i32)>,
    ) -> Self {
        Self {
            start,
            size,
            personality: None,
            lsda: None,
            program: super::cfi::program_for_plain(depths),
        }
    }
}

/// A personality routine, and whether there is an exception table.
type CieKey = (Option<Pointer>, bool);

pub(super) struct EntryWriter {
    out: BytesAt,
    cies: Vec<(CieKey, OutAddr)>,
}

impl EntryWriter {
    /// Appends the entries to `out`. Also returns each FDE's code address and own address.
    pub(super) fn write_all(
        out: BytesAt,
        fdes: &[NewFde],
    ) -> Result<(BytesAt, Vec<(OutAddr, OutAddr)>)> {
        let mut writer = Self {
            out,
            cies: Vec::new(),
        };
        let table = fdes
            .iter()
            .map(|fde| Ok((fde.start, writer.fde(fde)?)))
            .collect::<Result<_>>()?;
        Ok((writer.out, table))
    }

    fn fde(&mut self, fde: &NewFde) -> Result<OutAddr> {
        let cie = self.cie((fde.personality, fde.lsda.is_some()))?;
        self.entry(|out| {
            out.bytes.extend(((out.end() - cie) as u32).to_le_bytes());
            out.push_relative(fde.start)?;
            out.bytes.extend(fde.size.to_le_bytes());
            out.bytes.push(if fde.lsda.is_some() { 4 } else { 0 });
            fde.lsda.map(|lsda| out.push_relative(lsda)).transpose()?;
            out.bytes.extend(&fde.program);
            Ok(())
        })
    }

    fn cie(&mut self, key @ (personality, has_lsda): CieKey) -> Result<OutAddr> {
        if let Some(&(_, address)) = self.cies.iter().find(|(other, _)| *other == key) {
            return Ok(address);
        }
        let address = self.entry(|out| {
            const ID_AND_VERSION: [u8; 5] = [0, 0, 0, 0, 1];
            const CODE_ALIGNMENT: u8 = 1;
            out.bytes.extend(ID_AND_VERSION);
            out.bytes.push(b'z');
            out.bytes.extend(personality.map(|_| b'P'));
            out.bytes.extend(has_lsda.then_some(b'L'));
            out.bytes.extend([b'R', 0, CODE_ALIGNMENT]);
            write_sleb(&mut out.bytes, DATA_ALIGNMENT);
            out.bytes.push(X86_64::RA.0 as u8);
            out.bytes
                .push(personality.map_or(0, |_| 5) + u8::from(has_lsda) + 1);
            if let Some(pointer) = personality {
                let is_indirect = matches!(pointer, Pointer::Indirect(_));
                out.bytes.push(
                    RELATIVE
                        | if is_indirect {
                            gimli::DW_EH_PE_indirect.0
                        } else {
                            0
                        },
                );
                out.push_relative(OutAddr(pointer.pointer()))?;
            }
            out.bytes.extend(has_lsda.then_some(RELATIVE));
            out.bytes.push(RELATIVE);
            out.bytes.extend(CIE_PROGRAM);
            Ok(())
        })?;
        self.cies.push((key, address));
        Ok(address)
    }

    /// Writes an entry's length, its contents and its padding, and returns its address.
    fn entry(&mut self, contents: impl FnOnce(&mut BytesAt) -> Result<()>) -> Result<OutAddr> {
        let (address, start) = (self.out.end(), self.out.bytes.len());
        self.out.bytes.extend([0; 4]);
        contents(&mut self.out)?;
        let size = (self.out.bytes.len() - start).next_multiple_of(4);
        self.out.bytes.resize(start + size, gimli::DW_CFA_nop.0);
        self.out.bytes[start..start + 4].copy_from_slice(&(size as u32 - 4).to_le_bytes());
        Ok(address)
    }
}
