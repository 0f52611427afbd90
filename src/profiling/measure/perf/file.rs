//! The `perf.data` container and the few records in it that matter here.
//!
//! ```text
//! header    "PERFILE2", its size, the size of an attribute entry, then (offset, size) of the
//!           attributes, the data and an unused section, then a 256-bit set of features
//! attribute a `perf_event_attr`, then (offset, size) of the ids that its records carry
//! data      records: u32 type, u16 misc, u16 size, body
//! features  right after the data, one (offset, size) per feature; number 2 lists build ids
//! ```
//!
//! A file written to a pipe has a 16-byte header, and its attributes and build ids are records.
//! With `--threads`, further files in the same folder hold only records.
//! An attribute's `sample_type` says which fields its samples have, in a fixed order. Other
//! records end with a few of the same fields, the time among them.
//!
//! The `linux-perf-data` crate is not used: it drops branch stacks, and a damaged size makes it
//! panic or abort.

use rustc_hash::FxHashMap;

use super::cursor::{Cursor, DAMAGED, RawRecord, Result};
use super::event::Kind;

pub(super) const MAGIC: &[u8] = b"PERFILE2";
const PIPE_HEADER_SIZE: u64 = 16;
const FEATURE_BUILD_ID: u32 = 2;

const RECORD_MMAP: u32 = 1;
const RECORD_COMM: u32 = 3;
const RECORD_FORK: u32 = 7;
const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;
const RECORD_HEADER_ATTR: u32 = 64;
const RECORD_HEADER_TRACING_DATA: u32 = 66;
const RECORD_HEADER_BUILD_ID: u32 = 67;
const RECORD_AUXTRACE: u32 = 71;
const RECORD_COMPRESSED: u32 = 81;
/// This one states the size of its data, which is padded.
const RECORD_COMPRESSED2: u32 = 83;

const MISC_COMM_EXEC: u16 = 1 << 13;
const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
pub(super) const BUILD_ID_BYTES: usize = 20;

const SAMPLE_IP: u64 = 1 << 0;
const SAMPLE_TID: u64 = 1 << 1;
const SAMPLE_TIME: u64 = 1 << 2;
const SAMPLE_ADDR: u64 = 1 << 3;
const SAMPLE_READ: u64 = 1 << 4;
const SAMPLE_CALLCHAIN: u64 = 1 << 5;
const SAMPLE_ID: u64 = 1 << 6;
const SAMPLE_CPU: u64 = 1 << 7;
const SAMPLE_PERIOD: u64 = 1 << 8;
const SAMPLE_STREAM_ID: u64 = 1 << 9;
const SAMPLE_RAW: u64 = 1 << 10;
const SAMPLE_BRANCH_STACK: u64 = 1 << 11;
const SAMPLE_IDENTIFIER: u64 = 1 << 16;

/// The time enabled and the time running.
const READ_TIMES: u64 = 0b11;
/// An id and a count of lost samples.
const READ_EXTRAS: u64 = 0b10100;
const READ_GROUP: u64 = 1 << 3;
const FLAG_SAMPLE_ID_ALL: u64 = 1 << 18;
const BRANCH_ANY: u64 = 1 << 3;
const BRANCH_CALL_STACK: u64 = 1 << 11;
/// Calls, returns, transactions, conditional branches and indirect jumps.
const BRANCH_SOME_KINDS: u64 = 0b11_1111_1111 << 4;
const BRANCH_HW_INDEX: u64 = 1 << 17;
const BRANCH_ENTRY_BYTES: u64 = 24;
const SPECULATION_SHIFT: u32 = 24;
const ON_WRONG_PATH: u64 = 1;

#[derive(Clone, Copy)]
struct Attribute {
    kind: Kind,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    branch_type: u64,
}

impl Attribute {
    /// The size of those of these 8-byte fields that the samples have.
    fn bytes(&self, fields: u64) -> u64 {
        8 * u64::from((self.sample_type & fields).count_ones())
    }

