//! The back end's stages, in order. Each returns a new value, and memory is saved by dropping one.

use super::debug::{self, Coverage};
use super::emit::{self, CodeMap, CodeMaps, Draft, Footprint, Placed, Targets};
use super::files::Files;
use super::output::{self, Contents, NewRecord};
use super::redirect::Redirects;
use super::request::Request;
use super::unwind::{NewFrame, Unwinding};
use crate::base::error::Result;
use crate::base::timings::Timings;
use crate::plan::{FunctionPlan, Outcome, Planned, Planner};

/// All that is kept of one function's plan.
type Drafted<'data> = (
    Footprint,
    Draft,
    Option<NewFrame>,
    NewRecord,
    Option<Box<CodeMap<'data>>>,
);

pub(crate) fn build<'data>(
    request: &Request<'_, 'data>,
    planner: Planner<'_, 'data>,
    timings: &mut Timings,
) -> Result<(Outcome, Files)> {
    let (program, coverage) = (request.program, request.coverage());
    let draft_each = || planner.plan_each(|plan| draft(request, plan, &coverage));
    let Planned {
        functions,
        order,
        outcome,
    } = timings.phase("recover and plan", draft_each)?;
    if functions.is_empty() && request.can_be_copied() {
        return Ok((outcome, Files::copy(request)?));
    }
    let (footprints, drafts, frames, records, maps): (_, _, _, Vec<_>, _) =
        functions.into_iter().collect();

    let start = request.text_start()?;
    let placed = &timings.phase("arrange", || Placed::new(footprints, order, start));
    let maps = CodeMaps { placed, maps };
    let redirects = &timings.phase("redirect", || redirect(request, &maps))?;
    let targets = Targets::new(placed, &redirects.operands);
    let (unwinding, filled) = timings.beside(
        "unwind",
        || {
            Unwinding::build(
                program,
                &maps,
                frames,
                &redirects.hops,
                output::left_out(program),
            )
        },
        |timings| timings.phase("emit", || emit::fill(drafts, placed, &targets)),
    );
    let trace_points = output::moved_trace_points(program, &maps, &redirects.unpatched);
    let described = maps.only(|plan| coverage.has(plan));
    let contents = Contents {
        program,
        placed,
        filled: &filled?,
        redirects,
        unwinding: &unwinding?,
        records: &records,
        style: request.sections,
        dropped: &debug::dropped(program.image.file, request.debug_info),
        additions: None,
        stays_stripped: request.stays_stripped,
        suits_huge_pages: request.suits_huge_pages,
    };
    let files = Files::write(request, &contents, described, trace_points, timings)?;
    Ok((outcome, files))
}

/// Does all for a function that needs its blocks and no address, so that the next can use their memory.
fn draft<'data>(
    request: &Request<'_, 'data>,
    plan: FunctionPlan<'data>,
    coverage: &Coverage,
) -> Drafted<'data> {
    #[cfg(test)]
    let plan = spoilt(plan, request.faults.plan);
    let image = &request.program.image;
    let code = emit::size_up(image, &plan);
    let (footprint, draft) = (Footprint::of(&plan, &code), Draft::of(image, &plan, &code));
    let (frame, record) = (NewFrame::of(&plan, &code), NewRecord::of(&plan, &code));
    let map = CodeMap { plan, code };
    let is_needed = map.is_needed_to_load() || coverage.has(&map.plan);
    (
        footprint,
        draft,
        frame,
        record,
        is_needed.then(|| map.into()),
    )
}

fn redirect(request: &Request<'_, '_>, maps: &CodeMaps<'_, '_>) -> Result<Redirects> {
    let redirects = Redirects::choose(request.program, maps, request.is_left_alone)?;
    #[cfg(test)]
    let redirects = spoilt(redirects, request.faults.redirects);
    Ok(redirects)
}

#[cfg(test)]
fn spoilt<T>(mut value: T, fault: impl Fn(&mut T)) -> T {
    fault(&mut value);
    value
}
