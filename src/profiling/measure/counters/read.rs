//! From a counts file to the counts of every block and edge of the functions that ran.

use rayon::iter::Either;
use rayon::prelude::*;

use super::file::{self, CountsFile};
use super::{Network, Solved};
use crate::base::error::{Error, Result};
use crate::profiling::measure::model::{Counters, add_counts};
use crate::profiling::measure::{Evidence, FunctionCounts, Measurements, saturating_sum};
use crate::recover::{Graph, Program};

/// Leaves the counters for [`solve`]. `name` is the file's name for messages.
pub(crate) fn read(program: &Program<'_>, bytes: &[u8], name: &str) -> Result<Measurements> {
    let counts = CountsFile::parse(bytes, name)?;
    counts.check_origin(program.image.file)?;
    let (functions, unknown): (Vec<_>, Vec<_>) = (0..counts.functions())
        .into_par_iter()
        .filter_map(|index| counts.function(index))
        .partition_map(|(entry, counters)| {
            let address = file::origin(program.image.file) + entry.into();
            let counts = FunctionCounts {
                unsolved: vec![counters],
                ..FunctionCounts::default()
            };
            match program.function_with_entry(address) {
                Some(function) => Either::Left((function, counts)),
                None => Either::Right(counts),
            }
        });
    let all = Tally::of(functions.iter().map(|it| &it.1).chain(&unknown));
    let mut measurements = Measurements {
        warnings: Vec::from_iter(check_misfits(
            program,
            name,
            Tally::of(unknown.iter()),
            all,
        )?),
        functions: functions.into_iter().collect(),
        ..Measurements::new(Evidence::Exact)
    };
    add_indirect_calls(program, &counts, name, &mut measurements);
    Ok(measurements)
}

/// Functions with counters, and how far those have counted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    functions: usize,
    counted: u64,
}

impl Tally {
    pub(crate) fn of<'a>(functions: impl Iterator<Item = &'a FunctionCounts>) -> Self {
        let counters = functions.filter_map(|function| function.unsolved.first());
        counters.fold(Self::default(), |sum, counters| Self {
            functions: sum.functions + 1,
            counted: saturating_sum(counters.values.iter().copied().chain([sum.counted])),
        })
    }
}

/// What to say when some functions are no longer found as they were counted. A few are no reason to
/// lose the others' counts, unless they are the hot ones and naming the unstripped file may help.
pub(crate) fn check_misfits(
    program: &Program<'_>,
    name: &str,
    misfits: Tally,
    all: Tally,
) -> Result<Option<String>> {
    const CAUSE: &str = "other blocks than this file has: it was stripped since, or another release \
                         of restitch instrumented it; instrument it again";
    if misfits.functions == 0 {
        return Ok(None);
    }
    let is_stripped = program.image.symbols.is_empty();
    if 2 * misfits.functions >= all.functions || is_stripped && misfits.counted > all.counted / 2 {
        return Err(Error::Mismatch(format!("{name} was counted on {CAUSE}")));
    }
    Ok(Some(format!(
        "{} of the {} functions in {name} are left out, as they were counted on {CAUSE}",
        misfits.functions, all.functions
    )))
}

/// What a function's counters add up to. `None` if it is not as it was when it got them.
pub(in crate::profiling::measure) fn solve(
    program: &Program<'_>,
    graph: &Graph<'_>,
    first: &Counters,
    others: &[Counters],
) -> Option<Solved> {
    let network = Network::with_choice(&program.image, graph, &first.choice);
    let expected = (network.checksum(), network.counters);
    let solve = |counters: &Counters| {
        let fits = (counters.checksum, counters.values.len() as u64) == expected;
        fits.then(|| network.solve(&graph.blocks, &counters.values))
    };
    let mut sum = solve(first)?;
    for counters in others {
        let other = solve(counters)?;
        sum.flow.add(&other.flow);
        add_counts(&mut sum.paths, other.paths);
    }
    add_calls_through_got(program, graph, &mut sum);
    Some(sum)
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
