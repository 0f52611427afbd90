//! The sections profile: LLVM's text format for basic-block layout.
//!
//! ```text
//! v1                      the version
//! m lib/io.c              the next function must come from this compile unit
//! f read_all read_alias   a function, by any of its names
//! p 1 3 4                 clone blocks 3 and 4 for the path that arrives from block 1
//! c 0 1 3.1 4.1           a cluster: blocks to lay out together; 3.1 is the first clone of 3
//! g 0:90,1:80,2:10        block 0 ran 90 times, going to block 1 80 times and to block 2 10 times
//! h 0:a4c72d6143f0000     block hashes
//! @call.1 4 memcpy 80     an extension, which LLVM skips
//! ```
//!
//! This module knows nothing of ELF: whether names and ids exist is for the planner to say.

mod counts;
mod cursor;
mod extension;
pub(crate) mod guid;
mod gzip;
mod line;
mod order;
mod packed;
mod read;
#[cfg(test)]
mod tests;
mod text;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

pub use crate::base::profile_error::ProfileError;
pub(crate) use counts::Counts;
pub(crate) use read::{normalise_unit, parse_symbol_order, recognises};

/// A block of the input: its id in the address map or, without a map, its offset in the function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

/// A block or one of its clones, written `N` or `N.K`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CopyId {
    /// The original block.
    pub block: BlockId,
    /// 0 for the original, and from 1 for its clones.
    pub copy: u32,
}

impl From<BlockId> for CopyId {
    fn from(block: BlockId) -> Self {
        Self { block, copy: 0 }
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for CopyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.copy {
            0 => self.block.fmt(f),
            copy => f.pad(&format!("{}.{copy}", self.block)),
        }
    }
}

/// The place behind so many of a copy's calls, written `B,K`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Site {
    pub(crate) copy: CopyId,
    pub(crate) calls: u32,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.copy, self.calls)
    }
}

/// What a profile says about one function.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct FunctionProfile {
    /// The name, then its aliases.
    pub(crate) names: Vec<String>,
    /// The compile unit that the function must come from, without a leading `./`.
    pub(crate) unit: Option<String>,
    /// Of the function in the binary that was measured.
    pub(crate) address: Option<u64>,
    /// If so, the entry is only for the local function that has it.
    pub(crate) guid: Option<u64>,
    /// Where the entry starts in its file, from 1.
    pub(crate) line: usize,
    pub(crate) clusters: Vec<Vec<CopyId>>,
    pub(crate) paths: Vec<Vec<BlockId>>,
    pub(crate) block_counts: Counts<CopyId>,
    pub(crate) edge_counts: Counts<(CopyId, CopyId)>,
    pub(crate) hashes: BTreeMap<BlockId, u64>,
    /// How often a block (with its clones) called the function of that name.
    pub(crate) call_counts: BTreeMap<(BlockId, String), u64>,
    /// The calls to inline, by block (with its clones) and callee.
    pub(crate) inlined_calls: BTreeSet<(BlockId, String)>,
    /// Whether it is not worth moving. Only a compiler then applies its clusters.
    pub(crate) stays: bool,
    /// The places that prefetches may aim at.
    pub(crate) prefetch_targets: BTreeSet<Site>,
    /// Each place for a prefetch, with the function and place that it aims at.
    pub(crate) prefetches: Vec<(Site, String, Site)>,
    /// Every block of the function as it was measured, the entry first.
    pub(crate) blocks: Vec<HashedBlock>,
}

impl FunctionProfile {
    pub(crate) fn asks_for_a_change(&self) -> bool {
        let has_prefetch = !self.prefetches.is_empty() || !self.prefetch_targets.is_empty();
        !self.stays && (!self.clusters.is_empty() || !self.paths.is_empty() || has_prefetch)
    }

    /// The sum of its block counts.
    pub(crate) fn weight(&self) -> u64 {
        let counts = self.block_counts.iter().map(|(_, count)| count);
        counts.fold(0, u64::saturating_add)
    }

    /// Gives the weight of any of `entries` or, if none of them has counts, 1 for each.
    pub(crate) fn weigher<'a>(entries: impl IntoIterator<Item = &'a Self>) -> fn(&Self) -> u64 {
        match entries.into_iter().any(|it| !it.block_counts.is_empty()) {
            true => Self::weight,
            false => |_| 1,
        }
    }
}

/// What lets a block be recognised in another build.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HashedBlock {
    pub(crate) id: BlockId,
    pub(crate) hash: u64,
    pub(crate) successors: smallvec::SmallVec<[BlockId; 4]>,
}

/// What `@` lines ask for the whole file.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Requests {
    /// Calls are to go through the GOT rather than through PLT stubs.
    pub(crate) bypasses_plt: bool,
    /// Blocks that no cluster lists are to stay in the old body.
    pub(crate) cold_stays: bool,
    /// Inlined code may come from blocks that have a frame.
    pub(crate) inlines_frames: bool,
    /// Hot branch targets are to be fitted into cache lines.
    pub(crate) cache_lines: bool,
    /// Hot branches are to be kept inside 32-byte windows.
    pub(crate) branches: bool,
    /// The file is to be such that its code can be mapped with huge pages.
    pub(crate) huge_pages: bool,
}

