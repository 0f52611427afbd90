//! What is done with an input. Errors are fine; a panic, a hang or a huge allocation is a finding.
//!
//! Each parser's result goes on through the job that uses it, where a wild value does its harm.
//! The working folder holds `subject`, the program that the inputs belong to, and its counts.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use super::profiles;
use crate::base::error::{Error, Result};
use crate::format::elf::{Elf, LE, PAGE, addr_map};
use crate::recover::Program;
use crate::report::compare::{Build, Comparison};
use crate::report::dump::Dump;
use crate::{InstrumentOptions, Profile, RewriteOptions, instrument, make_profile, rewrite};

static SUBJECT: LazyLock<Vec<u8>> = LazyLock::new(|| fs::read("subject").unwrap());
static FILE: LazyLock<Elf> = LazyLock::new(|| Elf::parse(&SUBJECT).unwrap());
static COUNTS: LazyLock<Vec<u8>> = LazyLock::new(|| fs::read("subject.counts").unwrap());

pub(super) fn prepare(name: &str) -> fn(&[u8]) {
    match name {
        "profile" => profile,
        "address-map" => address_map,
        "lsda" => lsda,
        "counts" => counts,
        "samples" => {
            let seed = profiles::branch_stacks(&Program::load(&FILE).unwrap());
            fs::write("corpus/samples/branch-stacks", seed).unwrap();
            measurements
        }
        "binary" => |input| drop(binary(input)),
        _ => panic!("there is no target {name}"),
    }
}

fn temporary(name: &str) -> PathBuf {
    env::temp_dir().join(name)
}

fn saved(bytes: &[u8]) -> PathBuf {
    fs::write(temporary("input"), bytes).unwrap();
    temporary("input")
}

fn rewrite_and_verify(input: &Path, profile: &Profile) -> Result<()> {
    let options = RewriteOptions::default();
    let summary = rewrite(input, profile, &temporary("output"), &options)?;
    match (summary.skipped.iter()).any(|it| it.reason == crate::job::rewrite::REJECTED) {
        true => Err(Error::CheckFailed(summary.warnings.join("\n"))),
        false => Ok(()),
    }
}

/// Whatever the profile, a sound program's rewrite must pass verification.
fn apply_to_subject(profile: &Profile) {
    let text = profile.to_string();
    let reread = Profile::parse(text.as_bytes(), "written").unwrap();
    assert_eq!(reread.to_string(), text);
    if let Err(Error::CheckFailed(cause)) = rewrite_and_verify(Path::new("subject"), profile) {
        panic!("{cause}");
    }
}

fn profile(input: &[u8]) {
    drop(crate::format::profile::parse_symbol_order(input, "order").map_err(|it| it.to_string()));
    match Profile::parse(input, "profile") {
        Ok(profile) => apply_to_subject(&profile),
        Err(error) => drop(error.to_string()),
    }
}

fn address_map(input: &[u8]) {
    let index = FILE.sections.iter().position(addr_map::is_map).unwrap();
    let offset_and_size = FILE.header.e_shoff.get(LE) as usize + 64 * index + 24;
    let mut bytes = [&SUBJECT, input].concat();
    let place = [SUBJECT.len(), input.len()].map(usize::to_le_bytes);
    bytes[offset_and_size..][..16].copy_from_slice(place.as_flattened());
    drop(move_everything(&bytes));
}

fn lsda(input: &[u8]) {
    let table = FILE.section(".gcc_except_table").unwrap();
    let (mut bytes, size) = (SUBJECT.clone(), input.len().min(table.bytes.len()));
    bytes[table.offset.0 as usize..][..size].copy_from_slice(&input[..size]);
    drop(move_everything(&bytes));
}

/// The input is a whole file, or else the start of a lane: most of a file is padding.
fn counts(input: &[u8]) {
    if input.starts_with(b"restitch") {
        return measurements(&with_directory_hash(input).unwrap_or_else(|| input.to_owned()));
    }
    let mut bytes = COUNTS.clone();
    let lane = bytes[PAGE as usize..].iter_mut();
    lane.zip(input).for_each(|(byte, new)| *byte = *new);
    measurements(&bytes);
}

/// A fuzzer would never find the hash of a changed directory.
fn with_directory_hash(file: &[u8]) -> Option<Vec<u8>> {
    let functions = u32::from_le_bytes(*file.get(20..)?.first_chunk()?) as usize;
    let hash = blake3::hash(file.get(64..64 + 12 * functions)?);
    Some([&file[..48], &hash.as_bytes()[..16], &file[64..]].concat())
}

fn measurements(input: &[u8]) {
    if let Ok((profile, summary)) =
        make_profile(Path::new("subject"), &[saved(input)], &Default::default())
    {
        drop(summary.to_string());
        apply_to_subject(&profile);
    }
}

fn profile_for(bytes: &[u8]) -> Result<Profile> {
    let file = Elf::parse(bytes)?;
    let text = profiles::moving_everything(&*Program::load(&file)?);
    Ok(Profile::parse(text.as_bytes(), "profile")?)
}

fn move_everything(bytes: &[u8]) -> Result<()> {
    let profile = profile_for(bytes)?;
    rewrite_and_verify(&saved(bytes), &profile)
}

/// The last byte of the header's padding chooses the command, or makes the input a debug file.
fn binary(input: &[u8]) -> Result<()> {
    match input.get(15).unwrap_or(&0) {
        1 => {
            let options = InstrumentOptions::default();
            instrument(&saved(input), &temporary("output"), &options).map(drop)
        }
        2 => {
            let file = Elf::parse(input)?;
            let program = Program::load(&file)?;
            drop(Dump::new(&program, None)?.to_string());
            drop(Dump::new(&program, Some("main"))?.to_string());
            let sound = Program::load(&FILE)?.with_mapped_blocks();
            let program = program.with_mapped_blocks();
            let builds = [&sound, &program].map(|it| Build::new(String::new(), it, None));
            Comparison::new(&builds, None, None)?.add_instructions(&builds, |_, _| true);
            Ok(())
        }
        3 => crate::verify(Path::new("subject"), &saved(input)),
        4 => {
            let options = RewriteOptions {
                debug_file: Some(saved(input)),
                ..RewriteOptions::default()
            };
            let profile = profile_for(&fs::read("indexed").unwrap())?;
            rewrite(
                Path::new("stripped"),
                &profile,
                &temporary("output"),
                &options,
            )
            .map(drop)
        }
        5 => {
            fs::write(temporary("input.dwp"), input).unwrap();
            let result = move_everything(&fs::read("split").unwrap());
            fs::remove_file(temporary("input.dwp")).unwrap();
            result
        }
        _ => move_everything(input),
    }
}
