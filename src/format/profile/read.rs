//! Reads profiles of versions 0 and 1, and symbol order files.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cursor::Cursor;
use super::extension::{BLOCKS_TAGS, FILE_KINDS, FUNCTION_KINDS};
use super::line::{Line, Result, decode, lines};
use super::order::{self, ORDER_TAG};
use super::{CopyId, FunctionProfile, Profile, ProfileError, Site, gzip};
use crate::base::profile_error::{head, printable};

/// Past this many kinds of warning, the rest are only counted.
const MAX_WARNINGS: usize = 20;

pub(super) fn parse(bytes: &[u8], file_name: &str, build_id: Option<&str>) -> Result<Profile> {
    let text = decode(bytes);
    let mut reader = Reader {
        own_build_id: build_id.map(str::to_owned),
        ..Reader::default()
    };
    for line in lines(&text, file_name) {
        if line.text == "!" && reader.version != Some(Version::One) {
            let message = "a lone `!` ends a version 0 profile; any lines below it are ignored";
            reader.warn(line.number, message);
            break;
        }
        reader.line(&line)?;
    }
    if reader.skipped_blocks && !reader.is_for_own_build() {
        // A later line has named another build.
        return parse(bytes, file_name, None);
    }
    Ok(reader.finish(file_name))
}

/// Whether a file is meant as a profile with counts.
pub(crate) fn recognises(bytes: &[u8]) -> bool {
    const ENOUGH_FOR_COMMENTS: usize = 1 << 16;
    let start = decode(&bytes[..bytes.len().min(ENOUGH_FOR_COMMENTS)]);
    gzip::is_packed(bytes)
        || lines(&start, "")
            .next()
            .is_some_and(|line| line.text == "v1")
}

/// Reads a symbol order file, as linkers take it: one symbol a line.
pub(crate) fn parse_symbol_order(bytes: &[u8], file_name: &str) -> Result<Vec<String>> {
    const WHAT: &str = "one symbol on each line, in its mangled form";
    let symbols: Vec<_> = lines(&decode(bytes), file_name)
        .map(|line| match line.fields(line.text, WHAT)? {
            [symbol] if symbol.contains(char::is_control) => Err(line.expected(symbol, WHAT)),
            [symbol] => Ok(symbol.to_owned()),
        })
        .collect::<Result<_>>()?;
    if symbols.is_empty() {
        let message = format!("the file names no symbol; expected {WHAT}");
        return Err(ProfileError::new(file_name, 1, "", 0..0, &message));
    }
    Ok(symbols)
}

/// A compile unit's name as LLVM compares it: with no leading `./`.
pub(crate) fn normalise_unit(mut unit: &str) -> &str {
    while let Some(rest) = unit.strip_prefix("./") {
        unit = rest.trim_start_matches('/');
    }
    unit
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Zero,
    One,
}

#[derive(Default)]
struct Reader {
    profile: Profile,
    version: Option<Version>,
    saw_extension: bool,
    /// That of the binary which the profile is read for.
    own_build_id: Option<String>,
    skipped_blocks: bool,
    /// The addresses on `@order` lines.
    order: Vec<u64>,
    /// An `m` line that waits for its function, with its line number.
    next_unit: Option<(String, usize)>,
    /// The same for a `u` line.
    next_guid: Option<(u64, usize)>,
    /// The entry being read. It has no names while no function has started.
    function: FunctionProfile,
    clustered: FxHashSet<CopyId>,
    block_counts: Vec<(CopyId, u64)>,
    edge_counts: Vec<((CopyId, CopyId), u64)>,
    entry_lines: FxHashMap<(String, Option<String>, Option<u64>), usize>,
    /// For each message, the first line that drew it and how many more did.
    warnings: BTreeMap<String, (usize, usize)>,
}

impl Reader {
    fn line(&mut self, line: &Line) -> Result<()> {
        if line.text.starts_with('@') {
            return self.extension(line);
        }
        match self.version {
            Some(Version::Zero) => self.version_0_line(line),
            Some(Version::One) => self.version_1_line(line),
            None => self.first_line(line),
        }
    }

    fn first_line(&mut self, line: &Line) -> Result<()> {
        const WHAT: &str = "a sections profile, which starts with the line `v1` (or `v0`)";
        if let Some(number) = line.text.strip_prefix('v') {
            self.version = Some(match line.index(number.trim(), WHAT)? {
                0 => Version::Zero,
                1 => Version::One,
                _ => return Err(line.expected(line.text, WHAT)),
            });
            if self.saw_extension {
                let message = "an `@` line is above the version, so clang would ignore this file";
                self.warn(line.number, message);
            }
            return Ok(());
        }
        if line.text.starts_with('!') {
            self.version = Some(Version::Zero);
        } else if line.text.starts_with(['m', 'f', 'u']) {
            self.version = Some(Version::One);
            let message = "the first line should be `v1`; without it clang would ignore this file";
            self.warn(line.number, message);
        } else {
            return Err(line.expected(line.text, WHAT));
        }
        self.line(line)
    }

