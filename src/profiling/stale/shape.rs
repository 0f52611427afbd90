//! A function as a list of content hashes and edges, which no address or layout affects.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::names::{symbol_at, without_hashes};
use crate::base::ids::{Addr, Span, find_containing};
use crate::format::elf::addr_map::feature;
use crate::format::profile::{BlockId, FunctionProfile, HashedBlock};
use crate::recover::{Block, BlockIndex, Continuation, Graph, Program, Target};
use crate::x86::digest::{digest, mix, mix_bytes};
use crate::x86::{Condition, FieldKind, Flow};

/// The four fields of a block's hash. The whole is 0 for a block that is empty or only a jump.
pub(crate) mod field {
    pub(crate) const EXACT: u64 = 0xffff << 48;
    pub(crate) const OPERATIONS: u64 = 0xffff << 32;
    pub(crate) const NON_MOVES: u64 = 0xffff << 16;
    /// The names of the functions called; 0 if there are no calls.
    pub(crate) const CALLEES: u64 = 0xffff;
}

/// The entry block comes first. In a binary with clones, ids repeat.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) nodes: Vec<Node>,
    /// Whether every edge is there, in its proper order. LLVM's lines give only those that ran.
    pub(super) has_all_edges: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(crate) id: BlockId,
    pub(crate) hash: u64,
    /// In an order that inverting a branch keeps, or in that of the jump table.
    pub(crate) successors: SmallVec<[usize; 2]>,
}

impl Shape {
    pub(crate) fn of(program: &Program<'_>, graph: &Graph<'_>) -> Self {
        Self::with_names(program, graph, &|target| name_hash(program, target))
    }

    /// `names` must answer as [`name_hash`] does.
    pub(super) fn with_names(
        program: &Program<'_>,
        graph: &Graph<'_>,
        names: &dyn Fn(Addr) -> u64,
    ) -> Self {
        let mut jumps: Vec<_> = (graph.tables.iter().enumerate())
            .flat_map(|(number, table)| table.jumps.iter().map(move |&jump| (jump, number)))
            .collect();
        jumps.sort_unstable();
        let node = |block: &Block| Node {
            id: block.id,
            hash: code_hash(program, block, callees(program, graph, block, names)),
            successors: ordered_successors(graph, block, &jumps),
        };
        Self {
            nodes: graph.blocks.iter().map(node).collect(),
            has_all_edges: true,
        }
    }

    /// The function as it was measured, if the entry has an `@blocks` line.
    pub(crate) fn stored_in(entry: &FunctionProfile) -> Option<Self> {
        let places: FxHashMap<_, _> = entry.blocks.iter().map(|it| it.id).zip(0..).collect();
        let node = |block: &HashedBlock| Node {
            id: block.id,
            hash: block.hash,
            successors: (block.successors.iter())
                .filter_map(|id| places.get(id).copied())
                .collect(),
        };
        (!entry.blocks.is_empty()).then(|| Self {
            nodes: entry.blocks.iter().map(node).collect(),
            has_all_edges: true,
        })
    }

    pub(crate) fn to_stored(&self) -> Vec<HashedBlock> {
        let block = |node: &Node| HashedBlock {
            id: node.id,
            hash: node.hash,
            successors: (node.successors.iter().map(|&to| self.nodes[to].id)).collect(),
        };
        self.nodes.iter().map(block).collect()
    }

    /// The function as it was measured and as it is, by whichever hashes both have.
    pub(crate) fn then_and_now(
        program: &Program<'_>,
        graph: &Graph<'_>,
        entry: &FunctionProfile,
    ) -> Option<(Self, Self)> {
        match Self::stored_in(entry) {
            Some(stored) => Some((stored, Self::of(program, graph))),
            None if entry.hashes.is_empty() => None,
            None => Some((Self::from_llvm_lines(entry), Self::from_llvm_map(graph)?)),
        }
    }

    fn from_llvm_lines(entry: &FunctionProfile) -> Self {
        let node = |(&id, &hash)| Node {
            id,
            hash: from_llvm_hash(hash),
            successors: SmallVec::new(),
        };
        let mut hashes: Vec<_> = entry.hashes.iter().collect();
        hashes.sort_by_key(|&(id, &hash)| (id.0 != 0, hash as u16));
        let mut nodes: Vec<Node> = hashes.into_iter().map(node).collect();
        let places: FxHashMap<_, _> = nodes.iter().map(|it| it.id).zip(0..).collect();
        let mut seen = FxHashSet::default();
        for ((from, to), _) in entry.edge_counts.iter() {
            if let (Some(&from), Some(&to)) = (places.get(&from.block), places.get(&to.block))
                && seen.insert((from, to))
            {
                nodes[from].successors.push(to);
            }
        }
        Self {
            nodes,
            has_all_edges: false,
        }
    }

