//! Address maps: every version and feature is read, the output's is right, and recovery can do without.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::*;

const MAP: &str = "clang-22 -O2 -fbasic-block-address-map";

pub fn trials() -> Vec<Trial> {
    let with = |flags: &str| format!("{MAP} {flags}");
    let analysis = "-mllvm -pgo-analysis-map=func-entry-count,bb-freq,br-prob";
    let versions = [
        (
            "v0",
            "clang-14 -O2 -fbasic-block-sections=labels".to_owned(),
            "",
        ),
        (
            "v1",
            "clang-16 -O2 -fbasic-block-sections=labels".to_owned(),
            "",
        ),
        (
            "v2",
            "clang-19 -O2 -fbasic-block-address-map".to_owned(),
            "",
        ),
        (
            "v2_analysis",
            format!("clang-19 -O2 -fbasic-block-address-map {analysis}"),
            "",
        ),
        (
            "v2_ranges",
            "clang-19 -O2 -fbasic-block-address-map -fbasic-block-sections=all".to_owned(),
            "",
        ),
        ("v5_analysis", with(analysis), ""),
        (
            "v5_frequencies",
            with("-mllvm -pgo-analysis-map=bb-freq"),
            "",
        ),
        ("v5_hashes", with("-mllvm -emit-bb-hash"), ""),
        (
            "v5_ranges",
            with(&format!(
                "-fbasic-block-sections=all -mllvm -emit-bb-hash {analysis}"
            )),
            "",
        ),
        ("unique_names", with("-funique-internal-linkage-names"), ""),
        (
            "collected_by_mold",
            with("-ffunction-sections"),
            "-fuse-ld=mold -Wl,--gc-sections,--icf=all",
        ),
    ];
    let mut trials = Vec::from(versions.map(|(name, compiler, link_flags)| {
        trial(format!("address_maps::read::{name}"), move |dir| {
            for source in ["programs/switches.c", "programs/exceptions.cpp"] {
                is_read(
                    dir,
                    &compile(dir, source, &format!("{compiler} -w"), link_flags),
                );
            }
        })
    }));
    trials.extend([
        trial("address_maps::read::without_blocks", without_blocks),
        trial(
            "address_maps::read::with_counts_and_clones",
            with_counts_and_clones,
        ),
        trial("address_maps::read::thin_lto", thin_lto),
        trial(
            "address_maps::edges_are_the_compilers",
            edges_are_the_compilers,
        ),
        trial("address_maps::written", written),
        trial("address_maps::removed::exceptions", |dir| {
            same_without_map(
                dir,
                &compile(dir, "corpus/exceptions.cpp", MAPPED_CLANG, ""),
            );
        }),
    ]);
    for name in ["sqlite", "lua", "lua-nopic"] {
        let body = move |dir: &Path| same_without_map(dir, &corpus(name).program);
        trials.push(trial(format!("address_maps::removed::{name}"), body));
    }
    trials
}

/// The map gives `main` its ids, every mapped function moves, and the output works.
fn is_read(dir: &Path, input: &Path) {
    let output = shuffle(input, seed_of("maps"), &dir.join("out"));
    assert!(output.dump.function("main").is_mapped());
    for function in output.dump.functions.iter().filter(|it| it.is_mapped()) {
        assert_eq!(output.reason_to_skip(function), None, "{}", function.name);
    }
    assert_same_run(input, &output.poisoned(), &[]);
}

fn without_blocks(dir: &Path) {
    let flags =
        "-mllvm -basic-block-address-map-skip-bb-entries -mllvm -pgo-analysis-map=func-entry-count";
    let input = compile(dir, "programs/switches.c", &format!("{MAP} {flags}"), "");
    let output = shuffle(&input, 1, &dir.join("out"));
    assert!(
        output
            .moved()
            .iter()
            .any(|it| it.name == "nested" && !it.is_mapped())
    );
    assert_same_run(&input, &output.poisoned(), &[]);
}

