//! Every copy of an instruction has the source position and inline stack of the original.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use iced_x86::{Decoder, FlowControl, Instruction, Mnemonic};
use object::{Object, ObjectSegment};

use crate::support::*;

/// `least` is how many instructions must be compared, so that an empty comparison fails.
#[track_caller]
pub fn assert_same_sources(output: &Shuffled, least: usize) {
    let pairs = instruction_pairs(output);
    let llvm = |binary: &Path| {
        llvm![
            "llvm-symbolizer",
            "--inlines",
            "--functions=short",
            "--obj",
            binary
        ]
    };
    let known = compare(output, &pairs, llvm, |text| {
        text.split_terminator("\n\n").map(str::to_owned).collect()
    });
    assert!(
        known >= least,
        "only {known} instructions have a source position"
    );

    // It reads neither split units nor 64-bit DWARF from Clang, and then names symbols instead.
    let sample: Vec<_> = pairs
        .iter()
        .copied()
        .step_by(pairs.len().div_ceil(1500))
        .collect();
    let gnu = |binary: &Path| {
        cmd![
            "addr2line",
            "--addresses",
            "--inlines",
            "--functions",
            "-e",
            binary
        ]
    };
    compare(output, &sample, gnu, |text| {
        let answers = text.split("\n0x");
        answers
            .map(|answer| {
                answer
                    .lines()
                    .skip(1)
                    .map(without_part)
                    .collect::<Vec<_>>()
                    .join("\n")
            })
            .collect()
    });
}

/// A function's name, where a tool gives that of one of its parts.
pub fn without_part(name: &str) -> &str {
    let suffixes = [".__part.", ".cold", ".eh"];
    suffixes
        .iter()
        .filter_map(|suffix| name.find(suffix))
        .min()
        .map_or(name, |end| &name[..end])
}

/// Returns how many of the answers have a line.
#[track_caller]
fn compare(
    output: &Shuffled,
    pairs: &[[u64; 2]],
    tool: impl Fn(&Path) -> Command,
    split: impl Fn(&str) -> Vec<String>,
) -> usize {
    let [before, after] = [(0, &output.input), (1, &output.path)].map(|(side, binary)| {
        let list = output.path.with_added_extension("addresses");
        let addresses: Vec<_> = pairs
            .iter()
            .map(|pair| format!("{:#x}\n", pair[side]))
            .collect();
        fs::write(&list, addresses.concat()).unwrap();
        let answers = split(&tool(binary).stdin(File::open(list).unwrap()).text());
        assert_eq!(answers.len(), pairs.len());
        answers
    });
    let mut known = 0;
    for ((pair, before), after) in pairs.iter().zip(before).zip(after) {
        // For code that no unit describes, the tools guess from symbols.
        let has_line = before
            .lines()
            .nth(1)
            .is_some_and(|it| !it.starts_with("??") && !it.ends_with(":?"));
        let is_described = has_line && before.contains('/');
        known += usize::from(is_described);
        assert!(
            before == after || !is_described && !after.contains('/'),
            "{pair:#x?} differ:\n{before}\n---\n{after}"
        );
    }
    known
}

/// The old and the new address of each moved instruction, found through the output's address map.
fn instruction_pairs(output: &Shuffled) -> Vec<[u64; 2]> {
    let bytes = [&output.input, &output.path].map(|it| fs::read(it).unwrap());
    let [before, after] = bytes
        .each_ref()
        .map(|it| object::File::parse(&**it).unwrap());
    let old_entries = old_entries(&after);
    let functions: BTreeMap<u64, &Function> = output
        .dump
        .functions
        .iter()
        .map(|it| (it.address, it))
        .collect();
    let mut pairs = Vec::new();
    for record in address_map(&output.path) {
        let Some(old_entry) = old_entries.get(&record.address) else {
            continue;
        };
        let blocks: BTreeMap<u32, &Block> = functions[old_entry]
            .blocks
            .iter()
            .map(|it| (it.id, it))
            .collect();
        for range in &record.ranges {
            for block in &range.blocks {
                let old = instructions(&before, blocks[&block.id].address, blocks[&block.id].size);
                let new = instructions(&after, range.address + block.offset, block.size);
                assert_eq!(old.len(), new.len(), "block {} of {old_entry:#x}", block.id);
                pairs.extend(std::iter::zip(old, new).map(|(old, new)| [old.ip(), new.ip()]));
            }
        }
    }
    pairs
}

/// The old entry of each new one, from the claims that the verifier checks.
fn old_entries(file: &object::File<'_>) -> BTreeMap<u64, u64> {
    use object::ObjectSection;
    let claims = file
        .section_by_name(".restitch.claims")
        .unwrap()
        .data()
        .unwrap();
    let word = |claim: &[u8], at: usize| u64::from_le_bytes(*claim[at..].first_chunk().unwrap());
    let functions = claims[4..].chunks(28).filter(|claim| claim[0] == 1);
    functions
        .map(|claim| (word(claim, 12), word(claim, 4)))
        .collect()
}

/// Leaves out the jumps and no-ops, which come and go.
fn instructions(file: &object::File<'_>, address: u64, size: u64) -> Vec<Instruction> {
    let bytes = file
        .segments()
        .find_map(|it| it.data_range(address, size).unwrap());
    let mut decoder = Decoder::with_ip(64, bytes.unwrap(), address, 0);
    let stays = |it: &Instruction| {
        it.flow_control() != FlowControl::UnconditionalBranch
            && !matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
    };
    decoder.iter().filter(stays).collect()
}
