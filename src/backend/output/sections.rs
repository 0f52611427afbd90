//! The section headers: the input's loaded sections, the new ones, then all that is not loaded.

use object::LittleEndian;
use object::elf::{self, SectionFlags};

use super::header::{Extended, Header, NonLoaded};
use super::headroom::{Headroom, SEGMENT_HEADER_SIZE};
use super::segments::Loads;
use super::{Contents, Output};
use crate::backend::emit::BytesAt;
use crate::base::error::{Error, Result};
use crate::base::ids::{FileOffset, OutAddr};
use crate::format::elf::{
    Elf, FileHeader, MINI_SYMBOLS, Section, addr_map, claims, relocations, sframe,
};
use crate::plan::{PartKind, PartRef};

/// Above this many parts, tools that list sections become slow.
const MAX_AUTOMATIC_CLUSTERS: usize = 4096;
/// Section numbers from 0xff00 on mean other things, and a few are needed for tables and DWARF.
const MAX_SECTIONS: usize = 0xff00 - 64;

/// How the new code is divided into ELF sections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SectionStyle {
    /// One for each cluster up to 4,096 parts; merged above that, and in `optimize`
    #[default]
    Auto,
    /// One for each cluster, named as Clang names them
    Cluster,
    /// One each for hot, exception and cold code
    Merged,
}

impl SectionStyle {
    pub(crate) fn merges(self, parts: usize) -> bool {
        self == Self::Merged || self == Self::Auto && parts > MAX_AUTOMATIC_CLUSTERS
    }
}

pub(super) struct SectionTable<'a> {
    headers: Vec<Header<'a>>,
    /// The new number of each of the input's sections that is kept.
    renumbered: Vec<Option<usize>>,
    /// The section of each part of each function.
    parts: Vec<Vec<usize>>,
}

pub(super) struct FinishedTable {
    pub(super) headers: Vec<elf::SectionHeader64<LittleEndian>>,
    pub(super) names_index: usize,
}

