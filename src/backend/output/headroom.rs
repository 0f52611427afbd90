//! Room for more program headers, right behind the ELF header.
//!
//! Putting the table anywhere else makes `strip` warn and `eu-strip` break the program. So the
//! sections behind it move, or the output makes do with fewer headers by joining segments, or a
//! fixed-address file starts a page lower. Of the ways that work, the one that loses least is taken.

use std::cmp::Reverse;

use object::elf;

use super::first_page::{Content, FirstPage, Occupant};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::{Elf, FileHeader, PAGE, Section, Segment};
use crate::recover::Program;

pub(super) const SEGMENT_HEADER_SIZE: u64 = 56;
/// Linux maps nothing below this by default.
const LOWEST_ADDRESS: u64 = 0x1_0000;
/// The most zeros that may be stored between two segments to join them.
const WIDEST_JOINT: u64 = 4 << 20;
/// A smaller gap between the loader's tables is padding.
const LEAST_SECTION: u64 = 8;

#[derive(Clone, Default)]
pub(super) struct Headroom {
    /// How much lower the first segment starts.
    pub(super) shift: u64,
    /// Whether the program refers to its headers, and so still finds the input's where they were.
    pub(super) keeps_old_headers: bool,
    /// Where the table and the sections that moved within the first page end.
    pub(super) end: Addr,
    pub(super) savings: Vec<Saving>,
    pub(super) harm: Harm,
    /// The sections that move, and where to.
    pub(super) moves: Vec<(Span, OutAddr)>,
    /// Those that leave the first page and have no place yet.
    homeless: Vec<Occupant>,
    /// The sections that grow, by old address, and their new sizes.
    enlarged: Vec<(Addr, u64)>,
}

/// A way to need one header less, the least harmful first. A number is that of a loaded segment,
/// the input's and then the new ones, which becomes part of the one before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Saving {
    /// A library needs no `PT_PHDR`, and GNU ld gives it none.
    OwnHeader,
    JoinAlike(usize),
    JoinNewData(usize),
    JoinOldData(usize),
}

/// What a way does to a program or its tools, the worst first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Harm {
    keeps_old_headers: bool,
    executable_old_segments: usize,
    build_id_leaves: bool,
    is_new_data_executable: bool,
    notes_leave: bool,
}

/// All that a way costs, the worst first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Loss {
    harm: Harm,
    shift: u64,
    /// `objcopy --only-keep-debug` may warn about a note behind a table.
    notes_trail: bool,
    pages: u64,
    savings: usize,
}

impl Saving {
    pub(super) fn joined(self) -> Option<usize> {
        match self {
            Self::OwnHeader => None,
            Self::JoinAlike(it) | Self::JoinNewData(it) | Self::JoinOldData(it) => Some(it),
        }
    }
}

impl Headroom {
    /// Finds room for the headers of new code and data, and of zeros before them if `has_zeros`,
    /// and for one more if one of the input's segments `is_divided`.
    pub(super) fn make(program: &Program<'_>, has_zeros: bool, is_divided: bool) -> Result<Self> {
        let file = program.image.file;
        let no_room = |why: &str| {
            Error::Unsupported(format!("there is no room for more program headers: {why}"))
        };
        let first = file.loads().first().filter(|first| first.offset.0 == 0);
        let first = first.ok_or_else(|| no_room("the file does not load its own headers"))?;
        refuse_private_unwinder(program)?;
        let page = FirstPage::survey(program, first);
        let kept = file.segments.iter().filter(|it| it.kind != elf::PT_NULL);

        let count = kept.count()
            + 2
            + usize::from(has_zeros)
            + usize::from(is_divided)
            + usize::from(needs_new_index(program));
        let can_shift = file.is_fixed_address()
            && first.address.0 >= LOWEST_ADDRESS + PAGE
            // The input's headers stay true unless they lead to the old unwind index.
            && !(page.are_headers_used && file.segment(elf::PT_GNU_EH_FRAME).is_some());

        let savings = possible_savings(file, has_zeros);
        let mut ways = Vec::new();
        for saved in 0..=savings.len() {
            let size = (count - saved) as u64 * SEGMENT_HEADER_SIZE;
            for shift in [0].into_iter().chain(can_shift.then_some(PAGE)) {
                let table = Self {
                    shift,
                    keeps_old_headers: shift > 0 && page.are_headers_used,
                    end: first.address - shift + size_of::<FileHeader>() as u64 + size,
                    savings: savings[..saved].to_vec(),
                    ..Self::default()
                };
                ways.extend(table.ways_to_clear(file, &page));
            }
        }
        let best = ways.into_iter().min_by_key(|way| way.loss(file, &page));
        let best = best.map(|way| Self {
            harm: way.loss(file, &page).0.harm,
            ..way
        });
        best.ok_or_else(|| {
            no_room(
                "what lies behind them cannot move, and no two segments can be joined; \
                 link with -z separate-code",
            )
        })
    }

