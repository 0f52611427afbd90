//! Writing a package: the units' parts of each section end to end, and an index of those parts.

use std::collections::BTreeMap;

use gimli::SectionId;
use rustc_hash::FxHashMap;

use super::{COLUMNS, Key, Member};
use crate::backend::debug::Result;
use crate::backend::debug::buffer::{Buffer, Field};
use crate::backend::output::NonLoaded;
use crate::format::elf::reader;

pub(super) fn pack<'a>(
    members: impl Iterator<Item = (Key, Member<'a>, gimli::Encoding)>,
) -> Result<Vec<NonLoaded>> {
    let mut writer = Writer::default();
    let (mut compile_rows, mut type_rows, mut version) = (Vec::new(), Vec::new(), 0);
    for (key, member, encoding) in members {
        let row: Result<Vec<_>> = COLUMNS
            .iter()
            .map(|&(id, _)| writer.add(&member, id, encoding))
            .collect();
        match key {
            Key::Compile(id) => compile_rows.push((id, row?)),
            Key::Type(signature) => type_rows.push((signature, row?)),
        }
        version = encoding.version;
    }
    let mut sections = writer.sections;
    sections.insert(
        SectionId::DebugCuIndex,
        write_index(&compile_rows, version)?,
    );
    sections.insert(SectionId::DebugTuIndex, write_index(&type_rows, version)?);
    let sections = sections.into_iter().filter(|(_, bytes)| !bytes.is_empty());
    Ok(sections
        .filter_map(|(id, bytes)| Some(NonLoaded::new(id.dwo_name()?, bytes)))
        .collect())
}

/// The offset and size of a unit's part of a section.
type Cell = [u64; 2];

#[derive(Default)]
struct Writer<'a> {
    sections: BTreeMap<SectionId, Vec<u8>>,
    /// The parts written so far, by their place in memory: a file's units share most of theirs.
    cells: FxHashMap<*const [u8], Cell>,
    strings: FxHashMap<&'a [u8], u64>,
}

impl<'a> Writer<'a> {
    fn add(
        &mut self,
        member: &Member<'a>,
        id: SectionId,
        encoding: gimli::Encoding,
    ) -> Result<Cell> {
        let part = member.part(id);
        if part.is_empty() {
            return Ok([0, 0]);
        }
        if let Some(&cell) = self.cells.get(&std::ptr::from_ref(part)) {
            return Ok(cell);
        }
        let mut bytes = part.to_vec();
        if id == SectionId::DebugStrOffsets {
            self.move_strings(&mut bytes, member.part(SectionId::DebugStr), encoding)?;
        }
        let section = self.sections.entry(id).or_default();
        let cell = [section.len() as u64, bytes.len() as u64];
        section.extend(bytes);
        self.cells.insert(part, cell);
        Ok(cell)
    }

    /// Adds the strings that a table of offsets names, and makes it name them in their new places.
    fn move_strings(
        &mut self,
        table: &mut [u8],
        old: &'a [u8],
        encoding: gimli::Encoding,
    ) -> Result<()> {
        let word = encoding.format.word_size();
        let header = if encoding.version < 5 {
            0
        } else {
            2 * usize::from(word)
        };
        let section = self.sections.entry(SectionId::DebugStr).or_default();
        for field in table
            .get_mut(header..)
            .unwrap_or_default()
            .chunks_exact_mut(word.into())
        {
            let offset = gimli::Reader::read_offset(&mut reader(field), encoding.format)?;
            let string = gimli::DebugStr::from(reader(old))
                .get_str(gimli::DebugStrOffset(offset))?
                .slice();
            let new = self.strings.entry(string).or_insert_with(|| {
                section.extend(string.iter().chain(&[0]));
                (section.len() - string.len() - 1) as u64
            });
            Field::fixed(0, word).set(field, *new)?;
        }
        Ok(())
    }
}

/// A header, a hash table of signatures, the row of each, then the rows' offsets and their sizes.
fn write_index(rows: &[(u64, Vec<Cell>)], version: u16) -> Result<Vec<u8>> {
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let number = |column: usize| COLUMNS[column].1[usize::from(version >= 5)];
    let is_used =
        |&column: &usize| number(column) != 0 && rows.iter().any(|(_, row)| row[column][1] > 0);
    let columns: Vec<usize> = (0..COLUMNS.len()).filter(is_used).collect();
    let mut slots = vec![(0, 0); (rows.len() * 2).next_power_of_two()];
    let mask = slots.len() - 1;
    for (row, &(signature, _)) in (1..).zip(rows) {
        let mut slot = signature as usize & mask;
        while slots[slot].1 != 0 {
            slot = (slot + ((signature >> 32) as usize | 1)) & mask;
        }
        slots[slot] = (signature, row);
    }

    let mut out = Buffer::default();
    for field in [
        if version < 5 { 2 } else { 5 },
        columns.len(),
        rows.len(),
        slots.len(),
    ] {
        out.number(field as u64, 4);
    }
    slots.iter().for_each(|slot| out.number(slot.0, 8));
    slots.iter().for_each(|slot| out.number(slot.1, 4));
    columns
        .iter()
        .for_each(|&column| out.number(number(column).into(), 4));
    for half in 0..2 {
        for (_, row) in rows {
            for &column in &columns {
                out.reserve(4).set(&mut out.bytes, row[column][half])?;
            }
        }
    }
    Ok(out.bytes)
}
