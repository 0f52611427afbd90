//! Emission: from a plan to addresses, and then to bytes.
//!
//! Each part becomes a list of [`Piece`]s: runs of copied instructions, and the branches and
//! padding between them. Once sized and placed, the pieces are also the map from old addresses to
//! new ones, which is all that unwinding and debug information need.

mod draft;
mod fill;
mod lower;
mod relax;
mod relays;
mod windows;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) use fill::{distance, fill_tables, fill_text, write_field};

use self::draft::Draft;
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::PAGE;
use crate::plan::{CopyIndex, FunctionPlan, LINE, PartRef, Plan};
use crate::recover::{Image, JumpTable, TableKind, Target};
use crate::x86::Condition;

/// Where everything new goes.
pub(crate) struct Code {
    /// One for each of the plan's functions.
    pub(crate) functions: Vec<FunctionCode>,
    pub(crate) text_start: OutAddr,
    pub(crate) text_size: u64,
    /// The copied jump tables start the read-only data behind the text.
    pub(crate) tables_start: OutAddr,
    pub(crate) tables_size: u64,
    /// The new entry for each old one.
    pub(crate) entries: FxHashMap<Addr, OutAddr>,
}

pub(crate) struct FunctionCode {
    pub(crate) parts: Vec<PartCode>,
    /// Where each copy's pieces are.
    places: Vec<Place>,
    /// For each of the graph's tables, where its copy is, if it has one.
    pub(crate) tables: Vec<Option<OutAddr>>,
    /// Where the entries of those copies lead, table by table.
    table_entries: Vec<Spot>,
}

#[derive(Default)]
pub(crate) struct PartCode {
    pub(crate) address: OutAddr,
    pub(crate) size: u32,
    pub(crate) alignment: u32,
    /// Where in a cache line it must start, if its padding counts on that.
    line_offset: Option<u32>,
    /// In address order, with no holes.
    pub(crate) pieces: Vec<Piece>,
    /// The landing pads in other parts, sorted, each with the piece at this one's end that leads there.
    relays: Vec<(CopyIndex, usize)>,
    draft: Draft,
}

