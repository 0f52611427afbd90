//! Dynamic symbols that were added for `dladdr`: every search by name must find what it found.

use object::elf;

use super::changes::Changes;
use super::displaced::is_per_symbol;
use super::layout::{Files, stored_sections};
use super::mismatch::{Check, Mismatch};
use crate::base::ids::{Addr, Span};
use crate::format::elf::hash_tables::HashTable;
use crate::format::elf::symbols::Symbol;
use crate::format::elf::{Elf, Section};

/// `after` starts with the symbols of `before`, which are compared elsewhere.
pub(super) fn check(
    files: &Files<'_>,
    (before, after): (&[Symbol<'_>], &[Symbol<'_>]),
    changes: &Changes,
) -> Check {
    for added in &after[before.len()..] {
        if !is_code(files.output, added.span()) {
            let what = "a new dynamic symbol names something other than code";
            return Err(Mismatch::in_output(added.address, what));
        }
    }
    // A table that has grown may lie across the padding between two old ones.
    for table in stored_sections(files.input).filter(|it| is_per_symbol(it)) {
        let starts = stored_sections(files.input).map(|it| it.span.start);
        let next = starts.filter(|&it| it >= table.span.end).min();
        let padding = Span::new(table.span.end, next.unwrap_or(table.span.end));
        if padding.size() < 8 {
            changes.explain(padding);
        }
    }
    for tag in [elf::DT_HASH, elf::DT_GNU_HASH] {
        let Some(address) = files.input.dynamic_value(tag).map(Addr) else {
            continue;
        };
        let is_meant = |it: &&Section<'_>| (it.kind == elf::SHT_HASH) == (tag == elf::DT_HASH);
        let old = table_at(files.input, address).filter(is_meant);
        let new = table_at(files.output, files.place_of(address)).filter(is_meant);
        let tables = old.zip(new).and_then(|(old, new)| {
            let old = HashTable::read(old, before.len())?;
            Some((old, HashTable::read(new, after.len())?))
        });
        match old.zip(tables) {
            Some((section, (old, new))) if find_alike(&old, &new, after) => {
                changes.explain(section.span);
            }
            _ => {
                let what = "a hash table no longer leads each name to the symbols that it did";
                return Err(Mismatch::in_output(files.place_of(address), what));
            }
        }
    }
    Ok(())
}

fn is_code(file: &Elf<'_>, span: Span) -> bool {
    (file.load_holding(span)).is_some_and(|it| it.flags.contains(elf::PF_X))
}

fn table_at<'a>(file: &'a Elf<'a>, address: Addr) -> Option<&'a Section<'a>> {
    (file.sections.iter()).find(|it| HashTable::is_section(it) && it.span.start == address)
}

/// A search meets only the symbols in the bucket of its name, so those in another do not count.
fn find_alike(old: &HashTable<'_>, new: &HashTable<'_>, symbols: &[Symbol<'_>]) -> bool {
    let hashes = Vec::from_iter(symbols.iter().map(|it| new.hash(it.name)));
    let is_kept = |bucket: usize| {
        let found = |mut chain: Vec<usize>| {
            chain.retain(|&symbol| new.bucket_of(hashes[symbol]) == bucket);
            chain
        };
        let before = old.chain(bucket % old.buckets.len()).map(found);
        before.is_some() && before == new.chain(bucket).map(found)
    };
    old.filter == new.filter
        && (old.filter.is_none() || new.words.starts_with(&old.words))
        && new.buckets.len().is_multiple_of(old.buckets.len())
        && (0..new.buckets.len()).all(is_kept)
}
