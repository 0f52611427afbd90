//! How many edges a function's indirect jumps may have, so that the cost of a file grows only as
//! its size does. A threaded interpreter has the square of its handlers, and each costs memory in
//! every phase.

use crate::base::ids::Span;
use crate::recover::Program;
use crate::x86::Flow;

/// For any one function, and for a whole file beyond what the sizes of its functions allow.
pub(super) const MAX_EDGES: usize = 10_000_000;
/// No function with at most this many indirect jumps can have more.
const EDGES_PER_BYTE: u64 = 8;

/// Whether a function of these ranges and so many indirect `jumps` may have `edges`.
///
/// Functions are recovered alone and in any order, so each has a fixed share of [`MAX_EDGES`].
pub(super) fn allows(program: &Program<'_>, ranges: &[Span], jumps: usize, edges: usize) -> bool {
    let own = EDGES_PER_BYTE * ranges.iter().map(|range| range.size()).sum::<u64>();
    let share = || {
        let all = program.squared_jumps.get_or_init(|| squared_jumps(program));
        MAX_EDGES as u128 * (jumps as u128).pow(2) / all.max(&1)
    };
    edges as u64 <= own || edges as u128 <= u128::from(own) + share()
}

/// Not in parallel: a thread that waited here could take up work that needs this answer.
fn squared_jumps(program: &Program<'_>) -> u128 {
    let jumps = |function| {
        let code = program
            .spans(function)
            .flat_map(|it| program.image.decode(it));
        code.filter(|it| it.flow == Flow::IndirectJump).count() as u128
    };
    program.function_indices().map(|it| jumps(it).pow(2)).sum()
}
