//! Range lists, which give a scope's code, and location lists, which say where a variable is.
//!
//! | | DWARF 2 to 4 | DWARF 5 |
//! |---|---|---|
//! | sections | `.debug_ranges`, `.debug_loc` | `.debug_rnglists`, `.debug_loclists` |
//! | entries | two addresses, counted from the unit's base | a kind and its operands |
//! | named by | offset | offset, or index into a table of offsets |
//!
//! New range lists are added behind the old ones. Location lists are all written again, since
//! `readelf` warns of any that is unused, and so are all lists of a split unit, which owns its tables.
//! In DWARF 4 its ranges and addresses are in the main file.
//!
//! GCC may put a *view list* beside a location list: for each entry, two numbers that tell apart
//! the line rows at its first and last address.

use gimli::{LocationListsOffset, Range, RawLocListEntry, Reader as _, SectionId, constants};
use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Table, Target};
use super::fragments::size;
use super::moves::Moves;
use super::{Result, Unit, expressions};
use crate::format::elf::{Reader, reader};

pub(super) fn ranges_section(version: u16) -> SectionId {
    if version < 5 {
        SectionId::DebugRanges
    } else {
        SectionId::DebugRngLists
    }
}

pub(super) fn locations_section(version: u16) -> SectionId {
    if version < 5 {
        SectionId::DebugLoc
    } else {
        SectionId::DebugLocLists
    }
}

/// How an entry names a new list.
#[derive(Clone, Copy)]
pub(super) enum ListName {
    Offset(Target),
    Index(u64),
}

#[derive(Clone, Copy)]
pub(super) struct NewLocations {
    pub(super) list: ListName,
    pub(super) views: Option<Target>,
}

#[derive(Clone, Copy)]
struct Location<'a> {
    /// `None` for the default location.
    range: Option<Range>,
    views: [u64; 2],
    expression: &'a [u8],
}

/// What a unit adds to one of the two sections.
#[derive(Default)]
pub(super) struct AddedLists {
    pub(super) body: Buffer,
    /// Where the lists are that have an index.
    offsets: Vec<u64>,
}

impl AddedLists {
    /// What must stand before the body: in DWARF 5, a header and the table of offsets.
    pub(super) fn preamble(&self, encoding: gimli::Encoding) -> Result<Vec<u8>> {
        let mut out = Buffer::default();
        if encoding.version >= 5 && self.body.len() > 0 {
            let (length, word) = (out.open(encoding.format), encoding.format.word_size());
            out.bytes.extend([5, 0, 8, 0]);
            out.number(self.offsets.len() as u64, 4);
            for offset in &self.offsets {
                out.number(self.offsets.len() as u64 * u64::from(word) + offset, word);
            }
            let size =
                out.len() + self.body.len() - u64::from(encoding.format.initial_length_size());
            length.set(&mut out.bytes, size)?;
        }
        Ok(out.bytes)
    }

    /// Puts the lists of a unit's batches end to end. Only a unit of one batch has indexes.
    pub(super) fn join(batches: Vec<Self>) -> Self {
        let (bodies, offsets): (_, Vec<_>) =
            batches.into_iter().map(|it| (it.body, it.offsets)).unzip();
        Self {
            body: Buffer::join(bodies),
            offsets: offsets.concat(),
        }
    }

    fn start(&mut self, table: Table, is_indexed: bool) -> ListName {
        if !is_indexed {
            return ListName::Offset(Target::Added(table, self.body.len()));
        }
        self.offsets.push(self.body.len());
        ListName::Index(self.offsets.len() as u64 - 1)
    }
}

pub(super) struct Lists<'a> {
    unit: Unit<'a>,
    old_locations: &'a [u8],
    pub(super) ranges: AddedLists,
    pub(super) locations: AddedLists,
    pub(super) addresses: Buffer,
    seen: FxHashMap<(usize, Option<usize>), NewLocations>,
    /// Room for a list before and after its update.
    scratch: [Vec<Location<'a>>; 2],
}

impl<'a> Lists<'a> {
    /// `old_locations` is the section that holds the unit's location lists.
    pub(super) fn new(unit: Unit<'a>, old_locations: &'a [u8]) -> Self {
        Self {
            unit,
            old_locations,
            ranges: AddedLists::default(),
            locations: AddedLists::default(),
            addresses: Buffer::default(),
            seen: FxHashMap::default(),
            scratch: Default::default(),
        }
    }

    /// For when no more lists will be added.
    pub(super) fn free_scratch(&mut self) {
        (self.seen, self.scratch) = Default::default();
    }

