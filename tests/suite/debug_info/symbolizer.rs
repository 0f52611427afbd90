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
    let [before, after] = ask(output, &pairs, llvm, |text| {
        text.split_terminator("\n\n").map(str::to_owned).collect()
    });
    let mut known = 0;
    for ((pair, before), after) in pairs.iter().zip(&before).zip(&after) {
        // For code that no unit describes, the tools guess from symbols.
        let is_described = before.contains('/') || after.contains('/');
        known += usize::from(is_described);
        assert!(
            before == after || !is_described,
            "{pair:#x?} differ:\n{before}\n---\n{after}"
        );
    }
    assert!(
        known >= least,
        "only {known} instructions have a source position"
    );

    let step = pairs.len().div_ceil(1000);
    let sample: Vec<_> = pairs.iter().copied().step_by(step).collect();
    let gnu = |binary: &Path| cmd!["addr2line", "--addresses", "--inlines", "-e", binary];
    let positions = |answer: &str| {
        answer
            .lines()
            .skip(1)
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let [old, new] = ask(output, &sample, gnu, |text| {
        text.split("\n0x").map(positions).collect()
    });
    for (((pair, old), new), by_llvm) in sample
        .iter()
        .zip(old)
        .zip(new)
        .zip(before.iter().step_by(step))
    {
        // It cannot read all that compilers write, and then sees less of the input than LLVM does.
        let depth = if old.len() == by_llvm.lines().count() / 2 {
            usize::MAX
        } else {
            1
        };
        let agrees = old.iter().take(depth).eq(new.iter().take(depth));
        // It also takes the wrong file for the start of a DWARF 5 sequence that names none.
        let is_as_llvm = by_llvm.contains(&format!("{}:", new[0].split(" (").next().unwrap()));
        let agrees = agrees || is_as_llvm && old.iter().skip(1).eq(new.iter().skip(1));
        assert!(
            agrees || !old[0].contains('/'),
            "{pair:#x?} differ: {old:#?} {new:#?}"
        );
    }
}

/// A function's name, where a tool gives that of one of its parts.
pub fn without_part(name: &str) -> &str {
    let suffixes = ["..part", ".__part.", ".cold", ".eh"];
    suffixes
        .iter()
        .filter_map(|suffix| name.find(suffix))
        .min()
        .map_or(name, |end| &name[..end])
}

/// What a tool says of the old addresses in the input, and of the new ones in the output.
#[track_caller]
fn ask<T>(
    output: &Shuffled,
    pairs: &[[u64; 2]],
    tool: impl Fn(&Path) -> Command,
    split: impl Fn(&str) -> Vec<T>,
) -> [Vec<T>; 2] {
    [(0, &output.input), (1, &output.path)].map(|(side, binary)| {
        let list = output.path.with_added_extension("addresses");
        let addresses: Vec<_> = pairs
            .iter()
            .map(|pair| format!("{:#x}\n", pair[side]))
            .collect();
        fs::write(&list, addresses.concat()).unwrap();
        let answers = split(&tool(binary).stdin(File::open(list).unwrap()).text());
        assert_eq!(answers.len(), pairs.len());
        answers
    })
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
        .section_by_name(".debug.restitch.claims")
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
