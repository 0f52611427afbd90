//! Abbreviations: the shapes of a unit's entries.
//!
//! An entry starts with a code, which a table turns into a tag and a list of attributes with their
//! forms. A unit that needs new shapes gets a private copy of its table with those at the end.

use gimli::{AttributeSpecification, DwForm, DwTag, Reader as _, Section as _, constants};
use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Target};
use super::{Result, Unit};
use crate::format::elf::{write_sleb, write_uleb};

#[derive(Clone, Default)]
pub(super) struct Abbreviations<'a> {
    /// Without its terminator.
    old: &'a [u8],
    last_code: u64,
    /// The added shapes, numbered in the order of their first use.
    added: FxHashMap<Vec<u8>, usize>,
    shape: Vec<u8>,
    /// The code of the first of them.
    first_code: u64,
    /// The size of those codes, if they are left open until the batches are merged.
    open_width: Option<u8>,
    /// Whether any entry can refer to another unit's.
    pub(super) has_outside_references: bool,
    /// Whether any entry can describe a range of code.
    pub(super) has_code: bool,
    pub(super) has_location_lists: bool,
}

impl<'a> Abbreviations<'a> {
    pub(super) fn read(unit: Unit<'a>) -> Result<Self> {
        let mut start = *unit.dwarf.debug_abbrev.reader();
        start.skip(unit.header.debug_abbrev_offset().0)?;
        let mut table = Self::default();
        let mut rest = start;
        while !rest.is_empty()
            && let code @ 1.. = rest.read_uleb128()?
        {
            table.last_code = table.last_code.max(code);
            rest.skip_leb128()?;
            rest.read_u8()?;
            while let (name @ 1.., form) = (rest.read_uleb128_u16()?, rest.read_uleb128_u16()?) {
                match DwForm(form) {
                    constants::DW_FORM_implicit_const => rest.skip_leb128()?,
                    constants::DW_FORM_ref_addr | constants::DW_FORM_indirect => {
                        table.has_outside_references = true
                    }
                    _ => {}
                }
                table.has_location_lists |=
                    can_name_locations(gimli::DwAt(name), DwForm(form), unit.header.version());
                table.has_code |=
                    name == constants::DW_AT_high_pc.0 || name == constants::DW_AT_ranges.0;
            }
            table.old = &start.slice()[..rest.offset_from(start)];
        }
        table.first_code = table.last_code.wrapping_add(1);
        Ok(table)
    }

    /// Prepares for batches of entries that each get a clone, to be `merge`d back in order.
    ///
    /// A batch must know the size of a code before its value, and LLVM misreads an entry whose code
    /// is padded. So the new codes start where they all have one size.
    pub(super) fn leave_codes_open(&mut self) {
        let highest = self.last_code.saturating_mul(2).saturating_add(1 << 11);
        let width = (highest.ilog2() / 7 + 1).min(8);
        self.first_code = self.first_code.max(1 << (7 * (width - 1)));
        self.open_width = Some(width as u8);
    }

    pub(super) fn write_code(
        &mut self,
        out: &mut Buffer,
        tag: DwTag,
        has_children: bool,
        attributes: impl IntoIterator<Item = AttributeSpecification>,
    ) {
        let shape = &mut self.shape;
        shape.clear();
        write_uleb(shape, tag.0.into());
        shape.push(has_children.into());
        for attribute in attributes {
            write_uleb(shape, attribute.name().0.into());
            write_uleb(shape, attribute.form().0.into());
            if let Some(value) = attribute.implicit_const_value() {
                write_sleb(shape, value);
            }
        }
        shape.extend([0, 0]);
        let number = number_of(&mut self.added, shape);
        match self.open_width {
            Some(width) => out.link_uleb(Target::Shape(number), width),
            None => out.uleb(self.code(number)),
        }
    }

    fn code(&self, number: usize) -> u64 {
        self.first_code.wrapping_add(number as u64)
    }

    fn added_in_order(&self) -> Vec<&[u8]> {
        let mut shapes = vec![&[][..]; self.added.len()];
        for (shape, &number) in &self.added {
            shapes[number] = shape;
        }
        shapes
    }

    /// Takes over the shapes of the next batch, and returns the code of each.
    pub(super) fn merge(&mut self, later: &Self) -> Vec<u64> {
        let shapes = later.added_in_order().into_iter();
        let code = |shape| {
            let number = number_of(&mut self.added, shape);
            self.code(number)
        };
        shapes.map(code).collect()
    }

    /// The private table, or nothing if none is needed.
    pub(super) fn finish(&self) -> Vec<u8> {
        if self.added.is_empty() {
            return Vec::new();
        }
        let mut table = self.old.to_vec();
        // Readers find a code faster if none is missing.
        for unused in self.last_code.saturating_add(1)..self.first_code.min(0x80) {
            table.extend([unused as u8, constants::DW_TAG_label.0 as u8, 0, 0, 0]);
        }
        for (number, shape) in self.added_in_order().into_iter().enumerate() {
            write_uleb(&mut table, self.code(number));
            table.extend(shape);
        }
        table.push(0);
        table
    }
}

fn number_of(added: &mut FxHashMap<Vec<u8>, usize>, shape: &[u8]) -> usize {
    added.get(shape).copied().unwrap_or_else(|| {
        added.insert(shape.to_vec(), added.len());
        added.len() - 1
    })
}

fn can_name_locations(name: gimli::DwAt, form: DwForm, version: u16) -> bool {
    let is_offset = match form {
        constants::DW_FORM_data4 | constants::DW_FORM_data8 => version < 4,
        constants::DW_FORM_sec_offset | constants::DW_FORM_indirect => true,
        _ => return form == constants::DW_FORM_loclistx,
    };
    is_offset
        && matches!(
            name,
            constants::DW_AT_location
                | constants::DW_AT_frame_base
                | constants::DW_AT_string_length
                | constants::DW_AT_return_addr
                | constants::DW_AT_data_member_location
                | constants::DW_AT_segment
                | constants::DW_AT_static_link
                | constants::DW_AT_use_location
                | constants::DW_AT_vtable_elem_location
                | constants::DW_AT_loclists_base
        )
}