    fn is_split(&self) -> bool {
        self.unit.dwarf.file_type == gimli::DwarfFileType::Dwo
    }

    /// Whether the unit's old range lists go away, so that even unchanged ones must be added.
    pub(super) fn is_indexed(&self) -> bool {
        self.is_split() && self.unit.header.version() >= 5
    }

    pub(super) fn add_ranges(&mut self, ranges: &[Range]) -> ListName {
        let name = self.ranges.start(Table::Ranges, self.is_indexed());
        let out = &mut self.ranges.body;
        let lowest = ranges.iter().map(|it| it.begin).min();
        if self.unit.header.version() < 5 {
            let base = select_base(out, self.unit.low_pc, lowest);
            ranges
                .iter()
                .for_each(|&range| write_pair(out, base, range));
            out.bytes.extend([0; 16]);
            return name;
        }
        if let Some(base) = lowest {
            out.bytes.push(constants::DW_RLE_base_address.0);
            out.number(base, 8);
            for range in ranges {
                out.bytes.push(constants::DW_RLE_offset_pair.0);
                out.uleb(range.begin - base);
                out.uleb(range.end - base);
            }
        }
        out.bytes.push(constants::DW_RLE_end_of_list.0);
        name
    }

    /// Makes a list that follows `moves`.
    pub(super) fn update_locations(
        &mut self,
        list: LocationListsOffset,
        views: Option<usize>,
        moves: &Moves,
    ) -> Result<NewLocations> {
        if let Some(&known) = self.seen.get(&(list.0, views)) {
            return Ok(known);
        }
        let [mut old, mut new] = std::mem::take(&mut self.scratch);
        self.read_locations(list, views, &mut old)?;
        let is_moved = |range: Range| {
            moves.touches(Range {
                end: range.end.max(range.begin.saturating_add(1)),
                ..range
            })
        };
        new.clear();
        for &location in &old {
            match location.range {
                Some(range) if is_moved(range) => {
                    follow(location, range, (moves, self.unit.encoding()), &mut new)
                }
                _ => new.push(location),
            }
        }
        let updated = self.add_locations(&new, views.is_some());
        self.scratch = [old, new];
        self.seen.insert((list.0, views), updated);
        Ok(updated)
    }

    /// Makes a list of these expressions, each for its range.
    pub(super) fn add_plain_locations<'b>(
        &mut self,
        all: impl IntoIterator<Item = (Range, &'b [u8])>,
    ) -> ListName {
        let location = |(range, expression)| Location {
            range: Some(range),
            views: [0; 2],
            expression,
        };
        self.add_locations(&Vec::from_iter(all.into_iter().map(location)), false)
            .list
    }

