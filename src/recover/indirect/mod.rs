//! Where a function's indirect jumps lead, and which of its addresses are held as values.
//!
//! A relative table is copied, and the operands that feed its jumps are pointed at the copy.
//! Labels (absolute switch tables and computed goto) change in place, all of them or none, so that
//! they still compare as before. That fails if the program adds constants to them.

mod budget;
mod labels;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::body::Body;
use super::effects::BodyEffects;
use super::values::{self, Findings, Source, SourceKind};
use super::{CodePointer, JumpTable, Program, Reference, Role, Skip, TableKind, tables};
use crate::base::ids::{Addr, Span};
use crate::format::elf::addr_map::flag;
use crate::x86::effects::{Effect, Gpr, Operand};
use crate::x86::{Flow, Usage};

#[derive(Default)]
pub(super) struct Indirect {
    pub(super) tables: Vec<JumpTable>,
    /// The targets of each indirect jump that is not just a tail call, sorted in the end.
    pub(super) jumps: BTreeMap<Addr, Vec<Addr>>,
    /// The jumps that may go to any label, or be tail calls.
    pub(super) open_jumps: Vec<Addr>,
    pub(super) labels: Vec<Addr>,
    pub(super) label_words: Vec<CodePointer>,
    pub(super) label_operands: Vec<Reference>,
    edges: usize,
}

impl Indirect {
    fn add_edges(&mut self, jump: Addr, to: impl Iterator<Item = Addr>) -> Result<(), Skip> {
        let targets = self.jumps.entry(jump).or_default();
        let before = targets.len();
        targets.extend(to);
        self.edges += targets.len() - before;
        (self.edges <= budget::MAX_EDGES)
            .then_some(())
            .ok_or(Skip::TooManyEdges)
    }
}

/// An operand that may be a table or a label.
struct Candidate {
    reference: Reference,
    /// For a label table, its places in `Resolver::words`.
    run: Range<usize>,
}

pub(super) fn resolve(program: &Program<'_>, body: &Body<'_>) -> Result<Indirect, Skip> {
    let is_fixed = program.image.file.is_fixed_address();
    let mut words = tables::words_into(program, body);
    // A relocation proves that a word is an address; in a fixed-address file it may be any number.
    if !is_fixed
        && words
            .iter()
            .any(|word| body.index_of(word.target).is_none())
    {
        return Err(Skip::ReadAsData);
    }
    words.retain(|word| body.index_of(word.target).is_some());

    let mut resolver = Resolver {
        program,
        body,
        words,
        candidates: Vec::new(),
        sources: Vec::new(),
    };
    resolver.find_candidates(&body.references, !body.jumps.is_empty())?;
    if body.jumps.is_empty() && resolver.sources.is_empty() && resolver.words.is_empty() {
        return Ok(Indirect::default());
    }
    let effects = &mut BodyEffects::new(&program.image, body);
    let mut findings = values::follow(body, effects, &resolver.sources, &Default::default());
    if !findings.computed_with.is_empty() {
        // A table left in a register at `call __stack_chk_fail` is not what the next block reads.
        findings = values::follow(body, effects, &resolver.sources, &program.dead_ends);
    }

    let mut result = Indirect::default();
    resolver.add_relative_tables(&findings, &mut result)?;
    let unfed: Vec<usize> = (body.jumps.iter().copied())
        .filter(|&jump| {
            !findings.feeds.contains_key(&jump) && !resolver.is_surely_tail_call(jump, effects)
        })
        .collect();
    if unfed.iter().any(|&jump| is_computed(body, effects, jump)) {
        return Err(
            match resolver
                .sources
                .iter()
                .any(|source| source.kind == SourceKind::Label)
            {
                true => Skip::LabelArithmetic,
                false => Skip::UnknownJump,
            },
        );
    }
    resolver.add_labels(&findings, &unfed, &mut result)?;
    for targets in result.jumps.values_mut() {
        targets.sort_unstable();
        targets.dedup();
    }
    let edges = result.jumps.values().map(Vec::len).sum();
    budget::allows(program, &body.ranges, body.jumps.len(), edges)
        .then_some(result)
        .ok_or(Skip::TooManyEdges)
}

