//! A [`Comparison`] as one page that needs no other file and no network.
//!
//! All that comes from the binaries is JSON, which the script puts on the page as text. Each
//! function's blocks are a line of their own, parsed only when it is opened.

use std::io::{self, Write};

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::json;

use super::budget::{Share, drawn_edges};
use super::heat::heat_maps;
use super::{findings, profile_figures, readable, size_figures};
use crate::report::compare::{Comparison, FunctionDiff, Placed, PlacedBlock};

const MARKUP: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 4] = [
    include_str!("page.js"),
    include_str!("table.js"),
    include_str!("blocks.js"),
    include_str!("listing.js"),
];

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
        "functions": comparison.functions.par_iter().zip(shares).map(row).collect::<Vec<_>>(),
        "skipped": Vec::from_iter(skipped.map(|it| (readable(&it.function), &it.reason, it.weight))),
    });
    out.write_all(MARKUP.replace("/* style */", STYLE).as_bytes())?;
    writeln!(out, r#"<script id="overview" type="application/json">"#)?;
    writeln!(out, "{}</script>", inert(&overview)?)?;

    write!(out, r#"<script id="blocks" type="text/plain">"#)?;
    for (function, &share) in comparison.functions.iter().zip(shares) {
        if share != Share::Nothing {
            write!(out, "{}", inert(&blocks(function))?)?;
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

fn row((function, share): (&FunctionDiff, &Share)) -> serde_json::Value {
    let of_both = |get: fn(&Placed) -> u64| function.sides().map(|side| side.map(get));
    json!([
        function.name,
        super::demangle(&function.name),
        function.status,
        function.weight,
        function.moved_blocks,
        function.taken_branches(),
        function.taken_change().map(|it| it as f64),
        share,
        of_both(|it| it.size),
        of_both(|it| it.clones as u64),
        function.skipped.map(|reason| reason.to_string()),
    ])
}

/// The function's distinct lines, and each side's parts and blocks, which give lines by number.
fn blocks<'a>(function: &'a FunctionDiff) -> impl Serialize + use<'a> {
    let (mut lines, mut numbers) = (Vec::new(), FxHashMap::default());
    let mut number = |line: &'a String| {
        *numbers.entry(line).or_insert_with(|| {
            lines.push(line);
            lines.len() - 1
        })
    };
    let mut pack = |block: &'a PlacedBlock| {
        (
            match block.is_copy() {
                true => block.id.to_string(),
                false => block.label(),
            },
            block.part,
            block.size,
            block.count,
            block.counterpart,
            Vec::from_iter(drawn_edges(block).map(|edge| (edge.to, edge.count))),
            Vec::from_iter(block.changes.iter().map(|change| change.words())),
            u8::from(block.has_moved),
            u8::from(block.id.copy > 0 && !block.is_in_old_body),
            Vec::from_iter(block.instructions.iter().map(&mut number)),
        )
    };
    let sides = function.sides().map(|placed| {
        let names = Vec::from_iter(placed?.parts.iter().map(|part| &*part.name));
        Some((names, Vec::from_iter(placed?.blocks.iter().map(&mut pack))))
    });
    (lines, sides)
}
