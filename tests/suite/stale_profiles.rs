//! A profile applied to another build than the one that was measured.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("stale_profiles::lua", lua),
        trial("stale_profiles::unchanged_code", unchanged_code),
        trial("stale_profiles::changed_and_lost", changed_and_lost),
        trial("stale_profiles::llvm_hashes", llvm_hashes),
        trial("stale_profiles::name_suffixes", name_suffixes),
        trial("stale_profiles::rust_hashes", rust_hashes),
        trial("stale_profiles::stripped", stripped),
    ]
}

/// Applies `profile` to `program`, which must keep 85% of what its own profile saves.
fn assert_mostly_kept(
    dir: &Path,
    profile: &str,
    (program, fresh): (&Path, &Counted),
    arguments: &[&Path],
) -> Report {
    let label = format!("{:x}", seed_of(profile));
    let output = dir.join(&label);
    let report = rewrite(program, profile, &output, &[]);
    assert_same_run(program, &output, arguments);
    let saved = fresh.taken_branches - count(dir, &label, &output, arguments).taken_branches;
    let possible = fresh.taken_branches - fresh.taken_after_layout;
    assert!(possible > 0.2 * fresh.taken_branches, "little to gain");
    assert!(
        saved >= 0.85 * possible,
        "{saved} of {possible}: {report:?}"
    );
    report
}

fn lua(dir: &Path) {
    let builds = ["lua-previous", "lua", "lua-hardened"].map(|name| {
        let Corpus {
            program, training, ..
        } = corpus(name);
        (count(dir, name, &program, &[&training]), program, training)
    });
    for [(old, ..), (fresh, program, training)] in builds.array_windows() {
        let report = assert_mostly_kept(dir, &old.profile, (program, fresh), &[training]);
        let stale = report.stale.unwrap();
        assert!(
            stale.loose_percent > 1.0 && stale.lost_percent < 1.0,
            "{stale:?}"
        );
    }
}

/// Each build has a source file of its own name, as the suffixes of static functions depend on it.
fn build(dir: &Path, name: &str, flags: &str, link_flags: &str) -> PathBuf {
    let source = dir.join(name).with_extension("c");
    fs::copy(testdata("inputs/evolving.c"), &source).unwrap();
    compile(dir, source, &format!("{MAPPED_CLANG} {flags}"), link_flags)
}

fn without_lines(profile: &str, starts: &[&str]) -> String {
    let is_kept = |line: &&str| !starts.iter().any(|start| line.starts_with(start));
    let kept = profile.split_inclusive('\n').filter(is_kept);
    kept.collect()
}

/// The stated layout stands, even one that restitch would not choose.
fn unchanged_code(dir: &Path) {
    let old = build(dir, "old", "", "");
    let measured = count(dir, "old", &old, &[]).profile;
    let reversed = measured.lines().map(|line| match line.strip_prefix("c ") {
        Some(ids) => format!("c {}\n", Vec::from_iter(ids.rsplit(' ')).join(" ")),
        None => format!("{line}\n"),
    });
    let profile: String = reversed.collect();
    let (wanted, got) = (dir.join("wanted"), dir.join("got"));
    assert!(rewrite(&old, &profile, &wanted, &[]).stale.is_none());

    let relinked = build(
        dir,
        "new",
        "",
        "-Wl,--build-id=0x1234,-z,now,-z,noseparate-code",
    );
    let stale = rewrite(&relinked, &profile, &got, &["--strict"])
        .stale
        .unwrap();
    assert_eq!((stale.exact_percent, stale.changed_functions), (100.0, 0));
    assert_eq!(diff(&wanted, &got, None)["same_layout"], true);
    rewrite(&relinked, &measured, &got, &["--strict"]);
    assert_eq!(diff(&wanted, &got, None)["same_layout"], false);
}

