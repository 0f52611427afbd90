//! What the unwinder does at an address, and whether it does the same at another.

use std::rc::Rc;

use gimli::{Operation, Pointer, Register, X86_64};
use rustc_hash::{FxHashMap, FxHashSet};

use super::frames::FrameIndex;
use super::mismatch::{Check, Mismatch, Pair};
use crate::base::ids::{Addr, Span};
use crate::format::elf::eh_frame::{Cfa, FdeRef, Row, Rule};
use crate::format::elf::lsda::{self, CallSite, Lsda};
use crate::format::elf::reader;

/// An FDE, decoded.
struct Frame<'data> {
    rows: Vec<(Addr, Row<'data>)>,
    personality: Option<Pointer>,
    is_signal_frame: bool,
    return_address: Register,
    lsda: Option<Lsda>,
}

/// All that the unwinder goes by at some address.
#[derive(Clone, Default)]
pub(super) struct State<'data> {
    /// It is the same throughout this range.
    pub(super) span: Span,
    frame: Option<Rc<Frame<'data>>>,
    row: usize,
    site: Option<usize>,
}

/// Looks states up for one thread, decoding each FDE once.
pub(super) struct Unwinder<'index, 'data> {
    index: &'index FrameIndex<'data>,
    /// Here exception tables are read to their stated end, as the runtime would.
    new_code: Span,
    frames: FxHashMap<usize, Rc<Frame<'data>>>,
    last: Option<(usize, Rc<Frame<'data>>)>,
}

/// How two states differ. The later the kind, the more they have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unlike {
    Presence,
    Routine,
    Row,
    Site,
    Encoding,
    Actions,
}

impl<'index, 'data> Unwinder<'index, 'data> {
    pub(super) fn new(index: &'index FrameIndex<'data>, new_code: Span) -> Self {
        Self {
            index,
            new_code,
            frames: FxHashMap::default(),
            last: None,
        }
    }

    pub(super) fn state(&mut self, address: Addr) -> Check<State<'data>> {
        let found = &self.index.found;
        let start_of = |index: usize| found.get(index).map_or(Addr(u64::MAX), |it| it.code.start);
        let following = match self.last {
            Some((last, _)) if Span::new(start_of(last), start_of(last + 1)).contains(address) => {
                last + 1
            }
            _ => found.partition_point(|fde| fde.code.start <= address),
        };
        let mut span = Span::new(address, start_of(following));
        let Some(index) = (following.checked_sub(1)).filter(|&it| address < found[it].code.end)
        else {
            return Ok(State {
                span,
                ..State::default()
            });
        };
        let frame = self.frame(index)?;
        let mut end_at = |end: Addr| span.end = span.end.min(end);
        end_at(found[index].code.end);
        let next_row = frame.rows.partition_point(|(start, _)| *start <= address);
        frame.rows.get(next_row).inspect(|(next, _)| end_at(*next));
        let sites = frame.lsda.as_ref().map_or(&[][..], |it| &it.call_sites);
        let nearest = sites.partition_point(|site| site.span.end <= address);
        let is_inside = |site: &CallSite| site.span.contains(address);
        sites.get(nearest).inspect(|site| match is_inside(site) {
            true => end_at(site.span.end),
            false => end_at(site.span.start),
        });
        Ok(State {
            span,
            row: next_row - 1,
            site: sites.get(nearest).is_some_and(is_inside).then_some(nearest),
            frame: Some(frame),
        })
    }

    fn frame(&mut self, index: usize) -> Check<Rc<Frame<'data>>> {
        if let Some((_, frame)) = self.last.as_ref().filter(|(last, _)| *last == index) {
            return Ok(frame.clone());
        }
        let frame = match self.frames.get(&index) {
            Some(frame) => frame.clone(),
            None => {
                let frame = Rc::new(self.decode(&self.index.found[index])?);
                self.frames.insert(index, frame.clone());
                frame
            }
        };
        self.last = Some((index, frame.clone()));
        Ok(frame)
    }

    fn decode(&self, entry: &FdeRef) -> Check<Frame<'data>> {
        let (file, start) = (self.index.file, entry.code.start);
        let is_new = self.new_code.contains(start);
        let reject = |what: &str| {
            let (old, new) = ((!is_new).then_some(start), is_new.then_some(start));
            Mismatch::at(old, new, format!("the FDE at {} {what}", entry.address))
        };
        let (rows, fde) = (self.index.parse(entry.address))
            .and_then(|(frames, fde)| Some((frames.rows(&fde).ok()?, fde)))
            .filter(|(rows, _)| rows.first().is_some_and(|(first, _)| *first == start))
            .ok_or_else(|| reject("cannot be run"))?;
        if is_new && rows.iter().any(|(_, row)| depends_on_address(row)) {
            return Err(reject("computes with the address of code that has moved"));
        }
        let lsda = match (fde.lsda(), entry.lsda) {
            (Some(Pointer::Indirect(_)), _) => Err(lsda::BadLsda),
            (_, Some(address)) if is_new => lsda::read(file, address, entry.code, None)
                .and_then(|it| it.has_exact_length.then_some(Some(it)).ok_or(lsda::BadLsda)),
            _ => self.index.section.lsda(file, entry),
        };
        let lsda = lsda.map_err(|_| reject("has an exception table that cannot be read"))?;
        if is_new && let Some(table) = &lsda {
            let mut pads = table.call_sites.iter().filter_map(|site| site.pad);
            if table.has_pad_base || pads.any(|pad| pad < start || pad > entry.code.end) {
                return Err(reject(
                    "has landing pads that do not count from its own code, \
                     which some personality routines cannot follow",
                ));
            }
        }
        Ok(Frame {
            rows,
            personality: fde.personality(),
            is_signal_frame: fde.is_signal_trampoline(),
            return_address: fde.cie().return_address_register(),
            lsda,
        })
    }
}

