//! Section and program headers as plain values.

use object::elf::{self, ProgramFlags, ProgramType, SectionFlags, SectionType};
use object::{LittleEndian, U32, U64};

use super::LE;
use crate::base::ids::{Addr, FileOffset, Span};

pub(super) type RawSection = elf::SectionHeader64<LittleEndian>;
pub(super) type RawSegment = elf::ProgramHeader64<LittleEndian>;

#[derive(Clone, Debug)]
pub(crate) struct Section<'data> {
    pub(crate) index: usize,
    pub(crate) name: &'data [u8],
    pub(crate) kind: SectionType,
    pub(crate) flags: SectionFlags,
    pub(crate) span: Span,
    pub(crate) offset: FileOffset,
    pub(crate) link: u32,
    pub(crate) info: u32,
    pub(crate) alignment: u64,
    pub(crate) entry_size: u64,
    /// The bytes as stored: maybe compressed, and empty for `SHT_NOBITS`.
    pub(crate) bytes: &'data [u8],
}

impl Section<'_> {
    pub(crate) fn is_loaded(&self) -> bool {
        self.flags.contains(elf::SHF_ALLOC)
    }

    pub(crate) fn is_code(&self) -> bool {
        self.flags.contains(elf::SHF_ALLOC | elf::SHF_EXECINSTR) && !self.bytes.is_empty()
    }

    /// Whether only debuggers read it.
    pub(crate) fn is_debug_information(&self) -> bool {
        let prefixes = [
            &b".debug_"[..],
            b".zdebug_",
            b".gdb_index",
            b".gnu_debugaltlink",
        ];
        !self.is_loaded() && prefixes.iter().any(|prefix| self.name.starts_with(prefix))
    }

    /// Whether it is `name`, or the compressed form of that.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.name == name.as_bytes()
            || self.is_compressed_by_name() && Some(&self.name[2..]) == name.as_bytes().get(1..)
    }

    /// GNU's older scheme: `.zdebug_info` holds "ZLIB", the size in big-endian order, and a stream.
    pub(crate) fn is_compressed_by_name(&self) -> bool {
        self.name.starts_with(b".zdebug_")
    }

    pub(crate) fn compression(&self) -> Option<&elf::CompressionHeader64<LittleEndian>> {
        let (header, _) = object::pod::from_bytes(self.bytes).ok()?;
        self.flags.contains(elf::SHF_COMPRESSED).then_some(header)
    }

    /// Whether it holds the program's own data, as opposed to code or tables for the runtime.
    pub(crate) fn is_program_data(&self) -> bool {
        let unwinding = [&b".eh_frame"[..], b".gcc_except_table"];
        self.is_loaded()
            && !self.is_code()
            && matches!(
                self.kind,
                elf::SHT_PROGBITS
                    | elf::SHT_INIT_ARRAY
                    | elf::SHT_FINI_ARRAY
                    | elf::SHT_PREINIT_ARRAY
            )
            && !unwinding.iter().any(|name| self.name.starts_with(name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) kind: ProgramType,
    pub(crate) flags: ProgramFlags,
    pub(crate) offset: FileOffset,
    pub(crate) address: Addr,
    pub(crate) physical_address: u64,
    pub(crate) file_size: u64,
    pub(crate) memory_size: u64,
    pub(crate) alignment: u64,
}

impl Segment {
    pub(super) fn read(raw: &RawSegment) -> Self {
        Self {
            kind: raw.p_type.get(LE),
            flags: raw.p_flags.get(LE),
            offset: FileOffset(raw.p_offset.get(LE)),
            address: Addr(raw.p_vaddr.get(LE)),
            physical_address: raw.p_paddr.get(LE),
            file_size: raw.p_filesz.get(LE),
            memory_size: raw.p_memsz.get(LE),
            alignment: raw.p_align.get(LE),
        }
    }

    pub(crate) fn to_raw(self) -> RawSegment {
        RawSegment {
            p_type: U32::new(LE, self.kind),
            p_flags: U32::new(LE, self.flags),
            p_offset: U64::new(LE, self.offset.0),
            p_vaddr: U64::new(LE, self.address.0),
            p_paddr: U64::new(LE, self.physical_address),
            p_filesz: U64::new(LE, self.file_size),
            p_memsz: U64::new(LE, self.memory_size),
            p_align: U64::new(LE, self.alignment),
        }
    }

    /// The addresses that the file gives bytes for.
    pub(crate) fn stored(&self) -> Span {
        Span::sized(self.address, self.file_size)
    }

    pub(crate) fn in_memory(&self) -> Span {
        Span::sized(self.address, self.memory_size)
    }
}
