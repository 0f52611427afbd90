//! Leaving cold blocks in the old body, as `@cold.1 stays` asks.
//!
//! New code jumps to such a block's old address. Control finds its *way back* by a jump over the
//! start of the first copied block that it then comes to and that has room for one.
//!
//! Old and new code now share registers, and an entry of a jump table must never be added to the
//! base of its copy. So each instruction that names a copied table becomes a way back too, and only
//! new code ever names one.

use smallvec::SmallVec;

use super::{BlockCopy, CopyIndex, FunctionPlan, Part};
use crate::base::ids::{Addr, Span};
use crate::recover::{Block, BlockIndex, Continuation, Graph, Program, TableKind, Target};
use crate::x86::ENDBR64;
use crate::x86::encode::NEAR_JUMP_SIZE;

/// What is still in use of a moved function's old code.
#[derive(Debug, Default)]
pub(crate) struct OldBody {
    /// For each copy, whether its block's old code stands in for it. Empty if none does.
    stays: Vec<bool>,
    /// The old code that may run, sorted, each with whether it has no copy.
    pub(crate) runs: Vec<(Span, bool)>,
    /// The instructions to overwrite, sorted, each with the copy that goes on from their start.
    pub(crate) ways_back: Vec<(Span, CopyIndex)>,
}

impl OldBody {
    pub(crate) fn holds(&self, copy: CopyIndex) -> bool {
        self.stays.get(copy.index()) == Some(&true)
    }
}

impl FunctionPlan<'_> {
    /// The old code that may run and is not overwritten, sorted, each with whether it has no copy.
    pub(crate) fn running_old_code(&self, is_entry_unpatched: bool) -> Vec<(Span, bool)> {
        let (body, mut left) = (&self.old_body, Vec::new());
        let mut runs = body.runs.clone();
        if is_entry_unpatched {
            runs.retain(|&(_, is_alone)| is_alone);
            for &range in &self.graph.ranges {
                let alone = range.select(&runs, |it| it.0.start).iter();
                left.extend(without(range, alone.map(|it| it.0)).map(|it| (it, false)));
            }
            runs.append(&mut left);
            runs.sort_unstable();
        }
        let cut = |(run, is_alone): (Span, bool)| {
            let patches = run.select(&body.ways_back, |it| it.0.start).iter();
            without(run, patches.map(|it| it.0)).map(move |it| (it, is_alone))
        };
        runs.into_iter().flat_map(cut).collect()
    }
}

/// What is left of `span` between these sorted `holes`.
fn without(span: Span, holes: impl Iterator<Item = Span>) -> impl Iterator<Item = Span> {
    let holes = holes.chain([Span::sized(span.end, 0)]);
    let left = holes.scan(span.start, |from, hole| {
        Some(Span::new(std::mem::replace(from, hole.end), hole.start))
    });
    left.filter(|it| !it.is_empty())
}

/// Takes the copies that stay out of `parts`. If a table's user cannot be overwritten, none does.
pub(super) fn leave_cold(
    program: &Program<'_>,
    graph: &Graph<'_>,
    own_copies: usize,
    copies: &[BlockCopy],
    parts: &mut Vec<Part>,
) -> OldBody {
    if graph.tables.is_empty() && parts.iter().all(|part| part.kind.is_hot()) {
        return OldBody::default();
    }
    let mut chooser = Chooser::new(program, graph, copies);
    let cold = parts.iter().filter(|part| !part.kind.is_hot());
    for &copy in cold.flat_map(|part| &part.copies) {
        chooser.stays[copy] = copy.index() < own_copies && chooser.can_stay(&copies[copy.index()]);
    }
    // A label keeps its value only if its code has no copy at all.
    for (index, clone) in copies
        .iter()
        .enumerate()
        .take(own_copies)
        .filter(|it| it.1.id.copy > 0)
    {
        let original = graph.block_at(graph.blocks[clone.block].span.start);
        if let Some(label) =
            original.filter(|&it| graph.blocks[it].is_label && !chooser.stays[index])
        {
            chooser.stays[label] = false;
        }
    }
    let Some(body) = chooser.choose() else {
        return OldBody::default();
    };
    parts.retain_mut(|part| {
        part.copies.retain(|&copy| !body.holds(copy));
        !part.copies.is_empty()
    });
    body
}

struct Chooser<'a, 'data> {
    program: &'a Program<'data>,
    graph: &'a Graph<'data>,
    copies: &'a [BlockCopy],
    stays: Vec<bool>,
    /// The instructions that name a copied table, sorted.
    users: Vec<Addr>,
    /// Where the words behind tables would lead, sorted.
    overruns: Vec<Addr>,
    /// For each of the function's own blocks, the copies that hold any of its code.
    homes: Vec<SmallVec<[CopyIndex; 1]>>,
}

impl<'a, 'data> Chooser<'a, 'data> {
    fn new(program: &'a Program<'data>, graph: &'a Graph<'data>, copies: &'a [BlockCopy]) -> Self {
        let (mut users, mut overruns) = (Vec::new(), Vec::new());
        for table in &graph.tables {
            if let TableKind::Relative {
                users: own,
                overrun,
            } = &table.kind
            {
                users.extend(own);
                overruns.extend(overrun);
            }
        }
        users.sort_unstable();
        users.dedup();
        overruns.sort_unstable();
        Self {
            program,
            graph,
            copies,
            stays: vec![false; copies.len()],
            users,
            overruns,
            homes: vec![SmallVec::new(); graph.blocks.len()],
        }
    }

