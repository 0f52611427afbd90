//! `.gnu_debugdata`, which gives Fedora's stripped programs names for backtraces: an ELF file with
//! the symbols of the functions that are not exported, compressed with xz.

use std::io::Read;

use lzma_rust2::{XzOptions, XzReader, XzWriter};

use super::header::NonLoaded;
use super::headroom::Headroom;
use super::sections::SectionTable;
use super::{Contents, side_files, symbols};
use crate::format::elf::{Elf, MINI_SYMBOLS, Segment};

const LARGEST_FILE: u64 = 1 << 30;
const PRESET: u32 = 6;

/// `None` if the input's cannot be read.
pub(super) fn updated<'a>(
    contents: &Contents<'a, 'a>,
    table: &SectionTable<'a>,
    headroom: &Headroom,
    segments: &[Segment],
) -> Option<NonLoaded> {
    let (file, mut unpacked) = (contents.program.image.file, Vec::new());
    let packed = file.section(MINI_SYMBOLS)?.bytes;
    let reader = XzReader::new_mem_limit(packed, true, (LARGEST_FILE >> 10) as u32);
    reader.take(LARGEST_FILE).read_to_end(&mut unpacked).ok()?;
    let holder = Elf::parse_sections(&unpacked).ok()?;
    let symbols = symbols::of_other_file(contents, table, headroom, &holder)?;
    let new = side_files::symbols_only(file, segments, table.headers(), symbols);
    let mut writer = XzWriter::new(Vec::new(), XzOptions::with_preset(PRESET)).ok()?;
    new.write_to(&mut writer).ok()?;
    Some(NonLoaded::new(MINI_SYMBOLS, writer.finish().ok()?))
}
