//! Writes a profile as version 1, in the strict form that clang accepts.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter};

use rayon::prelude::*;

use super::extension::{FILE_KINDS, FUNCTION_KINDS, Kind};
use super::{FunctionProfile, Profile};

const ENTRIES_PER_BATCH: usize = 1024;

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "v1")?;
        write_extensions(f, FILE_KINDS, self)?;
        // A batch at a time, so that a large profile is never in memory twice.
        for batch in self.functions.chunks(ENTRIES_PER_BATCH) {
            let texts: Vec<String> = batch.par_iter().map(ToString::to_string).collect();
            texts.iter().try_for_each(|text| f.write_str(text))?;
        }
        Ok(())
    }
}

impl Display for FunctionProfile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_line(f, 'm', &self.unit)?;
        write_line(f, 'f', &self.names)?;
        for path in &self.paths {
            write_line(f, 'p', path)?;
        }
        for cluster in &self.clusters {
            write_line(f, 'c', cluster)?;
        }
        write_counts(f, self)?;
        let hashes = self.hashes.iter();
        write_line(f, 'h', hashes.map(|(id, hash)| format!("{id}:{hash:x}")))?;
        write_extensions(f, FUNCTION_KINDS, self)
    }
}

/// Writes nothing when there are no fields: clang refuses most bare specifiers.
fn write_line(
    f: &mut Formatter<'_>,
    specifier: char,
    fields: impl IntoIterator<Item: Display>,
) -> fmt::Result {
    let mut fields = fields.into_iter().peekable();
    if fields.peek().is_none() {
        return Ok(());
    }
    write!(f, "{specifier}")?;
    fields.try_for_each(|field| write!(f, " {field}"))?;
    writeln!(f)
}

fn write_counts(f: &mut Formatter<'_>, function: &FunctionProfile) -> fmt::Result {
    // The format cannot give an edge without a count for its source, so the outflow stands in.
    let mut blocks = Cow::Borrowed(&function.block_counts);
    for (&(from, _), &count) in &function.edge_counts {
        if !function.block_counts.contains_key(&from) {
            let outflow = blocks.to_mut().entry(from).or_default();
            *outflow = outflow.saturating_add(count);
        }
    }
    if blocks.is_empty() {
        return Ok(());
    }
    let mut edges = function.edge_counts.iter().peekable();
    write!(f, "g")?;
    for (&block, count) in blocks.iter() {
        write!(f, " {block}:{count}")?;
        while let Some(((_, to), count)) = edges.next_if(|((from, _), _)| *from == block) {
            write!(f, ",{to}:{count}")?;
        }
    }
    writeln!(f)
}

fn write_extensions<T>(f: &mut Formatter<'_>, kinds: &[Kind<T>], subject: &T) -> fmt::Result {
    for kind in kinds {
        for fields in (kind.write)(subject) {
            writeln!(f, "{} {fields}", kind.tag)?;
        }
    }
    Ok(())
}
