//! Debug information for the rewritten program.
//!
//! DWARF describes a program as *units*, each a tree of entries in `.debug_info` that point into
//! side tables. A unit with moved code is copied with new addresses (`tree`, `entries`, `edits`) and
//! adds to the side tables (`lists`, `lines`, `abbreviations`), whose old contents mostly stay. Then `link`
//! puts the units together and corrects what refers to them, and `indexes` follow.
//!
//! A program may be one huge unit, so each is also divided: its entries by `skim`, and its line
//! table at the gaps in the new code.
//!
//! Everything is learned from `moves`. An old body is described only if it can still run.

mod abbreviations;
mod breakpoints;
mod buffer;
mod callees;
mod coverage;
mod declarations;
mod edits;
mod entries;
mod expressions;
mod file_table;
mod fragments;
mod frame;
mod indexes;
mod inlined_frames;
mod inlined_lines;
mod line_program;
mod lines;
mod link;
mod lists;
mod moves;
mod package;
mod pointers;
mod rows;
mod scopes;
mod sections;
mod shifts;
mod sites;
mod skim;
mod slots;
mod split_files;
mod tree;
mod units;

use std::path::{Path, PathBuf};

use gimli::SectionId;
use rayon::prelude::*;

pub(crate) use coverage::Coverage;

use crate::backend::emit::CodeMaps;
use crate::backend::output::NonLoaded;
use crate::backend::redirect::Redirects;
use crate::base::error::Error;
use crate::format::elf::dwarf::DebugSections;
use crate::format::elf::{Elf, Reader, Section};

use crate::recover::Program;
use moves::Moves;
use package::Package;
use sections::Sections;

type Unit<'a> = gimli::UnitRef<'a, Reader<'a>>;
type Result<T, E = Problem> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error(transparent)]
    Unreadable(#[from] gimli::Error),
    #[error("an offset no longer fits in its field")]
    Overflow,
    #[error("{0}")]
    Unsupported(&'static str),
    #[error(transparent)]
    File(#[from] Error),
}

/// What to do with debug information.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DebugInfo {
    /// Make it describe the new code
    #[default]
    Update,
    /// Leave it out
    Strip,
}

/// How the output's debug information differs from the input's.
#[derive(Default)]
pub(crate) struct Changes {
    /// These replace the sections of the same name, in the file that holds them.
    pub(crate) sections: Vec<NonLoaded>,
    pub(crate) split_files: Vec<SplitFile>,
    /// The files that those are made from.
    pub(crate) split_sources: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
    pub(crate) notes: Vec<String>,
}

/// A `.dwo` file or a package.
pub(crate) struct SplitFile {
    pub(crate) path: PathBuf,
    pub(crate) sections: Vec<NonLoaded>,
}

/// Split units are found from the one and named after the other.
#[derive(Clone, Copy)]
pub(crate) struct Paths<'a> {
    pub(crate) input: &'a Path,
    pub(crate) output: &'a Path,
}

/// Sections that name old addresses, or a file that does, and that cannot be updated.
const STALE: [(&str, &str); 3] = [
    (
        ".gnu_debuglink",
        "names a debug file that describes the input; pass that file with --debug-file to get an updated one",
    ),
    (
        ".stab",
        "describes the input in a format that cannot be updated",
    ),
    (".stabstr", "belongs to .stab"),
];

/// The input's sections to leave out, by index.
pub(crate) fn dropped(file: &Elf<'_>, action: DebugInfo) -> Vec<usize> {
    let strips = action == DebugInfo::Strip || file.companion.is_some();
    let is_stale = |section: &Section<'_>| {
        !section.is_loaded()
            && STALE
                .iter()
                .any(|(name, _)| name.as_bytes() == section.name)
    };
    let sections = file.sections.iter();
    let dropped = sections.filter(|it| strips && it.is_debug_information() || is_stale(it));
    dropped.map(|section| section.index).collect()
}

impl Changes {
    /// `maps` are those of the functions that the [`Coverage`] has.
    pub(crate) fn update(
        paths: Paths<'_>,
        program: &Program<'_>,
        maps: &CodeMaps<'_, '_>,
        redirects: &Redirects,
    ) -> Result<Self, Error> {
        let file = program.image.file;
        let mut changes = Self::default();
        for (name, why) in STALE.iter().filter(|_| file.companion.is_none()) {
            if file.section(name).is_some_and(|it| !it.is_loaded()) {
                changes
                    .warnings
                    .push(format!("{name} is left out: it {why}"));
            }
        }
        let holder = file.debug_holder();
        if holder.sections.iter().any(Section::is_debug_information) {
            changes.update_dwarf(paths, program, maps, redirects).map_err(|problem| {
                Error::Unsupported(format!("cannot update the debug information ({problem}); --debug-info strip leaves it out"))
            })?;
        }
        Ok(changes)
    }

