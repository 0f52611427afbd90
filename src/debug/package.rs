//! Split DWARF: reading `.dwo` and `.dwp` files, and writing a package.
//!
//! With `-gsplit-dwarf` the program holds only a *skeleton* of each unit, with its line table. The
//! entries are in a `.dwo` file for each unit, or in one package, `PROGRAM.dwp`. A package joins the
//! sections of those files, and has hash tables that give each unit's part of each section.
//!
//! Debuggers look for the package first, so the output always gets one, and the `.dwo` files,
//! which the input still needs, stay as they are.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gimli::{DwoId, SectionId, UnitType};
use object::{Object, ObjectSection};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::buffer::{Buffer, Field};
use super::link::SplitUnit;
use super::units::bytes_of;
use super::{Problem, Result, Unit, in_order};
use crate::elf::{MappedFile, Reader, reader};
use crate::error::Error;
use crate::output::NonLoaded;

/// The sections that a unit has a part of, with their numbers in DWARF 4's index and in DWARF 5's.
const COLUMNS: [(SectionId, [u32; 2]); 10] = [
    (SectionId::DebugInfo, [1, 1]),
    (SectionId::DebugTypes, [2, 0]),
    (SectionId::DebugAbbrev, [3, 3]),
    (SectionId::DebugLine, [4, 4]),
    (SectionId::DebugLoc, [5, 0]),
    (SectionId::DebugLocLists, [0, 5]),
    (SectionId::DebugStrOffsets, [6, 6]),
    (SectionId::DebugMacinfo, [7, 0]),
    (SectionId::DebugMacro, [8, 7]),
    (SectionId::DebugRngLists, [0, 8]),
];

/// The debug sections of one file, by name. Type units come in many sections of one name.
pub(super) struct Source(FxHashMap<String, Vec<u8>>);

impl Source {
    fn read(path: &Path) -> Result<Self> {
        let mapped = MappedFile::open(path)?;
        let read = || -> object::Result<_> {
            let mut sections: FxHashMap<String, Vec<u8>> = FxHashMap::default();
            for section in object::File::parse(mapped.bytes())?.sections() {
                let name = section.name()?.replacen(".zdebug_", ".debug_", 1);
                if name.starts_with(".debug_") {
                    sections
                        .entry(name)
                        .or_default()
                        .extend(&*section.uncompressed_data()?);
                }
            }
            Ok(Self(sections))
        };
        Ok(read().map_err(Error::malformed(&path.to_string_lossy()))?)
    }

    fn get(&self, id: SectionId) -> &[u8] {
        id.dwo_name()
            .and_then(|name| self.0.get(name))
            .map_or(&[], |bytes| bytes)
    }
}

pub(super) fn dwo_name(skeleton: Unit<'_>) -> Result<&Path> {
    let name = skeleton
        .dwo_name()?
        .map(|name| skeleton.attr_string(name))
        .transpose()?;
    Ok(as_path(name))
}

fn as_path(name: Option<Reader<'_>>) -> &Path {
    Path::new(OsStr::from_bytes(name.map_or(&[], |name| name.slice())))
}

/// Reads the files that hold the split units of the program at `path`, where debuggers find them.
pub(super) fn find(
    path: &Path,
    dwarf: &gimli::Dwarf<Reader<'_>>,
    units: &[gimli::Unit<Reader<'_>>],
) -> Result<Vec<Source>> {
    let skeletons: Vec<_> = units.iter().filter(|unit| unit.dwo_id.is_some()).collect();
    let real = path.canonicalize().map_err(Error::io("read", path))?;
    let packages = [path, &real].map(|it| it.with_added_extension("dwp"));
    if let Some(package) = packages
        .iter()
        .find(|it| it.is_file() && !skeletons.is_empty())
    {
        return Ok(vec![Source::read(package)?]);
    }
    let folder = real.parent().unwrap_or(&real);
    let (mut paths, mut seen) = (Vec::new(), FxHashSet::default());
    for skeleton in skeletons {
        let (name, built_in) = (
            dwo_name(skeleton.unit_ref(dwarf))?,
            as_path(skeleton.comp_dir),
        );
        let places = [
            built_in.join(name),
            folder.join(built_in).join(name),
            folder.join(name),
            folder.join(name.file_name().unwrap_or_default()),
        ];
        paths.extend(
            places
                .into_iter()
                .find(|it| it.is_file())
                .filter(|it| seen.insert(it.clone())),
        );
    }
    in_order(paths.par_iter().map(|path| Source::read(path)))
}

/// One split unit, with its part of each section.
#[derive(Clone)]
pub(super) struct Member<'a> {
    parts: BTreeMap<SectionId, &'a [u8]>,
}

impl<'a> Member<'a> {
    pub(super) fn part(&self, id: SectionId) -> &'a [u8] {
        self.parts.get(&id).copied().unwrap_or_default()
    }

    pub(super) fn dwarf(&self) -> gimli::Dwarf<Reader<'a>> {
        let Ok(mut dwarf) =
            gimli::Dwarf::load(|id| Ok::<_, std::convert::Infallible>(reader(self.part(id))));
        dwarf.file_type = gimli::DwarfFileType::Dwo;
        dwarf
    }

    fn headers(&self) -> Result<Vec<gimli::UnitHeader<Reader<'a>>>> {
        let dwarf = self.dwarf();
        Ok(dwarf
            .units()
            .chain(dwarf.type_units())
            .collect::<gimli::Result<_>>()?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Compile(u64),
    Type(u64),
}

