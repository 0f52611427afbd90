//! The page of `restitch diff --html`, used in headless Chromium by `testdata/page/use.js`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// A legal symbol that would run as script if the page took it for markup.
const MARKUP: &str = "</script><img/src=x/onerror=document.title=1><!--&amp;";

pub fn trials() -> Vec<Trial> {
    vec![trial("page::search_sort_and_open", search_sort_and_open)]
}

/// What the script saw.
fn browse(dir: &Path, page: &Path) -> Value {
    let script = fs::read_to_string(testdata("page/use.js")).unwrap();
    let (text, used) = (fs::read_to_string(page).unwrap(), dir.join("used.html"));
    assert!(!text.contains("src=\"") && !text.contains("href=") && !text.contains("url("));
    fs::write(&used, format!("{text}<script>{script}</script>")).unwrap();
    let mut chromium = cmd![
        "chromium",
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--window-size=1400,1000",
        format!("--user-data-dir={}", dir.join("browser").display()),
        "--dump-dom",
        used
    ];
    // Chromium refuses to run as root with its sandbox.
    let is_root = fs::metadata(&used).unwrap().uid() == 0;
    let dom = chromium.args(is_root.then_some("--no-sandbox")).text();
    let (_, seen) = dom.rsplit_once("<!--seen ").expect("the script failed");
    serde_json::from_str(seen.split_once("-->").unwrap().0).unwrap()
}

fn search_sort_and_open(dir: &Path) {
    let (input, output, page) = (dir.join("input"), dir.join("output"), dir.join("page.html"));
    let built = compile(dir, "inputs/evolving.c", MAPPED_CLANG, "");
    let renames = [
        format!("--redefine-sym=retired={MARKUP}"),
        "--redefine-sym=steady=_Z6steadyIiEvT_".into(),
    ];
    llvm!["llvm-objcopy", built, input].args(renames).text();
    let counted = count(dir, "input", &input, &[]);
    rewrite(&input, &counted.profile, &output, &[]);
    fs::write(&counted.path, counted.profile + "f gone\nc 0\ng 0:1234\n").unwrap();
    restitch![
        "diff",
        input,
        output,
        "--profile",
        counted.path,
        "--html",
        page
    ]
    .text();

    let seen = browse(dir, &page);
    let comparison = diff(&input, &output, Some(&counted.path));
    let functions = comparison["functions"].as_array().unwrap();
    let texts = |key: &str| -> Vec<String> { serde_json::from_value(seen[key].clone()).unwrap() };
    let mut names = texts("at_first");
    assert_eq!((names.len(), names[0].as_str()), (functions.len(), "score"));
    assert!(names.contains(&MARKUP.into()), "{names:?}");
    assert_eq!(seen["images"], 0);

    names.sort();
    assert_eq!(texts("by_name"), names);
    names.reverse();
    assert_eq!(texts("by_name_again"), names);
    let mut weights = Vec::from_iter(functions.iter().map(|it| it["weight"].as_u64().unwrap()));
    weights.sort_by(|a, b| b.cmp(a));
    assert_eq!(seen["by_weight"], json!(weights));

    let steady = json!(["void steady<int>(int)"]);
    assert_eq!(
        [&seen["demangled_search"], &seen["mangled_search"]],
        [&steady; 2]
    );
    assert_eq!(seen["vain_search"], json!([]));
    assert_eq!(seen["opened"], steady[0]);

    let mut command = restitch!["diff", input, output, "--function=score", "--json"];
    let score: Value = command.arg("--profile").arg(&counted.path).outcome().json();
    let blocks = ["a", "b"].map(|it| score["functions"][0][it]["blocks"].as_array().unwrap());
    let drawn = || {
        blocks
            .iter()
            .copied()
            .flatten()
            .filter(|it| it["size"] != 0)
    };
    let edges = drawn().flat_map(|it| it["edges"].as_array().unwrap());
    let clones = drawn()
        .filter(|it| it["id"].as_str().unwrap().contains('.'))
        .count();
    assert!(clones > 0);
    let arcs = edges
        .filter(|it| it["taken"] == true && it["count"] != 0)
        .count();
    assert_eq!(
        seen["score"],
        json!({"blocks": drawn().count(), "clones": clones, "arcs": arcs})
    );
    let first_instruction = blocks[0][0]["instructions"][0].as_str().unwrap();
    assert!(
        seen["code"]
            .as_str()
            .unwrap()
            .starts_with(first_instruction)
    );

    assert_eq!(
        seen["skipped"],
        json!(["gone", "no function of that name is in the binary", "1,234"])
    );
    assert!(
        seen["heat_colours"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it.as_u64() > Some(4))
    );
}
