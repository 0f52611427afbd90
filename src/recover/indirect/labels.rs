//! Which of a function's addresses are labels, and which jumps may go to them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Candidate, Indirect, Resolver};
use crate::base::ids::Addr;
use crate::format::elf::addr_map::flag;
use crate::recover::values::{Findings, Source, SourceKind};
use crate::recover::{CodePointer, JumpTable, Role, Skip, TableKind, permits};
use crate::x86::Usage;

impl Resolver<'_, '_> {
    fn is_surely_local(&self, jump: usize) -> bool {
        !self
            .body
            .may_have_no_frame(self.body.instructions[jump].address)
            || self.map_flags(jump) & flag::INDIRECT_JUMP != 0
    }

    fn targets_of(&self, source: usize) -> impl Iterator<Item = Addr> {
        self.sources[source]
            .leads_to
            .iter()
            .map(|&index| self.body.instructions[index].address)
    }

    pub(super) fn add_labels(
        &self,
        findings: &Findings,
        unfed: &[usize],
        result: &mut Indirect,
    ) -> Result<(), Skip> {
        let is_label_source =
            |&source: &usize| self.sources[source].kind != SourceKind::RelativeTable;
        let feeding: BTreeSet<usize> = findings.feeds.values().flatten().copied().collect();
        let fed_labels: BTreeSet<Addr> = (feeding.iter().copied().filter(is_label_source))
            .flat_map(|source| self.targets_of(source))
            .collect();
        let has_local_jump = unfed.iter().any(|&jump| self.is_surely_local(jump));
        let (accepted, words) =
            self.accept_label_sources(&feeding, &fed_labels, unfed, has_local_jump)?;
        let operands = accepted
            .iter()
            .filter(|&&source| self.sources[source].kind == SourceKind::Label);
        result.label_operands = operands
            .map(|&source| self.candidates[source].reference)
            .collect();
        let labels: BTreeSet<Addr> = (words.iter().map(|word| word.target))
            .chain(result.label_operands.iter().map(|operand| operand.target))
            .collect();
        if accepted
            .iter()
            .any(|source| findings.computed_with.contains(source))
        {
            return Err(Skip::LabelArithmetic);
        }

        let labels_escape = labels.len() > fed_labels.len();
        let is_unresolved_table = |source: &Source| {
            source.kind == SourceKind::RelativeTable
                && !source.leads_to.is_empty()
                && result
                    .tables
                    .iter()
                    .all(|table| table.address != source.target)
        };
        if !unfed.is_empty()
            && (has_local_jump && labels.is_empty() || self.sources.iter().any(is_unresolved_table))
        {
            return Err(Skip::UnknownJump);
        }
        let open = unfed
            .iter()
            .filter(|&&jump| labels_escape || self.is_surely_local(jump));
        result.open_jumps = open
            .map(|&jump| self.body.instructions[jump].address)
            .collect();
        // With no jump to take them, these are not labels: probe sites, data, or resume points.
        if labels_escape && result.open_jumps.is_empty() && fed_labels.is_empty() {
            return Err(Skip::LabelSources);
        }
        for jump in result.open_jumps.clone() {
            result.add_edges(jump, labels.iter().copied())?;
        }

        let mut tables: BTreeMap<Addr, JumpTable> = BTreeMap::new();
        for (&jump, feeds) in &findings.feeds {
            let jump = self.body.instructions[jump].address;
            for source in feeds.iter().copied().filter(is_label_source) {
                result.add_edges(jump, self.targets_of(source))?;
                let Candidate { reference, run } = &self.candidates[source];
                if !run.is_empty() && reference.role != Role::Operand(Usage::Access) {
                    let address = self.words[run.start].location;
                    let table = tables.entry(address).or_insert_with(|| JumpTable {
                        address,
                        kind: TableKind::Absolute,
                        targets: self.words[run.clone()]
                            .iter()
                            .map(|word| word.target)
                            .collect(),
                        jumps: Vec::new(),
                    });
                    table.jumps.push(jump);
                    table.jumps.dedup();
                }
            }
        }
        if !labels.is_empty() {
            (self.program.evidence).admits_labels(&result.label_operands)?;
        }
        result.tables.extend(tables.into_values());
        result.labels = labels.into_iter().collect();
        result.label_words = words;
        Ok(())
    }

    /// The sources and data words that really are labels.
    fn accept_label_sources(
        &self,
        feeding: &BTreeSet<usize>,
        fed_labels: &BTreeSet<Addr>,
        unfed: &[usize],
        has_local_jump: bool,
    ) -> Result<(Vec<usize>, Vec<CodePointer>), Skip> {
        let all = (0..self.sources.len())
            .filter(|&source| self.sources[source].kind != SourceKind::RelativeTable);
        if !self.program.image.file.is_fixed_address() {
            return Ok((all.collect(), self.words.clone()));
        }
        // Without relocations a number may equal a label by chance, so each needs evidence.
        let mut accepted = Vec::new();
        let mut is_accepted = vec![false; self.words.len()];
        for source in all.filter(|&source| self.sources[source].same_as == source) {
            let Candidate { reference, run } = &self.candidates[source];
            let repeats_label = self
                .targets_of(source)
                .any(|target| fed_labels.contains(&target));
            let is_proven = match run.is_empty() {
                true => !reference.is_absolute(),
                false => has_local_jump || repeats_label,
            };
            if is_proven || feeding.contains(&source) {
                accepted.push(source);
                is_accepted[run.clone()].fill(true);
            } else if repeats_label || !unfed.is_empty() {
                return Err(Skip::LabelSources);
            }
        }
        let (words, strays): (Vec<_>, Vec<_>) = self
            .words
            .iter()
            .zip(is_accepted)
            .partition(|(_, accepted)| *accepted);
        let labels: BTreeSet<Addr> = accepted
            .iter()
            .flat_map(|&source| self.targets_of(source))
            .collect();
        // A number elsewhere that equals a label can neither change with it nor be left behind.
        let strays: Vec<CodePointer> = strays.into_iter().map(|(word, _)| *word).collect();
        if strays.iter().any(|word| labels.contains(&word.target))
            || (labels.iter()).any(|&label| self.program.evidence.is_stray_number(label))
        {
            return Err(Skip::LabelSources);
        }
        if permits::are_a_record(self.program, &strays) {
            return Err(Skip::Listed);
        }
        Ok((accepted, words.into_iter().map(|(word, _)| *word).collect()))
    }
}
