//! The indexes that lead from an address or a name to a unit or an entry.

use gimli::{DwForm, DwIdx, Format, Range, Reader as _, constants};
use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Field};
use super::fragments::size;
use super::link::{Layout, Placed};
use super::moves::Moves;
use super::sections::Sections;
use super::{Problem, Result};
use crate::format::elf::{Reader, reader};

pub(super) fn update(
    sections: &Sections<'_>,
    layout: &Layout,
    moves: &Moves,
) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut updated = Vec::new();
    let mut add = |name, update: &dyn Fn(&[u8]) -> Result<Vec<u8>>| {
        if let old @ [_, ..] = sections.get(name) {
            updated.push((name, update(old)?));
        }
        Ok::<_, Problem>(())
    };
    add(".debug_aranges", &|old| address_ranges(old, layout, moves))?;
    add(".debug_names", &|old| names(old, layout))?;
    add(".debug_pubnames", &|old| public_names(old, layout, false))?;
    add(".debug_pubtypes", &|old| public_names(old, layout, false))?;
    add(".debug_gnu_pubnames", &|old| {
        public_names(old, layout, true)
    })?;
    add(".debug_gnu_pubtypes", &|old| {
        public_names(old, layout, true)
    })?;
    let has_type_section = !sections.get(".debug_types").is_empty();
    add(".gdb_index", &|old| {
        gdb_index(old, layout, moves, has_type_section)
    })?;
    Ok(updated)
}

/// A section in which numbers are replaced while it is read.
struct Patcher<'a> {
    old: Reader<'a>,
    new: Vec<u8>,
}

impl<'a> Patcher<'a> {
    fn new(old: &'a [u8]) -> Self {
        Self {
            old: reader(old),
            new: old.to_vec(),
        }
    }

    /// Reads a number, and stores what `change` makes of it.
    fn change(
        &mut self,
        input: &mut Reader<'a>,
        width: u8,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64> {
        let field = Field::fixed(input.offset_from(self.old), width);
        let old = input.read_uint(width.into())?;
        field.set(&mut self.new, change(old))?;
        Ok(old)
    }

    /// The same for a unit's offset.
    fn unit<'b>(
        &mut self,
        input: &mut Reader<'a>,
        width: u8,
        layout: &'b Layout,
    ) -> Result<&'b Placed> {
        let unit = layout.unit(input.clone().read_uint(width.into())?)?;
        self.change(input, width, |_| unit.offset)?;
        Ok(unit)
    }
}

fn next_record<'a>(input: &mut Reader<'a>) -> Result<(Reader<'a>, Format)> {
    let (length, format) = input.read_initial_length()?;
    Ok((input.split(length)?, format))
}

/// For each unit, a header and then each range's address and size.
fn address_ranges(old: &[u8], layout: &Layout, moves: &Moves) -> Result<Vec<u8>> {
    let mut out = Buffer::default();
    let mut headers = gimli::DebugAranges::from(reader(old)).headers();
    while let Some(header) = headers.next()? {
        let (start, format) = (out.bytes.len(), header.encoding().format);
        let length = out.open(format);
        out.number(2, 2);
        out.reserve(format.word_size()).set(
            &mut out.bytes,
            layout.unit(header.debug_info_offset().0 as u64)?.offset,
        )?;
        out.bytes.extend([8, 0]);
        out.bytes
            .resize(start + (out.bytes.len() - start).next_multiple_of(16), 0);
        let ranges: gimli::Result<Vec<_>> =
            header.entries().map(|entry| Ok(entry?.range())).collect();
        for range in moves.unit_code(&ranges?) {
            out.number(range.begin, 8);
            out.number(size(range), 8);
        }
        out.bytes.extend([0; 16]);
        out.close(length)?;
    }
    Ok(out.bytes)
}

/// For each unit, its offset and size, and then each entry's offset and name.
fn public_names(old: &[u8], layout: &Layout, has_kinds: bool) -> Result<Vec<u8>> {
    let (mut patcher, mut input) = (Patcher::new(old), reader(old));
    while !input.is_empty() {
        let (mut set, format) = next_record(&mut input)?;
        let word = format.word_size();
        set.skip(2)?;
        let unit = patcher.unit(&mut set, word, layout)?;
        patcher.change(&mut set, word, |_| unit.size)?;
        while !set.is_empty()
            && patcher.change(&mut set, word, |entry| unit.indexed_entry(entry))? != 0
        {
            set.skip(has_kinds.into())?;
            set.read_null_terminated_slice()?;
        }
    }
    Ok(patcher.new)
}

/// DWARF 5's index: lists of units, a hash table of names, and for each name a list of entries,
/// whose shapes are given by abbreviations.
fn names(old: &[u8], layout: &Layout) -> Result<Vec<u8>> {
    let (mut patcher, mut input) = (Patcher::new(old), reader(old));
    while !input.is_empty() {
        let (mut index, format) = next_record(&mut input)?;
        let word = format.word_size();
        index.skip(4)?;
        let mut counts = [0; 7];
        for count in &mut counts {
            *count = index.read_u32()? as usize;
        }
        let [
            units,
            local_types,
            foreign_types,
            buckets,
            names,
            abbreviations,
            augmentation,
        ] = counts;
        index.skip(augmentation.next_multiple_of(4))?;
        let units: Vec<_> = (0..units)
            .map(|_| patcher.unit(&mut index, word, layout))
            .collect::<Result<_>>()?;
        for _ in 0..local_types {
            patcher.unit(&mut index, word, layout)?;
        }
        let hashes = if buckets > 0 { names } else { 0 };
        index.skip(foreign_types * 8 + (buckets + hashes) * 4 + names * usize::from(word))?;
        let mut starts = index.split(names * usize::from(word))?;
        let shapes = name_shapes(index.split(abbreviations)?)?;
        while !starts.is_empty() {
            let mut entries = index;
            entries.skip(starts.read_offset(format)?)?;
            while let code @ 1.. = entries.read_uleb128()? {
                let shape = shapes
                    .get(&code)
                    .ok_or(Problem::Unsupported(".debug_names is damaged"))?;
                name_entry(&mut patcher, &mut entries, shape, &units, (layout, word))?;
            }
        }
    }
    Ok(patcher.new)
}

