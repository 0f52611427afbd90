//! What the program does with code addresses: each is followed from every instruction that takes it.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::finding::{Finding, Use, Used};
use super::follow::{Exit, Fact, Follower, Trail};
use super::loaded::Loaded;
use super::place::{Base, Path, Place, Subject, Value};
use crate::base::ids::{Addr, Span};
use crate::recover::{Program, Role, Scan};
use crate::x86::Usage;
use crate::x86::effects::Gpr;

/// How many instructions are looked at from one source, so that the work is linear in the file.
const STEPS_FOR_CODE: u32 = 512;
const STEPS_FOR_DATA: u32 = 128;
const STEPS_FOR_RETURN: u32 = 2048;
/// The same, from each instruction that loads a variable or calls a function with the value in it.
const STEPS_BEYOND: u32 = 96;
/// A file with less code than this can afford more steps in proportion, up to so many times as many.
const AMPLE_CODE: u64 = 512 << 10;
const GREATEST_FACTOR: u64 = 8;
/// Through how many variables and results in a row a value is followed, and to how many users of each.
const ROUNDS: usize = 3;
const MOST_USERS: usize = 32;

struct Start {
    source: Addr,
    fact: Fact,
    steps: u32,
}

/// Sorted. An address that is only ever called has no finding.
pub(super) fn find(program: &Program<'_>, loaded: &Loaded<'_>) -> Vec<Used> {
    let mut starts = sources(program, loaded);
    let (mut used, mut seen, mut calls) = (Vec::new(), FxHashSet::default(), Vec::new());
    for round in 0..=ROUNDS {
        let trails = follow_all(program, loaded, &starts);
        let mut exits = Vec::new();
        for (&Start { source, .. }, trail) in trails {
            calls.extend(trail.calls);
            used.extend(trail.findings.into_iter().map(|finding| (source, finding)));
            for (exit, path, value) in trail.exits {
                let exit = match exit {
                    Exit::Result(inside) => match program.function_at(inside) {
                        Some(function) => Exit::Result(program.functions[function].entry),
                        None => continue,
                    },
                    variable => variable,
                };
                let owner =
                    matches!(value, Value::Code(Subject::ReturnAddress, _)).then_some(source);
                if round < ROUNDS && seen.insert((exit, path, value, owner)) {
                    exits.push((source, exit, path, value));
                }
            }
        }
        starts = continuations(program, loaded, &exits, &calls);
    }
    used.par_sort_unstable();
    used.dedup();
    used
}

/// The trails that are not empty.
fn follow_all<'a>(
    program: &Program<'_>,
    loaded: &Loaded<'_>,
    starts: &'a [Start],
) -> Vec<(&'a Start, Trail)> {
    let sections = program.image.code_sections.iter();
    let code: u64 = sections.map(|it| it.span.size()).sum();
    let factor = (AMPLE_CODE / code.max(1)).clamp(1, GREATEST_FACTOR) as u32;
    let follow = |follower: &mut Follower<'_>, start: &'a Start| {
        let trail = follower.follow(start.fact, start.steps * factor);
        (trail != Trail::default()).then_some((start, trail))
    };
    (starts.par_iter().with_min_len(64))
        .map_init(|| Follower::new(program, loaded), follow)
        .flatten_iter()
        .collect()
}

fn scans<'a>(program: &'a Program<'_>) -> impl ParallelIterator<Item = (Span, &'a Scan)> {
    let spans = program.ranges.par_iter().map(|range| range.span);
    let gaps = program
        .survey
        .gaps
        .par_iter()
        .map(|(gap, scan)| (*gap, scan));
    spans.zip(&program.survey.ranges).chain(gaps)
}

