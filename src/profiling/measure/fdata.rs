//! Reads BOLT's `.fdata`, a text file that names places by symbol and hexadecimal offset.
//!
//! ```text
//! 1 main 12 1 step/1 0 0 10     from main+0x12 to step+0, 0 times mispredicted, 10 times taken
//! ```
//!
//! After a first line `no_lbr`, each line is a place and its samples: `1 main 12 10`. A place of
//! kind 0 is outside the binary. A local symbol is `NAME/K` or `NAME/FILE/K`, where K counts the
//! symbols of that name (in that file) from 1, by address. Edges that fall through are listed too.
//! A space or a backslash in a name has a backslash before it.

use object::elf;
use rustc_hash::FxHashMap;

use super::recording::{Recording, tally};
use crate::base::error::{Error, Result};
use crate::base::ids::{Addr, Span};
use crate::format::elf::symbols::Symbol;

/// How much of a wrong line a message shows.
const EXCERPT_CHARS: usize = 80;

pub(super) fn recognises(text: &str) -> bool {
    matches!(
        text.split_whitespace().next(),
        Some("0" | "1" | "2" | "3" | "4" | "5" | "no_lbr" | "boltedcollection")
    )
}

pub(super) fn read(text: &str, name: &str, symbols: &[Symbol]) -> Result<Recording> {
    let mut reader = Reader {
        spans: spans_by_name(symbols),
        has_branches: true,
        recording: Recording::default(),
    };
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let mut fields = Vec::new();
    for (line, number) in lines.zip(1..) {
        fields.clear();
        fields.extend(split_fields(line));
        match fields[..] {
            [] => {}
            ["no_lbr", ..] => reader.has_branches = false,
            ["boltedcollection", ..] => {
                return Err(Error::Mismatch(format!(
                    "{name} was recorded from a binary that BOLT had rewritten; record the original"
                )));
            }
            _ => reader.line(&fields).ok_or_else(|| {
                let form = match reader.has_branches {
                    true => "KIND NAME OFFSET KIND NAME OFFSET MISPREDICTED COUNT",
                    false => "KIND NAME OFFSET COUNT",
                };
                let excerpt: String = line.chars().take(EXCERPT_CHARS).collect();
                Error::Malformed(format!(
                    "{name}:{number}: expected `{form}`, found {excerpt:?}"
                ))
            })?,
        }
    }
    Ok(reader.recording)
}

fn split_fields(line: &str) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    let separates = move |c: char| {
        let separates = c.is_ascii_whitespace() && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        separates
    };
    line.split(separates).filter(|field| !field.is_empty())
}

fn escaped(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    name.replace('\\', "\\\\").replace(' ', "\\ ")
}

fn spans_by_name(symbols: &[Symbol]) -> FxHashMap<String, Span> {
    let mut file = None;
    let mut functions = Vec::new();
    for symbol in symbols {
        if symbol.kind == elf::STT_FILE {
            file = Some(escaped(symbol.name));
        } else if symbol.is_defined() && symbol.kind != elf::STT_SECTION {
            functions.push((symbol, file.clone()));
        }
    }
    functions.sort_by_key(|(symbol, _)| symbol.address);
    let mut spans = FxHashMap::default();
    let mut repeats = FxHashMap::<String, u32>::default();
    for (symbol, file) in functions {
        let name = escaped(symbol.name);
        if symbol.binding != elf::STB_LOCAL {
            spans.insert(name, symbol.span());
            continue;
        }
        for stem in file
            .map(|file| format!("{name}/{file}"))
            .into_iter()
            .chain([name])
        {
            let number = repeats.entry(stem.clone()).or_default();
            *number += 1;
            spans.insert(format!("{stem}/{number}"), symbol.span());
        }
    }
    spans
}

#[derive(Clone, Copy)]
enum Place {
    At(Addr),
    Outside,
    /// Meant to be in the binary, which has no such symbol or offset.
    Unknown,
}

struct Reader {
    spans: FxHashMap<String, Span>,
    has_branches: bool,
    recording: Recording,
}

impl Reader {
    /// `None` if the line is malformed.
    fn line(&mut self, fields: &[&str]) -> Option<()> {
        let (count, places) = fields.split_last()?;
        let count: u64 = count.parse().ok()?;
        let (from, to) = match places {
            [kind, ..] if matches!(*kind, "3" | "4" | "5") => return Some(()), // A memory event.
            [_, _, _] if !self.has_branches => (Place::Outside, self.place(places)?),
            [_, _, _, _, _, _, mispredicted] if self.has_branches => {
                mispredicted.parse::<u64>().ok()?;
                (self.place(&places[..3])?, self.place(&places[3..6])?)
            }
            _ => return None,
        };
        let recording = &mut self.recording;
        match (from, to) {
            (Place::Unknown, _) | (_, Place::Unknown) => {
                recording.misplaced = recording.misplaced.saturating_add(count);
            }
            (_, Place::Outside) => {}
            (_, Place::At(to)) if !self.has_branches => tally(&mut recording.samples, to, count),
            (Place::At(from), Place::At(to)) => {
                tally(&mut recording.branches, (Some(from), to), count)
            }
            (Place::Outside, Place::At(to)) => tally(&mut recording.branches, (None, to), count),
        }
        Some(())
    }

    fn place(&self, fields: &[&str]) -> Option<Place> {
        let [kind, name, offset] = *fields else {
            return None;
        };
        let offset = u64::from_str_radix(offset, 16).ok()?;
        // BOLT makes up names for PLT stubs and for code that has no symbol.
        let is_made_up = name.contains("@PLT") || name.starts_with("__BOLT_");
        Some(match (kind, self.spans.get(name)) {
            ("0", _) => Place::Outside,
            ("1" | "2", Some(span)) if span.is_empty() || offset < span.size() => {
                Place::At(span.start + offset)
            }
            ("1" | "2", _) if is_made_up => Place::Outside,
            ("1" | "2", _) => Place::Unknown,
            _ => return None,
        })
    }
}