impl<'a> SectionTable<'a> {
    /// Numbers every section that a symbol can refer to.
    pub(super) fn new(
        contents: &Contents<'a, 'a>,
        headroom: &Headroom,
        loads: &Loads,
    ) -> Result<Self> {
        let offset_of = &|address| loads.offset_of(address);
        let file = contents.program.image.file;
        let mut table = Self {
            headers: vec![Header::default()],
            renumbered: vec![None; file.sections.len()],
            parts: (contents.placed.functions.iter())
                .map(|function| vec![0; function.addresses.len()])
                .collect(),
        };
        // `strip` would zero what no section holds.
        table
            .headers
            .extend(headroom.keeps_old_headers.then(|| old_headers(file, loads)));
        let loaded = (file.sections.iter().skip(1)).filter(|section| section.is_loaded());
        let mut moved: Vec<_> = (loaded.clone())
            .filter_map(|section| Some((headroom.moved(section.span.start)?, section)))
            .collect();
        // GNU strip renumbers sections unless `.dynsym` comes before its names, and its symbols then
        // lie in the wrong ones. So it is listed no later than those, wherever it is.
        let place = |it: &Section<'_>| {
            headroom
                .moved(it.span.start)
                .unwrap_or(it.span.start.unmoved())
        };
        for (address, symbols) in moved.iter_mut().filter(|it| it.1.kind == elf::SHT_DYNSYM) {
            let names = file.sections.get(symbols.link as usize).map(place);
            *address = names.map_or(*address, |it| OutAddr(it.0.saturating_sub(1)).min(*address));
        }
        moved.sort_by_key(|(address, _)| *address);
        let moved_header = |section: &Section<'a>| Header {
            size: headroom.size_of(section.span),
            ..loaded_header(section, place(section), loads)
        };
        let mut moved = moved.into_iter().peekable();
        let unwinding = contents.unwinding;
        let stays = |it: &&Section<'_>| {
            headroom.moved(it.span.start).is_none() && !unwinding.left_out.contains(it.span.start)
        };
        for section in loaded.filter(stays) {
            while let Some((_, moved)) = moved.next_if(|it| it.0 < section.span.start.unmoved()) {
                table.keep(moved, moved_header(moved));
            }
            let mut header = loaded_header(section, section.span.start.unmoved(), loads);
            match section.name {
                b".eh_frame" if unwinding.extends_old_frames => {
                    let added = unwinding.frames.bytes.len() as u64;
                    (header.address, header.offset, header.size) = (
                        header.address - added,
                        header.offset - added,
                        header.size + added,
                    );
                    header.alignment = 4;
                }
                b".eh_frame_hdr" if unwinding.extends_old_frames => continue,
                b".sframe" if unwinding.sframe.bytes.is_empty() => {}
                b".eh_frame" | b".eh_frame_hdr" | b".sframe" => {
                    header.name = [section.name, b".old"].concat().into();
                    header.kind = elf::SHT_PROGBITS;
                }
                _ => {}
            }
            table.keep(section, header);
        }
        let (before, behind) = additions(contents, loads).unzip();
        table.headers.extend(before.into_iter().flatten());
        table.add_code(contents, offset_of);
        table.headers.extend(behind);
        table.add_data(contents, offset_of);
        for (_, section) in moved {
            table.keep(section, moved_header(section));
        }
        for section in file
            .sections
            .iter()
            .skip(1)
            .filter(|section| is_carried_over(contents, section))
        {
            table.keep(section, Header::of(section));
        }
        if table.headers.len() > MAX_SECTIONS {
            return Err(Error::Unsupported(format!(
                "the output would have more than {MAX_SECTIONS} sections; use --sections merged"
            )));
        }
        Ok(table)
    }

    fn keep(&mut self, section: &Section<'_>, header: Header<'a>) {
        self.renumbered[section.index] = Some(self.headers.len());
        self.headers.push(header);
    }

    fn add_code(&mut self, contents: &Contents<'a, 'a>, offset_of: &dyn Fn(OutAddr) -> FileOffset) {
        let merges = contents.style.merges(contents.placed.order.len());
        let first = self.headers.len();
        for &placed in &contents.placed.order {
            let (address, part) = contents.placed.part(placed);
            let name = code_section_name(contents, placed, merges);
            match self.headers[first..]
                .last_mut()
                .filter(|last| merges && last.name == name.as_slice())
            {
                Some(last) => last.size = contents.placed.end_of(placed) - last.address,
                None => self.headers.push(Header {
                    name: name.into(),
                    kind: elf::SHT_PROGBITS,
                    flags: elf::SHF_ALLOC | elf::SHF_EXECINSTR,
                    address,
                    offset: offset_of(address),
                    size: part.size.into(),
                    alignment: part.alignment.into(),
                    ..Header::default()
                }),
            }
            self.parts[placed.function][placed.part] = self.headers.len() - 1;
        }
    }

    fn add_data(&mut self, contents: &Contents<'a, 'a>, offset_of: &dyn Fn(OutAddr) -> FileOffset) {
        let unwinding = contents.unwinding;
        let extent = |placed: &BytesAt| (placed.address, placed.bytes.len());
        let sections = [
            (".rodata.jump_tables", Some(extent(&contents.filled.tables))),
            (
                ".gcc_except_table.new",
                Some(extent(&unwinding.exception_tables)),
            ),
            (
                ".eh_frame",
                (!unwinding.extends_old_frames).then(|| extent(&unwinding.frames)),
            ),
            (sframe::SECTION_NAME, Some(extent(&unwinding.sframe))),
            (".eh_frame_hdr", Some(extent(&unwinding.index))),
        ];
        for (name, extent) in sections {
            if let Some((address, size @ 1..)) = extent {
                // Only newer linkers give it a type of its own.
                let model = (contents.program.image.file.section(name))
                    .filter(|_| name == sframe::SECTION_NAME);
                self.headers.push(Header {
                    name: name.as_bytes().into(),
                    kind: model.map_or(elf::SHT_PROGBITS, |it| it.kind),
                    flags: elf::SHF_ALLOC,
                    address,
                    offset: offset_of(address),
                    size: size as u64,
                    alignment: model.map_or(4, |_| 8),
                    ..Header::default()
                });
            }
        }
    }

    pub(super) fn headers(&self) -> &[Header<'a>] {
        &self.headers
    }

    pub(super) fn renumber(&self, old: usize) -> Option<usize> {
        *self.renumbered.get(old)?
    }

    pub(super) fn of_part(&self, part: PartRef) -> usize {
        self.parts[part.function][part.part]
    }

    /// Writes every section that is not loaded, `generated` among them, and encodes the headers.
    pub(super) fn finish(
        &mut self,
        contents: &Contents<'a, 'a>,
        non_loaded: &'a [NonLoaded],
        generated: Vec<Extended<'a>>,
        first_global: usize,
        output: &mut Output<'a>,
    ) -> FinishedTable {
        let file = contents.program.image.file;
        let mut is_used = vec![false; non_loaded.len()];
        for section in file.sections.iter().filter(|section| !section.is_loaded()) {
            let Some(index) = self.renumbered[section.index] else {
                continue;
            };
            let header = &mut self.headers[index];
            let mut bytes = section.bytes;
            if let Some(at) = non_loaded
                .iter()
                .position(|new| new.name.as_bytes() == section.name)
            {
                is_used[at] = true;
                (*header, bytes) = (Header::non_loaded(&non_loaded[at]), &non_loaded[at].bytes);
            }
            header.offset = output.push(bytes, header.alignment);
        }
        for (new, _) in non_loaded
            .iter()
            .zip(is_used)
            .filter(|(_, is_used)| !is_used)
        {
            self.headers.push(Header {
                offset: output.push(&new.bytes, new.alignment),
                ..Header::non_loaded(new)
            });
        }
        let first_generated = self.headers.len();
        for (old, new) in generated {
            let size = (old.len() + new.bytes.len()) as u64;
            if size > 0 {
                self.headers.push(Header {
                    offset: output.push(old, new.alignment),
                    size,
                    ..Header::non_loaded(&new)
                });
                output.push(new.bytes, 1);
            }
        }
        self.link(contents, first_generated, first_global);

        let names_index = self.headers.len();
        self.headers.push(Header {
            name: b".shstrtab".into(),
            kind: elf::SHT_STRTAB,
            alignment: 1,
            ..Header::default()
        });
        let mut names = Vec::new();
        let mut add_name = |header: &Header<'_>| {
            names.extend(header.name.iter().chain(&[0]));
            (names.len() - header.name.len() - 1) as u32
        };
        let name_offsets: Vec<u32> = self.headers.iter().map(&mut add_name).collect();
        self.headers[names_index].size = names.len() as u64;
        self.headers[names_index].offset = output.push(names, 1);
        let headers = self
            .headers
            .iter()
            .zip(name_offsets)
            .map(|(header, name)| header.to_raw(name));
        FinishedTable {
            headers: headers.collect(),
            names_index,
        }
    }

    /// Turns the headers' references to each other into the new numbers.
    fn link(&mut self, contents: &Contents<'a, 'a>, first_generated: usize, first_global: usize) {
        let file = contents.program.image.file;
        let symbols = self
            .headers
            .iter()
            .position(|header| header.kind == elf::SHT_SYMTAB);
        let text = self
            .headers
            .iter()
            .position(|header| header.name == b".text".as_slice());
        let text = text
            .or_else(|| self.parts.first().map(|parts| parts[0]))
            .unwrap_or(0);
        let renumber = |old: u32| match file.sections.get(old as usize) {
            Some(section) if section.kind == elf::SHT_SYMTAB => symbols.unwrap_or(0) as u32,
            Some(section) => self.renumbered[section.index].unwrap_or(0) as u32,
            None => 0,
        };
        for (index, header) in self.headers.iter_mut().enumerate() {
            header.link = match header.kind {
                elf::SHT_SYMTAB => index as u32 + 1,
                addr_map::SECTION_TYPE if index >= first_generated => text as u32,
                _ => renumber(header.link),
            };
            if header.kind == elf::SHT_SYMTAB {
                header.info = first_global as u32;
            } else if header.flags.contains(elf::SHF_INFO_LINK) || header.kind == elf::SHT_RELA {
                header.info = renumber(header.info);
            }
        }
    }
}

