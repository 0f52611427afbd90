//! A file's debug sections, decompressed for reading and compressed again in the same way.

use std::borrow::Cow;
use std::io::Write;

use object::elf;
use object::pod::bytes_of;
use object::{U32, U64};
use rayon::prelude::*;

use super::{Result, in_order};
use crate::backend::output::NonLoaded;
use crate::format::elf::{Elf, LE, Reader, Section, reader};

pub(super) struct Sections<'a>(Vec<(&'a Section<'a>, Cow<'a, [u8]>)>);

impl<'a> Sections<'a> {
    pub(super) fn load(file: &'a Elf<'a>) -> Result<Self> {
        let sections = file
            .sections
            .par_iter()
            .filter(|it| it.is_debug_information());
        in_order(sections.map(|section| Ok((section, file.contents(section)?)))).map(Self)
    }

    fn find(&self, name: &str) -> Option<&(&'a Section<'a>, Cow<'a, [u8]>)> {
        self.0.iter().find(|(section, _)| section.is_named(name))
    }

    /// Empty if the file has no such section.
    pub(super) fn get(&self, name: &str) -> &[u8] {
        self.find(name).map_or(&[], |(_, bytes)| bytes)
    }

    pub(super) fn dwarf(&self) -> gimli::Dwarf<Reader<'_>> {
        let Ok(dwarf) =
            gimli::Dwarf::load(|id| Ok::<_, std::convert::Infallible>(reader(self.get(id.name()))));
        dwarf
    }

    /// A section with new contents, stored like the old one, or if there is none like `.debug_info`.
    pub(super) fn replacement(&self, name: &str, bytes: Vec<u8>) -> NonLoaded {
        let Some((model, _)) = self.find(name).or(self.find(".debug_info")) else {
            return NonLoaded::new(name, bytes);
        };
        let size = bytes.len() as u64;
        if model.is_compressed_by_name() {
            return NonLoaded::new(
                &name.replacen('.', ".z", 1),
                zlib([b"ZLIB".as_slice(), &size.to_be_bytes()].concat(), &bytes),
            );
        }
        let Some(&old) = model.compression() else {
            return NonLoaded {
                flags: model.flags,
                entry_size: model.entry_size,
                alignment: model.alignment,
                ..NonLoaded::new(name, bytes)
            };
        };
        let header = elf::CompressionHeader64 {
            ch_size: U64::new(LE, size),
            ch_reserved: U32::default(),
            ..old
        };
        let mut stored = bytes_of(&header).to_vec();
        match old.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZSTD => ruzstd::encoding::compress(
                &*bytes,
                &mut stored,
                ruzstd::encoding::CompressionLevel::Fastest,
            ),
            _ => stored = zlib(stored, &bytes),
        }
        NonLoaded {
            flags: model.flags,
            entry_size: model.entry_size,
            alignment: 8,
            ..NonLoaded::new(name, stored)
        }
    }
}

fn zlib(header: Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(header, flate2::Compression::new(2));
    let written = encoder.write_all(bytes).and_then(|()| encoder.finish());
    written.expect("writing to memory cannot fail")
}