/// Whether the jump's register was just made by an addition, as no function pointer is.
fn is_computed(body: &Body<'_>, effects: &mut BodyEffects<'_>, jump: usize) -> bool {
    let Effect::Jump(Operand::Register(mut register)) = effects.of(jump) else {
        return matches!(effects.of(jump), Effect::Other { .. });
    };
    for index in (0..jump)
        .rev()
        .take_while(|&index| !body.instructions[index].flow.is_barrier())
        .take(32)
    {
        match effects.of(index) {
            Effect::Add {
                to: Operand::Register(to),
                ..
            } if to == register => return true,
            Effect::LoadAddress { to, from } if to == register => {
                return from.base.or(from.index).is_some();
            }
            Effect::Move {
                to: Operand::Register(to),
                from,
                ..
            } if to == register => match from {
                Operand::Register(from) => register = from,
                _ => return false,
            },
            Effect::Other { registers, .. } if registers.contains(register) => return false,
            Effect::Call => return false,
            _ => {}
        }
    }
    false
}

/// Whether the stack pointer was just loaded from memory, as `longjmp` does on its way to another frame.
fn switches_stack(body: &Body<'_>, effects: &mut BodyEffects<'_>, jump: usize) -> bool {
    (jump.saturating_sub(4)..jump)
        .rev()
        .take_while(|&index| body.instructions[index].flow == Flow::Next)
        .any(|index| {
            matches!(
                effects.of(index),
                Effect::Move {
                    to: Operand::Register(Gpr::RSP),
                    from: Operand::Memory(_),
                    ..
                }
            )
        })
}

struct Resolver<'a, 'data> {
    program: &'a Program<'data>,
    body: &'a Body<'data>,
    /// The data words that point at the function's instructions, by location.
    words: Vec<CodePointer>,
    /// One for each source.
    candidates: Vec<Candidate>,
    sources: Vec<Source>,
}

impl Resolver<'_, '_> {
    fn find_candidates(&mut self, references: &[Reference], has_jumps: bool) -> Result<(), Skip> {
        let (program, body) = (self.program, self.body);
        let operands = || {
            references.iter().filter(|reference| {
                !reference.is_transfer() && (has_jumps || body.contains(reference.target))
            })
        };
        let starts: BTreeSet<Addr> = operands()
            .filter(|reference| has_jumps && reference.role != Role::Operand(Usage::Access))
            .map(|reference| reference.target)
            .collect();
        let bases: Vec<Addr> = starts
            .iter()
            .copied()
            .filter(|&base| tables::may_be_relative(program, body, base))
            .collect();
        let relative: BTreeMap<Addr, Vec<Addr>> = (bases.iter().enumerate())
            .map(|(at, &base)| {
                (
                    base,
                    tables::read_relative(program, body, base, bases.get(at + 1).copied()).0,
                )
            })
            .collect();

        // Each of an interpreter's handlers names the same table, which is read only once.
        let (mut first_of_run, mut runs) = (BTreeMap::new(), BTreeMap::new());
        let mut first_naming = BTreeMap::new();
        let mut label_run = |words: &[CodePointer], reference: &Reference| {
            let usage =
                [Usage::Access, Usage::Indexed].map(|it| reference.role == Role::Operand(it));
            let find = || tables::label_run(program, words, reference, |at| starts.contains(&at));
            runs.entry((reference.target, usage))
                .or_insert_with(find)
                .clone()
        };
        for reference in operands() {
            let target = reference.target;
            let in_relative = (relative.range(..=target).next_back()).filter(|(base, targets)| {
                Span::sized(**base, 4 * targets.len() as u64).contains(target)
            });
            let mut run = 0..0;
            let (kind, leads_to) = if body.contains(target) {
                match (
                    target == body.entry,
                    body.index_of(target),
                    reference.is_absolute(),
                ) {
                    _ if program.is_anchor(reference) => continue,
                    (false, Some(_), _) => (SourceKind::Label, vec![target]),
                    (false, None, false) => return Err(Skip::ReadAsData),
                    _ => continue,
                }
            } else if let Some((&base, targets)) = in_relative {
                (
                    SourceKind::RelativeTable,
                    if base == target && !first_naming.contains_key(&target) {
                        targets.clone()
                    } else {
                        Vec::new()
                    },
                )
            } else if has_jumps && let Some(found) = label_run(&self.words, reference) {
                run = found;
                let words = match first_of_run.contains_key(&(run.start, run.end)) {
                    true => &[],
                    false => &self.words[run.clone()],
                };
                (
                    SourceKind::LabelTable,
                    words.iter().map(|word| word.target).collect(),
                )
            } else {
                continue;
            };
            let mut leads_to: Vec<usize> = leads_to
                .into_iter()
                .filter_map(|target| body.index_of(target))
                .collect();
            leads_to.sort_unstable();
            leads_to.dedup();
            let instruction = body
                .index_of(reference.instruction)
                .ok_or(Skip::Undecodable)?;
            let own = self.sources.len();
            let same_as = match kind {
                SourceKind::LabelTable => *first_of_run.entry((run.start, run.end)).or_insert(own),
                SourceKind::RelativeTable => *first_naming.entry(target).or_insert(own),
                SourceKind::Label => own,
            };
            self.sources.push(Source {
                same_as,
                kind,
                instruction,
                target,
                leads_to,
            });
            self.candidates.push(Candidate {
                reference: *reference,
                run,
            });
        }
        Ok(())
    }