    fn has(&self, field: u64) -> bool {
        self.sample_type & field != 0
    }
}

pub(super) struct Mapping<'a> {
    pub(super) pid: u32,
    pub(super) start: u64,
    pub(super) size: u64,
    pub(super) file_offset: u64,
    pub(super) path: &'a [u8],
    pub(super) build_id: Option<&'a [u8]>,
}

pub(super) enum Event<'a> {
    Map(Mapping<'a>),
    Fork {
        parent: u32,
        child: u32,
    },
    Exec {
        pid: u32,
    },
    /// `stack` is empty unless it has every kind of taken branch.
    Sample {
        kind: Kind,
        pid: u32,
        ip: u64,
        stack: BranchStack<'a>,
    },
}

#[derive(Clone, Copy, Default)]
pub(super) struct BranchStack<'a>(&'a [u8]);

impl BranchStack<'_> {
    /// The source and the target of each branch that retired, oldest first.
    pub(super) fn branches(self) -> impl Iterator<Item = (u64, u64)> {
        let entries = self.0.as_chunks::<8>().0.as_chunks::<3>().0.iter().rev();
        let has_retired = |[.., flags]: &&[[u8; 8]; 3]| {
            u64::from_le_bytes(*flags) >> SPECULATION_SHIFT & 3 != ON_WRONG_PATH
        };
        entries
            .filter(has_retired)
            .map(|[from, to, _]| (u64::from_le_bytes(*from), u64::from_le_bytes(*to)))
    }
}

#[derive(Default)]
pub(super) struct PerfFile<'a> {
    /// By path.
    pub(super) build_ids: FxHashMap<&'a [u8], &'a [u8]>,
    /// Whether there is a raw trace, as of Intel PT.
    pub(super) has_trace: bool,
    attributes: Vec<Attribute>,
    attributes_by_id: FxHashMap<u64, Attribute>,
    /// With their times.
    records: Vec<(u64, RawRecord<'a>)>,
}

impl<'a> PerfFile<'a> {
    /// Returns the file's records too, which are still to be added.
    pub(super) fn open(bytes: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let whole = Cursor(bytes);
        let mut file = Self::default();
        let mut header = whole.after(MAGIC.len() as u64)?;
        let data = match header.u64()? {
            PIPE_HEADER_SIZE => header,
            _ => file.read_sections(whole, header)?,
        };
        Ok((file, data.0))
    }

    /// Returns the stream that the compressed ones make up. The last record in that `may_be_cut`.
    pub(super) fn add_records(&mut self, records: &'a [u8], may_be_cut: bool) -> Result<Vec<u8>> {
        let (mut data, mut packed) = (Cursor(records), Vec::new());
        while !data.0.is_empty() {
            let mut record = match data.record() {
                Err(_) if may_be_cut => break,
                record => record?,
            };
            match record.kind {
                RECORD_MMAP | RECORD_MMAP2 | RECORD_COMM | RECORD_FORK | RECORD_SAMPLE => {
                    self.records.push((self.time(record)?, record));
                }
                RECORD_HEADER_ATTR => {
                    let size = record.body.after(4)?.u32()?;
                    self.add_attribute(record.body.take(size.into())?, record.body)?;
                }
                RECORD_HEADER_BUILD_ID => self.add_build_id(record)?,
                RECORD_HEADER_TRACING_DATA => data = data.after(record.body.u32()?.into())?,
                RECORD_AUXTRACE => {
                    self.has_trace = true;
                    data = data.after(record.body.u64()?)?;
                }
                RECORD_COMPRESSED => packed.extend(record.body.0),
                RECORD_COMPRESSED2 => {
                    let size = record.body.u64()?;
                    packed.extend(record.body.take(size)?.0);
                }
                _ => {}
            }
        }
        Ok(packed)
    }

