//! Reading data as jump tables and label tables, before anything says that it is one.

use super::body::Body;
use super::{CodePointer, Program, Reference, Role};
use crate::base::ids::{Addr, Span};
use crate::x86::Usage;

/// How many entries in a row may lead elsewhere (a cold fragment, nowhere) within a table.
const LONGEST_HOLE: u64 = 256;

/// Whether the data at `base` reads as offsets to instructions of the function.
pub(super) fn may_be_relative(program: &Program<'_>, body: &Body<'_>, base: Addr) -> bool {
    let image = &program.image;
    (0..LONGEST_HOLE)
        .map_while(|index| image.relative_entry(base, base + index * 4))
        .take_while(|&target| image.is_code(target) || body.is_end(target))
        .any(|target| body.index_of(target).is_some())
}

/// The targets of the relative table at `base`, and those of the words behind it that could
/// still belong to it. `limit` is the start of the function's next table.
///
/// A table ends where other code refers to the next object. But an array may be addressed from
/// before its start, so only a word that is no offset to code proves the end.
pub(super) fn read_relative(
    program: &Program<'_>,
    body: &Body<'_>,
    base: Addr,
    limit: Option<Addr>,
) -> (Vec<Addr>, Vec<Addr>) {
    let (mut targets, mut overrun) = (Vec::new(), Vec::new());
    let starts = &program.survey.data_starts;
    let mut later_starts = starts[starts.partition_point(|&start| start <= base)..]
        .iter()
        .peekable();
    for location in (0..)
        .map(|index| base + index * 4)
        .take_while(|&at| Some(at) != limit)
    {
        let Some(target) = program.image.relative_entry(base, location) else {
            break;
        };
        let is_own = body.index_of(target).is_some() || body.is_end(target);
        let is_foreign = || !body.contains(target) && program.image.is_code(target);
        while later_starts.next_if(|&&start| start < location).is_some() {}
        let is_referenced = later_starts.peek() == Some(&&location);
        if !is_own && (is_referenced || !is_foreign()) {
            break;
        }
        match is_referenced || !overrun.is_empty() {
            true => overrun.push(target),
            false => targets.push(target),
        }
    }
    (targets, overrun)
}

/// The data words that point past the function's entry, by location.
pub(super) fn words_into(program: &Program<'_>, body: &Body<'_>) -> Vec<CodePointer> {
    let mut words: Vec<CodePointer> = (body.ranges.iter())
        .flat_map(|range| range.select(&program.pointers, |pointer| pointer.target))
        .filter(|pointer| pointer.target != body.entry)
        .copied()
        .collect();
    words.sort_unstable_by_key(|word| word.location);
    words
}

/// The words of the label table that `reference` points at, as places in `words`.
///
/// `is_referenced` tells which addresses the function's other operands point at.
pub(super) fn label_run(
    program: &Program<'_>,
    words: &[CodePointer],
    reference: &Reference,
    is_referenced: impl Fn(Addr) -> bool,
) -> Option<std::ops::Range<usize>> {
    let image = &program.image;
    let is_hole = |gap: Span| {
        let is_filler = |word: Addr| word.0 == 0 || image.is_code(word) || image.is_code(word - 1);
        gap.size() <= LONGEST_HOLE * 8
            && gap.size().is_multiple_of(8)
            && (gap.start.0..gap.end.0)
                .step_by(8)
                .all(|at| image.word_at(Addr(at)).is_some_and(is_filler))
    };
    let first = words.partition_point(|word| word.location < reference.target);
    let lead = Span::new(reference.target, words.get(first)?.location);
    // A constant that is subtracted from the index may be folded into the table's address.
    let is_biased =
        reference.role == Role::Operand(Usage::Indexed) && lead.size() <= LONGEST_HOLE * 8;
    let is_table = reference.role != Role::Operand(Usage::Access)
        && !is_referenced(lead.end)
        && (is_biased || is_hole(lead));
    if !lead.is_empty() && !is_table {
        return None;
    }
    let joined = words[first..].windows(2).take_while(|pair| {
        !is_referenced(pair[1].location)
            && is_hole(Span::new(pair[0].location + 8, pair[1].location))
    });
    let length = if reference.role == Role::Operand(Usage::Access) {
        1
    } else {
        1 + joined.count()
    };
    Some(first..first + length)
}
