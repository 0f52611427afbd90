//! Readers for a linked x86-64 ELF file and the tables in it. Nothing here judges code.

pub(crate) mod addr_map;
pub(crate) mod claims;
mod companion;
pub(crate) mod dwarf;
pub(crate) mod eh_frame;
mod file;
pub(crate) mod hash_tables;
mod headers;
pub(crate) mod lsda;
mod mapped;
pub(crate) mod relocations;
pub(crate) mod sframe;
mod split_unit;
pub(crate) mod symbols;
pub(crate) mod trace_points;

pub(crate) use companion::{DEBUG_LINK, find_debug_file};
pub(crate) use file::{Elf, Note};
pub(crate) use headers::{Section, Segment};
pub(crate) use mapped::{MappedFile, Stamp};

pub(crate) const LE: object::LittleEndian = object::LittleEndian;
/// The section that only an instrumented file has.
pub(crate) const COUNTERS_SECTION: &str = ".restitch.counters";
/// The compressed symbols that Fedora leaves in a stripped file.
pub(crate) const MINI_SYMBOLS: &str = ".gnu_debugdata";
pub(crate) const PAGE: u64 = 0x1000;

pub(crate) type FileHeader = object::elf::FileHeader64<object::LittleEndian>;
pub(crate) type Reader<'data> = gimli::EndianSlice<'data, gimli::LittleEndian>;

pub(crate) fn reader(bytes: &[u8]) -> Reader<'_> {
    Reader::new(bytes, gimli::LittleEndian)
}

/// Most values take a byte or two, for which `gimli`'s encoder and a copy are several times slower.
#[inline]
pub(crate) fn write_uleb(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn write_sleb(out: &mut Vec<u8>, value: i64) {
    out.extend_from_slice(gimli::leb128::write::Leb128::signed(value).bytes());
}
