//! Lines, fields and numbers: the part of the syntax that every kind of line shares.

use std::borrow::Cow;

use memchr::memchr_iter;

use super::{BlockId, CopyId, ProfileError};

pub(super) type Result<T> = std::result::Result<T, ProfileError>;

pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The lines that are neither blank nor comments.
pub(super) fn lines<'a>(text: &'a str, file_name: &'a str) -> impl Iterator<Item = Line<'a>> {
    split(text, b'\n')
        .flat_map(|line| split(line.trim_end_matches('\r'), b'\r'))
        .zip(1..)
        .map(move |(text, number)| Line {
            file_name,
            number,
            text: without_comment(text).trim(),
        })
        .filter(|line| !line.text.is_empty())
}

/// Like `str::split` at an ASCII character, but several times as fast on lines as long as ours.
fn split(text: &str, separator: u8) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let ends = memchr_iter(separator, text.as_bytes()).chain([text.len()]);
    ends.map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

/// A `#` starts a comment only where it starts a field, since a symbol may contain one.
fn without_comment(text: &str) -> &str {
    let mut before_marks = memchr_iter(b'#', text.as_bytes()).map(|at| &text[..at]);
    before_marks
        .find(|before| before.is_empty() || before.ends_with(char::is_whitespace))
        .unwrap_or(text)
}

/// One trimmed line. The `field` that its methods take must be a slice of `text`: that is how an
/// error knows where to point.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    file_name: &'a str,
    pub(super) number: usize,
    pub(super) text: &'a str,
}

impl<'a> Line<'a> {
    pub(super) fn error(&self, field: &str, message: &str) -> ProfileError {
        let start = field.as_ptr().addr() - self.text.as_ptr().addr();
        let span = start..start + field.len();
        ProfileError::new(self.file_name, self.number, self.text, span, message)
    }

    pub(super) fn expected(&self, field: &str, what: &str) -> ProfileError {
        self.error(field, &format!("expected {what}"))
    }

    /// Exactly `N` fields.
    pub(super) fn fields<const N: usize>(&self, text: &'a str, what: &str) -> Result<[&'a str; N]> {
        let fields: Vec<_> = text.split_whitespace().collect();
        fields
            .try_into()
            .map_err(|_| self.expected(text.trim(), what))
    }

    /// Exactly `N` parts of a field.
    pub(super) fn parts<const N: usize>(
        &self,
        field: &'a str,
        separator: u8,
        what: &str,
    ) -> Result<[&'a str; N]> {
        let mut found = split(field, separator);
        let parts = [(); N].map(|()| found.next());
        match parts.iter().all(Option::is_some) && found.next().is_none() {
            true => Ok(parts.map(Option::unwrap_or_default)),
            false => Err(self.expected(field, what)),
        }
    }

    /// A name that starts with `#` would be a comment once the profile is written again.
    pub(super) fn name(&self, field: &str) -> Result<String> {
        match field.starts_with('#') {
            true => Err(self.expected(field, "a name; a comment needs a space before its `#`")),
            false => Ok(field.to_owned()),
        }
    }

    pub(super) fn block_id(&self, field: &str) -> Result<BlockId> {
        self.index(field, "a plain block id, such as 3")
            .map(BlockId)
    }

    pub(super) fn copy_id(&self, field: &str) -> Result<CopyId> {
        const WHAT: &str = "a block id, such as 3 or 3.1";
        let (block, copy) = match field.bytes().position(|byte| byte == b'.') {
            Some(dot) => (&field[..dot], self.index(&field[dot + 1..], WHAT)?),
            None => (field, 0),
        };
        let block = BlockId(self.index(block, WHAT)?);
        Ok(CopyId { block, copy })
    }

    pub(super) fn count(&self, field: &str) -> Result<u64> {
        self.unsigned(field, 10, "a count in decimal digits")
    }

    pub(super) fn hash(&self, field: &str) -> Result<u64> {
        self.unsigned(field, 16, "hexadecimal digits with no 0x")
    }

    pub(super) fn index(&self, field: &str, what: &str) -> Result<u32> {
        u32::try_from(self.unsigned(field, 10, what)?)
            .map_err(|_| self.expected(field, "a number that fits in 32 bits"))
    }

    #[inline]
    fn unsigned(&self, field: &str, radix: u32, what: &str) -> Result<u64> {
        // The library's parser also takes a sign.
        match u64::from_str_radix(field, radix) {
            Ok(number) if !field.starts_with('+') => Ok(number),
            _ if field.is_empty() || !field.chars().all(|c| c.is_digit(radix)) => {
                Err(self.expected(field, what))
            }
            _ => Err(self.error(field, "the number is too large")),
        }
    }
}
