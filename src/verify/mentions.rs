//! Data of the input that names code without being a source that could change with it: distances,
//! numbers that the program relocates itself, and tables of instructions.

use std::sync::LazyLock;

use object::elf;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::dependence::has_moved;
use super::facts::Facts;
use super::mismatch::{self, Check, Mismatch, Pair};
use super::walk::Walk;
use crate::base::ids::{Addr, Span};
use crate::format::elf::Section;

/// `moved` holds the entries of the functions that have a copy, sorted.
pub(super) fn check(facts: &Facts<'_>, moved: &[Addr], walk: &Walk<'_>) -> Check {
    let input = facts.programs.files.input;
    let data: Vec<&Section<'_>> = input
        .sections
        .iter()
        .filter(|it| it.is_program_data())
        .collect();
    let copied = LazyLock::new(|| FxHashSet::from_iter(walk.meanings().map(|it| it.old)));
    let sections: Vec<Check> = (data.par_iter())
        .flat_map_iter(|section| {
            [
                check_numbers(facts, section),
                check_table(facts, moved, section),
                check_records(facts, moved, &|site| copied.contains(&site), section),
            ]
        })
        .collect();
    mismatch::all(sections.into_iter().chain([
        check_tags(facts),
        check_alignments(facts),
        check_large_model(facts),
    ]))
}

fn named_at(location: Addr, address: Addr, what: &str) -> Check {
    let mut mismatch = Mismatch::at(Some(address), None, what);
    mismatch.from = Some(Pair::same(location));
    Err(mismatch)
}

/// The words of `N` bytes at addresses that are multiples of that, each with its address.
fn words<const N: usize>(section: &Section<'_>) -> impl Iterator<Item = (Addr, [u8; N])> {
    let skipped = section.span.start.0.wrapping_neg() % N as u64;
    let (words, _) = section
        .bytes
        .get(skipped as usize..)
        .unwrap_or_default()
        .as_chunks();
    let first = section.span.start + skipped;
    (words.iter().zip(0..)).map(move |(word, index)| (first + index * N as u64, *word))
}

fn distances(section: &Section<'_>) -> impl Iterator<Item = (Addr, Addr)> {
    words(section).map(|(at, word)| (at, at.offset(i32::from_le_bytes(word).into())))
}

fn check_numbers(facts: &Facts<'_>, section: &Section<'_>) -> Check {
    let (programs, moves) = (facts.programs, &facts.moves);
    let is_relocated = |at| {
        !Span::sized(at, 1)
            .select(programs.relocations, |it| it.location)
            .is_empty()
    };
    let counted = distances(section).filter(|it| moves.is_changed_pointer(it.1));
    let counted = counted.map(|(at, entry)| {
        named_at(
            at,
            entry,
            "a function's address has moved that is also stored as a distance",
        )
    });
    let numbers = words(section).map(|(at, word)| (at, Addr(u64::from_le_bytes(word))));
    let numbers = numbers.filter(|it| {
        moves.is_changed_pointer(it.1)
            && !programs.files.input.is_fixed_address()
            && !is_relocated(it.0)
    });
    mismatch::all(counted.chain(numbers.map(|(at, entry)| {
        named_at(
            at,
            entry,
            "a function's address has moved that is also stored without a relocation",
        )
    })))
}

/// A section of the program's own, in which every distance to code leads to an instruction.
fn check_table(facts: &Facts<'_>, moved: &[Addr], section: &Section<'_>) -> Check {
    let inventory = facts.programs.inventory;
    let named = || distances(section).filter(|it| inventory.extent(it.1).is_some());
    if section.name.starts_with(b".")
        || !named().all(|it| facts.survey.instruction_starts.contains(it.1))
    {
        return Ok(());
    }
    let sites = named().filter(|it| !inventory.is_start(it.1) && has_moved(facts, moved, it.1));
    mismatch::all(
        sites.map(|(at, site)| named_at(at, site, "an instruction has moved that a table lists")),
    )
}

