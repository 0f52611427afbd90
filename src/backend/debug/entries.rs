//! Copying a batch of a unit's entries, with new addresses.
//!
//! An entry is an abbreviation code and its attributes' values; children follow, up to a zero
//! byte. Entries that name moved code change their shape and size, and some are added, so every
//! reference to an entry becomes a link. All else is copied byte for byte.

use std::rc::Rc;

use gimli::{Abbreviation, AttributeSpecification, DwAt, DwTag, EntriesRaw, UnitOffset, constants};
use smallvec::SmallVec;

use super::abbreviations::Abbreviations;
use super::breakpoints::Stop;
use super::buffer::{Buffer, Field, Link, Splicer, Target};
use super::declarations::{self, CallTargets, Declarations};
use super::edits::{self, Renewed};
use super::fragments::{Fragment, Ranges};
use super::inlined_frames::{Call, Frames, Writer};
use super::lists::Lists;
use super::moves::Moves;
use super::scopes::Extent;
use super::shifts::Steps;
use super::slots::{Edit, Slot};
use super::{Result, Unit};
use crate::format::elf::Reader;

/// The name of the label that keeps gdb from dropping an added block as empty.
const STOP_LABEL: &[u8] = b"__copy\0";

/// What is to change in a unit.
#[derive(Clone, Copy)]
pub(super) struct Revision<'a> {
    pub(super) moves: &'a Moves,
    /// Whether any entry may change its size.
    pub(super) entries_move: bool,
    pub(super) stops: &'a [Stop],
    pub(super) frames: &'a Frames<'a>,
    pub(super) call_targets: &'a CallTargets<'a>,
    pub(super) renewed: Renewed<'a>,
}

/// Copied entries. New offsets count from the start of the batch, and of the lists that it adds.
pub(super) struct Batch<'a> {
    pub(super) info: Buffer,
    pub(super) steps: Steps,
    /// Where the unit's first batch has put the origins of inlined calls.
    pub(super) origins: Vec<u64>,
    pub(super) abbreviations: Abbreviations<'a>,
    pub(super) lists: Lists<'a>,
}

/// An entry whose children are being copied.
struct Open<'a> {
    /// Its `DW_AT_sibling`, if it is repeated: each copy has another.
    sibling: Option<Field>,
    stops: &'a [Stop],
    calls: &'a [Call<'a>],
    /// The code of its innermost scope, if any of that is inlined.
    clobbered: Option<Rc<Ranges>>,
    /// How many cuts its ancestors made.
    inherited_cuts: usize,
    is_discarded: bool,
}

/// A call site, which is written once for each copy of its call.
struct Repeat {
    offset: UnitOffset,
    depth: usize,
    copies: SmallVec<[Fragment; 2]>,
    written: usize,
}

struct Copier<'a, 'b> {
    unit: Unit<'a>,
    revision: Revision<'b>,
    no_moves: Moves,
    lists: Lists<'a>,
    abbreviations: Abbreviations<'a>,
    copy: Splicer<'a>,
    steps: Steps,
    origins: Vec<u64>,
    owes_origins: bool,
    declarations: Declarations,
    /// Those that were opened in this batch.
    open: Vec<Open<'b>>,
    cuts: Vec<u64>,
    repeat: Option<Repeat>,
    slots: Vec<Slot<'a>>,
}

/// Copies `old[start..]`, where `old` starts with the unit's header.
pub(super) fn copy<'a>(
    unit: Unit<'a>,
    old: &'a [u8],
    start: usize,
    revision: Revision<'_>,
    abbreviations: Abbreviations<'a>,
    lists: Lists<'a>,
) -> Result<Batch<'a>> {
    let size = old.len() - start;
    let out = Buffer {
        bytes: Vec::with_capacity(size + size / 4),
        links: Vec::with_capacity(size / 8),
    };
    let mut copier = Copier {
        unit,
        revision,
        no_moves: Moves::default(),
        lists,
        abbreviations,
        copy: Splicer {
            old,
            passed: start,
            out,
        },
        steps: Steps::default(),
        origins: Vec::new(),
        owes_origins: false,
        declarations: Declarations::default(),
        open: Vec::new(),
        cuts: Vec::new(),
        repeat: None,
        slots: Vec::new(),
    };
    copier.copy_from(UnitOffset(start).max(unit.header.root_offset()))?;
    copier.copy.insert(old.len());
    copier.lists.free_scratch();
    Ok(Batch {
        info: copier.copy.out,
        steps: copier.steps,
        origins: copier.origins,
        abbreviations: copier.abbreviations,
        lists: copier.lists,
    })
}

