//! The ledger of loaded bytes that differ. Each check strikes off those that it has proved right.

use rayon::prelude::*;

use super::address_set::AddressSet;
use super::layout::{Files, kept_loads, stored_sections};
use super::mismatch::{Check, Pair};
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::{Elf, Segment};

const BYTES_PER_TASK: usize = 1 << 18;

/// By the input's addresses: a displaced section is compared with its copy.
pub(super) struct Changes(AddressSet);

impl Changes {
    pub(super) fn find(files: &Files<'_>) -> Self {
        let loads = files.input.loads().iter().map(Segment::stored);
        let changes = Self(AddressSet::new(loads));
        for span in kept_loads(files.input, files.left_out)
            .iter()
            .map(Segment::stored)
        {
            changes.compare(files.input, span, files.output.bytes(span));
        }
        // `Files::check` has seen to these.
        changes.explain(files.headers);
        for &(span, place) in &files.displaced {
            changes.explain(span);
            changes.explain(Span::sized(place, span.size()));
        }
        for &(span, _) in &files.displaced {
            changes.compare(files.input, span, files.after(span));
        }
        if let Some((place, id)) = files.input.build_id_address().zip(files.input.build_id()) {
            changes.explain(Span::sized(place, id.len() as u64));
        }
        changes
    }

    fn compare(&self, input: &Elf<'_>, span: Span, after: Option<&[u8]>) {
        let (Some(before), Some(after)) = (input.bytes(span), after) else {
            return self.0.insert(span);
        };
        let tasks = before.par_chunks(BYTES_PER_TASK);
        let tasks = tasks.zip(after.par_chunks(BYTES_PER_TASK)).enumerate();
        tasks.for_each(|(task, (before, after))| {
            let start = span.start + (task * BYTES_PER_TASK) as u64;
            let lines = std::iter::zip(before.chunks(32), after.chunks(32)).zip((0..).step_by(32));
            let mut differing = Vec::new();
            for ((old, new), line) in lines.filter(|((old, new), _)| old != new) {
                let bytes = std::iter::zip(old, new).zip(line..);
                let unlike = bytes.filter(|((old, new), _)| old != new);
                differing.extend(unlike.map(|(_, offset)| start + offset));
            }
            self.0.extend(&differing);
        });
    }

    pub(super) fn explain(&self, span: Span) {
        self.0.remove(span);
    }

    /// Sorted.
    pub(super) fn unexplained(&self) -> Vec<Span> {
        self.0.present()
    }

    pub(super) fn check_all_explained(&self, files: &Files<'_>) -> Check {
        let mut sections: Vec<_> = stored_sections(files.input).collect();
        sections.sort_by_key(|section| section.span);
        let runs = self.0.present().into_iter();
        for address in runs.flat_map(|run| run.start.0..run.end.0).map(Addr) {
            let section = find_containing(&sections, address, |section| section.span);
            let span = Span::sized(address, 1);
            let first = |bytes: Option<&[u8]>| bytes.map_or(0, |bytes| bytes[0]);
            let (old, new) = (first(files.input.bytes(span)), first(files.after(span)));
            let place = match section {
                Some(index) => format!("in {}", sections[index].name.escape_ascii()),
                // `strip` fills the gaps with zeros.
                None if new == 0 => continue,
                None => "between sections".to_owned(),
            };
            return Err(Pair::new(address, files.place_of(address)).mismatch(format!(
                "a byte {place} changed from {old:#04x} to {new:#04x}, and nothing accounts for it"
            )));
        }
        Ok(())
    }
}
