//! Writing the numbers that make up most of a profile, several times as fast as `write!` does.

use super::{BlockId, CopyId};

pub(super) struct Text(Vec<u8>);

impl Text {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    /// `mark` must be ASCII.
    pub(super) fn mark(&mut self, mark: u8) -> &mut Self {
        self.0.push(mark);
        self
    }

    pub(super) fn word(&mut self, word: &str) -> &mut Self {
        self.0.extend_from_slice(word.as_bytes());
        self
    }

    pub(super) fn count(&mut self, count: u64) -> &mut Self {
        self.word(itoa::Buffer::new().format(count))
    }

    pub(super) fn id(&mut self, id: BlockId) -> &mut Self {
        self.word(itoa::Buffer::new().format(id.0))
    }

    pub(super) fn copy_id(&mut self, id: CopyId) -> &mut Self {
        match id.copy {
            0 => self.id(id.block),
            copy => self.id(id.block).mark(b'.').count(copy.into()),
        }
    }

    /// In hexadecimal, with no leading zeros.
    pub(super) fn hash(&mut self, hash: u64) -> &mut Self {
        let digit = |place| b"0123456789abcdef"[(hash >> (60 - 4 * place)) as usize & 15];
        let digits: [u8; 16] = std::array::from_fn(digit);
        let zeros = (hash | 1).leading_zeros() as usize / 4;
        self.0.extend_from_slice(&digits[zeros..]);
        self
    }

    pub(super) fn into_string(self) -> String {
        String::from_utf8(self.0).expect("only text is added")
    }
}
