//! LLVM's basic-block address map, `.llvm_bb_addr_map`.
//!
//! The section is a plain run of records, one per function, with no header and no lengths:
//!
//! ```text
//! record:   u8 version, features (u8; u16 from version 5), [uleb range count], ranges, analysis
//! range:    u64 address, uleb block count, blocks
//! block:    [uleb id], uleb gap, [uleb n, n call steps], uleb rest, uleb flags, [u64 hash]
//! analysis: [uleb entry count], then per block:
//!           [uleb frequency], [uleb count], [uleb k, k times: id, probability, [count]]
//! ```
//!
//! The features decide which bracketed fields are there. A gap counts from the end of the
//! previous block, and a block's size is the sum of its call steps and its rest. LLVM 14's
//! section type has no version or features, and counts gaps from the function's address.

use std::borrow::Cow;

use gimli::Reader as _;
use object::elf::SectionType;
use thin_vec::ThinVec;

use super::{Elf, Reader, Section, reader, write_uleb};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};

pub(crate) const SECTION_TYPE: SectionType = SectionType(0x6fff_4c0a);
pub(crate) const UNVERSIONED_SECTION_TYPE: SectionType = SectionType(0x6fff_4c08);

pub(crate) mod feature {
    pub(crate) const ENTRY_COUNT: u16 = 0x01;
    pub(crate) const FREQUENCY: u16 = 0x02;
    pub(crate) const PROBABILITY: u16 = 0x04;
    pub(crate) const MULTI_RANGE: u16 = 0x08;
    pub(crate) const OMIT_BLOCKS: u16 = 0x10;
    pub(crate) const CALLS: u16 = 0x20;
    pub(crate) const HASH: u16 = 0x40;
    pub(crate) const POST_LINK: u16 = 0x80;
}

