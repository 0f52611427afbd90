//! The jumps written over old code, and the bytes that they make unusable.
//!
//! A patch is a jump at a function's start or behind its `endbr64`, or a near one further on, which
//! is a *way back* from cold code. A short one leads to a *hop*:
//! a near jump in padding. The rest of what a patch cuts into, and the padding that runs into a
//! hop, is *dead*: every other check refuses to land there.

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::address_set::AddressSet;
use super::changes::Changes;
use super::code::{Code, LONGEST_INSTRUCTION};
use super::edge::Edge;
use super::mismatch::{Check, Pair, in_order};
use super::programs::Programs;
use super::unwinding::{Unlike, Unwinder};
use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::Row;
use crate::x86::{self, Flow, Instruction};

/// Far longer than any chain of functions that only call the next.
const MOST_MARKERS: usize = 64;

pub(super) struct Patches {
    pub(super) all: Vec<Patch>,
    dead: AddressSet,
    /// The dead bytes, and the first byte of each patch.
    replaced: AddressSet,
}

pub(super) struct Patch {
    pub(super) jump: Written,
    pub(super) hop: Option<Written>,
    pub(super) edge: Edge,
    pub(super) is_way_back: bool,
}

pub(super) struct Written {
    pub(super) instruction: Span,
    /// The input's instructions that can no longer run because of it.
    spoilt: Span,
}

impl Patches {
    /// Looks at each of `entries`, which are sorted.
    pub(super) fn find(
        programs: &Programs<'_>,
        entries: &[Addr],
        changes: &Changes,
    ) -> Check<Self> {
        let found = entries.par_iter();
        let found = found.filter_map(|&entry| Patch::at(programs, entry).transpose());
        let mut all = in_order(found.collect())?;
        let sites = way_back_sites(programs, changes, &all);
        let ways_back = sites
            .par_iter()
            .filter_map(|&site| Patch::way_back(programs, site).transpose());
        all.extend(in_order(ways_back.collect())?);
        all.par_sort_by_key(|patch| patch.jump.instruction);
        all.dedup_by_key(|patch| patch.jump.instruction);

        let patches = Self {
            all,
            dead: AddressSet::new(programs.old_code.spans()),
            replaced: AddressSet::new(programs.old_code.spans()),
        };
        let mut written = Vec::new();
        for Patch { jump, hop, .. } in &patches.all {
            (patches.dead).insert(Span::new(jump.spoilt.start + 1, jump.spoilt.end));
            hop.iter().for_each(|hop| patches.dead.insert(hop.spoilt));
            for each in std::iter::chain([jump], hop) {
                patches.replaced.insert(each.spoilt);
                each.explain(programs, changes);
                written.push(each.instruction);
            }
        }
        written.par_sort_unstable();
        if let Some(pair) = written.windows(2).find(|it| it[1].start < it[0].end) {
            return Err(Pair::same(pair[1].start).mismatch("two patches overlap"));
        }
        for &entry in entries {
            patches.check_landing(entry, None, "a function starts")?;
        }
        let fde_of = |patch: &Patch| {
            (programs.old_frames.covering(patch.jump.instruction.start)).map(|it| it.address)
        };
        let checked = patches
            .all
            .par_chunk_by(|a, b| fde_of(a).is_some() && fde_of(a) == fde_of(b));
        let checked = checked.map(|own| patches.check_unwinding(programs, own));
        in_order(checked.collect())?;
        Ok(patches)
    }

    pub(super) fn is_dead(&self, address: Addr) -> bool {
        self.dead.contains(address)
    }

    pub(super) fn replace(&self, address: Addr) -> bool {
        self.replaced.contains(address)
    }

    /// `what` is completed by "inside a patch".
    pub(super) fn check_landing(&self, target: Addr, from: Option<Addr>, what: &str) -> Check {
        if !self.is_dead(target) {
            return Ok(());
        }
        let mut mismatch = Pair::same(target).mismatch(format!("{what} inside a patch"));
        mismatch.from = from.map(Pair::same);
        Err(mismatch)
    }

    pub(super) fn hops(&self) -> Vec<Addr> {
        let hops = self.all.iter().filter_map(|patch| patch.hop.as_ref());
        let mut hops: Vec<_> = hops.map(|hop| hop.instruction.start).collect();
        hops.sort_unstable();
        hops
    }