#[derive(Default)]
pub(super) struct Package<'a> {
    members: BTreeMap<Key, (Member<'a>, gimli::Encoding)>,
}

impl<'a> Package<'a> {
    pub(super) fn read(sources: &'a [Source]) -> Result<Self> {
        let mut package = Self::default();
        for source in sources {
            for shared in Self::split(source)? {
                for header in shared.headers()? {
                    package.add(&shared, header)?;
                }
            }
        }
        let mut kinds = package
            .members
            .values()
            .map(|(_, encoding)| encoding.version < 5);
        if kinds
            .next()
            .is_some_and(|first| kinds.any(|kind| kind != first))
        {
            return Err(Problem::Unsupported(
                "split units of DWARF 4 and of DWARF 5 cannot share a package",
            ));
        }
        Ok(package)
    }

    /// The rows of a package's indexes, or all of a `.dwo` file.
    fn split(source: &'a Source) -> Result<Vec<Member<'a>>> {
        let strings = (SectionId::DebugStr, source.get(SectionId::DebugStr));
        if source.get(SectionId::DebugCuIndex).is_empty() {
            let parts = COLUMNS.iter().map(|&(id, _)| (id, source.get(id)));
            return Ok(vec![Member {
                parts: parts.chain([strings]).collect(),
            }]);
        }
        let mut members = Vec::new();
        for id in [SectionId::DebugCuIndex, SectionId::DebugTuIndex] {
            let index = gimli::DebugCuIndex::from(reader(source.get(id))).index()?;
            for row in 1..=index.unit_count() {
                let mut parts = BTreeMap::from([strings]);
                for part in index.sections(row)? {
                    let (id, start) = (part.section.section_id(), part.offset as usize);
                    let bytes = source.get(id).get(start..start + part.size as usize);
                    parts.insert(
                        id,
                        bytes.ok_or(Problem::Unsupported("the package's index is damaged"))?,
                    );
                }
                members.push(Member { parts });
            }
        }
        Ok(members)
    }

    fn add(&mut self, shared: &Member<'a>, header: gimli::UnitHeader<Reader<'a>>) -> Result<()> {
        let key = match header.type_() {
            UnitType::Type { type_signature, .. } | UnitType::SplitType { type_signature, .. } => {
                Key::Type(type_signature.0)
            }
            _ => Key::Compile(shared.dwarf().unit(header)?.dwo_id.map_or(0, |id| id.0)),
        };
        let mut member = shared.clone();
        member.parts.retain(|id, _| match id {
            SectionId::DebugInfo | SectionId::DebugTypes => false,
            SectionId::DebugAbbrev
            | SectionId::DebugLine
            | SectionId::DebugStr
            | SectionId::DebugStrOffsets => true,
            _ => matches!(key, Key::Compile(_)),
        });
        member.parts.insert(
            header.section(),
            bytes_of(shared.part(header.section()), &header),
        );
        self.members
            .entry(key)
            .or_insert((member, header.encoding()));
        Ok(())
    }

    pub(super) fn compile_unit(&self, id: DwoId) -> Option<&Member<'a>> {
        self.members
            .get(&Key::Compile(id.0))
            .map(|(member, _)| member)
    }

    /// The sections of a package in which `updated` replace the units that they were made from.
    pub(super) fn write(&self, updated: Vec<SplitUnit>) -> Result<Vec<NonLoaded>> {
        let updated: FxHashMap<_, _> = updated
            .iter()
            .map(|unit| (unit.id.0, &unit.parts))
            .collect();
        let mut writer = Writer::default();
        let (mut compile_rows, mut type_rows, mut version) = (Vec::new(), Vec::new(), 0);
        for (&key, (member, encoding)) in &self.members {
            let mut member = member.clone();
            let (rows, signature) = match key {
                Key::Compile(id) => {
                    let parts = updated.get(&id).copied().into_iter().flatten();
                    member
                        .parts
                        .extend(parts.map(|(id, bytes)| (*id, bytes.as_slice())));
                    (&mut compile_rows, id)
                }
                Key::Type(signature) => (&mut type_rows, signature),
            };
            let row: Result<Vec<_>> = COLUMNS
                .iter()
                .map(|&(id, _)| writer.add(&member, id, *encoding))
                .collect();
            rows.push((signature, row?));
            version = encoding.version;
        }
        writer.sections.insert(
            SectionId::DebugCuIndex,
            write_index(&compile_rows, version)?,
        );
        writer
            .sections
            .insert(SectionId::DebugTuIndex, write_index(&type_rows, version)?);
        let sections = writer
            .sections
            .into_iter()
            .filter(|(_, bytes)| !bytes.is_empty());
        Ok(sections
            .filter_map(|(id, bytes)| Some(NonLoaded::new(id.dwo_name()?, bytes)))
            .collect())
    }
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
