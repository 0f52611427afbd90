//! Bytes under construction, with fields that are filled in once everything has its place.

use gimli::Format;

use super::{Problem, Result};
use crate::format::elf::write_uleb;

/// What a unit can add to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Table {
    Abbreviations,
    Ranges,
    Locations,
    Lines,
    LineStrings,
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
    /// The value that pointers to the function at this old address now have.
    Pointer(u64),
    /// This place in the copy of a batch of entries.
    InBatch(u64),
    /// The code of the abbreviation that a batch of entries added as this number.
    Shape(usize),
    /// The origin with this number, of those that a unit gets for its inlined calls.
    Origin(usize),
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

    pub(super) fn uleb(at: usize, width: u8) -> Self {
        Self {
            at,
            width,
            is_uleb: true,
        }
    }

    #[inline]
    pub(super) fn set(self, bytes: &mut [u8], value: u64) -> Result<()> {
        let bits = u32::from(self.width) * if self.is_uleb { 7 } else { 8 };
        if value.unbounded_shr(bits) != 0 {
            return Err(Problem::Overflow);
        }
        let field = &mut bytes[self.at..][..self.width.into()];
        if let (Ok(word), false) = (<&mut [u8; 4]>::try_from(&mut *field), self.is_uleb) {
            // Nearly all are of this size, which needs no call to copy.
            *word = (value as u32).to_le_bytes();
            return Ok(());
        }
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

    #[inline]
    pub(super) fn number(&mut self, value: u64, width: u8) {
        let end = self.bytes.len() + usize::from(width);
        self.bytes.extend(value.to_le_bytes());
        self.bytes.truncate(end);
    }

    #[inline]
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

    /// Leaves room for a LEB128 that is padded to `width`.
    pub(super) fn link_uleb(&mut self, target: Target, width: u8) {
        let field = Field::uleb(self.reserve(width).at, width);
        self.links.push(Link { field, target });
    }

    /// Fills in the links whose target `resolve` knows, and keeps the others.
    pub(super) fn fill(&mut self, resolve: impl Fn(Target) -> Option<u64>) -> Result<()> {
        let mut fits = true;
        self.links.retain(|link| {
            let value = resolve(link.target);
            fits &= value.is_none_or(|value| link.field.set(&mut self.bytes, value).is_ok());
            value.is_none()
        });
        fits.then_some(()).ok_or(Problem::Overflow)
    }

    /// Puts buffers end to end.
    pub(super) fn join(buffers: Vec<Self>) -> Self {
        let mut joined = Self {
            bytes: Vec::with_capacity(buffers.iter().map(|it| it.bytes.len()).sum()),
            links: Vec::with_capacity(buffers.iter().map(|it| it.links.len()).sum()),
        };
        for Self { bytes, mut links } in buffers {
            for link in &mut links {
                link.field.at += joined.bytes.len();
            }
            joined.bytes.extend(bytes);
            joined.links.extend(links);
        }
        joined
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

/// A copy of some bytes with changes, which must be made in order. What lies between two changes
/// is copied in one go.
pub(super) struct Splicer<'a> {
    pub(super) old: &'a [u8],
    /// The old bytes before this are dealt with.
    pub(super) passed: usize,
    pub(super) out: Buffer,
}

impl Splicer<'_> {
    /// Where an old byte will be, if nothing more is changed before it.
    pub(super) fn position(&self, old: usize) -> usize {
        self.out.bytes.len() + (old - self.passed)
    }

    /// Leaves out some old bytes. What is written to the result stands in their place.
    #[inline]
    pub(super) fn replace(&mut self, old: std::ops::Range<usize>) -> &mut Buffer {
        if old.start > self.passed {
            self.out.bytes.extend(&self.old[self.passed..old.start]);
        }
        self.passed = old.end;
        &mut self.out
    }

    pub(super) fn insert(&mut self, before: usize) -> &mut Buffer {
        self.replace(before..before)
    }
}
