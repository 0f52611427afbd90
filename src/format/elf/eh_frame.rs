//! Call-frame information from `.eh_frame`.
//!
//! A frame description entry (FDE) covers one range of code and holds a small program. Running
//! it gives *rows*: for each address, how to find the canonical frame address (CFA) and the
//! caller's registers. A common entry (CIE) holds what many FDEs share, such as the personality
//! routine that reads their language-specific data (LSDA).

use std::sync::Arc;

use gimli::{BaseAddresses, CieOrFde, EhFrameOffset, Pointer, Register, UnwindSection, X86_64};
use rustc_hash::FxHashMap;

use super::lsda::{self, BadLsda, Lsda};
use super::{Elf, Reader, reader};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span, find_containing};

pub(crate) type Fde<'data> = gimli::FrameDescriptionEntry<Reader<'data>>;

/// The FDEs of one `.eh_frame`, found by walking the section.
pub(crate) struct Frames<'data> {
    section: gimli::EhFrame<Reader<'data>>,
    bases: BaseAddresses,
    /// The entries, without the terminator or anything behind it.
    pub(crate) span: Span,
    /// Sorted by the code that they cover. Empty ones are left out.
    pub(crate) fdes: Vec<FdeRef>,
    sorted_lsdas: Vec<Addr>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FdeRef {
    pub(crate) code: Span,
    /// Where the entry itself lies.
    pub(crate) address: Addr,
    pub(crate) lsda: Option<Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cfa<'data> {
    Offset(Register, i64),
    Expression(&'data [u8]),
}

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule<'data> {
    Undefined,
    SameValue,
    Offset(i64),
    ValOffset(i64),
    Register(Register),
    Expression(&'data [u8]),
    ValExpression(&'data [u8]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row<'data> {
    pub(crate) cfa: Cfa<'data>,
    /// Sorted by register. Neighbouring rows mostly share them.
    pub(crate) rules: Arc<[(Register, Rule<'data>)]>,
    /// Bytes of pushed arguments, which the runtime pops before it enters a landing pad.
    pub(crate) args_size: u64,
}

impl Row<'_> {
    /// The CFA right after a call, when only the return address is on the stack.
    pub(crate) const ENTRY_CFA: Cfa<'static> = Cfa::Offset(X86_64::RSP, 8);

    pub(crate) fn at_entry() -> Self {
        Self {
            cfa: Self::ENTRY_CFA,
            rules: Arc::new([(X86_64::RA, Rule::Offset(-8))]),
            args_size: 0,
        }
    }

    /// Whether the row holds while `register` is overwritten, given at most a rule for where it is spilt.
    pub(crate) fn can_describe_spill(&self, register: Register) -> bool {
        let is_saved = self.rules.iter().any(|it| it.0 == register);
        self.rules.iter().all(|it| matches!(it.1, Rule::Offset(_)))
            && matches!(self.cfa, Cfa::Offset(base, _) if base == X86_64::RSP || is_saved && base != register)
    }

    /// Whether a change to the CFA's offset is all that the row needs while a probe moves `rsp`
    /// and borrows `rax` and `rcx`.
    pub(crate) fn can_describe_probe(&self) -> bool {
        let is_changed = |register| matches!(register, X86_64::RAX | X86_64::RCX | X86_64::RSP);
        let cfa_holds = match self.cfa {
            Cfa::Offset(register, offset) => {
                register == X86_64::RSP && offset >= 0 || !is_changed(register)
            }
            Cfa::Expression(expression) => !may_use_register(expression, is_changed),
        };
        cfa_holds
            && self.rules.iter().all(|&(_, rule)| match rule {
                Rule::Register(register) => !is_changed(register),
                Rule::Expression(expression) | Rule::ValExpression(expression) => {
                    !may_use_register(expression, is_changed)
                }
                _ => true,
            })
    }
}

/// Whether a DWARF expression computes with a register that `is_meant`, or cannot be read.
pub(crate) fn may_use_register(expression: &[u8], is_meant: impl Fn(Register) -> bool) -> bool {
    let encoding = gimli::Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 4,
    };
    let mut operations = gimli::Expression(reader(expression)).operations(encoding);
    operations.any(|operation| match operation {
        Ok(gimli::Operation::RegisterOffset { register, .. }) => is_meant(register),
        other => other.is_err(),
    })
}

impl<'data> Frames<'data> {
    pub(crate) fn read(file: &Elf<'data>) -> Result<Self> {
        let (address, bytes) = file
            .section(".eh_frame")
            .filter(|section| section.is_loaded())
            .map_or((Addr(0), &[][..]), |section| {
                (section.span.start, section.bytes)
            });
        let mut frames = Self::unindexed(address, bytes);
        frames.index().map_err(Error::malformed(".eh_frame"))?;
        Ok(frames)
    }

    /// Entries stored as `bytes` at `address`, for reading with `fde_at` alone.
    pub(crate) fn unindexed(address: Addr, bytes: &'data [u8]) -> Self {
        let mut section = gimli::EhFrame::from(reader(bytes));
        section.set_address_size(8);
        Self {
            section,
            bases: BaseAddresses::default().set_eh_frame(address.0),
            span: Span::sized(address, 0),
            fdes: Vec::new(),
            sorted_lsdas: Vec::new(),
        }
    }

    fn index(&mut self) -> gimli::Result<()> {
        let mut cies = FxHashMap::default();
        let mut entries = self.section.entries(&self.bases);
        while let Some(entry) = entries.next()? {
            let (offset, length) = match entry {
                CieOrFde::Cie(cie) => (cie.offset(), cie.entry_len()),
                CieOrFde::Fde(partial) => {
                    let fde = partial.parse(|section, bases, offset| {
                        let cie = cies.entry(offset.0);
                        cie.or_insert_with(|| section.cie_from_offset(bases, offset))
                            .clone()
                    })?;
                    let lsda = self.lsda_address(&fde);
                    // Even the table of an empty part ends the one before it.
                    self.sorted_lsdas.extend(lsda);
                    if fde.len() > 0 {
                        self.fdes.push(FdeRef {
                            code: Span::sized(Addr(fde.initial_address()), fde.len()),
                            address: self.span.start + fde.offset() as u64,
                            lsda,
                        });
                    }
                    (fde.offset(), fde.entry_len())
                }
            };
            self.span.end = self.span.start + (offset + 4 + length) as u64;
        }
        self.fdes.sort_by_key(|fde| fde.code);
        self.sorted_lsdas.sort_unstable();
        Ok(())
    }

    /// Where an FDE's language-specific data lies. A stored zero means that it has none, and if the
    /// pointer is relative, reads as the address of the pointer itself.
    pub(crate) fn lsda_address(&self, fde: &Fde<'_>) -> Option<Addr> {
        let Pointer::Direct(address) = fde.lsda()? else {
            return None;
        };
        let start = self.span.start + fde.offset() as u64;
        let entry = Span::sized(start, 4 + fde.entry_len() as u64);
        Some(Addr(address)).filter(|&it| address != 0 && !entry.contains(it))
    }

    /// Reads the exception table of `fde`, if it has one.
    pub(crate) fn lsda(&self, file: &Elf<'_>, fde: &FdeRef) -> Result<Option<Lsda>, BadLsda> {
        let read = |address| {
            let next = self.sorted_lsdas.partition_point(|&other| other <= address);
            lsda::read(
                file,
                address,
                fde.code,
                self.sorted_lsdas.get(next).copied(),
            )
        };
        fde.lsda.map(read).transpose()
    }

    pub(crate) fn covering(&self, address: Addr) -> Option<&FdeRef> {
        find_containing(&self.fdes, address, |fde| fde.code).map(|index| &self.fdes[index])
    }

    /// Parses the entry that lies at `address`.
    pub(crate) fn fde_at(&self, address: Addr) -> gimli::Result<Fde<'data>> {
        let offset = EhFrameOffset((address - self.span.start) as usize);
        self.section
            .fde_from_offset(&self.bases, offset, gimli::EhFrame::cie_from_offset)
    }

    /// The instructions of `fde`, after those of its CIE.
    pub(crate) fn steps(
        &self,
        fde: &Fde<'data>,
    ) -> impl Iterator<Item = gimli::Result<gimli::CallFrameInstruction<usize>>> {
        let mut common = fde.cie().instructions(&self.section, &self.bases);
        let mut own = fde.instructions(&self.section, &self.bases);
        std::iter::from_fn(move || common.next().transpose().or_else(|| own.next().transpose()))
    }

    /// The rows of `fde`, each with the first address at which it holds.
    pub(crate) fn rows(&self, fde: &Fde<'data>) -> gimli::Result<Vec<(Addr, Row<'data>)>> {
        rows_in(&self.section, &self.bases, fde)
    }
}

/// The same for an entry of either `.eh_frame` or `.debug_frame`.
pub(crate) fn rows_in<'data>(
    section: &impl UnwindSection<Reader<'data>>,
    bases: &BaseAddresses,
    fde: &Fde<'data>,
) -> gimli::Result<Vec<(Addr, Row<'data>)>> {
    let mut context = gimli::UnwindContext::new();
    let mut table = fde.rows(section, bases, &mut context)?;
    // Few rows take less than two bytes to describe.
    let mut rows: Vec<(Addr, Row)> = Vec::with_capacity(fde.entry_len() / 2);
    // In the reader's order, which most rows share with the last.
    let mut unsorted = smallvec::SmallVec::<[_; 8]>::new();
    while let Some(row) = table.next_row()? {
        if row.start_address() >= row.end_address().min(fde.end_address()) {
            continue;
        }
        let last = rows.last().map(|(_, last)| &last.rules);
        let rules = match last.filter(|_| row.registers().eq(&unsorted)) {
            Some(same) => same.clone(),
            None => {
                unsorted = row.registers().cloned().collect();
                convert_rules(section, &unsorted)?
            }
        };
        let converted = Row {
            cfa: match *row.cfa() {
                gimli::CfaRule::RegisterAndOffset { register, offset } => {
                    Cfa::Offset(register, offset)
                }
                gimli::CfaRule::Expression(at) => Cfa::Expression(expression(section, &at)?),
            },
            rules,
            args_size: row.saved_args_size(),
        };
        rows.push((Addr(row.start_address()), converted));
    }
    rows.shrink_to_fit();
    Ok(rows)
}

fn convert_rules<'data>(
    section: &impl UnwindSection<Reader<'data>>,
    unsorted: &[(Register, gimli::RegisterRule<usize>)],
) -> gimli::Result<Arc<[(Register, Rule<'data>)]>> {
    let mut rules = smallvec::SmallVec::<[_; 8]>::new();
    for (register, rule) in unsorted {
        rules.push((*register, convert_rule(section, rule)?));
    }
    rules.sort_unstable_by_key(|(register, _)| register.0);
    Ok(rules.as_slice().into())
}

fn convert_rule<'data>(
    section: &impl UnwindSection<Reader<'data>>,
    rule: &gimli::RegisterRule<usize>,
) -> gimli::Result<Rule<'data>> {
    use gimli::RegisterRule as Source;
    Ok(match rule {
        Source::SameValue => Rule::SameValue,
        Source::Offset(offset) => Rule::Offset(*offset),
        Source::ValOffset(offset) => Rule::ValOffset(*offset),
        Source::Register(register) => Rule::Register(*register),
        Source::Expression(at) => Rule::Expression(expression(section, at)?),
        Source::ValExpression(at) => Rule::ValExpression(expression(section, at)?),
        // No x86-64 instruction yields the last two.
        Source::Undefined | Source::Architectural | Source::Constant(_) => Rule::Undefined,
    })
}

fn expression<'data>(
    section: &impl UnwindSection<Reader<'data>>,
    at: &gimli::UnwindExpression<usize>,
) -> gimli::Result<&'data [u8]> {
    Ok(at.get(section)?.0.slice())
}
