//! Cloning, placement and pruning on graphs that need no binary.

use super::*;
use crate::base::ids::{Addr, Span};
use crate::format::profile::{BlockId, Counts, FunctionProfile, Profile};
use crate::recover::{Block, Branch, Target};

/// Blocks of 8 bytes with these successors. Those in `jumps` are only a jump.
fn blocks(successors: &[&[usize]], jumps: &[usize]) -> Vec<Block> {
    let block = |(index, successors): (usize, &&[usize])| {
        let span = Span::sized(Addr(index as u64 * 8), 8);
        let successors: SmallVec<_> = successors.iter().map(|&to| BlockIndex::new(to)).collect();
        let jump = jumps.contains(&index).then(|| Branch {
            span,
            condition: None,
            target: Target::Block(successors[0]),
        });
        Block {
            id: BlockId(index as u32),
            span,
            successors,
            branches: jump.into_iter().collect(),
            ..Block::default()
        }
    };
    successors.iter().enumerate().map(block).collect()
}

fn plan(blocks: &[Block], lines: &str) -> (Vec<BlockCopy>, Vec<Part>, usize) {
    let profile = Profile::parse(format!("v1\nf x\n{lines}").as_bytes(), "test").unwrap();
    let (entry, mut warnings) = (&profile.functions[0], Warnings::default());
    let mut copies = cloning::clone_paths(blocks, entry, "x", &mut warnings);
    let parts = placement::place(blocks, &copies, entry, "x", &mut warnings);
    prune::prune(blocks, &mut copies, &parts);
    (copies, parts, warnings.messages().count())
}

fn ids(copies: &[BlockCopy], indices: impl Iterator<Item = CopyIndex>) -> String {
    let ids: Vec<String> = indices
        .map(|index| copies[index.index()].id.to_string())
        .collect();
    ids.join(" ")
}

fn successors_of(copies: &[BlockCopy], id: &str) -> String {
    let copy = copies
        .iter()
        .find(|copy| copy.id.to_string() == id)
        .unwrap();
    ids(copies, copy.edges.iter().map(|edge| edge.to))
}

#[test]
fn paths_apply_in_order_to_the_graph_that_earlier_ones_left() {
    let graph = blocks(&[&[1, 2], &[3], &[3], &[4, 5], &[5], &[]], &[]);
    type Successors = &'static [(&'static str, &'static str)];
    let cases: [(&str, usize, Successors); 6] = [
        (
            "p 1 3\np 2 3 4",
            0,
            &[("1", "3.1"), ("3.1", "4 5"), ("2", "3.2"), ("3.2", "4.1 5")],
        ),
        ("p 1 3\np 3 4", 0, &[("3", "4.1 5"), ("3.1", "4 5")]),
        ("p 3 4\np 1 3", 0, &[("3", "4.1 5"), ("3.1", "4.1 5")]),
        ("p 1 3\np 0 1 3", 1, &[("0", "1 2"), ("1", "3.1")]),
        (
            "p 0 1 3\np 1 3",
            0,
            &[("0", "1.1 2"), ("1.1", "3.1"), ("1", "3.2")],
        ),
        ("p 3 1\np 1 3", 1, &[("1", "3.2")]),
    ];
    for (lines, warnings, expected) in cases {
        let (copies, _, warned) = plan(&graph, lines);
        assert_eq!(warned, warnings, "{lines}");
        for (id, successors) in expected {
            assert_eq!(
                successors_of(&copies, id),
                *successors,
                "{lines}: block {id}"
            );
        }
    }
}

#[test]
fn a_cloned_cycle_closes_on_its_clones() {
    let (copies, ..) = plan(&blocks(&[&[1], &[2], &[1]], &[]), "p 1 2 1");
    let found = ["1", "2.1", "1.1"].map(|id| successors_of(&copies, id));
    assert_eq!(found, ["2.1", "1.1", "2.1"]);
}

#[test]
fn the_entry_leads_and_scattered_pads_gather() {
    let mut graph = blocks(&[&[1], &[4], &[4], &[4], &[], &[]], &[]);
    graph[2].is_landing_pad = true;
    graph[3].is_landing_pad = true;
    let (copies, parts, _) = plan(&graph, "c 3 4\nc 1 0");
    let found: Vec<_> = parts
        .iter()
        .map(|part| {
            (
                part.kind.suffix(),
                ids(&copies, part.copies.iter().copied()),
            )
        })
        .collect();
    let expected = [
        ("", "0 1"),
        (".__part.0", "4"),
        (".eh", "2 3"),
        (".cold", "5"),
    ];
    assert_eq!(
        found,
        expected.map(|(suffix, ids)| (suffix.to_owned(), ids.to_owned()))
    );
}

