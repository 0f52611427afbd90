//! Tables that name instructions: places to patch, to trap at or to resume at.
//!
//! A number may equal an address by chance, but then it lies inside an instruction three times in four.
//! So data counts as such a table if nearly all that it names in code is the start of something.

use object::elf;

use super::boundaries::Boundaries;
use super::evidence::Evidence;
use super::finding::{Use, Used};
use super::loaded::{Loaded, is_text};
use super::place::Subject;
use crate::base::ids::{Addr, Span};
use crate::format::elf::{Elf, Section, trace_points};
use crate::recover::{CodePointer, Program, Skip};
use crate::x86::{ENDBR64, Flow};

/// These hold whatever a compiler makes, so each object in them needs evidence of its own.
const GENERAL_SECTIONS: [&[u8]; 7] = [
    b".rodata",
    b".data",
    b".lrodata",
    b".ldata",
    b".tdata",
    b".got",
    b".interp",
];

pub(super) fn find(
    program: &Program<'_>,
    loaded: &Loaded<'_>,
    used: &[Used],
    evidence: &mut Evidence,
) {
    let (image, boundaries) = (&program.image, &mut Boundaries::new(program));
    let mut weigh =
        |named: &mut dyn Iterator<Item = Addr>| hold_listed(program, boundaries, named, evidence);
    // Only a kernel looks up the traps of kCFI.
    let is_read = |section: &&Section<'_>| {
        section.name != b".kcfi_traps"
            || !section
                .span
                .select(loaded.data_starts(), |&it| it)
                .is_empty()
    };
    for section in image
        .file
        .sections
        .iter()
        .filter(|it| is_special(image.file, it))
        .filter(is_read)
    {
        let numbers = || numbers(program, section.span);
        weigh(&mut numbers().map(|(at, number)| at.offset(number.into())));
        weigh(&mut loaded.words_in(section.span).iter().map(|word| word.1));
        if image.file.is_fixed_address() {
            weigh(&mut numbers().map(|(_, number)| Addr((number as u32).into())));
        }
    }

    let mut tables = Vec::from_iter(
        used.iter()
            .filter_map(|(_, finding)| match finding.subject {
                Subject::Address(table) if finding.how == Use::Distances => Some(table),
                _ => None,
            }),
    );
    tables.sort_unstable();
    tables.dedup();
    for table in tables.into_iter().map(|it| loaded.object_from(it)) {
        weigh(&mut numbers(program, table).map(|(_, number)| table.start.offset(number.into())));
        weigh(&mut numbers(program, table).map(|(at, number)| at.offset(number.into())));
    }

    for site in trace_points::sites(image.file).1 {
        evidence.hold(program, site, Skip::Probed);
    }
    // Its records count from each function's entry, which is all that they name.
    if let Some(maps) = image.file.section(".llvm_stackmaps") {
        for &(_, entry) in loaded.words_in(maps.span) {
            evidence.hold(program, entry, Skip::Listed);
        }
    }
}

/// Whether the program, or a tool, has put something in a section of its own.
fn is_special(file: &Elf<'_>, section: &Section<'_>) -> bool {
    let is_data = section.is_program_data() && section.kind == elf::SHT_PROGBITS;
    // GNU's notes name no instruction, but a build id or the word "GNU" may seem to.
    let has_foreign_note = || {
        let mut own = file
            .notes()
            .filter(|it| file.sections[it.section].span == section.span)
            .peekable();
        own.peek().is_none() || own.any(|it| it.owner != b"GNU")
    };
    is_data
        && !GENERAL_SECTIONS
            .iter()
            .any(|it| section.name.starts_with(it))
        || section.is_loaded() && section.kind == elf::SHT_NOTE && has_foreign_note()
}

/// The 32-bit words of `span`, each with its place.
fn numbers<'a>(program: &'a Program<'_>, span: Span) -> impl Iterator<Item = (Addr, i32)> + 'a {
    let (words, _) = program.image.bytes(span).as_chunks();
    (words.iter().zip(0..))
        .map(move |(word, index)| (span.start + index * 4, i32::from_le_bytes(*word)))
}

fn hold_listed(
    program: &Program<'_>,
    boundaries: &mut Boundaries<'_>,
    named: &mut dyn Iterator<Item = Addr>,
    evidence: &mut Evidence,
) {
    let (mut sites, mut misses) = (Vec::new(), 0);
    for address in named.filter(|&it| program.image.is_code(it)) {
        match (boundaries.flow_at(address), program.range_at(address)) {
            (None, Some(_)) => misses += 1,
            _ if program.function_with_entry(address).is_some()
                && !is_patch_site(program, boundaries, address) => {}
            _ => sites.push(address),
        }
        if misses > 16 + sites.len() {
            return;
        }
    }
    if misses * 8 > sites.len() {
        return;
    }
    for site in sites {
        evidence.landings.push(site);
        // No-ops in front of a function are there to be patched, and to lead into it.
        let mut ahead = program.image.decode(Span::sized(
            site,
            256.min(program.image.file.bytes_from(site).len() as u64),
        ));
        let is_held = |at: Addr| program.range_at(at).is_some();
        let reached = ahead.find(|it| it.flow != Flow::Nop || is_held(it.address));
        if let Some(reached) = reached.filter(|it| is_held(it.address)) {
            evidence.frozen.add(Span::new(site, reached.end()));
            evidence.hold(program, reached.address, Skip::Listed);
        }
        // The end of a stretch of instructions may be that of its function.
        if !is_held(site) {
            evidence.pinned.add_address(site);
        }
    }
}

/// Whether a function starts as only one does that a tracer patches: with a no-op, a jump over one, or a call.
fn is_patch_site(program: &Program<'_>, boundaries: &mut Boundaries<'_>, entry: Addr) -> bool {
    let is_marked = program.image.file.bytes_from(entry).starts_with(&ENDBR64);
    let first = entry + if is_marked { ENDBR64.len() as u64 } else { 0 };
    match boundaries.flow_at(first) {
        Some(Flow::Branch(None, _)) => boundaries.flow_at(first + 2) == Some(Flow::Nop),
        Some(flow) => flow == Flow::Nop || flow.is_call(),
        None => false,
    }
}

/// Whether words that lie in no table of labels are still a record about instructions, rather than
/// numbers that a fixed-address file happens to hold. `words` name one function, and are sorted by location.
pub(in crate::recover) fn are_a_record(program: &Program<'_>, words: &[CodePointer]) -> bool {
    const RECORD: u64 = 32;
    let is_pair = |pair: &[CodePointer]| {
        pair[1].location - pair[0].location <= RECORD
            && pair[0].target != pair[1].target
            && !(is_text(pair[0].target)
                && is_text(pair[1].target)
                && is_in_constants(program, pair[0].location))
    };
    let is_referred_to = |word: &CodePointer| {
        program
            .survey
            .data_starts
            .binary_search(&word.location)
            .is_ok()
            && !is_text(word.target)
    };
    words.windows(2).any(is_pair) || words.iter().any(is_referred_to)
}

fn is_in_constants(program: &Program<'_>, location: Addr) -> bool {
    let load = program.image.file.load_holding(Span::sized(location, 8));
    load.is_some_and(|it| !it.flags.contains(elf::PF_W))
}
