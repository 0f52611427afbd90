//! `restitch verify` against outputs with one bit flipped, and against outputs that were changed harmlessly.
//!
//! A mutant that passes must be shown, without the verifier, to mean what the output means: by
//! LLVM's disassembler and unwind-table dump, and by running it. `$RESTITCH_MUTANTS` sets how many
//! bits are flipped in each region.

mod exception_table;
mod listing;

use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use object::{Object, ObjectSection, SectionKind};

use crate::support::*;
use listing::Listing;

const FLIPS_PER_REGION: usize = 40;

pub fn trials() -> Vec<Trial> {
    let inputs = [
        ("exceptions.cpp", MAPPED_CLANG, "pie"),
        ("switches.c", "gcc -O2", "pie"),
        ("computed_goto.c", MAPPED_CLANG, "fixed"),
        ("odd_entries.c", "gcc -O2", "pie"),
    ];
    let flips = inputs.map(|(source, compiler, mode)| {
        trial(format!("mutants::bits::{source}"), move |dir| {
            flip_bits(&shuffled(dir, source, compiler, mode), seed_of(source))
        })
    });
    let others = [
        trial(
            "mutants::rejection_names_the_place",
            rejection_names_the_place,
        ),
        trial("mutants::build_id_is_no_evidence", build_id_is_no_evidence),
        trial("mutants::stripped_outputs", stripped_outputs),
        trial("mutants::damaged_files", damaged_files),
    ];
    flips.into_iter().chain(others).collect()
}

fn shuffled(dir: &Path, source: &str, compiler: &str, mode: &str) -> Shuffled {
    let (model, mode) = model_and_mode(mode);
    let compiler = format!("{compiler} {model}");
    let input = compile(dir, format!("programs/{source}"), &compiler, mode);
    shuffle(&input, seed_of(source), &dir.join("out"))
}

/// Verifies `bytes` as a rewrite of `input`. There are many such runs, so they go without `timeout`.
fn verify_bytes(input: &Path, bytes: &[u8]) -> Outcome {
    let path = input.with_added_extension("mutant");
    fs::write(&path, bytes).unwrap();
    let mut command = Command::new(restitch_path());
    command.args(["verify", "--json", "--threads=1"]);
    command.args([input, &path]).outcome()
}

fn flips_per_region() -> usize {
    env::var("RESTITCH_MUTANTS").map_or(FLIPS_PER_REGION, |count| count.parse().unwrap())
}

const JUMP_TABLES: &str = ".rodata.jump_tables";
const EXCEPTION_TABLES: &str = ".gcc_except_table.new";

fn stored(section: &object::Section) -> Range<usize> {
    let (offset, size) = section.file_range().unwrap_or_default();
    offset as usize..(offset + size) as usize
}

fn address_of(file: &object::File, offset: usize) -> u64 {
    let section = file
        .sections()
        .find(|it| stored(it).contains(&offset))
        .unwrap();
    section.address() + (offset - stored(&section).start) as u64
}

/// The file offsets of each region, and whether the listing describes all that is in it.
fn regions(input: &object::File, output: &object::File) -> Vec<(&'static str, Vec<usize>, bool)> {
    // A section that is renamed must not drop out of the test.
    let new_data = output
        .sections()
        .filter(|it| it.kind() == SectionKind::ReadOnlyData && it.address() != 0);
    for section in new_data {
        let name = section.name().unwrap();
        let is_old = input
            .section_by_name(name.trim_end_matches(".old"))
            .is_some();
        assert!(
            is_old
                || [
                    JUMP_TABLES,
                    EXCEPTION_TABLES,
                    ".eh_frame_hdr",
                    ".headers.old"
                ]
                .contains(&name),
            "{name}"
        );
    }
    let named = |name| Vec::from_iter(output.section_by_name(name).iter().flat_map(stored));
    assert!(!named(".eh_frame").is_empty() && !named(".eh_frame_hdr").is_empty());
    let (mut new_code, mut patches, mut pointers, mut kept) = (vec![], vec![], vec![], vec![]);
    for section in output.sections().filter(|it| it.address() != 0) {
        let (name, is_code) = (section.name().unwrap(), section.kind() == SectionKind::Text);
        let old = input.section_by_name(name);
        let Some(old) = old.filter(|old| old.address() == section.address()) else {
            new_code.extend(stored(&section).filter(|_| is_code));
            continue;
        };
        // These change in ways that the loader ignores: section numbers, and the build id.
        if name == ".dynsym" || name.starts_with(".note") || name.starts_with(".eh_frame") {
            continue;
        }
        let bytes = std::iter::zip(old.data().unwrap(), section.data().unwrap());
        for (offset, (before, after)) in stored(&section).zip(bytes) {
            match (before == after, is_code) {
                (true, _) => kept.push(offset),
                (false, true) => patches.push(offset),
                (false, false) => pointers.push(offset),
            }
        }
    }
    vec![
        ("new code", new_code, true),
        ("patches", patches, true),
        ("jump tables", named(JUMP_TABLES), true),
        ("exception tables", named(EXCEPTION_TABLES), true),
        ("frames", named(".eh_frame"), true),
        ("frame index", named(".eh_frame_hdr"), false),
        ("moved pointers", pointers, false),
        ("kept bytes", kept, true),
    ]
}