fn old_headers<'a>(file: &Elf<'_>, loads: &Loads) -> Header<'a> {
    let address = file.loads()[0].address.unmoved();
    Header {
        name: b".headers.old".into(),
        kind: elf::SHT_PROGBITS,
        flags: elf::SHF_ALLOC,
        address,
        offset: loads.offset_of(address),
        size: size_of::<FileHeader>() as u64 + file.segments.len() as u64 * SEGMENT_HEADER_SIZE,
        alignment: 8,
        ..Header::default()
    }
}

fn loaded_header<'a>(section: &Section<'a>, address: OutAddr, loads: &Loads) -> Header<'a> {
    let mut header = Header {
        address,
        offset: loads.offset_of(address),
        ..Header::of(section)
    };
    if section.kind == elf::SHT_NOBITS && !section.flags.contains(elf::SHF_TLS) {
        header.offset = loads.offset_near(address);
        // Zeros between two segments that were joined are now in the file.
        if loads.stores(section.span) {
            header.kind = elf::SHT_PROGBITS;
        }
    }
    header
}

/// The headers of an instrumented file's own sections: those before the parts, and the one behind.
fn additions<'a>(
    contents: &Contents<'_, '_>,
    loads: &Loads,
) -> Option<([Header<'a>; 2], Header<'a>)> {
    let (additions, placed) = (contents.additions?, contents.placed);
    let header = |name: &'static str, flags, address, end: OutAddr| Header {
        name: name.as_bytes().into(),
        kind: elf::SHT_PROGBITS,
        flags: elf::SHF_ALLOC | flags,
        address,
        offset: loads.offset_near(address),
        size: end - address,
        alignment: 1,
        ..Header::default()
    };
    let (first, _) = placed.part(*placed.order.first()?);
    let (name, start) = additions.zeroed;
    let access = match additions.is_writable {
        true => elf::SHF_WRITE,
        false => SectionFlags(0),
    };
    let zeroed = Header {
        kind: elf::SHT_NOBITS,
        ..header(name, access, start, placed.text_start)
    };
    let before = header(
        additions.before_parts,
        elf::SHF_EXECINSTR,
        placed.text_start,
        first,
    );
    let behind = header(
        additions.behind_parts,
        SectionFlags(0),
        placed.end_of(*placed.order.last()?),
        placed.text_end,
    );
    Some(([zeroed, before], behind))
}

