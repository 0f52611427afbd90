//! The instructions that following meets. It meets most of them many times, so the latest are kept.

use crate::base::ids::Addr;
use crate::recover::Image;
use crate::x86::operation::{Operation, Operations};

/// The instructions of so many bytes in a row can be kept together.
const SLOTS: usize = 4096;

pub(super) struct Decoded<'a> {
    image: &'a Image<'a>,
    operations: Operations<'a>,
    latest: Vec<Option<(Addr, Operation)>>,
}

impl<'a> Decoded<'a> {
    pub(super) fn new(image: &'a Image<'a>) -> Self {
        Self {
            image,
            operations: Operations::new(&[], Addr(0)),
            latest: vec![None; SLOTS],
        }
    }

    /// `None` outside code.
    #[inline]
    pub(super) fn at(&mut self, address: Addr) -> Option<Operation> {
        let slot = address.0 as usize % SLOTS;
        match self.latest[slot] {
            Some((at, operation)) if at == address => Some(operation),
            _ => {
                let operation = self.decode(address)?;
                self.latest[slot] = Some((address, operation));
                Some(operation)
            }
        }
    }

    fn decode(&mut self, address: Addr) -> Option<Operation> {
        self.operations.at(address).or_else(|| {
            let section = self.image.code_section_at(address)?;
            self.operations = Operations::new(section.bytes, section.span.start);
            self.operations.at(address)
        })
    }

    pub(super) fn asks_for_order(&mut self, address: Addr) -> Option<bool> {
        // The decoder may have been left in another section.
        self.decode(address)?;
        self.operations.asks_for_order(address)
    }
}
