//! Allows for a training run that is narrower than real use.
//!
//! Another input runs other handlers of a hot interpreter, and takes branches that training never
//! did. So each way out of a very hot block gets a little flow that nobody measured, which goes on
//! as the counts or else the compiler suggest. Those ways are then ordered and cloned like others.

use super::graph::{Edge, Exit, FlowGraph, weight};

/// The share of an indirect jump's count that is spread over its targets.
const INDIRECT_SHARE: f64 = 0.2;
/// The share of a conditional branch's count that each of its ways gets.
const CONDITIONAL_SHARE: f64 = 0.003;
/// Less flow than pays for this many bytes changes no decision.
const LEAST_BYTES: f64 = 2.0;
const LEAST_FLOW: f64 = 32.0;
/// Flow is not followed where it adds less than one part in this many.
const NOTICEABLE: f64 = 8.0;
const MAX_BLOCKS: usize = 32;
/// Where nothing was counted, these stand in for counts.
const FALL_THROUGH_ODDS: f64 = 3.0;
const UNLIKELY_ODDS: f64 = 0.01;

/// The graph with the added flow, if there is any. `byte_price` is that of clones.
pub(super) fn hedged(graph: &FlowGraph, byte_price: f64) -> Option<FlowGraph> {
    let least = LEAST_FLOW.max(LEAST_BYTES * byte_price);
    let mut pending = Vec::new();
    for node in &graph.nodes {
        let flow = weight(node.count)
            * match node.exit {
                Exit::Indirect => INDIRECT_SHARE / weight(node.out.len() as u64),
                Exit::Conditional => CONDITIONAL_SHARE,
                Exit::Goto | Exit::Leave => 0.0,
            };
        let is_rare = |&&edge: &&usize| {
            let Edge { to, count, .. } = graph.edges[edge];
            let is_ruled_out = graph.nodes[to].is_unlikely && graph.nodes[to].count == 0;
            !is_ruled_out && flow * NOTICEABLE > weight(count)
        };
        if flow >= least {
            pending.extend(node.out.iter().filter(is_rare).map(|&edge| (edge, flow, 0)));
        }
    }
    let mut hedged = (!pending.is_empty()).then(|| graph.clone())?;
    while let Some((edge, flow, blocks)) = pending.pop() {
        let at = graph.edges[edge].to;
        for count in [&mut hedged.edges[edge].count, &mut hedged.nodes[at].count] {
            *count = count.saturating_add(flow as u64);
        }
        let node = &graph.nodes[at];
        if blocks == MAX_BLOCKS
            || !node.can_fall_through()
            || flow * NOTICEABLE < weight(node.count)
        {
            continue;
        }
        let total: f64 = graph.edges_from(at).map(|edge| odds(graph, edge)).sum();
        for &next in &node.out {
            let share = flow * odds(graph, &graph.edges[next]) / total;
            // The likeliest way is always followed, so that the flow rejoins code that ran.
            if share >= least || 2.0 * share > flow {
                pending.push((next, share, blocks + 1));
            }
        }
    }
    Some(hedged)
}

fn odds(graph: &FlowGraph, edge: &Edge) -> f64 {
    weight(edge.count)
        + match edge.to == edge.from + 1 {
            _ if graph.nodes[edge.to].is_unlikely => UNLIKELY_ODDS,
            true => FALL_THROUGH_ODDS,
            false => 1.0,
        }
}
