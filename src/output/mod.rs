//! The output file.
//!
//! ```text
//! [a new first page]   only where a fixed-address file needs room for program headers
//! the input's loaded bytes, patched
//! new code             one segment
//! new read-only data   one segment: jump tables, unwind data, sections displaced by the headers
//! sections that are not loaded, and the section headers
//! ```

mod access;
mod address_map;
mod header;
mod headroom;
mod huge_pages;
mod old_bytes;
mod overlay;
mod sections;
mod side_files;
mod staged;
mod symbols;
mod trace_points;

use std::borrow::Cow;
use std::io::{self, Seek, Write};

use object::elf::{self, ProgramFlags};
use object::pod::{bytes_of, bytes_of_slice};

pub(crate) use access::Access;
pub(crate) use address_map::NewRecord;
pub(crate) use header::NonLoaded;
pub(crate) use huge_pages::first_address_for_huge_pages;
pub use sections::SectionStyle;
pub(crate) use side_files::{debug_link, relocatable};
pub(crate) use staged::{Staged, Staging, destination, real_place, require_folder};
pub(crate) use trace_points::moved_trace_points;

use crate::elf::{Elf, FileHeader, LE, PAGE, Segment, claims};
use crate::emit::Code;
use crate::error::Result;
use crate::ids::{Addr, FileOffset, OutAddr};
use crate::plan::Plan;
use crate::recover::Program;
use crate::redirect::Redirects;
use crate::unwind::{Placed, Unwinding};
use headroom::Headroom;
use huge_pages::{Gap, HUGE_PAGE};
use old_bytes::OldBytes;
use overlay::Overlay;
use sections::SectionTable;

/// What the earlier phases made.
pub(crate) struct Contents<'a, 'data> {
    pub(crate) program: &'a Program<'data>,
    pub(crate) plan: &'a Plan<'data>,
    pub(crate) code: &'a Code,
    pub(crate) redirects: &'a Redirects,
    pub(crate) unwinding: &'a Unwinding,
    pub(crate) text: &'a [u8],
    pub(crate) tables: &'a [u8],
    /// One for each of the plan's functions, or none if the address map is to leave them out.
    pub(crate) records: &'a [NewRecord],
    pub(crate) style: SectionStyle,
    /// The input's sections to leave out, by index. None of them may be loaded.
    pub(crate) dropped: &'a [usize],
    pub(crate) additions: Option<Additions>,
    /// If so, the code starts at [`first_address_for_huge_pages`].
    pub(crate) suits_huge_pages: bool,
}

/// The sections that only an instrumented file has, by name.
#[derive(Clone, Copy)]
pub(crate) struct Additions {
    /// Writable zeros, in a segment of their own from this address up to the text.
    pub(crate) zeroed: (&'static str, OutAddr),
    /// What the text holds before the first part, and behind the last.
    pub(crate) before_parts: &'static str,
    pub(crate) behind_parts: &'static str,
}

/// A finished file, in pieces, so that large sections are never copied.
#[derive(Default)]
pub(crate) struct Output<'a> {
    /// In file order. The holes between them are zeros.
    chunks: Vec<(FileOffset, Cow<'a, [u8]>)>,
    /// Changes to the chunks.
    overlay: Overlay,
    /// The size of the file header and the program headers.
    headers_size: usize,
    /// The symbol table, if it is to stay in a debug file as the input's did.
    detached_symbols: Option<symbols::SymbolTable<'a>>,
    /// Things to tell the user.
    pub(crate) notes: Vec<String>,
}

/// The first address above everything that the input loads.
pub(crate) fn first_free_address(file: &Elf<'_>) -> OutAddr {
    let end = file.loads().last().map(|load| load.in_memory().end);
    end.unwrap_or_default().unmoved().align_up(PAGE)
}

/// The part of a file that is loaded, which can be written while the rest is being made. Only its
/// headers are still to come.
pub(crate) struct Loaded<'a> {
    pub(crate) output: Output<'a>,
    table: SectionTable<'a>,
    headroom: Headroom,
    segments: Vec<Segment>,
}

/// The sections that every output gets anew, none of which is loaded.
pub(crate) struct Generated<'a> {
    sections: Vec<header::Extended<'a>>,
    symbols: symbols::SymbolTable<'a>,
}

/// All the steps, for a file that gets no other sections.
pub(crate) fn assemble<'a>(contents: &Contents<'a, 'a>) -> Result<Output<'a>> {
    let loaded = assemble_loaded(contents)?;
    let generated = loaded.generate(contents);
    Ok(loaded.finish(contents, generated, &[]))
}

