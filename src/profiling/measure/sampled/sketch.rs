//! One function, reduced to what fitting needs.

use smallvec::SmallVec;

use super::chain::{Chain, Way};
use super::costs::{self, Costs};
use super::cues::{Cue, JUMPS_IN_OUTPUT, Scene, Traits};
use crate::base::ids::{Addr, Span};
use crate::profiling::measure::model::{Flow, Seam};
use crate::profiling::measure::weight;
use crate::recover::{BlockIndex, Continuation, FunctionIndex, Graph, Program, Target};

/// A block with no samples that is expected in fewer of its function's runs is cold.
const COLD_SHARE: f64 = 1e-4;

/// What holds for all functions of a recording.
pub(super) struct Setting<'a> {
    pub(super) program: &'a Program<'a>,
    pub(super) costs: Costs,
    /// What the samples have been multiplied by.
    pub(super) factor: f64,
    /// None, unless they are of an output.
    pub(super) seams: &'a [Seam],
}

impl Setting<'_> {
    /// Whether the file that was sampled takes a branch for this edge. `starts` has the first
    /// instruction of each block that has any there.
    fn jumps(
        &self,
        scene: &Scene,
        starts: &[Option<Addr>],
        from: BlockIndex,
        to: BlockIndex,
    ) -> bool {
        let blocks = &scene.graph.blocks;
        let Some(start) = starts[to.index()] else {
            return false;
        };
        let seams = Span::sized(start, 1).select(self.seams, |it| it.at);
        if seams.is_empty() {
            return blocks[from].continuation != Continuation::FallsTo(to);
        }
        let sources = match starts[from.index()] {
            Some(_) => &[from][..],
            None => &scene.predecessors[from],
        };
        let mut before = seams.iter().filter_map(|it| it.falls_from);
        !before.any(|at| sources.iter().any(|&it| blocks[it].span.contains(at)))
    }
}

/// A block that may have run.
pub(super) struct Node {
    block: BlockIndex,
    pub(super) samples: f64,
    pub(super) cost: f64,
}

/// What else is known of one of the chain's ways.
pub(super) struct Passage {
    pub(super) from: u32,
    /// In the input, and in the file that was sampled.
    pub(super) is_taken: bool,
    pub(super) jumps: bool,
    /// Where its cues end. They start behind those of the way before.
    pub(super) cues_end: usize,
    /// Its place among the graph's edges.
    edge: Option<usize>,
}

pub(super) struct Sketch {
    pub(super) function: FunctionIndex,
    pub(super) chain: Chain,
    pub(super) nodes: Vec<Node>,
    pub(super) passages: Vec<Passage>,
    pub(super) cues: Vec<Cue>,
    /// Direct calls and tail calls, each with a way on which it is made.
    pub(super) calls: Vec<(usize, FunctionIndex)>,
    pub(super) samples: f64,
    /// Whether all of its samples are in nodes. Those in landing pads are not.
    pub(super) is_complete: bool,
    /// How many blocks and edges the graph has.
    size: (usize, usize),
}