#[derive(Clone, Copy, Debug, Default)]
struct Place {
    part: u32,
    first_piece: u32,
    end_piece: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    /// From the part's start.
    pub(crate) offset: u32,
    pub(crate) size: u32,
    /// The old code that it comes from: its bytes, the branch that it replaces, or else the code
    /// that it follows or pads.
    pub(crate) origin: Addr,
    /// An old address at which registers and stack are as they are at its start.
    pub(crate) state: Addr,
    pub(crate) kind: PieceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PieceKind {
    /// The old bytes from `origin` on, so that addresses correspond one for one.
    Copied,
    Branch {
        condition: Option<Condition>,
        target: Label,
        near: bool,
    },
    /// A call through this GOT slot, for one to its PLT stub.
    SlotCall(Addr),
    /// No-ops up to a multiple of `to`, if that is fewer than `room` bytes away.
    Alignment { to: u32, room: u32 },
    /// No-ops, as many as keep the branches behind them inside their windows.
    Padding,
    /// A byte that gives a landing pad or label an address of its own.
    Nop,
    /// A byte for a part that has no code.
    Trap,
    /// The plan's probe with this index.
    Probe(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    Start(CopyIndex),
    /// The instruction of a copy that has this old address.
    Inside(CopyIndex, Addr),
    /// So many bytes into the first piece of a copy in another part.
    Past(CopyIndex, u32),
    Outside(Addr),
}

/// Where a label stands once its function is sized.
#[derive(Clone, Copy)]
enum Spot {
    Own { part: u32, offset: u32 },
    Old(Addr),
}

impl Code {
    /// Places the plan's functions, which have been sized, from `text_start` on.
    pub(crate) fn place(
        plan: &Plan<'_>,
        mut functions: Vec<FunctionCode>,
        text_start: OutAddr,
    ) -> Self {
        let mut end = text_start;
        for &PartRef { function, part } in &plan.order {
            let part = &mut functions[function].parts[part];
            part.address = end.align_up(part.alignment.into());
            if let Some(offset) = part.line_offset {
                part.address =
                    part.address + u64::from(offset).wrapping_sub(part.address.0) % u64::from(LINE);
            }
            end = part.end();
        }
        let (text_size, tables_start) = (end - text_start, end.align_up(PAGE));

        let mut end = tables_start;
        let mut entries = FxHashMap::with_capacity_and_hasher(functions.len(), FxBuildHasher);
        for (function, code) in plan.functions.iter().zip(&mut functions) {
            entries.insert(function.graph.ranges[0].start, code.entry());
            for table in &function.graph.tables {
                let entries = copied_entries(table).count() as u64;
                code.tables.push((entries > 0).then_some(end));
                end = end + entries * 4;
            }
        }
        Self {
            functions,
            text_start,
            text_size,
            tables_start,
            tables_size: end - tables_start,
            entries,
        }
    }

    pub(crate) fn part(&self, part: PartRef) -> &PartCode {
        &self.functions[part.function].parts[part.part]
    }

    /// Where a call or jump to an old address goes now.
    pub(crate) fn transfer_target(&self, old: Addr) -> OutAddr {
        self.entries.get(&old).copied().unwrap_or(old.unmoved())
    }

    fn resolve(&self, function: &FunctionCode, spot: Spot) -> OutAddr {
        match spot {
            Spot::Old(old) => self.transfer_target(old),
            Spot::Own { .. } => function.address_at(spot),
        }
    }
}

/// The old targets of the entries that a table's copy has.
pub(crate) fn copied_entries(table: &JumpTable) -> impl Iterator<Item = Addr> {
    let (targets, overrun) = match &table.kind {
        TableKind::Relative { overrun, .. } => (&table.targets[..], &overrun[..]),
        TableKind::Absolute => Default::default(),
    };
    targets.iter().chain(overrun).copied()
}

impl Label {
    /// What runs when something goes to an old address by value, as a table or label does.
    pub(crate) fn by_address(plan: &FunctionPlan<'_>, old: Addr) -> Self {
        Self::through_table(plan, None, old)
    }

    /// The same, for an entry of the relative table at `table` if there is one.
    fn through_table(plan: &FunctionPlan<'_>, table: Option<Addr>, old: Addr) -> Self {
        match plan.graph.target_at(old) {
            Target::Block(block) => Self::Start(
                plan.probes
                    .door(table, block)
                    .unwrap_or(plan.primary(block)),
            ),
            Target::Inside(block, _)
                if plan.graph.blocks[block]
                    .inner_targets
                    .binary_search(&old)
                    .is_ok() =>
            {
                Self::Inside(CopyIndex::original(block), old)
            }
            _ => Self::Outside(old),
        }
    }
}

impl FunctionCode {
    /// The function's pieces with their sizes, and all of its bytes that depend on no address.
    pub(crate) fn drafted(image: &Image<'_>, plan: &FunctionPlan<'_>) -> Self {
        let mut code = lower::lower(plan);
        relays::add(image, plan, &mut code);
        relax::relax(image, plan, &mut code);
        for table in &plan.graph.tables {
            for old in copied_entries(table) {
                let label = Label::through_table(plan, Some(table.address), old);
                code.table_entries.push(code.spot_of(label));
            }
        }
        let drafts = draft::drafts(image, plan, &code);
        for (part, draft) in code.parts.iter_mut().zip(drafts) {
            part.draft = draft;
        }
        code
    }

    pub(crate) fn entry(&self) -> OutAddr {
        self.parts[0].address
    }

    /// Frees the map from old code to new. The bytes can be written without it, unless there are probes.
    pub(crate) fn shed_pieces(&mut self) {
        self.places = Vec::new();
        for part in &mut self.parts {
            (part.pieces, part.relays) = Default::default();
        }
    }

    /// Frees all but where the parts are.
    pub(crate) fn keep_outline(&mut self) {
        self.shed_pieces();
        self.table_entries = Vec::new();
        for part in &mut self.parts {
            part.draft = Draft::default();
        }
    }

    /// The part that holds a copy, and the copy's pieces.
    pub(crate) fn pieces_of(&self, copy: CopyIndex) -> (&PartCode, &[Piece]) {
        let place = self.places[copy];
        let part = &self.parts[place.part as usize];
        (
            part,
            &part.pieces[place.first_piece as usize..place.end_piece as usize],
        )
    }

    pub(crate) fn address_of(&self, label: Label) -> OutAddr {
        self.address_at(self.spot_of(label))
    }

    fn address_at(&self, spot: Spot) -> OutAddr {
        match spot {
            Spot::Own { part, offset } => self.parts[part as usize].address + offset.into(),
            Spot::Old(old) => old.unmoved(),
        }
    }

    #[inline]
    fn spot_of(&self, label: Label) -> Spot {
        match (self.locate(label), label) {
            (Some((part, piece)), Label::Past(_, bytes)) => Spot::Own {
                part: part as u32,
                offset: self.parts[part].offset_of(piece) + bytes,
            },
            (Some((part, piece)), _) => Spot::Own {
                part: part as u32,
                offset: self.parts[part].offset_of(piece),
            },
            (None, Label::Outside(old)) => Spot::Old(old),
            (None, _) => unreachable!("only an outside label has no place"),
        }
    }

    /// The part and piece at which a label stands. The piece may be one past the last.
    fn locate(&self, label: Label) -> Option<(usize, usize)> {
        let (copy, skipped) = match label {
            Label::Start(copy) | Label::Past(copy, _) => (copy, 0),
            Label::Inside(copy, old) => (
                copy,
                self.pieces_of(copy)
                    .1
                    .partition_point(|piece| piece.origin < old),
            ),
            Label::Outside(_) => return None,
        };
        let place = self.places[copy];
        Some((place.part as usize, place.first_piece as usize + skipped))
    }
}

impl PartCode {
    pub(crate) fn end(&self) -> OutAddr {
        self.address + u64::from(self.size)
    }

    /// Where the part's relay to `pad` lies, if it has one.
    pub(crate) fn relay_to(&self, pad: CopyIndex) -> Option<OutAddr> {
        let place = self.relays.binary_search_by_key(&pad, |it| it.0).ok()?;
        Some(self.address + self.offset_of(self.relays[place].1).into())
    }

    /// The pieces of its relays, which belong to no copy.
    pub(crate) fn relay_pieces(&self) -> &[Piece] {
        let first = self.relays.iter().map(|&(_, piece)| piece).min();
        &self.pieces[first.unwrap_or(self.pieces.len())..]
    }

    fn offset_of(&self, piece: usize) -> u32 {
        self.pieces
            .get(piece)
            .map_or(self.size, |piece| piece.offset)
    }
}

impl Piece {
    /// The old addresses whose states it passes through. Only the function's own copied code has
    /// more than one.
    pub(crate) fn states(&self) -> Span {
        let is_linear = self.kind == PieceKind::Copied && self.state == self.origin;
        Span::sized(self.state, if is_linear { self.size.into() } else { 1 })
    }
}
