//! From a counts file to the counts of every block and edge of the functions that ran.

use rayon::prelude::*;

use super::file::{self, CountsFile};
use super::{Network, Solved};
use crate::error::{Error, Result};
use crate::measure::model::{Counters, add_counts};
use crate::measure::{Evidence, FunctionCounts, Measurements};
use crate::recover::{Graph, Program};

/// Leaves the counters for [`solve`]. `name` is the file's name for messages.
pub(crate) fn read(program: &Program<'_>, bytes: &[u8], name: &str) -> Result<Measurements> {
    let counts = CountsFile::parse(bytes, name)?;
    counts.check_origin(program.image.file)?;
    let functions: Option<Vec<_>> = (0..counts.functions())
        .into_par_iter()
        .filter_map(|index| counts.function(index))
        .map(|(entry, counters)| {
            let address = file::origin(program.image.file) + entry.into();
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

/// What a function's counters add up to. Fails if it is not as it was when it got them.
pub(in crate::measure) fn solve(
    program: &Program<'_>,
    graph: &Graph<'_>,
    first: &Counters,
    others: &[Counters],
) -> Result<Solved> {
    let network = Network::with_choice(&program.image, graph, &first.choice);
    let expected = (network.checksum(), network.counters);
    let solve =
        |counters: &Counters| match (counters.checksum, counters.values.len() as u64) == expected {
            true => Ok(network.solve(&graph.blocks, &counters.values)),
            false => Err(counted_on_other_blocks(&counters.file)),
        };
    let mut sum = solve(first)?;
    for counters in others {
        let other = solve(counters)?;
        sum.flow.add(&other.flow);
        add_counts(&mut sum.paths, other.paths);
    }
    add_calls_through_got(program, graph, &mut sum);
    Ok(sum)
}

/// These need no probe, as the file shows where they go.
fn add_calls_through_got(program: &Program<'_>, graph: &Graph<'_>, counts: &mut Solved) {
    for reference in &graph.references {
        let site = reference.instruction;
        if program.image.is_in_got(reference.target)
            && let Ok(call) = (graph.calls).binary_search_by_key(&site, |call| call.span.start)
            && graph.calls[call].target.is_none()
            && let Some(target) = program.image.word_at(reference.target)
            && let Some(callee) = program.function_with_entry(target)
            && let Some(block) = graph.block_at(site)
            && let count @ 1.. = counts.flow.blocks[block]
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
