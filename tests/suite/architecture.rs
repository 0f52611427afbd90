//! The source keeps the rules of docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("architecture::layers", |_| layers()),
        trial("architecture::no_circles", |_| no_circles()),
        trial("architecture::finds_a_circle", finds_a_circle),
    ]
}

/// What the verifier may not take from `x86`: all that reads or judges an instruction.
const NOT_FOR_VERIFY: [&str; 7] = [
    "Decoder",
    "Listing",
    "effects",
    "operation",
    "leaf",
    "encode",
    "flags",
];
/// Words that only these modules may use.
const RESERVED: [(&str, &[&str]); 6] = [
    ("iced_x86", &["x86", "verify"]),
    (".inverted()", &["x86", "backend"]),
    ("clap::", &["cli"]),
    ("println!", &["cli"]),
    ("io::stdout", &["cli"]),
    ("io::stderr", &["cli"]),
];

/// A file without its comments and unit tests.
struct Source {
    module: Vec<String>,
    text: String,
}

fn layers() {
    let page = fs::read_to_string(repository("docs/architecture.md")).unwrap();
    let (_, table) = page.split_once("| Folder |").unwrap();
    let quoted = |cell: &str| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(String::from));
    let rows = table.lines().skip(2).map_while(|row| {
        let cells = Vec::from_iter(row.split('|'));
        Some((quoted(cells.get(1)?).pop()?, quoted(cells.get(3)?)))
    });
    let allowed = BTreeMap::from_iter(rows);

    let (mut folders, mut faults) = (BTreeSet::new(), Vec::new());
    for source in sources(&repository("src"), &[]) {
        let (own, name) = (&source.module[0], source.module.join("::"));
        if ["lib", "main"].contains(&own.as_str()) {
            continue;
        }
        folders.insert(own.clone());
        for path in source.imports() {
            let is_listed = allowed.get(own).is_some_and(|it| it.contains(&path[0]));
            let is_shared = own == "verify"
                && path[0] == "x86"
                && path
                    .get(1)
                    .is_none_or(|it| NOT_FOR_VERIFY.contains(&it.as_str()));
            if is_shared || !(is_listed || path[0] == *own || path[0] == "base") {
                faults.push(format!("{name} uses {}", path.join("::")));
            }
        }
        for (word, owners) in RESERVED {
            if source.text.contains(word) && !owners.contains(&own.as_str()) {
                faults.push(format!("{name} uses {word}"));
            }
        }
    }
    assert_eq!(
        folders,
        allowed.into_keys().collect(),
        "the table must list every folder"
    );
    assert!(folders.len() <= 14);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn no_circles() {
    let found = in_circles(&repository("src"));
    assert!(found.is_empty(), "these import each other: {found:#?}");
}

fn finds_a_circle(dir: &Path) {
    fs::create_dir(dir.join("top")).unwrap();
    for (name, text) in [
        ("mod", "mod a; mod b; mod c; mod d; pub use self::{c::C};"),
        ("a", "use super::b::{x::{X, Y}, Z};"),
        ("b", "use super::C;"),
        ("c", "fn f() { crate::top::a::g() }"),
        ("d", "use super::a;"),
    ] {
        fs::write(dir.join(format!("top/{name}.rs")), text).unwrap();
    }
    assert_eq!(in_circles(dir), ["top::a", "top::b", "top::c"]);
}

/// The modules that lie on or between circles of imports among siblings.
fn in_circles(root: &Path) -> Vec<String> {
    let sources = sources(root, &[]);
    let modules = BTreeSet::from_iter(sources.iter().map(|it| it.module.clone()));
    // A name that a folder takes from one of its files stands for that file.
    let mut passed_on = BTreeMap::new();
    for source in &sources {
        for path in source.uses() {
            let path = path.strip_prefix(&["self".to_owned()]).unwrap_or(&path);
            let [child, name] =
                [0, path.len() - 1].map(|at| [&source.module, &path[at..=at]].concat());
            passed_on.extend(modules.contains(&child).then_some((name, child)));
        }
    }
    let mut edges = BTreeSet::new();
    for source in &sources {
        for path in source.imports() {
            let shared = (path.iter().zip(&source.module))
                .take_while(|(a, b)| a == b)
                .count();
            if let (Some(from), Some(to)) = (source.module.get(..=shared), path.get(..=shared)) {
                let to = passed_on
                    .get(to)
                    .filter(|_| !modules.contains(to))
                    .map_or(to, |it| it);
                edges.extend((from != to).then(|| (from.join("::"), to.join("::"))));
            }
        }
    }
    loop {
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
        if edges.len() == before {
            return starts.into_iter().collect();
        }
    }
}

fn sources(folder: &Path, module: &[String]) -> Vec<Source> {
    let read = |path: PathBuf| {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut module = module.to_vec();
        module.extend((name != "mod").then(|| name.clone()));
        if path.is_dir() && name != "tests" {
            return sources(&path, &module);
        } else if name == "tests" || path.extension().is_none_or(|it| it != "rs") {
            return Vec::new();
        }
        let text = fs::read_to_string(&path).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = product.lines().filter(|it| !it.trim().starts_with("//"));
        let text = Vec::from_iter(code).join("\n");
        vec![Source { module, text }]
    };
    files_in(folder).into_iter().flat_map(read).collect()
}

impl Source {
    /// The paths of its `use` items, as written.
    fn uses(&self) -> Vec<Vec<String>> {
        let items = self
            .text
            .match_indices("use ")
            .map(|(at, it)| at + it.len());
        items.flat_map(|at| paths(&mut &self.text[at..])).collect()
    }

    /// Every path that starts with `crate` or `super`, from the root of the crate.
    fn imports(&self) -> Vec<Vec<String>> {
        let starts = ["crate::", "super::"].map(|word| self.text.match_indices(word));
        let starts = starts.into_iter().flatten().map(|(at, _)| at);
        let whole = starts.filter(|&at| !self.text[..at].ends_with([':', '$']));
        let written = whole.flat_map(|at| paths(&mut &self.text[at..]));
        let absolute = |path: Vec<String>| match path.iter().take_while(|it| *it == "super").count()
        {
            0 => path[1..].to_vec(),
            up => [&self.module[..self.module.len() - up], &path[up..]].concat(),
        };
        written.map(absolute).filter(|it| !it.is_empty()).collect()
    }
}

/// Takes `a::{b, c::d}` from the start of `text`, as `a::b` and `a::c::d`.
fn paths(text: &mut &str) -> Vec<Vec<String>> {
    *text = text.trim_start();
    if let Some(rest) = text.strip_prefix('{') {
        let mut all = Vec::new();
        *text = rest;
        loop {
            all.extend(paths(text));
            let (skipped, rest) = text.split_at(text.find([',', '}']).unwrap() + 1);
            *text = rest;
            if skipped.ends_with('}') {
                return all;
            }
        }
    }
    let end = text.find(|it: char| !it.is_alphanumeric() && it != '_');
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    *text = rest.strip_prefix("::").unwrap_or(rest);
    let mut all = match (name, rest.starts_with("::")) {
        ("", _) => Vec::new(),
        (_, true) => paths(text),
        (_, false) => vec![Vec::new()],
    };
    all.iter_mut().for_each(|path| path.insert(0, name.into()));
    all
}