fn flip_bits(output: &Shuffled, seed: u64) {
    let (input, mut bytes) = (
        fs::read(&output.input).unwrap(),
        fs::read(&output.path).unwrap(),
    );
    let parse = |bytes| object::File::parse(bytes).unwrap();
    let pristine = bytes.clone();
    let file = parse(&*pristine);
    let tables = file.section_by_name(JUMP_TABLES);
    let tables = tables.map_or(0..0, |it| it.address()..it.address() + it.size());
    let listing = Listing::read(&output.path);
    let mut rng = fastrand::Rng::with_seed(seed);

    let mut rejected = 0;
    for (region, offsets, is_listed) in regions(&parse(&*input), &file) {
        let bits = offsets
            .iter()
            .flat_map(|&at| (0..8).map(move |bit| (at, bit)));
        let flips = rng.choose_multiple(bits, flips_per_region());
        let mut passed = 0;
        for &(offset, bit) in &flips {
            bytes[offset] ^= 1 << bit;
            let outcome = verify_bytes(&output.input, &bytes);
            let what = format!("bit {bit} at offset {offset:#x}, in {region},");
            match outcome.status.code() {
                Some(1 | 2) => rejected += 1,
                Some(0) => {
                    assert!(is_listed, "{what} was accepted");
                    let path = output.path.with_added_extension("survivor");
                    write_program(&path, &bytes);
                    if !listing.is_dead_padding(address_of(&file, offset))
                        && let Some(why) = listing.difference(&Listing::read(&path), &tables)
                    {
                        panic!("{what} was accepted, but {why}");
                    }
                    assert_same_run(&output.input, &path, &[]);
                    passed += 1;
                }
                _ => panic!("{what} led to {outcome}"),
            }
            bytes[offset] ^= 1 << bit;
        }
        if env::var_os("RESTITCH_MUTANTS").is_some() {
            println!("{region}: {} flips, {passed} harmless", flips.len());
        }
    }
    assert!(
        rejected > flips_per_region().min(1000),
        "few mutants were made"
    );
}

fn rejection_names_the_place(dir: &Path) {
    let (input, output) = (testdata("sample/sample"), dir.join("out"));
    rewrite(&input, "v1\nf chain_length\nc 0\n", &output, &[]);
    let text = restitch!["verify", input, output].text();
    assert!(
        text.starts_with("the output does what the input does"),
        "{text}"
    );

    // With the entry block alone in its part, the cold part starts with the next block.
    let dump = dump(&input);
    let block = &dump.function("chain_length").blocks[1];
    let (address, _) = symbols(&output)["chain_length.cold"];
    let mut bytes = fs::read(&output).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let offset = stored(&file.sections().find(|it| it.address() == address).unwrap()).start;
    const HLT: u8 = 0xf4;
    bytes[offset] = HLT;

    let input = &dir.join("in");
    fs::copy(testdata("sample/sample"), input).unwrap();
    let outcome = verify_bytes(input, &bytes);
    let place = format!(
        "function chain_length, block {}, input {:#x}, output {address:#x}",
        block.id, block.address
    );
    outcome
        .assert_exit(1)
        .assert_stderr_has(&place)
        .assert_stderr_has("the output has `hlt`");
    let difference = &outcome.json::<serde_json::Value>()["difference"];
    assert_eq!(difference["function"], "chain_length");
    assert_eq!(difference["block"], block.id);
    assert_eq!(difference["input_address"], block.address);
    assert_eq!(difference["output_address"], address);
    assert_eq!(difference["reached_from"]["block"], 0);
}