    fn update_dwarf(
        &mut self,
        paths: Paths<'_>,
        program: &Program<'_>,
        maps: &CodeMaps<'_, '_>,
        redirects: &Redirects,
    ) -> Result<()> {
        let moves = &Moves::new(program, maps, &redirects.unpatched)?;
        let sections = Sections::load(program.image.file.debug_holder())?;
        let dwarf = sections.dwarf();
        let headers = dwarf.units().collect::<gimli::Result<Vec<_>>>()?;
        let units = in_order(
            headers
                .into_par_iter()
                .map(|header| Ok(dwarf.unit(header)?)),
        )?;
        // Without the split units, the skeletons are still worth updating.
        let mut unusable = |problem| {
            self.warnings
                .push(format!("split debug information cannot be used: {problem}"))
        };
        let sources = split_files::find(paths.input, &dwarf, &units)
            .map_err(&mut unusable)
            .unwrap_or_default();
        let package = Package::read(&sources, paths.output)
            .map_err(unusable)
            .unwrap_or_default();

        let unit_refs: Vec<_> = units.iter().map(|unit| unit.unit_ref(&dwarf)).collect();
        let (lines, callees) = rayon::join(
            || inlined_lines::InlinedLines::read(&unit_refs, moves),
            || callees::Callees::read(program, &unit_refs, moves),
        );
        let inlined = (&lines?, &callees?);
        self.notes
            .extend(describe_inlining(program.image.file).filter(|_| !moves.sites.is_empty()));
        let call_targets = |unit: Unit<'_>, origin| {
            declarations::symbol_if_scattered((program, &unit_refs, moves), unit, origin)
        };
        let update =
            |&unit| units::update(unit, &sections, &package, (moves, &call_targets), inlined);
        let updated = in_order(unit_refs.par_iter().map(update))?;
        self.warnings.extend(units::describe_missing(&updated));
        let pointers = redirects.moved_pointers.iter();
        let pointers = pointers.map(|&old| (old.0, maps.placed.entries[&old].0));
        let (pointers, addresses) = (
            pointers.collect(),
            sections.get(SectionId::DebugAddr.name()),
        );
        let slots = pointers::changed_slots(&unit_refs, &package, addresses, &pointers)?;
        let mut linked = link::link(&sections, &units, updated, pointers)?;
        if !slots.is_empty() {
            let table = linked.sections.entry(SectionId::DebugAddr);
            pointers::change(table.or_insert_with(|| addresses.to_vec()), &slots);
        }
        let mut new = indexes::update(&sections, &linked.layout, moves)?;
        new.extend(
            linked
                .sections
                .into_iter()
                .map(|(id, bytes)| (id.name(), bytes)),
        );
        let frames = frame::update(
            sections.get(SectionId::DebugFrame.name()),
            program,
            maps,
            &mut self.warnings,
        )?;
        new.extend(frames.map(|bytes| (SectionId::DebugFrame.name(), bytes)));
        self.sections = new
            .into_par_iter()
            .map(|(name, bytes)| sections.replacement(name, bytes))
            .collect();
        self.split_files = package.write(&linked.split_units, paths.output)?;
        self.split_sources = sources.iter().map(|it| it.1.clone()).collect();
        let stale = paths.output.with_added_extension("dwp");
        if units.iter().any(|unit| unit.dwo_id.is_some())
            && stale.exists()
            && self.split_files.iter().all(|it| it.path != stale)
        {
            self.warnings.push(format!(
                "debuggers will read {}, which was not made for this output; remove it",
                stale.display()
            ));
        }
        Ok(())
    }
}

fn describe_inlining(file: &Elf<'_>) -> Option<String> {
    let reason = DebugSections::load(file)
        .ok()?
        .code_open_to_inlining(file)
        .ok()?
        .err()?;
    Some(format!(
        "debuggers may not show or stop in inlined calls, since {reason}"
    ))
}

/// Collects results so that the error, if there is one, is the same for any number of threads.
fn in_order<T: Send>(results: impl ParallelIterator<Item = Result<T>>) -> Result<Vec<T>> {
    results.collect::<Vec<_>>().into_iter().collect()
}
