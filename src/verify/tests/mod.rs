//! Faults injected between the rewriter's phases. The later phases build on them in good faith, so
//! the file is consistent in itself, claims and build id included.

mod inlining;

use std::borrow::Cow;
use std::fmt::Write as _;
use std::process::Command;

use super::{Report, examine};
use crate::backend::emit;
use crate::backend::output::Access;
use crate::backend::redirect::{Patch, Redirects};
use crate::backend::{self, Faults, Request};
use crate::format::elf::Elf;
use crate::format::elf::claims::ClaimKind;
use crate::format::elf::eh_frame::Cfa;
use crate::format::profile::Profile;
use crate::plan::{CopyIndex, FunctionPlan, Planner};
use crate::recover::{FunctionIndex, Program, Surveyed, TableKind};

/// How many places each kind of fault is tried at.
const TRIES: usize = 10;

fn compile(source: &str, flags: &[&str]) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let binary = dir.path().join("input");
    let compiler = if source.ends_with(".c") {
        "clang-22"
    } else {
        "clang++-22"
    };
    let status = Command::new(compiler)
        .arg(format!(
            "{}/testdata/programs/{source}",
            env!("CARGO_MANIFEST_DIR")
        ))
        .args(["-O2", "-fbasic-block-address-map", "-o"])
        .arg(&binary)
        .args(flags)
        .status();
    assert!(status.expect(compiler).success());
    std::fs::read(binary).unwrap()
}

/// Reverses the blocks of every function, and gives its first few edges clones to lead to.
fn profile(program: &Program<'_>) -> Profile {
    profile_with(program, false)
}

fn profile_with(program: &Program<'_>, inlines: bool) -> Profile {
    let mut text = "v1\n@frames.1 deferred\n".to_owned();
    for function in (0..program.functions.len()).map(FunctionIndex::new) {
        let Ok(graph) = program.graph(function) else {
            continue;
        };
        writeln!(text, "f {}", program.name(function)).unwrap();
        let mut ids: Vec<_> = graph.blocks.iter().map(|it| it.id.to_string()).collect();
        for block in graph
            .blocks
            .iter()
            .filter(|it| !it.has_indirect_jump)
            .take(4)
        {
            let Some(next) = block.successors.last().map(|&it| &graph.blocks[it]) else {
                continue;
            };
            let clone = format!("{}.1", next.id);
            if next.is_clonable() && !ids.contains(&clone) {
                writeln!(text, "p {} {}", block.id, next.id).unwrap();
                ids.push(clone);
            }
        }
        ids[1..].reverse();
        writeln!(text, "c {}", ids.join(" ")).unwrap();
        for (index, block) in graph.block_indices().zip(&graph.blocks).filter(|_| inlines) {
            let callees = graph
                .calls_in(index)
                .iter()
                .filter_map(|it| program.function_with_entry(it.target?));
            for callee in callees {
                writeln!(text, "@inline.1 {} {}", block.id, program.name(callee)).unwrap();
            }
        }
    }
    Profile::parse(text.as_bytes(), "test").unwrap()
}

fn planner<'a, 'data>(program: &'a Program<'data>, profile: &'a Profile) -> Planner<'a, 'data> {
    Planner {
        program,
        profile: Cow::Borrowed(profile),
        symbol_order: &[],
        is_excluded: &|_| false,
    }
}

/// Rewrites `program` with these faults, and verifies the result.
fn verdict(program: &Surveyed<'_>, profile: &Profile, faults: Faults<'_>) -> Report {
    let folder = tempfile::tempdir().unwrap();
    let request = Request {
        program,
        input: &folder.path().join("input"),
        output: &folder.path().join("output"),
        access: &Access::for_program(&std::env::current_exe().unwrap()).unwrap(),
        is_left_alone: &|_| false,
        sections: Default::default(),
        debug_info: Default::default(),
        debug_file: None,
        stays_stripped: false,
        suits_huge_pages: false,
        faults,
    };
    let built = backend::build(&request, planner(program, profile), &mut Default::default());
    let bytes = std::fs::read(built.unwrap().1.file.path()).unwrap();
    examine(program.image.file, &Elf::parse(&bytes).unwrap()).unwrap()
}