    /// For the patches in one FDE.
    fn check_unwinding(&self, programs: &Programs<'_>, patches: &[Patch]) -> Check {
        let (site, frames) = (patches[0].jump.instruction.start, programs.old_frames);
        let lsda =
            (frames.covering(site)).and_then(|fde| frames.section.lsda(frames.file, fde).ok());
        for call_site in lsda.flatten().iter().flat_map(|lsda| &lsda.call_sites) {
            if let Some(pad) = call_site.pad {
                self.check_landing(pad, Some(call_site.span.start), "a landing pad lies")?;
            }
        }
        for Patch { jump, hop, .. } in patches {
            let Some(hop) = hop else { continue };
            let at = Pair::new(jump.instruction.start, hop.instruction.start);
            let old = Unwinder::new(frames, Span::default()).state(at.old)?;
            let new = Unwinder::new(&programs.new_frames, Span::default()).state(at.new)?;
            if old.row() != new.row() && (old.row(), new.row()) != (None, Some(&Row::at_entry())) {
                return Err(Unlike::Row.mismatch(at, &old, &new));
            }
        }
        Ok(())
    }
}

impl Patch {
    fn at(programs: &Programs<'_>, entry: Addr) -> Check<Option<Self>> {
        let old_code = programs.old_code;
        let marker = old_code.has_endbr(entry).then_some(x86::ENDBR64.len());
        let site = entry + marker.unwrap_or(0) as u64;
        let Some((instruction, mut target)) = written_jump(programs, site) else {
            return Ok(None);
        };
        let jump = Written::over_code(programs, instruction)?;
        let mut hop = None;
        if old_code.contains(target)
            && !programs.inventory.is_start(target)
            && let Some((instruction, far)) = written_jump(programs, target)
        {
            hop = Some(Written::in_padding(programs, instruction)?);
            target = far;
        }
        check_progress(programs, site)?;
        let edge = edge_from(programs, site, target);
        Ok(Some(Self {
            jump,
            hop,
            edge,
            is_way_back: false,
        }))
    }

    fn way_back(programs: &Programs<'_>, site: Addr) -> Check<Option<Self>> {
        let Some((instruction, target)) = written_jump(programs, site) else {
            return Ok(None);
        };
        check_progress(programs, site)?;
        Ok(Some(Self {
            jump: Written::over_code(programs, instruction)?,
            hop: None,
            edge: edge_from(programs, site, target),
            is_way_back: true,
        }))
    }
}

/// The input's instructions, other than those `at_entries`, whose first byte has become a near jump's
/// to new code. A changed displacement may look like one, so the functions in question are decoded.
fn way_back_sites(programs: &Programs<'_>, changes: &Changes, at_entries: &[Patch]) -> Vec<Addr> {
    let mut sites: Vec<_> = changed(changes)
        .filter(|&at| leads_to_new_code(programs, at))
        .collect();
    let known = at_entries
        .iter()
        .flat_map(|it| std::iter::chain([&it.jump], &it.hop));
    let known =
        FxHashSet::from_iter(known.flat_map(|it| it.instruction.start.0..it.instruction.end.0));
    sites.retain(|site| !known.contains(&site.0));

    let extent = |site: &Addr| programs.inventory.extent(*site);
    let in_function = |sites: &[Addr]| {
        let start = extent(&sites[0]).map_or(sites[sites.len() - 1] + 1, |it| it.start);
        let mut code = programs.old_code.decode_from(start);
        let (mut at, mut found) = (start, Vec::<Addr>::new());
        for &site in sites {
            while at < site {
                at = match code.next_plain() {
                    Some((address, bytes)) => address + bytes.len() as u64,
                    None => match code.next().filter(|it| it.flow != Flow::Invalid) {
                        Some(instruction) => instruction.end(),
                        None => return found,
                    },
                };
            }
            found.extend(
                (at == site && found.last().is_none_or(|&last| site - last >= 5)).then_some(site),
            );
        }
        found
    };
    (sites
        .par_chunk_by(|a, b| extent(a) == extent(b))
        .flat_map_iter(in_function))
    .collect()
}

/// It does no harm to run the marker in front of `site` again in the new code.
pub(super) fn edge_from(programs: &Programs<'_>, site: Addr, target: Addr) -> Edge {
    let (old_code, marker) = (programs.old_code, site - x86::ENDBR64.len() as u64);
    let repeats =
        old_code.has_endbr(marker) && markers(&programs.new_code, target) > markers(old_code, site);
    Edge::direct(
        Pair::new(if repeats { marker } else { site }, target),
        Pair::same(site),
    )
}

/// How many times `endbr64` runs from `address` on before anything else does.
fn markers(code: &Code<'_>, address: Addr) -> usize {
    let marker_from = |address| code.settle(address).ok()?.filter(|&it| code.has_endbr(it));
    let next = |&marker: &Addr| marker_from(marker + x86::ENDBR64.len() as u64);
    std::iter::successors(marker_from(address), next)
        .take(MOST_MARKERS)
        .count()
}

/// The walk stops where new code leaves for old, so it cannot see jumps that go round through both.
pub(super) fn check_progress(programs: &Programs<'_>, jump: Addr) -> Check {
    if programs.new_code.settle(jump)?.is_none() && programs.old_code.settle(jump)?.is_some() {
        return Err(Pair::same(jump).mismatch("the output's jumps go round for ever"));
    }
    Ok(())
}