impl<'data> State<'data> {
    pub(super) fn row(&self) -> Option<&Row<'data>> {
        Some(&self.frame.as_ref()?.rows[self.row].1)
    }

    pub(super) fn returns_plainly(&self) -> bool {
        let is_special =
            (self.frame.as_ref()).is_some_and(|it| it.lsda.is_some() || it.is_signal_frame);
        !is_special
            && self
                .row()
                .is_none_or(|row| row.rules.contains(&(X86_64::RA, Rule::Offset(-8))))
    }

    fn site(&self) -> Option<(&Lsda, &CallSite)> {
        let lsda = self.frame.as_ref()?.lsda.as_ref()?;
        Some((lsda, &lsda.call_sites[self.site?]))
    }

    /// Compares with the output's state. If there are landing pads, they must correspond too.
    pub(super) fn compare(&self, new: &Self) -> Result<Option<Pair>, Unlike> {
        self.compare_as(self.row(), new)
    }

    /// The same, as if it had this row.
    pub(super) fn compare_as(
        &self,
        row: Option<&Row<'data>>,
        new: &Self,
    ) -> Result<Option<Pair>, Unlike> {
        let (a, b) = match (&self.frame, &new.frame) {
            (None, None) => return Ok(None),
            (Some(a), Some(b)) => (a, b),
            _ => return Err(Unlike::Presence),
        };
        let routine = |it: &Frame<'_>| (it.personality, it.is_signal_frame, it.return_address);
        if routine(a) != routine(b) {
            return Err(Unlike::Routine);
        }
        if row != new.row() {
            return Err(Unlike::Row);
        }
        let ((old_table, old), (new_table, new)) = match (self.site(), new.site()) {
            (None, None) if a.lsda.is_some() == b.lsda.is_some() => return Ok(None),
            (Some(old), Some(new)) if old.1.pad.is_some() == new.1.pad.is_some() => (old, new),
            _ => return Err(Unlike::Site),
        };
        if old_table.has_fixed_fields != new_table.has_fixed_fields {
            return Err(Unlike::Encoding);
        }
        let same_types = |&filter: &i64| types(old_table, filter).eq(types(new_table, filter));
        // Thousands of actions may share one long specification.
        let mut specifications = FxHashSet::default();
        let mut distinct = (old.filters.iter()).filter(|&&it| it >= 0 || specifications.insert(it));
        if old.filters != new.filters || !distinct.all(same_types) {
            return Err(Unlike::Actions);
        }
        Ok(old.pad.zip(new.pad).map(|(old, new)| Pair::new(old, new)))
    }

    fn describe(&self, aspect: Unlike) -> String {
        let (Some(frame), Some(row)) = (&self.frame, self.row()) else {
            return "no FDE".to_owned();
        };
        match (aspect, self.site()) {
            (Unlike::Presence, _) => "an FDE".to_owned(),
            (Unlike::Routine, _) => format!(
                "{:x?}, return address in {}{}",
                frame.personality,
                register_name(frame.return_address),
                [", signal frame", ""][usize::from(!frame.is_signal_frame)],
            ),
            (Unlike::Row, _) => describe_row(row),
            (_, None) if frame.lsda.is_none() => "no exception table".to_owned(),
            (_, None) => "no call site".to_owned(),
            (Unlike::Site, Some((_, site))) => match site.pad {
                Some(pad) => format!("a landing pad at {pad}"),
                None => "no landing pad".to_owned(),
            },
            (Unlike::Encoding, Some((table, _))) => match table.has_fixed_fields {
                true => "fields of four bytes".to_owned(),
                false => "fields of any size".to_owned(),
            },
            (Unlike::Actions, Some((table, site))) => {
                let action = |&filter: &i64| {
                    let types = types(table, filter).map(|(address, _)| address);
                    format!("filter {filter} for types {:?}", Vec::from_iter(types))
                };
                match site.filters.as_slice() {
                    [] => "clean-up only".to_owned(),
                    filters => Vec::from_iter(filters.iter().map(action)).join(", "),
                }
            }
        }
    }
}

