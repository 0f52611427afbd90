//! One section of the output, before it has a place in the table.

use std::borrow::Cow;

use object::elf::{self, SectionFlags, SectionType};
use object::{LittleEndian, U32, U64};

use crate::base::ids::{FileOffset, OutAddr};
use crate::format::elf::{LE, Section};

/// A section that is written to the file but not loaded.
pub(crate) struct NonLoaded {
    pub(crate) name: String,
    pub(crate) kind: SectionType,
    pub(crate) flags: SectionFlags,
    pub(crate) alignment: u64,
    pub(crate) entry_size: u64,
    pub(crate) bytes: Vec<u8>,
}

/// Bytes of the input, and a section whose own bytes follow them. They can be tens of megabytes.
pub(super) type Extended<'a> = (&'a [u8], NonLoaded);

impl NonLoaded {
    pub(crate) fn new(name: &str, bytes: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            kind: elf::SHT_PROGBITS,
            flags: SectionFlags(0),
            alignment: 1,
            entry_size: 0,
            bytes,
        }
    }
}

#[derive(Default)]
pub(super) struct Header<'a> {
    pub(super) name: Cow<'a, [u8]>,
    pub(super) kind: SectionType,
    pub(super) flags: SectionFlags,
    pub(super) address: OutAddr,
    pub(super) offset: FileOffset,
    pub(super) size: u64,
    /// In the input's numbering until the table is finished.
    pub(super) link: u32,
    pub(super) info: u32,
    pub(super) alignment: u64,
    pub(super) entry_size: u64,
}

impl<'a> Header<'a> {
    pub(super) fn of(section: &Section<'a>) -> Self {
        Self {
            name: section.name.into(),
            kind: section.kind,
            flags: section.flags,
            address: section.span.start.unmoved(),
            offset: section.offset,
            size: section.span.size(),
            link: section.link,
            info: section.info,
            alignment: section.alignment,
            entry_size: section.entry_size,
        }
    }

    pub(super) fn non_loaded(section: &NonLoaded) -> Self {
        Self {
            name: section.name.clone().into_bytes().into(),
            kind: section.kind,
            flags: section.flags,
            size: section.bytes.len() as u64,
            alignment: section.alignment,
            entry_size: section.entry_size,
            ..Self::default()
        }
    }

    pub(super) fn to_raw(&self, name: u32) -> elf::SectionHeader64<LittleEndian> {
        elf::SectionHeader64 {
            sh_name: U32::new(LE, name),
            sh_type: U32::new(LE, self.kind),
            sh_flags: U64::new(LE, self.flags),
            sh_addr: U64::new(LE, self.address.0),
            sh_offset: U64::new(LE, self.offset.0),
            sh_size: U64::new(LE, self.size),
            sh_link: U32::new(LE, self.link),
            sh_info: U32::new(LE, self.info),
            sh_addralign: U64::new(LE, self.alignment),
            sh_entsize: U64::new(LE, self.entry_size),
        }
    }
}
