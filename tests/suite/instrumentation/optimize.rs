//! From a workload to a rewritten file in one command.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{plugin, plugin_host};
use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("instrumentation::optimize_lua", lua),
        trial("instrumentation::optimize_twice", twice),
        trial("instrumentation::short_callbacks_stay", short_callbacks),
        trial("instrumentation::optimize_library", library),
        trial("instrumentation::optimize_with_origin", with_origin),
    ]
}

/// The command up to the training command. Temporary files go to `dir/tmp`.
fn optimize(dir: &Path, input: &Path, output: &Path, options: &[&str]) -> Command {
    fs::create_dir_all(dir.join("tmp")).unwrap();
    let mut command = restitch!["optimize", input, "-o", output];
    command.current_dir(dir).env("TMPDIR", dir.join("tmp"));
    command.args(options).arg("--");
    command
}

fn lua(dir: &Path) {
    let (corpus, output) = (corpus("lua"), dir.join("out"));
    let options = [
        "--json",
        "--strict",
        "--save-profile",
        "saved",
        "--skip",
        "luaK_*",
    ];
    let mut command = optimize(dir, &corpus.program, &output, &options);
    command.env("RESTITCH_COUNTS", dir.join("elsewhere"));
    let summary: Value = command
        .arg("{}")
        .arg(&corpus.training)
        .outcome()
        .assert_exit(0)
        .json();
    let taken = |when: &str| summary["layout"][when]["taken_branches"].as_u64().unwrap();
    assert!(taken("after") * 2 < taken("before"), "{summary}");
    assert_eq!(summary["rewritten"], summary["requested"]);
    // Some that ran only once do not pay for their bytes.
    assert!(summary["rewritten"].as_u64() < summary["layout"]["functions"].as_u64());
    assert_same_run(&corpus.program, &output, &[&corpus.timing]);

    let symbols = symbols(&output);
    // Only inlined code that never ran has a cold part.
    let cold = symbols.get("luaV_execute.cold").map_or(0, |it| it.1);
    assert!(cold < symbols["luaV_execute.__old"].1 / 10, "{cold}");
    assert!(symbols.contains_key("luaK_code") && !symbols.contains_key("luaK_code.__old"));
    assert!(
        fs::read_to_string(dir.join("saved"))
            .unwrap()
            .contains("\nf luaV_execute\n")
    );
    assert_eq!(
        files_in(dir),
        ["out", "saved", "tmp"].map(|name| dir.join(name))
    );
    assert_eq!(files_in(&dir.join("tmp")).len(), 0);
}

/// A callback stays only where moving it would put a jump in the way of each call.
fn short_callbacks(dir: &Path) {
    let cases = [
        ("gcc -O1 -fno-pie", "-no-pie", false),
        ("gcc -O1 -fno-pie", "-no-pie -Wl,--emit-relocs", true),
        ("gcc -O1 -fpie", "-pie", true),
    ];
    for (compiler, link_flags, moves) in cases {
        let input = compile(dir, "inputs/short_callback.c", compiler, link_flags);
        let output = dir.join("out");
        optimize(dir, &input, &output, &["--keep-callbacks"])
            .arg("{}")
            .outcome()
            .assert_exit(0);
        cmd![&output].outcome().assert_exit(0);
        let symbols = symbols(&output);
        assert!(symbols.contains_key("main.__old"));
        assert_eq!(symbols.contains_key("next.__old"), moves, "{link_flags}");
    }
}

/// A stripped static file, and then the result again, in place.
fn twice(dir: &Path) {
    let (sample, program) = (testdata("sample/sample"), dir.join("it's here"));
    llvm!["llvm-strip", sample, "-o", program].text();
    for _ in 0..2 {
        let before = fs::read(&program).unwrap();
        let mut command = optimize(dir, &program, &program, &[]);
        let printed = command
            .args(["sh", "-c", r#"PATH={dir} "it's here""#])
            .text();
        for expected in [
            "the longest chain",
            "100.0% of the profile's weight",
            "predicted",
            "verified",
            "taken branches",
        ] {
            assert!(printed.contains(expected), "{printed}");
        }
        assert!(fs::read(&program).unwrap() != before);
        assert_same_run(&sample, &program, &[]);
    }
}

fn library(dir: &Path) {
    let (library, host, output) = (plugin(dir), plugin_host(dir, ""), dir.join("out.so"));
    symlink(&library, dir.join("libplugin.so")).unwrap();
    for name in ["libplugin.so.1", "libplugin.so", "{}"] {
        let mut command = optimize(dir, &library, &output, &[]);
        command
            .args(["env", "LD_LIBRARY_PATH={dir}"])
            .arg(&host)
            .arg(name)
            .text();
        assert!(symbols(&output).contains_key("work.__old"), "{name}");
        assert_eq!(cmd![host, output].text(), cmd![host, library].text());
        fs::remove_file(&output).unwrap();
    }
}

/// The program is named by a link, and finds its library from where it really is. The name
/// of a folder on the way is not for a shell to read.
fn with_origin(dir: &Path) {
    let [bin, lib] = ["bin", "lib"].map(|name| dir.join("my $(app)").join(name));
    for folder in [&bin, &lib] {
        fs::create_dir_all(folder).unwrap();
    }
    let library = plugin(&lib);
    let (link, output) = (dir.join("launcher"), bin.join("out"));
    symlink(plugin_host(&bin, "-Wl,-rpath,$ORIGIN/../lib"), &link).unwrap();
    let script = r#"file={} && test "${file##*/}" = launcher && {} libplugin.so.1.0"#;
    optimize(dir, &link, &output, &[])
        .args(["sh", "-c", script])
        .text();
    assert_same_run(&link, &output, &[Path::new("libplugin.so.1.0")]);
    assert_eq!(files_in(&lib), [library]);
}