/// The jump that the output has at `address` and the input has not, with its target.
fn written_jump(programs: &Programs<'_>, address: Addr) -> Option<(Span, Addr)> {
    let differs = |span| programs.old_code.bytes(span) != programs.new_code.bytes(span);
    if !differs(Span::sized(address, LONGEST_INSTRUCTION)) {
        return None;
    }
    let jump = programs.new_code.at(address)?;
    match jump.flow {
        Flow::Branch(None, target) if differs(jump.span()) => Some((jump.span(), target)),
        _ => None,
    }
}

impl Written {
    fn over_code(programs: &Programs<'_>, instruction: Span) -> Check<Self> {
        let function = programs.inventory.extent(instruction.start);
        let mut spoilt = Span::sized(instruction.start, 0);
        while spoilt.end < instruction.end {
            let is_own = |old: &Instruction| function.is_some_and(|it| old.end() <= it.end);
            let covered = (programs.old_code.at(spoilt.end))
                .filter(|old| old.flow != Flow::Invalid && (is_own(old) || old.is_padding()))
                .ok_or_else(|| {
                    Pair::same(instruction.start)
                        .mismatch("a patch covers bytes that are neither its function nor padding")
                })?;
            spoilt.end = covered.end();
        }
        Ok(Self {
            instruction,
            spoilt,
        })
    }

    fn in_padding(programs: &Programs<'_>, instruction: Span) -> Check<Self> {
        let inventory = programs.inventory;
        let reject = || {
            let what = "a patch leads through bytes that are not dead padding";
            Pair::same(instruction.start).mismatch(what)
        };
        let before = inventory
            .starts
            .partition_point(|&it| it < instruction.start);
        let mut sections = programs.files.input.sections.iter();
        let section = sections.find(|it| it.is_code() && it.span.contains(instruction.start));
        let from =
            (inventory.starts[..before].last().copied()).max(section.map(|it| it.span.start));
        let from = from.ok_or_else(reject)?;
        let mut unreachable_from = None;
        let span = Span::new(from, instruction.end + LONGEST_INSTRUCTION);
        for old in programs.old_code.decode(span) {
            if !old.is_padding() {
                unreachable_from = None;
            }
            if old.end() <= instruction.start {
                let never_returns = || old.is_call() && inventory.never_runs_past(old.end());
                if old.flow.is_barrier() || old.is_trap() || never_returns() {
                    unreachable_from.get_or_insert(old.end());
                }
                continue;
            }
            let start = unreachable_from.ok_or_else(reject)?;
            if old.end() >= instruction.end {
                return Ok(Self {
                    instruction,
                    spoilt: Span::new(start, old.end()),
                });
            }
        }
        Err(reject())
    }

    /// Accounts for the jump, and for `int3` over the rest of what it spoils.
    fn explain(&self, programs: &Programs<'_>, changes: &Changes) {
        changes.explain(self.instruction);
        let bytes = programs.new_code.bytes(self.spoilt).iter().zip(0..);
        for (_, offset) in bytes.filter(|(byte, _)| **byte == x86::INT3) {
            changes.explain(Span::sized(self.spoilt.start + offset, 1));
        }
    }
}

/// The short jumps to hops, for an output with no claims: nothing else may show a function there.
pub(super) fn hop_sites(programs: &Programs<'_>, changes: &Changes) -> Vec<Addr> {
    const SHORT_JUMP: u8 = 0xeb;
    let is_site = |&at: &Addr| match programs.new_code.bytes_from(at).first_chunk() {
        Some(&[SHORT_JUMP, distance]) => {
            let hop = (at + 2).offset((distance as i8).into());
            let is_in_padding = |it: Span| Written::in_padding(programs, it).is_ok();
            programs.old_frames.covering(at).is_none()
                && leads_to_new_code(programs, hop)
                && is_in_padding(Span::sized(hop, 5))
        }
        _ => false,
    };
    changed(changes).filter(is_site).collect()
}

fn changed(changes: &Changes) -> impl ParallelIterator<Item = Addr> {
    let runs = changes.unexplained().into_par_iter();
    runs.flat_map_iter(|run| (run.start.0..run.end.0).map(Addr))
}

fn leads_to_new_code(programs: &Programs<'_>, at: Addr) -> bool {
    const NEAR_JUMP: u8 = 0xe9;
    let Some(&[NEAR_JUMP, a, b, c, d]) = programs.new_code.bytes_from(at).first_chunk() else {
        return false;
    };
    let target = (at + 5).offset(i32::from_le_bytes([a, b, c, d]).into());
    programs.files.new_code.contains(target)
}