/// Clang's own build of a profile has repeated ids, several ranges and the profile's counts in its map.
fn with_counts_and_clones(dir: &Path) {
    let source = "programs/switches.c";
    let plain = compile(dir, source, MAP, "");
    let profile = random_profile_of(&dump(&plain), 3, |it| it.is_mapped() && it.name != "main");
    assert!(profile.contains("\ng ") && profile.contains("\np "));
    let list = dir.join("list");
    std::fs::write(&list, profile).unwrap();
    let analysis = "-pgo-analysis-map=func-entry-count,bb-freq,br-prob";
    let sections = format!("-fbasic-block-sections=list={}", list.display());
    let mut clang = cmd![
        "clang-22",
        "-O2",
        "-fbasic-block-address-map",
        sections,
        testdata(source),
        "-o",
        plain
    ];
    clang
        .args([
            "-mllvm",
            analysis,
            "-mllvm",
            "-pgo-analysis-map-emit-bb-sections-cfg",
        ])
        .text();
    is_read(dir, &plain);
}

/// ThinLTO renames a static function that another unit comes to call.
fn thin_lto(dir: &Path) {
    let objects = ["programs/namesakes.c", "programs/namesakes_other.c"]
        .map(|it| object(it, "clang-22 -O2 -flto=thin"));
    let linker = "clang-22 -O2 -flto=thin -fuse-ld=lld -Wl,--lto-basic-block-address-map";
    let input = link(&objects, linker, &dir.join("input"));
    assert!(
        symbols(&input)
            .keys()
            .any(|it| it.starts_with("helper.llvm."))
    );
    is_read(dir, &input);
}

/// A map can list the compiler's own successors. Those that we recover from a plain build must be the same.
fn edges_are_the_compilers(dir: &Path) {
    for source in [
        "switches.c",
        "computed_goto.c",
        "exceptions.cpp",
        "forced_unwind.cpp",
    ] {
        for level in ["-O0", "-O2", "-Os"] {
            let (source, compiler) = (format!("programs/{source}"), MAP.replace("-O2", level));
            let dump = dump(&compile(dir, &source, &compiler, ""));
            let telling = compile(
                dir,
                &source,
                &format!("{compiler} -mllvm -pgo-analysis-map=br-prob"),
                "",
            );
            for record in address_map(&telling) {
                let function = dump.containing(record.address).unwrap();
                // No binary tells a jump to an empty block from one to whatever shares its address.
                let end = function.address + function.parts[0].size;
                let places = |ids: &[u32]| -> BTreeSet<u64> {
                    // Our successors leave out the pads.
                    let is_pad = |at| {
                        function
                            .blocks
                            .iter()
                            .any(|it| it.landing_pad && it.address == at)
                    };
                    let blocks = function.blocks.iter().filter(|it| ids.contains(&it.id));
                    blocks
                        .map(|it| it.address)
                        .filter(|&it| it != end && !is_pad(it))
                        .collect()
                };
                for (index, theirs) in record.ranges[0].blocks.iter().enumerate() {
                    let successors = record.analysis["PGO BB entries"][index]["Successors"]
                        .as_array()
                        .unwrap();
                    let successors = successors
                        .iter()
                        .map(|it| it["ID"].as_u64().unwrap() as u32);
                    let ours = function
                        .blocks
                        .iter()
                        .find(|it| it.id == theirs.id)
                        .unwrap();
                    let place = format!("block {} of {} at {level}", ours.id, function.name);
                    assert_eq!(ours.landing_pad, theirs.landing_pad, "{place}");
                    let (found, listed) = (
                        places(&ours.successors),
                        places(&Vec::from_iter(successors)),
                    );
                    // The compiler lets a computed goto reach every label, even those of other tables.
                    let is_narrowed =
                        ours.indirect_jump && function.name == "with_two_tables" && found.len() > 1;
                    assert!(
                        found == listed || is_narrowed && found.is_subset(&listed),
                        "{place}: {found:x?}, not {listed:x?}"
                    );
                }
            }
        }
    }
}

