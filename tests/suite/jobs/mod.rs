//! What surrounds a rewrite: sets of files, work in place, rights, timing, and the user's command.

mod in_place;
mod rights;
mod sets;
mod timing;
mod training;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    let areas = [
        in_place::trials(),
        timing::trials(),
        sets::trials(),
        rights::trials(),
        training::trials(),
    ];
    areas.into_iter().flatten().collect()
}

/// restitch in `dir`, with these words and, unless it is empty, `script` as a command for a shell.
fn job(dir: &Path, words: &str, script: &str) -> Command {
    job_under(dir, "", words, script)
}

fn job_under(dir: &Path, wrapper: &str, words: &str, script: &str) -> Command {
    fs::create_dir_all(dir.join("tmp")).unwrap();
    let mut command = cmd!["env", "--default-signal"];
    command.args(wrapper.split_whitespace());
    command.arg(restitch_path()).args(words.split(' '));
    command.current_dir(dir).env("TMPDIR", dir.join("tmp"));
    if !script.is_empty() {
        command.args(["--", "sh", "-c", script]);
    }
    command
}

fn shell(dir: &Path, script: &str) -> String {
    cmd!["sh", "-ec", script].current_dir(dir).text()
}

/// Copies the sample, its profile and its counts into `dir`.
fn sample(dir: &Path) -> PathBuf {
    for name in ["sample", "sample.profile", "sample.counts"] {
        cmd!["install", testdata("sample").join(name), dir].text();
    }
    dir.join("sample")
}

/// Makes `dir/prefix`, where `bin/host libplugin.so` uses `lib/libplugin.so.1.0` through two links.
fn prefix(dir: &Path) -> PathBuf {
    let [bin, lib] = ["bin", "lib"].map(|name| dir.join("prefix").join(name));
    for folder in [&bin, &lib] {
        fs::create_dir_all(folder).unwrap();
    }
    let host = [object("inputs/plugin_host.c", "gcc -O2")];
    link(&host, "gcc -Wl,-rpath,$ORIGIN/../lib", &bin.join("host"));
    let plugin = [object("inputs/plugin.c", "gcc -O2 -fPIC")];
    link(&plugin, "gcc -shared", &lib.join("libplugin.so.1.0"));
    symlink("libplugin.so.1.0", lib.join("libplugin.so.1")).unwrap();
    symlink("libplugin.so.1", lib.join("libplugin.so")).unwrap();
    dir.join("prefix")
}

/// Each file below a folder, with its mode and a hash of its contents, or with its text if it is a link.
fn tree(folder: &Path) -> BTreeMap<String, String> {
    let listing = cmd!["find", folder, "-mindepth", "1", "-printf", "%P\\n"].text();
    let describe = |name: &str| {
        let path = folder.join(name);
        let description = match path.read_link() {
            Ok(text) => format!("-> {}", text.display()),
            Err(_) => {
                let hash = fs::read(&path).ok().map(|it| blake3::hash(&it));
                format!("{:o} {hash:?}", mode(&path))
            }
        };
        (name.to_owned(), description)
    };
    listing.lines().map(describe).collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn has_moved(binary: &Path, function: &str) -> bool {
    symbols(binary).contains_key(&format!("{function}.__old"))
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    fs::read(a).unwrap() == fs::read(b).unwrap()
}