/// Spoils the `n`th place of its kind in a function, if there is one.
type Fault = fn(&mut FunctionPlan<'_>, usize) -> Option<()>;

/// Each fault must be rejected wherever it is put, in that function and with one of these words.
fn assert_rejected(input: &[u8], faults: &[(&str, Fault, &[&str])]) {
    assert_rejected_with(input, false, faults);
}

fn assert_rejected_with(input: &[u8], inlines: bool, faults: &[(&str, Fault, &[&str])]) {
    let file = Elf::parse(input).unwrap();
    let program = Program::load(&file).unwrap();
    let profile = profile_with(&program, inlines);
    let sound = verdict(&program, &profile, Faults::NONE);
    assert!(sound.difference.is_none(), "{sound:?}");
    assert!(
        sound.instructions > 100 && sound.unreachable_bytes == 0,
        "{sound:?}"
    );

    for &(what, fault, words) in faults {
        // Only counts places: each plan is spoilt many times over.
        let planned = planner(&program, &profile).plan_each(|mut plan| {
            let count = (0..).take_while(|&n| fault(&mut plan, n).is_some()).count();
            (0..count).map(move |n| (plan.graph.function, n))
        });
        let mut places = Vec::from_iter(planned.unwrap().functions.into_iter().flatten());
        assert!(!places.is_empty(), "there is no place for {what}");
        fastrand::Rng::with_seed(1).shuffle(&mut places);
        for &(function, n) in places.iter().take(TRIES) {
            let plan = &|plan: &mut FunctionPlan<'_>| {
                if plan.graph.function == function {
                    fault(plan, n).unwrap();
                }
            };
            let report = verdict(
                &program,
                &profile,
                Faults {
                    plan,
                    ..Faults::NONE
                },
            );
            let name = &program.name(function).into_owned();
            let Some(found) = report.difference else {
                panic!("{what} at place {n} of {name} was accepted");
            };
            let origin = found
                .reached_from
                .as_ref()
                .and_then(|it| it.function.as_ref());
            let is_in_data = found.function.is_none() && origin.is_none();
            assert!(
                (is_in_data || [found.function.as_ref(), origin].contains(&Some(name)))
                    && words.iter().any(|word| found.description.contains(word)),
                "{what} at place {n} of {name} was rejected as: {found}"
            );
        }
    }
}

const WRONG_CODE: &[&str] = &[
    "instructions differ",
    "stands for",
    "is gone",
    "operand",
    "not correspond",
    "rows differ",
    "call sites differ",
];

fn swapped_condition(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let blocks = function.graph.blocks.iter_mut();
    let branches = blocks.flat_map(|block| &mut block.branches);
    let condition = branches.filter_map(|it| it.condition.as_mut()).nth(n)?;
    *condition = condition.inverted()?;
    Some(())
}

/// An edge to a clone goes to the clone of another block.
fn wrong_clone(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let first = function.graph.blocks.len();
    let is_live = |index: &usize| function.copies[*index].pruned_to.is_none();
    let clones: Vec<_> = (first..function.copies.len()).filter(is_live).collect();
    let (&right, &wrong) = (clones.get(n)?, clones.get(n + 1)?);
    let edges = function.copies.iter_mut().flat_map(|copy| &mut copy.edges);
    for edge in edges.filter(|edge| edge.to.index() == right) {
        edge.to = CopyIndex::new(wrong);
    }
    Some(())
}

fn wrong_cfa_offset(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let (_, row) = function.graph.frame.as_mut()?.rows.get_mut(n)?;
    let Cfa::Offset(_, offset) = &mut row.cfa else {
        return None;
    };
    *offset += 8;
    Some(())
}

