//! Counts as a source gives them: maybe partial, sampled or inconsistent.
//!
//! Blocks and edges are those of [`Program::graph`](crate::recover::Program::graph).

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::ids::Addr;
use crate::recover::{BlockIndex, FunctionIndex};

/// What is known of how often a block or an edge ran. Only `Counted(0)` means "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Count {
    Counted(u64),
    /// Left out on purpose, since flow conservation gives it.
    Uncounted,
    /// The source has no data.
    #[default]
    Missing,
}

impl Count {
    pub(crate) fn known(self) -> Option<u64> {
        match self {
            Self::Counted(count) => Some(count),
            Self::Uncounted | Self::Missing => None,
        }
    }

    /// The count over two runs. An uncounted term leaves the sum to be solved too.
    pub(crate) fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Counted(a), Self::Counted(b)) => Self::Counted(a.saturating_add(b)),
            (Self::Missing, count) | (count, Self::Missing) => count,
            _ => Self::Uncounted,
        }
    }
}

/// Where counts come from, the weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    /// A block's count is the number of samples that fell in it, which grows with its length.
    Samples,
    /// Counts are in proportion to the real ones, but rare events may be absent.
    Branches,
    /// Every execution was counted.
    Exact,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct FunctionCounts {
    /// One for each block of the graph, or none if all is `unsolved`.
    pub(crate) blocks: Vec<Count>,
    /// From a block to one of its `successors`. An edge that is absent is [`Count::Missing`].
    pub(crate) edges: BTreeMap<(BlockIndex, BlockIndex), Count>,
    /// How often control went from a block, through a second, to a third. A pair of first and
    /// second block is either absent, or has every third block that it led to.
    pub(crate) paths: BTreeMap<[BlockIndex; 3], u64>,
    /// By the address of the calling or jumping instruction, and the callee. A direct call may be
    /// left out: it runs as often as its block.
    pub(crate) calls: BTreeMap<(Addr, FunctionIndex), u64>,
    /// How often it was called: as a list of branches has it.
    pub(crate) entries: Option<u64>,
    /// Where its plain samples fell.
    pub(crate) hits: BTreeMap<Addr, u64>,
    /// What those of the whole program imply for it.
    pub(crate) fitted: Option<Flow>,
    /// More counts, which can only be worked out with the function's graph.
    pub(crate) unsolved: Vec<Counters>,
    /// Whether they rest on samples, and a block with no count may well have run.
    pub(crate) may_miss_blocks: bool,
    /// Whether its blocks seem to be in the order of an earlier profile, which samples seldom beat.
    pub(crate) has_trained_order: bool,
}

/// Counts of all blocks, and of their edges in the order of their successors.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Flow {
    pub(super) blocks: Vec<u64>,
    pub(super) edges: Vec<u64>,
}

impl Flow {
    pub(super) fn add(&mut self, other: &Self) {
        let totals = self.blocks.iter_mut().chain(&mut self.edges);
        for (total, count) in totals.zip(other.blocks.iter().chain(&other.edges)) {
            *total = total.saturating_add(*count);
        }
    }
}

/// An instruction of the input, and the one that runs straight into it in an output, if any does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seam {
    pub(super) at: Addr,
    pub(super) falls_from: Option<Addr>,
}

/// One function's counters, as a counts file has them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Counters {
    pub(super) values: Vec<u64>,
    /// Which arcs they are on.
    pub(super) choice: smallvec::SmallVec<[u8; 16]>,
    pub(super) checksum: u32,
    /// The file's name, for messages.
    pub(super) file: Arc<str>,
}

impl FunctionCounts {
    pub(super) fn add(&mut self, other: Self) {
        self.unsolved.extend(other.unsolved);
        self.entries = (self.entries.into_iter().chain(other.entries)).reduce(u64::saturating_add);
        self.may_miss_blocks &= other.may_miss_blocks;
        self.blocks
            .resize(self.blocks.len().max(other.blocks.len()), Count::Missing);
        for (own, other) in self.blocks.iter_mut().zip(other.blocks) {
            *own = own.plus(other);
        }
        for (edge, count) in other.edges {
            let own = self.edges.entry(edge).or_default();
            *own = own.plus(count);
        }
        add_counts(&mut self.paths, other.paths);
        add_counts(&mut self.calls, other.calls);
        add_counts(&mut self.hits, other.hits);
    }

    fn multiply(&mut self, factor: u64) {
        let counted =
            (self.blocks.iter_mut().chain(self.edges.values_mut())).filter_map(
                |count| match count {
                    Count::Counted(count) => Some(count),
                    Count::Uncounted | Count::Missing => None,
                },
            );
        let counters = self.unsolved.iter_mut().flat_map(|it| &mut it.values);
        let others = self.paths.values_mut().chain(self.calls.values_mut());
        for count in counted
            .chain(counters)
            .chain(others)
            .chain(self.hits.values_mut())
            .chain(&mut self.entries)
        {
            *count = count.saturating_mul(factor);
        }
    }
}

/// What one source, or several of one kind, says about a program.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Measurements {
    pub(crate) evidence: Evidence,
    /// Only functions that were seen to run, or are inferred to.
    pub(crate) functions: BTreeMap<FunctionIndex, FunctionCounts>,
    /// The most that any of the counts were multiplied by.
    pub(crate) factor: u64,
    /// Those of the outputs on which plain samples were recorded. Sorted.
    pub(crate) seams: Vec<Seam>,
    pub(crate) warnings: Vec<String>,
}

impl Measurements {
    pub(crate) fn new(evidence: Evidence) -> Self {
        Self {
            evidence,
            functions: BTreeMap::new(),
            factor: 1,
            seams: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub(crate) fn weighted(mut self, factor: u64) -> Self {
        if factor > 1 {
            (self.functions.values_mut()).for_each(|counts| counts.multiply(factor));
            self.factor = factor;
        }
        self
    }

    /// Adds up the sources of each kind of evidence.
    pub(crate) fn merge(sources: Vec<Self>) -> Vec<Self> {
        let mut sums = BTreeMap::<_, Self>::new();
        for source in sources {
            let Some(sum) = sums.get_mut(&source.evidence) else {
                sums.insert(source.evidence, source);
                continue;
            };
            sum.factor = sum.factor.max(source.factor);
            sum.seams.extend(source.seams);
            sum.seams.sort();
            sum.seams.dedup();
            sum.warnings.extend(source.warnings);
            for (function, counts) in source.functions {
                match sum.functions.get_mut(&function) {
                    Some(own) => own.add(counts),
                    None => drop(sum.functions.insert(function, counts)),
                }
            }
        }
        sums.into_values().collect()
    }
}

pub(super) fn add_counts<K: Ord>(
    totals: &mut BTreeMap<K, u64>,
    more: impl IntoIterator<Item = (K, u64)>,
) {
    for (key, count) in more {
        let total = totals.entry(key).or_default();
        *total = total.saturating_add(count);
    }
}

/// A count as a floating-point weight. Counts are converted nowhere else.
pub(crate) fn weight(count: u64) -> f64 {
    count as f64
}

/// `count * numerator / denominator`, rounded down and saturating; 0 if the denominator is.
pub(crate) fn scale(count: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(count) * u128::from(numerator))
        .checked_div(denominator.into())
        .map_or(0, |scaled| u64::try_from(scaled).unwrap_or(u64::MAX))
}

pub(crate) fn saturating_sum(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
