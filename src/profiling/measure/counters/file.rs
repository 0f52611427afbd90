//! The counts file. All numbers are little-endian, and addresses count from the lowest one that
//! the binary loads.
//!
//! ```text
//! header     "restitch counts\n", then u32s: the version, functions, counters and call slots;
//!            then 16 bytes each: a hash of the binary's code, and a hash of the next three parts
//! directory  for each function, u32s: its entry, its first counter, a checksum of its network, and
//!            where its choice starts
//! choices    a u32 size; then for each function, a bit for each arc: whether it has a counter;
//!            then, from a new byte and only if there are any, one for whether it has a witness
//! saved survey      a u32 size; then what the survey of the binary showed
//! other path a page of its own: if `RESTITCH_COUNTS` led here, the file that runs add to without it
//! lanes      each on pages of its own: the u64 counters; then, at a multiple of 16, the call slots
//! ```
//!
//! Version 2 has no witnesses and no page for the other path.
//!
//! What precedes that page, the *preamble*, is written just once. A process maps one lane, which
//! no other running process has, so the file holds the sum of its lanes. A call slot is a u32 site,
//! a u32 target and a u64 count; the last slot counts the calls that found no free one.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use object::pod::{self, Pod};
use object::{LittleEndian, U32, U64};

use crate::base::error::{Error, Result};
use crate::base::ids::Addr;
use crate::format::elf::{Elf, LE, PAGE};
use crate::profiling::measure::model::Counters;
use crate::recover::Program;
use crate::x86::probe::COUNTER_SIZE;

const MAGIC: &[u8; 16] = b"restitch counts\n";
const VERSION: u32 = 3;
const OLDEST_VERSION: u32 = 2;
pub(crate) const PATH_MAX: usize = 4096;
const HEADER_SIZE: usize = 64;
pub(crate) const CALL_SLOT_SIZE: u64 = 16;

type Word = U32<LittleEndian>;
type Counter = U64<LittleEndian>;
type Hash = [u8; 16];

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) offset: u32,
    pub(crate) first_counter: u32,
    pub(crate) checksum: u32,
    pub(crate) first_choice: u32,
}

/// The functions that have counters.
#[derive(Default)]
pub(crate) struct Directory {
    pub(crate) entries: Vec<Entry>,
    pub(crate) choices: Vec<u8>,
}

