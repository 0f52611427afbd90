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
mod first_page;
mod header;
mod headroom;
mod mini_symbols;
mod old_bytes;
mod overlay;
mod part_names;
mod sections;
mod segments;
mod side_files;
mod staged;
mod symbols;
mod trace_points;

use std::borrow::Cow;
use std::io::{self, Seek, Write};

use object::elf;
use object::pod::{bytes_of, bytes_of_slice};

pub(crate) use access::Access;
pub(crate) use address_map::NewRecord;
pub(crate) use header::NonLoaded;
pub use sections::SectionStyle;
pub(crate) use side_files::{debug_link, relocatable};
pub(crate) use staged::{Staged, Staging, destination, real_place, require_folder, sync};
pub(crate) use trace_points::moved_trace_points;

use crate::backend::emit::{Filled, Placed};
use crate::backend::redirect::Redirects;
use crate::backend::unwind::{self, Unwinding};
use crate::base::error::{Error, Result};
use crate::base::ids::{FileOffset, OutAddr, Span};
use crate::format::elf::{Elf, FileHeader, LE, MINI_SYMBOLS, PAGE, Segment, claims, sframe};

use crate::recover::Program;
use headroom::Headroom;
use old_bytes::OldBytes;
use overlay::Overlay;
use part_names::{Growth, PartNames};
use sections::SectionTable;
use segments::{Added, HUGE_PAGE, Loads};

/// What the earlier phases made.
pub(crate) struct Contents<'a, 'data> {
    pub(crate) program: &'a Program<'data>,
    pub(crate) placed: &'a Placed,
    pub(crate) filled: &'a Filled,
    pub(crate) redirects: &'a Redirects,
    pub(crate) unwinding: &'a Unwinding,

    /// One for each placed function, or none if the address map is to leave them out.
    pub(crate) records: &'a [NewRecord],
    pub(crate) style: SectionStyle,
    /// The input's sections to leave out, by index. None of them may be loaded.
    pub(crate) dropped: &'a [usize],
    pub(crate) additions: Option<Additions>,
    /// Whether an input with no symbol table gives an output with none.
    pub(crate) stays_stripped: bool,
    /// If so, the code starts at [`first_address_for_huge_pages`].
    pub(crate) suits_huge_pages: bool,
}

impl Contents<'_, '_> {
    fn is_stripped(&self) -> bool {
        let mut sections = self.program.image.file.sections.iter();
        self.stays_stripped && sections.all(|it| it.kind != elf::SHT_SYMTAB)
    }
}