impl<'a, 'b> Copier<'a, 'b> {
    fn copy_from(&mut self, start: UnitOffset) -> Result<()> {
        let unit = self.unit.unit;
        let mut entries = unit.entries_raw(Some(start))?;
        while entries.next_offset().0 < self.copy.old.len() {
            let offset = entries.next_offset();
            if self.owes_origins {
                // Expressions name the base types at a unit's start by offsets of a byte or two.
                let next = entries.clone().read_abbreviation()?;
                if next.is_none_or(|it| it.tag() != constants::DW_TAG_base_type) {
                    self.add_origins(offset.0);
                }
            }
            if self.repeat.as_ref().is_none_or(|it| it.written == 0) {
                let new = self.copy.position(offset.0);
                self.steps.note(offset.0 as u64, new as u64);
            }
            if let Some(abbreviation) = entries.read_abbreviation()? {
                self.entry(offset, abbreviation, &mut entries)?;
            } else if let Some(closed) = self.open.pop() {
                self.add_children(&closed, offset.0);
                self.close(&closed, entries.next_offset().0);
            }
            let depth = self.open.len();
            if let Some(repeat) = self.repeat.as_mut().filter(|it| it.depth == depth) {
                repeat.written += 1;
                if repeat.written < repeat.copies.len() {
                    self.copy.insert(entries.next_offset().0);
                    self.copy.passed = repeat.offset.0;
                    entries = unit.entries_raw(Some(repeat.offset))?;
                } else {
                    self.repeat = None;
                }
            }
        }
        if self.owes_origins {
            self.add_origins(self.copy.old.len());
        }
        Ok(())
    }

    fn add_origins(&mut self, before: usize) {
        let frames = self.revision.frames;
        (self.origins, self.owes_origins) = (frames.write_origins(&mut self.writer(before)), false);
    }

    fn entry(
        &mut self,
        offset: UnitOffset,
        abbreviation: &Abbreviation,
        entries: &mut EntriesRaw<'_, Reader<'a>>,
    ) -> Result<()> {
        let code = offset.0..entries.next_offset().0;
        self.read_slots(abbreviation, entries)?;
        let mut opened = Open {
            sibling: None,
            stops: &[],
            calls: &[],
            clobbered: self.open.last().and_then(|it| it.clobbered.clone()),
            inherited_cuts: self.cuts.len(),
            is_discarded: self.open.last().is_some_and(|parent| parent.is_discarded),
        };
        if (self.slots.iter()).any(|slot| slot.can_name_code) {
            self.edit(offset, abbreviation.tag(), &mut opened)?;
        }
        if let Some(scope) = &opened.clobbered
            && matches!(
                abbreviation.tag(),
                constants::DW_TAG_variable | constants::DW_TAG_formal_parameter
            )
        {
            edits::spare_location(
                self.unit,
                &mut self.slots,
                scope,
                self.revision.moves,
                &mut self.lists,
            );
        }
        let has_children =
            abbreviation.has_children() || !opened.stops.is_empty() || !opened.calls.is_empty();
        self.reshape(code, abbreviation, has_children);
        opened.sibling = self.write_slots();
        let end = entries.next_offset().0;
        if abbreviation.has_children() {
            self.owes_origins |= offset == self.unit.header.root_offset();
            self.open.push(opened);
            return Ok(());
        }
        if has_children {
            self.add_children(&opened, end);
            self.copy.insert(end).bytes.push(0);
        }
        self.close(&opened, end);
        Ok(())
    }

    fn read_slots(
        &mut self,
        abbreviation: &Abbreviation,
        entries: &mut EntriesRaw<'_, Reader<'a>>,
    ) -> Result<()> {
        self.slots.clear();
        let entries_move = self.revision.entries_move;
        for (index, &specification) in abbreviation.attributes().iter().enumerate() {
            let start = entries.next_offset().0;
            let attribute = entries.read_attribute_inline(specification)?;
            let bytes = start..entries.next_offset().0;
            if let Some(slot) = Slot::new(specification, attribute, index, bytes, entries_move) {
                self.slots.push(slot);
            }
        }
        Ok(())
    }

