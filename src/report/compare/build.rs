//! One side of a comparison.

use super::rewrite::Rewrite;
use crate::recover::Program;
use crate::verify::Pairing;

pub(crate) struct Build<'a, 'data> {
    pub(super) path: String,
    pub(super) own: &'a Program<'data>,
    pub(super) rewrite: Option<Rewrite<'a, 'data>>,
}

impl<'a, 'data> Build<'a, 'data> {
    /// `made_from` is the input of the rewrite that it is known to be.
    pub(crate) fn new(
        path: String,
        own: &'a Program<'data>,
        made_from: Option<(&'a Program<'data>, Pairing)>,
    ) -> Self {
        Self {
            path,
            own,
            rewrite: made_from.map(|(input, pairing)| Rewrite::new(input, own, pairing)),
        }
    }

    /// The program whose functions and names it has.
    pub(crate) fn program(&self) -> &'a Program<'data> {
        self.rewrite.as_ref().map_or(self.own, |it| it.input)
    }
}
