//! Copying a unit's tree of entries, with new addresses.
//!
//! An entry is an abbreviation code and its attributes' values; children follow, up to a zero
//! byte. Entries that name moved code change their shape and size, and some are added, so every
//! reference to an entry becomes a link. All else is copied byte for byte.

use gimli::{
    Abbreviation, Attribute, AttributeSpecification, AttributeValue, DwAt, DwTag, EntriesRaw,
    UnitOffset, constants,
};

use super::abbreviations::Abbreviations;
use super::breakpoints::Stop;
use super::buffer::{Buffer, Field, Link, Shifts, Table, Target};
use super::edits::{self, Edit, Renewed, Slot};
use super::lists::Lists;
use super::moves::{Fragment, Moves};
use super::scopes::Extent;
use super::{Result, Unit, expressions};
use crate::elf::Reader;

/// The name of the label that keeps gdb from dropping an added block as empty.
const STOP_LABEL: &[u8] = b"__copy\0";

pub(super) struct Tree {
    pub(super) info: Buffer,
    pub(super) shifts: Shifts,
    /// The unit's private table, if it needs one.
    pub(super) abbreviations: Option<Vec<u8>>,
}

/// An entry whose children are being copied.
struct Open<'a> {
    /// Its `DW_AT_sibling`.
    sibling: Option<Field>,
    stops: &'a [Stop],
    /// How many cuts its ancestors made.
    inherited_cuts: usize,
    is_discarded: bool,
}

/// A call site, which is written once for each copy of its call.
struct Repeat {
    offset: UnitOffset,
    depth: usize,
    copies: Vec<Fragment>,
    written: usize,
}

struct Copier<'a, 'b> {
    unit: Unit<'a>,
    old: &'a [u8],
    moves: &'b Moves,
    no_moves: Moves,
    stops: &'b [Stop],
    renewed: Renewed<'b>,
    lists: &'b mut Lists<'a>,
    abbreviations: Abbreviations<'a>,
    out: Buffer,
    shifts: Shifts,
    open: Vec<Open<'b>>,
    cuts: Vec<u64>,
    repeat: Option<Repeat>,
    slots: Vec<Slot<'a>>,
}

/// `old` is the unit's bytes, header included.
pub(super) fn copy<'a>(
    unit: Unit<'a>,
    old: &'a [u8],
    moves: &Moves,
    stops: &[Stop],
    renewed: Renewed<'_>,
    lists: &mut Lists<'a>,
) -> Result<Tree> {
    let mut copier = Copier {
        unit,
        old,
        moves,
        no_moves: Moves::default(),
        stops,
        renewed,
        lists,
        abbreviations: Abbreviations::read(unit)?,
        out: Buffer::default(),
        shifts: Shifts::default(),
        open: Vec::new(),
        cuts: Vec::new(),
        repeat: None,
        slots: Vec::new(),
    };
    let format = unit.header.format();
    copier.out.bytes.reserve(old.len() + old.len() / 16);
    let length = copier.out.open(format);
    let after_length = copier.out.bytes.len();
    copier
        .out
        .bytes
        .extend(&old[after_length..unit.header.header_size()]);
    copier.copy_all()?;

    let Copier {
        mut out,
        shifts,
        abbreviations,
        ..
    } = copier;
    out.close(length)?;
    let abbreviations = abbreviations.finish();
    if abbreviations.is_some() {
        let version_and_kind = if unit.header.version() < 5 { 2 } else { 4 };
        out.links.push(Link {
            field: Field::fixed(after_length + version_and_kind, format.word_size()),
            target: Target::Added(Table::Abbreviations, 0),
        });
    }
    Ok(Tree {
        info: out,
        shifts,
        abbreviations,
    })
}

impl<'a, 'b> Copier<'a, 'b> {
    fn copy_all(&mut self) -> Result<()> {
        let unit = self.unit.unit;
        let mut entries = unit.entries_raw(None)?;
        while !entries.is_empty() {
            let offset = entries.next_offset();
            if self
                .repeat
                .as_ref()
                .is_none_or(|repeat| repeat.written == 0)
            {
                self.shifts.note(offset.0 as u64, self.out.len());
            }
            match entries.read_abbreviation()? {
                Some(abbreviation) => self.entry(offset, abbreviation, &mut entries)?,
                None => self.close(true)?,
            }
            if let Some(repeat) = self
                .repeat
                .as_mut()
                .filter(|it| it.depth == self.open.len())
            {
                repeat.written += 1;
                match repeat.written < repeat.copies.len() {
                    true => entries = unit.entries_raw(Some(repeat.offset))?,
                    false => self.repeat = None,
                }
            }
        }
        Ok(())
    }

    fn entry(
        &mut self,
        offset: UnitOffset,
        abbreviation: &Abbreviation,
        entries: &mut EntriesRaw<'_, Reader<'a>>,
    ) -> Result<()> {
        let code = &self.old[offset.0..entries.next_offset().0];
        self.slots.clear();
        let mut names_code = false;
        for &specification in abbreviation.attributes() {
            let start = entries.next_offset().0;
            let attribute = entries.read_attribute_inline(specification)?;
            names_code |= edits::can_name_code(&attribute);
            self.slots.push(Slot {
                specification,
                attribute,
                bytes: &self.old[start..entries.next_offset().0],
                edit: edits::for_reference(&attribute, !self.moves.is_empty()),
            });
        }
        let mut opened = Open {
            sibling: None,
            stops: &[],
            inherited_cuts: self.cuts.len(),
            is_discarded: self.open.last().is_some_and(|parent| parent.is_discarded),
        };
        if names_code {
            self.edit(offset, abbreviation.tag(), &mut opened)?;
        }

        let has_children = abbreviation.has_children() || !opened.stops.is_empty();
        let version = self.unit.header.version();
        let shape = |slot: &Slot<'_>| slot.shape(version, self.unit.header.format());
        if has_children == abbreviation.has_children()
            && self
                .slots
                .iter()
                .all(|slot| shape(slot) == Some(slot.specification))
        {
            self.out.bytes.extend(code);
        } else {
            let code = self.abbreviations.code_for(
                abbreviation.tag(),
                has_children,
                self.slots.iter().filter_map(shape),
            );
            self.out.uleb(code);
        }
        opened.sibling = self.write_attributes();
        self.open.push(opened);
        if !abbreviation.has_children() {
            self.close(has_children)?;
        }
        Ok(())
    }