pub(crate) mod flag {
    /// Ends in a return or a tail call.
    pub(crate) const RETURN: u8 = 0x01;
    pub(crate) const TAIL_CALL: u8 = 0x02;
    pub(crate) const LANDING_PAD: u8 = 0x04;
    /// Control can go on to the record's next block, if need be by a jump.
    pub(crate) const FALLS_THROUGH: u8 = 0x08;
    /// Ends in an indirect jump that is no tail call. Set from LLVM 17.
    pub(crate) const INDIRECT_JUMP: u8 = 0x10;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Record {
    /// 0 for LLVM 14's section type.
    pub(crate) version: u8,
    pub(crate) features: u16,
    /// The entry's range comes first.
    pub(crate) ranges: Vec<BlockRange>,
    pub(crate) entry_count: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct BlockRange {
    pub(crate) address: Addr,
    pub(crate) blocks: Vec<MappedBlock>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MappedBlock {
    pub(crate) id: u32,
    pub(crate) span: Span,
    pub(crate) flags: u8,
    /// Offsets in the block of each call's start (version 3) or end (later versions).
    pub(crate) call_marks: ThinVec<u32>,
    pub(crate) hash: u64,
    pub(crate) analysis: Option<Box<Analysis>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Analysis {
    pub(crate) frequency: u64,
    pub(crate) count: u64,
    pub(crate) successors: Vec<Successor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Successor {
    pub(crate) id: u32,
    pub(crate) probability: u64,
    pub(crate) count: u64,
}

/// One record, kept encoded because most are never needed.
#[derive(Clone, Debug)]
pub(crate) struct RawRecord<'data> {
    pub(crate) bytes: Cow<'data, [u8]>,
    /// From each range's address to the end of its last block.
    pub(crate) spans: Vec<Span>,
    pub(crate) version: u8,
}

impl RawRecord<'_> {
    pub(crate) fn decode(&self) -> Record {
        // `read` has already decoded these bytes once.
        Record::read(&mut reader(&self.bytes), self.version > 0).unwrap_or_default()
    }
}

pub(crate) fn is_map(section: &Section<'_>) -> bool {
    [SECTION_TYPE, UNVERSIONED_SECTION_TYPE].contains(&section.kind)
}

/// Every record of the file, those of discarded and folded functions included.
pub(crate) fn read<'data>(file: &Elf<'data>) -> Result<Vec<RawRecord<'data>>> {
    let mut records = Vec::new();
    for section in file.sections.iter().filter(|section| is_map(section)) {
        let versioned = section.kind == SECTION_TYPE;
        let contents = file.contents(section)?;
        let mut input = reader(&contents);
        while !input.is_empty() {
            let start = contents.len() - input.len();
            let record = Record::read(&mut input, versioned)?;
            let own = start..contents.len() - input.len();
            records.push(RawRecord {
                bytes: match &contents {
                    Cow::Borrowed(all) => all[own].into(),
                    Cow::Owned(all) => all[own].to_vec().into(),
                },
                spans: record.ranges.iter().map(BlockRange::span).collect(),
                version: record.version,
            });
        }
    }
    Ok(records)
}

impl BlockRange {
    pub(crate) fn span(&self) -> Span {
        let last = self.blocks.last();
        Span::new(
            self.address,
            last.map_or(self.address, |last| last.span.end),
        )
    }
}

impl Record {
    pub(crate) fn has(&self, feature: u16) -> bool {
        self.features & feature != 0
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = &MappedBlock> {
        self.ranges.iter().flat_map(|range| &range.blocks)
    }

    fn read(input: &mut Reader<'_>, versioned: bool) -> Result<Self> {
        let damaged = |cause| Error::malformed("basic-block address map")(cause);
        let mut record = Self::default();
        if versioned {
            record.version = input.read_u8().map_err(damaged)?;
            record.features = match record.version {
                1..=4 => input.read_u8().map(u16::from).map_err(damaged)?,
                5 => input.read_u16().map_err(damaged)?,
                _ => u16::MAX,
            };
        }
        if record.features > 0xff {
            return Err(Error::Unsupported(format!(
                "the basic-block address map has a record (version {}) of a kind newer than \
                 LLVM 22's; remove the map with `objcopy -R .llvm_bb_addr_map`",
                record.version
            )));
        }
        record.read_body(input).map_err(damaged)?;
        if record.ranges.is_empty() {
            return Err(Error::Malformed(
                "basic-block address map: a record has no range".into(),
            ));
        }
        Ok(record)
    }

    fn read_body(&mut self, input: &mut Reader<'_>) -> gimli::Result<()> {
        let range_count = read_if(self.has(feature::MULTI_RANGE), input)?.unwrap_or(1);
        for _ in 0..range_count {
            let address = Addr(input.read_u64()?);
            let block_count = input.read_uleb128_u32()?;
            // No block takes fewer than three bytes.
            let mut blocks = Vec::with_capacity(if self.has(feature::OMIT_BLOCKS) {
                0
            } else {
                (block_count as usize).min(input.len() / 3)
            });
            let mut base = address;
            for index in (0..block_count).take_while(|_| !self.has(feature::OMIT_BLOCKS)) {
                let block = self.read_block(input, index, base)?;
                if self.version > 0 {
                    base = block.span.end;
                }
                blocks.push(block);
            }
            self.ranges.push(BlockRange { address, blocks });
        }
        self.entry_count = read_if(self.has(feature::ENTRY_COUNT), input)?.unwrap_or(0);
        if !self.has(feature::FREQUENCY | feature::PROBABILITY) {
            return Ok(());
        }
        let (frequency, probability) =
            (self.has(feature::FREQUENCY), self.has(feature::PROBABILITY));
        let post_link = self.has(feature::POST_LINK);
        for block in self.ranges.iter_mut().flat_map(|range| &mut range.blocks) {
            let analysis = block.analysis.insert(Box::default());
            analysis.frequency = read_if(frequency, input)?.unwrap_or(0);
            analysis.count = read_if(frequency && post_link, input)?.unwrap_or(0);
            for _ in 0..read_if(probability, input)?.unwrap_or(0) {
                analysis.successors.push(Successor {
                    id: input.read_uleb128_u32()?,
                    probability: input.read_uleb128()?,
                    count: read_if(post_link, input)?.unwrap_or(0),
                });
            }
        }
        Ok(())
    }

    fn read_block(
        &self,
        input: &mut Reader<'_>,
        index: u32,
        base: Addr,
    ) -> gimli::Result<MappedBlock> {
        let id = match self.version {
            0 | 1 => index,
            _ => input.read_uleb128_u32()?,
        };
        let start = base + u64::from(input.read_uleb128_u32()?);
        let mut size = 0u32;
        let mut call_marks = ThinVec::new();
        for _ in 0..read_if(self.has(feature::CALLS), input)?.unwrap_or(0) {
            size = size.saturating_add(input.read_uleb128_u32()?);
            call_marks.push(size);
        }
        size = size.saturating_add(input.read_uleb128_u32()?);
        Ok(MappedBlock {
            id,
            span: Span::sized(start, size.into()),
            flags: input.read_uleb128_u32()? as u8,
            call_marks,
            hash: if self.has(feature::HASH) {
                input.read_u64()?
            } else {
                0
            },
            analysis: None,
        })
    }

    /// Encodes a record of version 2 or later, and returns where in `out` its ranges' addresses are.
    pub(crate) fn write(&self, out: &mut Vec<u8>) -> Vec<usize> {
        let mut address_fields = Vec::with_capacity(self.ranges.len());
        out.push(self.version);
        out.extend(&self.features.to_le_bytes()[..if self.version < 5 { 1 } else { 2 }]);
        self.write_if(feature::MULTI_RANGE, out, self.ranges.len() as u64);
        for range in &self.ranges {
            address_fields.push(out.len());
            out.extend(range.address.0.to_le_bytes());
            write_uleb(out, range.blocks.len() as u64);
            let mut base = range.address;
            for block in &range.blocks {
                self.write_block(out, block, base);
                base = block.span.end;
            }
        }
        self.write_if(feature::ENTRY_COUNT, out, self.entry_count);
        for analysis in self.blocks().filter_map(|block| block.analysis.as_ref()) {
            if self.has(feature::FREQUENCY) {
                write_uleb(out, analysis.frequency);
                self.write_if(feature::POST_LINK, out, analysis.count);
            }
            self.write_if(feature::PROBABILITY, out, analysis.successors.len() as u64);
            for successor in &analysis.successors {
                write_uleb(out, successor.id.into());
                write_uleb(out, successor.probability);
                self.write_if(feature::POST_LINK, out, successor.count);
            }
        }
        address_fields
    }

    fn write_block(&self, out: &mut Vec<u8>, block: &MappedBlock, base: Addr) {
        write_uleb(out, block.id.into());
        write_uleb(out, block.span.start - base);
        self.write_if(feature::CALLS, out, block.call_marks.len() as u64);
        let mut previous = 0;
        for &mark in &block.call_marks {
            write_uleb(out, (mark - previous).into());
            previous = mark;
        }
        write_uleb(out, block.span.size() - u64::from(previous));
        write_uleb(out, block.flags.into());
        if self.has(feature::HASH) {
            out.extend(block.hash.to_le_bytes());
        }
    }

    fn write_if(&self, feature: u16, out: &mut Vec<u8>, value: u64) {
        if self.has(feature) {
            write_uleb(out, value);
        }
    }
}

fn read_if(present: bool, input: &mut Reader<'_>) -> gimli::Result<Option<u64>> {
    present.then(|| input.read_uleb128()).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_BLOCKS: &[u8] = &[
        5, 0x20, 0, 0, 0x10, 0x40, 0, 0, 0, 0, 0, 2, 0, 0, 1, 6, 4, 8, 7, 3, 0, 2, 1,
    ];

    #[test]
    fn a_record_decodes_and_encodes_to_the_same_bytes() {
        let record = Record::read(&mut reader(TWO_BLOCKS), true).unwrap();
        let blocks: Vec<_> = record.blocks().map(|b| (b.id, b.span, b.flags)).collect();
        let expected = [
            (0, Span::sized(Addr(0x40_1000), 10), flag::FALLS_THROUGH),
            (7, Span::sized(Addr(0x40_100d), 2), 1),
        ];
        assert_eq!(blocks, expected);
        let mut bytes = Vec::new();
        record.write(&mut bytes);
        assert_eq!(bytes, TWO_BLOCKS);
    }

    #[test]
    fn a_record_cut_anywhere_is_an_error() {
        for length in 0..TWO_BLOCKS.len() {
            assert!(Record::read(&mut reader(&TWO_BLOCKS[..length]), true).is_err());
        }
    }
}
