//! What the output keeps of the input's loaded bytes, with its patches and a new build id.

use super::Contents;
use super::first_page::TABLE_TAGS;
use super::headroom::Headroom;
use super::overlay::Overlay;
use super::segments::Loads;
use crate::backend::emit::BytesAt;
use crate::backend::redirect::Redirects;
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};
use crate::format::elf::{Elf, claims};

/// What the input loads, to be changed by address.
pub(super) struct OldBytes<'a, 'loads> {
    file: &'a Elf<'a>,
    loads: &'loads Loads,
    pub(super) overlay: Overlay,
}

impl<'a, 'loads> OldBytes<'a, 'loads> {
    pub(super) fn patched(contents: &Contents<'a, 'a>, loads: &'loads Loads) -> Result<Self> {
        let file = contents.program.image.file;
        let mut old = Self {
            file,
            loads,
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
        let new_id = new_build_id(file, &contents.filled.text.bytes, contents.redirects);
        if let Some((place, id)) = file.build_id_address().zip(new_id) {
            old.write(place, &id)?;
        }
        Ok(old)
    }

    fn original(&self, span: Span) -> Result<&'a [u8]> {
        let bytes = self.file.bytes(span);
        bytes.ok_or_else(|| Error::Malformed(format!("nothing is stored at {}", span.start)))
    }

    fn read(&self, span: Span) -> Result<Vec<u8>> {
        let mut bytes = self.original(span)?.to_vec();
        let offset = self.loads.offset_of(span.start.unmoved());
        self.overlay.apply(offset, &mut bytes);
        Ok(bytes)
    }

    pub(super) fn write(&mut self, address: Addr, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.original(Span::sized(address, bytes.len() as u64))?;
            let offset = self.loads.offset_of(address.unmoved());
            self.overlay.write(offset, bytes);
        }
        Ok(())
    }

    /// Points the dynamic tags at the new places of the sections that move, and returns those.
    pub(super) fn displace(&mut self, headroom: &Headroom) -> Result<Vec<BytesAt>> {
        let entries = self.file.dynamic.iter();
        for entry in entries.filter(|entry| TABLE_TAGS.iter().any(|it| it.0 == entry.tag)) {
            if let Some(moved) = headroom.moved(Addr(entry.value)) {
                self.write(entry.location, &moved.0.to_le_bytes())?;
            }
        }
        let copy = |&(span, address)| self.read(span).map(|bytes| BytesAt { address, bytes });
        headroom.moves.iter().map(copy).collect()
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
