//! Writes a profile as version 1, in the strict form that clang accepts.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};

use rayon::prelude::*;

use super::extension::{FILE_KINDS, FUNCTION_KINDS, Kind};
use super::text::Text;
use super::{Counts, FunctionProfile, Profile, order};

/// A batch at a time, so that a large profile is never in memory twice.
const ENTRIES_PER_BATCH: usize = 1024;
const ENTRIES_PER_TASK: usize = 32;

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (heading, entries) = self.heading_and_entries();
        f.write_str(&heading)?;
        let mut texts = entries.chunks(ENTRIES_PER_BATCH).flat_map(texts);
        texts.try_for_each(|text| f.write_str(&text))
    }
}

impl Profile {
    /// The same text as `Display` gives. Each batch is written while the next is made.
    pub(crate) fn write_to(&self, out: &mut (dyn Write + Send)) -> io::Result<()> {
        let (heading, entries) = self.heading_and_entries();
        let mut ready = vec![heading];
        for batch in entries.chunks(ENTRIES_PER_BATCH).chain([&[][..]]) {
            let write = || (ready.iter()).try_for_each(|text| out.write_all(text.as_bytes()));
            let (written, next) = rayon::join(write, || texts(batch));
            written?;
            ready = next;
        }
        Ok(())
    }

    fn heading_and_entries(&self) -> (String, Vec<&FunctionProfile>) {
        let mut text = Text::with_capacity(0);
        write_extensions(text.word("v1\n"), FILE_KINDS, self);
        let entries = order::by_name(&self.functions, &mut text);
        (text.into_string(), entries)
    }
}

fn texts(entries: &[&FunctionProfile]) -> Vec<String> {
    let text = |entries: &[&FunctionProfile]| {
        let blocks: usize = entries.iter().map(|entry| entry.blocks.len() + 4).sum();
        let mut text = Text::with_capacity(32 * blocks);
        (entries.iter()).for_each(|entry| write_entry(&mut text, entry));
        text.into_string()
    };
    let tasks = entries.par_chunks(ENTRIES_PER_TASK).with_max_len(1);
    tasks.map(text).collect()
}

fn write_entry(text: &mut Text, entry: &FunctionProfile) {
    write_line(text, b'm', &entry.unit, |text, unit| text.word(unit));
    write_line(text, b'u', entry.guid, |text, guid| text.hash(guid));
    write_line(text, b'f', &entry.names, |text, name| text.word(name));
    for path in &entry.paths {
        write_line(text, b'p', path, |text, &id| text.id(id));
    }
    for cluster in &entry.clusters {
        write_line(text, b'c', cluster, |text, &id| text.copy_id(id));
    }
    write_counts(text, entry);
    write_line(text, b'h', &entry.hashes, |text, (&id, &hash)| {
        text.id(id).mark(b':').hash(hash)
    });
    for target in &entry.prefetch_targets {
        text.word(&format!("t {target}\n"));
    }
    for (site, function, target) in &entry.prefetches {
        text.word(&format!("i {site} {function},{target}\n"));
    }
    write_extensions(text, FUNCTION_KINDS, entry);
}

/// Writes nothing when there are no fields: clang refuses most bare specifiers.
fn write_line<T>(
    text: &mut Text,
    specifier: u8,
    fields: impl IntoIterator<Item = T>,
    mut write_field: impl FnMut(&mut Text, T) -> &mut Text,
) {
    let mut fields = fields.into_iter().peekable();
    if fields.peek().is_some() {
        text.mark(specifier);
        for field in fields {
            write_field(text.mark(b' '), field);
        }
        text.mark(b'\n');
    }
}

fn write_counts(text: &mut Text, entry: &FunctionProfile) {
    // The format cannot give an edge without a count for its source, so the outflow stands in.
    let mut blocks = Cow::Borrowed(&entry.block_counts);
    let outflows = entry.edge_counts.iter().map(|((from, _), n)| (from, n));
    let mut sources = entry.block_counts.iter().map(|(block, _)| block).peekable();
    let uncounted = outflows.filter(|(from, _)| {
        while sources.next_if(|block| block < from).is_some() {}
        sources.peek() != Some(from)
    });
    if let uncounted @ [_, ..] = &Vec::from_iter(uncounted)[..] {
        let all = entry.block_counts.iter().chain(uncounted.iter().copied());
        blocks = Cow::Owned(Counts::summed(all));
    }
    let mut edges = entry.edge_counts.iter().peekable();
    write_line(text, b'g', blocks.iter(), |text, (block, count)| {
        text.copy_id(block).mark(b':').count(count);
        while let Some(((_, to), count)) = edges.next_if(|((from, _), _)| *from == block) {
            text.mark(b',').copy_id(to).mark(b':').count(count);
        }
        text
    });
}

fn write_extensions<T>(text: &mut Text, kinds: &[Kind<T>], subject: &T) {
    for kind in kinds {
        for fields in (kind.write)(subject) {
            text.word(kind.tag).mark(b' ').word(&fields).mark(b'\n');
        }
    }
}
