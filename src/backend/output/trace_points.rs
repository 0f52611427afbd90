//! The notes of trace points. One that has moved gets a note for each of its copies, as it would from
//! a compiler that had inlined its function.

use object::elf;
use rustc_hash::{FxHashMap, FxHashSet};

use super::NonLoaded;
use crate::backend::emit::{CodeMaps, PieceKind};
use crate::base::ids::{Addr, OutAddr, Span, find_containing};
use crate::format::elf::{Note, trace_points};

use crate::recover::Program;

const ALIGNMENT: usize = 4;

/// `None` if none has moved. The old bodies of the `unpatched` entries still run.
pub(crate) fn moved_trace_points(
    program: &Program<'_>,
    maps: &CodeMaps<'_, '_>,
    unpatched: &[Addr],
) -> Option<NonLoaded> {
    let places = new_places(program, maps, unpatched);
    let file = program.image.file;
    let section = trace_points::replaceable_section(file).filter(|_| !places.is_empty())?;
    let mut bytes = Vec::new();
    for note in file.notes().filter(|note| note.section == section.index) {
        match trace_points::site(&note).and_then(|site| places.get(&site)) {
            Some(copies) => (copies.iter())
                .for_each(|copy| write_note(&mut bytes, &note, &copy.0.to_le_bytes())),
            None => write_note(&mut bytes, &note, &[]),
        }
    }
    Some(NonLoaded {
        kind: elf::SHT_NOTE,
        alignment: ALIGNMENT as u64,
        ..NonLoaded::new(trace_points::SECTION_NAME, bytes)
    })
}

/// For each site in a moved function, all the places where it can now be reached.
fn new_places(
    program: &Program<'_>,
    maps: &CodeMaps<'_, '_>,
    unpatched: &[Addr],
) -> FxHashMap<Addr, Vec<OutAddr>> {
    let unpatched: FxHashSet<_> = unpatched.iter().collect();
    let mut places = FxHashMap::<_, Vec<_>>::default();
    for function in maps.iter().filter(|it| it.plan.graph.has_trace_points) {
        let plan = function.plan;
        // Elsewhere the old site may lie within a jump to the new code, which a tracer would then break.
        let running = plan.running_old_code(unpatched.contains(&plan.graph.ranges[0].start));
        for &site in (plan.graph.ranges.iter()).flat_map(|&it| program.trace_points_in(it)) {
            let runs = find_containing(&running, site, |it| it.0).is_some();
            places.insert(site, Vec::from_iter(runs.then(|| site.unmoved())));
        }
        for (address, part) in function.parts() {
            for piece in part.pieces.iter().filter(|it| it.kind == PieceKind::Copied) {
                let start = address + piece.offset.into();
                for &site in program.trace_points_in(Span::sized(piece.origin, piece.size.into())) {
                    (places.entry(site).or_default()).push(start + (site - piece.origin));
                }
            }
        }
    }
    places
}

/// `start` replaces the first bytes of the description.
fn write_note(out: &mut Vec<u8>, note: &Note<'_>, start: &[u8]) {
    let sizes = [note.owner.len() + 1, note.description.len()].map(|size| size as u32);
    out.extend(
        sizes
            .iter()
            .chain([&note.kind])
            .flat_map(|it| it.to_le_bytes()),
    );
    for field in [
        [note.owner, &[0]],
        [start, &note.description[start.len()..]],
    ] {
        out.extend(field.concat());
        out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    }
}