#[test]
fn a_count_given_for_a_clone_stands() {
    let graph = blocks(&[&[1, 2], &[3], &[3], &[]], &[]);
    let (copies, ..) = plan(&graph, "p 1 3\ng 1:70,3.1:70 3:30 3.1:65");
    assert_eq!((copies[3].count, copies[4].count), (Some(30), Some(65)));
}

#[test]
fn pruning_keeps_the_highest_count_in_any_order() {
    let forward = blocks(&[&[1], &[2], &[3], &[]], &[1, 2]);
    let (copies, ..) = plan(&forward, "c 0 1 2 3\ng 1:9 2:4 3:6");
    assert_eq!(
        (successors_of(&copies, "0").as_str(), copies[3].count),
        ("3", Some(9))
    );
    let backward = blocks(&[&[3], &[], &[1], &[2]], &[2, 3]);
    let (copies, ..) = plan(&backward, "c 0 1 2 3\ng 3:9 2:4 1:6");
    assert_eq!(
        (successors_of(&copies, "0").as_str(), copies[1].count),
        ("1", Some(9))
    );
}

#[test]
fn an_endless_loop_of_jumps_is_kept() {
    let (copies, ..) = plan(&blocks(&[&[1], &[2], &[3], &[2]], &[1, 2, 3]), "c 0 1 2 3");
    let found = ["0", "2", "3"].map(|id| successors_of(&copies, id));
    assert_eq!(found, ["2", "3", "2"]);
}

proptest::proptest! {
    #![proptest_config(crate::base::seeded_cases())]

    #[test]
    fn cloning_conserves_flow(size in 3..9usize, walks_seed: u64) {
        assert_flow_is_conserved(size, fastrand::Rng::with_seed(walks_seed));
    }
}

fn assert_flow_is_conserved(size: usize, mut random: fastrand::Rng) {
    let mut successors: Vec<Vec<usize>> = (1..size)
        .map(|next| vec![next, random.usize(1..size)])
        .collect();
    for list in &mut successors {
        list.sort_unstable();
        list.dedup();
    }
    successors.push(Vec::new());
    let mut walk = |mut at: usize, steps: usize| {
        let mut visited = vec![at];
        while visited.len() <= steps && !successors[at].is_empty() {
            at = successors[at][random.usize(..successors[at].len())];
            visited.push(at);
        }
        visited
    };
    let mut entry = FunctionProfile::default();
    let id = |block: usize| CopyId::from(BlockId(block as u32));
    let walks: Vec<_> = (0..40).map(|_| walk(0, usize::MAX - 1)).collect();
    let steps = walks.iter().flat_map(|visited| visited.windows(2));
    entry.block_counts = Counts::summed(walks.iter().flatten().map(|&block| (id(block), 1)));
    entry.edge_counts = Counts::summed(steps.map(|pair| ((id(pair[0]), id(pair[1])), 1)));
    entry.paths = (0..size)
        .map(|start| {
            walk(start, 1 + start % 2)
                .into_iter()
                .map(|block| id(block).block)
                .collect()
        })
        .collect();

    let lists: Vec<&[usize]> = successors.iter().map(Vec::as_slice).collect();
    let copies = cloning::clone_paths(&blocks(&lists, &[]), &entry, "x", &mut Warnings::default());
    let mut inflow = vec![0; copies.len()];
    inflow[0] = 40;
    copies
        .iter()
        .flat_map(|copy| &copy.edges)
        .for_each(|edge| inflow[edge.to] += edge.count.unwrap_or(0));
    for (copy, inflow) in copies.iter().zip(inflow) {
        let outflow: u64 = copy.edges.iter().filter_map(|edge| edge.count).sum();
        assert_eq!(copy.count.unwrap_or(0), inflow, "into {}", copy.id);
        assert!(
            copy.edges.is_empty() || outflow == inflow,
            "out of {}",
            copy.id
        );
    }
}
