//! Seeded random profiles that shuffle, split and clone.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::{Block, Dump, Function};

/// A seed that depends only on a name and on `$RESTITCH_SEED`, which explores other cases.
pub fn seed_of(name: &str) -> u64 {
    let text = name.to_owned() + &std::env::var("RESTITCH_SEED").unwrap_or_default();
    u64::from_le_bytes(
        *blake3::hash(text.as_bytes())
            .as_bytes()
            .first_chunk()
            .unwrap(),
    )
}

/// A valid profile for every function that is not skipped.
pub fn random_profile(dump: &Dump, seed: u64) -> String {
    random_profile_of(dump, seed, |_| true)
}

/// The same for the functions that `wanted` accepts.
pub fn random_profile_of(dump: &Dump, seed: u64, wanted: impl Fn(&Function) -> bool) -> String {
    generate(dump, seed, wanted, false)
}

/// The same, with the `@` lines that ask for more than Clang would do.
pub fn random_extended_profile(
    dump: &Dump,
    seed: u64,
    wanted: impl Fn(&Function) -> bool,
) -> String {
    generate(dump, seed, wanted, true)
}

/// Leaves the unlisted blocks of `profile` in their old bodies, which then cannot be poisoned, and
/// has each function prefetch the one before it.
pub fn with_cold_left_behind(profile: &str) -> String {
    let (mut lines, mut previous) = (Vec::new(), None);
    for line in profile.lines() {
        lines.push(line.to_owned());
        if line == "v1" {
            lines.push("@cold.1 stays".into());
        } else if let Some(name) = line
            .strip_prefix("f ")
            .filter(|it| !it.contains([' ', ',']))
        {
            lines.push("t 0,0".into());
            lines.extend(previous.replace(name).map(|it| format!("i 0,0 {it},0,0")));
        }
    }
    lines.join("\n") + "\n"
}

fn generate(
    dump: &Dump,
    seed: u64,
    wanted: impl Fn(&Function) -> bool,
    is_extended: bool,
) -> String {
    let mut rng = Rng::with_seed(seed);
    let mut by_name: BTreeMap<&str, Vec<&Function>> = BTreeMap::new();
    for function in &dump.functions {
        for name in function.names().collect::<BTreeSet<_>>() {
            by_name.entry(name).or_default().push(function);
        }
    }
    let movable = dump.functions.iter().filter(|it| it.skipped.is_none());
    let mut functions: Vec<_> = movable.filter(|it| wanted(it)).collect();
    rng.shuffle(&mut functions);
    let moving = BTreeSet::from_iter(functions.iter().flat_map(|it| it.names()));

    let mut lines = vec!["v1".to_owned()];
    for request in ["@align.1 cache-lines", "@align.1 branches", "@bypass.1 plt"] {
        if is_extended && rng.bool() {
            lines.push(request.to_owned());
        }
    }
    let defers_frames = is_extended && rng.u8(..8) > 0;
    if defers_frames {
        lines.push("@frames.1 deferred".into());
    }
    let mut ambiguous = BTreeSet::new();
    for function in functions {
        // The entry for a function that has only a shared name applies to its namesakes too.
        let is_needed = |name: &&str| by_name[name].iter().any(|it| it.names().count() == 1);
        let rarest = || function.names().min_by_key(|it| by_name[it].len());
        let name = function.names().find(is_needed).or_else(rarest).unwrap();
        let namesakes = &by_name[name];
        if namesakes.len() > 1 {
            let units: BTreeSet<_> = namesakes.iter().flat_map(|it| &it.unit).collect();
            if units.len() < namesakes.len() {
                // One entry must suit them all, and all that they share is an entry block.
                if ambiguous.insert(name) {
                    lines.push(format!("f {name}\nc 0"));
                }
                continue;
            }
            lines.push(format!("m {}", function.unit.as_ref().unwrap()));
        }
        lines.push(format!("f {name}"));
        let clones = add_paths(function, &mut rng, &mut lines);
        add_clusters(function, clones, &mut rng, &mut lines);
        if rng.u8(..3) == 0 {
            add_counts(function, &mut rng, &mut lines);
        }
        for block in function.blocks.iter().filter(|_| is_extended) {
            let callees = block
                .leaf_callees
                .iter()
                .chain(
                    block
                        .partial_callees
                        .iter()
                        .filter(|it| defers_frames && moving.contains(it.as_str())),
                )
                .filter(|_| rng.u8(..4) > 0);
            lines.extend(callees.map(|callee| format!("@inline.1 {} {callee}", block.id)));
        }
    }
    lines.join("\n") + "\n"
}

/// Adds `p` lines that LLVM accepts, and returns the ids of their clones.
fn add_paths(function: &Function, rng: &mut Rng, lines: &mut Vec<String>) -> Vec<String> {
    let blocks: BTreeMap<u32, &Block> = function.blocks.iter().map(|it| (it.id, it)).collect();
    // A path turns its first edge to a clone, and no later path can follow it there.
    let mut turned = BTreeSet::new();
    let mut copies: BTreeMap<u32, u32> = BTreeMap::new();
    let mut clones = Vec::new();
    for _ in 0..2 + blocks.len() / 8 {
        let mut path = vec![rng.choice(&function.blocks).unwrap().id];
        for _ in 0..rng.u8(1..=4) {
            let last = blocks[path.last().unwrap()];
            let may_follow = |next: &&u32| {
                !last.indirect_jump
                    && blocks[next].clonable
                    && !turned.contains(&(last.id, **next))
                    && !path[1..].contains(next)
            };
            let choices: Vec<_> = last.successors.iter().filter(may_follow).collect();
            let Some(&next) = rng.choice(choices) else {
                break;
            };
            path.push(next);
        }
        if path.len() > 1 {
            turned.insert((path[0], path[1]));
            for &id in &path[1..] {
                let copy = copies.entry(id).or_default();
                *copy += 1;
                clones.push(format!("{id}.{copy}"));
            }
            let ids: Vec<_> = path.iter().map(u32::to_string).collect();
            lines.push(format!("p {}", ids.join(" ")));
        }
    }
    clones
}

fn add_clusters(function: &Function, clones: Vec<String>, rng: &mut Rng, lines: &mut Vec<String>) {
    let originals = function.blocks.iter().map(|it| it.id.to_string());
    let ids: Vec<_> = originals.chain(clones).collect();
    // Shuffling runs of blocks, not only single ones, keeps some fall-throughs.
    let mut runs: Vec<_> = ids.chunks(rng.choice([1, 1, 2, 5]).unwrap()).collect();
    rng.shuffle(&mut runs);
    let mut ids = runs.concat();

    let cold_share = rng.choice([0.0, 0.2, 0.6]).unwrap();
    let first = ids[0].clone();
    ids.retain(|id| *id == first || rng.f64() >= cold_share);

    let mut rest = ids.as_slice();
    for clusters_left in (0..rng.u8(1..=4)).rev() {
        if !rest.is_empty() {
            let least = if clusters_left == 0 { rest.len() } else { 1 };
            let cluster = rest.split_off(..rng.usize(least..=rest.len())).unwrap();
            lines.push(format!("c {}", cluster.join(" ")));
        }
    }
}

/// Counts make loops hot, which brings alignment into play.
fn add_counts(function: &Function, rng: &mut Rng, lines: &mut Vec<String>) {
    let mut line = "g".to_owned();
    for block in &function.blocks {
        let count = rng.choice([0, 1, 100, 100_000]).unwrap();
        line += &format!(" {}:{count}", block.id);
        for successor in &block.successors {
            line += &format!(",{successor}:{}", count / block.successors.len());
        }
    }
    lines.push(line);
}