/// A call site lands where a later one does.
fn wrong_pad(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let sites = &mut function.graph.frame.as_mut()?.lsda.as_mut()?.call_sites;
    let calls = &function.graph.calls;
    let landing = sites
        .iter_mut()
        .filter(|it| !it.span.select(calls, |call| call.span.start).is_empty());
    let mut pads = landing.filter_map(|site| site.pad.as_mut()).skip(n);
    let pad = pads.next()?;
    *pad = *pads.find(|other| *other != pad)?;
    Some(())
}

fn wrong_type(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let types = &mut function.graph.frame.as_mut()?.lsda.as_mut()?.types;
    let caught = types.values_mut().nth(n)?;
    *caught = *caught + 8;
    Some(())
}

fn short_table(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let table = function.graph.tables.get_mut(n)?;
    let TableKind::Relative { overrun, .. } = &mut table.kind else {
        return None;
    };
    overrun.clear();
    table.targets.pop().map(drop)
}

fn swapped_entries(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let targets = &mut function.graph.tables.get_mut(n)?.targets;
    let other = targets.iter().position(|it| *it != targets[0])?;
    targets.swap(0, other);
    Some(())
}

/// The last operand that points into a table goes on using the old one.
fn old_table_kept(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    match &mut function.graph.tables.get_mut(n)?.kind {
        TableKind::Relative { users, .. } => users.pop().map(drop),
        TableKind::Absolute => None,
    }
}

fn label_left_behind(function: &mut FunctionPlan<'_>, n: usize) -> Option<()> {
    let words = &mut function.graph.label_words;
    (n < words.len()).then(|| {
        words.remove(n);
    })
}

#[test]
fn faults_in_code_and_unwind_data_are_rejected() {
    assert_rejected(
        &compile("exceptions.cpp", &[]),
        &[
            ("a swapped condition", swapped_condition, WRONG_CODE),
            ("a wrong clone", wrong_clone, WRONG_CODE),
            (
                "a wrong CFA offset",
                wrong_cfa_offset,
                &["unwind rows differ"],
            ),
            ("a wrong pad", wrong_pad, WRONG_CODE),
            ("a wrong type", wrong_type, &["actions differ"]),
        ],
    );
}

#[test]
fn faults_in_jump_tables_are_rejected() {
    assert_rejected(
        &compile("switches.c", &[]),
        &[
            ("a short table", short_table, &["at least"]),
            ("swapped entries", swapped_entries, WRONG_CODE),
            ("an old table", old_table_kept, &["beside its copy"]),
        ],
    );
}

#[test]
fn a_label_must_move_at_every_source() {
    for flags in [&["-fPIE", "-pie"], &["-fno-pic", "-no-pie"]] {
        let input = compile("computed_goto.c", flags);
        assert_rejected(
            &input,
            &[("a label left behind", label_left_behind, &["has moved to"])],
        );
    }
}