fn name_shapes(mut input: Reader<'_>) -> Result<FxHashMap<u64, Vec<(DwIdx, DwForm)>>> {
    let mut shapes: FxHashMap<_, Vec<_>> = FxHashMap::default();
    while let code @ 1.. = input.read_uleb128()? {
        let shape = shapes.entry(code).or_default();
        input.skip_leb128()?;
        while let (name @ 1.., form) = (input.read_uleb128_u16()?, input.read_uleb128_u16()?) {
            shape.push((DwIdx(name), DwForm(form)));
        }
    }
    Ok(shapes)
}

fn name_entry<'a>(
    patcher: &mut Patcher<'a>,
    input: &mut Reader<'a>,
    shape: &[(DwIdx, DwForm)],
    units: &[&Placed],
    (layout, word): (&Layout, u8),
) -> Result<()> {
    let (mut unit, mut entry, mut is_in_type_unit) = (0, None, false);
    for &(name, form) in shape {
        let start = *input;
        let value = match form {
            constants::DW_FORM_flag_present => 1,
            constants::DW_FORM_data1 | constants::DW_FORM_ref1 | constants::DW_FORM_flag => {
                input.read_uint(1)?
            }
            constants::DW_FORM_data2 | constants::DW_FORM_ref2 => input.read_uint(2)?,
            constants::DW_FORM_data4 | constants::DW_FORM_ref4 => input.read_uint(4)?,
            constants::DW_FORM_data8 | constants::DW_FORM_ref8 | constants::DW_FORM_ref_sig8 => {
                input.read_uint(8)?
            }
            constants::DW_FORM_udata | constants::DW_FORM_ref_udata => input.read_uleb128()?,
            // As gdb writes it: from the start of the section.
            constants::DW_FORM_ref_addr => {
                patcher.change(input, word, |old| layout.entry(old).unwrap_or(old))?;
                continue;
            }
            _ => return Err(gimli::Error::UnknownForm(form).into()),
        };
        match name {
            constants::DW_IDX_compile_unit => unit = value as usize,
            constants::DW_IDX_type_unit => is_in_type_unit = true,
            constants::DW_IDX_die_offset => {
                let is_uleb = matches!(
                    form,
                    constants::DW_FORM_udata | constants::DW_FORM_ref_udata
                );
                entry = Some((
                    value,
                    Field {
                        at: start.offset_from(patcher.old),
                        width: input.offset_from(start) as u8,
                        is_uleb,
                    },
                ));
            }
            _ => {}
        }
    }
    match (entry, units.get(unit)) {
        (Some((old, field)), Some(unit)) if !is_in_type_unit => {
            field.set(&mut patcher.new, unit.indexed_entry(old))
        }
        _ => Ok(()),
    }
}

/// gdb's index: a version, the offset of each area, and the areas. The first three list the units,
/// the type units and the address ranges.
fn gdb_index(
    old: &[u8],
    layout: &Layout,
    moves: &Moves,
    has_type_section: bool,
) -> Result<Vec<u8>> {
    let (mut patcher, mut header) = (Patcher::new(old), reader(old));
    let later_areas = match header.read_u32()? {
        4..=8 => 2,
        9 => 3,
        _ => return Err(Problem::Unsupported(".gdb_index has an unknown version")),
    };
    let area = |number: usize| {
        let mut bounds = header;
        bounds.skip(number * 4)?;
        let range = bounds.read_u32()? as usize..bounds.read_u32()? as usize;
        let bytes = old
            .get(range)
            .ok_or(Problem::Unsupported(".gdb_index is damaged"))?;
        Ok::<_, Problem>(reader(bytes))
    };
    let (mut units, mut types, old_addresses) = (area(0)?, area(1)?, area(2)?);
    while !units.is_empty() {
        let unit = patcher.unit(&mut units, 8, layout)?;
        patcher.change(&mut units, 8, |_| unit.size)?;
    }
    while !types.is_empty() && !has_type_section {
        // Those of split units are not in the program.
        if layout.unit(types.clone().read_u64()?).is_ok() {
            patcher.unit(&mut types.clone(), 8, layout)?;
        }
        types.skip(24)?;
    }

    let (mut input, mut addresses) = (old_addresses, Buffer::default());
    while !input.is_empty() {
        let (range, unit) = (
            Range {
                begin: input.read_u64()?,
                end: input.read_u64()?,
            },
            input.read_u32()?,
        );
        for range in moves.unit_code(&[range]) {
            addresses.number(range.begin, 8);
            addresses.number(range.end, 8);
            addresses.number(unit.into(), 4);
        }
    }
    header.skip(3 * 4)?;
    for _ in 0..later_areas {
        patcher.change(&mut header, 4, |offset| {
            (offset + addresses.len()).wrapping_sub(old_addresses.len() as u64)
        })?;
    }
    let start = old_addresses.offset_from(patcher.old);
    patcher
        .new
        .splice(start..start + old_addresses.len(), addresses.bytes);
    Ok(patcher.new)
}
