//! From a counts file to the counts of every block and edge of the functions that ran.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::Network;
use super::file::{self, CountsFile, Entry};
use crate::error::{Error, Result};
use crate::measure::model::add_counts;
use crate::measure::{Count, Evidence, FunctionCounts, Measurements};
use crate::recover::{FunctionIndex, Graph, Program};

/// `name` is the file's name for messages.
pub(crate) fn read(program: &Program<'_>, bytes: &[u8], name: &str) -> Result<Measurements> {
    let counts = CountsFile::parse(bytes, name, program.image.file)?;
    let functions: Option<BTreeMap<_, _>> = (0..counts.functions())
        .into_par_iter()
        .filter_map(|index| counts.function(index))
        .map(|(entry, counters)| solve(program, entry, &counters))
        .collect();
    let functions = functions.ok_or_else(|| {
        Error::Mismatch(format!(
            "{name} was counted on other blocks than this file has: it was stripped since, or \
             another release of restitch instrumented it; instrument it again"
        ))
    })?;
    let mut measurements = Measurements {
        functions,
        ..Measurements::new(Evidence::Exact)
    };
    add_indirect_calls(program, &counts, name, &mut measurements);
    Ok(measurements)
}

/// `None` if the function is not as it was when it got its counters.
fn solve(
    program: &Program<'_>,
    entry: Entry,
    counters: &[u64],
) -> Option<(FunctionIndex, FunctionCounts)> {
    let address = file::origin(program.image.file) + entry.offset.into();
    let function = program.function_with_entry(address)?;
    let graph = program.graph(function).ok()?;
    let network = Network::new(&program.image, &graph);
    if (network.checksum(), network.counters) != (entry.checksum, counters.len() as u64) {
        return None;
    }
    let mut counts = network.solve(counters);
    add_calls_through_got(program, &graph, &mut counts);
    Some((function, counts))
}

/// These need no probe, as the file shows where they go.
fn add_calls_through_got(program: &Program<'_>, graph: &Graph<'_>, counts: &mut FunctionCounts) {
    for reference in &graph.references {
        let site = reference.instruction;
        if program.image.is_in_got(reference.target)
            && let Ok(call) = (graph.calls).binary_search_by_key(&site, |call| call.span.start)
            && graph.calls[call].target.is_none()
            && let Some(target) = program.image.word_at(reference.target)
            && let Some(callee) = program.function_with_entry(target)
            && let Some(block) = graph.block_at(site)
            && let Count::Counted(count @ 1..) = counts.blocks[block]
        {
            counts.calls.insert((site, callee), count);
        }
    }
}

fn add_indirect_calls(
    program: &Program<'_>,
    counts: &CountsFile<'_>,
    name: &str,
    measurements: &mut Measurements,
) {
    let origin = file::origin(program.image.file);
    let mut unrecorded = 0u64;
    for (site, target, count) in counts.calls() {
        if site == 0 {
            unrecorded = unrecorded.saturating_add(count);
        }
        let site = origin + site.into();
        if let Some(callee) = program.function_with_entry(origin + target.into())
            && let Some(caller) = program.function_at(site)
            && let Some(caller) = measurements.functions.get_mut(&caller)
        {
            add_counts(&mut caller.calls, [((site, callee), count)]);
        }
    }
    if unrecorded > 0 {
        measurements.warnings.push(format!(
            "{name} had no room for the targets of {unrecorded} indirect calls, so they play no \
             part in the order of functions"
        ));
    }
}