    /// What is in the table's way must move, and then more and more may give way to notes.
    fn ways_to_clear(&self, file: &Elf<'_>, page: &FirstPage) -> Vec<Self> {
        let first = &file.loads()[0];
        let page_end = first.address - self.shift + PAGE;
        let can_grow = first.file_size == first.memory_size
            && file.loads().get(1).is_none_or(|it| it.address >= page_end);
        let end = match can_grow {
            true => page_end,
            false => page_end.min(first.stored().end),
        };
        let takes_notes = self.shift > 0 && !self.keeps_old_headers;
        let must_move = |it: &Occupant| {
            it.span.start < self.end || takes_notes && it.can_move && it.content > Content::Other
        };
        let (mut moving, mut staying): (Vec<_>, Vec<_>) =
            page.occupants.iter().copied().partition(must_move);
        if self.end > end || moving.iter().any(|it| !it.can_move) {
            return Vec::new();
        }
        let mut ways = Vec::new();
        loop {
            moving.sort_by_key(|it| Reverse(it.content));
            ways.push(self.packed(&moving, &staying, end));
            let can_give_way =
                |it: &Occupant| self.shift == 0 && it.can_move && it.content == Content::Other;
            match staying.iter().position(can_give_way) {
                Some(next) => moving.push(staying.remove(next)),
                None => return ways,
            }
        }
    }

    /// Puts each of `moving` in the first hole below `end` that is large enough.
    fn packed(&self, moving: &[Occupant], staying: &[Occupant], end: Addr) -> Self {
        let starts = [self.end]
            .into_iter()
            .chain(staying.iter().map(|it| it.span.end));
        let ends = staying.iter().map(|it| it.span.start.min(end)).chain([end]);
        let mut holes: Vec<Span> = starts.zip(ends).map(|(a, b)| Span::new(a, b)).collect();
        let mut way = self.clone();
        for occupant in moving {
            match occupant.take_room(occupant.span.size(), &mut holes, self.end) {
                Some(place) => {
                    way.moves.push((occupant.span, place.start.unmoved()));
                    way.end = way.end.max(place.end);
                }
                None => way.homeless.push(*occupant),
            }
        }
        way
    }

    fn loss(&self, file: &Elf<'_>, page: &FirstPage) -> (Loss, usize) {
        let left_behind = (page.occupants.iter()).filter(|it| self.shift > 0 && !it.can_move);
        let leaving = self.homeless.iter().chain(left_behind);
        let worst = leaving.map(|it| it.content).max().unwrap_or_default();
        let joints = self
            .savings
            .iter()
            .filter_map(|it| joint(file, it.joined()?));
        let copies = self.homeless.iter().map(|it| it.span.size());
        let places = |of_notes: bool| {
            let here = page.occupants.iter().filter(move |it| {
                (it.content > Content::Other) == of_notes
                    && self.homeless.iter().all(|gone| gone.span != it.span)
            });
            here.map(|it| self.moved(it.span.start).unwrap_or(it.span.start.unmoved()))
        };
        let harm = Harm {
            keeps_old_headers: self.keeps_old_headers,
            executable_old_segments: self.executable_old_segments(),
            build_id_leaves: worst == Content::BuildId,
            is_new_data_executable: (self.savings.iter())
                .any(|it| matches!(it, Saving::JoinNewData(_))),
            notes_leave: worst > Content::Other,
        };
        let loss = Loss {
            harm,
            shift: self.shift,
            notes_trail: places(true).max() > places(false).min().or(Some(OutAddr(u64::MAX))),
            pages: joints.chain(copies).sum::<u64>() / PAGE,
            savings: self.savings.len(),
        };
        (loss, self.moves.len() + self.homeless.len())
    }

    /// How many of the input's read-only segments become part of its code segment.
    pub(super) fn executable_old_segments(&self) -> usize {
        let savings = self.savings.iter();
        (savings.filter(|it| matches!(it, Saving::JoinOldData(_)))).count()
    }

