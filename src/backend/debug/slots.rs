//! The attributes of an entry that may have to change, and how each change is written.

use std::path::Path;

use gimli::{
    Attribute, AttributeSpecification, AttributeValue, DwAt, DwForm, Encoding, Format, Range,
    constants,
};

use super::buffer::{Field, Link, Splicer, Target};
use super::expressions;
use crate::format::elf::Reader;

/// The offset of a function's own sequence in the line table, which a split function lacks.
pub(super) const DW_AT_LLVM_STMT_SEQUENCE: DwAt = DwAt(0x3e0c);

#[derive(Clone, Copy)]
pub(super) enum Edit {
    Keep,
    Drop,
    /// Always stored in the entry: a slot in `.debug_addr` may have other users.
    Address(u64),
    /// `DW_AT_high_pc` for this range.
    End(Range),
    /// To the entry that had this offset in the unit. It gets four bytes, as entries move apart.
    Reference(u64),
    /// To an entry that has been added at this place in the batch.
    Added(u64),
    /// The new path of the unit's `.dwo` file.
    DwoPath,
    Offset(DwAt, Target),
    Index(DwAt, DwForm, u64),
}

impl Edit {
    /// The name and form that it gives an attribute, if any.
    pub(super) fn shape(self, name: DwAt, encoding: Encoding) -> Option<AttributeSpecification> {
        let Encoding {
            version, format, ..
        } = encoding;
        let (name, form) = match self {
            Self::Keep | Self::Drop => return None,
            Self::Address(_) => (name, constants::DW_FORM_addr),
            Self::End(_) if version < 4 => (name, constants::DW_FORM_addr),
            Self::End(_) => (name, constants::DW_FORM_data4),
            Self::DwoPath => (name, constants::DW_FORM_string),
            Self::Reference(_) | Self::Added(_) => (name, constants::DW_FORM_ref4),
            Self::Offset(name, _) if version >= 4 => (name, constants::DW_FORM_sec_offset),
            Self::Offset(name, _) if format == Format::Dwarf32 => (name, constants::DW_FORM_data4),
            Self::Offset(name, _) => (name, constants::DW_FORM_data8),
            Self::Index(name, form, _) => (name, form),
        };
        Some(AttributeSpecification::new(name, form, None))
    }
}

/// An attribute of the entry that is being copied.
pub(super) struct Slot<'a> {
    pub(super) specification: AttributeSpecification,
    pub(super) attribute: Attribute<Reader<'a>>,
    /// Its place among the entry's attributes.
    pub(super) index: usize,
    /// Its value's place in the unit.
    pub(super) bytes: std::ops::Range<usize>,
    /// Whether its form is an address, or the name of a list or table.
    pub(super) can_name_code: bool,
    pub(super) edit: Edit,
}

impl<'a> Slot<'a> {
    /// Most constants and strings need none.
    #[inline(always)]
    pub(super) fn new(
        specification: AttributeSpecification,
        attribute: Attribute<Reader<'a>>,
        index: usize,
        bytes: std::ops::Range<usize>,
        entries_move: bool,
    ) -> Option<Self> {
        let (can_name_code, edit) = match attribute.raw_value() {
            AttributeValue::Addr(_)
            | AttributeValue::DebugAddrIndex(_)
            | AttributeValue::SecOffset(_)
            | AttributeValue::DebugLocListsIndex(_)
            | AttributeValue::DebugRngListsIndex(_) => (true, Edit::Keep),
            AttributeValue::UnitRef(old) if entries_move => (false, Edit::Reference(old.0 as u64)),
            AttributeValue::DebugInfoRef(_)
            | AttributeValue::Exprloc(_)
            | AttributeValue::Block(_) => (false, Edit::Keep),
            _ => match specification.name() {
                constants::DW_AT_high_pc
                | constants::DW_AT_entry_pc
                | constants::DW_AT_GNU_locviews
                | constants::DW_AT_dwo_name
                | constants::DW_AT_GNU_dwo_name
                | DW_AT_LLVM_STMT_SEQUENCE => (false, Edit::Keep),
                _ => return None,
            },
        };
        Some(Self {
            specification,
            attribute,
            index,
            bytes,
            can_name_code,
            edit,
        })
    }

    /// Its name and form after the edit.
    pub(super) fn shape(&self, encoding: Encoding) -> Option<AttributeSpecification> {
        match self.edit {
            Edit::Keep => Some(self.specification),
            edit => edit.shape(self.attribute.name(), encoding),
        }
    }

    pub(super) fn write(
        &self,
        copy: &mut Splicer<'_>,
        encoding: Encoding,
        dwo_path: Option<&Path>,
    ) {
        let bytes = self.bytes.clone();
        match self.edit {
            Edit::Keep => self.find_links(copy, encoding),
            Edit::Reference(old) if self.specification.form() == constants::DW_FORM_ref4 => {
                let field = Field::fixed(copy.position(bytes.start), 4);
                let target = Target::InUnit(old);
                copy.out.links.push(Link { field, target });
            }
            Edit::Reference(old) => copy.replace(bytes).link(Target::InUnit(old), 4),
            Edit::Added(place) => copy.replace(bytes).link(Target::InBatch(place), 4),
            Edit::Drop => _ = copy.replace(bytes),
            Edit::DwoPath => {
                let path = dwo_path.map_or(&[][..], |it| it.as_os_str().as_encoded_bytes());
                copy.replace(bytes).bytes.extend(path.iter().chain(&[0]));
            }
            Edit::Address(address) => copy.replace(bytes).number(address, 8),
            Edit::End(range) if encoding.version < 4 => copy.replace(bytes).number(range.end, 8),
            Edit::End(range) => copy.replace(bytes).number(range.end - range.begin, 4),
            Edit::Offset(_, target) => copy
                .replace(bytes)
                .link(target, encoding.format.word_size()),
            Edit::Index(_, _, index) => copy.replace(bytes).uleb(index),
        }
    }

    /// Notes the references in a value that keeps its form.
    fn find_links(&self, copy: &mut Splicer<'_>, encoding: Encoding) {
        let (end, attribute) = (copy.position(self.bytes.end), &self.attribute);
        let links = &mut copy.out.links;
        let expression = match attribute.raw_value() {
            AttributeValue::DebugInfoRef(old) => {
                let width = if encoding.version == 2 {
                    encoding.address_size
                } else {
                    encoding.format.word_size()
                };
                links.push(Link {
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
        expressions::find_links(expression.slice(), end - expression.len(), encoding, links);
    }
}
