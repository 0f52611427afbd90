//! Faults put into real builds, to see what the job makes of verification's verdict.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use object::{Object, ObjectSymbol};

use super::*;
use crate::base::ids::{Addr, Span};
use crate::format::elf::Elf;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/testdata/sample/sample");

/// Overwrites the first new instruction of a function, if it has moved.
fn spoil(path: &Path, name: &str) {
    let bytes = fs::read(path).unwrap();
    let symbols = object::read::elf::ElfFile64::<object::LittleEndian>::parse(&*bytes).unwrap();
    if symbols.symbol_by_name(&format!("{name}.__old")).is_some() {
        let entry = Addr(symbols.symbol_by_name(name).unwrap().address());
        let offset = Elf::parse(&bytes).unwrap().offset_of(Span::sized(entry, 1));
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(&[0x0f, 0x0b], offset.unwrap().0).unwrap();
    }
}

/// Rewrites all of the sample that runs, and lets `fault` change each build.
fn rewrite_with(output: &Path, strict: bool, fault: impl Fn(&Path)) -> Result<RewriteSummary> {
    let input = MappedFile::open(SAMPLE.as_ref())?;
    let file = Elf::open(&input)?;
    let counts = [format!("{SAMPLE}.counts")];
    let (profile, _) = crate::make_profile(SAMPLE.as_ref(), &counts, &Default::default())?;
    let job = Job {
        input: &input,
        program: &Program::load(&file)?,
        output,
        access: &Access::for_program(SAMPLE.as_ref())?,
        options: &RewriteOptions {
            strict,
            ..RewriteOptions::default()
        },
    };
    let attempt = |left_alone: &LeftAlone, timings: &mut Timings| {
        build(&job, &profile, left_alone, timings).inspect(|built| fault(built.files.file.path()))
    };
    let checked = job.until_it_passes(attempt, LeftAlone::new(), &mut Timings::default())?;
    let summary = checked.summary.clone();
    commit(vec![checked], Vec::new(), || ()).map(|()| summary)
}

#[test]
fn a_rejected_function_is_left_as_skip_leaves_it() {
    let folder = tempfile::tempdir().unwrap();
    let [retried, skipped] = ["retried", "skipped"].map(|name| folder.path().join(name));
    let summary = rewrite_with(&retried, false, |it| spoil(it, "chain_length")).unwrap();
    let left = Vec::from_iter((summary.skipped.iter()).map(|it| (&*it.function, &*it.reason)));
    assert_eq!(left, [("chain_length", REJECTED)]);
    assert!(summary.verified && summary.rewritten > 0 && summary.applied_percent < 50.0);
    assert!(summary.warnings[0].contains("chain_length"), "{summary:?}");

    let counts = [format!("{SAMPLE}.counts")];
    let (profile, _) = crate::make_profile(SAMPLE.as_ref(), &counts, &Default::default()).unwrap();
    let options = RewriteOptions {
        skip: vec!["chain_length".into()],
        ..RewriteOptions::default()
    };
    rewrite(SAMPLE.as_ref(), &profile, &skipped, &options).unwrap();
    assert!(fs::read(&retried).unwrap() == fs::read(skipped).unwrap());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    // Another thread's child may hold our descriptor for a moment, so another process copies it.
    let script = r#"cp "$0" "$0.copy" && "$0.copy""#;
    let run = Command::new("sh")
        .args(["-c", script])
        .arg(retried)
        .output();
    assert_eq!(run.unwrap(), Command::new(SAMPLE).output().unwrap());
}

#[test]
fn strict_fails_instead() {
    let folder = tempfile::tempdir().unwrap();
    let result = rewrite_with(&folder.path().join("out"), true, |it| {
        spoil(it, "chain_length")
    });
    assert!(matches!(&result, Err(Error::CheckFailed(it)) if it.contains("chain_length")));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_fault_that_leaving_alone_does_not_cure_is_final() {
    let folder = tempfile::tempdir().unwrap();
    let builds = std::cell::Cell::new(0);
    let change_entry = |path: &Path| {
        builds.set(builds.get() + 1);
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(&[0; 8], 24).unwrap();
    };
    let result = rewrite_with(&folder.path().join("out"), false, change_entry);
    assert!(matches!(result, Err(Error::CheckFailed(_))), "{result:?}");
    assert!(builds.get() <= 2);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