/// Whether a section that is not loaded stays, as opposed to being dropped or made anew.
fn is_carried_over(contents: &Contents<'_, '_>, section: &Section<'_>) -> bool {
    let is_remade = matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_SYMTAB_SHNDX)
        || addr_map::is_map(section)
        || matches!(section.name, b".strtab" | b".shstrtab")
        || section.is_named(MINI_SYMBOLS)
        || claims::is_section(section);
    !section.is_loaded()
        && !is_remade
        && !relocations::is_link_time_table(section)
        && !contents.dropped.contains(&section.index)
}

fn code_section_name(contents: &Contents<'_, '_>, placed: PartRef, merges: bool) -> Vec<u8> {
    let function = &contents.placed.functions[placed.function].footprint;
    let name = contents.program.name(function.function);
    let kind = function.parts[placed.part].kind;
    let prefix = match kind {
        PartKind::Entry | PartKind::Cluster(_) => ".text.hot",
        PartKind::Exception => ".text.eh",
        PartKind::Cold => ".text.split",
    };
    let old = contents
        .program
        .image
        .code_section_at(function.old.start)
        .map_or(&[][..], |section| section.name);
    match kind {
        _ if merges => prefix.into(),
        // As in Clang, a `section` attribute names the parts too.
        _ if !old.starts_with(b".text") && !matches!(old, b".init" | b".fini") => old.into(),
        PartKind::Cluster(_) => format!("{prefix}.{name}.{name}{}", kind.suffix()).into(),
        _ => format!("{prefix}.{name}").into(),
    }
}
