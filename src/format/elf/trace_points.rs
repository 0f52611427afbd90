//! USDT probes, here called trace points: no-ops that a tracer finds through notes and replaces.

use super::{Elf, Note, Section};
use crate::base::ids::Addr;

pub(crate) const SECTION_NAME: &str = ".note.stapsdt";

/// The usual section for their notes, which can grow since it is not loaded.
pub(crate) fn replaceable_section<'a>(file: &'a Elf<'_>) -> Option<&'a Section<'a>> {
    file.section(SECTION_NAME).filter(|it| !it.is_loaded())
}

/// The address of the instruction, if the note is for a trace point. It starts the description.
pub(crate) fn site(note: &Note<'_>) -> Option<Addr> {
    let site = note.description.first_chunk().copied();
    (site.filter(|_| note.owner == b"stapsdt")).map(|it| Addr(u64::from_le_bytes(it)))
}

/// The sites whose notes can be replaced, sorted, and the others.
pub(crate) fn sites(file: &Elf<'_>) -> (Vec<Addr>, Vec<Addr>) {
    let replaceable = replaceable_section(file).map(|section| section.index);
    let (mut movable, mut fixed) = (Vec::new(), Vec::new());
    for note in file.notes() {
        match Some(note.section) == replaceable {
            true => movable.extend(site(&note)),
            false => fixed.extend(site(&note)),
        }
    }
    movable.sort_unstable();
    movable.dedup();
    (movable, fixed)
}
