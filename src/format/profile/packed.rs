//! The text of an `@blocks.2` line. Blocks are most of a profile, so they are packed as digits of
//! base 64; `docs/profile-format.md` has the layout.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{BlockId, HashedBlock};

const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
const VALUES: [u8; 256] = {
    let (mut values, mut digit) = ([u8::MAX; 256], 0);
    while digit < DIGITS.len() {
        values[DIGITS[digit] as usize] = digit as u8;
        digit += 1;
    }
    values
};
/// In a digit of a number: more follow.
const MORE: u64 = 32;

/// The low two bits of a block's first digit say where the top 48 bits of its hash are.
mod code {
    pub(super) const NONE: u64 = 0;
    pub(super) const AS_EARLIER: u64 = 1;
    /// The top 16 bits are its own.
    pub(super) const LIKE_EARLIER: u64 = 2;
    pub(super) const NEW: u64 = 3;
}
const HAS_CALLEES: u64 = 4;
/// The top three bits say what its successors are.
mod ways {
    pub(super) const NONE: u64 = 0;
    pub(super) const NEXT: u64 = 1;
    pub(super) const OTHER: u64 = 2;
    pub(super) const NEXT_THEN_OTHER: u64 = 3;
    pub(super) const OTHER_THEN_NEXT: u64 = 4;
    pub(super) const LIST: u64 = 5;
}

/// Successors that name no block are left out.
pub(super) fn pack(blocks: &[HashedBlock]) -> String {
    let places: FxHashMap<_, i64> = blocks.iter().map(|block| block.id).zip(0..).collect();
    let (mut equals, mut likes) = (FxHashMap::default(), FxHashMap::default());
    let mut out = Writer(String::with_capacity(12 * blocks.len()));
    let mut next_id = 0;
    for (block, place) in blocks.iter().zip(0..) {
        let (top, callees) = (block.hash >> 16, block.hash & 0xffff);
        let earlier = (equals.insert(top, place), likes.insert(top as u32, place));
        let (code, earlier) = match earlier {
            _ if top == 0 => (code::NONE, None),
            (Some(equal), _) => (code::AS_EARLIER, Some(equal)),
            (_, Some(like)) => (code::LIKE_EARLIER, Some(like)),
            _ => (code::NEW, None),
        };
        let successors = block.successors.iter().filter_map(|id| places.get(id));
        let steps: SmallVec<[i64; 2]> = successors.map(|to| to - place - 1).collect();
        let (ways, steps) = match steps[..] {
            [] => (ways::NONE, &[][..]),
            [0] => (ways::NEXT, &[][..]),
            [_] => (ways::OTHER, &steps[..]),
            [0, _] => (ways::NEXT_THEN_OTHER, &steps[1..]),
            [_, 0] => (ways::OTHER_THEN_NEXT, &steps[..1]),
            _ => (ways::LIST, &steps[..]),
        };
        out.fixed(
            ways << 3 | if callees == 0 { 0 } else { HAS_CALLEES } | code,
            1,
        );
        out.signed(i64::from(block.id.0) - next_id);
        next_id = i64::from(block.id.0) + 1;
        if let Some(earlier) = earlier {
            out.number((place - earlier - 1).unsigned_abs());
        }
        match code {
            code::LIKE_EARLIER => out.fixed(top >> 32, 3),
            code::NEW => out.fixed(top, 8),
            _ => {}
        }
        if callees != 0 {
            out.fixed(callees, 3);
        }
        if ways == ways::LIST {
            out.number(steps.len() as u64);
        }
        let mut last = 0;
        for &step in steps {
            out.signed(step - std::mem::replace(&mut last, step));
        }
    }
    out.0
}

/// `None` if the text is damaged.
pub(super) fn unpack(text: &str) -> Option<Vec<HashedBlock>> {
    let mut input = Reader(text.bytes());
    let mut blocks: Vec<HashedBlock> = Vec::with_capacity(text.len() / 10);
    let mut next_id = 0;
    while input.0.len() > 0 {
        let head = input.fixed(1)?;
        let id = u32::try_from(input.signed()? + next_id).ok()?;
        next_id = i64::from(id) + 1;
        let mut earlier = || Some(blocks.iter().nth_back(input.number()? as usize)?.hash >> 16);
        let top = match head & 3 {
            code::NONE => 0,
            code::AS_EARLIER => earlier()?,
            code::LIKE_EARLIER => earlier()? & 0xffff_ffff | input.field()? << 32,
            _ => input.fixed(8)?,
        };
        let callees = if head & HAS_CALLEES == 0 {
            0
        } else {
            input.field()?
        };
        // Until all ids are known, a successor holds a place.
        let next = BlockId(u32::try_from(blocks.len() + 1).ok()?);
        let behind =
            |last: BlockId, step: i64| u32::try_from(i64::from(last.0) + step).ok().map(BlockId);
        let mut successors = SmallVec::new();
        match head >> 3 {
            ways::NONE => {}
            ways::NEXT => successors.push(next),
            ways::OTHER => successors.push(behind(next, input.signed()?)?),
            ways::NEXT_THEN_OTHER => successors.extend([next, behind(next, input.signed()?)?]),
            ways::OTHER_THEN_NEXT => successors.extend([behind(next, input.signed()?)?, next]),
            ways::LIST => {
                for _ in 0..input.number()? {
                    successors.push(behind(
                        *successors.last().unwrap_or(&next),
                        input.signed()?,
                    )?);
                }
            }
            _ => return None,
        }
        blocks.push(HashedBlock {
            id: BlockId(id),
            hash: top << 16 | callees,
            successors,
        });
    }
    let ids = Vec::from_iter(blocks.iter().map(|block| block.id));
    for successor in blocks.iter_mut().flat_map(|block| &mut block.successors) {
        *successor = *ids.get(successor.0 as usize)?;
    }
    Some(blocks)
}

struct Writer(String);

impl Writer {
    fn fixed(&mut self, value: u64, digits: u32) {
        let digit = |place| char::from(DIGITS[(value >> (6 * place)) as usize & 63]);
        self.0.extend((0..digits).map(digit));
    }

    fn number(&mut self, mut value: u64) {
        while value >= MORE {
            self.fixed(value | MORE, 1);
            value /= MORE;
        }
        self.fixed(value, 1);
    }

    fn signed(&mut self, value: i64) {
        self.number((value << 1 ^ value >> 63).cast_unsigned());
    }
}

struct Reader<'a>(std::str::Bytes<'a>);

impl Reader<'_> {
    fn fixed(&mut self, digits: u32) -> Option<u64> {
        (0..digits).try_fold(0, |value, place| {
            let digit = u64::from(VALUES[usize::from(self.0.next()?)]);
            (digit < 64).then(|| value | digit << (6 * place))
        })
    }

    /// 16 bits of a hash.
    fn field(&mut self) -> Option<u64> {
        self.fixed(3).filter(|&value| value <= 0xffff)
    }

    /// Of at most 35 bits, which any difference of two ids fits.
    fn number(&mut self) -> Option<u64> {
        let mut value = 0;
        for place in 0..7 {
            let digit = self.fixed(1)?;
            value |= (digit % MORE) << (5 * place);
            if digit < MORE {
                return Some(value);
            }
        }
        None
    }

    fn signed(&mut self) -> Option<i64> {
        let value = self.number()?.cast_signed();
        Some(value >> 1 ^ -(value & 1))
    }
}