fn changed_and_lost(dir: &Path) {
    let (old, new) = (build(dir, "old", "", ""), build(dir, "new", "-DNEXT", ""));
    let (profile, fresh) = (count(dir, "old", &old, &[]), count(dir, "new", &new, &[]));
    let report = assert_mostly_kept(dir, &profile.profile, (&new, &fresh), &[]);
    let stale = report.stale.as_ref().unwrap();
    let shares = [stale.exact_percent, stale.loose_percent, stale.lost_percent];
    assert!(shares.iter().all(|&share| share > 1.0), "{stale:?}");
    assert!(
        (shares.iter().sum::<f64>() - 100.0).abs() < 1e-6,
        "{stale:?}"
    );
    assert!((report.applied_percent + stale.lost_percent - 100.0).abs() < 1e-6);
    assert_eq!(report.skipped[0].function, "retired");

    let output = dir.join("gated");
    let attempt = |options| try_rewrite(&new, &profile.profile, &output, options);
    attempt(&["--min-applied", "99"])
        .assert_exit(1)
        .assert_stderr_has("retired");
    attempt(&["--strict"])
        .assert_exit(1)
        .assert_stderr_has("changed since");
    assert!(!output.exists());
    assert!(attempt(&[]).assert_exit(0).stdout.contains("% loosely"));

    // The same profile scores the build that it was not measured on.
    let comparison = diff(&old, &new, Some(&profile.path));
    let estimate = comparison["b"]["metrics"]["taken_branches"]
        .as_f64()
        .unwrap();
    assert!(
        (estimate / fresh.taken_branches - 1.0).abs() < 0.1,
        "{comparison}"
    );
    for (status, number) in [("changed", 2), ("removed", 1), ("added", 0)] {
        assert_eq!(comparison["statuses"][status], number, "{comparison}");
    }
}

fn llvm_hashes(dir: &Path) {
    let old = build(dir, "old", "-mllvm -emit-bb-hash", "");
    let new = build(dir, "new", "-mllvm -emit-bb-hash -DNEXT", "");
    let profile = without_lines(&count(dir, "old", &old, &[]).profile, &["@"]);
    assert!(profile.contains("\nh 0:"), "{profile}");
    assert!(
        rewrite(&old, &profile, &dir.join("same"), &["--strict"])
            .stale
            .is_none()
    );
    let fresh = count(dir, "new", &new, &[]);
    let stale = assert_mostly_kept(dir, &profile, (&new, &fresh), &[])
        .stale
        .unwrap();
    assert!(
        stale.exact_percent > 1.0 && stale.loose_percent > 30.0,
        "{stale:?}"
    );
}

fn name_suffixes(dir: &Path) {
    let [old, new] = ["old", "new"].map(|it| build(dir, it, "-funique-internal-linkage-names", ""));
    let profile = without_lines(&count(dir, "old", &old, &[]).profile, &["@"]);
    let output = dir.join("out");
    let report = rewrite(&new, &profile, &output, &["--strict"]);
    assert_eq!(report.stale.unwrap().renamed_functions, 3);
    assert_eq!(diff(&old, &new, None)["same_layout"], true);

    // Two entries that could both mean one function mean none.
    let name = profile.lines().find(|line| line.contains("score")).unwrap();
    let report = rewrite(&new, format!("{profile}{name}1\nc 0\n"), &output, &[]);
    assert_eq!(report.stale.unwrap().renamed_functions, 2);
    assert!(
        report
            .skipped
            .iter()
            .all(|it| it.function.contains("score"))
    );
    assert_eq!(report.skipped.len(), 2);
}

/// Instances of a generic function differ only in their hashes, and in their code.
fn rust_hashes(dir: &Path) {
    let source = dir.join("generic.rs");
    let text = r#"
        #[inline(never)]
        fn instance<const N: u64>(x: u64) -> u64 { std::hint::black_box(x) % N }
        fn main() { println!("{}", instance::<7>(90) + instance::<1000>(90)); }"#;
    fs::write(&source, text).unwrap();
    let [old, new] = ["old", "new"].map(|name| {
        let (output, metadata) = (dir.join(name), format!("-Cmetadata={name}"));
        let flags = ["-O", "-Cprefer-dynamic", "-Crpath"];
        cmd!["rustc", source, metadata, "-o", output]
            .args(flags)
            .text();
        output
    });
    let profile = count(dir, "old", &old, &[]).profile;
    let report = rewrite(&new, &profile, &dir.join("out"), &["--strict"]);
    let stale = report.stale.unwrap();
    assert!(
        stale.renamed_functions >= 3 && stale.exact_percent == 100.0,
        "{stale:?}"
    );
}

/// Without names or a map, functions are found by their code, and ids are offsets.
fn stripped(dir: &Path) {
    let [old, new] = [("old", ""), ("new", "-DNEXT")].map(|(name, flags)| {
        let flags = format!("-fno-basic-block-address-map {flags}");
        build(dir, name, &flags, "-s")
    });
    let (profile, fresh) = (count(dir, "old", &old, &[]), count(dir, "new", &new, &[]));
    let report = assert_mostly_kept(dir, &profile.profile, (&new, &fresh), &[]);
    let stale = report.stale.unwrap();
    assert!(
        stale.exact_percent > 1.0 && stale.loose_percent > 30.0,
        "{stale:?}"
    );
    assert!(diff(&old, &new, None)["statuses"]["changed"].as_u64() > Some(0));
}
