//! Where each of a function's old instructions went. That takes most of a build's memory, so it is
//! kept only for the functions that labels, exception tables or debug information will ask about.

use rayon::prelude::*;

use super::pieces::{FunctionCode, Label, PartCode, Piece};
use super::place::{Placed, PlacedFunction};
use crate::base::ids::OutAddr;
use crate::plan::{CopyIndex, FunctionPlan};

pub(crate) struct CodeMap<'data> {
    pub(crate) plan: FunctionPlan<'data>,
    pub(crate) code: FunctionCode,
}

/// One place for each of [`Placed::functions`].
pub(crate) struct CodeMaps<'a, 'data> {
    pub(crate) placed: &'a Placed,
    pub(crate) maps: Vec<Option<Box<CodeMap<'data>>>>,
}

/// A function's map with its addresses.
#[derive(Clone, Copy)]
pub(crate) struct Moved<'a, 'data> {
    pub(crate) plan: &'a FunctionPlan<'data>,
    pub(crate) code: &'a FunctionCode,
    placed: &'a PlacedFunction,
}

impl CodeMap<'_> {
    /// Whether labels, claims, trace points or an exception table will ask for it.
    pub(crate) fn is_needed_to_load(&self) -> bool {
        let graph = &self.plan.graph;
        let has_table = (graph.frame.as_ref()).is_some_and(|frame| frame.lsda.is_some());
        let has_marks = graph.has_trace_points || !graph.labels.is_empty();
        has_table || has_marks || !self.plan.unreached.is_empty()
    }
}

impl<'data> CodeMaps<'_, 'data> {
    pub(crate) fn get(&self, function: usize) -> Option<Moved<'_, 'data>> {
        self.maps[function].as_ref().map(|map| Moved {
            plan: &map.plan,
            code: &map.code,
            placed: &self.placed.functions[function],
        })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Moved<'_, 'data>> {
        (0..self.maps.len()).filter_map(|function| self.get(function))
    }

    pub(crate) fn only(self, is_kept: impl Fn(&FunctionPlan<'_>) -> bool + Sync) -> Self {
        let maps = self.maps.into_par_iter();
        Self {
            maps: maps.map(|it| it.filter(|it| is_kept(&it.plan))).collect(),
            placed: self.placed,
        }
    }
}

impl<'a> Moved<'a, '_> {
    pub(crate) fn address_of(self, label: Label) -> OutAddr {
        self.placed.address_at(self.code.spot_of(label))
    }

    /// Each part with its address.
    pub(crate) fn parts(self) -> impl Iterator<Item = (OutAddr, &'a PartCode)> {
        self.placed.addresses.iter().copied().zip(&self.code.parts)
    }

    /// The address of the part that holds a copy, and the copy's pieces.
    pub(crate) fn pieces_of(self, copy: CopyIndex) -> (OutAddr, &'a [Piece]) {
        let part = self.code.places[copy].part as usize;
        (self.placed.addresses[part], self.code.pieces_of(copy))
    }
}