    /// Gives each table so many bytes: in the room that they all leave, or else in the new data.
    pub(super) fn enlarge(&mut self, mut tables: Vec<(&Section<'_>, u64)>) {
        tables.sort_by_key(|it| it.0.span);
        let mut holes = Vec::from_iter(tables.iter().map(|it| it.0.span));
        holes.dedup_by(|next, last| {
            let is_adjacent = next.start - last.end < LEAST_SECTION;
            last.end = if is_adjacent { next.end } else { last.end };
            is_adjacent
        });
        tables.sort_by_key(|it| Reverse(it.1));
        for (table, size) in tables {
            self.moves.retain(|it| it.0 != table.span);
            self.homeless.retain(|it| it.span != table.span);
            self.enlarged.push((table.span.start, size));
            let occupant = Occupant {
                span: table.span,
                alignment: table.alignment.clamp(1, PAGE),
                can_move: true,
                content: Content::Other,
            };
            match occupant.take_room(size, &mut holes, self.end) {
                Some(place) => self.moves.push((table.span, place.start.unmoved())),
                None => self.homeless.push(occupant),
            }
        }
    }

    /// The size in the output of something that moves.
    pub(super) fn size_of(&self, old: Span) -> u64 {
        let enlarged = self.enlarged.iter().find(|it| it.0 == old.start);
        enlarged.map_or(old.size(), |it| it.1)
    }

    /// Gives the sections that leave the first page places from `free` on, and returns their end.
    pub(super) fn settle(&mut self, mut free: OutAddr) -> OutAddr {
        for occupant in std::mem::take(&mut self.homeless) {
            let place = OutAddr(occupant.place_from(free.0));
            self.moves.push((occupant.span, place));
            free = place + self.size_of(occupant.span);
        }
        free
    }

    /// The new address of something that moves.
    pub(super) fn moved(&self, old: Addr) -> Option<OutAddr> {
        let (span, place) = self.moves.iter().find(|(span, _)| span.contains(old))?;
        Some(*place + (old - span.start))
    }
}

fn possible_savings(file: &Elf<'_>, has_zeros: bool) -> Vec<Saving> {
    let loads = file.loads();
    let mut savings = Vec::new();
    if file.is_library() && file.segment(elf::PT_PHDR).is_some() {
        savings.push(Saving::OwnHeader);
    }
    for (number, pair) in (1..).zip(loads.windows(2)) {
        let (a, b) = (pair[0].flags, pair[1].flags);
        if joint(file, number).is_some_and(|size| size > WIDEST_JOINT) {
            continue;
        }
        if a == b {
            savings.push(Saving::JoinAlike(number));
        } else if a | b == elf::PF_R | elf::PF_X && a.contains(elf::PF_R) && b.contains(elf::PF_R) {
            savings.push(Saving::JoinOldData(number));
        }
    }
    if has_zeros && loads.last().is_some_and(|it| it.flags.contains(elf::PF_W)) {
        savings.push(Saving::JoinAlike(loads.len()));
    }
    let new_data = loads.len() + usize::from(has_zeros) + 1;
    savings.push(Saving::JoinNewData(new_data));
    savings.sort();
    savings
}

/// The zeros that joining one of the input's segments to the one before it would store.
fn joint(file: &Elf<'_>, number: usize) -> Option<u64> {
    let [before, load]: &[Segment; 2] = file.loads().get(number - 1..)?.first_chunk()?;
    Some(load.address - before.stored().end)
}

/// Whether the output needs a `PT_GNU_EH_FRAME` that the input lacks. A dynamic file that does not
/// register its entries either cannot be unwound, and must not begin to run its cleanups.
pub(super) fn needs_new_index(program: &Program<'_>) -> bool {
    let (image, file) = (&program.image, program.image.file);
    let frames = file
        .section(".eh_frame")
        .map_or_else(Span::default, |it| it.span);
    let is_registered = || {
        !frames
            .select(&program.survey.data_starts, |&it| it)
            .is_empty()
            || (image.relocations.iter()).any(|it| frames.contains(Addr(it.addend as u64)))
    };
    file.segment(elf::PT_GNU_EH_FRAME).is_none()
        && (file.dynamic_value(elf::DT_NEEDED).is_none() || is_registered())
}

/// A new index would show the C library's unwinder entries that only the program's own has seen.
fn refuse_private_unwinder(program: &Program<'_>) -> Result<()> {
    let mut imports = (program.image.dynamic_symbols.iter()).filter(|it| !it.is_defined());
    if program.image.file.dynamic_value(elf::DT_NEEDED).is_some()
        && needs_new_index(program)
        && !imports.any(|it| it.name.starts_with(b"__register_frame"))
    {
        return Err(Error::Unsupported(
            "the file registers its unwind entries with an unwinder of its own, and has no index of \
             them; link with --eh-frame-hdr"
                .into(),
        ));
    }
    Ok(())
}
