//! Abbreviations: the shapes of a unit's entries.
//!
//! An entry starts with a code, which a table turns into a tag and a list of attributes with their
//! forms. A unit that needs new shapes gets a private copy of its table with those at the end.

use gimli::{AttributeSpecification, DwForm, DwTag, Reader as _, Section as _, constants};
use rustc_hash::FxHashMap;

use super::{Result, Unit};
use crate::elf::{write_sleb, write_uleb};

pub(super) struct Abbreviations<'a> {
    /// Without its terminator.
    old: &'a [u8],
    last_code: u64,
    added: Vec<u8>,
    codes: FxHashMap<Vec<u8>, u64>,
    shape: Vec<u8>,
    /// Whether any entry can refer to another unit's.
    pub(super) has_outside_references: bool,
    /// Whether any entry can describe a range of code.
    pub(super) has_code: bool,
}

impl<'a> Abbreviations<'a> {
    pub(super) fn read(unit: Unit<'a>) -> Result<Self> {
        let mut start = *unit.dwarf.debug_abbrev.reader();
        start.skip(unit.header.debug_abbrev_offset().0)?;
        let mut table = Self {
            old: &[],
            last_code: 0,
            added: Vec::new(),
            codes: FxHashMap::default(),
            shape: Vec::new(),
            has_outside_references: false,
            has_code: false,
        };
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
                table.has_code |=
                    name == constants::DW_AT_high_pc.0 || name == constants::DW_AT_ranges.0;
            }
            table.old = &start.slice()[..rest.offset_from(start)];
        }
        Ok(table)
    }

    pub(super) fn code_for(
        &mut self,
        tag: DwTag,
        has_children: bool,
        attributes: impl IntoIterator<Item = AttributeSpecification>,
    ) -> u64 {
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
        if let Some(&code) = self.codes.get(shape) {
            return code;
        }
        self.last_code = self.last_code.wrapping_add(1);
        write_uleb(&mut self.added, self.last_code);
        self.added.extend(&*shape);
        self.codes.insert(shape.clone(), self.last_code);
        self.last_code
    }

    /// The private table, if one is needed.
    pub(super) fn finish(self) -> Option<Vec<u8>> {
        (!self.added.is_empty()).then(|| [self.old, &self.added, &[0]].concat())
    }
}