    fn from_llvm_map(graph: &Graph<'_>) -> Option<Self> {
        let node = |(block, hash): (&Block, u64)| Node {
            id: block.id,
            hash: from_llvm_hash(hash),
            successors: block.successors.iter().map(|to| to.index()).collect(),
        };
        let nodes = graph.blocks.iter().zip(llvm_hashes(graph)?).map(node);
        Some(Self {
            nodes: nodes.collect(),
            has_all_edges: false,
        })
    }

    /// Gives clones their original's id, as the address map does.
    pub(crate) fn with_map_ids(mut self, graph: &Graph<'_>) -> Self {
        let mapped = graph.record.iter().flat_map(|record| record.blocks());
        for (node, mapped) in self.nodes.iter_mut().zip(mapped) {
            node.id = BlockId(mapped.id);
        }
        self
    }

    /// If the code is unchanged, the id that each block has `now`.
    pub(crate) fn ids_if_unchanged(&self, now: &Self) -> Option<FxHashMap<BlockId, BlockId>> {
        if self.has_all_edges {
            let pairs = self.nodes.iter().zip(&now.nodes);
            return (self.is_identical_to(now))
                .then(|| pairs.map(|(old, new)| (old.id, new.id)).collect());
        }
        // LLVM's operand hash differs between two runs of one command.
        let stable = |node: &Node| (node.id, node.hash & !field::EXACT);
        let present: FxHashSet<_> = now.nodes.iter().map(stable).collect();
        (self
            .nodes
            .iter()
            .all(|node| present.contains(&stable(node))))
        .then(|| self.nodes.iter().map(|node| (node.id, node.id)).collect())
    }

    pub(super) fn is_identical_to(&self, other: &Self) -> bool {
        let same = |(a, b): (&Node, &Node)| a.hash == b.hash && a.successors == b.successors;
        self.nodes.len() == other.nodes.len() && self.nodes.iter().zip(&other.nodes).all(same)
    }

    /// Whether the two are layouts of the same code, with the same ids.
    pub(crate) fn has_same_code_as(&self, other: &Self) -> bool {
        let contents = |shape: &Self| -> FxHashSet<_> {
            let ends = shape.ends();
            let content = |node: &Node| {
                let ways = <&[usize; 2]>::try_from(&node.successors[..]).ok();
                let ways = ways.map(|ways| ways.map(|to| &shape.nodes[ends[to]]));
                // Tables may be longer in a copy, and an empty block may lead nowhere.
                let ways = ways.filter(|[a, b]| a.id != b.id && a.hash != 0 && b.hash != 0);
                ((node.id, node.hash), ways.map(|ways| ways.map(|it| it.id)))
            };
            let with_code = shape.nodes.iter().filter(|node| node.hash != 0);
            with_code.map(content).collect()
        };
        let (own, other) = (contents(self), contents(other));
        let is_within = |some: &FxHashSet<_>, all: &FxHashSet<((_, _), Option<_>)>| {
            let all: FxHashMap<_, _> = all.iter().copied().collect();
            some.iter()
                .all(|(block, ways): &(_, Option<[BlockId; 2]>)| {
                    (all.get(block))
                        .is_some_and(|its| its.is_none() || ways.is_none() || its == ways)
                })
        };
        is_within(&own, &other) && is_within(&other, &own)
    }

    /// For each block, where control arrives once blocks without code are passed.
    pub(crate) fn ends(&self) -> Vec<usize> {
        let mut ends: Vec<Option<usize>> = vec![None; self.nodes.len()];
        for start in 0..ends.len() {
            let (mut walk, mut at) = (Vec::new(), start);
            while ends[at].is_none() {
                ends[at] = Some(at);
                walk.push(at);
                if let (0, &[next]) = (self.nodes[at].hash, &self.nodes[at].successors[..]) {
                    at = next;
                }
            }
            let end = ends[at];
            walk.into_iter().for_each(|passed| ends[passed] = end);
        }
        ends.into_iter().flatten().collect()
    }

    /// The distinct values of these fields over all blocks with code, sorted.
    pub(crate) fn distinct(&self, fields: u64) -> Vec<u64> {
        let with_code = self.nodes.iter().filter(|node| node.hash != 0);
        let mut hashes: Vec<u64> = with_code.map(|node| node.hash & fields).collect();
        hashes.sort_unstable();
        hashes.dedup();
        hashes
    }

    /// What a changed function is likely to keep much of.
    pub(crate) fn features(&self) -> Vec<u64> {
        self.distinct(!field::EXACT)
    }
}

/// The hashes in the function's address-map record, block by block.
pub(super) fn llvm_hashes(graph: &Graph<'_>) -> Option<Vec<u64>> {
    let record = (graph.record.as_ref()).filter(|it| it.features & feature::HASH != 0)?;
    Some(record.blocks().map(|block| block.hash).collect())
}

/// From the low end LLVM has position, opcodes, operands and neighbours.
fn from_llvm_hash(hash: u64) -> u64 {
    let (opcodes, operands, neighbours) = (hash >> 16 & 0xffff, hash >> 32 & 0xffff, hash >> 48);
    (operands | 1) << 48 | neighbours << 32 | opcodes << 16
}

