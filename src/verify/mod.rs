//! Decides, from two files alone, whether a rewrite's output does what its input does.
//!
//! This shares the readers in `elf` and `x86` with the rewriter, and nothing else. What the output
//! claims in `.debug.restitch.claims` only says where to look. `docs/verify.md` gives the argument.

mod address_set;
mod changes;
mod code;
mod common;
mod decode;
mod dependence;
mod dispatch;
mod displaced;
mod edge;
mod facts;
mod frames;
mod guess;
mod inventory;
mod layout;
mod lookups;
mod mentions;
mod mismatch;
mod moves;
mod origin;
mod patches;
mod programs;
mod report;
mod sframe;
mod sources;
mod survey;
mod tables;
#[cfg(test)]
mod tests;
mod unwinding;
mod uses;
mod walk;

use std::path::Path;

use rayon::prelude::*;

use self::changes::Changes;
use self::code::Code;
use self::edge::Edge;
use self::facts::Facts;
use self::frames::FrameIndex;
use self::inventory::Inventory;
use self::layout::Files;
use self::mismatch::{Check, Pair};
use self::moves::Moves;
pub(crate) use self::origin::{Origin, Pairing};
use self::patches::Patches;
use self::programs::Programs;
pub(crate) use self::report::Report;
use self::sources::{LinkTimeRelocations, data_sources};
use self::survey::Survey;
use self::tables::{Copies, Tables};
use self::walk::Walk;
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};
use crate::format::elf::claims::{self, Claim, ClaimKind};
use crate::format::elf::{Elf, MappedFile, relocations};

/// Checks that the binary at `output` does what the one at `input` does, without running either.
///
/// A difference is an [`Error::CheckFailed`] that says where it lies.
pub fn verify(input: &Path, output: &Path) -> Result<(), Error> {
    examine_files(input, output)?.check()
}

pub(crate) fn examine_files(input: &Path, output: &Path) -> Result<Report> {
    let (input, output) = (MappedFile::open(input)?, MappedFile::open(output)?);
    examine(&Elf::open(&input)?, &Elf::open(&output)?)
}

/// Each instruction of the new code that does anything, with the input's that it stands for, sorted.
/// The first of an inlined call comes twice: with the call, and then with its callee's.
pub(crate) fn origins<'data>(input: &Elf<'data>, output: &Elf<'data>) -> Result<Vec<Origin>> {
    let (pairing, report) = examine_pairing(input, output)?;
    // What an earlier release made may break a newer rule, and still be the input's code.
    if pairing.origins.is_empty() {
        report.check()?;
    }
    Ok(pairing.origins)
}

/// Sorted. Fails unless the output passes.
pub(crate) fn pairing<'data>(input: &Elf<'data>, output: &Elf<'data>) -> Result<Pairing> {
    let (pairing, report) = examine_pairing(input, output)?;
    report.check().map(|()| pairing)
}

fn examine_pairing<'data>(input: &Elf<'data>, output: &Elf<'data>) -> Result<(Pairing, Report)> {
    let mut pairing = Pairing::default();
    let report = examine_noting(input, output, Some(&mut pairing))?;
    pairing.origins.par_sort_unstable();
    pairing.origins.dedup();
    pairing.landings.par_sort_unstable();
    Ok((pairing, report))
}

/// An error means that a file cannot be read. A difference between the two is in the report.
pub(crate) fn examine<'data>(input: &Elf<'data>, output: &Elf<'data>) -> Result<Report> {
    examine_noting(input, output, None)
}

fn examine_noting<'data>(
    input: &Elf<'data>,
    output: &Elf<'data>,
    pairing: Option<&mut Pairing>,
) -> Result<Report> {
    let old_code = &Code::new(input);
    check_size(old_code)?;
    let (old_frames, new_frames) =
        rayon::join(|| FrameIndex::new(input), || FrameIndex::new(output));
    let (old_frames, new_frames) = (&old_frames?.find_in_input(), new_frames?);
    let (inventory, relocations) = rayon::join(
        || Inventory::read(input, old_frames),
        || relocations::dynamic(input),
    );
    let (inventory, relocations) = (&inventory?, &relocations?);
    let linked = LinkTimeRelocations::read(input)?;
    let claims = claims::read(output)?;

    let verdict = Files::check(input, output).and_then(|files| {
        // With nothing added, any claims are those of the rewrite that made the input.
        let claims = claims.filter(|_| !files.new_code.is_empty());
        let locations = relocations.iter().map(|relocation| relocation.location);
        let programs = Programs {
            files,
            old_code,
            new_code: Code::new(output),
            old_frames,
            new_frames: new_frames.find_in_output(old_frames)?,
            inventory,
            relocations,
            text_relocations: locations.filter(|&at| old_code.contains(at)).collect(),
        };
        compare(&programs, claims, &linked, pairing)
    });
    Ok(verdict.unwrap_or_else(|mismatch| Report::rejecting(*mismatch, inventory, old_code)))
}

