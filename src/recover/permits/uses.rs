//! What the program does with code addresses: each is followed from every instruction that takes it.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::finding::{Finding, Use, Used};
use super::follow::{Exit, Fact, Follower};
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
    let code: u64 = program
        .image
        .code_sections
        .iter()
        .map(|it| it.span.size())
        .sum();
    let factor = (AMPLE_CODE / code.max(1)).clamp(1, GREATEST_FACTOR) as u32;
    let (mut used, mut seen) = (Vec::new(), FxHashSet::default());
    for round in 0..=ROUNDS {
        let follow = |follower: &mut Follower<'_>, start: &Start| {
            let trail = follower.follow(start.fact, start.steps * factor);
            let is_empty = trail.findings.is_empty() && trail.exits.is_empty();
            (!is_empty).then_some((start.source, trail))
        };
        let trails: Vec<_> = (starts.par_iter().with_min_len(64))
            .map_init(|| Follower::new(program, loaded), follow)
            .flatten_iter()
            .collect();
        let mut exits = Vec::new();
        for (source, trail) in trails {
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
        starts = continuations(program, &exits);
    }
    used.par_sort_unstable();
    used.dedup();
    used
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
    let starts = program.survey.data_starts.par_iter().copied();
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
            let tables = &tables;
            let data = scan.data_uses(span).filter_map(move |(at, target, usage)| {
                if usage != Usage::Access && loaded.is_bound(target) {
                    return Some(code(at, target));
                }
                let is_foreign =
                    |&first: &Addr| program.function_at(first) != program.function_at(at);
                let value = Value::Table {
                    address: target,
                    has_index: false,
                };
                (words.contains(target) && loaded.leads_to_code(target)
                    || tables.get(&target).is_some_and(is_foreign))
                .then(|| start(at, target, value, STEPS_FOR_DATA))
            });
            let is_entry =
                scan.may_touch_return_address && program.function_with_entry(span.start).is_some();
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
        .collect()
}

/// Where to go on from variables and results.
fn continuations(program: &Program<'_>, exits: &[(Addr, Exit, Path, Value)]) -> Vec<Start> {
    let starts = &program.survey.data_starts;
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
    let mut users: FxHashMap<Exit, Vec<Addr>> = (exits.iter())
        .flat_map(|exit| names_of(exit.1).into_iter().flatten())
        .map(|name| (name, Vec::new()))
        .collect();
    if users.is_empty() {
        return Vec::new();
    }
    let found: Vec<(Exit, Addr)> = scans(program)
        .flat_map_iter(|(span, scan)| {
            let calls = scan.references.iter().filter(|it| it.role == Role::Call);
            let calls =
                calls.map(|it| (Exit::Result(it.target), it.instruction + it.length.into()));
            calls.chain((scan.data_uses(span)).map(|(at, target, _)| (Exit::Variable(target), at)))
        })
        .filter(|(name, _)| users.contains_key(name))
        .collect();
    for (name, user) in found {
        users.entry(name).or_default().push(user);
    }
    let mut starts = Vec::new();
    for &(source, exit, path, value) in exits {
        for name in names_of(exit).into_iter().flatten() {
            let place = match (exit, name) {
                (Exit::Variable(at), Exit::Variable(base)) => {
                    path.behind((at - base) as i64).map(|path| Place {
                        base: Base::Constant(base),
                        path,
                    })
                }
                _ => Some(Place::register(Gpr::RAX, path)),
            };
            let users = users[&name].iter().take(MOST_USERS);
            starts.extend(users.filter_map(|&at| {
                Some(Start {
                    source,
                    fact: Fact {
                        at,
                        place: place?,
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