fn sources(program: &Program<'_>, loaded: &Loaded<'_>) -> Vec<Start> {
    let (words, image) = (loaded.extent(), &program.image);
    let starts = loaded.data_starts().par_iter().copied();
    // The first field of a record may be no distance.
    let first_distance = |start: Addr| {
        let mut fields =
            (0..if start.0.is_multiple_of(4) { 3 } else { 1 }).map(|field| start + 4 * field);
        Some((
            start,
            image.distance_at(fields.find(|&it| loaded.is_distance_to_code(it))?)?,
        ))
    };
    let tables: FxHashMap<Addr, Addr> = starts.filter_map(first_distance).collect();
    let start = |at, base, value, steps| Start {
        source: at,
        fact: Fact {
            at,
            place: Place {
                base: Base::Constant(base),
                path: Path::default(),
            },
            value,
        },
        steps,
    };
    let code = |at, target| {
        start(
            at,
            target,
            Value::Code(Subject::Address(target), Some(0)),
            STEPS_FOR_CODE,
        )
    };
    let table = |address| Value::Table {
        address,
        has_index: false,
    };
    let is_table = |at: Addr, target: Addr| {
        let is_foreign = |&first: &Addr| program.function_at(first) != program.function_at(at);
        words.contains(target) && loaded.leads_to_code(target)
            || tables.get(&target).is_some_and(is_foreign)
    };
    let far = loaded.far.operands().filter_map(|(at, constant, target)| {
        if image.is_code(target) || loaded.is_bound(target) {
            return Some(start(
                at,
                constant,
                Value::CodeFromGot(target),
                STEPS_FOR_CODE,
            ));
        }
        is_table(at, target)
            .then(|| start(at, constant, Value::TableFromGot(target), STEPS_FOR_DATA))
    });
    let far: Vec<Start> = far.collect();
    scans(program)
        .flat_map_iter(|(span, scan)| {
            let operands = scan.references.iter().filter(move |it| {
                // In a fixed-address file, most constants that lie inside other functions are numbers.
                let is_number = || {
                    it.is_absolute()
                        && !span.contains(it.target)
                        && !scan.may_touch_return_address
                        && program.is_inside_a_range(it.target)
                };
                !it.is_transfer() && !is_number() && !program.is_anchor(it)
            });
            let data = scan.data_uses(span).filter_map(move |(at, target, usage)| {
                if usage != Usage::Access && loaded.is_bound(target) {
                    return Some(code(at, target));
                }
                is_table(at, target).then(|| start(at, target, table(target), STEPS_FOR_DATA))
            });
            // What looks like a fragment may be a function that the entry jumps to.
            let own = program.function_with_entry(span.start);
            let is_entry = own.is_some_and(|function| {
                let mut ranges = program.functions[function].ranges.iter();
                ranges.any(|&it| program.survey.ranges[it].may_touch_return_address)
            });
            // A callee may lie in code that no function accounts for.
            let calls = scan.references.iter().filter(|it| {
                it.role == Role::Call && program.function_with_entry(it.target).is_none()
            });
            let unknown = calls.map(|it| it.target).filter(|it| {
                !program.plt_slots.contains_key(it) && program.function_at(*it).is_none()
            });
            let entries = is_entry
                .then_some((span.start, STEPS_FOR_RETURN))
                .into_iter();
            let returning = entries
                .chain(unknown.map(|it| (it, STEPS_FOR_DATA)))
                .filter_map(|(entry, steps)| {
                    Some(Start {
                        source: entry,
                        fact: Fact {
                            at: entry,
                            place: Place::register(Gpr::RSP, Path::default().behind(0)?),
                            value: Value::Code(Subject::ReturnAddress, Some(0)),
                        },
                        steps,
                    })
                });
            (operands
                .map(|it| code(it.instruction, it.target))
                .chain(data))
            .chain(returning)
        })
        .chain(far)
        .collect()
}

/// Where to go on from variables and results. `calls` are those that are made through a pointer.
fn continuations(
    program: &Program<'_>,
    loaded: &Loaded<'_>,
    exits: &[(Addr, Exit, Path, Value)],
    calls: &[(Addr, Addr)],
) -> Vec<Start> {
    let starts = loaded.data_starts();
    // A variable may also be a field of the object that starts below it.
    let names_of = |exit: Exit| match exit {
        Exit::Variable(at) => {
            let object = starts[..starts.partition_point(|&it| it <= at)].last();
            [
                Some(exit),
                object.filter(|&&it| it != at).map(|&it| Exit::Variable(it)),
            ]
        }
        Exit::Result(_) => [Some(exit), None],
    };
    let mut users: FxHashMap<Exit, Vec<(Addr, Addr)>> = (exits.iter())
        .flat_map(|exit| names_of(exit.1).into_iter().flatten())
        .map(|name| (name, Vec::new()))
        .collect();
    if users.is_empty() {
        return Vec::new();
    }
    let stubs = program.plt_slots.iter();
    let stubs: FxHashMap<Addr, Addr> = stubs
        .filter_map(|(&stub, &slot)| Some((stub, loaded.function_behind(slot)?)))
        .collect();
    let found: Vec<(Exit, Addr)> = scans(program)
        .flat_map_iter(|(span, scan)| {
            let calls = scan.references.iter().filter(|it| it.role == Role::Call);
            let calls = calls.map(|it| {
                let callee = stubs.get(&it.target).unwrap_or(&it.target);
                (Exit::Result(*callee), it.instruction + it.length.into())
            });
            calls.chain((scan.data_uses(span)).map(|(at, target, _)| (Exit::Variable(target), at)))
        })
        .filter(|(name, _)| users.contains_key(name))
        .collect();
    // Each user, with the constant by which it names a variable.
    let near = found
        .into_iter()
        .chain(calls.iter().map(|it| (Exit::Result(it.0), it.1)));
    let near = near.map(|(name @ (Exit::Variable(it) | Exit::Result(it)), at)| (name, (at, it)));
    let far = loaded
        .far
        .operands()
        .map(|(at, constant, it)| (Exit::Variable(it), (at, constant)));
    for (name, user) in near.chain(far) {
        users.entry(name).and_modify(|it| it.push(user));
    }
    let mut starts = Vec::new();
    for &(source, exit, path, value) in exits {
        for name in names_of(exit).into_iter().flatten() {
            let place = |constant| match (exit, name) {
                (Exit::Variable(at), Exit::Variable(base)) => {
                    path.behind((at - base) as i64).map(|path| Place {
                        base: Base::Constant(constant),
                        path,
                    })
                }
                _ => Some(Place::register(Gpr::RAX, path)),
            };
            let users = users[&name].iter().take(MOST_USERS);
            starts.extend(users.filter_map(|&(at, constant)| {
                Some(Start {
                    source,
                    fact: Fact {
                        at,
                        place: place(constant)?,
                        value,
                    },
                    steps: STEPS_BEYOND,
                })
            }));
        }
    }
    starts
}

/// The addresses that a finding is about.
pub(super) fn addresses<'a>(
    loaded: &'a Loaded<'_>,
    finding: &Finding,
) -> impl Iterator<Item = Addr> + use<'a> {
    let (one, many) = match finding.subject {
        Subject::Address(address) if finding.how != Use::Distances => (Some(address), &[][..]),
        Subject::AnyFrom(first) => (None, loaded.table_around(first)),
        _ => (None, &[][..]),
    };
    one.into_iter().chain(many.iter().map(|word| word.1))
}
