//! A [`Comparison`] as one page that needs no other file and no network.
//!
//! All that comes from the binaries is JSON, which the script puts on the page as text. Each
//! function's blocks are a line of their own, parsed only when it is opened.

use std::io::{self, Write};

use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;

use super::budget::{Share, drawn_edges};
use super::heat::heat_maps;
use super::{findings, profile_figures, readable, size_figures};
use crate::report::compare::{Comparison, FunctionDiff, Placed};

const MARKUP: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 2] = [include_str!("page.js"), include_str!("blocks.js")];

pub(crate) fn write(
    comparison: &Comparison,
    shares: &[Share],
    out: &mut dyn Write,
) -> io::Result<()> {
    let skipped = comparison.skipped.iter();
    let overview = json!({
        "paths": [comparison.a.path, comparison.b.path],
        "has_profile": comparison.a.metrics.is_some(),
        "findings": findings(comparison),
        "size_figures": size_figures(comparison),
        "profile_figures": profile_figures(comparison),
        "heat_maps": heat_maps(comparison),
        "functions": comparison.functions.par_iter().map(row).collect::<Vec<_>>(),
        "skipped": Vec::from_iter(skipped.map(|it| (readable(&it.function), &it.reason, it.weight))),
    });
    out.write_all(MARKUP.replace("/* style */", STYLE).as_bytes())?;
    writeln!(out, r#"<script id="overview" type="application/json">"#)?;
    writeln!(out, "{}</script>", inert(&overview)?)?;

    write!(out, r#"<script id="blocks" type="text/plain">"#)?;
    for (function, &share) in comparison.functions.iter().zip(shares) {
        if share != Share::Nothing {
            write!(out, "{}", inert(&function.sides().map(|it| it.map(side)))?)?;
        }
        writeln!(out)?;
    }
    writeln!(
        out,
        "</script>\n<script>\n{}start();\n</script>",
        SCRIPTS.concat()
    )
}

/// JSON without a `<`, so that no name can end the element that holds it.
fn inert(value: &impl Serialize) -> io::Result<String> {
    Ok(serde_json::to_string(value)?.replace('<', "\\u003c"))
}

fn row(function: &FunctionDiff) -> serde_json::Value {
    let of_both = |get: fn(&Placed) -> u64| function.sides().map(|side| side.map(get));
    json!([
        function.name,
        super::demangle(&function.name),
        function.status,
        function.weight,
        function.moved_blocks,
        function.taken_branches(),
        of_both(|it| it.size),
        of_both(|it| it.clones as u64),
        function.skipped.map(|reason| reason.to_string()),
    ])
}

fn side(placed: &Placed) -> impl Serialize {
    let names: Vec<&str> = placed.parts.iter().map(|part| &*part.name).collect();
    let blocks = placed.blocks.iter().map(|block| {
        (
            block.id.to_string(),
            block.part,
            block.size,
            block.count,
            block.counterpart,
            Vec::from_iter(drawn_edges(block).map(|edge| (edge.to, edge.count))),
            Vec::from_iter(block.changes.iter().map(|change| change.words())),
            &block.instructions,
        )
    });
    (names, Vec::from_iter(blocks))
}