/// The sections that only an instrumented file has, by name.
#[derive(Clone, Copy)]
pub(crate) struct Additions {
    /// Zeros, in a segment of their own from this address up to the text.
    pub(crate) zeroed: (&'static str, OutAddr),
    /// Whether those are loaded as writable.
    pub(crate) is_writable: bool,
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
    /// Things to tell the user, none of which calls for any action.
    pub(crate) notes: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

/// The first address above everything that the input loads.
pub(crate) fn first_free_address(file: &Elf<'_>) -> OutAddr {
    let end = file.loads().last().map(|load| load.in_memory().end);
    end.unwrap_or_default().unmoved().align_up(PAGE)
}

/// The first address from there on that agrees with the new code's place in the file within a huge page.
pub(crate) fn first_address_for_huge_pages(program: &Program<'_>) -> Result<OutAddr> {
    let file = program.image.file;
    let free = first_free_address(file);
    let left_out = left_out(program);
    let added = Added {
        code: (free, 1),
        data: (free + PAGE, 1),
        suits_huge_pages: true,
        left_out,
        ..Added::default()
    };
    let headroom = Headroom::make(program, false, segments::divides(file, left_out))?;
    let offset = Loads::arrange(file, &headroom, &added)?.offset_of(free);
    Ok(OutAddr(segments::next_alike(free.0, offset.0, HUGE_PAGE)))
}

/// The input's unwind data if the output can do without it, or else empty. Where that divides a
/// segment, the further program header must do no harm.
pub(crate) fn left_out(program: &Program<'_>) -> Span {
    let room = unwind::spare_room(program);
    let harm = |is_divided| Some(Headroom::make(program, false, is_divided).ok()?.harm);
    match segments::divides(program.image.file, room) && harm(true) != harm(false) {
        true => Span::default(),
        false => room,
    }
}

/// Installers and bundlers append data that no header mentions, and may find it in any way.
pub(crate) fn refuse_appended_data(file: &Elf<'_>, is_allowed: bool) -> Result<()> {
    match file.appended() {
        Some((_, bytes)) if !is_allowed => Err(Error::Unsupported(format!(
            "{} bytes are appended to the file, and the program may not find them in a longer \
             one; use the file as it was before and append them to the output, or pass \
             --keep-appended to store them both at their old offset and at the end",
            bytes.len()
        ))),
        _ => Ok(()),
    }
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
    /// If so, it stands in for a symbol table that the input lacked.
    has_mini_symbols: bool,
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
        placed,
        unwinding,
        ..
    } = contents;
    let file = program.image.file;
    let is_divided = segments::divides(file, unwinding.left_out);
    let mut headroom = Headroom::make(program, contents.additions.is_some(), is_divided)?;
    let names = match contents.additions {
        Some(_) => Some(PartNames::default()),
        None => PartNames::choose(contents),
    };
    let (lacks_names, names) = (names.is_none(), names.unwrap_or_default());
    let sizes = names
        .tables
        .iter()
        .map(|(it, growth)| (*it, growth.size(it)));
    headroom.enlarge(sizes.collect());
    let data_end = headroom.settle(unwinding.index.end());
    let zeros = contents.additions.map(|it| it.zeroed.1);
    let added = Added {
        zeros: zeros.map(|start| (start, placed.text_start - start)),
        are_zeros_writable: contents.additions.is_some_and(|it| it.is_writable),
        code: (placed.text_start, placed.text_end - placed.text_start),
        data: (placed.tables_start, data_end - placed.tables_start),
        suits_huge_pages: contents.suits_huge_pages,
        left_out: unwinding.left_out,
        code_alignment: [PAGE, HUGE_PAGE][usize::from(contents.suits_huge_pages)],
    };
    let loads = Loads::arrange(file, &headroom, &added)?;
    let mut old = OldBytes::patched(contents, &loads)?;
    let table = SectionTable::new(contents, &headroom, &loads)?;
    symbols::update_dynamic(contents, &table, &headroom, &mut old)?;
    let mut displaced = old.displace(&headroom)?;
    for (section, growth) in names.tables {
        let place = headroom.moved(section.span.start);
        let copy = displaced.iter_mut().find(|it| Some(it.address) == place);
        match (copy, growth) {
            (Some(copy), Growth::Replaced(bytes)) => copy.bytes = bytes,
            (Some(copy), Growth::Symbols(_)) => (copy.bytes).extend(symbols::for_parts(
                contents,
                &table,
                &headroom,
                &names.names,
            )),
            (None, _) => {}
        }
    }
    let (near, displaced): (Vec<_>, Vec<_>) =
        (displaced.into_iter()).partition(|it| it.address < placed.text_start);
    for copy in near {
        old.overlay
            .write(loads.offset_of(copy.address), &copy.bytes);
    }

    let mut output = Output {
        overlay: old.overlay,
        ..Output::default()
    };
    // The headers, and what they displace, are written over these.
    let first = file.loads()[0].stored();
    let growth = Span::new(first.end, headroom.end).size();
    let blanks = [
        (first.start - headroom.shift, headroom.shift),
        (first.end, growth),
    ];
    let blanks = blanks.map(|(at, size)| (at.unmoved(), vec![0; size as usize].into()));
    let kept = (file.loads().iter()).flat_map(|load| segments::around(load, unwinding.left_out));
    let kept = kept.filter_map(|it| Some((it.address.unmoved(), file.bytes(it.stored())?.into())));
    let displaced = displaced
        .into_iter()
        .map(|it| (it.address, it.bytes.into()));
    for (address, bytes) in (blanks.into_iter().chain(kept))
        .chain(new_pieces(contents))
        .chain(displaced)
    {
        output.push_at(loads.offset_of(address), bytes);
    }
    if let Some((offset, appended)) = file.appended() {
        output.push_at(offset, appended);
    }
    output.chunks.retain(|(_, bytes)| !bytes.is_empty());
    output.chunks.sort_by_key(|(offset, _)| *offset);
    if headroom.executable_old_segments() > 0 {
        let note = "nothing behind the program headers can move, so read-only data now shares \
                    the code's segment, as with -z noseparate-code";
        output.notes.push(note.into());
    }
    if lacks_names {
        let note = "the dynamic symbols cannot grow, so dladdr will not name all parts of the \
                    exported functions";
        output.notes.push(note.into());
    }
    if file.section(sframe::SECTION_NAME).is_some() && unwinding.sframe.bytes.is_empty() {
        let note =
            ".sframe is of an unknown kind, so tracers that read only that stop at moved code";
        output.notes.push(note.into());
    }
    Ok(Loaded {
        segments: loads.headers(program, &headroom, unwinding),
        output,
        table,
        headroom,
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
        let has_map = !contents.is_stripped() || !contents.program.records.is_empty();
        let mini = mini_symbols::updated(contents, &self.table, &self.headroom, &self.segments);
        let has_mini_symbols = mini.is_some();
        let sections = [claims]
            .into_iter()
            .chain(has_map.then_some(map))
            .chain(mini);
        Generated {
            has_mini_symbols,
            sections: sections.map(|it| (&[][..], it)).collect(),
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
            has_mini_symbols,
        }: Generated<'a>,
        non_loaded: &'a [NonLoaded],
    ) -> Output<'a> {
        let (file, mut output, mut table) = (contents.program.image.file, self.output, self.table);
        let segments = self.segments;
        let first_global = symbols.first_global;
        match file.symbols_holder() {
            Some(_) => output.detached_symbols = Some(symbols),
            None if contents.is_stripped() => {}
            None if has_mini_symbols && contents.program.image.symbols.is_empty() => {}
            None => sections.extend(symbols.sections),
        }
        if !has_mini_symbols && file.section(MINI_SYMBOLS).is_some() {
            (output.warnings).push(format!("{MINI_SYMBOLS} is left out: it cannot be read"));
        }
        let section_headers =
            table.finish(contents, non_loaded, sections, first_global, &mut output);
        let headers_offset = output.push(bytes_of_slice(&section_headers.headers).to_vec(), 8);
        if let Some((_, appended)) = file.appended() {
            output.push(appended, 1);
        }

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

/// The new code and read-only data, each with its address.
fn new_pieces<'a>(contents: &Contents<'a, '_>) -> impl Iterator<Item = (OutAddr, Cow<'a, [u8]>)> {
    let (Filled { text, tables }, unwinding) = (contents.filled, contents.unwinding);
    let frames = (!unwinding.extends_old_frames).then_some(&unwinding.frames);
    let others = [
        text,
        tables,
        &unwinding.exception_tables,
        &unwinding.sframe,
        &unwinding.index,
    ];
    (others.into_iter().chain(frames)).map(|it| (it.address, it.bytes.as_slice().into()))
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