    fn edit(&mut self, offset: UnitOffset, tag: DwTag, opened: &mut Open<'b>) -> Result<()> {
        let (unit, is_root) = (self.unit, offset == self.unit.header.root_offset());
        let extent = Extent::read(unit, self.slots.iter().map(|slot| slot.attribute))?;
        opened.is_discarded |= extent.is_discarded(tag);
        let moves = if opened.is_discarded {
            &self.no_moves
        } else {
            self.revision.moves
        };
        if matches!(
            tag,
            constants::DW_TAG_call_site | constants::DW_TAG_GNU_call_site
        ) {
            if self.repeat.is_none() {
                let copies = edits::call_in(unit, &self.slots)?.map(|call| moves.copies(call));
                self.repeat = copies.map(|copies| Repeat {
                    offset,
                    depth: self.open.len(),
                    copies,
                    written: 0,
                });
            }
            if let Some(copy) = self
                .repeat
                .as_ref()
                .and_then(|it| it.copies.get(it.written))
            {
                edits::move_call(unit, &mut self.slots, copy)?;
            }
            if self.revision.entries_move {
                let (out, abbreviations) = (&mut self.copy, &mut self.abbreviations);
                let targets = self.revision.call_targets;
                self.declarations
                    .redirect(unit, &mut self.slots, targets, |name| {
                        declarations::write(out.insert(offset.0), abbreviations, name)
                    })?;
            }
        } else if is_root {
            edits::move_unit(&mut self.slots, &extent, moves, &mut self.lists);
        } else {
            let code = edits::move_scope(
                unit,
                &mut self.slots,
                &extent,
                moves,
                &mut self.cuts,
                &mut self.lists,
            )?;
            if !extent.ranges.is_empty() {
                let is_clobbered =
                    |code: &Ranges| code.iter().any(|&it| !moves.clobbers.over(it).is_empty());
                opened.clobbered = code.filter(is_clobbered).map(Rc::new);
            }
            opened.calls = self.revision.frames.calls_in(offset);
            let stops = self.revision.stops;
            let rest = &stops[stops.partition_point(|stop| stop.scope < offset)..];
            opened.stops = &rest[..rest.partition_point(|stop| stop.scope == offset)];
        }
        edits::renew(&mut self.slots, self.revision.renewed, is_root);
        edits::move_lists(unit, &mut self.slots, moves, &mut self.lists)
    }

    /// Replaces the entry's `code`, unless its abbreviation still fits.
    fn reshape(&mut self, code: std::ops::Range<usize>, old: &Abbreviation, has_children: bool) {
        let encoding = self.unit.encoding();
        let is_same = |slot: &Slot<'_>| slot.shape(encoding) == Some(slot.specification);
        if has_children == old.has_children() && self.slots.iter().all(is_same) {
            return;
        }
        let mut slots = self.slots.iter().peekable();
        let shapes = old.attributes().iter().enumerate();
        let shapes = shapes.filter_map(|(index, &kept)| {
            let slot = slots.next_if(|slot| slot.index == index);
            slot.map_or(Some(kept), |slot| slot.shape(encoding))
        });
        (self.abbreviations).write_code(self.copy.replace(code), old.tag(), has_children, shapes);
    }

    /// Returns the place of a repeated entry's `DW_AT_sibling`.
    fn write_slots(&mut self) -> Option<Field> {
        let mut sibling = None;
        for slot in &self.slots {
            match (slot.attribute.name(), slot.edit, &self.repeat) {
                (constants::DW_AT_sibling, Edit::Reference(_), Some(_)) => {
                    sibling = Some(self.copy.replace(slot.bytes.clone()).reserve(4));
                }
                _ => slot.write(
                    &mut self.copy,
                    self.unit.encoding(),
                    self.revision.renewed.dwo_path,
                ),
            }
        }
        sibling
    }

    /// `end` is the old offset behind the entry and its children.
    fn close(&mut self, closed: &Open<'_>, end: usize) {
        self.cuts.truncate(closed.inherited_cuts);
        if let Some(field) = closed.sibling {
            let next = self.copy.position(end) as u64;
            self.copy.out.links.push(Link {
                field,
                target: Target::InBatch(next),
            });
        }
    }

    fn writer(&mut self, before: usize) -> Writer<'_, 'a> {
        Writer {
            out: self.copy.insert(before),
            abbreviations: &mut self.abbreviations,
            lists: &mut self.lists,
            encoding: self.unit.encoding(),
        }
    }

    fn add_children(&mut self, parent: &Open<'_>, before: usize) {
        self.add_stops(parent.stops, before);
        if !parent.calls.is_empty() {
            let frames = self.revision.frames;
            frames.write_calls(parent.calls, &mut self.writer(before));
        }
    }

    /// Adds a lexical block of one byte for each. Its label is a declaration, which no index has to list.
    fn add_stops(&mut self, stops: &[Stop], before: usize) {
        let spec = |name: DwAt, form| AttributeSpecification::new(name, form, None);
        for &Stop { address, .. } in stops {
            let (out, abbreviations) = (self.copy.insert(before), &mut self.abbreviations);
            let low = spec(constants::DW_AT_low_pc, constants::DW_FORM_addr);
            let block = [low, spec(constants::DW_AT_high_pc, constants::DW_FORM_addr)];
            abbreviations.write_code(out, constants::DW_TAG_lexical_block, true, block);
            out.number(address, 8);
            out.number(address + 1, 8);
            let label = [
                low,
                spec(constants::DW_AT_name, constants::DW_FORM_string),
                spec(constants::DW_AT_declaration, constants::DW_FORM_flag),
            ];
            abbreviations.write_code(out, constants::DW_TAG_label, false, label);
            out.number(address, 8);
            out.bytes.extend(STOP_LABEL);
            out.bytes.extend([1, 0]);
        }
    }
}