    fn can_stay(&self, copy: &BlockCopy) -> bool {
        let (block, entry) = (&self.graph.blocks[copy.block], self.graph.ranges[0]);
        let entry_patch = Span::new(entry.start, self.behind_endbr(entry) + NEAR_JUMP_SIZE);
        copy.count.unwrap_or(0) == 0
            && block.inner_targets.is_empty()
            && !entry_patch.contains(block.span.start)
            && block.span.select(&self.users, |&it| it).is_empty()
    }

    fn choose(mut self) -> Option<OldBody> {
        let graph = self.graph;
        let mut pending = Vec::new();
        for (index, copy) in (0..).map(CopyIndex::new).zip(self.copies) {
            let block = &graph.blocks[copy.block];
            if copy.pruned_to.is_some() || copy.is_added() {
                continue;
            } else if self.stays[index] {
                pending.push(copy.block);
            } else if let Some(own) = graph
                .block_at(block.span.start)
                .filter(|_| !block.span.is_empty())
            {
                self.homes[own].push(index);
            }
        }
        let users = self.users.iter();
        let mut ways_back: Vec<_> = users
            .map(|&user| self.way_back(user))
            .collect::<Option<_>>()?;

        let (mut runs, mut is_seen) = (Vec::new(), vec![false; graph.blocks.len()]);
        // Its way back is the jump at the entry.
        is_seen[Graph::ENTRY] = true;
        while let Some(index) = pending.pop() {
            if std::mem::replace(&mut is_seen[index], true) {
                continue;
            }
            let block = &graph.blocks[index];
            let user = block.span.select(&self.users, |&it| it).first().copied();
            let at_start = self.way_back_at_start(index, user);
            ways_back.extend(at_start);
            let end = at_start.map(|it| it.0.start).or(user);
            let end = end.filter(|_| block.inner_targets.is_empty());
            let run = Span::new(block.span.start, end.unwrap_or(block.span.end));
            runs.extend((!run.is_empty()).then(|| (run, self.homes[index].is_empty())));
            pending.extend(&block.pads);
            if end.is_none() {
                pending.extend(direct_successors(block));
            }
        }
        runs.sort_unstable();
        ways_back.sort_unstable();
        Some(OldBody {
            stays: self.stays,
            runs,
            ways_back,
        })
    }

    /// Not one that would touch the way back at the block's first `user`.
    fn way_back_at_start(
        &self,
        index: BlockIndex,
        user: Option<Addr>,
    ) -> Option<(Span, CopyIndex)> {
        let block = &self.graph.blocks[index];
        let site = self.behind_endbr(block.span);
        // A copy may lack the branch, and then has no place that stands for it.
        let is_at_branch = block.branches.iter().any(|it| it.span.start == site);
        if self.homes[index].is_empty() || site > block.span.start && is_at_branch {
            return None;
        }
        (self.way_back(site)).filter(|(span, _)| span.end <= user.unwrap_or(block.span.end))
    }

    /// Indirect jumps must still meet `endbr64` first.
    fn behind_endbr(&self, code: Span) -> Addr {
        let is_marked = self.program.image.bytes(code).starts_with(&ENDBR64);
        code.start + if is_marked { ENDBR64.len() as u64 } else { 0 }
    }

    fn way_back(&self, site: Addr) -> Option<(Span, CopyIndex)> {
        let index = self.graph.block_at(site)?;
        let block = &self.graph.blocks[index];
        let rest = self.program.image.decode(Span::new(site, block.span.end));
        let mut ends = rest.map(|instruction| instruction.end());
        let span = Span::new(site, ends.find(|&end| end - site >= NEAR_JUMP_SIZE)?);
        let inside = Span::new(site + 1, span.end);
        let is_free = [&block.inner_targets[..], &self.overruns]
            .iter()
            .all(|landings| inside.select(landings, |&it| it).is_empty());
        let copy = |&index: &CopyIndex| &self.copies[index.index()];
        let homes = self.homes[index].iter().copied();
        let homes = homes.filter(|it| self.graph.blocks[copy(it).block].span.contains(site));
        let hottest = homes.max_by_key(|it| (copy(it).count, std::cmp::Reverse(*it)))?;
        (is_free && self.program.may_overwrite(span)).then_some((span, hottest))
    }
}

/// Tables and labels lead to new code, or to blocks that stay.
fn direct_successors(block: &Block) -> impl Iterator<Item = BlockIndex> {
    let way_on = match block.continuation {
        Continuation::None => None,
        Continuation::FallsTo(next) => Some(Target::Block(next)),
        Continuation::Guard(target) => Some(target),
    };
    let targets = block.branches.iter().map(|it| it.target).chain(way_on);
    targets.filter_map(|target| match target {
        Target::Block(to) | Target::Inside(to, _) => Some(to),
        Target::Outside(_) => None,
    })
}
