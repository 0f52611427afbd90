//! Letting the kernel map code with huge pages, as `@align.1 huge-pages` asks.
//!
//! It can do so only where an address and its place in the file agree modulo 2 MiB. The new code
//! gets an address that does, which costs no padding. LLVM's linkers leave the old code a page or
//! two short of that, and a gap in the file makes up for it.

use object::elf;

use super::{first_free_address, text_offset};
use crate::elf::{Elf, PAGE, Segment};
use crate::ids::{FileOffset, OutAddr};

pub(super) const HUGE_PAGE: u64 = 2 << 20;
const LARGEST_GAP: u64 = 4 * PAGE;

/// Where the new code starts.
pub(crate) fn first_address_for_huge_pages(file: &Elf<'_>) -> OutAddr {
    let added = |shift| shift + Gap::before_old_code(file, shift).unwrap_or_default().size;
    // It is not yet known whether the headers of a fixed-address file will need a page.
    let most_shift = if file.is_fixed_address() { PAGE } else { 0 };
    let offset = text_offset(file, added(0).max(added(most_shift)));
    OutAddr(next_alike(first_free_address(file).0, offset.0))
}

/// The first number from `least` on that has the place of `model` in a huge page.
pub(super) fn next_alike(least: u64, model: u64) -> u64 {
    least + model.wrapping_sub(least) % HUGE_PAGE
}

/// Zeros that are put between the input's loaded bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Gap {
    /// In the input.
    pub(super) at: FileOffset,
    pub(super) size: u64,
}

impl Gap {
    /// The gap in front of the largest code segment, once `shift` bytes lie in front of the input's.
    pub(super) fn before_old_code(file: &Elf<'_>, shift: u64) -> Option<Self> {
        let loads = file.loads().iter();
        let code = loads.filter(|load| load.flags.contains(elf::PF_X) && load.file_size > 0);
        let code = code.max_by_key(|load| load.file_size)?;
        let (at, shifted) = (code.offset, code.offset.0 + shift);
        let size = next_alike(shifted, code.address.0) - shifted;
        let is_cut = |it: &Segment| it.offset < at && at - it.offset < it.file_size;
        // Where the loader chooses the address, it goes by the segments' alignments.
        let stays_aligned = |it: &Segment| it.offset < at || it.keeps_alignment(size);
        let fits = size <= LARGEST_GAP
            && size.is_multiple_of(PAGE)
            && (file.is_fixed_address() || file.loads().iter().all(stays_aligned));
        (fits && at.0 > 0 && !file.segments.iter().any(is_cut)).then_some(Self { at, size })
    }
}
