//! The code that maps the counts file and counts indirect calls. `runtime.s` is its source.
//!
//! ```text
//! counters    zeroed memory, over which each process maps its lane of the counts file
//! variables   the runtime's own
//! runtime     the start of the new code
//! ```

use std::ops::Range;

use super::keeper::Ticket;
use crate::backend::emit;
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, OutAddr, Span};
use crate::format::elf::PAGE;
use crate::profiling::measure::counters::file::{self, CALL_SLOT_SIZE, LaneShape, PATH_MAX};
use crate::x86::probe::Links;

const CODE: &[u8] = include_bytes!("runtime.bin");
const VARIABLES_SIZE: u64 = 8 * PAGE;
const MAX_CALL_TRIES: u32 = 32;
const MIN_CALL_SLOTS: u32 = 1024;

/// The offsets that the code starts with. The settings follow them.
#[derive(Clone, Copy)]
enum Offset {
    Attach,
    AttachAtEntry,
    RecordCall,
    LibraryStart,
    LibraryStartEnd,
    LockPrefix,
    Depths,
}
const SETTINGS: usize = 4 * (Offset::Depths as usize + 1);

fn word_at(offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| CODE[offset + index]))
}

fn find(offset: Offset) -> usize {
    word_at(4 * offset as usize) as usize
}

pub(super) struct Runtime {
    /// What the input loads.
    pub(super) image: Span,
    pub(super) counters: OutAddr,
    pub(super) address: OutAddr,
    pub(super) is_atomic: bool,
}

/// What is known only once every function has its counters.
pub(super) struct Settings<'a> {
    pub(super) shape: LaneShape,
    pub(super) preamble: &'a [u8],
    pub(super) default_path: &'a [u8],
    /// For when `RESTITCH_COUNTS` names a folder.
    pub(super) file_name: &'a [u8],
    /// The input's `DT_INIT`.
    pub(super) old_start: Option<Addr>,
    /// The permissions of a new counts file, before the umask.
    pub(super) file_mode: u32,
    pub(super) ticket: Ticket,
    /// If so, `DT_INIT` is given the environment.
    pub(super) is_for_glibc: bool,
    /// Whether the runtime first runs right after a dynamic loader.
    pub(super) follows_loader: bool,
    pub(super) may_confine_itself: bool,
}

impl Runtime {
    /// Leaves `room` bytes for a lane, from `free` on.
    pub(super) fn place(image: Span, free: OutAddr, room: u64, is_atomic: bool) -> Self {
        Self {
            image,
            counters: free,
            address: (free + room + VARIABLES_SIZE).align_up(PAGE),
            is_atomic,
        }
    }

    /// The code, before [`Self::finish`] has filled in its settings.
    pub(super) fn code() -> &'static [u8] {
        &CODE[..find(Offset::Depths)]
    }

    /// From each of these offsets on, so many bytes lie on the stack below the return address.
    pub(super) fn depths() -> impl Iterator<Item = (u32, i32)> {
        let offsets = (find(Offset::Depths)..CODE.len()).step_by(8);
        offsets.map(|offset| (word_at(offset), word_at(offset + 4) as i32))
    }

    /// The size of a table with room for this many pairs of call site and target.
    pub(super) fn call_slots(pairs: usize) -> u32 {
        let homes = (2 * pairs as u32).next_power_of_two();
        homes.max(MIN_CALL_SLOTS) + MAX_CALL_TRIES
    }

    fn address_of(&self, offset: Offset) -> OutAddr {
        self.address + find(offset) as u64
    }

    pub(super) fn library_start(&self) -> OutAddr {
        self.address_of(Offset::LibraryStart)
    }

    /// For a function whose counters start with this one. One that `finds_stack` is the program's
    /// entry point, with an entry stub that keeps no flags.
    pub(super) fn links(&self, first_counter: u32, finds_stack: bool) -> Links {
        Links {
            is_atomic: self.is_atomic,
            image: self.image.start,
            first_counter,
            is_attached: self.address - VARIABLES_SIZE,
            attach: self.address_of(match finds_stack {
                true => Offset::AttachAtEntry,
                false => Offset::Attach,
            }),
            record_call: self.address_of(Offset::RecordCall),
        }
    }

    /// Completes the code at the start of `text`, and appends the data that it needs.
    pub(super) fn finish(&self, text: &mut Vec<u8>, settings: &Settings<'_>) -> Result<()> {
        let shape = settings.shape;
        if settings.default_path.len() >= PATH_MAX {
            return Err(Error::Unsupported(
                "the path of the counts file would be too long to open".into(),
            ));
        }
        let code_size = text.len() as u64;
        let mut append = |pieces: &[&[u8]]| -> Range<u64> {
            let start = text.len() as u64;
            text.extend(pieces.concat());
            start..text.len() as u64
        };
        let preamble = append(&[settings.preamble]);
        let preamble_size = preamble.end - preamble.start;
        let values = [
            self.image.start.unmoved() - self.address,
            self.image.size(),
            code_size,
            self.counters - self.address,
            shape.size(),
            self.counters + shape.calls_offset() - self.address,
            u64::from(shape.call_slots - MAX_CALL_TRIES - 1) * CALL_SLOT_SIZE,
            preamble.start,
            preamble_size,
            file::first_lane(preamble_size),
            append(&[settings.default_path, b"\0"]).start,
            settings.default_path.len() as u64 + 1,
            append(&[b"/", settings.file_name, b"\0"]).start,
            settings.file_mode.into(),
            append(&[&settings.ticket.address]).start,
            settings.ticket.address.len() as u64,
            settings.ticket.number,
            settings.ticket.filters,
            settings.is_for_glibc.into(),
            settings.follows_loader.into(),
            settings.may_confine_itself.into(),
        ];
        let values = values.map(u64::to_le_bytes);
        text[SETTINGS..][..size_of_val(&values)].copy_from_slice(values.as_flattened());
        if self.is_atomic {
            const LOCK: u8 = 0xf0;
            text[find(Offset::LockPrefix)] = LOCK;
        }
        if let Some(old_start) = settings.old_start {
            let jump_end = find(Offset::LibraryStartEnd);
            let distance = emit::distance(self.address + jump_end as u64, old_start.unmoved())?;
            text[jump_end - 4..jump_end].copy_from_slice(&distance.to_le_bytes());
        }
        // Probes take for granted that they reach everything.
        emit::distance(self.image.start.unmoved(), self.address + text.len() as u64).map(drop)
    }

    /// The size of the largest lane that fits.
    pub(super) fn room(&self) -> u64 {
        self.address - VARIABLES_SIZE - self.counters
    }
}
