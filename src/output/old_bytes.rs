//! What the output keeps of the input's loaded bytes, with its patches and a new build id.

use super::headroom::Headroom;
use super::overlay::Overlay;
use super::{Contents, loaded_size};
use crate::elf::{Elf, Segment, claims};
use crate::error::{Error, Result};
use crate::ids::{Addr, FileOffset, Span};
use crate::redirect::Redirects;

/// The input up to its last loaded byte, to be changed by address.
pub(super) struct OldBytes<'a, 'room> {
    file: &'a Elf<'a>,
    pub(super) bytes: &'a [u8],
    headroom: &'room Headroom,
    pub(super) overlay: Overlay,
}

impl<'a, 'room> OldBytes<'a, 'room> {
    pub(super) fn patched(contents: &Contents<'a, 'a>, headroom: &'room Headroom) -> Result<Self> {
        let file = contents.program.image.file;
        let mut old = Self {
            file,
            bytes: &file.data[..loaded_size(file) as usize],
            headroom,
            overlay: Overlay::default(),
        };
        for (address, displacement) in contents.redirects.calls.iter().flatten() {
            old.write(*address, displacement)?;
        }
        for patch in &contents.redirects.patches {
            old.write(patch.address, &patch.bytes)?;
        }
        let unwinding = contents.unwinding;
        if unwinding.extends_old_frames {
            old.write(Addr(unwinding.frames.address.0), &unwinding.frames.bytes)?;
        }
        old.renew_build_id(contents);
        old.erase(contents.dropped);
        Ok(old)
    }

    /// `patchelf` adds segments behind the sections that are not loaded, so those may lie among
    /// the bytes that are kept.
    fn erase(&mut self, sections: &[usize]) {
        for section in sections.iter().map(|&index| &self.file.sections[index]) {
            let (start, size) = (section.offset, section.bytes.len());
            let overlaps =
                |it: &Segment| start < it.offset + it.file_size && it.offset < start + size as u64;
            if start.0 as usize + size <= self.bytes.len()
                && !self.file.loads().iter().any(overlaps)
            {
                self.overlay
                    .write(self.headroom.place(start), &vec![0; size]);
            }
        }
    }

    fn offset_of(&self, span: Span) -> Result<FileOffset> {
        let offset = self.file.offset_of(span);
        offset.ok_or_else(|| Error::Malformed(format!("nothing is stored at {}", span.start)))
    }

    pub(super) fn read(&self, span: Span) -> Result<Vec<u8>> {
        let offset = self.offset_of(span)?;
        let mut bytes = self.bytes[offset.0 as usize..][..span.size() as usize].to_vec();
        self.overlay.apply(self.headroom.place(offset), &mut bytes);
        Ok(bytes)
    }

    pub(super) fn write(&mut self, address: Addr, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let offset = self.offset_of(Span::sized(address, bytes.len() as u64))?;
            self.overlay.write(self.headroom.place(offset), bytes);
        }
        Ok(())
    }

    fn renew_build_id(&mut self, contents: &Contents<'_, '_>) {
        let Some((old, new)) =
            self.file
                .build_id()
                .zip(new_build_id(self.file, contents.text, contents.redirects))
        else {
            return;
        };
        let offset = old.as_ptr().addr() - self.file.data.as_ptr().addr();
        if offset + new.len() <= self.bytes.len() {
            self.overlay
                .write(self.headroom.place(FileOffset(offset as u64)), &new);
        }
    }
}

/// The output's build id, if the input has one. Debug information has no part in it.
fn new_build_id(file: &Elf<'_>, text: &[u8], redirects: &Redirects) -> Option<Vec<u8>> {
    let mut id = file.build_id()?.to_vec();
    let mut hasher = blake3::Hasher::new();
    hasher
        .update(&id)
        .update_rayon(text)
        .update(&claims::write(&redirects.claims));
    hasher.finalize_xof().fill(&mut id);
    Some(id)
}
