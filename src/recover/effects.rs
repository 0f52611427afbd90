//! The effects of a function's instructions, worked out only for those that are asked about.

use super::Image;
use super::body::{Body, Step};
use crate::x86::effects::{Effect, Effects};

pub(super) struct BodyEffects<'a> {
    image: &'a Image<'a>,
    instructions: &'a [Step],
    decoder: Effects,
    known: Vec<Effect>,
    /// For each instruction, its place in `known`.
    places: Vec<Option<u32>>,
}

impl<'a> BodyEffects<'a> {
    pub(super) fn new(image: &'a Image<'a>, body: &'a Body<'_>) -> Self {
        Self {
            image,
            instructions: &body.instructions,
            decoder: Effects::new(),
            known: Vec::new(),
            places: vec![None; body.instructions.len()],
        }
    }

    pub(super) fn of(&mut self, index: usize) -> Effect {
        let place = self.places[index].get_or_insert_with(|| {
            let span = self.instructions[index].span();
            self.known
                .push(self.decoder.of(self.image.bytes(span), span.start));
            self.known.len() as u32 - 1
        });
        self.known[*place as usize]
    }
}