    fn version_0_line(&mut self, line: &Line) -> Result<()> {
        if let Some(ids) = line.text.strip_prefix("!!") {
            self.check_inside_function(line);
            return self.cluster(line, ids, |id| line.block_id(id).map(CopyId::from));
        }
        let Some(rest) = line.text.strip_prefix('!') else {
            let what = "`!name` or `!!ids` in a version 0 profile; version 1 starts with `v1`";
            return Err(line.expected(line.text, what));
        };
        let rest = rest.trim();
        let (names, unit) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        if !unit.is_empty() {
            const WHAT: &str = "`M=` and a file name, or nothing, after the function's names";
            let [field] = line.fields(unit, WHAT)?;
            match field.strip_prefix("M=").map(normalise_unit) {
                Some("") | None => return Err(line.expected(field, WHAT)),
                Some(unit) => self.next_unit = Some((line.name(unit)?, line.number)),
            }
        }
        self.start_function(line, names.split('/').filter(|name| !name.is_empty()))
    }

    fn version_1_line(&mut self, line: &Line) -> Result<()> {
        let (specifier, rest) = line.text.split_at(line.text.ceil_char_boundary(1));
        if matches!(specifier, "c" | "p" | "g" | "h" | "t" | "i") {
            self.check_inside_function(line);
        }
        match specifier {
            "m" => self.unit(line, rest),
            "f" => self.start_function(line, rest.split_whitespace()),
            "c" => self.cluster(line, rest, |id| line.copy_id(id)),
            "p" => self.path(line, rest),
            "g" => self.counts(line, rest),
            "h" => self.hashes(line, rest),
            "u" => {
                self.drop_unused_guid();
                let [guid] = line.fields(rest, "one GUID in hexadecimal")?;
                self.next_guid = Some((line.hash(guid)?, line.number));
                Ok(())
            }
            "t" => {
                let field = rest.split_whitespace().next().unwrap_or(rest);
                let target = site(line, line.parts(field, b',', "`block,call`")?)?;
                self.function.prefetch_targets.insert(target);
                Ok(())
            }
            "i" => {
                let [from, to] = line.fields(rest, "`block,call function,block,call`")?;
                let from = site(line, line.parts(from, b',', "`block,call`")?)?;
                let [name, block, call] = line.parts(to, b',', "`function,block,call`")?;
                (self.function.prefetches).push((from, name.into(), site(line, [block, call])?));
                Ok(())
            }
            "v" => Err(line.error(line.text, "the version may be given only once, at the top")),
            _ => Err(line.expected(
                specifier,
                "a line that starts with m, f, c, p, g, h, t, i, u, @ or #",
            )),
        }
    }

    fn unit(&mut self, line: &Line, rest: &str) -> Result<()> {
        self.drop_unused_unit();
        if !rest.is_empty() {
            let [unit] = line.fields(rest, "one file name, with no spaces in it")?;
            let unit = line.name(normalise_unit(unit))?;
            self.next_unit = (!unit.is_empty()).then_some((unit, line.number));
        }
        Ok(())
    }

