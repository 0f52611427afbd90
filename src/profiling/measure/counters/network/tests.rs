//! Random walks over random graphs: what few counters give must equal counting everything.

use fastrand::Rng;

use super::*;
use crate::base::ids::Span;
use crate::recover::Branch;

struct Function {
    blocks: Vec<Block>,
    calls: Vec<bool>,
    network: Network,
}

fn random_function(random: &mut Rng, has_witnesses: bool) -> Function {
    let size = random.usize(1..24);
    let mut block = |index: usize| {
        let span = Span::sized(Addr(index as u64 * 8), 8);
        let is_indirect = random.u8(..8) == 0;
        let count = [0, 1, 2, 2, 2][random.usize(..5)] + if is_indirect { 2 } else { 0 };
        let targets = (0..count).map(|_| BlockIndex::new(random.usize(..size)));
        let mut successors: Vec<BlockIndex> = targets.collect();
        successors.sort_unstable();
        successors.dedup();
        let branch = |&to: &BlockIndex| Branch {
            span,
            condition: None,
            target: Target::Block(to),
        };
        let direct = successors
            .iter()
            .filter(|_| !is_indirect || random.u8(..8) == 0);
        let branches = direct.map(branch).collect();
        let is_guarded = successors.is_empty() && index + 1 < size && random.bool();
        Block {
            span,
            branches,
            continuation: match is_guarded {
                true => Continuation::Guard(Target::Block(BlockIndex::new(index + 1))),
                false => Continuation::None,
            },
            leaves: random.u8(..10) == 0,
            successors: successors.into(),
            has_indirect_jump: is_indirect,
            is_landing_pad: random.u8(..12) == 0,
            ..Block::default()
        }
    };
    let blocks: Vec<Block> = (0..size).map(&mut block).collect();
    let calls: Vec<bool> = (0..size).map(|_| random.u8(..4) == 0).collect();
    let predecessors = Predecessors::new(&blocks);
    let uncounted = || {
        let dispatch = Dispatch::new(&blocks, &[], |_| None);
        Network::over(&blocks, &predecessors, |block| calls[block], dispatch)
    };
    let (mut chosen, mut network) = (uncounted(), uncounted());
    chosen.choose_counters(&blocks, &vec![FlagUse::default(); size], &predecessors);
    if has_witnesses {
        chosen.add_witnesses();
    }
    network.follow_choice(&Vec::from_iter(chosen.choice()));
    assert_eq!(network.checksum(), chosen.checksum());
    Function {
        blocks,
        calls,
        network,
    }
}

#[derive(Default)]
struct Run {
    counters: Vec<u64>,
    blocks: BTreeMap<usize, u64>,
    edges: BTreeMap<(BlockIndex, BlockIndex), u64>,
    paths: BTreeMap<[BlockIndex; 3], u64>,
    /// The frames that stopped outside a call.
    cut_short: u64,
}

impl Function {
    /// One call. A callee may never return, return twice, or throw to any landing pad.
    fn call(&self, random: &mut Rng, run: &mut Run) {
        let network = &self.network;
        let mut frames: Vec<(usize, Option<BlockIndex>)> = vec![(0, None)];
        for _ in 0..200 {
            let Some((node, previous)) = frames.pop() else {
                break;
            };
            let block = network.nodes[node].block;
            let mut own = network
                .arc_roles
                .iter()
                .filter(|(arc_role, _)| match *arc_role {
                    ArcRole::Body(from)
                    | ArcRole::Direct(from, _)
                    | ArcRole::TargetStub(from, _)
                    | ArcRole::Shared(from, _)
                    | ArcRole::Guard(from, _) => from == node,
                });
            let mut pass = |counter: Option<u32>| {
                counter.inspect(|&counter| run.counters[counter as usize] += 1);
            };
            pass(own.next().unwrap().1);
            *run.blocks.entry(block.index()).or_default() += 1;
            let ways: Vec<_> = own.collect();
            let returns = match self.calls[block] {
                true => [0, 1, 1, 1, 1, 2][random.usize(..6)],
                false => 1,
            };
            let pad = random.usize(..self.blocks.len());
            if returns == 0 && self.blocks[pad].is_landing_pad {
                frames.push((pad, None));
            }
            for _ in 0..returns {
                let way =
                    random.usize(..ways.len().max(1) + usize::from(self.blocks[block].leaves));
                let Some(&&(arc_role, counter)) = ways.get(way) else {
                    continue;
                };
                pass(counter);
                match arc_role {
                    ArcRole::Direct(_, to)
                    | ArcRole::TargetStub(_, to)
                    | ArcRole::Shared(_, to) => {
                        let next = network.nodes[to].block;
                        *run.edges.entry((block, next)).or_default() += 1;
                        add_counts(
                            &mut run.paths,
                            previous.map(|first| ([first, block, next], 1)),
                        );
                        frames.push((to, Some(block)));
                    }
                    ArcRole::Guard(_, to) => frames.push((to, None)),
                    ArcRole::Body(_) => unreachable!("a node has one body"),
                }
            }
        }
        run.cut_short += frames.len() as u64;
    }
}