fn build_id_is_no_evidence(dir: &Path) {
    let output = shuffled(dir, "switches.c", "gcc -O2", "pie");
    let value = |bytes: &[u8]| {
        let file = object::File::parse(bytes).unwrap();
        let note = stored(&file.section_by_name(".note.gnu.build-id").unwrap());
        note.end - file.build_id().unwrap().unwrap().len()..note.end
    };
    let (input, mut bytes) = (
        fs::read(&output.input).unwrap(),
        fs::read(&output.path).unwrap(),
    );
    let (old_id, id) = (&input[value(&input)], value(&bytes));
    for replacement in [old_id, &vec![0xa5; old_id.len()]] {
        bytes[id.clone()].copy_from_slice(replacement);
        verify_bytes(&output.input, &bytes).assert_exit(0);
    }
    verify_bytes(&output.input, &input).assert_exit(0);

    let mut other = fs::read(compile(
        dir,
        "programs/odd_entries.c",
        "gcc -O2 -fPIE",
        "-pie",
    ))
    .unwrap();
    let id = value(&other);
    other[id].copy_from_slice(old_id);
    verify_bytes(&output.input, &other).assert_exit(1);
}

/// Some of these tools remove the claims. The same must be checked without them.
fn stripped_outputs(dir: &Path) {
    let inputs = [
        ("exceptions.cpp", MAPPED_CLANG, "pie"),
        ("switches.c", "gcc -O2", "pie"),
        ("computed_goto.c", MAPPED_CLANG, "fixed"),
    ];
    for (source, compiler, mode) in inputs {
        let output = shuffled(dir, source, compiler, mode);
        let report = |path: &Path| -> serde_json::Value {
            let outcome = restitch!["verify", "--json", output.input, path].outcome();
            outcome.assert_exit(0).json()
        };
        let whole = report(&output.path);
        for tool in ["strip".into(), "eu-strip".into(), llvm_tool("llvm-strip")] {
            let path = dir.join("stripped");
            cmd![tool, "-o", path, output.path].text();
            let stripped = report(&path);
            for field in ["patches", "tables", "moved_addresses"] {
                assert_eq!(
                    stripped[field], whole[field],
                    "{field} of {source}, {tool:?}"
                );
            }
        }
    }
}

/// Whatever is damaged, on either side, there is a verdict or an error.
fn damaged_files(dir: &Path) {
    let output = shuffled(dir, "exceptions.cpp", MAPPED_CLANG, "pie");
    let files = [&output.input, &output.path].map(|path| {
        llvm!["llvm-objcopy", "--strip-debug", path].text();
        fs::read(path).unwrap()
    });
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..4 * flips_per_region() {
        let mut files = files.clone();
        let bytes = &mut files[rng.usize(..2)];
        let sections = object::File::parse(&**bytes).unwrap();
        let mut areas: Vec<_> = sections.sections().map(|it| stored(&it)).collect();
        areas.retain(|area| area.len() > 8);
        // The file and program headers, and the section headers.
        areas.extend(
            [0..900, 0..900, bytes.len() - 2000..bytes.len()]
                .into_iter()
                .cycle()
                .take(30),
        );
        for _ in 0..rng.u8(1..4) {
            let area = rng.choice(&areas).unwrap();
            let start = rng.usize(area.clone());
            let end = area.end.min(start + rng.choice([1, 1, 4, 8]).unwrap());
            bytes[start..end].fill(rng.choice([0, 0xff, 0x7f, 0x80, start as u8]).unwrap());
        }
        if rng.u8(..20) == 0 {
            bytes.truncate(rng.usize(..bytes.len()));
        }
        let (input, path) = (dir.join("damaged-in"), dir.join("damaged-out"));
        fs::write(&input, &files[0]).unwrap();
        fs::write(&path, &files[1]).unwrap();
        let outcome = restitch!["verify", input, path].outcome();
        assert!(matches!(outcome.status.code(), Some(0..=2)), "{outcome}");
    }
}