    fn edit(&mut self, offset: UnitOffset, tag: DwTag, opened: &mut Open<'b>) -> Result<()> {
        let (unit, is_root) = (self.unit, self.open.is_empty());
        let extent = Extent::read(unit, self.slots.iter().map(|slot| slot.attribute))?;
        opened.is_discarded |= extent.is_discarded(tag);
        let moves = if opened.is_discarded {
            &self.no_moves
        } else {
            self.moves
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
        } else if is_root {
            edits::move_unit(&mut self.slots, &extent, moves, self.lists);
        } else {
            edits::move_scope(
                unit,
                &mut self.slots,
                &extent,
                moves,
                &mut self.cuts,
                self.lists,
            )?;
            let rest = &self.stops[self.stops.partition_point(|stop| stop.scope < offset)..];
            opened.stops = &rest[..rest.partition_point(|stop| stop.scope == offset)];
        }
        edits::renew(&mut self.slots, self.renewed, is_root);
        edits::move_lists(unit, &mut self.slots, moves, self.lists)
    }

    /// Returns the place of `DW_AT_sibling`.
    fn write_attributes(&mut self) -> Option<Field> {
        let (encoding, out) = (self.unit.encoding(), &mut self.out);
        let word = encoding.format.word_size();
        let mut sibling = None;
        for slot in &self.slots {
            match slot.edit {
                Edit::Keep => copy_value(out, slot.attribute, slot.bytes, encoding),
                Edit::Drop => {}
                Edit::DwoPath => {
                    let path = self
                        .renewed
                        .dwo_path
                        .map(|it| it.as_os_str().as_encoded_bytes());
                    out.bytes
                        .extend(path.unwrap_or_default().iter().chain(&[0]));
                }
                Edit::Address(address) => out.number(address, 8),
                Edit::End(range) if encoding.version < 4 => out.number(range.end, 8),
                Edit::End(range) => out.number(range.end - range.begin, 4),
                Edit::Reference(_) if slot.attribute.name() == constants::DW_AT_sibling => {
                    sibling = Some(out.reserve(4))
                }
                Edit::Reference(old) => out.link(Target::InUnit(old), 4),
                Edit::Offset(_, target) => out.link(target, word),
                Edit::Index(_, _, index) => out.uleb(index),
            }
        }
        sibling
    }

    /// Ends the innermost open entry, or else copies a byte of padding.
    fn close(&mut self, has_children: bool) -> Result<()> {
        let closed = self.open.pop();
        for stop in closed.iter().flat_map(|it| it.stops) {
            self.add_stop(stop.address);
        }
        self.out.bytes.extend(has_children.then_some(0));
        if let Some(closed) = closed {
            self.cuts.truncate(closed.inherited_cuts);
            let next = self.out.len();
            closed
                .sibling
                .map(|field| field.set(&mut self.out.bytes, next))
                .transpose()?;
        }
        Ok(())
    }

    /// Adds a lexical block of one byte. Its label is a declaration, which no index has to list.
    fn add_stop(&mut self, address: u64) {
        let spec = |name: DwAt, form| AttributeSpecification::new(name, form, None);
        let low = spec(constants::DW_AT_low_pc, constants::DW_FORM_addr);
        let block = [low, spec(constants::DW_AT_high_pc, constants::DW_FORM_addr)];
        self.out.uleb(
            self.abbreviations
                .code_for(constants::DW_TAG_lexical_block, true, block),
        );
        self.out.number(address, 8);
        self.out.number(address + 1, 8);
        let label = [
            low,
            spec(constants::DW_AT_name, constants::DW_FORM_string),
            spec(constants::DW_AT_declaration, constants::DW_FORM_flag),
        ];
        self.out.uleb(
            self.abbreviations
                .code_for(constants::DW_TAG_label, false, label),
        );
        self.out.number(address, 8);
        self.out.bytes.extend(STOP_LABEL);
        self.out.bytes.extend([1, 0]);
    }
}

fn copy_value(
    out: &mut Buffer,
    attribute: Attribute<Reader<'_>>,
    bytes: &[u8],
    encoding: gimli::Encoding,
) {
    out.bytes.extend(bytes);
    let end = out.bytes.len();
    let expression = match attribute.raw_value() {
        AttributeValue::DebugInfoRef(old) => {
            let width = if encoding.version == 2 {
                encoding.address_size
            } else {
                encoding.format.word_size()
            };
            out.links.push(Link {
                field: Field::fixed(end - usize::from(width), width),
                target: Target::InSection(old.0 as u64),
            });
            return;
        }
        AttributeValue::Exprloc(expression) => expression.0,
        // Before DWARF 4, only an attribute's name tells an expression from other bytes.
        AttributeValue::Block(block)
            if encoding.version < 4 && attribute.name() != constants::DW_AT_const_value =>
        {
            block
        }
        _ => return,
    };
    expressions::find_links(
        expression.slice(),
        end - expression.len(),
        encoding,
        &mut out.links,
    );
}