#[test]
fn solved_counts_are_exact_but_for_one_for_each_frame_that_is_cut_short() {
    let (mut exact, mut inexact, mut paths, mut counters, mut arcs) = (0, 0, 0, 0, 0);
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let function = random_function(&mut random, false);
        let mut run = Run {
            counters: vec![0; function.network.counters as usize],
            ..Run::default()
        };
        for _ in 0..random.usize(1..6) {
            function.call(&mut random, &mut run);
        }
        let solved = function.network.solve(&function.blocks, &run.counters);
        let check = |solved: u64, truth: Option<&u64>, what: &dyn std::fmt::Debug| {
            let truth = truth.copied().unwrap_or(0);
            assert!(
                solved.abs_diff(truth) <= run.cut_short,
                "seed {seed}: {what:?} is {solved}, not {truth}"
            );
        };
        let mut edges = solved.flow.edges.iter();
        for (index, block) in function.blocks.iter().enumerate() {
            check(solved.flow.blocks[index], run.blocks.get(&index), &index);
            for edge in (block.successors.iter()).map(|&to| (BlockIndex::new(index), to)) {
                check(*edges.next().unwrap(), run.edges.get(&edge), &edge);
            }
        }
        let is_recorded = |path: &&[BlockIndex; 3]| function.network.nodes[path[1]].after.is_some();
        for path in run
            .paths
            .keys()
            .filter(is_recorded)
            .chain(solved.paths.keys())
        {
            let count = solved.paths.get(path).copied().unwrap_or(0);
            check(count, run.paths.get(path), path);
            paths += 1;
        }
        *(if run.cut_short == 0 {
            &mut exact
        } else {
            &mut inexact
        }) += 1;
        let arc_roles = &function.network.arc_roles;
        counters += arc_roles
            .iter()
            .filter(|arc_role| arc_role.1.is_some())
            .count();
        arcs += arc_roles.len();
    }
    assert!(
        exact > 500 && inexact > 50 && paths > 500,
        "{exact} {inexact} {paths}"
    );
    assert!(
        counters * 3 < arcs * 2,
        "{counters} counters for {arcs} arcs"
    );
}

#[test]
fn with_witnesses_a_block_keeps_as_much_of_its_count_as_the_counters_do() {
    let (mut never_ran, mut witnesses) = (0, 0);
    for seed in 0..600 {
        let mut random = Rng::with_seed(seed);
        let function = random_function(&mut random, true);
        let network = &function.network;
        let mut run = Run {
            counters: vec![0; network.counters as usize],
            ..Run::default()
        };
        (0..4).for_each(|_| function.call(&mut random, &mut run));
        if run.cut_short > 0 {
            continue;
        }
        let lose_some = |&count: &u64| count * random.u64(500..=1000);
        let racy: Vec<u64> = run.counters.iter().map(lose_some).collect();
        let solved = network.solve(&function.blocks, &racy);
        for (block, count) in solved.flow.blocks.iter().enumerate() {
            let truth = run.blocks.get(&block).copied().unwrap_or(0);
            let bounds = 500 * truth..=1000 * truth;
            assert!(bounds.contains(count), "seed {seed}: block {block}");
            never_ran += u32::from(truth == 0);
        }
        witnesses += network.counters - network.first_witness;
    }
    assert!(
        never_ran > 500 && witnesses > 500,
        "{never_ran} {witnesses}"
    );
}
