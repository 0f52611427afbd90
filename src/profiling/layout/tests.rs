use super::blocks;
use super::cloning::{PathCounts, clone_paths};
use super::cover::Cover;
use super::functions::{self, Call, Unit};
use super::graph::{Exit, FlowGraph, Node};
use super::metrics::{LayoutMetrics, Scorecard};
use super::predict::Placement;
use crate::format::profile::BlockId;

/// A block's count is the greater of its inflow and outflow; over two edges make a `switch`.
fn graph(size: usize, edges: &[(usize, usize, u64)]) -> FlowGraph {
    let node = |index| Node {
        id: BlockId(index as u32).into(),
        body_size: 12,
        count: 0,
        exit: Exit::Leave,
        clonable: true,
        landing_pad: false,
        out: Default::default(),
    };
    let mut graph = FlowGraph {
        nodes: (0..size).map(node).collect(),
        edges: Vec::new(),
    };
    let mut outflow = vec![0; size];
    for &(from, to, count) in edges {
        graph.add_edge(from, to, count);
        graph.nodes[to].count += count;
        outflow[from] += count;
    }
    for (node, outflow) in graph.nodes.iter_mut().zip(outflow) {
        node.count = node.count.max(outflow);
        node.exit =
            [Exit::Leave, Exit::Goto, Exit::Conditional, Exit::Indirect][node.out.len().min(3)];
    }
    graph
}

/// Counted by walking it, so that flow is conserved. The last block returns.
fn random_graph(rng: &mut fastrand::Rng, size: usize, walks: usize) -> (FlowGraph, PathCounts) {
    let mut edges = Vec::new();
    let mut choices = Vec::new();
    for from in 0..size - 1 {
        let ahead = rng.usize(from + 1..size.min(from + 3));
        let other = rng.usize(from.saturating_sub(3)..size.min(from + 6));
        choices.push((
            edges.len(),
            if other == ahead { 0.0 } else { rng.f64() * 0.7 },
        ));
        edges.push((from, ahead, 0));
        edges.extend((other != ahead).then_some((from, other, 0)));
    }
    let mut paths = PathCounts::default();
    for _ in 0..walks {
        let (mut previous, mut block) = (None, 0);
        while block + 1 < size {
            let (first, chance) = choices[block];
            let bias = if previous.is_some_and(|p: usize| p.is_multiple_of(2)) {
                1.3
            } else {
                0.2
            };
            let edge = &mut edges[first + usize::from(rng.f64() < chance * bias)];
            edge.2 += 1;
            if let Some(previous) = previous {
                *paths
                    .entry([previous, block, edge.1].map(|b| BlockId(b as u32)))
                    .or_default() += 1;
            }
            (previous, block) = (Some(block), edge.1);
        }
    }
    (graph(size, &edges), paths)
}

fn metrics(graph: &FlowGraph) -> LayoutMetrics {
    let order = blocks::order_executed(graph, 0);
    let mut card = Scorecard::default();
    Placement::of(graph, &order).score(graph, &order, &mut card);
    card.finish()
}

/// The greatest fall-through gain of any order, by dynamic programming over sets of blocks.
fn best_gain(graph: &FlowGraph) -> f64 {
    let size = graph.nodes.len();
    let mut gains = vec![vec![0.0; size]; size];
    for edge in graph.edges.iter().filter(|edge| edge.count > 0) {
        gains[edge.from][edge.to] = graph.fall_through_gain(edge);
    }
    let mut best = vec![vec![f64::NEG_INFINITY; size]; 1 << size];
    best[1][0] = 0.0;
    for set in (1..1usize << size).step_by(2) {
        for (last, gains) in gains.iter().enumerate() {
            for next in (0..size).filter(|next| set >> next & 1 == 0) {
                let gain = best[set][last] + gains[next];
                best[set | 1 << next][next] = gain.max(best[set | 1 << next][next]);
            }
        }
    }
    best[(1 << size) - 1].iter().copied().fold(0.0, f64::max)
}

#[test]
fn the_cover_is_almost_always_the_best_possible() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut optimal = 0;
    for _ in 0..200 {
        let (graph, _) = random_graph(&mut rng, 9, 30);
        let chosen = Cover::heaviest(&graph).leaving.into_iter().flatten();
        let gain: f64 = chosen
            .map(|edge| graph.fall_through_gain(&graph.edges[edge]))
            .sum();
        let best = best_gain(&graph);
        assert!((0.95 * best..=best).contains(&gain), "{gain} of {best}");
        optimal += usize::from(gain == best);
    }
    assert!(optimal >= 195, "{optimal}");
}

#[test]
fn a_loop_is_rotated_to_end_in_its_test() {
    let graph = graph(4, &[(0, 1, 1), (1, 2, 999), (1, 3, 1), (2, 1, 999)]);
    assert_eq!(blocks::order_executed(&graph, 0), [0, 2, 1, 3]);
}

#[test]
fn a_cycle_too_long_for_the_search_is_still_cut() {
    let mut edges: Vec<_> = (1..=300).map(|from| (from, from % 300 + 1, 100)).collect();
    edges.push((0, 1, 1));
    assert_eq!(blocks::order_executed(&graph(301, &edges), 0).len(), 301);
}

