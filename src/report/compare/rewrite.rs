//! What the verifier has shown of an output: which of the input's instructions each new one is.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::base::ids::{Addr, Span};
use crate::recover::{FunctionIndex, Program};
use crate::verify::{Origin, Pairing};
use crate::x86::{Decoder, Flow, Instruction};

/// No-ops and jumps that go on for longer are a loop.
pub(super) const MAX_SILENT: usize = 256;

pub(super) struct Rewrite<'a, 'data> {
    pub(super) input: &'a Program<'data>,
    pub(super) output: &'a Program<'data>,
    pairing: Pairing,
    /// Each moved function's stretches of `pairing.origins`.
    stretches: FxHashMap<FunctionIndex, Vec<Range<usize>>>,
    /// Each new entry with the old one.
    entries: FxHashMap<Addr, Addr>,
}

/// The input's instruction in whose place this one runs: for inlined code, a byte of the call.
pub(super) fn site(origin: &Origin) -> Addr {
    origin.return_address.map_or(origin.old, |it| it - 1)
}

pub(super) fn instruction(program: &Program<'_>, address: Addr) -> Option<Instruction> {
    let code = program.image.file.bytes_from(address);
    Decoder::new(code, address, Span::default()).next()
}

impl<'a, 'data> Rewrite<'a, 'data> {
    pub(super) fn new(
        input: &'a Program<'data>,
        output: &'a Program<'data>,
        pairing: Pairing,
    ) -> Self {
        let mut stretches = FxHashMap::<_, Vec<_>>::default();
        let mut start = 0;
        while let Some(first) = pairing.origins.get(start) {
            let range = input.range_at(site(first));
            let span = range.map_or(Span::default(), |it| input.ranges[it].span);
            let rest = pairing.origins[start + 1..].iter();
            let end = start + 1 + rest.take_while(|it| span.contains(site(it))).count();
            if let Some(range) = range {
                (stretches.entry(input.owners[range]).or_default()).push(start..end);
            }
            start = end;
        }
        let mut rewrite = Self {
            input,
            output,
            pairing,
            stretches,
            entries: FxHashMap::default(),
        };
        for function in input.function_indices() {
            let old = input.functions[function].entry;
            if let Some(new) = rewrite
                .landing(old)
                .filter(|&new| !rewrite.only_follows(old, new))
            {
                rewrite.stretches.entry(function).or_default();
                rewrite.entries.insert(new, old);
            }
        }
        rewrite
    }

    /// Whether the function at `old` has stayed, and is only a jump to another that is now at `new`.
    fn only_follows(&self, old: Addr, new: Addr) -> bool {
        let first = instruction(self.input, old).map(|it| it.flow);
        matches!(first, Some(Flow::Branch(None, target))
            if self.input.function_at(target) != self.input.function_at(old)
                && (self.landing(target) == Some(new)
                    || self.origin(new).is_some_and(|it| it.old == target)))
    }

    pub(super) fn has_moved(&self, function: FunctionIndex) -> bool {
        self.stretches.contains_key(&function)
    }

    /// The function's new instructions, by address.
    pub(super) fn origins_in(&self, function: FunctionIndex) -> impl Iterator<Item = &Origin> {
        let stretches = self.stretches.get(&function).into_iter().flatten();
        stretches.flat_map(|it| &self.pairing.origins[it.clone()])
    }

    pub(super) fn is_new(&self, address: Addr) -> bool {
        let input = self.input.image.file;
        input.load_holding(Span::sized(address, 1)).is_none()
    }

    /// `None` for old code, and for a new instruction that does nothing but pad, hint or jump.
    pub(super) fn origin(&self, new: Addr) -> Option<&Origin> {
        (Span::sized(new, 1).select(&self.pairing.origins, |it| it.new)).first()
    }

    /// The new place of an entry, a label or a jump table's target.
    pub(super) fn landing(&self, old: Addr) -> Option<Addr> {
        let found = Span::sized(old, 1).select(&self.pairing.landings, |it| it.0);
        found.first().map(|it| it.1)
    }

    pub(super) fn old_entry(&self, new: Addr) -> Option<Addr> {
        self.entries.get(&new).copied()
    }

    /// The input's address for one that the output names.
    pub(super) fn old_address(&self, address: Addr) -> Addr {
        (self.old_entry(address))
            .or_else(|| Some(self.origin(address)?.old))
            .unwrap_or(address)
    }

    /// The input's instruction that is first to do something when the output runs from `address`.
    pub(super) fn destination(&self, mut address: Addr) -> Addr {
        for _ in 0..MAX_SILENT {
            if let Some(origin) = self.origin(address) {
                return origin.old;
            }
            address = match instruction(self.output, address) {
                Some(Instruction {
                    flow: Flow::Branch(None, target),
                    ..
                }) => target,
                Some(it) if it.flow == Flow::Nop || self.is_new(address) => it.end(),
                _ => break,
            };
        }
        address
    }

    /// The same when the input runs from `address`.
    pub(super) fn old_destination(&self, mut address: Addr) -> Addr {
        for _ in 0..MAX_SILENT {
            address = match instruction(self.input, address).map(|it| (it.flow, it.end())) {
                Some((Flow::Branch(None, next), _) | (Flow::Nop, next)) => next,
                _ => break,
            };
        }
        address
    }
}