    /// Reads the attributes and the build ids, and returns the data.
    fn read_sections(&mut self, whole: Cursor<'a>, mut header: Cursor<'a>) -> Result<Cursor<'a>> {
        let attribute_size = header.u64()?.checked_sub(16).ok_or(DAMAGED)?;
        let mut attributes = header.section(whole)?;
        while !attributes.0.is_empty() {
            self.add_attribute(attributes.take(attribute_size)?, attributes.section(whole)?)?;
        }
        let mut rest = whole.after(header.u64()?)?;
        let data = rest.take(header.u64()?)?;
        if data.0.is_empty() {
            return Err("holds no data; `perf record` may have been killed, or be running still");
        }
        let features = header.after(16)?.u64()?;
        if features & (1 << FEATURE_BUILD_ID) != 0 {
            let earlier = (features & ((1 << FEATURE_BUILD_ID) - 1)).count_ones();
            let mut table = rest.after(16 * u64::from(earlier))?.section(whole)?;
            while !table.0.is_empty() {
                self.add_build_id(table.record()?)?;
            }
        }
        Ok(data)
    }

    fn add_attribute(&mut self, raw: Cursor, mut ids: Cursor) -> Result<()> {
        let word = |offset| raw.after(offset)?.u64();
        let attribute = Attribute {
            kind: Kind::of(word(0)? as u32, word(8)?),
            sample_type: word(24)?,
            read_format: word(32)?,
            flags: word(40)?,
            // The first version of the structure ends before this field.
            branch_type: word(72).unwrap_or(0),
        };
        self.attributes.push(attribute);
        while let Ok(id) = ids.u64() {
            self.attributes_by_id.insert(id, attribute);
        }
        Ok(())
    }

    fn add_build_id(&mut self, record: RawRecord<'a>) -> Result<()> {
        let mut body = record.body.after(4)?;
        let field = body.take(24)?.0;
        let size = match record.misc & MISC_BUILD_ID_SIZE {
            0 => BUILD_ID_BYTES,
            _ => usize::from(field[BUILD_ID_BYTES]).min(BUILD_ID_BYTES),
        };
        self.build_ids.insert(body.string(), &field[..size]);
        Ok(())
    }

    /// Events whose records differ in layout have an identifier, at a place that does not. Others have
    /// a plain id among their fields.
    fn attribute(&self, record: RawRecord) -> Result<Attribute> {
        let first = *self.attributes.first().ok_or(DAMAGED)?;
        let id = match record.kind {
            RECORD_SAMPLE if first.has(SAMPLE_ID) && !first.has(SAMPLE_IDENTIFIER) => {
                let before = first.bytes(SAMPLE_IP | SAMPLE_TID | SAMPLE_TIME | SAMPLE_ADDR);
                record.body.after(before)?.0.first_chunk()
            }
            _ if !first.has(SAMPLE_IDENTIFIER) => None,
            RECORD_SAMPLE => record.body.0.first_chunk(),
            _ => record.body.0.last_chunk(),
        };
        let own = id.and_then(|id| self.attributes_by_id.get(&u64::from_le_bytes(*id)));
        Ok(own.copied().unwrap_or(first))
    }

    fn time(&self, record: RawRecord) -> Result<u64> {
        let attribute = self.attribute(record)?;
        if !attribute.has(SAMPLE_TIME) || attribute.flags & FLAG_SAMPLE_ID_ALL == 0 {
            return Ok(0);
        }
        let trailer = SAMPLE_TIME | SAMPLE_ID | SAMPLE_STREAM_ID | SAMPLE_CPU | SAMPLE_IDENTIFIER;
        let offset = match record.kind {
            RECORD_SAMPLE => attribute.bytes(SAMPLE_IDENTIFIER | SAMPLE_IP | SAMPLE_TID),
            _ => (record.body.0.len() as u64).wrapping_sub(attribute.bytes(trailer)),
        };
        record.body.after(offset)?.u64()
    }

    /// Each processor's records are written in batches.
    pub(super) fn sort_by_time(&mut self) {
        self.records.sort_by_key(|&(time, _)| time);
    }

    pub(super) fn events(&self) -> impl Iterator<Item = Result<Event<'a>>> {
        self.records
            .iter()
            .filter_map(|&(_, record)| self.event(record).transpose())
    }

    fn event(&self, record: RawRecord<'a>) -> Result<Option<Event<'a>>> {
        let mut body = record.body;
        Ok(match record.kind {
            RECORD_SAMPLE => sample(self.attribute(record)?, body)?,
            RECORD_FORK => Some(Event::Fork {
                child: body.u32()?,
                parent: body.u32()?,
            }),
            RECORD_COMM if record.misc & MISC_COMM_EXEC == 0 => None,
            RECORD_COMM => Some(Event::Exec { pid: body.u32()? }),
            _ => Some(Event::Map(mapping(record)?)),
        })
    }
}

