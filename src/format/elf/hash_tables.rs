//! The two tables by which the loader finds dynamic symbols. In both, a name's hash chooses a bucket,
//! and the bucket starts a chain of symbols.

use object::elf;

use super::Section;

#[derive(Clone)]
pub(crate) struct HashTable<'data> {
    /// Only GNU's table has one.
    pub(crate) filter: Option<Filter<'data>>,
    /// The first symbol of each chain, or 0. Never empty.
    pub(crate) buckets: Vec<u32>,
    /// A word for each symbol from [`Self::first`] on. In GNU's table it is the symbol's hash, with
    /// the lowest bit set if it ends its chain. In System V's it is the next symbol.
    pub(crate) words: Vec<u32>,
}

/// What GNU's table has before its buckets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Filter<'data> {
    first_symbol: u32,
    bytes: &'data [u8],
}

impl<'data> HashTable<'data> {
    pub(crate) fn is_section(section: &Section<'_>) -> bool {
        section.is_loaded() && matches!(section.kind, elf::SHT_HASH | elf::SHT_GNU_HASH)
    }

    /// `None` unless it is whole, and for this many symbols.
    pub(crate) fn read(section: &Section<'data>, symbols: usize) -> Option<Self> {
        let (words, _) = section.bytes.as_chunks::<4>();
        let word = |index: usize| Some(u32::from_le_bytes(*words.get(index)?) as usize);
        let (start, filter) = match section.kind {
            elf::SHT_GNU_HASH => {
                let end = 4 + 2 * word(2)?;
                let filter = Filter {
                    first_symbol: word(1)? as u32,
                    bytes: words.get(2..end)?.as_flattened(),
                };
                (end, Some(filter))
            }
            _ => (word(1)? == symbols).then_some((2, None))?,
        };
        let (buckets, rest) = words[start..].split_at_checked(word(0).filter(|&it| it > 0)?)?;
        let first = filter.map_or(0, |it| it.first_symbol as usize);
        let decode = |words: &[[u8; 4]]| words.iter().map(|&it| u32::from_le_bytes(it)).collect();
        Some(Self {
            filter,
            buckets: decode(buckets),
            words: decode(rest.get(..symbols.checked_sub(first)?)?),
        })
    }

    pub(crate) fn write(&self) -> Vec<u8> {
        let second = (self.filter).map_or(self.words.len() as u32, |it| it.first_symbol);
        let mut out = [self.buckets.len() as u32, second]
            .map(u32::to_le_bytes)
            .concat();
        out.extend(self.filter.map_or(&[][..], |it| it.bytes));
        out.extend((self.buckets.iter().chain(&self.words)).flat_map(|it| it.to_le_bytes()));
        out
    }

    /// The symbols before this one are in no chain.
    pub(crate) fn first(&self) -> usize {
        self.filter.map_or(0, |it| it.first_symbol as usize)
    }

    pub(crate) fn hash(&self, name: &[u8]) -> u32 {
        match self.filter {
            Some(_) => elf::gnu_hash(name),
            None => elf::hash(name),
        }
    }

    pub(crate) fn bucket_of(&self, hash: u32) -> usize {
        hash as usize % self.buckets.len()
    }

    /// The symbols of a bucket. `None` if its chain leaves the table or never ends.
    pub(crate) fn chain(&self, bucket: usize) -> Option<Vec<usize>> {
        let (mut chain, mut next) = (Vec::new(), self.buckets[bucket] as usize);
        while next != 0 {
            let word = *self.words.get(next.checked_sub(self.first())?)?;
            (chain.len() < self.words.len()).then(|| chain.push(next))?;
            next = match self.filter {
                Some(_) if word & 1 == 1 => 0,
                Some(_) => next + 1,
                None => word as usize,
            };
        }
        Some(chain)
    }
}