impl Directory {
    pub(crate) fn append(&mut self, other: Self) {
        let shifted = |entry: Entry| Entry {
            first_choice: entry.first_choice + self.choices.len() as u32,
            ..entry
        };
        self.entries.extend(other.entries.into_iter().map(shifted));
        self.choices.extend(other.choices);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LaneShape {
    pub(crate) counters: u32,
    pub(crate) call_slots: u32,
}

impl LaneShape {
    pub(crate) fn calls_offset(self) -> u64 {
        (u64::from(self.counters) * COUNTER_SIZE).next_multiple_of(CALL_SLOT_SIZE)
    }

    pub(crate) fn size(self) -> u64 {
        (self.calls_offset() + u64::from(self.call_slots) * CALL_SLOT_SIZE).next_multiple_of(PAGE)
    }
}

/// The address that the file's addresses count from.
pub(crate) fn origin(binary: &Elf<'_>) -> Addr {
    binary.loads().first().map_or(Addr(0), |load| load.address)
}

/// Its offset, behind a preamble of this size.
pub(crate) fn first_lane(preamble_size: u64) -> u64 {
    preamble_size.next_multiple_of(PAGE) + PATH_MAX as u64
}

pub(crate) fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

pub(crate) fn preamble(program: &Program<'_>, directory: &Directory, shape: LaneShape) -> Vec<u8> {
    let mut contents: Vec<u8> = (directory.entries.iter())
        .flat_map(|it| [it.offset, it.first_counter, it.checksum, it.first_choice])
        .flat_map(u32::to_le_bytes)
        .collect();
    for part in [&directory.choices, &program.saved_survey()] {
        contents.extend((part.len() as u32).to_le_bytes());
        contents.extend(part);
    }
    let numbers = [
        VERSION,
        directory.entries.len() as u32,
        shape.counters,
        shape.call_slots,
    ];
    [
        &MAGIC[..],
        numbers.map(u32::to_le_bytes).as_flattened(),
        &hash_code(program.image.file),
        &shorten(blake3::hash(&contents)),
        &contents,
    ]
    .concat()
}

/// Whether a program with this preamble would add to a file that starts with these bytes.
pub(crate) fn can_add_to(preamble: &[u8], file: &[u8]) -> bool {
    preamble.starts_with(&file[..file.len().min(HEADER_SIZE)])
}

/// Only code counts, so the hash outlives changes to debug information.
fn hash_code(binary: &Elf<'_>) -> Hash {
    let mut hasher = blake3::Hasher::new();
    for section in binary.sections.iter().filter(|section| section.is_code()) {
        hasher.update(&section.span.start.0.to_le_bytes());
        hasher.update_rayon(section.bytes);
    }
    shorten(hasher.finalize())
}

fn shorten(hash: blake3::Hash) -> Hash {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

pub(crate) struct CountsFile<'a> {
    name: Arc<str>,
    code_hash: Hash,
    directory: &'a [[Word; 4]],
    choices: &'a [u8],
    pub(crate) saved_survey: &'a [u8],
    /// Empty if no run was sent here by `RESTITCH_COUNTS`.
    pub(crate) other_path: &'a Path,
    shape: LaneShape,
    lanes: &'a [u8],
}

impl<'a> CountsFile<'a> {
    /// Checks that the file, called `name`, is whole.
    pub(crate) fn parse(bytes: &'a [u8], name: &str) -> Result<Self> {
        let cut_short = || Error::Malformed(format!("{name} is cut short"));
        let mut rest = bytes.get(MAGIC.len()..).unwrap_or_default();
        let numbers: [Word; 4] = take(&mut rest, 1).ok_or_else(cut_short)?[0];
        let [version, functions, counters, call_slots] = numbers.map(|word| word.get(LE));
        if !(OLDEST_VERSION..=VERSION).contains(&version) {
            return Err(Error::Unsupported(format!(
                "{name} is a counts file of version {version}, and this restitch reads versions \
                 {OLDEST_VERSION} to {VERSION}; instrument the binary again"
            )));
        }
        let hashes: &[Hash] = take(&mut rest, 2).ok_or_else(cut_short)?;
        let contents = rest;
        let directory: &[[Word; 4]] = take(&mut rest, functions as usize).ok_or_else(cut_short)?;
        let choices = take_sized(&mut rest).ok_or_else(cut_short)?;
        let saved_survey = take_sized(&mut rest).ok_or_else(cut_short)?;
        let ascends_to = |field: usize, end| {
            let starts = directory.iter().map(|entry| entry[field].get(LE));
            starts.chain([end]).is_sorted()
        };
        if hashes[1] != shorten(blake3::hash(&contents[..contents.len() - rest.len()]))
            || !ascends_to(1, counters)
            || !ascends_to(3, choices.len() as u32)
            || call_slots == 0
        {
            return Err(Error::Malformed(format!("{name} has a damaged preamble")));
        }
        let next_page = (bytes.len() - rest.len()).next_multiple_of(PAGE as usize);
        let first_lane = next_page + if version == 2 { 0 } else { PATH_MAX };
        let other_path = bytes.get(next_page..first_lane).unwrap_or_default();
        let other_path = other_path.split(|&byte| byte == 0).next();
        let file = Self {
            name: name.into(),
            code_hash: hashes[0],
            directory,
            choices,
            saved_survey,
            other_path: OsStr::from_bytes(other_path.unwrap_or_default()).as_ref(),
            shape: LaneShape {
                counters,
                call_slots,
            },
            lanes: bytes.get(first_lane..).unwrap_or_default(),
        };
        if file.lanes.is_empty() {
            return Err(Error::Mismatch(format!(
                "{name} holds no run, as when its disk was full; make room and run the \
                 instrumented file again"
            )));
        }
        // A file ends with a whole lane, so the next one's header would be read as counters.
        let mut lanes = file.lanes.chunks(file.shape.size() as usize);
        if lanes.any(recognises) {
            return Err(Error::Malformed(format!(
                "{name} is several counts files joined into one; name each of them instead"
            )));
        }
        // Part of a later lane is no damage: a process may be adding that lane right now.
        match (file.lanes.len() as u64) < file.shape.size() {
            true => Err(cut_short()),
            false => Ok(file),
        }
    }

    /// Checks that it was made by a run of `binary`.
    pub(super) fn check_origin(&self, binary: &Elf<'_>) -> Result<()> {
        if self.code_hash != hash_code(binary) {
            return Err(Error::Mismatch(format!(
                "{} holds the counts of another binary, or of another build of this one; name the \
                 very file that was given to `restitch instrument`",
                self.name
            )));
        }
        Ok(())
    }

    pub(crate) fn is_of_same_build(&self, other: &CountsFile<'_>) -> bool {
        self.code_hash == other.code_hash
    }

    fn lanes(&self) -> impl Iterator<Item = &'a [u8]> {
        self.lanes.chunks_exact(self.shape.size() as usize)
    }

    pub(super) fn functions(&self) -> usize {
        self.directory.len()
    }

    /// A function's entry, and its counters summed over the lanes, if it ran.
    pub(super) fn function(&self, index: usize) -> Option<(u32, Counters)> {
        let [offset, first_counter, checksum, first_choice] =
            self.directory[index].map(|word| word.get(LE));
        let next = self.directory.get(index + 1);
        let end = next.map_or(self.shape.counters, |next| next[1].get(LE));
        let mut sums = Vec::new();
        for mut lane in self.lanes() {
            let counters: &[Counter] = &take(&mut lane, end as usize)?[first_counter as usize..];
            if counters.iter().any(|counter| counter.get(LE) != 0) {
                sums.resize(counters.len(), 0u64);
                for (sum, counter) in sums.iter_mut().zip(counters) {
                    *sum = sum.saturating_add(counter.get(LE));
                }
            }
        }
        if sums.is_empty() {
            return None;
        }
        let choice_end = next.map_or(self.choices.len(), |next| next[3].get(LE) as usize);
        let counters = Counters {
            values: sums,
            choice: self.choices[first_choice as usize..choice_end].into(),
            checksum,
            file: self.name.clone(),
        };
        Some((offset, counters))
    }

    /// The site, target and count of indirect calls. Site 0 stands for those that found no slot.
    pub(super) fn calls(&self) -> impl Iterator<Item = (u32, u32, u64)> {
        let slots = |lane: &'a [u8]| {
            let mut slots = &lane[self.shape.calls_offset() as usize..];
            take::<[Counter; 2]>(&mut slots, self.shape.call_slots as usize).unwrap_or_default()
        };
        (self.lanes().flat_map(slots))
            .map(|slot| slot.map(|word| word.get(LE)))
            .filter(|&[_, count]| count > 0)
            .map(|[key, count]| (key as u32, (key >> 32) as u32, count))
    }
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size: Word = take(bytes, 1)?[0];
    take(bytes, size.get(LE) as usize)
}

fn take<'a, T: Pod>(bytes: &mut &'a [u8], count: usize) -> Option<&'a [T]> {
    let (items, rest) = pod::slice_from_bytes(bytes, count).ok()?;
    *bytes = rest;
    Some(items)
}