fn mapping(record: RawRecord<'_>) -> Result<Mapping<'_>> {
    let mut body = record.body;
    let pid = body.take(8)?.u32()?;
    let (start, size, file_offset) = (body.u64()?, body.u64()?, body.u64()?);
    let mut build_id = None;
    if record.kind == RECORD_MMAP2 {
        // A build id or an inode, then the protection and flags.
        let mut identity = body.take(32)?;
        if record.misc & MISC_MMAP_BUILD_ID != 0 {
            let [size, ..] = identity.array::<4>()?;
            build_id = Some(identity.take(size.into())?.0).filter(|id| !id.is_empty());
        }
    }
    Ok(Mapping {
        pid,
        start,
        size,
        file_offset,
        path: body.string(),
        build_id,
    })
}

fn sample(attribute: Attribute, body: Cursor<'_>) -> Result<Option<Event<'_>>> {
    if !attribute.has(SAMPLE_IP) || !attribute.has(SAMPLE_TID) {
        return Ok(None);
    }
    let mut body = body.after(attribute.bytes(SAMPLE_IDENTIFIER))?;
    let (ip, pid) = (body.u64()?, body.take(8)?.u32()?);
    // The stacks that `perf inject` makes from a trace name no kind of branch at all.
    let is_complete = attribute.branch_type & (BRANCH_ANY | BRANCH_CALL_STACK) == BRANCH_ANY
        || attribute.branch_type & BRANCH_SOME_KINDS == 0;
    let stack = match attribute.has(SAMPLE_BRANCH_STACK) && is_complete {
        true => branch_stack(attribute, body)?,
        false => BranchStack::default(),
    };
    Ok(Some(Event::Sample {
        kind: attribute.kind,
        pid,
        ip,
        stack,
    }))
}

/// `body` starts after the thread id.
fn branch_stack(attribute: Attribute, mut body: Cursor<'_>) -> Result<BranchStack<'_>> {
    body.take(attribute.bytes(
        SAMPLE_TIME | SAMPLE_ADDR | SAMPLE_ID | SAMPLE_STREAM_ID | SAMPLE_CPU | SAMPLE_PERIOD,
    ))?;
    if attribute.has(SAMPLE_READ) {
        let bytes = |fields: u64| 8 * u64::from((attribute.read_format & fields).count_ones());
        let values = if attribute.read_format & READ_GROUP == 0 {
            1
        } else {
            body.u64()?
        };
        body.take(bytes(READ_TIMES))?;
        body.take(values.saturating_mul(8 + bytes(READ_EXTRAS)))?;
    }
    if attribute.has(SAMPLE_CALLCHAIN) {
        let frames = body.u64()?;
        body.take(frames.saturating_mul(8))?;
    }
    if attribute.has(SAMPLE_RAW) {
        let size = body.u32()?;
        body.take(size.into())?;
    }
    let entries = body.u64()?;
    if attribute.branch_type & BRANCH_HW_INDEX != 0 {
        body.u64()?;
    }
    Ok(BranchStack(
        body.take(entries.saturating_mul(BRANCH_ENTRY_BYTES))?.0,
    ))
}