#[test]
fn landing_pads_share_a_part() {
    let mut graph = graph(5, &[(0, 1, 9), (0, 2, 0)]);
    (graph.nodes[3].landing_pad, graph.nodes[4].landing_pad) = (true, true);
    let cluster =
        |graph: &FlowGraph, split| blocks::cluster(graph, blocks::order_executed(graph, 0), split);
    assert_eq!(cluster(&graph, true), [0, 1]);
    assert_eq!(cluster(&graph, false), [0, 1, 2, 3, 4]);
    graph.nodes[4].count = 1;
    assert_eq!(cluster(&graph, true), [0, 1, 4, 3]);
}

#[test]
fn only_recorded_paths_justify_cloning_a_test() {
    // Block 3 tests again what block 0 tested.
    let edges = [
        (0, 1, 600),
        (0, 2, 400),
        (1, 3, 600),
        (2, 3, 400),
        (3, 4, 600),
        (3, 5, 400),
    ];
    let paths =
        PathCounts::from_iter([([1, 3, 4].map(BlockId), 600), ([2, 3, 5].map(BlockId), 400)]);
    assert!(clone_paths(&mut graph(6, &edges), &paths, 100.0).is_empty());
    assert!(clone_paths(&mut graph(6, &edges), &PathCounts::default(), 50.0).is_empty());
    let mut graph = graph(6, &edges);
    assert_eq!(metrics(&graph).taken_branches, 1200);
    assert_eq!(clone_paths(&mut graph, &paths, 50.0), [[2, 3].map(BlockId)]);
    assert_eq!(metrics(&graph).taken_branches, 400);
}

#[test]
fn an_interpreter_gets_a_dispatch_jump_per_handler() {
    let mut edges = vec![(0, 1, 1), (1, 2, 3001), (2, 6, 1)];
    edges.extend((3..6).flat_map(|handler| [(2, handler, 1000), (handler, 1, 1000)]));
    let mut graph = graph(7, &edges);
    let paths = clone_paths(&mut graph, &PathCounts::default(), 1.0);
    assert!(paths.len() == 2 && paths.iter().all(|path| path[1..] == [1, 2].map(BlockId)));
    assert_eq!(metrics(&graph).taken_branches, 3002);
}

#[test]
fn cloning_conserves_flow_and_saves_branches() {
    let mut rng = fastrand::Rng::with_seed(5);
    let (mut before, mut after) = (0, 0);
    for _ in 0..40 {
        let (original, paths) = random_graph(&mut rng, 30, 300);
        let mut graph = original.clone();
        clone_paths(&mut graph, &paths, 0.5);
        let mut totals = vec![0; original.nodes.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            totals[node.id.block.0 as usize] += node.count;
            let inflow: u64 = graph
                .edges
                .iter()
                .filter(|e| e.to == index)
                .map(|e| e.count)
                .sum();
            let outflow: u64 = graph.edges_from(index).map(|edge| edge.count).sum();
            assert!(index == 0 || inflow == node.count);
            assert!(node.exit == Exit::Leave || outflow == node.count);
        }
        assert!(
            totals
                .into_iter()
                .eq(original.nodes.iter().map(|node| node.count))
        );
        before += metrics(&original).taken_branches;
        after += metrics(&graph).taken_branches;
    }
    assert!(after * 10 < before * 9, "{after} of {before}");
}

#[test]
fn a_huge_function_lists_each_executed_block_once() {
    let (graph, _) = random_graph(&mut fastrand::Rng::with_seed(6), 100_000, 3);
    let mut order = blocks::order_executed(&graph, 0);
    assert_eq!(order[0], 0);
    order.sort_unstable();
    assert!(
        order
            .into_iter()
            .eq((0..100_000).filter(|&block| graph.nodes[block].count > 0))
    );
}

#[test]
fn callees_follow_their_callers_and_dense_code_comes_first() {
    let units = [1.0, 900.0, 1000.0, 950.0, 800.0].map(|heat| Unit { size: 100, heat });
    let call = |caller, callee, count| Call {
        caller,
        offset: 90,
        callee,
        count,
    };
    let calls = [call(2, 4, 800), call(3, 1, 900), call(0, 2, 1)];
    assert_eq!(functions::order(&units, &calls), [3, 1, 2, 4, 0]);
}

#[test]
fn many_functions_with_common_callees_are_each_placed_once() {
    let mut rng = fastrand::Rng::with_seed(7);
    let unit = |_| Unit {
        size: rng.u64(1..900),
        heat: rng.f64() * 1e4,
    };
    let units: Vec<_> = (0..30_000).map(unit).collect();
    let call = |index: usize| Call {
        caller: index % units.len(),
        offset: 0,
        callee: rng.usize(..[10, units.len()][index % 3 / 2]),
        count: rng.u64(1..1000),
    };
    let calls: Vec<_> = (0..120_002).map(call).collect();
    let mut order = functions::order(&units, &calls);
    order.sort_unstable();
    assert!(order.into_iter().eq(0..units.len()));
}

#[test]
fn metrics_of_a_known_placement() {
    let mut card = Scorecard::default();
    for (address, size, count) in [(4090, 10, 5), (4100, 60, 5), (4160, 9000, 0), (0, 1, 1)] {
        card.block(address, size, count);
    }
    card.fall_through(20, false);
    card.fall_through(10, true);
    card.jump(20, 0, 512);
    card.jump(50, 640, 0);
    let expected = LayoutMetrics {
        taken_branches: 70,
        fall_through_share: 0.3,
        ext_tsp_score: 32.0,
        hot_bytes: 71,
        hot_cache_lines: 3,
        hot_pages: 2,
    };
    assert_eq!(card.finish(), expected);
}
