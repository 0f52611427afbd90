//! Reading the lines of numbers that make up most of a profile, in one pass over their bytes.
//!
//! Only numbers in their usual form are read here. Any other part, right or wrong, is handed on as
//! text, for a [`Line`](super::line::Line) to judge.

use super::BlockId;

/// A place among fields, each of which is a list of parts with commas between them.
pub(super) struct Cursor<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// Goes from the end of a field to the start of the next, if there is one.
    pub(super) fn next_field(&mut self) -> bool {
        match self.text.as_bytes()[self.at..] {
            [b' ', b'0'..=b'9', ..] => self.at += 1,
            _ => self.at = self.text.len() - self.text[self.at..].trim_start().len(),
        }
        self.at < self.text.len()
    }

    pub(super) fn skip(&mut self, mark: u8) -> bool {
        let is_there = self.text.as_bytes().get(self.at) == Some(&mark);
        self.at += usize::from(is_there);
        is_there
    }

    /// Takes a part, whatever it holds.
    pub(super) fn part(&mut self) -> &'a str {
        let rest = &self.text[self.at..];
        let size = rest.find(|c: char| c == ',' || c.is_whitespace());
        let part = &rest[..size.unwrap_or(rest.len())];
        self.at += part.len();
        part
    }

    /// Takes a part if it is just a block's id.
    #[inline(always)]
    pub(super) fn plain_id(&mut self) -> Option<BlockId> {
        self.whole_part(Self::id)
    }

    /// Takes a part if it is just `ID:NUMBER`.
    #[inline(always)]
    pub(super) fn plain_pair(&mut self, radix: u8) -> Option<(BlockId, u64)> {
        self.whole_part(
            #[inline(always)]
            |part| {
                let id = part.id().filter(|_| part.skip(b':'))?;
                Some((id, part.number(radix)?))
            },
        )
    }

    #[inline(always)]
    fn whole_part<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = Self { ..*self };
        let value = read(&mut ahead)?;
        matches!(self.text.as_bytes().get(ahead.at), None | Some(b',' | b' ')).then(|| {
            self.at = ahead.at;
            value
        })
    }

    #[inline(always)]
    fn id(&mut self) -> Option<BlockId> {
        self.number(10)?.try_into().ok().map(BlockId)
    }

    /// Up to 16 digits, which cannot overflow.
    #[inline(always)]
    fn number(&mut self, radix: u8) -> Option<u64> {
        let (start, mut number) = (self.at, 0);
        for &byte in self.text.as_bytes()[start..].iter().take(16) {
            let digit = DIGITS[usize::from(byte)];
            if digit >= radix {
                break;
            }
            number = number * u64::from(radix) + u64::from(digit);
            self.at += 1;
        }
        (self.at > start).then_some(number)
    }
}

/// The value of each byte as a digit. Unlike `char::to_digit`, it needs no branch.
const DIGITS: [u8; 256] = {
    let (mut values, mut digit) = ([u8::MAX; 256], 0);
    while digit < 16 {
        values[b"0123456789abcdef"[digit] as usize] = digit as u8;
        digit += 1;
    }
    values
};