/// In a fixed-address file, two words close together that name instructions of one function.
/// They may be labels of code that stays in the old body, which has no copy.
fn check_records(
    facts: &Facts<'_>,
    moved: &[Addr],
    is_copied: &dyn Fn(Addr) -> bool,
    section: &Section<'_>,
) -> Check {
    let inventory = facts.programs.inventory;
    if !facts.programs.files.input.is_fixed_address() {
        return Ok(());
    }
    let is_constant_text = |word: &[u8; 8]| {
        !section.flags.contains(elf::SHF_WRITE)
            && word
                .iter()
                .all(|it| *it == 0 || it.is_ascii_whitespace() || it.is_ascii_graphic())
    };
    let sites = words(section)
        .filter(|it| !is_constant_text(&it.1))
        .map(|(at, word)| (at, Addr(u64::from_le_bytes(word))));
    let is_left_behind = |site| {
        facts.survey.instruction_starts.contains(site)
            && !inventory.is_start(site)
            && !facts.moves.has_changed(site)
            && has_moved(facts, moved, site)
    };
    let sites: Vec<_> = sites.filter(|it| is_left_behind(it.1)).collect();
    let records = sites.windows(2).filter(|it| {
        it[1].0 - it[0].0 <= 32
            && it[0].1 != it[1].1
            && inventory.extent(it[0].1) == inventory.extent(it[1].1)
            && (is_copied(it[0].1) || is_copied(it[1].1))
    });
    mismatch::all(records.map(|it| {
        named_at(
            it[0].0,
            it[0].1,
            "an instruction has moved that a record lists",
        )
    }))
}

/// A tag that no standard gives may lead to relocations.
fn check_tags(facts: &Facts<'_>) -> Check {
    let is_standard =
        |tag: i64| matches!(tag, 0..=37 | 0x6fff_fdf4..=0x7000_0003 | 0x7fff_fffd..=0x7fff_ffff);
    let unknown = facts
        .programs
        .files
        .input
        .dynamic
        .iter()
        .find(|it| !is_standard(it.tag.0));
    mismatch::all(unknown.into_iter().flat_map(|entry| {
        let what = format!(
            "an address has moved, but the dynamic tag {:#x} may lead to more of its sources",
            entry.tag.0
        );
        (facts.moves.changed().into_iter()).map(move |pair| Err(pair.mismatch(what.clone())))
    }))
}

/// A program may keep a tag in the low bits of a pointer.
fn check_alignments(facts: &Facts<'_>) -> Check {
    let code: Vec<_> = facts
        .programs
        .files
        .input
        .sections
        .iter()
        .filter(|it| it.is_code())
        .collect();
    let pointers = facts
        .moves
        .changed()
        .into_iter()
        .filter(|it| facts.moves.is_changed_pointer(it.old));
    let spoilt = pointers.filter(|pair| {
        let most = code
            .iter()
            .find(|it| it.span.contains(pair.old))
            .map_or(0, |it| it.alignment.max(1).ilog2());
        pair.new.0.trailing_zeros() < pair.old.0.trailing_zeros().min(most)
    });
    mismatch::all(
        spoilt.map(|pair| Err(pair.mismatch("a function's address has lost its alignment"))),
    )
}

/// The large code model finds the GOT from an address in code, and functions from the GOT.
fn check_large_model(facts: &Facts<'_>) -> Check {
    let (survey, bases) = (facts.survey, facts.programs.got_bases());
    let bases = bases.iter().filter(|_| !survey.anchors.is_empty());
    let sums = bases.flat_map(|got| {
        let sums = survey.wide_constants.iter().map(|it| (it.0, *got + it.1));
        // From a base that no anchor gives, a constant may meet a label by chance.
        sums.filter(|it| survey.got_bases.contains(got) || facts.moves.is_changed_pointer(it.1))
    });
    let moved = sums
        .chain(survey.anchors.iter().copied())
        .filter(|it| facts.moves.has_changed(it.1));
    mismatch::all(moved.map(|(at, address)| {
        named_at(
            at,
            address,
            "an address has moved whose distance from the GOT is in the code",
        )
    }))
}
