//! Bytes under construction, with fields that are filled in once everything has its place.

use gimli::Format;

use super::{Problem, Result};
use crate::elf::write_uleb;

/// What a unit can add to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Table {
    Abbreviations,
    Ranges,
    Locations,
    Lines,
    Addresses,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    /// The entry that had this offset in the same unit.
    InUnit(u64),
    /// The entry that had this offset in `.debug_info`.
    InSection(u64),
    /// This place in what the unit adds to a table.
    Added(Table, u64),
}

/// The place of a number whose size is settled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    pub(super) at: usize,
    pub(super) width: u8,
    pub(super) is_uleb: bool,
}

impl Field {
    pub(super) fn fixed(at: usize, width: u8) -> Self {
        Self {
            at,
            width,
            is_uleb: false,
        }
    }

    pub(super) fn set(self, bytes: &mut [u8], value: u64) -> Result<()> {
        let bits = u32::from(self.width) * if self.is_uleb { 7 } else { 8 };
        if value.unbounded_shr(bits) != 0 {
            return Err(Problem::Overflow);
        }
        let field = &mut bytes[self.at..][..self.width.into()];
        if !self.is_uleb {
            field.copy_from_slice(&value.to_le_bytes()[..field.len()]);
            return Ok(());
        }
        for (index, byte) in (0..self.width).zip(field) {
            let more = if index + 1 < self.width { 0x80 } else { 0 };
            *byte = value.unbounded_shr(u32::from(index) * 7) as u8 & 0x7f | more;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub(super) field: Field,
    pub(super) target: Target,
}

#[derive(Default)]
pub(super) struct Buffer {
    pub(super) bytes: Vec<u8>,
    pub(super) links: Vec<Link>,
}

impl Buffer {
    pub(super) fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(super) fn number(&mut self, value: u64, width: u8) {
        self.bytes.extend(&value.to_le_bytes()[..width.into()]);
    }

    pub(super) fn uleb(&mut self, value: u64) {
        write_uleb(&mut self.bytes, value);
    }

    /// Leaves room for a number.
    pub(super) fn reserve(&mut self, width: u8) -> Field {
        let field = Field::fixed(self.bytes.len(), width);
        self.number(0, width);
        field
    }

    pub(super) fn link(&mut self, target: Target, width: u8) {
        let field = self.reserve(width);
        self.links.push(Link { field, target });
    }

    /// Fills in the links whose target `resolve` knows, and keeps the others.
    pub(super) fn fill(&mut self, resolve: impl Fn(Target) -> Option<u64>) -> Result<()> {
        for link in std::mem::take(&mut self.links) {
            match resolve(link.target) {
                Some(value) => link.field.set(&mut self.bytes, value)?,
                None => self.links.push(link),
            }
        }
        Ok(())
    }

    /// Starts a record with the length field that most DWARF records have.
    pub(super) fn open(&mut self, format: Format) -> Field {
        if format == Format::Dwarf64 {
            self.bytes.extend([0xff; 4]);
        }
        self.reserve(format.word_size())
    }

    pub(super) fn close(&mut self, length: Field) -> Result<()> {
        let size = self.bytes.len() - length.at - usize::from(length.width);
        length.set(&mut self.bytes, size as u64)
    }
}

/// How the offsets of a unit's entries have changed.
#[derive(Default)]
pub(super) struct Shifts(Vec<(u64, u64)>);

impl Shifts {
    /// Entries must be noted in order.
    pub(super) fn note(&mut self, old: u64, new: u64) {
        let (last_old, last_new) = self.0.last().copied().unwrap_or_default();
        if old - last_old != new - last_new {
            self.0.push((old, new));
        }
    }

    pub(super) fn apply(&self, old: u64) -> u64 {
        match self.0[..self.0.partition_point(|it| it.0 <= old)].last() {
            Some(&(last_old, last_new)) => last_new.saturating_add(old - last_old),
            None => old,
        }
    }
}
