//! The plan of a function with counters: its blocks in their old order, with probes and stubs.
//!
//! It starts with an *entry stub*, which has the counts file mapped. Old code enters by that,
//! and new code, which can only run later, calls what lies behind it.

use smallvec::{SmallVec, smallvec};

use super::calls::{Calls, Probe};
use crate::base::ids::{Addr, Span};
use crate::plan::{BlockCopy, CopyIndex, Edge, Edit, Edits, FunctionPlan, Part, PartKind, Stubs};
use crate::profiling::measure::counters::{ArcRole, Network, SharedJump};
use crate::recover::{BlockIndex, Graph, Program, Skip};
use crate::x86::Flow;
use crate::x86::flags::Flags;
use crate::x86::probe::{COUNTER_SIZE, Links, Operand, ProbeCode};

const ENTRY_STUB_ALIGNMENT: u32 = 16;

/// Also returns how many calls have their targets counted.
pub(super) fn plan<'data>(
    program: &Program<'data>,
    calls: &Calls,
    graph: Graph<'data>,
    network: &Network,
    links: &Links,
) -> Result<(FunctionPlan<'data>, usize), Skip> {
    let mut planner = Planner {
        graph: &graph,
        network,
        copies: Vec::with_capacity(network.nodes.len() + network.counters as usize + 1),
        probes: Vec::with_capacity(network.counters as usize + 4),
        stubs: Stubs {
            tables_have_target_stubs: network.dispatch.tables_have_target_stubs(),
            ..Stubs::default()
        },
        exit_flags: calls.flags_returned_by(graph.function),
    };
    planner.add_nodes();
    let entry_stub = planner.add_entry_stub();
    planner.add_counters();
    let first_target_stub = planner.add_target_stubs();
    for jump in &network.dispatch.shared {
        planner.probe_jump(program, jump, first_target_stub)?;
    }
    for (copy, node) in (0..).map(CopyIndex::new).zip(&network.nodes) {
        calls.add_probes(program, &graph, node.block, copy, &mut planner.probes);
    }
    let order = planner.order(entry_stub, first_target_stub);

    let Planner {
        copies,
        probes,
        stubs,
        ..
    } = planner;
    if let Some(frame) = &graph.frame {
        let mut using_stack = probes.iter().filter(|probe| probe.code.uses_stack());
        if !using_stack.all(|probe| frame.row_at(probe.state).can_describe_probe()) {
            return Err(Skip::Unwinding);
        }
    }
    let mut edits = Edits::default();
    edits.add(probes.iter().map(|probe| Edit {
        copy: probe.copy,
        replaces: Span::sized(probe.at, 0),
        state: probe.state,
        code: probe.code.assemble(links),
    }));
    let is_at_call = |probe: &&Probe| matches!(probe.code, ProbeCode::CallTarget { .. });
    let plan = FunctionPlan {
        first_inlined: usize::MAX,
        inlined_calls: Vec::new(),
        unreached: Vec::new(),
        marks: Vec::new(),
        old_body: Default::default(),
        graph,
        copies,
        parts: vec![Part {
            kind: PartKind::Entry,
            copies: order,
            window_price: None,
        }],
        edits,
        stubs,
    };
    Ok((plan, probes.iter().filter(is_at_call).count()))
}

struct Planner<'a, 'data> {
    graph: &'a Graph<'data>,
    network: &'a Network,
    /// The network's nodes, and then the stubs.
    copies: Vec<BlockCopy>,
    probes: Vec<Probe>,
    stubs: Stubs,
    /// The flags that callers read, against the calling convention.
    exit_flags: Flags,
}

impl Planner<'_, '_> {
    fn add_copy(&mut self, block: BlockIndex, edges: SmallVec<[Edge; 2]>) -> CopyIndex {
        self.copies.push(BlockCopy {
            id: self.graph.blocks[block].id.into(),
            block,
            edges,
            count: None,
            pruned_to: None,
            alignment: 1,
            room_in_line: 0,
            spills: Default::default(),
        });
        CopyIndex::new(self.copies.len() - 1)
    }

    fn add_nodes(&mut self) {
        for node in &self.network.nodes {
            let successors = self.graph.blocks[node.block].successors.iter();
            let edges = successors.map(|&to| edge_to(CopyIndex::original(to)));
            self.add_copy(node.block, edges.collect());
        }
        self.stubs.first = Some(CopyIndex::new(self.copies.len()));
    }

    fn add_stub(&mut self, to: CopyIndex) -> CopyIndex {
        self.add_copy(self.copies[to].block, smallvec![edge_to(to)])
    }

    fn live(&self, block: BlockIndex) -> Flags {
        self.network.live[block].with(self.exit_flags)
    }

    fn probe_start(&mut self, copy: CopyIndex, code: ProbeCode) {
        let start = self.graph.blocks[self.copies[copy].block].span.start;
        self.probes.push(Probe::new(copy, start, start, code));
    }

    fn add_entry_stub(&mut self) -> CopyIndex {
        let entry_stub = self.add_stub(CopyIndex::original(Graph::ENTRY));
        self.copies[entry_stub].alignment = ENTRY_STUB_ALIGNMENT;
        let live = self.live(Graph::ENTRY);
        self.probe_start(entry_stub, ProbeCode::Attach { live });
        entry_stub
    }

