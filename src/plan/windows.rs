//! Which code runs often enough to have its branches padded, as `@align.1 branches` asks.

use super::{BlockCopy, Part};

/// A fixed place in a line leaves a gap of about this many bytes before a part.
const BYTES_TO_FIX_A_PLACE: u64 = 32;

pub(super) fn choose_parts(copies: &[BlockCopy], parts: &mut [Part], price: u64) {
    for part in parts.iter_mut().filter(|part| part.kind.is_hot()) {
        let own = part.copies.iter().map(|copy| &copies[copy.index()]);
        let counts = own.filter_map(|copy| copy.count_worth_padding(price));
        let weight = counts.fold(0, u64::saturating_add);
        part.window_price = (weight / price >= BYTES_TO_FIX_A_PLACE).then_some(price);
    }
}

impl BlockCopy {
    /// Its count, if moving a branch of it could pay for a few bytes that cost `price` each.
    pub(crate) fn count_worth_padding(&self, price: u64) -> Option<u64> {
        (self.count).filter(|&count| count > price / 2 && self.pruned_to.is_none())
    }
}