    /// Unlike `gimli`'s own reader, this keeps empty ranges: they give values at a function's entry.
    fn read_locations(
        &self,
        list: LocationListsOffset,
        views: Option<usize>,
        locations: &mut Vec<Location<'a>>,
    ) -> Result<()> {
        let unit = self.unit;
        let mut views = views.map(|at| reader(self.old_locations.get(at..).unwrap_or_default()));
        let (mut entries, mut base) = (unit.raw_locations(list)?, unit.low_pc);
        locations.clear();
        while let Some(entry) = entries.next()? {
            let sized = |begin: u64, length| Some((begin, begin.saturating_add(length)));
            let (range, expression) = match entry {
                RawLocListEntry::BaseAddress { addr } => {
                    base = addr;
                    continue;
                }
                RawLocListEntry::BaseAddressx { addr } => {
                    base = unit.address(addr)?;
                    continue;
                }
                RawLocListEntry::AddressOrOffsetPair { begin, end, data }
                | RawLocListEntry::OffsetPair { begin, end, data } => (
                    Some((base.saturating_add(begin), base.saturating_add(end))),
                    data,
                ),
                RawLocListEntry::StartxEndx { begin, end, data } => {
                    (Some((unit.address(begin)?, unit.address(end)?)), data)
                }
                RawLocListEntry::StartxLength {
                    begin,
                    length,
                    data,
                } => (sized(unit.address(begin)?, length), data),
                RawLocListEntry::StartEnd { begin, end, data } => (Some((begin, end)), data),
                RawLocListEntry::StartLength {
                    begin,
                    length,
                    data,
                } => (sized(begin, length), data),
                RawLocListEntry::DefaultLocation { data } => (None, data),
            };
            let pair = |views: &mut Reader<'_>| {
                Ok::<_, gimli::Error>([views.read_uleb128()?, views.read_uleb128()?])
            };
            let views = views
                .as_mut()
                .filter(|_| range.is_some())
                .map(pair)
                .transpose()?;
            if range.is_none_or(|(begin, end)| begin <= end && begin < u64::MAX - 1) {
                locations.push(Location {
                    range: range.map(|(begin, end)| Range { begin, end }),
                    views: views.unwrap_or_default(),
                    expression: expression.0.slice(),
                });
            }
        }
        Ok(())
    }

    fn add_locations(&mut self, locations: &[Location<'_>], has_views: bool) -> NewLocations {
        let (encoding, is_split) = (self.unit.encoding(), self.is_split());
        let lowest = locations
            .iter()
            .filter_map(|it| Some(it.range?.begin))
            .min();
        let views = has_views.then(|| {
            let at = self.locations.body.len();
            let bounded = locations.iter().filter(|it| it.range.is_some());
            bounded
                .flat_map(|it| it.views)
                .for_each(|view| self.locations.body.uleb(view));
            Target::Added(Table::Locations, at)
        });
        let list = self.locations.start(Table::Locations, self.is_indexed());
        let out = &mut self.locations.body;
        let base = match (encoding.version, is_split, lowest) {
            (..5, false, _) => {
                // An empty range at the base itself would read as the end of the list.
                select_base(out, self.unit.low_pc, lowest.map(|it| it.saturating_sub(1)))
            }
            (5.., false, Some(base)) => {
                out.bytes.push(constants::DW_LLE_base_address.0);
                out.number(base, 8);
                base
            }
            _ => 0,
        };
        for location in locations {
            match (location.range, encoding.version, is_split) {
                (None, ..) => out.bytes.push(constants::DW_LLE_default_location.0),
                (Some(range), ..5, false) => write_pair(out, base, range),
                (Some(range), ..5, true) => {
                    out.bytes.push(constants::DW_LLE_startx_length.0);
                    out.link_uleb(Target::Added(Table::Addresses, self.addresses.len() / 8), 5);
                    out.number(size(range), 4);
                    self.addresses.number(range.begin, 8);
                }
                (Some(range), 5.., false) => {
                    out.bytes.push(constants::DW_LLE_offset_pair.0);
                    out.uleb(range.begin - base);
                    out.uleb(range.end - base);
                }
                // gdb 13 does not add the base to a split unit's offset pairs.
                (Some(range), 5.., true) => {
                    out.bytes.push(constants::DW_LLE_start_length.0);
                    out.number(range.begin, 8);
                    out.uleb(size(range));
                }
            }
            match encoding.version {
                ..5 => out.number(location.expression.len() as u64, 2),
                _ => out.uleb(location.expression.len() as u64),
            }
            expressions::copy(out, location.expression, encoding);
        }
        match (encoding.version, is_split) {
            (..5, false) => out.bytes.extend([0; 16]),
            _ => out.bytes.push(constants::DW_LLE_end_of_list.0),
        }
        NewLocations { list, views }
    }
}

/// Adds an entry for each stretch of code that `range` has become.
fn follow<'a>(
    location: Location<'a>,
    range: Range,
    (moves, encoding): (&Moves, gimli::Encoding),
    out: &mut Vec<Location<'a>>,
) {
    let needs_points = size(range) == 0 || location.views != [0, 0];
    let [begin, end] =
        [range.begin, range.end].map(|old| if needs_points { moves.point(old) } else { old });
    if size(range) == 0 {
        out.push(Location {
            range: Some(Range { begin, end }),
            ..location
        });
        return;
    }
    let [first_view, last_view] = location.views;
    let spare = |it| moves.clobbers.spare(it, location.expression, encoding);
    out.extend(
        moves
            .states(range)
            .into_iter()
            .flat_map(spare)
            .map(|new| Location {
                range: Some(new),
                views: [
                    if new.begin == begin { first_view } else { 0 },
                    if new.end == end { last_view } else { 0 },
                ],
                ..location
            }),
    );
}

/// Returns the base for a DWARF 4 list, which is the unit's unless that is too high.
fn select_base(out: &mut Buffer, unit_base: u64, lowest: Option<u64>) -> u64 {
    let Some(lowest) = lowest.filter(|&lowest| lowest < unit_base) else {
        return unit_base;
    };
    out.number(u64::MAX, 8);
    out.number(lowest, 8);
    lowest
}

fn write_pair(out: &mut Buffer, base: u64, range: Range) {
    out.number(range.begin - base, 8);
    out.number(range.end - base, 8);
}