pub(crate) fn assemble_loaded<'a>(contents: &Contents<'a, 'a>) -> Result<Loaded<'a>> {
    let &Contents {
        program,
        code,
        unwinding,
        ..
    } = contents;
    let file = program.image.file;
    let added_headers = 2
        + usize::from(file.segment(elf::PT_GNU_EH_FRAME).is_none())
        + usize::from(contents.additions.is_some());
    let mut headroom = Headroom::make(
        program,
        file.segments.len() + added_headers,
        unwinding.index.end(),
    )?;
    let (mut text_offset, mut text_alignment) = (text_offset(file, headroom.shift), PAGE);
    if contents.suits_huge_pages {
        headroom.gap = Gap::before_old_code(file, headroom.shift).unwrap_or_default();
        let least = text_offset + headroom.gap.size;
        text_offset = FileOffset(huge_pages::next_alike(least.0, code.text_start.0));
        text_alignment = HUGE_PAGE;
    }
    let mut old = OldBytes::patched(contents, &headroom)?;

    let offset_of = |address: OutAddr| text_offset + (address - code.text_start);
    let table = SectionTable::new(contents, &headroom, &offset_of)?;
    symbols::update_dynamic(contents, &table, &headroom, &mut old)?;
    let displaced = headroom.displace(file, &mut old)?;
    let data = read_only_data(contents, displaced);
    let data_size = (data.last()).map_or(0, |(at, bytes)| {
        (*at - code.tables_start) as usize + bytes.len()
    });

    let new_load = |address: OutAddr, size: usize, flags: ProgramFlags| Segment {
        kind: elf::PT_LOAD,
        flags,
        offset: offset_of(address),
        address: Addr(address.0),
        physical_address: address.0,
        file_size: size as u64,
        memory_size: size as u64,
        alignment: PAGE,
    };
    let index = Segment {
        kind: elf::PT_GNU_EH_FRAME,
        alignment: 4,
        ..new_load(
            unwinding.index.address,
            unwinding.index.bytes.len(),
            elf::PF_R,
        )
    };
    let mut new_loads = vec![
        Segment {
            alignment: text_alignment,
            ..new_load(code.text_start, contents.text.len(), elf::PF_R | elf::PF_X)
        },
        new_load(code.tables_start, data_size, elf::PF_R),
    ];
    if let Some(Additions {
        zeroed: (_, start), ..
    }) = contents.additions
    {
        let zeroed = Segment {
            offset: text_offset,
            memory_size: code.text_start - start,
            ..new_load(start, 0, elf::PF_R | elf::PF_W)
        };
        new_loads.insert(0, zeroed);
    }
    new_loads.retain(|load| load.memory_size > 0);
    let segments = headroom.segments(file, &new_loads, index, &offset_of);

    let mut output = Output {
        overlay: old.overlay,
        ..Output::default()
    };
    output.push_at(FileOffset(0), vec![0; headroom.shift as usize]);
    let (before_gap, behind_gap) = old.bytes.split_at(headroom.gap.at.0 as usize);
    output.push_at(output.end(), before_gap);
    output.push_at(headroom.place(headroom.gap.at), behind_gap);
    output.push_at(text_offset, contents.text);
    for (address, bytes) in data {
        output.push_at(offset_of(address), bytes);
    }
    Ok(Loaded {
        output,
        table,
        headroom,
        segments,
    })
}

impl<'a> Loaded<'a> {
    pub(crate) fn generate(&self, contents: &Contents<'a, 'a>) -> Generated<'a> {
        let claims = NonLoaded::new(
            claims::SECTION_NAME,
            claims::write(&contents.redirects.claims),
        );
        let (map, symbols) = rayon::join(
            || address_map::updated(contents),
            || symbols::updated(contents, &self.table, &self.headroom),
        );
        Generated {
            sections: vec![(&[], claims), (&[], map)],
            symbols,
        }
    }

    /// `non_loaded` replace the input's sections of the same name, or are added.
    pub(crate) fn finish(
        self,
        contents: &Contents<'a, 'a>,
        Generated {
            mut sections,
            symbols,
        }: Generated<'a>,
        non_loaded: &'a [NonLoaded],
    ) -> Output<'a> {
        let (file, mut output, mut table) = (contents.program.image.file, self.output, self.table);
        let segments = self.segments;
        let first_global = symbols.first_global;
        match file.symbols_holder() {
            Some(_) => output.detached_symbols = Some(symbols),
            None => sections.extend(symbols.sections),
        }
        let section_headers =
            table.finish(contents, non_loaded, sections, first_global, &mut output);
        let headers_offset = output.push(bytes_of_slice(&section_headers.headers).to_vec(), 8);
        keep_trailing_data(file, &mut output);

        let mut header = *file.header;
        header.e_phoff.set(LE, size_of::<FileHeader>() as u64);
        header.e_phnum.set(LE, segments.len() as u16);
        header.e_shoff.set(LE, headers_offset.0);
        header.e_shnum.set(LE, section_headers.headers.len() as u16);
        header
            .e_shstrndx
            .set(LE, elf::SymbolSection(section_headers.names_index as u16));
        let raw_segments: Vec<_> = segments.into_iter().map(Segment::to_raw).collect();
        let headers = [bytes_of(&header), bytes_of_slice(&raw_segments)].concat();
        output.overlay.write(FileOffset(0), &headers);
        output.headers_size = headers.len();
        output
    }
}