#[test]
fn faults_in_patches_and_claims_are_rejected() {
    let input = compile("odd_entries.c", &[]);
    let file = Elf::parse(&input).unwrap();
    let program = Program::load(&file).unwrap();
    let profile = profile(&program);
    let rejection = |redirects: &(dyn Fn(&mut Redirects) + Sync)| {
        let report = verdict(
            &program,
            &profile,
            Faults {
                redirects,
                ..Faults::NONE
            },
        );
        report.difference.map_or(String::new(), |it| it.description)
    };
    let entries = |redirects: &Redirects, name: &str| {
        let symbols = program.image.symbols.iter();
        let old = symbols
            .into_iter()
            .find(|it| it.name == name.as_bytes())
            .unwrap()
            .address;
        let mut functions = redirects
            .claims
            .iter()
            .filter(|it| it.kind == ClaimKind::Function);
        (old, functions.find(|it| it.old == old).unwrap().new)
    };
    // Writes a near jump over the entry of `name`, whether or not there is room.
    let force = |name: &'static str, destination: &'static str| {
        rejection(&|redirects| {
            let (address, target) = (
                entries(redirects, name).0,
                entries(redirects, destination).1,
            );
            let distance = emit::distance(address.unmoved() + 5, target).unwrap();
            let bytes = [&[0xe9], &distance.to_le_bytes()[..]].concat().into();
            redirects.patches.push(Patch { address, bytes });
        })
    };
    assert_eq!(force("three_bytes", "three_bytes"), "");
    let cases = [
        (
            force("loop_at_2", "loop_at_2"),
            "a branch lands inside a patch",
        ),
        (
            force("packed_b", "packed_b"),
            "neither its function nor padding",
        ),
        (force("three_bytes", "packed_c"), "instructions differ"),
        (force("marked", "marked"), "accounts for it"),
        (
            rejection(&|redirects| redirects.hops.clear()),
            "unwind rows differ",
        ),
        (
            rejection(&|redirects| redirects.claims.retain(|it| it.kind != ClaimKind::Pointer)),
            "but it has not moved",
        ),
    ];
    for (found, expected) in cases {
        assert!(found.contains(expected), "{found:?} lacks {expected:?}");
    }
}

/// Each function at fault with what is wrong, when `input` is rewritten with no regard for what it does with addresses.
fn faults_without_evidence(input: &[u8]) -> String {
    let file = Elf::parse(input).unwrap();
    let careful = Program::load(&file).unwrap();
    let sound = verdict(&careful, &profile(&careful), Faults::NONE);
    assert!(sound.difference.is_none(), "{sound:?}");
    let careless = careful.ignoring_evidence();
    let report = verdict(&careless, &profile(&careless), Faults::NONE);
    let faults = report.functions_at_fault.iter();
    faults
        .map(|it| format!("{}: {}\n", it.function, it.description))
        .collect()
}

#[test]
fn what_depends_on_the_old_place_is_rejected_in_every_function() {
    let fixed = ["-fno-pic", "-no-pie"];
    let cases: [(&str, &[&str], &[&str]); 7] = [
        (
            "../inputs/direct_read.c",
            &["-mcmodel=large", "-fPIE", "-pie"],
            &["by_name: the program reads"],
        ),
        (
            "reading_code.c",
            &[],
            &["by_argument: the program", "by_copy: the program reads"],
        ),
        (
            "code_bounds.c",
            &[],
            &[
                "also_in_section: a function has left",
                "hashed: the program reads",
            ],
        ),
        ("pointer_values.c", &[], &["on_8: a function has left"]),
        (
            "fixup_tables.c",
            &fixed,
            &["in_own_section: an instruction has moved"],
        ),
        (
            "split_stacks.c",
            &["-fsplit-stack", "-fuse-ld=gold"],
            &["deep: a call has moved"],
        ),
        (
            "hardened_loads.c",
            &["-mspeculative-load-hardening", fixed[0], fixed[1]],
            &["calls_and_loads: the program compares"],
        ),
    ];
    for (source, flags, expected) in cases {
        let found = faults_without_evidence(&compile(source, flags));
        for words in expected {
            assert!(found.contains(words), "{source} lacks {words:?}:\n{found}");
        }
    }
}

#[test]
fn no_address_may_move_beside_an_unknown_dynamic_tag() {
    let mut input = compile("function_pointers.c", &[]);
    let file = Elf::parse(&input).unwrap();
    let debug = file
        .dynamic
        .iter()
        .find(|it| it.tag == object::elf::DT_DEBUG)
        .unwrap();
    let offset = file
        .offset_of(crate::base::ids::Span::sized(debug.location - 8, 8))
        .unwrap()
        .0 as usize;
    input[offset + 3] = 0x08;
    let found = faults_without_evidence(&input);
    assert!(
        found.contains("in_code: an address has moved, but the dynamic tag 0x8000015"),
        "{found}"
    );
}