/// A parsed sections profile. `Display` writes it as version 1.
///
/// ```
/// use restitch::{BlockId, Profile};
///
/// let profile = Profile::parse(b"v1\nf main start\nc 0 2\ng 0:9,2:7\n", "app.profile")?;
/// let (entry, exit) = (BlockId(0).into(), BlockId(2).into());
/// assert_eq!(profile.clusters("start"), Some(&[vec![entry, exit]][..]));
/// assert_eq!(profile.edge_count("main", entry, exit), Some(7));
/// assert_eq!(profile.block_count("main", exit), None);
/// # Ok::<(), restitch::ProfileError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// In the order of placement.
    pub(crate) functions: Vec<FunctionProfile>,
    pub(crate) warnings: Vec<String>,
    /// The build id of the binary that was measured, in lower-case hexadecimal.
    pub(crate) build_id: Option<String>,
    /// A hash of its code, if it had no build id.
    pub(crate) code_hash: Option<u64>,
    pub(crate) requests: Requests,
    /// Built by the first query by name; `functions` must not change after that.
    pub(crate) index_by_name: OnceLock<FxHashMap<String, usize>>,
}

impl Profile {
    /// Reads a profile of version 0 or 1, plain or packed by gzip. `file_name` is only for messages.
    pub fn parse(bytes: &[u8], file_name: &str) -> Result<Self, ProfileError> {
        Self::parse_for(bytes, file_name, None)
    }

    /// The same for use on the binary with this build id. If that is the one that was measured, the
    /// hashes are passed over: they are most of a profile, and only another build needs them.
    pub(crate) fn parse_for(
        bytes: &[u8],
        file_name: &str,
        build_id: Option<&str>,
    ) -> Result<Self, ProfileError> {
        read::parse(&gzip::unpacked(bytes, file_name)?, file_name, build_id)
    }

    /// What the reader accepted but will not act on, one message for each kind.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The profile as one compile unit sees it, which tells same-named static functions apart.
    /// Without this, a query answers for the first of them.
    pub fn for_unit(&self, unit: &str) -> Self {
        let unit = normalise_unit(unit);
        let applies = |entry: &&FunctionProfile| {
            let has_guid = |own| entry.names.iter().any(|name| guid::is_of(own, unit, name));
            entry.unit.as_ref().is_none_or(|own| own == unit) && entry.guid.is_none_or(has_guid)
        };
        Self {
            functions: self.functions.iter().filter(applies).cloned().collect(),
            index_by_name: OnceLock::new(),
            ..self.clone()
        }
    }

    /// The clusters of the function with this name or alias, or `None` if it has no entry.
    pub fn clusters(&self, function: &str) -> Option<&[Vec<CopyId>]> {
        Some(&self.entry(function)?.clusters)
    }

    /// The paths to clone in the function with this name or alias, or `None` if it has no entry.
    pub fn clone_paths(&self, function: &str) -> Option<&[Vec<BlockId>]> {
        Some(&self.entry(function)?.paths)
    }

    /// How often a block ran, or `None` if the profile does not say.
    pub fn block_count(&self, function: &str, block: CopyId) -> Option<u64> {
        self.entry(function)?.block_counts.get(block)
    }

    /// How often an edge was taken, or `None` if the profile does not say.
    pub fn edge_count(&self, function: &str, from: CopyId, to: CopyId) -> Option<u64> {
        self.entry(function)?.edge_counts.get((from, to))
    }

    /// Like [`block_count`](Self::block_count), but 0 where the profile does not say, as in LLVM.
    pub fn block_count_or_zero(&self, function: &str, block: CopyId) -> u64 {
        self.block_count(function, block).unwrap_or(0)
    }

    /// Like [`edge_count`](Self::edge_count), but 0 where the profile does not say, as in LLVM.
    pub fn edge_count_or_zero(&self, function: &str, from: CopyId, to: CopyId) -> u64 {
        self.edge_count(function, from, to).unwrap_or(0)
    }

    /// Keeps the counts, and drops every request for a change.
    pub(crate) fn ask_for_nothing(&mut self) {
        self.requests = Requests::default();
        for entry in &mut self.functions {
            (entry.clusters, entry.paths, entry.inlined_calls) = Default::default();
        }
    }

    fn entry(&self, name: &str) -> Option<&FunctionProfile> {
        let index = self.index_by_name.get_or_init(|| {
            // As in LLVM, an entry that has a name as an alias wins over one that starts with it.
            let entries = || self.functions.iter().enumerate();
            let aliases = entries()
                .flat_map(|(at, entry)| entry.names.iter().skip(1).map(move |name| (name, at)));
            let first_names = entries().filter_map(|(at, entry)| Some((entry.names.first()?, at)));
            let mut index = FxHashMap::default();
            for (name, at) in aliases.chain(first_names) {
                index.entry(name.clone()).or_insert(at);
            }
            index
        });
        index.get(name).map(|&at| &self.functions[at])
    }
}
