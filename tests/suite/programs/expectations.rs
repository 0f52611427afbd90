//! Every function of a test program must be moved, unless the program declares otherwise.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use wildmatch::WildMatch;

use super::declaration::{Build, Declaration};
use crate::support::*;

/// A function or fragment that one of our objects defines.
pub struct Own {
    /// Demangled, without parameters or a suffix such as `.cold` or `.isra.0`.
    name: String,
    symbol: String,
    address: u64,
}

impl Own {
    pub fn is_in(&self, function: &Function) -> bool {
        function.contains(self.address)
    }
}

/// Addresses let the checks work once `binary` has been stripped.
pub fn own_functions(binary: &Path, objects: &[PathBuf]) -> Vec<Own> {
    let listing = llvm!["llvm-nm", "--defined-only", "-j"]
        .args(objects)
        .text();
    let defined: BTreeSet<_> = listing.lines().collect();
    let bytes = fs::read(binary).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let is_code = |symbol: &object::Symbol| {
        // lld lets an ifunc's symbol name a stub of its own.
        let section = symbol
            .section_index()
            .map(|it| file.section_by_index(it).unwrap());
        let is_stub = section.is_some_and(|it| it.name() == Ok(".iplt"));
        symbol.kind() == SymbolKind::Text && !is_stub || symbol.name().unwrap().contains(".__part.")
    };
    let ours = file.symbols().filter(is_code).filter_map(|it| {
        let symbol = *defined.get(it.name().unwrap())?;
        let stem = symbol.split('.').next().unwrap();
        let options = cpp_demangle::DemangleOptions::new().no_params();
        let demangled = cpp_demangle::Symbol::new(stem)
            .ok()
            .filter(|_| stem.starts_with("_Z"));
        let name = demangled.and_then(|it| it.demangle_with_options(&options).ok());
        Some(Own {
            name: name.unwrap_or(stem.to_owned()),
            symbol: symbol.to_owned(),
            address: it.address(),
        })
    });
    ours.filter(|it| it.address != 0).collect()
}

/// Returns the addresses of the functions whose old bodies must never run.
pub fn check(
    declaration: &Declaration,
    build: &Build,
    ours: &[Own],
    output: &Shuffled,
) -> BTreeSet<u64> {
    let is_named = |own: &Own, patterns: &[&str]| {
        patterns
            .iter()
            .any(|it| WildMatch::new(it).matches(&own.name))
    };
    let mut problems = Vec::new();
    let mut moved = BTreeSet::new();
    let mut skips_seen = 0;
    for own in ours {
        let function = output.dump.containing(own.address);
        let skipped = match function {
            Some(function) => output.reason_to_skip(function),
            None => Some("no function was found there"),
        };
        let required_skip = declaration.lines("skipped").into_iter().find_map(|line| {
            let (names, cause) = line.split_once(" because ").unwrap_or((line, ""));
            is_named(own, &Vec::from_iter(names.split(' '))).then_some(cause)
        });
        skips_seen += usize::from(required_skip.is_some());
        match (required_skip, skipped) {
            (Some(cause), Some(reason)) if reason.to_lowercase().contains(cause) => {}
            (Some(cause), _) => problems.push(format!(
                "{} must be skipped ({cause}), not {skipped:?}",
                own.symbol
            )),
            _ if is_named(own, &declaration.words("may-stay")) => {}
            (None, Some(reason)) => problems.push(format!("{} is skipped: {reason}", own.symbol)),
            (None, None) => drop(moved.insert(function.unwrap().address)),
        }
    }
    if skips_seen < declaration.lines("skipped").len() {
        problems.push("a `skipped` line names no function".to_owned());
    }

    let owners = |name: &str| -> Vec<&Function> {
        let pieces = ours.iter().filter(|it| it.name == name);
        pieces
            .filter_map(|it| output.dump.containing(it.address))
            .collect()
    };
    for name in declaration.words("tables") {
        if owners(name).iter().all(|it| it.tables.is_empty()) {
            problems.push(format!("no jump table was found in {name}"));
        }
    }
    for name in declaration.words("split") {
        let pieces = owners(name);
        if pieces.len() < 2 || pieces.iter().any(|it| it.address != pieces[0].address) {
            problems.push(format!(
                "the {} fragments of {name} are not one function",
                pieces.len()
            ));
        }
    }
    assert!(problems.is_empty(), "{build}:\n{}", problems.join("\n"));
    moved
}
