//! The page of `restitch diff --html`, used in headless Chromium by the scripts of `testdata/page`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// A legal symbol that would run as script if the page took it for markup.
const MARKUP: &str = "</script><img/src=x/onerror=document.title=1><!--&amp;";

pub fn trials() -> Vec<Trial> {
    vec![
        trial("page::search_sort_and_open", search_sort_and_open),
        trial("page::work_in_a_narrow_window", work_in_a_narrow_window),
    ]
}

/// What the script saw.
fn browse(dir: &Path, page: &Path, script: &str, window: &str) -> Value {
    let script = fs::read_to_string(testdata(script)).unwrap();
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
        format!("--window-size={window}"),
        "--virtual-time-budget=10000",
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

    let seen = browse(dir, &page, "page/use.js", "1400,1000");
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

fn work_in_a_narrow_window(dir: &Path) {
    let (input, output, page) = (dir.join("input"), dir.join("output"), dir.join("page.html"));
    cmd![
        "gcc",
        "-nostdlib",
        "-static",
        testdata("page/work.s"),
        "-o",
        input
    ]
    .text();
    rewrite(
        &input,
        "v1\nf worse\nc 0 8 4\nf better\nc 0 8 4\n",
        &output,
        &[],
    );
    // No block of `spread` is as hot as that of `peak_more`, but together they are hotter.
    let counts = "v1\nf worse\ng 0:5,4:5 4:5\nf better\ng 0:50,8:50 8:50\n\
                  f spread\ng 0:10,5:10 5:10,13:10 13:10,21:10 21:10,29:10 29:10\n\
                  f peak_more\ng 0:40\nf peak\ng 0:1\nf heavy\ng 0:700\n";
    let profile = dir.join("counts.profile");
    fs::write(&profile, counts).unwrap();
    restitch!["diff", input, output, "--profile", profile, "--html", page].text();

    let seen = browse(dir, &page, "page/work.js", "1024,768");
    let has =
        |value: &Value, text: &str| assert!(value.as_str().unwrap().contains(text), "{value}");
    assert_eq!(
        [&seen["code"]["worse"], &seen["code"]["heavy"]],
        ["all", "none"]
    );
    assert_eq!(seen["cell_owner"], "spread");
    has(&seen["verdict"], "better");
    assert_eq!(
        [&seen["changes"]["worse"], &seen["changes"]["better"]],
        ["▲ +5", "−50"]
    );
    assert!(seen["name_width"].as_u64() > Some(300), "{seen}");
    assert_eq!(seen["in_view"], true);

    assert_eq!(
        seen["moved"],
        json!({"marks": 2, "column": "2", "legend": true})
    );
    has(
        &seen["listings"][0],
        "je <block 8>\nadd $1,%eax\nret\nadd $2,%eax\nret\n",
    );
    has(
        &seen["listings"][1],
        "jne <block 4>\nadd $2,%eax\nret\nadd $1,%eax\nret\n",
    );
    for (step, block) in [
        ("followed", "block 4"),
        ("back_to_block", "block 0"),
        ("stepped", "block 8"),
        ("entered", "block 4"),
    ] {
        assert_eq!(seen[step], json!([block, block]), "{step}");
    }
    assert_eq!(seen["tab_stops"], 3);
    assert_eq!(seen["second_row"][0], seen["second_row"][1]);

    assert_eq!([&seen["back"], &seen["exact"]], ["peak"; 2]);
    assert_eq!(seen["unlisted"][0], Value::Null);
    has(&seen["unlisted"][1], "No function named _start is listed");
    has(&seen["no_match"], "functions that differ or ran");
}
