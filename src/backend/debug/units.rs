//! Updating one unit, and the split unit that belongs to it.

use gimli::{UnitOffset, UnitType, constants};

use super::abbreviations::Abbreviations;
use super::breakpoints::{self, Stop};
use super::callees::Callees;
use super::declarations::CallTargets;
use super::edits::Renewed;
use super::entries::Revision;
use super::fragments::byte_at;
use super::inlined_frames::Frames;
use super::inlined_lines::InlinedLines;
use super::lines::NewLines;
use super::moves::Moves;
use super::package::Package;
use super::rows::OldTable;
use super::scopes::Extent;
use super::sections::Sections;
use super::skim::Skim;
use super::tree::{self, Copied};
use super::{Result, Unit, lines, split_files};

#[derive(Default)]
pub(super) struct Updated {
    /// `None` if its bytes stay as they are.
    pub(super) main: Option<Copied>,
    pub(super) split: Option<Copied>,
    pub(super) lines: NewLines,
    /// The name of its `.dwo` file, if that should have been updated and was not found.
    missing: Option<String>,
}

pub(super) fn update<'a>(
    unit: Unit<'a>,
    sections: &'a Sections<'_>,
    package: &Package<'a>,
    (moves, call_targets): (&Moves, &CallTargets<'_>),
    inlined: (&InlinedLines, &Callees),
) -> Result<Updated> {
    if matches!(unit.header.type_(), UnitType::Type { .. }) {
        return Ok(Updated::default());
    }
    let root = unit.entry(unit.header.root_offset())?;
    let extent = Extent::read(unit, root.attrs().iter().copied())?;
    let abbreviations = Abbreviations::read(unit)?;
    let is_unbounded = extent.ranges.is_empty() && abbreviations.has_code;
    let section = super::lists::locations_section(unit.header.version());
    let locations = sections.get(section.name());
    if !extent.has_moved(moves) && !is_unbounded {
        // Other compilers than LLVM's also refer to entries from expressions, by section offset.
        let producer = root
            .attr_value(constants::DW_AT_producer)
            .and_then(|it| unit.attr_string(it).ok());
        let is_llvm = producer.is_some_and(|it| it.to_string_lossy().contains("clang"));
        let unmoved = Revision {
            moves: &Moves::default(),
            entries_move: abbreviations.has_location_lists || abbreviations.has_outside_references,
            call_targets,
            stops: &[],
            frames: &Frames::default(),
            renewed: Renewed::default(),
        };
        let main =
            (unmoved.entries_move || !is_llvm).then(|| tree::copy(unit, locations, &[], unmoved));
        return Ok(Updated {
            main: main.transpose()?,
            ..Updated::default()
        });
    }

    let renewed = Renewed {
        lines: unit.line_program.is_some(),
        dwo_path: None,
    };
    let revision = Revision {
        moves,
        entries_move: true,
        call_targets,
        stops: &[],
        frames: &Frames::default(),
        renewed,
    };
    let Some((id, member)) = (unit.dwo_id).and_then(|id| Some((id, package.compile_unit(id)?)))
    else {
        let Lines {
            table: lines,
            stops,
            frames,
            batches,
        } = update_lines(unit, unit.dwo_id.is_none().then_some(unit), moves, inlined)?;
        let main = tree::copy(
            unit,
            locations,
            &batches,
            Revision {
                stops: &stops,
                frames: &frames,
                ..revision
            },
        )?;
        let missing = unit.dwo_id.map(|_| split_files::dwo_name(unit));
        return Ok(Updated {
            main: Some(main),
            split: None,
            lines,
            missing: (missing.transpose()?).map(|name| name.to_string_lossy().into_owned()),
        });
    };
    let (dwarf, split) = member.unit_for(unit)?;
    let split = split.unit_ref(&dwarf);
    let Lines {
        table: lines,
        stops,
        frames,
        ..
    } = update_lines(unit, Some(split), moves, inlined)?;
    let of_split = Revision {
        moves,
        entries_move: true,
        call_targets,
        stops: &stops,
        frames: &frames,
        renewed: Renewed::default(),
    };
    let split = tree::copy(split, member.part(section), &[], of_split)?;
    let dwo_path = package.new_dwo_path(id);
    let renewed = Renewed {
        dwo_path: dwo_path.as_deref(),
        ..renewed
    };
    Ok(Updated {
        main: Some(tree::copy(
            unit,
            locations,
            &[],
            Revision {
                renewed,
                ..revision
            },
        )?),
        split: Some(split),
        lines,
        missing: None,
    })
}

/// A new line table, and what was learned on the way for copying the entries.
struct Lines<'a> {
    table: NewLines,
    frames: Frames<'a>,
    stops: Vec<Stop>,
    batches: Vec<UnitOffset>,
}

/// `with_scopes` is the unit itself, or its split unit if that was found. This comes before the
/// entries and not beside them, so that they can use the memory of the rows.
fn update_lines<'a>(
    unit: Unit<'_>,
    with_scopes: Option<Unit<'_>>,
    moves: &'a Moves,
    (inlined, callees): (&InlinedLines, &'a Callees),
) -> Result<Lines<'a>> {
    let (old, skim) = rayon::join(
        || OldTable::read(unit),
        || with_scopes.map(|it| Skim::read(it, moves)).transpose(),
    );
    let (old, skim) = (old?, skim?.unwrap_or_default());
    let (runs, mut breakpoints) = rayon::join(
        || lines::runs(&old, moves),
        || breakpoints::preserve(&old, &skim.functions, moves),
    );
    // A split unit can refer to no other, and a table that holds source text gets no new files.
    let is_open = unit.dwo_id.is_none()
        && (unit.line_program.as_ref()).is_some_and(|it| !it.header().file_has_source());
    let mut frames = Frames::default();
    if is_open {
        frames = Frames::find(&skim.functions, &old, moves, callees);
        // Each inlined call is a scope of its own already.
        breakpoints
            .stops
            .retain(|it| moves.clobbers.over(byte_at(it.address)).is_empty());
    }
    Ok(Lines {
        table: lines::write(
            unit,
            &old,
            &runs,
            &breakpoints.demoted,
            inlined,
            &mut frames,
        )?,
        frames,
        stops: breakpoints.stops,
        batches: skim.batches,
    })
}

pub(super) fn describe_missing(units: &[Updated]) -> Option<String> {
    let mut missing = units.iter().filter_map(|unit| unit.missing.as_ref());
    let first = missing.next()?;
    let others = match missing.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "split debug information was not found or does not match ({first}{others}): lines and backtraces are \
         updated, but variables and inlined calls in moved code are not; put the .dwp or .dwo files beside the input"
    ))
}