fn code_hash(program: &Program<'_>, block: &Block, callees: u64) -> u64 {
    let image = &program.image;
    let code = digest(image.bytes(block.span), image.file.is_fixed_address());
    // A condition and its inverse differ in the lowest bit.
    let tests = (block.branches.iter()).fold(0, |tests, branch| match branch.condition {
        Some(Condition::Flags(code)) => tests | 1 << (code >> 1),
        Some(_) => tests | 1 << 8,
        None => tests,
    });
    if code.exact == 0 && tests == 0 && callees == 0 {
        return 0;
    }
    (mix(code.exact, tests) | 1 << 48) & field::EXACT
        | mix(code.operations, tests) & field::OPERATIONS
        | mix(code.non_moves, tests) & field::NON_MOVES
        | callees & field::CALLEES
}

/// A hash of the name of what lies at `target`.
pub(super) fn name_hash(program: &Program<'_>, target: Addr) -> u64 {
    let name = symbol_at(program, target).unwrap_or_default();
    mix_bytes(1, without_hashes(&name).as_bytes())
}

fn callees(
    program: &Program<'_>,
    graph: &Graph<'_>,
    block: &Block,
    names: &dyn Fn(Addr) -> u64,
) -> u64 {
    let calls = graph.calls_of(block);
    // Such a jump is how moved code keeps the way on behind a call that should not return.
    let is_guard = |jump: Span| {
        let before = program
            .image
            .decode(Span::new(block.span.start, jump.start));
        before.last().is_some_and(|it| it.is_call() || it.is_trap())
    };
    let tail_calls = block.branches.iter().filter_map(|it| match it.target {
        Target::Outside(target) if !is_guard(it.span) => Some(target),
        _ => None,
    });
    let slot = |call: Span| {
        let operand = program.image.decode(call).next()?.memory?;
        (operand.kind == FieldKind::Relative).then_some(operand.target)
    };
    let called = calls
        .iter()
        .filter_map(|it| it.target.or_else(|| slot(it.span)));
    let targets = called.chain(tail_calls);
    targets.fold(0, |hash, target| mix(hash, names(target)))
}

/// A hash of code that agrees only if the layout does too, for which no graph is needed.
pub(crate) fn layout_hash(program: &Program<'_>, spans: &[Span]) -> u64 {
    let image = &program.image;
    let mut parts = Vec::from_iter(spans.iter().copied().zip(0..));
    parts.sort_unstable();
    spans.iter().fold(0, |hash, &span| {
        let code = digest(image.bytes(span), image.file.is_fixed_address());
        let start = mix(mix(hash, code.exact), span.size());
        image.decode(span).fold(start, |hash, instruction| {
            let (kind, target) = match instruction.flow {
                Flow::Branch(Some(Condition::Flags(code)), target) => (code, target),
                Flow::Branch(_, target) => (16, target),
                Flow::Call(target) => (17, target),
                _ => return hash,
            };
            let hash = mix(mix(hash, instruction.address - span.start), kind.into());
            match find_containing(&parts, target, |it| it.0).map(|at| parts[at]) {
                Some((part, number)) => mix(mix(hash, number), target - part.start),
                None => {
                    let name = symbol_at(program, target).unwrap_or_default();
                    mix_bytes(hash, without_hashes(&name).as_bytes())
                }
            }
        })
    })
}

/// `jumps` pairs each indirect jump with the number of its table, by address.
fn ordered_successors(
    graph: &Graph<'_>,
    block: &Block,
    jumps: &[(Addr, usize)],
) -> SmallVec<[usize; 2]> {
    let as_block = |target| match target {
        Target::Block(block) => Some(block),
        _ => None,
    };
    let mut order: SmallVec<[BlockIndex; 2]> = SmallVec::from_slice(&block.successors);
    if block.has_indirect_jump {
        let own = block.span.select(jumps, |it| it.0).iter();
        let own = own.map(|&(_, number)| &graph.tables[number]);
        let mut ranks = FxHashMap::default();
        for (rank, &target) in own.flat_map(|table| &table.targets).enumerate() {
            ranks
                .entry(as_block(graph.target_at(target)))
                .or_insert(rank);
        }
        order.sort_by_cached_key(|&to| ranks.get(&Some(to)).copied().unwrap_or(usize::MAX));
    } else if let Some(branch) = block.branches.first() {
        let is_negated = matches!(branch.condition, Some(Condition::Flags(code)) if code & 1 == 1);
        order.sort_by_key(|&to| (Some(to) == as_block(branch.target)) == is_negated);
    }
    if let (true, Continuation::Guard(target)) = (order.is_empty(), block.continuation) {
        // Moved code has a real edge here.
        order.extend(as_block(target).filter(|_| !block.span.is_empty()));
    }
    match order[..] {
        [one, other] => [one.index(), other.index()].into(),
        _ => order.iter().map(|to| to.index()).collect(),
    }
}