    fn count_before(&self, node: usize, counter: u32) -> ProbeCode {
        let live = self.live(self.copies[node].block);
        ProbeCode::Count { counter, live }
    }

    fn add_counting_stub(&mut self, to: usize, counter: u32) -> CopyIndex {
        let stub = self.add_stub(CopyIndex::new(to));
        self.probe_start(stub, self.count_before(to, counter));
        stub
    }

    fn add_counters(&mut self) {
        for &(arc_role, counter) in &self.network.arc_roles {
            match (arc_role, counter) {
                (ArcRole::Body(node), Some(counter)) => {
                    self.probe_start(CopyIndex::new(node), self.count_before(node, counter));
                }
                (ArcRole::Direct(from, to), _) => {
                    let next = match counter {
                        Some(counter) => self.add_counting_stub(to, counter),
                        None => CopyIndex::new(to),
                    };
                    let slot = self.slot(CopyIndex::new(from), self.copies[to].block);
                    self.copies[from].edges[slot].to = next;
                }
                (ArcRole::TargetStub(from, to), Some(counter)) => {
                    let table = self.network.dispatch.table_of(self.copies[from].block);
                    let target_stub = self.add_counting_stub(to, counter);
                    (self.stubs.target_stubs).insert((table, self.copies[to].block), target_stub);
                }
                (ArcRole::Guard(from, to), Some(counter)) => {
                    let span = self.graph.blocks[self.copies[from].block].span;
                    let last_byte = span.start.max(span.end - 1);
                    let code = self.count_before(to, counter);
                    let probe = Probe::new(CopyIndex::new(from), span.end, last_byte, code);
                    self.probes.push(probe);
                }
                _ => {}
            }
        }
    }

    /// The place among a node's edges of the one to `successor`.
    fn slot(&self, node: CopyIndex, successor: BlockIndex) -> usize {
        let successors = &self.graph.blocks[self.copies[node].block].successors;
        successors.partition_point(|&other| other < successor)
    }

    /// Adds the row of target stubs, each only a jump, as the last copies. Returns the first.
    fn add_target_stubs(&mut self) -> CopyIndex {
        let first = CopyIndex::new(self.copies.len());
        for &(table, block) in &self.network.dispatch.target_stubs {
            let target_stub = self.add_stub(CopyIndex::original(block));
            self.copies[target_stub].alignment = COUNTER_SIZE as u32;
            self.stubs.target_stubs.insert((table, block), target_stub);
        }
        first
    }

    fn probe_jump(
        &mut self,
        program: &Program<'_>,
        jump: &SharedJump,
        first_target_stub: CopyIndex,
    ) -> Result<(), Skip> {
        let block = &self.graph.blocks[jump.block];
        let live = (block.successors.iter()).fold(Flags::NONE, |all, &to| all.with(self.live(to)));
        let instructions = program.image.decode(block.span);
        for instruction in instructions.filter(|it| it.flow == Flow::IndirectJump) {
            let at: Addr = instruction.address;
            let operand = Operand::of_transfer(program.image.bytes(instruction.span()), at);
            let code = ProbeCode::JumpTarget {
                operand: operand.ok_or(Skip::UnknownJump)?,
                first_target_stub: first_target_stub.index() as u32 + jump.target_stubs.start,
                first_counter: jump.first_counter,
                target_stubs: jump.target_stubs.len() as u32,
                live,
            };
            let copy = CopyIndex::original(jump.block);
            self.probes.push(Probe::new(copy, at, at, code));
        }
        Ok(())
    }

    /// The blocks keep their order. Whatever can be fallen into follows the copy that leads to it,
    /// and the rest comes last.
    fn order(&self, entry_stub: CopyIndex, first_target_stub: CopyIndex) -> Vec<CopyIndex> {
        let blocks = self.graph.blocks.len();
        let mut order = Vec::with_capacity(self.copies.len());
        let mut is_placed = vec![false; self.copies.len()];
        for first in [entry_stub.index()]
            .into_iter()
            .chain(0..first_target_stub.index())
        {
            let mut next = Some(CopyIndex::new(first)).filter(|&copy| !is_placed[copy]);
            while let Some(copy) = next {
                is_placed[copy] = true;
                order.push(copy);
                next = (self.followers(copy)).find(|&to| to.index() >= blocks && !is_placed[to]);
            }
        }
        order.extend((first_target_stub.index()..self.copies.len()).map(CopyIndex::new));
        order
    }

    /// What should come right behind a copy: its way on, or else the way back round a loop.
    fn followers(&self, copy: CopyIndex) -> impl Iterator<Item = CopyIndex> {
        let BlockCopy { block, edges, .. } = &self.copies[copy];
        let way_on = match self.stubs.has(copy) {
            true => Some(0),
            false => (self.graph.blocks[*block].way_on()).map(|next| self.slot(copy, next)),
        };
        let is_way_back = |edge: &&Edge| self.copies[edge.to].block <= *block;
        let way_back = edges.iter().take(2).find(is_way_back);
        let way_back = way_back.filter(|_| way_on.is_some());
        (way_on.map(|slot| &edges[slot]).into_iter().chain(way_back)).map(|edge| edge.to)
    }
}

fn edge_to(to: CopyIndex) -> Edge {
    Edge { to, count: None }
}
