//! From a counts file to the counts of every block and edge of the functions that ran.

use std::borrow::Cow;
use std::sync::Arc;

use rayon::prelude::*;

use super::Network;
use super::file::{self, CountsFile};
use crate::error::{Error, Result};
use crate::measure::model::{Counters, add_counts};
use crate::measure::{Count, Evidence, FunctionCounts, Measurements};
use crate::recover::{Graph, Program};

/// Leaves the counters for [`solve`]. `name` is the file's name for messages.
pub(crate) fn read(program: &Program<'_>, bytes: &[u8], name: &str) -> Result<Measurements> {
    let counts = CountsFile::parse(bytes, name, program.image.file)?;
    let shared_name: Arc<str> = name.into();
    let functions: Option<Vec<_>> = (0..counts.functions())
        .into_par_iter()
        .filter_map(|index| counts.function(index))
        .map(|(entry, values)| {
            let address = file::origin(program.image.file) + entry.offset.into();
            let counters = Counters {
                values,
                checksum: entry.checksum,
                file: shared_name.clone(),
            };
            let counts = FunctionCounts {
                unsolved: vec![counters],
                ..FunctionCounts::default()
            };
            Some((program.function_with_entry(address)?, counts))
        })
        .collect();
    let mut measurements = Measurements {
        functions: functions
            .ok_or_else(|| counted_on_other_blocks(name))?
            .into_iter()
            .collect(),
        ..Measurements::new(Evidence::Exact)
    };
    add_indirect_calls(program, &counts, name, &mut measurements);
    Ok(measurements)
}

pub(in crate::measure) fn counted_on_other_blocks(name: &str) -> Error {
    Error::Mismatch(format!(
        "{name} was counted on other blocks than this file has: it was stripped since, or \
         another release of restitch instrumented it; instrument it again"
    ))
}

/// The counts with nothing unsolved. Fails if the function is not as it was when it got its counters.
pub(in crate::measure) fn solve<'a>(
    program: &Program<'_>,
    graph: &Graph<'_>,
    counts: &'a FunctionCounts,
) -> Result<Cow<'a, FunctionCounts>> {
    let [first, others @ ..] = &counts.unsolved[..] else {
        return Ok(Cow::Borrowed(counts));
    };
    let network = Network::new(&program.image, graph);
    let expected = (network.checksum(), network.counters);
    let solve =
        |counters: &Counters| match (counters.checksum, counters.values.len() as u64) == expected {
            true => Ok(network.solve(&counters.values)),
            false => Err(counted_on_other_blocks(&counters.file)),
        };
    let mut sum = solve(first)?;
    for counters in others {
        sum.add(solve(counters)?);
    }
    add_calls_through_got(program, graph, &mut sum);
    sum.add(FunctionCounts {
        blocks: counts.blocks.clone(),
        edges: counts.edges.clone(),
        paths: counts.paths.clone(),
        calls: counts.calls.clone(),
        unsolved: Vec::new(),
    });
    Ok(Cow::Owned(sum))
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