impl Sketch {
    /// `samples` has those of each block, or nothing if there are none.
    pub(super) fn new(setting: &Setting, function: FunctionIndex, samples: &[u64]) -> Option<Self> {
        let program = setting.program;
        let graph = &program.graph(function).ok()?;
        let samples_in = |block: BlockIndex| samples.get(block.index()).copied().unwrap_or(0);
        let order = live_blocks(graph, |block| samples_in(block) > 0);
        let is_of_output = !setting.seams.is_empty();
        let mut starts = vec![None; graph.blocks.len()];
        let mut scene = Scene {
            graph,
            traits: graph.blocks.iter().map(|_| Traits::default()).collect(),
            predecessors: vec![SmallVec::new(); graph.blocks.len()],
            ranks: vec![u32::MAX; graph.blocks.len()],
        };
        let mut nodes = Vec::with_capacity(order.len());
        for (rank, &index) in (0..).zip(&order) {
            let block = &graph.blocks[index];
            let mut steps = costs::steps(program, block.span);
            steps.retain(|it| !(is_of_output && it.is_silent()));
            starts[index] = steps.first().map(|it| it.address);
            (scene.ranks[index], scene.traits[index]) = (rank, Traits::of(&steps));
            (block.successors.iter()).for_each(|&to| scene.predecessors[to].push(index));
            let arrival_cost = if rank == 0 { costs::ENTRY } else { 0.0 };
            nodes.push(Node {
                block: index,
                samples: weight(samples_in(index)) / setting.factor,
                // A block that is empty, or whose jump a layout has dropped, takes no time.
                cost: match steps.is_empty() && rank > 0 && samples_in(index) == 0 {
                    true => f64::EPSILON,
                    false => arrival_cost + setting.costs.of_block(&steps),
                },
            });
        }
        let mut first_edges = Vec::with_capacity(graph.blocks.len());
        let edge_count = graph.blocks.iter().fold(0, |first, block| {
            first_edges.push(first);
            first + block.successors.len()
        });

        let (mut ways, mut counts, mut passages) = (Vec::new(), Vec::new(), Vec::new());
        let (mut cues, mut calls) = (Vec::new(), Vec::new());
        for (from, &index) in (0..).zip(&order) {
            let block = &graph.blocks[index];
            let edges = block.successors.iter().copied().zip(first_edges[index]..);
            let live = edges.filter(|&(to, _)| scene.ranks[to] != u32::MAX);
            let mut exits: SmallVec<[_; 2]> = live.map(Some).collect();
            if block.leaves || exits.is_empty() {
                exits.push(None);
            }
            counts.push(exits.len());
            for &exit in &exits {
                let (to, edge) = exit.unzip();
                let jumps = to.is_none_or(|to| setting.jumps(&scene, &starts, index, to));
                if exits.len() > 1 {
                    scene.add_cues(index, to, &mut cues);
                    if is_of_output && jumps {
                        cues.push(JUMPS_IN_OUTPUT);
                    }
                }
                let direct = graph.calls_of(block).iter().filter_map(|call| call.target);
                let tail = block.branches.iter().filter_map(|it| match it.target {
                    Target::Outside(target) if to.is_none() => Some(target),
                    _ => None,
                });
                let callees = (direct.chain(tail)).filter_map(|it| program.function_with_entry(it));
                calls.extend((callees.filter(|&it| it != function)).map(|it| (ways.len(), it)));
                ways.push(Way {
                    to: to.map(|to| scene.ranks[to]),
                    chance: 1.0,
                });
                passages.push(Passage {
                    from,
                    is_taken: to.is_none_or(|to| block.continuation != Continuation::FallsTo(to)),
                    jumps,
                    cues_end: cues.len(),
                    edge,
                });
            }
        }
        Some(Self {
            function,
            chain: Chain::new(ways, &counts)?,
            samples: nodes.iter().map(|node| node.samples).sum(),
            is_complete: (scene.ranks.iter().zip(samples))
                .all(|it| *it.0 != u32::MAX || *it.1 == 0),
            nodes,
            passages,
            cues,
            calls,
            size: (graph.blocks.len(), edge_count),
        })
    }

    /// The counts of the graph's blocks and edges, for these of the nodes.
    pub(super) fn flow(&self, visits: &[f64], unit: f64) -> Flow {
        let (mut blocks, mut edges) = (vec![0; self.size.0], vec![0; self.size.1]);
        let is_warm =
            |node: usize| self.nodes[node].samples > 0.0 || visits[node] >= COLD_SHARE * visits[0];
        let count = |visits: f64| ((visits * unit) as u64).max(1);
        for (way, passage) in self.chain.ways.iter().zip(&self.passages) {
            let from = passage.from as usize;
            if is_warm(from) {
                blocks[self.nodes[from].block] = count(visits[from]);
                if let Some((to, edge)) = way.to.zip(passage.edge)
                    && is_warm(to as usize)
                {
                    edges[edge] = count(visits[from] * way.chance);
                }
            }
        }
        Flow { blocks, edges }
    }
}

/// The blocks that the entry leads to, in reverse postorder. Unless it leads to a sample, code is left
/// out that the compiler split off as cold, or that leads only to calls that never return.
fn live_blocks(graph: &Graph, has_samples: impl Fn(BlockIndex) -> bool) -> Vec<BlockIndex> {
    let mut is_doomed = vec![false; graph.blocks.len()];
    let cold_has_run =
        (graph.block_indices()).any(|it| graph.blocks[it].range != 0 && has_samples(it));
    for index in postorder(graph, |_| true) {
        let block = &graph.blocks[index];
        let is_dead_end = !block.leaves && block.successors.iter().all(|&to| is_doomed[to]);
        is_doomed[index] =
            !has_samples(index) && (block.range != 0 && !cold_has_run || is_dead_end);
    }
    let mut order = postorder(graph, |to| is_doomed[Graph::ENTRY] || !is_doomed[to]);
    order.reverse();
    order
}

/// The blocks that the entry leads to, each after all that it leads to, except around loops.
fn postorder(graph: &Graph, may_enter: impl Fn(BlockIndex) -> bool) -> Vec<BlockIndex> {
    let (mut order, mut is_reached) = (Vec::new(), vec![false; graph.blocks.len()]);
    let mut stack = vec![(Graph::ENTRY, graph.blocks[Graph::ENTRY].successors.iter())];
    is_reached[Graph::ENTRY] = true;
    while let Some((block, successors)) = stack.last_mut() {
        match successors.find(|&&to| may_enter(to) && !std::mem::replace(&mut is_reached[to], true))
        {
            Some(&to) => stack.push((to, graph.blocks[to].successors.iter())),
            None => {
                order.push(*block);
                stack.pop();
            }
        }
    }
    order
}
