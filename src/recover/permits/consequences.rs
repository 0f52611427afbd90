//! What each use of a single code address rules out.

use rustc_hash::FxHashSet;

use super::boundaries::Boundaries;
use super::evidence::Evidence;
use super::finding::{Finding, Use, Used};
use super::loaded::Loaded;
use super::place::Subject;
use super::uses;
use crate::base::ids::{Addr, Span};
use crate::recover::{Program, Skip};
use crate::x86::effects::{Gpr, Operand};
use crate::x86::operation::{Kind, Operation};

/// How far a read is taken to go when no constant near it says.
const UNKNOWN_LENGTH: u64 = 4096;
/// Larger constants are not lengths of code.
const LONGEST_READ: u64 = 1 << 21;

pub(super) fn draw(
    program: &Program<'_>,
    loaded: &Loaded<'_>,
    used: &[Used],
    read_to_an_end: &FxHashSet<Addr>,
    evidence: &mut Evidence,
) {
    let mut judge = Judge {
        program,
        loaded,
        boundaries: Boundaries::new(program),
        summed: FxHashSet::default(),
        read_to_an_end,
        evidence,
    };
    let mut tables = FxHashSet::default();
    for same in used.chunk_by(|a, b| (a.0, a.1.subject) == (b.0, b.1.subject)) {
        let steps = same.iter().filter_map(|it| match it.1.how {
            Use::Offset(offset) => u64::try_from(offset?).ok(),
            _ => None,
        });
        let furthest = steps.max().unwrap_or(0);
        for (source, finding) in same {
            if matches!(finding.subject, Subject::AnyFrom(_))
                && (matches!(
                    finding.how,
                    Use::Kept | Use::Handed | Use::Compared | Use::Imported(_)
                ) || !tables.insert((finding.subject, finding.how)))
            {
                continue;
            }
            for address in uses::addresses(loaded, finding) {
                judge.weigh(*source, address, finding, furthest);
            }
        }
    }
    // A label's distance from the GOT would not change with it.
    for (_, _, label) in loaded.far.operands() {
        if program.is_inside_a_range(label) && judge.boundaries.flow_at(label).is_some() {
            judge.evidence.hold(program, label, Skip::LabelSources);
        }
    }
    let reads_or_moves = |it: &&Used| {
        it.1.subject == Subject::ReturnAddress
            && match it.1.how {
                // One call would have two return addresses if it were cloned.
                Use::Compared => it.1.call.is_none(),
                how => matches!(how, Use::Read { .. } | Use::EnteredAt(_)),
            }
    };
    let callees = used.iter().filter(reads_or_moves).map(|it| it.0);
    for function in program.users_of(loaded, callees.collect()) {
        evidence.obstacles.push((function, Skip::ReturnAddress));
    }
}

struct Judge<'a> {
    program: &'a Program<'a>,
    loaded: &'a Loaded<'a>,
    boundaries: Boundaries<'a>,
    /// The bases and ranges whose tables of offsets have been read.
    summed: FxHashSet<(Addr, Addr)>,
    read_to_an_end: &'a FxHashSet<Addr>,
    evidence: &'a mut Evidence,
}