impl Unlike {
    pub(super) fn mismatch(self, at: Pair, old: &State<'_>, new: &State<'_>) -> Box<Mismatch> {
        let subject = match self {
            Self::Presence | Self::Row => "the unwind rows",
            Self::Routine => "the personality routines",
            Self::Site | Self::Encoding => "the call sites",
            Self::Actions => "the exception actions",
        };
        at.mismatch(format!(
            "{subject} differ: the input has {}; the output has {}",
            old.describe(self),
            new.describe(self)
        ))
    }
}

/// The types that a filter names, each with its encoding.
fn types(table: &Lsda, filter: i64) -> impl Iterator<Item = (Addr, Option<gimli::DwEhPe>)> {
    let caught = (filter > 0).then_some(filter as u64);
    let allowed = (filter < 0).then(|| table.specifications.get(&(filter.unsigned_abs() - 1)));
    std::iter::chain(caught, allowed.flatten().into_iter().flatten().copied())
        .filter_map(|number| table.types.get(&number))
        .map(|&address| (address, table.type_encoding.filter(|_| address != Addr(0))))
}

fn depends_on_address(row: &Row<'_>) -> bool {
    let reads_rip = |expression: &[u8]| {
        let encoding = gimli::Encoding {
            address_size: 8,
            format: gimli::Format::Dwarf32,
            version: 1,
        };
        let mut operations = gimli::Expression(reader(expression)).operations(encoding);
        std::iter::from_fn(|| operations.next().ok().flatten()).any(|operation| {
            matches!(operation, Operation::RegisterOffset { register, .. } if register == X86_64::RA)
        })
    };
    let rule_reads_rip = |(_, rule): &(Register, Rule<'_>)| match rule {
        Rule::Expression(it) | Rule::ValExpression(it) => reads_rip(it),
        _ => false,
    };
    matches!(row.cfa, Cfa::Expression(it) if reads_rip(it)) || row.rules.iter().any(rule_reads_rip)
}

fn register_name(register: Register) -> String {
    X86_64::register_name(register).map_or_else(|| format!("r{}", register.0), str::to_owned)
}

fn describe_row(row: &Row<'_>) -> String {
    let cfa = match row.cfa {
        Cfa::Offset(register, offset) => format!("CFA={}{offset:+}", register_name(register)),
        Cfa::Expression(bytes) => format!("CFA={bytes:02x?}"),
    };
    let rules = row.rules.iter().map(|&(register, rule)| match rule {
        Rule::Offset(offset) => format!("{}=[CFA{offset:+}]", register_name(register)),
        other => format!("{}={other:?}", register_name(register)),
    });
    let arguments = (row.args_size > 0).then(|| format!("args_size={}", row.args_size));
    Vec::from_iter(std::iter::once(cfa).chain(rules).chain(arguments)).join(" ")
}
