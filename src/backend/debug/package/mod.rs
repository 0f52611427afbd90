//! Split DWARF.
//!
//! With `-gsplit-dwarf` the program holds only a *skeleton* of each unit, with its line table. The
//! entries are in a `.dwo` file for each unit, or in one package, `PROGRAM.dwp`. A package joins the
//! sections of those files, and has hash tables that give each unit's part of each section.
//!
//! The output gets what the input has, since not every debugger reads both. The input still needs
//! its `.dwo` files, so updated ones go to a new folder, and their skeletons name them there.

mod packing;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gimli::{DwoId, SectionId, UnitType};
use rustc_hash::FxHashMap;

use super::split_files::Source;
use super::tree::bytes_of;
use super::{Problem, Result, SplitFile};
use crate::backend::output::NonLoaded;
use crate::base::error::Error;
use crate::format::elf::{Reader, reader};

/// The sections that a unit has a part of, with their numbers in DWARF 4's index and in DWARF 5's.
pub(super) const COLUMNS: [(SectionId, [u32; 2]); 10] = [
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

/// The parts of a split unit that have changed.
pub(super) struct SplitUnit {
    pub(super) id: DwoId,
    pub(super) parts: Vec<(SectionId, Vec<u8>)>,
}

/// One split unit, with its part of each section.
#[derive(Clone)]
pub(super) struct Member<'a> {
    source: &'a Source,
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

    /// Its compile unit, with what that takes from its skeleton.
    pub(super) fn unit_for(
        &self,
        skeleton: super::Unit<'a>,
    ) -> Result<(gimli::Dwarf<Reader<'a>>, gimli::Unit<Reader<'a>>)> {
        let mut dwarf = self.dwarf();
        dwarf.make_dwo(skeleton.dwarf);
        let mut unit = dwarf.unit(dwarf.unit_header(gimli::DebugInfoOffset(0))?)?;
        (unit.low_pc, unit.addr_base) = (skeleton.low_pc, skeleton.addr_base);
        if skeleton.header.version() < 5 {
            unit.rnglists_base = skeleton.rnglists_base;
        }
        Ok((dwarf, unit))
    }

    fn headers(&self) -> Result<Vec<gimli::UnitHeader<Reader<'a>>>> {
        let dwarf = self.dwarf();
        Ok(dwarf
            .units()
            .chain(dwarf.type_units())
            .collect::<gimli::Result<_>>()?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Key {
    Compile(u64),
    Type(u64),
}

#[derive(Default)]
pub(super) struct Package<'a> {
    members: BTreeMap<Key, (Member<'a>, gimli::Encoding)>,
    is_packed: bool,
    /// For new `.dwo` files.
    folder: PathBuf,
}

impl<'a> Package<'a> {
    pub(super) fn read(sources: &'a [Source], output: &Path) -> Result<Self> {
        let mut folder = std::path::absolute(output).map_err(Error::io("write", output))?;
        folder.as_mut_os_string().push("-dwo");
        let mut package = Self {
            members: BTreeMap::new(),
            is_packed: sources.iter().any(Source::is_package),
            folder,
        };
        for source in sources {
            for shared in Self::split(source)? {
                let headers = shared.headers()?;
                if headers
                    .iter()
                    .filter(|it| type_signature(it).is_none())
                    .count()
                    > 1
                {
                    return Err(Problem::Unsupported(
                        "several compile units share one .dwo file",
                    ));
                }
                for header in headers {
                    package.add(&shared, header)?;
                }
            }
        }
        Ok(package)
    }

    /// The rows of a package's indexes, or all of a `.dwo` file.
    fn split(source: &'a Source) -> Result<Vec<Member<'a>>> {
        let strings = (SectionId::DebugStr, source.get(SectionId::DebugStr));
        if !source.is_package() {
            let parts = COLUMNS.iter().map(|&(id, _)| (id, source.get(id)));
            return Ok(vec![Member {
                source,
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
                members.push(Member { source, parts });
            }
        }
        Ok(members)
    }

    fn add(&mut self, shared: &Member<'a>, header: gimli::UnitHeader<Reader<'a>>) -> Result<()> {
        let key = match type_signature(&header) {
            Some(signature) => Key::Type(signature),
            None => Key::Compile(shared.dwarf().unit(header)?.dwo_id.map_or(0, |id| id.0)),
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

    /// Where a unit's updated `.dwo` file goes, unless it is in a package.
    pub(super) fn new_dwo_path(&self, id: DwoId) -> Option<PathBuf> {
        (!self.is_packed).then(|| self.folder.join(format!("{:016x}.dwo", id.0)))
    }

    /// The files in which `updated` replace the units that they were made from.
    pub(super) fn write(&self, updated: &[SplitUnit], output: &Path) -> Result<Vec<SplitFile>> {
        if !self.is_packed {
            return updated
                .iter()
                .filter_map(|unit| self.write_dwo(unit).transpose())
                .collect();
        }
        let updated: FxHashMap<_, _> = updated
            .iter()
            .map(|unit| (Key::Compile(unit.id.0), &unit.parts))
            .collect();
        let members = self.members.iter().map(|(&key, (member, encoding))| {
            let (mut member, parts) = (
                member.clone(),
                updated.get(&key).copied().into_iter().flatten(),
            );
            member
                .parts
                .extend(parts.map(|(id, bytes)| (*id, bytes.as_slice())));
            (key, member, *encoding)
        });
        Ok(vec![SplitFile {
            path: output.with_added_extension("dwp"),
            sections: packing::pack(members)?,
        }])
    }

    fn write_dwo(&self, unit: &SplitUnit) -> Result<Option<SplitFile>> {
        let Some((member, path)) = self.compile_unit(unit.id).zip(self.new_dwo_path(unit.id))
        else {
            return Ok(None);
        };
        let mut sections = member.source.0.clone();
        for (id, bytes) in &unit.parts {
            let mut bytes = bytes.clone();
            if *id == SectionId::DebugInfo {
                let old = member.source.get(*id);
                for header in gimli::DebugInfo::from(reader(old)).units() {
                    let header = header?;
                    bytes.extend(
                        type_signature(&header).map_or(&[][..], |_| bytes_of(old, &header)),
                    );
                }
            }
            sections.extend(id.dwo_name().map(|name| (name.to_owned(), bytes)));
        }
        let sections = sections.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        Ok(Some(SplitFile {
            path,
            sections: sections
                .map(|(name, bytes)| NonLoaded::new(&name, bytes))
                .collect(),
        }))
    }
}

fn type_signature(header: &gimli::UnitHeader<Reader<'_>>) -> Option<u64> {
    match header.type_() {
        UnitType::Type { type_signature, .. } | UnitType::SplitType { type_signature, .. } => {
            Some(type_signature.0)
        }
        _ => None,
    }
}
