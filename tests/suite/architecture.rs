//! The source keeps the rules of docs/architecture.md.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![trial("architecture::imports", |_| imports())]
}

/// All that the verifier may share with the rewriter.
const FOR_VERIFY: [&str; 5] = ["ids", "error", "elf", "x86", "verify"];
/// What of `x86` it may not: all that reads or judges an instruction.
const NOT_FOR_VERIFY: [&str; 9] = [
    "crate::x86::Decoder",
    "Decoder, Field",
    "Listing",
    "effects::",
    "operation::",
    "leaf::",
    "encode::",
    "flags::",
    ".inverted()",
];
/// Words that only one module may use.
const RESERVED: [(&str, &str); 5] = [
    ("iced_x86", "x86"),
    ("clap::", "cli"),
    ("println!", "cli"),
    ("io::stdout", "cli"),
    ("io::stderr", "cli"),
];

fn imports() {
    let page = fs::read_to_string(repository("docs/architecture.md")).unwrap();
    let (_, table) = page.split_once("| Module |").unwrap();
    let rows = table.lines().skip(2).map_while(|row| row.split('|').nth(1));
    let order: Vec<&str> = rows
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    let rank = |module: &str| order.iter().position(|it| *it == module);

    let (mut modules, mut faults) = (vec![], vec![]);
    for top in files_in(&repository("src")) {
        let module = top.file_stem().unwrap().to_str().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        modules.push(module.to_owned());
        let may_use = |other: &str| {
            rank(other).is_some_and(|it| Some(it) <= rank(module))
                && (module != "verify" || FOR_VERIFY.contains(&other))
        };
        for path in sources(&top) {
            let text = fs::read_to_string(&path).unwrap();
            let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for line in product.lines().filter(|it| !it.trim().starts_with("//")) {
                let mut used = (line.split("crate::").skip(1)).flat_map(|rest| {
                    rest.split(|c: char| !c.is_alphanumeric() && c != '_')
                        .next()
                });
                let is_foreign = |&(word, owner): &_| {
                    // The verifier decodes for itself.
                    owner != module && (owner, module) != ("x86", "verify") && line.contains(word)
                };
                let is_shared =
                    module == "verify" && NOT_FOR_VERIFY.iter().any(|it| line.contains(it));
                if !used.all(may_use) || is_shared || RESERVED.iter().any(is_foreign) {
                    faults.push(format!("{}: {line}", path.display()));
                }
            }
        }
    }
    let mut listed = order.clone();
    listed.sort();
    modules.sort();
    assert_eq!(listed, modules, "the table must list every module");
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The Rust files at or below `path`, without those of unit tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        return files_in(path).iter().flat_map(|it| sources(it)).collect();
    }
    let is_source = path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs");
    Vec::from_iter(is_source.then(|| path.to_owned()))
}