    fn start_function<'a>(
        &mut self,
        line: &Line,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let names: Vec<String> = names.map(|it| line.name(it)).collect::<Result<_>>()?;
        let Some(name) = names.first() else {
            return Err(line.expected(line.text, "a function's name"));
        };
        let unit = self.next_unit.take().map(|(unit, _)| unit);
        let guid = self.next_guid.take().map(|(guid, _)| guid);
        let key = (name.clone(), unit.clone(), guid);
        if let Some(earlier) = self.entry_lines.insert(key, line.number) {
            let message = format!(
                "this function already has an entry at line {earlier}; \
                 merge the two, or tell them apart with `m` lines"
            );
            return Err(line.error(line.text, &message));
        }
        self.end_function();
        self.function.names = names;
        (self.function.unit, self.function.guid) = (unit, guid);
        self.function.line = line.number;
        Ok(())
    }

    fn end_function(&mut self) {
        self.clustered = FxHashSet::default();
        let function = FunctionProfile {
            block_counts: self.block_counts.drain(..).collect(),
            edge_counts: self.edge_counts.drain(..).collect(),
            ..std::mem::take(&mut self.function)
        };
        if !function.names.is_empty() {
            self.profile.functions.push(function);
        }
    }

    fn cluster(
        &mut self,
        line: &Line,
        rest: &str,
        parse_id: impl Fn(&str) -> Result<CopyId>,
    ) -> Result<()> {
        let mut cluster = Vec::new();
        self.clustered.reserve(rest.len() / 4);
        for field in rest.split_whitespace() {
            let id = parse_id(field)?;
            if !self.clustered.insert(id) {
                let message = format!("block {id} is already in a cluster of this function");
                return Err(line.error(field, &message));
            }
            cluster.push(id);
        }
        if cluster.is_empty() {
            return Err(line.expected(line.text, "at least one block id"));
        }
        self.function.clusters.push(cluster);
        Ok(())
    }

    fn path(&mut self, line: &Line, rest: &str) -> Result<()> {
        let mut path = Vec::new();
        let mut cloned = FxHashSet::default();
        for field in rest.split_whitespace() {
            let id = line.block_id(field)?;
            if !path.is_empty() && !cloned.insert(id) {
                return Err(line.error(field, &format!("one path cannot clone block {id} twice")));
            }
            path.push(id);
        }
        if path.is_empty() {
            return Err(line.expected(line.text, "at least one block id"));
        }
        self.function.paths.push(path);
        Ok(())
    }

    fn counts(&mut self, line: &Line, rest: &str) -> Result<()> {
        const WHAT: &str = "`block:count`, then `,successor:count` for each edge, with no spaces";
        let mut fields = Cursor::new(rest);
        while fields.next_field() {
            let mut source = None;
            while source.is_none() || fields.skip(b',') {
                let (id, count) = match fields.plain_pair(10) {
                    Some((id, count)) => (id.into(), count),
                    None => {
                        let [id, count] = line.parts(fields.part(), b':', WHAT)?;
                        (line.copy_id(id)?, line.count(count)?)
                    }
                };
                match source {
                    Some(from) => self.edge_counts.push(((from, id), count)),
                    None => self.block_counts.push((id, count)),
                };
                source.get_or_insert(id);
            }
        }
        Ok(())
    }

    fn hashes(&mut self, line: &Line, rest: &str) -> Result<()> {
        for field in rest.split_whitespace() {
            let [id, hash] = line.parts(field, b':', "`block:hash`")?;
            let id = line.block_id(id)?;
            self.function.hashes.insert(id, line.hash(hash)?);
        }
        Ok(())
    }

    fn extension(&mut self, line: &Line) -> Result<()> {
        self.saw_extension = true;
        let tag_end = line.text.find(char::is_whitespace);
        let (tag, rest) = line.text.split_at(tag_end.unwrap_or(line.text.len()));
        if tag == ORDER_TAG {
            for address in rest.split_whitespace() {
                self.order.push(line.hash(address)?);
            }
            return Ok(());
        }
        if let Some(kind) = FILE_KINDS.iter().find(|kind| kind.tag == tag) {
            return (kind.read)(&mut self.profile, line, rest);
        }
        if let Some(kind) = FUNCTION_KINDS.iter().find(|kind| kind.tag == tag) {
            self.check_inside_function(line);
            if BLOCKS_TAGS.contains(&tag) && self.is_for_own_build() {
                self.skipped_blocks = true;
                return Ok(());
            }
            return (kind.read)(&mut self.function, line, rest);
        }
        let message = format!(
            "`{}` lines are unknown to this version of restitch, and are not applied",
            head(tag)
        );
        self.warn(line.number, &message);
        Ok(())
    }

    fn is_for_own_build(&self) -> bool {
        self.own_build_id.is_some() && self.own_build_id == self.profile.build_id
    }

    fn check_inside_function(&mut self, line: &Line) {
        if self.function.names.is_empty() {
            self.warn(line.number, "a line above the first function is ignored");
        }
    }

    fn drop_unused_unit(&mut self) {
        if let Some((_, line)) = self.next_unit.take() {
            self.warn(line, "an `m` line with no `f` line of its own is ignored");
        }
    }

    fn drop_unused_guid(&mut self) {
        if let Some((_, line)) = self.next_guid.take() {
            self.warn(line, "a `u` line with no `f` line of its own is ignored");
        }
    }

    fn warn(&mut self, line: usize, message: &str) {
        self.warnings
            .entry(message.to_owned())
            .and_modify(|(_, more)| *more += 1)
            .or_insert((line, 0));
    }

    fn finish(mut self, file_name: &str) -> Profile {
        self.drop_unused_unit();
        self.drop_unused_guid();
        self.end_function();
        order::restore(&mut self.profile.functions, &self.order);
        let mut warnings: Vec<_> = self.warnings.into_iter().collect();
        warnings.sort_by_key(|&(_, (line, _))| line);
        let shown = &mut self.profile.warnings;
        for (message, (line, more)) in warnings.iter().take(MAX_WARNINGS) {
            shown.push(printable(&match more {
                0 => format!("{file_name}:{line}: {message}"),
                _ => format!("{file_name}:{line} and {more} more: {message}"),
            }));
        }
        if warnings.len() > MAX_WARNINGS {
            let hidden = warnings.len() - MAX_WARNINGS;
            shown.push(printable(&format!("{file_name}: {hidden} more warnings")));
        }
        self.profile
    }
}

fn site(line: &Line, [block, call]: [&str; 2]) -> Result<Site> {
    Ok(Site {
        copy: line.copy_id(block)?,
        calls: line.index(call, "the number of a call in the block")?,
    })
}