impl Judge<'_> {
    /// `furthest` is the largest constant that is added to the address on its way from `source`.
    fn weigh(&mut self, source: Addr, address: Addr, finding: &Finding, furthest: u64) {
        let program = self.program;
        if program.is_inside_a_range(address) {
            if self.boundaries.flow_at(address).is_some() {
                self.weigh_label(source, address, finding);
            } else if program.image.file.is_fixed_address() {
                // Most likely it is a number.
                return;
            }
        }
        match finding.how {
            Use::Read { offset, width } if program.image.is_code(address) => {
                let span = match offset {
                    Some(offset) => Span::sized(address.offset(offset.into()), width.into()),
                    None => self.open_read(address, finding, furthest, width),
                };
                self.evidence.frozen.add(span);
                self.evidence.hold(program, span.start, Skip::ReadAsData);
            }
            Use::Offset(None) => self.pin_sums(address, finding.site),
            Use::Offset(Some(offset)) => self.evidence.landings.push(address.offset(offset.into())),
            // It may land anywhere in the old body, even inside a patch.
            Use::EnteredAt(None) => {
                let range = program.range_at(address).map(|it| program.ranges[it].span);
                range
                    .into_iter()
                    .for_each(|it| self.evidence.frozen.add(it));
            }
            Use::Ordered if matches!(finding.subject, Subject::Address(_)) => {
                self.evidence.hold(program, address, Skip::Bounded);
            }
            Use::Imported(argument) => {
                let Some(length) = self.length_behind(finding, argument) else {
                    return;
                };
                self.evidence.frozen.add(Span::sized(address, length));
            }
            Use::Compared | Use::Kept | Use::Handed => return,
            _ => {}
        }
        self.evidence.pinned.add_address(address);
    }

    /// A label changes with its function, so whatever would keep it keeps the function.
    fn weigh_label(&mut self, source: Addr, label: Addr, finding: &Finding) {
        let program = self.program;
        let is_operand = program.names_in_an_operand(source, label);
        let dispatches = program
            .function_at(label)
            .is_some_and(|it| program.has_indirect_jump(it));
        let reason = match finding.how {
            Use::Offset(_) | Use::EnteredAt(_) => Skip::LabelArithmetic,
            Use::Compared | Use::Ordered
                if is_operand && self.boundaries.is_behind_a_call(label) =>
            {
                Skip::ComparesReturnAddress
            }
            Use::Compared | Use::Ordered if !is_operand && !dispatches => Skip::Listed,
            // Only this function can name the label, and it has let it go where we cannot follow.
            Use::Kept
                if is_operand && program.function_at(source) == program.function_at(label) =>
            {
                Skip::LabelEscapes
            }
            _ => return,
        };
        self.evidence.hold(program, label, reason);
    }

    /// The bytes that a loop or a string function may read from `address` on.
    fn open_read(&mut self, address: Addr, finding: &Finding, furthest: u64, width: u8) -> Span {
        let program = self.program;
        if let Some(data) = program.data_in_code_at(address) {
            return data;
        }
        let is_bounded = self.read_to_an_end.contains(&address);
        let is_length = |it: &u64| (2..=LONGEST_READ).contains(it);
        let set_up = |operation: &Operation, wanted: &dyn Fn(Gpr) -> bool| match (
            operation.kind,
            operation.first,
            operation.second,
        ) {
            (Kind::Copy, Some(Operand::Register(to)), Some(Operand::Constant(it)))
                if wanted(to) =>
            {
                Some(it)
            }
            _ => None,
        };
        let mut lengths = vec![furthest];
        for (at, operation) in self.boundaries.around(finding.site, 6, 24) {
            let count = match (operation.kind, operation.second) {
                (Kind::Compare, Some(Operand::Constant(last))) if operation.width >= 4 => {
                    Some(last.wrapping_add(1))
                }
                _ if at < finding.site => set_up(&operation, &|_| true),
                _ => None,
            };
            lengths.extend(count.map(|it| it.saturating_mul(width.into())));
        }
        for (_, operation) in finding
            .call
            .into_iter()
            .flat_map(|call| self.boundaries.around(call, 8, 0))
        {
            let length = set_up(&operation, &|it| Gpr::ARGUMENTS.contains(&it));
            lengths.extend(length.map(|it| it.saturating_mul(width.into())));
        }
        // A loop's step says nothing of its length.
        let stated = lengths
            .into_iter()
            .filter(is_length)
            .filter(|&it| it > width.into())
            .max();
        let own = program
            .range_at(address)
            .map(|it| program.ranges[it].span.end);
        let end = address
            + stated.unwrap_or(if is_bounded { 0 } else { UNKNOWN_LENGTH })
            + u64::from(width);
        Span::new(address, own.map_or(end, |own| own.max(end)))
    }

    /// The constant in the argument behind a pointer, unless it is too small to be a length of code.
    fn length_behind(&mut self, finding: &Finding, argument: u8) -> Option<u64> {
        let next = *Gpr::ARGUMENTS.get(usize::from(argument) + 1)?;
        let before = self.boundaries.around(finding.call?, 6, 0);
        let operations = before.iter().rev().skip(1).map(|it| it.1);
        let mut straight =
            operations.take_while(|it| !matches!(it.kind, Kind::Call | Kind::Jump | Kind::Return));
        let setter =
            straight.find(|it| matches!(it.first, Some(Operand::Register(to)) if to == next))?;
        match (setter.kind, setter.second) {
            (Kind::Copy, Some(Operand::Constant(length @ 8..=LONGEST_READ))) => Some(length),
            _ => None,
        }
    }

    /// Keeps whatever `base` names together with a number in the data that the code at `site` uses.
    fn pin_sums(&mut self, base: Addr, site: Addr) {
        let (program, image) = (self.program, &self.program.image);
        let Some(range) = program.range_at(site) else {
            return;
        };
        let span = program.ranges[range].span;
        if !self.summed.insert((base, span.start)) {
            return;
        }
        let mut objects =
            Vec::from_iter(program.survey.ranges[range].data_uses(span).map(|it| it.1));
        objects.extend(self.loaded.far.named_in(span));
        objects.sort_unstable();
        objects.dedup();
        for object in objects {
            let (words, _) = image.bytes(self.loaded.object_from(object)).as_chunks();
            let sums = words
                .iter()
                .map(|word| base.offset(i32::from_le_bytes(*word).into()));
            for sum in sums.take_while(|&it| image.is_code(it) || it == base) {
                self.evidence.pinned.add_address(sum);
                self.evidence.landings.push(sum);
            }
        }
    }
}
