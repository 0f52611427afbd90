//! Finding room for the counters, which lie before the code that is still to be made.
//!
//! Spare room counts against `ulimit -v` and makes `mlockall` fail. So the first guess is modest,
//! and a file that needs more is emitted again.

use super::batches::{self, Emitted};
use super::runtime::Runtime;
use crate::backend::emit::BytesAt;
use crate::backend::output;
use crate::base::error::Result;
use crate::base::ids::{Addr, Span};
use crate::profiling::measure::counters::file;
use crate::recover::{FunctionIndex, Program, Skip};
use crate::x86::probe::COUNTER_SIZE;

const GUESS_BESIDES_CODE: u64 = 32 << 10;
/// Past this, the functions with the most counters are left out.
const MAX_COUNTERS: u64 = (256 << 20) / COUNTER_SIZE;

pub(super) fn emit_with_room(
    program: &Program<'_>,
    functions: &[FunctionIndex],
    is_atomic: bool,
) -> Result<(Runtime, Emitted, BytesAt)> {
    let binary = program.image.file;
    let free = output::first_free_address(binary);
    let image = Span::new(file::origin(binary), Addr(free.0));
    let sections = program.image.code_sections.iter();
    let code_size: u64 = sections.map(|section| section.span.size()).sum();

    let guess = code_size * 3 / 2 + GUESS_BESIDES_CODE;
    let runtime = Runtime::place(image, free, guess, is_atomic);
    let (emitted, text) = batches::emit_all(program, functions, &runtime)?;
    let mut shape = emitted.lane_shape();
    if shape.size() <= runtime.room() {
        return Ok((runtime, emitted, text));
    }

    let owners = emitted.functions.iter().map(|it| it.footprint.function);
    let sizes = emitted.own_counters.iter().copied().zip(owners).collect();
    let (too_large, counters) = largest_beyond(sizes, MAX_COUNTERS);
    drop((emitted, text));
    shape.counters = counters as u32;
    let runtime = Runtime::place(image, free, shape.size(), is_atomic);
    let mut rest = functions.to_vec();
    rest.retain(|function| too_large.binary_search(function).is_err());
    let (mut emitted, text) = batches::emit_all(program, &rest, &runtime)?;
    let left_out = too_large.into_iter().map(|it| (it, Skip::TooManyCounters));
    emitted.skipped.extend(left_out);
    Ok((runtime, emitted, text))
}

/// The fewest functions to leave out, in order, and the counters of the others.
fn largest_beyond(mut sizes: Vec<(u64, FunctionIndex)>, limit: u64) -> (Vec<FunctionIndex>, u64) {
    sizes.sort_unstable();
    let mut total: u64 = sizes.iter().map(|&(size, _)| size).sum();
    let mut left_out = Vec::new();
    while let Some((size, function)) = sizes.pop_if(|_| total > limit) {
        total -= size;
        left_out.push(function);
    }
    left_out.sort_unstable();
    (left_out, total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_functions_give_way() {
        let sizes = || {
            Vec::from_iter(
                [70, 5, 90, 20]
                    .into_iter()
                    .zip((0..).map(FunctionIndex::new)),
            )
        };
        let indices = |all: &[usize]| Vec::from_iter(all.iter().copied().map(FunctionIndex::new));
        assert_eq!(largest_beyond(sizes(), 185), (indices(&[]), 185));
        assert_eq!(largest_beyond(sizes(), 184), (indices(&[2]), 95));
        assert_eq!(largest_beyond(sizes(), 94), (indices(&[0, 2]), 25));
    }
}