/// LLVM's tools find the new layout, and their idea of the input's blocks is ours.
fn written(dir: &Path) {
    let input = compile(dir, "programs/exceptions.cpp", MAPPED_CLANG, "");
    let dump = dump(&input);
    for record in address_map(&input) {
        let range = &record.ranges[0];
        let theirs = range
            .blocks
            .iter()
            .map(|it| (it.id, range.address + it.offset, it.size));
        let ours = dump.containing(record.address).unwrap().blocks.iter();
        assert_eq!(
            BTreeSet::from_iter(ours.map(|it| (it.id, it.address, it.size))),
            theirs.collect()
        );
    }

    let output = dir.join("out");
    let report = rewrite(
        &input,
        random_profile_of(&dump, 1, |it| it.is_mapped() && it.name != "main"),
        &output,
        &[],
    );
    let (records, symbols) = (address_map(&output), symbols(&output));
    assert_eq!(
        records.len(),
        report.rewritten + 1,
        "one record for each function, moved or not"
    );
    let listing = llvm![
        "llvm-objdump",
        "-d",
        "--symbolize-operands",
        "--no-show-raw-insn",
        output
    ]
    .text();
    let mut labels = BTreeSet::new();
    for (label, next) in listing.lines().zip(listing.lines().skip(1)) {
        if label.starts_with("<BB") && !next.starts_with('<') {
            labels.insert(u64::from_str_radix(next.split(':').next().unwrap().trim(), 16).unwrap());
        }
    }
    for range in records.iter().flat_map(|it| &it.ranges) {
        let last = range.blocks.last().unwrap();
        // Jumps to the landing pads of other parts may follow the blocks.
        let fits = |size: u64| {
            size.checked_sub(last.offset + last.size)
                .is_some_and(|it| it % 5 == 0)
        };
        assert!(
            symbols
                .values()
                .any(|it| it.0 == range.address && fits(it.1)),
            "no symbol for {:#x}",
            range.address
        );
        for block in range.blocks.iter().filter(|it| it.size > 0) {
            assert!(
                labels.contains(&(range.address + block.offset)),
                "no label for block {} at {:#x}",
                block.id,
                range.address
            );
        }
    }
}

fn same_without_map(dir: &Path, input: &Path) {
    let bare = dir.join("bare");
    cmd!["objcopy", "--remove-section=.llvm_bb_addr_map", input, bare].text();
    let (with_map, without) = (dump(input), dump(&bare));
    let without: BTreeMap<_, _> = without
        .functions
        .iter()
        .map(|it| (it.address, it))
        .collect();
    let mapped: Vec<_> = with_map
        .functions
        .iter()
        .filter(|it| it.is_mapped())
        .collect();
    let mut skipped = Vec::new();
    for function in &mapped {
        let other = without[&function.address];
        assert!(!other.is_mapped());
        if let Some(reason) = &other.skipped {
            skipped.push((&other.name, reason));
            continue;
        }
        assert_eq!(
            BTreeSet::from_iter(&other.tables),
            BTreeSet::from_iter(&function.tables),
            "{}",
            function.name
        );
        let (ours, truth) = (edges(other, function), edges(function, function));
        let (extra, missing) = (&ours - &truth, &truth - &ours);
        assert!(
            ours == truth,
            "{}: extra edges {extra:x?}, missing {missing:x?}",
            function.name
        );
    }
    assert!(
        mapped.len() > 50 && skipped.len() * 200 <= mapped.len(),
        "{skipped:#?}"
    );
}

/// A function's edges, as pairs of addresses of the non-empty blocks of `mapped`. Only the compiler knows
/// where it cut straight code into blocks, and which padding belongs to none, so those cuts must not matter.
fn edges(function: &Function, mapped: &Function) -> BTreeSet<(u64, u64)> {
    let filled = mapped.blocks.iter().filter(|it| it.size > 0);
    let start_by_end: BTreeMap<_, _> = filled
        .map(|it| (it.address + it.size, it.address))
        .collect();
    let starts_from = |address: u64| start_by_end.range(address + 1..).map(|it| *it.1);
    let by_id: BTreeMap<_, _> = function.blocks.iter().map(|it| (it.id, it)).collect();

    let mut edges = BTreeSet::new();
    for block in function.blocks.iter().filter(|it| it.size > 0) {
        let end = block.address + block.size;
        let covered: Vec<_> = starts_from(block.address)
            .take_while(|&it| it < end)
            .collect();
        edges.extend(covered.windows(2).map(|pair| (pair[0], pair[1])));
        let Some(&source) = covered.last() else {
            continue;
        };
        let successors = block.successors.iter().map(|it| by_id[it]);
        // An empty block that leads nowhere is the compiler's mark for the unreachable.
        let reachable = successors.filter(|it| it.size > 0 || !it.successors.is_empty());
        for successor in reachable.map(|it| it.address) {
            let Some(target) = starts_from(successor).next() else {
                continue;
            };
            let stays_inside = target == source && successor > source;
            if !stays_inside {
                edges.insert((source, target.max(successor)));
            }
        }
    }
    edges
}