    fn add_relative_tables(&self, findings: &Findings, result: &mut Indirect) -> Result<(), Skip> {
        let mut by_base: BTreeMap<Addr, (BTreeSet<usize>, Vec<Addr>)> = BTreeMap::new();
        for (&jump, feeds) in &findings.feeds {
            let relative = || {
                feeds
                    .iter()
                    .filter(|&&source| self.sources[source].kind == SourceKind::RelativeTable)
            };
            let bases: BTreeSet<Addr> = (relative().map(|&source| &self.sources[source]))
                .filter(|source| !source.leads_to.is_empty())
                .map(|source| source.target)
                .collect();
            for &source in relative() {
                // An entry loaded at a fixed index belongs to the nearest base below it.
                let base = bases
                    .range(..=self.sources[source].target)
                    .next_back()
                    .ok_or(Skip::UnknownJump)?;
                by_base.entry(*base).or_default().0.insert(source);
            }
            for base in bases {
                by_base
                    .entry(base)
                    .or_default()
                    .1
                    .push(self.body.instructions[jump].address);
            }
        }
        let mut alike: BTreeMap<usize, Vec<Addr>> = BTreeMap::new();
        for &source in &findings.feeding {
            let users = alike.entry(self.sources[source].same_as).or_default();
            users.push(self.candidates[source].reference.instruction);
        }
        while let Some((address, (sources, jumps))) = by_base.pop_first() {
            let users = sources.iter().filter_map(|source| alike.get(source));
            let users: BTreeSet<Addr> = users.flatten().copied().collect();
            let limit = by_base.keys().next().copied();
            let (targets, overrun) = tables::read_relative(self.program, self.body, address, limit);
            for &jump in &jumps {
                result.add_edges(jump, targets.iter().copied())?;
            }
            let kind = TableKind::Relative {
                users: users.into_iter().collect(),
                overrun,
            };
            result.tables.push(JumpTable {
                address,
                kind,
                targets,
                jumps,
            });
        }
        Ok(())
    }

    /// The flags of the address map's block that ends with this jump.
    fn map_flags(&self, jump: usize) -> u8 {
        let end = self.body.instructions[jump].end();
        let mut blocks = self.body.record.iter().flat_map(|record| {
            record.ranges.iter().flat_map(move |range| {
                range
                    .blocks
                    .get(range.blocks.partition_point(|block| block.span.end < end))
            })
        });
        blocks
            .find(|block| block.span.end == end)
            .map_or(0, |block| block.flags)
    }

    fn is_surely_tail_call(&self, jump: usize, effects: &mut BodyEffects<'_>) -> bool {
        let through_variable = (self.body.operand_of(&self.body.instructions[jump]))
            .is_some_and(|slot| slot.role == Role::Operand(Usage::Access));
        let has_labels = !self.words.is_empty()
            || self
                .sources
                .iter()
                .any(|source| source.kind == SourceKind::Label);
        !has_labels && (through_variable || switches_stack(self.body, effects, jump))
            || self.map_flags(jump) & flag::TAIL_CALL != 0
    }
}
