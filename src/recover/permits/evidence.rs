//! What the file shows to depend on the places that its code has now.

use super::far::Far;
use crate::base::ids::{Addr, Span};
use crate::recover::{FunctionIndex, Program, Skip};

#[derive(Default)]
pub(crate) struct Evidence {
    /// The functions that must run where they are.
    pub(super) obstacles: Vec<(FunctionIndex, Skip)>,
    /// Bytes that must not change.
    pub(super) frozen: Spans,
    /// Addresses that must keep their values.
    pub(super) pinned: Spans,
    /// The code addresses, other than entries, that something outside their own range may lead to.
    pub(super) landings: Vec<Addr>,
    /// The constants in code that equal an address inside some other function.
    pub(super) stray_numbers: Vec<Addr>,
    pub(super) far: Far,
    /// Whether the file may have relocations that we cannot read.
    pub(super) has_unknown_tables: bool,
}

/// Sorted and apart from each other once they are `settled`.
#[derive(Default)]
pub(super) struct Spans(Vec<Span>);

impl Spans {
    pub(super) fn add(&mut self, span: Span) {
        self.0.push(span);
    }

    pub(super) fn add_address(&mut self, address: Addr) {
        self.add(Span::sized(address, 1));
    }

    pub(super) fn settle(&mut self) {
        self.0.sort_unstable();
        self.0.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins {
                last.end.max(next.end)
            } else {
                last.end
            };
            joins
        });
    }

    pub(super) fn touch(&self, span: Span) -> bool {
        let next = self
            .0
            .get(self.0.partition_point(|it| it.end <= span.start));
        next.is_some_and(|it| it.start < span.end) && !span.is_empty()
    }

    pub(super) fn contain(&self, address: Addr) -> bool {
        self.touch(Span::sized(address, 1))
    }
}

impl Evidence {
    /// Keeps the function at `address` where it is, if there is one.
    pub(super) fn hold(&mut self, program: &Program<'_>, address: Addr, reason: Skip) {
        let function = program.function_at(address);
        self.obstacles.extend(function.map(|it| (it, reason)));
    }

    /// The same for every function that has code in `span`.
    pub(super) fn hold_all(&mut self, program: &Program<'_>, span: Span, reason: Skip) {
        let held = program
            .ranges_over(span)
            .map(|it| (program.owners[it], reason));
        self.obstacles.extend(held);
    }
}