/// `perf` finds symbols by their place in the file, and puts those of `.bss` behind the stored
/// bytes. New code that lay there would go by their names, so it starts further on.
fn text_offset(file: &Elf<'_>, shift: u64) -> FileOffset {
    const LEAST_LIMIT: u64 = 4 << 20;
    let stored = loaded_size(file);
    let ends = file
        .loads()
        .iter()
        .map(|load| load.offset.0.saturating_add(load.memory_size));
    let end = ends
        .filter(|&end| end <= stored + stored.max(LEAST_LIMIT))
        .fold(stored, u64::max);
    FileOffset((shift + end).next_multiple_of(PAGE))
}

/// In the order of their addresses.
fn read_only_data<'a>(
    contents: &Contents<'a, '_>,
    displaced: Placed,
) -> Vec<(OutAddr, Cow<'a, [u8]>)> {
    let unwinding = contents.unwinding;
    let frames = (!unwinding.extends_old_frames).then_some(&unwinding.frames);
    let for_unwinding = [&unwinding.exception_tables].into_iter().chain(frames);
    let for_unwinding = for_unwinding.chain([&unwinding.index]);
    std::iter::once((contents.code.tables_start, contents.tables.into()))
        .chain(for_unwinding.map(|it| (it.address, it.bytes.as_slice().into())))
        .chain([(displaced.address, displaced.bytes.into())])
        .filter(|(_, bytes): &(_, Cow<'_, [u8]>)| !bytes.is_empty())
        .collect()
}

/// Installers and bundlers append data that no header mentions.
fn keep_trailing_data<'a>(file: &Elf<'a>, output: &mut Output<'a>) {
    let headers_end = file.header.e_shoff.get(LE)
        + (file.sections.len() * usize::from(file.header.e_shentsize.get(LE))) as u64;
    let sections = file
        .sections
        .iter()
        .filter(|section| !section.bytes.is_empty());
    let ends = sections.map(|section| section.offset.0 + section.bytes.len() as u64);
    let end = ends.fold(headers_end.max(loaded_size(file)), u64::max);
    let trailing = file.data.get(end as usize..).unwrap_or_default();
    if trailing.iter().any(|&byte| byte != 0) {
        output.push(trailing, 1);
        output.notes.push(format!(
            "the {} bytes appended to the input are kept at the end of the output, at another offset",
            trailing.len()
        ));
    }
}

fn loaded_size(file: &Elf<'_>) -> u64 {
    let stored = file.loads().iter().filter(|load| load.file_size > 0);
    stored
        .map(|load| load.offset.0 + load.file_size)
        .max()
        .unwrap_or(0)
}

impl<'a> Output<'a> {
    pub(crate) fn end(&self) -> FileOffset {
        self.chunks.last().map_or(FileOffset(0), |(offset, bytes)| {
            *offset + bytes.len() as u64
        })
    }

    fn push_at(&mut self, offset: FileOffset, bytes: impl Into<Cow<'a, [u8]>>) {
        self.chunks.push((offset, bytes.into()));
    }

    fn push(&mut self, bytes: impl Into<Cow<'a, [u8]>>, alignment: u64) -> FileOffset {
        let offset = FileOffset(self.end().0.next_multiple_of(alignment.clamp(1, PAGE)));
        self.push_at(offset, bytes);
        offset
    }

    pub(crate) fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_from(FileOffset(0), out)
    }

    /// Completes a file that holds the [`Loaded`] part, which ends at `written`.
    pub(crate) fn write_rest(
        &self,
        written: FileOffset,
        out: &mut (impl Write + Seek),
    ) -> io::Result<()> {
        self.write_from(written, out)?;
        let mut headers = vec![0; self.headers_size];
        self.overlay.apply(FileOffset(0), &mut headers);
        out.rewind()?;
        out.write_all(&headers)
    }

    fn write_from(&self, start: FileOffset, out: &mut dyn Write) -> io::Result<()> {
        let (mut written, mut window) = (start, Vec::new());
        for (offset, bytes) in self.chunks.iter().filter(|chunk| chunk.0 >= start) {
            io::copy(&mut io::Read::take(io::repeat(0), *offset - written), out)?;
            if self.overlay.may_change(*offset, bytes.len()) {
                for (offset, bytes) in overlay::by_window(*offset, bytes) {
                    bytes.clone_into(&mut window);
                    self.overlay.apply(offset, &mut window);
                    out.write_all(&window)?;
                }
            } else {
                out.write_all(bytes)?;
            }
            written = *offset + bytes.len() as u64;
        }
        Ok(())
    }
}