fn compare(
    programs: &Programs<'_>,
    claims: Option<Vec<Claim>>,
    linked: &LinkTimeRelocations,
    pairing: Option<&mut Pairing>,
) -> Check<Report> {
    let files = &programs.files;
    let changes = &Changes::find(files);
    let patches = &Patches::find(
        programs,
        &entries(programs, claims.as_deref(), changes),
        changes,
    )?;
    let mut survey = Survey::take(programs, patches, changes)?;
    let frames = (programs.old_frames, &programs.new_frames);
    frames::check(files, frames, &patches.hops(), changes)?;
    sframe::check(files, &programs.new_frames)?;
    frames::check_reach(files, |span| {
        !span.select(&survey.references, |it| it.target).is_empty()
    })?;
    let tables = &Tables::find(programs, &survey);
    tables.check_landings(programs, patches)?;
    let mut sources = data_sources(programs, linked);
    sources.append(&mut survey.sources);
    let mut roots = std::mem::take(&mut survey.retargeted);
    let retargeted_branches = roots.len();
    roots.extend(patches.all.iter().map(|patch| patch.edge));

    let facts_from = |claims: &[Claim], is_guessing| {
        let functions = claims.iter().filter(|it| it.kind == ClaimKind::Function);
        Check::Ok(Facts {
            programs,
            patches,
            survey: &survey,
            moves: Moves::new(programs, claims, linked)?,
            copies: Copies::new(programs, tables, claims)?,
            entries: functions.map(claimed_pair).collect(),
            is_guessing,
        })
    };
    let claims = match claims {
        Some(claims) => claims,
        None => {
            let moved = moves::observed(programs, patches, &sources);
            guess::claims(&facts_from(&[], true)?, tables, roots.clone(), moved)?
        }
    };
    let facts = &facts_from(&claims, false)?;
    let moved = (facts.moves).check(programs, (patches, &survey), &sources, changes);

    roots.retain(|root| !facts.entries.contains(&root.to));
    let places = claims.iter().filter(|claim| claim.kind != ClaimKind::Table);
    roots.extend(places.map(|claim| Edge::indirect(claimed_pair(claim), None)));
    roots.extend(facts.copies.edges(programs));
    roots.par_sort_unstable();
    roots.dedup_by_key(|root| root.demand());
    let walk = Walk::new(facts);
    let mut instructions = 0;
    let walked = walk.run(&roots, true).map_err(|mismatch| {
        // One thread always meets the same differences.
        Walk::new(facts)
            .run(&roots, false)
            .err()
            .unwrap_or(mismatch)
    });
    let mut copied = Vec::from_iter(facts.entries.iter().map(|entry| entry.old));
    copied.sort_unstable();
    let (uses, mentions) = rayon::join(
        || dependence::check(facts, &copied),
        || mentions::check(facts, &copied, &walk),
    );
    let walked = walked.and_then(|found| {
        instructions = found.instructions;
        if let Some(pairing) = pairing {
            pairing.origins.extend(walk.meanings().chain(found.inlined));
            let moved = roots.iter().filter(|it| files.new_code.contains(it.to.new));
            (pairing.landings).extend(moved.map(|it| (it.to.old, it.to.new)));
        }
        facts.copies.check_shared(programs, patches, found.exits)
    });
    mismatch::all([moved, walked, uses, mentions])?;
    changes.check_all_explained(files)?;
    Ok(Report {
        difference: None,
        functions_at_fault: Vec::new(),
        instructions,
        patches: patches.all.len(),
        retargeted_branches,
        tables: facts.copies.len(),
        moved_addresses: facts.moves.len(),
        unreachable_bytes: count_code(&programs.new_code, &walk.unreached()),
    })
}

fn claimed_pair(claim: &Claim) -> Pair {
    Pair::new(claim.old, Addr(claim.new.0))
}

/// The places that may have been patched, sorted.
fn entries(programs: &Programs<'_>, claims: Option<&[Claim]>, changes: &Changes) -> Vec<Addr> {
    let mut entries = programs.inventory.starts.clone();
    if claims.is_none() {
        entries.extend(patches::hop_sites(programs, changes));
    }
    let claims = claims.unwrap_or_default().iter();
    let functions = claims.filter(|claim| claim.kind == ClaimKind::Function);
    entries.extend(functions.map(|claim| claim.old));
    entries.par_sort_unstable();
    entries.dedup();
    entries
}

fn count_code(code: &Code<'_>, spans: &[Span]) -> u64 {
    let instructions = spans.par_iter().flat_map_iter(|span| code.decode(*span));
    let real = instructions.filter(|instruction| !instruction.is_padding());
    real.map(|instruction| u64::from(instruction.length)).sum()
}

fn check_size(code: &Code<'_>) -> Result<()> {
    let (first, last) = (code.spans().next(), code.spans().last());
    if Span::new(
        first.unwrap_or_default().start,
        last.unwrap_or_default().end,
    )
    .size()
        >> 31
        != 0
    {
        return Err(Error::Unsupported(
            "the input's code spans more than 2 GiB".into(),
        ));
    }
    Ok(())
}
